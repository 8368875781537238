"""Results do not depend on chunking, order, duplicates or checkpoints."""

import random
from itertools import count, pairwise

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.messages import (
    build_messages,
    create_account,
    create_engine,
    create_playback,
    find_trial,
    get_utterances,
    index_by_id,
    send_messages,
)

from phonoprint.folder import DataFolder
from phonoprint.model import Model
from phonoprint.schemas.messages import End, Open, PhoneChunk, WordChunk
from phonoprint.schemas.writer import SessionWriter
from phonoprint.speaker import SpeakerOptions
from phonoprint.training import train
from phonoprint.workers.fusion.state_machine import FusionStateMachine
from phonoprint.workers.model_registry import ModelRegistry
from phonoprint.workers.offline.scoring import score_trials
from phonoprint.workers.phone.state_machine import PhoneStateMachine
from phonoprint.workers.policy import Policy

SEEDS = st.integers(0, 2**32)


@pytest.fixture(scope="module", params=["best", "paper", "llr-trigram"])
def any_model(request, simulated_directory, model):
    if request.param == "best":
        return model
    trained = train(
        [DataFolder(simulated_directory / "train")], SpeakerOptions(method=request.param)
    )
    return Model.from_bytes(trained.to_bytes())


def build_randomly_chunked_messages(directory, trial, session, rng, chunk_count):
    """Split each stream at independent random indices, and send no `until` times."""
    call, messages = directory.calls[trial.call], []
    open_message = Open(
        session=session, claim=trial.model, streams=tuple(call.streams), words=True, dry_run=True
    )
    writer = SessionWriter(open_message, messages.append)
    speech_segments = [tuple(segment) for segment in call.speech.tolist()]
    for stream, phones in call.streams.items():
        boundaries = [0, *sorted(rng.choices(range(len(phones)), k=chunk_count - 1)), len(phones)]
        columns = phones.labels, phones.starts, phones.ends, phones.log_likelihoods
        for start, end in pairwise(boundaries):
            writer.send_phones(
                stream, *(column[start:end] for column in columns), speech=speech_segments
            )
    for utterance in get_utterances(directory, trial.call):
        writer.send_words([utterance])
    writer.end()
    return messages


def test_any_chunking_order_and_repetition_gives_the_result_of_the_whole_call(any_model, dev):
    trials = [find_trial(dev, True), find_trial(dev, False)]
    engine, session_ids = create_engine(any_model, dev, {trial.model for trial in trials}), count()
    expected = {
        trial: index_by_id(
            send_messages(
                engine,
                build_randomly_chunked_messages(
                    dev, trial, f"{next(session_ids)}", random.Random(0), 1
                ),
            )
        )
        for trial in trials
    }
    target, impostor = expected.values()
    assert target["summary"].score > impostor["summary"].score
    assert impostor["decision"].outcome == "reject"

    @settings(max_examples=20)
    @given(st.sampled_from(trials), SEEDS, st.sampled_from([2, 7, 60, 400]))
    def check_results(trial, seed, chunk_count):
        rng = random.Random(seed)
        messages = build_randomly_chunked_messages(
            dev, trial, f"{next(session_ids)}", rng, chunk_count
        )
        messages += rng.sample(messages, len(messages) // 5)
        rng.shuffle(messages)
        results = send_messages(engine, messages)
        assert index_by_id(results) == expected[trial]
        assert len(results) == len(expected[trial])

    check_results()


def test_no_method_accepts_the_simulated_impostors(any_model, dev):
    results = zip(dev.trials, score_trials(any_model, dev), strict=True)
    outcomes = {result.decision for trial, result in results if not trial.target}
    assert "reject" in outcomes and outcomes <= {"reject", "inconclusive"}


@pytest.mark.parametrize("seconds", [None, 10, 13.37])
def test_offline_scores_are_those_of_live_sessions(any_model, dev, seconds):
    offline = score_trials(any_model, dev, seconds)[::23]
    engine = create_engine(any_model, dev, dev.enroll)
    for index, result in enumerate(offline):
        playback = create_playback(dev, result.call, max_seconds=seconds)
        live = index_by_id(
            send_messages(engine, build_messages(playback, f"{index}", result.model, dry_run=True))
        )
        assert (live["summary"].score, live["decision"].outcome) == (result.score, result.decision)


@settings(max_examples=10)
@given(seed=SEEDS)
def test_machines_restored_from_any_checkpoint_repeat_the_same_results(
    model, dev, target_trial, seed
):
    rng, registry = random.Random(seed), ModelRegistry(model)
    account = create_account(model, dev, target_trial.model)
    messages = build_messages(create_playback(dev, target_trial.call), claim=target_trial.model)

    def process_with_crashes(machine_type, inputs, crash_count):
        """Return every output. Each crash restores the last checkpoint and replays the input."""
        rows, header, acknowledged_count, index, payloads = {}, None, 0, 0, []
        machine = machine_type(registry, Policy())
        while index < len(inputs):
            if machine_type is PhoneStateMachine:
                machine.receive_message(inputs[index])
                machine.set_accounts(model, {target_trial.model: account})
            else:
                machine.receive_evidence(inputs[index])
            index += 1
            outputs = machine.flush()
            if any(output.requires_checkpoint for output in outputs) or rng.random() < 0.05:
                rows |= machine.take_snapshot()
                machine.confirm_snapshot()
                header, acknowledged_count = machine.header, rng.choice([acknowledged_count, index])
            payloads += [output.payload for output in outputs]
            if crash_count and rng.random() < 0.03:
                crash_count, index = crash_count - 1, acknowledged_count
                machine = machine_type(registry, Policy(), header=header, rows=rows)
        return payloads

    def compute_results(crash_count):
        evidence = process_with_crashes(PhoneStateMachine, messages, crash_count)
        routed_results = process_with_crashes(FusionStateMachine, evidence, crash_count)
        return index_by_id(routed.result for routed in routed_results)

    assert compute_results(crash_count=8) == compute_results(crash_count=0)


def test_a_chunk_repeated_under_a_new_sequence_number_counts_once(engine, messages):
    expected, counters, repeated = index_by_id(send_messages(engine, messages)), {}, []
    for message in messages:
        message = msgspec.structs.replace(message, session="again")
        if isinstance(message, PhoneChunk | WordChunk):
            counter = counters.setdefault(getattr(message, "stream", None), count())
            repeated += [msgspec.structs.replace(message, seq=next(counter)) for _ in range(2)]
        elif isinstance(message, End):
            totals = {stream: next(counter) for stream, counter in counters.items()}
            repeated.append(End(session="again", word_chunks=totals.pop(None), phone_chunks=totals))
        else:
            repeated.append(message)
    assert index_by_id(send_messages(engine, repeated)) == expected
