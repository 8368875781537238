import codecs
import json
import random
import re

import msgspec
import pytest
from formats import samples
from formats.samples import PHONES, SAMPLES, WORDS, to_json_lines
from hypothesis import given
from hypothesis import strategies as st

from phonoprint.data.call import Phones
from phonoprint.errors import BadFile
from phonoprint.formats import FORMATS, Options, select_caller_segments, writing
from phonoprint.schemas.messages import PhoneChunk, Utterance


def parse_text(name, text, kind="words", **options):
    data = text if isinstance(text, bytes) else text.encode()
    return FORMATS[name].parse(data, Options(**{"kind": kind, "is_whole_file": True} | options))


def list_tokens(segments):
    tokens = []
    for segment in segments:
        for utterance in segment.utterances:
            tokens += [(word.word, word.start, word.end) for word in utterance.words]
        if (phones := segment.phones) is not None:
            tokens += zip(phones.labels, phones.starts.tolist(), phones.ends.tolist(), strict=True)
    return tokens


def list_speaker_turns(segments):
    return [
        (segment.channel, segment.speaker, *(word for word, _, _ in list_tokens([segment])))
        for segment in segments
    ]


ENCODERS = {
    "clean": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "blank-rows": lambda text: ("\n" + text.replace("\n", " \n\t\n")).encode(),
    "tabs": lambda text: re.sub(r'("[^"]*")| ', lambda match: match[1] or "\t", text).encode(),
}


@pytest.mark.parametrize("sample", SAMPLES)
def test_every_sample_yields_its_final_tokens_once_in_any_encoding(sample):
    name, text, kind = SAMPLES[sample]
    for encoding, encode in ENCODERS.items():
        assert list_tokens(parse_text(name, encode(text), kind)) == (
            PHONES if kind == "phones" else WORDS
        ), encoding


@pytest.mark.parametrize("sample", ["phones-rec", "phones-kaldi-ctm", "phones-allosaurus"])
def test_one_line_per_message_yields_the_same_phones_as_the_file(sample):
    name, text, kind = SAMPLES[sample]
    tokens = [
        token
        for line in text.splitlines()
        for token in list_tokens(parse_text(name, line, kind, is_whole_file=False))
    ]
    assert sorted(tokens) == sorted(PHONES)


@pytest.mark.parametrize(
    "name",
    [
        "vosk-stream",
        "whisper-live",
        "aws-live",
        "google-live",
        "azure-live",
        "assemblyai-live",
        "speechmatics-live",
        "sherpa-onnx-live",
    ],
)
def test_an_interim_message_yields_no_segments(name):
    name, text, _ = samples.WORD_SAMPLES[name]
    assert parse_text(name, text.splitlines()[0], is_whole_file=False) == []


@pytest.mark.parametrize(
    ("sample", "confidence"),
    [
        *[
            (name, 0.5)
            for name in ("ctm", "vosk-stream", "whisper", "faster-whisper", "whisperx-untimed")
        ],
        *[(name, 0.5) for name in ("deepgram", "aws", "pocketsphinx")],
        *[(name, None) for name in ("whisperx-nan", "google", "azure-live", "textgrid")],
    ],
)
def test_recognizer_confidence_is_preserved_and_none_if_absent(sample, confidence):
    first = parse_text(*samples.WORD_SAMPLES[sample])[0].utterances[0].words[0]
    assert (first.confidence, first.log_likelihood) == (confidence, None)


def test_each_json_parser_rejects_the_other_formats():
    names = ("vosk", "deepgram", "aws", "google", "azure", "pocketsphinx", "jsonl")
    names += ("assemblyai", "speechmatics", "whisper.cpp", "sherpa-onnx", "transformers")
    for sample_format, text, _ in samples.WORD_SAMPLES.values():
        for name in set(names) - {sample_format}:
            with pytest.raises(BadFile):
                parse_text(name, text)


def test_ctm_phone_scores_are_log_likelihoods_unless_all_are_probabilities():
    assert parse_text("ctm", "c 1 0 0.1 A -20.5", "phones")[0].phones.log_likelihoods.tolist() == [
        -20.5
    ]
    assert parse_text("ctm", "c 1 0 0.1 A 1.00", "phones")[0].phones.log_likelihoods is None


