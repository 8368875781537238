"""Infers the labels that customers lack from their scores against each other.

One person may have several accounts, which are not impostors of each other. And the false-accept
rate is promised for impostors of the same sex, who score higher than the others.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from scipy.stats import median_abs_deviation

from phonoprint.arrays import BoolArray, Float64Array, IntArray

MIN_ACCOUNTS = 8  # fewer have too few pairs to infer anything from
_MIN_DEVIATIONS = 2.3  # of one voice's scores above impostors'
_ITERATION_COUNT = 4
# A larger group of similar accounts shares something other than a voice, such as a codec.
_MAX_ACCOUNTS_PER_VOICE = 6


class VoiceLabels(NamedTuple):
    """Arrays with one entry per account."""

    voice: IntArray
    sex: BoolArray  # two groups of similar voices; which is which is unknown

    def select_impostor_pairs(self) -> BoolArray:
        """Return a matrix that marks the pairs of different voices of the same sex."""
        mask: BoolArray = (self.voice[:, None] != self.voice) & (self.sex[:, None] == self.sex)
        return mask


def infer_voice_labels(scores: Float64Array) -> VoiceLabels:
    """Label accounts from a square matrix of their mean scores, with NaN where there is none."""
    count = len(scores)
    labels = VoiceLabels(voice=np.arange(count), sex=np.zeros(count, bool))
    scores = np.ma.masked_invalid([scores, scores.T]).mean(axis=0).filled(np.nan)
    np.fill_diagonal(scores, np.nan)
    if count < MIN_ACCOUNTS or np.isnan(scores).all():
        return labels
    median, upper_limit = np.nanquantile(scores, [0.5, 0.9])
    # Sex is the first principal component. Clipping keeps one voice's accounts from becoming it.
    clipped = np.nan_to_num(np.minimum(scores, upper_limit), nan=median)
    clipped -= clipped.mean(axis=0)
    clipped -= clipped.mean(axis=1, keepdims=True)
    labels = labels._replace(sex=np.linalg.eigh(clipped).eigenvectors[:, -1] > 0)

    distances = np.nan_to_num(np.nanmax(scores) - scores, nan=np.nanmax(scores) - median)
    tree = linkage(squareform(distances, checks=False), "average")
    for _ in range(_ITERATION_COUNT):  # each removes more of one voice's pairs from the statistics
        impostor_scores = scores[labels.select_impostor_pairs() & np.isfinite(scores)]
        if len(impostor_scores) < MIN_ACCOUNTS:
            break
        # The cut-off rises with the number of pairs, so that about one exceeds it by chance.
        deviations = max(-NormalDist().inv_cdf(2 / len(impostor_scores)), _MIN_DEVIATIONS)
        std = median_abs_deviation(impostor_scores, scale="normal")
        cut_off = np.median(impostor_scores) + deviations * std
        voices = fcluster(tree, np.nanmax(scores) - cut_off, "distance")
        is_too_large = np.bincount(voices)[voices] > _MAX_ACCOUNTS_PER_VOICE
        labels = labels._replace(voice=np.where(is_too_large, -np.arange(count), voices))
    return labels


def compute_pair_means(
    account_count: int, pairs: tuple[IntArray, ...], scores: Float64Array
) -> Float64Array:
    """Average `scores` by the two account indices in `pairs`. NaN stands for no score."""
    sums, counts = np.zeros((2, account_count, account_count))
    np.add.at(sums, pairs, np.nan_to_num(scores))
    np.add.at(counts, pairs, np.isfinite(scores))
    return np.where(counts > 0, sums / counts.clip(1), np.nan)
