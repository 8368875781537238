"""Speaker embeddings in memory, and their stored form."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import msgspec
import numpy as np

from phonoprint.arrays import BoolArray, Float32Array, Float64Array, Int64Array, IntArray
from phonoprint.errors import BadInput
from phonoprint.schemas import limits
from phonoprint.schemas.vectors import validate_embeddings
lazy from phonoprint.data.phone_array import FRAMES_PER_SECOND, ceil_to_frame


@dataclass(frozen=True, eq=False, repr=False)
class Embeddings:
    """One extractor's vectors for one call, in order of `ends`. Times are in seconds."""

    starts: Float64Array
    ends: Float64Array
    speech_seconds: Float64Array  # in each window; at most its duration
    vectors: Float32Array  # [window, dimension]

    @classmethod
    def from_columns(
        cls,
        vectors: Sequence[Sequence[float]],
        starts: Sequence[float],
        ends: Sequence[float],
        speech_seconds: Sequence[float] | None = None,
    ) -> Self:
        """Validate the columns and sort them by end. Raises `BadInput` if they are invalid.

        `speech_seconds` defaults to each window's duration, and is clipped to it.
        """
        try:
            validate_embeddings(vectors, starts, ends, speech_seconds)
            start_array, end_array = np.array(starts, float), np.array(ends, float)
            durations = end_array - start_array
            seconds = durations if speech_seconds is None else np.array(speech_seconds, float)
            _validate_seconds(start_array, end_array, seconds)
        except ValueError as error:
            raise BadInput(str(error)) from None
        matrix = np.array(vectors, np.float32) if len(vectors) else np.empty((0, 0), np.float32)
        embeddings = cls(start_array, end_array, np.minimum(seconds, durations), matrix)
        return embeddings.select(np.argsort(end_array, kind="stable"))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join one or more consecutive parts. Raises `BadInput` if they differ in dimension."""
        parts = [part for part in parts if len(part)] or parts[:1]
        if len(dimensions := sorted({part.dimension for part in parts})) > 1:
            raise BadInput(f"the vectors of one stream differ in dimension: {dimensions}")
        return cls(
            starts=np.concatenate([part.starts for part in parts]),
            ends=np.concatenate([part.ends for part in parts]),
            speech_seconds=np.concatenate([part.speech_seconds for part in parts]),
            vectors=np.concatenate([part.vectors for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.ends)

    @property
    def dimension(self) -> int:
        return int(self.vectors.shape[1])

    @property
    def end_frames(self) -> Int64Array:
        """The first frame boundary at or after each end, which decides its scoring interval."""
        return np.array([ceil_to_frame(end) for end in self.ends.tolist()], np.int64)

    def compute_digests(self) -> list[int]:
        """Return a 32-bit digest of each vector, to detect exact repeats."""
        return [zlib.crc32(vector.tobytes()) for vector in self.vectors]

    def select(self, rows: BoolArray | IntArray | slice) -> Self:
        """Return the windows at a mask, indices or slice."""
        return type(self)(
            self.starts[rows], self.ends[rows], self.speech_seconds[rows], self.vectors[rows]
        )

    def subtract_origin(self, origin_frame: int) -> Self:
        """Return the windows timed from `origin_frame`, as phone records are."""
        origin = origin_frame / FRAMES_PER_SECOND
        return replace(self, starts=self.starts - origin, ends=self.ends - origin)


class StoredEmbeddings(msgspec.Struct):
    """`Embeddings` as little-endian columns, for MessagePack."""

    dimension: int
    starts: bytes
    ends: bytes
    speech_seconds: bytes
    vectors: bytes

    @classmethod
    def from_embeddings(cls, embeddings: Embeddings) -> Self:
        return cls(
            dimension=embeddings.dimension,
            starts=embeddings.starts.astype("<f8").tobytes(),
            ends=embeddings.ends.astype("<f8").tobytes(),
            speech_seconds=embeddings.speech_seconds.astype("<f8").tobytes(),
            vectors=embeddings.vectors.astype("<f4").tobytes(),
        )

    def to_embeddings(self) -> Embeddings:
        """Invert `from_embeddings`. Raises `ValueError` if the columns are damaged."""
        columns = self.starts, self.ends, self.speech_seconds
        starts, ends, seconds = np.array([np.frombuffer(column, "<f8") for column in columns])
        vectors = np.frombuffer(self.vectors, "<f4").reshape(len(ends), self.dimension)
        _validate_seconds(starts, ends, seconds)
        if not np.isfinite(vectors).all():
            raise ValueError("a vector is NaN or infinite")
        return Embeddings(starts, ends, seconds, vectors)


def _validate_seconds(*columns: Float64Array) -> None:
    if not all(((column >= 0) & (column <= limits.MAX_TIME_SECONDS)).all() for column in columns):
        raise ValueError(f"an embedding's time is not from 0 to {limits.MAX_TIME_SECONDS:g} s")
