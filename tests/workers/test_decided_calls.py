"""A decided call is scored less often, but its alerts and timeouts still apply."""

import msgspec
import pytest
from support.messages import advance_clock, build_messages, get_decision, repeat_call, send_messages

from phonoprint.errors import BadInput
from phonoprint.schemas import limits
from phonoprint.schemas.messages import Claim, PhoneChunk
from phonoprint.schemas.results import Alert
from phonoprint.workers.offline.playback import CallPlayback


@pytest.fixture
def long_call(dev, target_trial):
    """Two minutes with no words and no end."""
    playback = CallPlayback(repeat_call(dev.calls[target_trial.call], 3), max_seconds=120)
    return build_messages(playback, claim=target_trial.model)[:-1]


def send_in_real_time(engine, messages):
    results, clock = [], 0
    for message in messages:
        if isinstance(message, PhoneChunk) and message.until > clock:
            results, clock = results + advance_clock(engine, 1), clock + 1
        results += send_messages(engine, [message])
    return results


def get_until_seconds(message):
    return getattr(message, "until", 0)


@pytest.mark.parametrize("seq", [3, 131, 138, 145])
def test_a_lost_chunk_is_skipped_at_any_sequence_number(engine, long_call, seq):
    lost = next(message for message in long_call[1:] if message.seq == seq)
    send_in_real_time(
        engine,
        [
            message
            for message in long_call
            if message is not lost and get_until_seconds(message) <= lost.until + 1
        ],
    )
    advance_clock(engine, 11)
    with pytest.raises(BadInput, match="stopped waiting"):
        engine.send(lost)


@pytest.mark.parametrize("stop_seconds", [61, 64, 66, 69])
def test_a_stream_that_stops_after_the_decision_does_not_end_screening(
    engine, long_call, dev, target_trial, stop_seconds
):
    sent = [
        message
        for message in long_call
        if get_until_seconds(message) <= stop_seconds or message.stream != "ja"
    ]
    before = send_in_real_time(
        engine, [message for message in sent if get_until_seconds(message) <= 70]
    )
    assert get_decision(before).outcome == "accept"
    engine.watch("case-1", [dev.calls[call] for call in dev.enroll[target_trial.model]])
    (alert,) = send_in_real_time(
        engine, [message for message in sent if 70 < get_until_seconds(message) <= 95]
    )
    assert (type(alert), alert.kind) == (Alert, "watchlist")


def test_a_changed_claim_has_the_time_of_the_latest_scoring_point(engine, long_call):
    send_messages(engine, [message for message in long_call if get_until_seconds(message) <= 68])
    (alert,) = send_messages(engine, [Claim(session="call", claim="someone else")])
    assert (alert.kind, alert.at) == ("identity_changed", 67.5)


def test_decided_calls_stay_under_the_buffer_limit(engine, long_call, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BUFFERED_TOKENS_PER_PARTITION", 2000)
    sent = [
        msgspec.structs.replace(message, session=f"{index}")
        for message in long_call
        for index in range(10)
    ]
    results = send_in_real_time(engine, sent)
    assert [result.outcome for result in results if hasattr(result, "outcome")] == ["accept"] * 10
    assert engine.rejected == []
