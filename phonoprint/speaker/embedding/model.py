"""The evidence model for speaker embeddings."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import numpy as np

from phonoprint.arrays import Float32Array, Float64Array, Int64Array
from phonoprint.data.embeddings import Embeddings
from phonoprint.data.phone_array import FRAMES_PER_SECOND
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.errors import BadInput, EnrolmentRefused
from phonoprint.speaker.decision import Calibration
from phonoprint.speaker.embedding.accumulator import (
    EmbeddingAccumulator,
    EmbeddingSpace,
    PooledVectors,
    count_new_frames,
    pool_vectors,
)
from phonoprint.speaker.embedding.clustering import has_two_clusters
from phonoprint.speaker.embedding.projection import Projection, TrainingVectors, normalize
from phonoprint.speaker.evidence import TrainingCall
from phonoprint.speaker.options import MIN_ENROLLMENT_SECONDS, validate_speech_seconds

_FORMAT = 1  # of templates and accumulator states; part of the fingerprint
_DIGESTS_PART = "embedding_digests"
_MAX_VECTORS_PER_CALL = 40  # in training


class _Header(msgspec.Struct):
    embedding_streams: list[str]


@dataclass(frozen=True, eq=False, repr=False)
class EmbeddingTemplate:
    """A speaker's pooled vector in each stream, as a batch of one."""

    fingerprint: bytes
    streams: Mapping[str, PooledVectors]

    @property
    def seconds(self) -> float:
        return max(float(stream.seconds[0]) for stream in self.streams.values())

    def to_bytes(self) -> bytes:
        arrays = (array for stream in self.streams.values() for array in stream)
        return b"".join([self.fingerprint, *(array.tobytes() for array in arrays)])


