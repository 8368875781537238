"""Exchanges, queues and bindings as values that either kind of connection can declare."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

# RabbitMQ 4 drops a message after 20 deliveries by default, and 3.10 reads -1 as one delivery.
QUORUM: dict[str, Any] = {"x-queue-type": "quorum", "x-delivery-limit": 1_000_000_000}


@dataclass(frozen=True)
class ExchangeDeclaration:
    """An exchange, which is durable unless `auto_delete` is set."""

    name: str
    type: str
    arguments: dict[str, Any] = field(default_factory=dict)
    auto_delete: bool = False


@dataclass(frozen=True)
class QueueDeclaration:
    """A queue, which is durable unless `exclusive` is set."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    exclusive: bool = False

    @property
    def is_quorum(self) -> bool:
        return self.arguments.get("x-queue-type") == "quorum"


@dataclass(frozen=True)
class QueueBinding:
    """A binding from an exchange to a queue. With `unbind`, declaring removes the binding."""

    queue: str
    exchange: str
    routing_key: str = ""
    unbind: bool = False


@dataclass(frozen=True)
class ExchangeBinding:
    """A binding between two exchanges. With `unbind`, declaring removes the binding."""

    destination: str
    source: str
    routing_key: str = ""
    unbind: bool = False


Declaration = ExchangeDeclaration | QueueDeclaration | QueueBinding | ExchangeBinding


def send_declaration(
    channel: Any,
    declaration: Declaration,
    *,
    passive: bool = False,
    callback: Callable[[Any], object] = lambda _: None,
) -> None:
    """Send `declaration` on a pika channel. `passive` only checks that a queue or exchange exists.

    There is always a `callback`, because pika otherwise asks the broker not to reply.
    """
    match declaration:
        case ExchangeDeclaration(name, exchange_type, arguments, auto_delete):
            options = {"durable": not auto_delete, "auto_delete": auto_delete, "passive": passive}
            channel.exchange_declare(
                name, exchange_type, arguments=arguments, callback=callback, **options
            )
        case QueueDeclaration(name, arguments, exclusive):
            options = {"durable": not exclusive, "exclusive": exclusive, "passive": passive}
            channel.queue_declare(name, arguments=arguments, callback=callback, **options)
        case QueueBinding(queue, exchange, routing_key, unbind):
            send = channel.queue_unbind if unbind else channel.queue_bind
            send(queue, exchange, routing_key, callback=callback)
        case ExchangeBinding(destination, source, routing_key, unbind):
            send = channel.exchange_unbind if unbind else channel.exchange_bind
            send(destination, source, routing_key, callback=callback)
