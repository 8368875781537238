"""Checkpoints, fencing and the audit log, on both databases."""

import random
import re
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sqlalchemy import select

from phonoprint.daemon.store import AuditRecord, FencedError, PartitionState, Store, tables
from phonoprint.errors import StoreError

PAGE_BYTES = 16384
LEAF_PAGE_TYPE = b"\x0d"  # the first byte of a SQLite table's leaf page
ANY_TEXT = st.text(st.characters(exclude_categories=()), max_size=200)


def acquire_epoch(store, queue="q"):
    return store.sessions.acquire_partition(queue).epoch


def save_states(store, epoch, states, *, queue="q", header=b"", **options):
    store.sessions.save_checkpoint(queue, epoch=epoch, header=header, sessions=states, **options)


def load_checkpoint(store, queue="q"):
    state = store.sessions.acquire_partition(queue)
    return state.header, state.sessions


def count_sessions_by_queue(store):
    with store.database.begin_read() as connection:
        return dict(Counter(connection.scalars(select(tables.sessions.c.queue))))


def test_a_new_owner_loads_the_previous_owners_checkpoint(store):
    initial = store.sessions.acquire_partition("q")
    assert (initial.header, initial.sessions) == (None, {})
    save_states(store, initial.epoch, {"a": b"1", "b": b"2", "c": b""}, header=b"h1")
    save_states(store, initial.epoch, {"a": None, "b": b"3", "unknown": None}, header=b"h2")
    assert store.sessions.acquire_partition("q") == PartitionState(
        epoch=initial.epoch + 1, header=b"h2", sessions={"b": b"3", "c": b""}
    )
    assert store.sessions.acquire_partition("other").sessions == {}


def test_a_stale_owner_writes_nothing(store):
    stale_epoch, records = acquire_epoch(store), [AuditRecord(kind="decision")]
    save_states(store, acquire_epoch(store), {"a": b"new"}, header=b"new")
    with pytest.raises(FencedError):
        save_states(
            store, stale_epoch, {"a": None, "b": b"old"}, header=b"old", audit_records=records
        )
    assert load_checkpoint(store) == (b"new", {"a": b"new"})
    assert list(store.audit.iter_records()) == []


def test_a_checkpoint_that_fails_partway_saves_nothing(store):
    epoch, invalid_record = acquire_epoch(store), AuditRecord(kind=None, speaker="alice")
    with pytest.raises(StoreError) as error:
        save_states(store, epoch, {"a": b"1"}, header=b"h", audit_records=[invalid_record])
    assert "alice" not in str(error.value)
    assert load_checkpoint(store) == (None, {})


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(ANY_TEXT)
def test_any_text_round_trips_as_an_id_or_a_name(store, text):
    for name in (text, f"\0{text}", "\U0001f600" * 200):
        epoch = acquire_epoch(store, name)
        record = AuditRecord(
            id=name, kind="decision", speaker=name, session=name, detail={name: name}
        )
        save_states(store, epoch, {name: b"state"}, queue=name, audit_records=[record])
        assert store.sessions.acquire_partition(name).sessions == {name: b"state"}
        assert [record.session for record in store.audit.iter_records(speaker=name)] == [name]


def test_an_audit_record_written_twice_keeps_its_first_timestamp(store):
    epoch, record = acquire_epoch(store), AuditRecord(id="1", kind="decision")
    start_time = time.time()
    save_states(store, epoch, {}, audit_records=[record, record])
    end_time = time.time()
    save_states(store, epoch, {}, audit_records=[record])
    (stored_record,) = store.audit.iter_records()
    assert start_time <= stored_record.time <= end_time


def test_the_audit_log_is_read_and_deleted_in_batches(store):
    ids = [f"{index:05}" for index in range(4500)]
    with store.database.begin_write() as connection:
        records = [AuditRecord(id=record_id, kind="decision") for record_id in ids]
        store.audit.insert_records(connection, records)
    cutoff = time.time()
    store.audit.write_record(AuditRecord(id="recent", kind="enrol"))
    assert [record.id for record in store.audit.iter_records(kind="decision")] == ids
    assert [store.audit.delete_records(before=cutoff) for _ in range(3)] == [True, True, False]
    assert [record.id for record in store.audit.iter_records()] == ["recent"]


def test_resetting_partitions_fences_their_owners_and_preserves_other_namespaces(store):
    epochs = {queue: acquire_epoch(store, queue) for queue in ("a_.0", "a_.1", "ab.0")}
    for queue, epoch in epochs.items():
        save_states(store, epoch, {"x": b"1", "y": b"2"}, queue=queue, header=b"h")
    assert count_sessions_by_queue(store) == dict.fromkeys(epochs, 2)
    store.sessions.reset_partitions("a_.")
    assert count_sessions_by_queue(store) == {"ab.0": 2}
    assert load_checkpoint(store, "a_.0") == (None, {})
    for queue in ("a_.0", "a_.1"):
        with pytest.raises(FencedError):
            save_states(store, epochs[queue], {}, queue=queue)


def test_threads_can_share_one_store(store):
    def write_sessions(queue):
        epoch = acquire_epoch(store, queue)
        for index in range(20):
            save_states(store, epoch, {str(index): b"x"}, queue=queue)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write_sessions, "abcdef"))
    assert count_sessions_by_queue(store) == dict.fromkeys("abcdef", 20)


@pytest.mark.parametrize(("max_repeats", "checkpoint_count"), [(300, 200), (6000, 60)])
def test_closed_sessions_leave_no_bytes_in_sqlite_files(tmp_path, max_repeats, checkpoint_count):
    """Rows of varying size make SQLite rebalance its B-tree, which creates stale copies."""
    rng, open_ids = random.Random(1), set()
    with Store(f"sqlite:///{tmp_path}/store.db") as store:
        epoch = acquire_epoch(store)
        for index in range(checkpoint_count):
            open_ids.update(range(5 * index, 5 * index + 5))
            states = {
                str(session_id): b"<%08d>" % session_id * rng.randrange(1, max_repeats)
                for session_id in rng.sample(sorted(open_ids), min(len(open_ids), 20))
            }
            if len(open_ids) > 100:
                closed_ids = rng.sample(sorted(open_ids), 5)
                open_ids.difference_update(closed_ids)
                states |= dict.fromkeys(map(str, closed_ids))
            save_states(store, epoch, states)
            if index % 20 == 19:
                assert store.database.try_truncate_wal()
                # Closing the files in this process would release SQLite's locks on them.
                content = subprocess.check_output(["cat", *sorted(tmp_path.iterdir())])
                ids_on_disk = set(map(int, set(re.findall(rb"<(\d{8})>", content))))
                assert ids_on_disk and ids_on_disk <= open_ids
                for offset in range(0, len(content) - PAGE_BYTES, PAGE_BYTES):
                    page = content[offset : offset + PAGE_BYTES]
                    assert not (page.startswith(LEAF_PAGE_TYPE) and b"<0000" in page)


def test_states_without_speech_are_not_padded(store, tmp_path):
    def get_store_bytes():
        store.database.try_truncate_wal()
        return sum(path.stat().st_size for path in tmp_path.iterdir())

    empty_store_bytes = get_store_bytes()
    states = {str(index): bytes([index % 3]) * 300 for index in range(1000)}
    save_states(store, acquire_epoch(store), states, contains_speech=lambda state: False)
    assert store.sessions.acquire_partition("q").sessions == states
    assert get_store_bytes() - empty_store_bytes < 450_000  # the states have 300,000 bytes
