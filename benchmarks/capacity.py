"""The phone workers' capacity, in live calls and in messages per second from a backlog."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

from support.service import wait_until

from benchmarks.environment import BenchmarkEnvironment, Row, get_environment
from benchmarks.load import EncodedCall, LoadGenerator
from benchmarks.runs import CALL_COUNT, MAX_LAG_SECONDS, encode_calls, run_load
from phonoprint.daemon.amqp.topology import declare_topology


def measure_capacity(shared_directory: Path) -> Iterator[Row]:
    """Yield capacities with and without bundles, which free CPU in the broker and the generator."""
    environment = get_environment(shared_directory)
    calls = encode_calls(environment)
    for is_bundled, increment, backlog_size in ((False, 500, 200_000), (True, 1000, 900_000)):
        for worker_count in (1, 2):
            capacity = _find_max_calls(environment, calls, worker_count, increment, is_bundled)
            rate = _measure_backlog_rate(
                environment,
                calls,
                worker_count,
                max_message_count=backlog_size,
                is_bundled=is_bundled,
            )
            name = f"Capacity of {worker_count} phone worker{'s' * (worker_count > 1)}"
            name += ", input bundled as by the router" * is_bundled
            yield name, f"{capacity}; a backlog at {rate:,.0f} messages/s", ""


def _find_max_calls(
    environment: BenchmarkEnvironment,
    calls: list[EncodedCall],
    worker_count: int,
    increment: int,
    is_bundled: bool,
) -> str:
    """Add `increment` calls per run until one lags, and describe the last load that did not."""
    for call_count in count(2 * increment, increment):
        with environment.create_service(phone_workers=worker_count) as service:
            result = run_load(service, calls, 18, call_count, is_bundled=is_bundled)
        if result.lag_seconds > MAX_LAG_SECONDS:
            break
    is_generator_lag = result.lag_seconds == result.load.max_delay_seconds
    bottleneck = "the load generator" if is_generator_lag else "the service"
    is_first_run = call_count == 2 * increment
    capacity = f"under {call_count:,}" if is_first_run else f"{call_count - increment:,}"
    return f"{capacity} calls live (at {call_count:,}, {bottleneck} lagged)"


def _measure_backlog_rate(
    environment: BenchmarkEnvironment,
    calls: list[EncodedCall],
    worker_count: int,
    **load_options: Any,
) -> float:
    """Return the messages per second that the workers process between 10% and 80% of a backlog."""
    service = environment.create_service(phone_workers=worker_count)
    settings = service.loaded_settings

    def wait_for_fraction(fraction: float) -> tuple[float, float]:
        def get_count_if_reached() -> float:
            time.sleep(0.05)  # scrapes use the cores that are being measured
            message_count = service.get_metric("messages_total", role="phones")
            return message_count if message_count >= fraction * load.sent_count else 0

        return wait_until(get_count_if_reached, 300), time.monotonic()

    with service.create_connection() as connection:
        declare_topology(connection, settings)
    load = LoadGenerator(
        settings, calls, CALL_COUNT, 600, speed=1000, ramp_seconds=0, **load_options
    ).run()
    with ExitStack() as cleanup:
        # This connection is the active consumer until the workers have divided the partitions.
        with service.create_connection() as connection:
            for index in range(settings.partitions):
                queue = settings.names.get_partition_queue("phones", index)
                connection.consume(queue, prefetch_count=1)
            cleanup.enter_context(service)
        start_count, start_time = wait_for_fraction(0.1)
        end_count, end_time = wait_for_fraction(0.8)
    return (end_count - start_count) / (end_time - start_time)
