"""Translates the parsed messages of one bridge into the numbered messages of sessions.

A phone chunk that starts where its stream ended gets the same number in any replay order. Every
other output depends on arrival order or on the clock, so it is nondeterministic: it is published
only after the call's state is stored.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from math import inf

from msgspec import UNSET

from phonoprint.data.phone_array import FRAMES_PER_SECOND, compute_utterance_span
from phonoprint.schemas import limits
from phonoprint.schemas.codec import InvalidMessageError
from phonoprint.schemas.messages import Claim, Input, Open
from phonoprint.workers.bridge.call_state import (
    CallState,
    decode_call,
    decode_call_summary,
    encode_call,
)
from phonoprint.workers.bridge.config import BridgeConfig
from phonoprint.workers.bridge.deduplication import (
    BufferedItem,
    OtherCallError,
    PhoneDeduplicator,
    PhoneSegment,
    StreamDeduplicator,
)
from phonoprint.workers.bridge.embeddings import EmbeddingDeduplicator
from phonoprint.workers.bridge.parser import BridgeParser, ParsedMessage
from phonoprint.workers.closed_sessions import ClosedSessions
from phonoprint.workers.policy import Policy
from phonoprint.workers.state_machine import Header, StateMachine

_CLOCK_MARGIN_SECONDS = 0.9  # added to each delay, because the next clock step may be imminent
_CLOSED_CALLS_PER_OPEN_CALL = 25


def has_buffered_speech(row: bytes) -> bool:
    """Return whether the stored call `row` contains phones, words or vectors."""
    return decode_call_summary(row).buffered_token_count > 0


def _add_clock_margin(delay_seconds: float) -> float:
    return delay_seconds and delay_seconds + _CLOCK_MARGIN_SECONDS


class BridgeStateMachine(StateMachine[Input]):
    """The calls of one bridge. `header` and `rows` restore a checkpoint."""

    def __init__(
        self,
        config: BridgeConfig,
        parser: BridgeParser,
        policy: Policy,
        header: Header | None = None,
        rows: Mapping[str, bytes] = {},
    ) -> None:
        super().__init__(header)
        self._config, self._parser, self._policy = config, parser, policy
        self._idle_timeout = config.idle_timeout_seconds
        self._end_delay = _add_clock_margin(config.end_seconds)
        self._phone_delay = _add_clock_margin(config.reorder_seconds)
        self._word_delay = _add_clock_margin(config.word_reorder_seconds)
        closed_rows = {key: row for key, row in rows.items() if decode_call_summary(row).is_closed}
        self._closed_calls = ClosedSessions(
            closed_rows,
            get_close_time=lambda row: decode_call_summary(row).last_activity_time,
            retention_seconds=policy.remember_closed,
            on_evict=self._changed_sessions.add,
            capacity=_CLOSED_CALLS_PER_OPEN_CALL * policy.max_open_sessions,
        )
        self._calls = {key: decode_call(row) for key, row in rows.items() if key not in closed_rows}
        self._buffered_token_count = sum(call.buffered_token_count for call in self._calls.values())
        self._calls_with_pending_words: dict[str, CallState] = {}

    @property
    def open_session_count(self) -> int:
        return len(self._calls)

    def receive_messages(self, messages: Iterable[ParsedMessage]) -> None:
        """Process the calls of one delivery, and then raise `InvalidMessageError` if any failed."""
        last_error = None
        for message in messages:
            try:
                self._receive_message(message)
            except InvalidMessageError as error:
                last_error = error
        if last_error:
            raise last_error

    def _process_pending(self) -> None:
        calls, self._calls_with_pending_words = self._calls_with_pending_words, {}
        for session_id, call in calls.items():
            call.words.update_deadlines(call.compute_watermark_frame())
            self._release_items(session_id, call, "", call.words, self.clock_seconds)

    def _process_timeouts(self) -> None:
        now, keepalive_interval = self.clock_seconds, self._policy.idle_timeout / 3
        for session_id, call in list(self._calls.items()):
            timeout = self._end_delay if call.is_ending else self._idle_timeout
            if now - call.last_activity_time >= timeout:
                self._close_call(session_id, call)
                continue
            for name, stream in call.list_streams() if call.buffered_token_count else ():
                if stream.buffer:
                    self._release_items(session_id, call, name, stream, now)
            if call.embedding_streams and call.open_message:
                self._advance_embedding_streams(session_id, call)
            # Repeating the open message keeps the session open while the caller is silent.
            if call.open_message and now - call.last_keepalive_time >= keepalive_interval:
                call.record_keepalive(now)
                self._emit(session_id, call.open_message)
        self._closed_calls.evict_expired(now)

    def _encode_row(self, session_id: str) -> bytes | None:
        call = self._calls.get(session_id)
        return encode_call(call) if call else self._closed_calls.get(session_id)

    def _receive_message(self, message: ParsedMessage) -> None:
        session_id = message.session_id
        call = self._calls.get(session_id) or self._admit_call(message)
        if call is None:
            return
        call.record_message(self.clock_seconds, is_end=message.is_end and message.is_from_caller)
        self._changed_sessions.add(session_id)
        if not message.is_from_caller:
            return
        # An end message alone opens no session, so that rejected speech can still be requeued.
        if not call.is_opened and (message.has_speech or message.claim or not message.is_end):
            self._open_session(call, message)
        if message.claim and call.add_claim(message.claim):
            self._emit_nondeterministic(Claim(session=session_id, claim=message.claim))
        try:
            if message.phone_segments:
                self._add_phones(session_id, call, message)
            elif message.utterances:
                call.validate_voice(call.words, message)
                message = call.convert_to_call_time(message, self.clock_seconds, self._word_delay)
                self._add_words(session_id, call, message)
            if message.embeddings:
                self._add_embeddings(session_id, call, message)
        except OtherCallError as error:
            self._report_reuse(session_id, call, error)
            raise

    def _admit_call(self, message: ParsedMessage) -> CallState | None:
        """Return the state for a call that is not open, or None if `message` has no effect."""
        if not message.is_from_caller:
            return None
        session_id = message.session_id
        row = self._closed_calls.get(session_id)
        call = decode_call(row) if row else CallState()
        if call.is_opened:
            try:
                call.validate_duplicate(message)
            except OtherCallError as error:
                self._report_reuse(session_id, call, error)
                self._closed_calls.put(session_id, encode_call(call))
                raise
            return None
        if len(self._calls) >= self._policy.max_open_sessions:
            raise InvalidMessageError("too many calls are open (max_open_sessions)")
        self._closed_calls.discard(session_id)
        self._calls[session_id] = call
        return call

    def _open_session(self, call: CallState, message: ParsedMessage) -> None:
        config, correlation_id = self._config, message.get_correlation_id()
        if correlation_id and len(correlation_id.encode()) > limits.MAX_NAME_CHARACTERS:
            raise InvalidMessageError(f"correlation_id has over {limits.MAX_NAME_CHARACTERS} bytes")
        open_message = Open(
            session=message.session_id,
            claim=message.claim,
            streams=self._parser.streams,
            embedding_streams=self._parser.embedding_streams or UNSET,
            words=self._parser.has_words,
            updates=config.updates or "update" in config.results,
            features=config.features,
            route=config.route,
            correlation_id=correlation_id,
        )
        call.open_session(open_message, self.clock_seconds)
        self._emit_nondeterministic(open_message)

    def _add_phones(self, session_id: str, call: CallState, message: ParsedMessage) -> None:
        name, now = message.stream, self.clock_seconds
        if (stream := call.phone_streams.get(name)) is None:
            raise InvalidMessageError(f"stream {name!r} is not among the bridge's streams")
        call.validate_voice(stream, message)
        for segment in message.phone_segments:
            if stream.is_after_gap(start := segment.starts[0]):
                item = BufferedItem(
                    start,
                    deadline=now + self._phone_delay,
                    token_count=len(segment.labels),
                    segment=segment,
                )
                self._buffer_item(call, stream, item)
            else:
                self._send_phones(session_id, call, name, segment)
        if stream.buffer:
            self._release_items(session_id, call, name, stream, now)
        if call.words.buffer:
            self._calls_with_pending_words[session_id] = call

    def _add_words(self, session_id: str, call: CallState, message: ParsedMessage) -> None:
        """Buffer the new utterances until their phones have been sent.

        They wait here because the session's timeout would keep running during a bridge outage.
        """
        stream, now = call.words, self.clock_seconds
        try:
            # Deduplicate all before recording any: the utterances of one message may overlap.
            utterances = list(filter(None, map(stream.remove_duplicates, message.utterances)))
        except InvalidMessageError:
            if message.is_reformatted:
                return
            raise
        for utterance in utterances:
            stream.record_utterance(utterance)
            end_frame = compute_utterance_span(utterance).end_frame if call.phone_streams else 0
            item = BufferedItem(
                utterance.start,
                deadline=now + max(self._word_delay, self._phone_delay),
                token_count=len(utterance.words),
                utterance=utterance,
                required_frame=end_frame,
                deadline_with_phones=now + self._word_delay,
            )
            self._buffer_item(call, stream, item)
            self._calls_with_pending_words[session_id] = call

    def _add_embeddings(self, session_id: str, call: CallState, message: ParsedMessage) -> None:
        """Buffer the new vectors for reordering, unless they directly follow the sent ones."""
        name, now = message.embedding_stream, self.clock_seconds
        if (stream := call.embedding_streams.get(name)) is None:
            raise InvalidMessageError(
                f"the call opened before the embedding_stream {name!r} was set"
            )
        call.validate_voice(stream, message)
        delay = self._word_delay if message.utterances else self._phone_delay
        for window in filter(stream.is_new, message.embeddings):
            deadline = now if stream.is_contiguous(window) else now + delay
            item = BufferedItem(window.end, deadline, len(window.vector), embedding=window)
            self._buffer_item(call, stream, item)
            self._release_items(session_id, call, name, stream, now)

    def _advance_embedding_streams(self, session_id: str, call: CallState) -> None:
        """Let the session score the phones of a pause, for which an extractor sends no vector."""
        phone_seconds = call.compute_watermark_frame() / FRAMES_PER_SECOND
        for name, stream in call.embedding_streams.items():
            if chunk := stream.advance_watermark(session_id, name, phone_seconds):
                self._changed_sessions.add(session_id)
                self._emit_nondeterministic(chunk)

    def _buffer_item(self, call: CallState, stream: StreamDeduplicator, item: BufferedItem) -> None:
        self._buffered_token_count += item.token_count
        is_over_limit = self._buffered_token_count > limits.MAX_BUFFERED_TOKENS_PER_PARTITION
        call.buffer_item(stream, item, is_over_limit=is_over_limit)

    def _release_items(
        self, session_id: str, call: CallState, name: str, stream: StreamDeduplicator, now: float
    ) -> None:
        """Send the buffered items that expire by `now`, and the phones that then have no gap."""
        count, expired_count = 0, stream.count_expired_items(now)
        if isinstance(stream, PhoneDeduplicator):
            for item in stream.buffer:
                if not item.segment or (count >= expired_count and stream.is_after_gap(item.start)):
                    break
                count += 1
                with suppress(InvalidMessageError):  # it conflicts with another buffered segment
                    self._send_phones(session_id, call, name, item.segment)
        elif isinstance(stream, EmbeddingDeduplicator):
            count = expired_count
            for window in filter(None, [item.embedding for item in stream.buffer[:count]]):
                if window.end > stream.sent_until and not call.rejection_reason:
                    self._emit_nondeterministic(stream.create_chunk(session_id, name, window))
        elif count := expired_count:
            for chunk in call.words.create_chunks(session_id, count):
                self._emit_nondeterministic(chunk)
        if count:
            self._buffered_token_count -= call.remove_items(stream, count)
            self._changed_sessions.add(session_id)

    def _send_phones(
        self, session_id: str, call: CallState, name: str, segment: PhoneSegment
    ) -> None:
        """Send the phones of `segment` that stream `name` has not sent yet."""
        stream = call.phone_streams[name]
        is_contiguous = stream.is_contiguous(segment)
        try:
            new_phones = segment if is_contiguous else stream.remove_duplicates(segment)
        except OtherCallError as error:
            self._report_reuse(session_id, call, error)
            raise
        if new_phones is None or call.rejection_reason:
            return
        if not is_contiguous:
            self._mark_nondeterministic(session_id)
        for part in new_phones.split_into_chunks():
            self._emit(session_id, stream.create_chunk(session_id, name, part))

    def _report_reuse(self, session_id: str, call: CallState, error: OtherCallError) -> None:
        """Send a second, different open message, which tells the session that its id was reused."""
        if not call.rejection_reason:
            call.mark_reused(str(error))
            open_message = Open(session=session_id, streams=(), route=self._config.route)
            self._emit_nondeterministic(open_message)

    def _close_call(self, session_id: str, call: CallState) -> None:
        for name, stream in call.list_streams():
            self._release_items(session_id, call, name, stream, now=inf)
        if end_message := call.close_session(self.clock_seconds):
            self._emit_nondeterministic(end_message)
        del self._calls[session_id]
        self._closed_calls.put(session_id, encode_call(call))
        self._changed_sessions.add(session_id)

    def _emit_nondeterministic(self, message: Input) -> None:
        self._mark_nondeterministic(message.session)
        self._emit(message.session, message)
