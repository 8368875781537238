"""Injects 100 faults during at least 2,000 real calls. Exits with 1 if a result is lost or differs.

PYTHONPATH=tests python -m faults.long_run [--corpus ../shared/corpus] [--seed 0]
"""

import argparse
import random
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from faults.injection import (
    COMMON_FAULTS,
    POSTGRES_FAULTS,
    SQLITE_FAULTS,
    STATEFUL_WORKER_KILLS,
    inject_fault,
)
from support.broker import PrivateCluster
from support.deployment import Deployment, TrafficGenerator
from support.messages import create_engine, create_playback
from support.postgres import PrivatePostgres
from support.service import run_cli

from phonoprint.daemon.local.broker import install_server
from phonoprint.daemon.tools.replay import ReplayCall
from phonoprint.folder import DataFolder
from phonoprint.model import Model
from phonoprint.workers.offline.playback import CallPlayback


class Phase(NamedTuple):
    node_count: int
    uses_postgres: bool
    min_call_count: int
    fault_count: int


PHASES = [
    Phase(node_count=1, uses_postgres=False, min_call_count=1300, fault_count=60),
    Phase(node_count=3, uses_postgres=True, min_call_count=700, fault_count=40),
]
TRIALS_PER_KIND, WORD_CALLS_PER_BATCH = 23, 4  # 50 concurrent calls
SPEED = 5


def generate_batches(call_data, word_data, rng):
    """Yield batches of genuine calls, impostor calls and calls with words, indefinitely."""
    playbacks = {call_id: CallPlayback(call) for call_id, call in call_data.calls.items()}
    word_calls = [ReplayCall(create_playback(word_data, call_id)) for call_id in word_data.calls]
    trials_by_kind = [
        [trial for trial in call_data.trials if trial.target == is_target]
        for is_target in (True, False)
    ]
    while True:
        yield [
            ReplayCall(playbacks[trial.call], trial.model)
            for trials in trials_by_kind
            for trial in rng.sample(trials, TRIALS_PER_KIND)
        ] + rng.sample(word_calls, WORD_CALLS_PER_BATCH)


def plan_faults(phase, rng):
    """Return the phase's fault names in random order, with extra kills of stateful workers."""
    store_faults = POSTGRES_FAULTS if phase.uses_postgres else SQLITE_FAULTS
    names = [*COMMON_FAULTS, *store_faults, *list(STATEFUL_WORKER_KILLS) * 3]
    plan = list(islice(cycle(names), phase.fault_count))
    rng.shuffle(plan)
    return plan


def run_phase(phase, directory, model_path, call_data, word_data, engine, rng):
    """Run one phase in the new `directory`, and return its counts of faults and results."""
    directory.mkdir()
    with ExitStack() as servers:
        cluster = servers.enter_context(
            PrivateCluster(directory, phase.node_count, server_path=install_server())
        )
        postgres, store_url = None, f"sqlite:///{directory / 'store.db'}"
        if phase.uses_postgres:
            postgres = servers.enter_context(PrivatePostgres(directory / "postgres"))
            store_url = postgres.url
        run_cli(
            "enroll", call_data.path, "--model", model_path, "--store", store_url, status=(0, 3)
        )
        deployment = servers.enter_context(
            Deployment(directory, cluster.nodes, postgres, store=store_url, model=model_path)
        )
        plan = plan_faults(phase, rng)
        batches = generate_batches(call_data, word_data, random.Random(rng.random()))
        with TrafficGenerator(deployment, batches, SPEED, phase.min_call_count) as traffic:
            for name in plan:
                print(name, file=sys.stderr, flush=True)
                inject_fault(name, deployment, rng)
        return {**deployment.compare_results(traffic, engine), "faults": len(plan)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=Path("../shared/corpus"))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, totals = random.Random(arguments.seed), Counter()
    calls_path, words_path = arguments.corpus / "calls", arguments.corpus / "words/whisper"
    output_directory = Path(tempfile.mkdtemp(prefix="phonoprint-faults-"))
    print(f"Logs are in {output_directory}", file=sys.stderr)
    model_path = output_directory / "model.npz"
    run_cli("train", calls_path / "train", words_path / "train", "--model", model_path)
    call_data, word_data = DataFolder(calls_path / "dev"), DataFolder(words_path / "dev")
    engine = create_engine(Model.load(model_path), call_data, call_data.enroll)
    for phase in PHASES:
        directory = output_directory / f"{phase.node_count}-nodes"
        counts = run_phase(phase, directory, model_path, call_data, word_data, engine, rng)
        store_name = "PostgreSQL" if phase.uses_postgres else "SQLite"
        print(f"{phase.node_count} nodes, {store_name}: {counts}")
        totals.update(counts)
    print(f"Total: {dict(totals)}")
    return int(bool(totals["lost"] or totals["mismatched"]))


if __name__ == "__main__":
    sys.exit(main())
