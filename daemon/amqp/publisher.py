"""Outgoing messages in a form that a checkpoint can store, and their batching."""

import time
from collections.abc import Callable
from functools import partial

import msgspec

from phonoprint.daemon.amqp.connection import ReconnectingConnection
from phonoprint.daemon.amqp.delivery import PERSISTENT, Properties, get_persistent_properties
from phonoprint.schemas.codec import MSGPACK
from phonoprint.schemas.evidence import EvidenceBatch

_MAX_BATCHED_BYTES = 1 << 20
_MAX_DEFERRAL_SECONDS = 0.25


class Output(msgspec.Struct, array_like=True, gc=False):
    """A message to publish. Checkpoints store the fields by position, so only append to them."""

    exchange: str
    routing_key: str
    body: bytes
    content_type: str | None = MSGPACK
    message_id: str | None = None
    correlation_id: str | None = None
    headers: dict[str, str] | None = None
    mandatory: bool = True
    is_batched: bool = False  # is published in an `EvidenceBatch` with other outputs
    bypasses_barrier: bool = False  # may precede earlier outputs that wait for a checkpoint
    is_deferrable: bool = False  # its batch may wait for more outputs
    requires_checkpoint: bool = False  # must be stored before it is published

    def build_properties(self) -> Properties:
        """Return the AMQP properties of this persistent message."""
        if not (self.message_id or self.correlation_id or self.headers):
            return get_persistent_properties(self.content_type)
        return Properties(
            content_type=self.content_type,
            delivery_mode=PERSISTENT,
            message_id=self.message_id,
            correlation_id=self.correlation_id,
            headers=self.headers,
        )


class _BatchItem(msgspec.Struct):
    output: Output
    on_confirm: Callable[[], object]
    received_at: float  # Unix time
    buffered_at: float  # on the publisher's clock

    def compute_latency_origin(self, now: float) -> float:
        """Return `received_at`, advanced by any deliberate deferral, which is not latency."""
        return self.received_at + (now - self.buffered_at if self.output.is_deferrable else 0.0)


class Publisher:
    """Publishes outputs, in batches where allowed: a publish costs three times a delivery's CPU."""

    def __init__(
        self, connection: ReconnectingConnection, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._connection, self._clock = connection, clock
        self._batches: dict[tuple[str, str], list[_BatchItem]] = {}  # by exchange and routing key
        self._batched_bytes = 0
        self._has_urgent_output = False
        self._deferral_deadline = 0.0

    def send(
        self, output: Output, on_confirm: Callable[[], object], received_at: float | None = None
    ) -> None:
        """Publish `output`, or buffer it until `flush` if it is batched.

        `received_at` is the Unix time of the input that caused it, by default the current time.
        """
        exchange, routing_key = output.exchange, output.routing_key
        if not output.is_batched:
            properties = output.build_properties()
            self._connection.publish(
                exchange, routing_key, output.body, properties, on_confirm, output.mandatory
            )
            return
        item = _BatchItem(output, on_confirm, received_at or time.time(), self._clock())
        self._batches.setdefault((exchange, routing_key), []).append(item)
        self._batched_bytes += len(output.body)
        self._has_urgent_output |= not output.is_deferrable
        if self._batched_bytes > _MAX_BATCHED_BYTES:
            self._publish_batches()

    def flush(self) -> None:
        """Publish the batches, unless all outputs are deferrable and the last publish was recent.

        Each batch wakes a fusion worker, so deferring saves CPU time there too.
        """
        if not self._batches:
            return
        remaining_seconds = self._deferral_deadline - self._clock()
        if self._has_urgent_output or remaining_seconds <= 0:
            self._publish_batches()
        else:
            self._connection.call_later(remaining_seconds, lambda: None)  # forces an iteration

    def discard(self) -> None:
        """Drop the unpublished batches without calling their `on_confirm` callbacks."""
        self._batches, self._batched_bytes, self._has_urgent_output = {}, 0, False

    def _publish_batches(self) -> None:
        batches, now = self._batches, self._clock()
        self.discard()
        self._deferral_deadline = now + _MAX_DEFERRAL_SECONDS
        for (exchange, routing_key), items in batches.items():
            received_at = min(item.compute_latency_origin(now) for item in items)
            batch = EvidenceBatch(1, received_at, [msgspec.Raw(item.output.body) for item in items])
            body, properties = msgspec.msgpack.encode(batch), get_persistent_properties(MSGPACK)
            on_confirm = partial(_confirm_items, items)
            self._connection.publish(exchange, routing_key, body, properties, on_confirm)


def _confirm_items(items: list[_BatchItem]) -> None:
    for item in items:
        item.on_confirm()
