"""`Publisher` with a stub connection and an injected clock."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec
import pytest

from phonoprint.daemon.amqp.delivery import PERSISTENT, Properties
from phonoprint.daemon.amqp.publisher import Output, Publisher
from phonoprint.schemas.codec import JSON


class Publication(NamedTuple):
    exchange: str
    routing_key: str
    body: bytes
    properties: Properties
    on_confirm: Callable
    mandatory: bool = True


class DecodedBatch(msgspec.Struct, array_like=True):
    version: int
    received_at: float
    items: list


class StubConnection:
    def __init__(self):
        self.publications, self.timer_delays, self.now = [], [], 100.0

    def publish(self, *arguments):
        self.publications.append(Publication(*arguments))

    def call_later(self, seconds, _callback):
        self.timer_delays.append(seconds)

    def decode_batches(self):
        return [msgspec.msgpack.decode(item.body, type=DecodedBatch) for item in self.publications]


@pytest.fixture
def connection():
    return StubConnection()


@pytest.fixture
def publisher(connection):
    return Publisher(connection, clock=lambda: connection.now)


def create_batched_output(value, queue="fusion", **options):
    return Output("internal", queue, msgspec.msgpack.encode(value), is_batched=True, **options)


def ignore_confirm():
    pass


def test_an_unbatched_output_is_published_immediately_with_its_properties(publisher, connection):
    output = Output("results", "key", b"{}", JSON, "id", "correlation", {"a": "b"}, mandatory=False)
    publisher.send(output, ignore_confirm)
    properties = Properties(
        content_type=JSON,
        delivery_mode=PERSISTENT,
        message_id="id",
        correlation_id="correlation",
        headers={"a": "b"},
    )
    expected = Publication("results", "key", b"{}", properties, ignore_confirm, mandatory=False)
    assert connection.publications == [expected]


def test_each_queue_gets_one_ordered_batch_whose_confirm_reaches_its_outputs(publisher, connection):
    confirmed = []
    for index, queue in enumerate("aba"):
        publisher.send(create_batched_output(index, queue), partial(confirmed.append, index))
    assert connection.publications == []
    publisher.flush()
    assert [item.routing_key for item in connection.publications] == ["a", "b"]
    assert [batch.items for batch in connection.decode_batches()] == [[0, 2], [1]]
    assert confirmed == []
    connection.publications[0].on_confirm()
    assert confirmed == [0, 2]


def test_deferrable_outputs_wait_for_the_deadline_or_an_urgent_output(publisher, connection):
    def send_and_flush(value, *, is_deferrable):
        publisher.send(create_batched_output(value, is_deferrable=is_deferrable), ignore_confirm)
        publisher.flush()

    send_and_flush("first", is_deferrable=True)
    connection.now += 0.1
    send_and_flush("deferred", is_deferrable=True)
    assert connection.timer_delays == [pytest.approx(0.15)]
    assert len(connection.publications) == 1
    connection.now += 0.2
    publisher.flush()
    send_and_flush("deferred again", is_deferrable=True)
    send_and_flush("urgent", is_deferrable=False)
    expected = [["first"], ["deferred"], ["deferred again", "urgent"]]
    assert [batch.items for batch in connection.decode_batches()] == expected


def test_a_batch_has_the_earliest_receive_time_excluding_deferral(publisher, connection):
    publisher.send(create_batched_output(0, is_deferrable=True), ignore_confirm, received_at=50.0)
    connection.now += 0.2
    publisher.send(create_batched_output(1), ignore_confirm, received_at=50.1)
    publisher.send(create_batched_output(2), ignore_confirm, received_at=50.15)
    publisher.flush()
    assert [batch.received_at for batch in connection.decode_batches()] == [50.1]


def test_batches_over_the_size_limit_are_published_without_a_flush(publisher, connection):
    for _ in range(2):
        publisher.send(create_batched_output(bytes(600_000), is_deferrable=True), ignore_confirm)
    assert [len(batch.items) for batch in connection.decode_batches()] == [2]


def test_discarded_outputs_are_never_published(publisher, connection):
    publisher.send(create_batched_output(0), ignore_confirm)
    publisher.discard()
    publisher.flush()
    assert connection.publications == []


def test_an_output_stored_by_release_0_1_decodes():
    fields = ["internal", "fusion", b"body", JSON, None, None, None, True, True, False, True]
    output = msgspec.msgpack.decode(msgspec.msgpack.encode(fields), type=Output)
    assert output == Output(
        "internal", "fusion", b"body", JSON, is_batched=True, is_deferrable=True
    )
