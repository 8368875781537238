"""Incremental feature extraction: phones in; N-gram, duration, likelihood and overlap events out.

A term is one countable feature, such as a bigram. A block is the terms of one type in one stream
or, for overlaps, in one pair of streams. An event is a term's index and a weight, in one integer.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numba.extending import register_jitable

from phonoprint.arrays import BoolArray, Float32Array, Int32Array, Int64Array, RecordArray
from phonoprint.data.inventory import Inventory
from phonoprint.data.phone_array import FRAMES_PER_SECOND, PhoneArray

UNIGRAM, BIGRAM, TRIGRAM, DURATION, LIKELIHOOD, OVERLAP = range(6)  # term types
PARTNER_COUNT = 2  # a stream is paired with the next two, which covers every pair of five streams
# Tokens that post-processing inserts. A phone's token is its label id plus MARKER_COUNT.
NO_TOKEN, START, END, PAUSE, MARKER_COUNT = -1, 0, 1, 2, 3
MIN_PHONE_FRAMES, MAX_PAUSE_FRAMES = 3, 50  # as in the paper
MAX_PHONE_FRAMES = 48  # that count as speech or as overlap
HISTORY_LENGTH = 32  # phones retained per stream, for overlaps with phones that have not ended
WEIGHT_BITS = 3
WEIGHT_MASK = (1 << WEIGHT_BITS) - 1

# These two layouts are part of the stored session state.
STREAM_STATE = np.dtype(
    [
        ("last_token", "<i4"),
        ("previous_token", "<i4"),
        ("silence_frames", "<i4"),
        ("last_end", "<i4"),
        ("last_duration", "<i4"),
        ("speech_frames", "<i4"),
        ("phone_count", "<i4"),
        ("unknown_count", "<i4"),
        ("equal_duration_count", "<i4"),
        ("history_length", "<i4"),
    ]
)
SPAN = np.dtype([("start", "<i4"), ("end", "<i4"), ("label", "<i4")])
# A stream's range in an array of spans: its history, then its new phones.
_SPAN_RANGE = np.dtype([("start", "i8"), ("first_new", "i8"), ("end", "i8")])


class FeatureIndex(NamedTuple):
    """Assigns an index to every possible term."""

    label_offsets: Int64Array  # [stream + 1], into the next two fields
    is_silence: BoolArray  # [label]
    quartiles: Float32Array  # [label, duration or log-likelihood per frame, 3]
    term_offsets: Int64Array  # [stream, term type or OVERLAP + partner]; -1 if there is no block


def compute_label_offsets(inventory: Inventory) -> Int64Array:
    """Return where each stream's labels start, and the last ends, in a list of all labels."""
    return np.cumsum([0, *map(len, inventory.labels)])


def select_speech_phones(phones: PhoneArray, inventory: Inventory) -> PhoneArray:
    """Return the phones that post-processing retains."""
    labels = compute_label_offsets(inventory)[phones["stream"]] + phones["label"]
    is_retained = phones["speech"] & ~np.hstack(inventory.is_silence)[labels]
    return phones.compress(is_retained & (phones["end"] - phones["start"] >= MIN_PHONE_FRAMES))


def compute_speech_seconds(phones: PhoneArray, inventory: Inventory) -> float:
    """Return the seconds of speech in the longest stream, without a model."""
    phones = select_speech_phones(phones, inventory)
    frames = np.minimum(phones["end"] - phones["start"], MAX_PHONE_FRAMES)
    return float(np.bincount(phones["stream"], frames, minlength=1).max()) / FRAMES_PER_SECOND


def create_stream_states(stream_count: int) -> tuple[RecordArray, RecordArray]:
    """Return the initial states and histories for `extract_events`."""
    states = np.zeros(stream_count, STREAM_STATE)
    states["last_token"] = states["previous_token"] = NO_TOKEN
    states["last_end"] = np.iinfo(np.int32).min
    return states, np.zeros((stream_count, HISTORY_LENGTH), SPAN)


@njit(cache=True, nogil=True)
def find_untimed_streams(states: RecordArray) -> BoolArray:
    """Mark the streams with synthetic times: most phones last as long as the one before."""
    is_untimed = np.empty(len(states), np.bool_)
    for s in range(len(states)):
        is_untimed[s] = 2 * states[s]["equal_duration_count"] > states[s]["phone_count"] + 4
    return is_untimed


