"""Replays recorded calls to a running service, as concurrent live sessions."""

import heapq
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

from phonoprint.daemon.client import Client, Session
from phonoprint.errors import BrokerError
from phonoprint.folder import DataFolder
from phonoprint.progress import track
from phonoprint.schemas.results import Confidences, Result
from phonoprint.workers.offline.playback import CHUNK_SECONDS, CallPlayback, create_word_playbacks
from phonoprint.workers.offline.scoring import TrialResult, format_ctm_lines

_RESULT_TIMEOUT_SECONDS = 120.0
_MIN_WAIT_SECONDS = 0.001


class ReplayCall(NamedTuple):
    """A call to replay, with its claimed speaker."""

    playback: CallPlayback
    claim: str | None = None
    delay_seconds: float = 0.0  # call time before its first chunk; `speed` scales it


def replay_calls(
    client: Client,
    calls: Sequence[ReplayCall],
    speed: float,
    on_result: Callable[[int, Result], None] | None = None,
    show_progress: bool = True,
    *,
    dry_run: bool = True,
) -> list[Session]:
    """Send `calls` at `speed` times real time (0 is unlimited), and return the finished sessions.

    `on_result` receives each result with its index in `calls`. A dry run locks no account.
    """
    run_id = uuid.uuid4().hex[:12]
    sessions = [
        client.follow(
            call.playback.create_open_message(f"{run_id}-{index}", call.claim, dry_run=dry_run)
        )
        for index, call in enumerate(calls)
    ]
    call_indices = {session.id: index for index, session in enumerate(sessions)}

    def collect_results(timeout_seconds: float) -> bool:
        results = client.poll(timeout_seconds)
        if on_result:
            for result in results:
                on_result(call_indices[result.session], result)
        return bool(results)

    # Advancing a playback sends its previous step, so the merge sends the steps in time order.
    schedules = [
        map(float.__add__, call.playback.play(session), repeat(call.delay_seconds))
        for call, session in zip(calls, sessions, strict=True)
    ]
    step_times, started_at = heapq.merge(*schedules), time.monotonic()
    step_indices = range(sum(len(call.playback) for call in calls))
    for _ in track(step_indices, "Sending") if show_progress else step_indices:
        step_time = next(step_times)
        due_at = started_at + (step_time / speed if speed else 0.0)
        while (wait_seconds := due_at - time.monotonic()) > _MIN_WAIT_SECONDS:
            collect_results(wait_seconds)
        collect_results(0)
    next(step_times, None)
    for session in track(sessions, "Waiting for results") if show_progress else sessions:
        while not session.finished:
            if not collect_results(_RESULT_TIMEOUT_SECONDS) and not session.finished:
                raise BrokerError(
                    f"no result within {_RESULT_TIMEOUT_SECONDS:g} s: is phonoprint serve running?"
                )
    collect_results(0)
    return sessions


def replay_trials(
    client: Client, directory: DataFolder, speed: float, seconds: float | None = None
) -> Iterator[str]:
    """Yield the lines that `phonoprint score` prints. `seconds` truncates each call."""
    trials = directory.trials
    playbacks = {
        call_id: CallPlayback(directory.calls[call_id], max_seconds=seconds)
        for call_id in {trial.call for trial in trials}
    }
    calls = [ReplayCall(playbacks[trial.call], trial.model) for trial in trials]
    for trial, session in zip(trials, replay_calls(client, calls, speed), strict=True):
        assert session.summary and session.decision
        yield TrialResult(
            model=trial.model,
            call=trial.call,
            score=session.summary.score or 0.0,
            decision=session.decision.outcome,
            decided_at=session.decision.at,
            speech_seconds=session.decision.speech_seconds,
        ).format_line()


def replay_words(client: Client, directory: DataFolder, speed: float) -> Iterator[str]:
    """Return the CTM lines that `phonoprint confidence` prints."""
    playbacks = create_word_playbacks(directory.calls, directory.utterances, CHUNK_SECONDS)
    results_by_call: list[list[Confidences]] = [[] for _ in playbacks]

    def on_result(index: int, result: Result) -> None:
        if isinstance(result, Confidences):
            results_by_call[index].append(result)

    calls = [ReplayCall(playback) for playback in playbacks.values()]
    replay_calls(client, calls, speed, on_result)
    words_by_call = {
        call_id: playback.group_words_by_utterance(results)
        for (call_id, playback), results in zip(playbacks.items(), results_by_call, strict=True)
    }
    return format_ctm_lines(directory.utterances, words_by_call)
