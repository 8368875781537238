"""Calibration, history and screening decide whether a high score is an accept."""

import logging
from math import inf

import msgspec
import pytest
from support.messages import (
    build_messages,
    create_account,
    create_engine,
    create_playback,
    find_trial,
    get_alert_kinds,
    get_decision,
    get_summary,
    index_by_id,
    run_state_machines,
    send_messages,
)

from phonoprint.errors import EnrolmentRefused
from phonoprint.schemas.codec import encode_message
from phonoprint.schemas.evidence import SpeakerEvidence
from phonoprint.schemas.messages import Open
from phonoprint.speaker import calibration_check
from phonoprint.workers.fusion.state_machine import FusionStateMachine, contains_fingerprint
from phonoprint.workers.history import AcceptedCall, Attempt, SessionAlert
from phonoprint.workers.model_registry import ModelRegistry
from phonoprint.workers.offline.scoring import score_trials
from phonoprint.workers.phone.state_machine import PhoneStateMachine
from phonoprint.workers.policy import Policy

LOCKOUT_POLICY = Policy(max_failed_attempts=2, attempt_window_seconds=100, lockout_seconds=50)


@pytest.fixture(scope="module")
def account(model, dev, target_trial):
    return create_account(model, dev, target_trial.model)


@pytest.fixture(scope="module")
def build_call(dev, target_trial):
    """Return a function that builds the messages of a claim on the target trial's account."""

    def build_call(session, call_id=target_trial.call, max_seconds=None, **options):
        playback = create_playback(dev, call_id, step_seconds=5, max_seconds=max_seconds)
        return build_messages(playback, session, target_trial.model, **options)

    return build_call


@pytest.fixture(scope="module")
def impostor_call(dev):
    return find_trial(dev, target=False).call


def get_outcome(engine, messages):
    return get_decision(send_messages(engine, messages)).outcome


def test_without_calibration_a_call_is_scored_but_not_accepted(model, account, build_call):
    expected = get_summary(run_state_machines(model, build_call("call"), account).results)
    uncalibrated = msgspec.structs.replace(account, threshold_offset=None)
    run = run_state_machines(model, build_call("call"), uncalibrated)
    assert (get_decision(run.results).outcome, get_decision(run.results).at) == (
        "not_calibrated",
        2.5,
    )
    assert get_summary(run.results).score == expected.score
    assert [record.is_failure for record in run.records] == [False]
    assert [sample.outcome for sample in run.samples] == ["not_calibrated"]


def test_score_and_the_engine_log_why_the_calibration_check_failed(
    model, dev, engine, messages, monkeypatch, caplog
):
    failed_check = calibration_check.CalibrationCheck(None, "the reason")
    monkeypatch.setattr(calibration_check, "check_calibration", lambda *_: failed_check)
    with caplog.at_level(logging.WARNING):
        assert {result.decision for result in score_trials(model, dev, 5)} == {"not_calibrated"}
        assert get_outcome(engine, messages) == "not_calibrated"
    assert caplog.text.count("the reason") == 2


def test_a_hang_up_between_the_thresholds_is_inconclusive_and_a_failure(
    model, target_trial, account, build_call
):
    strict_account = msgspec.structs.replace(account, threshold_offset=100.0)
    run = run_state_machines(model, build_call("call"), strict_account)
    assert run.records == [
        Attempt("call/decision/1", "call", target_trial.model, "inconclusive", True)
    ]
    assert [sample.is_failure for sample in run.samples] == [True]


@pytest.mark.parametrize("field_count", [10, 11], ids=["released", "unscreened"])
def test_evidence_without_an_offset_or_screening_never_accepts(
    model, account, build_call, field_count
):
    def remove_later_fields(evidence):
        if not isinstance(evidence, SpeakerEvidence):
            return evidence
        tag_and_fields = msgspec.msgpack.decode(encode_message(evidence))[: field_count + 1]
        return msgspec.msgpack.decode(encode_message(tag_and_fields), type=SpeakerEvidence)

    evidence = run_state_machines(model, build_call("call"), account).evidence
    machine = FusionStateMachine(ModelRegistry(model), Policy())
    for item in map(remove_later_fields, evidence):
        machine.receive_evidence(item)
    assert (item.threshold_offset == inf) == (field_count == 10)
    assert get_decision([each.payload.result for each in machine.flush()]).outcome == "inconclusive"


def test_a_replay_of_an_enrollment_call_or_an_accepted_call_is_not_accepted(
    engine, dev, target_trial, build_call
):
    assert get_outcome(engine, build_call("first")) == "accept"
    for index, call_id in enumerate([target_trial.call, dev.enroll[target_trial.model][0]]):
        results = send_messages(engine, build_call(f"{index}", call_id))
        assert (get_decision(results).outcome, get_alert_kinds(results)) == ("replay", ["replay"])


def test_a_replay_that_would_not_be_accepted_raises_an_alert_at_hang_up(
    model, dev, target_trial, account, build_call
):
    messages = build_call("call", dev.enroll[target_trial.model][0])
    run = run_state_machines(
        model, messages, msgspec.structs.replace(account, threshold_offset=1e3)
    )
    assert (get_summary(run.results).outcome, get_summary(run.results).alerts) == (
        "inconclusive",
        ["replay"],
    )
    assert run.records[-1] == SessionAlert(
        "call/alert-replay/1", "call", target_trial.model, "replay"
    )


