"""Rule files and Sugeno inference."""

import codecs
import math

import numpy as np
import pytest
import simpful
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from phonoprint.confidence.examples import extract_feature_matrix
from phonoprint.confidence.features import FEATURE_COLUMNS
from phonoprint.confidence.model import load_built_in_rules
from phonoprint.confidence.rules import RuleBase
from phonoprint.confidence.sugeno import SugenoSystem
from phonoprint.errors import BadFile

RULES_TEXT = """phonoprint rules 1
when lsr and sas: average
  lsr is low: falls -4 0   # a comment
  lsr is high: rises -4 0
  if lsr is low then 0.1
  if lsr is high then 0.8 + 0.05 * sas
otherwise: log-odds
  always -1
  recognizer is fair: trapezoid 0 0.5 0.75 1
  if recognizer is fair then 3
"""
DEGREES_BY_SHAPE = {"falls": (1, 0), "triangle": (0, 1, 0), "rises": (0, 1)}


def compute_confidence(features, text=RULES_TEXT):
    confidences, _ = SugenoSystem(RuleBase.parse(text, "edited.rules")).evaluate_features(features)
    return confidences.item()


def test_rules_give_the_values_of_their_formulas(make_features):
    assert compute_confidence(make_features(lsr=-1, sas=2)) == pytest.approx(
        0.25 * 0.1 + 0.75 * 0.9
    )
    assert compute_confidence(make_features(lsr=5, sas=100)) == 1
    assert compute_confidence(make_features(lsr=-1, recognizer=0.25)) == pytest.approx(
        1 / (1 + math.exp(-0.5))
    )
    assert compute_confidence(make_features()) == pytest.approx(1 / (1 + math.e))


@pytest.mark.parametrize("method", ["paper", "paper3", "best"])
def test_inference_agrees_with_simpful(trainer, examples, method):
    model = trainer.fit_model(method)
    block = model.require_rules().blocks[0]
    simpful_system = simpful.FuzzySystem(
        operators=["AND_PRODUCT"], show_banner=False, verbose=False
    )
    for name in block.input_features:
        sets = [
            simpful.FuzzySet(
                points=list(
                    map(
                        list,
                        zip(membership.points, DEGREES_BY_SHAPE[membership.shape], strict=True),
                    )
                ),
                term=term.name.replace("-", "_"),
            )
            for term, membership in block.memberships.items()
            if term.feature == name
        ]
        simpful_system.add_linguistic_variable(name, simpful.LinguisticVariable(sets))
    conditional_rules = [rule for rule in block.rules if rule.conditions]
    for index, rule in enumerate(conditional_rules):
        premise, *conditions = (f"({term.feature} IS {term.name})" for term in rule.conditions)
        for i, condition in enumerate(conditions):
            premise = f"({premise}) AND {condition}" if i else f"{premise} AND {condition}"
        simpful_system.set_crisp_output_value(f"c{index}", rule.constant)
        simpful_system.add_rules([f"IF {premise.replace('-', '_')} THEN (out IS c{index})"])
    features = extract_feature_matrix(model.extractor, examples[:20])
    has_lsr = np.isfinite(features[:, FEATURE_COLUMNS["lsr"]])
    features = np.nan_to_num(features[has_lsr][:40])  # simpful has no missing values
    assert len(features) == 40
    for word, actual in zip(features, model.compute_confidences(features), strict=True):
        for name in block.input_features:
            simpful_system.set_variable(name, float(word[FEATURE_COLUMNS[name]]))
        expected = simpful_system.Sugeno_inference(["out"])["out"]
        if block.is_log_odds:  # simpful divides by the sum of the weights
            total = expected * sum(simpful_system.get_firing_strengths())
            expected = 1 / (1 + math.exp(-block.rules[0].constant - total))
        assert actual == pytest.approx(expected, abs=1e-9)


@pytest.fixture(scope="module")
def models(trainer):
    return [trainer.fit_model(method) for method in ("best", "paper", "bayes", "mlp")]


@given(features=arrays(np.float32, st.tuples(st.integers(0, 9), st.just(len(FEATURE_COLUMNS)))))
def test_any_features_give_a_probability_that_its_batch_does_not_change(models, features):
    for model in models:
        batched = model.compute_confidences(features)
        assert ((batched >= 0) & (batched <= 1)).all()
        assert batched.tolist() == [
            model.compute_confidences(word[None]).item() for word in features
        ]


def test_printed_rules_parse_to_an_equal_rule_base(tuned_model):
    parsed = RuleBase.parse(RULES_TEXT, "edited.rules")
    for rules in (
        parsed,
        tuned_model.require_rules(),
        load_built_in_rules("default"),
        load_built_in_rules("adapted"),
    ):
        assert RuleBase.parse(str(rules), "printed") == rules


def test_a_rule_file_with_a_bom_crlf_tabs_and_upper_case_parses_equally(tuned_model, tmp_path):
    text = RULES_TEXT.upper().replace(" ", "\t").replace("\n", "\r\n\r\n")
    (path := tmp_path / "edited.rules").write_bytes(codecs.BOM_UTF8 + text.encode())
    assert tuned_model.with_rules(path).require_rules() == RuleBase.parse(RULES_TEXT, path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rules 1", "rules 2", ":1: a rule file starts with"),
        ("and sas", "and sass", ":2: unknown feature 'sass'"),
        ("falls -4 0", "falls 0 -4", ":3: falls takes 2 numbers in ascending order"),
        ("falls -4 0", "falls nan 0", ":3: expected a number"),
        ("high: rises", "low: rises", ":4: `lsr is low` is defined twice"),
        ("if lsr is low", "if lsr is tiny", ":5: this block does not define `lsr is tiny`"),
        ("then 0.1", "then 0,1", ":5: expected a result"),
        ("then 0.1", "then 1e999", ":5: expected a number"),
        ("if lsr is low", "if lsr is low or lsr is high", ":5: expected conditions"),
        ("otherwise", "when recognizer", ": needs a last block"),
        ("always -1", "always -1\n" * 10_000, "the limit is 10000 lines"),
    ],
    ids=lambda text: text[:20],
)
def test_an_invalid_rule_file_reports_its_line_and_cause(old, new, message):
    with pytest.raises(BadFile) as exc_info:
        RuleBase.parse(RULES_TEXT.replace(old, new), "edited.rules")
    assert message in str(exc_info.value)


@given(st.integers(0, len(RULES_TEXT)), st.integers(0, 9), st.text("-+*:.# \n01eandif", max_size=6))
def test_mutated_rules_are_rejected_or_give_a_probability(
    make_features, offset, length, replacement
):
    try:
        assert (
            0
            <= compute_confidence(
                make_features(lsr=-1, sas=2),
                RULES_TEXT[:offset] + replacement + RULES_TEXT[offset + length :],
            )
            <= 1
        )
    except BadFile as error:
        assert "edited.rules" in str(error)
