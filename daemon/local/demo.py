"""The demo: trains, enrolls, and streams genuine and impostor calls through a private broker."""

import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from rich.console import Console

from phonoprint.daemon.client import Client
from phonoprint.daemon.local.broker import PrivateBroker
from phonoprint.daemon.local.service import CLI_COMMAND, LocalService, build_environment
from phonoprint.daemon.settings import Settings
from phonoprint.daemon.tools.replay import ReplayCall, replay_calls
from phonoprint.daemon.tools.tail import format_result
from phonoprint.data.simulator import write_simulated_data
from phonoprint.errors import BadFile, EnrolmentRefused, PhonoprintError
from phonoprint.folder import DataFolder, Trial
from phonoprint.schemas.results import Alert, Confidences, Decision, Result
from phonoprint.workers.offline.playback import CHUNK_SECONDS, CallPlayback, create_word_playbacks

_CALLS_PER_KIND = 4
_WORDS_SUBDIRECTORY = "words/whisper"


def run_demo(corpus: Path | None, speed: float) -> None:
    """Run the demo on `corpus`, or on simulated callers, at `speed` times real time."""
    # SystemExit unwinds the context managers, which stop the servers and delete the files.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    print_status = Console(stderr=True, markup=False, highlight=False, soft_wrap=True).print
    with tempfile.TemporaryDirectory(prefix="phonoprint-demo-") as directory_name:
        directory = Path(directory_name)
        if corpus:
            print_status(f"The callers are real speech from {corpus}.")
            calls_path, words_path = corpus / "calls", corpus / _WORDS_SUBDIRECTORY
            if not ((calls_path / "train").is_dir() and (words_path / "train").is_dir()):
                raise BadFile(corpus, f"a corpus has calls/train and {_WORDS_SUBDIRECTORY}/train")
        else:
            print_status(
                "The callers are simulated: seeded, in five languages, and easier than real ones."
            )
            calls_path = words_path = directory
            write_simulated_data(directory)
        model_path, store_url = directory / "model.npz", f"sqlite:///{directory / 'store.db'}"
        print_status("Training. The first run also compiles, which takes a minute or two.")
        training_paths = dict.fromkeys([calls_path / "train", words_path / "train"])
        _run_command("train", *training_paths, "--model", model_path)
        _run_command("enroll", calls_path / "dev", "--model", model_path, "--store", store_url)
        print_status("Starting a private RabbitMQ and the workers.")
        log_path = directory / "serve.log"
        with (
            PrivateBroker(directory / "broker") as broker,
            LocalService(log_path, model=model_path, store=store_url, broker=broker.url),
            Client(Settings(broker=(broker.url,))) as client,
        ):
            call_data, word_data = DataFolder(calls_path / "dev"), DataFolder(words_path / "dev")
            _stream_calls(client, call_data, word_data, speed)


def _run_command(name: str, *arguments: object) -> None:
    command = [*CLI_COMMAND, name, *map(str, arguments)]
    process = subprocess.run(command, env=build_environment({}), stdout=subprocess.DEVNULL)
    # `enroll` names the speakers that it refuses, and enrolls the others.
    if process.returncode not in (0, EnrolmentRefused.exit_code):
        raise PhonoprintError(f"phonoprint {name} failed")


def _stream_calls(
    client: Client, call_data: DataFolder, word_data: DataFolder, speed: float
) -> None:
    """Replay genuine and impostor trials and one call with words, and print their results."""
    console = Console(soft_wrap=True)
    trials = _select_trials(call_data, is_target=True) + _select_trials(call_data, is_target=False)
    kinds = ["genuine" if trial.target else "impostor" for trial in trials]
    calls = [ReplayCall(CallPlayback(call_data.calls[trial.call]), trial.model) for trial in trials]
    word_call_id, _ = word_data.utterances[0]
    utterances = [
        (call_id, utterance)
        for call_id, utterance in word_data.utterances
        if call_id == word_call_id
    ]
    playbacks = create_word_playbacks(word_data.calls, utterances, CHUNK_SECONDS)
    calls.append(ReplayCall(playbacks[word_call_id]))
    call_names = [f"call {number} {kind:8}" for number, kind in enumerate([*kinds, "words"], 1)]

    def print_result(call_index: int, result: Result) -> None:
        if isinstance(result, Confidences) or (
            isinstance(result, Decision | Alert) and result.claim
        ):
            console.print(format_result(result, call_names[call_index]))

    sessions = replay_calls(client, calls, speed, print_result, show_progress=False)
    accept_counts = Counter(
        kind
        for kind, session in zip(kinds, sessions, strict=False)
        if session.decision and session.decision.outcome == "accept"
    )
    for kind, count in Counter(kinds).items():
        console.print(f"Accepted {accept_counts[kind]} of {count} {kind} calls.", highlight=False)


def _select_trials(data: DataFolder, *, is_target: bool) -> list[Trial]:
    """Return evenly spaced trials against the voiceprints with the most enrollment calls."""
    max_call_count = max(map(len, data.enroll.values()))
    trials = [
        trial
        for trial in data.trials
        if trial.target == is_target and len(data.enroll[trial.model]) == max_call_count
    ]
    return trials[:: max(1, len(trials) // _CALLS_PER_KIND)][:_CALLS_PER_KIND]
