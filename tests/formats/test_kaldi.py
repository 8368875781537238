import json
import struct

import numpy as np
import pytest

from phonoprint.errors import BadFile
from phonoprint.folder import CallSource, DataFolder, Trial

SEGMENTS = "u1 rec 10 12\nu2 rec 11.5 20\nu3 rec 30 32\n"
SPEAKERS = "u1 ann\nu2 bob\nu3 ann\n"
BY_UTTERANCE = "u3 1 0.1 0.4 c 0.7\nu1 1 0.2 0.3 a 0.9\nu2 1 2 0.3 b 0.5\n"
BY_RECORDING = "rec 1 10.2 0.3 a 0.9\nrec 1 13.5 0.3 b 0.5\nrec 1 30.1 0.4 c 0.7\n"


def list_words(data):
    return [(key, word.word, word.start) for key, item in data.utterances for word in item.words]


def list_phones(data):
    streams = {key: call.streams["en"] for key, call in data.calls.items()}
    return {key: list(zip(item.labels, item.starts, strict=True)) for key, item in streams.items()}


@pytest.mark.parametrize("ctm", [BY_UTTERANCE, BY_RECORDING])
@pytest.mark.parametrize("speakers", [None, "u1 u1\nu2 u2\nu3 u3", "u1 None\nu2 None\nu3 None"])
def test_the_segments_of_a_recording_are_one_call_on_its_clock(write_files, ctm, speakers):
    files = {"segments": SEGMENTS, "words.ctm": ctm, "phones.en.ctm": ctm}
    data = DataFolder(write_files(files | ({"utt2spk": speakers} if speakers else {})))
    assert list_words(data) == [("rec", "a", 10.2), ("rec", "b", 13.5), ("rec", "c", 30.1)]
    assert list_phones(data) == {"rec": [("a", 10.2), ("b", 13.5), ("c", 30.1)]}
    assert data.calls["rec"].speech.tolist() == [[10, 20], [30, 32]]
    assert data.utt2spk == {}


@pytest.mark.parametrize("ctm", [BY_UTTERANCE, BY_RECORDING])
@pytest.mark.parametrize("speakers", [{"utt2spk": SPEAKERS}, {"spk2utt": "ann u1 u3\nbob u2"}])
@pytest.mark.parametrize("is_imported", [False, True])
def test_each_speaker_of_a_recording_is_a_call_without_the_overlaps(
    run_cli, write_files, ctm, speakers, is_imported
):
    path = write_files({"segments": SEGMENTS, "words.ctm": ctm, "phones.en.ctm": ctm} | speakers)
    if is_imported:
        run_cli("import", path / "words.ctm", "--words", "--into", path / "out")
        run_cli("import", path / "phones.en.ctm", "--stream", "en", "--into", path / "out")
    data = DataFolder(path / "out" if is_imported else path)
    assert list_phones(data) == {"rec-ann": [("a", 10.2), ("c", 30.1)], "rec-bob": [("b", 13.5)]}
    assert [row[:2] for row in list_words(data)] == [
        ("rec-ann", "a"),
        ("rec-ann", "c"),
        ("rec-bob", "b"),
    ]
    assert data.calls["rec-ann"].speech.tolist() == [[10, 11.5], [30, 32]]
    assert data.utt2spk == {"rec-ann": "ann", "rec-bob": "bob"}
    assert data.utt2session == {"rec-ann": "rec", "rec-bob": "rec"}
    source = data.get_source("rec-bob")
    assert (source.recording, source.speaker) == ("rec", "bob")


@pytest.mark.parametrize("ctm", [BY_UTTERANCE, BY_RECORDING])
def test_utterances_remain_calls_if_the_trials_name_them(write_files, ctm):
    files = {"segments": SEGMENTS, "utt2spk": SPEAKERS, "phones.en.ctm": ctm}
    data = DataFolder(write_files(files | {"trials": "u1 u3 target\n"}))
    assert list_phones(data) == {"u1": [("a", 0.2)], "u2": [("b", 2)], "u3": [("c", 0.1)]}
    assert (data.enroll, data.utt2spk["u3"], data.utt2session["u3"]) == (
        {"u1": ["u1"]},
        "ann",
        "rec",
    )


