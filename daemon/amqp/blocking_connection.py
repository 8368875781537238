"""A connection whose methods wait for the broker's reply, for short jobs."""

import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import pika
from pika.adapters.select_connection import IOLoop
from pika.spec import Basic

from phonoprint.daemon.amqp.declarations import (
    QUORUM,
    Declaration,
    ExchangeDeclaration,
    QueueDeclaration,
    send_declaration,
)
from phonoprint.daemon.amqp.delivery import Delivery, Properties
from phonoprint.daemon.amqp.parameters import build_parameters, format_address, format_close_reason
from phonoprint.daemon.settings import Settings
from phonoprint.errors import BrokerError

ACCESS_REFUSED, NOT_FOUND, PRECONDITION_FAILED = 403, 404, 406
_REPLY_TIMEOUT_SECONDS = 30.0
_CLOSE_TIMEOUT_SECONDS = 5.0
_HEARTBEAT_SECONDS = 60  # no heartbeat is sent between method calls
# One replica, because deleting a queue waits 5 s for a node that is down.
_TEMPORARY_QUORUM = {**QUORUM, "x-quorum-initial-group-size": 1, "x-expires": 60_000}


class RefusedError(BrokerError):
    """The broker closed the channel with a reply `code` and `text`. The next call opens another."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(f"the broker refused: {text}")
        self.code, self.text = code, text


class ReplyTimeoutError(BrokerError):
    """The broker did not reply within the timeout."""


class QueueStatus(NamedTuple):
    """A queue's ready messages, without the unacknowledged ones, and its consumers."""

    message_count: int
    consumer_count: int


