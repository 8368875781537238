"""The library API takes every field of `Open`, and a policy's rate is validated early."""

import msgspec
import pytest
from support.messages import create_playback, get_decision

from phonoprint.errors import BadInput
from phonoprint.schemas.results import Update
from phonoprint.speaker.options import MIN_FALSE_ACCEPT_RATE
from phonoprint.workers.engine import Engine
from phonoprint.workers.policy import Policy


@pytest.mark.parametrize("updates", [True, False])
def test_open_takes_every_field_of_the_open_message(engine, dev, target_trial, updates):
    session = engine.open(
        streams=list(dev.calls[target_trial.call].streams),
        claim=target_trial.model,
        words=True,
        features=True,
        updates=updates,
        route="ivr",
        correlation_id="ticket-7",
    )
    list(create_playback(dev, target_trial.call).play(session))
    results = engine.results()
    assert get_decision(results).correlation_id == "ticket-7"
    assert any(isinstance(result, Update) for result in results) == updates


def test_a_false_accept_rate_that_the_sequential_test_rejects_is_invalid_in_a_policy(model):
    with pytest.raises(msgspec.ValidationError, match="false_accept_rate"):
        msgspec.convert({"false_accept_rate": MIN_FALSE_ACCEPT_RATE / 10}, Policy)
    with pytest.raises(BadInput, match="1e-10"):
        Engine(model, Policy(false_accept_rate=1e-10))
    policy = msgspec.convert({"false_accept_rate": MIN_FALSE_ACCEPT_RATE}, Policy)
    assert model.speaker.create_sequential_test(policy.false_accept_rate)
