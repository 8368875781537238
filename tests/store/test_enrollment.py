"""Enrollment with no model, the refusals that an operator can override, and embeddings."""

import time
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from support.control import ControlDriver, truncate_call

from phonoprint.daemon.control.customers import load_customers
from phonoprint.daemon.roles.account_lookup import load_accounts
from phonoprint.daemon.store.history import HistoryUpdate, TimedRecord
from phonoprint.data.call import Call
from phonoprint.data.embeddings import Embeddings
from phonoprint.model import Model
from phonoprint.schemas import control
from phonoprint.schemas.capture import CaptureReply
from phonoprint.schemas.codec import JSON, InvalidMessageError
from phonoprint.schemas.control import Delete, Enrol, Export, OptOut
from phonoprint.workers.history import SessionAlert
from phonoprint.workers.policy import Policy

sqlite_only = pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)


@pytest.fixture
def driver_without_model(store, dev):
    return ControlDriver(store, None, dev)


def enroll_live_session(driver, call, request_fields, **capture_fields):
    """Enroll alice from a session with the speech of `call`, and return the outcome."""
    request = Enrol(id=str(time.time_ns()), speaker="alice", session="s", **request_fields)
    captured = CaptureReply(
        session="s", request=b"", outcome="captured", call=call.to_bytes(), **capture_fields
    )
    return driver.executor.execute_request(request, "tester", captured).outcome


def list_overridden_outcomes(store):
    records = store.audit.iter_records()
    return [record.outcome for record in records if record.detail.get("override")]


def test_speech_is_stored_without_a_model(driver_without_model, store, model, dev):
    driver = driver_without_model
    call_ids, call = driver.alice_calls[:3], dev.calls[driver.alice_calls[0]]
    assert driver.enroll_calls({"short": truncate_call(call, 5)}) == "not_enough_speech"
    assert enroll_live_session(driver, call, {}) == "enrolled"
    assert driver.enroll_calls(call_ids[:2], "replace") == "replaced"
    assert driver.enroll_calls(call_ids[2:], "add") == "voice_unverifiable"
    assert driver.enroll_calls(call_ids[2:], "add", override=True) == "extended"
    assert driver.count_rows() == {"speakers": 1, "calls": 3, "voiceprints": 0}
    accounts = load_accounts(store, Model.from_components(model.inventory), ["alice", "bob"], None)
    assert accounts == {"alice": "not_calibrated", "bob": "not_enrolled"}
    assert driver.load_voiceprint(model=model) == driver.compute_voiceprint(call_ids, model)


@sqlite_only
def test_several_voices_are_refused_without_an_override(driver, store, model):
    call_ids = driver.alice_calls[:2] + driver.bob_calls[:2]
    assert driver.enroll_calls(call_ids) == "several_voices"
    assert driver.enroll_calls(call_ids, override=True) == "enrolled"
    assert list_overridden_outcomes(store) == ["enrolled"]
    with store.database.begin_write() as connection:
        connection.exec_driver_sql("DELETE FROM voiceprints")
    assert isinstance(driver.load_voiceprint(), bytes)


@sqlite_only
def test_the_first_model_checks_the_voices_that_were_stored_without_one(
    driver_without_model, driver
):
    call_ids = driver.alice_calls[:2] + driver.bob_calls[:2]
    assert driver_without_model.enroll_calls(call_ids) == "enrolled"
    for _ in range(2):
        assert driver.load_voiceprint() == "unusable_enrollment"
    assert driver.enroll_calls(driver.alice_calls[2:3], "add") == "voice_unverifiable"
    assert driver.enroll_calls(call_ids, "replace", override=True) == "replaced"
    assert isinstance(driver.load_voiceprint(), bytes)


@sqlite_only
def test_a_voice_on_the_watchlist_is_refused_until_its_entry_is_deleted(driver, store):
    alice_calls, bob_calls = driver.alice_calls, driver.bob_calls
    assert driver.enroll_calls(alice_calls[:1]) == "enrolled"
    assert driver.enroll_calls(bob_calls[:3], speaker="case", watchlist=True) == "enrolled"
    assert driver.enroll_calls(bob_calls[3:5], speaker="bob") == "on_watchlist"
    assert driver.enroll_calls(bob_calls[3:5], "replace") == "on_watchlist"
    assert driver.enroll_calls(alice_calls[1:2], "add") == "extended"
    assert driver.enroll_calls(bob_calls[3:5], speaker="bob", override=True) == "enrolled"
    assert list_overridden_outcomes(store) == ["enrolled"]
    driver.send_request(Delete, speaker="case", watchlist=True)
    assert driver.enroll_calls(bob_calls[3:5], speaker="robert") == "enrolled"


