"""Runs the real command line and the real daemon, for tests and benchmarks."""

import re
import subprocess
from contextlib import suppress
from typing import Any, NamedTuple

import psutil
from prometheus_client.parser import text_string_to_metric_families

from phonoprint.daemon.local.service import CLI_COMMAND, LocalService, build_environment
from phonoprint.daemon.polling import poll_until
lazy from phonoprint.daemon.amqp.blocking_connection import BlockingConnection
lazy from phonoprint.daemon.amqp.delivery import Properties
lazy from phonoprint.daemon.client import Client
lazy from phonoprint.daemon.settings import load_settings


def run_cli(*arguments, status=0, settings=None, **subprocess_options):
    """Run `phonoprint` with `settings` in its environment, and return the completed process.

    Asserts that it exits with `status`, or one of a tuple of them, and prints no traceback.
    """
    process = subprocess.run(
        [*CLI_COMMAND, *map(str, arguments)],
        env=build_environment(settings or {}),
        capture_output=True,
        text=True,
        **subprocess_options,
    )
    assert process.returncode in (status if isinstance(status, tuple) else (status,)), (
        process.stderr
    )
    assert "Traceback" not in process.stderr
    return process


def wait_until(condition, timeout_seconds=30):
    """Return the first true value of `condition()`, or fail after `timeout_seconds`."""
    value = poll_until(condition, timeout_seconds)
    assert value, f"the condition was still {value!r} after {timeout_seconds} s"
    return value


class ReceivedMessage(NamedTuple):
    """A consumed message, with pika's method frame and properties."""

    method: Any
    properties: Any
    body: bytes


class Service(LocalService):
    """A local daemon, with access to its queues, metrics and worker processes."""

    @property
    def loaded_settings(self):
        return load_settings(**self.settings)

    @property
    def names(self):
        return self.loaded_settings.names

    def create_client(self, **options):
        """Return an unconnected Client for the daemon's namespace."""
        return Client(self.loaded_settings, **options)

    def create_connection(self):
        """Return a BlockingConnection to the daemon's broker, for use in a `with` statement."""
        return BlockingConnection(self.loaded_settings)

    def run_cli(self, *arguments, **options):
        """Run a command with the daemon's settings in its environment."""
        return run_cli(*arguments, settings=self.settings, **options)

    def publish_message(self, body, exchange=None, routing_key="", **properties):
        """Publish a raw `body` and wait for the confirm. `exchange` defaults to the router's."""
        exchange = exchange or self.names.input_exchange
        with self.create_connection() as connection:
            connection.publish(exchange, routing_key, body, Properties(**properties))

    def drain_queue(self, queue):
        """Consume the messages that `queue` currently contains, and return them."""
        with self.create_connection() as connection:
            message_count = connection.get_queue_status(queue).message_count
            deliveries = connection.consume(queue, auto_ack=True)
            connection.wait_until(lambda: len(deliveries) >= message_count, 120)
        return [
            ReceivedMessage(delivery.method, delivery.properties, delivery.body)
            for delivery in deliveries
        ]

    def get_metric(self, name, **labels):
        """Return the sum of the series of `phonoprint_<name>` that have `labels`."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get_endpoint("/metrics").text)
            for sample in family.samples
            if sample.name == f"phonoprint_{name}" and labels.items() <= sample.labels.items()
        )

    def get_assigned_queues(self, role):
        """Return the queues of `role` whose state this daemon has loaded."""
        metrics_text = self.get_endpoint("/metrics").text
        return re.findall(rf'open_sessions{{queue="(.*\.{role}\.\d+)"', metrics_text)

    def get_worker_processes(self, role=None):
        """Return the daemon's child processes, or only those of `role`."""
        workers = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                if role is None or child.cmdline()[-1:] == [role]:
                    workers.append(child)
        return workers
