"""Failure signals, runs, the in-domain language model and adaptation."""

import json
import shutil

import numpy as np
import pytest

from phonoprint.confidence import (
    ConfidenceOptions,
    adapt_confidence_model,
    create_default_confidence_model,
    create_default_inventory,
    train_confidence_model,
)
from phonoprint.confidence.examples import extract_feature_matrix, read_examples
from phonoprint.confidence.features import FEATURE_COLUMNS
from phonoprint.confidence.runs import JointCalibration, find_runs
from phonoprint.data.call import Call, Phones
from phonoprint.data.inventory import Inventory
from phonoprint.folder import DataFolder
from phonoprint.schemas.messages import Utterance, Word

BUILT_IN_MODEL = create_default_confidence_model(create_default_inventory())


def score_text(text, model=BUILT_IN_MODEL, word_confidence=0.93, streams=None, **fields):
    words = [
        Word(word, i / 2, i / 2 + 0.3, None, word_confidence) for i, word in enumerate(text.split())
    ]
    utterance = Utterance(0, len(words) / 2, tuple(words), **fields)
    phones = model.extractor.inventory.encode_call(Call(streams or {}))
    features = model.measure_words(utterance, phones, 0).features
    return model.score_utterance(utterance, features.tobytes())


def test_a_loop_is_doubted_but_repeated_digits_are_not():
    assert max(score_text("Thank you. " * 12).word_confidences) < 0.1
    assert min(score_text("four" + " one" * 15).word_confidences) > 0.7
    features = score_text("so no no no it is it is").features
    assert features[:, FEATURE_COLUMNS["repetition"]].tolist() == [1, 3, 3, 3, 2, 2, 2, 2]


@pytest.mark.parametrize(
    "fields",
    [
        {"no_speech_prob": 0.9},
        {"compression_ratio": 6},
        {"confidence": 0.1},
        {"alternatives": ("tank two",)},
        {"streams": {"en": Phones.from_labels(["SIL"], [0], [1], [-9])}},
    ],
)
def test_each_failure_signal_lowers_the_confidence(fields):
    assert score_text("thank you", **fields).confidence < score_text("thank you").confidence - 0.04


def test_the_phrase_confidence_replaces_missing_word_confidences():
    scores = score_text("my card", word_confidence=None, confidence=0.12)
    assert scores.word_confidences == score_text("my card", word_confidence=0.12).word_confidences


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("i need a new one", []),
        ("one hundred and two and three", [("digits", 0, 4)]),
        ("it is 4111, thanks", [("digits", 2, 3)]),
        ("smith s m i t h", [("letters", 1, 6)]),
        ("code b double seven or SW1A", [("alphanumeric", 1, 4), ("alphanumeric", 5, 6)]),
        ("我 的 卡", []),
    ],
)
def test_runs_of_digits_and_letters_are_found(text, expected):
    assert list(find_runs(text.split())) == expected


def test_a_run_combines_the_confidences_of_its_words():
    assert JointCalibration(1, 0.5).combine_confidences([0.9, 0.5, 0.9]) == pytest.approx(0.45)
    scores = score_text("it is five six")
    (run,) = scores.runs
    assert scores.confidence < run.confidence < min(scores.word_confidences[2:])


def test_the_model_learns_shared_phrases_and_stores_no_single_callers_words(tmp_path):
    lines, speakers = [], ["ann", "ann", "ann", "ann", "bob", "cy", "dee"]
    for index, speaker in enumerate(speakers):
        text = "my card is lost " + ("zbigniew 4111111111111111" if speaker == "ann" else "today")
        words = [{"word": word, "start": i, "end": i + 0.4} for i, word in enumerate(text.split())]
        lines.append(json.dumps({"call": f"c{index}", "start": 0, "end": 9, "words": words}))
    (tmp_path / "words.jsonl").write_text("\n".join(lines))
    (tmp_path / "utt2spk").write_text("".join(f"c{i} {name}\n" for i, name in enumerate(speakers)))
    model = train_confidence_model([DataFolder(tmp_path)], Inventory({}), ConfidenceOptions())
    stored = " ".join(part for part in model.to_parts().values() if isinstance(part, str))
    assert model.extractor.domain_model.vocabulary == ("card", "is", "lost", "my", "today")
    assert "zbigniew" not in stored
    assert "41111" not in stored
    usual, unusual = (score_text(f"my {word} is lost", model, None) for word in ("card", "car"))
    assert usual.word_confidences[1] > unusual.word_confidences[1]


def test_another_inventory_gives_the_same_features(tuned_model, dev, examples):
    source = tuned_model.extractor.inventory
    labels = zip(source.streams, source.labels, strict=True)
    target = Inventory({"aa": ["x"]} | {name: ["0", *phones] for name, phones in labels})
    extractor = tuned_model.with_inventory(target).extractor
    np.testing.assert_allclose(
        extract_feature_matrix(extractor, read_examples(dev, target)[:20]),
        extract_feature_matrix(tuned_model.extractor, examples[:20]),
        atol=1e-4,
    )


def test_adaptation_without_references_keeps_rules_tuned_on_similar_calls(
    tuned_model, dev, tmp_path
):
    for path in [*dev.path.glob("words*"), *dev.path.glob("phones*")]:
        shutil.copy(path, tmp_path)
    inventory = tuned_model.extractor.inventory
    adapted = adapt_confidence_model([DataFolder(tmp_path)], inventory, tuned_model)
    assert adapted.require_rules() == tuned_model.require_rules()
    for path in tmp_path.glob("phones*"):
        path.unlink()
    adapted = adapt_confidence_model([DataFolder(tmp_path)], inventory, tuned_model)
    assert adapted.require_rules() != tuned_model.require_rules()
