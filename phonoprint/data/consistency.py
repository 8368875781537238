"""Checks that the files of a data directory describe the same calls, on the same clock."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from phonoprint.arrays import BoolArray, Float64Array
from phonoprint.data.embeddings import Embeddings
from phonoprint.errors import BadFile
from phonoprint.formats.file_layout import join_names

log = logging.getLogger(__name__)
_MIN_CALLER_FRACTION = 0.5  # of a vector's seconds of speech


def require_common_call(
    path: Path, calls: Mapping[str, object], phone_calls: Mapping[str, object]
) -> None:
    """Raise `BadFile` if the `calls` of the file `path` include none of `phone_calls`."""
    if calls and calls.keys().isdisjoint(phone_calls):
        raise BadFile(path, f"names no call of the phone files; its first is {next(iter(calls))}")


def validate_time_scale(
    path: Path,
    end_times: Mapping[str, float],
    reference_ends: Mapping[str, float],
    ratio_range: tuple[float, float],
    reference_name: str = "the phones",
) -> None:
    """Raise `BadFile` if the ratio of call end times is outside `ratio_range` for most calls."""
    min_ratio, max_ratio = ratio_range
    ratios = [
        end / reference_ends[key] for key, end in end_times.items() if reference_ends.get(key)
    ]
    if 2 * sum(not min_ratio <= ratio <= max_ratio for ratio in ratios) > len(ratios):
        raise BadFile(
            path,
            f"the times are in the wrong unit, or of other recordings: its calls last "
            f"{np.median(ratios):.3g} times as long as in {reference_name}",
        )


def warn_about_calls(path: Path, problem: str, call_ids: Sequence[str]) -> None:
    """Log that the file `path` has `problem` for `call_ids`, if there are any."""
    if call_ids:
        log.warning("%s %s call %s", path, problem, join_names(call_ids))


def find_caller_windows(embeddings: Embeddings, speech: Float64Array) -> BoolArray:
    """Return a mask of the windows whose speech is mostly within the caller's `speech` segments."""
    if not len(speech):
        return np.zeros(len(embeddings), bool)
    starts, ends = speech.T
    elapsed_after = np.cumsum(ends - starts)
    elapsed = np.column_stack([elapsed_after - (ends - starts), elapsed_after]).ravel()
    before, after = (
        np.interp(times, speech.ravel(), elapsed) for times in (embeddings.starts, embeddings.ends)
    )
    return np.asarray(after - before >= _MIN_CALLER_FRACTION * embeddings.speech_seconds, bool)
