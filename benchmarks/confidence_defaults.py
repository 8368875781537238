"""Refits the built-in rule files on the corpus's `train` data. Run it when a feature changes.

python -m benchmarks.confidence_defaults ../shared
"""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

import phonoprint.confidence
from phonoprint.confidence import (
    ConfidenceOptions,
    create_default_confidence_model,
    create_default_inventory,
)
from phonoprint.confidence.examples import (
    LabeledWords,
    concatenate_labels,
    extract_feature_matrix,
    read_examples,
)
from phonoprint.confidence.features import FEATURE_COLUMNS
from phonoprint.confidence.labeling import UNLABELED
from phonoprint.confidence.rules import Block, RuleBase
from phonoprint.confidence.training import ConfidenceTrainer
from phonoprint.confidence.tuning import tune_block
from phonoprint.data.inventory import Inventory
from phonoprint.folder import DataFolder

TASKS = ("isolated", "spelling", "keywords", "dictation", "whisper", "bank")
type WordsByTask = Mapping[str, LabeledWords]

# Only features whose scale and direction do not depend on the deployment.
_RECOGNIZER = ("recognizer", "recognizer_odds", "recognizer_before", "recognizer_after")
_LSR = ("lsr", "lsr_total")
_LSR_CONTEXT = ("lsr_before", "lsr_after")
_MATCH = ("match", "match_before", "match_after", "match_around", "squeezed")
_LANGUAGE = ("fit_before", "fit_after", "unknown")
_DURATION = ("length", "pace", "match_total")
_GENERAL = (*_MATCH, *_LANGUAGE, *_DURATION, "stretch", "pause", "frequency")
# These exist, or have a stable scale, only after training.
_TRAINED = (
    *("sas", "lsr_for_word", "match_for_word", "match_worst", "prior", "stretch", "symbol"),
    *("domain_unigram", "domain_bigram", "domain_trigram", "domain_fit", "word_count"),
    *("domain_before", "domain_after", "domain_around"),
)
_PURPOSES = {
    "default": "for use before any training",
    "adapted": "for a model trained without references",
}


class BlockSpec(NamedTuple):
    """The training configuration of one block."""

    required_features: tuple[str, ...]
    features: tuple[str, ...]
    task_weights: Mapping[str, int]  # effective word counts
    correct_fraction: float | None  # the prior of such a recognizer; every task is weighted to it
    recognizer_weight: int = 0  # of words whose target is the recognizer's own confidence


_ALL_TASKS = dict.fromkeys(TASKS, 600) | {"whisper": 1500, "bank": 4000}
_BLOCK_SPECS = (
    BlockSpec(
        ("spotted", "lsr", "streams"),
        _LSR,
        {"spelling": 200, "keywords": 3000, "dictation": 200},
        0.2,
    ),
    BlockSpec(
        ("recognizer", "lsr", "streams"),
        (*_RECOGNIZER, *_LSR, *_LSR_CONTEXT, *_MATCH, *_LANGUAGE, "length"),
        {"spelling": 2000, "dictation": 2000, "whisper": 1000},
        0.52,
    ),
    BlockSpec(
        ("recognizer", "streams"),
        (*_RECOGNIZER, *_MATCH, *_LANGUAGE),
        {"whisper": 6000},
        None,
        1000,
    ),
    BlockSpec(("recognizer",), (*_RECOGNIZER, *_LANGUAGE), {"whisper": 6000}, None, 1000),
    BlockSpec(
        ("lsr", "streams"),
        ("lsr", *_MATCH, *_LANGUAGE, *_DURATION, "match_path"),
        {"isolated": 2000, "spelling": 1000, "dictation": 1000},
        0.9,
    ),
    BlockSpec(("streams",), _GENERAL, _ALL_TASKS, 0.9),
    BlockSpec((), _GENERAL, _ALL_TASKS, 0.9),
)


def get_task_directory(shared_directory: Path, task: str) -> Path:
    """Return the directory that contains the `train` and `dev` of `task`."""
    return shared_directory / "corpus" / (task if task == "bank" else f"words/{task}")


def load_training_data(shared_directory: Path, rules_name: str) -> WordsByTask:
    """Return each task's labels, and its features as computed without references."""
    data, default_inventory = {}, create_default_inventory()
    for task in TASKS:
        directory = DataFolder(get_task_directory(shared_directory, task) / "train")
        examples = read_examples(directory, default_inventory)
        if rules_name == "default":
            extractor = create_default_confidence_model(default_inventory).extractor
            features = extract_feature_matrix(extractor, examples)
        else:
            inventory, options = Inventory.from_calls(directory.calls.values()), ConfidenceOptions()
            trainer = ConfidenceTrainer([directory], inventory, options, use_references=False)
            features = trainer.features
        labels = concatenate_labels(examples)
        words = LabeledWords(features, labels.astype(float), np.ones(len(labels)))
        data[task] = words.select_rows(labels != UNLABELED)
    return data


def fit_rules(data: WordsByTask, rules_name: str = "default") -> RuleBase:
    """Tune one block per specification, on those of its tasks that `data` has."""
    extra_features = _TRAINED if rules_name == "adapted" else ()
    return RuleBase([_fit_block(spec, data, extra_features) for spec in _BLOCK_SPECS])


def _fit_block(spec: BlockSpec, data: WordsByTask, extra_features: tuple[str, ...]) -> Block:
    samples = []
    for task, (features, targets, _) in data.items():
        if task in spec.task_weights:
            actual, prior = targets.mean(), spec.correct_fraction or targets.mean()
            weights = np.where(targets, prior / actual, (1 - prior) / (1 - actual))
            samples.append((features, targets, weights * spec.task_weights[task] / len(targets)))
    if spec.recognizer_weight:
        features = np.concatenate([words.features for words in data.values()])
        features = features[np.isfinite(features[:, FEATURE_COLUMNS["recognizer"]])]
        targets = features[:, FEATURE_COLUMNS["recognizer"]].clip(0.02, 0.98)
        weights = np.full(len(targets), spec.recognizer_weight / len(targets))
        samples.append((features, targets, weights))
    words = LabeledWords(*map(np.concatenate, zip(*samples, strict=True)))
    names = dict.fromkeys((*spec.features, *extra_features))
    return tune_block(spec.required_features, names, words, use_conjunctions=False)


def write_rules(data: WordsByTask, rules_name: str) -> None:
    """Overwrite the built-in rule file `rules_name`."""
    path = Path(phonoprint.confidence.__file__).with_name(f"{rules_name}.rules")
    text = f"# Built-in rules {_PURPOSES[rules_name]}.\n{fit_rules(data, rules_name)}"
    path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    for name in _PURPOSES:  # `default` first: training without references uses it
        write_rules(load_training_data(Path(sys.argv[1]), name), name)
