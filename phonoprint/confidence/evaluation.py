"""Evaluates word confidences against a data directory's references, as text and as charts."""

import math

import numpy as np

from phonoprint.confidence.comparison import (
    RECOGNIZER_TITLE,
    ConfidencesBySystem,
    build_metrics_table,
    get_recognizer_confidences,
)
from phonoprint.confidence.examples import (
    Example,
    concatenate_labels,
    extract_feature_matrix,
    read_test_examples,
)
from phonoprint.confidence.features import FEATURE_COLUMNS
from phonoprint.confidence.labeling import CORRECT, INCORRECT, UNLABELED
from phonoprint.confidence.model import ConfidenceModel
from phonoprint.confidence.rules import Block
from phonoprint.confidence.sugeno import SugenoSystem
from phonoprint.evaluation.metrics import compute_reliability, compute_roc
from phonoprint.evaluation.report import (
    Chart,
    Listing,
    Section,
    ShadedLine,
    ShadedWord,
    Table,
    create_figure,
)
from phonoprint.folder import DataFolder
lazy from phonoprint.model import Model

_THRESHOLDS = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95)
_MAX_TRANSCRIPT_WORDS = 3_000
_SUBPLOT_COLUMNS = 4


class WordEvaluation:
    """The results of `model` on labeled `examples`."""

    def __init__(self, model: ConfidenceModel, examples: list[Example]) -> None:
        self._classifier, self._examples = model.classifier, examples
        self._features = extract_feature_matrix(model.extractor, examples)
        self._confidences, self._block_indices = model.classifier.evaluate_features(self._features)
        labels = concatenate_labels(examples)
        self._is_labeled = labels != UNLABELED
        self._is_correct = labels[self._is_labeled] == CORRECT
        self._systems: ConfidencesBySystem = {
            "This model": self._confidences[self._is_labeled],
            RECOGNIZER_TITLE: get_recognizer_confidences(self._features[self._is_labeled]),
        }
        self._metrics = build_metrics_table(self._systems, self._is_correct)
        self._summary = (
            f"Words: {len(self._is_correct):,} graded, {self._is_correct.mean():.1%} right."
        )

    def format_lines(self) -> list[str]:
        """Return the plain-text report."""
        thresholds = self._build_threshold_table().format_lines()
        return [self._summary, *self._metrics.format_lines(), "", *thresholds]

    def build_sections(self) -> list[Section]:
        """Return the sections of the HTML report."""
        charts, thresholds = (
            [self._plot_roc(), self._plot_reliability()],
            self._build_threshold_table(),
        )
        sections = [Section("Word confidence", [self._summary, self._metrics, *charts, thresholds])]
        if isinstance(self._classifier, SugenoSystem):
            counts = np.bincount(self._block_indices)
            block = self._classifier.rule_base.blocks[counts.argmax()]
            note = f"This block applies to {counts.max() / counts.sum():.0%} of the words."
            charts = [_plot_memberships(block)] if block.memberships else []
            sections.append(Section("Word confidence rules", [note, *charts, Listing(str(block))]))
        return [*sections, self._build_transcript()]

    def _build_threshold_table(self) -> Table:
        confidences, rows = self._confidences[self._is_labeled], []
        for threshold in _THRESHOLDS:
            is_accepted = confidences >= threshold
            subsets = (is_accepted, is_accepted[self._is_correct], is_accepted[~self._is_correct])
            rows.append([f"{threshold:g}", *(f"{100 * subset.mean():.1f}" for subset in subsets)])
        return Table(("Threshold", "Accepted %", "Of right words %", "Of wrong words %"), rows)

    def _plot_roc(self) -> Chart:
        axes = (figure := create_figure()).add_subplot()
        systems = dict(self._systems)
        for name in ("lsr", "sas"):
            values = self._features[self._is_labeled, FEATURE_COLUMNS[name]].astype(float)
            if np.isfinite(values).any():
                systems[f"{name.upper()} alone"] = np.nan_to_num(values, nan=np.nanmedian(values))
        for title, scores in systems.items():
            if scores is not None:
                roc = compute_roc(self._is_correct, scores)
                axes.plot(100 * roc.false_accept_rates, 100 * roc.hit_rates, label=title)
        axes.plot([0, 100], [100, 0], ":", color="gray")
        axes.set(xlabel="Incorrect words accepted, %", ylabel="Correct words accepted, %")
        axes.legend(loc="lower right")
        return Chart(figure, "ROC curves. Each crosses the dotted line at its equal error rate.")

    def _plot_reliability(self) -> Chart:
        axes = (figure := create_figure()).add_subplot()
        for title, confidences in self._systems.items():
            if confidences is not None:
                predicted, observed, counts = compute_reliability(self._is_correct, confidences)
                axes.plot(predicted, observed, label=title)
                axes.scatter(predicted, observed, s=8 + 300 * counts / counts.sum())
        axes.plot([0, 1], [0, 1], ":", color="gray")
        axes.set(xlabel="Confidence", ylabel="Fraction of words that are correct")
        axes.legend(loc="lower right")
        return Chart(figure, "Reliability. The dotted line is ideal; larger dots have more words.")

    def _build_transcript(self) -> Section:
        lines, word_count = [], 0
        for call, utterance, _, labels in self._examples:
            if word_count >= _MAX_TRANSCRIPT_WORDS:
                break
            rows = zip(utterance.words, labels, self._confidences[word_count:], strict=False)
            words = [
                ShadedWord(word.word, 1 - confidence, label == INCORRECT, f"{confidence:.3f}")
                for word, label, confidence in rows
            ]
            lines.append(ShadedLine(f"{call.name} {utterance.start:.1f} s", words))
            word_count += len(words)
        note = (
            f"The first {word_count:,} of {len(self._confidences):,} words. Darker words have "
            "lower confidence, and incorrect words are underlined. Hover to see a confidence."
        )
        return Section("Transcript", [note, *lines])


def evaluate_words(model: Model, directory: DataFolder) -> WordEvaluation:
    """Evaluate `model`. Raises BadFile unless `directory` has correct and incorrect words."""
    return WordEvaluation(model.confidence, read_test_examples(directory, model.inventory))


def _plot_memberships(block: Block) -> Chart:
    features = list(dict.fromkeys(term.feature for term in block.memberships))
    row_count = math.ceil(len(features) / _SUBPLOT_COLUMNS)
    figure = create_figure(10, 1.5 * row_count)
    for index, feature in enumerate(features, 1):
        axes = figure.add_subplot(row_count, _SUBPLOT_COLUMNS, index)
        terms = [term for term in block.memberships if term.feature == feature]
        points = [point for term in terms for point in block.memberships[term].points]
        margin = 0.15 * (max(points) - min(points)) or 1
        low, high = min(points) - margin, max(points) + margin
        for term in terms:
            corners = np.clip(block.memberships[term].corners, low - margin, high + margin)
            axes.plot(corners, [0, 1, 1, 0], label=term.name)
        axes.set(xlim=(low, high), ylim=(0, 1.45), yticks=[0, 1])
        axes.set_title(feature, fontsize=9)
        axes.tick_params(labelsize=8)
        style = {"handlelength": 0.8, "columnspacing": 0.7, "handletextpad": 0.3, "borderpad": 0}
        axes.legend(fontsize=7, ncols=len(terms), loc="upper center", frameon=False, **style)
    return Chart(figure, "Membership functions of each feature's terms.")
