"""The embedding statistics of one call, and their comparison with templates."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from phonoprint.arrays import Float32Array, Float64Array, FloatArray
from phonoprint.data.embeddings import Embeddings
from phonoprint.data.phone_array import FRAMES_PER_SECOND
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.errors import BadInput
from phonoprint.speaker import evidence
from phonoprint.speaker.embedding.projection import Projection, normalize
from phonoprint.speaker.options import MIN_SPEECH_SECONDS

_RECENT_DECAY_SECONDS = 3.0  # of speech: the time constant of the recent score's weights
_MIN_SECONDS_FOR_RECENT_SCORE = 9.0
_DIGEST_COUNT = 64  # the latest vectors, against which exact repeats are detected
_MAX_OUTLIER_RATIO = 2  # outliers' speech over usable speech
_MIN_RESULTANT_LENGTH = 0.6


class PooledVectors(NamedTuple):
    """One stream's part of a batch of templates. A template that lacks it has 0 seconds."""

    vectors: Float32Array  # [template, dimension]
    seconds: Float64Array


@dataclass(frozen=True, eq=False)
class EmbeddingSpace:
    """The parameters that all accumulators of one model share."""

    projections: Mapping[str, Projection]  # by stream
    fingerprint: bytes  # identifies the model in serialized states and templates

    @cached_property
    def state_dtypes(self) -> list[np.dtype[np.void]]:
        """The layout of each stream's state. Frames are of speech."""
        return [
            np.dtype(
                [
                    ("total", "<f4", (projection.dimension,)),  # of whitened vectors times seconds
                    ("recent_total", "<f4", (projection.dimension,)),
                    ("recent_weight", "<f8"),
                    ("recent_squared_weight", "<f8"),  # of a second of speech
                    ("usable_frames", "<i8"),
                    ("outlier_frames", "<i8"),
                    ("last_end", "<f8"),
                    ("digest_count", "<u8"),
                    ("digests", "<u4", (_DIGEST_COUNT,)),
                ]
            )
            for projection in self.projections.values()
        ]


class StreamStatistics:
    """The sums of one stream. Vectors are added one by one, so chunking cannot affect rounding."""

    __slots__ = ("_projection", "_state")

    def __init__(self, projection: Projection, state: np.ndarray) -> None:
        self._projection, self._state = projection, state

    @property
    def is_mismatched(self) -> bool:
        outlier_frames = int(self._state["outlier_frames"])
        return outlier_frames > _MAX_OUTLIER_RATIO * int(self._state["usable_frames"])

    @property
    def seconds(self) -> float:
        """The speech that is scored."""
        return 0.0 if self.is_mismatched else int(self._state["usable_frames"]) / FRAMES_PER_SECOND

    @property
    def outlier_seconds(self) -> float:
        return int(self._state["outlier_frames"]) / FRAMES_PER_SECOND

    @property
    def outlier_fraction(self) -> float:
        frames = int(self._state["outlier_frames"])
        return frames / max(frames + int(self._state["usable_frames"]), 1)

    @property
    def total(self) -> Float32Array:
        """The sum of the whitened vectors, each times its seconds of speech."""
        return np.asarray(self._state["total"])

    def add_embeddings(self, embeddings: Embeddings) -> None:
        """Add the next vectors, apart from outliers, shared audio and exact repeats."""
        state, projection = self._state, self._projection
        frames = count_new_frames(embeddings, float(state["last_end"]))
        state["last_end"] = max(state["last_end"], embeddings.ends[-1])
        if embeddings.dimension != projection.dimension:
            state["outlier_frames"] += sum(frames)
            return
        columns = embeddings.vectors, embeddings.compute_digests(), frames
        for raw_vector, digest, frame_count in zip(*columns, strict=True):
            vector = normalize(raw_vector)
            if not frame_count or projection.is_shared(vector):
                continue
            if not vector.any() or projection.is_outlier(vector):
                state["outlier_frames"] += frame_count
            elif digest not in state["digests"]:
                state["digests"][state["digest_count"] % _DIGEST_COUNT] = digest
                state["digest_count"] += 1
                self._add_vector(projection.distribution.whiten(vector), frame_count)

    def compare(self, templates: PooledVectors) -> Float32Array:
        """Return the call's score against each template, in impostors' standard deviations."""
        return self._compare(templates, pool_vectors(self.total, self.seconds))

    def compare_recent(self, templates: PooledVectors) -> tuple[Float32Array, float]:
        """Return the scores of the latest speech, and its effective length in seconds."""
        weight = float(self._state["recent_weight"])
        scores = self._compare(templates, pool_vectors(self._state["recent_total"], weight))
        return scores, weight**2 / float(self._state["recent_squared_weight"])

    def to_bytes(self) -> bytes:
        return self._state.tobytes()

    def _compare(self, templates: PooledVectors, pooled: Float32Array) -> Float32Array:
        # Unlike a matrix product, `vecdot` rounds a row alike in batches of any size.
        return np.asarray(np.vecdot(templates.vectors, pooled) / self._projection.impostor_std)

    def _add_vector(self, vector: Float32Array, frame_count: int) -> None:
        state, seconds = self._state, frame_count / FRAMES_PER_SECOND
        decay = np.exp(-seconds / _RECENT_DECAY_SECONDS)
        state["usable_frames"] += frame_count
        state["total"] += seconds * vector
        state["recent_total"] = decay * state["recent_total"] + seconds * vector
        state["recent_weight"] = decay * state["recent_weight"] + seconds
        state["recent_squared_weight"] = decay**2 * state["recent_squared_weight"] + seconds