@sqlite_only
@pytest.mark.parametrize("mode", ["add", "replace"])
@pytest.mark.parametrize(
    "capture_fields",
    [
        {"claim": "alice", "session_outcome": "reject"},
        {"claim": "alice", "session_outcome": "accept", "alerts": ["speaker_changed"]},
        {"claim": "carol"},  # who opts out after the session's lookup
    ],
)
def test_an_untrusted_session_alters_a_voiceprint_only_with_an_override(
    driver, store, dev, mode, capture_fields
):
    call_ids, call = driver.alice_calls[:2], dev.calls[driver.alice_calls[2]]
    driver.enroll_calls(call_ids)
    driver.send_request(OptOut, speaker="carol")
    assert (
        enroll_live_session(driver, call, {"mode": mode}, **capture_fields) == "untrusted_session"
    )
    assert driver.load_voiceprint() == driver.compute_voiceprint(call_ids)
    enroll_live_session(driver, call, {"mode": mode, "override": True}, **capture_fields)
    assert list_overridden_outcomes(store) == ["extended" if mode == "add" else "replaced"]


def test_a_stored_alert_refuses_a_replacement_but_not_a_watchlist_entry(driver, store, dev):
    first_call, second_call = (dev.calls[call_id] for call_id in driver.alice_calls[:2])
    fields = {"mode": "replace"}
    assert enroll_live_session(driver, first_call, fields, session_outcome="accept") == "enrolled"
    alert = TimedRecord(SessionAlert("a", "s", None, "identity_changed"), time.time())
    epoch, history = store.sessions.acquire_partition("q").epoch, HistoryUpdate([alert], Policy())
    store.sessions.save_checkpoint("q", epoch=epoch, header=b"", sessions={}, history=history)
    assert enroll_live_session(driver, second_call, fields) == "untrusted_session"
    assert enroll_live_session(driver, second_call, fields | {"watchlist": True}) == "enrolled"


def test_customers_are_the_latest_accounts_in_order_of_enrollment(
    driver_without_model, store, model
):
    driver = driver_without_model
    for name, call_id in zip("dcba", driver.alice_calls, strict=False):
        driver.enroll_calls([call_id], speaker=name, person="alice")
    driver.enroll_calls(driver.bob_calls[:1], speaker="case", watchlist=True)
    driver.send_request(OptOut, speaker="b")
    assert store.speakers.count_accounts() == 3
    assert [customer.voiceprint for customer in load_customers(store, None, 9)] == [None] * 3
    customers = load_customers(store, model, 2)
    assert [(customer.name, *customer.calls) for customer in customers] == [
        ("c", driver.alice_calls[1]),
        ("a", driver.alice_calls[3]),
    ]
    expected = driver.compute_voiceprint(driver.alice_calls[3:4], model)
    assert customers[-1].voiceprint.to_bytes() == expected


@sqlite_only
def test_recorded_embeddings_are_validated_stored_and_exported(driver, dev, monkeypatch):
    call = dev.calls[driver.alice_calls[0]]
    streams = {
        name: {"labels": item.labels, "starts": item.starts.tolist(), "ends": item.ends.tolist()}
        for name, item in call.streams.items()
    }
    columns = {"vectors": [[0.5, -1, 2], [1, 0, 3]], "starts": [0, 3], "ends": [3, 6]}

    def decode_request(embeddings):
        calls = {"call": {"streams": streams, "embeddings": embeddings}}
        body = msgspec.json.encode({"type": "enrol", "id": "1", "speaker": "alice", "calls": calls})
        return control.REQUESTS.decode(body, JSON)

    for embeddings in ({"voice": columns | {"ends": [3]}}, {next(iter(streams)): columns}):
        with pytest.raises(InvalidMessageError):
            decode_request(embeddings)
    assert driver.executor.execute_request(decode_request({"voice": columns})).ok
    exported = Call.from_bytes(driver.send_request(Export, speaker="alice").record.calls["call"])
    np.testing.assert_array_equal(exported.embeddings["voice"].vectors, columns["vectors"])
    monkeypatch.setattr(control, "MAX_EMBEDDING_VALUES_PER_SPEAKER", 11)
    embeddings = {"voice": Embeddings.from_columns(**columns)}
    added_call = replace(dev.calls[driver.alice_calls[1]], embeddings=embeddings)
    assert driver.enroll_calls({"added": added_call}, "add") == "too_much_speech"


def test_a_recorded_call_without_embeddings_is_encoded_as_in_release_0_1_0():
    """The digest of an encoded request is stored, and identifies it after an upgrade."""
    assert msgspec.json.encode(control.RecordedCall(streams={})) == b'{"streams":{},"speech":null}'
