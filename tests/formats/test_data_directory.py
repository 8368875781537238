import gzip
import json

import pytest
from formats import samples

from phonoprint.data.simulator import write_simulated_data
from phonoprint.errors import BadFile
from phonoprint.folder import DataFolder, Trial
from phonoprint.formats import text


def make_mlf(call_ids="ab", ticks=1_000_000):
    labels = "".join(f"{i * ticks} {(i + 1) * ticks} {'ABC'[i % 3]} -9.5\n" for i in range(100))
    return "#!MLF!#\n" + "".join(f'"*/{call}.rec"\n{labels}.\n' for call in call_ids)


def make_rttm(*segments, call="a", speaker="caller"):
    return "".join(
        f"SPEAKER {call} 1 {start} {duration} <NA> <NA> {speaker} <NA> <NA>\n"
        for start, duration in segments
    )


def make_words(scale=1, shift=0, call="a"):
    words = [
        {"word": "w", "start": i * scale + shift, "end": (i + 0.5) * scale + shift}
        for i in range(9)
    ]
    return json.dumps({"call": call, "start": 0, "end": 9 * scale, "words": words}) + "\n"


FILES = {
    "phones.en.mlf": make_mlf(),
    "phones.de.mlf": make_mlf(),
    "speech.rttm": make_rttm((5, 4), (0, 2), (1.5, 1)) + make_rttm((0, 10), call="b"),
    "utt2spk": "a caller-1\nb caller-2\nunused caller-3\n",
    "spk2gender": "caller-1 F\n",
    "enroll": "m a\nunused b\n",
    "trials": "m a Target\nm b nontarget\nm b\n",
    "words.jsonl": make_words(),
}


@pytest.fixture
def create_directory(tmp_path):
    def create(changes=None, encode=str.encode, suffix=""):
        for name, content in (FILES | (changes or {})).items():
            if content is not None:
                (tmp_path / name).parent.mkdir(exist_ok=True)
                (tmp_path / (name + suffix)).write_bytes(encode(content))
        return DataFolder(tmp_path)

    return create


@pytest.mark.parametrize(
    ("encode", "suffix"),
    [
        (str.encode, ""),
        (lambda content: gzip.compress(content.encode()), ".gz"),
        (
            lambda content: (
                content.replace(" ", "\t").replace("\n", "\r\n\r\n").encode("utf-8-sig")
            ),
            "",
        ),
        (lambda content: content.rstrip().encode("utf-16"), ""),
    ],
)
def test_a_directory_parses_identically_in_any_encoding(create_directory, caplog, encode, suffix):
    data = create_directory(encode=encode, suffix=suffix)
    assert data.streams == ("de", "en")
    phones = data.calls["a"].streams["en"]
    assert (phones.labels[:4], phones.ends[-1]) == (list("ABCA"), 10)
    assert phones.log_likelihoods[0] == -9.5
    assert data.calls["a"].speech.tolist() == [[0, 2.5], [5, 9]]
    assert data.trials == [Trial("m", "a", True), Trial("m", "b", False), Trial("m", "b", None)]
    assert (data.get_speaker("m"), data.spk2gender) == ("caller-1", {"caller-1": "f"})
    assert [(call, len(utterance.words)) for call, utterance in data.utterances] == [("a", 9)]
    assert not caplog.records


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"trials": "m a\nm c\n"}, "trials:2: call 'c' is in no phone file"),
        ({"trials": "n a\n"}, "trials:1: model 'n' is not in enroll"),
        ({"trials": "m a yes\n"}, "trials:1: expected target or nontarget"),
        ({"trials": "\n"}, "trials: is empty"),
        ({"trials": "m,a,target\n"}, "separate the fields with spaces"),
        ({"speech.rttm": make_rttm(("0,5", 9))}, "rttm:1: .*decimal commas"),
        ({"speech.rttm": ""}, "rttm: has no SPEAKER line"),
        ({"trials": None}, "has no trials file"),
        ({"enroll": "m a c\n"}, "enroll:1: call 'c' is in no phone file"),
        ({"enroll": "m a\nm b\n"}, "enroll:2: model m appears twice"),
        ({"utt2spk": "a x\na y\n"}, "utt2spk:2: a maps to both x and y"),
        ({"phones.en.mlf": make_mlf(ticks=100)}, "en.mlf: the times are in the wrong unit"),
        ({"phones.en.mlf": make_mlf(ticks=100_000)}, "en.mlf: the times are in the wrong unit"),
        ({"phones.en.mlf": make_mlf(ticks=10_000_000)}, "en.mlf: the times are in the wrong unit"),
        ({"phones.en.mlf": make_mlf(ticks=333_333)}, "en.mlf: the times are in the wrong unit"),
        (
            {"phones.en.mlf": make_mlf("a") + make_mlf("b", 10)},
            "wrong unit: the median phone of call b",
        ),
        ({"phones.en.mlf": ""}, "en.mlf: contains no calls"),
        ({"phones.en.mlf.gz": make_mlf()}, "has both phones.en.mlf and phones.en.mlf.gz"),
        ({"phones.fr.rec": "0 900000 A"}, "fr.rec: has no call id"),
        ({"speech.rttm": make_rttm((0, 9000))}, "rttm: the times are in the wrong unit"),
        ({"speech.rttm": make_rttm((0, 0.16))}, "rttm: the times are in the wrong unit"),
        (
            {"speech.rttm": make_rttm((0, 9), call="a.wav")},
            "rttm: names no call of the phone files",
        ),
        ({"speech.rttm": make_rttm((0, -9))}, "rttm:1: expected `SPEAKER"),
        (
            {"speech.rttm": make_rttm((0, 4), speaker="x") + make_rttm((5, 4), speaker="y")},
            "several speakers",
        ),
        ({"words.jsonl": make_words(1000)}, "jsonl: the times are in the wrong unit"),
        ({"words.jsonl": make_words(0.001)}, "jsonl: the times are in the wrong unit"),
        ({"words.jsonl": make_words(shift=600)}, "jsonl: the times are in the wrong unit"),
        ({"words.jsonl": make_words(call="c")}, "jsonl: names no call of the phone files"),
        ({"words.jsonl": None, "words.ctm": "a A 0 1 x\na B 0 1 y"}, "several channels"),
    ],
)
def test_inconsistent_files_raise_bad_file(create_directory, changes, message):
    data = create_directory(changes)
    with pytest.raises(BadFile, match=message):
        _ = data.trials, data.utterances


