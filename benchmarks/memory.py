"""The service's memory per open call, and its growth over time."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks.environment import BenchmarkEnvironment, Row, get_environment
from benchmarks.load import EncodedCall, LoadGenerator
from benchmarks.runs import CALL_COUNT, encode_calls, get_private_bytes, run_load
from phonoprint.daemon.store import AuditRecord, Store
from phonoprint.daemon.store.speakers import Enrollment, SpeakerChange
from phonoprint.data.call import Call

_CALL_MINUTES, _SPEED = (1, 2, 5), 3


def measure_memory(shared_directory: Path) -> Iterator[Row]:
    """Yield the phone worker's peak memory per call, with few and with many enrolled speakers."""
    environment = get_environment(shared_directory)
    calls = encode_calls(environment, repeat_count=8, max_count=50)
    duration_seconds = max(_CALL_MINUTES) * 60 / _SPEED
    for copy_count in (0, 20_000):
        store_url = f"sqlite:///{environment.directory}/copies-{copy_count}.db"
        _enroll_copies(environment, store_url, copy_count)
        environment.enroll_speakers(store_url)  # last, so that the calibration check reads them
        with environment.create_service(store=store_url) as service:
            options = {"speed": _SPEED, "ramp_seconds": 2, "is_bundled": True}
            samples = run_load(service, calls, duration_seconds, **options).worker_bytes
        idle_bytes = samples[0]
        peaks = (max(samples[: minutes * 60 // _SPEED]) - idle_bytes for minutes in _CALL_MINUTES)
        measurement = (
            f"{', '.join(f'{peak / CALL_COUNT / 1e3:.0f}' for peak in peaks)} KB a call "
            f"by minutes {', '.join(map(str, _CALL_MINUTES))}, over {idle_bytes / 1e6:.0f} MB idle"
        )
        speaker_count = len(environment.dev.enroll) + copy_count
        name = f"Phone worker's memory, {CALL_COUNT} calls, {speaker_count:,} enrolled"
        yield name, measurement, "200 KB"


def measure_memory_growth(shared_directory: Path) -> Iterator[Row]:
    """Yield the mean memory of all `serve` processes in each quarter of a 20-minute run."""
    environment = get_environment(shared_directory)
    calls = [*encode_calls(environment), *map(EncodedCall, environment.create_calls_with_words())]
    samples: list[int] = []
    with environment.create_service() as service:
        processes = [psutil.Process(service.process.pid), *service.get_worker_processes()]
        load = LoadGenerator(
            service.loaded_settings,
            calls,
            call_count=200,
            duration_seconds=20 * 60,
            ramp_seconds=60,
            on_second=lambda _: samples.append(sum(map(get_private_bytes, processes))),
        ).run()
    means = ", ".join(f"{np.mean(quarter) / 1e6:.0f}" for quarter in np.array_split(samples, 4))
    measurement = f"{means} MB; {load.sent_count:,} messages"
    yield "Memory of serve in each quarter of 20 minutes, 200 calls", measurement, "constant"


def _enroll_copies(environment: BenchmarkEnvironment, store_url: str, copy_count: int) -> None:
    """Store `copy_count` copies of one real voiceprint, each with an empty call as its speech."""
    model, call = environment.model, next(iter(environment.dev.calls.values()))
    voiceprint = model.require_speaker().enroll_speaker({"call": call}, "").to_bytes()
    enrollment = Enrollment(person="copy", speech={"call": Call({}).to_bytes()}, expires=None)
    with Store(store_url) as store:
        store.models.register_model(model)
        for index in range(copy_count):
            name = f"copy-{index}"
            record = AuditRecord(
                kind="enrol", speaker=name, session=None, outcome="enrolled", detail={}
            )
            change = SpeakerChange(name=name, watchlist=False, expected=None, audit_record=record)
            store.speakers.save_enrollment(
                change, enrollment, model_version=model.version, voiceprint=voiceprint
            )
