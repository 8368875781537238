"""The exchanges, queues and bindings of one deployment."""

from collections.abc import Iterator
from typing import get_args

from phonoprint.daemon.amqp.blocking_connection import (
    PRECONDITION_FAILED,
    BlockingConnection,
    RefusedError,
)
from phonoprint.daemon.amqp.declarations import (
    QUORUM,
    Declaration,
    ExchangeBinding,
    ExchangeDeclaration,
    QueueBinding,
    QueueDeclaration,
)
from phonoprint.daemon.settings import Settings
from phonoprint.errors import BadInput
from phonoprint.schemas.routing import RESULT_QUEUES, BrokerNames, compute_fusion_partition_count
from phonoprint.workers.bridge.config import BridgeConfig, ResultType

_SINGLE_ACTIVE_CONSUMER = {**QUORUM, "x-single-active-consumer": True}
# Samples contain speech and are expendable, so the broker keeps few of them, for 10 minutes.
_SAMPLE_QUEUE_LIMITS = {"x-max-length": 1000, "x-overflow": "drop-head", "x-message-ttl": 600_000}


def list_queues(settings: Settings, *roles: str) -> dict[str, str]:
    """Return the role of each durable queue by name, for the given `roles` or for all of them."""
    names, phone_count = settings.names, settings.partitions
    fusion_count = compute_fusion_partition_count(phone_count)
    queues_by_role = {
        "phones": [names.get_partition_queue("phones", index) for index in range(phone_count)],
        "fusion": [names.get_partition_queue("fusion", index) for index in range(fusion_count)],
        "router": [names.qualify_name("router")],
        "control": [names.control_exchange],  # the queue has the name of its exchange
        "monitor": [get_monitor_queue(names)],
        "bridge": [get_bridge_queue(bridge, names) for bridge in settings.bridge],
        "rejects": [names.rejects],
        "results": [names.qualify_name(name) for name in settings.result_queues],
    }
    return {queue: role for role in roles or queues_by_role for queue in queues_by_role[role]}


def get_monitor_queue(names: BrokerNames) -> str:
    """Return the name of the queue of call samples, which is also its routing key."""
    return names.qualify_name("monitor")


def get_alternate_exchange(names: BrokerNames, partition_count: int) -> str:
    """Return the name of the exchange that passes unknown partition keys to the router.

    The name contains `partition_count` and is an argument of the partitions exchange, so the
    broker itself refuses a deployment with another partition count.
    """
    return names.qualify_name(f"strays-of-{partition_count}")


def build_worker_queue(names: BrokerNames, queue: str) -> list[Declaration]:
    """Return a queue with a single active consumer, and its binding to the internal exchange."""
    return [
        QueueDeclaration(queue, _SINGLE_ACTIVE_CONSUMER),
        QueueBinding(queue, names.internal_exchange, queue),
    ]


def build_declarations(settings: Settings) -> Iterator[Declaration]:
    """Yield the deployment's declarations in dependency order, except those of its bridges."""
    names = settings.names
    alternate, control = get_alternate_exchange(names, settings.partitions), names.control_exchange
    yield ExchangeDeclaration(
        names.partitions_exchange, "direct", {"alternate-exchange": alternate}
    )
    for name in (alternate, names.input_exchange, names.rejects, control, names.presence_exchange):
        yield ExchangeDeclaration(name, "fanout")
    yield ExchangeDeclaration(names.internal_exchange, "direct")
    yield ExchangeDeclaration(names.replies_exchange, "direct")
    yield ExchangeDeclaration(names.results_exchange, "topic")
    (router,) = list_queues(settings, "router")
    yield QueueDeclaration(router, QUORUM)
    yield from (QueueBinding(router, names.input_exchange), QueueBinding(router, alternate))
    yield from (QueueDeclaration(names.rejects, QUORUM), QueueBinding(names.rejects, names.rejects))
    yield from (*build_worker_queue(names, control), QueueBinding(control, control))
    monitor = get_monitor_queue(names)
    yield QueueDeclaration(monitor, _SINGLE_ACTIVE_CONSUMER | _SAMPLE_QUEUE_LIMITS)
    yield QueueBinding(monitor, names.internal_exchange, monitor)
    for name, result_type in RESULT_QUEUES.items():
        queue, is_enabled = names.qualify_name(name), name in settings.result_queues
        if is_enabled:
            yield QueueDeclaration(queue, QUORUM)
        yield QueueBinding(queue, names.results_exchange, f"{result_type}.#", unbind=not is_enabled)
    for queue in list_queues(settings, "fusion"):
        yield from build_worker_queue(names, queue)
    # In reverse order, so that all partitions exist once a client sees partition 0.
    for index, queue in reversed(list(enumerate(list_queues(settings, "phones")))):
        yield from build_worker_queue(names, queue)
        yield QueueBinding(queue, names.partitions_exchange, str(index))


def declare_topology(connection: BlockingConnection, settings: Settings) -> None:
    """Apply `build_declarations`. Raises `BadInput` if the broker has another partition count."""
    try:
        connection.declare(*build_declarations(settings))
    except RefusedError as error:
        if error.code == PRECONDITION_FAILED and "alternate-exchange" in error.text:
            raise BadInput(
                f"the broker has {count_partitions(connection, settings.names)} partitions, not "
                f"{settings.partitions}; set partitions to match, or run phonoprint repartition"
            ) from None
        raise


def count_partitions(connection: BlockingConnection, names: BrokerNames) -> int:
    """Return the number of phone partition queues on the broker."""
    count = 0
    while connection.get_queue_status(names.get_partition_queue("phones", count)) is not None:
        count += 1
    return count


def get_bridge_role(bridge: BridgeConfig) -> str:
    """Return the role name of the workers that run `bridge`."""
    return f"bridge.{bridge.route}"


def get_bridge_queue(bridge: BridgeConfig, names: BrokerNames) -> str:
    """Return the name of the queue that `bridge` consumes."""
    return names.get_partition_queue(get_bridge_role(bridge), 0)


def get_binding_keys(bridge: BridgeConfig) -> list[str]:
    """Return the distinct binding keys of the bridge's inputs."""
    return list(dict.fromkeys(config.key or "" for config in bridge.resolve_inputs()))


def build_bridge_queue(bridge: BridgeConfig, names: BrokerNames) -> list[Declaration]:
    """Return the declarations of the bridge's queue that involve no user exchange."""
    return build_worker_queue(names, get_bridge_queue(bridge, names))


def build_bridge_bindings(
    bridge: BridgeConfig, names: BrokerNames
) -> list[QueueBinding | ExchangeBinding]:
    """Return the bindings from and to the user's exchanges, which phonoprint never declares."""
    queue = get_bridge_queue(bridge, names)
    bindings: list[QueueBinding | ExchangeBinding] = [
        QueueBinding(queue, bridge.exchange, key) for key in get_binding_keys(bridge)
    ]
    if destination := bridge.results_exchange:
        for result_type in get_args(ResultType):
            key, unbind = f"{result_type}.*.{bridge.route}", result_type not in bridge.results
            bindings.append(ExchangeBinding(destination, names.results_exchange, key, unbind))
    return bindings
