"""The chunk types, and the two properties of a chunk that depend on its type: size and digest.

A stream chunk has the fields `stream`, `seq`, `starts`, `ends` and `until`. To add a type, extend
`StreamChunk` and `_CHUNK_TYPES`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple
from zlib import crc32

from phonoprint.schemas.codec import encode_message
from phonoprint.schemas.messages import EmbeddingChunk, PhoneChunk, Utterance, WordChunk

StreamChunk = PhoneChunk | EmbeddingChunk
Chunk = StreamChunk | WordChunk

_TOKENS_PER_CHUNK = 10  # the memory overhead of an empty chunk
_CHARACTERS_PER_TOKEN = 16
_VECTOR_VALUES_PER_TOKEN = 4


class _ChunkType(NamedTuple):
    count_tokens: Callable[[Any], int]
    get_content: Callable[[Any], object]  # what identifies the call; falsy for an empty chunk


_CHUNK_TYPES = {
    PhoneChunk: _ChunkType(
        count_tokens=lambda chunk: _count_text_tokens(chunk.labels) + len(chunk.speech or ()),
        get_content=lambda chunk: chunk.labels and (chunk.labels, chunk.starts),
    ),
    EmbeddingChunk: _ChunkType(
        count_tokens=lambda chunk: sum(count_vector_tokens(len(each)) for each in chunk.vectors),
        get_content=lambda chunk: chunk.vectors and (chunk.vectors, chunk.starts),
    ),
    WordChunk: _ChunkType(
        count_tokens=lambda chunk: sum(map(count_utterance_tokens, chunk.utterances)),
        get_content=lambda chunk: chunk.utterances,
    ),
}


def count_chunk_tokens(chunk: Chunk) -> int:
    """Return a chunk's size in tokens, the unit of the limits on buffered input."""
    return _TOKENS_PER_CHUNK + _CHUNK_TYPES[type(chunk)].count_tokens(chunk)


def count_utterance_tokens(utterance: Utterance) -> int:
    """Return an utterance's size in tokens."""
    return 1 + _count_text_tokens(
        [*(word.word for word in utterance.words), *utterance.alternatives]
    )


def count_vector_tokens(dimension: int) -> int:
    """Return the size in tokens of one embedding."""
    return 1 + dimension // _VECTOR_VALUES_PER_TOKEN


def compute_chunk_digest(chunk: Chunk) -> int | None:
    """Return the digest of a chunk's content, or None if the chunk is empty."""
    content = _CHUNK_TYPES[type(chunk)].get_content(chunk)
    return compute_digest(content) if content else None


def compute_digest(content: object) -> int:
    """Return the CRC-32 of the msgpack encoding of `content`. Digests are stored in rows."""
    return crc32(encode_message(content))


def _count_text_tokens(texts: list[str]) -> int:
    """Count a long text as several tokens, so that a token limit bounds memory."""
    return len(texts) + sum(map(len, texts)) // _CHARACTERS_PER_TOKEN