def test_a_call_missing_from_a_stream_or_the_rttm_is_retained_with_a_warning(
    create_directory, caplog
):
    call = create_directory(
        {"phones.de.mlf": make_mlf("a"), "speech.rttm": make_rttm((0, 9))}
    ).calls["b"]
    assert (list(call.streams), call.speech) == (["en"], None)
    assert "phones.de.mlf lacks call b" in caplog.text
    assert "speech.rttm has no segments" in caplog.text


def test_one_call_of_music_has_no_phones_and_the_directory_loads(create_directory, caplog):
    text = make_mlf("a") + make_mlf("b", ticks=10_000_000)
    calls = create_directory({"phones.en.mlf": text, "phones.de.mlf": text}).calls
    assert [len(call.streams["en"]) for call in calls.values()] == [100, 0]
    assert "too long or too short for speech, which are not used, in call b" in caplog.text


def test_a_misnamed_phone_file_logs_a_warning(create_directory, caplog):
    assert create_directory({"phones.fr.mlf.txt": make_mlf()}).streams == ("de", "en")
    assert "phones.fr.mlf.txt is not read" in caplog.text


def test_agent_segments_are_not_caller_speech(create_directory):
    agent = make_rttm((4, 5), speaker="agent") + make_rttm((0, 9), call="b", speaker="Agent")
    calls = create_directory({"speech.rttm": make_rttm((0, 3), speaker="spk1") + agent}).calls
    assert (calls["a"].speech.tolist(), calls["b"].speech.tolist()) == ([[0, 3]], [])


def test_other_formats_are_read_from_one_file_or_one_file_per_call(create_directory):
    changes = dict.fromkeys(FILES) | {
        "phones.en.ctm": "a 1 1.0 0.5 7\n",
        "phones.txt": "<eps> 0\nAH_S 7\n",
        "phones.de.textgrid/a.TextGrid": samples.PHONE_SAMPLES["textgrid-short"].text,
        "words.vosk/a.wav.json": samples.WORD_SAMPLES["vosk-stream"].text,
    }
    data = create_directory(changes)
    labels = {stream: phones.labels for stream, phones in data.calls["a"].streams.items()}
    assert labels == {"en": ["AH"], "de": ["HH", "AH", "L"]}
    assert [(call, utterance.words[0].word) for call, utterance in data.utterances] == [
        ("a", "hello")
    ]


def test_a_truncated_or_oversized_gzip_file_is_rejected(tmp_path, monkeypatch):
    path, compressed = tmp_path / "file.gz", gzip.compress(b"a b\n" * 1_000_000)
    path.write_bytes(compressed[:-20])
    with pytest.raises(BadFile, match="corrupt or truncated"):
        text.read_text(path)
    path.write_bytes(compressed)
    monkeypatch.setattr(text, "MAX_FILE_BYTES", 1 << 20)
    with pytest.raises(BadFile, match="limit of 1 MiB"):
        text.read_text(path)


def test_the_mlf_scanner_matches_str_split_on_the_corpus(shared_directory):
    path = shared_directory / "corpus" / "words" / "dictation" / "dev"
    rows = [row for _, row in text.read_rows(path / "phones.hu.mlf.gz") if len(row) == 4]
    expected = [
        (int(start) / 1e7, int(end) / 1e7, label, float(score))
        for start, end, label, score in rows
        if start != end
    ]
    streams = [call.streams["hu"] for call in DataFolder(path).calls.values()]
    columns = [
        (phones.starts, phones.ends, phones.labels, phones.log_likelihoods) for phones in streams
    ]
    assert [row for call_columns in columns for row in zip(*call_columns, strict=True)] == expected


def test_the_simulator_is_deterministic_and_its_train_and_dev_speakers_are_disjoint(
    simulated_directory, dev, tmp_path
):
    write_simulated_data(tmp_path)
    for path in (tmp_path / "dev").iterdir():
        assert path.read_bytes() == (dev.path / path.name).read_bytes()
    assert dev.streams == ("de", "en", "es", "ja", "zh")
    assert not set(dev.utt2spk.values()) & set(
        DataFolder(simulated_directory / "train").utt2spk.values()
    )
    assert all(40 <= call.streams["en"].ends[-1] <= 60 for call in dev.calls.values())
    assert all(trial.target == (dev.utt2spk[trial.call] == trial.model) for trial in dev.trials)
    assert not any(trial.call in dev.enroll[trial.model] for trial in dev.trials)
