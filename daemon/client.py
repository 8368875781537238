"""The Python client: opens sessions, sends their chunks and receives their results."""

import logging
import secrets
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

from msgspec.structs import replace

from phonoprint.daemon.amqp.blocking_connection import (
    ACCESS_REFUSED,
    BlockingConnection,
    RefusedError,
)
from phonoprint.daemon.amqp.connection import ReconnectingConnection, Subscription
from phonoprint.daemon.amqp.declarations import QUORUM, Declaration, QueueBinding, QueueDeclaration
from phonoprint.daemon.amqp.publisher import Output
from phonoprint.daemon.amqp.topology import count_partitions
from phonoprint.daemon.polling import poll_until
from phonoprint.daemon.result_tracker import ResultTracker, SessionResults
from phonoprint.daemon.settings import Settings, load_settings
from phonoprint.errors import BrokerError
from phonoprint.schemas.codec import INPUTS, MSGPACK, RESULTS, InvalidMessageError
from phonoprint.schemas.messages import Input, Open
from phonoprint.schemas.results import Decision, Result, Summary
from phonoprint.schemas.routing import compute_partition_index
from phonoprint.schemas.writer import SessionWriter

log = logging.getLogger(__name__)
_MAX_UNCONFIRMED = 4000
_PREFETCH_COUNT = 2000
_MIN_HEARTBEAT_SECONDS = 10  # the I/O thread competes with the application for the GIL
_SERVICE_START_TIMEOUT_SECONDS = 15.0
_DELETE_TIMEOUT_SECONDS = 2.0
_DEFAULT_TIMEOUT_SECONDS = 600.0  # longer than the service's default idle timeout
_QUEUE_ARGUMENTS = {**QUORUM, "x-expires": 30 * 60 * 1000}  # milliseconds


class Session(SessionWriter):
    """One caller's side of one call. `Client.open` and `Client.follow` create it."""

    def __init__(
        self,
        open_message: Open,
        send: Callable[[Input], None],
        results: SessionResults,
        wait_for_result: Callable[[float], Result | None],
    ) -> None:
        self._results, self._wait_for_result = results, wait_for_result
        super().__init__(open_message, send)

    @property
    def decision(self) -> Decision | None:
        """The session's decision; after a corrected claim, the latest one received."""
        return self._results.decision

    @property
    def summary(self) -> Summary | None:
        return self._results.summary

    @property
    def finished(self) -> bool:
        """Whether every result has been received."""
        return self._results.is_finished

    def results(self, timeout: float = _DEFAULT_TIMEOUT_SECONDS) -> Iterator[Result]:
        """Yield each result once, until the session is finished, closed or evicted.

        Raises `BrokerError` after `timeout` seconds without a result.
        """
        while (result := self._wait_for_result(timeout)) is not None:
            yield result


