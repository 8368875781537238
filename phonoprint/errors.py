"""The error hierarchy. The command line prints these errors without a traceback."""

from pathlib import Path


class PhonoprintError(Exception):
    """The base class of expected failures. A command that fails exits with `exit_code`."""

    exit_code = 1


class BadInput(PhonoprintError):
    """Settings, data or a model that cannot be used as requested."""

    exit_code = 2


class BadFile(BadInput):
    """A file that cannot be used. `line` counts from 1, and is None for the file as a whole."""

    def __init__(self, path: Path | str, cause: str, line: int | None = None) -> None:
        super().__init__(path, cause, line)  # so that the error can cross a process pool
        self.path, self.cause, self.line = path, cause, line

    def __str__(self) -> str:
        location = f"{self.path}:{self.line}" if self.line else self.path
        return f"{location}: {self.cause}"


class AdaptationError(BadInput):
    """The customers' speech does not give a model that holds the false-accept rate."""


class EnrolmentRefused(PhonoprintError):
    """A refused enrollment. `outcome` is the control reply's outcome."""

    exit_code = 3

    def __init__(self, outcome: str, message: str) -> None:
        super().__init__(outcome, message)
        self.outcome, self._message = outcome, message

    def __str__(self) -> str:
        return self._message


class BrokerError(PhonoprintError):
    """The broker is unreachable, or refused an operation."""

    exit_code = 4


class StoreError(PhonoprintError):
    """The database is unreachable, or refused an operation."""

    exit_code = 5
