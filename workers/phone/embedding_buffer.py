"""A session's speaker embeddings: those not yet scored, and the most recent scored ones."""

from collections.abc import Container, Mapping

import numpy as np

from phonoprint.data.embeddings import Embeddings, StoredEmbeddings
from phonoprint.schemas.messages import EmbeddingChunk
from phonoprint.workers.phone.chunks import count_vector_tokens
from phonoprint.workers.phone.rows import SavedEmbeddings

_RECENT_VECTORS_PER_STREAM = 64


class _Stream:
    __slots__ = ("read_count", "vectors")

    def __init__(self, vectors: Embeddings, read_count: int) -> None:
        self.vectors, self.read_count = vectors, read_count

    def append_vectors(self, vectors: Embeddings) -> None:
        self.vectors = Embeddings.concatenate([self.vectors, vectors])

    def mark_read(self, read_count: int) -> None:
        """Set `read_count`, and drop all but the most recent read vectors."""
        dropped_count = max(read_count - _RECENT_VECTORS_PER_STREAM, 0)
        self.vectors = self.vectors.select(slice(dropped_count, None))
        self.read_count = read_count - dropped_count


class EmbeddingBuffer:
    """All times and frames count from the origin of the session's phones.

    A stream that is not in `model_streams` is kept only for enrollment, and is never unread.
    """

    __slots__ = ("_model_streams", "_streams")

    def __init__(self, model_streams: Container[str], saved: Mapping[str, SavedEmbeddings]) -> None:
        self._model_streams = model_streams
        self._streams = {
            name: _Stream(stream.vectors.to_embeddings(), stream.read_count)
            for name, stream in saved.items()
        }

    def save_state(self) -> dict[str, SavedEmbeddings]:
        """Return the state to store."""
        return {
            name: SavedEmbeddings(StoredEmbeddings.from_embeddings(each.vectors), each.read_count)
            for name, each in self._streams.items()
        }

    def count_unread_tokens(self) -> int:
        """Return the size of the vectors that `pop_embeddings` has yet to return."""
        return sum(
            (len(stream.vectors) - stream.read_count)
            * count_vector_tokens(stream.vectors.dimension)
            for stream in self._streams.values()
        )

    def add_chunk(self, chunk: EmbeddingChunk, watermark_frame: int, origin_frame: int) -> None:
        """Append the next chunk of a stream that was complete up to `watermark_frame`.

        A vector that does not end after the previous one is a duplicate, and is dropped. Raises
        `BadInput` if the dimension differs from that of the stream's earlier vectors.
        """
        if not chunk.vectors:
            return
        added = Embeddings.from_columns(
            chunk.vectors, chunk.starts, chunk.ends, chunk.speech_seconds
        )
        end_frames = np.maximum(added.end_frames, watermark_frame)
        added = added.select(np.diff(end_frames, prepend=watermark_frame) > 0)
        added = added.subtract_origin(origin_frame)
        if stream := self._streams.get(chunk.stream):
            stream.append_vectors(added)
        else:
            stream = self._streams[chunk.stream] = _Stream(added, read_count=0)
        if chunk.stream not in self._model_streams:
            stream.mark_read(len(stream.vectors))

    def pop_embeddings(self, end_frame: int) -> dict[str, Embeddings]:
        """Return the vectors that end by `end_frame` and that no earlier call returned."""
        window = {}
        for name, stream in self._streams.items():
            unread = stream.vectors.select(slice(stream.read_count, None))
            if count := int((unread.end_frames <= end_frame).sum()):
                window[name] = unread.select(slice(count))
                stream.mark_read(stream.read_count + count)
        return window

    def list_next_end_frames(self) -> list[int]:
        """Return the end of the first unread vector of each stream that has one."""
        return [
            int(stream.vectors.end_frames[stream.read_count])
            for stream in self._streams.values()
            if stream.read_count < len(stream.vectors)
        ]

    def select_scored(self) -> dict[str, Embeddings]:
        """Return the last vectors that `pop_embeddings` returned, for any chunking."""
        return {
            name: stream.vectors.select(slice(stream.read_count))
            for name, stream in self._streams.items()
            if name in self._model_streams
        }

    def select_all(self) -> dict[str, Embeddings]:
        """Return the recent and unread vectors of every stream."""
        return {name: stream.vectors for name, stream in self._streams.items()}