class Client:
    """A thread-safe context manager that republishes unconfirmed messages and deduplicates results.

    Results arrive through a dedicated queue, which survives a lost connection.

    Args:
        partitions: The partition count, by default the broker's. With 0, the router hashes.
        on_result: Receives each result in place of `poll` and `Session.results`. It runs on the
            client's I/O thread, so it must not block; it may send messages and close sessions.
        session_timeout_seconds: An unfinished session is evicted after this long with no message
            sent and no result received.
    """

    def __init__(
        self,
        broker: str | Sequence[str] | Settings | None = None,
        *,
        content_type: str = MSGPACK,
        partitions: int | None = None,
        on_result: Callable[[Result], object] | None = None,
        session_timeout_seconds: float = 3600.0,
    ) -> None:
        settings = broker if isinstance(broker, Settings) else load_settings(broker=broker)
        heartbeat_seconds = max(settings.heartbeat_seconds, _MIN_HEARTBEAT_SECONDS)
        self.route = secrets.token_hex(8)
        self._settings = replace(settings, heartbeat_seconds=heartbeat_seconds)
        self._names = settings.names
        self._content_type, self._partition_count = content_type, partitions
        self._on_result = on_result
        self._queue = self._names.qualify_name(f"client.{self.route}")
        self._connection = ReconnectingConnection(self._settings, "client", self._get_declarations)
        self._thread = threading.Thread(target=self._connection.run, args=(self,), daemon=True)
        self._subscription: Subscription
        self._condition = threading.Condition()  # guards the attributes below
        self._tracker = ResultTracker(session_timeout_seconds, buffer_results=on_result is None)
        self._unconfirmed: dict[int, Output] = {}  # by sequence number; includes unpublished ones
        self._accepted_count = self._published_count = 0

    def __enter__(self) -> Self:
        with BlockingConnection(self._settings) as connection:
            if self._partition_count is None:
                self._partition_count = self._discover_partition_count(connection)
            connection.declare(*self._get_declarations())
        self._thread.start()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None:
                self.flush()
        finally:
            self._connection.call_soon(self._delete_queue_and_stop)
            self._thread.join()

    def open(
        self,
        *,
        streams: Sequence[str] = (),
        claim: str | None = None,
        session: str | None = None,
        **options: Any,
    ) -> Session:
        """Open a session. `options` are the other fields of `Open`, such as `words=True`."""
        session_id = session or uuid.uuid4().hex
        return self.follow(Open(session=session_id, claim=claim, streams=tuple(streams), **options))

    def follow(self, open_message: Open) -> Session:
        """Send `open_message` with this client's `route`, and track the session's results.

        Raises `BadInput` if the message is invalid or the session is already open.
        """
        session_id = open_message.session
        with self._condition:
            results = self._tracker.open_session(session_id)
        wait = partial(self._wait_for_result, session_id, results)
        try:
            return Session(replace(open_message, route=self.route), self.send, results, wait)
        except BaseException:
            self.close_session(session_id)
            raise

    def close_session(self, session_id: str) -> None:
        """Stop tracking a session, and discard its unread and future results.

        This sends nothing: call `Session.end` first, or the service waits for its idle timeout.
        """
        with self._condition:
            self._tracker.close_session(session_id)
            self._condition.notify_all()

    def send(self, message: Input) -> None:
        """Queue `message` for publishing; block while too many messages are unconfirmed.

        Raises `BadInput` for an invalid message.
        """
        body = INPUTS.validate_message(message, self._content_type).body
        exchange, routing_key = self._names.input_exchange, ""
        if self._partition_count:
            exchange = self._names.partitions_exchange
            routing_key = str(compute_partition_index(message.session, self._partition_count))
        # The I/O thread, which runs `on_result`, cannot wait for confirms that it has to read.
        is_full = len(self._unconfirmed) >= _MAX_UNCONFIRMED
        if is_full and threading.current_thread() is not self._thread:
            self.wait(lambda: len(self._unconfirmed) < _MAX_UNCONFIRMED // 2)
        output = Output(exchange, routing_key, body, self._content_type)
        with self._condition:
            self._tracker.record_activity(message.session)
            is_first_pending = self._accepted_count == self._published_count
            self._unconfirmed[self._accepted_count] = output
            self._accepted_count += 1
        if is_first_pending:
            self._connection.call_soon(lambda: None)  # forces an iteration

    def flush(self, timeout: float = _DEFAULT_TIMEOUT_SECONDS) -> None:
        """Wait up to `timeout` seconds until the broker has confirmed every message."""
        self.wait(lambda: not self._unconfirmed, timeout)

    def poll(self, timeout: float = 0.0) -> list[Result]:
        """Return the unread results of all sessions, waiting up to `timeout` seconds for one."""
        with self._condition:
            self._condition.wait_for(lambda: self._tracker.has_unread_results, timeout)
            return self._tracker.take_all_results()

    def wait(self, done: Callable[[], object], timeout: float = _DEFAULT_TIMEOUT_SECONDS) -> None:
        """Wait until `done()` is truthy. Raises `BrokerError` after `timeout` seconds."""
        with self._condition:
            if not self._condition.wait_for(done, timeout):
                reason = self._connection.failure_reason or "is phonoprint serve running?"
                raise BrokerError(f"timed out after {timeout:g} s: {reason}")

    def on_connected(self) -> None:
        """Subscribe, and republish what the previous connection left unconfirmed."""
        self._subscription = self._connection.subscribe(self._queue, _PREFETCH_COUNT)
        with self._condition:
            numbers = [number for number in self._unconfirmed if number < self._published_count]
        self._publish_messages(numbers)

    def on_disconnected(self) -> None:
        """Do nothing: unconfirmed messages are retained for `on_connected`."""

    def run_iteration(self) -> bool:
        """Publish the queued messages and process the received results."""
        with self._condition:
            numbers = range(self._published_count, self._accepted_count)
            self._published_count = self._accepted_count
        self._publish_messages(numbers)
        deliveries = self._subscription.take_deliveries()
        for delivery in deliveries:
            try:
                self._handle_result(RESULTS.decode(delivery.body, delivery.content_type))
            except InvalidMessageError as error:
                log.warning("ignored a result that this client cannot decode: %s", error)
        with self._condition:
            evicted_ids = self._tracker.evict_idle_sessions()
            self._condition.notify_all()
        for session_id in evicted_ids:
            log.warning("evicted session %r after session_timeout_seconds", session_id)
        if deliveries:
            self._subscription.ack(deliveries[-1].tag)
        return False

    def _handle_result(self, result: Result) -> None:
        with self._condition:
            is_new = self._tracker.add_result(result)
        if is_new and self._on_result:
            try:
                self._on_result(result)
            except Exception:  # it would end the I/O thread, and with it every session
                log.exception("on_result failed for result %r", result.id)

    def _wait_for_result(
        self, session_id: str, results: SessionResults, timeout: float
    ) -> Result | None:
        tracker = self._tracker
        with self._condition:
            self.wait(lambda: results.unread or not tracker.is_open(session_id, results), timeout)
            return tracker.take_next_result(results)

    def _publish_messages(self, sequence_numbers: Sequence[int]) -> None:
        for number in sequence_numbers:
            output, on_confirm = self._unconfirmed[number], partial(self._mark_confirmed, number)
            properties = output.build_properties()
            self._connection.publish(
                output.exchange, output.routing_key, output.body, properties, on_confirm
            )

    def _mark_confirmed(self, sequence_number: int) -> None:
        with self._condition:
            self._unconfirmed.pop(sequence_number, None)

    def _get_declarations(self) -> list[Declaration]:
        return [
            QueueDeclaration(self._queue, _QUEUE_ARGUMENTS),
            QueueBinding(self._queue, self._names.results_exchange, f"*.*.{self.route}"),
        ]

    def _discover_partition_count(self, connection: BlockingConnection) -> int:
        """Wait for a service that is starting. Return 0 if the account may not inspect queues."""
        get_count = partial(count_partitions, connection, self._names)
        try:
            count = poll_until(get_count, _SERVICE_START_TIMEOUT_SECONDS, interval_seconds=0.25)
        except RefusedError as error:
            if error.code != ACCESS_REFUSED:
                raise
            return 0
        if not count:
            raise BrokerError("the broker has no phonoprint queues: start phonoprint serve")
        return count

    def _delete_queue_and_stop(self) -> None:
        connection = self._connection
        if connection.is_ready:
            self._subscription.close()
            connection.call_later(_DELETE_TIMEOUT_SECONDS, connection.stop)
            connection.delete_queue(self._queue, on_deleted=connection.stop)
        else:
            connection.stop()
