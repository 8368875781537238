"""Changes the partition count of an idle deployment."""

from msgspec.structs import replace

from phonoprint.daemon.amqp import topology
from phonoprint.daemon.amqp.blocking_connection import BlockingConnection
from phonoprint.daemon.runtime.checkpointer import has_stored_output
from phonoprint.daemon.runtime.clock_probe import PROBE_CONTENT_TYPE
from phonoprint.daemon.settings import Settings
from phonoprint.daemon.store import Store
from phonoprint.errors import BadInput
from phonoprint.workers.phone.state_machine import is_open_row

_PARTITIONED_ROLES = ("phones", "fusion")
_MAX_PROBE_COUNT = 2000


def change_partitions(settings: Settings) -> None:
    """Replace the partition queues with `settings.partitions` new ones.

    Raises `BadInput`, and loses nothing, if a queue has a consumer, a session or a message.
    """
    names = settings.names
    with BlockingConnection(settings) as connection, Store(settings.store) as store:
        old_count = topology.count_partitions(connection, names)
        queues = topology.list_queues(replace(settings, partitions=old_count), *_PARTITIONED_ROLES)
        for queue in queues:
            if (status := connection.get_queue_status(queue)) and status.consumer_count:
                raise BadInput(f"{queue} has a consumer: stop serve on every host first")
        _require_drained(connection, store, queues)
        # Once the exchange is deleted, a running producer gets an error instead of a confirm.
        connection.delete_exchange(names.partitions_exchange)
        connection.delete_exchange(topology.get_alternate_exchange(names, old_count))
        _require_drained(connection, store, queues)
        for role in _PARTITIONED_ROLES:
            store.sessions.reset_partitions(names.qualify_name(f"{role}."))
        for queue in reversed(queues):  # phone partition 0 last, so that a rerun counts the rest
            connection.delete_queue(queue)
        topology.declare_topology(connection, settings)


def _require_drained(connection: BlockingConnection, store: Store, queues: dict[str, str]) -> None:
    for queue, role in queues.items():
        state = store.sessions.acquire_partition(queue)
        has_sessions = role == "phones" and any(map(is_open_row, state.sessions.values()))
        if has_sessions or has_stored_output(state.header) or _has_input(connection, queue):
            raise BadInput(
                f"{queue} still has calls: "
                "stop the producers, and run serve until no session is open"
            )


def _has_input(connection: BlockingConnection, queue: str) -> bool:
    """Return whether `queue` contains anything other than the workers' leftover probes."""
    message_count = connection.count_messages(queue)
    if not 0 < message_count <= _MAX_PROBE_COUNT:
        return message_count > 0
    # A queue with a single active consumer does not support basic.get.
    deliveries = connection.consume(queue, prefetch_count=_MAX_PROBE_COUNT)
    connection.wait_until(lambda: len(deliveries) >= message_count)
    connection.close_channel()
    return any(delivery.content_type != PROBE_CONTENT_TYPE for delivery in deliveries)
