"""A received AMQP message, and message properties."""

from functools import lru_cache
from typing import Any

import msgspec
import pika

Properties = pika.BasicProperties
PERSISTENT = 2  # the `delivery_mode` of a message that the broker writes to disk


class Delivery(msgspec.Struct, gc=False):
    """A message from a queue. Under lazy decoding, only the first three fields are free to read."""

    body: bytes
    content_type: str | None
    received_at: float  # Unix time of the socket read
    method: Any  # pika's Basic.Deliver or Basic.GetOk, or a LazyDeliver
    properties: Any  # Properties or LazyProperties

    @property
    def tag(self) -> int:
        """The delivery tag, which acknowledges this message on its channel."""
        return int(self.method.delivery_tag)

    @property
    def exchange(self) -> str:
        """The exchange that the producer published to, whichever others routed the message."""
        exchange: str = self.method.exchange
        return exchange

    @property
    def routing_key(self) -> str | bytes:
        """The routing key, as bytes if it is not valid UTF-8."""
        routing_key: str | bytes = self.method.routing_key
        return routing_key


@lru_cache(maxsize=16)
def get_persistent_properties(content_type: str | None) -> Properties:
    """Return the shared properties of a persistent message. Do not modify them."""
    return Properties(content_type=content_type, delivery_mode=PERSISTENT)
