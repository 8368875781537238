"""Tests whether a model holds its false-accept rate on a deployment's own input.

Whatever a deployment's calls share, and the training calls lack, is scored as identity. So one
customer's calls are run against the other customers' voiceprints, as impostor trials. The *shift*
is how much higher those impostors score than the calibration predicts, in z-scores. The threshold
is raised by an upper confidence bound of the shift, and a significant shift fails the check.
"""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import msgspec
import numpy as np

from phonoprint.arrays import Float64Array
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.speaker.customers import Customer, group_accounts, list_distinct_calls
from phonoprint.speaker.decision import SequentialTest
from phonoprint.speaker.evidence import ALL_FEATURES, EvidenceScores
from phonoprint.speaker.fusion import FusedTest, Subset
from phonoprint.speaker.labeling import infer_labels_from_embeddings
from phonoprint.speaker.model import SpeakerModel
from phonoprint.speaker.options import MIN_ADAPTATION_CUSTOMERS
from phonoprint.speaker.trials import MAX_SCORING_POINTS, split_into_windows
from phonoprint.speaker.voiceprint import Voiceprint, VoiceprintBatch
from phonoprint.speaker.voices import MIN_ACCOUNTS, compute_pair_means, infer_voice_labels

_MAX_SAMPLES, _TESTS_PER_SAMPLE = 64, 4
_MAX_FEATURE_DEVIATION = 3.75  # standard deviations
_SUBGROUP_DEVIATION = 5.0
# Standard deviations in z-scores: of the shift before any trial, on unknown input and on the input
# that the model was fitted to; and of the mean impostor score of a pair and of one speaker.
_UNKNOWN_INPUT_STD, _FITTED_INPUT_STD = 1.0, 0.1
_PAIR_STD, _SPEAKER_STD = 0.7, 0.3
_CONFIDENCE = 1.2  # standard errors
_MAX_SHIFT = 0.3
_CALIBRATION_MARGIN = 0.3  # that a calibration's thresholds already allow for other speakers
_MIXED_SEX_BIAS = 0.3  # by which trials of both sexes understate those of one
_MIN_DECILE_PAIRS, _DECILE_NOISE = 30, 0.15
_TAIL_EXTRAPOLATION = 0.8  # in probits, from 10% to 1% is 0.8 times from 50% to 10%
_REMEDY = (
    f"adapt the model to this deployment, which needs {MIN_ADAPTATION_CUSTOMERS} enrolled customers"
)


class CalibrationCheck(msgspec.Struct, frozen=True):
    """Whether callers may be accepted, and on what evidence."""

    threshold_offset: float | None  # z-scores to add to the threshold; None forbids any accept
    reason: str
    customer_count: int = 0
    trial_count: int = 0
    measured_rate: float | None = None  # of the impostor trials, with the offset applied
    repeated_voice_fraction: float = 0.0  # of the customers in the trials


class _Sample(NamedTuple):
    """The accounts of one customer, as far as shared calls identify them."""

    voiceprints: list[Voiceprint]
    test_calls: list[SpeechWindow]


def check_calibration(
    model: SpeakerModel,
    customers: Sequence[Customer],
    false_accept_rate: float | None = None,
    *,
    compares_features: bool = True,
) -> CalibrationCheck:
    """Check `model` against the enrollment speech of `customers`, in any order.

    With `compares_features`, customers too few for trials are compared with the training data.
    """
    samples = _build_samples(model, customers, uses_live_calls=False)
    if not samples:
        return CalibrationCheck(None, f"no enrolled customer has a usable voiceprint; {_REMEDY}")
    # Trials among the model's training speakers would be too easy. Many such customers show that
    # the model was fitted to this input.
    unseen = [sample for sample in samples if not model.is_in_background(sample.test_calls)]
    is_fitted = len(samples) - len(unseen) >= MIN_ADAPTATION_CUSTOMERS
    prior_std = _FITTED_INPUT_STD if is_fitted else _UNKNOWN_INPUT_STD
    deviations = [model.compute_feature_deviations(sample.test_calls) for sample in unseen]
    checks = [_check_samples(model, unseen, false_accept_rate, prior_std)]
    if len(unseen) < MIN_ACCOUNTS and compares_features and not is_fitted:
        checks += _check_features(deviations)
    elif MIN_ACCOUNTS <= len(subgroup := _find_subgroup(unseen, deviations)) < len(unseen):
        checks.append(_check_samples(model, subgroup, false_accept_rate, _UNKNOWN_INPUT_STD))
    check = next((check for check in checks if check.threshold_offset is None), checks[0])
    return msgspec.structs.replace(check, customer_count=len(samples))


