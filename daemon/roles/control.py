"""The control worker: answers requests about speakers, and deletes expired rows from the store."""

import logging
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Literal

import msgspec

from phonoprint.daemon.amqp.connection import Subscription
from phonoprint.daemon.amqp.delivery import Delivery
from phonoprint.daemon.amqp.publisher import Output, Publisher
from phonoprint.daemon.amqp.rejections import reject_delivery
from phonoprint.daemon.control.operations import CaptureRequiredError, RequestExecutor
from phonoprint.daemon.runtime.store_errors import STORE_RETRY_SECONDS
from phonoprint.daemon.runtime.worker import Worker, WorkerContext
from phonoprint.daemon.store.retention import RetentionCleaner
from phonoprint.errors import StoreError
from phonoprint.schemas.capture import CAPTURE_CONTENT_TYPE, CAPTURE_REPLIES, CaptureRequest
from phonoprint.schemas.codec import (
    JSON,
    MSGPACK,
    Codec,
    InvalidMessageError,
    encode_message,
    parse_content_type,
)
from phonoprint.schemas.control import REQUESTS, Enrol, Reply
from phonoprint.schemas.routing import compute_partition_index
from phonoprint.workers.state_machine import format_error_location

log = logging.getLogger(__name__)
_PREFETCH_COUNT = 8  # a request can be 16 MiB
_CLEANUP_INTERVAL_SECONDS = 10.0


class _Sender(msgspec.Struct):
    reply_to: str | None = None
    correlation_id: str | None = None
    user: str | None = None  # AMQP's user_id, which the broker checks against the login
    content_type: str = MSGPACK


class _PendingEnrollment(msgspec.Struct):
    """An enrollment from a live call. The capture carries it, so control workers are stateless."""

    version: Literal[1]
    request: Enrol
    sender: _Sender


_PENDING_ENROLLMENTS: Codec[_PendingEnrollment] = Codec(_PendingEnrollment)


