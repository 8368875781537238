"""Converts a session's messages, in any order and with duplicates, into windows and utterances.

The watermark is the frame up to which every stream that the session waits for is complete.
"""

from collections.abc import Iterator
from typing import NamedTuple

from phonoprint.data.phone_array import (
    FRAMES_PER_SECOND,
    ceil_to_frame,
    compute_utterance_span,
    floor_to_frame,
)
from phonoprint.errors import BadInput
from phonoprint.model import Model
from phonoprint.schemas import limits
from phonoprint.schemas.codec import InvalidMessageError
from phonoprint.schemas.messages import Claim, End, Open, PhoneChunk, Utterance, Word, WordChunk
from phonoprint.workers.phone.chunks import Chunk, StreamChunk, count_utterance_tokens
from phonoprint.workers.phone.phone_buffer import INFINITE_FRAME
from phonoprint.workers.phone.reorder_buffer import ReorderBuffer, SessionReusedError
from phonoprint.workers.phone.rows import OpenRow, SavedInput, TimeRange
from phonoprint.workers.phone.speech_buffer import SpeechBuffer
from phonoprint.workers.phone.word_queue import ReadyUtterance, WordQueue
from phonoprint.workers.policy import Policy

_MAX_WORD_DELAY_FRAMES = 600 * FRAMES_PER_SECOND
_UNDECLARED_WORDS = "the session was opened with words=false"
_UNDECLARED_STREAM = "stream {!r} is not among the streams of the session's open message"
_WRONG_KIND = "the open message declares stream {!r} with the other type of chunk"


class RejectedChunk(NamedTuple):
    """A chunk that was accepted into a buffer, and later found invalid."""

    message: Chunk
    reason: str


