"""The permissions of the RabbitMQ accounts in `deploy/`, on a real broker."""

import json
import os
import secrets
import subprocess
from pathlib import Path

import pytest
from support.broker import run_rabbitmqctl
from support.service import wait_until

from phonoprint.daemon.amqp.blocking_connection import (
    ACCESS_REFUSED,
    BlockingConnection,
    RefusedError,
)
from phonoprint.daemon.amqp.declarations import ExchangeBinding, QueueBinding, QueueDeclaration
from phonoprint.daemon.amqp.delivery import Properties
from phonoprint.daemon.client import Client
from phonoprint.daemon.control_client import ControlClient
from phonoprint.daemon.local.broker import DEBIAN_SERVER_PATH, PrivateBroker
from phonoprint.daemon.settings import load_settings
from phonoprint.daemon.store import Store
from phonoprint.schemas.capture import CAPTURE_CONTENT_TYPE, CaptureRequest
from phonoprint.schemas.codec import encode_message
from phonoprint.schemas.control import Delete, Inspect
from phonoprint.schemas.routing import compute_partition_index
from phonoprint.workers.offline.playback import CallPlayback

DEFINITIONS_SCRIPT = Path(__file__).parents[2] / "deploy/rabbitmq/definitions.sh"
CLIENT_ROLES = "recognizer", "application", "control"
ROLES = "service", *CLIENT_ROLES
NAMESPACE = "accounts"


