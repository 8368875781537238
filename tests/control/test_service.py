"""Control requests through a real broker to a running daemon."""

import json
import sqlite3
import subprocess
import time
import uuid
from contextlib import closing
from itertools import islice
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.service import wait_until

from phonoprint.daemon.amqp.declarations import QueueBinding, QueueDeclaration
from phonoprint.daemon.amqp.delivery import Properties
from phonoprint.daemon.control.voiceprints import load_voiceprints
from phonoprint.daemon.control_client import ControlClient
from phonoprint.daemon.store import AuditRecord, Store
from phonoprint.daemon.tools.rejects import RejectsQueue
from phonoprint.schemas import control
from phonoprint.schemas.capture import CaptureReply
from phonoprint.schemas.codec import JSON, InvalidMessageError, encode_message
from phonoprint.schemas.control import Delete, Enrol, Expire, Export, Inspect, OptIn, OptOut
from phonoprint.schemas.results import Alert, Decision
from phonoprint.workers.offline.playback import CallPlayback


class ServiceDriver:
    """Sends the calls of `dev` and control requests to one daemon."""

    def __init__(self, client, control_client, dev):
        self._client, self.control_client, self._dev = client, control_client, dev

    def send_request(self, request_type, **fields):
        """Send a request, and return its correlation id."""
        return self.control_client.send(request_type(id=uuid.uuid4().hex, **fields))

    def wait_for_outcome(self, correlation_id):
        return self.control_client.reply(correlation_id, 60).outcome

    def execute_request(self, request_type, **fields):
        return self.wait_for_outcome(self.send_request(request_type, **fields))

    def get_test_calls(self, speaker_index):
        """Return a speaker's name, and the ids of their calls that are not enrolled."""
        name = list(self._dev.enroll)[speaker_index]
        return name, [call_id for call_id, speaker in self._dev.utt2spk.items() if speaker == name][
            3:
        ]

    def start_call(self, call_id, claim=None, step_count=2, **playback_options):
        """Send `step_count` playback steps, and return the session and the remaining steps."""
        playback = CallPlayback(self._dev.calls[call_id], **playback_options)
        session = self._client.follow(playback.create_open_message(uuid.uuid4().hex, claim))
        steps = playback.play(session)
        list(islice(steps, step_count))
        self._client.flush()
        return session, steps

    def play_call(self, call_id, claim=None):
        """Send a whole call, and return its session and results."""
        session, _ = self.start_call(call_id, claim, step_count=None, step_seconds=5)
        return session, list(session.results(60))

    def verify_call(self, call_id, claim):
        session, _ = self.play_call(call_id, claim)
        return session.decision.outcome

    def enroll_live_call(self, call_id, speaker, max_seconds=None, **fields):
        session, steps = self.start_call(call_id, max_seconds=max_seconds)
        correlation_id = self.send_request(Enrol, speaker=speaker, session=session.id, **fields)
        # Requests execute in order, so after this reply the capture precedes the remaining speech.
        self.execute_request(control.List)
        list(steps)
        return self.wait_for_outcome(correlation_id)


@pytest.fixture(scope="module")
def service(create_service):
    with create_service(checkpoint_seconds=0.3) as service:
        yield service


@pytest.fixture
def driver(service, dev):
    with (
        service.create_client() as client,
        ControlClient(service.loaded_settings) as control_client,
    ):
        yield ServiceDriver(client, control_client, dev)


def sample_bytes(data):
    """Return slices of `data` that are distinctive enough to search a file for."""
    samples = (data[offset : offset + 48] for offset in range(400, len(data) - 400, 499))
    return [sample for sample in samples if len(set(sample)) > 12]


def test_a_caller_is_enrolled_from_a_live_call_and_then_verified(driver):
    (_, target_calls), (_, impostor_calls) = driver.get_test_calls(0), driver.get_test_calls(1)
    assert driver.verify_call(target_calls[1], "live") == "not_enrolled"
    assert driver.enroll_live_call(target_calls[0], "live") == "enrolled"
    assert driver.enroll_live_call(target_calls[1], "live") == "already_enrolled"
    assert driver.enroll_live_call(target_calls[1], "live", mode="add") == "extended"
    assert driver.enroll_live_call(impostor_calls[0], "live", mode="add") == "voice_mismatch"
    assert driver.verify_call(target_calls[2], "live") == "accept"
    session, _ = driver.play_call(impostor_calls[1], "live")
    assert session.summary.score < 0


