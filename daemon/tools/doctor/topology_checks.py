"""Checks the deployment's exchanges and queues, their consumers and their backlogs."""

from phonoprint.daemon.amqp.blocking_connection import (
    NOT_FOUND,
    BlockingConnection,
    QueueStatus,
    RefusedError,
)
from phonoprint.daemon.amqp.declarations import ExchangeDeclaration, QueueDeclaration
from phonoprint.daemon.amqp.topology import build_declarations, count_partitions, list_queues
from phonoprint.daemon.settings import Settings
from phonoprint.daemon.tools.doctor.report import Report

_MAX_BACKLOG = 10_000
_START_SERVICE = "start phonoprint serve with these settings"
_MISSING_QUEUE = QueueStatus(message_count=0, consumer_count=0)
_WORKER_SETTING_BY_ROLE = {
    "phones": "phone_workers",
    "fusion": "fusion_workers",
    "router": "routers",
    "control": "control_workers",
    "monitor": "monitor_workers",
    "bridge": "bridge_workers",
}


def check_topology(connection: BlockingConnection, settings: Settings, report: Report) -> None:
    """Compare the broker's topology with `settings`, then check consumers and backlogs."""
    count = count_partitions(connection, settings.names)
    if not count:
        text = f"there are no {settings.namespace}.* queues"
        report.add_failure("topology", text, _START_SERVICE)
    elif count != settings.partitions:
        text = f"the broker has {count} partitions, but the setting is {settings.partitions}"
        remedy = f"set partitions = {count}, or run phonoprint repartition"
        report.add_failure("topology", text, remedy)
    else:
        _check_declarations(connection, settings, report)
        _check_consumers(connection, settings, report)
        _check_output_queues(connection, settings, report)


def _check_declarations(connection: BlockingConnection, settings: Settings, report: Report) -> None:
    initial_count = report.failure_count
    for declaration in build_declarations(settings):
        if isinstance(declaration, ExchangeDeclaration | QueueDeclaration):
            try:
                connection.check_exists(declaration)
                connection.declare(declaration)  # it exists, so this only compares its arguments
            except RefusedError as error:
                remedy = _START_SERVICE
                if error.code != NOT_FOUND:
                    remedy = f"empty and delete {declaration.name}, then {_START_SERVICE}"
                report.add_failure("topology", error.text, remedy)
    if report.failure_count == initial_count:
        text = f"every exchange and queue exists, with {settings.partitions} partitions"
        report.add_success("topology", text)


def _check_consumers(connection: BlockingConnection, settings: Settings, report: Report) -> None:
    initial_count = report.failure_count + report.warning_count
    for role, setting in _WORKER_SETTING_BY_ROLE.items():
        queues = list_queues(settings, role)
        statuses = {queue: connection.get_queue_status(queue) or _MISSING_QUEUE for queue in queues}
        backlog = sum(status.message_count for status in statuses.values())
        if idle_queues := [queue for queue in queues if not statuses[queue].consumer_count]:
            add_finding = report.add_failure if getattr(settings, setting) else report.add_warning
            remedy = f"{_START_SERVICE}, with {setting} of 1 or more on some host"
            add_finding("workers", f"no consumer on {', '.join(idle_queues)}", remedy)
        elif backlog > _MAX_BACKLOG:
            text = f"{backlog} messages are queued in {', '.join(queues)}"
            report.add_warning("workers", text, f"increase {setting}")
    if report.failure_count + report.warning_count == initial_count:
        report.add_success("workers", "every queue has a consumer, and none has a large backlog")


def _check_output_queues(
    connection: BlockingConnection, settings: Settings, report: Report
) -> None:
    if reject_count := connection.count_messages(settings.names.rejects):
        text = f"{reject_count} messages were rejected"
        report.add_warning("rejects", text, "see phonoprint rejects list")
    for queue in list_queues(settings, "results"):
        status = connection.get_queue_status(queue) or _MISSING_QUEUE
        if status.message_count > _MAX_BACKLOG and not status.consumer_count:
            text = f"{queue} has {status.message_count} results and no consumer"
            report.add_warning("results", text, "consume it, or remove it from result_queues")
