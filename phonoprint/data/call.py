"""Recognizer output as stored in files and voiceprints: text labels, and times in seconds."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import msgspec
import numpy as np

from phonoprint.arrays import Float64Array, Int32Array
from phonoprint.data.embeddings import Embeddings, StoredEmbeddings
from phonoprint.errors import BadInput
from phonoprint.schemas import limits

_MAX_STORED_BYTES = 256 << 20


@dataclass(frozen=True, eq=False)
class Phones:
    """One recognizer's phones for one call, in time order."""

    alphabet: Sequence[str]
    ids: Int32Array  # indices into `alphabet`, which the calls of one file may share
    starts: Float64Array
    ends: Float64Array
    log_likelihoods: Float64Array | None = None

    @classmethod
    def from_labels(
        cls,
        labels: Sequence[str],
        starts: Sequence[float],
        ends: Sequence[float],
        log_likelihoods: Sequence[float] | None = None,
    ) -> Self:
        """Build phones from text `labels`. The alphabet is in order of first occurrence."""
        label_ids: dict[str, int] = {}
        ids = np.array([label_ids.setdefault(label, len(label_ids)) for label in labels], np.int32)
        scores = None if log_likelihoods is None else np.array(log_likelihoods, np.float64)
        return cls(tuple(label_ids), ids, np.array(starts, float), np.array(ends, float), scores)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def labels(self) -> list[str]:
        """The text label of each phone."""
        return list(map(self.alphabet.__getitem__, self.ids.tolist()))


@dataclass(frozen=True, eq=False)
class Call:
    """The caller's side of one call: phones and embeddings by stream, and speech segments."""

    streams: Mapping[str, Phones]
    speech: Float64Array | None = None  # sorted, disjoint rows of start and end
    embeddings: Mapping[str, Embeddings] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        """Serialize the call, as the store does for enrollment speech."""
        streams = {
            name: _StoredPhones.from_phones(phones) for name, phones in sorted(self.streams.items())
        }
        speech = None if self.speech is None else _encode_floats(self.speech)
        embeddings = {
            name: StoredEmbeddings.from_embeddings(stream)
            for name, stream in sorted(self.embeddings.items())
            if len(stream)
        }
        stored = _StoredCall(2 if embeddings else 1, streams, speech, embeddings)
        return zlib.compress(msgspec.msgpack.encode(stored), level=1)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Deserialize the output of `to_bytes`. Raises `BadInput` if `data` is invalid."""
        try:
            body = zlib.decompressobj().decompress(data, _MAX_STORED_BYTES)
            stored = msgspec.msgpack.decode(body, type=_StoredCall)
            streams = {name: phones.to_phones() for name, phones in stored.streams.items()}
            speech = None if stored.speech is None else _decode_times(stored.speech).reshape(-1, 2)
            embeddings = {name: item.to_embeddings() for name, item in stored.embeddings.items()}
        except (zlib.error, msgspec.DecodeError, RecursionError, ValueError) as error:
            raise BadInput(f"the stored speech is corrupt or of a newer format: {error}") from None
        return cls(streams, speech, embeddings)


class _StoredPhones(msgspec.Struct):
    alphabet: list[str]
    ids: bytes
    starts: bytes
    ends: bytes
    log_likelihoods: bytes | None

    @classmethod
    def from_phones(cls, phones: Phones) -> Self:
        scores = phones.log_likelihoods
        return cls(
            alphabet=list(phones.alphabet),
            ids=phones.ids.astype("<i4").tobytes(),
            starts=_encode_floats(phones.starts),
            ends=_encode_floats(phones.ends),
            log_likelihoods=None if scores is None else _encode_floats(scores),
        )

    def to_phones(self) -> Phones:
        ids = np.frombuffer(self.ids, "<i4")
        starts, ends = _decode_times(self.starts), _decode_times(self.ends)
        scores = (
            None if self.log_likelihoods is None else np.frombuffer(self.log_likelihoods, "<f8")
        )
        if any(column is not None and len(column) != len(ids) for column in (starts, ends, scores)):
            raise ValueError("columns differ in length")
        if ((ids < 0) | (ids >= len(self.alphabet))).any():
            raise ValueError("a label id is not in the alphabet")
        return Phones(self.alphabet, ids, starts, ends, scores)


class _StoredCall(msgspec.Struct, omit_defaults=True):
    format: Literal[1, 2]  # 2 if there are embeddings
    streams: dict[str, _StoredPhones]
    speech: bytes | None
    embeddings: dict[str, StoredEmbeddings] = {}


def _encode_floats(values: Float64Array) -> bytes:
    return values.astype("<f8").tobytes()


def _decode_times(data: bytes) -> Float64Array:
    times = np.frombuffer(data, "<f8")
    if not ((times >= 0) & (times <= limits.MAX_TIME_SECONDS)).all():
        raise ValueError("a time is out of range")
    return times
