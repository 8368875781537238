"""The change feed, which workers poll for changed speakers and the active model."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sqlalchemy import Connection, delete, func, insert, select, update

from phonoprint.daemon.store.database import Database
from phonoprint.daemon.store.tables import changes, head

_SELECT_HEAD = select(head)


class Changes(NamedTuple):
    """What changed after a cursor, and the `cursor` to pass to the next `get_changes`."""

    cursor: int
    speakers: set[str]
    watchlist_changed: bool
    active_model: str | None
    invalidate_all: bool = False  # the feed does not cover the old cursor: clear every cache


class ChangeRepository:
    """Serializes changes to speakers and models, and numbers them with increasing revisions."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def get_changes(self, cursor: int | None) -> Changes:
        """Return the changes after `cursor`. Pass None first, before reading any voiceprint."""
        with self._database.begin_read() as connection:
            state = connection.execute(_SELECT_HEAD).one()
            rows = []
            if cursor not in (None, state.revision):
                rows = list(connection.execute(select(changes).where(changes.c.revision > cursor)))
        invalidate_all = cursor is None or not state.forgotten_revision <= cursor <= state.revision
        return Changes(
            cursor=state.revision,
            speakers={row.name for row in rows if not row.watchlist},
            watchlist_changed=invalidate_all or any(row.watchlist for row in rows),
            active_model=state.active_model,
            invalidate_all=invalidate_all,
        )

    @contextmanager
    def begin_change(self) -> Iterator[tuple[Connection, int]]:
        """Yield a write transaction that excludes other changes, and its new revision."""
        with self._database.begin_write() as connection:
            yield connection, self.increment_revision(connection)

    def lock_changes(self, connection: Connection) -> None:
        """Exclude other changes until the caller's write transaction ends."""
        connection.execute(_SELECT_HEAD.with_for_update())

    def increment_revision(self, connection: Connection) -> int:
        """Return a new revision. Like `lock_changes`, this excludes other changes."""
        increment = update(head).values(revision=head.c.revision + 1).returning(head.c.revision)
        return int(connection.execute(increment).scalar_one())

    def insert_change(
        self, connection: Connection, revision: int, name: str, watchlist: bool
    ) -> None:
        """Add the speaker or watchlist entry `name` to the feed, under a new `revision`."""
        row = {"revision": revision, "name": name, "watchlist": watchlist, "time": time.time()}
        connection.execute(insert(changes), row)

    def delete_changes(self, *, before: float) -> None:
        """Delete the feed's entries that are older than Unix time `before`."""
        query = select(func.max(changes.c.revision)).where(changes.c.time < before)
        with self._database.begin_read() as connection:
            last_revision = connection.scalar(query)
        if last_revision is not None:
            with self.begin_change() as (connection, _):
                connection.execute(delete(changes).where(changes.c.revision <= last_revision))
                statement = update(head).where(head.c.forgotten_revision < last_revision)
                connection.execute(statement.values(forgotten_revision=last_revision))
