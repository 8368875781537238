"""The base class of the back ends, which turn a speaker's term counts into a template."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from phonoprint.arrays import BoolArray, Float32Array, Float64Array, FloatArray, UInt16Array
from phonoprint.speaker.options import SpeakerOptions
from phonoprint.speaker.phonetic import kernels
from phonoprint.speaker.phonetic.accumulator import PhoneAccumulator
from phonoprint.speaker.phonetic.background import Background
from phonoprint.speaker.phonetic.counting import ROOT_SCALE, ScoringTables
from phonoprint.speaker.phonetic.vocabulary import LENGTH_COUNT, Vocabulary

_MIN_VARIANCE = 1e-8


class LinearScorer(NamedTuple):
    """A template before quantization."""

    weights: FloatArray  # [column]
    biases: Float64Array  # [block]
    impostor_moments: Float64Array  # [stream, MEAN or VARIANCE]


class Backend(ABC):
    """In every method, `background_mask` marks the background calls that may be used.

    `cohort_weight`, from 0 to 1, is how far statistics across background speakers are trusted.
    """

    vector_form = kernels.WEIGHTED

    def __init__(
        self,
        vocabulary: Vocabulary,
        background: Background,
        options: SpeakerOptions,
        cohort_weight: float,
    ) -> None:
        self.vocabulary, self.background = vocabulary, background
        self._cohort_weight, self._expected_cohort_std = cohort_weight, 1.0
        self._totals = vocabulary.sum_blocks(background.counts)
        self._term_weights = np.ones(vocabulary.column_count, np.float32)
        self._shares = (vocabulary.rates > 0) / np.count_nonzero(vocabulary.rates)
        self._stream_count = int(vocabulary.blocks["stream"].max()) + 1

    @abstractmethod
    def fit_scorer(
        self, counts: UInt16Array, is_usable: BoolArray, background_mask: BoolArray
    ) -> LinearScorer:
        """Fit a speaker's `counts` [call, column] on the blocks in `is_usable` [call, block]."""

    def compute_cohort(self, background_mask: BoolArray) -> Float32Array:
        """Return the weights of the background speakers that normalize scores, if any do."""
        return np.empty((0, self.vocabulary.column_count), np.float32)

    def build_tables(self, background_mask: BoolArray) -> ScoringTables:
        """Return the parameters that the kernels need to score a call."""
        vocabulary = self.vocabulary
        vectors = np.vstack([vocabulary.means[-1], self.compute_cohort(background_mask)])
        projections, scales = vocabulary.quantize_weights(vectors)
        means = list(map(vocabulary.compute_mean_products, projections, scales, strict=True))
        return ScoringTables(
            slots=vocabulary.slots,
            blocks=vocabulary.blocks,
            rates=vocabulary.rates,
            shares=self._shares,
            term_weights=self._term_weights,
            vector_form=self.vector_form,
            projections=np.ascontiguousarray(projections.T),
            projection_scales=np.ascontiguousarray(scales.T / ROOT_SCALE),
            projection_means=np.stack(means, axis=-1),
            cohort_weight=self._cohort_weight,
            expected_cohort_std=self._expected_cohort_std,
        )

    def create_template(
        self, calls: Sequence[PhoneAccumulator], background_mask: BoolArray
    ) -> kernels.TemplateBatch:
        """Return the template of a speaker's calls, as a batch of one."""
        vocabulary, qualities = self.vocabulary, [call.assess_blocks() for call in calls]
        is_usable = np.array([quality.weights > 0.5 for quality in qualities])
        counts = [
            vocabulary.impute_pause_counts(call.statistics.counts, quality.is_untimed)
            for call, quality in zip(calls, qualities, strict=True)
        ]
        scorer = self.fit_scorer(np.array(counts), is_usable, background_mask)
        weights, scales = vocabulary.quantize_weights(scorer.weights)
        scales *= is_usable.any(axis=0)
        offsets = np.repeat(-scorer.biases[:, None], LENGTH_COUNT, axis=1).astype(np.float32)
        if self.vector_form == kernels.ROOTS:
            offsets += vocabulary.compute_mean_products(weights, scales)
        moments = np.maximum(scorer.impostor_moments, [-np.inf, _MIN_VARIANCE]).astype(np.float32)
        seconds = np.array([sum(quality.speech_seconds for quality in qualities)], np.float32)
        return kernels.TemplateBatch(
            weights[None], scales[None], offsets[None], moments[None], seconds
        )

    def _create_zero_scorer(self) -> LinearScorer:
        return LinearScorer(
            weights=np.zeros(self.vocabulary.column_count),
            biases=np.zeros(len(self.vocabulary.blocks)),
            impostor_moments=np.zeros((self._stream_count, 2)),
        )

    def _compute_vectors(self, counts: UInt16Array) -> Float32Array:
        """Return each call's feature vector, as scoring computes it."""
        vectors, blocks = np.empty(counts.shape, np.float32), self.vocabulary.blocks
        for i, totals in enumerate(self.vocabulary.sum_blocks(counts).astype(np.int32)):
            vectors[i] = kernels.compute_vector(
                blocks, self.vector_form, self._term_weights, counts[i], totals
            )
        return vectors
