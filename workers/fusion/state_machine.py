"""The state machine of one fusion partition: evidence in; decisions, confidences and alerts out.

Only the first evidence with each index is used, so a phone worker's replay changes no result.
"""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import msgspec

from phonoprint.model import Model
from phonoprint.schemas import limits
from phonoprint.schemas.evidence import Evidence, SessionContext, SessionReuse, SpeakerEvidence
from phonoprint.schemas.results import Result
from phonoprint.workers.closed_sessions import ClosedSessions
from phonoprint.workers.fusion.session import FusionSession
from phonoprint.workers.fusion.session_decision import NO_SCORES, PointScores, evaluate_evidence
from phonoprint.workers.history import HistoryRecord
from phonoprint.workers.model_registry import ModelRegistry
from phonoprint.workers.policy import Policy
from phonoprint.workers.state_machine import Header, StateMachine, format_error_location

log = logging.getLogger(__name__)
_MODEL_PIN_SECONDS = 600.0
_CLEANUP_INTERVAL_SECONDS = 600.0
_ROW_DECODER = msgspec.msgpack.Decoder(FusionSession)


class RoutedResult(NamedTuple):
    """A result, with the context that selects its routing key and encoding."""

    result: Result
    context: SessionContext


class _PendingEvidence(msgspec.Struct, gc=False):
    session: FusionSession
    evidence: Evidence
    model: Model


class _PinnedModel(NamedTuple):
    model: Model
    last_use_time: float


class FusionStateMachine(StateMachine[RoutedResult]):
    """Converts evidence to results. A fault ends only the session in which it occurs."""

    def __init__(
        self,
        registry: ModelRegistry,
        policy: Policy,
        *,
        header: Header | None = None,
        rows: Mapping[str, bytes] = {},
    ) -> None:
        super().__init__(header)
        self._registry, self._policy = registry, policy
        self._sessions: dict[str, FusionSession] = {}
        closed_sessions: dict[str, FusionSession] = {}
        for session_id, row in rows.items():
            session = _ROW_DECODER.decode(row)
            (closed_sessions if session.is_closed else self._sessions)[session_id] = session
        self._closed = ClosedSessions(
            closed_sessions,
            get_close_time=lambda session: session.last_evidence_time,
            retention_seconds=policy.remember_closed,
            on_evict=self._changed_sessions.add,
        )
        self._pending: list[_PendingEvidence] = []
        self._history_records: list[HistoryRecord] = []
        self._pinned_models: dict[str, _PinnedModel] = {}  # the registry's references are weak
        self._last_cleanup_time = self.clock_seconds

    @property
    def open_session_count(self) -> int:
        return len(self._sessions)

    def pin_models(self, items: Iterable[Evidence]) -> set[str]:
        """Keep the models of `items` loaded for ten minutes; return the versions not loaded."""
        missing_versions = set()
        for version in {evidence.context.model for evidence in items}:
            if model := self._registry.find_model(version):
                self._pinned_models[version] = _PinnedModel(model, self.clock_seconds)
            else:
                missing_versions.add(version)
        return missing_versions

    def receive_evidence(self, evidence: Evidence) -> None:
        """Queue `evidence` for `flush`. Raises `ModelNotLoadedError` before changing any state."""
        context = evidence.context
        session_id, model = context.session, self._registry.get_model(context.model)
        session = self._find_session(session_id)
        if session is None or session.serial < context.serial:
            self._closed.discard(session_id)
            session = self._sessions[session_id] = FusionSession(context.serial)
        elif session.serial > context.serial:
            return
        self._changed_sessions.add(session_id)
        for ready_evidence in session.add_evidence(evidence, self.clock_seconds):
            self._pending.append(_PendingEvidence(session, ready_evidence, model))
        if session.is_closed and session_id in self._sessions:
            self._closed.put(session_id, self._sessions.pop(session_id))

    def pop_history_records(self) -> list[HistoryRecord]:
        """Remove and return the records of the results flushed since the previous call."""
        records, self._history_records = self._history_records, []
        return records

    def _process_pending(self) -> None:
        pending, self._pending = self._pending, []
        scores_by_index: dict[int, PointScores] = {}
        with suppress(Exception):  # each item is then evaluated alone, which isolates the fault
            scores_by_index = _evaluate_pending(pending)
        for index, item in enumerate(pending):
            session, evidence, context = item.session, item.evidence, item.evidence.context
            if session.has_failed and not isinstance(evidence, SessionReuse):
                continue
            try:
                scores = scores_by_index.get(index) or _evaluate_pending([item]).get(0, NO_SCORES)
                results = session.build_results(evidence, scores, item.model)
            except Exception as error:  # one session's fault must not stop the partition
                log.error("a session failed: %s", format_error_location(error))
                self._mark_nondeterministic(context.session)
                has_summary = session.is_closed and not any(
                    later.session is session and isinstance(later.evidence, SpeakerEvidence)
                    for later in pending[index:]
                )
                results = session.mark_failed(evidence, item.model, has_summary=has_summary)
            self._history_records += session.build_history_records(evidence, results)
            for result in results:
                self._emit(context.session, RoutedResult(result, context))

    def _process_timeouts(self) -> None:
        now = self.clock_seconds
        self._closed.evict_expired(now)
        if now - self._last_cleanup_time < _CLEANUP_INTERVAL_SECONDS:
            return
        self._last_cleanup_time = now
        # A phone worker closes every session, so these come from replays of evicted sessions.
        max_idle_seconds = limits.MAX_CALL_SECONDS + self._policy.idle_timeout
        for session_id, session in list(self._sessions.items()):
            if now - session.last_evidence_time > max_idle_seconds:
                del self._sessions[session_id]
                self._changed_sessions.add(session_id)
        self._pinned_models = {
            version: pinned
            for version, pinned in self._pinned_models.items()
            if now - pinned.last_use_time < _MODEL_PIN_SECONDS
        }

    def _encode_row(self, session_id: str) -> bytes | None:
        session = self._find_session(session_id)
        return None if session is None else msgspec.msgpack.encode(session)

    def _find_session(self, session_id: str) -> FusionSession | None:
        return self._sessions.get(session_id) or self._closed.get(session_id)


def contains_fingerprint(encoded_row: bytes) -> bool:
    """Return whether a stored row has a call's fingerprint, in evidence that arrived early."""
    buffered_evidence = _ROW_DECODER.decode(encoded_row).buffered_evidence
    return any(evidence.fingerprint for evidence in buffered_evidence.values())


def _evaluate_pending(pending: list[_PendingEvidence]) -> dict[int, PointScores]:
    """Evaluate the items that have scores, in one call per model and rate. Keys index `pending`."""
    groups: dict[tuple[Model, float | None], dict[int, SpeakerEvidence]] = {}
    for index, item in enumerate(pending):
        if isinstance(evidence := item.evidence, SpeakerEvidence) and evidence.scores:
            key = item.model, evidence.context.false_accept_rate
            groups.setdefault(key, {})[index] = evidence
    scores_by_index: dict[int, PointScores] = {}
    for (model, false_accept_rate), group in groups.items():
        scores = evaluate_evidence(model.require_speaker(), false_accept_rate, [*group.values()])
        scores_by_index.update(zip(group, scores, strict=True))
    return scores_by_index
