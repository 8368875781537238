"""The history of accounts: lockouts, fingerprints, their bounds and their deletion."""

import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import select

from phonoprint.daemon.roles.account_lookup import load_accounts
from phonoprint.daemon.store import FencedError, tables
from phonoprint.daemon.store.history import (
    FINGERPRINT_RETENTION_SECONDS,
    MAX_EVENTS_PER_ACCOUNT,
    HistoryUpdate,
    TimedRecord,
)
from phonoprint.daemon.store.retention import RetentionCleaner
from phonoprint.schemas.control import Delete, Expire, Inspect, OptOut, Unlock
from phonoprint.workers.history import AcceptedCall, Attempt, SessionAlert
from phonoprint.workers.policy import Policy

POLICY = Policy(max_failed_attempts=3, attempt_window_seconds=1000, lockout_seconds=100)
REMOVALS = {
    "delete": lambda driver: driver.send_request(Delete, speaker="alice"),
    "opt-out": lambda driver: driver.send_request(OptOut, speaker="alice"),
    "replace": lambda driver: driver.enroll_calls(driver.alice_calls[1:2], "replace"),
    "expiry": lambda driver: driver.send_request(Expire, speaker="alice", expires=0),
}


def create_failures(indices, claim="alice"):
    return [Attempt(f"{claim}-{i}", f"{claim}-{i}", claim, "reject", True) for i in indices]


def create_accepted_call(session, fingerprint):
    return [
        Attempt(f"{session}/decision", session, "alice", "accept", False),
        AcceptedCall(f"{session}/fingerprint", session, "alice", fingerprint),
    ]


def save_history(store, records, received_at=None, queue="q", epoch=None):
    epoch = epoch or store.sessions.acquire_partition(queue).epoch
    timed_records = [TimedRecord(record, received_at or time.time()) for record in records]
    history = HistoryUpdate(timed_records, POLICY)
    store.sessions.save_checkpoint(queue, epoch=epoch, header=b"", sessions={}, history=history)


def list_history_names(store):
    """Return the account name of every stored event and fingerprint."""
    with store.database.begin_read() as connection:
        return [
            name
            for table in (tables.session_events, tables.fingerprints)
            for name in connection.scalars(select(table.c.speaker))
        ]


@pytest.fixture
def load_alice(driver, store, model):
    """Enroll alice, and return a function that looks up her account."""
    assert driver.enroll_calls(driver.alice_calls[:1]) == "enrolled"
    return lambda: load_accounts(store, model, ["alice"], None)["alice"]


@pytest.fixture
def advance_time(monkeypatch):
    """`advance_time(seconds)` moves `time.time` forward."""

    def add_offset(seconds):
        get_time = time.time
        monkeypatch.setattr(time, "time", lambda: get_time() + seconds)

    return add_offset


def test_repeated_failures_lock_an_account_for_a_limited_time(store, load_alice, advance_time):
    cursor = store.changes.get_changes(None).cursor
    for _ in range(2):  # as after a redelivery
        save_history(store, create_failures([0, 1]))
    save_history(store, create_accepted_call("accepted", b"fingerprint"))
    assert not load_alice().is_locked
    assert store.changes.get_changes(cursor).speakers == set()
    for _ in range(2):
        save_history(store, create_failures([2]))
    assert load_alice().is_locked
    assert store.changes.get_changes(cursor).speakers == {"alice"}
    assert [record.speaker for record in store.audit.iter_records(kind="lockout")] == ["alice"]
    advance_time(90)
    assert load_alice().is_locked
    advance_time(11)
    assert not load_alice().is_locked
    save_history(store, create_failures([3]))
    assert load_alice().is_locked
    advance_time(1001)
    save_history(store, create_failures([4, 5]))
    assert not load_alice().is_locked


def test_failures_in_concurrent_partitions_add_up(store, load_alice):
    def save_failure(index):
        save_history(store, create_failures([index]), queue=f"q{index}")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(save_failure, range(3)))
    assert load_alice().is_locked


def test_a_fenced_checkpoint_stores_no_history(store, load_alice):
    stale_epoch = store.sessions.acquire_partition("q").epoch
    store.sessions.acquire_partition("q")
    with pytest.raises(FencedError):
        save_history(store, create_failures(range(3)), epoch=stale_epoch)
    assert list_history_names(store) == []