def test_a_pending_enrollment_blocks_nothing_and_survives_a_control_worker_crash(driver, service):
    name, call_ids = driver.get_test_calls(1)
    session, steps = driver.start_call(call_ids[0])
    correlation_id = driver.send_request(Enrol, speaker="pending", session=session.id)
    assert driver.execute_request(Inspect, speaker="pending") == "not_enrolled"
    assert driver.verify_call(call_ids[1], name) == "accept"
    service.get_worker_processes("control")[0].kill()
    list(steps)
    assert driver.wait_for_outcome(correlation_id) == "enrolled"


def test_a_live_enrollment_without_speech_reports_the_reason(driver, service):
    _, call_ids = driver.get_test_calls(0)
    assert driver.enroll_live_call(call_ids[0], "short", max_seconds=5) == "not_enough_speech"
    command = "speakers", "enroll", "short", "--session", "unknown"
    assert service.run_cli(*command, status=3).stdout == "short no_such_session\n"


def test_an_opt_out_applies_to_an_open_session(driver):
    name, (accepted_call_id, call_id, *_) = driver.get_test_calls(2)
    assert driver.verify_call(accepted_call_id, name) == "accept"
    session, steps = driver.start_call(call_id, name, step_count=8)
    next(session.results(60))
    assert driver.execute_request(OptOut, speaker=name) == "opt_out_recorded"
    time.sleep(3)  # workers poll the change feed every second
    list(steps)
    list(session.results(60))
    assert session.decision.outcome == driver.verify_call(call_id, name) == "opted_out"
    assert driver.execute_request(OptIn, speaker=name) == "opt_out_lifted"
    assert driver.verify_call(call_id, name) == "not_enrolled"


def test_an_accepted_call_cannot_be_replayed(driver):
    name, (*_, call_id) = driver.get_test_calls(0)
    assert [driver.verify_call(call_id, name) for _ in range(2)] == ["accept", "replay"]


def test_consecutive_failures_lock_out_new_and_open_sessions(driver):
    (name, genuine_calls), (_, impostor_calls) = driver.get_test_calls(1), driver.get_test_calls(0)
    session, steps = driver.start_call(genuine_calls[2], name, step_count=8)
    next(session.results(60))
    outcomes = [driver.verify_call(impostor_calls[0], name) for _ in range(6)]
    assert outcomes == [*["reject"] * 5, "too_many_attempts"]
    time.sleep(3)  # workers poll the change feed every second
    list(steps)
    list(session.results(60))
    assert session.decision.outcome == "too_many_attempts"
    assert driver.execute_request(control.Unlock, speaker=name) == "unlocked"
    assert driver.verify_call(genuine_calls[2], name) == "accept"


def test_a_rejected_session_replaces_a_voiceprint_only_with_an_override(driver, dev):
    (name, _), (_, impostor_calls) = driver.get_test_calls(5), driver.get_test_calls(0)
    step_count = len(CallPlayback(dev.calls[impostor_calls[0]])) - 2
    session, steps = driver.start_call(impostor_calls[0], name, step_count)
    next(result for result in session.results(60) if isinstance(result, Decision))
    assert session.decision.outcome == "reject"
    fields = {"speaker": name, "session": session.id, "mode": "replace"}
    correlation_ids = [
        driver.send_request(Enrol, **fields, override=override) for override in (False, True)
    ]
    driver.execute_request(control.List)  # see `enroll_live_call`
    list(steps)
    assert list(map(driver.wait_for_outcome, correlation_ids)) == ["untrusted_session", "replaced"]


def test_a_watchlist_entry_raises_alerts_until_it_is_deleted(driver, service):
    _, call_ids = driver.get_test_calls(3)

    def find_watchlist_matches():
        _, results = driver.play_call(call_ids[1])
        return [result.suspect for result in results if isinstance(result, Alert)]

    assert driver.enroll_live_call(call_ids[0], "fraudster", watchlist=True) == "enrolled"
    assert wait_until(find_watchlist_matches, 10) == ["fraudster"]
    process = service.run_cli(
        "watchlist", "delete", "fraudster", "--broker", service.settings["broker"]
    )
    assert process.stdout == "fraudster deleted\n"
    wait_until(lambda: not find_watchlist_matches(), 10)