def check_live_calls(
    model: SpeakerModel, customers: Sequence[Customer], false_accept_rate: float | None = None
) -> CalibrationCheck:
    """Check `model` on the customers' `live_calls`, against the other customers' voiceprints."""
    samples = _build_samples(model, [c for c in customers if c.live_calls], uses_live_calls=True)
    if len(samples) < MIN_ACCOUNTS:
        reason = f"live trials need calls of {MIN_ACCOUNTS} customers; there are {len(samples)}"
        return CalibrationCheck(0.0, reason, len(samples))
    return _check_samples(model, samples, false_accept_rate, _UNKNOWN_INPUT_STD, confidence=0)


def _build_samples(
    model: SpeakerModel, customers: Sequence[Customer], *, uses_live_calls: bool
) -> list[_Sample]:
    samples = []
    for accounts in group_accounts([customer for customer in customers if customer.voiceprint]):
        live_calls = [call for account in accounts for call in account.live_calls]
        calls = live_calls if uses_live_calls else list_distinct_calls(accounts)
        voiceprints = [account.voiceprint for account in accounts[:2] if account.voiceprint]
        samples.append(
            _Sample(voiceprints, list(map(model.encode_call, calls[:_TESTS_PER_SAMPLE])))
        )
    return samples


def _check_features(deviations: Sequence[dict[str, float]]) -> list[CalibrationCheck]:
    """Return a failed check for each group of features that is unlike the training data."""
    checks = []
    for name in dict.fromkeys(name for customer in deviations for name in customer):
        values = [customer[name] for customer in deviations if name in customer]
        if np.mean(values) > _MAX_FEATURE_DEVIATION:
            reason = f"the {name} in the enrolled speech are unlike the training data; {_REMEDY}"
            checks.append(CalibrationCheck(None, reason))
    return checks


def _find_subgroup(
    samples: Sequence[_Sample], deviations: Sequence[dict[str, float]]
) -> list[_Sample]:
    """Return the most customers that deviate in the same features, as after a new recognizer."""
    outliers = [
        [k for k, v in values.items() if v > _SUBGROUP_DEVIATION and k != ALL_FEATURES]
        for values in deviations
    ]
    counts = Counter(name for names in outliers for name in names)
    name = max(counts, key=counts.__getitem__, default=None)
    return [sample for sample, names in zip(samples, outliers, strict=True) if name in names]


def _check_samples(
    model: SpeakerModel,
    samples: Sequence[_Sample],
    false_accept_rate: float | None,
    prior_std: float,
    confidence: float = _CONFIDENCE,
) -> CalibrationCheck:
    """Return the strictest check among the subsets of evidence that `samples` have."""
    test, checks = model.create_sequential_test(false_accept_rate), []
    for subset in Subset if isinstance(test, FusedTest) else ():
        selected = [s for s in samples if any(map(subset.select_evidence, s.test_calls))]
        if selected:
            checks.append(_check_subset(model, test, subset, selected, prior_std, confidence))
    return max(
        checks[::-1] or [_check_subset(model, test, None, samples, prior_std, confidence)],
        key=lambda check: math.inf if check.threshold_offset is None else check.threshold_offset,
    )


