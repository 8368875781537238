"""One call in a phone worker: emits speaker evidence at scoring points, and word evidence."""

from msgspec import UNSET
from msgspec.structs import replace

from phonoprint.data.phone_array import floor_to_frame
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.schemas.capture import CaptureReply
from phonoprint.schemas.evidence import CloseInfo, Evidence
from phonoprint.schemas.messages import Claim, End, Open, WordChunk
from phonoprint.schemas.results import Ending
from phonoprint.workers.accounts import AccountLookup
from phonoprint.workers.model_registry import ModelRegistry
from phonoprint.workers.phone.capture import CaptureQueue
from phonoprint.workers.phone.chunks import compute_digest
from phonoprint.workers.phone.phone_buffer import INFINITE_FRAME
from phonoprint.workers.phone.rows import ClosedRow, OpenRow, SavedProgress
from phonoprint.workers.phone.session_input import RejectedChunk, SessionInput
from phonoprint.workers.phone.verifier import SpeakerVerifier
from phonoprint.workers.policy import Policy

PhoneOutput = Evidence | CaptureReply | RejectedChunk
_SCREENING_INTERVAL_WINDOWS = 4  # for the watchlist and for a change of speaker
_DEFAULT_INTERVAL_FRAMES = 250  # with no speaker model, scoring points only release input