class EmbeddingModel:
    """Implements `evidence.EvidenceModel`. `digests` identify the training calls."""

    def __init__(self, projections: Mapping[str, Projection], digests: Int64Array) -> None:
        self.stream_names = list(projections)
        self._projections, self._digests = projections, digests
        digest = hashlib.sha256(msgspec.json.encode([_FORMAT, self.stream_names]))
        for array in self.to_parts().values():
            digest.update(array.tobytes())
        self._space = EmbeddingSpace(projections, digest.digest()[:16])

    @classmethod
    def fit(cls, calls: Sequence[TrainingCall], dimensions: Mapping[str, int]) -> Self:
        """Fit the streams of `dimensions`, each of which three or more speakers must have."""
        speakers = np.unique_inverse([call.speaker for call in calls]).inverse_indices
        projections, digests = {}, set[int]()
        for stream, dimension in dimensions.items():
            parts = [
                (_subsample(embeddings), speaker)
                for call, speaker in zip(calls, speakers, strict=True)
                for embeddings in _select_stream([call.window], stream, dimension)
            ]
            joined = Embeddings.concatenate([embeddings for embeddings, _ in parts])
            owners = np.hstack([np.full(len(embeddings), speaker) for embeddings, speaker in parts])
            seconds = joined.speech_seconds + 1e-3
            data = TrainingVectors(normalize(joined.vectors), seconds, owners)
            projections[stream] = Projection.fit(data)
            digests.update(embeddings.compute_digests()[-1] for embeddings, _ in parts)
        return cls(projections, np.array(sorted(digests), np.int64))

    @classmethod
    def from_parts(cls, parts: Mapping[str, Any]) -> Self:
        """Load the model from the speaker component's header and arrays."""
        projections = {}
        header = msgspec.json.decode(parts["header"], type=_Header)
        for index, stream in enumerate(header.embedding_streams):
            prefix = _format_part_prefix(index)
            arrays = {
                key.removeprefix(prefix): parts[key] for key in parts if key.startswith(prefix)
            }
            projections[stream] = Projection.from_arrays(arrays)
        return cls(projections, parts[_DIGESTS_PART])

    def get_header_fields(self) -> Mapping[str, object]:
        return msgspec.structs.asdict(_Header(self.stream_names))

    def to_parts(self) -> Mapping[str, Any]:
        return {_DIGESTS_PART: self._digests} | {
            _format_part_prefix(index) + name: array
            for index, projection in enumerate(self._projections.values())
            for name, array in projection.to_arrays().items()
        }

    def create_accumulator(self, state: bytes | None = None) -> EmbeddingAccumulator:
        return EmbeddingAccumulator(self._space, state)

    def accumulate(self, call: SpeechWindow) -> EmbeddingAccumulator:
        """Return a new accumulator that contains the whole of `call`."""
        accumulator = self.create_accumulator()
        accumulator.add_window(call)
        return accumulator

    def enroll_speaker(self, calls: Mapping[str, SpeechWindow], person: str) -> EmbeddingTemplate:
        accumulators = list(map(self.accumulate, calls.values()))
        template = self.create_template(accumulators)
        try:
            validate_speech_seconds(template.seconds)
        except EnrolmentRefused:
            if streams := sorted({s for a in accumulators for s in a.find_mismatched_streams()}):
                message = (
                    f"the vectors of {', '.join(streams)} are not of speech, or not from the "
                    "extractor that the model was fitted to"
                )
                raise EnrolmentRefused("phone_set_mismatch", message) from None
            raise
        return template

    def create_template(self, accumulators: Sequence[EmbeddingAccumulator]) -> EmbeddingTemplate:
        streams = {}
        for name, projection in self._projections.items():
            usable = [call.streams[name] for call in accumulators if call.streams[name].seconds]
            seconds = sum(stream.seconds for stream in usable)
            vector = np.zeros(projection.dimension, np.float32)
            if usable:
                vector = pool_vectors(np.sum([stream.total for stream in usable], axis=0), seconds)
            streams[name] = PooledVectors(vector[None], np.array([seconds], float))
        return EmbeddingTemplate(self._space.fingerprint, streams)

    def load_template(self, data: bytes) -> EmbeddingTemplate:
        offset, streams = len(self._space.fingerprint), {}
        self._validate_fingerprint(data[:offset])
        layouts = {
            name: np.dtype([("vector", "<f4", (projection.dimension,)), ("seconds", "<f8")])
            for name, projection in self._projections.items()
        }
        if len(data) != offset + sum(layout.itemsize for layout in layouts.values()):
            raise BadInput("the voiceprint is damaged: it has the wrong length")
        for name, layout in layouts.items():
            record = np.frombuffer(data, layout, 1, offset)
            streams[name] = PooledVectors(record["vector"].copy(), record["seconds"].copy())
            offset += layout.itemsize
            if not all(np.isfinite(array).all() for array in streams[name]):
                raise BadInput("the voiceprint is damaged: it contains values that are not finite")
        return EmbeddingTemplate(self._space.fingerprint, streams)

    def stack_templates(self, templates: Sequence[EmbeddingTemplate]) -> dict[str, PooledVectors]:
        for template in templates:
            self._validate_fingerprint(template.fingerprint)
        batch = {}
        for name, projection in self._projections.items():
            streams = [template.streams[name] for template in templates]
            vectors = np.array([stream.vectors for stream in streams], np.float32)
            seconds = np.array([stream.seconds for stream in streams], float).ravel()
            batch[name] = PooledVectors(vectors.reshape(-1, projection.dimension), seconds)
        return batch

    def is_in_background(self, calls: Sequence[SpeechWindow]) -> bool:
        streams = (embeddings for call in calls for embeddings in call.embeddings.values())
        digests = [digest for embeddings in streams for digest in embeddings.compute_digests()]
        return bool(np.isin(digests, self._digests).any())

    def compute_feature_deviations(self, calls: Sequence[SpeechWindow]) -> dict[str, float]:
        deviations = {}
        for name, projection in self._projections.items():
            if len(vectors := self._collect_unique_vectors(calls, name)):
                deviations[f"vectors of {name}"] = projection.compute_speaker_deviation(vectors)
        return deviations

    def remove_shared_vectors(self, window: SpeechWindow) -> SpeechWindow:
        """Return `window` without the vectors of audio that many speakers' calls contain."""
        streams = dict(window.embeddings)
        for name, projection in self._projections.items():
            for embeddings in _select_stream([window], name, projection.dimension):
                is_shared = projection.is_shared(normalize(embeddings.vectors))
                streams[name] = embeddings.select(~is_shared)
        return window._replace(embeddings=streams)

    def has_several_voices(
        self, calls: Sequence[SpeechWindow], calibration: Calibration
    ) -> bool | None:
        """Test the first stream with enough speech, or return None if there is none.

        `calls` must be free of shared and duplicated audio.
        """
        for name, projection in self._projections.items():
            if not (parts := _select_stream(calls, name, projection.dimension)):
                continue
            vectors = normalize(np.vstack([part.vectors for part in parts]))
            seconds = np.hstack([count_new_frames(part) for part in parts]) / FRAMES_PER_SECOND
            is_usable = ~projection.is_outlier(vectors) & (seconds > 0)
            if seconds[is_usable].sum() >= MIN_ENROLLMENT_SECONDS:
                whitened = projection.distribution.whiten(vectors[is_usable])
                return has_two_clusters(whitened, seconds[is_usable], projection, calibration)
        return None

    def compute_similarities(self, speakers: Sequence[Sequence[SpeechWindow]]) -> Float64Array:
        """Return the cosine of each pair of speakers' calls, or NaN where one has no vectors.

        The vectors are not whitened, since that would attenuate the difference between sexes.
        """
        similarities = []
        for name, projection in self._projections.items():
            means = np.full((len(speakers), projection.dimension), np.nan)
            for mean, calls in zip(means, speakers, strict=True):
                vectors = self._collect_unique_vectors(calls, name)
                if len(vectors := vectors[~projection.is_outlier(vectors)]):
                    mean[:] = normalize(vectors.mean(axis=0) - projection.distribution.mean)
            similarities.append(means @ means.T)
        return np.asarray(np.ma.masked_invalid(similarities).mean(axis=0).filled(np.nan))

    def _collect_unique_vectors(self, calls: Sequence[SpeechWindow], stream: str) -> Float32Array:
        """Return the unit vectors of `stream` in `calls`, apart from shared audio."""
        projection = self._projections[stream]
        parts = [part.vectors for part in _select_stream(calls, stream, projection.dimension)]
        vectors = normalize(np.vstack([np.empty((0, projection.dimension)), *parts]))
        return vectors[~projection.is_shared(vectors)]

    def _validate_fingerprint(self, fingerprint: bytes) -> None:
        if fingerprint != self._space.fingerprint:
            raise BadInput("the voiceprint was made by another model")


