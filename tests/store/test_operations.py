"""The rules of enrollment, retention and model activation, on both databases."""

import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from sqlalchemy import update
from support.control import rename_phone_labels, truncate_call

from phonoprint.daemon.control.operations import CaptureRequiredError, RequestExecutor
from phonoprint.daemon.control.voiceprints import (
    load_voiceprints,
    load_watchlist,
    precompute_voiceprints,
)
from phonoprint.daemon.store import models, speakers, tables, voiceprints
from phonoprint.daemon.store.retention import RetentionCleaner
from phonoprint.errors import BadInput
from phonoprint.model import Model
from phonoprint.schemas import control
from phonoprint.schemas.capture import CaptureReply
from phonoprint.schemas.control import Delete, Enrol, Expire, Export, Import, OptIn, OptOut

NO_ROWS = {"speakers": 0, "calls": 0, "voiceprints": 0}
OPT_OUT_ROWS = {"speakers": 1, "calls": 0, "voiceprints": 0}


def test_a_voiceprint_changes_only_in_add_or_replace_mode(driver):
    first, second = driver.alice_calls[:2], driver.alice_calls[2:4]
    assert driver.load_voiceprint() == "not_enrolled"
    assert driver.enroll_calls(first, "add") == "not_enrolled"
    assert driver.enroll_calls(first) == "enrolled"
    for mode in ("new", "add", "replace"):
        assert driver.enroll_calls(first, mode) == "unchanged"
    assert driver.enroll_calls(second) == driver.enroll_calls(first + second) == "already_enrolled"
    assert driver.load_voiceprint() == driver.compute_voiceprint(first)
    assert driver.enroll_calls(second, "add") == "extended"
    assert driver.enroll_calls(second, "add") == "unchanged"
    assert driver.load_voiceprint() == driver.compute_voiceprint(first + second)
    assert driver.enroll_calls(second, "replace") == "replaced"
    assert driver.load_voiceprint() == driver.compute_voiceprint(second)
    assert driver.count_rows() == {"speakers": 1, "calls": 2, "voiceprints": 1}
    assert driver.enroll_calls(second, person="other") == "unchanged"
    assert driver.enroll_calls(second, "replace", person="other") == "replaced"


def test_unusable_speech_is_refused_and_changes_nothing(driver, dev):
    call_ids, new_id = driver.alice_calls[:3], driver.alice_calls[3]
    short_calls = {"short": truncate_call(dev.calls[new_id], 5)}
    relabeled_calls = {"relabeled": rename_phone_labels(dev.calls[new_id])}
    assert driver.enroll_calls(short_calls) == "not_enough_speech"
    assert driver.enroll_calls(call_ids) == "enrolled"
    for mode in ("add", "replace"):
        assert driver.enroll_calls(short_calls, mode) == "not_enough_speech"
        assert driver.enroll_calls(relabeled_calls, mode) == "phone_set_mismatch"
    assert driver.enroll_calls([new_id, driver.bob_calls[0]], "add") == "voice_mismatch"
    assert driver.enroll_calls({call_ids[0]: dev.calls[new_id]}, "add") == "duplicate_call"
    assert driver.enroll_calls({"renamed": dev.calls[call_ids[0]]}, "add") == "duplicate_call"
    for calls, outcome in (
        ({"corrupt": b"not speech"}, "invalid"),
        ({"oversized": bytes(control.MAX_SPEECH_BYTES + 1)}, "too_much_speech"),
        ({}, "not_enough_speech"),
    ):
        record = control.Portable(speaker="alice", calls=calls)
        assert driver.send_request(Import, record=record, mode="replace").outcome == outcome
    assert driver.load_voiceprint() == driver.compute_voiceprint(call_ids)


def test_only_an_opt_in_removes_an_opt_out(driver):
    call_ids = driver.alice_calls[:1]
    driver.enroll_calls(call_ids)
    assert driver.send_request(OptOut, speaker="alice").outcome == "opt_out_recorded"
    assert driver.count_rows() == OPT_OUT_ROWS
    for mode in ("new", "add", "replace"):
        assert driver.enroll_calls(call_ids, mode) == "opted_out"
        reply = driver.send_request(Enrol, speaker="alice", session="s", mode=mode)
        assert reply.outcome == "opted_out"
    assert driver.send_request(Delete, speaker="alice").outcome == "unchanged"
    assert driver.send_request(Expire, speaker="alice", expires=0).outcome == "opted_out"
    assert driver.load_voiceprint() == "opted_out"
    assert driver.send_request(OptIn, speaker="alice").outcome == "opt_out_lifted"
    assert driver.load_voiceprint() == "not_enrolled"
    assert driver.enroll_calls(call_ids) == "enrolled"
    assert driver.send_request(OptIn, speaker="alice").outcome == "unchanged"
    assert driver.load_voiceprint() == driver.compute_voiceprint(call_ids)


