"""The test of whether an enrollment's calls contain more than one voice."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from phonoprint.data.phone_array import MAX_FRAME, MIN_FRAME, FrameSpan
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.speaker.decision import SequentialTest, TestResults
from phonoprint.speaker.evidence import Accumulator, EvidenceModel, EvidenceScores
from phonoprint.speaker.options import MIN_SPEECH_SECONDS
from phonoprint.speaker.repetition.intervals import remove_intervals
from phonoprint.speaker.trials import accumulate_call

_SAME_VOICE_LLR = 1.0
# Two clusters are two voices below these mean LLRs. One speaker's calls can differ in line and
# room, so clusters of whole calls need more evidence than clusters that divide a call.
_WITHIN_CALL_LLR, _ACROSS_CALLS_LLR = -3.0, -4.7


class _Segment(NamedTuple):
    call_id: str
    accumulator: Accumulator


def has_several_voices(
    model: EvidenceModel, test: SequentialTest, calls: Mapping[str, SpeechWindow]
) -> bool:
    """Return whether the halves of `calls` form two clusters that are clearly different voices.

    `test` must have `returns_llr`. `calls` must be free of duplicated audio. A second voice that
    dominates no half of a call is not detected.
    """
    segments = [
        _Segment(call_id, accumulator)
        for call_id, call in calls.items()
        for half in _split_call(call)
        if (accumulator := accumulate_call(model, half)).speech_seconds >= MIN_SPEECH_SECONDS
    ]
    if len(segments) < 2 or not (clusters := _cluster_segments(model, test, segments)):
        return False
    first, second = clusters
    llrs = [
        *_score_segments(model, test, first, enrolled=second).score,
        *_score_segments(model, test, second, enrolled=first).score,
    ]
    divides_call = {segment.call_id for segment in first} & {segment.call_id for segment in second}
    return bool(np.mean(llrs) < (_WITHIN_CALL_LLR if divides_call else _ACROSS_CALLS_LLR))


def _split_call(call: SpeechWindow) -> Iterator[SpeechWindow]:
    """Yield the two halves of `call`, which have equal numbers of speech records."""
    phone_ends = call.phones["end"][call.phones["speech"]]
    ends = np.concatenate([phone_ends, *(part.end_frames for part in call.embeddings.values())])
    if len(ends):
        middle_frame = int(np.median(ends))
        yield remove_intervals(call, [FrameSpan(middle_frame + 1, MAX_FRAME)])
        yield remove_intervals(call, [FrameSpan(MIN_FRAME, middle_frame)])


def _cluster_segments(
    model: EvidenceModel, test: SequentialTest, segments: Sequence[_Segment]
) -> tuple[list[_Segment], list[_Segment]] | None:
    """Cluster around the longest segment and the one least like it; None if all are alike."""
    seed = min(
        segments,
        key=lambda segment: (
            len(segment.accumulator.find_mismatched_streams()),
            -segment.accumulator.speech_seconds,
        ),
    )
    results = _score_segments(model, test, segments, enrolled=[seed])
    is_unlike_seed = results.has_enough_speech & (results.score < _SAME_VOICE_LLR)
    if not is_unlike_seed.any():
        return None
    outlier = segments[int(np.where(is_unlike_seed, results.z_score, np.inf).argmin())]
    outlier_results = _score_segments(model, test, segments, enrolled=[outlier])
    is_near_seed = results.z_score > outlier_results.z_score
    first = list(compress(segments, results.has_enough_speech & is_near_seed))
    second = list(compress(segments, results.has_enough_speech & ~is_near_seed))
    return (first, second) if first and second else None


def _score_segments(
    model: EvidenceModel,
    test: SequentialTest,
    segments: Sequence[_Segment],
    *,
    enrolled: Sequence[_Segment],
) -> TestResults:
    """Return a row for each of `segments`, against one template of `enrolled`."""
    template = model.create_template([segment.accumulator for segment in enrolled])
    batch = model.stack_templates([template])
    rows = [s.accumulator.score_templates(batch, include_recent=False).table for s in segments]
    return test.evaluate_scores(EvidenceScores(np.concatenate(rows)), np.zeros(len(rows), bool))
