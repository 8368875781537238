"""Compiled kernels that find where two token sequences agree at a constant time offset.

The search is seed-and-extend. Phone bigrams that both sequences contain vote for an offset. The
best offset of each second of the query is extended in both directions while the score grows.
"""

from typing import NamedTuple

import numpy as np
from numba import njit
from numba.extending import register_jitable

from phonoprint.arrays import Float64Array, Int32Array, Int64Array, IntArray, RecordArray
from phonoprint.speaker.repetition.tokens import (
    LABEL_COUNT,
    MAX_DURATION_FRAMES,
    STREAM_COUNT,
    TokenArray,
)

# `start` and `end` are query frames; adding `offset` gives the reference's.
MATCH = np.dtype([("start", "<i8"), ("end", "<i8"), ("offset", "<i8"), ("score", "<f8")])
MAX_ERROR_FRAMES = 8  # boundaries that are farther apart are not compared
_VOTE_SLOT_COUNT, _BUCKET_COUNT = 1 << 14, 1 << 14
_VOTE_WEIGHT = 4  # can be halved twice
_NO_INDEX = -1
_BLOCK_FRAMES = 100
_MAX_SEEDS_PER_BIGRAM = 200  # keeps the time linear for input of few distinct labels
_MAX_SCORE_DROP = 5.0
_EXACT_RUN_LENGTH, _EXACT_TOKEN_SCORE = 12, 1.5  # identical tokens are a copy on any time grid


class BigramIndex(NamedTuple):
    """A hash table of the reference's bigrams."""

    bucket_offsets: Int32Array  # [bucket]: its first index in `starts`
    starts: Int64Array  # the frame at which each bigram's second token starts, by bucket and time


class TokenWeights(NamedTuple):
    """The terms of a query token's score. An error is the distance of two boundaries in frames."""

    costs: Float64Array  # [stream]: subtracted from every token; 0 if the reference lacks it
    same_label: Float64Array  # [stream, error]: for each boundary of a token of the same label
    other_label: Float64Array  # [stream, error]: for the end of a token of another label
    duration_gains: Float64Array  # [duration]: a factor of `same_label`


class SearchLimits(NamedTuple):
    score_scale: float  # a factor of every token's score
    min_score: float
    max_offset: int


@njit(cache=True, nogil=True)
def _hash_bigrams(tokens: TokenArray) -> Int32Array:
    """Return the bucket of each token together with its predecessor in the same stream."""
    buckets, previous_labels = np.empty(len(tokens), np.int32), np.zeros(STREAM_COUNT, np.int64)
    for i in range(len(tokens)):
        stream, label = tokens[i]["stream"], tokens[i]["label"]
        bigram = (stream * LABEL_COUNT + previous_labels[stream]) * LABEL_COUNT + label
        buckets[i] = (bigram * 0x9E3779B1 >> 18) % _BUCKET_COUNT
        previous_labels[stream] = label
    return buckets


@njit(cache=True, nogil=True)
def index_bigrams(tokens: TokenArray) -> BigramIndex:
    """Build the index of a reference."""
    buckets, offsets = _hash_bigrams(tokens), np.zeros(_BUCKET_COUNT + 1, np.int32)
    for bucket in buckets:
        offsets[bucket] += 1
    for bucket in range(_BUCKET_COUNT):
        offsets[bucket + 1] += offsets[bucket]
    starts = np.empty(len(tokens), np.int64)
    for i in range(len(tokens) - 1, -1, -1):
        offsets[buckets[i]] -= 1
        starts[offsets[buckets[i]]] = tokens[i]["end"] - tokens[i]["duration"]
    return BigramIndex(offsets, starts)


@njit(cache=True, nogil=True)
def count_intervals(tokens: TokenArray) -> Float64Array:
    """Count by `[stream, frames since the previous end]`; column 0 has the tokens after pauses."""
    stream_count = 1 + tokens["stream"].max() if len(tokens) else 0
    interval_counts = np.zeros((stream_count, MAX_DURATION_FRAMES + 1))
    previous_ends = np.full(stream_count, np.iinfo(np.int32).min * 2)
    for token in tokens:
        stream = token["stream"]
        interval, previous_ends[stream] = token["end"] - previous_ends[stream], token["end"]
        interval_counts[stream, interval if 0 < interval <= MAX_DURATION_FRAMES else 0] += 1
    return interval_counts


