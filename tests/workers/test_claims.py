"""A late claim needs the recent speech to match, and a mistyped claim can be corrected."""

import random

import msgspec
import pytest
from support.messages import (
    build_messages,
    create_account,
    create_playback,
    find_trial,
    get_alert_kinds,
    get_decision,
    get_summary,
    index_by_id,
    run_state_machines,
    send_messages,
)

from phonoprint.daemon.result_tracker import SessionResults
from phonoprint.model import Model
from phonoprint.schemas.messages import Claim, Open
from phonoprint.schemas.results import Decision
from phonoprint.schemas.writer import SessionWriter


@pytest.fixture(scope="module")
def build_handover(dev, target_trial):
    """Return a function that builds a call: the customer, then a second caller.

    The second caller claims the customer's account after `second_seconds`, and speaks to the end.
    """

    def build_handover(second_call_id, second_seconds, first_seconds=30):
        first, messages = dev.calls[target_trial.call], []
        writer = SessionWriter(Open(session="call", streams=tuple(first.streams)), messages.append)
        for start in range(0, 50, 5):
            if start == first_seconds + second_seconds:
                writer.claim(target_trial.model)
            for stream, phones in (
                first if start < first_seconds else dev.calls[second_call_id]
            ).streams.items():
                mask = (phones.ends > start) & (phones.ends <= start + 5)
                labels = [phones.alphabet[label_id] for label_id in phones.ids[mask]]
                columns = phones.starts[mask], phones.ends[mask], phones.log_likelihoods[mask]
                writer.send_phones(stream, labels, *columns, until=start + 5)
        writer.end()
        return messages

    return build_handover


@pytest.mark.parametrize("seconds", [5, 10, 15])
@pytest.mark.parametrize("is_genuine", [True, False])
def test_a_late_claim_is_accepted_only_from_the_customer_in_any_order(
    model, dev, target_trial, build_handover, seconds, is_genuine
):
    messages = build_handover(find_trial(dev, is_genuine).call, seconds, 10 if is_genuine else 30)
    account = create_account(model, dev, target_trial.model)
    expected = run_state_machines(model, messages, account).results
    assert (get_decision(expected).outcome == "accept") == is_genuine
    (claim,) = [message for message in messages if isinstance(message, Claim)]
    others = [message for message in messages if message is not claim]
    random.Random(seconds).shuffle(others)
    for options in ({"flush_interval": 1000}, {"restores_state": True}):
        results = run_state_machines(model, [claim, *others], account, **options).results
        assert index_by_id(results) == index_by_id(expected)


def test_a_claim_without_a_time_is_late_even_behind_a_backlog(
    model, dev, target_trial, build_handover
):
    messages = build_handover(find_trial(dev, target=False).call, 10)
    untimed_claim = Claim(session="call", claim=target_trial.model)
    messages = [untimed_claim if isinstance(each, Claim) else each for each in messages]
    account = create_account(model, dev, target_trial.model)
    results = run_state_machines(model, messages, account, flush_interval=1000).results
    assert get_decision(results).outcome != "accept"


def build_corrections(dev, trial, names):
    """Return a call that opens with the first of `names`, and claims another every 5 s."""
    first_name, *later_names = names
    messages = build_messages(create_playback(dev, trial.call), claim=first_name)
    for number, name in enumerate(later_names, 1):
        index = next(i for i, each in enumerate(messages) if getattr(each, "until", 0) > 5 * number)
        messages.insert(index, Claim(session="call", claim=name, at=5.0 * number))
    return messages


@pytest.mark.parametrize("is_batched", [True, False])
def test_a_claim_that_is_not_enrolled_can_be_corrected(engine, dev, target_trial, is_batched):
    messages = build_corrections(dev, target_trial, ["typo 1", "typo 2", target_trial.model])
    if is_batched:
        for message in messages:
            engine.send(message)
    results = engine.results() + send_messages(engine, messages)  # duplicates are ignored
    decisions = [result for result in results if isinstance(result, Decision)]
    assert [(each.id, each.claim, each.outcome) for each in decisions] == [
        ("call/decision", "typo 1", "not_enrolled"),
        ("call/decision-1", "typo 2", "not_enrolled"),
        ("call/decision-2", target_trial.model, "accept"),
    ]
    assert [decision.at for decision in decisions[:2]] == [2.5, 7.5]
    summary = get_summary(results)
    assert (summary.claim, summary.outcome, summary.alerts) == (target_trial.model, "accept", [])
    tracked = SessionResults()
    for result in [result for result in results if result is not decisions[0]]:
        tracked.record_result(result)
    assert not tracked.is_finished
    tracked.record_result(decisions[0])
    assert tracked.is_finished and tracked.decision is decisions[-1]


def test_a_third_correction_is_an_identity_change(engine, dev, target_trial):
    messages = build_corrections(dev, target_trial, ["1", "2", "3", target_trial.model])
    results = send_messages(engine, messages)
    assert [each.outcome for each in results if isinstance(each, Decision)] == ["not_enrolled"] * 3
    assert (get_alert_kinds(results), get_summary(results).claim) == (["identity_changed"], "3")


def test_a_correction_may_arrive_before_the_open_message(engine, dev, target_trial):
    open_message, *messages = build_messages(create_playback(dev, target_trial.call), claim="typo")
    claim = Claim(session="call", claim=target_trial.model)
    summary = get_summary(send_messages(engine, [claim, open_message, *messages]))
    assert (summary.outcome, summary.claim_index) == ("accept", 1)


def test_fusion_does_not_move_an_accept_to_a_later_claim(model, dev, target_trial, messages):
    account = create_account(model, dev, target_trial.model)

    def correct_final_claim(evidence):
        if getattr(evidence, "close_info", None):
            return msgspec.structs.replace(evidence, claim="other", claim_index=1)
        return evidence

    run = run_state_machines(model, messages, account, transform_evidence=correct_final_claim)
    summary = get_summary(run.results)
    assert (summary.claim, summary.alerts) == (target_trial.model, ["identity_changed"])


@pytest.mark.parametrize("stream", ["en", "xx"])
def test_with_no_speaker_model_an_enrolled_claim_ends_before_hang_up(stream):
    messages = []
    writer = SessionWriter(Open(session="call", streams=(stream,), claim="ada"), messages.append)
    writer.send_phones(stream, ["AA"], [1], [2], until=3)
    decision = get_decision(run_state_machines(Model.default(), messages, "not_calibrated").results)
    assert (decision.outcome, decision.at) == ("not_calibrated", 2.5)
