"""The state machine of one phone partition: its open sessions and its recently closed ones."""

import logging
from collections import defaultdict
from collections.abc import Container, Mapping

import msgspec

from phonoprint.model import Model
from phonoprint.schemas import limits
from phonoprint.schemas.capture import CaptureReply, CaptureRequest
from phonoprint.schemas.codec import InvalidMessageError
from phonoprint.schemas.evidence import SessionContext, SessionReuse
from phonoprint.schemas.messages import Claim, End, Input, Open, WordChunk
from phonoprint.schemas.results import Ending
from phonoprint.schemas.routing import compute_partition_index
from phonoprint.schemas.samples import CallSample
from phonoprint.workers.accounts import AccountLookup
from phonoprint.workers.closed_sessions import ClosedSessions
from phonoprint.workers.model_registry import ModelRegistry
from phonoprint.workers.phone.call_sampler import CallSampler
from phonoprint.workers.phone.chunks import StreamChunk
from phonoprint.workers.phone.reorder_buffer import SessionReusedError
from phonoprint.workers.phone.rows import CLOSED_ROW_DECODER, ROW_DECODER, OpenRow, SavedProgress
from phonoprint.workers.phone.session import PhoneOutput, PhoneSession
from phonoprint.workers.policy import Policy
from phonoprint.workers.state_machine import Header, StateMachine, format_error_location

log = logging.getLogger(__name__)
_MAX_CLOSED_PER_OPEN_SESSION = 100  # bounds memory when a producer sends very many session ids


