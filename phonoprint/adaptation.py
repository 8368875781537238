"""Fits a model to a deployment from its own customers, with or without a starting model."""

import logging
from collections.abc import Iterable, Sequence

from phonoprint.confidence import ConfidenceModel, adapt_confidence_model
from phonoprint.data.call import Call
from phonoprint.data.inventory import DEFAULT_SILENCE_PATTERNS, Inventory
from phonoprint.errors import AdaptationError
from phonoprint.folder import DataFolder
from phonoprint.model import Model
from phonoprint.speaker import SpeakerModel, SpeakerOptions
from phonoprint.speaker.adaptation import adapt_speaker_model
from phonoprint.speaker.customers import Customer
from phonoprint.training import split_directories

log = logging.getLogger(__name__)


def adapt_to_customers(
    customers: Sequence[Customer],
    base: Model | None = None,
    *,
    silence: Sequence[str] = DEFAULT_SILENCE_PATTERNS,
) -> Model:
    """Return a model whose speaker component is fitted to the enrollment speech of `customers`.

    It keeps the word confidence, the method and the false-accept rate of `base`. Raises
    `AdaptationError` if the customers are too few, or the model fails its held-out trials.
    """
    calls = (call for customer in customers for call in customer.calls.values())
    inventory = _select_inventory(calls, base, silence)
    speaker = _adapt_speaker_component(customers, inventory, base)
    return Model.from_components(inventory, speaker, _convert_word_component(base, inventory))


def adapt(
    directories: Sequence[DataFolder],
    base: Model | None = None,
    *,
    silence: Sequence[str] = DEFAULT_SILENCE_PATTERNS,
) -> Model:
    """Adapt speaker verification to `utt2spk` and word confidence to `words.jsonl`, where present.

    A component with nothing to adapt to is that of `base`. Raises as `adapt_to_customers` does,
    except that with words, a speaker component that cannot be adapted only gives a warning.
    """
    with_speakers, with_words = split_directories(directories)
    calls = (call for directory in directories for call in directory.calls.values())
    inventory, speaker = _select_inventory(calls, base, silence), None
    if with_speakers:
        try:
            speaker = _adapt_speaker_component(_read_customers(with_speakers), inventory, base)
        except AdaptationError as error:
            if not with_words:
                raise
            log.warning("only word confidence is adapted: %s", error)
    if speaker is None and base and base.speaker:
        inventory, speaker = base.inventory, base.speaker
    words = _convert_word_component(base, inventory)
    if with_words:
        words = adapt_confidence_model(with_words, inventory, words)
    return Model.from_components(inventory, speaker, words)


def _read_customers(directories: Sequence[DataFolder]) -> list[Customer]:
    calls_by_speaker: dict[str, dict[str, Call]] = {}
    for directory in directories:
        for name, speaker in directory.utt2spk.items():
            if name in directory.calls:
                calls_by_speaker.setdefault(speaker, {})[name] = directory.calls[name]
    return [Customer(name, name, calls) for name, calls in calls_by_speaker.items()]


def _convert_word_component(base: Model | None, inventory: Inventory) -> ConfidenceModel | None:
    if not (base and base.has_confidence):
        return None
    is_same = inventory is base.inventory
    return base.confidence if is_same else base.confidence.with_inventory(inventory)


def _adapt_speaker_component(
    customers: Sequence[Customer], inventory: Inventory, base: Model | None
) -> SpeakerModel:
    options = base.speaker.options if base and base.speaker else SpeakerOptions()
    return adapt_speaker_model(customers, inventory, options)


def _select_inventory(
    calls: Iterable[Call], base: Model | None, silence: Sequence[str]
) -> Inventory:
    """Return the inventory of `base` if it covers `calls`, or else that of `calls`."""
    if base and silence == DEFAULT_SILENCE_PATTERNS:
        silence = base.inventory.silence_patterns
    inventory = Inventory.from_calls(calls, silence)
    if base and base.inventory.silence_patterns == inventory.silence_patterns:
        known = dict(zip(base.inventory.streams, base.inventory.labels, strict=True))
        phone_sets = zip(inventory.streams, inventory.labels, strict=True)
        if all(set(labels) <= set(known.get(stream, ())) for stream, labels in phone_sets):
            return base.inventory
    return inventory
