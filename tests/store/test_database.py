"""Migration, connection failures and the change feed."""

import os
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from phonoprint.daemon.local.child_process import allocate_port
from phonoprint.daemon.store import AuditRecord, Changes, FencedError, Store, backends, tables
from phonoprint.daemon.store.speakers import SpeakerChange
from phonoprint.errors import BadInput, StoreError

ACQUIRE_SCRIPT = """
import sys
from phonoprint.daemon.store import Store
print(Store(sys.argv[1]).sessions.acquire_partition("q").epoch, "alembic" in sys.modules)
"""
# Suspends itself with its rows written and not yet committed.
SUSPEND_SCRIPT = """
import os, signal, sys
from phonoprint.daemon.store import Store
from phonoprint.errors import StoreError
store = Store(sys.argv[1])
epoch = store.sessions.acquire_partition("q").epoch
store.audit.insert_records = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
for _ in range(2):
    try:
        store.sessions.save_checkpoint("q", epoch=epoch, header=b"stale", sessions={"a": b"stale"})
    except StoreError as error:
        print(type(error).__name__)
"""
FILE_SIZE_LIMIT_SCRIPT = """
import resource, signal, sys
from phonoprint.daemon.store import Store
from phonoprint.errors import StoreError
store = Store(sys.argv[1])
epoch = store.sessions.acquire_partition("q").epoch
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
for limit in (1 << 20, resource.RLIM_INFINITY):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        store.sessions.save_checkpoint("q", epoch=epoch, header=b"", sessions={"a": bytes(4 << 20)})
    except StoreError as error:
        print("failed")
    with store.database.begin_read() as connection:
        print(connection.exec_driver_sql("SELECT count(*) FROM sessions").scalar())
"""


def start_script(script, store_url):
    command = [sys.executable, "-c", script, store_url]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def read_output_words(process):
    stdout, _ = process.communicate()
    return stdout.split()


def save_states(store, epoch, states, header=b""):
    store.sessions.save_checkpoint("q", epoch=epoch, header=header, sessions=states)


def opt_out_speaker(store, name):
    record = AuditRecord(kind="opt_out")
    change = SpeakerChange(name=name, watchlist=False, expected=None, audit_record=record)
    store.speakers.save_opt_out(change)


def test_the_migrations_build_the_schema_that_the_code_uses(store):
    with store.database.begin_read() as connection:
        options = {"version_table": tables.VERSION_TABLE}
        context = MigrationContext.configure(connection, opts=options)
        assert context.get_current_revision() == tables.SCHEMA_REVISION
        assert compare_metadata(context, tables.metadata) == []


def test_concurrent_processes_migrate_once_and_later_ones_do_not_import_alembic(store_url):
    url = store_url.replace("store.db", "new/store.db")
    processes = [start_script(ACQUIRE_SCRIPT, url) for _ in range(3)]
    assert sorted(epoch for epoch, _ in map(read_output_words, processes)) == ["1", "2", "3"]
    assert read_output_words(start_script(ACQUIRE_SCRIPT, url)) == ["4", "False"]


def test_a_newer_schema_is_refused(store, store_url):
    with store.database.begin_write() as connection:
        connection.exec_driver_sql(f"UPDATE {tables.VERSION_TABLE} SET version_num = '9999'")
    with pytest.raises(StoreError, match="newer phonoprint"):
        Store(store_url)


def test_sqlite_files_are_private_to_their_owner(tmp_path):
    (tmp_path / "public.db").touch(0o666)
    with Store(f"sqlite:///{tmp_path}/new.db"), Store(f"sqlite:///{tmp_path}/public.db"):
        assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600] * 6


