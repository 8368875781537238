from dataclasses import replace

import numpy as np
import pytest
from support.embeddings import STREAM, find_accepted, map_vectors, run_sequential_test

pytestmark = pytest.mark.slow


def drop_phones(call):
    return replace(call, streams={})


def drop_embeddings(call):
    return replace(call, embeddings={})


def select_vectors(rows):
    return lambda call: replace(call, embeddings={STREAM: call.embeddings[STREAM].select(rows)})


def keep_both(call):
    return call


@pytest.fixture
def model(fused_model):
    return fused_model.speaker


def enroll_calls(model, calls, select=keep_both):
    calls_by_id = {str(index): select(call) for index, call in enumerate(calls[:3])}
    return model.load_voiceprint(
        model.enroll_speaker(calls_by_id, "", check_voices=False).to_bytes()
    )


def test_each_voiceprint_is_scored_on_the_kinds_that_it_has(model, fused_callers):
    calls = fused_callers[0]
    voiceprints = [enroll_calls(model, calls, s) for s in (keep_both, drop_phones, drop_embeddings)]
    result = run_sequential_test(model, calls[-1], voiceprints)[1][-1]
    assert np.isfinite(result.stream_scores[:, [0, -1]]).tolist() == [[1, 1], [0, 1], [1, 0]]
    assert np.nansum(result.stream_scores, axis=1) == pytest.approx(result.score)
    for row, select in ((1, drop_phones), (2, drop_embeddings)):
        alone = run_sequential_test(model, select(calls[-1]), voiceprints[:1])[1][-1]
        assert alone.score[0] == pytest.approx(result.score[row])


@pytest.mark.parametrize(
    "select",
    [keep_both, drop_phones, select_vectors(slice(4, None)), select_vectors(slice(2))],
    ids=["both", "embeddings", "late", "stopped"],
)
def test_the_false_accept_rate_holds_on_each_subset(model, fused_callers, select):
    voiceprints = [enroll_calls(model, calls) for calls in fused_callers]
    accepted = np.array(
        [
            [find_accepted(model, select(c), voiceprints) for c in calls[-3:]]
            for calls in fused_callers
        ]
    ).mean(axis=1)
    assert accepted.diagonal().mean() >= 0.95
    assert accepted[~np.eye(len(accepted), dtype=bool)].mean() <= 0.01


def test_another_extractor_leaves_the_phone_score(model, fused_callers):
    calls = fused_callers[0]
    voiceprints = [enroll_calls(model, calls)]
    reversed_call = map_vectors(calls[-1], lambda vectors: vectors[:, ::-1])
    accumulator, results = run_sequential_test(model, reversed_call, voiceprints)
    _, expected = run_sequential_test(model, drop_embeddings(calls[-1]), voiceprints)
    assert accumulator.find_mismatched_streams() == [STREAM]
    assert results[-1].score == expected[-1].score


def test_too_few_phones_for_the_replay_test_prevent_an_accept(model, fused_callers):
    calls = fused_callers[0]
    window, batch = (
        model.encode_call(calls[-1]),
        model.stack_voiceprints([enroll_calls(model, calls)]),
    )
    first_end = window.phones["end"][window.phones["speech"]].min()
    window = window._replace(phones=window.phones[window.phones["end"] <= first_end + 150])
    scores = model.score_window(window, batch)
    assert (
        not model.create_sequential_test()
        .evaluate_scores(scores, np.ones(1, bool))
        .has_enough_speech
    )