def test_a_session_is_not_verified_against_its_own_speech(
    model, dev, target_trial, account, build_call
):
    session_id = dev.enroll[target_trial.model][0]  # other audio, so only the id can match
    run = run_state_machines(model, build_call(session_id), account)
    assert get_decision(run.results).outcome == "replay"


def test_extending_a_voiceprint_from_an_accepted_session_raises_no_alert(
    model, dev, target_trial, account, build_call
):
    *messages, end = build_call(target_trial.call)
    machine = PhoneStateMachine(ModelRegistry(model), Policy())
    for message in messages:
        machine.receive_message(message)
    machine.set_accounts(model, {target_trial.model: account})
    machine.flush()
    voiceprint = model.speaker.enroll_speaker({target_trial.call: dev.calls[target_trial.call]}, "")
    machine.invalidate_voiceprints([target_trial.model])
    extended = msgspec.structs.replace(account, voiceprints=[voiceprint])
    machine.set_accounts(model, {target_trial.model: extended})
    machine.receive_message(end)
    assert not machine.flush()[-1].payload.is_replay


def test_a_listed_voice_is_neither_accepted_nor_enrolled(engine, dev, target_trial, build_call):
    calls = [dev.calls[call_id] for call_id in dev.enroll[target_trial.model]]
    engine.watch("case-1", calls)
    decision = get_decision(send_messages(engine, build_call("call")))
    assert (decision.outcome, decision.alerts) == ("watchlist", ["watchlist"])
    with pytest.raises(EnrolmentRefused) as error:
        engine.enrol("second account", [dev.calls[target_trial.call]])
    assert error.value.outcome == "on_watchlist"


def test_repeated_failures_lock_an_account_until_the_lockout_ends(
    model, dev, target_trial, build_call, impostor_call
):
    engine = create_engine(model, dev, [target_trial.model], LOCKOUT_POLICY)
    open_message, *later_messages = build_call("already open")
    send_messages(engine, [open_message])
    assert get_outcome(engine, build_call("1", impostor_call)) == "reject"
    second_results = send_messages(engine, build_call("2", impostor_call))
    assert get_summary(second_results).score is not None and not get_alert_kinds(second_results)
    engine.tick(49)
    for messages in (later_messages, build_call("locked")):
        results = send_messages(engine, messages)
        assert (get_decision(results).outcome, get_summary(results).score) == (
            "too_many_attempts",
            None,
        )
        assert get_alert_kinds(results) == ["too_many_attempts"]
    engine.tick(1)
    assert get_outcome(engine, build_call("unlocked")) == "accept"


@pytest.mark.parametrize(("max_seconds", "is_failure"), [(0.001, False), (3, True)])
def test_a_timeout_is_a_failure_only_if_speech_was_scored(
    model, dev, target_trial, build_call, max_seconds, is_failure
):
    policy = Policy(max_failed_attempts=1)
    engine = create_engine(model, dev, [target_trial.model], policy)
    send_messages(engine, build_call("abandoned", max_seconds=max_seconds)[:-1])
    engine.tick(policy.idle_timeout)
    assert get_decision(engine.results()).outcome == "timed_out"
    expected = "too_many_attempts" if is_failure else "accept"
    assert get_outcome(engine, build_call("next")) == expected


def test_a_dry_run_is_marked_and_neither_reads_nor_writes_history(model, account, build_call):
    live = run_state_machines(model, build_call("call"), account)
    attempt, accepted_call = live.records
    assert (attempt.is_failure, type(accepted_call)) == (False, AcceptedCall)
    with_history = msgspec.structs.replace(
        account,
        is_locked=True,
        recent_fingerprints=[accepted_call.fingerprint],
        threshold_offset=None,
        dry_run_threshold_offset=account.threshold_offset,
    )
    dry = run_state_machines(model, build_call("call", dry_run=True), with_history)
    assert (dry.records, dry.samples) == ([], [])
    marked_results = [msgspec.structs.replace(result, dry_run=True) for result in live.results]
    assert index_by_id(dry.results) == index_by_id(marked_results)
    assert not any(result.dry_run for result in live.results)


def test_an_open_message_without_the_later_fields_has_its_released_encoding():
    fields = msgspec.msgpack.decode(encode_message(Open(session="call", streams=())))
    assert list(fields)[-1] == "correlation_id"


def test_a_fusion_row_contains_a_fingerprint_only_while_it_is_out_of_order(
    model, account, build_call
):
    *earlier, final = run_state_machines(model, build_call("call"), account).evidence
    machine = FusionStateMachine(ModelRegistry(model), Policy())
    for items, expected in (([final], True), (earlier, False)):
        for item in items:
            machine.receive_evidence(item)
        machine.flush()
        assert contains_fingerprint(machine.take_snapshot()["call"]) == expected
    assert isinstance(machine.pop_history_records()[-1], AcceptedCall)
