"""Polls the broker for queue depths. Workers cannot report them: a queue may have no consumer."""

import logging
import threading
import time

from phonoprint.daemon.amqp.blocking_connection import BlockingConnection
from phonoprint.daemon.amqp.topology import list_queues
from phonoprint.daemon.monitoring.metrics import Metrics
from phonoprint.daemon.monitoring.recorder import SeriesKey
from phonoprint.daemon.settings import Settings
from phonoprint.errors import BrokerError

log = logging.getLogger(__name__)
_POLL_INTERVAL_SECONDS = 5.0


def start_queue_monitor(settings: Settings, metrics: Metrics) -> None:
    """Start a daemon thread that updates the `queue_messages` gauge."""
    threading.Thread(target=_monitor_queues, args=(settings, metrics), daemon=True).start()


def _monitor_queues(settings: Settings, metrics: Metrics) -> None:
    roles_by_queue = list_queues(settings)
    while True:
        try:
            with BlockingConnection(settings) as connection:
                while True:
                    gauges: dict[SeriesKey, float] = {}
                    for queue, role in roles_by_queue.items():
                        if status := connection.get_queue_status(queue):
                            gauges["queue_messages", role, queue] = status.message_count
                    metrics.set_gauges("broker", gauges)
                    connection.sleep(_POLL_INTERVAL_SECONDS)
        except BrokerError as error:
            log.debug("cannot read the queue depths: %s", error)  # the workers log a warning
        metrics.set_gauges("broker", {})
        time.sleep(_POLL_INTERVAL_SECONDS)
