"""Fixtures for tests that use a broker but no daemon."""

import secrets

import pytest

from phonoprint.daemon.amqp.blocking_connection import BlockingConnection
from phonoprint.daemon.settings import Settings


@pytest.fixture
def settings(broker):
    """Settings with the shared broker and an unused namespace."""
    return Settings(broker=(broker.url,), namespace=f"amqp-{secrets.token_hex(4)}", partitions=2)


@pytest.fixture
def blocking_connection(settings):
    with BlockingConnection(settings) as connection:
        yield connection
