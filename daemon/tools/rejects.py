"""Lists the rejects queue without emptying it, and requeues its messages."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec

from phonoprint.daemon.amqp.blocking_connection import BlockingConnection
from phonoprint.daemon.amqp.delivery import PERSISTENT, Delivery, Properties
from phonoprint.daemon.amqp.rejections import ORIGIN_HEADER, ORIGIN_KEY_HEADER, REASON_HEADER
from phonoprint.errors import BrokerError
from phonoprint.schemas.codec import InvalidMessageError, decode_session_id
from phonoprint.schemas.routing import BrokerNames


class RejectsQueue:
    """A message that is read but not requeued returns to the queue when `connection` closes."""

    def __init__(self, connection: BlockingConnection, names: BrokerNames) -> None:
        self._connection, self._queue = connection, names.rejects

    def read_messages(self, limit: int, reason: str = "") -> Iterator[Delivery]:
        """Read up to `limit` messages, and yield those whose reason contains `reason`."""
        for delivery in self._connection.peek_messages(self._queue, limit):
            if reason in get_header(delivery, REASON_HEADER):
                yield delivery

    def requeue_messages(self, deliveries: Iterable[Delivery]) -> int:
        """Publish each message to its origin, remove it after the confirm, and return the count."""
        count = 0
        for delivery in deliveries:
            exchange = get_header(delivery, ORIGIN_HEADER)
            routing_key = get_header(delivery, ORIGIN_KEY_HEADER)
            headers = (delivery.properties.headers or {}).items()
            properties = Properties(
                content_type=delivery.content_type,
                correlation_id=delivery.properties.correlation_id,
                delivery_mode=PERSISTENT,
                headers={name: value for name, value in headers if not _is_rejection_header(name)},
            )
            if not self._connection.publish(
                exchange, routing_key, delivery.body, properties, mandatory=True
            ):
                raise BrokerError(f"{exchange} did not accept a message, which stays in the queue")
            self._connection.ack(delivery)
            count += 1
        return count


def get_header(delivery: Delivery, name: str) -> str:
    """Return the header `name` as text, or an empty string if it is absent."""
    return str((delivery.properties.headers or {}).get(name, ""))


def format_rejection(delivery: Delivery, include_body: bool) -> str:
    """Return a rejected message's metadata, and optionally its body in Base64, as a JSON line."""
    session_id = None
    with suppress(InvalidMessageError):
        session_id = decode_session_id(delivery.body, delivery.content_type)
    fields = {
        "reason": get_header(delivery, REASON_HEADER),
        "session": session_id,
        "exchange": get_header(delivery, ORIGIN_HEADER),
        "routing_key": get_header(delivery, ORIGIN_KEY_HEADER),
        "content_type": delivery.content_type,
        "bytes": len(delivery.body),
    }
    return msgspec.json.encode(fields | ({"body": delivery.body} if include_body else {})).decode()


def _is_rejection_header(name: str) -> bool:
    """Return whether the rejection or the rejects queue's redelivery added the header."""
    return name in (REASON_HEADER, ORIGIN_HEADER, ORIGIN_KEY_HEADER) or name.startswith("x-deliver")
