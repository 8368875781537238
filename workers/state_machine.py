"""The interface between a partition's state machine and the runtime that checkpoints it."""

import traceback
from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

import msgspec


class Header(msgspec.Struct, frozen=True):
    """The stored state of a partition, apart from its session rows."""

    format: Literal[1] = 1  # also the format of the session rows
    clock: float = 0.0
    serial: int = 0  # of the most recently created session


class Emitted[T](NamedTuple):
    """One output of a state machine."""

    payload: T
    requires_checkpoint: bool  # publish it only after the next snapshot is stored


class StateMachine[T](ABC):
    """The sessions of one partition, with outputs of type `T`.

    Input is replayed after a crash, so output can normally be published before its state is
    stored. The exception is output that follows a nondeterministic event of its session, such as
    a timeout, which a replay might not repeat.

    The caller must call `flush` between any input and the next `take_snapshot`, and must confirm
    each snapshot before it takes another.
    """

    def __init__(self, header: Header | None) -> None:
        header = header or Header()
        self.clock_seconds, self._serial = header.clock, header.serial
        self._changed_sessions: set[str] = set()
        # Sessions with a nondeterministic event that is in no snapshot, or in an unconfirmed one.
        self._nondeterministic_sessions: set[str] = set()
        self._unconfirmed_sessions: set[str] = set()
        self._outputs: list[tuple[str, T]] = []

    @property
    def header(self) -> Header:
        """The state to store together with a snapshot."""
        return Header(clock=self.clock_seconds, serial=self._serial)

    @property
    @abstractmethod
    def open_session_count(self) -> int:
        """The number of sessions that have not closed."""

    def advance_clock(self, seconds: float) -> None:
        """Advance the clock and apply timeouts. Call it only while the queue has no backlog."""
        self.clock_seconds += seconds
        self._process_timeouts()

    def flush(self) -> list[Emitted[T]]:
        """Process pending input, and return the output since the previous call, in order."""
        self._process_pending()
        outputs, self._outputs = self._outputs, []
        nondeterministic, unconfirmed = self._nondeterministic_sessions, self._unconfirmed_sessions
        # Deferred output waits for the next snapshot, so its session's later output must too.
        nondeterministic.update(
            session_id for session_id, _ in outputs if session_id in unconfirmed
        )
        return [Emitted(payload, session_id in nondeterministic) for session_id, payload in outputs]

    def take_snapshot(self, *, nondeterministic_only: bool = False) -> dict[str, bytes | None]:
        """Return the changed rows by session id, with None for a row to delete.

        `nondeterministic_only` selects only the rows that deferred output depends on.
        """
        session_ids = self._unconfirmed_sessions = self._nondeterministic_sessions
        self._nondeterministic_sessions = set()
        if not nondeterministic_only:
            session_ids = session_ids | self._changed_sessions
        self._changed_sessions -= session_ids
        return {session_id: self._encode_row(session_id) for session_id in session_ids}

    def confirm_snapshot(self) -> None:
        """Record that the latest snapshot is stored."""
        self._unconfirmed_sessions = set()

    def discard_changes(self) -> None:
        """Reset change tracking, for a caller that stores no snapshots."""
        self._changed_sessions.clear()
        self._nondeterministic_sessions.clear()

    @abstractmethod
    def _process_pending(self) -> None:
        """Do the work that is batched until `flush`."""

    @abstractmethod
    def _process_timeouts(self) -> None:
        """Apply the timeouts that have expired at `clock_seconds`."""

    @abstractmethod
    def _encode_row(self, session_id: str) -> bytes | None:
        """Return a session's stored form, or None if it has been evicted."""

    def _mark_nondeterministic(self, session_id: str) -> None:
        self._nondeterministic_sessions.add(session_id)

    def _emit(self, session_id: str, payload: T) -> None:
        self._outputs.append((session_id, payload))


def format_error_location(error: BaseException) -> str:
    """Return an exception's type, file and line, without its text, which may quote a caller."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
