import numpy as np
import pytest
from support.embeddings import STREAM, find_accepted, map_vectors, run_sequential_test

from phonoprint.adaptation import adapt_to_customers
from phonoprint.data.call import Call
from phonoprint.data.embeddings import Embeddings
from phonoprint.errors import BadInput, EnrolmentRefused
from phonoprint.speaker.customers import Customer

RNG = np.random.default_rng(1)
OTHER_EXTRACTORS = {
    "permuted": lambda vectors: vectors[:, RNG.permutation(64)],
    "rotated": lambda vectors: vectors @ np.linalg.qr(RNG.normal(size=(64, 64))).Q,
    "shorter": lambda vectors: vectors[:, :32],
    "noise": lambda vectors: RNG.normal(size=vectors.shape),
}


@pytest.fixture
def model(embedding_model):
    return embedding_model.speaker


def enroll_speaker(model, extractor, speaker):
    calls = {str(index): extractor.create_call(speaker) for index in range(2)}
    return model.load_voiceprint(model.enroll_speaker(calls, speaker).to_bytes())


def join_embeddings(*parts):
    return Call({}, embeddings={STREAM: Embeddings.concatenate(parts)})


@pytest.mark.parametrize("vector", [[0, 0], [2, 2], [1, np.nan], [1, np.inf], [1], range(2049)])
def test_invalid_vectors_are_refused(vector):
    with pytest.raises(BadInput, match="a vector"):
        Embeddings.from_columns([list(vector)], [0], [3])


def test_a_stored_call_keeps_its_vectors(extractor):
    call = extractor.create_call("alice")
    restored = Call.from_bytes(call.to_bytes()).embeddings[STREAM]
    assert np.array_equal(restored.vectors, call.embeddings[STREAM].vectors)
    assert restored.ends.tolist() == [3, 6, 9, 12, 15]


def test_embeddings_alone_hold_the_false_accept_rate(model, extractor):
    names = [f"caller{index}" for index in range(40)]
    voiceprints = [enroll_speaker(model, extractor, name) for name in names]
    accepted = np.array(
        [find_accepted(model, extractor.create_call(n), voiceprints) for n in names]
    )
    assert accepted.diagonal().all()
    assert accepted[~np.eye(len(names), dtype=bool)].mean() <= 0.01


def test_scores_do_not_depend_on_windowing(model, extractor):
    call = extractor.create_call("alice", count=12, hop=0.7)
    accumulator, _ = run_sequential_test(model, call, [])
    whole = model.create_accumulator()
    whole.add_window(model.encode_call(call))
    assert whole.to_bytes() == accumulator.to_bytes()
    assert whole.speech_seconds == pytest.approx(3 + 11 * 0.7)  # overlap counts once


def test_exact_repeats_are_not_speech(model, extractor):
    call = map_vectors(extractor.create_call("alice", count=8), lambda vectors: vectors[[0] * 8])
    assert model.compute_speech_seconds(model.encode_call(call)) == 3
    with pytest.raises(EnrolmentRefused, match=r"3\.0 s"):
        model.enroll_speaker({"a": call, "b": call}, "alice")


@pytest.mark.parametrize("convert", OTHER_EXTRACTORS.values(), ids=OTHER_EXTRACTORS)
def test_another_extractor_is_reported_and_not_scored(model, extractor, convert):
    call = map_vectors(extractor.create_call("alice", count=8), convert)
    accumulator, results = run_sequential_test(
        model, call, [enroll_speaker(model, extractor, "alice")]
    )
    assert accumulator.find_mismatched_streams() == [STREAM]
    assert not any(result.has_enough_speech.any() for result in results)
    with pytest.raises(EnrolmentRefused, match="extractor"):
        model.enroll_speaker({"a": call}, "alice")


def test_a_change_of_speaker_is_detected_within_four_vectors(model, extractor):
    first, second = extractor.create_embeddings("alice"), extractor.create_embeddings("bob", 4, 15)
    voiceprint = enroll_speaker(model, extractor, "alice")
    _, results = run_sequential_test(model, join_embeddings(first, second), [voiceprint])
    changes = [result.speaker_changed[0] for result in results]
    assert not any(changes[:5]) and any(changes[5:])


def test_an_enrollment_with_two_voices_is_refused(model, extractor):
    calls = {name: extractor.create_call(name) for name in ("alice", "bob")}
    with pytest.raises(EnrolmentRefused) as refusal:
        model.enroll_speaker(calls, "alice")
    assert refusal.value.outcome == "several_voices"


def test_adaptation_leaves_out_a_greeting(extractor):
    greeting = extractor.create_embeddings("announcer", count=2)

    def create_call(speaker):
        return join_embeddings(greeting, extractor.create_embeddings(speaker, start=6))

    names = [f"customer{index}" for index in range(16)]
    customers = [Customer(n, n, {f"{n}-{i}": create_call(n) for i in range(3)}) for n in names]
    model = adapt_to_customers(customers).speaker
    voiceprint = model.enroll_speaker({key: create_call("alice") for key in "ab"}, "alice")
    window = model.encode_call(create_call("alice"))
    assert model.compute_speech_seconds(window) == 15
    assert not model.is_replay(window, [voiceprint.fingerprint])
    assert not find_accepted(model, create_call("bob"), [voiceprint]).any()


def test_a_replayed_enrollment_call_is_detected(model, extractor):
    calls = {key: extractor.create_call("alice") for key in "ab"}
    fingerprints = [model.enroll_speaker(calls, "alice").fingerprint]
    assert model.is_replay(model.encode_call(calls["a"]), fingerprints)
    assert not model.is_replay(model.encode_call(extractor.create_call("alice")), fingerprints)
