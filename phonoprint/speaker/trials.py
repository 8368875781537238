"""Cross-validated trials: held-out speakers are scored against each other as live calls are."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from phonoprint.arrays import BoolArray, Float32Array, IntArray
from phonoprint.data.phone_array import select_new_phones
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.errors import BadInput
from phonoprint.progress import track
from phonoprint.speaker.evidence import (
    RECENT_SCORE,
    TEST_SECONDS,
    Accumulator,
    EvidenceModel,
    EvidenceScores,
    TrainingCall,
)
from phonoprint.speaker.options import MIN_SPEECH_SECONDS

SCORING_INTERVAL_FRAMES = 250
_ENROLLMENT_SIZES = (1, 4)  # calls
MAX_SCORING_POINTS = 72
_TRIAL = np.dtype(
    [
        ("id", "i8"),
        ("is_same_recording", "?"),
        ("enrollment_size", "i8"),
        ("speaker_pair", "i8", (2,)),
    ]
)


class CrossValidation(NamedTuple):
    fold_count: int
    repeat_count: int
    tests_per_speaker: int


class Trials(NamedTuple):
    """Arrays with one entry per trial."""

    scores: EvidenceScores  # [trial, scoring point]; a call that has ended repeats its last row
    is_target: BoolArray
    is_same_recording: BoolArray
    enrollment_size: IntArray  # calls
    speaker_pair: IntArray  # two speaker indices, ascending
    ids: IntArray  # the same in every run on the same calls and plan


def split_into_windows(call: SpeechWindow) -> Iterator[SpeechWindow]:
    """Yield the non-empty intervals between the scoring points of a call."""
    last_ends = np.full(256, np.iinfo(np.int32).min, np.int64)
    end_frames = {stream: vectors.end_frames for stream, vectors in call.embeddings.items()}
    all_ends = np.concatenate([call.phones["end"], *end_frames.values()])
    for point in np.unique(-(-all_ends // SCORING_INTERVAL_FRAMES)).tolist():
        end_frame = point * SCORING_INTERVAL_FRAMES
        embeddings = {}
        for stream, ends in end_frames.items():
            start, end = ends.searchsorted(
                [end_frame - SCORING_INTERVAL_FRAMES, end_frame], "right"
            )
            if start < end:
                embeddings[stream] = call.embeddings[stream].select(slice(start, end))
        yield SpeechWindow(select_new_phones(call.phones, last_ends, end_frame), embeddings)


def accumulate_call(model: EvidenceModel, call: SpeechWindow) -> Accumulator:
    """Return a new accumulator that contains the whole of `call`."""
    accumulator = model.create_accumulator()
    accumulator.add_window(call)
    return accumulator


def run_trials(
    fit_model: Callable[[BoolArray], EvidenceModel],
    calls: Sequence[TrainingCall],
    plan: CrossValidation,
) -> Trials:
    """Enroll held-out speakers, and score their calls against those of the same sex.

    `fit_model` returns the model whose background is the calls in a mask. Raises `BadInput` if
    there are no target trials or no impostor trials.
    """
    rng = np.random.default_rng(0)
    names, speakers = np.unique([call.speaker for call in calls], return_inverse=True)
    recordings = np.unique_inverse([call.recording for call in calls]).inverse_indices
    genders = np.array([call.gender for call in calls])
    tables, labels, next_id = [], [], 0
    for fold in track(_split_speakers(calls, plan, rng), "Calibrating speakers"):
        is_held_out = np.isin(names[speakers], fold)
        model = fit_model(~is_held_out)
        groups = [np.unique(speakers[is_held_out & (genders == sex)]) for sex in np.unique(genders)]
        for group in [group for group in groups if len(group) > 1] or [np.hstack(groups)]:
            enrollments, tests = [], []
            for speaker in group:
                # Enroll from one end and test from the other, with each recording's calls together.
                indices = rng.permutation(np.flatnonzero(speakers == speaker))
                sort_keys = rng.random(recordings.max() + 1)[recordings[indices]]
                indices = indices[np.argsort(sort_keys, kind="stable")]
                sizes = {min(size, max(len(indices) - 1, 1)) for size in _ENROLLMENT_SIZES}
                enrollments += [indices[:size] for size in sorted(sizes)]
                tests += indices[-plan.tests_per_speaker :].tolist()
            templates = {}
            for number, enrollment in enumerate(enrollments):
                accumulators = [accumulate_call(model, calls[i].window) for i in enrollment]
                if accumulators := [each for each in accumulators if each.speech_seconds]:
                    templates[number] = model.create_template(accumulators)
            batch = model.stack_templates(list(templates.values()))
            for test in tests:
                call_tables = _score_call(model, calls[test].window, batch)
                for number, table in zip(templates, call_tables, strict=True):
                    enrollment = enrollments[number]
                    if test not in enrollment and table[-1, TEST_SECONDS] >= MIN_SPEECH_SECONDS:
                        tables.append(table)
                        is_same_recording = recordings[test] in recordings[enrollment]
                        pair = sorted((speakers[enrollment[0]], speakers[test]))
                        labels.append((next_id + number, is_same_recording, len(enrollment), pair))
                next_id += len(enrollments)
    trials = np.array(labels, _TRIAL)
    is_target = np.ptp(trials["speaker_pair"], axis=1) == 0
    _validate_trials(is_target)
    return Trials(
        scores=EvidenceScores(_pad_tables(tables)),
        is_target=is_target,
        is_same_recording=trials["is_same_recording"],
        enrollment_size=trials["enrollment_size"],
        speaker_pair=trials["speaker_pair"],
        ids=trials["id"],
    )


def select_common_trials(first: Trials, second: Trials) -> tuple[Trials, Trials]:
    """Return the trials that two runs on the same calls and plan share, with equal shapes.

    Raises `BadInput` as `run_trials` does.
    """
    _, *indices = np.intersect1d(first.ids, second.ids, return_indices=True)
    points = np.arange(max(trials.scores.table.shape[1] for trials in (first, second)))

    def select_rows(trials: Trials, rows: IntArray) -> Trials:
        scores, *columns = trials
        table = scores.table[rows].take(points, axis=1, mode="clip")
        return Trials._make([EvidenceScores(table), *(column[rows] for column in columns)])

    first, second = map(select_rows, (first, second), indices, strict=True)
    _validate_trials(first.is_target)
    return first, second


def _validate_trials(is_target: BoolArray) -> None:
    if is_target.all() or not is_target.any():
        raise BadInput("cannot calibrate: some speakers need two or more calls with speech in them")


def _split_speakers(
    calls: Sequence[TrainingCall], plan: CrossValidation, rng: np.random.Generator
) -> list[Any]:
    """Return the speaker names of each fold of each repeat, stratified by sex."""
    genders, speakers = np.array(sorted({(call.gender, call.speaker) for call in calls})).T
    fold_count, folds = min(plan.fold_count, len(speakers) // 3), []
    for _ in range(plan.repeat_count):
        order = np.lexsort([rng.random(len(speakers)), genders])
        folds += [speakers[order[fold::fold_count]] for fold in range(fold_count)]
    return folds


def _score_call(model: EvidenceModel, call: SpeechWindow, templates: Any) -> Float32Array:
    """Return the scores as [template, scoring point, column]."""
    accumulator, tables = model.create_accumulator(), []
    for window in islice(split_into_windows(call), MAX_SCORING_POINTS):
        accumulator.add_window(window)
        scores = accumulator.score_templates(templates, include_recent=False)
        tables.append(scores.table[:, :RECENT_SCORE])
    return np.stack(tables, axis=1, dtype=np.float32)


def _pad_tables(tables: Sequence[Float32Array]) -> Any:
    """Stack tables of different lengths, repeating the last row of the shorter ones."""
    padded = np.empty((len(tables), max(map(len, tables)), RECENT_SCORE), np.float32)
    for output, table in zip(padded, tables, strict=True):
        output[: len(table)], output[len(table) :] = table, table[-1]
    return padded
