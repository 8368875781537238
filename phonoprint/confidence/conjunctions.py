"""Adds rules with two or three conditions to a tuned block, by stochastic gradient boosting."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from scipy.special import expit

from phonoprint.arrays import Float32Array, Float64Array
from phonoprint.confidence.examples import LabeledWords
from phonoprint.confidence.features import FEATURE_COLUMNS
from phonoprint.confidence.rules import Block, Membership, Rule, Term, round_significant

_PERCENTILES = (1, 8, 20, 40, 65, 95)  # each term rises or falls between two consecutive ones
_STEP_COUNT = 90
_LEARNING_RATE, _RIDGE = 0.3, 5.0
_TERM_SAMPLE_SIZE = 50  # terms whose pairs one step compares
_LABEL_SMOOTHING = 0.005  # references have errors too
_MIN_LOSS_REDUCTION = 0.3  # in nats, that a full Newton step would give
_MAX_WORD_COUNT = 50_000  # more are subsampled


def add_conjunctions(
    block: Block, feature_names: Sequence[str], words: LabeledWords, log_odds: Float64Array
) -> None:
    """Append to `block` the rules that most reduce the cross-entropy of its output, `log_odds`."""
    rows = slice(None, None, 1 + len(log_odds) // _MAX_WORD_COUNT)
    (features, targets, weights), log_odds = words.select_rows(rows), log_odds[rows]
    targets = targets.clip(_LABEL_SMOOTHING, 1 - _LABEL_SMOOTHING)
    memberships = dict(item for name in feature_names for item in _create_terms(name, features))
    if not (terms := list(memberships)):
        return
    degrees = np.array([_compute_degrees(*item, features) for item in memberships.items()], "f4")
    squares, rng = degrees**2, np.random.default_rng(0)
    constants = defaultdict[tuple[Term, ...], float](float)
    for _ in range(_STEP_COUNT):
        probabilities = expit(log_odds)
        residuals = (weights * (targets - probabilities)).astype(np.float32)
        variances = (weights * probabilities * (1 - probabilities)).astype(np.float32)
        sample = rng.permutation(len(terms))[:_TERM_SAMPLE_SIZE]
        gradients = (degrees[sample] * residuals) @ degrees[sample].T
        hessians = (squares[sample] * variances) @ squares[sample].T + _RIDGE
        pair = sample[[*divmod(np.triu(gradients**2 / hessians, 1).argmax(), len(sample))]]
        # The pair is extended by a third term; the entries of its own terms represent it alone.
        firing = degrees[pair].prod(axis=0)
        gradients, hessians = degrees @ (residuals * firing), squares @ (variances * firing**2)
        gradients[pair], hessians[pair] = residuals @ firing, variances @ firing**2
        steps = gradients / (hessians + _RIDGE)
        third = (steps * gradients).argmax()
        if steps[third] * gradients[third] / 2 >= _MIN_LOSS_REDUCTION:
            indices, constant = np.union1d(pair, third), _LEARNING_RATE * float(steps[third])
            constants[tuple(terms[index] for index in indices)] += constant
            log_odds = log_odds + constant * degrees[indices].prod(axis=0)
    for term in sorted({term for conditions in constants for term in conditions}):
        block.add_term(term, memberships[term])
    for conditions, constant in constants.items():
        block.add_rule(Rule(conditions, round(constant, 3)))


def _create_terms(name: str, features: Float32Array) -> Iterator[tuple[Term, Membership]]:
    """Yield terms such as `above-p20`, which is 1 from the 20th percentile of the feature on."""
    values = features[:, FEATURE_COLUMNS[name]]
    if not len(values := values[np.isfinite(values)]):
        return
    points = map(round_significant, np.percentile(values, _PERCENTILES))
    for (low_rank, low), (high_rank, high) in pairwise(zip(_PERCENTILES, points, strict=True)):
        if low < high:
            yield Term(name, f"below-p{low_rank}"), Membership("falls", (low, high))
            yield Term(name, f"above-p{high_rank}"), Membership("rises", (low, high))


def _compute_degrees(term: Term, membership: Membership, features: Float32Array) -> Float64Array:
    """Return each word's degree of membership in `term`; 0 where the feature is missing."""
    degrees = (0, 1) if membership.shape == "rises" else (1, 0)
    values = features[:, FEATURE_COLUMNS[term.feature]]
    return np.nan_to_num(np.interp(values, membership.points, degrees))
