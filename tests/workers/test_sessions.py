"""A session with faulty input ends in a documented outcome, never in a false accept."""

import msgspec
import numpy as np
import pytest
from support.messages import (
    advance_clock,
    build_messages,
    create_engine,
    create_playback,
    find_trial,
    get_alert_kinds,
    get_decision,
    get_summary,
    index_by_id,
    repeat_call,
    send_messages,
    shift_call,
)

from phonoprint.errors import BadInput
from phonoprint.schemas import limits
from phonoprint.schemas.capture import CaptureRequest
from phonoprint.schemas.messages import Claim, End, Open, PhoneChunk, WordChunk
from phonoprint.schemas.results import Alert, Confidences, Decision, Update
from phonoprint.workers.model_registry import ModelRegistry
from phonoprint.workers.offline.playback import CallPlayback
from phonoprint.workers.phone.session import PhoneSession
from phonoprint.workers.phone.state_machine import PhoneStateMachine
from phonoprint.workers.policy import Policy


def is_stream_chunk(message, stream, seq=None):
    return (
        isinstance(message, PhoneChunk) and message.stream == stream and seq in (None, message.seq)
    )


def test_a_genuine_caller_is_accepted_and_words_are_scored_before_hang_up(engine, messages, model):
    early = send_messages(engine, messages[:-20])
    decision = get_decision(early)
    assert decision.outcome == "accept"
    assert decision.score >= decision.threshold
    assert set(decision.stream_scores) == set(messages[0].streams)
    assert 0 < decision.speech_seconds <= decision.at
    assert decision.model == model.version
    assert any(isinstance(result, Confidences) for result in early)
    assert all(result.at < decision.at for result in early if isinstance(result, Update))
    summary = get_summary(send_messages(engine, messages[-20:]))
    assert (summary.ending, summary.incomplete_streams) == ("hang_up", [])


@pytest.mark.parametrize(
    ("claim", "outcome"), [(None, "no_identity_claimed"), ("unknown speaker", "not_enrolled")]
)
def test_a_claim_that_cannot_be_tested_has_no_score(engine, dev, target_trial, claim, outcome):
    decision = get_decision(
        send_messages(engine, build_messages(create_playback(dev, target_trial.call), claim=claim))
    )
    assert (decision.outcome, decision.score) == (outcome, None)


@pytest.mark.parametrize("labels", [[], ["SIL"] * 60])
def test_silence_is_never_accepted(engine, target_trial, labels):
    session = engine.open(streams=["en"], claim=target_trial.model)
    session.send_phones("en", labels, range(len(labels)), range(1, len(labels) + 1), until=60)
    session.end()
    assert get_decision(engine.results()).outcome == "not_enough_speech"


@pytest.mark.parametrize("stream", ["en", "xx"])
def test_phones_that_the_model_does_not_know_are_reported(engine, target_trial, stream):
    session = engine.open(streams=[stream], claim=target_trial.model)
    times = np.arange(601) / 10
    session.send_phones(
        stream, [f"new{index % 500}" for index in range(600)], times[:-1], times[1:]
    )
    session.end()
    summary = get_summary(engine.results())
    assert (summary.outcome, summary.mismatched_streams) == ("phone_set_mismatch", [stream])


def test_a_chunk_that_never_comes_is_skipped_after_the_stream_timeout(engine, messages):
    (late,) = [message for message in messages if is_stream_chunk(message, "de", 1)]
    early = send_messages(
        engine, [message for message in messages if message is not late]
    ) + advance_clock(engine, 2)
    assert not early
    summary = get_summary(advance_clock(engine, 10))
    assert (summary.outcome, summary.incomplete_streams) == ("accept", ["de"])
    with pytest.raises(BadInput, match="stopped waiting"):
        engine.send(late)


