import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.windows import (
    add_vectors,
    cut_window,
    join_windows,
    round_times,
    select_stream,
    shift_window,
    simulate_decoding,
)

from phonoprint.data.inventory import Inventory
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.errors import BadInput
from phonoprint.folder import DataFolder
from phonoprint.speaker.repetition.fingerprint import (
    compute_fingerprint,
    decode_tokens,
    is_replay,
    merge_fingerprints,
)
from phonoprint.speaker.repetition.tokens import extract_tokens


def fingerprint_calls(calls, inventory):
    return merge_fingerprints(compute_fingerprint(call, inventory) for call in calls)


@settings(max_examples=40)
@given(
    start_frame=st.integers(0, 3000),
    shift_frames=st.integers(-(10**9), 10**9),
    grid_frames=st.sampled_from([1, 2, 3, 4, 8]),
    stream_index=st.none() | st.integers(0, 4),
)
def test_an_exact_excerpt_is_a_replay_at_any_offset_grid_and_stream_count(
    callers, inventory, start_frame, shift_frames, grid_frames, stream_index
):
    calls = [round_times(call, grid_frames) for call in callers[0][:4]]
    excerpt = shift_window(cut_window(calls[2], start_frame, start_frame + 500), shift_frames)
    if stream_index is not None:
        excerpt = select_stream(excerpt, stream_index)
    assert is_replay(excerpt, inventory, [fingerprint_calls(calls, inventory)])


def test_decoded_excerpts_in_another_order_among_new_speech_are_a_replay(callers, inventory):
    first, second, new_call = callers[0][:3]
    excerpts = [cut_window(second, 2000, 2200), cut_window(first, 500, 700)]
    call = simulate_decoding(join_windows(excerpts[0], new_call, excerpts[1]), seed=0)
    fingerprints = [compute_fingerprint(earlier, inventory) for earlier in (first, second)]
    assert is_replay(call, inventory, fingerprints)


@pytest.mark.parametrize("grid_frames", [1, 3, 8])
def test_the_same_speaker_saying_the_same_sentences_is_no_replay(callers, inventory, grid_frames):
    for calls in callers:
        calls = [round_times(call, grid_frames) for call in calls]
        fingerprints = [fingerprint_calls(calls[:4], inventory)]
        for call in calls[4:]:
            assert not is_replay(call, inventory, fingerprints)
            fingerprints.append(compute_fingerprint(call, inventory))


def test_a_fingerprint_works_under_a_model_with_other_streams_and_labels(dev, inventory):
    call, other_call = list(dev.calls.values())[:2]
    other = Inventory({"aa": ["x"], "zh": ["!", *call.streams["zh"].alphabet]})
    fingerprints = [compute_fingerprint(inventory.encode_window(call), inventory)]
    assert is_replay(other.encode_window(call), other, fingerprints)
    assert not is_replay(other.encode_window(other_call), other, fingerprints)


def test_a_fingerprint_restores_its_tokens_from_three_bytes_each(callers, inventory):
    tokens = extract_tokens(callers[0][0], inventory)
    fingerprint = compute_fingerprint(callers[0][0], inventory)
    tokens["end"] -= tokens["end"][0]
    assert decode_tokens(fingerprint, inventory).tolist() == tokens.tolist()
    assert len(fingerprint) < 3.1 * len(tokens)


def test_merging_truncates_long_calls_and_keeps_short_ones_whole(callers, inventory):
    long_calls = [join_windows(*calls) for calls in callers[:3]]
    short_call = callers[3][0]
    merged = fingerprint_calls([*long_calls, short_call], inventory)
    assert 62_900 < len(merged) < 64_000
    assert is_replay(cut_window(short_call, 3500, 9000), inventory, [merged])
    assert [is_replay(calls[0], inventory, [merged]) for calls in callers[:3]] == [True] * 3
    assert not is_replay(callers[0][-1], inventory, [merged])


def test_a_repeated_vector_is_a_replay_without_phones():
    inventory, call = Inventory({}), add_vectors(None, seed=0, vector_count=5)
    fingerprints = [fingerprint_calls([add_vectors(None, 1, 2000), call], inventory)]
    last_vector = call._replace(embeddings={"x": call.embeddings["x"].select(slice(4, 5))})
    assert is_replay(last_vector, inventory, fingerprints)
    assert not is_replay(add_vectors(None, seed=2, vector_count=5), inventory, fingerprints)
    assert len(fingerprints[0]) < 3000


def test_empty_input_is_no_replay(callers, inventory):
    call = callers[0][0]
    empty = SpeechWindow(call.phones[:0])
    for fingerprints in ([], [b""], [compute_fingerprint(empty, inventory)]):
        assert not is_replay(call, inventory, fingerprints)
    assert not is_replay(empty, inventory, [compute_fingerprint(call, inventory)])


@pytest.mark.parametrize(
    "data",
    [b"\xc1", *map(msgspec.msgpack.encode, ([2, []], [1, [[[], b"x"]]], [1, [[[0] * 33, b""]]]))],
)
def test_a_corrupt_or_newer_fingerprint_is_refused(callers, inventory, data):
    with pytest.raises(BadInput, match="audio fingerprint is corrupt or of a newer format"):
        is_replay(callers[0][0], inventory, [data])


def test_arbitrary_records_are_no_replay(callers, inventory):
    _, [[stream_hashes, *_]] = msgspec.msgpack.decode(compute_fingerprint(callers[0][0], inventory))
    data = msgspec.msgpack.encode([1, [[stream_hashes, np.random.default_rng(0).bytes(60_000)]]])
    assert not is_replay(callers[0][0], inventory, [data])


def test_rerecorded_bank_calls_are_replays_and_genuine_calls_are_not(shared_directory):
    def flag_trials(name):
        directory = DataFolder(shared_directory / "corpus/bank" / name)
        inventory = Inventory.from_calls(directory.calls.values())
        calls = {key: inventory.encode_window(call) for key, call in directory.calls.items()}
        fingerprints = {
            model: [fingerprint_calls(map(calls.get, call_ids), inventory)]
            for model, call_ids in directory.enroll.items()
        }
        return [
            (trial.call, is_replay(calls[trial.call], inventory, fingerprints[trial.model]))
            for trial in directory.trials
            if trial.target is not False
        ]

    replays = flag_trials("replays")
    assert np.mean([flag for call_id, flag in replays if call_id.endswith("line")]) >= 0.9
    assert np.mean([flag for call_id, flag in replays if call_id.endswith("room")]) >= 0.75
    assert np.mean([flag for _, flag in flag_trials("dev")]) <= 0.01
