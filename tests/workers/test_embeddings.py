"""Embeddings are ordered, stored and scored as phones are."""

import json
import random
import shutil
import zlib
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.messages import (
    advance_clock,
    build_messages,
    create_account,
    create_engine,
    find_trial,
    get_decision,
    get_summary,
    index_by_id,
    run_state_machines,
    send_messages,
    shift_call,
)

from phonoprint.data.call import Call
from phonoprint.errors import BadInput
from phonoprint.folder import DataFolder
from phonoprint.model import Model
from phonoprint.schemas.capture import CaptureRequest
from phonoprint.schemas.messages import EmbeddingChunk, Open
from phonoprint.schemas.writer import SessionWriter
from phonoprint.training import train
from phonoprint.workers.model_registry import ModelRegistry
from phonoprint.workers.offline.evaluation import evaluate_speakers
from phonoprint.workers.offline.playback import CallPlayback
from phonoprint.workers.offline.scoring import score_trials
from phonoprint.workers.phone.state_machine import PhoneStateMachine
from phonoprint.workers.policy import Policy

STREAM, DIMENSION = "voice", 24


def copy_with_embeddings(source, destination):
    """Copy a data directory without words, and give each call a vector every 3 s."""
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns("embeddings.*", "words.*"))
    rng, lines = np.random.default_rng(zlib.crc32(source.name.encode())), []
    for call_id, speaker in DataFolder(source).utt2spk.items():
        mean = np.random.default_rng(zlib.crc32(speaker.encode())).normal(size=DIMENSION)
        mean += rng.normal(scale=0.3, size=DIMENSION)
        for start in range(0, 39, 3):
            vector = rng.normal(mean, 0.5).round(3).tolist()
            fields = {"start": start, "end": start + 3, "speech_seconds": 2.5, "vector": vector}
            lines.append(json.dumps({"call": call_id, **fields}))
    (destination / f"embeddings.{STREAM}.jsonl").write_text("\n".join(lines))
    return DataFolder(destination)


@pytest.fixture(scope="module")
def embedding_dev(simulated_directory, tmp_path_factory):
    return copy_with_embeddings(simulated_directory / "dev", tmp_path_factory.mktemp("x") / "dev")


@pytest.fixture(scope="module")
def fused_model(simulated_directory, tmp_path_factory):
    destination = tmp_path_factory.mktemp("x") / "train"
    return train([copy_with_embeddings(simulated_directory / "train", destination)])


@pytest.fixture(scope="module")
def call(embedding_dev, target_trial):
    return embedding_dev.calls[target_trial.call]


@pytest.fixture(scope="module")
def account(fused_model, embedding_dev, target_trial):
    return create_account(fused_model, embedding_dev, target_trial.model)


def build_randomly_chunked_messages(call, claim, rng, chunk_count):
    """Split each stream at independent random indices, and send no `until` times."""
    messages = []
    open_message = CallPlayback(call).create_open_message("call", claim)
    writer = SessionWriter(open_message, messages.append)
    for stream, records in (call.streams | call.embeddings).items():
        if stream in call.streams:
            send_chunk = writer.send_phones
            columns = records.labels, records.starts, records.ends, records.log_likelihoods
        else:
            send_chunk = writer.send_embeddings
            columns = records.vectors, records.starts, records.ends, records.speech_seconds
        indices = sorted(rng.choices(range(len(records)), k=chunk_count - 1))
        for start, end in pairwise([0, *indices, len(records)]):
            send_chunk(stream, *(column[start:end] for column in columns))
    writer.end()
    return messages


@pytest.mark.slow
@pytest.mark.parametrize("has_phones", [True, False])
def test_any_chunking_order_redelivery_and_restart_gives_the_same_results(
    fused_model, account, call, has_phones
):
    call = call if has_phones else replace(call, streams={})
    whole_call = build_randomly_chunked_messages(call, "ada", random.Random(0), 1)
    expected = run_state_machines(fused_model, whole_call, account)
    summary = get_summary(expected.results)
    assert (summary.outcome, summary.stream_scores.keys()) == ("accept", {*call.streams, STREAM})
    assert sum(summary.stream_scores.values()) == pytest.approx(summary.score)

    @settings(max_examples=15)
    @given(st.integers(0, 2**32), st.sampled_from([2, 7, 40]), st.sampled_from([1, 9, 500]))
    def check_results(seed, chunk_count, flush_interval):
        rng = random.Random(seed)
        messages = build_randomly_chunked_messages(call, "ada", rng, chunk_count)
        messages += rng.sample(messages, len(messages) // 5)
        rng.shuffle(messages)
        actual = run_state_machines(
            fused_model, messages, account, flush_interval=flush_interval, restores_state=True
        )
        assert (actual.results, actual.records) == (expected.results, expected.records)

    check_results()


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [None, 7.3])
def test_offline_scores_are_those_of_live_sessions(fused_model, embedding_dev, seconds):
    engine = create_engine(fused_model, embedding_dev, embedding_dev.enroll)
    for index, result in enumerate(score_trials(fused_model, embedding_dev, seconds)[::23]):
        playback = CallPlayback(embedding_dev.calls[result.call], max_seconds=seconds)
        messages = build_messages(playback, f"{index}", result.model, dry_run=True)
        summary = get_summary(send_messages(engine, messages))
        assert (summary.score, summary.outcome) == (result.score, result.decision)


