"""The decision rule of a session. Both workers, the library and offline scoring all use it."""

from collections.abc import Sequence

import msgspec
import numpy as np

from phonoprint.model import Model
from phonoprint.schemas.evidence import SpeakerEvidence
from phonoprint.schemas.results import AlertKind, Outcome
lazy from phonoprint.speaker import EvidenceScores, SpeakerModel
lazy from phonoprint.speaker.decision import WatchlistResult


class PointScores(msgspec.Struct, frozen=True, gc=False):
    """The sequential test's result for one voiceprint at one scoring point."""

    score: float | None = None
    threshold: float | None = None
    stream_scores: Sequence[float] = ()  # in the order of `stream_names`; NaN for an unused stream
    decision: int = 0  # positive accepts, negative rejects, and 0 is undecided
    has_speaker_changed: bool = False
    has_enough_speech: bool = False


NO_SCORES = PointScores()


def evaluate_evidence(
    speaker_model: SpeakerModel,
    false_accept_rate: float | None,
    items: Sequence[SpeakerEvidence],
    voiceprint_count: int = 1,
) -> list[PointScores]:
    """Run the sequential test on `items` in one call. The result is ordered by item, then row.

    Raises `ValueError` unless each item has scores for `voiceprint_count` voiceprints.
    """
    encoded_scores = b"".join([evidence.scores for evidence in items])
    scores = EvidenceScores.from_bytes(encoded_scores, len(speaker_model.stream_names))
    is_final = np.repeat([evidence.close_info is not None for evidence in items], voiceprint_count)
    if len(scores) != len(is_final):
        raise ValueError(f"the evidence has {len(scores)} rows; expected {len(is_final)}")
    test = speaker_model.create_sequential_test(false_accept_rate)
    offsets = np.repeat([evidence.threshold_offset for evidence in items], voiceprint_count)
    results = test.evaluate_scores(scores, is_final, offsets)
    return list(
        map(
            PointScores,
            results.score.tolist(),
            results.threshold.tolist(),
            results.stream_scores.tolist(),
            results.decision.tolist(),
            results.speaker_changed.tolist(),
            results.has_enough_speech.tolist(),
            strict=True,
        )
    )


def evaluate_watchlist_match(model: Model, evidence: SpeakerEvidence) -> WatchlistResult | None:
    """Test the best watchlist entry of `evidence`, or return None if it has none."""
    if (match := evidence.watchlist_match) is None:
        return None
    speaker_model = model.require_speaker()
    scores = EvidenceScores.from_bytes(match.scores, len(speaker_model.stream_names))
    test = speaker_model.create_sequential_test(evidence.context.false_accept_rate)
    return test.evaluate_watchlist_match(scores, match.list_size)


class SessionDecision(msgspec.Struct, array_like=True, gc=False):
    """A session's outcome and alerts. It is stored by field position.

    The first scoring point that gives an outcome fixes it, unless that is `not_enrolled` and the
    claim is corrected.
    """

    outcome: Outcome | None = None
    alert_kinds: list[AlertKind] = []
    claim: str | None = None  # the claim that `outcome` applies to
    claim_index: int = 0
    has_scored_speech: bool = False  # a score was revealed by the time of the decision

    @property
    def is_failure(self) -> bool:
        """Whether the outcome counts toward a lockout."""
        return self.has_scored_speech and self.outcome not in (None, "accept", "not_calibrated")

    def add_alert(self, kind: AlertKind) -> None:
        """Append `kind` to `alert_kinds`, unless the session has already raised it."""
        if kind not in self.alert_kinds:
            self.alert_kinds.append(kind)

    def add_scores(
        self,
        evidence: SpeakerEvidence,
        scores: PointScores,
        watchlist_result: WatchlistResult | None = None,
        row_index: int = 0,
    ) -> bool:
        """Add the next scoring point, and return whether it decided the claim.

        Evidence with `close_info` always decides an undecided claim.
        """
        reason, close_info = evidence.unscorable_reason, evidence.close_info
        if evidence.claim_index > self.claim_index:
            if self.outcome == "not_enrolled":
                self.outcome, self.has_scored_speech = None, False
                self.claim_index = evidence.claim_index
            else:  # the account was deleted between the phone worker's first run and its replay
                reason = "identity_changed"
        if self.outcome == "accept" and scores.has_speaker_changed:
            self.add_alert("speaker_changed")
        if reason == "identity_changed":
            self.add_alert("identity_changed")
        if watchlist_result and watchlist_result.is_match:
            self.add_alert("watchlist")
        if evidence.is_replay:
            self.add_alert("replay")
        if close_info and close_info.reason == "session_reused":
            self.add_alert("session_reused")
        if self.outcome is not None:
            return False
        self.has_scored_speech |= scores.score is not None and evidence.speech_seconds > 0
        self.claim = evidence.claim
        self.outcome = outcome = reason or self._find_outcome(evidence, scores, row_index)
        if outcome in ("replay", "too_many_attempts"):
            self.add_alert(outcome)
        return outcome is not None

    def _find_outcome(
        self, evidence: SpeakerEvidence, scores: PointScores, row_index: int
    ) -> Outcome | None:
        close_info = evidence.close_info
        if close_info and close_info.reason != "hang_up":
            return close_info.reason
        if scores.decision < 0:
            return "reject"
        if scores.decision > 0:
            if "watchlist" in self.alert_kinds:
                return "watchlist"
            if evidence.screened_outcomes and (outcome := evidence.screened_outcomes[row_index]):
                return outcome
        if close_info is None:
            return None
        if evidence.claim is None:
            return "no_identity_claimed"
        if close_info.all_streams_mismatched:
            return "phone_set_mismatch"
        return "inconclusive" if scores.has_enough_speech else "not_enough_speech"