class PhoneSession:
    """Output depends only on the set of messages, not on their order, unless a timeout expires."""

    __slots__ = (
        *("_claims", "_detects_speaker_change", "_interval_frames", "_is_identity_change_reported"),
        *("_window_count", "captures", "close_reason", "context", "input", "model"),
        *("next_scoring_frame", "verifier"),
    )

    def __init__(self, row: OpenRow, registry: ModelRegistry) -> None:
        progress = row.progress
        self.context, self._claims = progress.context, progress.claims
        self.model = registry.get_model(self.context.model)
        self.input = SessionInput(self.model, row)
        self.verifier = SpeakerVerifier(row, self.model, registry, self.input.speech)
        self.captures = CaptureQueue(self.context.session, progress.capture_requests)
        self.close_reason: Ending | None = None
        self._is_identity_change_reported = progress.is_identity_change_reported
        self._window_count = progress.window_count
        self._detects_speaker_change = progress.detects_speaker_change
        self._interval_frames = _DEFAULT_INTERVAL_FRAMES
        if speaker_model := self.model.speaker:
            self._interval_frames = speaker_model.scoring_interval_frames
        self.next_scoring_frame = progress.scored_frame + self._interval_frames

    def build_open_row(self) -> OpenRow:
        """Return the row from which the constructor restores this session."""
        progress = SavedProgress(
            context=self.context,
            last_message_time=self.input.last_message_time,
            is_identity_change_reported=self._is_identity_change_reported,
            scored_frame=self._scored_frame,
            window_count=self._window_count,
            evidence_count=self.verifier.evidence_count,
            next_utterance_index=self.input.words.next_index,
            word_wait=self.input.words.wait,
            timed_out_utterance_count=self.input.words.timed_out_count,
            capture_requests=self.captures.requests,
            detects_speaker_change=self._detects_speaker_change,
            claims=self._claims,
            decision=self.verifier.decision,
        )
        accumulator = self.verifier.accumulator
        return OpenRow(
            progress, self.input.save_state(), accumulator.to_bytes() if accumulator else None
        )

    def build_closed_row(self, now: float) -> ClosedRow:
        """Return the row that replaces this session after it has closed."""
        assert self.close_reason is not None
        open_message, buffers = self.input.open_message, self.input.stream_buffers
        return ClosedRow(
            closed_at=now,
            context=self.context,
            open_digest=compute_digest(open_message) if open_message else None,
            claim_digest=compute_digest(self.claim),
            stream_buffers={stream: buffers[stream].copy_duplicate_state() for stream in buffers},
            word_buffer=self.input.word_buffer.copy_duplicate_state(),
            close_reason=self.close_reason,
            corrected_claim_digests=[
                compute_digest(claim.name) for claim in self._claims.claims[: self._claims.index]
            ],
        )

    @property
    def claim(self) -> str | None:
        """The identity under test."""
        claim = self._claims.current
        return claim and claim.name

    @property
    def needs_voiceprint(self) -> bool:
        """Whether the session has a claim that is not looked up."""
        return self.verifier.account is None and bool(self._claims.claims)

    @property
    def has_pending_work(self) -> bool:
        """Whether `process_input` would do more if it had the voiceprint."""
        if self.input.end_message or self.captures.requests or len(self._claims.claims) > 1:
            return True
        return self.input.compute_received_frame() >= self.next_scoring_frame

    @property
    def _scored_frame(self) -> int:
        return self.next_scoring_frame - self._interval_frames

    def set_account(self, lookup: AccountLookup | None) -> None:
        """Set the result of looking up the claim. None requires a new lookup."""
        self.verifier.set_account(lookup, self.context)

    def add_message(
        self,
        message: Open | Claim | WordChunk | End,
        now: float,
        *,
        is_json: bool,
        is_over_limit: bool,
    ) -> None:
        """Add any message but a stream chunk. Raises as `SessionInput` does."""
        was_open = self.input.open_message is not None
        self.input.add_message(message, now, is_over_limit)
        if isinstance(message, Claim):
            frame = self.input.compute_received_frame()
            if message.at is not UNSET:
                frame = max(floor_to_frame(message.at), self._scored_frame)
            self._claims.add_claim(message.claim, frame)
        elif isinstance(message, Open) and not was_open:
            self.context = replace(
                self.context,
                route=message.route,
                correlation_id=message.correlation_id,
                is_json=is_json,
                updates=message.updates,
                features=message.features,
                dry_run=message.dry_run is True,
            )
            self.set_account(None)  # an earlier lookup had neither this claim nor `dry_run`
            if message.claim:
                self._claims.add_first_claim(message.claim)

    def process_input(self, outputs: list[PhoneOutput]) -> None:
        """Append all the output that the input so far allows, and close if it is complete."""
        session_input = self.input
        outputs += session_input.pop_rejected_chunks()
        if session_input.open_message is None:
            return
        watermark = session_input.compute_watermark()
        if session_input.words.pending:
            self._emit_word_evidence(watermark, outputs)
        end_frame = watermark
        if watermark == INFINITE_FRAME:
            end_frame = session_input.compute_max_end_frame()
        if self._claims.pending and not self.needs_voiceprint:
            self._apply_pending_claim(end_frame, outputs)
        if self.needs_voiceprint:
            return
        if end_frame >= self.next_scoring_frame:
            self._score_windows(end_frame, outputs)
        if self._claims.has_identity_changed and not self._is_identity_change_reported:
            self._is_identity_change_reported = True
            self._emit_unscorable_claim(self._scored_frame, outputs)
        elif not session_input.has_known_stream:
            self._report_unscorable_claim(outputs)
        if self.captures.requests:
            outputs += self.captures.pop_replies(self.verifier, is_final=False)
        if session_input.is_complete:
            self.close("hang_up", outputs)

    def process_timeouts(self, now: float, policy: Policy) -> bool:
        """Return whether any input timed out. None does while the voiceprint is pending."""
        return not self.needs_voiceprint and self.input.process_timeouts(
            now, policy, self.next_scoring_frame, self._interval_frames
        )

    def close(self, reason: Ending, outputs: list[PhoneOutput]) -> None:
        """Append the remaining output and the final evidence. A failed session scores nothing."""
        session_input, streams = self.input, self.input.stream_buffers.keys()
        mismatched_streams, drift = session_input.find_unknown_streams(), {}
        verifier = self.verifier
        if has_failed := reason == "failed":
            self.set_account("failed")
        else:
            session_input.skip_all_gaps()
            self._emit_word_evidence(INFINITE_FRAME, outputs)
            self._add_window(session_input.speech.pop_window(INFINITE_FRAME))
            if verifier.accumulator:
                mismatched_streams.update(verifier.accumulator.find_mismatched_streams())
                drift = verifier.accumulator.compute_drift()
        outputs += session_input.pop_rejected_chunks()
        close_info = CloseInfo(
            reason=reason,
            utterance_count=session_input.words.next_index,
            incomplete_streams=session_input.find_incomplete_streams(),
            mismatched_streams=sorted(mismatched_streams),
            all_streams_mismatched=bool(streams) and mismatched_streams.issuperset(streams),
            drift=drift,
        )
        evidence = verifier.build_evidence(
            self.context,
            session_input.compute_max_end_frame(),
            screen_watchlist=not has_failed,
            include_recent=self._detects_speaker_change and self._is_screening_point(),
            close_info=close_info,
        )
        assert evidence
        outputs += self.captures.pop_replies(verifier, is_final=True)
        outputs.append(evidence)
        self.close_reason = reason

    def _apply_pending_claim(self, end_frame: int, outputs: list[PhoneOutput]) -> None:
        claims, verifier = self._claims, self.verifier
        claim, pending, claim_index = claims.current, claims.pending, claims.index
        assert claim and pending
        if is_correction := verifier.is_not_enrolled:
            self._score_windows(min(end_frame, pending.frame), outputs)
            if not verifier.is_decided:
                self._emit_unscorable_claim(max(claim.frame, pending.frame), outputs)
        claims.apply_pending(is_correction=is_correction)
        if claims.index != claim_index:
            self.set_account(None)

    def _report_unscorable_claim(self, outputs: list[PhoneOutput]) -> None:
        """Decide a claim that needs no score, in a session that has no scoring points."""
        claim, verifier = self._claims.current, self.verifier
        if claim and isinstance(verifier.account, str) and not verifier.is_decided:
            frame = max(claim.frame, self.next_scoring_frame)
            if self.input.compute_received_frame() >= frame:
                self._emit_unscorable_claim(frame, outputs)

    def _emit_word_evidence(self, watermark_frame: int, outputs: list[PhoneOutput]) -> None:
        for utterance in self.input.pop_ready_utterances(watermark_frame):
            outputs.append(utterance.build_evidence(self.model, self.context))

    def _add_window(self, window: SpeechWindow) -> None:
        self._window_count += 1
        if accumulator := self.verifier.accumulator:
            accumulator.add_window(window)

    def _is_screening_point(self) -> bool:
        return self._window_count % _SCREENING_INTERVAL_WINDOWS == 0

    def _score_windows(self, end_frame: int, outputs: list[PhoneOutput]) -> None:
        """Process every scoring point up to `end_frame`."""
        interval = self._interval_frames
        while (frame := self.next_scoring_frame) <= end_frame:
            window = self.input.speech.pop_window(frame)
            if window.is_empty:  # skip to the scoring point that includes the next speech
                next_end_frame = min(self.input.speech.find_next_end_frame(), end_frame + 1)
                self.next_scoring_frame = -(-next_end_frame // interval) * interval
                continue
            self._add_window(window)
            is_screening_point = self._is_screening_point()
            if is_screening_point or not self.verifier.is_decided:  # only alerts follow a decision
                evidence = self.verifier.build_evidence(
                    self.context,
                    frame,
                    is_scoring_point=True,
                    screen_watchlist=is_screening_point,
                    include_recent=self._detects_speaker_change and is_screening_point,
                )
                if evidence:
                    outputs.append(evidence)
            self.next_scoring_frame += interval
        self.input.release_scored_input(self._scored_frame)

    def _emit_unscorable_claim(self, frame: int, outputs: list[PhoneOutput]) -> None:
        """Report a claim that cannot be tested, between scoring points."""
        if evidence := self.verifier.build_evidence(self.context, frame):
            outputs.append(evidence)
