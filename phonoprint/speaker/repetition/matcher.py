"""Decides how much agreement with a reference shows the same audio, not just the same words.

Two decodings of one recording agree in phone boundaries at a constant time offset. Two utterances
of one sentence agree in labels, but their offset drifts. Weights and thresholds are derived from
the reference's time grid and size, and from the streams that the query has.
"""

import math

import numpy as np

from phonoprint.arrays import Float64Array, RecordArray
from phonoprint.speaker.repetition import alignment
from phonoprint.speaker.repetition.alignment import MAX_ERROR_FRAMES, SearchLimits, TokenWeights
from phonoprint.speaker.repetition.tokens import MAX_DURATION_FRAMES, TokenArray

ANY_OFFSET = 2**62
MIN_REPLAY_SCORE = 4.4  # the total of a call's match scores
_TOKEN_COST = 0.35
_SAME_LABEL_WEIGHTS = (0.95, 0.5, 0.2)  # by error in frames, on a 10 ms grid
_OTHER_LABEL_WEIGHTS = (0.75, 0.7)
# Agreement in a long phone is less likely to be chance.
_TYPICAL_DURATION_FRAMES, _DURATION_GAIN_EXPONENT, _DURATION_GAIN_RANGE = 9, 0.8, (0.6, 1.5)
# The streams of one recording are correlated (exponent 1 if identical), but less so on coarse
# grids, where each has its own rounding errors.
_EXPONENT_GRID_FRAMES, _STREAM_EXPONENTS = (2.5, 4.0), (0.95, 0.75)
# The best chance score grows with the logarithm of the number of token pairs in a stream.
_MIN_CHANCE_SCORE, _CHANCE_SLOPE, _MIN_PAIR_COUNT = 4.4, 1.3, 10_000
_GRID_FRAMES = np.arange(1, 12.25, 0.25)  # the time grids that are detected
_GRID_COSINES = np.cos(2 * np.pi * np.arange(MAX_DURATION_FRAMES + 1)[:, None] / _GRID_FRAMES)
_MIN_GRID_COHERENCE = 0.7
_GRID_GAINS = np.floor(_GRID_FRAMES) ** 0.38  # restores the spread that `_blur_weights` reduces


def _blur_weights(weights: tuple[float, ...]) -> Float64Array:
    """Return the expected weight by `[grid, error]`, given that both boundaries were rounded."""
    true_errors = np.arange(1 - len(weights), len(weights))
    distances = np.abs(np.arange(MAX_ERROR_FRAMES + 1)[:, None] - true_errors)
    grids = _GRID_FRAMES[:, None, None]
    blurred: Float64Array = (np.maximum(grids - distances, 0) / grids**2) @ np.take(
        weights, np.abs(true_errors)
    )
    return blurred


_SAME_LABEL_TABLE = _blur_weights(_SAME_LABEL_WEIGHTS)
_OTHER_LABEL_TABLE = _blur_weights(_OTHER_LABEL_WEIGHTS)
_DURATION_GAINS = np.clip(
    (np.arange(MAX_DURATION_FRAMES + 1) / _TYPICAL_DURATION_FRAMES) ** _DURATION_GAIN_EXPONENT,
    *_DURATION_GAIN_RANGE,
)


class AudioMatcher:
    """Finds the audio of `reference` in queries."""

    def __init__(self, reference: TokenArray) -> None:
        self._reference = reference
        self._index = alignment.index_bigrams(reference)
        interval_counts = alignment.count_intervals(reference)
        self._stream_lengths = interval_counts.sum(axis=1)
        grid_indices = _detect_grids(interval_counts)
        gains = _GRID_GAINS[grid_indices] * (self._stream_lengths > 0)
        finest_grid = _GRID_FRAMES[grid_indices][gains > 0].min(initial=np.inf)
        self._stream_exponent = np.interp(finest_grid, _EXPONENT_GRID_FRAMES, _STREAM_EXPONENTS)
        self._weights = TokenWeights(
            costs=gains * _TOKEN_COST,
            same_label=gains[:, None] * _SAME_LABEL_TABLE[grid_indices],
            other_label=gains[:, None] * _OTHER_LABEL_TABLE[grid_indices],
            duration_gains=_DURATION_GAINS,
        )

    def find_matches(
        self, query: TokenArray, margin: float = 0.0, max_offset: int = ANY_OFFSET
    ) -> RecordArray:
        """Return the `alignment.MATCH` records whose score is over `margin` above chance.

        Their `score` is the excess over chance. The reference's time minus the query's is at most
        `max_offset` frames.
        """
        stream_count = len(self._stream_lengths)
        lengths = np.bincount(query["stream"], minlength=stream_count)[:stream_count]
        lengths[self._stream_lengths == 0] = 0
        if not lengths.any():
            return np.empty(0, alignment.MATCH)
        pair_count = max((lengths * self._stream_lengths).max(), _MIN_PAIR_COUNT)
        chance_score = _MIN_CHANCE_SCORE + _CHANCE_SLOPE * math.log(pair_count / _MIN_PAIR_COUNT)
        scale = float((lengths.sum() / lengths.max()) ** -self._stream_exponent)
        limits = SearchLimits(scale, chance_score + margin, max_offset)
        matches = alignment.find_matches(query, self._reference, self._index, self._weights, limits)
        matches["score"] -= chance_score
        return matches


def _detect_grids(interval_counts: Float64Array) -> RecordArray:
    """Return, per stream, the index of the coarsest grid that the phone intervals are on."""
    counts = interval_counts[:, 1:]
    is_coherent = counts @ _GRID_COSINES[1:] > _MIN_GRID_COHERENCE * counts.sum(1, keepdims=True)
    indices: RecordArray = (is_coherent * np.arange(len(_GRID_FRAMES))).max(axis=1)
    return indices
