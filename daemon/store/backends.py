"""The behavior that differs between SQLite and PostgreSQL."""

import os
import socket
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Table, bindparam, make_url, text
from sqlalchemy.dialects import sqlite
from sqlalchemy.exc import ArgumentError, OperationalError
lazy from sqlalchemy.dialects import postgresql

from phonoprint.daemon.store.tables import SQLITE_PAGE_BYTES, BinaryText
from phonoprint.errors import BadInput, StoreError

LOCK_TIMEOUT_SECONDS = 10
TRANSACTION_TIMEOUT_SECONDS = 30.0
# With a large WAL, SQLite copies a row to the main file once for several session checkpoints.
_WAL_AUTOCHECKPOINT_BYTES = 64 << 20
_URL_FORMATS = "sqlite:///path or postgresql://user:password@host/database"
_POSTGRESQL_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 15_000,
    "application_name": "phonoprint",
}


class Backend:
    """Connection parameters and hooks for one SQL dialect. The default hooks do nothing."""

    url: URL
    display_name: str  # contains no credentials
    connect_args: dict[str, Any]
    begin_read_sql: str
    begin_write_sql: str
    insert: Callable[[Table], Any]  # the dialect's `insert`, which supports ON CONFLICT

    def configure_connection(self, connection: Any, _pool_record: object) -> None:
        """Set the options of a new driver connection."""

    def enforce_timeout(self, connection: Connection) -> AbstractContextManager[object]:
        """Return a context whose statements fail after `TRANSACTION_TIMEOUT_SECONDS` in total."""
        return nullcontext()

    def lock_schema(self, connection: Connection) -> None:
        """Block other processes' migrations until this write transaction ends."""

    def evict_owner(self, connection: Connection, queue: str) -> None:
        """Abort a checkpoint transaction that the previous owner of `queue` left open."""

    def get_wal_bytes(self) -> int:
        """Return the size of the write-ahead log (WAL) that `try_truncate_wal` would empty."""
        return 0

    def try_truncate_wal(self, connection: Connection) -> bool:
        """Empty the WAL. Return False if another connection is using it."""
        return True


class SQLiteBackend(Backend):
    """A SQLite file in WAL mode, readable by its owner only."""

    begin_read_sql, begin_write_sql = "BEGIN", "BEGIN IMMEDIATE"

    def __init__(self, url: URL, *, create: bool) -> None:
        if url.host or url.username or url.query or url.database in (None, "", ":memory:"):
            raise BadInput("a SQLite store is sqlite:///relative/path or sqlite:////absolute/path")
        path = Path(str(url.database)).expanduser().resolve()
        self.url, self.display_name = URL.create("sqlite", database=str(path)), str(path)
        self.connect_args = {"timeout": LOCK_TIMEOUT_SECONDS}
        self.insert = sqlite.insert
        self._path, self._wal_path = path, Path(f"{path}-wal")
        if not (create or path.exists()):
            raise BadInput(f"there is no store at {path}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            # Never open an existing file: closing it would release this process's locks on it.
            with suppress(FileExistsError):
                path.touch(0o600, exist_ok=False)
        except OSError as error:
            raise StoreError(f"store {path}: {error.strerror}") from None

    def configure_connection(self, connection: Any, _pool_record: object) -> None:
        connection.execute(f"PRAGMA page_size = {SQLITE_PAGE_BYTES}")
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:
                # Switching a new file to WAL mode ignores the busy timeout.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.02)
        for path in (self._path, self._wal_path, Path(f"{self._path}-shm")):
            with suppress(FileNotFoundError):
                if path.stat().st_mode & 0o077:
                    path.chmod(0o600)
        for pragma in ("synchronous=FULL", "secure_delete=ON", "foreign_keys=ON", "temp_store=2"):
            connection.execute(f"PRAGMA {pragma}")
        page_count = _WAL_AUTOCHECKPOINT_BYTES // SQLITE_PAGE_BYTES
        connection.execute(f"PRAGMA wal_autocheckpoint = {page_count}")

    def get_wal_bytes(self) -> int:
        return self._wal_path.stat().st_size if self._wal_path.exists() else 0

    def try_truncate_wal(self, connection: Connection) -> bool:
        if not self.get_wal_bytes():
            return True
        connection.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)").all()  # blocks no writer
        # TRUNCATE blocks writers while it waits for readers, so its timeout is short.
        connection.exec_driver_sql("PRAGMA busy_timeout = 250")
        try:
            return not connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one().busy
        finally:
            connection.exec_driver_sql(f"PRAGMA busy_timeout = {LOCK_TIMEOUT_SECONDS * 1000}")


