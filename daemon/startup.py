"""The checks and declarations that precede the start of a host's workers."""

import logging

from phonoprint.daemon.amqp import topology
from phonoprint.daemon.amqp.blocking_connection import BlockingConnection
from phonoprint.daemon.roles.bridge import create_parser
from phonoprint.daemon.settings import Settings
from phonoprint.daemon.store import Store
from phonoprint.errors import BadInput
from phonoprint.model import Model

log = logging.getLogger(__name__)


def prepare_deployment(settings: Settings, model: Model) -> None:
    """Validate `settings`, declare the broker's topology, and configure `model` in the store.

    `model` is the one in `settings`, or the built-in one, which is used only if the store has no
    active model. Raise `BadInput`, `BrokerError` or `StoreError`.
    """
    if model.speaker:
        model.speaker.create_sequential_test(settings.false_accept_rate)  # validates the rate
    for bridge in settings.bridge:
        create_parser(bridge)  # validates the bridge's settings
    with BlockingConnection(settings) as connection:
        topology.declare_topology(connection, settings)
        for bridge in settings.bridge:
            connection.declare(*topology.build_bridge_queue(bridge, settings.names))
    with Store(settings.store) as store:
        active_version = store.models.get_active_version()
        if settings.model or active_version is None:
            active_version = store.models.configure_model(model)
        elif settings.rules:
            raise BadInput("--rules modifies a model, so it requires --model")
    if settings.model and active_version != model.version:
        log.warning(
            "model %s was activated after %s, and stays active", active_version, model.version
        )
    log.info("serving model %s", active_version)