def test_a_recognizer_that_stops_delays_the_decision_by_the_stream_timeout(engine, messages):
    live = [
        message
        for message in messages[:-1]
        if not is_stream_chunk(message, "ja") or message.seq < 2
    ]
    early = send_messages(engine, live) + advance_clock(engine, 9)
    assert not [result for result in early if isinstance(result, Decision)]
    words = [word for result in early if isinstance(result, Confidences) for word in result.words]
    assert words, "words wait only for the word timeout"
    assert "phones:ja" not in words[-1].evidence
    assert get_decision(advance_clock(engine, 2)).outcome == "accept"


def test_an_empty_stream_does_not_block_the_session(engine, messages):
    end = messages[-1]
    end.phone_chunks.pop("es")
    summary = get_summary(
        send_messages(
            engine, [message for message in messages if not is_stream_chunk(message, "es")]
        )
    )
    assert (summary.outcome, summary.incomplete_streams) == ("accept", ["es"])


def test_a_session_with_no_end_times_out_and_is_then_evicted(model):
    machine = PhoneStateMachine(ModelRegistry(model), Policy(idle_timeout=30, remember_closed=60))
    machine.receive_message(Open(session="quiet", streams=("en",)))
    machine.advance_clock(29)
    assert (machine.flush(), machine.open_session_count) == ([], 1)
    machine.advance_clock(1)
    (output,) = machine.flush()
    assert output.payload.close_info.reason == "timed_out"
    assert output.requires_checkpoint
    machine.advance_clock(60)
    assert machine.take_snapshot() == {"quiet": None}


def test_output_is_deferred_only_behind_deferred_output_of_the_same_session(model):
    machine = PhoneStateMachine(ModelRegistry(model), Policy())

    def find_deferred_sessions():
        for session_id in ("old", "new"):
            machine.request_capture(CaptureRequest(session=session_id, request=b""))
        outputs = machine.flush()
        assert len(outputs) == 2
        return [output.payload.session for output in outputs if output.requires_checkpoint]

    machine.receive_message(Open(session="old", streams=("en",)))
    machine.receive_message(End(session="old", phone_chunks={}))
    machine.flush()
    machine.take_snapshot()
    machine.confirm_snapshot()
    machine.receive_message(Open(session="new", streams=("en",), claim="first"))
    machine.set_accounts(model, {"first": "not_enrolled"})
    machine.take_snapshot(nondeterministic_only=True)
    machine.receive_message(End(session="new", phone_chunks={}))
    (output,) = machine.flush()  # too late for the snapshot that is being stored
    assert output.payload.close_info and output.requires_checkpoint
    machine.confirm_snapshot()
    assert find_deferred_sessions() == ["new"]
    machine.take_snapshot(nondeterministic_only=True)
    machine.confirm_snapshot()
    assert find_deferred_sessions() == []


def test_each_idle_session_times_out_from_its_last_message(model):
    machine, closed = PhoneStateMachine(ModelRegistry(model), Policy(idle_timeout=30)), {}
    senders = {0: "revived", 5: "quiet", 20: "revived", 70: "late"}
    for second in range(110):
        if second in senders:
            machine.receive_message(Open(session=senders[second], streams=("en",)))
        machine.advance_clock(1)
        closed |= {output.payload.context.session: second + 1 for output in machine.flush()}
    assert closed == {"quiet": 35, "revived": 50, "late": 100}


def test_a_timed_out_session_is_not_accepted_and_its_late_input_is_rejected(engine, messages):
    send_messages(engine, messages[:11])
    assert get_decision(advance_clock(engine, 300)).outcome == "timed_out"
    with pytest.raises(BadInput, match="has closed"):
        engine.send(messages[20])


def test_chunks_of_a_session_that_never_opens_are_rejected(engine, messages):
    send_messages(engine, messages[1:11])
    assert get_decision(advance_clock(engine, 300)).outcome == "timed_out"
    assert len(engine.rejected) == 10


def test_a_clock_that_starts_far_from_zero_changes_nothing(engine, dev, target_trial):
    def compute_summary(seconds):
        playback = CallPlayback(shift_call(dev.calls[target_trial.call], seconds))
        return get_summary(
            send_messages(
                engine, build_messages(playback, f"{seconds}", target_trial.model, dry_run=True)
            )
        )

    near, far = compute_summary(0), compute_summary(1_799_999_990)
    assert (far.score, far.outcome) == (near.score, "accept")
    assert far.at == pytest.approx(near.at + 1_799_999_990, abs=0.01)


