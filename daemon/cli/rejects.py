"""`phonoprint rejects`: list and requeue the messages that the service rejected."""

import logging
from typing import Annotated

import typer
from typer import Option

from phonoprint.daemon.cli.options import BrokerOption, ConfigOption
lazy from phonoprint.daemon.amqp.blocking_connection import BlockingConnection
lazy from phonoprint.daemon.settings import load_settings
lazy from phonoprint.daemon.tools.rejects import RejectsQueue, format_rejection

log = logging.getLogger(__name__)
app = typer.Typer(help="List and requeue rejected messages.", rich_markup_mode=None)
LimitOption = Annotated[int, Option(min=1, max=60_000, help="Read at most this many messages.")]
ReasonOption = Annotated[str, Option(help="Only messages whose reason contains this text.")]


@app.command("list")
def list_rejects(
    broker: BrokerOption = None,
    limit: LimitOption = 1000,
    reason: ReasonOption = "",
    bodies: Annotated[bool, Option(help="Add each body in Base64. Bodies contain speech.")] = False,
    config: ConfigOption = None,
) -> None:
    """Print a JSON line per message, and leave them in the queue."""
    settings = load_settings(config, broker=broker)
    with BlockingConnection(settings) as connection:
        for delivery in RejectsQueue(connection, settings.names).read_messages(limit, reason):
            print(format_rejection(delivery, include_body=bodies))


@app.command("requeue")
def requeue_rejects(
    broker: BrokerOption = None,
    limit: LimitOption = 1000,
    reason: ReasonOption = "",
    config: ConfigOption = None,
) -> None:
    """Publish messages again to their original exchange."""
    settings = load_settings(config, broker=broker)
    with BlockingConnection(settings) as connection:
        queue = RejectsQueue(connection, settings.names)
        log.info("requeued %d messages", queue.requeue_messages(queue.read_messages(limit, reason)))
