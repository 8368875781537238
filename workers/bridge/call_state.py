"""The stored state of one call in a bridge."""

from msgspec import UNSET, Struct, field, msgpack
from msgspec.structs import replace

from phonoprint.data.phone_array import ceil_to_frame
from phonoprint.formats.clock import RecognizerClock, shift_utterance
from phonoprint.schemas.codec import InvalidMessageError
from phonoprint.schemas.messages import End, Open
from phonoprint.workers.bridge.deduplication import (
    BufferedItem,
    OtherCallError,
    PhoneDeduplicator,
    StreamDeduplicator,
    WordDeduplicator,
)
from phonoprint.workers.bridge.embeddings import EmbeddingDeduplicator
from phonoprint.workers.bridge.parser import ParsedMessage, format_voice_conflict
from phonoprint.workers.phone.chunks import compute_digest

_MAX_CLAIMS = 2  # the second claim already establishes that the identity changed
_RESTART_AFTER_END = "the recognizer's clock restarted after the end message: this is another call"
_RESTART_WITH_SPEAKERS = (
    "the recognizer's clock restarted, and its new stream assigns its own speaker labels, so "
    "speaker no longer selects the caller; send the caller on a separate channel"
)


class CallSummary(Struct, array_like=True, gc=False):
    """The leading fields of a stored `CallState`, which decode faster than the whole row."""

    buffered_token_count: int = 0
    last_activity_time: float = 0.0  # partition clock: the last message, or the close
    is_closed: bool = False


