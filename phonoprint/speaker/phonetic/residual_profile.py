"""Detects phone features that are unlike the background's, from one speaker's calls.

A call's vector is projected away from the directions in which background calls vary. An unusual
voice leaves a larger residual in all blocks together. A change of recognizer leaves one in a few,
such as the overlaps of a delayed stream, so each group of blocks is compared with what the other
blocks predict. Speech of another kind leaves a larger residual overall.
"""

from collections.abc import Sequence

import numpy as np

from phonoprint.arrays import BoolArray, Float64Array, UInt16Array
from phonoprint.speaker.evidence import ALL_FEATURES
from phonoprint.speaker.phonetic.accumulator import FeatureSpace, PhoneAccumulator
from phonoprint.speaker.phonetic.background import Background
from phonoprint.speaker.phonetic.vocabulary import LENGTH_COUNT

_TERM_TYPE_NAMES = ("unigrams", "bigrams", "trigrams", "durations", "likelihoods", "overlaps")
_MAX_CALLS, _MAX_DIRECTIONS = 400, 30
_SHRINKAGE = 0.02  # of each block's variance, added to the covariance's diagonal
# The overall deviation is one test rather than the largest of many, and speech of another kind
# can be as little as two standard deviations from the background.
_OVERALL_GAIN = 2.1
_MIN_OVERALL_STD = 0.05  # so that an excess of a few percent is never significant


class ResidualProfile:
    """The joint distribution of the blocks' log residual energies, over background calls."""

    def __init__(self, space: FeatureSpace, background: Background) -> None:
        self._vocabulary, step = space.vocabulary, 1 + len(background.counts) // _MAX_CALLS
        counts = background.counts[::step]
        is_reference = (
            np.unique_inverse(background.speaker_digests[::step]).inverse_indices % 2 == 0
        )
        vectors = self._vocabulary.compute_centered_roots(counts[~is_reference])
        values, eigenvectors = np.linalg.eigh((vectors @ vectors.T).astype(float))
        top = slice(-max(min(_MAX_DIRECTIONS, len(vectors) // 4), 1), None)
        weights = eigenvectors[:, top] / np.sqrt(values[top].clip(1e-12))
        self._directions = weights.T.astype(np.float32) @ vectors
        energies = np.ma.masked_invalid(self._compute_log_energies(counts[is_reference]))
        self._means = energies.mean(axis=0).filled(np.nan)
        residuals = (energies - self._means).filled(0)
        covariance = residuals.T @ residuals / len(residuals)
        shrinkage = _SHRINKAGE + len(covariance) / len(residuals) / 4
        self._covariance = covariance + np.diag(shrinkage * covariance.diagonal() + 1e-6)
        self._seconds = float(np.median(self._vocabulary.compute_block_seconds(counts).max(axis=1)))
        self._groups = _build_groups(space)

    def compute_deviations(self, calls: Sequence[PhoneAccumulator]) -> dict[str, float]:
        """Return the excess residual of each group of scored blocks, in standard deviations."""
        block_masks = [call.assess_blocks().weights > 0.5 for call in calls]
        counts = np.array([call.statistics.counts for call in calls])
        counts *= self._vocabulary.expand_blocks(np.array(block_masks))
        seconds = self._vocabulary.compute_block_seconds(counts).max(axis=1)
        if seconds.mean() < self._seconds / 2:  # pool short calls, to compare similar lengths
            counts = counts.sum(axis=0, dtype=np.uint16, keepdims=True)
        energies = np.ma.masked_invalid(self._compute_log_energies(counts) - self._means)
        is_present = energies.count(axis=0) > 0
        if not is_present.any():
            return {}
        excess = energies.mean(axis=0).compressed()
        covariance = self._covariance[np.ix_(is_present, is_present)]
        precision = np.linalg.inv(covariance)
        overall_std = max(float(np.sqrt(covariance.mean())), _MIN_OVERALL_STD)
        deviations = {ALL_FEATURES: _OVERALL_GAIN * float(excess.mean()) / overall_std}
        for name, mask in self._groups.items():
            if (group := mask[is_present]).any():
                weights = group @ precision
                deviations[name] = float(weights @ excess / np.sqrt(weights @ group))
        return deviations

    def _compute_log_energies(self, counts: UInt16Array) -> Float64Array:
        """Return [call, block], relative to the variance at that length; NaN for an empty block."""
        vocabulary = self._vocabulary
        vectors, seconds = (
            vocabulary.compute_centered_roots(counts),
            vocabulary.compute_block_seconds(counts),
        )
        vectors -= vectors @ self._directions.T @ self._directions
        variances = 1 - vocabulary.sum_blocks(vocabulary.means**2)
        expected = [
            np.interp(np.log2(block_seconds.clip(1)), range(LENGTH_COUNT), block_variances)
            for block_seconds, block_variances in zip(seconds.T, variances.T, strict=True)
        ]
        ratios = vocabulary.sum_blocks(vectors**2).clip(1e-9) / np.transpose(expected).clip(1e-9)
        return np.where(seconds > 0, np.log(ratios), np.nan)


def _build_groups(space: FeatureSpace) -> dict[str, BoolArray]:
    """Return the blocks that one change of recognizer affects together, by description."""
    blocks, groups = space.vocabulary.blocks, {}
    for term_type, type_name in enumerate(_TERM_TYPE_NAMES):
        groups[f"phone {type_name}"] = has_type = blocks["term_type"] == term_type
        for index, stream in enumerate(space.stream_names):
            has_stream = (blocks["stream"] == index) | (blocks["partner"] == index)
            groups[f"{type_name} of stream {stream}"] = has_type & has_stream
    return groups
