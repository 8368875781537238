"""Tunes a Sugeno rule base to labeled words.

Each feature gets the terms low, medium and high, and each term one rule. As in ANFIS, steps that
fit the consequents alternate with steps that move the memberships. Both minimize cross-entropy, so
the output is a probability. Penalties limit each feature's slope and curvature, bounds make
evidence features monotonic, and features that contribute little are dropped. Rules with several
conditions are then fitted to the residuals, and the rules of `failure.rules` are appended.
"""

from collections.abc import Collection, Iterable
from itertools import compress, product
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import minimize
from scipy.special import expit, logit

from phonoprint.arrays import Float32Array, Float64Array
from phonoprint.confidence.conjunctions import add_conjunctions
from phonoprint.confidence.examples import LabeledWords
from phonoprint.confidence.features import FEATURE_COLUMNS, FEATURE_NAMES
from phonoprint.confidence.model import load_built_in_rules
from phonoprint.confidence.rules import Block, Rule, RuleBase, round_significant
from phonoprint.confidence.sugeno import SugenoSystem

# Each feature that a block can require, and the name prefixes of those that are missing with it.
_DEPENDENT_PREFIXES = {
    "recognizer": ("recognizer",),
    "lsr": ("lsr", "likelihood"),
    "streams": ("streams", "sas", "match", "squeezed", "silence", "speech"),
}
_INCREASING_PREFIXES = (
    "recognizer",
    "lsr",
    "sas",
    "match",
    "prior",
    "fit",
    "domain",
    "phrase",
    "agreement",
)
_DECREASING_FEATURES = ("squeezed", "unknown", "repetition", "no_speech", "compression")
_TERM_NAMES = {2: ("low", "high"), 3: ("low", "medium", "high")}  # by peak count
_TAIL_QUANTILE = 0.01  # `low` peaks at this quantile, and `high` at its complement
_ALTERNATIVE_MEDIUM_QUANTILES = (0.2, 0.8)
_MIN_LOSS_REDUCTION = 0.5  # in nats, to move a peak
_SLOPE_PENALTY, _CURVATURE_PENALTY = 15.0, 5.0
_MIN_CONTRIBUTION = 0.06  # standard deviation of a feature's contribution, in log-odds
_MIN_WORD_COUNT = 40


class _Curve(NamedTuple):
    """Basis of one feature's piecewise-linear contribution: one segment per pair of peaks."""

    feature: str
    peaks: Float64Array
    basis: Float64Array  # [word, segment]: centered position along it, in standard deviations
    centers: Float64Array
    widths: Float64Array


class _Fit(NamedTuple):
    constant: float
    slopes: list[Float64Array]
    contributions: list[Float64Array]  # of each curve to each word's log-odds
    loss: float

    def select_curves(self, curves: list[_Curve], min_deviation: float) -> list[_Curve]:
        return list(
            compress(curves, (values.std() >= min_deviation for values in self.contributions))
        )


def tune_rules(
    words: LabeledWords, excluded_features: Collection[str], *, use_conjunctions: bool
) -> RuleBase:
    """Tune one block for each combination of evidence that the words have, largest first."""
    blocks = []
    for mask in product((True, False), repeat=len(_DEPENDENT_PREFIXES)):
        required = tuple(compress(_DEPENDENT_PREFIXES, mask))
        if "lsr" in required and "streams" not in required:
            continue  # LSR is computed from a stream
        columns = [FEATURE_COLUMNS[name] for name in required]
        subset = words.select_rows(np.isfinite(words.features[:, columns]).all(axis=1))
        if not required or (len(subset.targets) >= _MIN_WORD_COUNT and subset.targets.std() > 0):
            names = [name for name in FEATURE_NAMES if name not in excluded_features]
            blocks.append(tune_block(required, names, subset, use_conjunctions=use_conjunctions))
    return RuleBase(blocks)


def tune_block(
    required_features: tuple[str, ...],
    candidate_features: Iterable[str],
    words: LabeledWords,
    *,
    use_conjunctions: bool,
) -> Block:
    """Tune a log-odds block on those candidates that `required_features` alone make available."""
    missing_prefixes = tuple(
        prefix
        for name, prefixes in _DEPENDENT_PREFIXES.items()
        if name not in required_features
        for prefix in prefixes
    )
    curves = [
        curve
        for name in candidate_features
        if not name.startswith(missing_prefixes) and (curve := _build_curve(name, words.features))
    ]
    available_features = [curve.feature for curve in curves]
    (failure_block,) = (failure_rules := load_built_in_rules("failure")).blocks
    offset = logit(SugenoSystem(failure_rules).evaluate_features(words.features)[0])
    curves = _fit_slopes(curves, words, offset).select_curves(curves, _MIN_CONTRIBUTION / 2)
    curves = _move_peaks(curves, words, offset)
    curves = _fit_slopes(curves, words, offset).select_curves(curves, _MIN_CONTRIBUTION)
    fit = _fit_slopes(curves, words, offset)

    block = Block(required_features, is_log_odds=True, rules=[Rule((), round(fit.constant, 3))])
    for index in np.argsort([-values.std() for values in fit.contributions]):
        curve, slopes = curves[index], fit.slopes[index]
        constants = np.append(0, np.cumsum(slopes * curve.widths)) - slopes @ curve.centers
        terms = block.add_terms(curve.feature, _TERM_NAMES[len(curve.peaks)], curve.peaks.tolist())
        for term, constant in zip(terms, constants.round(3).tolist(), strict=True):
            block.add_rule(Rule((term,), constant))
    log_odds = offset + fit.constant + sum(fit.contributions)
    if use_conjunctions:
        add_conjunctions(block, available_features, words, log_odds)
    for rule in failure_block.rules:
        (term,) = rule.conditions
        if not term.feature.startswith(missing_prefixes):
            block.add_term(term, failure_block.memberships[term])
            block.add_rule(rule)
    return block


