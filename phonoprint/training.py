"""Fits the components of a model that the data directories allow."""

from collections.abc import Sequence

from phonoprint.confidence import ConfidenceOptions, train_confidence_model
from phonoprint.data.inventory import DEFAULT_SILENCE_PATTERNS, Inventory
from phonoprint.errors import BadInput
from phonoprint.folder import DataFolder
from phonoprint.model import Model
from phonoprint.speaker import SpeakerOptions, train_speaker_model


def train(
    directories: Sequence[DataFolder],
    speaker: SpeakerOptions | None = None,
    confidence: ConfidenceOptions | None = None,
    silence: Sequence[str] = DEFAULT_SILENCE_PATTERNS,
) -> Model:
    """Fit speaker verification to `utt2spk` and word confidence to `words.jsonl`, where present.

    `silence` lists shell patterns of silence and noise labels. Raises `BadInput` for a directory
    that has neither kind of data.
    """
    with_speakers, with_words = split_directories(directories)
    calls = (call for directory in directories for call in directory.calls.values())
    inventory = Inventory.from_calls(calls, silence)
    speakers = words = None
    if with_speakers:
        speakers = train_speaker_model(with_speakers, inventory, speaker or SpeakerOptions())
    if with_words:
        words = train_confidence_model(with_words, inventory, confidence or ConfidenceOptions())
    return Model.from_components(inventory, speakers, words)


def split_directories(
    directories: Sequence[DataFolder],
) -> tuple[list[DataFolder], list[DataFolder]]:
    """Return the directories with speakers and those with words. Raises for one with neither."""
    with_speakers = [
        item for item in directories if item.utt2spk and (item.streams or item.embedding_streams)
    ]
    with_words = [item for item in directories if item.utterances]
    for directory in directories:
        if directory not in with_speakers and directory not in with_words:
            raise BadInput(
                f"{directory.path} has nothing to train on: it needs utt2spk with phone files or "
                "embeddings, or words.jsonl"
            )
    return with_speakers, with_words
