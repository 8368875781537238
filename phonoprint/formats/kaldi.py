"""Kaldi's `segments`, `reco2file_and_channel` and script files ("Data preparation" in its manual).

Kaldi divides a recording into utterances. A call is one speaker's utterances in one recording.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
import numpy as np

from phonoprint.arrays import BoolArray, Float64Array
from phonoprint.data.call import Phones
from phonoprint.data.embeddings import Embeddings
from phonoprint.errors import BadFile
from phonoprint.formats.lists import find_file, read_list, read_speakers
from phonoprint.formats.rttm import (
    intersect_intervals,
    is_in_intervals,
    merge_intervals,
    subtract_intervals,
)
from phonoprint.formats.text import create_row_error, read_rows, read_text
from phonoprint.formats.tokens import concatenate_phones, select_phones
from phonoprint.schemas.limits import MAX_CALL_SECONDS
from phonoprint.schemas.messages import Utterance

END_OF_RECORDING = MAX_CALL_SECONDS  # replaces an end of -1
_SEGMENT_SYNTAX = "utterance recording start end [channel]"
_UNKNOWN_SPEAKER = "None"  # as lhotse exports it


class CallSource(NamedTuple):
    """Where a call is in a reference transcript. None marks an unknown or unneeded field."""

    recording: str
    channel: str | None = None
    speaker: str | None = None


class Span(NamedTuple):
    """One line of `segments`, with its speaker. Times are in seconds of the recording."""

    recording: str
    channel: int | None  # from 0
    speaker: str | None
    start: float
    end: float


class SegmentedCall(NamedTuple):
    """The part of a recording that is one call."""

    recording: str
    channel: int | None  # from 0
    speaker: str | None
    origin: float  # the time in the recording at which the call's clock is 0
    intervals: Float64Array  # the call's segments, on its clock
    speech: Float64Array  # `intervals` without the times at which another speaker talks


class _Placement(NamedTuple):
    """Where the output for one utterance or recording goes."""

    call_id: str
    offset: float = 0.0
    intervals: Float64Array | None = None  # selects the tokens; None selects all

    def select_tokens(self, starts: Float64Array, ends: Float64Array) -> BoolArray:
        if self.intervals is None:
            return np.ones(len(starts), bool)
        midpoints = (starts + ends) / 2 + self.offset
        return is_in_intervals(midpoints, self.intervals)

    def shift_times(self, times: Float64Array) -> Float64Array:
        return np.maximum(times + self.offset, 0).round(7)


class Segmentation:
    """Maps output that is keyed by utterance or by recording to calls. Other keys are unchanged.

    A recording with one speaker is the call `RECORDING`, and one with several has the calls
    `RECORDING-SPEAKER`. With `is_per_utterance`, each utterance is a call on its own clock.
    """

    def __init__(self, spans: Mapping[str, Span], *, is_per_utterance: bool = False) -> None:
        self.spans = spans
        self.call_ids = {name: name for name in spans} if is_per_utterance else _name_calls(spans)
        names_by_recording: dict[str, dict[str, list[str]]] = {}
        for name, span in spans.items():
            recording_names = names_by_recording.setdefault(span.recording, {})
            recording_names.setdefault(self.call_ids[name], []).append(name)
        self.recording_calls = {key: list(calls) for key, calls in names_by_recording.items()}
        self.calls: dict[str, SegmentedCall] = {}
        for calls in names_by_recording.values():
            recording_spans = [spans[name] for names in calls.values() for name in names]
            for call_id, names in calls.items():
                origin = spans[call_id].start if names == [call_id] else 0.0
                call_spans = [spans[name] for name in names]
                self.calls[call_id] = _build_call(call_spans, recording_spans, origin)

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read `segments`, if any. Utterances remain calls if `enroll` or `trials` names one."""
        if not (path := find_file(directory, "segments")):
            return cls({})
        spans = _read_spans(path, read_speakers(directory))
        paths = filter(None, (find_file(directory, name) for name in ("enroll", "trials")))
        names = {name for path in paths for _, row in read_rows(path, ("#",)) for name in row[1:]}
        names -= {span.recording for span in spans.values()}
        return cls(spans, is_per_utterance=not names.isdisjoint(spans))

    def get_speakers(self) -> dict[str, str]:
        """Return the speaker of each call that has one."""
        return {key: call.speaker for key, call in self.calls.items() if call.speaker}

    def get_call_ids(self, key: str) -> list[str]:
        """Return the calls that contain the utterance or recording `key`."""
        return [placement.call_id for placement in self._locate(key)]

    def get_source(
        self, call_id: str, sources: Mapping[str, CallSource], channel: str | None
    ) -> CallSource:
        """Return the source of `call_id`. `channel` applies if `sources` lacks its recording."""
        recording = call_id
        if (call := self.calls.get(call_id)) and call_id not in self.spans:
            recording, channel = call.recording, None  # a CTM of utterances has only channel 1
        return sources.get(recording, CallSource(recording, channel))

    def join_phones(self, streams: Mapping[str, Phones]) -> dict[str, Phones]:
        """Return the phones of one stream by call id."""
        if not self.spans:
            return dict(streams)
        parts: dict[str, list[Phones]] = {}
        for key, phones in streams.items():
            for placement in self._locate(key):
                part = select_phones(phones, placement.select_tokens(phones.starts, phones.ends))
                starts, ends = map(placement.shift_times, (part.starts, part.ends))
                parts.setdefault(placement.call_id, []).append(
                    replace(part, starts=starts, ends=ends)
                )
        return {call_id: concatenate_phones(items) for call_id, items in parts.items()}

    def join_embeddings(self, streams: Mapping[str, Embeddings]) -> dict[str, Embeddings]:
        """Return the vectors of one stream by call id."""
        if not self.spans:
            return dict(streams)
        parts: dict[str, list[Embeddings]] = {}
        for key, vectors in streams.items():
            for placement in self._locate(key):
                part = vectors.select(placement.select_tokens(vectors.starts, vectors.ends))
                starts, ends = map(placement.shift_times, (part.starts, part.ends))
                parts.setdefault(placement.call_id, []).append(
                    replace(part, starts=starts, ends=ends)
                )
        calls = {call_id: Embeddings.concatenate(items) for call_id, items in parts.items()}
        return {key: item.select(item.ends.argsort(kind="stable")) for key, item in calls.items()}

    def join_utterances(
        self, utterances: Sequence[tuple[str, Utterance]]
    ) -> list[tuple[str, Utterance]]:
        """Return each utterance with its call id. Those of a joined call are in time order."""
        if not self.spans:
            return list(utterances)
        calls: dict[str, list[Utterance]] = {}
        for key, utterance in utterances:
            for placement in self._locate(key):
                if moved := _move_utterance(utterance, placement):
                    calls.setdefault(placement.call_id, []).append(moved)
        return [
            (call_id, utterance)
            for call_id, items in calls.items()
            for utterance in sorted(items, key=lambda item: item.start)
        ]

    def join_speech(
        self, speech: Mapping[str, Float64Array], end_times: Mapping[str, float]
    ) -> dict[str, Float64Array]:
        """Return each call's speech: its segments, narrowed to `speech` where that has the call.

        A segment that lasts to the end of its recording ends at the call's entry in `end_times`.
        """
        parts: dict[str, list[Float64Array]] = {}
        for key, intervals in speech.items():
            for placement in self._locate(key):
                parts.setdefault(placement.call_id, []).append(placement.shift_times(intervals))
        calls = {key: merge_intervals(np.vstack(items).tolist()) for key, items in parts.items()}
        for key, call in self.calls.items():
            rows = call.speech
            if len(rows) and rows.max() + call.origin > END_OF_RECORDING - 1:
                rows = intersect_intervals(rows, np.array([[0, end_times.get(key, 0)]]))
            calls[key] = intersect_intervals(calls[key], rows) if key in calls else rows
        return calls

    def _locate(self, key: str) -> list[_Placement]:
        if span := self.spans.get(key):
            call_id = self.call_ids[key]
            return [_Placement(call_id, span.start - self.calls[call_id].origin)]
        call_ids = self.recording_calls.get(key, [key])
        if call_ids == [key]:
            return [_Placement(key)]
        calls = {call_id: self.calls[call_id] for call_id in call_ids}
        return [_Placement(name, -call.origin, call.intervals) for name, call in calls.items()]


