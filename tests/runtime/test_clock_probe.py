"""The partition's clock and lag, as measured by probes."""

import pytest
from support.runtime import ManualClock

from phonoprint.daemon.runtime.clock_probe import ClockProbe


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def tokens():
    return []


@pytest.fixture
def probe(tokens, clock):
    return ClockProbe(tokens.append, clock)


@pytest.mark.parametrize(("delay_seconds", "expected_step"), [(0.5, 0.5), (20, 1.5)])
def test_a_reply_advances_the_clock_once_by_a_bounded_step(
    probe, tokens, clock, delay_seconds, expected_step
):
    probe.send_if_due(is_active=True, can_publish=True)
    clock.advance(delay_seconds)
    (token,) = tokens
    assert probe.handle_reply(b"another consumer's token") is None
    assert (probe.handle_reply(token), probe.lag_seconds) == (expected_step, delay_seconds)
    assert probe.handle_reply(token) is None


def test_lag_keeps_growing_while_lost_probes_are_sent_again(probe, tokens, clock):
    for _ in range(101):
        probe.send_if_due(is_active=True, can_publish=True)
        clock.advance(1)
    assert (probe.lag_seconds, len(tokens)) == (100, 4)


def test_a_standby_sends_a_probe_every_time_that_it_can_publish(probe, tokens):
    for can_publish in (True, False, True):
        probe.send_if_due(is_active=False, can_publish=can_publish)
    assert len(tokens) == 2


def test_a_discarded_probe_is_replaced_at_once(probe, tokens):
    probe.send_if_due(is_active=False, can_publish=True)
    probe.discard_pending()
    probe.send_if_due(is_active=True, can_publish=True)
    discarded_token, pending_token = tokens
    assert (probe.handle_reply(discarded_token), probe.handle_reply(pending_token)) == (None, 0)