@njit(cache=True, nogil=True)
def find_matches(
    query: TokenArray,
    reference: TokenArray,
    index: BigramIndex,
    weights: TokenWeights,
    limits: SearchLimits,
) -> RecordArray:
    """Return the matches that exceed `limits.min_score`, in time order, with no token in two."""
    buckets, votes = _hash_bigrams(query), np.zeros(_VOTE_SLOT_COUNT + 2, np.int16)
    matches, match_count = np.empty(len(query), MATCH), 0
    position = first_unmatched = 0
    while position < len(query):
        block_end = query[position]["end"] + _BLOCK_FRAMES
        for slot in range(len(votes)):  # earlier blocks' votes decay
            votes[slot] >>= 1
        best_votes, seed, seed_offset = 0, _NO_INDEX, 0
        while position < len(query) and query[position]["end"] < block_end:
            bucket = buckets[position]
            start = query[position]["end"] - query[position]["duration"]
            first, end = index.bucket_offsets[bucket], index.bucket_offsets[bucket + 1]
            for j in range(first, min(end, first + _MAX_SEEDS_PER_BIGRAM)):
                offset = index.starts[np.uint32(j)] - start
                if offset > limits.max_offset:
                    break
                vote_count = _add_vote(votes, offset)
                if vote_count > best_votes:
                    best_votes, seed, seed_offset = vote_count, position, offset
            position += 1
        if seed == _NO_INDEX:
            continue
        best_score, next_unmatched = limits.min_score, first_unmatched
        for offset in (seed_offset, seed_offset - 1, seed_offset + 1):
            left_score, left_count = _extend_match(
                query[first_unmatched:seed][::-1], reference, offset, weights, limits.score_scale
            )
            right_score, right_count = _extend_match(
                query[seed:], reference, offset, weights, limits.score_scale
            )
            score = left_score + right_score
            if score > best_score:
                best_score, next_unmatched = score, seed + right_count
                match, first = matches[match_count], query[seed - left_count]
                match["start"] = first["end"] - first["duration"]
                match["end"] = query[next_unmatched - 1]["end"]
                match["offset"], match["score"] = offset, score
            if score < limits.min_score / 3:  # a neighboring offset cannot make up the rest
                break
        if next_unmatched > first_unmatched:
            position = first_unmatched = next_unmatched
            match_count += 1
    return matches[:match_count]


@register_jitable
def _add_vote(votes: IntArray, offset: int) -> int:
    """Vote for `offset`, and return its votes plus half of those of the adjacent offsets."""
    slot = offset & (_VOTE_SLOT_COUNT - 1)
    votes[slot + 1] += _VOTE_WEIGHT
    count: int = votes[slot + 1] + ((votes[slot] + votes[slot + 2]) >> 1)
    return count


@njit(cache=True, nogil=True)
def _extend_match(
    tokens: TokenArray, reference: TokenArray, offset: int, weights: TokenWeights, scale: float
) -> tuple[float, int]:
    """Return the score and length of the best prefix of `tokens`, which may be in reverse order."""
    if not len(tokens):
        return 0.0, 0
    position = np.searchsorted(reference["end"], tokens[0]["end"] + offset)
    score = best_score = 0.0
    best_length = exact_run_length = 0
    for i in range(len(tokens)):
        token = tokens[i]
        stream, end = token["stream"], token["end"] + offset
        if stream >= len(weights.costs) or not weights.costs[stream]:
            continue
        while position > 0 and reference[position - 1]["end"] >= end - MAX_ERROR_FRAMES:
            position -= 1
        while position < len(reference) and reference[position]["end"] < end - MAX_ERROR_FRAMES:
            position += 1
        token_score, is_exact = 0.0, False
        for other in reference[position : position + 2 * MAX_ERROR_FRAMES * len(weights.costs)]:
            if other["end"] > end + MAX_ERROR_FRAMES:
                break
            if other["stream"] != stream:
                continue
            end_error = abs(other["end"] - end)
            if other["label"] == token["label"]:
                start_error = abs(other["end"] - other["duration"] - end + token["duration"])
                weight = weights.same_label[stream, end_error]
                weight += weights.same_label[stream, min(start_error, MAX_ERROR_FRAMES)]
                weight *= weights.duration_gains[token["duration"]]
                is_exact |= start_error + end_error == 0
            else:
                weight = weights.other_label[stream, end_error]
            token_score = max(token_score, weight)
        token_score -= weights.costs[stream]
        exact_run_length = exact_run_length + 1 if is_exact else 0
        if exact_run_length >= _EXACT_RUN_LENGTH:
            token_score = max(token_score, _EXACT_TOKEN_SCORE)
        score += scale * token_score
        if score > best_score:
            best_score, best_length = score, i + 1
        elif score < best_score - _MAX_SCORE_DROP:
            break
    return best_score, best_length
