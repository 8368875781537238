"""What the benchmarks share: a broker, the default model, and the callers of `calls/dev`."""

import atexit
import random
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

from support.messages import create_playback, repeat_call
from support.service import Service, run_cli

from phonoprint.daemon.local.broker import PrivateBroker, install_server
from phonoprint.daemon.tools.replay import ReplayCall
from phonoprint.folder import DataFolder
from phonoprint.model import Model
from phonoprint.workers.offline.playback import CallPlayback

Row = tuple[str, str, str]  # name, measurement, target
_GENUINE_PROBABILITY = 0.8


class BenchmarkEnvironment:
    """Creates each shared resource on first use, and releases them all at exit."""

    def __init__(self, shared_directory: Path) -> None:
        self._shared_directory, self._cleanup = shared_directory, ExitStack()
        atexit.register(self._cleanup.close)
        self.directory = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        self.dev = DataFolder(shared_directory / "corpus/calls/dev")

    @cached_property
    def model_file(self) -> Path:
        corpus, path = self._shared_directory / "corpus", self.directory / "model.npz"
        run_cli("train", corpus / "calls/train", corpus / "words/whisper/train", "--model", path)
        return path

    @cached_property
    def model(self) -> Model:
        return Model.load(self.model_file)

    @cached_property
    def broker(self) -> PrivateBroker:
        broker = PrivateBroker(self.directory / "broker", server_path=install_server())
        return self._cleanup.enter_context(broker)

    @cached_property
    def _enrolled_store(self) -> Path:
        path = self.directory / "enrolled.db"
        self.enroll_speakers(f"sqlite:///{path}")
        return path

    def enroll_speakers(self, store_url: str) -> None:
        """Enroll the speakers of `dev` in the store."""
        run_cli(
            "enroll", self.dev.path, "--model", self.model_file, "--store", store_url, status=(0, 3)
        )

    def create_service(self, **settings: object) -> Service:
        """Return a service with a new namespace and, unless `settings` names one, a new store."""
        namespace = f"bench-{secrets.token_hex(4)}"
        if "store" not in settings:
            store_path = shutil.copy(self._enrolled_store, self.directory / namespace)
            settings["store"] = f"sqlite:///{store_path}"
        settings |= {"broker": self.broker.url, "model": self.model_file, "namespace": namespace}
        return Service(self.directory / f"{namespace}.log", **settings)

    def measure_baseline(self) -> float:
        """Return the CPU microseconds per message of a pika consumer that discards a full queue."""
        command = [sys.executable, self._shared_directory / "tools/pika_floor.py", self.broker.url]
        return statistics.mean(float(subprocess.check_output(command)) for _ in range(3))

    def create_calls(
        self, step_seconds: float = 0.5, repeat_count: int = 1, max_count: int | None = None
    ) -> list[ReplayCall]:
        """Return the calls of `dev`, each looped `repeat_count` times; 80% have a genuine claim."""
        claims_by_call = defaultdict(lambda: {True: [], False: []})
        for trial in self.dev.trials:
            claims_by_call[trial.call][trial.target].append(trial.model)
        rng, calls = random.Random(0), []
        for call_id, claims in islice(claims_by_call.items(), max_count):
            claim = rng.choice(claims[rng.random() < _GENUINE_PROBABILITY] or claims[False])
            call = self.dev.calls[call_id]
            if repeat_count > 1:
                call = repeat_call(call, repeat_count)
            calls.append(ReplayCall(CallPlayback(call, step_seconds=step_seconds), claim))
        return calls

    def create_calls_with_words(self) -> list[ReplayCall]:
        """Return the calls of `words/whisper/dev`, each with a claim of an enrolled speaker."""
        word_data = DataFolder(self._shared_directory / "corpus/words/whisper/dev")
        return [
            ReplayCall(create_playback(word_data, call_id), claim)
            for call_id, claim in zip(word_data.calls, self.dev.enroll, strict=False)
        ]


get_environment = cache(BenchmarkEnvironment)
