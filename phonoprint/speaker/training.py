"""Fits and calibrates a speaker model on data directories."""

import logging
from collections.abc import Sequence
from itertools import chain, groupby, zip_longest

from phonoprint.data.inventory import Inventory
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.errors import BadInput
from phonoprint.speaker.embedding.model import EmbeddingModel
from phonoprint.speaker.evidence import TrainingCall
from phonoprint.speaker.evidence_training import (
    EvidenceTrainer,
    Kinds,
    has_enough_embeddings,
    has_enough_phones,
    select_kinds,
)
from phonoprint.speaker.labeling import (
    apply_labels,
    infer_labels_from_embeddings,
    infer_labels_from_trials,
    split_single_calls,
)
from phonoprint.speaker.model import SpeakerModel
from phonoprint.speaker.options import MIN_TRAINING_SPEAKERS, SpeakerOptions
from phonoprint.speaker.phonetic.model import PhoneticModel
from phonoprint.speaker.repetition.shared_audio import SharedAudio
from phonoprint.speaker.trials import CrossValidation
from phonoprint.speaker.voiceprint import compute_name_digest
lazy from phonoprint.folder import DataFolder

log = logging.getLogger(__name__)
MAX_BACKGROUND_CALLS, MAX_BACKGROUND_SPEAKERS = 1200, 300


def train_speaker_model(
    directories: Sequence[DataFolder], inventory: Inventory, options: SpeakerOptions
) -> SpeakerModel:
    """Fit a model to the speakers in the directories' `utt2spk` files."""
    calls = collect_training_calls(directories, inventory, with_embeddings=options.uses_embeddings)
    return fit_speaker_model(calls, inventory, options)


def collect_training_calls(
    directories: Sequence[DataFolder], inventory: Inventory, *, with_embeddings: bool = False
) -> list[TrainingCall]:
    """Return the calls that have a speaker and enough speech, sorted by speaker and recording."""
    calls = {}
    for directory in directories:
        skipped = []
        for name, speaker in directory.utt2spk.items():
            call = directory.calls.get(name)
            window = inventory.encode_window(call) if call else None
            if window and not with_embeddings:
                window = SpeechWindow(window.phones)
            if window is None or not has_enough_speech(window, inventory):
                skipped.append(name)
                continue
            recording = directory.utt2session.get(name, name)
            gender = directory.spk2gender.get(speaker, "")
            # A call in two directories counts once.
            key = speaker, recording, name, len(window.phones)
            calls[key] = TrainingCall(name, speaker, recording, gender, window)
        if skipped:
            message = "%s: %d calls of utt2spk, such as %s, have too few phones to train on"
            log.warning(message, directory.path, len(skipped), skipped[0])
    return [calls[key] for key in sorted(calls)]


def select_background(calls: Sequence[TrainingCall]) -> list[TrainingCall]:
    """Limit sorted calls to the background's size, round-robin over speakers and recordings."""

    def interleave(groups: Sequence[Sequence[int]]) -> list[int]:
        return [index for index in chain.from_iterable(zip_longest(*groups)) if index is not None]

    speakers = [
        interleave([list(group) for _, group in groupby(indices, lambda i: calls[i].recording)])
        for _, indices in groupby(range(len(calls)), lambda i: calls[i].speaker)
    ]
    speakers = sorted(speakers, key=len, reverse=True)[:MAX_BACKGROUND_SPEAKERS]
    selected = interleave(speakers)[:MAX_BACKGROUND_CALLS]
    if len(selected) < len(calls):
        log.info("the background uses %d of the %d calls", len(selected), len(calls))
    return [calls[index] for index in sorted(selected)]


def has_enough_speech(call: SpeechWindow, inventory: Inventory) -> bool:
    """Return whether a call has enough evidence of either kind to train on."""
    return has_enough_phones(call, inventory) or has_enough_embeddings(call)


