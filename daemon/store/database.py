"""Connections, transactions and schema migration."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from sqlalchemy import Connection, create_engine, event, inspect
from sqlalchemy.exc import DBAPIError, SQLAlchemyError
lazy from alembic import command
lazy from alembic.config import Config

from phonoprint.daemon.store.backends import LOCK_TIMEOUT_SECONDS, create_backend
from phonoprint.daemon.store.tables import SCHEMA_REVISION, VERSION_TABLE
from phonoprint.errors import BadInput, StoreError

log = logging.getLogger(__name__)
MAX_NAMES_PER_QUERY = 500
_migration_lock = threading.Lock()  # Alembic stores its context in globals


class Database:
    """A thread-safe connection pool that reports every database failure as `StoreError`."""

    def __init__(self, url: str, *, create: bool = True) -> None:
        self.backend = create_backend(url, create=create)
        try:
            # Transactions use an explicit BEGIN, because neither driver issues the required form.
            self._engine = create_engine(
                self.backend.url,
                isolation_level="AUTOCOMMIT",
                connect_args=self.backend.connect_args,
                hide_parameters=True,
                pool_use_lifo=True,
                max_overflow=-1,
            )
        except ImportError:
            raise BadInput("PostgreSQL needs: pip install 'phonoprint[postgres]'") from None
        event.listen(self._engine, "connect", self.backend.configure_connection)
        try:
            self._migrate_schema()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Close the pooled connections."""
        self._engine.dispose()

    def begin_read(self) -> AbstractContextManager[Connection]:
        """Return a transaction that reads one consistent snapshot."""
        return self._begin_transaction(self.backend.begin_read_sql)

    def begin_write(self) -> AbstractContextManager[Connection]:
        """Return a transaction that commits on exit, or rolls back on an exception."""
        return self._begin_transaction(self.backend.begin_write_sql)

    def get_wal_bytes(self) -> int:
        """Return the size of SQLite's write-ahead log (WAL), or 0 for PostgreSQL."""
        with self._translate_errors():
            return self.backend.get_wal_bytes()

    def try_truncate_wal(self) -> bool:
        """Empty SQLite's WAL, which contains copies of deleted rows. False if it is in use."""
        with self._translate_errors(), self._engine.connect() as connection:
            return self.backend.try_truncate_wal(connection)

    def truncate_wal(self) -> None:
        """Retry `try_truncate_wal` for `LOCK_TIMEOUT_SECONDS`, then log a warning and return."""
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        while not self.try_truncate_wal():
            if time.monotonic() > deadline:
                log.warning("deleted data stays in SQLite's WAL until a read transaction ends")
                return
            time.sleep(0.05)

    @contextmanager
    def _begin_transaction(self, begin_sql: str) -> Iterator[Connection]:
        with self._translate_errors():
            for can_retry in (True, False):
                with self._engine.connect() as connection, self.backend.enforce_timeout(connection):
                    try:
                        connection.exec_driver_sql(begin_sql)
                    except DBAPIError as error:
                        if can_retry and error.connection_invalidated:
                            continue  # the connection was pooled before the server restarted
                        raise
                    try:
                        yield connection
                        connection.exec_driver_sql("COMMIT")
                    finally:
                        connection.rollback()
                    return

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (SQLAlchemyError, self._engine.dialect.loaded_dbapi.Error, OSError) as error:
            # The lines after the first quote rows and statements, which can contain user data.
            cause, _, _ = str(getattr(error, "orig", error)).partition("\n")
            raise StoreError(f"store {self.backend.display_name}: {cause}") from None

    def _migrate_schema(self) -> None:
        with self.begin_read() as connection:
            if self._is_schema_current(connection):
                return
        config = Config()
        script_directory = str(Path(__file__).with_name("migrations"))
        config.set_main_option("script_location", script_directory.replace("%", "%%"))
        with _migration_lock, self.begin_write() as connection:
            self.backend.lock_schema(connection)
            if not self._is_schema_current(connection):
                config.attributes["connection"] = connection
                command.upgrade(config, SCHEMA_REVISION)

    def _is_schema_current(self, connection: Connection) -> bool:
        if not inspect(connection).has_table(VERSION_TABLE):
            return False
        revision = connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()
        if revision and revision > SCHEMA_REVISION:
            raise StoreError(
                f"store {self.backend.display_name} has schema {revision}, from a newer "
                f"phonoprint; this version supports schema {SCHEMA_REVISION}"
            )
        return bool(revision == SCHEMA_REVISION)
