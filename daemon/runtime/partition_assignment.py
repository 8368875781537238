"""Assigns a role's partitions to its live workers: one owner and one standby for each."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import partial

from phonoprint.daemon.amqp.declarations import Declaration
from phonoprint.daemon.amqp.publisher import Publisher
from phonoprint.daemon.runtime.membership import Membership
from phonoprint.daemon.runtime.partition_consumer import ConsumerState, PartitionConsumer
from phonoprint.daemon.runtime.partition_handler import PartitionHandler
from phonoprint.daemon.runtime.worker import Worker, WorkerContext
from phonoprint.workers.state_machine import Header

_PEER_DISCOVERY_SECONDS = 0.15
_REPLICA_TIMEOUT_SECONDS = 5.0
# A heartbeat that arrives this long after a takeover cannot be from the dead owner.
_HANDOVER_DELAY_SECONDS = 1.0


class PartitionedWorker[H: PartitionHandler](Worker):
    """A worker that runs a `PartitionConsumer` for each partition assigned to it."""

    def __init__(self, context: WorkerContext, role: str, partition_count: int) -> None:
        super().__init__(context)
        self._role, self._partition_count = role, partition_count
        self._consumers: dict[int, PartitionConsumer[H]] = {}  # by partition index
        self._overflowed_partitions: set[int] = set()
        self._publisher = Publisher(context.connection, context.clock)
        self._membership = Membership(context, role)
        self._is_balanced = False
        self._connected_at = 0.0

    @abstractmethod
    def create_handler(
        self, partition_index: int, header: Header | None, rows: Mapping[str, bytes]
    ) -> H:
        """Create a partition's handler from its last checkpoint. Runs off the I/O loop."""

    def build_declarations(self) -> list[Declaration]:
        return self._membership.build_declarations()

    def on_connected(self) -> None:
        self._membership.on_connected()
        self._connected_at = self._context.clock()
        self._context.connection.call_later(_PEER_DISCOVERY_SECONDS, self._rebalance_partitions)

    def on_disconnected(self) -> None:
        for consumer in self._consumers.values():
            consumer.discard_state()
        self._consumers.clear()
        self._publisher.discard()  # the next owner produces the same output again
        self._is_balanced = False

    def run_iteration(self) -> bool:
        if self._membership.receive_heartbeats() and not self._is_balanced:
            self._context.connection.call_later(_PEER_DISCOVERY_SECONDS, self._rebalance_partitions)
        # All input first, then all output, so that the code of each phase stays in the CPU cache.
        for consumer in self._consumers.values():
            consumer.consume_input()
        has_more_input = False
        for partition_index, consumer in list(self._consumers.items()):
            has_more_input |= consumer.process_output()
            if consumer.state is ConsumerState.CLOSED:
                del self._consumers[partition_index]
                if consumer.inbox_overflowed:
                    self._overflowed_partitions.add(partition_index)
        self._publisher.flush()
        return has_more_input

    def run_periodic_tasks(self) -> None:
        self._rebalance_partitions()
        for consumer in self._consumers.values():
            consumer.run_periodic_tasks()

    def request_stop(self) -> None:
        super().request_stop()
        for consumer in self._consumers.values():
            consumer.drain()

    @property
    def health_error(self) -> str:
        if not self._is_balanced:
            return "subscribing"
        errors = (consumer.health_error for consumer in self._consumers.values())
        return next(filter(None, errors), "")

    @property
    def is_drained(self) -> bool:
        return not self._consumers

    def _rebalance_partitions(self) -> None:
        context = self._context
        if not context.connection.is_ready:
            return
        members = self._membership.list_members()
        # Starting alone would take every partition, and handing over a backlog is slow.
        is_waiting_for_replicas = (
            not self._is_balanced
            and len(members) < context.replica_count
            and context.clock() - self._connected_at < _REPLICA_TIMEOUT_SECONDS
        )
        if not is_waiting_for_replicas:
            self._is_balanced = True
            if not self.is_stopping:
                for partition_index in range(self._partition_count):
                    self._assign_partition(partition_index, members)
        subscribed = [
            index for index, consumer in self._consumers.items() if consumer.is_subscribed
        ]
        self._membership.announce_partitions(subscribed, is_stopping=self.is_stopping)

    def _assign_partition(self, partition_index: int, members: list[str]) -> None:
        """Subscribe to a partition or give it up, according to this worker's rank in `members`."""
        owner = members[partition_index % len(members)]
        is_owner = owner == self._context.name
        is_standby = members[(partition_index + 1) % len(members)] == self._context.name
        consumer = self._consumers.get(partition_index)
        if consumer is None:
            # RabbitMQ 3.10 activates the first subscriber, so the standby subscribes second.
            if is_owner or (is_standby and self._membership.is_subscribed(owner, partition_index)):
                self._consumers[partition_index] = PartitionConsumer(
                    self._context,
                    self._publisher,
                    self._role,
                    partition_index,
                    partial(self.create_handler, partition_index),
                    reduced_prefetch=partition_index in self._overflowed_partitions,
                )
                self._overflowed_partitions.discard(partition_index)
        elif not is_owner and (consumer.active_since is not None or not is_standby):
            after = (consumer.active_since or 0) + _HANDOVER_DELAY_SECONDS
            if self._membership.is_subscribed(owner, partition_index, after):
                consumer.drain()
