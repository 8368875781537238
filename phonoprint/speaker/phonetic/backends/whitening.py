"""The default method: a speaker's feature vector, whitened against channels and other speakers.

A call is the vector of the square roots of its terms' probabilities, centered and of unit length.
The template is the enrollment vector times the inverse of a covariance: the identity, plus the
background's within-speaker scatter (lines, rooms, texts), plus a fraction of its between-speaker
scatter. That is a ridge regression on the background's calls, so it is solved in the dual, where
each call's leave-one-speaker-out score has a closed form.
"""

from functools import lru_cache
from itertools import compress
from typing import NamedTuple

import numpy as np

from phonoprint.arrays import BoolArray, Float32Array, Float64Array, IntArray, UInt16Array
from phonoprint.speaker.options import SpeakerOptions
from phonoprint.speaker.phonetic import kernels
from phonoprint.speaker.phonetic.backends.base import Backend, LinearScorer
from phonoprint.speaker.phonetic.background import Background, QuantizedVectors
from phonoprint.speaker.phonetic.features import BIGRAM, DURATION, LIKELIHOOD, OVERLAP, TRIGRAM
from phonoprint.speaker.phonetic.vocabulary import Vocabulary

_ENERGY_SHARES = {BIGRAM: 1.4, TRIGRAM: 0.5, DURATION: 0.25, LIKELIHOOD: 0.25, OVERLAP: 3.0}
_WITHIN_RIDGE, _BETWEEN_RIDGE = 0.3, 4.0
_COHORT_SIMILARITY_WEIGHT = 0.28  # of resembling the same background speakers
_COHORT_SIZE = 63  # with the background's mean, 64 bytes per term
_HALF_WEIGHT_SECONDS = 20.0  # an enrollment call of this length has half the maximum weight


class _Solution(NamedTuple):
    """The dual solution. Its maps take a vector's dot products with the background's calls."""

    call_indices: IntArray
    regression: Float64Array  # to the weights of the calls that explain the vector
    held_out: Float64Array  # to each call's score, with its speaker left out of the background
    by_speaker: Float64Array  # to each speaker's normalized score; also that speaker's template
    speaker_scores: Float64Array  # [speaker, call]: each template's held-out scores
    call_weights: Float64Array  # equal in total for every speaker
    speaker_calls: list[IntArray]