def test_an_unlock_is_audited_and_survives_a_redelivery(driver, store, load_alice):
    def get_locked_until():
        return driver.send_request(Inspect, speaker="alice").speakers[0].locked_until

    save_history(store, create_failures(range(3)))
    assert get_locked_until() == pytest.approx(time.time() + 100, abs=10)
    assert driver.send_request(Unlock, speaker="alice").outcome == "unlocked"
    save_history(store, create_failures(range(5)))  # two of them are new
    assert (load_alice().is_locked, get_locked_until()) == (False, None)
    (record,) = store.audit.iter_records(kind="unlock")
    assert (record.speaker, record.detail["actor"]) == ("alice", "tester")
    assert driver.send_request(Unlock, speaker="nobody").outcome == "not_enrolled"


def test_adding_speech_keeps_the_history(driver, store, load_alice):
    received_at = time.time()
    save_history(store, create_failures(range(3)))
    assert driver.enroll_calls(driver.alice_calls[1:2], "add") == "extended"
    save_history(store, create_accepted_call("s", b"fingerprint"), received_at)
    assert (load_alice().is_locked, load_alice().recent_fingerprints) == (True, [b"fingerprint"])
    assert store.speakers.list_removals() == []


def test_history_is_bounded_and_expires(store, load_alice, advance_time):
    save_history(store, create_failures(range(50)))
    for index in range(5):
        save_history(store, create_accepted_call(f"s{index}", bytes([index])))
    save_history(store, [SessionAlert(f"a{i}", "s", "alice", "replay") for i in range(200)])
    assert load_alice().recent_fingerprints == [b"\2", b"\3", b"\4"]
    assert len(list_history_names(store)) == POLICY.max_failed_attempts + MAX_EVENTS_PER_ACCOUNT + 3
    cleaner = RetentionCleaner(store, audit_days=365)
    advance_time(86_400)
    cleaner.delete_expired_rows()
    assert len(list_history_names(store)) == 3
    advance_time(FINGERPRINT_RETENTION_SECONDS)
    assert not load_alice().recent_fingerprints
    cleaner.delete_expired_rows()
    assert list_history_names(store) == []


@pytest.mark.parametrize("removal", REMOVALS)
def test_history_is_deleted_with_the_speaker_and_is_not_recreated(
    driver, store, load_alice, removal
):
    received_at, accepted_call = time.time(), create_accepted_call("s", b"fingerprint")
    records = [
        *create_failures(range(3)),
        *accepted_call,
        SessionAlert("a", "s", "alice", "replay"),
    ]
    save_history(store, records)
    population_revision = store.speakers.get_population_revision()
    REMOVALS[removal](driver)
    store.speakers.delete_expired_speakers()
    assert list_history_names(store) == []
    (stored_removal,) = store.speakers.list_removals()
    assert stored_removal.name == "alice"
    assert stored_removal.revision == store.speakers.get_population_revision() > population_revision
    save_history(store, records, received_at)
    save_history(store, accepted_call[1:])  # the fingerprint of a call that was still open
    assert list_history_names(store) == [None]  # the alert, which still applies to its session
    assert removal != "replace" or not load_alice().is_locked
    store.speakers.delete_removals(stored_removal.revision)
    assert store.speakers.list_removals() == []


def test_a_watchlist_entry_of_the_same_name_does_not_affect_the_account(driver, store, load_alice):
    save_history(store, create_failures(range(3)) + create_failures(range(3), "unknown"))
    population_revision = store.speakers.get_population_revision()
    assert driver.enroll_calls(driver.bob_calls[:1], watchlist=True) == "enrolled"
    assert driver.send_request(Delete, speaker="alice", watchlist=True).outcome == "deleted"
    assert list_history_names(store) == ["alice"] * 3
    assert store.speakers.get_population_revision() == population_revision


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
def test_deleted_fingerprints_leave_no_bytes_in_sqlite_files(driver, store, load_alice, tmp_path):
    fingerprints = [random.Random(index).randbytes(600) for index in range(20)]

    def count_fingerprints_on_disk():
        content = subprocess.check_output(["cat", *tmp_path.iterdir()])
        return sum(fingerprint[:32] in content for fingerprint in fingerprints)

    for index, fingerprint in enumerate(fingerprints):
        save_history(store, create_accepted_call(f"s{index}", fingerprint))
    store.database.truncate_wal()
    assert count_fingerprints_on_disk() == 3
    driver.send_request(Delete, speaker="alice")
    assert count_fingerprints_on_disk() == 0
