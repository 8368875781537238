"""Prints results in a terminal as they are published."""

import logging
import secrets
from collections.abc import Sequence
from typing import get_args

from rich.console import Console
from rich.text import Text

from phonoprint.daemon.amqp.blocking_connection import BlockingConnection
from phonoprint.daemon.amqp.declarations import QueueBinding, QueueDeclaration
from phonoprint.daemon.settings import Settings
from phonoprint.errors import BadInput
from phonoprint.schemas.codec import JSON, RESULTS, encode_message
from phonoprint.schemas.results import Alert, Confidences, Result, Update

log = logging.getLogger(__name__)
_RESULT_TYPES = [result_class.__struct_config__.tag for result_class in get_args(Result)]
_OUTCOME_STYLES = {"accept": "bold green"} | dict.fromkeys(
    ("reject", "replay", "watchlist", "too_many_attempts"), "bold red"
)
_QUEUE_ARGUMENTS = {"x-max-length": 10_000}  # a stalled terminal must not fill the broker
_PREFETCH_COUNT = 500
_POLL_SECONDS = 60


def format_result(result: Result, session_name: str) -> Text:
    """Return one styled line. Text from callers is never interpreted as markup or escapes."""
    line = Text(f"{_replace_unprintable(session_name)}  ")
    if result.dry_run:
        line.append("dry run ", "dim")
    if isinstance(result, Confidences):
        line.append(f"{result.end:6.1f} s ")
        for word in result.words:
            line.append(f" {_replace_unprintable(word.word)}", "" if word.accepted else "yellow")
            line.append(f"({word.confidence:.2f})", "dim")
        return line
    line.append(f"{result.at:6.1f} s  ")
    if isinstance(result, Alert):
        watchlist_name = _replace_unprintable(result.suspect or "")
        return line.append(f"ALERT {result.kind} {watchlist_name}", "bold red")
    outcome = "so far" if isinstance(result, Update) else result.outcome.upper()
    line.append(outcome, _OUTCOME_STYLES.get(outcome.lower(), "dim"))
    claim = _replace_unprintable(result.claim or "no claim")
    line.append(f"  {result.__struct_config__.tag} for {claim}")
    if result.score is not None:
        line.append(f": score {result.score:.2f}, threshold {result.threshold:.2f}")
    return line


def print_results(
    settings: Settings, result_types: Sequence[str], as_json: bool, max_count: int | None
) -> None:
    """Print `max_count` results, or all until interrupted. Raises `BadInput` for unknown types."""
    if unknown_types := set(result_types) - set(_RESULT_TYPES):
        raise BadInput(
            f"unknown result type {min(unknown_types)}; choose from {', '.join(_RESULT_TYPES)}"
        )
    console, names = Console(soft_wrap=True), settings.names
    queue = names.qualify_name(f"client.{secrets.token_hex(8)}")
    with BlockingConnection(settings) as connection:
        connection.declare(QueueDeclaration(queue, _QUEUE_ARGUMENTS, exclusive=True))
        for result_type in result_types:
            connection.declare(QueueBinding(queue, names.results_exchange, f"{result_type}.#"))
        inbox = connection.consume(queue, prefetch_count=_PREFETCH_COUNT)
        log.info("waiting for results")
        printed_count = 0
        while printed_count != max_count:
            if connection.poll_until(lambda: inbox, _POLL_SECONDS):
                delivery = inbox.pop(0)
                result = RESULTS.decode(delivery.body, delivery.content_type)
                if as_json:
                    print(encode_message(result, JSON).decode(), flush=True)
                else:
                    console.print(format_result(result, result.session))
                connection.ack(delivery)
                printed_count += 1


def _replace_unprintable(text: str) -> str:
    return "".join(char if char.isprintable() else "\ufffd" for char in text)
