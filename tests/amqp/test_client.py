"""`Client` against a real broker. The tests publish the results in place of a daemon."""

import pytest
from msgspec.structs import replace
from support.results import create_decision, create_summary
from support.service import wait_until

from phonoprint.daemon.amqp.declarations import QueueBinding, QueueDeclaration
from phonoprint.daemon.amqp.topology import declare_topology
from phonoprint.daemon.client import Client
from phonoprint.errors import BadInput
from phonoprint.schemas.codec import INPUTS, encode_message
from phonoprint.schemas.messages import End, Open
from phonoprint.schemas.routing import build_result_routing_key


@pytest.fixture(autouse=True)
def _declare_topology(settings, blocking_connection):
    declare_topology(blocking_connection, settings)


@pytest.fixture
def publish_results(settings, blocking_connection):
    def publish(client, *results):
        exchange = settings.names.results_exchange
        for result in results:
            routing_key = build_result_routing_key(result, client.route)
            assert blocking_connection.publish(exchange, routing_key, encode_message(result))

    return publish


@pytest.mark.parametrize(("configured", "expected"), [(2, 10), (60, 60)])
def test_the_heartbeat_is_the_configured_one_but_at_least_10_s(settings, configured, expected):
    with Client(replace(settings, heartbeat_seconds=configured)) as client:
        client.open(streams=["en"])
        client.flush()
        assert client._connection._connection.params.heartbeat == expected


def test_a_session_yields_each_result_once(settings, publish_results):
    decision, summary = create_decision("call"), create_summary("call")
    with Client(settings) as client:
        session = client.open(streams=["en"], session="call")
        publish_results(client, decision, decision, create_decision("unknown"), summary)
        assert list(session.results(30)) == [decision, summary]
        assert (session.decision, session.summary, session.finished) == (decision, summary, True)
        assert client.poll() == []


def test_on_result_replaces_polling_and_may_raise(settings, publish_results, caplog):
    decision, summary, received = create_decision("call"), create_summary("call"), []

    def on_result(result):
        received.append(result)
        raise RuntimeError("a defect in the application")

    with Client(settings, on_result=on_result) as client:
        session = client.open(streams=["en"], session="call")
        publish_results(client, decision, decision, summary)
        assert list(session.results(30)) == []
        assert session.finished
        assert client.poll() == []
    assert received == [decision, summary]
    assert "on_result failed" in caplog.text


def test_on_result_may_send_a_message(settings, publish_results, blocking_connection):
    queue = settings.names.qualify_name("inputs")
    blocking_connection.declare(
        QueueDeclaration(queue, exclusive=True), QueueBinding(queue, settings.names.input_exchange)
    )
    inbox = blocking_connection.consume(queue, auto_ack=True)
    with Client(settings, partitions=0, on_result=lambda _: session.end()) as client:
        session = client.open(streams=["en"], session="call")
        publish_results(client, create_decision("call"))
        blocking_connection.wait_until(lambda: len(inbox) == 2)
    assert [type(INPUTS.decode(delivery.body)) for delivery in inbox] == [Open, End]


def test_a_closed_session_receives_no_results(settings, publish_results):
    with Client(settings) as client:
        closed = client.open(streams=["en"], session="closed")
        client.open(streams=["en"], session="open")
        client.close_session("closed")
        publish_results(client, create_decision("closed"), create_decision("open"))
        assert client.poll(30) == [create_decision("open")]
        assert list(closed.results(30)) == []
        assert not closed.finished


def test_an_unfinished_session_is_evicted_after_the_timeout(settings, caplog):
    with Client(settings, session_timeout_seconds=0.2) as client:
        session = client.open(streams=["en"], session="call")
        assert list(session.results(30)) == []
        assert not session.finished
        wait_until(lambda: "evicted session 'call'" in caplog.text)
        client.open(streams=["en"], session="call")


def test_an_invalid_open_message_does_not_reserve_its_session_id(settings):
    with Client(settings) as client:
        with pytest.raises(BadInput, match="claim"):
            client.open(streams=["en"], session="call", claim="")
        client.open(streams=["en"], session="call")
        with pytest.raises(BadInput, match="already open"):
            client.open(streams=["en"], session="call")
