"""Metrics, explanations and the HTML report."""

import json
import math
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_curve

from phonoprint.confidence.evaluation import evaluate_words
from phonoprint.confidence.explanation import explain_words
from phonoprint.errors import BadInput
from phonoprint.evaluation import metrics
from phonoprint.evaluation.report import write_report
from phonoprint.folder import DataFolder
from phonoprint.model import Model


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5)), max_size=30))
def test_the_roc_matches_scikit_learn_with_tied_scores(pairs):
    labels, scores = zip((True, 2), (False, 2), *pairs, strict=True)
    np.testing.assert_allclose(
        metrics.compute_roc(labels, scores), roc_curve(labels, scores, drop_intermediate=False)
    )


def test_calibration_metrics_match_their_definitions():
    labels = [1, 1, 1, 0]
    assert metrics.compute_normalized_cross_entropy(labels, [0.75] * 4) == 0
    assert metrics.compute_expected_calibration_error(labels, [1, 1, 0.25, 0.25]) == pytest.approx(
        0.125
    )
    with pytest.raises(BadInput):
        metrics.compute_equal_error_rate([1, 1], [0.2, 0.3])


@pytest.mark.parametrize("method", ["best", "paper"])
def test_the_rules_that_explain_lists_sum_to_the_confidence(trainer, dev, method):
    call, utterance = dev.utterances[3]
    word = utterance.words[1]
    (lines,) = explain_words(trainer.fit_model(method), dev, call, word.word.upper(), word.start)
    total = sum(float(line.split()[-1]) for line in lines if line.startswith(("if ", "always ")))
    expected = 1 / (1 + math.exp(-total)) if method == "best" else total
    assert float(lines[0].split()[-1]) == pytest.approx(expected, abs=0.003)
    with pytest.raises(BadInput, match="no word"):
        list(explain_words(trainer.fit_model(method), dev, text="xylophone"))


def test_an_edit_to_the_printed_rules_fires_in_explain(run_cli, tuned_model_file, dev, tmp_path):
    printed = run_cli("rules", "--model", tuned_model_file).stdout
    (path := tmp_path / "edited.rules").write_text(printed.replace("always", "always -99\nalways"))
    output = run_cli(
        "explain", dev.path, "--model", tuned_model_file, "--rules", path, "--limit", 2
    ).stdout
    assert output.count("confidence 0.000000") == output.count("-99.000") == 2


def test_the_report_escapes_html_in_words(tmp_path):
    texts = ["fine", "<b>bold</b>", '"quoted"&amp;', "</span></p>"]
    words = [
        {"word": text, "start": i, "end": i + 0.5, "confidence": 0.5}
        for i, text in enumerate(texts)
    ]
    utterance = {"call": "<i>", "start": 0, "end": 4, "words": words}
    (tmp_path / "words.jsonl").write_text(json.dumps(utterance))
    (tmp_path / "reference.stm").write_text("<i> 1 s 0 4 FINE")
    result = evaluate_words(Model.default(), DataFolder(tmp_path))
    assert result.format_lines()[0] == "Words: 4 graded, 25.0% right."
    write_report(path := tmp_path / "report.html", "<u>title", result.build_sections())
    parser, tags, data = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), data.append
    parser.feed(path.read_text())
    assert set(texts) <= set(data)
    assert not {"b", "i", "u"} & set(tags)
    assert tags.count("img") == 3
    assert path.stat().st_mode & 0o077 == 0