class EmbeddingAccumulator:
    """Implements `evidence.Accumulator` with sums, whose size is independent of length."""

    __slots__ = ("_fingerprint", "speech_seconds", "streams")

    def __init__(self, space: EmbeddingSpace, serialized: bytes | None = None) -> None:
        states = [np.zeros((), dtype) for dtype in space.state_dtypes]
        if serialized is not None:
            states = _restore_states(space, serialized)
        self._fingerprint = space.fingerprint
        self.streams = {
            name: StreamStatistics(projection, state)
            for (name, projection), state in zip(space.projections.items(), states, strict=True)
        }
        self.speech_seconds = max(stream.seconds for stream in self.streams.values())

    def add_window(self, window: SpeechWindow) -> None:
        """Add the vectors of the call's next interval. Unknown streams are ignored."""
        for name, embeddings in window.embeddings.items():
            if name in self.streams and embeddings:
                self.streams[name].add_embeddings(embeddings)
                self.speech_seconds = max(stream.seconds for stream in self.streams.values())

    def score_templates(
        self, templates: Mapping[str, PooledVectors], *, include_recent: bool
    ) -> evidence.EvidenceScores:
        """Return a row per template, over the streams that both it and the call have."""
        stream_count, row_count = len(self.streams), len(next(iter(templates.values())).seconds)
        table = np.zeros((row_count, evidence.FIRST_STREAM_SCORE + stream_count))
        scores = table[:, evidence.FIRST_STREAM_SCORE :]
        scores[:] = np.nan
        for index, (name, stream) in enumerate(self.streams.items()):
            if not stream.seconds:
                continue
            is_used, pooled = templates[name].seconds > 0, templates[name]
            scores[is_used, index] = stream.compare(pooled)[is_used]
            seconds_by_column = {
                evidence.TEST_SECONDS: stream.seconds * is_used,
                evidence.ENROLLMENT_SECONDS: pooled.seconds,
            }
            if include_recent and stream.seconds >= _MIN_SECONDS_FOR_RECENT_SCORE:
                recent_scores, recent_seconds = stream.compare_recent(pooled)
                table[:, evidence.RECENT_SCORE] += recent_scores
                seconds_by_column[evidence.RECENT_SECONDS] = recent_seconds * is_used
            for column, seconds in seconds_by_column.items():
                table[:, column] = np.maximum(table[:, column], seconds)
        used_counts = np.isfinite(scores).sum(axis=1)
        # With this divisor, impostors' scores vary no more on a subset of streams than on all.
        divisors = np.sqrt(np.maximum(used_counts, 1) * stream_count)
        scores /= divisors[:, None]
        table[:, evidence.RECENT_SCORE] /= divisors
        table[:, evidence.RAW_SCORE] = table[:, evidence.NORMALIZED_SCORE] = np.nansum(scores, 1)
        table[:, evidence.SCORE_SCALE] = 1
        table[:, evidence.COVERAGE] = used_counts / stream_count
        return evidence.EvidenceScores(table)

    def find_mismatched_streams(self) -> list[str]:
        """Return the streams whose vectors are mostly of another extractor, or not of speech."""
        return [
            name
            for name, stream in self.streams.items()
            if stream.is_mismatched and stream.outlier_seconds >= MIN_SPEECH_SECONDS
        ]

    def compute_drift(self) -> dict[str, float]:
        """Return the fraction of each stream's speech whose vectors are outliers."""
        return {
            name: stream.outlier_fraction
            for name, stream in self.streams.items()
            if stream.seconds + stream.outlier_seconds >= MIN_SPEECH_SECONDS
        }

    def to_bytes(self) -> bytes:
        """Serialize the fingerprint and each stream's sums."""
        return b"".join([self._fingerprint, *(s.to_bytes() for s in self.streams.values())])


def count_new_frames(embeddings: Embeddings, last_end: float = 0.0) -> list[int]:
    """Return each window's frames of speech, less the part that overlaps earlier windows."""
    frames = []
    columns = embeddings.starts, embeddings.ends, embeddings.speech_seconds
    for start, end, seconds in zip(*(column.tolist() for column in columns), strict=True):
        new_seconds, last_end = end - max(start, last_end), max(end, last_end)
        fraction = new_seconds / (end - start) if new_seconds > 0 else 0.0
        frames.append(round(seconds * fraction * FRAMES_PER_SECOND))
    return frames


def pool_vectors(total: FloatArray, weight: float) -> Float32Array:
    """Return the direction of a weighted sum of unit vectors, scaled up if they are dispersed.

    Dispersed vectors leave noise in their mean, which lowers its cosine with the same speaker.
    """
    resultant_length = float(np.linalg.norm(total)) / weight
    return normalize(total) / np.float32(max(resultant_length, _MIN_RESULTANT_LENGTH) ** 0.5)


def _restore_states(space: EmbeddingSpace, data: bytes) -> list[np.ndarray]:
    if not data.startswith(space.fingerprint):
        raise BadInput("this call was saved under another model")
    offset, states = len(space.fingerprint), []
    if len(data) != offset + sum(dtype.itemsize for dtype in space.state_dtypes):
        raise BadInput("the saved call is damaged: its embedding sums have the wrong length")
    for dtype in space.state_dtypes:
        states.append(np.frombuffer(data, dtype, 1, offset).reshape(()).copy())
        offset += dtype.itemsize
        if not all(np.isfinite(states[-1][name]).all() for name in dtype.names or ()):
            raise BadInput("the saved call is damaged: it contains values that are not finite")
    return states
