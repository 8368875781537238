"""Speakers and watchlist entries, with the speech that their voiceprints are computed from."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, delete, func, insert, select, update

from phonoprint.daemon.store import tables
from phonoprint.daemon.store.audit import AuditRecord, AuditRepository
from phonoprint.daemon.store.changes import ChangeRepository
from phonoprint.daemon.store.database import Database
from phonoprint.daemon.store.tables import (
    calls,
    fingerprints,
    head,
    removals,
    session_events,
    speakers,
    voiceprints,
)
from phonoprint.errors import EnrolmentRefused

MAX_WATCHLIST_ENTRIES = 1000
_EXPIRY_BATCH_SIZE = 100


class ConflictError(Exception):
    """A concurrent transaction changed the speaker or executed the request. Read and retry."""


class Speaker(NamedTuple):
    """A stored speaker, opt-out or watchlist entry. Times are Unix times."""

    revision: int
    watchlist: bool
    name: str
    opted_out: bool
    person: str
    created: float
    updated: float
    expires: float | None
    voices_checked: bool
    history_start: float
    locked_until: float | None  # may be in the past
    call_ids: tuple[str, ...]


class Removal(NamedTuple):
    """An account whose speech was deleted at Unix time `time`."""

    revision: int
    name: str
    time: float


class Enrollment(NamedTuple):
    """The speech to store for a speaker. `person` is their name in the training data."""

    person: str
    speech: Mapping[str, bytes]  # `Call.to_bytes()` by call id, in order
    expires: float | None
    voices_checked: bool = True  # otherwise a model checks for several voices before it uses them
    keeps_history: bool = False  # the speech extends the stored enrollment


class SpeakerChange(NamedTuple):
    """The target of a write, its state as last read, and the audit record to commit with it."""

    name: str
    watchlist: bool
    expected: Speaker | None
    audit_record: AuditRecord


def is_unexpired() -> ColumnElement[bool]:
    """Return the SQL condition that a speaker has not expired."""
    return speakers.c.expires.is_(None) | (speakers.c.expires > time.time())


def is_enrolled_account() -> ColumnElement[bool]:
    """Return the SQL condition that excludes watchlist entries, opt-outs and expired speakers."""
    return ~speakers.c.watchlist & ~speakers.c.opted_out & is_unexpired()


def _has_name(name: str, watchlist: bool) -> ColumnElement[bool]:
    return (speakers.c.watchlist == watchlist) & (speakers.c.name == name)


class SpeakerRepository:
    """Reads and writes speakers, with optimistic concurrency control.

    A write raises `ConflictError` if `change.expected` is stale or its audit record is stored.
    """

    def __init__(
        self, database: Database, changes: ChangeRepository, audit: AuditRepository
    ) -> None:
        self._database, self._changes, self._audit = database, changes, audit

    def get_speaker(self, name: str, *, watchlist: bool = False) -> Speaker | None:
        """Return the speaker, or None if `name` is unknown or has expired."""
        return next(iter(self._query_speakers(_has_name(name, watchlist), limit=1)), None)

    def list_speakers(
        self, *, watchlist: bool = False, after: str = "", limit: int = 1000
    ) -> list[Speaker]:
        """Return up to `limit` speakers whose names sort after `after`, in order of name."""
        condition = (speakers.c.watchlist == watchlist) & (speakers.c.name > after)
        return self._query_speakers(condition, limit)

    def count_accounts(self) -> int:
        """Return the number of enrolled accounts."""
        query = select(func.count()).where(is_enrolled_account())
        with self._database.begin_read() as connection:
            return connection.execute(query).scalar_one()

    def get_population_revision(self) -> int:
        """Return the last revision that changed the set of enrolled accounts or their speech."""
        with self._database.begin_read() as connection:
            return int(connection.execute(select(head.c.population_revision)).scalar_one())

    def list_removals(self) -> list[Removal]:
        """Return the accounts that were deleted, opted out, expired or replaced, oldest first."""
        query = select(removals).order_by(removals.c.revision)
        with self._database.begin_read() as connection:
            return [Removal(**row._asdict()) for row in connection.execute(query)]

    def delete_removals(self, through_revision: int) -> None:
        """Delete the removals up to and including `through_revision`, once they are processed."""
        with self._database.begin_write() as connection:
            connection.execute(delete(removals).where(removals.c.revision <= through_revision))

    def get_speech(self, revision: int) -> dict[str, bytes]:
        """Return a speaker's speech by call id. Raises `ConflictError` if `revision` is deleted."""
        query = select(calls).filter_by(revision=revision).order_by(calls.c.position)
        with self._database.begin_read() as connection:
            if speech := {row.call: row.speech for row in connection.execute(query)}:
                return speech
        raise ConflictError

    def save_enrollment(
        self,
        change: SpeakerChange,
        enrollment: Enrollment,
        *,
        model_version: str | None = None,
        voiceprint: bytes | None = None,
    ) -> None:
        """Replace the speaker's data. Raises `EnrolmentRefused` if the watchlist is full."""
        with self._begin_change(change) as (connection, revision):
            _replace_speaker(connection, revision, change, enrollment)
            count = select(func.count()).where(speakers.c.watchlist.is_(True), is_unexpired())
            if change.watchlist and connection.execute(count).scalar_one() > MAX_WATCHLIST_ENTRIES:
                message = f"the watchlist has reached its limit of {MAX_WATCHLIST_ENTRIES} entries"
                raise EnrolmentRefused("watchlist_full", message)
            rows = [
                {"revision": revision, "position": position, "call": call_id, "speech": speech}
                for position, (call_id, speech) in enumerate(enrollment.speech.items())
            ]
            connection.execute(insert(calls), rows)
            if voiceprint is not None:
                row = {"revision": revision, "model": model_version, "voiceprint": voiceprint}
                connection.execute(insert(voiceprints), row)

    def save_opt_out(self, change: SpeakerChange) -> None:
        """Delete the speaker's speech, voiceprints and history, and store the name as opted out."""
        with self._begin_change(change) as (connection, revision):
            _replace_speaker(connection, revision, change, enrollment=None)

    def delete_speaker(self, change: SpeakerChange) -> None:
        """Delete the speaker with their speech, voiceprints and history, or their opt-out."""
        with self._begin_change(change) as (connection, revision):
            _remove_speaker(connection, revision, change.name, change.watchlist)

    def unlock_account(self, change: SpeakerChange) -> None:
        """End the account's lockout, and stop counting its earlier failures."""
        with self._begin_change(change) as (connection, _):
            statement = update(speakers).where(_has_name(change.name, watchlist=False))
            connection.execute(statement.values(locked_until=None))
            # The rows stay, so that a redelivered failure is not counted again.
            statement = update(session_events).filter_by(speaker=change.name)
            connection.execute(statement.values(is_failure=False))

    def set_expiry(self, change: SpeakerChange, expires: float | None) -> None:
        """Set the Unix time at which the speaker expires; None means never."""
        with self._begin_change(change) as (connection, _):
            statement = update(speakers).where(_has_name(change.name, change.watchlist))
            connection.execute(statement.values(expires=expires, updated=time.time()))

    def delete_expired_speakers(self) -> int:
        """Delete one batch of expired speakers, and return its size."""
        query = select(speakers).where(speakers.c.expires <= time.time())
        with self._database.begin_read() as connection:
            rows = connection.execute(query.limit(_EXPIRY_BATCH_SIZE)).all()
        for row in rows:
            with self._changes.begin_change() as (connection, revision):
                if connection.execute(query.filter_by(revision=row.revision)).first():
                    self._delete_expired_row(connection, revision, row)
                    self._changes.insert_change(connection, revision, row.name, row.watchlist)
        return len(rows)

    def _query_speakers(self, condition: ColumnElement[bool], limit: int) -> list[Speaker]:
        query = select(speakers).where(condition, is_unexpired()).order_by(speakers.c.name)
        with self._database.begin_read() as connection:
            rows = connection.execute(query.limit(limit)).all()
            call_ids: dict[int, list[str]] = {row.revision: [] for row in rows}
            call_query = select(calls.c.revision, calls.c.call).order_by(calls.c.position)
            for row in connection.execute(call_query.where(calls.c.revision.in_(call_ids))):
                call_ids[row.revision].append(row.call)
        return [Speaker(**row._asdict(), call_ids=tuple(call_ids[row.revision])) for row in rows]

    def _delete_expired_row(self, connection: Connection, revision: int, row: Row[Any]) -> None:
        _remove_speaker(connection, revision, row.name, row.watchlist)
        detail = {"watchlist": row.watchlist}
        record = AuditRecord(kind="expiry", speaker=row.name, outcome="deleted", detail=detail)
        self._audit.insert_records(connection, [record])

    @contextmanager
    def _begin_change(self, change: SpeakerChange) -> Iterator[tuple[Connection, int]]:
        """Check `change` for conflicts, and commit it with its feed entry and audit record."""
        with self._changes.begin_change() as (connection, revision):
            query = select(speakers).where(_has_name(change.name, change.watchlist))
            row, expected = connection.execute(query).first(), change.expected
            if row and row.expires is not None and row.expires <= time.time():
                self._delete_expired_row(connection, revision, row)
                row = None
            actual_version = (row.revision, row.expires) if row else None
            if actual_version != ((expected.revision, expected.expires) if expected else None):
                raise ConflictError
            if connection.scalar(select(tables.audit.c.id).filter_by(id=change.audit_record.id)):
                raise ConflictError
            yield connection, revision
            self._changes.insert_change(connection, revision, change.name, change.watchlist)
            self._audit.insert_records(connection, [change.audit_record])


