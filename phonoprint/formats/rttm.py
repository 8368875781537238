"""Speech segments in NIST's RTTM: `SPEAKER call channel start duration <NA> <NA> speaker ...`."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from phonoprint.arrays import BoolArray, Float64Array
from phonoprint.errors import BadFile
from phonoprint.formats.segments import Interval
from phonoprint.formats.text import create_row_error, read_rows
from phonoprint.schemas.limits import MAX_TIME_SECONDS

_TYPE, _CALL, _CHANNEL, _START, _DURATION, _SPEAKER = 0, 1, 2, 3, 4, 7  # field indices
_IGNORED_TYPES = {
    *("SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX", "NON-SPEECH", "FILLER"),
    *("EDIT", "IP", "SU", "CB", "A/P", "SPKR-INFO"),
}


def read_speech(path: Path, speakers: Mapping[str, str]) -> dict[str, Float64Array]:
    """Return the caller's speech segments for each call. Raises `BadFile` if that is ambiguous.

    The caller is the speaker labeled `caller` or `speakers[call_id]`, or else the only speaker
    not labeled `agent`.
    """
    calls: dict[str, dict[tuple[str, str], list[Interval]]] = {}
    for line_number, fields in read_rows(path, (";", "#")):
        row_type = fields[_TYPE].upper()
        if row_type in _IGNORED_TYPES:
            continue
        try:
            start, duration = float(fields[_START]), float(fields[_DURATION])
            is_valid = row_type == "SPEAKER" and 0 <= start <= start + duration <= MAX_TIME_SECONDS
        except IndexError, ValueError:
            is_valid = False
        if not is_valid:
            expected = "`SPEAKER call channel start duration ...`, in seconds"
            raise create_row_error(path, expected, fields, line_number)
        label = fields[_SPEAKER].lower() if len(fields) > _SPEAKER else ""
        intervals = calls.setdefault(fields[_CALL], {}).setdefault((fields[_CHANNEL], label), [])
        intervals.append((start, round(start + duration, 7)))
    speech = {}
    for call_id, tracks in calls.items():
        caller_labels = ("caller", speakers.get(call_id, "caller").lower())
        callers = [(channel, label) for channel, label in tracks if label in caller_labels]
        callers = callers or [(channel, label) for channel, label in tracks if label != "agent"]
        if len(callers) > 1:
            names = ", ".join(f"{label} on channel {channel}" for channel, label in callers[:10])
            cause = f"call {call_id} has several speakers ({names}); label one `caller`"
            raise BadFile(path, cause)
        speech[call_id] = merge_intervals(tracks[callers[0]] if callers else [])
    return speech


def merge_intervals(intervals: Iterable[Interval]) -> Float64Array:
    """Return the union of `intervals` as sorted, disjoint rows of start and end."""
    boundaries: list[float] = []  # start, end, start, end, ...
    for start, end in sorted(intervals):
        if boundaries and start <= boundaries[-1]:
            boundaries[-1] = max(boundaries[-1], end)
        elif end > start:
            boundaries += start, end
    return np.array(boundaries, float).reshape(-1, 2)


def is_in_intervals(times: Float64Array, intervals: Float64Array) -> BoolArray:
    """Return a mask of the `times` within `intervals`, which are as `merge_intervals` returns."""
    return (np.searchsorted(intervals.ravel(), times, "right") % 2).astype(bool)


def intersect_intervals(first: Float64Array, second: Float64Array) -> Float64Array:
    """Return the times in both `first` and `second`, which are as `merge_intervals` returns."""
    boundaries = np.unique(np.concatenate([first.ravel(), second.ravel()]))
    starts, ends = boundaries[:-1], boundaries[1:]
    is_shared = is_in_intervals(starts, first) & is_in_intervals(starts, second)
    return merge_intervals(np.column_stack([starts, ends])[is_shared].tolist())


def subtract_intervals(first: Float64Array, second: Float64Array) -> Float64Array:
    """Return the times in `first` and not in `second`, which are as `merge_intervals` returns."""
    gaps = np.concatenate([[-np.inf], second.ravel(), [np.inf]]).reshape(-1, 2)
    return intersect_intervals(first, gaps)
