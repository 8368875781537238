"""Sugeno fuzzy inference. Each word is evaluated alone, so its batch cannot change its result."""

from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from phonoprint.arrays import Float32Array, Float64Array, Int64Array, RecordArray
from phonoprint.confidence.features import FEATURE_COLUMNS, to_kernel_layout
from phonoprint.confidence.rules import Block, Corners, Rule, RuleBase

# Indices are unsigned, so that Numba omits its check for negative ones. A `first_` field starts a
# range of another table, and the next row's ends it: `blocks` and `rules` have a sentinel last row.
_BLOCK = np.dtype(
    [("first_required", "u4"), ("first_term", "u4"), ("first_rule", "u4"), ("is_log_odds", "?")],
    align=True,
)
_TERM = np.dtype([("column", "u4"), *((name, "f8") for name in Corners._fields)], align=True)
_RULE = np.dtype([("first_condition", "u4"), ("first_slope", "u4"), ("constant", "f8")], align=True)
_SLOPE = np.dtype([("column", "u4"), ("coefficient", "f8")], align=True)
_TRACE = np.dtype([("weight", "f8"), ("value", "f8")])
_NO_TRACE = np.zeros(0, _TRACE)
_MAX_FEATURE_VALUE = 1e30  # keeps a first-order rule finite


class FiredRule(NamedTuple):
    """A rule with its nonzero weight and its consequent's value for one word."""

    rule: Rule
    weight: float
    value: float


class _Tables(NamedTuple):
    blocks: RecordArray
    required_columns: NDArray[np.uint32]
    terms: RecordArray
    rules: RecordArray
    condition_terms: NDArray[np.uint32]
    slopes: RecordArray


class SugenoSystem:
    """A rule base, compiled to flat tables for the inference kernel."""

    def __init__(self, rule_base: RuleBase) -> None:
        self.rule_base = rule_base
        self._tables = _compile_tables(rule_base)

    @property
    def features_by_block(self) -> list[set[str]]:
        """The features that each block's rules read."""
        return [block.input_features for block in self.rule_base.blocks]

    def evaluate_features(self, features: Float32Array) -> tuple[Float64Array, Int64Array]:
        """Return each word's confidence, and the index of the block that computed it."""
        return _run_inference(to_kernel_layout(features), self._tables, _NO_TRACE)

    def trace_rules(self, word_features: Float32Array) -> tuple[Block, list[FiredRule]]:
        """Return the block that applies to one feature row, and those of its rules that fire."""
        trace = np.zeros(len(self._tables.rules), _TRACE)
        _, (index,) = _run_inference(to_kernel_layout(word_features[None]), self._tables, trace)
        block, first_rule = self.rule_base.blocks[index], self._tables.blocks[index]["first_rule"]
        return block, [
            FiredRule(rule=rule, weight=float(row["weight"]), value=float(row["value"]))
            for rule, row in zip(block.rules, trace[first_rule:], strict=False)
            if row["weight"]
        ]


def _compile_tables(rule_base: RuleBase) -> _Tables:
    required_columns: list[int] = []
    condition_terms: list[int] = []
    blocks, terms, rules, slopes = (list[tuple[float, ...]]() for _ in range(4))
    for block in rule_base.blocks:
        blocks.append((len(required_columns), len(terms), len(rules), block.is_log_odds))
        required_columns += [FEATURE_COLUMNS[name] for name in block.required_features]
        term_indices = {}
        for term, membership in block.memberships.items():
            term_indices[term] = len(terms)
            terms.append((FEATURE_COLUMNS[term.feature], *membership.corners))
        for rule in block.rules:
            rules.append((len(condition_terms), len(slopes), rule.constant))
            condition_terms += [term_indices[term] for term in rule.conditions]
            slopes += [(FEATURE_COLUMNS[name], slope) for name, slope in rule.slopes]
    return _Tables(
        blocks=np.array([*blocks, (len(required_columns), len(terms), len(rules), False)], _BLOCK),
        required_columns=np.array(required_columns, np.uint32),
        terms=np.array(terms, _TERM),
        rules=np.array([*rules, (len(condition_terms), len(slopes), 0)], _RULE),
        condition_terms=np.array(condition_terms, np.uint32),
        slopes=np.array(slopes, _SLOPE),
    )


@njit(cache=True, nogil=True, error_model="numpy")
def _run_inference(
    features: Float32Array, tables: _Tables, trace: RecordArray
) -> tuple[Float64Array, Int64Array]:
    """Return confidences and block indices. A non-empty `trace` receives one row per rule."""
    blocks, terms, rules, slopes = tables.blocks, tables.terms, tables.rules, tables.slopes
    required_columns, condition_terms = tables.required_columns, tables.condition_terms
    confidences, block_indices = np.empty(len(features)), np.empty(len(features), np.int64)
    degrees = np.empty(len(terms))
    for word in range(len(features)):
        for index in range(len(blocks) - 1):
            block, next_block = blocks[index], blocks[index + 1]
            block_indices[word], is_missing = index, False
            for i in range(block["first_required"], next_block["first_required"]):
                is_missing |= np.isnan(features[word, required_columns[i]])
            if not is_missing:
                break
        for i in range(block["first_term"], next_block["first_term"]):
            term = terms[i]
            x = features[word, term["column"]]
            if term["rise_end"] <= x <= term["fall_start"]:
                degrees[i] = 1
            elif term["rise_start"] < x < term["rise_end"]:
                degrees[i] = (x - term["rise_start"]) / (term["rise_end"] - term["rise_start"])
            elif term["fall_start"] < x < term["fall_end"]:
                degrees[i] = (term["fall_end"] - x) / (term["fall_end"] - term["fall_start"])
            else:
                degrees[i] = 0
        total = total_weight = 0.0
        for j in range(block["first_rule"], next_block["first_rule"]):
            rule, next_rule = rules[j], rules[j + 1]
            weight, value = 1.0, rule["constant"]
            for i in range(rule["first_condition"], next_rule["first_condition"]):
                weight *= degrees[condition_terms[i]]
            for i in range(rule["first_slope"], next_rule["first_slope"]):
                x = features[word, slopes[i]["column"]]
                if np.isnan(x):
                    weight = 0.0
                else:
                    clipped = min(max(x, -_MAX_FEATURE_VALUE), _MAX_FEATURE_VALUE)
                    value += slopes[i]["coefficient"] * clipped
            total, total_weight = total + weight * value, total_weight + weight
            if len(trace):
                trace[j]["weight"], trace[j]["value"] = weight, value
        if block["is_log_odds"]:
            confidences[word] = 1 / (1 + np.exp(-total))
        else:
            confidences[word] = min(max(total / total_weight, 0.0), 1.0) if total_weight else 0.0
    return confidences, block_indices