def test_a_repeated_request_gets_its_first_reply_and_changes_nothing(driver, store):
    assert driver.enroll_calls(driver.alice_calls[:1], request_id="1") == "enrolled"
    assert driver.send_request(Delete, "2", speaker="alice").outcome == "deleted"
    assert driver.enroll_calls(driver.alice_calls[:1], request_id="1") == "enrolled"
    assert driver.count_rows() == NO_ROWS
    driver.enroll_calls(driver.alice_calls[1:2], request_id="3")
    assert driver.send_request(Delete, "2", speaker="alice").outcome == "deleted"
    assert driver.send_request(OptOut, "2", speaker="alice").outcome == "id_reused"
    assert driver.load_voiceprint() == driver.compute_voiceprint(driver.alice_calls[1:2])
    records = list(store.audit.iter_records(speaker="alice"))
    assert [record.outcome for record in records] == ["enrolled", "deleted", "enrolled"]
    assert {record.detail["actor"] for record in records} == {"tester"}


def test_concurrent_changes_lose_no_update(driver, store):
    initial_ids, added_ids = driver.alice_calls[:3], driver.alice_calls[3:6]
    with ThreadPoolExecutor(3) as pool:
        outcomes = list(pool.map(lambda call_id: driver.enroll_calls([call_id]), initial_ids))
        assert sorted(outcomes) == ["already_enrolled", "already_enrolled", "enrolled"]
        driver.enroll_calls(initial_ids, "replace")
        outcomes = list(pool.map(lambda call_id: driver.enroll_calls([call_id], "add"), added_ids))
    assert outcomes == ["extended"] * 3
    assert sorted(store.speakers.get_speaker("alice").call_ids) == sorted(initial_ids + added_ids)


def test_an_opt_out_during_a_live_enrollment_takes_precedence(driver, dev):
    request = Enrol(id="1", speaker="alice", session="s")
    with pytest.raises(CaptureRequiredError):
        driver.executor.execute_request(request)
    driver.send_request(OptOut, speaker="alice")
    speech = dev.calls[driver.alice_calls[0]].to_bytes()
    captured = CaptureReply(session="s", request=b"", outcome="captured", call=speech)
    assert driver.executor.execute_request(request, captured=captured).outcome == "opted_out"
    assert driver.count_rows() == OPT_OUT_ROWS


def test_an_expired_voiceprint_is_unusable_immediately_and_is_then_deleted(driver, store):
    expires = time.time() + 1000
    assert driver.enroll_calls(driver.alice_calls[:1], expires=1) == "invalid"
    driver.enroll_calls(driver.alice_calls[:1], expires=expires)
    driver.enroll_calls(driver.alice_calls[1:2], "replace")
    assert store.speakers.get_speaker("alice").expires == expires
    assert store.speakers.delete_expired_speakers() == 0
    assert driver.send_request(Expire, speaker="alice", expires=time.time()).outcome == "expiry_set"
    assert driver.load_voiceprint() == "not_enrolled"
    assert driver.send_request(Expire, speaker="alice", expires=None).outcome == "not_enrolled"
    cursor = store.changes.get_changes(None).cursor
    assert store.speakers.delete_expired_speakers() == 1
    assert store.changes.get_changes(cursor).speakers == {"alice"}
    assert driver.count_rows() == NO_ROWS
    assert [record.speaker for record in store.audit.iter_records(kind="expiry")] == ["alice"]


def test_deleting_an_expired_speaker_does_not_wait_for_the_retention_cleanup(driver):
    driver.enroll_calls(driver.alice_calls[:1])
    driver.send_request(Expire, speaker="alice", expires=0)
    driver.send_request(Delete, speaker="alice")
    assert driver.count_rows() == NO_ROWS


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
def test_a_large_wal_is_truncated_less_often_except_after_an_expiry(driver, store, monkeypatch):
    cleaner = RetentionCleaner(store, audit_days=1)
    epoch = store.sessions.acquire_partition("q").epoch

    def is_truncated_after_writing(megabytes):
        states = {uuid.uuid4().hex: bytes(megabytes << 20)}
        store.sessions.save_checkpoint("q", epoch=epoch, header=b"", sessions=states)
        cleaner.delete_expired_rows()
        return store.database.get_wal_bytes() == 0

    driver.enroll_calls(driver.alice_calls[:1])
    assert [is_truncated_after_writing(size) for size in (20, 1, 20)] == [True, True, False]
    driver.send_request(Expire, speaker="alice", expires=0)
    assert is_truncated_after_writing(1)
    assert not is_truncated_after_writing(20)
    one_minute_later = time.monotonic() + 60
    monkeypatch.setattr(time, "monotonic", lambda: one_minute_later)
    assert is_truncated_after_writing(1)


