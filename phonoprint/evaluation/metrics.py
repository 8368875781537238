"""Accuracy metrics for scores that should be high where `labels` is true. Rates are fractions."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from phonoprint.arrays import BoolArray, Float64Array, IntArray
from phonoprint.errors import BadInput

_MIN_PROBABILITY = 1e-7  # the floor that sclite applies


class Roc(NamedTuple):
    """The rates when scores at or above each threshold are accepted, by descending threshold."""

    false_accept_rates: Float64Array
    hit_rates: Float64Array
    thresholds: Float64Array


class Reliability(NamedTuple):
    """Each nonempty bin's mean probability, fraction of true labels, and size."""

    predicted: Float64Array
    observed: Float64Array
    counts: IntArray


def _validate_labels(labels: ArrayLike) -> BoolArray:
    is_true = np.asarray(labels, bool)
    if is_true.all() or not is_true.any():
        raise BadInput("cannot measure errors without both true and false cases")
    return is_true


def compute_roc(labels: ArrayLike, scores: ArrayLike) -> Roc:
    """Return one ROC point for each distinct score. Scores may be infinite.

    Raise `BadInput` unless `labels` has both true and false values.
    """
    is_true = _validate_labels(labels)
    values, ranks = np.unique(np.asarray(scores, float), return_inverse=True)

    def compute_accept_rates(mask: BoolArray) -> Float64Array:
        counts = np.bincount(ranks[mask], minlength=len(values))[::-1].cumsum()
        return np.append(0.0, counts / counts[-1])

    thresholds = np.append(np.inf, values[::-1])
    return Roc(compute_accept_rates(~is_true), compute_accept_rates(is_true), thresholds)


def compute_equal_error_rate(labels: ArrayLike, scores: ArrayLike) -> float:
    """Return the rate at which false accepts equal false rejects, interpolated along the ROC.

    >>> compute_equal_error_rate([0, 0, 1, 1], [0.1, 0.6, 0.4, 0.9])
    0.5
    """
    roc = compute_roc(labels, scores)
    return float(np.interp(0, roc.false_accept_rates + roc.hit_rates - 1, roc.false_accept_rates))


def compute_normalized_cross_entropy(labels: ArrayLike, probabilities: ArrayLike) -> float:
    """Return NIST's NCE: 1 is perfect, and 0 equals always predicting the prior."""
    is_true = _validate_labels(labels)

    def compute_loss(predicted: Float64Array) -> float:
        return float(-np.log(np.where(is_true, predicted, 1 - predicted)).mean())

    clipped = np.asarray(probabilities, float).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    return 1 - compute_loss(clipped) / compute_loss(np.full(len(is_true), is_true.mean()))


def compute_reliability(
    labels: ArrayLike, probabilities: ArrayLike, bin_count: int = 10
) -> Reliability:
    """Return the points of a reliability diagram, over `bin_count` bins of equal width."""
    predicted = np.asarray(probabilities, float)
    bin_indices = (predicted * bin_count).astype(int).clip(0, bin_count - 1)
    counts = np.bincount(bin_indices)
    is_used = counts > 0
    return Reliability(
        predicted=np.bincount(bin_indices, predicted)[is_used] / counts[is_used],
        observed=np.bincount(bin_indices, np.asarray(labels, float))[is_used] / counts[is_used],
        counts=counts[is_used],
    )


def compute_expected_calibration_error(labels: ArrayLike, probabilities: ArrayLike) -> float:
    """Return the mean distance between predicted and observed rates, weighted by bin size."""
    bins = compute_reliability(labels, probabilities)
    return float(np.average(abs(bins.predicted - bins.observed), weights=bins.counts))
