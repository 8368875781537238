"""Wall time of complete commands."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from support.service import run_cli

from benchmarks.environment import Row, get_environment


def measure_commands(shared_directory: Path) -> Iterator[Row]:
    """Yield the time of `--help`, training, scoring and a phone worker's restart."""
    environment, corpus = get_environment(shared_directory), shared_directory / "corpus"
    train_path, dev_path = corpus / "calls/train", corpus / "calls/dev"
    seconds = _measure_median_seconds(lambda: run_cli("--help"), 7)
    yield "`phonoprint --help`", f"{seconds:.2f} s", "under 0.3 s"

    def train_and_score(method: str) -> None:
        model_path = environment.directory / "timed.npz"
        run_cli("train", train_path, "--model", model_path, "--method", method)
        run_cli("score", dev_path, "--model", model_path)

    command = [sys.executable, shared_directory / "tools/speaker_baseline.py", train_path, dev_path]
    baseline_seconds = _measure_median_seconds(lambda: subprocess.check_output(command), 2)
    seconds = _measure_median_seconds(lambda: train_and_score("paper"), 3)
    speedup = baseline_seconds / seconds
    measurement = f"{seconds:.1f} s against the baseline's {baseline_seconds:.1f} s: {speedup:.2f}x"
    yield "`train --method paper` and `score`", measurement, "2x faster"
    seconds = _measure_median_seconds(lambda: train_and_score("best"), 1)
    yield "`train` and `score`, default method", f"{seconds:.1f} s", ""
    arguments = "confidence", corpus / "words/whisper/dev", "--model", environment.model_file
    seconds = _measure_median_seconds(lambda: run_cli(*arguments), 3)
    yield "`confidence` on words/whisper/dev", f"{seconds:.1f} s", ""

    with environment.create_service() as service, service.create_client() as client:

        def kill_worker_and_complete_call() -> None:
            (worker,) = service.get_worker_processes("phones")
            worker.kill()
            session = client.open(streams=["en"], claim=next(iter(environment.dev.enroll)))
            session.end()
            list(session.results(60))

        seconds = _measure_median_seconds(kill_worker_and_complete_call, 5)
        yield "kill -9 of a phone worker to its next result", f"{seconds:.1f} s", "under 3 s"


def _measure_median_seconds(action: Callable[[], object], repeat_count: int) -> float:
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        action()
        durations.append(time.perf_counter() - start_time)
    return median(durations)