class PostgreSQLBackend(Backend):
    """A PostgreSQL database, accessed through psycopg."""

    begin_read_sql = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
    begin_write_sql = "BEGIN ISOLATION LEVEL READ COMMITTED"

    def __init__(self, url: URL) -> None:
        if "@" in f"{url.host}{url.database}":
            raise BadInput("write @ in the store's password as %40")
        self.url = url.set(drivername="postgresql+psycopg")
        self.display_name = str(
            URL.create("postgresql", host=url.host, port=url.port, database=url.database)
        )
        self.connect_args = {
            key: value for key, value in _POSTGRESQL_DEFAULTS.items() if key not in url.query
        }
        self.insert = postgresql.insert

    def configure_connection(self, connection: Any, _pool_record: object) -> None:
        connection.execute(
            f"SET lock_timeout = '{LOCK_TIMEOUT_SECONDS}s';"
            f"SET idle_in_transaction_session_timeout = '{LOCK_TIMEOUT_SECONDS}s';"
            "SET client_encoding = 'UTF8'"
        )
        connection.commit()

    @contextmanager
    def enforce_timeout(self, connection: Connection) -> Iterator[None]:
        # TCP timeouts do not detect a suspended server or proxy, whose kernel still acknowledges.
        with socket.socket(fileno=os.dup(connection.connection.fileno())) as server_socket:

            def shut_down_socket() -> None:
                with suppress(OSError):
                    server_socket.shutdown(socket.SHUT_RDWR)

            timer = threading.Timer(TRANSACTION_TIMEOUT_SECONDS, shut_down_socket)
            timer.daemon = True
            timer.start()
            try:
                yield
            finally:
                timer.cancel()

    def lock_schema(self, connection: Connection) -> None:
        connection.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtext('phonoprint schema'))")

    def evict_owner(self, connection: Connection, queue: str) -> None:
        from_clause = "FROM partitions WHERE queue = :queue"
        parameter = bindparam("queue", queue, BinaryText)
        connection.exec_driver_sql("SAVEPOINT before_lock; SET LOCAL lock_timeout = '1s'")
        try:
            connection.execute(text(f"SELECT 1 {from_clause} FOR UPDATE").bindparams(parameter))
        except OperationalError as error:
            if error.connection_invalidated:
                raise
            # No server timeout covers a client that is suspended while it sends a statement.
            # A row's xmax is the id of the transaction that is updating it.
            connection.exec_driver_sql("ROLLBACK TO before_lock")
            terminate_statement = text(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
                f" WHERE usename = current_user AND backend_xid = (SELECT xmax {from_clause})"
            )
            connection.execute(terminate_statement.bindparams(parameter))


def create_backend(store_url: str, *, create: bool) -> Backend:
    """Return the backend for `store_url`, or raise `BadInput`. `create` applies to SQLite files."""
    try:
        url = make_url(store_url)
    except ArgumentError, ValueError:
        raise BadInput(f"the store's URL is not {_URL_FORMATS}") from None
    if url.drivername == "sqlite":
        return SQLiteBackend(url, create=create)
    if url.drivername in ("postgresql", "postgres", "postgresql+psycopg"):
        return PostgreSQLBackend(url)
    raise BadInput(f"the store's URL starts with {url.drivername}:, but must be {_URL_FORMATS}")
