"""Phones as the models read them: one record each, timed in 10 ms frames from an origin frame."""

import math
from typing import NamedTuple

import numpy as np
from numba import njit
from numba.extending import register_jitable

from phonoprint.arrays import Int64Array, RecordArray
from phonoprint.schemas.messages import Utterance

FRAMES_PER_SECOND = 100
PHONE = np.dtype(
    [
        ("start", "<i4"),
        ("end", "<i4"),
        ("log_likelihood", "<f4"),  # NaN if the recognizer provides none
        ("label", "<u2"),  # the label id within the stream; see `Inventory`
        ("stream", "u1"),
        ("speech", "?"),  # overlaps a speech segment, or the input has no speech segments
    ],
    align=True,
)
PhoneArray = RecordArray

MIN_FRAME, MAX_FRAME = -(2**31), 2**31 - 1
_STREAM_INDEX_COUNT = 256  # the range of the `stream` field
_ROUNDING_TOLERANCE_FRAMES = 1e-4
_UTTERANCE_LOOKAHEAD_FRAMES = 30
_ORIGIN_STEP_SECONDS = 1_000_000


class FrameSpan(NamedTuple):
    """The interval after `start_frame`, up to and including `end_frame`."""

    start_frame: int
    end_frame: int


@register_jitable
def ceil_to_frame(seconds: float) -> int:
    """Return the first frame boundary at or after `seconds`, tolerating rounding error.

    >>> ceil_to_frame(0.07), ceil_to_frame(0.071)
    (7, 8)
    """
    return math.ceil(seconds * FRAMES_PER_SECOND - _ROUNDING_TOLERANCE_FRAMES)


def floor_to_frame(seconds: float) -> int:
    """Return the last frame boundary at or before `seconds`, tolerating rounding error."""
    return int(seconds * FRAMES_PER_SECOND + _ROUNDING_TOLERANCE_FRAMES)


def compute_origin_frame(seconds: float) -> int:
    """Return an origin from which the frames of a call near `seconds` fit in 32 bits."""
    return int(seconds // _ORIGIN_STEP_SECONDS) * _ORIGIN_STEP_SECONDS * FRAMES_PER_SECOND


def compute_utterance_span(utterance: Utterance, origin_frame: int = 0) -> FrameSpan:
    """Return the span in which a phone must end to be evidence for `utterance`."""
    start = min([utterance.start, *(word.start for word in utterance.words)])
    end = max([utterance.end, *(word.end for word in utterance.words)])
    return FrameSpan(
        start_frame=ceil_to_frame(start) - origin_frame,
        end_frame=ceil_to_frame(end) - origin_frame + _UTTERANCE_LOOKAHEAD_FRAMES,
    )


def select_utterance_phones(
    phones: PhoneArray, utterance: Utterance, origin_frame: int = 0
) -> PhoneArray:
    """Return the phones that a live session uses to score `utterance`."""
    span = compute_utterance_span(utterance, origin_frame)
    return select_ending_between(phones, span.start_frame, span.end_frame)


def select_ending_between(phones: PhoneArray, start_frame: int, end_frame: int) -> PhoneArray:
    """Return the phones with `start_frame < end <= end_frame`, grouped by stream."""
    return select_new_phones(phones, np.full(_STREAM_INDEX_COUNT, start_frame, np.int64), end_frame)


@njit(cache=True, nogil=True)
def select_new_phones(phones: PhoneArray, cursors: Int64Array, end_frame: int) -> PhoneArray:
    """Return the phones with `cursors[stream] < end <= end_frame`, grouped by stream.

    Advances each cursor to the last selected end, so that the next call returns only new phones.
    """
    offsets = np.zeros(len(cursors) + 1, np.int64)
    for phone in phones:
        if cursors[phone["stream"]] < phone["end"] <= end_frame:
            offsets[phone["stream"] + 1] += 1
    for stream in range(len(cursors)):
        offsets[stream + 1] += offsets[stream]
    selected = np.empty(offsets[-1], PHONE)
    for phone in phones:
        stream = phone["stream"]
        if cursors[stream] < phone["end"] <= end_frame:
            selected[offsets[stream]] = phone
            offsets[stream] += 1
            cursors[stream] = phone["end"]
    return selected