def _move_peaks(curves: list[_Curve], words: LabeledWords, offset: Float64Array) -> list[_Curve]:
    """Move each feature's `medium` peak to the quantile of lowest loss, with the others fixed."""
    fit = _fit_slopes(curves, words, offset)
    log_odds, moved_curves = offset + fit.constant + sum(fit.contributions), []
    for curve, contribution in zip(curves, fit.contributions, strict=True):
        alternatives = (
            _build_curve(curve.feature, words.features, quantile)
            for quantile in _ALTERNATIVE_MEDIUM_QUANTILES
        )
        candidates, offset = [curve, *filter(None, alternatives)], log_odds - contribution
        fits = [_fit_slopes([candidate], words, offset) for candidate in candidates]
        best = int(np.argmin([candidate_fit.loss for candidate_fit in fits]))
        best = best if fits[best].loss < fits[0].loss - _MIN_LOSS_REDUCTION else 0
        log_odds = offset + fits[best].constant + fits[best].contributions[0]
        moved_curves.append(candidates[best])
    return moved_curves


def _build_curve(name: str, features: Float32Array, medium_quantile: float = 0.5) -> _Curve | None:
    """Return the basis of the feature `name`, or None if it is too rare or is constant."""
    is_present = np.isfinite(features[:, FEATURE_COLUMNS[name]])
    values = features[is_present, FEATURE_COLUMNS[name]].astype(float)
    if len(values) < _MIN_WORD_COUNT:
        return None
    quantiles = np.quantile(values, [_TAIL_QUANTILE, medium_quantile, 1 - _TAIL_QUANTILE])
    peaks = np.unique([round_significant(peak) for peak in quantiles])
    deviation = values.clip(peaks[0], peaks[-1]).std()
    if deviation < 1e-9:
        return None
    positions = (values[:, None].clip(peaks[:-1], peaks[1:]) - peaks[:-1]) / deviation
    centers, widths = positions.mean(axis=0), np.diff(peaks) / deviation
    basis = np.zeros((len(is_present), len(widths)))
    basis[is_present] = positions - centers
    return _Curve(feature=name, peaks=peaks, basis=basis, centers=centers, widths=widths)


def _fit_slopes(curves: list[_Curve], words: LabeledWords, offset: Float64Array) -> _Fit:
    """Fit a constant and each curve's slopes, added to `offset`, by penalized likelihood."""
    targets, weights = words.targets, words.weights
    design = np.column_stack([np.ones(len(targets)), *(curve.basis for curve in curves)])
    penalties: list[Float64Array] = [np.full((1, 1), 1e-3)]
    bounds: list[tuple[float | None, float | None]] = [(None, None)]
    for curve in curves:
        name, widths = curve.feature, curve.widths
        differences = np.diff(np.eye(len(widths)), axis=0)
        slope_penalty = _SLOPE_PENALTY * np.diag(widths / widths.sum())
        penalties.append(slope_penalty + _CURVATURE_PENALTY * differences.T @ differences)
        # A high utterance mean can count against a word, so `_around` features are unbounded.
        is_increasing = name.startswith(_INCREASING_PREFIXES) and not name.endswith("_around")
        upper_bound = 0 if name in _DECREASING_FEATURES else None
        bounds += [(0 if is_increasing else None, upper_bound)] * len(widths)
    penalty = block_diag(*penalties)

    def compute_loss_and_gradient(parameters: Float64Array) -> tuple[float, Float64Array]:
        log_odds, penalty_gradient = offset + design @ parameters, penalty @ parameters
        cross_entropy = weights @ (np.logaddexp(0, log_odds) - targets * log_odds)
        gradient = (weights * (expit(log_odds) - targets)) @ design + penalty_gradient
        return cross_entropy + parameters @ penalty_gradient / 2, gradient

    result = minimize(
        compute_loss_and_gradient, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds
    )
    (constant,), *slopes, _ = np.split(result.x, np.cumsum(list(map(len, penalties))))
    return _Fit(
        constant=float(constant),
        slopes=slopes,
        contributions=[curve.basis @ slope for curve, slope in zip(curves, slopes, strict=True)],
        loss=float(result.fun),
    )
