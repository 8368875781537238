"""The compiled scanner for HTK label lines. `htk.py` interprets its output."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from phonoprint.arrays import Float64Array, Int32Array, RecordArray
from phonoprint.schemas.limits import MAX_TIME_SECONDS

TICKS_PER_SECOND = 10_000_000
MAX_DISTINCT_LABELS = 1 << 16
# Error codes; 0 is success.
MISSING_FIELDS, INVALID_TIMES, INVALID_SCORE, MISSING_SCORE = range(1, 5)
OUT_OF_ORDER, TOO_MANY_LABELS = range(5, 7)
# A byte range of the text. `phone_index` is the number of phones that precede it.
_TEXT_RANGE = np.dtype(
    [(name, np.int64) for name in ("start_byte", "end_byte", "line_number", "phone_index")]
)
_START, _END, _LABEL, _SCORE = range(4)  # field indices
_NEWLINE, _SPACE, _PLUS, _MINUS, _POINT, _ZERO, _NINE, _LETTER_E = b"\n +-.09e"
_POWERS_OF_TEN = 10.0 ** np.arange(23)  # exact, so that one division rounds as `float` does


@njit(cache=True, nogil=True)
def _parse_number(text: NDArray[np.uint8], offset: int, end: int) -> float:
    """Return the value of the decimal number `text[offset:end]`, or NaN if it is invalid."""
    sign = -1.0 if text[offset] == _MINUS else 1.0
    offset += text[offset] == _MINUS or text[offset] == _PLUS
    value, digit_count, point_index = 0.0, 0, -1
    while offset < end:
        if _ZERO <= text[offset] <= _NINE:
            value = value * 10 + (text[offset] - _ZERO)
            digit_count += 1
        elif text[offset] == _POINT and point_index < 0:
            point_index = digit_count
        else:
            break
        offset += 1
    power = point_index - digit_count if point_index >= 0 else 0
    if offset + 1 < end and text[offset] | 32 == _LETTER_E:
        exponent_sign = -1 if text[offset + 1] == _MINUS else 1
        offset += 2 if offset + 2 < end and (exponent_sign < 0 or text[offset + 1] == _PLUS) else 1
        exponent = 0
        while offset < end and _ZERO <= text[offset] <= _NINE and exponent < 1000:
            exponent = exponent * 10 + (text[offset] - _ZERO)
            offset += 1
        power += exponent_sign * exponent
    if offset < end or not digit_count:
        return np.nan
    if -len(_POWERS_OF_TEN) < power <= 0:
        return float(sign * value / _POWERS_OF_TEN[-power])
    return float(sign * value * 10.0**power)


@njit(cache=True, nogil=True)
def scan_lines(
    text: NDArray[np.uint8],
    starts: Float64Array,
    ends: Float64Array,
    scores: Float64Array,
    label_ids: Int32Array,
) -> tuple[int, int, int, RecordArray, RecordArray]:
    """Parse newline-terminated `text` into the four arrays, which need one entry per line.

    Times are written in seconds, and a missing score as NaN. Zero-length labels are skipped.
    Returns the phone count, an error code, the number of the last line read, the `_TEXT_RANGE` of
    each distinct label, and that of each control line (one that does not start with a digit).
    """
    table_size = 2 * min(len(label_ids), MAX_DISTINCT_LABELS) + 1
    hash_table = np.full(table_size, -1, np.int64)  # label ids, with linear probing
    labels = np.empty(table_size, _TEXT_RANGE)
    control_lines = np.empty(len(label_ids), _TEXT_RANGE)
    field_starts, field_ends = np.empty(_SCORE + 1, np.int64), np.empty(_SCORE + 1, np.int64)
    offset = line_number = phone_count = first_index = label_count = control_count = error = 0
    while offset < len(text):
        line_number += 1
        field_count = 0
        while text[offset] != _NEWLINE:
            if text[offset] <= _SPACE:
                offset += 1
                continue
            field_start = offset
            while text[offset] > _SPACE:
                offset += 1
            if field_count <= _SCORE:
                field_starts[field_count], field_ends[field_count] = field_start, offset
            field_count += 1
        offset += 1
        if not field_count:
            continue
        if not _ZERO <= text[field_starts[_START]] <= _NINE:
            record = control_lines[control_count]
            record["start_byte"], record["end_byte"] = field_starts[_START], offset - 1
            record["line_number"], record["phone_index"] = line_number, phone_count
            control_count, first_index = control_count + 1, phone_count
            continue
        if field_count <= _LABEL:
            error = MISSING_FIELDS
            break
        start = _parse_number(text, field_starts[_START], field_ends[_START]) / TICKS_PER_SECOND
        end = _parse_number(text, field_starts[_END], field_ends[_END]) / TICKS_PER_SECOND
        if not 0 <= start <= end <= MAX_TIME_SECONDS:
            error = INVALID_TIMES
            break
        if start == end:
            continue
        score, is_negative = np.nan, False
        if field_count > _SCORE:
            score = _parse_number(text, field_starts[_SCORE], field_ends[_SCORE])
            is_negative = text[field_starts[_SCORE]] == _MINUS
        # A non-numeric fourth field without a minus sign is a word label.
        if abs(score) > 1e12 or (is_negative and np.isnan(score)):
            error = INVALID_SCORE
        elif phone_count > first_index and np.isnan(score) != np.isnan(scores[first_index]):
            error = MISSING_SCORE
        elif phone_count > first_index and end < starts[phone_count - 1]:
            error = OUT_OF_ORDER
        elif label_count == MAX_DISTINCT_LABELS:
            error = TOO_MANY_LABELS
        if error:
            break
        label_start, length = field_starts[_LABEL], field_ends[_LABEL] - field_starts[_LABEL]
        label_hash = 0
        for i in range(label_start, label_start + length):
            label_hash = (label_hash * 16777619 + text[i]) & 0x7FFFFFFF
        slot = ((label_hash * 2654435761 & 0xFFFFFFFF) * table_size) >> 32
        while hash_table[slot] >= 0:
            record = labels[hash_table[slot]]
            other_start, i = record["start_byte"], 0
            if record["end_byte"] - other_start == length:
                while i < length and text[other_start + i] == text[label_start + i]:
                    i += 1
            if i == length:
                break
            slot = slot + 1 if slot + 1 < table_size else 0
        if hash_table[slot] < 0:
            hash_table[slot] = label_count
            record = labels[label_count]
            record["start_byte"], record["end_byte"] = label_start, label_start + length
            record["line_number"], record["phone_index"] = line_number, phone_count
            label_count += 1
        starts[phone_count], ends[phone_count], scores[phone_count] = start, end, score
        label_ids[phone_count] = hash_table[slot]
        phone_count += 1
    return phone_count, error, line_number, labels[:label_count], control_lines[:control_count]
