"""One call in a fusion worker: orders its evidence, and builds its results."""

from collections.abc import Iterator
from math import isnan
from typing import Any

import msgspec

from phonoprint.model import Model
from phonoprint.schemas.evidence import (
    CloseInfo,
    Evidence,
    SessionContext,
    SpeakerEvidence,
    WordEvidence,
)
from phonoprint.schemas.results import (
    Alert,
    AlertKind,
    Confidences,
    Decision,
    Outcome,
    Result,
    Summary,
    Update,
)
from phonoprint.workers.fusion.session_decision import (
    NO_SCORES,
    PointScores,
    SessionDecision,
    evaluate_watchlist_match,
)
from phonoprint.workers.fusion.word_results import build_confidence_fields
from phonoprint.workers.history import AcceptedCall, Attempt, HistoryRecord, SessionAlert


class FusionSession(msgspec.Struct, array_like=True, gc=False):
    """The state of one session, which is also its stored row. Only append new fields."""

    serial: int
    last_evidence_time: float = 0.0  # stops at the close
    next_speaker_index: int = 0
    buffered_evidence: dict[int, SpeakerEvidence] = {}
    next_word_index: int = 0
    later_word_indices: list[int] = []  # processed ahead of `next_word_index`
    legacy_outcome: Outcome | None = None  # release 0.1.0 stored `decision` in these two fields
    legacy_alert_kinds: list[AlertKind] = []
    is_closed: bool = False  # the final evidence was released
    has_failed: bool = False  # later evidence is still ordered, but builds no scored result
    decision: SessionDecision = msgspec.field(default_factory=SessionDecision)

    def __post_init__(self) -> None:
        if self.legacy_outcome or self.legacy_alert_kinds:
            self.decision = SessionDecision(self.legacy_outcome, self.legacy_alert_kinds)
            self.legacy_outcome, self.legacy_alert_kinds = None, []

    def add_evidence(self, evidence: Evidence, now: float) -> list[Evidence]:
        """Return the evidence that `evidence` makes ready. Speaker evidence is ordered by index."""
        if not self.is_closed:
            self.last_evidence_time = now
        if not isinstance(evidence, SpeakerEvidence):
            return [evidence]
        # A replay may close the session at an index that is already processed.
        if self.is_closed or (evidence.index < self.next_speaker_index and not evidence.close_info):
            return []
        self.buffered_evidence.setdefault(max(evidence.index, self.next_speaker_index), evidence)
        ready: list[Evidence] = []
        while next_evidence := self.buffered_evidence.pop(self.next_speaker_index, None):
            ready.append(next_evidence)
            self.next_speaker_index += 1
            if next_evidence.close_info:
                self.is_closed = True
                self.buffered_evidence.clear()
        return ready

    def build_results(self, evidence: Evidence, scores: PointScores, model: Model) -> list[Result]:
        """Return the results of ready evidence. An exception leaves the outcome unchanged."""
        if isinstance(evidence, SpeakerEvidence):
            return self._build_speaker_results(evidence, scores, model)
        if isinstance(evidence, WordEvidence):
            return self._build_word_results(evidence, model)
        if "session_reused" in self.decision.alert_kinds:
            return []
        self.decision.add_alert("session_reused")
        return [_build_alert(evidence.context, "session_reused", claim=None, at=0.0)]

    def build_history_records(
        self, evidence: Evidence, results: list[Result]
    ) -> Iterator[HistoryRecord]:
        """Yield what later sessions need to know of `results`, which `evidence` just produced."""
        if evidence.context.dry_run:
            return
        for result in results:
            record_id, session_id = f"{result.id}/{self.serial}", result.session
            match result:
                case Decision(claim=str(claim), outcome=outcome):
                    yield Attempt(record_id, session_id, claim, outcome, self.decision.is_failure)
                case Alert():
                    yield SessionAlert(record_id, session_id, result.claim, result.kind)
                case Summary(claim=str(claim), outcome="accept"):
                    if isinstance(evidence, SpeakerEvidence) and evidence.fingerprint:
                        yield AcceptedCall(record_id, session_id, claim, evidence.fingerprint)

    def mark_failed(self, evidence: Evidence, model: Model, *, has_summary: bool) -> list[Result]:
        """End the session as `failed` at `evidence`, and return its decision and summary.

        An earlier decision stands. With `has_summary`, the session has no result left to publish.
        """
        self.has_failed = True
        if has_summary:
            return []
        if not isinstance(evidence, SpeakerEvidence):
            evidence = SpeakerEvidence(
                evidence.context, index=0, at=0.0, speech_seconds=0.0, claim=None, scores=b""
            )
        close_info = CloseInfo("failed", self.next_word_index + len(self.later_word_indices))
        final_evidence = msgspec.structs.replace(
            evidence, unscorable_reason=None, watchlist_match=None, close_info=close_info
        )
        return self._build_speaker_results(final_evidence, NO_SCORES, model)

    def _build_speaker_results(
        self, evidence: SpeakerEvidence, scores: PointScores, model: Model
    ) -> list[Result]:
        context, close_info = evidence.context, evidence.close_info
        decision = self.decision
        # The steps that can raise come before any change of state.
        watchlist_result = evaluate_watchlist_match(model, evidence)
        is_reported = close_info or decision.outcome in (None, "not_enrolled")
        fields = _build_score_fields(evidence, scores, model) if is_reported else {}
        alert_count = len(decision.alert_kinds)
        is_decisive = decision.add_scores(evidence, scores, watchlist_result)
        if decision.outcome and is_reported:
            fields |= {
                "claim": decision.claim or evidence.claim,
                "outcome": decision.outcome,
                "alerts": [*decision.alert_kinds],
                "claim_index": decision.claim_index,
            }
        results: list[Result] = []
        if is_decisive:
            name = f"decision-{decision.claim_index}" if decision.claim_index else "decision"
            results.append(Decision(**_build_identifiers(context, name), **fields))
        elif decision.outcome is None and context.updates and evidence.scores:
            identifiers = _build_identifiers(context, f"update-{evidence.index}")
            results.append(Update(**identifiers, **fields))
        for kind in decision.alert_kinds[alert_count:]:
            details: dict[str, Any] = {"claim": evidence.claim, "at": evidence.at}
            if kind == "watchlist" and evidence.watchlist_match and watchlist_result:
                details.update(suspect=evidence.watchlist_match.name, score=watchlist_result.score)
            results.append(_build_alert(context, kind, **details))
        if close_info:
            summary = Summary(
                **_build_identifiers(context, "summary"),
                **fields,
                ending=close_info.reason,
                utterances=close_info.utterance_count,
                incomplete_streams=close_info.incomplete_streams,
                mismatched_streams=close_info.mismatched_streams,
            )
            results.append(summary)
        return results

    def _build_word_results(self, evidence: WordEvidence, model: Model) -> list[Result]:
        if evidence.index < self.next_word_index or evidence.index in self.later_word_indices:
            return []
        confidences = Confidences(
            **_build_identifiers(evidence.context, f"confidences-{evidence.index}"),
            utterance=evidence.index,
            start=evidence.utterance.start,
            end=evidence.utterance.end,
            **build_confidence_fields(model.confidence, evidence),
        )
        self.later_word_indices.append(evidence.index)
        while self.next_word_index in self.later_word_indices:
            self.later_word_indices.remove(self.next_word_index)
            self.next_word_index += 1
        return [confidences]


def _build_alert(context: SessionContext, kind: AlertKind, **fields: Any) -> Alert:
    return Alert(**_build_identifiers(context, f"alert-{kind}"), kind=kind, **fields)


def _build_identifiers(context: SessionContext, result_name: str) -> dict[str, Any]:
    return {
        "id": f"{context.session}/{result_name}",
        "session": context.session,
        "correlation_id": context.correlation_id,
        "model": context.model,
        "dry_run": context.dry_run,
    }


def _build_score_fields(
    evidence: SpeakerEvidence, scores: PointScores, model: Model
) -> dict[str, Any]:
    streams = model.require_speaker().stream_names if scores.stream_scores else ()
    stream_scores = zip(streams, scores.stream_scores, strict=True)
    return {
        "claim": evidence.claim,
        "score": scores.score,
        "threshold": scores.threshold,
        "stream_scores": {stream: score for stream, score in stream_scores if not isnan(score)},
        "speech_seconds": evidence.speech_seconds,
        "at": evidence.at,
    }