def test_a_file_that_is_not_a_database_is_reported_and_not_modified(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("not a database " * 100)
    path.chmod(0o644)
    with pytest.raises(StoreError, match=r"notes\.txt: file is not a database"):
        Store(f"sqlite:///{path}")
    assert path.read_text() == "not a database " * 100
    assert path.stat().st_mode & 0o777 == 0o644


@pytest.mark.parametrize(
    "url",
    [
        "store.db",
        "sqlite://",
        "sqlite://store.db",
        "sqlite:///:memory:",
        "mysql://u:hunter2@127.0.0.1/db",
        "postgresql://u:x@hunter2@127.0.0.1/db",
        "postgresql://u:hunter2/db",
    ],
)
def test_an_invalid_url_is_refused_without_printing_its_password(url):
    with pytest.raises(BadInput) as error:
        Store(url)
    assert "hunter2" not in str(error.value)


def test_connection_errors_contain_no_password(postgres):
    for port in (postgres.port, allocate_port()):
        address = f"127.0.0.1:{port}/postgres"
        for url in (
            f"postgresql://u:hunter2@{address}",
            f"postgresql://u@{address}?password=hunter2",
        ):
            with pytest.raises(StoreError, match=address) as error:
                Store(url)
            assert "hunter2" not in str(error.value)


def test_the_store_recovers_after_a_postgresql_outage(dedicated_postgres):
    with Store(dedicated_postgres.url) as store:
        epoch = store.sessions.acquire_partition("q").epoch
        save_states(store, epoch, {"a": b"1"})
        dedicated_postgres.kill()
        with pytest.raises(StoreError) as error:
            save_states(store, epoch, {"b": b"2"})
        assert not isinstance(error.value, FencedError)
        dedicated_postgres.start()
        save_states(store, epoch, {"c": b"3"})
        dedicated_postgres.stop()
        dedicated_postgres.start()
        assert store.sessions.acquire_partition("q").sessions == {"a": b"1", "c": b"3"}


def test_the_connection_check_fails_only_during_an_outage(dedicated_postgres):
    with Store(dedicated_postgres.url) as store:
        store.check_connection()
        dedicated_postgres.stop()
        with pytest.raises(StoreError):
            store.check_connection()
        dedicated_postgres.start()
        store.check_connection()


def test_the_connection_check_reads_the_sqlite_file(tmp_path):
    with Store(f"sqlite:///{tmp_path}/store.db") as store:
        store.check_connection()
        with store.database.begin_write() as connection:
            tables.head.drop(connection)
        with pytest.raises(StoreError, match="no such table"):
            store.check_connection()


def test_a_suspended_server_process_does_not_block_the_store(postgres, monkeypatch):
    monkeypatch.setattr(backends, "TRANSACTION_TIMEOUT_SECONDS", 1.0)
    with Store(postgres.create_database()) as store:
        with store.database.begin_read() as connection:
            server_pid = connection.exec_driver_sql("SELECT pg_backend_pid()").scalar()
        os.kill(server_pid, signal.SIGSTOP)
        try:
            assert store.speakers.list_speakers() == []
        finally:
            os.kill(server_pid, signal.SIGCONT)


def test_a_worker_suspended_in_a_checkpoint_does_not_block_its_successor(postgres, monkeypatch):
    url = postgres.create_database()
    monkeypatch.setattr(backends, "LOCK_TIMEOUT_SECONDS", 2)
    with Store(url) as store, start_script(SUSPEND_SCRIPT, url) as worker:
        try:
            os.waitpid(worker.pid, os.WUNTRACED)
            epoch = store.sessions.acquire_partition("q").epoch
            save_states(store, epoch, {"a": b"new"}, header=b"new")
        finally:
            worker.send_signal(signal.SIGCONT)
        assert read_output_words(worker) == ["StoreError", "FencedError"]
        state = store.sessions.acquire_partition("q")
        assert (state.header, state.sessions) == (b"new", {"a": b"new"})


def test_a_locked_database_fails_the_write_and_then_recovers(store_url, monkeypatch):
    monkeypatch.setattr(backends, "LOCK_TIMEOUT_SECONDS", 1)
    with Store(store_url) as store:
        epoch = store.sessions.acquire_partition("q").epoch
        connect = sqlite3.connect if store_url.startswith("sqlite") else psycopg.connect
        with closing(connect(store_url.removeprefix("sqlite:///"))) as other_connection:
            other_connection.execute("UPDATE partitions SET header = NULL")
            with pytest.raises(StoreError, match="lock"):
                save_states(store, epoch, {"a": b"1"})
        save_states(store, epoch, {"a": b"1"})
        assert store.sessions.acquire_partition("q").sessions == {"a": b"1"}


def test_sqlite_recovers_after_reaching_the_file_size_limit(tmp_path):
    process = start_script(FILE_SIZE_LIMIT_SCRIPT, f"sqlite:///{tmp_path}/store.db")
    assert read_output_words(process) == ["failed", "0", "1"]


def test_wal_truncation_returns_false_while_a_read_transaction_is_open(tmp_path):
    path = tmp_path / "store.db"
    with Store(f"sqlite:///{path}") as store, closing(sqlite3.connect(path)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM head").fetchall()
        store.sessions.acquire_partition("q")
        assert not store.database.try_truncate_wal()
        reader.rollback()
        assert store.database.try_truncate_wal()
        assert (tmp_path / "store.db-wal").stat().st_size == 0


def test_the_feed_misses_no_change_during_concurrent_commits(store):
    names = {f"speaker {index}" for index in range(120)}
    cursor, changed_names = store.changes.get_changes(None).cursor, set()
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(opt_out_speaker, store, name) for name in names]
        is_finished = False
        while not is_finished:
            is_finished = all(future.done() for future in futures)
            changes = store.changes.get_changes(cursor)
            cursor, changed_names = changes.cursor, changed_names | changes.speakers
    assert changed_names == names
    assert store.changes.get_changes(cursor) == Changes(
        cursor=cursor, speakers=set(), watchlist_changed=False, active_model=None
    )


def test_a_cursor_outside_the_feed_invalidates_all_caches(store):
    old_cursor = store.changes.get_changes(None).cursor
    opt_out_speaker(store, "a")
    recent_cursor = store.changes.get_changes(old_cursor).cursor
    store.changes.delete_changes(before=time.time())
    for cursor in (None, old_cursor, recent_cursor + 100):
        changes = store.changes.get_changes(cursor)
        assert changes.invalidate_all and changes.watchlist_changed
    assert not store.changes.get_changes(recent_cursor).invalidate_all