def test_a_clock_that_jumps_ten_minutes_is_one_long_pause(engine, dev, target_trial):
    playback = CallPlayback(
        shift_call(dev.calls[target_trial.call], 600, after_seconds=3), step_seconds=1000
    )
    summary = get_summary(send_messages(engine, build_messages(playback, claim=target_trial.model)))
    assert summary.outcome == "accept"
    assert summary.speech_seconds < 70 < 600 < summary.at


def test_times_in_milliseconds_are_rejected(engine):
    session = engine.open(streams=["en"])
    with pytest.raises(BadInput, match="times are in seconds"):
        session.send_phones("en", ["AA", "B"], [0, 90_000], [90_000, 90_100])


def test_a_late_claim_is_tested_on_all_the_speech(engine, messages, target_trial):
    on_time = get_summary(send_messages(engine, messages))
    late = [msgspec.structs.replace(message, session="late") for message in messages]
    late[0].claim = None
    late.insert(300, Claim(session="late", claim=target_trial.model))
    summary = get_summary(send_messages(engine, late))
    assert (summary.outcome, summary.score) == ("accept", on_time.score)


@pytest.mark.parametrize(("index", "outcome"), [(2, "identity_changed"), (-1, "accept")])
def test_a_changed_claim_raises_an_alert(engine, messages, target_trial, index, outcome):
    messages.insert(index, Claim(session="call", claim="someone else"))
    results = send_messages(engine, messages)
    assert (get_decision(results).outcome, get_decision(results).claim) == (
        outcome,
        target_trial.model,
    )
    assert get_alert_kinds(results) == ["identity_changed"]


@pytest.mark.parametrize("same_claim", [True, False])
@pytest.mark.parametrize("first_call_ended", [True, False])
def test_another_call_under_a_used_id_is_rejected(
    engine, messages, dev, target_trial, same_claim, first_call_ended
):
    results = send_messages(engine, messages if first_call_ended else messages[:21])
    other = next(call for call in dev.calls if call != target_trial.call)
    rejected_count = 0
    for message in build_messages(
        create_playback(dev, other), claim=target_trial.model if same_claim else "x"
    ):
        try:
            results += send_messages(engine, [message])
        except BadInput:
            rejected_count += 1
    results += engine.results()
    assert rejected_count > 300
    assert get_alert_kinds(results) == ["session_reused"]
    assert get_decision(results).outcome == ("accept" if first_call_ended else "session_reused")


def test_a_voiceprint_deleted_during_a_call_is_no_longer_used(engine, messages, target_trial):
    send_messages(engine, messages[:11])
    engine.forget(target_trial.model)
    assert get_decision(send_messages(engine, messages[11:])).outcome == "not_enrolled"


def test_input_that_the_open_message_does_not_declare_is_rejected_before_or_after_it(engine):
    chunk = PhoneChunk(session="s", stream="de", seq=0, labels=[], starts=[], ends=[])
    words = WordChunk(session="s", seq=0, utterances=[])
    send_messages(engine, [chunk, words, Open(session="s", streams=("en",))])
    assert [item.message for item in engine.rejected] == [chunk, words]
    for message in (chunk, words):
        with pytest.raises(BadInput, match="open"):
            engine.send(message)


def test_sessions_past_the_limit_end_as_overloaded_immediately(model, dev):
    engine = create_engine(model, dev, [], Policy(max_open_sessions=2))
    first, _, third = (engine.open(streams=["en"], claim="x") for _ in range(3))
    decision = get_decision(engine.results())
    assert (decision.session, decision.outcome) == (third.id, "overloaded")
    first.end()
    engine.results()
    engine.open(streams=["en"])
    assert engine.results() == []


