"""A voiceprint, and the byte layout of values that have one part per evidence kind."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import msgspec

from phonoprint.errors import BadInput
from phonoprint.speaker.evidence import EvidenceModel, Template

type VoiceprintBatch = Any  # a result of `EvidenceModel.stack_templates`
_DIGEST_BYTES = 8
_LENGTH_BYTES = 4


class _StoredVoiceprint(msgspec.Struct, array_like=True):
    format: Literal[2]  # format 1 was the phone template alone, and is recreated from the speech
    template: bytes
    fingerprint: bytes
    call_digests: list[bytes]


@dataclass(frozen=True, eq=False, repr=False)
class Voiceprint:
    """A speaker under one model."""

    template: Template
    fingerprint: bytes  # of the enrollment audio, to detect a replay of it
    call_digests: list[bytes]

    @classmethod
    def from_bytes(cls, data: bytes, model: EvidenceModel) -> Self:
        """Invert `to_bytes`. A damaged, outdated or foreign voiceprint raises `BadInput`."""
        try:
            stored = msgspec.msgpack.decode(data, type=_StoredVoiceprint)
        except msgspec.DecodeError:
            raise BadInput("the voiceprint is damaged, or has an earlier format") from None
        return cls(model.load_template(stored.template), stored.fingerprint, stored.call_digests)

    def to_bytes(self) -> bytes:
        """Serialize the voiceprint for `SpeakerModel.load_voiceprint`."""
        stored = _StoredVoiceprint(2, self.template.to_bytes(), self.fingerprint, self.call_digests)
        return msgspec.msgpack.encode(stored)

    def contains_call(self, call_id: str) -> bool:
        """Return whether the voiceprint was made from the call with this id."""
        return compute_name_digest(call_id) in self.call_digests


def compute_name_digest(name: str) -> bytes:
    """Return a digest of a name or call id. They are only compared, so they are not stored."""
    return hashlib.sha256(name.encode(errors="replace")).digest()[:_DIGEST_BYTES]


def join_parts(parts: Sequence[bytes]) -> bytes:
    """Concatenate `parts`, with a length before each except the last."""
    *leading, last = parts
    return b"".join([*(len(part).to_bytes(_LENGTH_BYTES) + part for part in leading), last])


def split_parts(data: bytes, part_count: int) -> list[bytes]:
    """Invert `join_parts`.

    >>> split_parts(join_parts([b"ab", b"", b"c"]), 3)
    [b'ab', b'', b'c']
    """
    parts = []
    for _ in range(part_count - 1):
        end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES])
        parts.append(data[_LENGTH_BYTES:end])
        data = data[end:]
    return [*parts, data]
