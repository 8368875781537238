"""Per-word offsets and per-phone durations, estimated from the training words."""

from collections.abc import Container, Sequence
from typing import NamedTuple, Self

import numpy as np

from phonoprint.arrays import Float64Array
from phonoprint.confidence.normalization import strip_final_marks

_DEFAULT_PHONE_FRAMES = 8.0
_DURATION_RIDGE = 0.3  # regularizes the durations toward their defaults
_PSEUDO_COUNT = 4  # the offsets of a word with this many occurrences shrink by half


class WordOffsets(NamedTuple):
    """Differences between one word's mean features and those of all words. Stored by position."""

    prior: float = 0.0  # log-odds of being correct
    lsr: float = 0.0
    match: float = 0.0
    stretch: float = 0.0


class WordStatistics(NamedTuple):
    """Offsets by normalized word, and a linear model of word duration. Stored by position."""

    offsets: dict[str, WordOffsets]
    durations: list[float]  # in frames: the intercept, then one coefficient per phone id

    @classmethod
    def create_default(cls, phone_count: int) -> Self:
        """Return statistics with no offsets and the same duration for every phone."""
        return cls(offsets={}, durations=[0.0] + [_DEFAULT_PHONE_FRAMES] * phone_count)

    @classmethod
    def fit(
        cls,
        *,
        words: Sequence[str],
        stored_words: Container[str],
        correct_probabilities: Float64Array,
        phone_counts: Float64Array,
        frame_counts: Float64Array,
        lsr: Float64Array,
        match: Float64Array,
    ) -> Self:
        """Estimate from one row per occurrence in `words`; `phone_counts` is [word, phone].

        Only `stored_words` get offsets.
        """
        design = np.column_stack([np.ones(len(words)), phone_counts])
        defaults = np.array(cls.create_default(phone_counts.shape[1]).durations)
        weighted = design.T * (correct_probabilities / frame_counts)
        ridge = _DURATION_RIDGE * np.eye(len(defaults))
        durations = np.linalg.solve(
            weighted @ design + ridge, weighted @ frame_counts + ridge @ defaults
        ).clip(np.sign(defaults))
        stretch = np.log(frame_counts / (design @ durations).clip(1))

        vocabulary, word_ids, occurrences = np.unique(
            np.array(words, object), return_inverse=True, return_counts=True
        )
        base_rate = (correct_probabilities.sum() + 1) / (len(words) + 2)
        correct_counts = np.bincount(word_ids, correct_probabilities)
        rates = (correct_counts + _PSEUDO_COUNT * base_rate) / (occurrences + _PSEUDO_COUNT)
        columns = [np.log(rates / (1 - rates) * (1 - base_rate) / base_rate)]
        for values in (lsr, match, stretch):
            weights, filled = correct_probabilities * ~np.isnan(values), np.nan_to_num(values)
            deviations = filled - weights @ filled / max(weights.sum(), 1)
            totals = np.bincount(word_ids, weights * deviations)
            columns.append(totals / (np.bincount(word_ids, weights) + _PSEUDO_COUNT))
        rows = zip(vocabulary, np.column_stack(columns).round(4).tolist(), strict=True)
        offsets = {
            word: WordOffsets(prior=prior, lsr=mean_lsr, match=mean_match, stretch=mean_stretch)
            for word, (prior, mean_lsr, mean_match, mean_stretch) in rows
            if word in stored_words
        }
        return cls(offsets=offsets, durations=durations.round(3).tolist())

    def get_offsets(self, text: str) -> WordOffsets:
        """Return the offsets of the normalized word `text`, or zeros."""
        return self.offsets.get(text) or self.offsets.get(strip_final_marks(text), WordOffsets())

    def predict_frame_count(self, phone_ids: bytes) -> float:
        """Return the expected duration of a pronunciation, in frames."""
        return self.durations[0] + sum(map(self.durations.__getitem__, phone_ids))
