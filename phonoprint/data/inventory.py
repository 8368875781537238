"""The mapping from a model's stream names and phone labels to small integers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import translate
from typing import Self

import numpy as np

from phonoprint.arrays import Float64Array
from phonoprint.data.call import Call, Phones
from phonoprint.data.embeddings import Embeddings
from phonoprint.data.phone_array import FRAMES_PER_SECOND, PHONE, PhoneArray, compute_origin_frame
from phonoprint.data.phone_packing import pack_stream, unpack_phones
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.errors import BadInput
from phonoprint.schemas import limits

# Shell patterns with literal brackets. They are case-sensitive: many phone sets have both s and S.
DEFAULT_SILENCE_PATTERNS = (
    *("SIL", "sil", "SP", "sp", "SPN", "spn", "NSN", "nsn", "LAU", "noise", "NOISE", "!SIL"),
    *("pau", "int", "spk", "oth", "h#", "epi", "<sil>", "<s>", "</s>", "<eps>", "+*+", "[*]"),
)
UNKNOWN_LABEL_ID, UNKNOWN_SILENCE_ID = 0, 1
_RESERVED_LABELS = ("<unknown>", "<sil>")  # indexed by the two ids above


class LabelIds(dict[str, int]):
    """The ids of one stream's labels. Unknown labels map to a reserved id and are not stored."""

    def __init__(self, labels: Sequence[str], silence_regex: re.Pattern[str]) -> None:
        super().__init__((label, label_id) for label_id, label in enumerate(labels))
        self._silence_regex = silence_regex

    def __missing__(self, label: str) -> int:
        return UNKNOWN_SILENCE_ID if self._silence_regex.match(label) else UNKNOWN_LABEL_ID


class Inventory:
    """A model's streams and labels. Raises `BadInput` if there are too many of either.

    `labels[stream_index][label_id]` is a label's text, and `is_silence`, indexed the same way, is
    true for silence and noise. Two reserved ids represent labels that training did not contain.
    """

    def __init__(
        self,
        phone_sets: Mapping[str, Iterable[str]],
        silence_patterns: Sequence[str] = DEFAULT_SILENCE_PATTERNS,
    ) -> None:
        self.silence_patterns = tuple(silence_patterns)
        patterns = (*silence_patterns, _RESERVED_LABELS[UNKNOWN_SILENCE_ID])
        regex = re.compile("|".join(translate(pattern.replace("[", "[[]")) for pattern in patterns))
        self.streams = tuple(sorted(phone_sets))
        self.stream_indices = {stream: index for index, stream in enumerate(self.streams)}
        self.labels = tuple(
            (*_RESERVED_LABELS, *sorted(set(phone_sets[stream]) - set(_RESERVED_LABELS)))
            for stream in self.streams
        )
        self.label_ids = tuple(LabelIds(labels, regex) for labels in self.labels)
        self.is_silence = tuple(
            np.array([bool(regex.match(label)) for label in labels]) for labels in self.labels
        )
        if (stream_count := len(self.streams)) > limits.MAX_STREAMS:
            raise BadInput(f"there are {stream_count} streams; the limit is {limits.MAX_STREAMS}")
        for stream, labels in zip(self.streams, self.labels, strict=True):
            if len(labels) > limits.MAX_LABELS_PER_STREAM:
                raise BadInput(
                    f"stream {stream} has {len(labels)} distinct labels; the limit is "
                    f"{limits.MAX_LABELS_PER_STREAM}. Are they words, or context-dependent phones?"
                )

    @classmethod
    def from_calls(
        cls, calls: Iterable[Call], silence_patterns: Sequence[str] = DEFAULT_SILENCE_PATTERNS
    ) -> Self:
        """Build the inventory of the streams and labels that occur in `calls`."""
        phone_sets: dict[str, set[str]] = {}
        for call in calls:
            for stream, phones in call.streams.items():
                used_ids = np.flatnonzero(np.bincount(phones.ids)).tolist()
                phone_sets.setdefault(stream, set()).update(phones.alphabet[i] for i in used_ids)
        return cls(phone_sets, silence_patterns)

    def encode_call(self, call: Call) -> PhoneArray:
        """Return the known streams' phones, timed from `compute_call_origin_frame(call)`."""
        packed = [np.empty(0)]
        for index, stream in enumerate(self.streams):
            if phones := call.streams.get(stream):
                packed.append(pack_stream(phones, index, self.label_ids[index], call.speech))
        output = np.empty(sum(map(len, call.streams.values())), PHONE)
        watermarks = np.zeros(len(self.streams), np.int64)
        origin_frame = compute_call_origin_frame(call)
        return output[: unpack_phones(np.concatenate(packed), watermarks, origin_frame, output, 0)]

    def encode_window(self, call: Call) -> SpeechWindow:
        """Return the known streams' phones and all embeddings, timed as by `encode_call`."""
        origin_frame = compute_call_origin_frame(call)
        embeddings = {
            stream: vectors.subtract_origin(origin_frame)
            for stream, vectors in call.embeddings.items()
        }
        return SpeechWindow(self.encode_call(call), embeddings)

    def decode_phones(self, phones: PhoneArray) -> Call:
        """Convert phone records back to labels and seconds, which do not depend on the model."""
        streams = {}
        for index, stream in enumerate(self.streams):
            records = phones[phones["stream"] == index]
            log_likelihoods = records["log_likelihood"].astype(float)
            if len(records):
                streams[stream] = Phones(
                    alphabet=self.labels[index],
                    ids=records["label"].astype(np.int32),
                    starts=records["start"] / FRAMES_PER_SECOND,
                    ends=records["end"] / FRAMES_PER_SECOND,
                    log_likelihoods=None if np.isnan(log_likelihoods).any() else log_likelihoods,
                )
        return Call(streams, _reconstruct_speech_segments(phones))


def _reconstruct_speech_segments(phones: PhoneArray) -> Float64Array:
    """Return speech segments that exclude exactly the phones whose `speech` field is false."""
    non_speech = np.sort(phones[~phones["speech"]], order="start")
    starts = np.append(0, np.maximum.accumulate(non_speech["end"]))
    ends = np.append(non_speech["start"], phones["end"].max(initial=0))
    segments: Float64Array = np.column_stack([starts, ends])[starts < ends] / FRAMES_PER_SECOND
    return segments


def compute_call_origin_frame(call: Call) -> int:
    """Return the origin of a call's frames: 0, unless its clock starts weeks from zero."""
    streams: list[Phones | Embeddings] = [*call.streams.values(), *call.embeddings.values()]
    first_starts = (stream.starts[0] for stream in streams if len(stream))
    return compute_origin_frame(min(first_starts, default=0.0))
