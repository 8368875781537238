"""Sends control requests through the broker, and waits for their replies."""

import secrets
from collections.abc import Sequence
from typing import Self

from phonoprint.daemon.amqp.blocking_connection import NOT_FOUND, BlockingConnection, RefusedError
from phonoprint.daemon.amqp.declarations import QueueBinding, QueueDeclaration
from phonoprint.daemon.amqp.delivery import PERSISTENT, Delivery, Properties
from phonoprint.daemon.settings import Settings, load_settings
from phonoprint.errors import BrokerError
from phonoprint.schemas.codec import MSGPACK
from phonoprint.schemas.control import REPLIES, REQUESTS, Reply, Request


class ControlClient:
    """A context manager for one thread and one short job.

    After a `BrokerError`, send the same request again: its id makes it idempotent.
    """

    def __init__(
        self, broker: str | Sequence[str] | Settings | None = None, *, content_type: str = MSGPACK
    ) -> None:
        settings = broker if isinstance(broker, Settings) else load_settings(broker=broker)
        self._connection = BlockingConnection(settings)
        self._names, self._content_type = settings.names, content_type
        self._queue = self._names.qualify_name(f"reply.{secrets.token_hex(16)}")
        self._inbox: list[Delivery] = []
        self._replies: dict[str, Delivery] = {}  # by correlation id

    def __enter__(self) -> Self:
        connection = self._connection.__enter__()
        try:
            connection.declare(
                QueueDeclaration(self._queue, exclusive=True),
                QueueBinding(self._queue, self._names.replies_exchange, self._queue),
            )
            self._inbox = connection.consume(self._queue, auto_ack=True)
        except BrokerError as error:
            self.__exit__()
            if isinstance(error, RefusedError) and error.code == NOT_FOUND:
                raise BrokerError("the broker has no control exchange: start serve first") from None
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.__exit__()

    def run(self, request: Request, timeout: float = 600.0) -> Reply:
        """Send `request`, and wait up to `timeout` seconds for its reply."""
        return self.reply(self.send(request), timeout)

    def send(self, request: Request) -> str:
        """Publish `request`, wait for the confirm, and return the correlation id for `reply`.

        Raises `BadInput` for an invalid request.
        """
        body = REQUESTS.validate_message(request, self._content_type).body
        correlation_id = secrets.token_hex(8)
        properties = Properties(
            content_type=self._content_type,
            delivery_mode=PERSISTENT,
            reply_to=self._queue,
            correlation_id=correlation_id,
            user_id=self._connection.username,
        )
        if not self._connection.publish(self._names.control_exchange, "", body, properties):
            raise BrokerError("the broker did not accept the request")
        return correlation_id

    def reply(self, ticket: str, timeout: float = 600.0) -> Reply:
        """Wait up to `timeout` seconds for a reply. `ticket` is the correlation id from `send`."""
        if not self._connection.poll_until(lambda: self._has_reply(ticket), timeout):
            raise BrokerError(
                f"no reply within {timeout:g} s. The request is still queued or running: "
                "`phonoprint audit` will show its outcome"
            )
        delivery = self._replies.pop(ticket)
        return REPLIES.decode(delivery.body, delivery.content_type)

    def _has_reply(self, correlation_id: str) -> bool:
        self._replies |= {delivery.properties.correlation_id: delivery for delivery in self._inbox}
        self._inbox.clear()
        return correlation_id in self._replies
