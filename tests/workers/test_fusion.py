"""The fusion state machine isolates faults by session, and never loads a model."""

import gc

import msgspec
import pytest
from support.messages import create_account, get_decision, get_summary, index_by_id

from phonoprint.model import Model
from phonoprint.schemas.evidence import SpeakerEvidence, WatchlistMatch, WordEvidence
from phonoprint.schemas.results import Confidences
from phonoprint.workers.fusion.state_machine import FusionStateMachine
from phonoprint.workers.model_registry import ModelNotLoadedError, ModelRegistry
from phonoprint.workers.phone.state_machine import PhoneStateMachine
from phonoprint.workers.policy import Policy

CORRUPTIONS = {
    "truncated scores": {"scores": b"x"},
    "invalid watchlist match": {"watchlist_match": WatchlistMatch("name", b"x", list_size=1)},
}


@pytest.fixture
def evidence(model, dev, target_trial, messages):
    """The evidence of a session that is accepted before its end."""
    machine = PhoneStateMachine(ModelRegistry(model), Policy())
    for message in messages:
        machine.receive_message(message)
    machine.set_accounts(
        model, {target_trial.model: create_account(model, dev, target_trial.model)}
    )
    return [output.payload for output in machine.flush()]


@pytest.fixture
def machine(model):
    return FusionStateMachine(ModelRegistry(model), Policy())


def copy_evidence(evidence, **context_fields):
    replace = msgspec.structs.replace
    return [replace(item, context=replace(item.context, **context_fields)) for item in evidence]


def find_decisive_index(evidence):
    return next(
        index
        for index, item in enumerate(evidence)
        if isinstance(item, SpeakerEvidence) and item.is_decisive
    )


def process_evidence(machine, evidence):
    for item in evidence:
        machine.receive_evidence(item)
    return machine.flush()


def get_results(outputs, session_id):
    results = [output.payload.result for output in outputs]
    return [result for result in results if result.session == session_id]


@pytest.mark.parametrize("corruption", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_a_fault_at_the_deciding_point_fails_only_that_session(machine, evidence, corruption):
    expected = index_by_id(get_results(process_evidence(machine, evidence), "call"))
    assert expected["decision"].outcome == "accept"
    faulty, index = copy_evidence(evidence, session="faulty"), find_decisive_index(evidence)
    faulty[index] = msgspec.structs.replace(faulty[index], **corruption)
    outputs = process_evidence(machine, faulty + copy_evidence(evidence, session="healthy"))
    assert index_by_id(get_results(outputs, "healthy")) == expected
    results = get_results(outputs, "faulty")
    decision, summary = get_decision(results), get_summary(results)
    assert (decision.outcome, decision.score) == ("failed", None)
    assert (summary.outcome, summary.ending) == ("failed", "failed")
    assert summary is results[-1]
    assert summary.utterances == sum(isinstance(result, Confidences) for result in results)
    for output in outputs:
        assert output.requires_checkpoint == (output.payload.result.session == "faulty")
    assert machine.open_session_count == 0


def test_a_failed_session_is_not_accepted_after_a_restart(model, machine, evidence):
    words = next(item for item in evidence if isinstance(item, WordEvidence))
    outputs = process_evidence(machine, [msgspec.structs.replace(words, features=b"x")])
    assert get_decision(get_results(outputs, "call")).outcome == "failed"
    rows = machine.take_snapshot(nondeterministic_only=True)
    restored = FusionStateMachine(ModelRegistry(model), Policy(), header=machine.header, rows=rows)
    assert process_evidence(restored, evidence) == []
    assert restored.open_session_count == 0


def test_a_fault_after_the_decision_does_not_revise_it(machine, evidence):
    evidence[-1] = msgspec.structs.replace(evidence[-1], scores=b"x")
    results = get_results(process_evidence(machine, evidence), "call")
    summary = get_summary(results)
    assert get_decision(results).outcome == "accept"
    assert (summary.outcome, summary.ending, summary.score) == ("accept", "failed", None)


def test_a_fault_after_the_summary_publishes_no_second_summary(machine, evidence):
    words = next(item for item in evidence if isinstance(item, WordEvidence))
    late_words = msgspec.structs.replace(words, index=10_000, features=b"x")
    results = get_results(process_evidence(machine, [*evidence, late_words]), "call")
    assert get_summary(results).ending == "hang_up"


def test_a_missing_model_is_reported_and_then_pinned_for_a_limited_time(model, evidence):
    registry = ModelRegistry(Model.default())
    machine = FusionStateMachine(registry, Policy())
    assert machine.pin_models(evidence) == {model.version}
    with pytest.raises(ModelNotLoadedError, match=model.version):
        machine.receive_evidence(evidence[0])
    assert machine.take_snapshot() == {}
    loaded_model = registry.add_model(Model.from_bytes(model.to_bytes()))
    assert machine.pin_models(evidence) == set()
    del loaded_model
    gc.collect()
    assert (
        get_decision(get_results(process_evidence(machine, evidence), "call")).outcome == "accept"
    )
    machine.advance_clock(600)
    gc.collect()
    assert registry.find_model(model.version) is None
