"""Compiled kernels that update a call's term counts, and their projections, from events."""

from typing import NamedTuple

import numpy as np
from numba import njit

from phonoprint.arrays import (
    Float32Array,
    Float64Array,
    Int8Array,
    Int32Array,
    RecordArray,
    UInt16Array,
)
from phonoprint.data.phone_array import PhoneArray
from phonoprint.speaker.phonetic.features import (
    WEIGHT_BITS,
    WEIGHT_MASK,
    FeatureIndex,
    extract_events,
)

# `start` and `end` delimit columns of the count vector. `partner` is `stream` except for overlaps.
BLOCK = np.dtype(
    [("term_type", "i8"), ("stream", "i8"), ("partner", "i8"), ("start", "i8"), ("end", "i8")]
)
RING_STATE = np.dtype([("position", "<i4"), ("is_full", "<i4"), ("reserved", "<i4")])  # stored
BLOCK_BITS = 8  # a slot is a column and a block index, in one integer
BLOCK_MASK = (1 << BLOCK_BITS) - 1
ROOT_SCALE = 64  # square roots are summed in fixed point, so that the order of events cannot matter
_MAX_COUNT, _MAX_BLOCK_TOTAL = 60_000, 1 << 20
_BATCH_SIZE = 1024
_SLOT, _OLD_COUNT, _NEW_COUNT = range(3)  # rows of an array of count updates


class ScoringTables(NamedTuple):
    """The parameters that the kernels need, for the terms that a model retains."""

    slots: Int32Array  # [term]
    blocks: RecordArray
    rates: Float64Array  # [block]: event weight per second of background speech
    shares: Float64Array  # [block]: its fraction of the evidence
    term_weights: Float32Array  # [column]; unused for `kernels.ROOTS`
    vector_form: int
    # Projection 0 is the background's mean vector; the others are the cohort's templates.
    projections: Int8Array  # [column, projection]
    projection_scales: Float32Array  # [block, projection]
    projection_means: Float32Array  # [block, log2 of seconds, projection], over the background
    # A small cohort's deviation on a call is noisy, so it is shrunk towards the expected one.
    cohort_weight: float
    expected_cohort_std: float


class CountStatistics(NamedTuple):
    """Term counts, and sums that are derived from them."""

    counts: UInt16Array  # [column]
    totals: Int32Array  # [block]
    products: Int32Array  # [block, projection]: with the square roots of the counts


class ExtractionState(NamedTuple):
    """What a call retains between windows, besides its counts."""

    streams: RecordArray  # STREAM_STATE
    history: RecordArray  # SPAN
    ring_state: RecordArray  # one RING_STATE
    recent_events: Int32Array  # a ring buffer


@njit(cache=True, nogil=True)
def _project_updates(
    updates: Int32Array, update_count: int, projections: Int8Array, products: Int32Array
) -> None:
    """Add the effect of the first `update_count` count updates to `products`."""
    deltas = np.empty(update_count, np.int16)
    for i in range(update_count):
        old_root = np.sqrt(np.float32(updates[_OLD_COUNT, i])) * np.float32(ROOT_SCALE)
        new_root = np.sqrt(np.float32(updates[_NEW_COUNT, i])) * np.float32(ROOT_SCALE)
        deltas[i] = np.int32(new_root) - np.int32(old_root)
    for i in range(update_count):  # unsigned indices avoid Numba's checks for negative ones
        column = np.uint32(updates[_SLOT, i] >> BLOCK_BITS)
        block, delta = np.uint8(updates[_SLOT, i]), deltas[i]
        for j in range(projections.shape[1]):
            products[block, j] += np.int32(delta * projections[column, j])


@njit(cache=True, nogil=True)
def recompute_sums(tables: ScoringTables, statistics: CountStatistics) -> None:
    """Derive the totals and products of `statistics` from its counts."""
    counts = statistics.counts
    updates, update_count = np.zeros((3, len(counts) + 1), np.int32), 0
    for b in range(len(tables.blocks)):
        total = 0
        for column in range(tables.blocks[b]["start"], tables.blocks[b]["end"]):
            updates[_SLOT, update_count] = column << BLOCK_BITS | b
            updates[_NEW_COUNT, update_count] = counts[column]
            total += counts[column]
            update_count += counts[column] > 0
        statistics.totals[b] = total
    statistics.products[:] = 0
    _project_updates(updates, update_count, tables.projections, statistics.products)


@njit(cache=True, nogil=True)
def count_events(events: Int32Array, tables: ScoringTables, statistics: CountStatistics) -> None:
    """Add `events` to `statistics`. Each step is a separate loop, so that cache misses overlap."""
    counts, totals = statistics.counts, statistics.totals
    slots, updates = tables.slots, np.empty((3, _BATCH_SIZE), np.int32)
    for start in range(0, len(events), _BATCH_SIZE):
        batch, is_near_overflow = events[start : start + _BATCH_SIZE], False
        for i in range(len(batch)):
            updates[_SLOT, i] = slots[np.uint32(batch[i] >> WEIGHT_BITS)]
        for i in range(len(batch)):
            column, block = np.uint32(updates[_SLOT, i] >> BLOCK_BITS), np.uint8(updates[_SLOT, i])
            old_count, weight = counts[column], batch[i] & WEIGHT_MASK
            updates[_OLD_COUNT, i] = old_count
            updates[_NEW_COUNT, i] = counts[column] = old_count + weight
            totals[block] += weight
            is_near_overflow |= (old_count > _MAX_COUNT) | (totals[block] > _MAX_BLOCK_TOTAL)
        _project_updates(updates, len(batch), tables.projections, statistics.products)
        if is_near_overflow:  # after hours of speech; halving preserves the proportions
            for i in range(len(counts)):
                counts[i] = (counts[i] + 1) // 2
            recompute_sums(tables, statistics)


@njit(cache=True, nogil=True)
def add_phones(
    phones: PhoneArray,
    index: FeatureIndex,
    tables: ScoringTables,
    state: ExtractionState,
    statistics: CountStatistics,
) -> int:
    """Count the next phones, and return the frames of speech so far in the longest stream."""
    events = extract_events(phones, index, state.streams, state.history)
    count_events(events, tables, statistics)
    ring, ring_state = state.recent_events, state.ring_state[0]
    position = ring_state["position"]
    for event in events:
        ring[position] = event
        position += 1
        if position == len(ring):
            position, ring_state["is_full"] = 0, 1
    ring_state["position"] = position
    speech_frames = 0
    for stream in state.streams:
        speech_frames = max(speech_frames, stream["speech_frames"])
    return speech_frames
