"""Runs live calls through a service, and measures its CPU time, memory and lag."""

import math
from typing import Any, NamedTuple

import psutil
from support.service import Service

from benchmarks.environment import BenchmarkEnvironment
from benchmarks.load import EncodedCall, LoadGenerator
from phonoprint.schemas.codec import MSGPACK

CALL_COUNT = 500
MAX_LAG_SECONDS = 1.0


class RunResult(NamedTuple):
    """The measurements of one run. CPU times are microseconds per message."""

    load: LoadGenerator
    cpu_by_role: dict[str, float]
    worker_bytes: list[int]  # the phone worker's private memory when idle, then each second
    lag_seconds: float
    baseline_cpu: float = math.nan

    @property
    def total_cpu(self) -> float:
        return sum(self.cpu_by_role.values())


def get_cpu_seconds(process: psutil.Process) -> float:
    """Return the user and system CPU time of `process`."""
    cpu_times = process.cpu_times()
    return cpu_times.user + cpu_times.system


def get_private_bytes(process: psutil.Process) -> int:
    """Return resident memory less mapped files, whose eviction would hide growth."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def run_load(
    service: Service,
    calls: list[EncodedCall],
    duration_seconds: float,
    call_count: int = CALL_COUNT,
    **load_options: Any,
) -> RunResult:
    """Run a LoadGenerator, and count the CPU time of all `serve` processes after its ramp."""
    roles = {process: process.cmdline()[-1] for process in service.get_worker_processes()}
    roles[psutil.Process(service.process.pid)] = "supervisor"
    phone_worker = service.get_worker_processes("phones")[0]
    samples, worker_bytes = [], [get_private_bytes(phone_worker)]

    def record_sample(elapsed_seconds: float) -> None:
        worker_bytes.append(get_private_bytes(phone_worker))
        if elapsed_seconds > load.ramp_seconds:
            cpu_seconds = {process: get_cpu_seconds(process) for process in roles}
            samples.append((load.sent_count, cpu_seconds))

    settings = service.loaded_settings
    load = LoadGenerator(
        settings, calls, call_count, duration_seconds, on_second=record_sample, **load_options
    )
    load.run()
    (start_count, start_cpu), (end_count, end_cpu) = samples[0], samples[-1]
    cpu_by_role = dict.fromkeys(roles.values(), 0.0)
    for process, role in roles.items():
        cpu_by_role[role] += (
            1e6 * (end_cpu[process] - start_cpu[process]) / (end_count - start_count)
        )
    assert service.get_metric("rejects_total") == service.get_metric("restarts_total") == 0
    service_lag = service.get_metric("partition_lag_seconds") / settings.partitions
    return RunResult(load, cpu_by_role, worker_bytes, max(service_lag, load.max_delay_seconds))


def encode_calls(
    environment: BenchmarkEnvironment, content_type: str = MSGPACK, **call_options: Any
) -> list[EncodedCall]:
    """Encode the result of `environment.create_calls(**call_options)`."""
    return [EncodedCall(call, content_type) for call in environment.create_calls(**call_options)]
