"""The audit log of changes and decisions. It never contains speech."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct, field, structs
from sqlalchemy import Connection, Row, delete, select, tuple_

from phonoprint.daemon.store.database import Database
from phonoprint.daemon.store.tables import audit

_BATCH_SIZE = 2000


class AuditRecord(Struct, frozen=True, kw_only=True):
    """One audit event. A record whose `id` is already stored is ignored."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    kind: str
    speaker: str | None = None
    session: str | None = None
    outcome: str | None = None
    detail: Any = None  # any JSON value
    time: float | None = None  # Unix time, set by the store


class AuditRepository:
    """Writes, queries and deletes audit records."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def write_record(self, record: AuditRecord) -> None:
        """Insert `record` in a new transaction."""
        with self._database.begin_write() as connection:
            self.insert_records(connection, [record])

    def insert_records(self, connection: Connection, records: Sequence[AuditRecord]) -> None:
        """Insert `records` in the caller's transaction, so that they commit with its change."""
        now = time.time()
        rows = [
            structs.asdict(record) | {"time": now, "detail": json.dumps(record.detail)}
            for record in records
        ]
        if rows:
            connection.execute(self._database.backend.insert(audit).on_conflict_do_nothing(), rows)

    def get_record(self, record_id: str) -> AuditRecord | None:
        """Return the record with `record_id`, or None if there is none."""
        with self._database.begin_read() as connection:
            row = connection.execute(select(audit).filter_by(id=record_id)).first()
        return _decode_record(row) if row else None

    def iter_records(self, *, since: float = 0, **filters: str | None) -> Iterator[AuditRecord]:
        """Yield the records from Unix time `since`, oldest first.

        `filters` gives a required `speaker`, `session` or `kind`; None matches any value.
        """
        conditions = {column: value for column, value in filters.items() if value is not None}
        sort_key = audit.c.time, audit.c.id
        query = select(audit).filter_by(**conditions).where(audit.c.time >= since)
        page_query = query = query.order_by(*sort_key).limit(_BATCH_SIZE)
        while True:
            with self._database.begin_read() as connection:
                rows = connection.execute(page_query).all()
            yield from map(_decode_record, rows)
            if len(rows) < _BATCH_SIZE:
                return
            page_query = query.where(tuple_(*sort_key) > (rows[-1].time, rows[-1].id))

    def delete_records(self, *, before: float) -> bool:
        """Delete one batch of records older than Unix time `before`. True if more may remain."""
        expired_ids = select(audit.c.id).where(audit.c.time < before).limit(_BATCH_SIZE)
        with self._database.begin_write() as connection:
            result = connection.execute(delete(audit).where(audit.c.id.in_(expired_ids)))
            return result.rowcount == _BATCH_SIZE


def _decode_record(row: Row[Any]) -> AuditRecord:
    return AuditRecord(**{**row._asdict(), "detail": json.loads(row.detail)})
