"""Deletes the rows whose retention period has ended."""

import time

from phonoprint.daemon.store import Store

_SECONDS_PER_DAY = 86_400
# Regrowing a large WAL takes 5% of a phone worker's CPU, so it is truncated less often.
_LARGE_WAL_BYTES = 16 << 20
_LARGE_WAL_INTERVAL_SECONDS = 45.0


class RetentionCleaner:
    """Deletes expired speakers and history, and audit records and changes after `audit_days`."""

    def __init__(self, store: Store, audit_days: float) -> None:
        self._store, self._retention_seconds = store, audit_days * _SECONDS_PER_DAY
        self._truncation_deadline = 0.0

    def delete_expired_rows(self) -> bool:
        """Delete one batch, and truncate SQLite's WAL if that is due. True if work may remain."""
        store, database, now = self._store, self._store.database, time.time()
        if expired_count := store.speakers.delete_expired_speakers():
            self._truncation_deadline = 0.0
        has_more_history = store.history.delete_expired_rows()
        has_more_records = store.audit.delete_records(before=now - self._retention_seconds)
        store.changes.delete_changes(before=now - max(self._retention_seconds, _SECONDS_PER_DAY))
        is_wal_small = database.get_wal_bytes() < _LARGE_WAL_BYTES
        if is_wal_small or time.monotonic() >= self._truncation_deadline:
            if not database.try_truncate_wal():
                return True
            self._truncation_deadline = time.monotonic() + _LARGE_WAL_INTERVAL_SECONDS
        return has_more_history or has_more_records or expired_count > 0
