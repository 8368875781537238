"""Validation of speaker embeddings, shared by messages and files."""

import math
from collections.abc import Sequence
from operator import lt

from phonoprint.schemas import limits

MAX_VECTOR_NORM = 1e12  # its square fits in a 32-bit float


def validate_vectors(vectors: Sequence[Sequence[float]]) -> None:
    """Raise `ValueError` unless `vectors` are finite, not constant, and of one dimension.

    >>> validate_vectors([[0.5, -1.0], [0.0, 0.0]])
    Traceback (most recent call last):
    ValueError: a vector is zero or constant
    """
    for vector in vectors:
        if len(vector) != len(vectors[0]):
            raise ValueError(f"vectors differ in dimension: {len(vectors[0])} and {len(vector)}")
        if not 2 <= len(vector) <= limits.MAX_EMBEDDING_DIMENSION:
            raise ValueError(
                f"a vector has dimension {len(vector)}; "
                f"it must be from 2 to {limits.MAX_EMBEDDING_DIMENSION}"
            )
        if not math.hypot(*vector) <= MAX_VECTOR_NORM:
            raise ValueError(f"a vector is NaN, infinite or has a norm over {MAX_VECTOR_NORM:g}")
        if min(vector) == max(vector):
            raise ValueError("a vector is zero or constant")


def validate_embeddings(
    vectors: Sequence[Sequence[float]],
    starts: Sequence[float],
    ends: Sequence[float],
    speech_seconds: Sequence[float] | None,
) -> None:
    """Raise `ValueError` unless the columns have equal lengths, valid windows and valid vectors."""
    if len(vectors) != len(starts) or len(vectors) != len(ends):
        raise ValueError("vectors, starts and ends differ in length")
    if speech_seconds is not None and len(vectors) != len(speech_seconds):
        raise ValueError("vectors and speech_seconds differ in length")
    if any(map(lt, ends, starts, strict=True)):
        raise ValueError("an embedding window ends before it starts")
    validate_vectors(vectors)
