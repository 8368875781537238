"""Prints the word confidence accuracy tables: trained on `train`, evaluated on `dev`'s labels.

python -m benchmarks.confidence_accuracy ../shared
"""

import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

from benchmarks.confidence_defaults import TASKS, fit_rules, get_task_directory, load_training_data
from phonoprint.arrays import Float32Array, Float64Array
from phonoprint.confidence import (
    ConfidenceModel,
    ConfidenceOptions,
    create_default_confidence_model,
)
from phonoprint.confidence.comparison import (
    BUILT_IN_TITLE,
    RECOGNIZER_TITLE,
    compute_method_confidences,
    get_recognizer_confidences,
)
from phonoprint.confidence.examples import extract_feature_matrix, read_examples
from phonoprint.confidence.options import METHODS
from phonoprint.confidence.sugeno import SugenoSystem
from phonoprint.confidence.training import ConfidenceTrainer
from phonoprint.data.inventory import Inventory
from phonoprint.evaluation.metrics import (
    compute_equal_error_rate,
    compute_expected_calibration_error,
    compute_normalized_cross_entropy,
)
from phonoprint.folder import DataFolder

Results = dict[str, dict[str, Float64Array | None]]  # confidences by system, then by task


class DevSet:
    """One task's test words, with the corpus's `labels` file as ground truth."""

    def __init__(self, path: Path) -> None:
        self._directory = DataFolder(path)
        rows = map(str.split, (path / "labels").read_text().splitlines())
        labels_by_call = {call: labels for call, *labels in rows}
        utterances = self._directory.utterances
        calls = dict.fromkeys(call for call, utterance in utterances if utterance.words)
        self._labels = labels = np.array(
            [label for call in calls for label in labels_by_call[call]]
        )
        self._is_labeled, self.is_correct = labels != "-", labels[labels != "-"] == "1"

    def extract_features(
        self, model: ConfidenceModel, streams: tuple[str, ...] | None = None
    ) -> Float32Array:
        """Return the labeled words' features, from only the phones of `streams` if given."""
        inventory = model.extractor.inventory
        names = inventory.streams if streams is None else streams
        indices = [inventory.stream_indices[name] for name in names]
        examples = [
            example._replace(phones=example.phones[np.isin(example.phones["stream"], indices)])
            for example in read_examples(self._directory, inventory, use_references=False)
        ]
        return extract_feature_matrix(model.extractor, examples)[self._is_labeled]

    def score_words(
        self, model: ConfidenceModel, streams: tuple[str, ...] | None = None
    ) -> Float64Array:
        """Return the confidences for `extract_features(model, streams)`."""
        return model.compute_confidences(self.extract_features(model, streams))

    def format_joint_errors(self, model: ConfidenceModel) -> str:
        """Return the calibration errors of the utterances and runs whose words all have labels."""
        pairs, offset = defaultdict(list), 0
        for call, utterance, phones, _ in read_examples(
            self._directory, model.extractor.inventory, use_references=False
        ):
            features = model.measure_words(utterance, phones, call.origin_frame).features
            scores = model.score_utterance(utterance, features.tobytes())
            labels, offset = self._labels[offset:][: len(features)], offset + len(features)
            groups = [
                ("runs", labels[run.start_index : run.end_index], run.confidence)
                for run in scores.runs
            ]
            for kind, group_labels, confidence in [
                ("utterances", labels, scores.confidence),
                *groups,
            ]:
                if "-" not in group_labels:
                    pairs[kind].append(((group_labels == "1").all(), confidence))
        return ", ".join(
            f"{len(rows)} {kind} {compute_expected_calibration_error(*np.transpose(rows)):.3f}"
            for kind, rows in pairs.items()
            if len({is_correct for is_correct, _ in rows}) == 2
        )


def _score_with_boosted_trees(trainer: ConfidenceTrainer, features: Float32Array) -> Float64Array:
    training_features = trainer.features[trainer.is_labeled]
    columns = np.isfinite(training_features).any(axis=0)
    trees = HistGradientBoostingClassifier(
        learning_rate=0.04, max_iter=200, max_depth=4, l2_regularization=5, max_features=0.3,
        random_state=0,
    )  # fmt: skip
    trees.fit(training_features[:, columns], trainer.labels[trainer.is_labeled])
    _, correct_probabilities = trees.predict_proba(features[:, columns]).T
    return correct_probabilities


def _print_table(results: Results, dev_sets: dict[str, DevSet]) -> None:
    print("", f"| | {' | '.join(TASKS)} | mean |", "|---" * (len(TASKS) + 2) + "|", sep="\n")
    for title, scores_by_task in results.items():
        cells, error_rates = [], []
        for task, scores in scores_by_task.items():
            if scores is None:
                cells.append("-")
                continue
            error_rates.append(100 * compute_equal_error_rate(dev_sets[task].is_correct, scores))
            nce = compute_normalized_cross_entropy(dev_sets[task].is_correct, scores)
            cells.append(f"{error_rates[-1]:.1f} ({nce:.2f})")
        mean = f"{np.mean(error_rates):.1f}" if len(error_rates) == len(TASKS) else ""
        print(f"| {title} | {' | '.join(cells)} | {mean} |")


def main(shared_directory: Path) -> None:
    """Print the accuracy table and the tuned rules' calibration errors."""
    dev_sets = {task: DevSet(get_task_directory(shared_directory, task) / "dev") for task in TASKS}
    default_data = load_training_data(shared_directory, "default")
    results: Results = defaultdict(dict)
    for task, dev in dev_sets.items():
        train = DataFolder(get_task_directory(shared_directory, task) / "train")
        inventory = Inventory.from_calls(train.calls.values())
        create_trainer = partial(ConfidenceTrainer, [train], inventory, ConfidenceOptions())
        model = (trainer := create_trainer()).fit_model("best")
        features = dev.extract_features(model)
        results[RECOGNIZER_TITLE][task] = get_recognizer_confidences(features)
        for method, title in METHODS.items():
            results[title][task] = compute_method_confidences(trainer, method, features)
        tree_scores = _score_with_boosted_trees(trainer, features)
        results["Boosted trees on the same features"][task] = tree_scores
        results["Tuned rules, only `en` arrives"][task] = dev.score_words(model, ("en",))
        results["Tuned rules, no phones arrive"][task] = dev.score_words(model, ())
        untrained = create_default_confidence_model(inventory)
        features = dev.extract_features(untrained)
        results[BUILT_IN_TITLE][task] = untrained.compute_confidences(features)
        other_data = {name: words for name, words in default_data.items() if name != task}
        scores, _ = SugenoSystem(fit_rules(other_data)).evaluate_features(features)
        results[f"{BUILT_IN_TITLE}, refitted without the task"][task] = scores
        unsupervised = create_trainer(use_references=False).fit_model("best")
        results["Trained without references"][task] = dev.score_words(unsupervised)
        print(f"{task}: calibration error of {dev.format_joint_errors(model)}")
    _print_table(results, dev_sets)
    for task, scores in results[METHODS["best"]].items():
        error = compute_expected_calibration_error(dev_sets[task].is_correct, scores)
        print(f"{task}: calibration error {error:.3f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
