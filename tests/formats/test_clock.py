"""Files in which the recognizer's clock restarts."""

import pytest
from formats.samples import to_json_lines
from formats.test_parsers import list_tokens, parse_text
from hypothesis import given
from hypothesis import strategies as st

from phonoprint.errors import BadFile


def build_result(start, text, channel=0, speaker=None):
    """Return a final Deepgram result whose words last 0.5 s each."""
    words = [
        {"word": word, "start": start + i / 2, "end": start + i / 2 + 0.5, "speaker": speaker}
        for i, word in enumerate(text.split())
    ]
    channel_fields = {"channel_index": [channel], "channel": {"alternatives": [{"words": words}]}}
    return {"is_final": True, **channel_fields}


def parse_starts(*results):
    tokens = list_tokens(parse_text("deepgram", to_json_lines(*results)))
    return [(word, start) for word, start, _ in tokens]


@pytest.mark.parametrize(
    ("starts", "expected_starts"),
    [
        pytest.param([2, 290, 2, 20], [2, 290, 292.5, 310.5], id="over-a-word"),
        pytest.param([2, 290, 100, 120], [2, 290, 390.5, 410.5], id="in-a-pause"),
        pytest.param([1, 9, 3, 12], [1, 9, 12.5, 21.5], id="short-stream"),
        pytest.param([1, 9, 1, 9, 1], [1, 9, 10.5, 18.5, 20], id="twice"),
        pytest.param([1, 100, 95, 110], [1, 100, 95, 110], id="reordered"),
    ],
)
def test_words_after_a_restart_follow_the_earlier_ones(starts, expected_starts):
    results = [build_result(start, f"w{index}") for index, start in enumerate(starts)]
    assert [start for _, start in parse_starts(*results)] == expected_starts


def test_times_that_restart_in_every_result_are_consecutive():
    results = [build_result(0, text) for text in ("a b c", "d", "e f")]
    assert parse_starts(*results) == [(word, index / 2) for index, word in enumerate("abcdef")]


@given(st.randoms(use_true_random=False))
def test_repeated_results_change_nothing(rng):
    results = [build_result(1 + 5 * (index % 6), f"w{index} x") for index in range(18)]
    repeated = [
        result
        for index in range(len(results))
        for result in (results[index], *rng.choices(results[: index + 1], k=2))
    ]
    assert parse_starts(*repeated) == parse_starts(*results)


def test_a_revised_result_replaces_the_words_that_it_covers():
    results = [build_result(1, text) for text in ("for tea", "forty two", "forty two ten")]
    assert parse_starts(*results) == [("forty", 1), ("two", 1.5), ("ten", 2)]


def test_channels_and_overlapping_speakers_are_not_restarts():
    results = [build_result(60, "a"), build_result(1, "b", channel=1)]
    assert parse_starts(*results) == [("a", 60), ("b", 1)]
    results = [build_result(1, "a b c", speaker=0), build_result(1.5, "d", speaker=1)]
    assert parse_starts(*results) == [("a", 1), ("b", 1.5), ("c", 2), ("d", 1.5)]


def test_speaker_labels_are_not_carried_across_a_restart():
    rows = [(1, "a", 0), (200, "b", 1), (1, "c", 0)]
    with pytest.raises(BadFile, match="its own speaker labels"):
        parse_starts(*(build_result(start, text, speaker=label) for start, text, label in rows))


def test_windows_that_restart_inside_one_document_are_consecutive():
    rows = [(" a", 1, 2), (" b", 29, 30), (" c", 1, 2)]
    chunks = [{"text": text, "timestamp": [start, end]} for text, start, end in rows]
    parts = [{"words": [[start, end, text, 0.5]]} for text, start, end in rows]
    for document in ({"chunks": chunks}, {"segments": parts}):
        assert list_tokens(parse_text("json", to_json_lines(document)))[-1] == ("c", 31, 32)
