"""Orders the numbered chunks of one stream, and detects duplicates."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from phonoprint.schemas.codec import InvalidMessageError, encode_message
from phonoprint.workers.phone.chunks import Chunk, compute_chunk_digest, count_chunk_tokens

_CHUNK_DECODER = msgspec.msgpack.Decoder(Chunk)
_MAX_GAPS = 16


class SessionReusedError(InvalidMessageError):
    """A message contradicts an earlier message of its session."""

    def __init__(self) -> None:
        super().__init__("the session id belongs to another call")


class _ChunkDigest(NamedTuple):
    seq: int
    digest: int


class _Gap(NamedTuple):
    start_seq: int
    end_seq: int  # exclusive


class _Blockage(NamedTuple):
    seq: int
    since: float  # on the partition's clock


class ReorderBuffer(msgspec.Struct, array_like=True, gc=False):
    """The ordering state of one stream. It is stored by field position."""

    next_seq: int = 0
    buffered_chunks: dict[int, bytes] = {}  # by `seq`; encoded, which takes a fifth of the memory
    buffered_token_count: int = 0
    first_content: _ChunkDigest | None = None  # of the first chunk that is not empty
    gaps: list[_Gap] = []  # chunks that were skipped after a timeout
    expected_chunk_count: int | None = None  # known once the end message has arrived
    watermark_frame: int = 0  # the stream is complete up to this frame
    is_timed_out: bool = False  # the session does not wait for this stream
    is_incomplete: bool = False
    blockage: _Blockage | None = None  # the chunk that the session waits for

    @property
    def is_finished(self) -> bool:
        """Whether every chunk that the end message counts is consumed or skipped."""
        return self.expected_chunk_count is not None and self.next_seq >= self.expected_chunk_count

    @property
    def has_missing_chunk(self) -> bool:
        """Whether a later chunk or the end message shows that chunk `next_seq` exists."""
        return bool(self.buffered_chunks) or self.next_seq < (self.expected_chunk_count or 0)

    def set_expected_chunk_count(self, chunk_count: int) -> None:
        """Record this stream's count from the end message."""
        self.expected_chunk_count = chunk_count

    def is_duplicate(self, chunk: Chunk) -> bool:
        """Return whether `chunk` was received before.

        Raises `SessionReusedError` if it differs from an earlier chunk with the same `seq`, and
        `InvalidMessageError` if it was skipped.
        """
        if chunk.seq >= self.next_seq:
            buffered = self.buffered_chunks.get(chunk.seq)
            if buffered is not None and buffered != encode_message(chunk):
                raise SessionReusedError
            return buffered is not None
        if any(gap.start_seq <= chunk.seq < gap.end_seq for gap in self.gaps):
            raise InvalidMessageError(
                f"chunk {chunk.seq} arrived after the session stopped waiting for it"
            )
        first = self.first_content
        if first is None or chunk.seq <= first.seq:
            expected_digest = first.digest if first and chunk.seq == first.seq else None
            if compute_chunk_digest(chunk) != expected_digest:
                raise SessionReusedError
        return True

    def add_chunk(self, chunk: Chunk) -> None:
        """Buffer a chunk that is not a duplicate."""
        self.buffered_chunks[chunk.seq] = encode_message(chunk)
        self.buffered_token_count += count_chunk_tokens(chunk)

    def pop_ready_chunks(self) -> Iterator[Chunk]:
        """Yield the buffered chunks that are next in order. Call `mark_consumed` on each."""
        while self.next_seq in self.buffered_chunks:
            yield self._pop_chunk(self.next_seq)

    def pop_all_chunks(self) -> list[Chunk]:
        """Remove and return every buffered chunk, in order."""
        return [self._pop_chunk(seq) for seq in sorted(self.buffered_chunks)]

    def mark_consumed(self, chunk: Chunk, watermark_frame: int = 0) -> None:
        """Advance past `chunk`, which completes the stream up to `watermark_frame`."""
        self.next_seq += 1
        if watermark_frame > self.watermark_frame:
            self.watermark_frame = watermark_frame
        if self.first_content is None and (digest := compute_chunk_digest(chunk)) is not None:
            self.first_content = _ChunkDigest(chunk.seq, digest)

    def skip_gap(self) -> bool:
        """Skip the missing chunks from `next_seq` on, and return whether there were any."""
        resume_seq = min(self.buffered_chunks, default=self.expected_chunk_count or 0)
        if resume_seq <= self.next_seq:
            return False
        self.gaps.append(_Gap(self.next_seq, resume_seq))
        if len(self.gaps) > _MAX_GAPS:
            oldest, second_oldest = self.gaps[:2]
            self.gaps[:2] = [_Gap(oldest.start_seq, second_oldest.end_seq)]
        self.next_seq, self.is_incomplete = resume_seq, True
        return True

    def update_blockage(self, *, is_blocked: bool, now: float) -> None:
        """Record `now` when chunk `next_seq` first blocks the session; clear it if unblocked."""
        if not is_blocked:
            self.blockage = None
        elif self.blockage is None or self.blockage.seq != self.next_seq:
            self.blockage = _Blockage(self.next_seq, now)

    def has_timed_out(self, now: float, timeout_seconds: float) -> bool:
        """Return whether the same chunk has been missing for at least `timeout_seconds`."""
        return self.blockage is not None and now - self.blockage.since >= timeout_seconds

    def mark_timed_out(self) -> None:
        """Exclude this stream from the session's watermark until `clear_timeout`."""
        self.is_timed_out = self.is_incomplete = True

    def clear_timeout(self) -> None:
        """Include this stream in the session's watermark again."""
        self.is_timed_out = False

    def copy_duplicate_state(self) -> ReorderBuffer:
        """Return a buffer with only the fields that `is_duplicate` needs after the close."""
        return ReorderBuffer(
            next_seq=self.next_seq, first_content=self.first_content, gaps=self.gaps
        )

    def _pop_chunk(self, seq: int) -> Chunk:
        chunk: Chunk = _CHUNK_DECODER.decode(self.buffered_chunks.pop(seq))
        self.buffered_token_count -= count_chunk_tokens(chunk)
        return chunk
