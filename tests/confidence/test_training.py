"""Training of every method, on simulated and real words."""

import json
import re
import shutil

import numpy as np
import pytest

from phonoprint.confidence import (
    ConfidenceOptions,
    create_default_confidence_model,
    train_confidence_model,
)
from phonoprint.confidence.comparison import compare_methods, get_recognizer_confidences
from phonoprint.confidence.examples import concatenate_labels, extract_feature_matrix, read_examples
from phonoprint.confidence.options import METHODS
from phonoprint.data.inventory import Inventory
from phonoprint.data.simulator import PRONUNCIATIONS
from phonoprint.errors import BadInput
from phonoprint.evaluation.metrics import (
    compute_equal_error_rate,
    compute_expected_calibration_error,
)
from phonoprint.folder import DataFolder
from phonoprint.model import Model


def score_examples(model, examples):
    return model.compute_confidences(extract_feature_matrix(model.extractor, examples))


def reload_model(model):
    data = Model.from_components(model.extractor.inventory, confidence=model).to_bytes()
    return Model.from_bytes(data).confidence


def compute_model_eer(model, examples):
    return compute_equal_error_rate(concatenate_labels(examples), score_examples(model, examples))


def compute_recognizer_eer(model, examples):
    confidences = get_recognizer_confidences(extract_feature_matrix(model.extractor, examples))
    return compute_equal_error_rate(concatenate_labels(examples), confidences)


def copy_data_files(source, target, *prefixes):
    for prefix in prefixes:
        for path in source.glob(f"{prefix}*"):
            shutil.copy(path, target)
    return DataFolder(target)


def test_tuned_rules_are_calibrated_and_outperform_the_recognizer(tuned_model, examples):
    labels, confidences = concatenate_labels(examples), score_examples(tuned_model, examples)
    baseline_eer = compute_recognizer_eer(tuned_model, examples)
    assert compute_equal_error_rate(labels, confidences) < baseline_eer / 2
    assert compute_expected_calibration_error(labels, confidences) < 0.05


@pytest.mark.parametrize("method", METHODS)
def test_every_method_round_trips_through_the_model_file(trainer, examples, method):
    model = trainer.fit_model(method)
    expected = score_examples(model, examples[:20])
    assert expected.std() > 0
    assert score_examples(reload_model(model), examples[:20]).tolist() == expected.tolist()


def test_the_paper_method_has_the_published_eight_rules(trainer):
    rules = trainer.fit_model("paper").require_rules().blocks[0].rules
    assert [rule.constant for rule in rules] == [0, 0.05, 0.15, 0.25, 0.65, 0.75, 0.9, 1]
    assert str(rules[2]) == "if lsr is low and sas is midhigh then 0.15"
    assert "rsr" in trainer.fit_model("paper3").require_rules().blocks[0].input_features


def test_a_lexicon_in_a_custom_phone_set_is_stored_in_the_model(
    simulated_directory, tmp_path, examples, tuned_model
):
    lines = (
        f"{word} {' '.join(f'{phone}_x' for phone in phones)}"
        for word, phones in PRONUNCIATIONS.items()
    )
    (lexicon := tmp_path / "lexicon.txt").write_text("\n".join(lines))
    directory = copy_data_files(simulated_directory / "train", tmp_path, "reference", "phones.zh")
    lines = (simulated_directory / "train/words.jsonl").read_text().splitlines()
    (tmp_path / "words.jsonl").write_text("\n".join(lines[:60]))
    options = ConfidenceOptions("sas", lexicon)
    model = train_confidence_model([directory], tuned_model.extractor.inventory, options)
    lexicon.unlink()
    model, utterance = reload_model(model), examples[0].utterance
    measurements = model.measure_words(utterance, examples[0].phones, 0)
    assert measurements.phones[0] == [
        f"{phone}_x" for phone in PRONUNCIATIONS[utterance.words[0].word]
    ]
    assert measurements.evidence[0] == ["phones:zh"]
    assert compute_model_eer(model, examples) < 0.3


def test_words_alone_are_enough_to_train_on(simulated_directory, tmp_path, dev):
    directory = copy_data_files(simulated_directory / "train", tmp_path, "words", "reference")
    inventory = Inventory({})
    model = reload_model(train_confidence_model([directory], inventory, ConfidenceOptions()))
    examples = read_examples(dev, inventory)
    assert compute_model_eer(model, examples) < compute_recognizer_eer(model, examples)


def test_one_word_trains_unsupervised_methods_and_supervised_methods_raise(tmp_path, make_features):
    words = [{"word": "yes", "start": 0, "end": 0.3, "confidence": 0.9}]
    line = json.dumps({"call": "c", "start": 0, "end": 1, "words": words})
    (tmp_path / "words.jsonl").write_text(line)

    def train_model(method):
        return train_confidence_model(
            [DataFolder(tmp_path)], Inventory({}), ConfidenceOptions(method)
        )

    for model in map(train_model, ("best", "paper")):
        low, high = (model.compute_confidences(make_features(recognizer=x)) for x in (0.1, 0.99))
        assert high > low
        assert "yes" not in reload_model(model).extractor.statistics.offsets
    with pytest.raises(BadInput, match=r"needs a reference\.stm"):
        train_model("bayes")
    with pytest.raises(BadInput, match="choose from"):
        train_model("unknown")


def test_on_real_digits_rsr_is_excluded_and_tuning_outperforms_the_paper(shared_directory):
    train, dev = (
        DataFolder(shared_directory / "corpus/words/isolated" / split) for split in ("train", "dev")
    )
    table = {
        name: cells for name, *cells in compare_methods([train], dev, ConfidenceOptions()).rows
    }
    paper = table["The paper's eight rules (paper)"]
    assert table["RSR alone (rsr)"] == ["-"] * 3
    assert table["The paper's rules with RSR (paper3)"] == paper
    (tuned_eer, *_), (paper_eer, *_) = table["Tuned rules (best)"], paper
    assert float(tuned_eer) < float(paper_eer) < 25.7


def test_on_real_spelling_each_level_of_supervision_lowers_the_eer(shared_directory, tmp_path):
    task = shared_directory / "corpus/words/spelling"
    train = DataFolder(task / "train")
    inventory = Inventory.from_calls(train.calls.values())
    examples = read_examples(DataFolder(task / "dev"), inventory)
    models = [create_default_confidence_model(inventory)] + [
        train_confidence_model([directory], inventory, ConfidenceOptions())
        for directory in (copy_data_files(train.path, tmp_path, "words", "phones"), train)
    ]
    rates = [compute_recognizer_eer(models[0], examples)]
    rates += [compute_model_eer(model, examples) for model in models]
    assert (np.diff(rates) < -0.02).all()


def test_a_model_trained_without_confidences_uses_them_at_inference(
    simulated_directory, tmp_path, make_features
):
    directory = copy_data_files(simulated_directory / "train", tmp_path, "reference")
    words = (simulated_directory / "train/words.jsonl").read_text()
    (tmp_path / "words.jsonl").write_text(re.sub(r', ?"confidence": ?[\d.e-]+', "", words))
    _, utterance = directory.utterances[0]
    assert utterance.words[0].confidence is None
    model = train_confidence_model([directory], Inventory({}), ConfidenceOptions())
    low, high = (model.compute_confidences(make_features(recognizer=x)) for x in (0.1, 0.99))
    assert high > low + 0.1
