"""Completes the labels of training calls that come from accounts: voice, sex and a second call."""

from collections.abc import Callable, Sequence
from itertools import combinations, groupby

import numpy as np
from scipy.sparse.csgraph import connected_components

from phonoprint.arrays import BoolArray
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.speaker.embedding.model import EmbeddingModel
from phonoprint.speaker.evidence import EvidenceModel, TrainingCall
from phonoprint.speaker.trials import accumulate_call, split_into_windows
from phonoprint.speaker.voices import VoiceLabels, compute_pair_means, infer_voice_labels

_GROUP_COUNT = 5  # two groups of speakers are held out at a time, which covers every pair
_MIN_EMBEDDING_COVERAGE = 0.8  # the fraction of accounts
# A few similar pairs cause most false accepts on embeddings, and must remain impostors.
_MIN_VOICE_COSINE = 0.65


def infer_labels_from_trials(
    calls: Sequence[TrainingCall], restrict_background: Callable[[BoolArray], EvidenceModel]
) -> VoiceLabels:
    """Label the speakers of `calls`, in order of name, from their scores against each other.

    `restrict_background` returns the model whose background is the calls in a mask.
    """
    names, speakers = np.unique([call.speaker for call in calls], return_inverse=True)
    rows, columns, scores = [], [], []
    for groups in combinations(range(_GROUP_COUNT), 2):
        is_held_out = np.isin(speakers % _GROUP_COUNT, groups)
        model, indices = restrict_background(~is_held_out), np.flatnonzero(is_held_out).tolist()
        accumulators = {i: accumulate_call(model, calls[i].window) for i in indices}
        owners = np.unique(speakers[indices])
        batch = model.stack_templates(
            [
                model.create_template([accumulators[i] for i in indices if speakers[i] == owner])
                for owner in owners
            ]
        )
        for index, accumulator in accumulators.items():
            result = accumulator.score_templates(batch, include_recent=False)
            rows += [speakers[index]] * len(owners)
            columns += owners.tolist()
            scores += np.where(result.test_seconds > 0, result.normalized_score, np.nan).tolist()
    pairs = np.array(rows), np.array(columns)
    return infer_voice_labels(compute_pair_means(len(names), pairs, np.array(scores)))


def infer_labels_from_embeddings(
    model: EmbeddingModel | None, accounts: Sequence[Sequence[SpeechWindow]]
) -> VoiceLabels | None:
    """Label accounts from their calls' vectors, or return None if too few accounts have any."""
    if model is None or not accounts:
        return None
    similarities = model.compute_similarities(accounts)
    if np.isfinite(similarities.diagonal()).mean() < _MIN_EMBEDDING_COVERAGE:
        return None
    labels = infer_voice_labels(similarities)
    is_same_voice = (labels.voice[:, None] == labels.voice) & (similarities >= _MIN_VOICE_COSINE)
    return labels._replace(voice=connected_components(is_same_voice)[1])


def apply_labels(
    calls: Sequence[TrainingCall], labels: VoiceLabels, *, merge_voices: bool
) -> list[TrainingCall]:
    """Return `calls` with the sex in `labels`, unless every call has one.

    With `merge_voices`, speakers who are clearly one person get the same name.
    """
    names, speakers = np.unique([call.speaker for call in calls], return_inverse=True)
    _, first_speakers, voices = np.unique(labels.voice, return_index=True, return_inverse=True)
    representatives = first_speakers[voices] if merge_voices else np.arange(len(names))
    genders = dict(zip(speakers, (call.gender for call in calls), strict=True))
    if not all(genders.values()):
        genders = dict(enumerate(map(str, labels.sex)))
    return [
        call._replace(speaker=str(names[speaker]), gender=genders[speaker])
        for call, speaker in zip(calls, representatives[speakers], strict=True)
    ]


def split_single_calls(calls: Sequence[TrainingCall]) -> list[TrainingCall]:
    """Halve the call of each speaker who has only one, so that they have a target trial."""
    output = []
    for _, group in groupby(calls, lambda call: call.speaker):
        first, *others = group
        windows = [] if others else list(split_into_windows(first.window))
        if len(windows) < 2:
            output += [first, *others]
            continue
        middle = len(windows) // 2
        for half in (windows[:middle], windows[middle:]):
            output.append(first._replace(window=SpeechWindow.concatenate(half)))
    return output
