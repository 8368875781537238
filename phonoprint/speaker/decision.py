"""The sequential test: evidence scores in; log-likelihood ratio, threshold and decision out.

A z-score is a normalized score in standard deviations of impostors' scores at the same length.
LLR stands for the natural-log likelihood ratio of a genuine caller against an impostor.
"""

import math
from statistics import NormalDist
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numba import njit
from numba.extending import register_jitable

from phonoprint.arrays import BoolArray, Float64Array, Int8Array, RecordArray
from phonoprint.schemas import limits
from phonoprint.speaker.evidence import (
    COVERAGE,
    ENROLLMENT_SECONDS,
    FIRST_STREAM_SCORE,
    NORMALIZED_SCORE,
    RAW_SCORE,
    RECENT_SCORE,
    RECENT_SECONDS,
    SCORE_SCALE,
    TEST_SECONDS,
    EvidenceScores,
)
from phonoprint.speaker.options import MIN_SPEECH_SECONDS

ACCEPT, UNDECIDED, REJECT = 1, 0, -1
WATCHLIST_FALSE_ALERT_RATE = 0.01  # per call, for a whole list
# Z-score per probit, below the rates that the calibration measured. Measured slopes are about 1
# down to a rate of 1%, and grow beyond it.
NEAR_TAIL_SLOPE, _FAR_TAIL_SLOPE, _FAR_TAIL_PROBIT = 1.1, 1.4, 2.4
# The threshold's increase in z-score, per factor of e by which a call is short, a call is longer
# than those in the calibration, or an enrollment is small.
_SHORT_CALL_OFFSET, _LONG_CALL_OFFSET, _SMALL_ENROLLMENT_OFFSET = 0.27, 0.2, 0.15
_FULL_TEST_SECONDS, _FULL_ENROLLMENT_SECONDS = 35.0, 150.0
_PARTIAL_COVERAGE_GAIN = 0.08
_OUTLIER_RATE = 0.03  # genuine calls that are unlike their enrollment
_REJECT_LLR, _SPEAKER_CHANGE_LLR = -5.0, -1.5  # before `_temper_llr`
# A change of speaker also needs this drop in z-score, so that a weak match alone is not one.
_SPEAKER_CHANGE_DROP = 2.35
# Embeddings separate speakers well enough to test the recent z-score itself, instead of its LLR.
_EMBEDDING_CHANGE_Z_SCORE, _EMBEDDING_CHANGE_DROP = 2.0, 2.0
_EMBEDDING_WATCHLIST_OFFSET = -0.6  # a cosine's tail is lighter than the extrapolated one

_EQUAL_SHARES = np.ones(2 * limits.MAX_STREAMS)
_KNOT = np.dtype([("log_seconds", "f8"), ("mean", "f8"), ("std", "f8")])


class Calibration(msgspec.Struct, frozen=True):
    """The parameters of the sequential test, fitted to trials."""

    log_seconds: list[float]  # the test lengths of the next two fields
    impostor_means: list[float] = msgspec.field(name="means")
    impostor_stds: list[float] = msgspec.field(name="spreads")
    # The seconds of speech at which the squared separation is half of its limit.
    test_half_seconds: float = msgspec.field(name="half_test")
    enrollment_half_seconds: float = msgspec.field(name="half_enrolled")
    slope: float  # LLR = slope * separation * z-score - offset * separation**2
    offset: float
    max_test_seconds: float = msgspec.field(name="longest")
    probits: list[float] = msgspec.field(name="rarities")  # false-accept rates, as normal quantiles
    thresholds: list[float] = msgspec.field(name="deviates")  # the z-scores that gave those rates
    supported_rate: float  # the lowest rate that the trials can distinguish from zero
    margin: float  # thresholds aim at this fraction of a rate, since other speakers will differ
    near_tail_slope: float = _FAR_TAIL_SLOPE
    has_embeddings: bool = False

    def compute_threshold(self, false_accept_rate: float) -> float:
        """Return the z-score that impostors reach in at most `false_accept_rate` of calls."""
        probit = -NormalDist().inv_cdf(false_accept_rate * self.margin)
        near_distance = max(min(probit, _FAR_TAIL_PROBIT) - self.probits[-1], 0)
        far_distance = max(probit - self.probits[-1], 0) - near_distance
        extrapolation = self.near_tail_slope * near_distance + _FAR_TAIL_SLOPE * far_distance
        return max(float(np.interp(probit, self.probits, self.thresholds)) + extrapolation, probit)

    def interpolate_moments(self, test_seconds: Float64Array) -> tuple[Float64Array, Float64Array]:
        """Return the mean and standard deviation of impostors' normalized scores at each length."""
        log_seconds = np.log(np.maximum(test_seconds, 0.1))
        means = np.interp(log_seconds, self.log_seconds, self.impostor_means)
        return means, np.interp(log_seconds, self.log_seconds, self.impostor_stds)


