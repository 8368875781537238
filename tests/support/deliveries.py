"""Builds deliveries without a broker."""

from pika.spec import Basic

from phonoprint.daemon.amqp.delivery import Delivery, Properties
from phonoprint.schemas.codec import MSGPACK


def create_delivery(
    body, content_type=MSGPACK, *, tag=1, exchange="", routing_key="", received_at=0.0, **properties
):
    """Return a `Delivery`. `properties` are further AMQP properties, such as `headers`."""
    return Delivery(
        body=body,
        content_type=content_type,
        received_at=received_at,
        method=Basic.Deliver(delivery_tag=tag, exchange=exchange, routing_key=routing_key),
        properties=Properties(content_type=content_type, **properties),
    )