def fit_speaker_model(
    calls: Sequence[TrainingCall],
    inventory: Inventory,
    options: SpeakerOptions,
    *,
    customer_names: Sequence[str] = (),
    max_repeat_count: int | None = None,
) -> SpeakerModel:
    """Fit a model to sorted calls, and calibrate it on speaker-disjoint folds of them.

    With `customer_names`, the calls' speakers are those accounts, and several may be one person.
    `max_repeat_count` limits the cross-validation, for a model that is only a trial run.
    """
    calls = select_background(calls)
    _count_speakers(calls)
    calls, shared_audio = _remove_shared_audio(calls, inventory)
    if customer_names:
        calls = split_single_calls(calls)
    kinds = select_kinds(calls, inventory)
    calls = kinds.remove_unused_evidence(calls, inventory)
    if customer_names or not all(call.gender for call in calls):
        calls = _complete_labels(calls, inventory, kinds, merge_voices=bool(customer_names))
    speaker_count = _count_speakers(calls)
    if options.method == "best":  # with few speakers, a fold's smaller background is a margin
        repeat_count = max_repeat_count or (
            8 if speaker_count < 30 else 3 if speaker_count < 130 else 1
        )
        plan = CrossValidation(fold_count=4, repeat_count=repeat_count, tests_per_speaker=5)
        margin = min(0.5 + 30 / speaker_count, 0.9)
    else:  # these methods' scores have long tails
        plan, margin = CrossValidation(fold_count=2, repeat_count=1, tests_per_speaker=3), 0.4
    model, calibration = EvidenceTrainer(calls, inventory, options, plan, margin).fit_kinds(kinds)
    if options.false_accept_rate < calibration.supported_rate and not max_repeat_count:
        log.warning(
            "these speakers can demonstrate a false-accept rate of %.2g%% at best, not %.2g%%: the "
            "threshold is extrapolated conservatively. More speakers give more accepts.",
            100 * calibration.supported_rate,
            100 * options.false_accept_rate,
        )
    customer_digests = list(map(compute_name_digest, customer_names))
    return SpeakerModel(inventory, options, model, calibration, shared_audio, customer_digests)


def _complete_labels(
    calls: Sequence[TrainingCall], inventory: Inventory, kinds: Kinds, *, merge_voices: bool
) -> list[TrainingCall]:
    """Infer sex and voice from embeddings if most speakers have them, or else from phones."""
    dimensions, names = kinds.embedding_dimensions, sorted({call.speaker for call in calls})
    labels = infer_labels_from_embeddings(
        EmbeddingModel.fit(calls, dimensions) if dimensions else None,
        [[call.window for call in calls if call.speaker == name] for name in names],
    )
    if labels is None and kinds.has_phones:
        calls = [call for call in calls if has_enough_phones(call.window, inventory)]
        model = PhoneticModel.fit(calls, inventory, SpeakerOptions())
        labels = infer_labels_from_trials(calls, model.restrict_background)
    return apply_labels(calls, labels, merge_voices=merge_voices) if labels else list(calls)


def _count_speakers(calls: Sequence[TrainingCall]) -> int:
    """Return the number of speakers, or raise `BadInput` if they are too few."""
    speaker_count = len({call.speaker for call in calls})
    if speaker_count < MIN_TRAINING_SPEAKERS:
        raise BadInput(
            f"there is speech of {speaker_count} distinct speakers; speaker models need at least "
            f"{MIN_TRAINING_SPEAKERS}, and are more accurate with 50 or more"
        )
    return speaker_count


def _remove_shared_audio(
    calls: Sequence[TrainingCall], inventory: Inventory
) -> tuple[Sequence[TrainingCall], SharedAudio]:
    """Return the calls without the audio that several speakers' calls contain, and that audio."""
    groups = groupby(calls, lambda call: call.speaker)
    windows = {speaker: [call.window for call in group] for speaker, group in groups}
    shared_audio = SharedAudio.find(windows, inventory)
    calls = [call._replace(window=shared_audio.remove_from(call.window)) for call in calls]
    return [call for call in calls if has_enough_speech(call.window, inventory)], shared_audio
