"""Samples closed sessions for the monitor, at a bounded rate."""

from math import inf

from phonoprint.schemas.samples import CallSample
from phonoprint.speaker.options import MIN_SPEECH_SECONDS
from phonoprint.workers.phone.screening import AccountScreen
from phonoprint.workers.phone.session import PhoneSession
from phonoprint.workers.phone.window_cropping import find_speech_start

_SAMPLE_SPEECH_SECONDS = 30.0
_FAILURE_INTERVAL_SECONDS, _OTHER_INTERVAL_SECONDS = 2.0, 5.0
_BURST_SIZE = 20


class _RateLimit:
    """Allows one event per `interval_seconds`, and bursts of `_BURST_SIZE`."""

    def __init__(self, interval_seconds: float) -> None:
        self._interval_seconds, self._next_time = interval_seconds, -inf

    def try_acquire(self, now: float) -> bool:
        next_time = max(self._next_time, now - (_BURST_SIZE - 1) * self._interval_seconds)
        if is_allowed := next_time <= now:
            self._next_time = next_time + self._interval_seconds
        return is_allowed


class CallSampler:
    """Failed attempts have a limit of their own, so that other calls cannot displace them."""

    def __init__(self) -> None:
        self._failure_limit = _RateLimit(_FAILURE_INTERVAL_SECONDS)
        self._other_limit = _RateLimit(_OTHER_INTERVAL_SECONDS)
        self._sessions: list[PhoneSession] = []

    def add_session(self, session: PhoneSession, now: float) -> None:
        """Keep a closed session if it claimed an enrolled account and the rate limit allows."""
        verifier = session.verifier
        if session.context.dry_run or not isinstance(verifier.account, AccountScreen):
            return
        limit = self._failure_limit if verifier.decision.is_failure else self._other_limit
        if verifier.speech_seconds >= MIN_SPEECH_SECONDS and limit.try_acquire(now):
            self._sessions.append(session)

    def discard_samples(self) -> None:
        """Drop the kept sessions without building their samples."""
        self._sessions.clear()

    def pop_samples(self) -> list[CallSample]:
        """Return the samples of the sessions kept since the previous call."""
        sessions, self._sessions = self._sessions, []
        return list(map(_build_sample, sessions))


def _build_sample(session: PhoneSession) -> CallSample:
    speech, decision = session.input.speech, session.verifier.decision
    assert session.claim and decision.outcome
    start_frame = find_speech_start(
        session.model.require_speaker(), speech.select_scored_window(), _SAMPLE_SPEECH_SECONDS
    )
    return CallSample(
        context=session.context,
        claim=session.claim,
        outcome=decision.outcome,
        is_failure=decision.is_failure,
        call=speech.decode_recent_call(start_frame).to_bytes(),
    )
