"""Consumes one partition's queue so that a crash at any moment loses nothing.

Output is published at once, unless it follows a nondeterministic event. Every
`checkpoint_seconds` the changed sessions and the unconfirmed output are stored in one fenced
transaction, and only then is the input acknowledged. Deferred output and urgent history get a
partial checkpoint at once.
"""

import logging
import math
import time
from enum import Enum, auto
from functools import partial
from itertools import islice

from phonoprint.daemon.amqp.bundles import BUNDLE_CONTENT_TYPE, unpack_bundle
from phonoprint.daemon.amqp.delivery import Delivery
from phonoprint.daemon.amqp.publisher import Output, Publisher
from phonoprint.daemon.runtime.checkpointer import Checkpointer
from phonoprint.daemon.runtime.clock_probe import PROBE_CONTENT_TYPE, ClockProbe
from phonoprint.daemon.runtime.outbox import Outbox
from phonoprint.daemon.runtime.partition_handler import (
    HandlerFactory,
    InputNotReadyError,
    PartitionHandler,
)
from phonoprint.daemon.runtime.worker import WorkerContext
from phonoprint.errors import StoreError
from phonoprint.schemas.codec import InvalidMessageError
from phonoprint.workers.state_machine import format_error_location

log = logging.getLogger(__name__)
_PREFETCH_COUNT = 16_000
_REDUCED_PREFETCH_COUNT = 32
_REDUCED_PREFETCH_SECONDS = 60.0
_MAX_INBOX_BYTES = 32 << 20
_HISTORY_INTERVAL_SECONDS = 0.1  # limits the rate of the checkpoints that history alone causes
# A longer loop iteration would delay the connection's heartbeats.
_MAX_DELIVERIES_PER_ITERATION = 1000
_MAX_BYTES_PER_ITERATION = 2 << 20


class ConsumerState(Enum):
    """The life cycle of a consumer. It moves only down this list, and may skip to CLOSED."""

    STANDBY = auto()  # subscribed, while the broker delivers to another consumer
    LOADING = auto()  # has received a delivery, and is loading the last checkpoint
    ACTIVE = auto()
    DRAINING = auto()  # takes no more input, and closes after its final checkpoint
    CLOSED = auto()