def _check_subset(
    model: SpeakerModel,
    test: SequentialTest,
    subset: Subset | None,
    samples: Sequence[_Sample],
    prior_std: float,
    confidence: float,
) -> CalibrationCheck:
    """Estimate the shift from trials among `samples`, under a prior with a mean of zero."""
    samples = samples[:: 1 + (len(samples) - 1) // _MAX_SAMPLES or 1]
    margins, voice_count, pair_count = _run_impostor_trials(model, test, subset, samples)
    if subset is not None and isinstance(test, FusedTest):
        test = test.subset_tests[subset]
    shift, variance = 0.0, prior_std**2
    if len(margins):
        observed = _estimate_shift(test, margins, pair_count)
        observed += _MIXED_SEX_BIAS if len(samples) < MIN_ACCOUNTS else 0
        noise = _PAIR_STD**2 / pair_count + 4 * _SPEAKER_STD**2 / voice_count
        # A large shift is believed whatever the prior: only the confidence bound depends on it.
        is_significant = observed - 2 * math.sqrt(noise) > _MAX_SHIFT
        gain = 1.0 if is_significant else variance / (variance + noise)
        shift, variance = gain * observed, gain * noise
        if is_significant:
            rate = float(np.mean(margins >= 0))
            reason = (
                f"customers score {observed:.1f} standard deviations too high against each "
                f"other's voiceprints, and {rate:.1%} of these trials would be accepted; {_REMEDY}"
            )
            return CalibrationCheck(None, reason, len(samples), len(margins), rate)
    offset = round(max(shift + confidence * math.sqrt(variance) - _CALIBRATION_MARGIN, 0.0), 2)
    reason = (
        f"{len(margins)} impostor trials among customers show no significant shift; the threshold "
        f"is raised by {offset} standard deviations for the remaining uncertainty"
    )
    measured_rate = float(np.mean(margins >= offset)) if len(samples) >= MIN_ACCOUNTS else None
    repeated = 1 - voice_count / len(samples) if voice_count else 0.0
    return CalibrationCheck(offset, reason, len(samples), len(margins), measured_rate, repeated)


def _estimate_shift(test: SequentialTest, margins: Float64Array, pair_count: int) -> float:
    """Return how far the upper quantiles of `margins` exceed those that `test` predicts.

    The highest scores include the undetected accounts of one person. So the shift is measured at
    the median and the upper decile, and a wider distribution is extrapolated to the tail.
    """
    median, decile = (
        float(np.quantile(margins, 1 - rate)) - test.predict_margin(rate) for rate in (0.5, 0.1)
    )
    if pair_count < _MIN_DECILE_PAIRS:
        return median
    return decile + max(decile - median - _DECILE_NOISE, 0) * _TAIL_EXTRAPOLATION


def _run_impostor_trials(
    model: SpeakerModel, test: SequentialTest, subset: Subset | None, samples: Sequence[_Sample]
) -> tuple[Float64Array, int, int]:
    """Return each same-sex trial's peak margin, and the numbers of voices and of their pairs."""
    batch = model.stack_voiceprints([v for sample in samples for v in sample.voiceprints])
    owners = np.repeat(np.arange(len(samples)), [len(sample.voiceprints) for sample in samples])
    callers, margins, z_scores = [], [], []
    for index, sample in enumerate(samples if len(samples) > 1 else ()):
        for call in sample.test_calls:
            window = call if subset is None else subset.select_evidence(call)
            if window and (results := _run_trials_of_call(model, test, window, batch)):
                callers.append(index)
                margins.append(results[0])
                z_scores.append(results[1])
    if not callers:
        return np.empty(0), 0, 0
    pairs, is_scored = np.ix_(callers, owners), np.isfinite(margins)
    accounts = [sample.test_calls for sample in samples]
    labels = infer_labels_from_embeddings(model.embedding_model, accounts) or infer_voice_labels(
        compute_pair_means(len(samples), pairs, np.where(is_scored, z_scores, np.nan))
    )
    is_impostor = labels.select_impostor_pairs()
    voices = labels.voice[np.argwhere(is_impostor)]
    pair_count = len(np.unique(voices, axis=0)) // 2
    return np.array(margins)[is_impostor[pairs] & is_scored], len(np.unique(voices)), pair_count


def _run_trials_of_call(
    model: SpeakerModel, test: SequentialTest, call: SpeechWindow, batch: VoiceprintBatch
) -> tuple[Float64Array, Float64Array] | None:
    """Return the peak margin and the final z-score for each voiceprint, or None with no speech."""
    accumulator, tables = model.create_accumulator(), []
    for window in islice(split_into_windows(call), MAX_SCORING_POINTS):
        accumulator.add_window(window)
        tables.append(accumulator.score_voiceprints(batch, include_recent=False).table)
    if not tables:
        return None
    is_final = np.repeat(np.arange(1, len(tables) + 1) == len(tables), len(tables[0]))
    results = test.evaluate_scores(EvidenceScores(np.vstack(tables)), is_final)
    return results.margin.reshape(len(tables), -1).max(axis=0), results.z_score[is_final]
