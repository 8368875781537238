"""An event-driven broker connection that reconnects, fails over and pipelines confirms."""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import cycle
from typing import Any, Protocol

import msgspec
import pika
from pika.adapters.select_connection import IOLoop

from phonoprint.daemon.amqp.blocking_connection import NOT_FOUND, BlockingConnection
from phonoprint.daemon.amqp.declarations import Declaration, QueueDeclaration, send_declaration
from phonoprint.daemon.amqp.delivery import Delivery, Properties
from phonoprint.daemon.amqp.parameters import build_parameters, format_address, format_close_reason
from phonoprint.daemon.amqp.pika_internals import AbortedError, FastConnection
from phonoprint.daemon.settings import Settings
from phonoprint.errors import BrokerError

log = logging.getLogger(__name__)
_RETRY_SECONDS = 0.25
_CLOSE_TIMEOUT_SECONDS = 2.0
_FULL_READ_BYTES = 90_000  # pika reads up to 100 KB a poll; after this much, more is available
_MAX_ITERATION_BYTES = 1 << 20


class ConnectionListener(Protocol):
    """The callbacks of `ReconnectingConnection.run`."""

    def on_connected(self) -> None:
        """Subscribe and publish: the declarations have been applied."""

    def on_disconnected(self) -> None:
        """Drop connection state: subscriptions have ended, and no pending confirm will arrive."""

    def run_iteration(self) -> bool:
        """Process the received deliveries, and return whether work remains."""


class _Publication(msgspec.Struct):
    exchange: str
    routing_key: str
    body: bytes
    properties: Properties | None
    mandatory: bool
    on_confirm: Callable[[], object] | None


class Subscription:
    """A consumer on a dedicated channel. Deliveries accumulate in `inbox`; never rebind it."""

    def __init__(
        self,
        open_channel: Callable[[Callable[[Any], object]], Any],
        queue: str,
        prefetch_count: int,
        auto_ack: bool,
        on_cancelled: Callable[[], object],
    ) -> None:
        def start_consumer(channel: Any) -> None:
            if self._is_closed:
                self.close()
                return
            channel.add_on_cancel_callback(lambda _: on_cancelled())
            channel.basic_qos(prefetch_count=prefetch_count)
            channel.connection.register_inbox(channel, self.inbox)
            channel.basic_consume(queue, lambda *_: None, auto_ack, callback=self._on_consuming)

        self.inbox: list[Delivery] = []
        self.is_consuming = self._is_closed = False
        self._channel = open_channel(start_consumer)

    def take_deliveries(self) -> list[Delivery]:
        """Remove and return the contents of `inbox`."""
        deliveries = self.inbox.copy()
        self.inbox.clear()
        return deliveries

    def ack(self, tag: int, multiple: bool = True) -> None:
        """Acknowledge `tag` and, if `multiple`, all earlier tags. A closed channel ignores it."""
        if self._channel.is_open:
            self._channel.basic_ack(tag, multiple)

    def close(self) -> None:
        """Stop consuming. The next consumer receives the unacknowledged deliveries first."""
        self._is_closed, self.is_consuming = True, False
        if self._channel.is_open:
            self._channel.connection.close_consumer_channel(self._channel)

    def _on_consuming(self, _: object) -> None:
        self.is_consuming = not self._is_closed