class SessionInput:
    """Owns the ordering, timeouts and retention of one session's input.

    The `add_` methods raise `InvalidMessageError` for a message that must be rejected. With
    `is_over_limit`, they accept only a chunk that lets buffered input be consumed.
    """

    __slots__ = (
        *("_max_seconds", "_min_seconds", "_phones", "_rejected", "_stream_names", "speech"),
        *("end_message", "last_message_time", "open_message", "stream_buffers", "word_buffer"),
        "words",
    )

    def __init__(self, model: Model, row: OpenRow) -> None:
        saved = row.input
        self.open_message, self.end_message = saved.open_message, saved.end_message
        self.stream_buffers, self.word_buffer = saved.stream_buffers, saved.word_buffer
        self.words = WordQueue(row)
        self.last_message_time = row.progress.last_message_time
        self.speech = SpeechBuffer(model, saved)
        self._phones = self.speech.phones
        self._stream_names = self._list_known_streams()
        self._min_seconds, self._max_seconds = saved.time_range
        self._rejected: list[RejectedChunk] = []

    def save_state(self) -> SavedInput:
        """Return the state to store."""
        return SavedInput(
            phones=self._phones.save_state(),
            open_message=self.open_message,
            end_message=self.end_message,
            stream_buffers=self.stream_buffers,
            word_buffer=self.word_buffer,
            pending_utterances=self.words.pending,
            recent_utterances=self.words.recent,
            time_range=TimeRange(self._min_seconds, self._max_seconds),
            embeddings=self.speech.embeddings.save_state(),
        )

    @property
    def has_known_stream(self) -> bool:
        """Whether the open message declares a stream that the model has."""
        return bool(self._stream_names)

    @property
    def is_complete(self) -> bool:
        """Whether the end message and every chunk that it counts are consumed."""
        return self.end_message is not None and all(
            buffer.is_finished for buffer in self._list_buffers()
        )

    @property
    def is_blocked(self) -> bool:
        """Whether, at the last `process_timeouts`, some input waited for other input."""
        if self.words.pending or self.open_message is None:
            return True
        return any(buffer.blockage for buffer in self._list_buffers())

    def add_stream_chunk(
        self, chunk: StreamChunk, now: float, scoring_frame: int, is_over_limit: bool
    ) -> bool:
        """Add a chunk. Return whether it reached `scoring_frame`, or other work is pending."""
        buffer = self.stream_buffers.get(chunk.stream) or self._create_buffer(chunk.stream)
        last_end = max(chunk.ends) if chunk.ends else 0.0
        latest = last_end if last_end > chunk.until else chunk.until
        if latest and not self._min_seconds <= (last_end or latest) <= latest <= self._max_seconds:
            self._validate_times(min(chunk.starts, default=latest), latest)
        if chunk.seq == buffer.next_seq and self.open_message and not is_over_limit:
            self._consume_stream_chunk(buffer, chunk, last_end)
            if buffer.buffered_chunks:
                self._drain_buffer(buffer)
        else:
            self._buffer_chunk(buffer, chunk, is_over_limit)
        self.last_message_time = now
        if buffer.watermark_frame >= scoring_frame:
            buffer.clear_timeout()
            return True
        return bool(
            buffer.buffered_chunks or self.end_message or self.words.pending or self._rejected
        )

    def add_message(
        self, message: Open | Claim | WordChunk | End, now: float, is_over_limit: bool
    ) -> None:
        """Add any message but a stream chunk. A claim only resets the idle timeout."""
        if isinstance(message, Open):
            self._add_open(message)
        elif isinstance(message, WordChunk):
            self._add_word_chunk(message, is_over_limit)
        elif isinstance(message, End):
            self._add_end(message)
        self.last_message_time = now

    def compute_watermark(self) -> int:
        """Return the watermark, or `INFINITE_FRAME` if the session waits for no stream."""
        watermark = INFINITE_FRAME
        for stream, buffer in self.stream_buffers.items():
            if (
                buffer.watermark_frame < watermark
                and not (buffer.is_timed_out or buffer.is_finished)
                and stream in self._stream_names
            ):
                watermark = buffer.watermark_frame
        return watermark

    def compute_max_end_frame(self) -> int:
        """Return the highest watermark of any stream that the model has."""
        buffers, names = self.stream_buffers.items(), self._stream_names
        frames = [buffer.watermark_frame for stream, buffer in buffers if stream in names]
        return max(frames, default=0)

    def compute_received_frame(self) -> int:
        """Return the highest watermark of any stream."""
        return max([buffer.watermark_frame for buffer in self.stream_buffers.values()], default=0)

    def count_buffered_tokens(self) -> int:
        """Return the size of the input that waits for other input."""
        word_tokens = sum(map(count_utterance_tokens, self.words.pending))
        chunk_tokens = sum(buffer.buffered_token_count for buffer in self._list_buffers())
        return self.speech.count_unread_tokens() + word_tokens + chunk_tokens

    def find_unknown_streams(self) -> set[str]:
        """Return the session's streams that the model does not have."""
        return self.stream_buffers.keys() - self._stream_names

    def find_incomplete_streams(self) -> list[str]:
        """Return the streams that were empty, timed out or had a gap, sorted by name."""
        return sorted(
            stream
            for stream, buffer in self.stream_buffers.items()
            if buffer.is_incomplete or buffer.first_content is None
        )

    def release_scored_input(self, scored_frame: int) -> None:
        """Stop retaining input that is too far before `scored_frame` for any late utterance."""
        self._phones.release_until(scored_frame - _MAX_WORD_DELAY_FRAMES)

    def pop_ready_utterances(self, watermark_frame: int) -> Iterator[ReadyUtterance]:
        """Yield the utterances that `watermark_frame` has passed or that timed out, in order."""
        for index, utterance in self.words.pop_ready_utterances(watermark_frame):
            span = compute_utterance_span(utterance)
            self._phones.release_until(span.start_frame)
            phones = self._phones.select_retained(span.end_frame)
            yield ReadyUtterance(index, utterance, phones, self._phones.origin_frame)

    def pop_rejected_chunks(self) -> list[RejectedChunk]:
        """Remove and return the chunks that were rejected since the previous call."""
        rejected, self._rejected = self._rejected, []
        return rejected

    def process_timeouts(
        self, now: float, policy: Policy, scoring_frame: int, interval_frames: int
    ) -> bool:
        """Stop waiting for overdue input, and return whether anything timed out.

        A stream blocks the session if a chunk is missing, or if it is short of `scoring_frame`
        while another stream is at least `interval_frames` past it.
        """
        if self.open_message is None:
            return False
        has_timed_out = False
        is_overdue = self.compute_max_end_frame() >= scoring_frame + interval_frames
        for buffer in self._list_buffers():
            is_blocked = buffer.has_missing_chunk or (
                is_overdue
                and buffer.watermark_frame < scoring_frame
                and not (buffer is self.word_buffer or buffer.is_timed_out or buffer.is_finished)
            )
            if is_blocked or buffer.blockage:
                buffer.update_blockage(is_blocked=is_blocked, now=now)
                if buffer.has_timed_out(now, policy.stream_timeout):
                    has_timed_out = True
                    if buffer.skip_gap():
                        self._drain_buffer(buffer)
                    else:
                        buffer.mark_timed_out()
        return self.words.process_timeout(now, policy.word_timeout) or has_timed_out

    def skip_all_gaps(self) -> None:
        """Consume every buffered chunk, or reject them all if there was no open message."""
        for buffer in self._list_buffers():
            while self.open_message and buffer.skip_gap():
                self._drain_buffer(buffer)
            self._reject_buffered_chunks(buffer, "the session was never opened")

    def _list_buffers(self) -> list[ReorderBuffer]:
        return [*self.stream_buffers.values(), self.word_buffer]

    def _list_known_streams(self) -> list[str]:
        """Return the declared streams that the model has, as streams of the same kind."""
        if (message := self.open_message) is None:
            return []
        speech, embedding_streams = self.speech, message.embedding_streams or ()
        names = [name for name in speech.phone_stream_names if name in message.streams]
        return names + [name for name in speech.embedding_stream_names if name in embedding_streams]

    def _create_buffer(self, stream: str) -> ReorderBuffer:
        if self.open_message:
            raise InvalidMessageError(_UNDECLARED_STREAM.format(stream))
        if len(self.stream_buffers) >= limits.MAX_STREAMS:
            raise InvalidMessageError(f"a session may have at most {limits.MAX_STREAMS} streams")
        buffer = self.stream_buffers[stream] = ReorderBuffer()
        return buffer

    def _add_open(self, message: Open) -> None:
        if self.open_message:
            if message != self.open_message:
                raise SessionReusedError
            return
        self.open_message = message
        self._stream_names = self._list_known_streams()
        streams = (*message.streams, *(message.embedding_streams or ()))
        for stream in self.stream_buffers.keys() - set(streams):
            reason = _UNDECLARED_STREAM.format(stream)
            self._reject_buffered_chunks(self.stream_buffers.pop(stream), reason)
        for stream in streams:
            self.stream_buffers.setdefault(stream, ReorderBuffer())
        if message.words:
            self._phones.retain_all()
        else:
            self._reject_buffered_chunks(self.word_buffer, _UNDECLARED_WORDS)
        if self.end_message:
            self._add_end(self.end_message)
        for buffer in self._list_buffers():
            self._drain_buffer(buffer)

    def _add_end(self, message: End) -> None:
        if self.end_message not in (None, message):
            raise InvalidMessageError("the session already has an end message with other counts")
        self.end_message = message
        if self.open_message:
            chunk_counts = message.phone_chunks | (message.embedding_chunks or {})
            for stream, buffer in self.stream_buffers.items():
                buffer.set_expected_chunk_count(chunk_counts.get(stream, 0))
            word_chunk_count = message.word_chunks if self.open_message.words else 0
            self.word_buffer.set_expected_chunk_count(word_chunk_count)

    def _add_word_chunk(self, chunk: WordChunk, is_over_limit: bool) -> None:
        if self.open_message and not self.open_message.words:
            raise InvalidMessageError(_UNDECLARED_WORDS)
        for utterance in chunk.utterances:
            spans: list[Utterance | Word] = [utterance, *utterance.words]
            self._validate_times(min(span.start for span in spans), max(span.end for span in spans))
        self._buffer_chunk(self.word_buffer, chunk, is_over_limit)

    def _buffer_chunk(self, buffer: ReorderBuffer, chunk: Chunk, is_over_limit: bool) -> None:
        if buffer.is_duplicate(chunk):
            return
        # The slowest stream's next chunk advances the watermark, so it is accepted over the limit.
        if is_over_limit and not (
            self.open_message
            and buffer is not self.word_buffer
            and chunk.seq == buffer.next_seq
            and buffer.watermark_frame <= self.compute_watermark()
        ):
            raise InvalidMessageError(
                "too much input waits for earlier input: the limit is "
                f"{limits.MAX_BUFFERED_TOKENS_PER_SESSION} tokens per session and "
                f"{limits.MAX_BUFFERED_TOKENS_PER_PARTITION} per partition"
            )
        buffer.add_chunk(chunk)
        if self.open_message:
            self._drain_buffer(buffer)

    def _drain_buffer(self, buffer: ReorderBuffer) -> None:
        for chunk in buffer.pop_ready_chunks():
            if isinstance(chunk, WordChunk):
                buffer.mark_consumed(chunk)
                for utterance in chunk.utterances:
                    self.words.add_utterance(utterance)
            else:
                self._consume_stream_chunk(buffer, chunk, max(chunk.ends, default=0.0))

    def _consume_stream_chunk(
        self, buffer: ReorderBuffer, chunk: StreamChunk, last_end: float
    ) -> None:
        watermark, previous_watermark = floor_to_frame(chunk.until), buffer.watermark_frame
        if chunk.ends:
            end_frame = ceil_to_frame(last_end)
            if end_frame <= previous_watermark:
                reason = f"its {chunk.__struct_config__.tag} repeat or precede earlier ones"
                self._rejected.append(RejectedChunk(chunk, reason))
            elif end_frame > watermark:
                watermark = end_frame
        buffer.mark_consumed(chunk, watermark)
        if watermark <= previous_watermark:
            return
        assert self.open_message
        if isinstance(chunk, PhoneChunk) != (chunk.stream in self.open_message.streams):
            self._rejected.append(RejectedChunk(chunk, _WRONG_KIND.format(chunk.stream)))
            return
        try:
            self.speech.add_chunk(chunk, previous_watermark, watermark)
        except BadInput as error:
            self._rejected.append(RejectedChunk(chunk, str(error)))

    def _validate_times(self, earliest: float, latest: float) -> None:
        """Raise if a time is too far from the session's first valid time, which sets the range."""
        min_seconds, max_seconds = self._min_seconds, self._max_seconds
        if is_first := min_seconds > max_seconds:
            min_seconds = earliest - limits.MAX_CALL_SECONDS
            max_seconds = earliest + limits.MAX_CALL_SECONDS
        if earliest < min_seconds or latest > max_seconds:
            raise InvalidMessageError(
                f"a time is more than {limits.MAX_CALL_SECONDS} s from the call's start; "
                "times are in seconds"
            )
        if is_first:
            self._min_seconds, self._max_seconds = min_seconds, max_seconds
            self._phones.set_start_time(earliest)

    def _reject_buffered_chunks(self, buffer: ReorderBuffer, reason: str) -> None:
        self._rejected += [RejectedChunk(chunk, reason) for chunk in buffer.pop_all_chunks()]
