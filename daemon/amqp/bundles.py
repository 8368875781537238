"""Bundles: several inputs in one AMQP message, from a router or a bridge to a phone partition.

A publish costs more CPU time than processing a small input, so inputs share one.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated

import msgspec

from phonoprint.daemon.amqp.delivery import Delivery, get_persistent_properties
from phonoprint.daemon.amqp.publisher import Output
from phonoprint.daemon.settings import Settings
from phonoprint.schemas.codec import JSON, MSGPACK, Codec, encode_message
from phonoprint.schemas.routing import compute_partition_index

BUNDLE_CONTENT_TYPE = "application/x-phonoprint-bundle-2"
# Small, because the broker keeps a whole prefetch window of bundles in memory.
_MAX_MESSAGES, _MAX_BYTES = 32, 4 << 10
_JSON_PROPERTIES = get_persistent_properties(JSON)
_MSGPACK_PROPERTIES = get_persistent_properties(MSGPACK)


class _Entry(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    body: bytes
    is_json: bool


_BUNDLES: Codec[list[_Entry]] = Codec(
    Annotated[list[_Entry], msgspec.Meta(min_length=1, max_length=_MAX_MESSAGES)],
    max_bytes=2 * _MAX_BYTES,
)


class Bundler:
    """Groups input messages by their session's partition, preserving their order."""

    def __init__(self, settings: Settings) -> None:
        self._exchange = settings.names.partitions_exchange
        self._partition_count = settings.partitions
        self._entries: defaultdict[int, list[_Entry]] = defaultdict(list)  # by partition index

    def add(self, session_id: str, body: bytes, is_json: bool) -> None:
        """Buffer an encoded input message until `flush`."""
        partition_index = compute_partition_index(session_id, self._partition_count)
        self._entries[partition_index].append(_Entry(body, is_json))

    def flush(self) -> list[Output]:
        """Remove and return the buffered messages as bundles. A single message is not wrapped."""
        outputs = [
            self._build_output(str(partition_index), bundle)
            for partition_index, entries in self._entries.items()
            for bundle in _split_into_bundles(entries)
        ]
        self._entries.clear()
        return outputs

    def _build_output(self, routing_key: str, entries: list[_Entry]) -> Output:
        if len(entries) > 1:
            return Output(self._exchange, routing_key, encode_message(entries), BUNDLE_CONTENT_TYPE)
        (entry,) = entries
        return Output(self._exchange, routing_key, entry.body, JSON if entry.is_json else MSGPACK)


def _split_into_bundles(entries: list[_Entry]) -> Iterator[list[_Entry]]:
    start = byte_count = 0
    for index, entry in enumerate(entries):
        byte_count += len(entry.body)
        if index > start and (byte_count > _MAX_BYTES or index - start == _MAX_MESSAGES):
            yield entries[start:index]
            start, byte_count = index, len(entry.body)
    yield entries[start:]


def unpack_bundle(bundle: Delivery) -> list[Delivery]:
    """Return one delivery for each entry. Raises `InvalidMessageError` for a malformed bundle."""
    received_at, method = bundle.received_at, bundle.method
    return [
        Delivery(entry.body, JSON, received_at, method, _JSON_PROPERTIES)
        if entry.is_json
        else Delivery(entry.body, MSGPACK, received_at, method, _MSGPACK_PROPERTIES)
        for entry in _BUNDLES.decode(bundle.body)
    ]
