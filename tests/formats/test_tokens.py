import numpy as np
import pytest

from phonoprint.errors import BadFile
from phonoprint.formats import Options
from phonoprint.formats.sources import read_calls
from phonoprint.formats.time_units import PHONE_TIME_LIMITS, Timing
from phonoprint.formats.tokens import Token, build_word_segments, join_subwords


def make_tokens(texts, confidence=0.5):
    return [Token(text, index, index + 1, confidence) for index, text in enumerate(texts)]


def build_words(tokens, interval=None):
    segments = build_word_segments(tokens, Options(), interval)
    return [word for item in segments for utterance in item.utterances for word in utterance.words]


@pytest.fixture
def read_text(tmp_path):
    def read(text, format_name="ctm", kind="words", **selection):
        (tmp_path / "file").write_text(text)
        return read_calls([tmp_path / "file"], format_name, Options(kind=kind), **selection)

    return read


def list_words(parsed):
    return [word for _, utterance in parsed.utterances for word in utterance.words]


@pytest.mark.parametrize(
    "marker",
    ["<b>", "<UNK>", "[noise]", "[PII].", "<|en|>", "+NSN+", "{SL}", "SIL", "spn", ".", "…"],
)
def test_a_marker_is_not_a_word(marker):
    assert [word.word for word in build_words(make_tokens(["yes", marker, "no"]))] == ["yes", "no"]


def test_spoken_symbols_and_words_with_brackets_are_retained():
    texts = ["%", "&", "#1", "C++", "and(2)", "(uh)", "5", "Sil"]
    assert [word.word for word in build_words(make_tokens(texts))] == texts


@pytest.mark.parametrize(
    "texts",
    [
        ["▁my", "▁over", "draft"],
        ["▁my", "▁", "over", "<b>", "draft"],
        ["my", "over", "##draft"],
        ["my", "over@@", "draft"],
        ["my", "[music", "playing]", "overdraft"],
    ],
)
def test_marked_subwords_are_joined_in_every_format(texts):
    words = build_words(make_tokens(texts))
    assert [word.word for word in words] == ["my", "overdraft"]
    assert words[-1].end == len(texts)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ([" I", "'d", " like", "."], ["I'd", "like."]),
        (["two", "words"], ["two", "words"]),
        (["我的", "卡", "。", " pin"], ["我的", "卡。", "pin"]),
    ],
)
def test_a_leading_space_starts_a_word_in_scripts_that_use_spaces(texts, expected):
    assert [token.text for token in join_subwords(make_tokens(texts))] == expected


def test_an_interval_that_misses_its_words_is_replaced_by_their_span():
    (segment,) = build_word_segments([Token("yes", 602, 602.9)], Options(), (2, 2.9))
    assert [(item.start, item.end) for item in segment.utterances] == [(602, 602.9)]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        (["0", "0.0"], [None] * 2),
        (["1.00", "1.00"], [None] * 2),
        (["-1", "na"], [None] * 2),
        (["0.5"] * 5, [None] * 5),
        (["0", "1"], [0, 1]),
        (["0.5", "0.5"], [0.5, 0.5]),
    ],
)
def test_a_constant_ctm_score_is_no_confidence(read_text, scores, expected):
    text = "".join(f"c A {index} 0.3 w {score}\n" for index, score in enumerate(scores))
    assert [word.confidence for word in list_words(read_text(text))] == expected


def test_zero_confidences_throughout_a_json_file_or_message_are_none(read_text):
    text = '{"result": [{"word": "a", "start": 0, "end": 1, "conf": 0}], "text": "a"}'
    assert [word.confidence for word in list_words(read_text(text, "vosk"))] == [None]
    assert [word.confidence for word in build_words(make_tokens("ab", 0))] == [None, None]


def test_ctm_tags_and_non_lexical_rows_are_dropped(read_text):
    text = "c A 0 1 THEY;t1 0.9\nc A 1 1 A;;t2 0.8\nc A 2 1 cough NA non-lex NA\nc A 3 1 a\\;b 0.7"
    assert [word.word for word in list_words(read_text(text))] == ["THEY", "A", "a;b"]


@pytest.mark.parametrize("columns", ["NA lex", "0.9", "0.9 0.25"])
@pytest.mark.parametrize("kind", ["words", "phones"])
def test_the_ctm_speaker_column_separates_speakers(read_text, columns, kind):
    rows = [("my", "customer"), ("how", "agent"), ("card", "customer")]
    text = "".join(f"c 1 {i / 5} 0.2 {w} {columns} {name}\n" for i, (w, name) in enumerate(rows))
    with pytest.raises(BadFile, match=r"several speakers \(agent, customer\)"):
        read_text(text, kind=kind)
    parsed = read_text(text, kind=kind, speaker="customer")
    assert parsed.multi_speaker_calls == {"c"}
    if kind == "phones":
        assert parsed.phones["c"].labels == ["my", "card"]
    else:
        assert [(item.start, item.end) for _, item in parsed.utterances] == [(0, 0.2), (0.4, 0.6)]


@pytest.mark.parametrize(
    ("text", "selection", "message"),
    [
        ("c 1 0 1 a", {"speaker": "customer"}, "has no speaker labels"),
        ("c 1 0 1 a NA lex Agent\nc 1 1 1 b NA lex NA", {}, "only labeled speaker is Agent"),
        ("c 1 0 1 a\nc 1 1 1 b\nc 1 0.2 1 x\nc 1 1.2 1 y", {}, "restart and its tokens overlap"),
    ],
)
def test_words_that_may_be_of_another_speaker_or_call_are_refused(
    read_text, text, selection, message
):
    with pytest.raises(BadFile, match=message):
        read_text(text, **selection)


def test_unsorted_ctm_rows_are_sorted(read_text):
    assert [word.word for word in list_words(read_text("c 1 1 1 b\nc 1 0 1 a"))] == ["a", "b"]


@pytest.mark.parametrize("header", ["#{}.wav\n", "# {}.WAV\n", "{}.wav "])
def test_allosaurus_file_names_separate_calls(read_text, header):
    text = f"{header.format('first call')}0.2 0.045 a\n{header.format('second')}0.1 0.045 o\n"
    phones = read_text(text, "allosaurus", "phones").phones
    assert {key: item.labels for key, item in phones.items()} == {
        "first_call": ["a"],
        "second": ["o"],
    }


def test_concatenated_allosaurus_output_without_names_is_refused(read_text):
    with pytest.raises(BadFile, match="the times decrease"):
        read_text("0.2 0.045 a\n0.4 0.045 l\n0.24 0.045 o", "allosaurus", "phones")


def make_timing(step, duration=None):
    starts = np.arange(40) * step
    return Timing(starts, starts + (duration or step))


def test_ctc_phones_and_a_minority_of_noise_calls_pass_the_unit_check():
    timings = {"ctc": make_timing(0.08, 0.02), "music": make_timing(2)}
    assert PHONE_TIME_LIMITS.validate_times(timings, "file") == ["music"]


@pytest.mark.parametrize("stream", ["cs", "en", "hu", "ru", "zh"])
def test_real_phone_times_pass_the_unit_check_and_a_third_of_them_fails(shared_directory, stream):
    path = shared_directory / "corpus" / "words" / "dictation" / "dev" / f"phones.{stream}.mlf.gz"
    parsed = read_calls([path], "mlf", Options(kind="phones"))
    assert not parsed.implausible_calls
    for phones in parsed.phones.values():
        with pytest.raises(BadFile, match="wrong unit"):
            PHONE_TIME_LIMITS.validate_times(
                {"c": Timing(phones.starts / 3, phones.ends / 3)}, path
            )