def test_input_that_waits_for_a_gap_is_limited_but_the_gap_can_still_be_filled(engine):
    def build_chunk(seq):
        times = (seq * 5000 + np.arange(5001)) / 100
        columns = {"labels": ["AA"] * 5000, "starts": times[:-1], "ends": times[1:]}
        return PhoneChunk(session="s", stream="en", seq=seq, **columns)

    engine.send(Open(session="s", streams=("en",)))
    buffered_count = limits.MAX_BUFFERED_TOKENS_PER_SESSION // 5000
    for seq in range(1, buffered_count + 1):
        engine.send(build_chunk(seq))
    engine.tick(0)
    with pytest.raises(BadInput, match="too much input waits"):
        engine.send(build_chunk(buffered_count + 1))
    results = send_messages(
        engine, [build_chunk(0), End(session="s", phone_chunks={"en": buffered_count + 1})]
    )
    assert get_summary(results).incomplete_streams == []


def test_a_long_call_keeps_no_more_state_than_a_short_one(model, dev, target_trial):
    call = repeat_call(dev.calls[target_trial.call], 40)
    machine, sizes = PhoneStateMachine(ModelRegistry(model), Policy()), []
    for message in build_messages(CallPlayback(call, step_seconds=70))[:-1]:
        machine.receive_message(message)
        machine.flush()
        sizes.append(len(machine.take_snapshot()["call"]))
    assert max(sizes[-50:]) < 1.1 * max(sizes[:50])


def test_a_fault_in_one_session_closes_only_that_session(engine, messages, monkeypatch):
    process_input = PhoneSession.process_input

    def process_or_raise(session, outputs):
        if session.context.session == "faulty":
            raise ZeroDivisionError
        process_input(session, outputs)

    monkeypatch.setattr(PhoneSession, "process_input", process_or_raise)
    engine.open(streams=["en"], claim=messages[0].claim, session="faulty")
    results = send_messages(engine, messages)
    outcomes = {
        result.session: result.outcome for result in results if isinstance(result, Decision)
    }
    assert outcomes == {"faulty": "failed", "call": "accept"}


def test_features_and_correlation_id_are_included_on_request(engine, dev, target_trial, model):
    sent = build_messages(
        create_playback(dev, target_trial.call), features=True, correlation_id="ticket-7"
    )
    results = index_by_id(send_messages(engine, sent))
    assert {result.correlation_id for result in results.values()} == {"ticket-7"}
    word = results["confidences-0"].words[0]
    assert tuple(word.features) == model.confidence.feature_names
    assert word.accepted == (word.confidence >= 0.5)


def test_a_change_of_speaker_raises_an_alert(engine, dev, target_trial):
    target_call, other = dev.calls[target_trial.call], dev.calls[find_trial(dev, target=False).call]
    session = engine.open(streams=list(target_call.streams), claim=target_trial.model)
    for call in (target_call, shift_call(other, 70)):
        for stream, phones in call.streams.items():
            session.send_phones(
                stream, phones.labels, phones.starts, phones.ends, phones.log_likelihoods
            )
    session.end()
    results = engine.results()
    (alert,) = [result for result in results if isinstance(result, Alert)]
    assert (get_decision(results).outcome, alert.kind) == ("accept", "speaker_changed")
    assert 70 < alert.at <= 100


def test_a_caller_on_the_watchlist_raises_an_alert_whatever_the_decision(engine, dev, target_trial):
    impostor = find_trial(dev, target=False).call
    name = dev.utt2spk[impostor]
    engine.watch("case-1", [dev.calls[call] for call in dev.enroll[name]])
    results = send_messages(
        engine, build_messages(create_playback(dev, impostor), "fraud", target_trial.model)
    )
    (alert,) = [result for result in results if isinstance(result, Alert)]
    assert (get_decision(results).outcome, alert.suspect) == ("reject", "case-1")
    assert (
        get_alert_kinds(
            send_messages(
                engine,
                build_messages(create_playback(dev, target_trial.call), claim=target_trial.model),
            )
        )
        == []
    )
