"""The paper's baseline: the mean log-likelihood ratio of a call's bigrams or trigrams."""

import numpy as np

from phonoprint.arrays import BoolArray, UInt16Array
from phonoprint.speaker.options import SpeakerOptions
from phonoprint.speaker.phonetic.backends.base import Backend, LinearScorer
from phonoprint.speaker.phonetic.background import Background, QuantizedVectors
from phonoprint.speaker.phonetic.vocabulary import Vocabulary

_DISCOUNT = 0.9


class NgramLlrBackend(Backend):
    """Applies absolute discounting to a speaker's counts, with back-off to the background."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        background: Background,
        options: SpeakerOptions,
        cohort_weight: float,
    ) -> None:
        super().__init__(vocabulary, background, options, cohort_weight)
        self._is_scored = vocabulary.blocks["term_type"] == vocabulary.blocks["term_type"].max()
        self._shares = self._shares * self._is_scored / self._shares[self._is_scored].sum()
        self._pooled_counts = background.counts.sum(axis=0, dtype=float)
        self._vectors = QuantizedVectors(self._compute_vectors(background.counts))

    def fit_scorer(
        self, counts: UInt16Array, is_usable: BoolArray, background_mask: BoolArray
    ) -> LinearScorer:
        scorer, blocks = self._create_zero_scorer(), self.vocabulary.blocks
        pooled = self._pooled_counts - self.background.counts[~background_mask].sum(axis=0)
        for b in np.flatnonzero(self._is_scored & is_usable.any(axis=0)):
            columns = self.vocabulary.block_slices[b]
            has_block = background_mask & (self._totals[:, b] > 0)
            if has_block.sum() < 2:
                continue
            target, is_seen = counts[is_usable[:, b], columns].sum(axis=0), pooled[columns] > 0
            prior = pooled[columns][is_seen] / pooled[columns].sum()
            discounted = (target[is_seen] - _DISCOUNT).clip(0) / target.sum()
            scorer.weights[columns][is_seen] = np.log(discounted / prior + 1 - discounted.sum())
            weights = scorer.weights[None].astype(np.float32)
            scores = self._vectors.compute_products(weights, columns)[0, has_block]
            scorer.impostor_moments[blocks[b]["stream"]] = scores.mean(), scores.var()
        return scorer
