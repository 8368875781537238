"""Compares all methods, trained on the same features and evaluated on the same words."""

from collections.abc import Sequence

import numpy as np

from phonoprint.arrays import BoolArray, Float32Array, Float64Array
from phonoprint.confidence.examples import (
    concatenate_labels,
    extract_feature_matrix,
    read_test_examples,
)
from phonoprint.confidence.features import FEATURE_COLUMNS
from phonoprint.confidence.labeling import CORRECT, UNLABELED
from phonoprint.confidence.model import create_default_confidence_model
from phonoprint.confidence.options import METHODS, ConfidenceOptions
from phonoprint.data.inventory import Inventory
from phonoprint.errors import BadInput
from phonoprint.evaluation.metrics import (
    compute_equal_error_rate,
    compute_expected_calibration_error,
    compute_normalized_cross_entropy,
)
from phonoprint.evaluation.report import Table
from phonoprint.folder import DataFolder
lazy from phonoprint.confidence.training import ConfidenceTrainer

RECOGNIZER_TITLE = "The recognizer's own"
BUILT_IN_TITLE = "Built-in rules"
ConfidencesBySystem = dict[str, Float64Array | None]  # None for a system that does not apply


def get_recognizer_confidences(features: Float32Array) -> Float64Array | None:
    """Return the recognizer's confidences, with their mean for missing ones; None if all are."""
    values = features[:, FEATURE_COLUMNS["recognizer"]].astype(float)
    if np.isnan(values).all():
        return None
    return np.asarray(np.nan_to_num(values, nan=np.nanmean(values)).clip(0, 1))


def compute_method_confidences(
    trainer: ConfidenceTrainer, method: str, features: Float32Array
) -> Float64Array | None:
    """Fit `method` and apply it to `features`. Returns None if the data cannot train it."""
    try:
        return trainer.fit_model(method).compute_confidences(features)
    except BadInput:
        return None


def build_metrics_table(systems: ConfidencesBySystem, is_correct: BoolArray) -> Table:
    """Tabulate each system's equal error rate, normalized cross-entropy and calibration error."""

    def format_metrics(confidences: Float64Array | None) -> list[str]:
        if confidences is None:
            return ["-"] * 3
        return [
            f"{100 * compute_equal_error_rate(is_correct, confidences):.1f}",
            f"{compute_normalized_cross_entropy(is_correct, confidences):.3f}",
            f"{compute_expected_calibration_error(is_correct, confidences):.3f}",
        ]

    rows = [[title, *format_metrics(confidences)] for title, confidences in systems.items()]
    return Table(("System", "EER %", "NCE", "Calibration error"), rows)


def compare_methods(
    train_directories: Sequence[DataFolder], test_directory: DataFolder, options: ConfidenceOptions
) -> Table:
    """Train every method, and tabulate its metrics beside the recognizer and the built-in rules."""
    calls = (call for directory in train_directories for call in directory.calls.values())
    inventory = Inventory.from_calls(calls)
    examples = read_test_examples(test_directory, inventory)
    labels = concatenate_labels(examples)
    is_labeled = labels != UNLABELED
    trainer = ConfidenceTrainer(train_directories, inventory, options)
    features = extract_feature_matrix(trainer.extractor, examples)[is_labeled]
    systems: ConfidencesBySystem = {RECOGNIZER_TITLE: get_recognizer_confidences(features)}
    for method, title in METHODS.items():
        systems[f"{title} ({method})"] = compute_method_confidences(trainer, method, features)
    untrained = create_default_confidence_model(inventory)
    features = extract_feature_matrix(untrained.extractor, examples)[is_labeled]
    systems[BUILT_IN_TITLE] = untrained.compute_confidences(features)
    return build_metrics_table(systems, labels[is_labeled] == CORRECT)