def test_a_segment_that_ends_at_minus_one_ends_with_the_last_phone(write_files):
    files = {"segments": "u1 rec 10 -1", "phones.en.ctm": "u1 1 0.2 0.3 a"}
    assert DataFolder(write_files(files)).calls["rec"].speech.tolist() == [[10, 10.5]]


def test_reco2file_and_channel_makes_each_channel_a_call(write_files):
    files = {"reco2file_and_channel": "left sw1 A\nright sw1 B\n"}
    data = DataFolder(write_files(files | {"words.ctm": "sw1 A 0 1 x\nsw1 B 0 1 y\n"}))
    assert list_words(data) == [("left", "x", 0), ("right", "y", 0)]
    assert data.get_source("right") == CallSource("sw1", "B")


def test_import_records_the_selected_channel(run_cli, write_files):
    path = write_files({"hyp.ctm": "c A 0 1 x\nc B 0 1 y\n"})
    run_cli("import", path / "hyp.ctm", "--words", "--channel", "B", "--into", path / "out")
    assert DataFolder(path / "out").get_source("c") == CallSource("c", "B")


PHONES = "".join(f"{name} 1 0 0.1 A\n" for name in ("id1-v1-01", "id1-v2-01", "id2-v3-01"))


@pytest.mark.parametrize(
    "trials",
    [
        "1 id1/v1/01.wav id1/v2/01.wav\n0 id1/v1/01.wav id2/v3/01.wav\n",
        "id1-v1-01 id1-v2-01 target\nid1-v1-01 id2-v3-01 nontarget\n",
        "id1-v1-01 id1-v2-01 1\nid1-v1-01 id2-v3-01 0\n",
    ],
)
def test_a_call_that_a_trial_uses_as_its_model_enrolls_itself(write_files, trials):
    data = DataFolder(write_files({"phones.en.ctm": PHONES, "trials": trials}))
    assert data.trials == [
        Trial("id1-v1-01", "id1-v2-01", True),
        Trial("id1-v1-01", "id2-v3-01", False),
    ]
    assert data.enroll == {"id1-v1-01": ["id1-v1-01"]}


def test_a_model_named_1_is_not_a_voxceleb_label(write_files):
    files = {"phones.en.ctm": PHONES, "enroll": "1 id1-v1-01", "trials": "1 id2-v3-01 nontarget"}
    assert DataFolder(write_files(files)).trials == [Trial("1", "id2-v3-01", False)]


def test_spk2utt_enrolls_a_speaker_without_the_test_calls(write_files):
    files = {"spk2utt": "id1 id1-v1-01 id1-v2-01\nid2 id2-v3-01", "trials": "id1 id1-v2-01 target"}
    data = DataFolder(write_files(files | {"phones.en.ctm": PHONES, "utt2gender": "id2-v3-01 M"}))
    assert (data.enroll, data.spk2gender) == ({"id1": ["id1-v1-01"]}, {"id2": "m"})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"segments": "u1 rec 12 10"}, "segments:1: expected `utterance recording start end"),
        ({"segments": "u1 rec 1 2\nu1 rec 3 4"}, "segments:2: utterance u1 appears twice"),
        ({"utt2spk": "u1 ann", "spk2utt": "bob u1"}, "spk2utt:1: u1 belongs to both ann and bob"),
        ({"segments": SEGMENTS + "u4 rec-ann 0 1", "utt2spk": SPEAKERS}, "would be named rec-ann"),
    ],
)
def test_inconsistent_kaldi_lists_raise_bad_file(write_files, files, message):
    with pytest.raises(BadFile, match=message):
        _ = DataFolder(write_files(files)).utt2spk


def make_window(call="a", start=0, vector=(1, 2, 3), **fields):
    return (
        json.dumps({"call": call, "start": start, "end": start + 3, "vector": vector} | fields)
        + "\n"
    )


def test_a_directory_can_have_embeddings_alone(write_files):
    text = make_window(start=3, speech_seconds=2) + make_window() + make_window("b")
    data = DataFolder(write_files({"embeddings.x.jsonl": text, "enroll": "m a", "trials": "m b"}))
    vectors = data.calls["a"].embeddings["x"]
    assert (data.streams, data.embedding_streams, len(data.trials)) == ((), ("x",), 1)
    assert (vectors.ends.tolist(), vectors.speech_seconds.tolist()) == ([3, 6], [3, 2])


