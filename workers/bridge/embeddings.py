"""Reads speaker embeddings from external messages, and deduplicates and numbers one stream."""

from collections.abc import Sequence
from zlib import crc32

import msgspec

from phonoprint.formats.clock import compute_span
from phonoprint.formats.segments import EmbeddingWindow, Segment
from phonoprint.schemas import limits
from phonoprint.schemas.codec import InvalidMessageError
from phonoprint.schemas.messages import EmbeddingChunk
from phonoprint.schemas.vectors import validate_embeddings
from phonoprint.workers.bridge.config import InputConfig
from phonoprint.workers.bridge.deduplication import (
    JOIN_TOLERANCE_SECONDS,
    MAX_REVISION_SECONDS,
    OtherCallError,
    StreamDeduplicator,
)
from phonoprint.workers.bridge.selectors import Envelope, compile_selector, get_nested_value

_INITIAL_CHECKSUMS, _MAX_CHECKSUMS = 16, 64
_MAX_VECTOR_LATENCY_SECONDS = 5.0  # behind the call's phones
_MIN_ADVANCE_SECONDS = 1.0


class VectorReader:
    """Reads the vectors of one input: from its `vector` field, or else from its format."""

    def __init__(self, config: InputConfig) -> None:
        self._config = config
        self._path = config.vector.partition(":")[2].split(".") if config.vector else []
        selectors = filter(None, (config.vector_start, config.vector_end, config.vector_speech))
        self._selectors = {selector: compile_selector(selector) for selector in selectors}

    def read_windows(
        self, envelope: Envelope, segments: Sequence[Segment]
    ) -> list[EmbeddingWindow]:
        """Return the valid vectors of a message, or raise `InvalidMessageError`."""
        if not self._path:
            windows = [segment.embedding for segment in segments if segment.embedding]
        elif (value := get_nested_value(envelope.document, self._path)) is None:
            return []
        else:
            windows = self._create_windows(value, envelope, segments)
        for window in windows:
            times = (window.start, window.end, window.speech_seconds or 0.0)
            try:
                validate_embeddings([window.vector], [window.start], [window.end], None)
            except ValueError as error:
                raise InvalidMessageError(str(error)) from None
            if not all(0 <= time <= limits.MAX_TIME_SECONDS for time in times):
                raise InvalidMessageError(f"the vector's times are out of range: {times}")
        return windows

    def _create_windows(
        self, value: object, envelope: Envelope, segments: Sequence[Segment]
    ) -> list[EmbeddingWindow]:
        config = self._config
        try:
            vector = msgspec.convert(value, list[float])
        except msgspec.ValidationError:
            raise InvalidMessageError(f"{config.vector} is not a list of numbers") from None
        if config.vector_start and config.vector_end:
            start = self._read_seconds(config.vector_start, envelope)
            end = self._read_seconds(config.vector_end, envelope)
        elif words := [w for part in segments for item in part.utterances for w in item.words]:
            start, end = msgspec.structs.astuple(compute_span(words))
        else:
            return []  # the vector of an interim or empty result
        speech = (
            self._read_seconds(config.vector_speech, envelope) if config.vector_speech else None
        )
        return [EmbeddingWindow(start, end, vector, speech)]

    def _read_seconds(self, selector: str, envelope: Envelope) -> float:
        try:
            value = float(self._selectors[selector](envelope) or "")
        except ValueError:
            raise InvalidMessageError(f"{selector} is missing or not a time") from None
        return value / 1000 if self._config.vector_unit == "ms" else value


class _VectorChecksum(msgspec.Struct, array_like=True, gc=False):
    """The end time of one sent vector, and the CRC-32 of its values."""

    end: float
    crc: int


class EmbeddingDeduplicator(StreamDeduplicator, array_like=True, gc=False):
    """One embedding stream. It is stored by position: only append fields."""

    sent_until: float = 0.0
    checksums: list[_VectorChecksum] = msgspec.field(default_factory=list)  # first and latest
    evicted_until: float = 0.0  # the end of the last vector whose checksum was evicted

    def is_contiguous(self, window: EmbeddingWindow) -> bool:
        """Return whether `window` starts where the sent vectors end."""
        return abs(window.start - self.sent_until) <= JOIN_TOLERANCE_SECONDS

    def is_new(self, window: EmbeddingWindow) -> bool:
        """Return whether `window` ends after the sent vectors, or False if it is one of them.

        Raise `InvalidMessageError` for an earlier vector that was not sent, and `OtherCallError`
        if it conflicts with a sent one or is too early to have been reordered.
        """
        if window.end > self.sent_until:
            return True
        if _compute_checksum(window) in self.checksums:
            return False
        initial = self.checksums[:_INITIAL_CHECKSUMS]
        if initial and initial[-1].end < window.end <= self.evicted_until:
            return False
        latest_end = self.checksums[-1].end if self.checksums else 0.0
        is_conflict = any(checksum.end == window.end for checksum in self.checksums)
        if is_conflict or latest_end - window.end > MAX_REVISION_SECONDS:
            raise OtherCallError("vectors")
        raise InvalidMessageError("the vector arrived after later speech (reorder_seconds)")

    def create_chunk(self, session_id: str, stream: str, window: EmbeddingWindow) -> EmbeddingChunk:
        """Return `window` as the stream's next chunk, and record it as sent."""
        self.checksums.append(_compute_checksum(window))
        if len(self.checksums) > _MAX_CHECKSUMS:
            self.evicted_until = self.checksums.pop(_INITIAL_CHECKSUMS).end
        return msgspec.structs.replace(
            self._create_empty_chunk(session_id, stream, window.end),
            vectors=[window.vector],
            starts=[window.start],
            ends=[window.end],
            speech_seconds=None if window.speech_seconds is None else [window.speech_seconds],
        )

    def advance_watermark(
        self, session_id: str, stream: str, phone_seconds: float
    ) -> EmbeddingChunk | None:
        """Return an empty chunk if the phones, sent up to `phone_seconds`, wait for this stream."""
        until = round(phone_seconds - _MAX_VECTOR_LATENCY_SECONDS, 7)
        if self.buffer or until - self.sent_until < _MIN_ADVANCE_SECONDS:
            return None
        return self._create_empty_chunk(session_id, stream, until)

    def compact_state(self) -> None:
        if len(self.checksums) > _INITIAL_CHECKSUMS:
            self.evicted_until = self.checksums[-1].end
            del self.checksums[_INITIAL_CHECKSUMS:]

    def _create_empty_chunk(self, session_id: str, stream: str, until: float) -> EmbeddingChunk:
        seq, self.chunk_count, self.sent_until = self.chunk_count, self.chunk_count + 1, until
        return EmbeddingChunk(
            session=session_id, stream=stream, seq=seq, vectors=[], starts=[], ends=[], until=until
        )


def _compute_checksum(window: EmbeddingWindow) -> _VectorChecksum:
    return _VectorChecksum(window.end, crc32(msgspec.msgpack.encode(window.vector)))