class TestResults(NamedTuple):
    """Arrays with one entry per row of the evaluated scores."""

    score: Float64Array
    threshold: Float64Array
    decision: Int8Array
    stream_scores: Float64Array
    speaker_changed: BoolArray
    z_score: Float64Array
    margin: Float64Array  # the z-score minus its threshold; -inf if there is not enough speech

    @property
    def has_enough_speech(self) -> BoolArray:
        return np.isfinite(self.margin)


class WatchlistResult(NamedTuple):
    score: float
    is_match: bool


class _Parameters(NamedTuple):
    """The scalars of a `Calibration` and the test's options, in a form that Numba accepts."""

    test_half_seconds: float
    enrollment_half_seconds: float
    slope: float
    offset: float
    max_test_seconds: float
    returns_llr: float
    has_embeddings: bool
    stream_shares: Float64Array


class SequentialTest:
    """Decides at one false-accept rate. Scores are LLRs if `returns_llr`, or else raw scores.

    `stream_shares` weights each stream's part of an LLR's constant term; the default is equal.
    """

    def __init__(
        self,
        calibration: Calibration,
        rate: float,
        *,
        returns_llr: bool,
        stream_shares: Float64Array = _EQUAL_SHARES,
    ) -> None:
        self._calibration, self._threshold = calibration, calibration.compute_threshold(rate)
        knots = calibration.log_seconds, calibration.impostor_means, calibration.impostor_stds
        self._knots = np.array(list(zip(*knots, strict=True)), _KNOT)
        self._parameters = _Parameters(
            test_half_seconds=calibration.test_half_seconds,
            enrollment_half_seconds=calibration.enrollment_half_seconds,
            slope=calibration.slope,
            offset=calibration.offset,
            max_test_seconds=calibration.max_test_seconds,
            returns_llr=float(returns_llr),
            has_embeddings=calibration.has_embeddings,
            stream_shares=stream_shares,
        )

    def evaluate_scores(
        self,
        scores: EvidenceScores,
        is_final: BoolArray,
        threshold_offsets: Float64Array | None = None,
    ) -> TestResults:
        """Evaluate each row. `is_final` marks the rows after which no more speech can come.

        `threshold_offsets` raises each row's threshold, in z-scores. Infinity prevents an accept.
        """
        offsets = np.zeros(len(scores)) if threshold_offsets is None else threshold_offsets
        knots, parameters = self._knots, self._parameters
        return _evaluate(scores.table, is_final, offsets, knots, parameters, self._threshold)

    def predict_margin(self, rate: float) -> float:
        """Return the peak margin that the calibration expects `rate` of impostors to exceed."""
        calibration, probit = self._calibration, -NormalDist().inv_cdf(rate)
        return (
            float(np.interp(probit, calibration.probits, calibration.thresholds)) - self._threshold
        )

    def evaluate_watchlist_match(self, scores: EvidenceScores, list_size: int) -> WatchlistResult:
        """Evaluate the single row of the best match among `list_size` watchlist entries."""
        threshold = self._calibration.compute_threshold(WATCHLIST_FALSE_ALERT_RATE / list_size)
        single_threshold = self._calibration.compute_threshold(WATCHLIST_FALSE_ALERT_RATE)
        if self._calibration.has_embeddings:
            threshold = max(threshold + _EMBEDDING_WATCHLIST_OFFSET, single_threshold)
        offsets = np.full(1, threshold - self._threshold)
        results = self.evaluate_scores(scores, np.zeros(1, bool), offsets)
        return WatchlistResult(float(results.score[0]), bool(results.decision[0] == ACCEPT))


@register_jitable
def compute_separation(
    test_seconds: Any,
    enrollment_seconds: Any,
    coverage: Any,
    test_half_seconds: float,
    enrollment_half_seconds: float,
) -> Any:
    """Return the distance of genuine from impostor scores, as a fraction of its limit."""
    test_factor = test_seconds / (test_seconds + test_half_seconds)
    squared = test_factor * enrollment_seconds / (enrollment_seconds + enrollment_half_seconds)
    return np.sqrt(squared) * coverage**0.2


@register_jitable
def compute_threshold_offset(test_seconds: Any, enrollment_seconds: Any, is_final: bool) -> Any:
    """Return the extra z-score required of short calls and small enrollments, which are noisy."""
    short_call_offset = 0.0 if is_final else _SHORT_CALL_OFFSET
    offset = short_call_offset * np.log(np.maximum(_FULL_TEST_SECONDS / test_seconds, 1.0))
    shortfall = np.log(np.maximum(_FULL_ENROLLMENT_SECONDS / enrollment_seconds, 1.0))
    return offset + _SMALL_ENROLLMENT_OFFSET * shortfall


@register_jitable
def _temper_llr(llr: float) -> float:
    """Flatten negative LLRs, since a genuine call may be an outlier."""
    return float(np.logaddexp(math.log(1 - _OUTLIER_RATE) + llr, math.log(_OUTLIER_RATE) + llr / 8))


