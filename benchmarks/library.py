"""CPU time of the state machines in one process: the library API, and a very long call."""

import time
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from support.messages import build_messages, create_engine, find_trial, repeat_call

from benchmarks.environment import BenchmarkEnvironment, Row, get_environment
from phonoprint.workers.accounts import ClaimedAccount
from phonoprint.workers.model_registry import ModelRegistry
from phonoprint.workers.offline.playback import CallPlayback
from phonoprint.workers.phone.state_machine import PhoneStateMachine
from phonoprint.workers.policy import Policy

_MESSAGES_PER_CHECKPOINT, _CHECKPOINTS_PER_MINUTE = 100, 6
_LONG_CALL_MINUTES = 600


class _Checkpoint(NamedTuple):
    cpu_seconds: float
    byte_count: int


def measure_library(shared_directory: Path) -> Iterator[Row]:
    """Yield the cost per message of `Engine`, and of a call's second and last minute."""
    environment = get_environment(shared_directory)
    yield "The library API", f"{_measure_engine(environment):.1f} µs a message", ""
    checkpoints = _run_long_call(environment)

    def format_minute(start_index: int) -> str:
        start, end = checkpoints[start_index], checkpoints[start_index + _CHECKPOINTS_PER_MINUTE]
        message_count = _CHECKPOINTS_PER_MINUTE * _MESSAGES_PER_CHECKPOINT
        cost = 1e6 * (end.cpu_seconds - start.cpu_seconds) / message_count
        return f"{cost:.1f} µs and {end.byte_count / 1e3:.0f} KB"

    measurement = (
        f"{format_minute(_CHECKPOINTS_PER_MINUTE)} in minute 2; "
        f"{format_minute(-1 - _CHECKPOINTS_PER_MINUTE)} in hour {_LONG_CALL_MINUTES // 60}"
    )
    yield "One call's CPU a message and its checkpoint", measurement, "no growth"


def _measure_engine(environment: BenchmarkEnvironment) -> float:
    """Return the CPU microseconds per message, after one call that loads the kernels."""
    calls = environment.create_calls(max_count=100)
    engine = create_engine(environment.model, environment.dev, environment.dev.enroll)
    warm_up_messages, *messages_by_call = [
        build_messages(call.playback, str(index), call.claim, dry_run=True)
        for index, call in enumerate(calls)
    ]

    def measure_messages(messages: list[object]) -> float:
        start_time = time.process_time()
        for number, message in enumerate(messages, 1):
            engine.send(message)
            if number % 5 == 0:
                engine.results()
        return 1e6 * (time.process_time() - start_time) / len(messages)

    measure_messages(warm_up_messages)
    return measure_messages(list(chain.from_iterable(messages_by_call)))


def _run_long_call(environment: BenchmarkEnvironment) -> list[_Checkpoint]:
    model, dev = environment.model, environment.dev
    trial = find_trial(dev, target=True)
    enrollment = {call_id: dev.calls[call_id] for call_id in dev.enroll[trial.model]}
    account = ClaimedAccount([model.require_speaker().enroll_speaker(enrollment, "")], 0.0)
    call = dev.calls[trial.call]
    messages = build_messages(CallPlayback(repeat_call(call, _LONG_CALL_MINUTES)), claim="caller")
    state_machine, checkpoints = PhoneStateMachine(ModelRegistry(model), Policy()), []
    for index, message in enumerate(messages[:-1]):
        state_machine.receive_message(message)
        state_machine.set_accounts(model, {"caller": account})
        state_machine.flush()
        if index % _MESSAGES_PER_CHECKPOINT == 0:
            cpu_seconds, row = time.process_time(), state_machine.take_snapshot()["call"]
            checkpoints.append(_Checkpoint(cpu_seconds, byte_count=len(row or b"")))
    return checkpoints