class PhoneStateMachine(StateMachine[PhoneOutput]):
    """Converts input messages to evidence. `registry` must have `read_model_versions(rows)`."""

    def __init__(
        self,
        registry: ModelRegistry,
        policy: Policy,
        *,
        partition_index: int = 0,
        partition_count: int = 1,
        header: Header | None = None,
        rows: Mapping[str, bytes] = {},
    ) -> None:
        super().__init__(header)
        self._registry, self._policy = registry, policy
        self._partition_index, self._partition_count = partition_index, partition_count
        self._capacity = -(-policy.max_open_sessions // partition_count)
        self._chunk_counts: defaultdict[str, int] = defaultdict(int)
        self._sessions: dict[str, PhoneSession] = {}
        # Subsets of `_sessions`, so that no frequent operation visits every session.
        self._ready: dict[str, PhoneSession] = {}  # to process at the next flush
        self._needing_voiceprint: dict[str, PhoneSession] = {}
        self._possibly_blocked: dict[str, PhoneSession] = {}  # others become ready before blocking
        self._over_limit: Container[str] = ()
        self._sampler = CallSampler()
        closed_rows = {}
        for session_id, encoded_row in rows.items():
            if isinstance(row := ROW_DECODER.decode(encoded_row), OpenRow):
                self._sessions[session_id] = session = PhoneSession(row, registry)
                self._mark_ready(session_id, session)
            else:
                closed_rows[session_id] = encoded_row
        self._closed = ClosedSessions(
            closed_rows,
            get_close_time=lambda encoded_row: CLOSED_ROW_DECODER.decode(encoded_row).closed_at,
            retention_seconds=policy.remember_closed,
            on_evict=self._changed_sessions.add,
            capacity=_MAX_CLOSED_PER_OPEN_SESSION * self._capacity,
        )

    @property
    def open_session_count(self) -> int:
        return len(self._sessions)

    @property
    def is_blocked_on_voiceprint(self) -> bool:
        """Whether a session could make progress if its claim were looked up."""
        return any(session.has_pending_work for session in self._needing_voiceprint.values())

    def receive_message(self, message: Input, is_json: bool = False) -> None:
        """Add `message` to its session. `is_json` on an open message selects JSON results.

        Raises `InvalidMessageError` for a message that belongs in the rejects queue.
        """
        session_id = message.session
        session = self._sessions.get(session_id)
        if session is None:
            if closed_row := self._closed.get(session_id):
                self._receive_after_close(message, closed_row)
                return
            session = self._create_session(message)
        self._changed_sessions.add(session_id)
        try:
            if isinstance(message, StreamChunk):
                now, is_over_limit = self.clock_seconds, session_id in self._over_limit
                scoring_frame = session.next_scoring_frame
                if session.input.add_stream_chunk(message, now, scoring_frame, is_over_limit):
                    self._ready[session_id] = session
                self._chunk_counts[message.stream] += 1
            else:
                self._receive_other_message(session, message, is_json)
        except SessionReusedError:
            self._close_session(session_id, session, "session_reused")
            raise

    def request_capture(self, request: CaptureRequest) -> None:
        """Queue a capture. Raises `InvalidMessageError` if the session has too many pending."""
        session_id = request.session
        if session := self._sessions.get(session_id):
            session.captures.add_request(request.request)
            self._mark_ready(session_id, session)
            self._changed_sessions.add(session_id)
        else:
            reply = CaptureReply(
                session=session_id, request=request.request, outcome="no_such_session"
            )
            self._emit(session_id, reply)

    def pop_chunk_counts(self) -> dict[str, int]:
        """Return the number of chunks received on each stream since the previous call."""
        counts, self._chunk_counts = self._chunk_counts, defaultdict(int)
        return counts

    def get_pending_claims(self) -> dict[Model, set[str]]:
        """Return the claims that need `set_accounts`, by model."""
        claims: dict[Model, set[str]] = {}
        for session in self._needing_voiceprint.values():
            claims.setdefault(session.model, set()).add(session.claim or "")
        return claims

    def set_accounts(self, model: Model, accounts: Mapping[str, AccountLookup]) -> bool:
        """Set lookup results by claim, and return whether any session was waiting for one."""
        pending_count = len(self._needing_voiceprint)
        for session_id, session in list(self._needing_voiceprint.items()):
            if session.model is model and (claim := session.claim or "") in accounts:
                session.set_account(accounts[claim])
                self._ready[session_id] = self._needing_voiceprint.pop(session_id)
        return len(self._needing_voiceprint) < pending_count

    def pop_call_samples(self) -> list[CallSample]:
        """Remove and return the samples of the sessions that closed since the previous call."""
        return self._sampler.pop_samples()

    def discard_changes(self) -> None:
        super().discard_changes()
        self._sampler.discard_samples()

    def invalidate_voiceprints(self, speakers: Container[str]) -> None:
        """Require a new lookup for `speakers`, whose voiceprint, lockout or calibration changed."""
        for session_id, session in self._sessions.items():
            if session.claim and session.claim in speakers:
                session.set_account(None)
                self._needing_voiceprint[session_id] = session

    def update_buffer_limits(self) -> None:
        """Find the sessions that may buffer no more input. Call it after every few megabytes."""
        token_counts = {
            session_id: session.input.count_buffered_tokens()
            for session_id, session in (self._possibly_blocked | self._ready).items()
        }
        limit = limits.MAX_BUFFERED_TOKENS_PER_SESSION
        if sum(token_counts.values()) > limits.MAX_BUFFERED_TOKENS_PER_PARTITION:
            limit = min(limit, limits.MAX_BUFFERED_TOKENS_PER_PARTITION // len(token_counts))
        self._over_limit = {
            session_id for session_id, token_count in token_counts.items() if token_count > limit
        }

    def _process_pending(self) -> None:
        ready, self._ready = self._ready, {}
        for session_id, session in ready.items():
            self._process_session(session_id, session)

    def _process_timeouts(self) -> None:
        now, idle_timeout = self.clock_seconds, self._policy.idle_timeout
        idle_session_ids = [
            session_id
            for session_id, session in self._sessions.items()
            # A slow voiceprint lookup is not the caller's silence.
            if now - session.input.last_message_time >= idle_timeout
            and not session.needs_voiceprint
        ]
        for session_id in idle_session_ids:
            self._close_session(session_id, self._sessions[session_id], "timed_out")
        for session_id, session in (self._possibly_blocked | self._ready).items():
            if session.process_timeouts(now, self._policy):
                self._mark_nondeterministic(session_id)
                self._ready[session_id] = session
            elif not (session.needs_voiceprint or session.input.is_blocked):
                self._possibly_blocked.pop(session_id, None)
        self._closed.evict_expired(now)
        self.update_buffer_limits()

    def _encode_row(self, session_id: str) -> bytes | None:
        if session := self._sessions.get(session_id):
            return msgspec.msgpack.encode(session.build_open_row())
        return self._closed.get(session_id)

    def _mark_ready(self, session_id: str, session: PhoneSession) -> None:
        self._ready[session_id] = session
        if session.needs_voiceprint:
            self._needing_voiceprint[session_id] = session

    def _create_session(self, message: Input) -> PhoneSession:
        session_id, policy = message.session, self._policy
        expected_index = compute_partition_index(session_id, self._partition_count)
        if expected_index != self._partition_index:
            raise InvalidMessageError(
                f"the session belongs to partition {expected_index} of {self._partition_count}"
            )
        if len(self._sessions) >= self._capacity and not isinstance(message, Open):
            raise InvalidMessageError("too many sessions are open (max_open_sessions)")
        self._serial += 1
        context = SessionContext(
            session=session_id,
            serial=self._serial,
            model=self._registry.active_model.version,
            false_accept_rate=policy.false_accept_rate,
            word_threshold=policy.word_threshold,
        )
        progress = SavedProgress(
            context=context,
            last_message_time=self.clock_seconds,
            detects_speaker_change=policy.change_alerts,
        )
        session = self._sessions[session_id] = PhoneSession(OpenRow(progress), self._registry)
        self._mark_nondeterministic(session_id)  # a replay might see another model or policy
        return session

    def _receive_other_message(
        self, session: PhoneSession, message: Open | Claim | WordChunk | End, is_json: bool
    ) -> None:
        session_id, was_open = message.session, session.input.open_message is not None
        is_over_limit = session_id in self._over_limit
        session.add_message(
            message, self.clock_seconds, is_json=is_json, is_over_limit=is_over_limit
        )
        self._mark_ready(session_id, session)
        if isinstance(message, Claim):
            # Its arrival time determines the first scoring point that tests it.
            self._mark_nondeterministic(session_id)
        elif isinstance(message, Open) and not was_open and len(self._sessions) > self._capacity:
            self._close_session(session_id, session, "overloaded")

    def _receive_after_close(self, message: Input, encoded_row: bytes) -> None:
        """Ignore a duplicate, reject any other message, and report the first reuse of the id."""
        row = CLOSED_ROW_DECODER.decode(encoded_row)
        if row.close_reason == "session_reused":
            raise SessionReusedError
        try:
            if not row.is_duplicate(message):
                raise InvalidMessageError(f"the session has closed ({row.close_reason})")
        except SessionReusedError:
            reused_row = msgspec.structs.replace(row, close_reason="session_reused")
            self._closed.put(message.session, msgspec.msgpack.encode(reused_row))
            self._changed_sessions.add(message.session)
            self._emit(message.session, SessionReuse(row.context))
            raise

    def _close_session(self, session_id: str, session: PhoneSession, reason: Ending) -> None:
        self._mark_nondeterministic(session_id)
        self._process_session(session_id, session)  # input that arrived earlier still counts
        if session.close_reason is None:
            self._process_session(session_id, session, reason)

    def _process_session(
        self, session_id: str, session: PhoneSession, close_reason: Ending | None = None
    ) -> None:
        """Process a session's input, or close it for `close_reason`, and emit its output."""
        outputs: list[PhoneOutput] = []
        try:
            if close_reason:
                session.close(close_reason, outputs)
            else:
                session.process_input(outputs)
        except Exception as error:  # one session's fault must not stop the partition
            log.error("a session failed: %s", format_error_location(error))
            self._mark_nondeterministic(session_id)
            session.close("failed", outputs)
        for output in outputs:
            self._changed_sessions.add(session_id)
            self._emit(session_id, output)
        if session.close_reason:
            self._move_to_closed(session_id, session)
        else:
            self._possibly_blocked[session_id] = session
            if session.needs_voiceprint:  # the claim may have been corrected
                self._needing_voiceprint[session_id] = session

    def _move_to_closed(self, session_id: str, session: PhoneSession) -> None:
        for index in (
            self._sessions,
            self._ready,
            self._needing_voiceprint,
            self._possibly_blocked,
        ):
            index.pop(session_id, None)
        self._sampler.add_session(session, self.clock_seconds)
        row = session.build_closed_row(self.clock_seconds)
        self._closed.put(session_id, msgspec.msgpack.encode(row))


def is_open_row(encoded_row: bytes) -> bool:
    """Return whether a stored row is that of an open session, and so contains speech."""
    return isinstance(ROW_DECODER.decode(encoded_row), OpenRow)


def read_model_versions(rows: Mapping[str, bytes]) -> set[str]:
    """Return the model versions that the open sessions in `rows` use."""
    decoded_rows = map(ROW_DECODER.decode, rows.values())
    return {row.progress.context.model for row in decoded_rows if isinstance(row, OpenRow)}
