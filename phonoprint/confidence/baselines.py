"""The systems of Hernández-Ábrego and Mariño, on their three features: LSR, SAS and RSR."""

import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

from phonoprint.arrays import BoolArray, Float32Array, Float64Array
from phonoprint.confidence.features import FEATURE_COLUMNS
from phonoprint.confidence.perceptron import Perceptron
from phonoprint.confidence.rules import Block, Rule, RuleBase, Term, round_significant
from phonoprint.errors import BadInput

_CONSEQUENTS = np.array([[0, 0.05, 0.15, 0.25], [0.65, 0.75, 0.9, 1]])  # [LSR term, SAS term]
_TERM_NAMES = {
    "lsr": ("low", "high"),
    "recognizer": ("low", "high"),
    "sas": ("low", "midlow", "midhigh", "high"),
    "rsr": ("rushed", "even", "slow"),
}
_RSR_FACTORS = (0.8, 1, 1)  # a phone rate above the speaker's suggests an insertion
_TAIL_QUANTILE = 0.1
_MIN_PRESENT_FRACTION = 0.1
_HIDDEN_UNITS = 5


def build_paper_rules(features: Float32Array, *, include_rsr: bool) -> RuleBase:
    """Build the eight rules, with peaks at quantiles, and blocks for words that lack a feature."""
    lsr_names = _select_present(features, ("lsr", "recognizer"))
    sas_names, blocks = _select_present(features, ["sas"]), []
    for name in lsr_names if sas_names else ():
        block = Block((name, "sas"), is_log_odds=False)
        lsr_terms, sas_terms = _add_terms(block, name, features), _add_terms(block, "sas", features)
        rsr_terms = _add_terms(block, "rsr", features) if include_rsr else []
        for (row, column), constant in np.ndenumerate(_CONSEQUENTS):
            conditions = (lsr_terms[row], sas_terms[column])
            if not include_rsr:
                block.add_rule(Rule(conditions, float(constant)))
            for term, factor in zip(rsr_terms, _RSR_FACTORS, strict=False):
                block.add_rule(Rule((*conditions, term), round_significant(constant * factor)))
        blocks.append(block)
    # A block for one feature averages the consequents over the terms of the missing one.
    for name in (*lsr_names, *sas_names):
        block = Block((name,), is_log_odds=False)
        means = _CONSEQUENTS.mean(axis=0 if name == "sas" else 1)
        for term, mean in zip(_add_terms(block, name, features), means, strict=True):
            block.add_rule(Rule((term,), round_significant(mean)))
        blocks.append(block)
    return RuleBase([*blocks, _build_constant_block(_CONSEQUENTS.mean())])


def select_input_features(method: str, features: Float32Array, *, is_continuous: bool) -> list[str]:
    """Return the inputs of a trained baseline. The recognizer's confidence replaces a missing LSR.

    Raises BadInput if `method` has no usable input.
    """
    inputs = {
        "lsr": _select_present(features, ("lsr", "recognizer"))[:1],
        "sas": _select_present(features, ["sas"]),
        "rsr": ["rsr"] if is_continuous else [],
    }
    names = inputs.get(method, [name for group in inputs.values() for name in group])
    if not names:
        cause = "the speech is not continuous" if method == "rsr" else "the data lacks its input"
        raise BadInput(f"cannot train the method {method}: {cause}")
    return names


def fit_bayesian_classifier(
    features: Float32Array, is_correct: BoolArray, names: list[str]
) -> RuleBase:
    """Fit two Gaussians with a shared covariance, whose linear log-odds are one first-order rule.

    There is one block for all the features in `names`, then one for each alone.
    """
    blocks = []
    for inputs in [names, *([name] for name in names if len(names) > 1)]:
        z_scores, means, deviations = _standardize_features(features, inputs)
        classifier = LinearDiscriminantAnalysis(solver="lsqr").fit(z_scores, is_correct)
        slopes = classifier.coef_[0] / deviations
        rule = Rule(
            conditions=(),
            constant=round_significant(classifier.intercept_[0] - slopes @ means),
            slopes=tuple(zip(inputs, map(round_significant, slopes), strict=True)),
        )
        blocks.append(Block(tuple(inputs), is_log_odds=True, rules=[rule]))
    return RuleBase([*blocks, _build_constant_block(is_correct.mean())])


def fit_perceptron(features: Float32Array, is_correct: BoolArray, names: list[str]) -> Perceptron:
    """Fit the multilayer perceptron to the features in `names`."""
    z_scores, means, deviations = _standardize_features(features, names)
    classifier = MLPClassifier((_HIDDEN_UNITS,), "tanh", solver="lbfgs", alpha=1.0, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        classifier.fit(z_scores, is_correct)
    hidden, output = map(np.vstack, zip(classifier.intercepts_, classifier.coefs_, strict=True))
    return Perceptron(
        columns=np.array([FEATURE_COLUMNS[name] for name in names]),
        scales=np.column_stack([means, deviations]),
        hidden=hidden,
        output=output.ravel(),
    )


def _build_constant_block(confidence: float) -> Block:
    return Block((), is_log_odds=False, rules=[Rule((), round_significant(confidence))])


def _select_present(features: Float32Array, names: Sequence[str]) -> list[str]:
    fractions = np.isfinite(features).mean(axis=0)
    return [name for name in names if fractions[FEATURE_COLUMNS[name]] >= _MIN_PRESENT_FRACTION]


def _add_terms(block: Block, name: str, features: Float32Array) -> list[Term]:
    """Add the terms of the feature `name` to `block`, with peaks at evenly spaced quantiles."""
    quantiles = np.linspace(_TAIL_QUANTILE, 1 - _TAIL_QUANTILE, len(_TERM_NAMES[name]))
    peaks = np.nanquantile(features[:, FEATURE_COLUMNS[name]], quantiles).tolist()
    return block.add_terms(name, _TERM_NAMES[name], list(map(round_significant, peaks)))


def _standardize_features(
    features: Float32Array, names: list[str]
) -> tuple[Float64Array, Float64Array, Float64Array]:
    """Return z-scores (0 where missing), means and standard deviations."""
    values = features[:, [FEATURE_COLUMNS[name] for name in names]].astype(float)
    means, deviations = np.nanmean(values, axis=0), np.nanstd(values, axis=0).clip(1e-6)
    return np.nan_to_num((values - means) / deviations), means, deviations
