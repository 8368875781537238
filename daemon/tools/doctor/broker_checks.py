"""Checks each broker's reachability and version, and the account's permissions."""

import re
import secrets
from contextlib import ExitStack

from msgspec.structs import replace

from phonoprint.daemon.amqp.blocking_connection import (
    ACCESS_REFUSED,
    BlockingConnection,
    RefusedError,
    ReplyTimeoutError,
)
from phonoprint.daemon.amqp.declarations import ExchangeDeclaration, QueueBinding, QueueDeclaration
from phonoprint.daemon.settings import Settings
from phonoprint.daemon.tools.doctor.report import Report
from phonoprint.errors import BadInput, BrokerError
from phonoprint.schemas.routing import BrokerNames

_MIN_BROKER_VERSION = (3, 10)
_PUBLISH_TIMEOUT_SECONDS = 5.0


def check_connections(
    settings: Settings, report: Report, stack: ExitStack
) -> BlockingConnection | None:
    """Connect to every broker URL, and return the first connection. `stack` closes them all."""
    first_connection = None
    for url in settings.broker or ("",):
        try:
            connection = stack.enter_context(BlockingConnection(replace(settings, broker=(url,))))
        except (BadInput, BrokerError) as error:
            report.add_failure("broker", str(error), _suggest_connection_remedy(str(error)))
            continue
        version = connection.server_version
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _MIN_BROKER_VERSION:
            report.add_failure("broker", f"RabbitMQ {version} is too old", "use 3.10 or later")
        else:
            report.add_success("broker", f"RabbitMQ {version}")
        first_connection = first_connection or connection
    return first_connection


def _suggest_connection_remedy(error_text: str) -> str:
    if "ACCESS_REFUSED" in error_text:
        return "correct the user and password in the broker URL; guest logs in only from localhost"
    if "NOT_ALLOWED" in error_text:
        return "correct the URL's virtual host (/ is %2F), and give the user permissions in it"
    if "SSL" in error_text or "TLS" in error_text:
        return "check that the port uses TLS, and set tls_ca_file to the broker's CA certificate"
    return "start RabbitMQ, or correct the URL in --broker, PHONOPRINT_BROKER or the settings"


def generate_temporary_name(names: BrokerNames) -> str:
    """Return a unique name in the deployment's namespace, for a queue or an exchange."""
    return names.qualify_name(f"doctor.{secrets.token_hex(4)}")


def check_permissions(connection: BlockingConnection, names: BrokerNames, report: Report) -> bool:
    """Publish through a temporary exchange and queue, and return whether that succeeded."""
    name = generate_temporary_name(names)
    try:
        connection.declare(
            QueueDeclaration(name, exclusive=True),
            ExchangeDeclaration(name, "fanout", auto_delete=True),
            QueueBinding(name, name),
        )
        connection.consume(name, auto_ack=True)
    except RefusedError as error:
        if error.code != ACCESS_REFUSED:
            raise
        permissions = f"configure, write and read on ^{names.namespace}\\."
        remedy = f"give the user {permissions} (set_permissions)"
        report.add_failure("permissions", error.text, remedy)
        return False
    report.add_success("permissions", f"may configure, write and read {names.namespace}.*")
    try:
        for _ in range(2):  # under an alarm, the broker blocks a connection after its first publish
            connection.publish(name, "", b"", timeout_seconds=_PUBLISH_TIMEOUT_SECONDS)
    except ReplyTimeoutError:
        remedy = "free disk or memory on the broker: see rabbitmq-diagnostics alarms"
        report.add_failure("broker", "publishing is blocked", remedy)
        return False
    return True
