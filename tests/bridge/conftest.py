from typing import NamedTuple

import pytest
from bridge.bus import ExternalExchange, build_call_center_config
from support.service import Service

from phonoprint.daemon.amqp.blocking_connection import BlockingConnection
from phonoprint.daemon.settings import Settings


class BridgeDeployment(NamedTuple):
    service: Service
    exchange_name: str


@pytest.fixture(scope="session")
def bridge_deployment(create_service, broker, model, tmp_path_factory):
    """A service with an active and a standby bridge on a call center's exchange."""
    with BlockingConnection(Settings(broker=(broker.url,))) as connection:
        name = ExternalExchange(connection).name
    config = tmp_path_factory.mktemp("bridge") / "bus.toml"
    extra_settings = f'results_exchange = "{name}"\nend_seconds = 0.1'
    config.write_text(build_call_center_config(name, model.inventory.streams, extra_settings))
    with create_service(config=config, bridge_workers=2, checkpoint_seconds=0.5) as service:
        yield BridgeDeployment(service, name)


@pytest.fixture
def bus(bridge_deployment):
    """The exchange of `bridge_deployment`, on a new connection."""
    with bridge_deployment.service.create_connection() as connection:
        yield ExternalExchange(connection, bridge_deployment.exchange_name)
