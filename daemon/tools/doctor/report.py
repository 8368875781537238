"""Counts and prints the doctor's findings."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from phonoprint.errors import PhonoprintError

_MAX_NAME_LENGTH = 80


class Report:
    """Passes each finding to `write_line` immediately. A `topic` names the checked component."""

    def __init__(self, write_line: Callable[[str], object]) -> None:
        self.failure_count = self.warning_count = 0
        self._write_line = write_line

    def add_success(self, topic: str, text: str) -> None:
        """Report a check that passed."""
        self._write_finding("ok", topic, text)

    def add_warning(self, topic: str, text: str, remedy: str) -> None:
        """Report a problem that does not affect the exit status."""
        self.warning_count += 1
        self._write_finding("warn", topic, text, remedy)

    def add_failure(self, topic: str, text: str, remedy: str) -> None:
        """Report a check that failed."""
        self.failure_count += 1
        self._write_finding("FAIL", topic, text, remedy)

    @contextmanager
    def catch_errors(self, topic: str, remedy: str) -> Iterator[None]:
        """Report a `PhonoprintError` as a failure, so that later checks still run."""
        try:
            yield
        except PhonoprintError as error:
            self.add_failure(topic, str(error), remedy)

    def _write_finding(self, status: str, topic: str, text: str, remedy: str = "") -> None:
        self._write_line(f"{status:<5}{topic}: {_escape_unprintable(text)}")
        if remedy:
            self._write_line(f"     -> {_escape_unprintable(remedy)}")


def format_names(names: Iterable[str], max_count: int = 8) -> str:
    """Return up to `max_count` names, sorted, truncated and separated by commas."""
    sorted_names = sorted(name[:_MAX_NAME_LENGTH] or '""' for name in names)
    return ", ".join(sorted_names[:max_count] + ["..."] * (len(sorted_names) > max_count))


def _escape_unprintable(text: str) -> str:
    """Escape terminal control characters: findings quote untrusted messages."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
