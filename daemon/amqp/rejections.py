"""Builds messages for the rejects queue: the whole body, with the reason and origin as headers."""

from phonoprint.daemon.amqp.delivery import Delivery
from phonoprint.daemon.amqp.publisher import Output
from phonoprint.schemas.codec import MSGPACK
from phonoprint.schemas.routing import BrokerNames

REASON_HEADER, ORIGIN_HEADER, ORIGIN_KEY_HEADER = "reason", "origin", "origin_key"


def reject_body(names: BrokerNames, reason: str, body: bytes) -> Output:
    """Build the rejection of a msgpack input. Requeueing publishes it to the input exchange."""
    headers = {REASON_HEADER: reason, ORIGIN_HEADER: names.input_exchange, ORIGIN_KEY_HEADER: ""}
    return Output(names.rejects, "", body, MSGPACK, headers=headers)


def reject_delivery(names: BrokerNames, reason: str, delivery: Delivery) -> Output:
    """Build the rejection of `delivery`. Requeueing publishes it to its original exchange."""
    routing_key = delivery.routing_key if isinstance(delivery.routing_key, str) else ""
    headers = {
        REASON_HEADER: reason,
        ORIGIN_HEADER: delivery.exchange,
        ORIGIN_KEY_HEADER: routing_key,
    }
    content_type = delivery.content_type
    if content_type and not content_type.isascii():
        content_type = "application/octet-stream"
    return Output(names.rejects, "", delivery.body, content_type, headers=headers)
