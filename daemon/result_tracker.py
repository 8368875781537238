"""Deduplicates results and tracks the sessions that they belong to, with no transport."""

import time
from collections import OrderedDict, deque
from collections.abc import Callable

from phonoprint.errors import BadInput
from phonoprint.schemas.results import Confidences, Decision, Result, Summary

_MAX_RESULT_IDS = 200_000


class SessionResults:
    """One session's decisions, summary and unread results."""

    def __init__(self) -> None:
        self.decision: Decision | None = None  # on the latest claim
        self.summary: Summary | None = None
        self.unread: deque[Result] = deque()
        self._decision_count = self._utterance_count = 0

    @property
    def is_finished(self) -> bool:
        """Whether every result has been received. They may arrive in any order."""
        summary = self.summary
        return (
            summary is not None
            and self._decision_count > summary.claim_index
            and self._utterance_count >= summary.utterances
        )

    def record_result(self, result: Result) -> None:
        """Update the decision, the summary and `is_finished`. `result` must not be a duplicate."""
        if isinstance(result, Decision):
            self._decision_count += 1
            if self.decision is None or result.claim_index > self.decision.claim_index:
                self.decision = result
        elif isinstance(result, Summary):
            self.summary = result
        elif isinstance(result, Confidences):
            self._utterance_count += 1


class ResultTracker:
    """Tracks each session until it is finished, closed or evicted. It is not thread-safe.

    Without `buffer_results`, no unread results are retained: use the value of `add_result`.
    """

    def __init__(
        self,
        session_timeout_seconds: float,
        *,
        buffer_results: bool = True,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._timeout_seconds, self._clock = session_timeout_seconds, clock
        self._buffer_results = buffer_results
        self._open_sessions: dict[str, SessionResults] = {}
        self._last_activity: OrderedDict[str, float] = OrderedDict()  # by session id, oldest first
        self._unread_sessions: dict[str, SessionResults] = {}  # may be finished
        self._result_ids: OrderedDict[str, None] = OrderedDict()

    @property
    def has_unread_results(self) -> bool:
        return bool(self._unread_sessions)

    def is_open(self, session_id: str, session: SessionResults) -> bool:
        """Return whether `session` can still receive results. Its id may have been reused."""
        return self._open_sessions.get(session_id) is session

    def open_session(self, session_id: str) -> SessionResults:
        """Start tracking a session. Raises `BadInput` if `session_id` is already open."""
        if session_id in self._open_sessions:
            raise BadInput(f"session {session_id!r} is already open")
        session = self._open_sessions[session_id] = SessionResults()
        self.record_activity(session_id)
        return session

    def close_session(self, session_id: str) -> None:
        """Stop tracking a session, and discard its unread results. An unknown id is ignored."""
        self._stop_tracking(session_id)
        if session := self._unread_sessions.pop(session_id, None):
            session.unread.clear()

    def record_activity(self, session_id: str) -> None:
        """Restart the timeout of a session, if it is open."""
        if session_id in self._open_sessions:
            self._last_activity[session_id] = self._clock()
            self._last_activity.move_to_end(session_id)

    def evict_idle_sessions(self) -> list[str]:
        """Close the sessions with no activity or result within the timeout; return their ids."""
        cutoff, session_ids = self._clock() - self._timeout_seconds, []
        for session_id, last_activity in self._last_activity.items():
            if last_activity > cutoff:
                break
            session_ids.append(session_id)
        for session_id in session_ids:
            self.close_session(session_id)
        return session_ids

    def add_result(self, result: Result) -> bool:
        """Record `result`. Return False if it is a duplicate or its session is not open."""
        session = self._open_sessions.get(result.session)
        if session is None or result.id in self._result_ids:
            return False
        self._result_ids[result.id] = None
        if len(self._result_ids) > _MAX_RESULT_IDS:
            self._result_ids.popitem(last=False)
        if self._buffer_results:
            session.unread.append(result)
            self._unread_sessions[result.session] = session
        session.record_result(result)
        if session.is_finished:
            self._stop_tracking(result.session)
        else:
            self.record_activity(result.session)
        return True

    def take_next_result(self, session: SessionResults) -> Result | None:
        """Remove and return the oldest unread result of `session`, if there is one."""
        if not session.unread:
            return None
        result = session.unread.popleft()
        if not session.unread and self._unread_sessions.get(result.session) is session:
            del self._unread_sessions[result.session]
        return result

    def take_all_results(self) -> list[Result]:
        """Remove and return the unread results of all sessions, grouped by session."""
        results: list[Result] = []
        for session in self._unread_sessions.values():
            results += session.unread
            session.unread.clear()
        self._unread_sessions.clear()
        return results

    def _stop_tracking(self, session_id: str) -> None:
        self._open_sessions.pop(session_id, None)
        self._last_activity.pop(session_id, None)
