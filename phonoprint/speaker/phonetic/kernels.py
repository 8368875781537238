"""Compiled kernels that score a call's term counts against templates."""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from phonoprint.arrays import (
    BoolArray,
    Float32Array,
    Float64Array,
    Int8Array,
    Int32Array,
    RecordArray,
    UInt16Array,
)
from phonoprint.speaker.evidence import (
    COVERAGE,
    ENROLLMENT_SECONDS,
    FIRST_STREAM_SCORE,
    NORMALIZED_SCORE,
    RAW_SCORE,
    RECENT_SCORE,
    RECENT_SECONDS,
    SCORE_SCALE,
    TEST_SECONDS,
)
from phonoprint.speaker.phonetic.counting import (
    CountStatistics,
    ExtractionState,
    ScoringTables,
    count_events,
)
from phonoprint.speaker.phonetic.features import BIGRAM, DURATION, TRIGRAM, find_untimed_streams

# Vector forms: square roots of the probabilities; weighted probabilities; and those scaled to
# unit length in each stream.
ROOTS, WEIGHTED, UNIT_WEIGHTED = range(3)
MEAN, VARIANCE = range(2)  # the last axis of `TemplateBatch.impostor_moments`
_BACKGROUND_PROJECTION = 0
_MAX_UNKNOWN_FRACTION = 0.05
_MIN_SIMILARITY, _SIMILARITY_NOISE = 0.77, 0.6  # the noise is divided by seconds of speech


class TemplateBatch(NamedTuple):
    """Stacked templates. The field order is the stored layout of a template."""

    weights: Int8Array  # [template, column]
    scales: Float32Array  # [template, block]; 0 where the enrollment had no evidence
    offsets: Float32Array  # [template, block, log2 of seconds]
    impostor_moments: Float32Array  # [template, stream, MEAN or VARIANCE]
    enrollment_seconds: Float32Array  # [template]


class BlockQuality(NamedTuple):
    """How usable each block of one call is."""

    weights: Float64Array  # [block], from 0 to 1
    log_seconds: Float64Array  # [block]: log2, clipped to the range of the tables
    background_similarity: Float64Array  # [block]; 1 is expected at any length
    is_mismatched: BoolArray  # [stream]
    is_untimed: BoolArray  # [stream]
    speech_seconds: float  # of the fullest usable stream, at the background's speaking rate


@njit(cache=True, nogil=True)
def assess_blocks(
    tables: ScoringTables, streams: RecordArray, statistics: CountStatistics
) -> BlockQuality:
    """Weight the blocks of a call, and exclude those that are unlike any background speech.

    Such a block has another phone set, synthetic times or likelihoods on another scale.
    """
    blocks, means, totals = tables.blocks, tables.projection_means, statistics.totals
    block_seconds, log_seconds = np.zeros(len(blocks)), np.zeros(len(blocks))
    similarity, is_mismatched = np.ones(len(blocks)), np.empty(len(streams), np.bool_)
    for s in range(len(streams)):
        max_unknown_count = 2 + _MAX_UNKNOWN_FRACTION * streams[s]["phone_count"]
        is_mismatched[s] = streams[s]["unknown_count"] > max_unknown_count
    is_untimed, speech_seconds, p = find_untimed_streams(streams), 0.0, _BACKGROUND_PROJECTION
    for b, block in enumerate(blocks):
        if totals[b] and tables.rates[b]:
            block_seconds[b] = seconds = totals[b] / tables.rates[b]
            log_seconds[b] = min(max(math.log2(seconds), 0.0), means.shape[1] - 1.001)
            lower, fraction = int(log_seconds[b]), log_seconds[b] % 1
            expected = means[b, lower, p] * (1 - fraction) + means[b, lower + 1, p] * fraction
            product = statistics.products[b, p] * tables.projection_scales[b, p]
            similarity[b] = product / math.sqrt(totals[b]) / expected
            if similarity[b] < _MIN_SIMILARITY - _SIMILARITY_NOISE / seconds:
                block_seconds[b] = 0
                is_mismatched[block["stream"]] |= block["term_type"] == BIGRAM
                is_untimed[block["stream"]] |= block["term_type"] == DURATION
    for b, block in enumerate(blocks):
        s, t = block["stream"], block["partner"]
        lacks_times = block["term_type"] > TRIGRAM and (is_untimed[s] or is_untimed[t])
        if is_mismatched[s] or is_mismatched[t] or lacks_times:
            block_seconds[b] = 0
        elif block["term_type"] == BIGRAM:
            speech_seconds = max(speech_seconds, block_seconds[b])
    weights = np.zeros(len(blocks))
    if speech_seconds:
        for b in range(len(blocks)):  # a stream that stopped early is noisier than the others
            weights[b] = min(1.5 * block_seconds[b] / speech_seconds, 1.0)
    return BlockQuality(weights, log_seconds, similarity, is_mismatched, is_untimed, speech_seconds)