def _remove_speaker(connection: Connection, revision: int, name: str, watchlist: bool) -> None:
    """Delete the speaker's row, if any. For an account, delete its history and store a removal."""
    statement = delete(speakers).where(_has_name(name, watchlist)).returning(speakers.c.opted_out)
    row = connection.execute(statement).first()
    if row and not (row.opted_out or watchlist):
        for table in (session_events, fingerprints):
            connection.execute(delete(table).filter_by(speaker=name))
        connection.execute(insert(removals).values(revision=revision, name=name, time=time.time()))
        connection.execute(update(head).values(population_revision=revision))


def _replace_speaker(
    connection: Connection, revision: int, change: SpeakerChange, enrollment: Enrollment | None
) -> None:
    """Replace the speaker's row; without `enrollment`, the new row is an opt-out."""
    now = time.time()
    history_fields: dict[str, Any] = {"history_start": now}
    if enrollment and enrollment.keeps_history:
        statement = delete(speakers).where(_has_name(change.name, change.watchlist))
        columns = speakers.c["history_start", "locked_until"]
        history_fields = connection.execute(statement.returning(*columns)).one()._asdict()
    else:
        _remove_speaker(connection, revision, change.name, change.watchlist)
    if enrollment and not change.watchlist:
        connection.execute(update(head).values(population_revision=revision))
    row = {
        "revision": revision,
        "watchlist": change.watchlist,
        "name": change.name,
        "opted_out": enrollment is None,
        "person": enrollment.person if enrollment else "",
        "created": change.expected.created if change.expected else now,
        "updated": now,
        "expires": enrollment.expires if enrollment else None,
        "voices_checked": enrollment is None or enrollment.voices_checked,
    }
    connection.execute(insert(speakers), row | history_fields)