def test_kaldi_ids_are_mapped_and_position_suffixes_removed():
    segments = parse_text(
        "ctm", "c 1 0 0.1 1\nc 1 0.1 0.1 2", "phones", symbols={"1": "SIL_S", "2": "AH0_B"}
    )
    assert segments[0].phones.labels == ["SIL", "AH0"]


@pytest.mark.parametrize(("other", "labels"), [("t_s", ["t_S", "t_s"]), ("a_B", ["t", "a"])])
def test_the_sampa_affricate_is_not_parsed_as_a_kaldi_suffix(other, labels):
    assert (
        parse_text("ctm", f"c 1 0 0.1 t_S\nc 1 0.1 0.1 {other}", "phones")[0].phones.labels
        == labels
    )


def test_htk_escapes_are_decoded_and_sampa_backslashes_preserved():
    text = "0 900000 \\303\\251\n900000 1800000 r\\\n1800000 2700000 +NOISE+\n2700000 3600000 \\'a"
    assert parse_text("rec", text, "phones")[0].phones.labels == ["é", "r\\", "+NOISE+", "'a"]


@given(
    st.text(st.characters(exclude_categories=["Cs", "Cc", "Z"]), min_size=1, max_size=20),
    st.lists(st.text(st.characters(exclude_categories=["Cs"]), min_size=1, max_size=9), max_size=9),
    st.floats(-1e9, 1e9),
)
def test_any_call_id_and_labels_round_trip_through_mlf(call, labels, score):
    boundaries = [index / 100 for index in range(len(labels) + 1)]
    phones = Phones.from_labels(labels, boundaries[:-1], boundaries[1:], [score] * len(labels))
    (segment,) = parse_text("mlf", "".join(writing.format_mlf({call: phones})), "phones")
    assert (segment.call, segment.phones.labels) == (call, labels)
    assert segment.phones.ends.tolist() == boundaries[1:]
    if labels:
        assert segment.phones.log_likelihoods[0] == pytest.approx(score, rel=1e-12)


def test_a_google_diarization_summary_adds_speakers_without_duplicating_words():
    summary = samples.make_google_result()
    del summary["alternatives"][0]["transcript"]
    for index, word in enumerate(summary["alternatives"][0]["words"]):
        word["speakerTag"] = index + 1
    segments = parse_text(
        "google", to_json_lines({"results": [samples.make_google_result(channelTag=1), summary]})
    )
    assert list_speaker_turns(segments) == [("1", "1", "hello"), ("1", "2", "there")]


def test_a_diarized_google_message_yields_only_the_words_of_its_transcript():
    result = samples.make_google_result(isFinal=True)
    result["alternatives"][0]["transcript"] = " there"
    for word in result["alternatives"][0]["words"]:
        word["speakerTag"] = 1
    assert (
        list_tokens(parse_text("google", to_json_lines({"results": [result]}), is_whole_file=False))
        == WORDS[1:]
    )


def test_identical_words_on_two_channels_are_not_deduplicated():
    results = [samples.make_google_result(channelTag=tag) for tag in (1, 2)]
    expected = [(channel, None, "hello", "there") for channel in "12"]
    assert list_speaker_turns(parse_text("google", to_json_lines({"results": results}))) == expected
    assert (
        list_speaker_turns(
            parse_text(
                "deepgram",
                to_json_lines(*(samples.make_deepgram_event(True, channel) for channel in (1, 2))),
            )
        )
        == expected
    )


def test_aws_channels_and_speaker_turns_are_separate_segments():
    channels = [{"channel_label": f"ch_{i}", "items": samples.make_aws_items()[i:]} for i in (0, 1)]
    segments = parse_text(
        "aws", to_json_lines({"results": {"channel_labels": {"channels": channels}}})
    )
    assert list_speaker_turns(segments) == [
        ("ch_0", None, "hello", "there"),
        ("ch_1", None, "there"),
    ]
    turns = [
        {"start_time": str(start), "speaker_label": f"spk_{i}"}
        for i, (_, start, _) in enumerate(WORDS)
    ]
    results = {"items": samples.make_aws_items(), "speaker_labels": {"segments": turns}}
    segments = parse_text("aws", to_json_lines({"results": results}))
    assert list_speaker_turns(segments) == [(None, "spk_0", "hello"), (None, "spk_1", "there")]


