"""Tracks the live workers of a role on all hosts, by heartbeats on a fanout exchange.

Membership only balances load. Safety comes from the single active consumer and the store's fence.
"""

import secrets
from typing import NamedTuple

import msgspec

from phonoprint.daemon.amqp.connection import Subscription
from phonoprint.daemon.amqp.declarations import Declaration, QueueBinding, QueueDeclaration
from phonoprint.daemon.runtime.worker import WorkerContext

_PEER_TIMEOUT_SECONDS = 3.0


class Heartbeat(msgspec.Struct):
    """A worker's announcement of itself and of the partitions that it is subscribed to."""

    role: str
    name: str
    partition_indices: list[int] = msgspec.field(name="subscribed")
    is_stopping: bool = msgspec.field(default=False, name="leaving")


class _Peer(NamedTuple):
    heartbeat: Heartbeat
    received_at: float


class Membership:
    """One worker's view of the workers of its role."""

    def __init__(self, context: WorkerContext, role: str) -> None:
        self._context = context
        self._heartbeat = Heartbeat(role=role, name=context.name, partition_indices=[])
        self._peers: dict[str, _Peer] = {}
        self._queue = ""
        self._subscription: Subscription

    def build_declarations(self) -> list[Declaration]:
        """Return a newly named exclusive queue for heartbeats, and its binding."""
        exchange = self._context.names.presence_exchange
        self._queue = f"{exchange}.{secrets.token_hex(8)}"
        return [
            QueueDeclaration(self._queue, {"x-max-length": 10_000}, exclusive=True),
            QueueBinding(self._queue, exchange),
        ]

    def on_connected(self) -> None:
        """Subscribe to heartbeats, and announce this worker."""
        self._subscription = self._context.connection.subscribe(self._queue, 0, auto_ack=True)
        self.announce_partitions([], is_stopping=False)

    def announce_partitions(self, partition_indices: list[int], *, is_stopping: bool) -> None:
        """Publish a heartbeat with the partitions that this worker is subscribed to."""
        self._heartbeat = msgspec.structs.replace(
            self._heartbeat, partition_indices=partition_indices, is_stopping=is_stopping
        )
        self._publish_heartbeat()

    def receive_heartbeats(self) -> bool:
        """Handle the received heartbeats, and return whether a peer has joined."""
        previous_peer_count = len(self._peers)
        for delivery in self._subscription.take_deliveries():
            try:
                heartbeat = msgspec.json.decode(delivery.body, type=Heartbeat)
            except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
                continue
            if heartbeat.role == self._heartbeat.role and heartbeat.name != self._heartbeat.name:
                if heartbeat.name not in self._peers:
                    self._publish_heartbeat()  # a new peer need not wait for the periodic one
                self._peers[heartbeat.name] = _Peer(heartbeat, self._context.clock())
        return len(self._peers) > previous_peer_count

    def list_members(self) -> list[str]:
        """Evict silent peers; return the sorted names of this worker and its running peers."""
        now = self._context.clock()
        self._peers = {
            name: peer
            for name, peer in self._peers.items()
            if now - peer.received_at < _PEER_TIMEOUT_SECONDS
        }
        running = [name for name, peer in self._peers.items() if not peer.heartbeat.is_stopping]
        return sorted([self._heartbeat.name, *running])

    def is_subscribed(self, peer_name: str, partition_index: int, after: float = 0.0) -> bool:
        """Return whether a heartbeat received after clock time `after` lists the partition."""
        peer = self._peers[peer_name]
        return partition_index in peer.heartbeat.partition_indices and peer.received_at > after

    def _publish_heartbeat(self) -> None:
        connection = self._context.connection
        if not connection.is_blocked:
            body = msgspec.json.encode(self._heartbeat)
            connection.publish(self._context.names.presence_exchange, "", body, mandatory=False)
