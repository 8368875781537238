"""The speaker paper's jackknife experiments: each split uses the others as its background."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, product
from typing import NamedTuple

import numpy as np

from phonoprint.arrays import BoolArray, Float64Array, IntArray
from phonoprint.data.inventory import Inventory
from phonoprint.errors import BadInput
from phonoprint.evaluation.metrics import compute_equal_error_rate
from phonoprint.evaluation.report import Section, Table
from phonoprint.progress import track
from phonoprint.speaker.evidence import TrainingCall
from phonoprint.speaker.options import MIN_TRAINING_SPEAKERS, SpeakerOptions
from phonoprint.speaker.phonetic.model import PhoneticModel
from phonoprint.speaker.training import select_background

ENROLLMENT_SIZES = (1, 2, 4, 8, 16)  # calls
_SYSTEMS = {
    "SVM, TFLLR": SpeakerOptions("paper"),
    "SVM, TFIDF": SpeakerOptions("paper", "tfidf"),
    "Bigram likelihood ratio": SpeakerOptions("llr-bigram"),
    "Trigram likelihood ratio": SpeakerOptions("llr-trigram"),
    "Default method": SpeakerOptions("best"),
}
_PAPER_SYSTEM, _TFIDF_SYSTEM, *_OTHER_SYSTEMS = _SYSTEMS
_FUSED_COLUMN, _FIRST_STREAM_COLUMN = 0, 1


class TrialSet(NamedTuple):
    """One enrollment and its tests, as indices into a list of calls."""

    enrollment_indices: list[int]
    test_indices: IntArray
    is_target: BoolArray  # by test


@dataclass(frozen=True)
class Experiments:
    """The results of `phonoprint experiments`."""

    streams: Sequence[str]
    split_count: int
    labels: dict[int, BoolArray]  # by enrollment size: whether each trial is genuine
    scores: dict[tuple[str, int], Float64Array]  # by system and enrollment size: [trial, column]

    def build_sections(self) -> list[Section]:
        """Return the tables for the HTML report."""
        return [Section(title, [table]) for title, table in self._build_tables().items()]

    def format_lines(self) -> list[str]:
        """Return the tables as plain text."""
        lines = []
        for title, table in self._build_tables().items():
            lines += ["", title, *table.format_lines()]
        return lines[1:]

    def _build_tables(self) -> dict[str, Table]:
        sizes = sorted(size for size, flags in self.labels.items() if 0 < flags.sum() < len(flags))
        header = ["Enrollment calls", *map(str, sizes)]

        def build_row(name: str, system: str, column: int = _FUSED_COLUMN) -> list[str]:
            return [name, *(self._format_eer(system, size, column) for size in sizes)]

        count_rows = [
            [name, *(str((self.labels[size] == is_target).sum()) for size in sizes)]
            for name, is_target in (("Genuine", True), ("Impostor", False))
        ]
        system_rows = {system: build_row(system, system) for system in _SYSTEMS}
        stream_rows = [
            build_row(stream, _PAPER_SYSTEM, column)
            for column, stream in enumerate(self.streams, _FIRST_STREAM_COLUMN)
        ]
        tables = {
            f"Trials in a jackknife of {self.split_count} splits": count_rows,
            "EER (%) by term weighting": [system_rows[_TFIDF_SYSTEM], system_rows[_PAPER_SYSTEM]],
            "EER (%) by language, SVM with TFLLR": [
                *stream_rows,
                build_row("Fused", _PAPER_SYSTEM),
            ],
            "EER (%) by method": [system_rows[name] for name in (_PAPER_SYSTEM, *_OTHER_SYSTEMS)],
        }
        return {title: Table(header, rows) for title, rows in tables.items()}

    def _format_eer(self, system: str, enrollment_size: int, column: int) -> str:
        scores = self.scores[system, enrollment_size][:, column]
        is_target = self.labels[enrollment_size][np.isfinite(scores)]
        if is_target.all() or not is_target.any():
            return "-"
        return f"{100 * compute_equal_error_rate(is_target, scores[np.isfinite(scores)]):.1f}"


def generate_splits(
    calls: Sequence[TrainingCall], split_count: int
) -> Iterator[tuple[list[TrainingCall], list[TrainingCall]]]:
    """Yield each split's calls and the remaining calls. A split has one gender where possible."""
    speakers = [speaker for _, speaker in sorted({(call.gender, call.speaker) for call in calls})]
    background_count = len(speakers) * (1 - 1 / split_count)
    if len(speakers) < 2 * split_count or background_count < MIN_TRAINING_SPEAKERS + 1:
        raise BadInput(
            f"{len(speakers)} speakers are too few for {split_count} splits: each split needs 2 "
            f"speakers, and more than {MIN_TRAINING_SPEAKERS} in the other splits"
        )
    for split in np.array_split(speakers, split_count):
        test_speakers = set(split.tolist())
        test_calls = [call for call in calls if call.speaker in test_speakers]
        yield test_calls, [call for call in calls if call.speaker not in test_speakers]


def generate_trials(calls: Sequence[TrainingCall]) -> Iterator[TrialSet]:
    """Yield the trials of each speaker and enrollment size. A speaker's first calls enroll.

    Impostors have the same gender. Genuine tests are from other recordings, if any remain.
    """
    columns = [(call.speaker, call.recording, call.gender) for call in calls]
    speakers, recordings, genders = np.array(columns).T
    for speaker, group in groupby(range(len(calls)), lambda i: calls[i].speaker):
        indices = list(group)
        impostors = np.flatnonzero((speakers != speaker) & (genders == genders[indices[0]]))
        for size in (size for size in ENROLLMENT_SIZES if size < len(indices)):
            enrolled, remaining = indices[:size], indices[size:]
            independent = [i for i in remaining if recordings[i] not in recordings[enrolled]]
            tests = np.append(independent or remaining, impostors)
            yield TrialSet(enrolled, tests, is_target=speakers[tests] == speaker)


def run_experiments(
    calls: Sequence[TrainingCall], inventory: Inventory, split_count: int
) -> Experiments:
    """Score every system on every split. `calls` are sorted by speaker and recording."""
    labels, scores = defaultdict(list), defaultdict(list)
    runs = list(product(generate_splits(calls, split_count), _SYSTEMS.items()))
    for (test_calls, other_calls), (system, options) in track(runs, "Running the jackknife"):
        if not (trial_sets := list(generate_trials(test_calls))):
            continue
        model = PhoneticModel.fit(select_background(other_calls), inventory, options)
        accumulators = [model.accumulate(call.window) for call in test_calls]
        enrollments = [[accumulators[i] for i in entry.enrollment_indices] for entry in trial_sets]
        templates = model.stack_templates([model.create_template(entry) for entry in enrollments])
        columns_by_call = []
        for accumulator in accumulators:
            result = accumulator.score_templates(templates, include_recent=False)
            fused_scores = result.normalized_score if options.method == "best" else result.raw_score
            columns_by_call.append(np.column_stack([fused_scores, result.stream_scores]))
        for trials, columns in zip(trial_sets, np.stack(columns_by_call, axis=1), strict=True):
            size = len(trials.enrollment_indices)
            scores[system, size].append(columns[trials.test_indices])
            if system == _PAPER_SYSTEM:
                labels[size].append(trials.is_target)
    if not labels:
        raise BadInput("the experiments need speakers with two or more calls")
    return Experiments(
        streams=inventory.streams,
        split_count=split_count,
        labels={size: np.concatenate(parts) for size, parts in labels.items()},
        scores={key: np.concatenate(parts) for key, parts in scores.items()},
    )