class ControlWorker(Worker):
    """Executes requests one at a time, and acknowledges each once its reply is confirmed."""

    poll_interval = 0.0

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        self._publisher = Publisher(context.connection)
        self._subscription: Subscription
        self._is_executing = self._is_cleaning = False
        self._unconfirmed_count = 0
        self._next_cleanup_at = 0.0

    def on_connected(self) -> None:
        queue = self._context.names.control_exchange  # the queue has the exchange's name
        self._subscription = self._context.connection.subscribe(queue, _PREFETCH_COUNT)

    def on_disconnected(self) -> None:
        self._subscription.close()
        self._unconfirmed_count = 0

    def run_iteration(self) -> bool:
        subscription = self._subscription
        if subscription.inbox and not (self._is_executing or self.is_stopping):
            self._is_executing = True
            delivery = subscription.inbox[0]
            self._context.run_in_background(
                partial(self._execute_request, delivery),
                partial(self._on_request_done, subscription, delivery),
            )
        return False

    def run_periodic_tasks(self) -> None:
        if not self._is_cleaning and self._context.clock() >= self._next_cleanup_at:
            self._is_cleaning = True
            # The lambda defers opening the store to the background thread.
            self._context.run_in_background(
                lambda: self._cleaner.delete_expired_rows(), self._on_cleanup_done, "retention"
            )

    @property
    def is_drained(self) -> bool:
        return not (self._is_executing or self._unconfirmed_count)

    @cached_property
    def _executor(self) -> RequestExecutor:
        return RequestExecutor(self._context.store)

    @cached_property
    def _cleaner(self) -> RetentionCleaner:
        return RetentionCleaner(self._context.store, self._context.settings.audit_days)

    def _execute_request(self, delivery: Delivery) -> list[Output]:
        """Return the reply, or a capture request for a phone worker. Runs off the I/O loop."""
        names = self._context.names
        if delivery.exchange == names.internal_exchange:  # only workers can publish to it
            capture_reply = CAPTURE_REPLIES.decode(delivery.body)
            pending = _PENDING_ENROLLMENTS.decode(capture_reply.request)
            reply = self._executor.execute_request(
                pending.request, pending.sender.user, capture_reply
            )
            return self._encode_reply(pending.sender, reply)
        request = REQUESTS.decode(delivery.body, delivery.content_type)
        sender = _read_sender(delivery)
        try:
            return self._encode_reply(sender, self._executor.execute_request(request, sender.user))
        except CaptureRequiredError as error:
            assert isinstance(request, Enrol)
            pending = _PendingEnrollment(version=1, request=request, sender=sender)
            capture_request = CaptureRequest(session=error.session, request=encode_message(pending))
            index = compute_partition_index(error.session, self._context.settings.partitions)
            queue = names.get_partition_queue("phones", index)
            body = encode_message(capture_request)
            return [Output(names.internal_exchange, queue, body, CAPTURE_CONTENT_TYPE)]

    def _on_request_done(
        self, subscription: Subscription, delivery: Delivery, future: Future[list[Output]]
    ) -> None:
        error = future.exception()
        store_error = error if isinstance(error, StoreError) else None
        if not self._context.store_errors.record_result("requests", store_error):
            self._context.connection.call_later(STORE_RETRY_SECONDS, self._finish_request)
            return
        self._finish_request()
        if subscription.is_consuming:  # otherwise it is redelivered, and its id gets the same reply
            del subscription.inbox[0]
            self._context.metrics.increment("messages", "control")
            outputs = self._reject_request(delivery, error) if error else future.result()
            self._publish_then_ack(outputs, subscription, delivery.tag)

    def _finish_request(self) -> None:
        self._is_executing = False

    def _publish_then_ack(
        self, outputs: list[Output], subscription: Subscription, tag: int
    ) -> None:
        """Publish each output after the previous one is confirmed, then acknowledge `tag`."""

        def on_confirm() -> None:
            self._unconfirmed_count -= 1
            self._publish_then_ack(outputs[1:], subscription, tag)

        if outputs:
            self._unconfirmed_count += 1
            self._publisher.send(outputs[0], on_confirm)
        else:
            subscription.ack(tag, multiple=False)

    def _reject_request(self, delivery: Delivery, error: BaseException) -> list[Output]:
        if isinstance(error, InvalidMessageError):
            reply = Reply(id=None, ok=False, outcome="invalid", message=str(error))
        else:  # a redelivery would fail in the same way
            message = f"failed: {format_error_location(error)}"
            reply = Reply(id=None, ok=False, outcome="failed", message=message)
            log.error("a request %s", message)
        self._context.metrics.increment("rejects", "control")
        rejection = reject_delivery(self._context.names, reply.message, delivery)
        return [rejection, *self._encode_reply(_read_sender(delivery), reply)]

    def _encode_reply(self, sender: _Sender, reply: Reply) -> list[Output]:
        """Return the reply message, or no message if the sender has no `reply_to`."""
        if not sender.reply_to:
            return []
        output = Output(
            self._context.names.replies_exchange,
            sender.reply_to,
            encode_message(reply, sender.content_type),
            sender.content_type,
            correlation_id=sender.correlation_id,
            mandatory=False,  # the sender may have disconnected
        )
        return [output]

    def _on_cleanup_done(self, future: Future[bool]) -> None:
        self._is_cleaning = False
        has_succeeded = self._context.store_errors.record_result("retention", future.exception())
        if has_succeeded and not future.result():  # otherwise work remains for the next second
            self._next_cleanup_at = self._context.clock() + _CLEANUP_INTERVAL_SECONDS


def _read_sender(delivery: Delivery) -> _Sender:
    properties = delivery.properties
    # A property that is not valid UTF-8 arrives as bytes.
    reply_to, correlation_id, user = (
        value if isinstance(value, str) else None
        for value in (properties.reply_to, properties.correlation_id, properties.user_id)
    )
    try:
        content_type = parse_content_type(delivery.content_type)
    except InvalidMessageError:
        content_type = JSON
    return _Sender(reply_to, correlation_id, user, content_type)
