"""`ReconnectingConnection` against a real broker."""

import threading
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial

import pytest
from msgspec.structs import replace
from support.service import wait_until

from phonoprint.daemon.amqp.connection import ReconnectingConnection
from phonoprint.daemon.amqp.declarations import (
    QUORUM,
    ExchangeDeclaration,
    QueueBinding,
    QueueDeclaration,
)
from phonoprint.daemon.local.child_process import allocate_port


class RecordingListener:
    """Records the callbacks, and consumes `queue` without acknowledging if it is given."""

    def __init__(self, connection, queue):
        self.connection, self.queue = connection, queue
        self.events, self.deliveries, self.subscription = [], [], None

    def on_connected(self):
        if self.queue:
            self.subscription = self.connection.subscribe(self.queue, prefetch_count=100)
        self.events.append("connected")

    def on_disconnected(self):
        self.events.append("disconnected")

    def run_iteration(self):
        if self.subscription:
            self.deliveries += self.subscription.take_deliveries()
        return False

    def call_on_loop(self, function, *arguments, **options):
        """Run `function` on the connection's thread, and return its result."""
        future = Future()
        self.connection.call_soon(lambda: future.set_result(function(*arguments, **options)))
        return future.result(timeout=30)

    def wait_for_bodies(self, count):
        wait_until(lambda: len(self.deliveries) >= count)
        return [delivery.body for delivery in self.deliveries]

    def wait_for_reconnection(self):
        wait_until(lambda: self.events == ["connected", "disconnected", "connected"])


@contextmanager
def run_connection(settings, declarations, queue=None):
    """Run a connection in a thread, and yield its listener once it is ready."""
    connection = ReconnectingConnection(settings, "test", lambda: declarations)
    listener = RecordingListener(connection, queue)
    thread = threading.Thread(target=connection.run, args=(listener,), daemon=True)
    thread.start()
    try:
        wait_until(lambda: listener.events)
        yield listener
    finally:
        connection.call_soon(connection.stop)
        thread.join(30)
    assert not thread.is_alive()


@pytest.fixture
def queue(settings):
    return settings.names.qualify_name("queue")


@pytest.fixture
def listener(settings, queue):
    """A connection that creates and consumes a quorum queue."""
    with run_connection(settings, [QueueDeclaration(queue, QUORUM)], queue) as listener:
        wait_until(lambda: listener.subscription.is_consuming)
        yield listener


def publish_bodies(listener, queue, bodies):
    """Publish in one iteration, and return the list that receives each body on its confirm."""
    confirmed = []

    def publish_all():
        for body in bodies:
            listener.connection.publish("", queue, body, on_confirm=partial(confirmed.append, body))

    listener.call_on_loop(publish_all)
    return confirmed


def test_pipelined_messages_are_confirmed_once_and_delivered_in_order(listener, queue):
    bodies = [str(index).encode() for index in range(100)]
    confirmed = publish_bodies(listener, queue, bodies)
    assert listener.wait_for_bodies(100) == bodies
    wait_until(lambda: len(confirmed) >= 100)
    assert sorted(confirmed) == sorted(bodies)


def test_a_reset_redelivers_only_the_unacknowledged_messages(listener, queue):
    publish_bodies(listener, queue, [b"a", b"b", b"c"])
    listener.wait_for_bodies(3)
    listener.call_on_loop(listener.subscription.ack, listener.deliveries[0].tag)
    confirmed = publish_bodies(listener, queue, [b"d"])  # its confirm follows the ack
    wait_until(lambda: confirmed)
    listener.wait_for_bodies(4)
    listener.call_on_loop(listener.connection.reset, "test")
    listener.wait_for_reconnection()
    assert listener.wait_for_bodies(7)[4:] == [b"b", b"c", b"d"]


def test_a_message_published_while_disconnected_is_dropped(listener, queue):
    connection, confirmed = listener.connection, []

    def reset_and_publish():
        connection.reset("test")
        connection.publish("", queue, b"dropped", on_confirm=lambda: confirmed.append(True))
        return connection.is_ready, connection.failure_reason

    assert listener.call_on_loop(reset_and_publish) == (False, "test")
    listener.wait_for_reconnection()
    publish_bodies(listener, queue, [b"sent"])
    assert listener.wait_for_bodies(1) == [b"sent"]
    assert confirmed == []


def test_closing_a_subscription_requeues_its_messages(listener, queue, blocking_connection):
    publish_bodies(listener, queue, [b"a", b"b"])
    listener.wait_for_bodies(2)
    listener.call_on_loop(listener.subscription.close)
    assert not listener.subscription.is_consuming
    inbox = blocking_connection.consume(queue, auto_ack=True)
    blocking_connection.wait_until(lambda: len(inbox) == 2)
    assert [delivery.body for delivery in inbox] == [b"a", b"b"]
    assert listener.events == ["connected"]


def test_a_deleted_queue_is_created_again(listener, queue, blocking_connection):
    blocking_connection.delete_queue(queue)
    listener.wait_for_reconnection()
    assert blocking_connection.publish("", queue, b"a", mandatory=True)
    assert listener.wait_for_bodies(1) == [b"a"]


def test_an_unroutable_mandatory_message_resets_without_a_confirm(listener, queue):
    confirmed = publish_bodies(listener, f"{queue}.missing", [b"a"])
    listener.wait_for_reconnection()
    assert confirmed == []


def test_a_nacked_message_is_published_until_it_is_accepted(settings, queue, blocking_connection):
    arguments = {"x-max-length": 1, "x-overflow": "reject-publish"}
    with run_connection(settings, [QueueDeclaration(queue, arguments)]) as listener:
        confirmed = publish_bodies(listener, queue, [b"a", b"b"])
        wait_until(lambda: confirmed)
        blocking_connection.sleep(0.6)
        assert confirmed == [b"a"]
        inbox = blocking_connection.consume(queue, auto_ack=True)
        blocking_connection.wait_until(lambda: len(inbox) == 2)
        wait_until(lambda: confirmed == [b"a", b"b"])
    assert [delivery.body for delivery in inbox] == [b"a", b"b"]


def test_an_unreachable_broker_url_is_skipped(settings):
    urls = (f"amqp://127.0.0.1:{allocate_port()}", *settings.broker)
    with run_connection(replace(settings, broker=urls), []) as listener:
        assert listener.events == ["connected"]
        assert listener.connection.failure_reason == ""


def test_redeclare_restores_a_binding_without_a_reset(listener, queue, blocking_connection):
    blocking_connection.declare(ExchangeDeclaration(queue, "fanout"))
    assert not blocking_connection.publish(queue, "", b"returned", mandatory=True)
    listener.call_on_loop(listener.connection.redeclare, [QueueBinding(queue, queue)])
    wait_until(lambda: blocking_connection.publish(queue, "", b"routed", mandatory=True))
    assert listener.wait_for_bodies(1) == [b"routed"]
    assert listener.events == ["connected"]