class PartitionConsumer[H: PartitionHandler]:
    """A subscription to one partition's queue, and the handler that processes its deliveries.

    Each loop iteration calls `consume_input` and then `process_output`, with no callback between.
    `reduced_prefetch` is for the successor of a consumer whose inbox overflowed.
    """

    def __init__(
        self,
        context: WorkerContext,
        publisher: Publisher,
        role: str,
        partition_index: int,
        create_handler: HandlerFactory[H],
        *,
        reduced_prefetch: bool = False,
    ) -> None:
        self.queue = context.names.get_partition_queue(role, partition_index)
        self.state = ConsumerState.STANDBY
        self.handler: H | None = None  # set while ACTIVE or DRAINING
        self.active_since: float | None = None
        self.inbox_overflowed = False
        self._context, self._publisher, self._role = context, publisher, role
        self._create_handler = create_handler
        self._prefetch_count = _REDUCED_PREFETCH_COUNT if reduced_prefetch else _PREFETCH_COUNT
        self._drain_at = (
            context.clock() + _REDUCED_PREFETCH_SECONDS if reduced_prefetch else math.inf
        )
        self._subscription = context.connection.subscribe(self.queue, self._prefetch_count)
        self._outbox = Outbox(publisher)
        self._checkpointer = Checkpointer(context, self.queue, partition_index, self.close)
        self._clock_probe = ClockProbe(self._publish_probe, context.clock)
        self._handled_tag = self._acknowledged_tag = 0
        self._next_history_at = 0.0
        self._rejections: list[Output] = []
        self._needs_flush = self._is_input_paused = False
        self._received_at = math.inf  # Unix time of the earliest input that is not yet flushed

    @property
    def is_subscribed(self) -> bool:
        """Whether the broker has confirmed the subscription, as active consumer or standby."""
        return self._subscription.is_consuming

    @property
    def health_error(self) -> str:
        """Why the consumer cannot make progress; empty if it can."""
        if self.state is ConsumerState.CLOSED:
            return ""
        if not self.is_subscribed:
            return "subscribing"
        if self._checkpointer.is_slow:
            return "the store is slow"
        return "output is backed up" if self._outbox.is_full else ""

    def consume_input(self) -> None:
        """Pass one iteration's share of the inbox to the handler."""
        inbox, handler = self._subscription.inbox, self.handler
        if not (inbox and handler and self._can_process()):
            return
        delivery_count = message_count = byte_count = 0
        self._is_input_paused = False
        try:
            for delivery in islice(inbox, _MAX_DELIVERIES_PER_ITERATION):
                message_count += self._handle_delivery(handler, delivery)
                delivery_count += 1
                byte_count += len(delivery.body)
                if byte_count > _MAX_BYTES_PER_ITERATION:
                    break
        except InputNotReadyError:
            self._is_input_paused = True
        except StoreError as error:
            log.warning("%s restarts from its last checkpoint: %s", self.queue, error)
            self.close()
            return
        if delivery_count:
            self._handled_tag, self._needs_flush = inbox[delivery_count - 1].tag, True
            self._received_at = min(self._received_at, inbox[0].received_at)
            del inbox[:delivery_count]
            self._context.metrics.increment("messages", self._role, amount=message_count)

    def process_output(self) -> bool:
        """Publish output and start any store job that is due. Return whether input remains."""
        inbox = self._subscription.inbox
        if self.state is ConsumerState.DRAINING:
            inbox.clear()  # the broker redelivers these to the next consumer
        if self.handler and self._needs_flush and self._can_process():
            self._flush_handler(self.handler)
        if inbox:
            self._check_inbox_size()
        if inbox and self.state is ConsumerState.STANDBY:
            self.state, self.active_since = ConsumerState.LOADING, self._context.clock()
            self._checkpointer.load_partition(self._create_handler, self._on_loaded)
        if self.handler and not self._checkpointer.is_busy:
            self._checkpoint_if_due(self.handler)
        return bool(inbox) and self._can_process() and not self._is_input_paused

    def run_periodic_tasks(self) -> None:
        """Send a probe and record the partition's gauges. Call it every second."""
        if self._context.clock() > self._drain_at:
            self.drain()
        self._clock_probe.send_if_due(
            is_active=self.handler is not None,
            can_publish=self.is_subscribed and not self._context.connection.is_blocked,
        )
        if self.handler:
            set_gauge = self._context.metrics.set_gauge
            set_gauge(self.handler.state_machine.open_session_count, "open_sessions", self.queue)
            set_gauge(self._clock_probe.lag_seconds, "partition_lag_seconds", self.queue)
            set_gauge(len(self._subscription.inbox), "held_messages", self.queue)

    def request_flush(self, received_at: float) -> None:
        """Flush in the next iteration, for input of Unix time `received_at` that was blocked."""
        self._needs_flush, self._received_at = True, min(self._received_at, received_at)

    def drain(self) -> None:
        """Give up the partition, after a final checkpoint if its state is loaded."""
        if self.handler:
            self.state = ConsumerState.DRAINING
        else:
            self.close()

    def close(self) -> None:
        """Unsubscribe without a checkpoint. The broker redelivers the unacknowledged input."""
        if self.state is not ConsumerState.CLOSED:
            self.discard_state()
            self._subscription.close()

    def discard_state(self) -> None:
        """Move to CLOSED without using the connection, which may be lost."""
        self.state, self.handler = ConsumerState.CLOSED, None
        self._checkpointer.cancel()

    def _can_process(self) -> bool:
        return self.state is ConsumerState.ACTIVE and not self._outbox.is_full

    def _on_loaded(self, handler: H, stored_outputs: list[Output]) -> None:
        self.state, self.handler, self._needs_flush = ConsumerState.ACTIVE, handler, True
        self._clock_probe.discard_pending()
        self._outbox.restore_outputs(stored_outputs)

    def _publish_probe(self, token: bytes) -> None:
        exchange = self._context.names.internal_exchange
        self._publisher.send(Output(exchange, self.queue, token, PROBE_CONTENT_TYPE), lambda: None)

    def _handle_delivery(self, handler: H, delivery: Delivery) -> int:
        """Handle or reject `delivery`, and return the number of input messages in it."""
        content_type = delivery.content_type
        try:
            if (
                content_type == PROBE_CONTENT_TYPE
                and delivery.exchange == self._context.names.internal_exchange
            ):
                if (step_seconds := self._clock_probe.handle_reply(delivery.body)) is not None:
                    handler.state_machine.advance_clock(step_seconds)
                return 0
            if content_type == BUNDLE_CONTENT_TYPE and handler.accepts_bundles:
                return sum(self._handle_delivery(handler, part) for part in unpack_bundle(delivery))
            handler.handle_delivery(delivery)
        except InvalidMessageError as error:
            self._rejections.append(handler.reject_delivery(str(error), delivery))
        except InputNotReadyError, StoreError:
            raise
        except Exception as error:  # a redelivery would fail in the same way
            location = format_error_location(error)
            log.error("a message failed: %s", location)
            self._rejections.append(handler.reject_delivery(f"failed: {location}", delivery))
        return 1

    def _flush_handler(self, handler: H) -> None:
        try:
            outputs = self._rejections + handler.flush()
        except Exception as error:
            # The state may be ahead of the lost output, so it must not reach a checkpoint.
            location = format_error_location(error)
            log.error("%s restarts from its last checkpoint: %s", self.queue, location)
            self.close()
            return
        self._outbox.add_outputs(outputs, min(self._received_at, time.time()))
        self._rejections, self._needs_flush, self._received_at = [], False, math.inf

    def _check_inbox_size(self) -> None:
        """Drain if the inbox is too large: prefetch limits the message count, not the bytes."""
        if self._prefetch_count > _REDUCED_PREFETCH_COUNT:
            byte_count = sum([len(delivery.body) for delivery in self._subscription.inbox])
            if byte_count > _MAX_INBOX_BYTES:
                log.warning(
                    "%s has %d bytes in its inbox; reducing prefetch", self.queue, byte_count
                )
                self.inbox_overflowed = True
                self.drain()

    def _checkpoint_if_due(self, handler: H) -> None:
        is_draining = self.state is ConsumerState.DRAINING
        is_full_checkpoint = (
            is_draining
            or self._handled_tag - self._acknowledged_tag >= self._prefetch_count // 2
            or self._checkpointer.is_due
        )
        outbox = self._outbox
        is_urgent = outbox.has_deferred_output or self._is_history_due(handler)
        if not (is_full_checkpoint or is_urgent) or outbox.is_too_large_to_store:
            return
        tag = self._handled_tag if is_full_checkpoint else self._acknowledged_tag
        on_saved = partial(self._on_saved, tag, outbox.last_sequence_number)
        if not self._checkpointer.save_checkpoint(
            handler,
            outbox.list_unconfirmed(),
            on_saved,
            nondeterministic_only=not is_full_checkpoint,
        ):
            on_saved()
            if is_draining:
                self.close()

    def _is_history_due(self, handler: H) -> bool:
        """Return whether to store urgent history now. If so, start the minimum interval."""
        now = self._context.clock()
        if not handler.has_urgent_history or now < self._next_history_at:
            return False
        self._next_history_at = now + _HISTORY_INTERVAL_SECONDS
        # Force an iteration, for the history that arrives during the interval.
        self._context.connection.call_later(_HISTORY_INTERVAL_SECONDS, lambda: None)
        return True

    def _on_saved(self, tag: int, last_sequence_number: int) -> None:
        """Acknowledge the input and release the output that the stored checkpoint covers."""
        if tag > self._acknowledged_tag:
            self._acknowledged_tag = tag
            self._subscription.ack(tag)
        self._outbox.release_outputs(last_sequence_number)
