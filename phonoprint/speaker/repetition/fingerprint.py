"""Compact records of calls' audio, and the test of whether a later call replays one of them.

A fingerprint is a MessagePack array of its format and its calls. A call has a 3-byte record per
phone, in time order, so any whole number of leading records is a valid call. It also has a digest
of each speaker embedding, which detects exact copies only.
"""

import zlib
from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec
import numpy as np
from numba import njit

from phonoprint.arrays import Int64Array, RecordArray
from phonoprint.data.inventory import Inventory
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.errors import BadInput
from phonoprint.speaker.repetition.matcher import MIN_REPLAY_SCORE, AudioMatcher
from phonoprint.speaker.repetition.tokens import (
    MAX_DURATION_FRAMES,
    NO_LABEL,
    STREAM_COUNT,
    TOKEN,
    TokenArray,
    concatenate_tokens,
    extract_tokens,
)

MAX_PHONE_COUNT = 21_000  # per fingerprint: 7 minutes of speech in five streams
_MAX_DIGEST_COUNT = 512  # per fingerprint: 25 minutes of 3 s embeddings
# `fields` has the stream (5 bits), the duration (6) and the frames since the previous end (5).
# In a record with `NO_LABEL`, all of it is the frames of a pause.
_RECORD = np.dtype([("label", "u1"), ("fields", "<u2")])
_STREAM_SHIFT, _DURATION_SHIFT, _MAX_DELTA_FRAMES, _MAX_PAUSE_FRAMES = 11, 5, 31, 0xFFFF
_UNKNOWN_STREAM = -1


class _PackedCall(msgspec.Struct, array_like=True, frozen=True):
    stream_hashes: tuple[int, ...]  # of the names, by the stream index of the records
    records: bytes
    vector_digests: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if len(self.records) % _RECORD.itemsize or len(self.stream_hashes) > STREAM_COUNT:
            raise ValueError("a call has a partial record or too many streams")


class _Fingerprint(msgspec.Struct, array_like=True):
    format: Literal[1]
    calls: list[_PackedCall]


def compute_fingerprint(window: SpeechWindow, inventory: Inventory) -> bytes:
    """Return the fingerprint of one call, or of its first `MAX_PHONE_COUNT` phones."""
    records = _pack_tokens(extract_tokens(window, inventory)).tobytes()
    return _serialize_calls([_PackedCall(_hash_streams(inventory), records, _hash_vectors(window))])


def merge_fingerprints(fingerprints: Iterable[bytes]) -> bytes:
    """Return one fingerprint of all calls. Over `MAX_PHONE_COUNT`, the longest are truncated."""
    return _serialize_calls(_deserialize_calls(fingerprints))


def is_replay(window: SpeechWindow, inventory: Inventory, fingerprints: Sequence[bytes]) -> bool:
    """Return whether `window` repeats audio of `fingerprints`, in any order and at any offset.

    Raises `BadInput` if a fingerprint is corrupt or of a newer format. `b""` has no calls.
    """
    calls = _deserialize_calls(fingerprints)
    digests = set(_hash_vectors(window))
    if any(not digests.isdisjoint(call.vector_digests) for call in calls):
        return True
    matcher = AudioMatcher(_unpack_calls(calls, inventory))
    matches = matcher.find_matches(extract_tokens(window, inventory))
    return bool(matches["score"].sum() > MIN_REPLAY_SCORE)


def encode_tokens(calls: Iterable[TokenArray], inventory: Inventory) -> bytes:
    """Return the fingerprint of the tokens of `calls`, whose streams are those of `inventory`."""
    hashes = _hash_streams(inventory)
    return _serialize_calls([_PackedCall(hashes, _pack_tokens(call).tobytes()) for call in calls])


def decode_tokens(fingerprint: bytes, inventory: Inventory) -> TokenArray:
    """Return the concatenated calls of `fingerprint`, in the streams that `inventory` has."""
    return _unpack_calls(_deserialize_calls([fingerprint]), inventory)