class BlockingConnection:
    """A context manager that uses the first reachable broker. Methods raise `BrokerError`."""

    def __init__(self, settings: Settings) -> None:
        self._broker_parameters = build_parameters(settings, "admin")
        self._loop = IOLoop()
        self._connection: Any = None
        self._channel: Any = None
        self._close_error: BaseException | None = None
        self._publish_replies: list[Any] | None = None  # None until the channel is in confirm mode

    def __enter__(self) -> Self:
        self._loop.activate_poller()
        failures = []
        for parameters in self._broker_parameters:
            parameters.heartbeat = _HEARTBEAT_SECONDS
            self._close_error = None
            self._connection = pika.SelectConnection(
                parameters,
                on_open_callback=lambda _: None,
                on_open_error_callback=self._on_closed,
                on_close_callback=self._on_closed,
                custom_ioloop=self._loop,
            )
            try:
                self.wait_until(lambda: self._connection.is_open)
                return self
            except BrokerError:
                reason = format_close_reason(self._close_error)
                failures.append(f"{format_address(parameters)}: {reason}")
        self._close_loop()
        raise BrokerError(f"cannot connect to the broker at {'; '.join(failures)}")

    def __exit__(self, *_: object) -> None:
        if self._connection.is_open:
            self._connection.close()
            self._run_loop_until(lambda: self._connection.is_closed, _CLOSE_TIMEOUT_SECONDS)
        self._close_loop()

    @property
    def server_version(self) -> str:
        return str(self._connection.server_properties.get("version", "unknown"))

    @property
    def username(self) -> str:
        return str(self._connection.params.credentials.username)

    @property
    def channel(self) -> Any:
        """The pika channel. A closed one is replaced, without its consumers and confirm mode."""
        if self._channel is None or not self._channel.is_open:
            if not self._connection.is_open:
                raise self._build_disconnection_error()
            self._close_error = self._publish_replies = None
            self._channel = self._connection.channel(on_open_callback=lambda _: None)
            self._channel.add_on_close_callback(self._on_closed)
            self.wait_until(lambda: self._channel.is_open)
        return self._channel

    def call(self, method: Callable[..., object], *arguments: object, **options: object) -> Any:
        """Call a method of `channel` that takes a `callback`, and return the broker's reply."""
        frames: list[Any] = []
        method(*arguments, **options, callback=frames.append)
        self.wait_until(lambda: frames)
        return frames[0].method

    def declare(self, *declarations: Declaration) -> None:
        """Apply the declarations in order. A new quorum queue is on disk before it is bound."""
        for declaration in declarations:
            if isinstance(declaration, QueueDeclaration) and declaration.is_quorum:
                self._declare_quorum_queue(declaration)
            else:
                self.call(send_declaration, self.channel, declaration)

    def check_exists(self, declaration: ExchangeDeclaration | QueueDeclaration) -> None:
        """Raise `RefusedError` with `NOT_FOUND` unless an exchange or queue has this name."""
        self.call(send_declaration, self.channel, declaration, passive=True)

    def delete_queue(self, queue: str) -> None:
        """Delete `queue` with its messages, if it exists."""
        self.call(self.channel.queue_delete, queue)

    def delete_exchange(self, exchange: str) -> None:
        """Delete `exchange` with its bindings, if it exists."""
        self.call(self.channel.exchange_delete, exchange)

    def get_queue_status(self, queue: str) -> QueueStatus | None:
        """Return None if `queue` does not exist, in which case the broker closes the channel."""
        try:
            reply = self.call(self.channel.queue_declare, queue, passive=True)
        except RefusedError as error:
            if error.code != NOT_FOUND:
                raise
            return None
        return QueueStatus(reply.message_count, reply.consumer_count)

    def count_messages(self, queue: str) -> int:
        """Return the number of ready messages in `queue`, or 0 if it does not exist."""
        return status.message_count if (status := self.get_queue_status(queue)) else 0

    def peek_messages(self, queue: str, limit: int) -> Iterator[Delivery]:
        """Yield up to `limit` of the current messages. Unacknowledged ones are requeued on exit."""
        status = self.get_queue_status(queue)
        if status is None:
            raise BrokerError(f"there is no queue {queue}: start phonoprint serve first")
        replies: list[Delivery | None] = []
        self.channel.add_callback(lambda _: replies.append(None), [Basic.GetEmpty])
        for _ in range(min(limit, status.message_count)):
            self.channel.basic_get(queue, _create_message_callback(replies.append))
            self.wait_until(lambda: replies)
            if (delivery := replies.pop()) is None:
                return
            yield delivery

    def consume(
        self, queue: str, *, prefetch_count: int = 0, auto_ack: bool = False
    ) -> list[Delivery]:
        """Start a consumer, and return the list to which polling appends its deliveries."""
        inbox: list[Delivery] = []
        on_message = _create_message_callback(inbox.append)
        self.call(self.channel.basic_qos, prefetch_count=prefetch_count)
        self.call(self.channel.basic_consume, queue, on_message, auto_ack=auto_ack)
        return inbox

    def ack(self, delivery: Delivery) -> None:
        """Acknowledge one delivery of the current channel."""
        self.channel.basic_ack(delivery.tag)

    def close_channel(self) -> None:
        """End the consumers. The broker requeues their unacknowledged deliveries."""
        self.channel.close()

    def publish(
        self,
        exchange: str,
        routing_key: str,
        body: bytes,
        properties: Properties | None = None,
        *,
        mandatory: bool = False,
        timeout_seconds: float = _REPLY_TIMEOUT_SECONDS,
    ) -> bool:
        """Publish and wait for the confirm. Return False if the message is nacked or returned."""
        channel, replies = self.channel, self._publish_replies
        if replies is None:
            replies = self._publish_replies = []
            self.call(channel.confirm_delivery, lambda frame: replies.append(frame.method))
            channel.add_on_return_callback(lambda _, method, *__: replies.append(method))
        replies.clear()
        channel.basic_publish(exchange, routing_key, body, properties, mandatory)
        # A returned message is also confirmed, after the return.
        self.wait_until(
            lambda: any(not isinstance(reply, Basic.Return) for reply in replies), timeout_seconds
        )
        return all(isinstance(reply, Basic.Ack) for reply in replies)

    def poll_until(self, condition: Callable[[], object], timeout_seconds: float) -> bool:
        """Process I/O until `condition()` is truthy, and return False on timeout."""
        self._run_loop_until(lambda: condition() or self._close_error, timeout_seconds)
        if self._close_error is None or condition():
            return bool(condition())
        if isinstance(self._close_error, pika.exceptions.ChannelClosedByBroker):
            raise RefusedError(self._close_error.reply_code, self._close_error.reply_text)
        raise self._build_disconnection_error()

    def wait_until(
        self, condition: Callable[[], object], timeout_seconds: float = _REPLY_TIMEOUT_SECONDS
    ) -> None:
        """Like `poll_until`, but raise `ReplyTimeoutError` on timeout."""
        if not self.poll_until(condition, timeout_seconds):
            raise ReplyTimeoutError(f"the broker did not reply within {timeout_seconds:g} s")

    def sleep(self, seconds: float) -> None:
        """Process I/O, including heartbeats, for `seconds`."""
        self.poll_until(lambda: False, seconds)

    def _declare_quorum_queue(self, queue: QueueDeclaration) -> None:
        """Declare `queue` and, if it is new, force the broker to write its name to disk.

        RabbitMQ keeps the name of its newest quorum queue in a write cache for up to a second, and
        a crash then loses the queue with its confirmed messages. Declaring another one flushes it.
        """
        is_new = self.get_queue_status(queue.name) is None
        self.call(send_declaration, self.channel, queue)
        if is_new:
            temporary = QueueDeclaration(f"{queue.name}.{secrets.token_hex(4)}", _TEMPORARY_QUORUM)
            self.call(send_declaration, self.channel, temporary)
            self.delete_queue(temporary.name)

    def _run_loop_until(self, condition: Callable[[], object], timeout_seconds: float) -> None:
        deadline = time.monotonic() + timeout_seconds
        timer = self._loop.call_later(timeout_seconds, lambda: None)  # bounds the last poll
        while not condition() and time.monotonic() < deadline:
            self._loop.poll()
            self._loop.process_timeouts()
        self._loop.remove_timeout(timer)

    def _on_closed(self, _: object, error: BaseException) -> None:
        if not isinstance(error, pika.exceptions.ChannelClosedByClient):
            self._close_error = error

    def _build_disconnection_error(self) -> BrokerError:
        return BrokerError(f"lost the broker connection: {format_close_reason(self._close_error)}")

    def _close_loop(self) -> None:
        self._loop.deactivate_poller()
        self._loop.close()


def _create_message_callback(on_delivery: Callable[[Delivery], object]) -> Callable[..., object]:
    """Adapt `on_delivery` to the signature of pika's message callbacks."""
    return lambda _channel, method, properties, body: on_delivery(
        Delivery(body, properties.content_type, time.time(), method, properties)
    )
