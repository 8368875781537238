"""Heartbeats, and the partition assignment that follows from them."""

import json

import pytest
from support.runtime import EchoHandler, ManualContext

from phonoprint.daemon.runtime.membership import Membership
from phonoprint.daemon.runtime.partition_assignment import PartitionedWorker


class EchoWorker(PartitionedWorker):
    def create_handler(self, partition_index, header, rows):
        return EchoHandler(self._context, header, rows)


def deliver_heartbeat(context, name, subscribed=(), **fields):
    heartbeat = {"role": "echo", "name": name, "subscribed": list(subscribed)} | fields
    get_heartbeat_subscription(context).deliver(json.dumps(heartbeat).encode())


def get_heartbeat_subscription(context):
    subscriptions = context.connection.subscriptions
    return next(subscriptions[queue] for queue in subscriptions if ".presence." in queue)


def list_subscribed_partitions(context):
    """Return the partitions in the worker's latest heartbeat."""
    heartbeats = [body for body in context.connection.published_bodies if b'"role"' in body]
    return sorted(json.loads(heartbeats[-1])["subscribed"])


def connect(listener):
    listener.build_declarations()
    listener.on_connected()
    return listener


@pytest.fixture
def context():
    return ManualContext(name="b", replica_count=2)


@pytest.fixture
def membership(context):
    return connect(Membership(context, "echo"))


def test_a_heartbeat_has_the_keys_of_the_first_release(context, membership):
    membership.announce_partitions([1], is_stopping=True)
    expected = {"role": "echo", "name": "b", "subscribed": [1], "leaving": True}
    assert json.loads(context.connection.published_bodies[-1]) == expected


def test_a_new_peer_gets_one_reply_and_expires_without_heartbeats(context, membership):
    for is_new in (True, False):
        deliver_heartbeat(context, "a")
        assert membership.receive_heartbeats() == is_new
        assert len(context.connection.published_bodies) == 2
    assert membership.list_members() == ["a", "b"]
    context.clock.advance(3)
    assert membership.list_members() == ["b"]


def test_stopping_peers_other_roles_and_invalid_heartbeats_add_no_member(context, membership):
    deliver_heartbeat(context, "a", leaving=True)
    deliver_heartbeat(context, "b")
    deliver_heartbeat(context, "c", role="other")
    for body in (b"{", b'{"role": "\xff"}'):
        get_heartbeat_subscription(context).deliver(body)
    membership.receive_heartbeats()
    assert membership.list_members() == ["b"]


def test_a_subscription_counts_only_if_announced_after_the_given_time(context, membership):
    deliver_heartbeat(context, "a", [1])
    membership.receive_heartbeats()
    assert membership.is_subscribed("a", 1, after=context.clock() - 1)
    assert not membership.is_subscribed("a", 1, after=context.clock())
    assert not membership.is_subscribed("a", 0)


def test_the_standby_subscribes_only_after_the_owner(context):
    worker = connect(EchoWorker(context, "echo", partition_count=2))
    for peer_partitions, expected_partitions in (([], [1]), ([0], [0, 1])):
        deliver_heartbeat(context, "a", peer_partitions)
        worker.run_iteration()
        worker.run_periodic_tasks()
        assert list_subscribed_partitions(context) == expected_partitions


def test_a_worker_takes_every_partition_once_the_wait_for_replicas_times_out(context):
    worker = connect(EchoWorker(context, "echo", partition_count=2))
    worker.run_periodic_tasks()
    assert (worker.health_error, list_subscribed_partitions(context)) == ("subscribing", [])
    context.clock.advance(5)
    context.connection.fire_timers()
    assert (worker.health_error, list_subscribed_partitions(context)) == ("", [0, 1])
    worker.request_stop()
    worker.run_iteration()
    assert worker.is_drained
