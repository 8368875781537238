"""Reads a data directory's utterances, with the phones a live session would have, and labels."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from phonoprint.arrays import BoolArray, Float32Array, Float64Array, Int8Array
from phonoprint.confidence.extraction import FeatureExtractor, UtteranceFeatures
from phonoprint.confidence.labeling import CORRECT, INCORRECT, UNLABELED, label_call
from phonoprint.data.call import Call
from phonoprint.data.inventory import Inventory, compute_call_origin_frame
from phonoprint.data.phone_array import PhoneArray, select_utterance_phones
from phonoprint.errors import BadFile
from phonoprint.folder import DataFolder
from phonoprint.formats.kaldi import CallSource
from phonoprint.formats.stm import Reference, read_references
from phonoprint.schemas.messages import Utterance

log = logging.getLogger(__name__)
_OTHER_CHANNEL_SPELLING = str.maketrans("AB12", "12AB")


@dataclass(frozen=True, eq=False)
class EncodedCall:
    """A call's phones, in frames from `origin_frame`, and its reference segments."""

    name: str
    speaker: str
    phones: PhoneArray
    origin_frame: int
    references: Sequence[Reference]


class Example(NamedTuple):
    """One utterance, the phones that are evidence for it, and a label for each word."""

    call: EncodedCall
    utterance: Utterance
    phones: PhoneArray
    labels: Int8Array

    def extract_features(self, extractor: FeatureExtractor) -> UtteranceFeatures:
        """Apply `extractor` to this utterance."""
        return extractor.extract_features(self.utterance, self.phones, self.call.origin_frame)


class LabeledWords(NamedTuple):
    """The input of tuning, with one row per word."""

    features: Float32Array
    targets: Float64Array  # the probability of being correct
    weights: Float64Array

    def select_rows(self, mask: BoolArray | slice) -> LabeledWords:
        """Return the words that `mask` selects."""
        return LabeledWords(self.features[mask], self.targets[mask], self.weights[mask])


def read_examples(
    directory: DataFolder, inventory: Inventory, *, use_references: bool = True
) -> list[Example]:
    """Return the utterances that have words, grouped by call. Raises BadFile if there are none.

    Words are labeled if `use_references` is set and `directory` has a `reference.stm`.
    """
    utterances_by_call: dict[str, list[Utterance]] = {}
    for name, utterance in directory.utterances:
        if utterance.words:
            utterances_by_call.setdefault(name, []).append(utterance)
    if not utterances_by_call:
        raise BadFile(directory.path, "has no words; they belong in words.jsonl")
    path = directory.find_file("reference.stm") if use_references else None
    sources = {name: directory.get_source(name) for name in utterances_by_call}
    references_by_call = _group_references(path, sources) if path else {}
    examples = []
    for name, utterances in utterances_by_call.items():
        source, references = directory.calls.get(name) or Call({}), references_by_call.get(name, [])
        call = EncodedCall(
            name=name,
            speaker=directory.utt2spk.get(name) or (references[0].speaker if references else name),
            phones=inventory.encode_call(source),
            origin_frame=compute_call_origin_frame(source),
            references=references,
        )
        words = [word for utterance in utterances for word in utterance.words]
        labels = (
            label_call(words, references, path) if path else np.full(len(words), UNLABELED, np.int8)
        )
        for utterance in utterances:
            phones = select_utterance_phones(call.phones, utterance, call.origin_frame)
            examples.append(Example(call, utterance, phones, labels[: len(utterance.words)]))
            labels = labels[len(utterance.words) :]
    return examples


def read_test_examples(directory: DataFolder, inventory: Inventory) -> list[Example]:
    """Return labeled examples. Raises BadFile unless there are correct and incorrect words."""
    if not directory.find_file("reference.stm"):
        raise BadFile(directory.path, "has no reference.stm to label its words")
    examples = read_examples(directory, inventory)
    if not {CORRECT, INCORRECT} <= set(concatenate_labels(examples).tolist()):
        raise BadFile(directory.path, "needs correct and incorrect words to evaluate confidences")
    return examples


def concatenate_labels(examples: Sequence[Example]) -> Int8Array:
    """Return the labels of all words in `examples`."""
    return np.concatenate([example.labels for example in examples])


def extract_feature_matrix(
    extractor: FeatureExtractor, examples: Sequence[Example]
) -> Float32Array:
    """Return the features of all words in `examples`."""
    return np.concatenate([example.extract_features(extractor).features for example in examples])


def _group_references(path: Path, sources: Mapping[str, CallSource]) -> dict[str, list[Reference]]:
    """Read the segments by call. One side of a two-channel recording may be the call `NAME-A`."""
    segments_by_key: dict[str, list[Reference]] = {}
    for segment in read_references(path):
        side = f"{segment.call}-{segment.channel}"
        for key in {side, segment.call, side.casefold(), segment.call.casefold()}:
            segments_by_key.setdefault(key, []).append(segment)
    references_by_call = {}
    for name, source in sources.items():
        keys = (name, source.recording, name.casefold(), source.recording.casefold())
        if key := next((key for key in keys if key in segments_by_key), ""):
            segments = segments_by_key[key]
            segments = [segment for segment in segments if segment.call == key] or segments
            references_by_call[name] = _select_side(path, name, source, segments)
    if not references_by_call:
        raise BadFile(path, f"names none of the calls that have words, such as {min(sources)}")
    if missing := [name for name in sources if name not in references_by_call]:
        log.warning("%s lacks %d calls, such as %s", path, len(missing), missing[0])
    return references_by_call


def _select_side(
    path: Path, call_name: str, source: CallSource, segments: list[Reference]
) -> list[Reference]:
    """Return the `segments` of the speaker and channel of `source`. Raises BadFile if ambiguous."""
    segments = [segment for segment in segments if segment.speaker == source.speaker] or segments
    channels = [segment.channel.upper() for segment in segments]
    if len(set(channels)) == 1:
        return segments
    channel = (source.channel or "").upper()
    channel = channel if channel in channels else channel.translate(_OTHER_CHANNEL_SPELLING)
    if channel not in channels:
        cause = (
            f"call {call_name} has two channels; import the caller's with --channel, "
            f"or name each side's call {call_name}-CHANNEL"
        )
        raise BadFile(path, cause, segments[-1].line)
    return [segment for segment in segments if segment.channel.upper() == channel]
