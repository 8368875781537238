"""What earlier sessions leave for later ones: outcomes, alerts, lockouts and fingerprints."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import batched
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, Table, bindparam, delete, select, update

from phonoprint.daemon.store.audit import AuditRecord, AuditRepository
from phonoprint.daemon.store.changes import ChangeRepository
from phonoprint.daemon.store.database import MAX_NAMES_PER_QUERY, Database
from phonoprint.daemon.store.speakers import is_enrolled_account
from phonoprint.daemon.store.tables import fingerprints, session_events, speakers
from phonoprint.schemas import limits
from phonoprint.workers.history import (
    MAX_RECENT_FINGERPRINTS,
    AcceptedCall,
    Attempt,
    HistoryRecord,
    SessionAlert,
    compute_lockout_end,
)
from phonoprint.workers.policy import Policy

FINGERPRINT_RETENTION_SECONDS = 30 * 86_400
MAX_EVENTS_PER_ACCOUNT = 100  # apart from failures, which other events must not evict
_EXPIRY_BATCH_SIZE = 2000


class TimedRecord(NamedTuple):
    """A record, and the Unix time at which the service received the input that caused it."""

    record: HistoryRecord
    received_at: float


class HistoryUpdate(NamedTuple):
    """The records of one checkpoint, and the policy that decides on a lockout."""

    records: Sequence[TimedRecord]
    policy: Policy


class SessionEvent(NamedTuple):
    """A stored decision or alert."""

    kind: str  # decision or alert
    outcome: str  # the decision's outcome, or the alert's kind
    is_failure: bool


def is_locked(locked_until: float | None) -> bool:
    """Return whether a stored lockout, which ends at Unix time `locked_until`, is in force."""
    return locked_until is not None and locked_until > time.time()


class HistoryRepository:
    """Stores the history of enrolled accounts. `SpeakerRepository` deletes it with the account."""

    def __init__(
        self, database: Database, changes: ChangeRepository, audit: AuditRepository
    ) -> None:
        self._database, self._changes, self._audit = database, changes, audit

    def get_fingerprints(self, names: Collection[str]) -> dict[str, list[bytes]]:
        """Return the fingerprints of recent accepted calls, for those `names` that have any."""
        query = (
            select(fingerprints.c.speaker, fingerprints.c.fingerprint)
            .where(fingerprints.c.speaker.in_(names), fingerprints.c.expires > time.time())
            .order_by(fingerprints.c.time, fingerprints.c.id)
        )
        fingerprints_by_name = defaultdict(list)
        with self._database.begin_read() as connection:
            for row in connection.execute(query):
                fingerprints_by_name[row.speaker].append(row.fingerprint)
        return dict(fingerprints_by_name)

    def list_session_events(self, session: str) -> list[SessionEvent]:
        """Return the stored decisions and alerts of `session`, oldest first."""
        query = (
            select(*session_events.c["kind", "outcome", "is_failure"])
            .filter_by(session=session)
            .order_by(session_events.c.time, session_events.c.id)
        )
        with self._database.begin_read() as connection:
            return [SessionEvent(**row._asdict()) for row in connection.execute(query)]

    def insert_records(self, connection: Connection, history: HistoryUpdate) -> None:
        """Store `history` in the caller's transaction, and lock the accounts that reach the limit.

        A record whose id is stored is ignored, as is one that predates its account's enrollment.
        An alert that belongs to no account is stored without a name.
        """
        self._changes.lock_changes(connection)  # excludes deletions and other partitions' failures
        accounts = _query_accounts(connection, {record.claim for record, _ in history.records})
        events: list[Attempt | SessionAlert] = []
        accepted_calls: list[AcceptedCall] = []
        for record, received_at in history.records:
            account = accounts.get(record.claim)
            if account is None or received_at < account.history_start:
                if isinstance(record, SessionAlert):
                    events.append(record._replace(claim=None))
            elif isinstance(record, AcceptedCall):
                accepted_calls.append(record)
            else:
                events.append(record)
        self._insert_events(connection, events, history.policy)
        self._insert_fingerprints(connection, accepted_calls)
        for name in {event.claim for event in events if _is_failure(event)}:
            self._update_lockout(connection, accounts[name], history.policy)

    def delete_expired_rows(self) -> bool:
        """Delete one batch of expired events and fingerprints. True if more may remain."""
        row_counts = []
        with self._database.begin_write() as connection:
            for table in (session_events, fingerprints):
                # Rows that a checkpoint is deleting are skipped, since waiting could deadlock.
                expired_ids = (
                    select(table.c.id)
                    .where(table.c.expires <= time.time())
                    .limit(_EXPIRY_BATCH_SIZE)
                    .with_for_update(skip_locked=True)
                )
                statement = delete(table).where(table.c.id.in_(expired_ids))
                row_counts.append(connection.execute(statement).rowcount)
        return _EXPIRY_BATCH_SIZE in row_counts

    def _insert_events(
        self, connection: Connection, events: Sequence[Attempt | SessionAlert], policy: Policy
    ) -> None:
        rows = [
            {
                "id": event.id,
                "speaker": event.claim,
                "session": event.session,
                "kind": "decision" if isinstance(event, Attempt) else "alert",
                "outcome": event.outcome if isinstance(event, Attempt) else event.kind,
                "is_failure": _is_failure(event),
            }
            for event in events
        ]
        retention_seconds = max(policy.attempt_window_seconds, limits.MAX_CALL_SECONDS)
        self._insert_rows(connection, session_events, rows, retention_seconds)
        for is_failure, limit in (
            (True, policy.max_failed_attempts),
            (False, MAX_EVENTS_PER_ACCOUNT),
        ):
            names = {event.claim for event in events if _is_failure(event) == is_failure}
            condition = session_events.c.is_failure.is_(is_failure)
            _delete_oldest_rows(connection, session_events, names, limit, condition)

    def _insert_fingerprints(self, connection: Connection, calls: Sequence[AcceptedCall]) -> None:
        """Store the fingerprints of `calls`, unless their accept was deleted with an account."""
        accepts = select(session_events.c.session, session_events.c.speaker).filter_by(
            outcome="accept"
        )
        accepted_claims = {
            (row.session, row.speaker)
            for sessions in batched(
                {call.session for call in calls}, MAX_NAMES_PER_QUERY, strict=False
            )
            for row in connection.execute(accepts.where(session_events.c.session.in_(sessions)))
        }
        calls = [call for call in calls if (call.session, call.claim) in accepted_claims]
        rows = [
            {"id": call.id, "speaker": call.claim, "fingerprint": call.fingerprint}
            for call in calls
        ]
        self._insert_rows(connection, fingerprints, rows, FINGERPRINT_RETENTION_SECONDS)
        names = {call.claim for call in calls}
        _delete_oldest_rows(connection, fingerprints, names, MAX_RECENT_FINGERPRINTS)

    def _insert_rows(
        self,
        connection: Connection,
        table: Table,
        rows: Sequence[dict[str, Any]],
        retention_seconds: float,
    ) -> None:
        now = time.time()
        if rows:
            times = {"time": now, "expires": now + retention_seconds}
            statement = self._database.backend.insert(table).on_conflict_do_nothing()
            connection.execute(statement, [row | times for row in rows])

    def _update_lockout(self, connection: Connection, account: Row[Any], policy: Policy) -> None:
        """Start or extend the lockout of `account`, if its failures require it."""
        query = select(session_events.c.time).filter_by(speaker=account.name, is_failure=True)
        locked_until = compute_lockout_end(connection.scalars(query), policy)
        if locked_until <= max(account.locked_until or 0, time.time()):
            return
        statement = update(speakers).filter_by(revision=account.revision)
        connection.execute(statement.values(locked_until=locked_until))
        revision = self._changes.increment_revision(connection)
        self._changes.insert_change(connection, revision, account.name, watchlist=False)
        detail = {"locked_until": locked_until}
        record = AuditRecord(kind="lockout", speaker=account.name, outcome="locked", detail=detail)
        self._audit.insert_records(connection, [record])


def _is_failure(event: Attempt | SessionAlert) -> bool:
    return isinstance(event, Attempt) and event.is_failure


def _query_accounts(
    connection: Connection, names: Collection[str | None]
) -> dict[str | None, Row[Any]]:
    """Return the rows of those `names` that are enrolled accounts, by name."""
    query = select(speakers).where(is_enrolled_account())
    return {
        row.name: row
        for batch in batched(names, MAX_NAMES_PER_QUERY, strict=False)
        for row in connection.execute(query.where(speakers.c.name.in_(batch)))
    }


def _delete_oldest_rows(
    connection: Connection,
    table: Table,
    names: Collection[str | None],
    limit: int,
    *conditions: ColumnElement[bool],
) -> None:
    """Keep only the newest `limit` rows that meet `conditions`, for each account in `names`."""
    if parameters := [{"name": name} for name in names if name is not None]:
        oldest_ids = (
            select(table.c.id)
            .where(table.c.speaker == bindparam("name"), *conditions)
            .order_by(table.c.time.desc(), table.c.id.desc())
            .offset(limit)
        )
        connection.execute(delete(table).where(table.c.id.in_(oldest_ids)), parameters)