@njit(cache=True, nogil=True, fastmath=True)
def compute_dot_product(weights: Int8Array | Float32Array, vector: Float32Array) -> float:
    """Return the dot product in single precision, with no temporary array."""
    total = np.float32(0)
    for i in range(len(vector)):
        total += np.float32(weights[i]) * vector[i]
    return float(total)


@njit(cache=True, nogil=True, fastmath=True)
def compute_vector(
    blocks: RecordArray,
    vector_form: int,
    term_weights: Float32Array,
    counts: UInt16Array,
    totals: Int32Array,
) -> Float32Array:
    """Return the feature vector of a call's counts. Probabilities sum to 1 in each block."""
    vector, stream_start = np.empty(len(counts), np.float32), 0
    for b in range(len(blocks)):
        start, end = blocks[b]["start"], blocks[b]["end"]
        block_counts, output = counts[start:end], vector[start:end]
        scale = np.float32(1 / max(totals[b], 1))
        if vector_form == ROOTS:
            for i in range(len(block_counts)):
                output[i] = np.sqrt(np.float32(block_counts[i]) * scale)
            continue
        weights = term_weights[start:end]
        for i in range(len(block_counts)):
            output[i] = np.float32(block_counts[i]) * scale * weights[i]
        ends_stream = b + 1 == len(blocks) or blocks[b + 1]["stream"] != blocks[b]["stream"]
        if vector_form == UNIT_WEIGHTED and ends_stream:
            output, stream_start = vector[stream_start:end], end
            scale = np.float32(1 / max(math.sqrt(compute_dot_product(output, output)), 1e-12))
            for i in range(len(output)):
                output[i] *= scale
    return vector


@njit(cache=True, nogil=True)
def _compute_cohort_std(
    tables: ScoringTables,
    statistics: CountStatistics,
    log_seconds: Float64Array,
    weights: Float64Array,
) -> float:
    """Return the root mean square of the cohort's scores for a call, under these block weights."""
    scales, means = tables.projection_scales, tables.projection_means
    scores = np.zeros(scales.shape[1], np.float32)
    for b in range(len(weights)):
        if weights[b]:
            lower, fraction = int(log_seconds[b]), log_seconds[b] % 1
            gain = np.float32(weights[b] / math.sqrt(statistics.totals[b]))
            below, above = (
                np.float32(weights[b] * (1 - fraction)),
                np.float32(weights[b] * fraction),
            )
            for p in range(len(scores)):
                expected = means[b, lower, p] * below + means[b, lower + 1, p] * above
                scores[p] += np.float32(statistics.products[b, p]) * scales[b, p] * gain - expected
    sum_of_squares = max_score = 0.0
    for p in range(_BACKGROUND_PROJECTION + 1, len(scores)):
        sum_of_squares += scores[p] ** 2
        max_score = max(max_score, scores[p])
    # The best match is excluded, since the caller may be in the cohort.
    sum_of_squares = max(sum_of_squares - max_score**2, 0.1 * sum_of_squares, 1e-12)
    std, weight = math.sqrt(sum_of_squares / (len(scores) - 1)), tables.cohort_weight
    return float(std**weight * tables.expected_cohort_std ** (1 - weight))