class CallState(CallSummary, array_like=True, gc=False):
    """One call. It is stored by position: only append fields."""

    is_opened: bool = False  # an open message has been sent
    open_message: Open | None = None  # None after the call closes or its id is reused
    last_keepalive_time: float = 0.0
    is_ending: bool = False  # an end message has arrived
    rejection_reason: str | None = None  # why all further speech is rejected
    claim_digests: list[int] = []
    phone_streams: dict[str, PhoneDeduplicator] = {}
    words: WordDeduplicator = field(default_factory=WordDeduplicator)
    word_clock: RecognizerClock | None = None
    word_rejection_reason: str | None = None  # why all further words are rejected
    embedding_streams: dict[str, EmbeddingDeduplicator] = field(default_factory=dict)

    def list_streams(self) -> list[tuple[str, StreamDeduplicator]]:
        """Return each stream's name and state. The word stream is last, and has an empty name."""
        return [*self.phone_streams.items(), *self.embedding_streams.items(), ("", self.words)]

    def compute_watermark_frame(self) -> int:
        """Return the frame up to which every phone stream has been sent."""
        times = [stream.sent_until for stream in self.phone_streams.values()]
        return ceil_to_frame(min(times)) if times else 0

    def record_message(self, now: float, *, is_end: bool) -> None:
        """Restart the idle timeout, and record whether the message ends the call."""
        self.last_activity_time, self.is_closed = now, False
        self.is_ending |= is_end

    def open_session(self, open_message: Open, now: float) -> None:
        """Record that `open_message` is sent, and create the state of its streams."""
        self.open_message, self.is_opened, self.last_keepalive_time = open_message, True, now
        self.phone_streams = {stream: PhoneDeduplicator() for stream in open_message.streams}
        names = open_message.embedding_streams or ()
        self.embedding_streams = {stream: EmbeddingDeduplicator() for stream in names}
        self.claim_digests = [compute_digest(open_message.claim)] if open_message.claim else []

    def record_keepalive(self, now: float) -> None:
        """Record that the open message is sent again."""
        self.last_keepalive_time = now

    def add_claim(self, claim: str) -> bool:
        """Record `claim`, and return whether it is new and must be sent to the session."""
        if self.open_message and self.open_message.claim == claim:
            return False
        if len(self.claim_digests) >= _MAX_CLAIMS or compute_digest(claim) in self.claim_digests:
            return False
        self.claim_digests.append(compute_digest(claim))
        return True

    def validate_voice(self, stream: StreamDeduplicator, message: ParsedMessage) -> None:
        """Raise `InvalidMessageError` if the call accepts no more speech.

        A second channel or speaker in `stream` causes that: either one could be the caller.
        """
        if message.channel != stream.channel or message.speaker != stream.speaker:
            for attribute in ("channel", "speaker"):
                labels = [getattr(stream, attribute), getattr(message, attribute)]
                if all(labels) and len(set(labels)) > 1 and not self.rejection_reason:
                    self.rejection_reason = format_voice_conflict(attribute, labels)
            stream.record_voice(message.channel, message.speaker)
        if self.rejection_reason:
            raise InvalidMessageError(self.rejection_reason)

    def validate_duplicate(self, message: ParsedMessage) -> None:
        """Raise `InvalidMessageError` unless `message` only repeats input of this closed call."""
        if self.rejection_reason and message.has_speech:
            raise InvalidMessageError(self.rejection_reason)
        stream = self.phone_streams.get(message.stream, PhoneDeduplicator())
        has_new_phones = any(list(map(stream.remove_duplicates, message.phone_segments)))
        is_new_claim = message.claim and compute_digest(message.claim) not in self.claim_digests
        if has_new_phones or is_new_claim or not self._is_repeated(message):
            raise InvalidMessageError("the call has ended (end_seconds, idle_seconds)")

    def convert_to_call_time(
        self, message: ParsedMessage, now: float, delay: float
    ) -> ParsedMessage:
        """Return `message`, which has words, with times that continue across a clock restart.

        `now` is the partition clock, and `delay` the seconds that words wait to be reordered.
        Raise `InvalidMessageError` if words after the restart could be someone else's.
        """
        if message.has_offset:
            return message
        self.word_clock = clock = self.word_clock or RecognizerClock()
        relation, offset = clock.locate_result(message.utterances, now, delay_seconds=delay)
        if relation == "restart":
            if message.embeddings and not self.phone_streams:
                # Without phones, nothing distinguishes a reconnect from another caller's voice.
                raise OtherCallError("vectors")
            if self.is_ending:
                self.word_rejection_reason = _RESTART_AFTER_END
            elif message.is_speaker_selected:
                self.word_rejection_reason = _RESTART_WITH_SPEAKERS
        if not offset:
            return message
        if self.word_rejection_reason:
            raise InvalidMessageError(self.word_rejection_reason)
        return _shift_message(message, offset)

    def _is_repeated(self, message: ParsedMessage) -> bool:
        """Return whether this closed call has the words and vectors of `message`."""
        offsets = (
            self.word_clock.list_offsets() if self.word_clock and message.utterances else [0.0]
        )
        stream = self.embedding_streams.get(message.embedding_stream, EmbeddingDeduplicator())
        for offset in offsets:
            shifted = _shift_message(message, offset)
            try:
                if not any(map(stream.is_new, shifted.embeddings)) and not any(
                    map(self.words.remove_duplicates, shifted.utterances)
                ):
                    return True
            except InvalidMessageError:
                if len(offsets) == 1:  # otherwise the message may have another offset
                    raise
        return False

    def buffer_item(
        self, stream: StreamDeduplicator, item: BufferedItem, *, is_over_limit: bool
    ) -> None:
        """Add `item` to the buffer of `stream`, and count its tokens."""
        stream.buffer_item(item, is_over_limit=is_over_limit)
        self.buffered_token_count += item.token_count

    def remove_items(self, stream: StreamDeduplicator, count: int) -> int:
        """Remove the first `count` buffered items of `stream`, and return their token count."""
        token_count = stream.remove_items(count)
        self.buffered_token_count -= token_count
        return token_count

    def mark_reused(self, reason: str) -> None:
        """Reject all further speech with `reason`, and send no keepalive or end message."""
        self.rejection_reason, self.open_message = reason, None

    def close_session(self, now: float) -> End | None:
        """Close the call, and return its end message, or None if it has no session to end."""
        for _, stream in self.list_streams():
            stream.compact_state()
        self.word_clock = self.word_clock and self.word_clock.compact_state()
        open_message, self.open_message = self.open_message, None
        self.is_closed, self.last_activity_time = True, now
        if open_message is None:
            return None
        vector_counts = {name: item.chunk_count for name, item in self.embedding_streams.items()}
        return End(
            session=open_message.session,
            phone_chunks={name: stream.chunk_count for name, stream in self.phone_streams.items()},
            word_chunks=self.words.chunk_count,
            embedding_chunks=vector_counts or UNSET,
        )


def _shift_message(message: ParsedMessage, seconds: float) -> ParsedMessage:
    return replace(
        message,
        utterances=[shift_utterance(utterance, seconds) for utterance in message.utterances],
        embeddings=[window.shift_times(seconds) for window in message.embeddings],
    )


encode_call = msgpack.Encoder().encode
decode_call = msgpack.Decoder(CallState).decode
decode_call_summary = msgpack.Decoder(CallSummary).decode