def find_stream_dimensions(calls: Sequence[TrainingCall], min_speakers: int) -> dict[str, int]:
    """Return the most common dimension of each stream that `min_speakers` speakers have."""
    occurrences = {
        (stream, embeddings.dimension, call.speaker)
        for call in calls
        for stream, embeddings in call.window.embeddings.items()
        if embeddings
    }
    counts = Counter((stream, dimension) for stream, dimension, _ in occurrences)
    ascending = sorted(counts, key=lambda key: (key[0], counts[key], key[1]))
    return dict(key for key in ascending if counts[key] >= min_speakers)


def compute_embedding_seconds(window: SpeechWindow) -> float:
    """Return the seconds of speech in the longest embedding stream, without a model."""
    frames = (sum(count_new_frames(embeddings)) for embeddings in window.embeddings.values())
    return max(frames, default=0) / FRAMES_PER_SECOND


def _select_stream(calls: Iterable[SpeechWindow], stream: str, dimension: int) -> list[Embeddings]:
    """Return the vectors of `stream` in each call that has them in this `dimension`."""
    parts = (call.embeddings.get(stream) for call in calls)
    return [part for part in parts if part and part.dimension == dimension]


def _subsample(embeddings: Embeddings) -> Embeddings:
    return embeddings.select(slice(None, None, 1 + (len(embeddings) - 1) // _MAX_VECTORS_PER_CALL))


def _format_part_prefix(stream_index: int) -> str:
    return f"embedding{stream_index}_"
