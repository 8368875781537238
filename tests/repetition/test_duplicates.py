import numpy as np
from support.windows import add_vectors, cut_window, join_windows, shift_window, simulate_decoding

from phonoprint.data.inventory import Inventory
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.speaker.repetition.duplicates import remove_duplicate_audio
from phonoprint.speaker.repetition.tokens import extract_tokens


def count_unique_tokens(calls, inventory):
    unique_calls = remove_duplicate_audio(dict(enumerate(calls)), inventory)
    return [len(extract_tokens(call, inventory)) for call in unique_calls.values()]


def test_distinct_calls_are_unchanged(callers, inventory):
    for calls in callers:
        unique_calls = remove_duplicate_audio(dict(enumerate(calls)), inventory)
        assert all(unique_calls[index] is call for index, call in enumerate(calls))


def test_the_same_call_five_times_counts_once(callers, inventory):
    call = cut_window(callers[0][0], 0, 500)
    copies = [shift_window(call, 777 * index) for index in range(5)]
    token_count = len(extract_tokens(call, inventory))
    assert count_unique_tokens(copies, inventory) == [token_count, 0, 0, 0, 0]
    assert count_unique_tokens([join_windows(*[call] * 5)], inventory) == [token_count]


def test_only_the_repeated_interval_of_another_decoding_is_removed(callers, inventory):
    first, second = callers[0][:2]
    empty = SpeechWindow(first.phones[:0])
    repeat = simulate_decoding(cut_window(first, 1000, 3000), seed=0)
    counts = count_unique_tokens([first, empty, join_windows(repeat, second)], inventory)
    expected = [len(extract_tokens(call, inventory)) for call in (first, empty, second)]
    np.testing.assert_allclose(counts, expected, rtol=0.02)


def test_vectors_of_repeated_audio_are_removed(callers, inventory):
    first, second = callers[0][:2]
    repeat = join_windows(cut_window(first, 0, 900), second)
    calls = {"first": add_vectors(first, 0, 10), "repeat": add_vectors(repeat, 1, 10)}
    unique_calls = remove_duplicate_audio(calls, inventory)
    assert len(unique_calls["first"].embeddings["x"]) == 10
    assert unique_calls["repeat"].embeddings["x"].starts.tolist() == list(range(9, 30, 3))


def test_repeated_vectors_are_removed_without_phones():
    calls = {"first": add_vectors(None, 0, 3), "longer": add_vectors(None, 0, 5)}
    unique_calls = remove_duplicate_audio(calls, Inventory({}))
    starts = [call.embeddings["x"].starts.tolist() for call in unique_calls.values()]
    assert starts == [[0, 3, 6], [9, 12]]