def _unpack_calls(calls: Iterable[_PackedCall], inventory: Inventory) -> TokenArray:
    indices_by_hash = {value: index for index, value in enumerate(_hash_streams(inventory))}
    sequences = []
    for call in calls:
        stream_indices = np.full(STREAM_COUNT, _UNKNOWN_STREAM)
        for position, stream_hash in enumerate(call.stream_hashes):
            stream_indices[position] = indices_by_hash.get(stream_hash, _UNKNOWN_STREAM)
        sequences.append(_unpack_tokens(np.frombuffer(call.records, _RECORD), stream_indices))
    return concatenate_tokens(sequences)


def _hash_vectors(window: SpeechWindow) -> tuple[int, ...]:
    streams = sorted(window.embeddings)
    return tuple(digest for name in streams for digest in window.embeddings[name].compute_digests())


def _hash_streams(inventory: Inventory) -> tuple[int, ...]:
    return tuple(zlib.crc32(stream.encode()) for stream in inventory.streams)


def _serialize_calls(calls: Sequence[_PackedCall]) -> bytes:
    """Encode `calls`, truncated to the limits."""
    record_counts = [len(call.records) // _RECORD.itemsize for call in calls]
    max_bytes = _compute_max_length(record_counts, MAX_PHONE_COUNT) * _RECORD.itemsize
    max_digests = _compute_max_length([len(c.vector_digests) for c in calls], _MAX_DIGEST_COUNT)
    truncated = [
        _PackedCall(call.stream_hashes, call.records[:max_bytes], call.vector_digests[:max_digests])
        for call in calls
        if call.records or call.vector_digests
    ]
    return msgspec.msgpack.encode(_Fingerprint(1, truncated))


def _compute_max_length(lengths: Sequence[int], max_total: int) -> int:
    """Return the greatest cap on each of `lengths` that keeps their sum within `max_total`.

    >>> _compute_max_length([90, 10, 60], 100)
    45
    """
    remaining = max_total
    for index, length in enumerate(sorted(lengths)):
        if length > (share := remaining // (len(lengths) - index)):
            return share
        remaining -= length
    return max_total


def _deserialize_calls(fingerprints: Iterable[bytes]) -> list[_PackedCall]:
    """Return the distinct calls of `fingerprints`."""
    try:
        decoded = [msgspec.msgpack.decode(data, type=_Fingerprint) for data in fingerprints if data]
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"the audio fingerprint is corrupt or of a newer format: {error}") from None
    return list(dict.fromkeys(call for fingerprint in decoded for call in fingerprint.calls))


@njit(cache=True, nogil=True)
def _pack_tokens(tokens: TokenArray) -> RecordArray:
    records, count = np.empty(2 * len(tokens), _RECORD), 0
    for i in range(len(tokens)):
        token = tokens[i]
        delta = token["end"] - tokens[max(i - 1, 0)]["end"]
        if delta > _MAX_DELTA_FRAMES:
            records[count]["label"] = NO_LABEL
            records[count]["fields"] = min(delta, _MAX_PAUSE_FRAMES)
            count, delta = count + 1, 0
        fields = token["stream"] << _STREAM_SHIFT | token["duration"] << _DURATION_SHIFT | delta
        records[count]["label"], records[count]["fields"] = token["label"], fields
        count += 1
    return records[:count]


@njit(cache=True, nogil=True)
def _unpack_tokens(records: RecordArray, stream_indices: Int64Array) -> TokenArray:
    tokens, count, end = np.empty(len(records), TOKEN), 0, 0
    for record in records:
        token, fields = tokens[count], int(np.int64(record["fields"]))
        end += fields if record["label"] == NO_LABEL else fields & _MAX_DELTA_FRAMES
        token["end"], token["label"] = end, record["label"]
        token["stream"] = stream_indices[fields >> _STREAM_SHIFT]
        token["duration"] = fields >> _DURATION_SHIFT & MAX_DURATION_FRAMES
        count += token["label"] != NO_LABEL and token["stream"] != _UNKNOWN_STREAM
    return tokens[:count]
