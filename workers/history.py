"""The records of past sessions that later sessions depend on, and the lockout rule."""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from phonoprint.schemas.results import AlertKind, Outcome
from phonoprint.workers.policy import Policy

MAX_RECENT_FINGERPRINTS = 3  # per account


class Attempt(NamedTuple):
    """The decision on one claim. The `id` of a record is the same after a redelivery."""

    id: str
    session: str
    claim: str
    outcome: Outcome
    is_failure: bool  # counts toward a lockout


class SessionAlert(NamedTuple):
    """An alert that a session raised."""

    id: str
    session: str
    claim: str | None
    kind: AlertKind


class AcceptedCall(NamedTuple):
    """The fingerprint by which a replay of an accepted call is recognized."""

    id: str
    session: str
    claim: str
    fingerprint: bytes


type HistoryRecord = Attempt | SessionAlert | AcceptedCall


def compute_lockout_end(failure_times: Iterable[float], policy: Policy) -> float:
    """Return the time until which an account is locked, or -inf if it was never locked.

    A failure starts a lockout if it is the last of `max_failed_attempts` within the window.

    >>> policy = Policy(max_failed_attempts=2, attempt_window_seconds=10, lockout_seconds=60)
    >>> compute_lockout_end([0, 20, 25], policy), compute_lockout_end([0, 20], policy)
    (85, -inf)
    """
    times = sorted(failure_times)
    spans = zip(times, times[policy.max_failed_attempts - 1 :], strict=False)
    start_times = [last for first, last in spans if last - first <= policy.attempt_window_seconds]
    return max(start_times, default=-inf) + policy.lockout_seconds