def test_the_watchlist_has_a_separate_namespace_and_a_size_limit(driver, store, model, monkeypatch):
    monkeypatch.setattr(speakers, "MAX_WATCHLIST_ENTRIES", 1)
    cursor = store.changes.get_changes(None).cursor
    assert driver.enroll_calls(driver.alice_calls[:1], watchlist=True) == "enrolled"
    changes = store.changes.get_changes(cursor)
    assert (changes.speakers, changes.watchlist_changed) == (set(), True)
    assert driver.load_voiceprint() == "not_enrolled"
    assert (
        driver.enroll_calls(driver.bob_calls[:1], speaker="bob", watchlist=True) == "watchlist_full"
    )
    driver.send_request(OptOut, speaker="alice")
    entries = {name: entry.to_bytes() for name, entry in load_watchlist(store, model).items()}
    assert entries == {"alice": driver.compute_voiceprint(driver.alice_calls[:1])}
    assert driver.enroll_calls(driver.alice_calls[1:2], "add", watchlist=True) == "extended"
    assert driver.send_request(Delete, speaker="alice", watchlist=True).outcome == "deleted"
    assert load_watchlist(store, model) == {}


def test_any_name_can_be_enrolled_listed_and_exported(driver, monkeypatch):
    monkeypatch.setattr(control, "SPEAKERS_PER_PAGE", 2)
    names = ["\0", "O'Brien; --", "é" * 200]
    for name in names:
        assert driver.enroll_calls(driver.alice_calls[:1], speaker=name) == "enrolled"
        assert driver.send_request(Export, speaker=name).record.speaker == name
    first_page = driver.send_request(control.List).speakers
    second_page = driver.send_request(control.List, after=first_page[-1].speaker).speakers
    assert [info.speaker for info in first_page + second_page] == names


def test_a_lookup_of_many_names_is_split_into_batches(driver, store, model, monkeypatch):
    monkeypatch.setattr(voiceprints, "MAX_NAMES_PER_QUERY", 2)
    for name in "ace":
        driver.send_request(OptOut, speaker=name)
    expected = dict.fromkeys("ace", "opted_out") | dict.fromkeys("bd", "not_enrolled")
    assert load_voiceprints(store, model, set("abcde")) == expected


def test_another_model_computes_its_voiceprint_from_the_stored_speech(driver, other_model):
    call_ids = driver.alice_calls[:3]
    driver.enroll_calls(call_ids[:2])
    expected = driver.compute_voiceprint(call_ids[:2], other_model)
    for _ in range(2):
        assert driver.load_voiceprint(model=other_model) == expected
        assert driver.count_rows() == {"speakers": 1, "calls": 2, "voiceprints": 2}
    driver.enroll_calls(call_ids[2:], "add")
    expected = driver.compute_voiceprint(call_ids, other_model)
    assert driver.load_voiceprint(model=other_model) == expected
    model_without_speakers = Model.from_components(other_model.inventory)
    assert driver.load_voiceprint(model=model_without_speakers) == "not_calibrated"


def test_speech_that_a_model_cannot_use_never_becomes_a_voiceprint(driver, store, dev, other_model):
    driver.enroll_calls(driver.alice_calls[:1])
    with store.database.begin_write() as connection:
        speech = rename_phone_labels(dev.calls[driver.alice_calls[0]]).to_bytes()
        connection.execute(update(tables.calls).values(speech=speech))
    assert precompute_voiceprints(store, other_model) == ["alice"]
    assert driver.load_voiceprint(model=other_model) == "phone_set_mismatch"


def test_a_corrupt_voiceprint_is_recomputed(driver, store):
    driver.enroll_calls(driver.alice_calls[:1])
    with store.database.begin_write() as connection:
        connection.execute(update(tables.voiceprints).values(voiceprint=b"corrupt"))
    assert driver.load_voiceprint() == driver.compute_voiceprint(driver.alice_calls[:1])


