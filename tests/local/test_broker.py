"""The private broker's life cycle and network exposure."""

import socket
import subprocess
import sys
from pathlib import Path

import pika
import pytest
from support.broker import run_rabbitmqctl
from support.service import wait_until

from phonoprint.daemon.amqp.blocking_connection import BlockingConnection
from phonoprint.daemon.amqp.declarations import QUORUM, QueueDeclaration
from phonoprint.daemon.local.broker import PrivateBroker
from phonoprint.daemon.settings import load_settings
from phonoprint.errors import BrokerError

pytestmark = pytest.mark.filterwarnings("ignore:BlockingConnection")

PARENT_SCRIPT = """
import sys
from pathlib import Path
from phonoprint.daemon.local.broker import PrivateBroker
broker = PrivateBroker(Path(sys.argv[1]))
broker.start()
print(broker.port, broker.environment["ERL_EPMD_PORT"], flush=True)
sys.stdin.read()
"""
# In the hexadecimal notation of /proc/net/tcp.
IPV4_LOOPBACK, IPV6_LOOPBACK, LISTEN_STATE = "0100007F", "00000000000000000000000001000000", "0A"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(port))) == 0


def get_listening_addresses(ports):
    """Return the IPv4 and IPv6 addresses on which a socket listens at one of `ports`."""
    addresses = set()
    for table_path in Path("/proc/net").glob("tcp*"):
        for line in table_path.read_text().splitlines()[1:]:
            _, local_endpoint, _, state, *_ = line.split()
            address, port = local_endpoint.split(":")
            if state == LISTEN_STATE and int(port, 16) in ports:
                addresses.add(address)
    return addresses


def test_a_killed_broker_restarts_with_its_data_and_only_on_loopback(requires_server, tmp_path):
    with PrivateBroker(tmp_path / "name with spaces") as broker:
        with BlockingConnection(load_settings(broker=broker.url)) as connection:
            connection.declare(QueueDeclaration("durable", QUORUM))
        channel = pika.BlockingConnection(pika.URLParameters(broker.url)).channel()
        channel.confirm_delivery()
        channel.basic_publish("", "durable", b"hello")
        users = run_rabbitmqctl(broker, "list_users", "--no-table-headers").split()[::2]
        assert users == ["phonoprint"]
        port_variables = ("ERL_EPMD_PORT", "RABBITMQ_DIST_PORT")
        ports = {broker.port, *(int(broker.environment[name]) for name in port_variables)}
        assert get_listening_addresses(ports) - {IPV6_LOOPBACK} == {IPV4_LOOPBACK}
        broker.kill()
        assert not any(map(is_listening, ports))
        broker.start()
        with pika.BlockingConnection(pika.URLParameters(broker.url)) as connection:
            _, _, body = next(connection.channel().consume("durable", inactivity_timeout=30))
            assert body == b"hello"
    assert not any(map(is_listening, ports))


def test_a_broker_exits_when_its_parent_is_killed(requires_server, tmp_path):
    command = [sys.executable, "-c", PARENT_SCRIPT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        ports = parent.stdout.readline().split()
        assert list(map(is_listening, ports)) == [True, True]
        parent.kill()
    wait_until(lambda: not any(map(is_listening, ports)), 10)


def test_a_start_failure_reports_its_cause(rabbitmq_server, tmp_path):
    broker = PrivateBroker(tmp_path, server_path=rabbitmq_server, config="no_such_setting = 1")
    with pytest.raises(BrokerError, match="no_such_setting"):
        broker.start()
    assert not is_listening(broker.environment["ERL_EPMD_PORT"])
