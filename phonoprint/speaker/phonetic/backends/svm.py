"""The paper's method: for each stream, an SVM of a speaker's calls against the background."""

import numpy as np
from numba import njit

from phonoprint.arrays import BoolArray, Float64Array, IntArray, UInt16Array
from phonoprint.speaker.options import SpeakerOptions
from phonoprint.speaker.phonetic import kernels
from phonoprint.speaker.phonetic.backends.base import Backend, LinearScorer
from phonoprint.speaker.phonetic.background import Background, QuantizedVectors
from phonoprint.speaker.phonetic.vocabulary import Vocabulary

_COST, _MAX_ITERATIONS = 1.0, 100_000
_TEMPLATE_TOLERANCE, _MOMENTS_TOLERANCE = 1e-3, 1e-2
_HOLD_OUT_STRIDE = 4  # every fourth background speaker measures the impostor moments


class SvmBackend(Backend):
    """Weights terms by TFLLR or TFIDF, and ignores terms that the background lacks."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        background: Background,
        options: SpeakerOptions,
        cohort_weight: float,
    ) -> None:
        super().__init__(vocabulary, background, options, cohort_weight)
        counts, blocks = background.counts, vocabulary.blocks
        if options.weighting == "tfllr":
            frequencies = counts.sum(axis=0, dtype=float)
            block_totals = vocabulary.expand_blocks(self._totals.sum(axis=0))
            weights = np.sqrt(block_totals / frequencies.clip(1))
        else:
            self.vector_form, frequencies = kernels.UNIT_WEIGHTED, np.count_nonzero(counts, axis=0)
            weights = np.log(len(counts) / frequencies.clip(1))
        weights[frequencies == 0] = weights[blocks["end"] - 1] = 0
        self._term_weights = weights.astype(np.float32)
        self._vectors = QuantizedVectors(self._compute_vectors(counts))
        self._streams = []
        for stream in range(self._stream_count):
            indices = np.flatnonzero(blocks["stream"] == stream)
            columns = slice(int(blocks["start"][indices[0]]), int(blocks["end"][indices[-1]]))
            gram = self._vectors.compute_gram_matrix([columns])
            self._streams.append((indices[0], columns, gram))
        self._speakers = np.unique_inverse(background.speaker_digests).inverse_indices

    def fit_scorer(
        self, counts: UInt16Array, is_usable: BoolArray, background_mask: BoolArray
    ) -> LinearScorer:
        scorer, vectors = self._create_zero_scorer(), self._compute_vectors(counts)
        held_out_speakers = np.unique(self._speakers[background_mask])[::_HOLD_OUT_STRIDE]
        is_held_out = np.isin(self._speakers, held_out_speakers)
        for stream, (first_block, columns, gram) in enumerate(self._streams):
            targets = vectors[is_usable[:, first_block]]
            has_stream = background_mask & (self._totals[:, first_block] > 0)
            retained, is_test = np.flatnonzero(has_stream & ~is_held_out), has_stream & is_held_out
            if not (len(targets) and len(retained) and is_test.sum() > 1):
                continue
            cross = self._vectors.compute_products(targets, columns)
            positives = targets[:, columns].astype(float)
            inner, negatives = positives @ positives.T, np.flatnonzero(has_stream)
            alphas, betas, bias = solve_svm(inner, cross, gram, negatives, _TEMPLATE_TOLERANCE)
            (background_sum,) = self._vectors.sum_calls(betas[None], columns)
            scorer.weights[columns] = alphas @ positives + background_sum
            scorer.biases[first_block] = bias
            alphas, betas, bias = solve_svm(inner, cross, gram, retained, _MOMENTS_TOLERANCE)
            support = np.flatnonzero(betas)
            scores = (alphas @ cross + betas[support] @ gram[support])[is_test] + bias
            scorer.impostor_moments[stream] = scores.mean(), scores.var()
        return scorer


@njit(cache=True, nogil=True)
def solve_svm(
    inner: Float64Array,
    cross: Float64Array,
    gram: Float64Array,
    negatives: IntArray,
    tolerance: float,
) -> tuple[Float64Array, Float64Array, float]:
    """Run sequential minimal optimization on the most violating pair.

    `inner`, `cross` and `gram` are the dot products among the positives, of the positives with
    the background, and within the background, of which `negatives` are used. Returns the signed
    dual weights of positives and background, and the bias, which absorbs the 1 of the paper's
    kernel x·y + 1. scikit-learn's solver would copy `gram` for every stream of every speaker.
    """
    positive_count, size = len(inner), len(inner) + len(gram)
    lower, upper, residuals = np.zeros(size), np.zeros(size), np.full(size, -1.0)
    for i in range(positive_count):
        upper[i], residuals[i] = _COST, 1.0
    for i in negatives:
        lower[positive_count + i] = -_COST
    # The penalties are infinite where a weight is at its bound, which avoids a branch.
    weights, upper_penalty, lower_penalty = np.zeros(size), np.empty(size), np.empty(size)
    for i in range(size):
        upper_penalty[i] = 0.0 if upper[i] else np.inf
        lower_penalty[i] = 0.0 if lower[i] else np.inf
    background_residuals = residuals[positive_count:]
    maximum = minimum = 0.0
    for _ in range(_MAX_ITERATIONS):
        up = down = 0
        maximum, minimum = -np.inf, np.inf
        for i in range(size):
            if residuals[i] - upper_penalty[i] > maximum:
                up, maximum = i, residuals[i]
            if residuals[i] + lower_penalty[i] < minimum:
                down, minimum = i, residuals[i]
        if maximum - minimum < tolerance:
            break
        distance = _get_product(inner, cross, gram, up, up)
        distance += _get_product(inner, cross, gram, down, down)
        distance = max(distance - 2 * _get_product(inner, cross, gram, up, down), 1e-12)
        max_step = min(upper[up] - weights[up], weights[down] - lower[down])
        step = min((maximum - minimum) / distance, max_step)
        for j, change in ((up, step), (down, -step)):
            weights[j] += change
            upper_penalty[j] = np.inf if weights[j] > upper[j] - 1e-12 else 0.0
            lower_penalty[j] = np.inf if weights[j] < lower[j] + 1e-12 else 0.0
            for i in range(positive_count):
                residuals[i] -= change * _get_product(inner, cross, gram, i, j)
            row = cross[j] if j < positive_count else gram[j - positive_count]
            for i in range(len(background_residuals)):
                background_residuals[i] -= change * row[i]
    return weights[:positive_count], weights[positive_count:], (maximum + minimum) / 2


@njit(cache=True, nogil=True, inline="always")
def _get_product(
    inner: Float64Array, cross: Float64Array, gram: Float64Array, i: int, j: int
) -> float:
    """Return the dot product of examples `i` and `j`, with the positives numbered first."""
    i, j, offset = min(i, j), max(i, j), len(inner)
    if j < offset:
        return float(inner[i, j])
    return float(cross[i, j - offset] if i < offset else gram[i - offset, j - offset])