@pytest.mark.slow
def test_a_clock_that_starts_far_from_zero_changes_no_score(fused_model, account, call):
    near, far = (
        run_state_machines(
            fused_model, build_messages(CallPlayback(shift_call(call, seconds)), claim="a"), account
        )
        for seconds in (0, 1_799_999_990)
    )
    assert get_summary(far.results).score == pytest.approx(get_summary(near.results).score)


@pytest.mark.slow
def test_an_extractor_that_stops_delays_the_decision_by_the_stream_timeout(
    fused_model, embedding_dev, target_trial, call
):
    engine = create_engine(fused_model, embedding_dev, [target_trial.model])
    messages = build_messages(CallPlayback(call), claim=target_trial.model)[:-1]
    live = [each for each in messages if not isinstance(each, EmbeddingChunk) or each.seq < 2]
    assert send_messages(engine, live) + advance_clock(engine, 9) == []
    decision = get_decision(advance_clock(engine, 2))
    assert (decision.outcome, decision.stream_scores.keys()) == ("accept", call.streams.keys())


@pytest.mark.slow
def test_evaluation_reports_each_kind_and_the_fusion(fused_model, embedding_dev):
    evaluation = evaluate_speakers(fused_model, embedding_dev, max_seconds=10)
    runs = [evaluation.conditions, *evaluation.conditions_by_kind.values()]
    assert len({next(iter(conditions.values())).score[0] for conditions in runs}) == 3
    text = "\n".join(evaluation.format_lines())
    assert "On phones alone: EER" in text and "On embeddings alone: EER" in text


def test_a_model_without_the_stream_reports_it_and_scores_the_phones(model, dev, call):
    account = create_account(model, dev, find_trial(dev, target=True).model)
    with_vectors, without_vectors = (
        index_by_id(run_state_machines(model, messages, account).results)
        for messages in (
            build_messages(CallPlayback(each), claim="ada")
            for each in (call, replace(call, embeddings={}))
        )
    )
    assert with_vectors["summary"].mismatched_streams == [STREAM]
    assert with_vectors["summary"].score == without_vectors["summary"].score
    assert with_vectors["decision"] == without_vectors["decision"]


def test_a_capture_with_no_model_has_the_vectors(call):
    *messages, end = build_messages(CallPlayback(replace(call, streams={}), step_seconds=5))
    messages += [CaptureRequest(session="call", request=b"1"), end]
    (reply,) = run_state_machines(Model.default(), messages, restores_state=True).capture_replies
    captured = Call.from_bytes(reply.call).embeddings[STREAM]
    assert np.array_equal(captured.vectors, call.embeddings[STREAM].vectors)


def test_a_long_call_keeps_a_bounded_number_of_vectors():
    machine, sizes = PhoneStateMachine(ModelRegistry(Model.default()), Policy()), []
    open_message = Open(session="call", streams=(), embedding_streams=(STREAM,))
    writer = SessionWriter(open_message, machine.receive_message)
    for start in range(300):
        writer.send_embeddings(STREAM, [[start, -1]], [start], [start + 1])
        machine.flush()
        sizes.append(len(machine.take_snapshot()["call"]))
    assert sizes[-1] < sizes[70] + 10


@pytest.mark.parametrize(
    ("vector", "reason"),
    [([1, np.nan], "NaN"), ([0, 0], "zero"), ([2, 2], "constant"), (range(2049), "2048")],
)
def test_an_invalid_vector_is_refused(engine, vector, reason):
    session = engine.open(embedding_streams=[STREAM])
    with pytest.raises(BadInput, match=reason):
        session.send_embeddings(STREAM, [vector], [0], [3])


def test_a_chunk_of_another_dimension_or_type_is_rejected(engine):
    session = engine.open(streams=["en"], embedding_streams=[STREAM])
    session.send_embeddings(STREAM, [[1, 2]], [0], [3])
    session.send_embeddings(STREAM, [[1, 2, 3]], [3], [6])
    session.send_embeddings("en", [[1, 2]], [0], [3])
    engine.results()
    dimension_reason, type_reason = (chunk.reason for chunk in engine.rejected)
    assert "dimension" in dimension_reason and "other type" in type_reason
    with pytest.raises(BadInput, match="both"):
        engine.open(streams=["en"], embedding_streams=["en"])
