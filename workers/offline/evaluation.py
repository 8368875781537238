"""Evaluates speaker verification on the trials of a data directory."""

from collections.abc import Container

import numpy as np

from phonoprint.errors import BadFile
from phonoprint.evaluation.speaker import ScoredTrials, SpeakerEvaluation
from phonoprint.folder import DataFolder
from phonoprint.model import Model
from phonoprint.workers.offline.scoring import enroll_models, score_trials

_TRUNCATION_SECONDS = (5.0, 10.0, 20.0, 30.0, 45.0, 60.0)


def evaluate_speakers(
    model: Model,
    directory: DataFolder,
    max_seconds: float | None = None,
    false_accept_rate: float | None = None,
) -> SpeakerEvaluation:
    """Score the labeled trials, grouped by their number of enrollment calls.

    Raises `BadFile` if no trial is labeled as target or nontarget.
    """
    speaker_model, trials = model.require_speaker(), directory.trials
    conditions: dict[int, list[int]] = {}  # trial indices by number of enrollment calls
    for index, trial in enumerate(trials):
        if trial.target is not None:
            conditions.setdefault(len(directory.enroll[trial.model]), []).append(index)
    if not conditions:
        raise BadFile(directory.path, "no line of trials says target or nontarget")
    speakers = {name: directory.get_speaker(name) for name in directory.enroll}
    callers = {trial.call: speakers[trial.model] for trial in trials if trial.target}
    callers |= directory.utt2spk
    is_target = np.array([bool(trial.target) for trial in trials])
    claimed_speakers = np.array([speakers[trial.model] for trial in trials])
    actual_speakers = np.array([callers.get(trial.call, trial.call) for trial in trials])

    enrolled = enroll_models(model, directory, false_accept_rate)

    def score_conditions(
        seconds: float | None, stream_names: Container[str] | None = None
    ) -> dict[str, ScoredTrials]:
        results = score_trials(
            model,
            directory,
            seconds,
            false_accept_rate,
            enrolled=enrolled,
            stream_names=stream_names,
        )
        return {
            f"{call_count} call{'s' * (call_count > 1)}": ScoredTrials(
                is_target=is_target[indices],
                score=np.array([results[i].score for i in indices]),
                decision=np.array([results[i].decision for i in indices]),
                decision_seconds=np.array([results[i].decided_at for i in indices]),
                claimed_speaker=claimed_speakers[indices],
                actual_speaker=actual_speakers[indices],
                speech_seconds=np.array([results[i].speech_seconds for i in indices]),
            )
            for call_count, indices in sorted(conditions.items())
        }

    return SpeakerEvaluation(
        conditions=score_conditions(max_seconds),
        false_accept_rate=false_accept_rate or speaker_model.false_accept_rate,
        is_calibrated=speaker_model.options.method == "best",
        score_truncated_calls=lambda: {
            seconds: score_conditions(seconds)
            for seconds in _TRUNCATION_SECONDS
            if max_seconds is None or seconds <= max_seconds
        },
        conditions_by_kind={
            kind: score_conditions(max_seconds, stream_names)
            for kind, stream_names in _group_streams_by_kind(model, directory).items()
        },
    )


def _group_streams_by_kind(model: Model, directory: DataFolder) -> dict[str, set[str]]:
    """Return the streams that the model and the calls share, or nothing if they are of one kind."""
    names, calls = set(model.require_speaker().stream_names), directory.calls.values()
    streams_by_kind = {
        "phones": names & {name for call in calls for name in call.streams},
        "embeddings": names & {name for call in calls for name in call.embeddings},
    }
    return streams_by_kind if all(streams_by_kind.values()) else {}
