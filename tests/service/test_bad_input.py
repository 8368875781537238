"""Invalid messages go to the rejects queue with a reason, and affect no other session."""

import json
import struct
from base64 import b64decode

import pika
import psutil
import pytest
from support.messages import create_playback, find_trial
from support.service import wait_until

from phonoprint.daemon.amqp.pika_internals import LazyProperties
from phonoprint.daemon.tools.replay import ReplayCall, replay_calls
from phonoprint.errors import BadInput
from phonoprint.schemas.codec import JSON, encode_message
from phonoprint.schemas.messages import End, Open, PhoneChunk
from phonoprint.schemas.routing import compute_partition_index


@pytest.fixture(scope="module")
def service(create_service):
    with create_service() as running:
        yield running
        assert running.get_metric("restarts_total") == 0
        assert "no broker" not in running.log_path.read_text()


def drain_rejects(service, expected_count):
    with service.create_connection() as connection:
        wait_until(lambda: connection.count_messages(service.names.rejects) >= expected_count)
    return service.drain_queue(service.names.rejects)


def test_malformed_messages_are_rejected_with_their_reason_and_counted(service, dev):
    names, initial_count = service.names, service.get_metric("rejects_total")
    misrouted = encode_message(Open(session="misrouted", streams=()))
    cases = {
        b"\xc1 not msgpack": ("0", None, "malformed"),
        b'{"type": "open", "session": "s", "version": 9}': ("0", JSON, "version"),
        b"[" * 100_000: ("1", JSON, "array"),
        b"": ("0", None, "truncated"),
        b"<xml/>": ("1", "text/xml", "content_type"),
        b"x" * (3 << 20): ("1", None, "the limit is"),
        misrouted: (str(1 - compute_partition_index("misrouted", 2)), None, "belongs to partition"),
        b"{}": ("no such partition", JSON, "session"),
    }
    for body, (routing_key, content_type, _) in cases.items():
        service.publish_message(
            body, names.partitions_exchange, routing_key, content_type=content_type
        )
    trial = find_trial(dev, target=True)
    with service.create_client() as client:
        (session,) = replay_calls(
            client, [ReplayCall(create_playback(dev, trial.call), trial.model)], 0
        )
    assert session.decision.outcome == "accept"
    rejects = drain_rejects(service, len(cases))
    reasons = {message.body: message.properties.headers["reason"] for message in rejects}
    assert reasons.keys() == cases.keys()
    for body, (_, _, expected_reason) in cases.items():
        assert expected_reason in reasons[body]
    wait_until(lambda: service.get_metric("rejects_total") == initial_count + len(cases))


class RawHeaders(pika.BasicProperties):
    """Header fields that pika itself would not write."""

    def __init__(self, field):
        super().__init__()
        self._table = b"\x01h" + field

    def encode(self):
        return [struct.pack(">HI", self.FLAG_HEADERS, len(self._table)), self._table]


def encode_nested_arrays(depth):
    field = b"V"
    for _ in range(depth):
        field = b"A" + struct.pack(">I", len(field)) + field
    return field


@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize(
    "field",
    [b"T" + struct.pack(">Q", 1_800_000_000_000), encode_nested_arrays(200)],
    ids=["time", "nested"],
)
def test_undecodable_headers_are_ignored(service, field, routed):
    with service.create_client() as client, service.create_connection() as connection:
        session = client.open(streams=["en"])
        direct = service.names.partitions_exchange, str(compute_partition_index(session.id, 2))
        body = encode_message(End(session=session.id, phone_chunks={}))
        address = (service.names.input_exchange, "") if routed else direct
        connection.channel.basic_publish(*address, body, RawHeaders(field))
        connection.get_queue_status(service.names.rejects)  # a round trip flushes the publish
        list(session.results(20))
    assert session.summary.ending == "hang_up"


@pytest.mark.parametrize("field", [b"d" + struct.pack(">d", float("nan")), b"?unknown type"])
def test_headers_that_the_broker_does_not_forward_are_ignored_too(field):
    """RabbitMQ 4.2 closes the connection of a producer that sends these to a quorum queue."""
    properties = LazyProperties()
    properties.decode(b"".join(RawHeaders(field).encode()))
    assert (properties.content_type, properties.correlation_id) == (None, None)


def test_rejects_are_listed_without_loss_and_can_be_requeued(service):
    for body in (b"first", b'{"session": "second"}'):
        service.publish_message(body, content_type=JSON)

    def list_rejects(*options):
        return service.run_cli("rejects", "list", *options).stdout.splitlines()

    wait_until(lambda: len(list_rejects()) == 2)
    lines = [json.loads(line) for line in list_rejects("--bodies")]
    assert {b64decode(line["body"]) for line in lines} == {b"first", b'{"session": "second"}'}
    assert {line["session"] for line in lines} == {None, "second"}
    wait_until(lambda: service.get_metric("messages_total", role="router") >= 2)
    initial_count = service.get_metric("rejects_total", role="router")
    assert "requeued 1 " in service.run_cli("rejects", "requeue", "--reason", "malformed").stderr
    wait_until(lambda: service.get_metric("rejects_total", role="router") == initial_count + 1)
    assert len(drain_rejects(service, 2)) == 2


def test_the_client_rejects_an_invalid_chunk_without_using_a_sequence_number(service):
    with service.create_client() as client:
        session = client.open(streams=["en"])
        with pytest.raises(BadInput, match="starts"):
            session.send_phones("en", ["AA"], [-1], [1])
        session.send_phones("en", ["AA"], [0], [1])
        session.end()
        list(session.results(8))
    assert session.summary.incomplete_streams == []


def test_excess_out_of_order_input_is_rejected_within_a_memory_limit(create_service):
    with create_service(partitions=1) as service, service.create_client() as client:
        (worker,) = service.get_worker_processes("phones")
        client.open(streams=[]).end()
        wait_until(lambda: service.get_metric("decisions_total") == 1)
        memory_limit = worker.memory_info().data + (300 << 20)
        worker.rlimit(psutil.RLIMIT_DATA, (memory_limit, memory_limit))
        times = [float(time) for time in range(10_000)]
        columns = {"labels": [f"p{i}" for i in range(10_000)], "starts": times, "ends": times}
        for seq in range(1, 61):  # buffered as objects, these would take a gigabyte
            for session in range(12):
                client.send(
                    PhoneChunk(session=f"excess-{session}", stream="en", seq=seq, **columns)
                )
        wait_until(lambda: service.get_metric("messages_total", role="phones") >= 722, 120)
        session = client.open(streams=[])
        session.end()
        list(session.results(60))
        assert service.get_metric("rejects_total") > 400
        assert service.get_metric("restarts_total") == 0
        assert "too much input waits" in service.run_cli("rejects", "list", "--limit", 1).stdout
