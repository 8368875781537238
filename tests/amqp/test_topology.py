"""The queue list and the declarations describe the same deployment."""

import pytest
from msgspec.structs import replace

from phonoprint.daemon.amqp import topology
from phonoprint.daemon.amqp.declarations import QueueDeclaration
from phonoprint.daemon.settings import Settings
from phonoprint.errors import BadInput


@pytest.mark.parametrize(
    "settings", [Settings(), Settings(partitions=9, result_queues=("alerts",), namespace="other")]
)
def test_the_listed_queues_are_the_declared_queues(settings):
    declarations = topology.build_declarations(settings)
    declared = [item.name for item in declarations if isinstance(item, QueueDeclaration)]
    assert sorted(declared) == sorted(topology.list_queues(settings))


def test_queues_are_listed_by_role():
    assert topology.list_queues(Settings(partitions=2), "phones", "fusion") == {
        "phonoprint.phones.0": "phones",
        "phonoprint.phones.1": "phones",
        "phonoprint.fusion.0": "fusion",
    }


def test_the_broker_refuses_another_partition_count(settings, blocking_connection):
    topology.declare_topology(blocking_connection, settings)
    with pytest.raises(BadInput, match="the broker has 2 partitions, not 3"):
        topology.declare_topology(blocking_connection, replace(settings, partitions=3))
