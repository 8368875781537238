"""Session checkpoints, fenced by an epoch so that only a partition's newest owner can write."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import bindparam, delete, select, update

from phonoprint.daemon.store import tables
from phonoprint.daemon.store.audit import AuditRecord, AuditRepository
from phonoprint.daemon.store.database import Database
from phonoprint.daemon.store.history import HistoryRepository, HistoryUpdate
from phonoprint.daemon.store.tables import SQLITE_PAGE_BYTES, UnpaddedBytes, partitions
from phonoprint.errors import StoreError

_UPDATE_HEADER = (  # matches no row if the epoch is stale
    update(partitions)
    .filter_by(queue=bindparam("owner_queue"), epoch=bindparam("owner_epoch"))
    .values(header=bindparam("header"))
)
_DELETE_SESSION = delete(tables.sessions).filter_by(
    queue=bindparam("queue"), session=bindparam("session")
)


class FencedError(StoreError):
    """The epoch is stale: another worker has acquired the partition."""


class PartitionState(NamedTuple):
    """The new owner's `epoch`, and the last checkpoint's `header` and states by session id."""

    epoch: int
    header: bytes | None
    sessions: dict[str, bytes]


class SessionRepository:
    """Saves and loads the state of partitions, each identified by its queue name."""

    def __init__(
        self, database: Database, audit: AuditRepository, history: HistoryRepository
    ) -> None:
        self._database, self._audit, self._history = database, audit, history
        insert = database.backend.insert(tables.sessions)
        self._upsert_session = insert.on_conflict_do_update(
            index_elements=["queue", "session"], set_={"state": insert.excluded.state}
        )

    def acquire_partition(self, queue: str) -> PartitionState:
        """Increment the epoch of `queue`, which fences every earlier owner, and load its state."""
        increment_epoch = (
            self._database.backend.insert(partitions)
            .values(queue=queue, epoch=1)
            .on_conflict_do_update(index_elements=["queue"], set_={"epoch": partitions.c.epoch + 1})
            .returning(partitions.c.epoch, partitions.c.header)
        )
        with self._database.begin_write() as connection:
            self._database.backend.evict_owner(connection, queue)
            partition = connection.execute(increment_epoch).one()
            rows = connection.execute(select(tables.sessions).filter_by(queue=queue))
            states = {row.session: row.state for row in rows}
        return PartitionState(epoch=partition.epoch, header=partition.header, sessions=states)

    def save_checkpoint(
        self,
        queue: str,
        *,
        epoch: int,
        header: bytes,
        sessions: Mapping[str, bytes | None],
        audit_records: Sequence[AuditRecord] = (),
        history: HistoryUpdate | None = None,
        contains_speech: Callable[[bytes], bool] = lambda state: True,
    ) -> None:
        """Save everything in one durable transaction, or raise `FencedError` if `epoch` is stale.

        `sessions` has the changed states by session id; None deletes the session. In SQLite a small
        state is padded to a whole page, unless `contains_speech(state)` is false.
        """
        rows = []
        for session, state in sessions.items():
            if state is not None and len(state) < SQLITE_PAGE_BYTES and not contains_speech(state):
                state = UnpaddedBytes(state)
            rows.append({"queue": queue, "session": session, "state": state})
        with self._database.begin_write() as connection:
            parameters = {"owner_queue": queue, "owner_epoch": epoch, "header": header}
            if not connection.execute(_UPDATE_HEADER, parameters).rowcount:
                raise FencedError(f"another worker has acquired {queue}; epoch {epoch} is stale")
            if deleted_rows := [row for row in rows if row["state"] is None]:
                connection.execute(_DELETE_SESSION, deleted_rows)
            if changed_rows := [row for row in rows if row["state"] is not None]:
                connection.execute(self._upsert_session, changed_rows)
            self._audit.insert_records(connection, audit_records)
            if history and history.records:  # last: it blocks other changes until the commit
                self._history.insert_records(connection, history)

    def reset_partitions(self, queue_prefix: str) -> None:
        """Delete the state of the queues that start with `queue_prefix`, and fence their owners."""
        with self._database.begin_write() as connection:
            all_queues = connection.scalars(select(partitions.c.queue))
            queues = [queue for queue in all_queues if queue.startswith(queue_prefix)]
            connection.execute(
                update(partitions)
                .where(partitions.c.queue.in_(queues))
                .values(epoch=partitions.c.epoch + 1, header=None)
            )
            connection.execute(delete(tables.sessions).where(tables.sessions.c.queue.in_(queues)))
