"""Messages from phone workers to fusion workers.

They are encoded by field position to stay small, so a new field must be appended.
"""

from math import inf
from typing import Literal

from msgspec import Struct

from phonoprint.schemas.codec import Codec
from phonoprint.schemas.messages import Utterance
from phonoprint.schemas.results import Ending, Outcome


class SessionContext(Struct, array_like=True, frozen=True, gc=False):
    """Settings that are fixed for a whole session, so that a restart cannot change its results."""

    session: str
    serial: int  # distinguishes sessions that use the same id
    model: str  # the model version
    false_accept_rate: float | None
    word_threshold: float
    route: str = "default"
    correlation_id: str | None = None
    is_json: bool = False
    updates: bool = False
    features: bool = False
    dry_run: bool = False


class WatchlistMatch(Struct, array_like=True, gc=False):
    """The watchlist entry with the highest score against the caller."""

    name: str
    scores: bytes  # one row of `EvidenceScores`
    list_size: int


class CloseInfo(Struct, array_like=True, gc=False):
    """Why a session closed, and the state of its streams at that time."""

    reason: Ending
    utterance_count: int
    incomplete_streams: list[str] = []
    mismatched_streams: list[str] = []
    all_streams_mismatched: bool = False
    drift: dict[str, float] = {}


class SpeakerEvidence(Struct, tag=0, array_like=True, gc=False):
    """The speaker scores at one scoring point of a call."""

    context: SessionContext
    index: int  # counts from 0 in each session
    at: float  # seconds on the call's clock
    speech_seconds: float
    claim: str | None
    scores: bytes  # `EvidenceScores`, one row per voiceprint; empty without a voiceprint
    unscorable_reason: Outcome | None = None  # why the claim cannot be accepted at any score
    watchlist_match: WatchlistMatch | None = None
    close_info: CloseInfo | None = None  # set on the session's final evidence
    is_decisive: bool = False  # the phone worker predicts a decision
    threshold_offset: float = inf  # z-score; the default, for evidence without one, never accepts
    # For each row, the outcome if its score reaches the threshold. Without one it stays undecided.
    screened_outcomes: list[Literal["accept", "replay"] | None] = []
    claim_index: int = 0  # the number of corrections before `claim`
    is_replay: bool = False  # the result of the test at the close
    fingerprint: bytes = b""  # of an accepted call, at the close

    @property
    def is_deferrable(self) -> bool:
        """Whether this evidence produces neither a decision nor a summary."""
        return not (self.is_decisive or self.unscorable_reason or self.close_info)


class WordEvidence(Struct, tag=1, array_like=True, gc=False):
    """The confidence features of one utterance. Each list has one entry per word."""

    context: SessionContext
    index: int  # counts from 0 in each session
    utterance: Utterance
    features: bytes  # float32, one row per word
    evidence: list[list[str]]
    phones: list[list[str]]
    phone_confidences: list[list[float]]


class SessionReuse(Struct, tag=2, array_like=True, gc=False):
    """Reports that another call used the id of a closed session."""

    context: SessionContext


Evidence = SpeakerEvidence | WordEvidence | SessionReuse


class EvidenceBatch[T](Struct, array_like=True, gc=False):
    """The body of one AMQP message to a fusion partition."""

    version: Literal[1]
    received_at: float  # Unix time at which the input reached the phone worker
    items: list[T]


EVIDENCE: Codec[EvidenceBatch[Evidence]] = Codec(EvidenceBatch[Evidence], max_bytes=128 << 20)
