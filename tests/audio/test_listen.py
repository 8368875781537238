import json
import os
import signal
import subprocess

import numpy as np
import pytest
import soundfile
from support.broker import run_rabbitmqctl
from support.service import wait_until

from phonoprint.audio.batch import BatchJob
from phonoprint.audio.recognizer import RecognizerOptions
from phonoprint.audio.recordings import Recording
from phonoprint.daemon.local.service import CLI_COMMAND, build_environment
from phonoprint.errors import BadFile
from phonoprint.folder import DataFolder


def test_recordings_become_a_data_directory_and_a_rerun_decodes_only_new_files(
    run_cli, speech_samples, write_audio, tmp_path
):
    command = ("listen", tmp_path / "in", "--into", tmp_path / "data", "--enroll", "--jobs", 1)
    write_audio("in/caller-1/1.wav", speech_samples, subtype="ULAW")
    run_cli(*command)
    write_audio("in/caller-2/1.WAV", np.zeros(8000))
    assert "has 1 of these calls" in run_cli(*command).stderr
    data = DataFolder(tmp_path / "data")
    assert data.enroll == {"caller-1": ["caller-1-1"], "caller-2": ["caller-2-1"]}
    assert [len(call.speech) for call in data.calls.values()] == [2, 0]
    assert {call_id for call_id, _ in data.utterances} == {"caller-1-1"}


def test_a_live_stream_gets_a_decision_and_the_same_confidences_as_its_data_directory(
    run_cli, service, model_file, speech_samples, write_audio, tmp_path
):
    raw_path = write_audio("call.raw", speech_samples, subtype="ULAW")
    command = ("listen", "-", "--encoding", "ulaw")
    with raw_path.open("rb") as stdin:
        live_output = service.run_cli(*command, "--claim", "unknown", "--json", stdin=stdin).stdout
    with raw_path.open("rb") as stdin:
        run_cli(*command, "--into", tmp_path / "data", "--call", "c", stdin=stdin)
    results = list(map(json.loads, live_output.splitlines()))
    outcomes = [result["outcome"] for result in results if result["type"] == "decision"]
    assert outcomes == ["not_enrolled"]
    words = [word for result in results for word in result.get("words", ())]
    ctm_lines = run_cli("confidence", tmp_path / "data", "--model", model_file).stdout.splitlines()
    assert len(words) == len(ctm_lines) > 3
    expected = [float(confidence) for *_, confidence in map(str.split, ctm_lines)]
    assert [word["confidence"] for word in words] == pytest.approx(expected, abs=1e-3)


def test_the_live_connection_negotiates_a_60_second_heartbeat(service, broker):
    connection_name = f"{service.settings['namespace']} client"

    def get_client_timeouts():
        table = run_rabbitmqctl(
            broker, "list_connections", "timeout", "client_properties", "--no-table-headers"
        )
        rows = (line.split(maxsplit=1) for line in table.splitlines())
        return [timeout for timeout, properties in rows if connection_name in properties]

    with subprocess.Popen(
        [*CLI_COMMAND, "listen", "-", "--no-words"],
        env=build_environment(service.settings),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
    ) as process:
        wait_until(lambda: "60" in get_client_timeouts(), timeout_seconds=90)
    assert process.returncode == 0


def test_existing_speech_is_never_widened_and_a_duplicate_call_fails_before_decoding(
    run_cli, speech_samples, write_audio, tmp_path
):
    path, output_directory = write_audio("c.wav", speech_samples), tmp_path / "data"
    output_directory.mkdir()
    (output_directory / "speech.rttm").write_text("SPEAKER c 1 4 2 <NA> <NA> caller\n")
    record = {"call": "c", "start": 0, "end": 1, "words": []}
    (output_directory / "words.jsonl").write_text(json.dumps(record))
    error_output = run_cli("listen", path, "--into", output_directory, status=2).stderr
    assert "words.jsonl: already has call c" in error_output
    assert "Decoding" not in error_output
    run_cli("listen", path, "--into", output_directory, "--no-words")
    speech = DataFolder(output_directory).calls["c"].speech
    assert speech.tolist() == [[pytest.approx(4.85, abs=0.25), 6]]


def test_corrupt_audio_raises_bad_file_from_the_pool_and_saves_the_other_calls(
    speech_samples, write_audio, tmp_path
):
    files = {name: write_audio(f"{name}.flac", speech_samples) for name in ("corrupt", "valid")}
    content = files["corrupt"].read_bytes()
    files["corrupt"].write_bytes(content[:-9000] + bytes(3000) + content[-6000:])
    assert soundfile.info(files["corrupt"]).frames  # only a pool process can detect the corruption
    options = RecognizerOptions(recognize_words=False)
    recordings = {name: Recording(path) for name, path in files.items()}
    job = BatchJob(
        recordings=recordings, options=options, output_directory=tmp_path / "data", stream="en"
    )
    with pytest.raises(BadFile, match="the audio is corrupt") as error:
        job.decode_files(process_count=1)
    assert error.value.path == files["corrupt"]
    assert list(DataFolder(tmp_path / "data").calls) == ["valid"]


def test_a_kaldi_directory_is_decoded_in_place_despite_a_missing_recording(
    run_cli, speech_samples, write_audio, tmp_path
):
    write_audio("rec.wav", speech_samples)
    (tmp_path / "wav.scp").write_text("lost lost.wav\nrec rec.wav\n")
    (tmp_path / "segments").write_text("u0 lost 0 1\nu1 rec 1.5 3.5\nu2 rec 4.5 -1\n")
    (tmp_path / "utt2spk").write_text("u0 ann\nu1 ann\nu2 bob\n")
    command = ("listen", tmp_path, "--into", tmp_path, "--no-words", "--jobs", 1)
    assert "lost.wav: No such file" in run_cli(*command, status=2).stderr
    data = DataFolder(tmp_path)
    assert {key: data.utt2spk[key] for key in data.calls} == {"rec-ann": "ann", "rec-bob": "bob"}
    ann, bob = (call.streams["en"] for call in data.calls.values())
    assert 1.5 < ann.starts[0] < ann.ends[-1] < 3.5 < 4.5 < bob.starts[0]


def test_sigint_saves_the_decoded_calls(speech_samples, write_audio, tmp_path):
    for index in range(200):
        write_audio(f"in/{index}.wav", speech_samples, subtype="ULAW")
    command = [*CLI_COMMAND, "listen", "in", "--into", "data", "--no-words", "--jobs", "1"]
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    # A test run in a shell's background ignores SIGINT, and the child would inherit that.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, **options) as process:
        next(line for line in process.stderr if "Decoding" in line and ": 0/" not in line)
        os.killpg(process.pid, signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert 0 < len(DataFolder(tmp_path / "data").calls) < 200
