import pytest
from formats import samples

from phonoprint.folder import DataFolder


@pytest.fixture
def write_file(tmp_path):
    def create(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
        return tmp_path / name

    return create


def test_speaker_directories_of_phones_and_words_become_one_data_directory(
    run_cli, write_file, tmp_path
):
    for speaker in ("caller 1", "caller-2"):
        write_file(f"phones/{speaker}/1.rec", samples.PHONE_SAMPLES["rec"].text)
        write_file(f"words/{speaker}/1.json", samples.WORD_SAMPLES["azure-live"].text)
    options = ("--into", tmp_path / "data", "--enroll")
    run_cli("import", tmp_path / "phones", "--stream", "en", *options)
    run_cli("import", tmp_path / "words", "--format", "azure", *options)
    data = DataFolder(tmp_path / "data")
    assert data.enroll == {"caller_1": ["caller_1-1"], "caller-2": ["caller-2-1"]}
    assert data.utt2spk == {"caller_1-1": "caller_1", "caller-2-1": "caller-2"}
    assert data.calls["caller-2-1"].streams["en"].log_likelihoods.tolist() == [-20.5] * 3
    assert [(call, len(utterance.words)) for call, utterance in data.utterances] == [
        (call, 2) for call in data.calls
    ]


def test_the_agent_channel_is_excluded_and_a_call_is_overwritten_only_with_replace(
    run_cli, write_file, tmp_path
):
    file = write_file("calls.ctm", "c A 0 0.1 AGENT\nc B 0 0.1 CALLER\n")
    command = ("import", file, "--stream", "en", "--into", tmp_path / "data")
    assert "several channels (A, B)" in run_cli(*command, status=2).stderr
    assert not (tmp_path / "data").exists()
    run_cli(*command, "--channel", "B")
    assert "already has call c" in run_cli(*command, "--channel", "A", status=2).stderr
    assert DataFolder(tmp_path / "data").calls["c"].streams["en"].labels == ["CALLER"]
    run_cli(*command, "--channel", "A", "--replace")
    assert DataFolder(tmp_path / "data").calls["c"].streams["en"].labels == ["AGENT"]


def test_selecting_a_diarized_speaker_restricts_speech_to_that_speakers_turns(
    run_cli, write_file, tmp_path
):
    words = [word | {"speaker": i} for i, word in enumerate(samples.make_word_dicts("score"))]
    file = write_file("c.json", samples.to_json_lines({"segments": [{"words": words}]}))
    rttm_path = write_file("data/speech.rttm", "SPEAKER c 1 0 2 <NA> <NA> caller\n")
    run_cli("import", file, "--format", "whisperx", "--speaker", "1", "--into", rttm_path.parent)
    assert rttm_path.read_text().split()[:5] == ["SPEAKER", "c", "1", "1.5", "0.5"]
    utterances = DataFolder(rttm_path.parent).utterances
    assert [word.word for _, utterance in utterances for word in utterance.words] == ["there"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "contain no final words"),
        (("--format", "srt"), "unknown format srt"),
        (("--format", "ctm"), "pass --stream NAME for phones, or --words"),
        (("--format", "vosk"), "contain no final words"),
        (("--format", "vosk", "--stream", "en"), "contains no phones"),
    ],
)
def test_invalid_import_options_report_the_correction(
    run_cli, write_file, tmp_path, options, message
):
    file = write_file("c.json", '{"partial": "hello"}')
    assert (
        message in run_cli("import", file, "--into", tmp_path / "data", *options, status=2).stderr
    )


def test_simulate_never_overwrites_a_data_directory(run_cli, write_file, tmp_path):
    write_file("dev/trials", "existing")
    assert "is not empty" in run_cli("simulate", tmp_path, status=2).stderr