def read_call_sources(directory: Path) -> dict[str, CallSource]:
    """Return the file and channel of each recording in `reco2file_and_channel`, if any."""
    path = find_file(directory, "reco2file_and_channel")
    rows = read_list(path, "recording file channel", max_fields=3, min_fields=3) if path else ()
    return {name: CallSource(file_name, channel) for _, (name, file_name, channel) in rows}


def read_script(path: Path) -> Iterator[tuple[int, str, str]]:
    """Yield the line number, key and file name of each line of a script file, such as `wav.scp`."""
    keys = set()
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if not (fields := line.strip().split(maxsplit=1)) or fields[0].startswith("#"):
            continue
        if len(fields) < 2:
            raise create_row_error(path, "`id path`", fields, line_number)
        key, file_name = fields
        if key in keys:
            raise BadFile(path, f"{key} appears twice", line_number)
        keys.add(key)
        yield line_number, key, file_name


def resolve_script_path(script_path: Path, file_name: str, line_number: int) -> Path:
    """Return the path of `file_name`, or raise `BadFile` if it is a command, which is never run.

    A relative path starts at the working directory, or at a directory above the script file.
    """
    if file_name.endswith("|"):
        cause = "is a command, which is never run; save its output and list that file"
        raise BadFile(script_path, cause, line_number)
    candidates = [
        Path(file_name),
        *(parent / file_name for parent in script_path.absolute().parents),
    ]
    return next((path for path in candidates if path.exists()), Path(file_name))