@njit(cache=True, nogil=True)
def _score_counts(
    tables: ScoringTables, streams: RecordArray, statistics: CountStatistics, batch: TemplateBatch
) -> Float64Array:
    """Return a score table with a row per template, without the columns for recent speech."""
    quality, blocks = assess_blocks(tables, streams, statistics), tables.blocks
    vector = compute_vector(
        blocks, tables.vector_form, tables.term_weights, statistics.counts, statistics.totals
    )
    stream_count, uses_roots = len(streams), tables.vector_form == ROOTS
    table = np.zeros((len(batch.enrollment_seconds), FIRST_STREAM_SCORE + stream_count))
    block_weights, stream_weights = np.zeros(len(blocks)), np.zeros(stream_count)
    cohort_std = 0.0  # reused while consecutive templates have the same blocks
    for k in range(len(table)):
        row = table[k]
        stream_weights[:] = 0
        for b, block in enumerate(blocks):
            weight = quality.weights[b] if batch.scales[k, b] else 0.0
            if weight != block_weights[b]:
                block_weights[b], cohort_std = weight, 0.0
            if weight:
                s, start, end = block["stream"], block["start"], block["end"]
                lower, fraction = int(quality.log_seconds[b]), quality.log_seconds[b] % 1
                expected = batch.offsets[k, b, lower] * (1 - fraction)
                expected += batch.offsets[k, b, lower + 1] * fraction
                product = compute_dot_product(batch.weights[k, start:end], vector[start:end])
                score = (product * batch.scales[k, b] - expected) * (weight if uses_roots else 1.0)
                row[FIRST_STREAM_SCORE + s] += score / 2
                row[FIRST_STREAM_SCORE + block["partner"]] += score / 2
                row[COVERAGE] += weight * tables.shares[b]
                if block["term_type"] <= TRIGRAM:
                    stream_weights[s] = max(stream_weights[s], weight)
                    seconds = min(statistics.totals[b] / tables.rates[b], quality.speech_seconds)
                    row[TEST_SECONDS] = max(row[TEST_SECONDS], seconds)
        total_weight = total = mean = variance = 0.0
        for s in range(stream_count):
            if stream_weights[s]:
                weight = 1.0 if uses_roots else stream_weights[s]
                total_weight += weight
                total += weight * row[FIRST_STREAM_SCORE + s]
                mean += weight * batch.impostor_moments[k, s, MEAN]
                variance += weight * batch.impostor_moments[k, s, VARIANCE]
            else:
                row[FIRST_STREAM_SCORE + s] = np.nan
        row[ENROLLMENT_SECONDS], row[SCORE_SCALE] = batch.enrollment_seconds[k], 1.0
        if total_weight and uses_roots:
            if not cohort_std:
                cohort_std = _compute_cohort_std(
                    tables, statistics, quality.log_seconds, block_weights
                )
            row[RAW_SCORE], row[SCORE_SCALE] = total, cohort_std
            row[NORMALIZED_SCORE] = total / cohort_std
        elif total_weight:  # assumes independent streams, which overstates the harm of losing one
            row[RAW_SCORE] = total / total_weight
            row[SCORE_SCALE] = math.sqrt(variance * stream_count) / total_weight
            row[NORMALIZED_SCORE] = (total - mean) / total_weight / row[SCORE_SCALE]
    return table


@njit(cache=True, nogil=True)
def score_templates(
    tables: ScoringTables,
    state: ExtractionState,
    statistics: CountStatistics,
    batch: TemplateBatch,
    include_recent: bool,
) -> Float64Array:
    """Return a score table. `include_recent` takes effect once the ring buffer is full."""
    table = _score_counts(tables, state.streams, statistics, batch)
    if include_recent and state.ring_state[0]["is_full"]:
        recent = CountStatistics(
            np.zeros_like(statistics.counts),
            np.zeros_like(statistics.totals),
            np.zeros_like(statistics.products),
        )
        count_events(state.recent_events, tables, recent)
        recent_table = _score_counts(tables, state.streams, recent, batch)
        for k in range(len(table)):
            table[k, RECENT_SCORE] = recent_table[k, NORMALIZED_SCORE]
            table[k, RECENT_SECONDS] = recent_table[k, TEST_SECONDS]
    return table
