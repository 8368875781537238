"""`phonoprint doctor` reports each fault, and changes nothing."""

import threading
from contextlib import contextmanager
from itertools import cycle

import pytest
from bridge.bus import (
    ExternalExchange,
    build_call_center_config,
    build_phones_message,
    build_timed_messages,
)
from support.broker import run_rabbitmqctl

from phonoprint.daemon.local.broker import PrivateBroker
from phonoprint.daemon.local.child_process import allocate_port


@contextmanager
def publish_repeatedly(exchange, messages):
    """Publish `messages` in a loop, and yield the growing list of published bodies."""
    stop_event, published_bodies = threading.Event(), []

    def publish_until_stopped():
        for message in cycle(messages):
            exchange.publish_messages(message)
            published_bodies.append(message.body)
            if stop_event.wait(0.01):
                break

    thread = threading.Thread(target=publish_until_stopped)
    thread.start()
    try:
        yield published_bodies
    finally:
        stop_event.set()
        thread.join()


@pytest.fixture
def exchange(bridge_deployment):
    """An exchange that no bridge is bound to."""
    with bridge_deployment.service.create_connection() as connection:
        yield ExternalExchange(connection)


@pytest.fixture
def run_doctor(bridge_deployment, run_cli, tmp_path):
    """Run the command with the deployment's settings and `overrides`, and return its output."""

    def run(*arguments, status=1, config_text=None, **overrides):
        settings = bridge_deployment.service.settings | overrides
        if config_text is not None:
            settings["config"] = tmp_path / "bus.toml"
            settings["config"].write_text(config_text)
        process = run_cli("doctor", "--seconds", 0.7, *arguments, status=status, settings=settings)
        return process.stdout

    return run


def test_a_healthy_deployment_passes_and_other_consumers_lose_nothing(
    run_doctor, exchange, bridge_deployment, dev
):
    bridge_deployment.service.wait_until_ready()
    call, deliveries = next(iter(dev.calls.values())), exchange.subscribe("#")
    customer = "private-customer"  # cannot occur in the report's random hexadecimal names
    messages = [timed.message for timed in build_timed_messages("c", call, customer=customer)]
    with publish_repeatedly(exchange, messages) as published_bodies:
        extra_settings = f'results_exchange = "{exchange.name}"'
        config_text = build_call_center_config(exchange.name, call.streams, extra_settings)
        output = run_doctor("--exchange", exchange.name, config_text=config_text, status=0)
    exchange.connection.wait_until(lambda: len(deliveries) >= len(published_bodies))
    assert [delivery.body for delivery in deliveries] == published_bodies
    for topic in ("broker", "permissions", "topology", "workers", "store", "model"):
        assert f"ok   {topic}:" in output
    assert "phones in 1 calls" in output
    assert "fields: header:customer, header:leg" in output
    assert "formats that find speech in the bodies: ctm" in output
    assert customer not in output


def test_faulty_messages_and_bridge_settings_are_reported(run_doctor, exchange, model):
    stream = model.inventory.streams[0]
    phones_in_milliseconds = [(f"x{index}", 80 * index, 80 * index + 80) for index in range(30)]
    wrong_unit = build_phones_message("c", phones_in_milliseconds, stream)
    missing_header = build_phones_message("d", [("a", 0, 1)], stream)._replace(
        headers={"side\x1b[2J": "caller"}
    )
    unmatched = missing_header._replace(routing_key="other.key")
    config_text = build_call_center_config(
        exchange.name, [stream, "xx"], 'results_exchange = "missing"'
    )
    with publish_repeatedly(exchange, [wrong_unit, missing_header, unmatched]):
        output = run_doctor(config_text=config_text)
    for finding in (
        "the model has no stream xx",
        "no exchange 'missing'",
        "would be rejected: header:leg is missing",
        "fields: header:side\\x1b[2J",
        "no input matches",
        "the times are in the wrong unit",
        "no phones in stream xx",
        "no message claims an identity",
        f"the model's {stream} has no phones x0",
    ):
        assert finding in output


def test_a_missing_broker_store_and_model_are_reported_and_not_created(run_doctor, tmp_path):
    url, store_path = f"amqp://user:hunter2@127.0.0.1:{allocate_port()}", tmp_path / "none.db"
    output = run_doctor(broker=url, store=f"sqlite:///{store_path}", model=tmp_path / "none.npz")
    for finding in ("broker: cannot connect", "store: there is no store", "cannot read the model"):
        assert finding in output
    assert "hunter2" not in output
    assert not store_path.exists()


def test_a_wrong_topology_is_reported(run_doctor):
    output = run_doctor(partitions=3, config_text=build_call_center_config("missing"))
    assert "set partitions = 2" in output
    assert "no exchange 'missing'" in output
    assert "there are no unused.* queues" in run_doctor(namespace="unused", config_text="")


def test_a_wrong_password_and_missing_permissions_are_reported(run_doctor, broker):
    run_rabbitmqctl(broker, "add_user", "reader", "secret")
    run_rabbitmqctl(broker, "set_permissions", "reader", "^$", "^$", ".*")
    urls = [f"amqp://reader:{password}@127.0.0.1:{broker.port}" for password in ("wrong", "secret")]
    output = run_doctor(broker=",".join(urls))
    assert "correct the user and password" in output
    assert "give the user configure, write and read on ^test-" in output


def test_a_resource_alarm_is_reported(run_doctor, rabbitmq_server, tmp_path):
    with PrivateBroker(tmp_path / "broker", server_path=rabbitmq_server) as broker:
        run_rabbitmqctl(broker, "set_vm_memory_high_watermark", "0.000001")
        assert "FAIL broker: publishing is blocked" in run_doctor(broker=broker.url)