def _read_spans(path: Path, speakers: Mapping[str, str]) -> dict[str, Span]:
    spans: dict[str, Span] = {}
    for line_number, fields in read_list(path, _SEGMENT_SYNTAX, max_fields=5, min_fields=4):
        name, recording, start_field, end_field, *channel_field = fields
        try:
            start, end = float(start_field), float(end_field)
            channel = int(channel_field[0]) if channel_field else None
        except ValueError:
            start, end, channel = math.nan, math.nan, None
        end = END_OF_RECORDING if end == -1 else end
        if not 0 <= start <= end <= MAX_CALL_SECONDS:
            raise create_row_error(path, f"`{_SEGMENT_SYNTAX}`, in seconds", fields, line_number)
        # Kaldi's convention for an unknown speaker is the utterance's own id.
        speaker = speakers.get(name, speakers.get(recording))
        if speaker in (name, _UNKNOWN_SPEAKER) and name != recording:
            speaker = None
        span = Span(recording, channel, speaker, start, end)
        if spans.setdefault(name, span) != span:
            raise BadFile(path, f"utterance {name} appears twice", line_number)
    call_ids = _name_calls(spans)
    sides: dict[str, tuple[object, ...]] = {}
    for name, span in spans.items():
        side = (span.recording, span.channel, span.speaker)
        if sides.setdefault(call_ids[name], side) != side:
            raise BadFile(path, f"two calls would be named {call_ids[name]}; rename a recording")
    return spans


def _name_calls(spans: Mapping[str, Span]) -> dict[str, str]:
    """Return the call id of each utterance."""
    channel_counts = Counter(key for key, _ in {(s.recording, s.channel) for s in spans.values()})
    speaker_counts = Counter(key for key, _ in {(s.recording, s.speaker) for s in spans.values()})
    call_ids = {}
    for name, span in spans.items():
        parts = [span.recording]
        if channel_counts[span.recording] > 1:
            parts.append(str(span.channel))
        if speaker_counts[span.recording] > 1:
            parts.append(span.speaker or "unknown")
        call_ids[name] = "-".join(parts)
    return call_ids


def _build_call(spans: list[Span], recording_spans: list[Span], origin: float) -> SegmentedCall:
    recording, channel, speaker, _, _ = spans[0]
    intervals = merge_intervals((span.start, span.end) for span in spans)
    other_speech = merge_intervals(
        (span.start, span.end)
        for span in recording_spans
        if span.channel == channel and span.speaker != speaker
    )
    speech = subtract_intervals(intervals, other_speech) if len(other_speech) else intervals
    intervals, speech = (intervals - origin).round(7), (speech - origin).round(7)
    return SegmentedCall(recording, channel, speaker, origin, intervals, speech)


def _move_utterance(utterance: Utterance, placement: _Placement) -> Utterance | None:
    """Return the words of `utterance` that `placement` selects, or None if it selects none."""
    times = np.array([(word.start, word.end) for word in utterance.words]).reshape(-1, 2)
    is_selected = placement.select_tokens(times[:, 0], times[:, 1])
    words = tuple(
        msgspec.structs.replace(word, start=start, end=end)
        for word, (start, end), is_kept in zip(
            utterance.words, placement.shift_times(times).tolist(), is_selected, strict=True
        )
        if is_kept
    )
    if placement.intervals is None:
        start, end = placement.shift_times(np.array([utterance.start, utterance.end])).tolist()
    elif words:
        start, end = min(word.start for word in words), max(word.end for word in words)
    else:
        return None
    return msgspec.structs.replace(utterance, start=start, end=end, words=words)