def test_a_deleted_speaker_and_a_closed_session_leave_no_bytes_in_the_store(driver, service, model):
    store_url = service.loaded_settings.store
    store_path = Path(store_url.removeprefix("sqlite:///"))

    def count_samples_on_disk(samples):
        content = subprocess.check_output(["cat", *store_path.parent.glob("store.db*")])
        return sum(sample in content for sample in samples)

    def get_audit_events():
        with Store(store_url) as store:
            return {
                (record.kind, record.outcome) for record in store.audit.iter_records(speaker=name)
            }

    name, (call_id, *_) = driver.get_test_calls(4)
    session, steps = driver.start_call(call_id, name, step_count=40)
    with closing(sqlite3.connect(store_path)) as connection:
        query = "SELECT state FROM sessions WHERE session = ? AND length(state) > 20000"
        (state,) = wait_until(lambda: connection.execute(query, [session.id.encode()]).fetchone())
    with Store(store_url) as store:
        voiceprint_samples = sample_bytes(load_voiceprints(store, model, [name])[name].to_bytes())
    record = driver.control_client.run(Export(id="export", speaker=name)).record
    speech_samples = sample_bytes(b"".join(record.calls.values()))
    state_samples = sample_bytes(state.lstrip(b"\0"))
    assert count_samples_on_disk(voiceprint_samples) and count_samples_on_disk(speech_samples)
    assert state_samples
    list(steps)
    list(session.results(60))
    assert driver.execute_request(Delete, speaker=name) == "deleted"
    assert count_samples_on_disk(voiceprint_samples + speech_samples) == 0
    wait_until(lambda: not count_samples_on_disk(state_samples), 20)
    assert driver.verify_call(call_id, name) == "not_enrolled"
    wait_until(lambda: {("decision", "accept"), ("delete", "deleted")} <= get_audit_events())


def test_the_retention_cleanup_deletes_expired_speakers_and_old_audit_records(driver, service):
    name, _ = driver.get_test_calls(5)
    assert driver.execute_request(Expire, speaker=name, expires=0) == "expiry_set"
    with Store(service.loaded_settings.store) as store:
        for record_id, age_days in (("old", 366), ("recent", 364)):
            store.audit.write_record(AuditRecord(id=record_id, kind="decision"))
            with store.database.begin_write() as connection:
                statement = "UPDATE audit SET time = time - ? WHERE id = ?"
                connection.exec_driver_sql(statement, (age_days * 86400, record_id.encode()))
        service.get_worker_processes("control")[0].terminate()  # a new worker cleans up at start
        wait_until(lambda: list(store.audit.iter_records(speaker=name, kind="expiry")))
        wait_until(lambda: store.audit.get_record("old") is None)
        assert store.audit.get_record("recent")


def test_json_requests_get_json_replies_and_invalid_ones_go_to_the_rejects_queue(service, dev):
    names, speech = service.names, next(iter(dev.calls.values())).to_bytes()
    invalid_bodies = [
        b'{"type": "delete", "id": "1"}',
        encode_message(
            CaptureReply(session="s", request=b"", outcome="captured", call=speech), JSON
        ),
        b"[" * 100_000,
    ]
    bodies = [*invalid_bodies, b'{"type": "inspect", "id": "2", "speaker": "nobody"}']
    queue = names.qualify_name("reply.test")
    with service.create_connection() as connection:
        connection.declare(
            QueueDeclaration(queue, exclusive=True),
            QueueBinding(queue, names.replies_exchange, "test"),
        )
        deliveries = connection.consume(queue, auto_ack=True)
        for index, body in enumerate(bodies):
            properties = Properties(content_type=JSON, reply_to="test", correlation_id=str(index))
            connection.publish(names.control_exchange, "", body, properties)
        connection.wait_until(lambda: len(deliveries) == len(bodies))
    replies = {
        delivery.properties.correlation_id: json.loads(delivery.body) for delivery in deliveries
    }
    assert [replies[key]["outcome"] for key in "0123"] == [*["invalid"] * 3, "not_enrolled"]
    assert "speaker" in replies["0"]["message"]
    with service.create_connection() as connection:
        rejects = RejectsQueue(connection, names).read_messages(10)
        assert [delivery.body for delivery in rejects] == invalid_bodies


ANY_VALUE = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats()
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@given(
    st.sampled_from(["enrol", "import", "delete", "expire", "opt_out", "list"]),
    st.dictionaries(
        st.sampled_from(["speaker", "session", "calls", "record", "expires", "after"]), ANY_VALUE
    ),
)
def test_any_body_is_a_request_or_is_refused_with_a_reason(tag, fields):
    try:
        request = control.REQUESTS.decode(encode_message({"type": tag, "id": "1", **fields}))
    except InvalidMessageError as error:
        assert str(error)
    else:
        assert control.REQUESTS.decode(encode_message(request, JSON), JSON) == request