def run_definitions_script(**variables):
    environment = {"PATH": os.environ["PATH"], "PHONOPRINT_NAMESPACE": NAMESPACE, **variables}
    return subprocess.run([DEFINITIONS_SCRIPT], env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module", params=["4", "3.10"])
def versioned_broker(request, requires_server, require_dependency, tmp_path_factory):
    if request.param == "4":
        yield request.getfixturevalue("broker")
        return
    require_dependency(DEBIAN_SERVER_PATH.exists(), "Debian's rabbitmq-server")
    with PrivateBroker(tmp_path_factory.mktemp("debian"), server_path=DEBIAN_SERVER_PATH) as broker:
        yield broker


@pytest.fixture(scope="module")
def account_settings(versioned_broker, tmp_path_factory):
    """Create the accounts, and return each role's settings."""
    passwords = {role: secrets.token_hex(12) for role in ROLES}
    variables = {f"{role.upper()}_PASSWORD": passwords[role] for role in ROLES}
    variables |= {"BRIDGE_SOURCES": "asr amq.topic", "BRIDGE_RESULTS": "amq.fanout"}
    path = tmp_path_factory.mktemp("accounts") / "definitions.json"
    path.write_text(run_definitions_script(**variables).stdout)
    run_rabbitmqctl(versioned_broker, "import_definitions", str(path))

    def count_accounts():
        return run_rabbitmqctl(versioned_broker, "list_permissions").count(f"{NAMESPACE}-")

    wait_until(lambda: count_accounts() == len(ROLES))
    return {
        role: load_settings(
            broker=f"amqp://{NAMESPACE}-{role}:{password}@127.0.0.1:{versioned_broker.port}/%2F",
            namespace=NAMESPACE,
        )
        for role, password in passwords.items()
    }


@pytest.fixture(scope="module")
def service(create_service, account_settings):
    (broker_url,) = account_settings["service"].broker
    with create_service(broker=broker_url, namespace=NAMESPACE) as service:
        yield service


def assert_refused(function, *arguments, **options):
    with pytest.raises(RefusedError) as error:
        function(*arguments, **options)
    assert error.value.code == ACCESS_REFUSED


def test_the_service_and_the_clients_work_under_their_accounts(service, account_settings, dev):
    trial = next(trial for trial in dev.trials if trial.target)
    playback = CallPlayback(dev.calls[trial.call], step_seconds=5)
    with Client(account_settings["application"]) as client:
        session = client.follow(playback.create_open_message("call", trial.model))
        list(playback.play(session))
        list(session.results(60))
    assert session.decision.outcome == "accept"
    with BlockingConnection(account_settings["application"]) as connection:
        assert list(connection.peek_messages(service.names.qualify_name("decisions"), 1))
    with ControlClient(account_settings["control"]) as client:
        assert client.run(Delete(id="1", speaker=trial.model), 60).outcome == "deleted"
    with Store(service.loaded_settings.store) as store:
        assert store.audit.get_record("request:1").detail["actor"] == f"{NAMESPACE}-control"


@pytest.mark.parametrize("role", CLIENT_ROLES)
def test_an_account_accesses_only_its_exchanges_and_queues(service, account_settings, role):
    names = service.names
    control, internal = names.control_exchange, names.internal_exchange
    input_exchanges = {names.input_exchange, names.partitions_exchange}
    writable_exchanges = {control} if role == "control" else input_exchanges
    exchanges = input_exchanges | {control, internal, names.results_exchange, names.rejects}
    exchanges |= {names.replies_exchange, names.presence_exchange, "", "amq.topic"}
    queues = [control, names.rejects]
    queues += [names.get_partition_queue(worker_role, 0) for worker_role in ("phones", "fusion")]
    if role != "application":
        queues += map(names.qualify_name, ("decisions", "confidences"))
    with BlockingConnection(account_settings[role]) as connection:
        for exchange in exchanges - writable_exchanges:
            assert_refused(connection.publish, exchange, control, b"")
        for queue in queues:
            assert_refused(connection.consume, queue)
            assert_refused(connection.call, connection.channel.queue_purge, queue)
            assert_refused(connection.delete_queue, queue)
            assert_refused(connection.declare, QueueBinding(queue, min(writable_exchanges), "0"))
        for destination in (internal, names.results_exchange, control):
            assert_refused(connection.declare, ExchangeBinding(destination, names.input_exchange))
        for name in map(names.qualify_name, ("client.x", "reply.x")):
            arguments = {"x-dead-letter-exchange": internal}
            assert_refused(connection.declare, QueueDeclaration(name, arguments, exclusive=True))
            arguments = {"alternate-exchange": internal}
            assert_refused(
                connection.call, connection.channel.exchange_declare, name, arguments=arguments
            )


def test_control_messages_on_the_input_exchanges_are_rejected(service, account_settings, dev):
    names, speaker = service.names, list(dev.enroll)[-1]
    delete_body = encode_message(Delete(id="2", speaker=speaker))
    capture_body = encode_message(CaptureRequest(session="s", request=b""))
    messages = (None, delete_body), (None, capture_body), (CAPTURE_CONTENT_TYPE, capture_body)
    headers = {"CC": [names.control_exchange, names.get_partition_queue("fusion", 0)]}
    routes = (
        (names.input_exchange, ""),
        (names.partitions_exchange, str(compute_partition_index("s", 2))),
        (names.partitions_exchange, names.control_exchange),
    )
    with BlockingConnection(account_settings["recognizer"]) as connection:
        for content_type, body in messages:
            properties = Properties(content_type=content_type, headers=headers)
            for exchange, routing_key in routes:
                connection.publish(exchange, routing_key, body, properties)
    with BlockingConnection(account_settings["service"]) as connection:
        wait_until(lambda: connection.count_messages(names.rejects) == len(messages) * len(routes))
    with ControlClient(account_settings["control"]) as client:
        assert client.run(Inspect(id="3", speaker=speaker), 60).ok


def test_the_service_accesses_only_the_exchanges_listed_for_its_bridges(service):
    queue, results = service.names.qualify_name("temporary"), service.names.results_exchange
    with service.create_connection() as connection:
        connection.declare(
            QueueDeclaration(queue, exclusive=True),
            QueueBinding(queue, "amq.topic", "unused"),
            ExchangeBinding("amq.fanout", results, "unused"),
            ExchangeBinding("amq.fanout", results, "unused", unbind=True),
        )
        assert_refused(connection.publish, "amq.topic", "", b"")
        assert_refused(connection.declare, QueueBinding(queue, "amq.fanout"))


def test_no_account_has_a_default_or_a_short_password(tmp_path):
    assert run_definitions_script().returncode == 2
    assert run_definitions_script(SERVICE_PASSWORD="short").returncode == 2
    (tmp_path / "secret").write_text('a "long" $password\r\n')
    output = run_definitions_script(SERVICE_PASSWORD_FILE=str(tmp_path / "secret")).stdout
    assert [user["name"] for user in json.loads(output)["users"]] == [f"{NAMESPACE}-service"]
    assert "$password" not in output
