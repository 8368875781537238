"""Error rates of a service that starts with an empty store and no model, on the bank calls."""

import time
from collections.abc import Iterator
from pathlib import Path

from support.cold_start import (
    create_empty_service,
    enroll_over_bus,
    group_calls_by_speaker,
    measure_accept_rate,
    wait_until_adapted,
)

from benchmarks.environment import Row, get_environment
from phonoprint.folder import DataFolder


def measure_cold_start(shared_directory: Path) -> Iterator[Row]:
    """Enroll `bank/train`, then `bank/dev`, over the bus, and replay every trial of `bank/dev`."""
    environment = get_environment(shared_directory)
    train, dev = (DataFolder(shared_directory / "corpus/bank" / name) for name in ("train", "dev"))
    with create_empty_service(environment.broker.url, environment.directory) as service:
        enroll_over_bus(service, train, group_calls_by_speaker(train))
        start_time = time.monotonic()
        wait_until_adapted(service)
        yield "Last enrollment to calibrated", f"{time.monotonic() - start_time:.0f} s", ""
        enroll_over_bus(service, dev, dev.enroll)
        wait_until_adapted(service)
        for callers, is_target, size, target in (
            ("Impostors", False, "e2", "1% or less"),
            ("Impostors", False, "e4", "1% or less"),
            ("Genuine callers", True, "e2", ""),
            ("Genuine callers", True, "e4", "65% or more"),
        ):
            trials = [t for t in dev.trials if t.target == is_target and t.model.endswith(size)]
            rate = measure_accept_rate(service, dev, trials)
            yield f"{callers} accepted, {size}", f"{rate:.2%} of {len(trials)}", target
