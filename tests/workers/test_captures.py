"""Captures and samples contain the recognizer's own output, whatever the model knows."""

from dataclasses import replace

import pytest
from support.messages import (
    build_messages,
    create_account,
    create_playback,
    find_trial,
    repeat_call,
    run_state_machines,
)

from phonoprint.data.call import Call
from phonoprint.model import Model
from phonoprint.schemas import limits
from phonoprint.schemas.capture import CaptureRequest
from phonoprint.schemas.messages import Open
from phonoprint.schemas.writer import SessionWriter
from phonoprint.workers.model_registry import ModelRegistry
from phonoprint.workers.offline.playback import CallPlayback
from phonoprint.workers.phone.state_machine import PhoneStateMachine
from phonoprint.workers.policy import Policy

REQUEST = CaptureRequest(session="call", request=b"1")


@pytest.mark.parametrize("has_speaker_model", [True, False])
def test_a_capture_has_the_real_labels_of_every_stream(model, dev, target_trial, has_speaker_model):
    streams = dict(dev.calls[target_trial.call].streams)
    streams["xx"] = streams.pop("de")
    alphabet = [
        f"new {label}" if i % 2 else label for i, label in enumerate(streams["en"].alphabet)
    ]
    streams["en"] = replace(streams["en"], alphabet=alphabet)
    open_message, *messages = build_messages(CallPlayback(Call(streams), step_seconds=4))
    run = run_state_machines(
        model if has_speaker_model else Model.default(),
        [open_message, REQUEST, *messages],
        restores_state=True,
    )
    (reply,) = run.capture_replies
    captured = Call.from_bytes(reply.call).streams
    assert captured.keys() == streams.keys()
    for stream, phones in captured.items():
        assert 28 < phones.ends[-1] < 50, "the reply comes after 30 s of speech, before hang-up"
        assert phones.labels == streams[stream].labels[: len(phones)]
        expected = streams[stream].log_likelihoods[: len(phones)]
        assert phones.log_likelihoods == pytest.approx(expected, rel=1e-6)


def test_a_capture_reports_the_claim_outcome_and_alerts(model, dev, target_trial):
    playback = create_playback(dev, dev.enroll[target_trial.model][0])
    *messages, end = build_messages(playback, claim=target_trial.model)
    account = create_account(model, dev, target_trial.model)
    (reply,) = run_state_machines(model, [*messages, REQUEST, end], account).capture_replies
    assert (reply.claim, reply.session_outcome) == (target_trial.model, "replay")
    assert reply.alerts == ["replay"]


@pytest.mark.parametrize("stream", ["en", "xx"])
def test_unknown_labels_take_bounded_memory(model, stream):
    machine, sizes = PhoneStateMachine(ModelRegistry(model), Policy()), []
    writer = SessionWriter(Open(session="call", streams=(stream,)), machine.receive_message)
    for start in range(0, 30_000, 100):
        times = [(start + index) / 10 for index in range(101)]
        writer.send_phones(stream, map(str, range(start, start + 100)), times[:-1], times[1:])
        machine.flush()
        sizes.append(len(machine.take_snapshot()["call"]))
    assert max(sizes[200:]) < 1.1 * max(sizes[:100])
    machine.request_capture(REQUEST)
    writer.end()
    reply = machine.flush()[0].payload
    assert not reply.call or len(Call.from_bytes(reply.call).streams[stream].alphabet) <= (
        limits.MAX_LABELS_PER_STREAM
    )


def test_a_sample_has_the_last_thirty_seconds_of_speech(model, dev, target_trial):
    call = repeat_call(dev.calls[find_trial(dev, target=False).call], 3)
    messages = build_messages(CallPlayback(call, step_seconds=20), claim=target_trial.model)
    run = run_state_machines(model, messages, create_account(model, dev, target_trial.model))
    (sample,) = run.samples
    assert (sample.claim, sample.outcome, sample.is_failure) == (target_trial.model, "reject", True)
    sampled_call = Call.from_bytes(sample.call)
    assert sampled_call.streams["en"].labels[-100:] == call.streams["en"].labels[-100:]
    seconds = model.speaker.compute_speech_seconds(model.speaker.encode_call(sampled_call))
    assert seconds == pytest.approx(30, abs=1)


def test_samples_are_rate_limited(model, dev, target_trial):
    playback = create_playback(dev, find_trial(dev, False).call, step_seconds=10, max_seconds=10)
    accounts = {target_trial.model: create_account(model, dev, target_trial.model)}
    machine, sample_counts = PhoneStateMachine(ModelRegistry(model), Policy()), []
    for round_index in range(2):
        for index in range(25):
            for message in build_messages(playback, f"{round_index}-{index}", target_trial.model):
                machine.receive_message(message)
        machine.set_accounts(model, accounts)
        machine.flush()
        sample_counts.append(len(machine.pop_call_samples()))
        machine.advance_clock(10)
    assert sample_counts == [20, 5]
