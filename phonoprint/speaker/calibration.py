"""Fits the parameters of the sequential test to trial scores."""

import logging
from itertools import product
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression

from phonoprint.arrays import BoolArray, Float64Array
from phonoprint.speaker.decision import (
    NEAR_TAIL_SLOPE,
    Calibration,
    compute_separation,
    compute_threshold_offset,
)
from phonoprint.speaker.evidence import EvidenceScores
from phonoprint.speaker.options import MIN_SPEECH_SECONDS
from phonoprint.speaker.trials import Trials

log = logging.getLogger(__name__)
_MIN_TARGET_SPEAKERS = 5
_MAX_REGRESSION_ROWS = 30_000
_RIDGE = 2e-5  # keeps the coefficients of separable data finite
_SAME_RECORDING_DISCOUNT = 0.7  # of the separation, if there are no trials across recordings


class _Sample(NamedTuple):
    """The scoring points of either the target trials or the impostor trials."""

    scores: EvidenceScores
    z_scores: Float64Array

    def compute_separation(self, half_seconds: tuple[float, float]) -> Float64Array:
        scores = self.scores
        return np.asarray(
            compute_separation(
                scores.test_seconds, scores.enrollment_seconds, scores.coverage, *half_seconds
            )
        )


def fit_calibration(trials: Trials, margin: float, *, logs_warning: bool = True) -> Calibration:
    """Fit the z-score, the LLR and the thresholds, which aim at `margin` times a rate."""
    is_impostor, seconds = ~trials.is_target, trials.scores.test_seconds
    has_new_speech = np.diff(seconds, axis=1, prepend=0) > 0
    log_seconds, normalized = np.log(seconds.clip(0.1)), trials.scores.normalized_score
    max_test_seconds = max(float(np.median(seconds[:, -1])), 2 * MIN_SPEECH_SECONDS)
    knots = np.linspace(np.log(MIN_SPEECH_SECONDS), np.log(max_test_seconds), 5)
    mask = has_new_speech & is_impostor[:, None]
    means, stds = _fit_impostor_moments(log_seconds[mask], normalized[mask], knots)
    z_scores = normalized - np.interp(log_seconds, knots, means)
    z_scores /= np.interp(log_seconds, knots, stds)

    is_target, discount = trials.is_target & ~trials.is_same_recording, 1.0
    if len(np.unique(trials.speaker_pair[is_target])) < _MIN_TARGET_SPEAKERS:
        is_target, discount = trials.is_target, _SAME_RECORDING_DISCOUNT
        (log.warning if logs_warning else log.debug)(
            "fewer than %d training speakers have calls from two recordings, so scores are "
            "calibrated within recordings and scaled down",
            _MIN_TARGET_SPEAKERS,
        )

    def select_sample(trial_mask: BoolArray) -> _Sample:
        mask = has_new_speech & (seconds >= MIN_SPEECH_SECONDS) & trial_mask[:, None]
        return _Sample(EvidenceScores(trials.scores.table[mask]), z_scores[mask])

    targets = select_sample(is_target)
    test_half_seconds, enrollment_half_seconds = half_seconds = _fit_half_seconds(targets)
    slope, offset = _fit_llr(targets, select_sample(is_impostor), half_seconds)
    # The trials of one pair of speakers are correlated, so each pair counts once. By the rule of
    # three, a rate under 3 / pairs cannot be distinguished from zero.
    supported_rate = min(3 / len(np.unique(trials.speaker_pair[is_impostor], axis=0)), 0.5)
    rates = np.geomspace(0.5, supported_rate, 12)
    return Calibration(
        log_seconds=knots.tolist(),
        impostor_means=means,
        impostor_stds=stds,
        test_half_seconds=test_half_seconds,
        enrollment_half_seconds=enrollment_half_seconds,
        slope=slope * discount,
        offset=offset * discount**2,
        max_test_seconds=max_test_seconds,
        probits=[-NormalDist().inv_cdf(rate) for rate in rates],
        thresholds=_fit_thresholds(trials, z_scores, rates),
        supported_rate=supported_rate,
        margin=margin,
        near_tail_slope=NEAR_TAIL_SLOPE,
    )


def _fit_impostor_moments(
    log_seconds: Float64Array, scores: Float64Array, knots: Float64Array
) -> tuple[list[float], list[float]]:
    """Return the kernel-weighted mean and standard deviation of `scores` at each knot."""
    means, stds = [], []
    for knot in knots:
        weights = np.exp(-8 * (log_seconds - knot) ** 2) + 1e-12
        means.append(float(np.average(scores, weights=weights)))
        stds.append(float(np.average((scores - means[-1]) ** 2, weights=weights) + 1e-6) ** 0.5)
    return means, stds


def _fit_thresholds(trials: Trials, z_scores: Float64Array, rates: Float64Array) -> list[float]:
    """Return for each rate the highest threshold that any call length or enrollment size needs."""
    seconds, enrollment_seconds = (
        trials.scores.test_seconds.clip(0.1),
        trials.scores.enrollment_seconds.clip(0.1),
    )
    z_scores = np.where(seconds >= MIN_SPEECH_SECONDS, z_scores, -9.0)
    interim = z_scores - compute_threshold_offset(seconds, enrollment_seconds, False)
    final = z_scores - compute_threshold_offset(seconds, enrollment_seconds, True)
    peaks = np.maximum(np.maximum.accumulate(interim, axis=1), final)
    is_single_call = trials.enrollment_size == 1
    groups = (~trials.is_target & is_single_call, ~trials.is_target & ~is_single_call)
    thresholds = [
        np.quantile(peaks[group], 1 - rates, axis=0).max(axis=1) for group in groups if group.any()
    ]
    return [float(threshold) for threshold in np.max(thresholds, axis=0)]


def _fit_half_seconds(targets: _Sample) -> tuple[float, float]:
    """Return the test and enrollment constants whose separation best explains the z-scores."""

    def compute_explained_variance(half_seconds: tuple[float, float]) -> float:
        separation = targets.compute_separation(half_seconds)
        return float((separation @ targets.z_scores) ** 2 / (separation @ separation))

    candidates: list[float] = np.geomspace(4, 64, 9).tolist()
    return max(product(candidates, candidates), key=compute_explained_variance)


def _fit_llr(
    targets: _Sample, impostors: _Sample, half_seconds: tuple[float, float]
) -> tuple[float, float]:
    """Return the LLR's slope and offset, by logistic regression with equal class weights."""
    features, labels, weights = [], [], []
    for sample, label in ((targets, 1.0), (impostors, 0.0)):
        step = 1 + len(sample.z_scores) // _MAX_REGRESSION_ROWS
        separation = sample.compute_separation(half_seconds)[::step]
        features.append(np.column_stack([separation * sample.z_scores[::step], -(separation**2)]))
        labels.append(np.full(len(separation), label))
        weights.append(np.full(len(separation), 1 / len(separation)))
    regression = LogisticRegression(alpha=_RIDGE, fit_intercept=False, solver="newton-cholesky")
    regression.fit(np.vstack(features), np.hstack(labels), np.hstack(weights))
    slope, offset = regression.coef_.ravel().tolist()
    return max(slope, 1e-3), max(offset, 0.0)