class ReconnectingConnection:
    """Cycles through the broker URLs, and applies `get_declarations()` on each new connection.

    Only `call_soon` is thread-safe. Call the other methods from the thread that calls `run`.
    """

    def __init__(
        self,
        settings: Settings,
        purpose: str,
        get_declarations: Callable[[], Iterable[Declaration]],
    ) -> None:
        self.is_ready = False
        self.is_blocked = False  # by a resource alarm on the broker
        self.failure_reason = "not connected yet"
        self._broker_parameters = cycle(build_parameters(settings, purpose))
        self._settings, self._get_declarations = settings, get_declarations
        self._loop = IOLoop()
        self._connection: Any = None
        self._publish_channel: Any = None
        self._unconfirmed: OrderedDict[int, _Publication] = OrderedDict()  # by delivery tag
        self._published_count = 0
        self._generation = 0  # the number of connections lost so far
        self._last_bytes_received = self._silent_seconds = 0
        self._is_running = True
        self._listener: ConnectionListener

    @property
    def is_silent(self) -> bool:
        """Whether the broker has sent nothing for more than one heartbeat interval."""
        return 0 < (self._connection.params.heartbeat or 0) < self._silent_seconds

    def run(self, listener: ConnectionListener, poll_interval: float = 0.0) -> None:
        """Run the I/O loop until `stop`.

        Iterations start at least `poll_interval` seconds apart unless there is a backlog. Each one
        starts on cold CPU caches, so fewer and larger iterations cost less.
        """
        self._listener = listener
        self._loop.activate_poller()
        self._connect()
        self.call_every(1.0, self._check_heartbeat)
        while self._is_running or not self._connection.is_closed:
            received_bytes = last_read_bytes = self._poll_socket()
            started_at = time.monotonic()  # after the poll, which may have blocked
            while last_read_bytes >= _FULL_READ_BYTES and received_bytes < _MAX_ITERATION_BYTES:
                self._wake_loop()
                received_bytes += (last_read_bytes := self._poll_socket())
            sent_bytes = self._connection.bytes_sent
            has_more_work = self.is_ready and listener.run_iteration()
            if self._connection.bytes_sent != sent_bytes:
                self._wake_loop()
                if self._poll_socket():  # writes the output, and may also read
                    self._wake_loop()
            if has_more_work:
                self._wake_loop()
            elif poll_interval and self.is_ready and 0 < received_bytes < _MAX_ITERATION_BYTES:
                time.sleep(max(started_at + poll_interval - time.monotonic(), 0))
        self._loop.deactivate_poller()
        self._loop.close()

    def stop(self) -> None:
        """Close the connection, after which `run` returns."""
        self._is_running = self.is_ready = False
        self._wake_loop()
        if not (self._connection.is_closed or self._connection.is_closing):
            self._connection.close()
        # A broker with a resource alarm does not reply.
        self.call_later(_CLOSE_TIMEOUT_SECONDS, self._connection.abort)

    def reset(self, reason: str) -> None:
        """Abort the connection and reconnect. Unacknowledged messages are redelivered."""
        if self._is_running and self._connection.is_open:
            self._mark_disconnected(reason)
            self._connection.abort()

    def publish(
        self,
        exchange: str,
        routing_key: str,
        body: bytes,
        properties: Properties | None = None,
        on_confirm: Callable[[], object] | None = None,
        mandatory: bool = True,
    ) -> None:
        """Publish a message, or drop it if the connection is not ready.

        A nacked message is published again. An unroutable `mandatory` one resets the connection.
        """
        self._send(_Publication(exchange, routing_key, body, properties, mandatory, on_confirm))

    def subscribe(self, queue: str, prefetch_count: int, auto_ack: bool = False) -> Subscription:
        """Consume `queue`. If the broker cancels the consumer, the connection resets."""
        on_cancelled = partial(self.reset, f"the broker cancelled the consumer of {queue}")
        return Subscription(self._open_channel, queue, prefetch_count, auto_ack, on_cancelled)

    def redeclare(self, declarations: Iterable[Declaration]) -> None:
        """Apply `declarations` on a temporary channel. A refusal resets the connection."""

        def declare_and_close(channel: Any) -> None:
            self._send_declarations(channel, declarations)
            # Replies arrive in order, so this one is the last.
            channel.basic_qos(callback=lambda _: channel.is_open and channel.close())

        self._open_channel(declare_and_close)

    def delete_queue(self, queue: str, on_deleted: Callable[[], object]) -> None:
        """Delete `queue` with its messages, then call `on_deleted`."""
        self._open_channel(
            lambda channel: channel.queue_delete(queue, callback=lambda _: on_deleted())
        )

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        """Run `callback` on the I/O loop after `seconds`."""
        self._loop.call_later(seconds, callback)

    def call_every(self, seconds: float, callback: Callable[[], None]) -> None:
        """Run `callback` on the I/O loop every `seconds`, whether or not connected."""

        def run_and_reschedule() -> None:
            self.call_later(seconds, run_and_reschedule)
            callback()

        self.call_later(seconds, run_and_reschedule)

    def call_soon(self, callback: Callable[[], None]) -> None:
        """Run `callback` on the I/O loop. Any thread may call this."""
        self._loop.add_callback_threadsafe(callback)

    def _poll_socket(self) -> int:
        """Run one poll and the due timers, and return the number of bytes received."""
        connection = self._connection
        initial_bytes = connection.bytes_received
        self._loop.poll()
        self._loop.process_timeouts()
        return int(connection.bytes_received - initial_bytes)

    def _wake_loop(self) -> None:
        self.call_later(0, lambda: None)

    def _check_heartbeat(self) -> None:
        """Reset after two silent heartbeat intervals. pika's own check takes up to 10 s longer."""
        connection = self._connection
        is_idle = self.is_ready and connection.bytes_received == self._last_bytes_received
        self._last_bytes_received = connection.bytes_received
        self._silent_seconds = self._silent_seconds + 1 if is_idle else 0
        if 0 < 2 * (connection.params.heartbeat or 0) < self._silent_seconds:
            self.reset(f"{format_address(connection.params)} missed two heartbeats")

    def _connect(self) -> None:
        if self._is_running:
            self._connection = FastConnection(
                next(self._broker_parameters),
                on_open_callback=self._on_opened,
                on_open_error_callback=self._on_closed,
                on_close_callback=self._on_closed,
                custom_ioloop=self._loop,
            )

    def _open_channel(self, on_opened: Callable[[Any], object]) -> Any:
        channel = self._connection.channel(on_open_callback=on_opened)
        channel.add_on_close_callback(self._on_channel_closed)
        return channel

    def _on_opened(self, connection: Any) -> None:
        connection.add_on_connection_blocked_callback(lambda *_: self._set_blocked(True))
        connection.add_on_connection_unblocked_callback(lambda *_: self._set_blocked(False))
        self._publish_channel = self._open_channel(self._set_up_publish_channel)

    def _set_up_publish_channel(self, channel: Any) -> None:
        self._send_declarations(channel, self._get_declarations())
        channel.add_on_return_callback(
            lambda _, method, *__: self.reset(f"a message to {method.exchange} was unroutable")
        )
        channel.confirm_delivery(self._on_confirm, callback=self._on_ready)

    @staticmethod
    def _send_declarations(channel: Any, declarations: Iterable[Declaration]) -> None:
        """Declare quorum queues passively; `_create_quorum_queues` creates the missing ones."""
        for declaration in declarations:
            is_quorum = isinstance(declaration, QueueDeclaration) and declaration.is_quorum
            send_declaration(channel, declaration, passive=is_quorum)

    def _create_quorum_queues(self) -> None:
        """Use a blocking connection: creating a quorum queue safely takes several round trips."""
        if self._is_running:
            try:
                with BlockingConnection(self._settings) as connection:
                    connection.declare(*self._get_declarations())
            except BrokerError as error:
                log.debug("cannot create the queues: %s", error)  # reconnecting logs the cause

    def _on_ready(self, _: object) -> None:
        if self._is_running:
            if self._generation:
                log.info("connected to %s", format_address(self._connection.params))
            self.is_ready, self.failure_reason = True, ""
            self._listener.on_connected()

    def _send(self, message: _Publication) -> None:
        if self.is_ready and (channel := self._publish_channel).is_open:
            exchange, routing_key = message.exchange, message.routing_key
            channel.basic_publish(
                exchange, routing_key, message.body, message.properties, message.mandatory
            )
            self._published_count += 1
            self._unconfirmed[self._published_count] = message

    def _on_confirm(self, frame: Any) -> None:
        method, unconfirmed = frame.method, self._unconfirmed
        messages = []
        while (
            method.multiple
            and unconfirmed
            and (oldest_tag := next(iter(unconfirmed))) < method.delivery_tag
        ):
            messages.append(unconfirmed.pop(oldest_tag))
        if method.delivery_tag in unconfirmed:
            messages.append(unconfirmed.pop(method.delivery_tag))
        if isinstance(method, pika.spec.Basic.Nack):
            self.call_later(_RETRY_SECONDS, partial(self._resend, self._generation, messages))
            return
        for message in messages:
            if message.on_confirm:
                message.on_confirm()

    def _resend(self, generation: int, messages: list[_Publication]) -> None:
        if generation == self._generation:
            for message in messages:
                self._send(message)

    def _set_blocked(self, is_blocked: bool) -> None:
        log.warning("the broker has %s publishing", "blocked" if is_blocked else "unblocked")
        self.is_blocked = is_blocked

    def _on_channel_closed(self, _: object, error: BaseException) -> None:
        if isinstance(error, pika.exceptions.ChannelClosedByBroker):
            self.reset(format_close_reason(error))
            if error.reply_code == NOT_FOUND and "no exchange" not in error.reply_text:
                self.call_later(0, self._create_quorum_queues)

    def _on_closed(self, connection: Any, error: BaseException) -> None:
        if self._is_running:
            if self.is_ready or not isinstance(error, AbortedError):
                address = format_address(connection.params)
                self._mark_disconnected(f"{address}: {format_close_reason(error)}")
            self.call_later(_RETRY_SECONDS, self._connect)

    def _mark_disconnected(self, reason: str) -> None:
        if reason != self.failure_reason:
            log.warning("no broker: %s", reason)
        was_ready = self.is_ready
        self.is_ready, self.is_blocked, self.failure_reason = False, False, reason
        self._unconfirmed.clear()
        self._published_count = 0
        self._generation += 1
        if was_ready:
            self._listener.on_disconnected()
