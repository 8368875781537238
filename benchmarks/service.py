"""CPU time and latency of the running service under load."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
from support.postgres import PrivatePostgres
from support.service import wait_until

from benchmarks.environment import BenchmarkEnvironment, Row, get_environment
from benchmarks.load import EncodedCall, LoadGenerator, RelayQueues
from benchmarks.runs import (
    CALL_COUNT,
    MAX_LAG_SECONDS,
    RunResult,
    encode_calls,
    get_cpu_seconds,
    run_load,
)
from phonoprint.daemon.amqp.declarations import QUORUM, QueueDeclaration
from phonoprint.daemon.amqp.topology import declare_topology
from phonoprint.schemas.codec import JSON

_RUN_COUNT = 3


def measure_live_load(shared_directory: Path) -> Iterator[Row]:
    """Yield the cost and latency of 500 live calls, and the cost of two simpler consumers."""
    environment = get_environment(shared_directory)
    calls, costs = encode_calls(environment), []
    for number in range(1, _RUN_COUNT + 1):
        result = _measure_steady_state(environment, calls)
        costs.append(result.total_cpu)
        name = f"CPU of serve, {CALL_COUNT} live calls, run {number}"
        yield name, _format_cost(result), "3x or less"
        yield _format_latency_row(result, "decisions")
    result = _measure_load(environment, calls, 50, ramp_seconds=0.0)
    yield "The same calls synchronized, as in `replay`", _format_cost(result), "3x or less"
    word_calls = [EncodedCall(call) for call in environment.create_calls_with_words()]
    result = _measure_steady_state(environment, word_calls)
    yield "The same with words", _format_cost(result), ""
    yield _format_latency_row(result, "confidences")

    def format_relative_cost(cost: float) -> str:
        return f"{cost:.0f} µs a message, {cost / np.mean(costs):.2f}x serve"

    options = {"call_count": CALL_COUNT, "duration_seconds": 25, "ramp_seconds": 0.5}
    cost = _measure_consumer(environment, ["discard"], calls, **options)
    name = "A pika consumer that does nothing, under the same live calls"
    yield name, format_relative_cost(cost), ""
    # Complete calls, but fewer concurrently and faster, so that it does not lag.
    options = {"call_count": 50, "duration_seconds": 21, "speed": 3, "ramp_seconds": 1}
    cost = _measure_consumer(environment, ["naive", environment.dev.path], calls, **options)
    yield "A straightforward worker, with no checkpoints", format_relative_cost(cost), "report"


def measure_load_variants(shared_directory: Path) -> Iterator[Row]:
    """Yield the cost of loads that each differ from the default in one respect."""
    environment = get_environment(shared_directory)
    default_calls = encode_calls(environment)

    def measure_row(
        name: str, calls: list[EncodedCall], duration_seconds: float = 25, **options: Any
    ) -> Row:
        result = _measure_load(environment, calls, duration_seconds, **options)
        return name, _format_cost(result), ""

    yield measure_row("The default load, over as short a run as the next rows", default_calls)
    if sys._jit.is_available():
        with patch.dict(os.environ, PYTHON_JIT="1"):
            jit_row = measure_row("With Python's JIT, for the baseline too", default_calls)
        yield jit_row
    calls = [call.stagger_messages() for call in encode_calls(environment)]
    yield measure_row("Streams staggered in time", calls)
    calls = encode_calls(environment, repeat_count=3, max_count=100)
    yield measure_row("Calls of three minutes, after their first", calls, 100, ramp_seconds=60)
    calls = encode_calls(environment, step_seconds=0.1, max_count=100)
    yield measure_row("One-phone (0.1 s) chunks, 100 calls", calls, call_count=100)
    yield measure_row("5 s chunks", encode_calls(environment, step_seconds=5.0))
    yield measure_row("JSON bodies", encode_calls(environment, JSON), content_type=JSON)
    # No two concurrent calls are equal, so only a call that starts again can be a replay.
    calls = [EncodedCall(call, dry_run=False) for call in environment.create_calls()]
    settings: dict[str, object] = {"max_failed_attempts": len(calls)}
    name = f"{len(calls)} calls with account history and sampling"
    yield measure_row(name, calls, 40, call_count=len(calls), settings=settings)
    yield measure_row("Through the router", default_calls, is_routed=True)
    with PrivatePostgres(environment.directory / "postgres") as postgres:
        environment.enroll_speakers(postgres.url)
        settings = {"store": postgres.url}
        yield measure_row("PostgreSQL, its server not counted", default_calls, settings=settings)
    yield measure_row(
        f"{10 * CALL_COUNT} calls at a tenth of real time, with ten times `checkpoint_seconds`",
        default_calls,
        45,
        call_count=10 * CALL_COUNT,
        speed=0.1,
        ramp_seconds=10,
        settings={"checkpoint_seconds": 100},
    )


def _measure_steady_state(environment: BenchmarkEnvironment, calls: list[EncodedCall]) -> RunResult:
    """Start the calls over one minute and measure the second, which has calls of every age."""

    def run_with_relay() -> RunResult:
        with environment.create_service() as service:
            queues = RelayQueues(
                source=service.names.qualify_name("hop-1"),
                destination=service.names.qualify_name("hop-2"),
            )
            with service.create_connection() as connection:
                connection.declare(*(QueueDeclaration(queue, QUORUM) for queue in queues))
            with _start_consumer("relay", environment.broker.url, *queues):
                return run_load(service, calls, 120, ramp_seconds=60, relay_queues=queues)

    return _run_with_baseline(environment, run_with_relay)


def _measure_load(
    environment: BenchmarkEnvironment,
    calls: list[EncodedCall],
    duration_seconds: float,
    settings: dict[str, object] | None = None,
    **load_options: Any,
) -> RunResult:
    def run_service() -> RunResult:
        with environment.create_service(**(settings or {})) as service:
            return run_load(service, calls, duration_seconds, **load_options)

    return _run_with_baseline(environment, run_service)


def _run_with_baseline(
    environment: BenchmarkEnvironment, run_benchmark: Callable[[], RunResult]
) -> RunResult:
    """Measure the baseline before and after the run, because a shared host's speed varies."""
    baseline_before, result = environment.measure_baseline(), run_benchmark()
    return result._replace(baseline_cpu=(baseline_before + environment.measure_baseline()) / 2)