@njit(cache=True, nogil=True)
def extract_events(
    phones: PhoneArray, index: FeatureIndex, states: RecordArray, history: RecordArray
) -> Int32Array:
    """Post-process the next phones as the paper does, and return the events that they complete.

    Updates `states` and `history`. Raises `ValueError` unless `phones` is grouped by stream.
    """
    stream_count = len(states)
    capacity = (11 + 2 * PARTNER_COUNT) * len(phones) + 2 * PARTNER_COUNT * history.size
    events = np.empty(capacity, np.int32)
    spans = np.empty(len(phones) + history.size, SPAN)
    ranges = np.empty(stream_count, _SPAN_RANGE)
    event_count = position = span_count = 0
    for s in range(stream_count):
        state, offsets, first_label = states[s], index.term_offsets[s], index.label_offsets[s]
        label_count = index.label_offsets[s + 1] - first_label
        base = label_count + MARKER_COUNT
        ranges[s]["start"] = span_count
        for i in range(state["history_length"]):
            spans[span_count] = history[s, i]
            span_count += 1
        ranges[s]["first_new"] = span_count
        while position < len(phones) and phones[position]["stream"] == s:
            phone = phones[position]
            position += 1
            start, end = np.int64(phone["start"]), np.int64(phone["end"])
            label = int(np.int64(phone["label"])) if phone["label"] < label_count else 0
            duration, previous_end = end - start, state["last_end"]
            state["last_end"] = end
            is_silence = index.is_silence[first_label + label] or not phone["speech"]
            silence = state["silence_frames"] + max(start - previous_end, 0)
            silence = min(silence + (duration if is_silence else 0), MAX_PAUSE_FRAMES + 1)
            state["silence_frames"] = silence
            if not phone["speech"] or duration < MIN_PHONE_FRAMES:
                continue
            span = spans[span_count]
            span["start"] = max(start, previous_end, end - MAX_PHONE_FRAMES)
            span["end"], span["label"] = end, label
            span_count += 1
            if is_silence:
                continue
            state["silence_frames"] = 0
            state["speech_frames"] += min(duration, MAX_PHONE_FRAMES)
            state["phone_count"] += 1
            state["unknown_count"] += label == 0
            state["equal_duration_count"] += duration == state["last_duration"]
            state["last_duration"] = duration
            if state["last_token"] == NO_TOKEN:
                event_count = _add_ngrams(START, base, state, offsets, events, event_count)
            elif silence > MAX_PAUSE_FRAMES:
                event_count = _add_ngrams(END, base, state, offsets, events, event_count)
                event_count = _add_ngrams(START, base, state, offsets, events, event_count)
            elif silence >= MIN_PHONE_FRAMES:
                event_count = _add_ngrams(PAUSE, base, state, offsets, events, event_count)
            token = label + MARKER_COUNT
            event_count = _add_ngrams(token, base, state, offsets, events, event_count)
            for term_type in range(DURATION, LIKELIHOOD + 1):
                value = duration if term_type == DURATION else phone["log_likelihood"] / duration
                if offsets[term_type] >= 0 and math.isfinite(np.float32(value)):
                    term = offsets[term_type] + 4 * label
                    for i in range(3):
                        quartile = index.quartiles[first_label + label, term_type - DURATION, i]
                        term += np.float32(value) > quartile
                    events[event_count] = term << WEIGHT_BITS | 1
                    event_count += 1
        ranges[s]["end"] = span_count
        state["history_length"] = length = min(span_count - ranges[s]["start"], HISTORY_LENGTH)
        for i in range(length):
            history[s, i] = spans[span_count - length + i]
    if position < len(phones):
        raise ValueError("phones must be grouped by stream, and of this model's streams")
    for s in range(stream_count):
        for partner in range(PARTNER_COUNT):
            offset = index.term_offsets[s, OVERLAP + partner]
            if offset >= 0:
                t = (s + partner + 1) % stream_count
                event_count = _add_overlaps(spans, ranges, index, s, t, offset, events, event_count)
    return events[:event_count]


@register_jitable
def _add_ngrams(
    token: int, base: int, state: Any, offsets: Int64Array, events: Int32Array, count: int
) -> int:
    """Append to `events[:count]` each N-gram that ends in `token`, and return the new count."""
    last, previous = state["last_token"], state["previous_token"]
    state["previous_token"], state["last_token"] = last, token
    if offsets[UNIGRAM] >= 0:
        events[count] = (offsets[UNIGRAM] + token) << WEIGHT_BITS | 1
        count += 1
    if last != NO_TOKEN:
        events[count] = (offsets[BIGRAM] + last * base + token) << WEIGHT_BITS | 1
        count += 1
    if offsets[TRIGRAM] >= 0 and previous != NO_TOKEN:
        term = offsets[TRIGRAM] + (previous * base + last) * base + token
        events[count] = term << WEIGHT_BITS | 1
        count += 1
    return count


@njit(cache=True, nogil=True)
def _add_overlaps(
    spans: RecordArray,
    ranges: RecordArray,
    index: FeatureIndex,
    s: int,
    t: int,
    term_offset: int,
    events: Int32Array,
    count: int,
) -> int:
    """Append an event per overlapping pair of phones in streams `s` and `t`; return the new count.

    The weight is the rounded square root of the overlap in frames, at most 4.
    """
    labels_s, labels_t = index.label_offsets[s], index.label_offsets[t]
    base = index.label_offsets[t + 1] - labels_t
    start_s, i, end_s = ranges[s]["start"], ranges[s]["first_new"], ranges[s]["end"]
    start_t, j, end_t = ranges[t]["start"], ranges[t]["first_new"], ranges[t]["end"]
    if i == end_s and j == end_t:
        return count
    if i > start_s and j > start_t:  # resume where the previous merge stopped
        merged_until = min(spans[i - 1]["end"], spans[j - 1]["end"])
        while i > start_s and spans[i - 1]["end"] > merged_until:
            i -= 1
        while j > start_t and spans[j - 1]["end"] > merged_until:
            j -= 1
    else:
        i, j = start_s, start_t
    while i < end_s and j < end_t:
        a, b = spans[i], spans[j]
        frames = min(a["end"], b["end"]) - max(a["start"], b["start"])
        weight = 1 + (frames > 2) + (frames > 6) + (frames > 12)
        events[count] = (term_offset + a["label"] * base + b["label"]) << WEIGHT_BITS | weight
        is_silence = (
            index.is_silence[labels_s + a["label"]] & index.is_silence[labels_t + b["label"]]
        )
        count += (frames > 0) & ~is_silence
        i += a["end"] <= b["end"]
        j += b["end"] <= a["end"]
    return count