def test_a_deletion_during_voiceprint_computation_leaves_no_rows(
    driver, store, other_model, monkeypatch
):
    driver.enroll_calls(driver.alice_calls[:1])
    get_speech = store.speakers.get_speech

    def get_speech_then_delete(revision):
        speech = get_speech(revision)
        driver.send_request(Delete, speaker="alice")
        return speech

    monkeypatch.setattr(store.speakers, "get_speech", get_speech_then_delete)
    assert driver.load_voiceprint(model=other_model) == "not_enrolled"
    assert driver.count_rows() == NO_ROWS


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("request_type", [Delete, OptOut])
def test_a_deleted_speaker_leaves_no_bytes_in_sqlite_files(
    driver, other_model, tmp_path, request_type
):
    driver.enroll_calls(driver.alice_calls[:2])
    driver.enroll_calls(driver.bob_calls[:2], speaker="bob")
    alice_blobs = [driver.load_voiceprint(), driver.load_voiceprint(model=other_model)]
    alice_blobs += driver.send_request(Export, speaker="alice").record.calls.values()
    bob_bytes = driver.load_voiceprint("bob") + driver.load_voiceprint("bob", other_model)
    samples = [
        sample
        for blob in alice_blobs
        for offset in range(16, len(blob) - 32, 499)
        if len(set(sample := blob[offset : offset + 32])) > 8 and sample not in bob_bytes
    ]

    def count_samples_on_disk():
        content = subprocess.check_output(["cat", *tmp_path.iterdir()])
        return sum(sample in content for sample in samples)

    assert count_samples_on_disk() > 0.9 * len(samples) > 100
    assert driver.send_request(request_type, speaker="alice").ok
    assert count_samples_on_disk() == 0


def test_a_restart_keeps_a_rollout_and_a_new_model_file_replaces_it(store, model, other_model):
    third_model = Model.from_components(model.inventory)
    assert store.models.configure_model(model) == model.version
    store.models.register_model(other_model)
    store.models.activate_model(other_model.version)
    assert store.models.configure_model(model) == other_model.version
    assert store.models.configure_model(third_model) == third_model.version
    assert store.changes.get_changes(None).active_model == third_model.version
    assert store.models.load_model(model.version).to_bytes() == model.to_bytes()
    with pytest.raises(BadInput, match="changed meanwhile"):
        store.models.roll_back_model(model.version)
    for expected_version in (other_model.version, model.version):
        store.models.roll_back_model(store.models.get_previous_version())
        assert store.models.get_active_version() == expected_version
    with pytest.raises(BadInput, match="no earlier model"):
        store.models.get_previous_version()
    with pytest.raises(BadInput, match="no model"):
        store.models.activate_model("missing")
    assert len(list(store.audit.iter_records(kind="model"))) == 5


def test_a_model_is_removed_only_when_no_call_can_be_using_it(
    driver, store, model, other_model, monkeypatch
):
    driver.enroll_calls(driver.alice_calls[:1])
    store.models.configure_model(model)
    with pytest.raises(BadInput, match="is active"):
        store.models.remove_model(model.version)
    store.models.configure_model(other_model)
    with pytest.raises(BadInput, match="calls may still be"):
        store.models.remove_model(model.version)
    monkeypatch.setattr(models, "REMOVAL_DELAY_SECONDS", 0)
    store.models.remove_model(model.version)
    assert [entry.version for entry in store.models.list_models()] == [other_model.version]
    assert driver.count_rows() == {"speakers": 1, "calls": 1, "voiceprints": 0}


def test_recorded_calls_in_a_request_give_the_same_voiceprint_as_the_files(driver, dev):
    call_id = driver.alice_calls[0]
    call = dev.calls[call_id]
    streams = {
        name: {
            "labels": phones.labels,
            "starts": phones.starts.tolist(),
            "ends": phones.ends.tolist(),
            "log_likelihoods": phones.log_likelihoods.tolist(),
        }
        for name, phones in call.streams.items()
    }
    calls = {call_id: {"streams": streams, "speech": call.speech.tolist()}}
    body = msgspec.json.encode({"type": "enrol", "id": "1", "speaker": "alice", "calls": calls})
    assert driver.executor.execute_request(control.REQUESTS.decode(body, "application/json")).ok
    assert driver.load_voiceprint() == driver.compute_voiceprint([call_id])


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
def test_request_digests_match_those_that_release_0_1_0_stored(store):
    """A different digest would answer a request repeated after an upgrade with `id_reused`."""
    record = control.Portable(speaker="a", calls={"c": b"x"})
    requests_by_digest = {
        "456faffef03e5cfe": Enrol(id="1", speaker="a", session="s", mode="add"),
        "a3d3060c7caf6684": Import(id="2", record=record),
        "c469b538f7eeb792": Delete(id="3", speaker="a"),
        "c79e936106c5e3b6": Expire(id="4", speaker="a", expires=1.0),
        "340bb386a378da60": OptOut(id="5", speaker="a"),
        "ba54b3277159960d": OptIn(id="6", speaker="a"),
    }
    for digest, request in requests_by_digest.items():
        RequestExecutor(store).execute_request(request)
        assert store.audit.get_record(f"request:{request.id}").detail["digest"] == digest
