"""A broker that crashes just after creating a queue retains the messages that it confirmed."""

import secrets

import pytest
from support.broker import run_rabbitmqctl
from support.service import Service, wait_until

from phonoprint.daemon.amqp import topology
from phonoprint.daemon.amqp.declarations import QueueDeclaration
from phonoprint.daemon.local.broker import DEBIAN_SERVER_PATH, PrivateBroker
from phonoprint.schemas.codec import JSON, encode_message
from phonoprint.schemas.results import Alert


@pytest.fixture(scope="module", params=["4.x", "Debian's"])
def node(request, rabbitmq_server, require_dependency, tmp_path_factory):
    server_path = rabbitmq_server if request.param == "4.x" else DEBIAN_SERVER_PATH
    require_dependency(server_path.exists(), f"{request.param} rabbitmq-server")
    with PrivateBroker(tmp_path_factory.mktemp("node"), server_path=server_path) as broker:
        yield broker


@pytest.fixture
def stopped_service(node, tmp_path):
    """A service whose queues are declared and whose process is not running."""
    service = Service(tmp_path / "log", broker=node.url, namespace=f"new-{secrets.token_hex(4)}")
    with service.create_connection() as connection:
        topology.declare_topology(connection, service.loaded_settings)
    return service


def read_bodies(service, queue):
    with service.create_connection() as connection:
        wait_until(lambda: connection.get_queue_status(queue).message_count, 10)
    return [message.body for message in service.drain_queue(queue)]


def test_the_last_queue_of_a_new_deployment_survives_a_crash(node, stopped_service):
    names = stopped_service.names
    stopped_service.publish_message(b"confirmed", names.partitions_exchange, "0")
    node.kill()
    node.start()
    assert read_bodies(stopped_service, names.get_partition_queue("phones", 0)) == [b"confirmed"]


def test_the_queue_of_a_new_client_survives_a_crash(node, stopped_service):
    with stopped_service.create_client() as client:
        node.kill()
        node.start()
        client.open(streams=["en"], session="call")
        alert = Alert(
            id="1",
            session="call",
            correlation_id=None,
            model="m",
            kind="watchlist",
            claim=None,
            at=1,
        )
        stopped_service.publish_message(
            encode_message(alert, JSON),
            stopped_service.names.results_exchange,
            f"alert.watchlist.{client.route}",
            content_type=JSON,
        )
        assert client.poll(30) == [alert]


def test_a_queue_that_a_worker_redeclares_survives_a_crash(node, create_service):
    with (
        create_service(broker=node.url, routers=0, control_workers=0) as service,
        service.create_connection() as connection,
    ):
        names = service.names
        connection.delete_queue(names.rejects)
        # The worker rejects this body, and must first redeclare the rejects queue.
        service.publish_message(b"malformed", names.partitions_exchange, "0")
        wait_until(lambda: connection.count_messages(names.rejects))
        node.kill()
    node.start()
    assert set(read_bodies(service, names.rejects)) == {b"malformed"}


def test_no_temporary_queue_remains(node, stopped_service):
    settings = stopped_service.loaded_settings
    queues = run_rabbitmqctl(node, "list_queues", "name", "--no-table-headers").split()
    assert {queue for queue in queues if queue.startswith(settings.namespace)} == {
        declaration.name
        for declaration in topology.build_declarations(settings)
        if isinstance(declaration, QueueDeclaration)
    }