def test_two_speakers_are_an_error_unless_the_caller_is_selected():
    tiers = {"agent - phones": PHONES[:1], "customer - phones": PHONES[1:]}
    segments = parse_text("textgrid", samples.make_textgrid(tiers), "phones")
    with pytest.raises(BadFile, match=r"several speakers \(agent, customer\)"):
        select_caller_segments(segments, "file", None, None)
    with pytest.raises(BadFile, match="no speaker caller, only agent, customer"):
        select_caller_segments(segments, "file", None, "caller")
    assert list_tokens(select_caller_segments(segments, "file", None, "customer")) == PHONES[1:]


def test_ctm_words_are_split_into_utterances_at_pauses():
    (segment,) = parse_text("ctm", "c A 0 0.5 a\nc A 0.6 0.4 b\nc A 2 0.5 c")
    assert [(item.start, item.end, len(item.words)) for item in segment.utterances] == [
        (0, 1, 2),
        (2, 2.5, 1),
    ]


MLF = '#!MLF!#\n"a.rec"\n0 900000 A -1\n'


@pytest.mark.parametrize(
    ("name", "kind", "text", "line", "cause"),
    [
        ("mlf", "phones", MLF + "900000 B\n.", 4, "expected `start end label"),
        ("mlf", "phones", MLF + "900000 800000 B -1\n.", 4, "in that order"),
        ("mlf", "phones", MLF + "900000 1800000 B -1,5\n.", 4, "not a valid number"),
        ("mlf", "phones", MLF + "900000 1800000 B\n.", 4, "only some labels"),
        ("mlf", "phones", MLF + "5000000 6000000 B -1\n0 900000 A -1\n.", 5, "times decrease"),
        ("mlf", "phones", MLF + '"b.rec"\n.', 4, "not terminated"),
        ("mlf", "phones", MLF + '.\n"x/a.rec"\n.', 5, "appears twice"),
        ("mlf", "phones", MLF + ".\n0 900000 A -1\n.", 6, "no quoted file name"),
        ("mlf", "phones", MLF, None, "truncated"),
        ("mlf", "phones", MLF + f"900000 1800000 {'x' * 65} -1\n.", 4, "1 to 64 characters"),
        ("rec", "phones", "HELLO\nTHERE\n", 1, "expected `start end label`"),
        ("ctm", "words", "c A 0 1 a\nc A 1,5 1 b", 2, "expected `call channel"),
        ("ctm", "words", "c A nan 1 a", 1, "cannot start"),
        ("ctm", "words", "c A 0 1 a 87", 1, "not from 0 to 1"),
        ("ctm", "phones", "c A 0 0.1 12", None, "phones.txt"),
        ("allosaurus", "phones", "æ l u s", 1, "--timestamp"),
        ("textgrid", "phones", samples.make_textgrid({"a": PHONES}), None, "--tier"),
        ("textgrid", "phones", samples.make_textgrid({"phones": PHONES})[:-9], None, "truncated"),
        (
            "pocketsphinx",
            "phones",
            samples.WORD_SAMPLES["pocketsphinx"].text,
            None,
            "contains words",
        ),
        ("vosk", "words", '{"text": "hello"}', None, "SetWords"),
        ("vosk", "words", '{"text": ""}\n{"text": oops}', 2, "malformed"),
        ("whisper", "words", '{"segments": [{"text": "hi"}]}', None, "word_timestamps"),
        ("whisper", "words", '{"segments": [' * 100_000, None, "nested too deeply"),
        (
            "azure",
            "words",
            '{"RecognitionStatus": "Success", "DisplayText": "Hi"}',
            None,
            "detailed",
        ),
        ("jsonl", "words", '\n{"start": 2, "end": 1, "words": []}', 2, "ends before it starts"),
        ("jsonl", "words", "\n\né".encode("latin-1"), 3, "UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_parse_error_reports_its_line_and_cause(name, kind, text, line, cause):
    with pytest.raises(BadFile) as error:
        parse_text(name, text, kind, source="file")
    assert (error.value.path, error.value.line) == ("file", line)
    assert cause in error.value.cause


EDGE_CASE_VALUES = [
    "",
    "nan",
    "-1",
    "1e999",
    "9" * 400,
    "null",
    "[]",
    "{}",
    '"',
    '"nan"',
    "\\",
    "\n",
    ".",
    "x" * 1100,
]
EDGE_CASE_VALUES += [
    "///",
    "true",
    '"\\ud800"',
    "\0",
    "-Infinity",
    '"1e999s"',
    "1e-999",
    "0",
    '""',
    "²",
    "1e10",
]


def mutate_text(text, rng):
    parts = re.findall(r'"[^"\n]*"|[\w.+-]+|.', text, re.S)
    for _ in range(rng.randint(1, 3)):
        indices = [i for i, part in enumerate(parts) if rng.random() < 0.2 or part[-1:].isalnum()]
        parts[rng.choice(indices or [0])] = rng.choice(
            [*EDGE_CASE_VALUES, *rng.choices(parts, k=8)]
        )
    data = "".join(parts).encode()
    return data[: rng.randrange(len(data) + 1)] if rng.random() < 0.1 else data


def mutate_json(value, rng):
    if rng.random() < 0.04:
        return rng.choice([None, [], {}, "", -1, 0, 1e300, 10**400, "nan", True, [None], [[]]])
    if isinstance(value, dict):
        return {key: mutate_json(item, rng) for key, item in value.items() if rng.random() > 0.04}
    return [mutate_json(item, rng) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_mutated_body_yields_valid_messages_or_raises_bad_file(sample, iteration_count=600):
    name, text, kind = SAMPLES[sample]
    rng, error_count = random.Random(sample), 0
    is_json = text.startswith(('{"', "["))
    for index in range(iteration_count):
        data = mutate_text(text, rng)
        if is_json and index % 2:
            data = to_json_lines(
                *(mutate_json(json.loads(line), rng) for line in text.splitlines())
            )
        try:
            segments = parse_text(name, data, kind, is_whole_file=index % 3 == 0)
        except BadFile:
            error_count += 1
            continue
        for segment in segments:
            msgspec.convert(msgspec.to_builtins(segment.utterances), list[Utterance])
            if (phones := segment.phones) is not None:
                chunk = {"session": segment.call or "call", "stream": "en", "seq": 0}
                chunk |= {"labels": phones.labels, "starts": phones.starts.tolist()}
                chunk |= {"ends": phones.ends.tolist()}
                if phones.log_likelihoods is not None:
                    chunk["log_likelihoods"] = phones.log_likelihoods.tolist()
                msgspec.convert(chunk, PhoneChunk)
    assert 0 < error_count < iteration_count


@pytest.mark.parametrize(
    ("file", "name", "kind", "count", "first"),
    [
        ("aws-transcribe.json", "aws", "words", 1791, ("There", 13.03, 13.22)),
        ("deepgram.json", "deepgram", "words", 226, ("and", 3.04, 3.54)),
        ("google-stt.json", "google", "words", 1767, ("there", 12.9, 13.3)),
        ("phnrec-hu.rec", "rec", "phones", 52, ("pau", 0, 0.69)),
        ("pocketsphinx-phones.json", "pocketsphinx", "phones", 28, ("SIL", 0, 0.21)),
        ("pocketsphinx-words.jsonl", "pocketsphinx", "words", 73, ("mr", 0.31, 0.63)),
        ("praat-long.TextGrid", "textgrid", "phones", 104, ("sil", 1358.8925, 1361.8925)),
        ("sclite-lvc_hypc.ctm", "ctm", "words", 1724, ("THEY", 0.05, 0.29)),
        ("whisper-timestamped.json", "whisper", "words", 59, ("Yeah,", 0.12, 0.38)),
    ],
)
def test_third_party_files_are_parsed(shared_directory, file, name, kind, count, first):
    tokens = list_tokens(parse_text(name, (shared_directory / "formats" / file).read_bytes(), kind))
    assert (len(tokens), tokens[0]) == (count, first)