def test_vectors_of_the_agents_turns_are_not_the_callers(write_files, caplog):
    speech = "SPEAKER a 1 0 3 <NA> <NA> agent\nSPEAKER a 1 3 3 <NA> <NA> caller\n"
    files = {"embeddings.x.jsonl": make_window() + make_window(start=3), "speech.rttm": speech}
    assert DataFolder(write_files(files)).calls["a"].embeddings["x"].starts.tolist() == [3]
    assert "outside the caller's speech" in caplog.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (make_window(start=3, vector=[1, 2]), "has 2 values, and the first has 3"),
        (make_window(start=3, vector=[0, 0, 0]), "call a: "),
        (make_window(start=3, vector=[1, np.nan, 0]), "NaN"),
        (make_window(vector=[3, 2, 1]), "two vectors from 0 to 3 s"),
        ('{"call": "a", "start": 0, "end": 1}', "`vector`"),
    ],
)
def test_an_invalid_embedding_reports_its_line(write_files, line, message):
    with pytest.raises(BadFile, match=f"x.jsonl:2: .*{message}"):
        _ = DataFolder(write_files({"embeddings.x.jsonl": make_window() + line})).calls


def make_record(key, header, dtype):
    return (
        key
        + b" \0B"
        + header
        + b"\4"
        + struct.pack("<i", 3)
        + np.array([1, 2, 0.5], dtype).tobytes()
    )


ARCHIVE = make_record(b"u1", b"FV ", "<f4") + make_record(b"u3", b"DV ", "<f8")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.ark", "\ufeffu1  [ 1 2 0.5 ]\r\nu3\t[\r\n 1 2 5e-1 ]\r\n"),
        ("x.ark", ARCHIVE),
        ("x.ark", make_record(b"u1", b"FM \4\1\0\0\0", "<f4") + make_record(b"u3", b"FV ", "<f4")),
        ("x.scp", "u1 exp/1.ark:3\nu3 exp/1.ark:28\n"),
    ],
)
def test_kaldi_vectors_are_imported_at_the_times_of_their_segments(
    run_cli, write_files, name, content
):
    path = write_files(
        {"segments": SEGMENTS, "utt2spk": SPEAKERS, name: content, "exp/1.ark": ARCHIVE}
    )
    run_cli("import", path / name, "--embeddings", "x", "--into", path / "out", "--enroll")
    data = DataFolder(path / "out")
    vectors = data.calls["rec-ann"].embeddings["x"]
    assert (vectors.starts.tolist(), vectors.ends.tolist()) == ([10, 30], [12, 32])
    assert (vectors.vectors.tolist(), data.enroll) == ([[1, 2, 0.5]] * 2, {"ann": ["rec-ann"]})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.ark", ARCHIVE[:-4], "is truncated"),
        ("x.ark", "u1 [\n 1 2\n 3 4 ]\n", "matrices are not embeddings"),
        ("x.ark", "u9 [ 1 2 ]\n", "utt2dur"),
        ("x.scp", "u1 copy-vector a b |\n", "is a command, which is never run"),
    ],
)
def test_invalid_kaldi_vectors_report_the_cause(run_cli, write_files, name, content, message):
    path = write_files({"utt2dur": "u1 2\nu3 2", name: content})
    command = ("import", path / name, "--embeddings", "x", "--into", path / "out")
    assert message in run_cli(*command, status=2).stderr


def test_vosk_vectors_are_imported_beside_the_words(run_cli, write_files):
    words = [{"word": "hi", "start": 1, "end": 3, "conf": 0.9}]
    result = {"result": words, "text": "hi", "spk": [1, 2, 0.5], "spk_frames": 150}
    path = write_files({"c.json": json.dumps(result)})
    run_cli("import", path / "c.json", "--embeddings", "vosk", "--into", path / "out")
    data = DataFolder(path / "out")
    assert data.calls["c"].embeddings["vosk"].speech_seconds.tolist() == [1.5]
    assert list_words(data) == [("c", "hi", 1)]