@njit(cache=True, nogil=True)
def _interpolate_calibration(
    row: Float64Array, seconds: float, knots: RecordArray, parameters: _Parameters
) -> tuple[float, float, float, float]:
    """Return impostors' mean and standard deviation, and the slope and offset of the LLR."""
    log_seconds, i = math.log(seconds), 0
    while i + 2 < len(knots) and knots[i + 1]["log_seconds"] < log_seconds:
        i += 1
    lower, upper = knots[i], knots[i + 1]
    fraction = (log_seconds - lower["log_seconds"]) / (upper["log_seconds"] - lower["log_seconds"])
    fraction = min(max(fraction, 0.0), 1.0)
    mean = lower["mean"] * (1 - fraction) + upper["mean"] * fraction
    std = lower["std"] * (1 - fraction) + upper["std"] * fraction
    # The channel effects left in a small enrollment cancel less well over a subset of features.
    shortfall = math.log(max(_FULL_ENROLLMENT_SECONDS / row[ENROLLMENT_SECONDS], 1.0))
    std *= 1 - math.log(row[COVERAGE]) * _PARTIAL_COVERAGE_GAIN * (shortfall + 0.1)
    separation = compute_separation(
        seconds,
        row[ENROLLMENT_SECONDS],
        row[COVERAGE],
        parameters.test_half_seconds,
        parameters.enrollment_half_seconds,
    )
    return mean, std, parameters.slope * separation, parameters.offset * separation**2


@njit(cache=True, nogil=True)
def _evaluate(
    table: Float64Array,
    is_final: BoolArray,
    threshold_offsets: Float64Array,
    knots: RecordArray,
    parameters: _Parameters,
    base_threshold: float,
) -> TestResults:
    row_count, stream_count = len(table), table.shape[1] - FIRST_STREAM_SCORE
    scores, thresholds = np.zeros(row_count), np.zeros(row_count)
    decisions, speaker_changed = np.zeros(row_count, np.int8), np.zeros(row_count, np.bool_)
    stream_scores = np.empty((row_count, stream_count))
    z_scores, margins = np.zeros(row_count), np.full(row_count, -np.inf)
    for i in range(row_count):
        row = table[i]
        seconds, used_share = row[TEST_SECONDS], 0.0
        for s in range(stream_count):
            stream_scores[i, s] = row[FIRST_STREAM_SCORE + s]
            used_share += 0.0 if math.isnan(stream_scores[i, s]) else parameters.stream_shares[s]
        if not (seconds > 0 and row[COVERAGE] > 0 and math.isfinite(row[NORMALIZED_SCORE])):
            thresholds[i] = base_threshold
            continue
        mean, std, slope, offset = _interpolate_calibration(row, seconds, knots, parameters)
        z_scores[i] = z_score = (row[NORMALIZED_SCORE] - mean) / std
        llr = slope * z_score - offset
        excess_length = math.log(max(seconds / parameters.max_test_seconds, 1.0))
        threshold = base_threshold + _LONG_CALL_OFFSET * excess_length
        threshold += compute_threshold_offset(seconds, row[ENROLLMENT_SECONDS], is_final[i])
        can_accept = math.isfinite(threshold_offsets[i])
        threshold += threshold_offsets[i] if can_accept else 0.0
        threshold = max(threshold, offset / slope)  # never accept at a negative LLR
        if seconds >= MIN_SPEECH_SECONDS:
            margins[i] = z_score - threshold
            if can_accept and z_score >= threshold:
                decisions[i] = ACCEPT
            elif llr < _REJECT_LLR:
                decisions[i] = REJECT
        if parameters.returns_llr:
            scores[i], thresholds[i] = _temper_llr(llr), _temper_llr(slope * threshold - offset)
            gain = slope / std / row[SCORE_SCALE]
            remainder = (scores[i] - gain * row[RAW_SCORE]) / used_share
            for s in range(stream_count):  # contributions that add up to the score
                share = parameters.stream_shares[s]
                stream_scores[i, s] = gain * stream_scores[i, s] + remainder * share
        else:
            scores[i] = row[RAW_SCORE]
            thresholds[i] = row[RAW_SCORE] + (threshold - z_score) * std * row[SCORE_SCALE]
        if row[RECENT_SECONDS] >= MIN_SPEECH_SECONDS:
            seconds = row[RECENT_SECONDS]
            mean, std, slope, offset = _interpolate_calibration(row, seconds, knots, parameters)
            recent_z_score = (row[RECENT_SCORE] - mean) / std
            is_low = slope * recent_z_score - offset < _SPEAKER_CHANGE_LLR
            min_drop = _SPEAKER_CHANGE_DROP
            if parameters.has_embeddings:
                is_low = recent_z_score < _EMBEDDING_CHANGE_Z_SCORE
                min_drop = _EMBEDDING_CHANGE_DROP
            speaker_changed[i] = is_low and z_score - recent_z_score > min_drop
    return TestResults(
        scores, thresholds, decisions, stream_scores, speaker_changed, z_scores, margins
    )
