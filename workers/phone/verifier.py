"""Scores a session's speech against its claim and the watchlist, and builds speaker evidence."""

from math import inf

from phonoprint.data.phone_array import FRAMES_PER_SECOND
from phonoprint.model import Model
from phonoprint.schemas.evidence import CloseInfo, SessionContext, SpeakerEvidence, WatchlistMatch
from phonoprint.schemas.results import Outcome
from phonoprint.workers.accounts import AccountLookup
from phonoprint.workers.fusion.session_decision import (
    NO_SCORES,
    PointScores,
    SessionDecision,
    evaluate_evidence,
    evaluate_watchlist_match,
)
from phonoprint.workers.model_registry import ModelRegistry
from phonoprint.workers.phone.rows import OpenRow
from phonoprint.workers.phone.screening import AccountScreen
from phonoprint.workers.phone.speech_buffer import SpeechBuffer

# A lockout that starts after any other outcome does not stop that session's scores and alerts.
_LOCKABLE_OUTCOMES = (None, "not_enrolled", "too_many_attempts")


class SpeakerVerifier:
    """Applies `SessionDecision` to its own evidence, to know which tests a point still needs.

    Only the fusion worker's decision is published. After a crash the two can differ, so fusion
    accepts only on evidence that says that it was screened.
    """

    __slots__ = (
        *("_registry", "account", "accumulator", "claims", "decisions"),
        *("evidence_count", "model", "speech"),
    )

    def __init__(
        self, row: OpenRow, model: Model, registry: ModelRegistry, speech: SpeechBuffer
    ) -> None:
        self.model, self._registry, self.speech = model, registry, speech
        self.claims, self.evidence_count = row.progress.claims, row.progress.evidence_count
        self.decisions = [row.progress.decision]  # one for each voiceprint of the account
        self.account: AccountScreen | Outcome | None = None  # None until the claim is looked up
        self.accumulator = (
            model.speaker.create_accumulator(row.accumulator) if model.speaker else None
        )

    @property
    def decision(self) -> SessionDecision:
        return self.decisions[0]

    @property
    def speech_seconds(self) -> float:
        return self.accumulator.speech_seconds if self.accumulator else 0.0

    @property
    def is_decided(self) -> bool:
        """Whether the current claim has an outcome, for every voiceprint."""
        index = self.claims.index
        return all(each.outcome and each.claim_index == index for each in self.decisions)

    @property
    def is_not_enrolled(self) -> bool:
        """Whether the current claim has ended as `not_enrolled`, or will at the next point."""
        return (self.decision.outcome if self.is_decided else self.account) == "not_enrolled"

    def set_account(self, lookup: AccountLookup | None, context: SessionContext) -> None:
        """Set the result of looking up the current claim. None requires a new lookup."""
        if lookup is None or isinstance(lookup, str):
            self.account = lookup
        else:
            self.account = AccountScreen(self.model.require_speaker(), lookup, context)
            missing_count = self.account.row_count - len(self.decisions)
            self.decisions += [SessionDecision() for _ in range(missing_count)]

    def build_evidence(
        self,
        context: SessionContext,
        frame: int,
        *,
        is_scoring_point: bool = False,
        screen_watchlist: bool = False,
        include_recent: bool = False,
        close_info: CloseInfo | None = None,
    ) -> SpeakerEvidence | None:
        """Return the evidence of the speech up to `frame`, or None if it would contain nothing.

        A scoring point tests only a claim that was made before `frame`.
        """
        claim = self.claims.current
        evidence = SpeakerEvidence(
            context=context,
            index=self.evidence_count,
            at=frame / FRAMES_PER_SECOND,
            speech_seconds=self.speech_seconds,
            claim=claim and claim.name,
            scores=b"",
            watchlist_match=self._find_watchlist_match() if screen_watchlist else None,
            close_info=close_info,
            claim_index=self.claims.index,
        )
        point_scores = [NO_SCORES] * len(self.decisions)
        if self.claims.has_identity_changed:
            evidence.unscorable_reason = "identity_changed"
        elif claim is None or (is_scoring_point and frame <= claim.frame):
            evidence.claim = None
        elif not isinstance(self.account, AccountScreen):
            evidence.unscorable_reason = self.account
        elif self.account.is_locked and self.decision.outcome in _LOCKABLE_OUTCOMES:
            evidence.unscorable_reason = "too_many_attempts"
        else:
            point_scores = self._add_scores(evidence, self.account, include_recent=include_recent)
            self._screen_accepts(evidence, self.account, point_scores, claim.frame)
            if close_info and self.account.row_count == 1:  # offline trials report no alerts
                self._add_closing_tests(evidence, self.account)
        if not (
            evidence.scores or evidence.unscorable_reason or evidence.watchlist_match or close_info
        ):
            return None
        watchlist_result = evaluate_watchlist_match(self.model, evidence)
        for index, decision in enumerate(self.decisions):
            if decision.add_scores(evidence, point_scores[index], watchlist_result, index):
                evidence.is_decisive = True
        self.evidence_count += 1
        return evidence

    def _add_scores(
        self, evidence: SpeakerEvidence, account: AccountScreen, *, include_recent: bool
    ) -> list[PointScores]:
        assert self.accumulator
        scores = self.accumulator.score_voiceprints(account.batch, include_recent=include_recent)
        evidence.scores, evidence.threshold_offset = scores.to_bytes(), account.threshold_offset
        if account.threshold_offset == inf:
            evidence.unscorable_reason = "not_calibrated"
        rate = evidence.context.false_accept_rate
        return evaluate_evidence(self.model.require_speaker(), rate, [evidence], len(scores))

    def _screen_accepts(
        self,
        evidence: SpeakerEvidence,
        account: AccountScreen,
        point_scores: list[PointScores],
        claim_frame: int,
    ) -> None:
        row_indices = [
            index
            for index, decision in enumerate(self.decisions)
            if point_scores[index].decision > 0
            and (decision.outcome is None or decision.claim_index < evidence.claim_index)
        ]
        if not row_indices:
            return
        evidence.watchlist_match = evidence.watchlist_match or self._find_watchlist_match()
        # A hit needs a higher score than an accept, so wait while a listed voice matches better.
        if result := evaluate_watchlist_match(self.model, evidence):
            row_indices = [i for i in row_indices if (point_scores[i].score or 0) > result.score]
        evidence.screened_outcomes = account.screen_rows(row_indices, self.speech, claim_frame)

    def _add_closing_tests(self, evidence: SpeakerEvidence, account: AccountScreen) -> None:
        """Add the replay test, and the fingerprint of an accepted call, to the final evidence."""
        if not (any(evidence.screened_outcomes) or "replay" in self.decision.alert_kinds):
            evidence.is_replay = account.detect_replay(self.speech)
        is_accepted = "accept" in (self.decision.outcome, *evidence.screened_outcomes)
        if is_accepted and not evidence.context.dry_run:
            window = self.speech.select_scored_window()
            evidence.fingerprint = self.model.require_speaker().compute_fingerprint(window)

    def _find_watchlist_match(self) -> WatchlistMatch | None:
        watchlist = self._registry.get_watchlist(self.model.version)
        if not (watchlist and self.accumulator):
            return None
        index, scores = self.accumulator.find_best_match(watchlist.voiceprints)
        return WatchlistMatch(watchlist.names[index], scores.to_bytes(), len(watchlist.names))