def _measure_consumer(
    environment: BenchmarkEnvironment,
    command: list[Any],
    calls: list[EncodedCall],
    **load_options: Any,
) -> float:
    """Return the CPU microseconds per message of a consumer of baselines.py."""
    service = environment.create_service()
    settings = service.loaded_settings
    with service.create_connection() as connection:
        declare_topology(connection, settings)
    name, *arguments = command
    with _start_consumer(
        name, environment.broker.url, settings.namespace, settings.partitions, *arguments
    ) as consumer:
        start_cpu = get_cpu_seconds(consumer)
        load = LoadGenerator(settings, calls, **load_options).run()
        wait_until(lambda: consumer.cpu_percent(0.5) < 5)
        return 1e6 * (get_cpu_seconds(consumer) - start_cpu) / load.sent_count


@contextmanager
def _start_consumer(*arguments: object) -> Iterator[psutil.Process]:
    command = [sys.executable, "-P", Path(__file__).with_name("baselines.py"), *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout and process.stdout.readline()
            yield psutil.Process(process.pid)
        finally:
            process.kill()


def _format_cost(result: RunResult) -> str:
    lag = f"; lag {result.lag_seconds:.1f} s" if result.lag_seconds > MAX_LAG_SECONDS else ""
    role_costs = ", ".join(f"{role} {cost:.1f}" for role, cost in result.cpu_by_role.items())
    return (
        f"{result.total_cpu:.1f} µs a message, {result.total_cpu / result.baseline_cpu:.2f}x "
        f"the baseline of {result.baseline_cpu:.1f} ({role_costs}){lag}"
    )


def _format_latency_row(result: RunResult, result_kind: str) -> Row:
    latencies = result.load.latencies[result_kind]
    median, p99 = 1e3 * np.percentile(latencies, [50, 99])
    relay_median, relay_p99 = 1e3 * np.percentile(result.load.latencies["hops"], [50, 99])
    measurement = (
        f"p99 {p99:.0f} ms against {relay_p99:.0f} ms for two hops: {p99 - relay_p99:+.0f} ms"
        f" (medians {median:.0f} and {relay_median:.0f}; {len(latencies)} {result_kind})"
    )
    return f"Last needed chunk to {result_kind}, {CALL_COUNT} calls", measurement, "within 100 ms"
