"""The stored rows of phone sessions. Fields are stored by position, so only append new ones."""

from typing import NamedTuple

import msgspec

from phonoprint.data.embeddings import StoredEmbeddings
from phonoprint.schemas.evidence import SessionContext
from phonoprint.schemas.messages import Claim, End, Input, Open, Utterance, WordChunk
from phonoprint.schemas.results import Ending
from phonoprint.workers.fusion.session_decision import SessionDecision
from phonoprint.workers.phone.chunks import StreamChunk, compute_digest
from phonoprint.workers.phone.claims import SessionClaims, TimedClaim
from phonoprint.workers.phone.reorder_buffer import ReorderBuffer, SessionReusedError
from phonoprint.workers.phone.unknown_labels import UnknownLabels


class UtteranceDigest(NamedTuple):
    """Identifies an utterance, to detect one that is sent again under a new `seq`."""

    start: float
    digest: int


class WordWait(NamedTuple):
    """The utterances before `end_index` have waited for phones from partition time `since`."""

    end_index: int
    since: float


class TimeRange(NamedTuple):
    """The times, on the call's clock, that a session accepts."""

    min_seconds: float
    max_seconds: float


class SavedPhones(msgspec.Struct, array_like=True):
    """The state of a `PhoneBuffer`."""

    origin_frame: int
    records: memoryview
    watermarks: list[int]
    cursors: list[int]
    retain_after_frame: int
    unknown_labels: UnknownLabels | None = None


class SavedEmbeddings(msgspec.Struct, array_like=True):
    """One stream of an `EmbeddingBuffer`."""

    vectors: StoredEmbeddings
    read_count: int


class SavedInput(msgspec.Struct, array_like=True):
    """The state of a `SessionInput`, with the contents of its `WordQueue`."""

    phones: SavedPhones | None = None
    open_message: Open | None = None
    end_message: End | None = None
    stream_buffers: dict[str, ReorderBuffer] = {}
    word_buffer: ReorderBuffer = msgspec.field(default_factory=ReorderBuffer)
    pending_utterances: list[Utterance] = []
    recent_utterances: list[UtteranceDigest] = []
    time_range: TimeRange = TimeRange(min_seconds=1.0, max_seconds=0.0)  # empty at first
    embeddings: dict[str, SavedEmbeddings] = {}


class SavedProgress(msgspec.Struct, array_like=True, gc=False):
    """The counters and flags of a `PhoneSession` and of its components."""

    context: SessionContext
    last_message_time: float
    legacy_claim: str | None = None  # release 0.1.0 stored `claims` in these two fields
    legacy_has_identity_changed: bool = False
    is_identity_change_reported: bool = False
    scored_frame: int = 0
    window_count: int = 0
    evidence_count: int = 0
    next_utterance_index: int = 0
    word_wait: WordWait | None = None
    timed_out_utterance_count: int = 0
    capture_requests: list[bytes] = []
    detects_speaker_change: bool = True
    legacy_is_decided: bool = False  # ignored: that release did not screen before an accept
    claims: SessionClaims = msgspec.field(default_factory=SessionClaims)
    decision: SessionDecision = msgspec.field(default_factory=SessionDecision)

    def __post_init__(self) -> None:
        if self.legacy_claim is not None:
            # The claim's time was not stored, so it is treated as late.
            claim = TimedClaim(self.legacy_claim, self.scored_frame)
            self.claims = SessionClaims([claim], 0, self.legacy_has_identity_changed)


class OpenRow(msgspec.Struct, tag="open", array_like=True):
    """The row of an open session."""

    progress: SavedProgress
    input: SavedInput = msgspec.field(default_factory=SavedInput)
    accumulator: bytes | None = None


class ClosedRow(msgspec.Struct, tag="closed", array_like=True, gc=False):
    """The row of a closed session: enough to recognize duplicates, and no phones or words."""

    closed_at: float
    context: SessionContext
    open_digest: int | None
    claim_digest: int
    stream_buffers: dict[str, ReorderBuffer]
    word_buffer: ReorderBuffer
    close_reason: Ending
    corrected_claim_digests: list[int] = []

    def is_duplicate(self, message: Input) -> bool:
        """Return whether `message` was received before. Raises as `ReorderBuffer` does."""
        if isinstance(message, StreamChunk):
            return self.stream_buffers.get(message.stream, ReorderBuffer()).is_duplicate(message)
        if isinstance(message, WordChunk):
            return self.word_buffer.is_duplicate(message)
        if isinstance(message, Claim):
            return compute_digest(message.claim) in (
                self.claim_digest,
                *self.corrected_claim_digests,
            )
        if isinstance(message, Open):
            if self.open_digest not in (None, compute_digest(message)):
                raise SessionReusedError
            return self.open_digest is not None
        return self.close_reason == "hang_up"


ROW_DECODER = msgspec.msgpack.Decoder(OpenRow | ClosedRow)
CLOSED_ROW_DECODER = msgspec.msgpack.Decoder(ClosedRow)
