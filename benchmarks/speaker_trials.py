"""Runs speaker trials on encoded calls, for the experiments of speaker_accuracy.py."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from phonoprint.arrays import BoolArray, Float64Array, Int64Array
from phonoprint.data.phone_array import FRAMES_PER_SECOND, PhoneArray
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.evaluation.metrics import compute_equal_error_rate
from phonoprint.speaker import EvidenceScores, SpeakerModel, Voiceprint, VoiceprintBatch
from phonoprint.speaker.decision import ACCEPT, UNDECIDED
from phonoprint.speaker.evidence import TrainingCall
from phonoprint.speaker.trials import split_into_windows

# In scoring points: a live session scores recent speech and screens the watchlist this often.
SCREENING_PERIOD = 4

Transform = Callable[[PhoneArray], PhoneArray]


class TestCall(NamedTuple):
    """A call's phones, and for each claimed voiceprint whether the claim is genuine."""

    phones: PhoneArray
    claims: dict[str, bool]


class CallTrace(NamedTuple):
    """One call's results. The last axis of each array but `times` is the voiceprint."""

    times: Float64Array  # the seconds of each scoring point
    final_score: Float64Array
    decision_index: Int64Array  # the scoring point of the first decision, or 0 without one
    is_accepted: BoolArray
    speaker_changed: BoolArray  # by scoring point


def format_percent(flags: Sequence[bool] | BoolArray, digits: int = 1) -> str:
    """Format the percentage of true `flags`."""
    return f"{100 * np.mean(flags):.{digits}f}"


def enroll_phones(model: SpeakerModel, calls: Iterable[PhoneArray], person: str) -> Voiceprint:
    """Enroll `calls` under ids that match no training call."""
    windows = {f"\0{index}": SpeechWindow(phones) for index, phones in enumerate(calls)}
    return model.enroll_windows(windows, person)


def trace_call(model: SpeakerModel, phones: PhoneArray, batch: VoiceprintBatch) -> CallTrace:
    """Run the sequential test at every scoring point of a call, for each voiceprint of `batch`."""
    accumulator, tables, end_frames = model.create_accumulator(), [], []
    for number, window in enumerate(split_into_windows(SpeechWindow(phones)), 1):
        accumulator.add_window(window)
        include_recent = number % SCREENING_PERIOD == 0
        tables.append(accumulator.score_voiceprints(batch, include_recent=include_recent).table)
        end_frames.append(window.phones["end"].max())
    shape = point_count, voiceprint_count = len(tables), len(tables[0])
    is_final = np.arange(point_count).repeat(voiceprint_count) == point_count - 1
    scores = EvidenceScores(np.vstack(tables))
    results = model.create_sequential_test().evaluate_scores(scores, is_final)
    decisions = results.decision.reshape(shape)
    decision_index = (decisions != UNDECIDED).argmax(axis=0)
    interval = model.scoring_interval_frames
    return CallTrace(
        times=np.ceil(np.array(end_frames) / interval) * interval / FRAMES_PER_SECOND,
        final_score=results.score.reshape(shape)[-1],
        decision_index=decision_index,
        is_accepted=decisions[decision_index, np.arange(voiceprint_count)] == ACCEPT,
        speaker_changed=results.speaker_changed.reshape(shape),
    )


class ErrorRates(NamedTuple):
    """Formatted percentages, each for enrollments of one call (e1) and of four (e4)."""

    equal_error: list[str]
    impostors_accepted: list[str]
    genuine_accepted: list[str]

    def to_cells(self) -> list[str]:
        """Return the table cells, in the order of ERROR_COLUMNS."""
        return [*self.equal_error, *self.impostors_accepted, *self.genuine_accepted]


ERROR_COLUMNS = [
    f"{name} {size}" for name in ("EER", "impostors", "genuine") for size in ("e1", "e4")
]


class TrialSet:
    """Voiceprints, and for each test call the voiceprints that it claims.

    `enrollments` maps a voiceprint name to call ids; `trials` are (name, call id, is target).
    """

    def __init__(
        self,
        model: SpeakerModel,
        calls: Sequence[TrainingCall],
        enrollments: dict[str, list[str]],
        trials: Iterable[tuple[str, str, bool | None]],
    ) -> None:
        self.model, self.calls = model, {call.name: call for call in calls}
        self.enrollments = enrollments
        self.voiceprints = self.enroll_speakers(lambda phones: phones)
        self.claims: dict[str, dict[str, bool]] = defaultdict(dict)
        for name, call_id, is_target in trials:
            self.claims[call_id][name] = bool(is_target)

    def get_phones(self, call_id: str) -> PhoneArray:
        """Return the phones of the call `call_id`."""
        return self.calls[call_id].window.phones

    def enroll_speakers(self, transform: Transform) -> dict[str, Voiceprint]:
        """Create every voiceprint from calls to which `transform` is applied."""
        return {
            name: enroll_phones(self.model, map(transform, map(self.get_phones, call_ids)), name)
            for name, call_ids in self.enrollments.items()
        }

    def iter_test_calls(self, transform: Transform) -> Iterator[TestCall]:
        """Yield every test call, with `transform` applied."""
        for call_id, claims in self.claims.items():
            yield TestCall(transform(self.get_phones(call_id)), claims)

    def iter_genuine_trials(self) -> Iterator[tuple[str, TrainingCall]]:
        """Yield the voiceprint name and the call of each target trial."""
        for call_id, claims in self.claims.items():
            for name, is_target in claims.items():
                if is_target:
                    yield name, self.calls[call_id]

    def compute_error_rates(
        self, test_calls: Iterable[TestCall], voiceprints: dict[str, Voiceprint] | None = None
    ) -> ErrorRates:
        """Run `test_calls` against `voiceprints`, which default to the unmodified ones."""
        voiceprints, rows = voiceprints or self.voiceprints, []
        for phones, claims in test_calls:
            batch = self.model.stack_voiceprints([voiceprints[name] for name in claims])
            trace = trace_call(self.model, phones, batch)
            sizes = [len(self.enrollments[name]) for name in claims]
            rows += zip(sizes, claims.values(), trace.final_score, trace.is_accepted, strict=True)
        size, is_target, score, is_accepted = map(np.array, zip(*rows, strict=True))
        masks = (size == 1, size > 1)
        return ErrorRates(
            equal_error=[
                f"{100 * compute_equal_error_rate(is_target[mask], score[mask]):.1f}"
                for mask in masks
            ],
            impostors_accepted=[
                format_percent(is_accepted[mask & ~is_target], 2) for mask in masks
            ],
            genuine_accepted=[format_percent(is_accepted[mask & is_target]) for mask in masks],
        )