class WhiteningBackend(Backend):
    """The cached methods take block and background masks as bytes, which are hashable."""

    vector_form = kernels.ROOTS

    def __init__(
        self,
        vocabulary: Vocabulary,
        background: Background,
        options: SpeakerOptions,
        cohort_weight: float,
    ) -> None:
        super().__init__(vocabulary, background, options, cohort_weight)
        vectors = vocabulary.compute_centered_roots(background.counts)
        energy = vocabulary.sum_blocks(np.einsum("ij,ij->j", vectors, vectors))
        gains = np.zeros(len(energy))
        for term_type, share in _ENERGY_SHARES.items():
            mask = vocabulary.blocks["term_type"] == term_type
            if energy[mask].any():
                gains[mask] = share / energy[mask].sum()
        self._shares = gains * energy / max(float(gains @ energy), 1e-12)
        self._expected_cohort_std = float(np.sqrt(gains @ energy / len(vectors)))
        self._gains = vocabulary.expand_blocks(np.sqrt(gains)).astype(np.float32)
        # Every new speaker has more out-of-vocabulary terms than the background, so ignore those.
        self._gains[vocabulary.blocks["end"] - 1] = 0
        self._vectors = QuantizedVectors(self._normalize_vectors(vectors))
        self._all_columns = slice(0, vocabulary.column_count)
        self._all_blocks = (vocabulary.rates > 0).tobytes()
        self._get_cohort_std = lru_cache(8)(self._compute_cohort_std)
        self._get_gram_matrix = lru_cache(3)(self._compute_gram_matrix)
        self._get_solution = lru_cache(3)(self._solve_dual)

    def compute_cohort(self, background_mask: BoolArray) -> Float32Array:
        solution = self._get_solution(self._all_blocks, background_mask.tobytes())
        cohort: Float32Array = self._sum_calls(solution, solution.by_speaker[:_COHORT_SIZE])
        cohort *= self._gains
        return cohort

    def fit_scorer(
        self, counts: UInt16Array, is_usable: BoolArray, background_mask: BoolArray
    ) -> LinearScorer:
        vocabulary = self.vocabulary
        blocks, calls = is_usable.any(axis=0).tobytes(), background_mask.tobytes()
        solution = self._get_solution(blocks, calls)
        counts = counts * vocabulary.expand_blocks(is_usable)
        seconds = vocabulary.compute_block_seconds(counts).max(axis=1)
        weights = (seconds / (seconds + _HALF_WEIGHT_SECONDS)).astype(np.float32)
        vectors = self._normalize_vectors(vocabulary.compute_centered_roots(counts))
        vector = (vectors * weights[:, None]).sum(axis=0)
        products = self._vectors.compute_products(vector[None], self._all_columns)
        products = products[0, solution.call_indices]

        def compute_std(scores: Float64Array) -> float:
            return max(float(np.sqrt(scores**2 @ solution.call_weights)), 1e-12)

        scores, cohort_similarity = solution.held_out @ products, solution.by_speaker @ products
        similarity_scores = cohort_similarity @ solution.speaker_scores
        gain = (
            _COHORT_SIMILARITY_WEIGHT
            * self._cohort_weight
            * compute_std(scores)
            / compute_std(similarity_scores)
        )
        dual = gain * cohort_similarity @ solution.by_speaker - solution.regression @ products
        vector += self._sum_calls(solution, dual[None])[0]
        vector *= self._gains / compute_std(scores + gain * similarity_scores)
        if blocks != self._all_blocks:
            # Scores will be divided by the cohort's deviation on these blocks, which is smaller.
            vector *= self._get_cohort_std(blocks, calls)
            vector /= self._get_cohort_std(self._all_blocks, calls)
        return self._create_zero_scorer()._replace(weights=vector)

    def _normalize_vectors(self, vectors: Float32Array) -> Float32Array:
        """Apply the block gains and scale to unit length, in place."""
        vectors *= self._gains
        vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors)).clip(1e-9)[:, None]
        return vectors

    def _compute_gram_matrix(self, blocks: bytes) -> Float64Array:
        return self._vectors.compute_gram_matrix(compress(self.vocabulary.block_slices, blocks))

    def _solve_dual(self, blocks: bytes, calls: bytes) -> _Solution:
        indices = np.flatnonzero(np.frombuffer(calls, bool))
        speakers = np.unique_inverse(self.background.speaker_digests[indices]).inverse_indices
        groups: list[IntArray] = [np.flatnonzero(speakers == s) for s in range(speakers.max() + 1)]
        system = self._get_gram_matrix(blocks)[np.ix_(indices, indices)]
        system += _WITHIN_RIDGE * np.eye(len(indices))
        for group in groups:
            system[np.ix_(group, group)] += _BETWEEN_RIDGE * self._cohort_weight**2 / len(group)
        regression = np.linalg.inv(system)
        inverses = [np.linalg.inv(regression[np.ix_(group, group)]) for group in groups]
        held_out = np.empty_like(regression)
        for group, inverse in zip(groups, inverses, strict=True):
            held_out[group] = inverse @ regression[group]
        by_speaker = np.array([held_out[group].mean(axis=0) for group in groups])
        scores = np.empty_like(by_speaker)
        for speaker, (group, inverse) in enumerate(zip(groups, inverses, strict=True)):
            scores[:, group] = -by_speaker[:, group] @ inverse
            scores[speaker, group] = 0
        call_weights = 1 / np.bincount(speakers)[speakers] / len(groups)
        stds = np.sqrt(scores**2 @ call_weights).clip(1e-12)[:, None]
        return _Solution(
            indices, regression, held_out, by_speaker / stds, scores / stds, call_weights, groups
        )

    def _compute_cohort_std(self, blocks: bytes, calls: bytes) -> float:
        """Return the deviation of the cohort's scores on held-out calls with only these blocks."""
        solution = self._get_solution(self._all_blocks, calls)
        gram = self._get_gram_matrix(blocks)[np.ix_(solution.call_indices, solution.call_indices)]
        scores = solution.by_speaker @ gram
        for speaker, group in enumerate(solution.speaker_calls):
            correction = solution.held_out[group] @ gram[:, group]
            scores[:, group] -= solution.by_speaker[:, group] @ correction
            scores[speaker, group] = 0
        return float(np.sqrt(np.mean(scores**2 @ solution.call_weights)))

    def _sum_calls(self, solution: _Solution, weights: Float64Array) -> Float32Array:
        padded = np.zeros((len(weights), len(self._totals)))
        padded[:, solution.call_indices] = weights
        return self._vectors.sum_calls(padded, self._all_columns)
