"""The parameters of one embedding stream: its whitening, and which vectors it can score."""

from typing import Any, NamedTuple, Self

import numpy as np
lazy from scipy.linalg import eigh

from phonoprint.arrays import BoolArray, Float32Array, FloatArray, IntArray

_MAX_COMPONENTS = 256  # whitening barely changes the others
# Added to each eigenvalue, in multiples of their mean. Whitening fitted to twenty speakers
# generalizes only if it is light.
_WHITENING_RIDGE, _DISTANCE_RIDGE = 3.0, 0.1
_FOLD_COUNT = 3
_MAX_DEVIATIONS = np.array([3.0, 4.0])  # of the two statistics of `compute_statistics`
_MAD_TO_STD = 1.4826
_MIN_STD = 0.02
_MAX_COMPARED_VECTORS, _MAX_SHARED_VECTORS = 3000, 64
_MIN_SHARED_COSINE, _MAX_SHARED_COSINE, _MIN_SHARED_DEVIATIONS = 0.8, 0.999, 5.0
_MIN_SHARED_SPEAKERS, _MIN_SHARED_FRACTION = 4, 0.2
_EPSILON = 1e-12


class TrainingVectors(NamedTuple):
    """Arrays with one entry per vector."""

    vectors: Float32Array  # of unit length
    seconds: FloatArray
    speakers: IntArray

    def select(self, rows: BoolArray | slice) -> TrainingVectors:
        return TrainingVectors(self.vectors[rows], self.seconds[rows], self.speakers[rows])


class Distribution(NamedTuple):
    """The mean and principal components of unit vectors of speech."""

    mean: Float32Array
    components: Float32Array  # [component, dimension]
    variances: Float32Array  # by component
    mean_variance: Float32Array  # a scalar, over all dimensions

    @classmethod
    def fit(cls, data: TrainingVectors) -> Self:
        """Fit the distribution, with an equal weight for each speaker."""
        weights = data.seconds / np.bincount(data.speakers, data.seconds)[data.speakers]
        weights = (weights / weights.sum()).astype(np.float32)
        mean = np.asarray(weights @ data.vectors, np.float32)
        centered, dimension = data.vectors - mean, len(mean)
        covariance = (centered.T * weights) @ centered
        indices = max(dimension - _MAX_COMPONENTS, 0), dimension - 1
        variances, components = eigh(covariance, subset_by_index=indices)
        mean_variance = np.array(np.trace(covariance) / dimension + _EPSILON, np.float32)
        return cls(mean, np.ascontiguousarray(components.T), variances.clip(0), mean_variance)

    def whiten(self, vectors: Float32Array) -> Float32Array:
        """Center unit `vectors`, attenuate their strongest components, and normalize them."""
        centered = vectors - self.mean
        gains = (1 + self.variances / (_WHITENING_RIDGE * self.mean_variance)) ** -0.5
        return normalize(centered + (centered @ self.components.T * (gains - 1)) @ self.components)

    def compute_statistics(self, vectors: Float32Array) -> FloatArray:
        """Return two measures of how unlike speech each unit vector is, in the last axis.

        They are the negated cosine with the mean, and the log squared Mahalanobis distance.
        """
        centered, ridge = vectors - self.mean, _DISTANCE_RIDGE * self.mean_variance
        explained = (centered @ self.components.T) ** 2 @ (
            self.variances / (self.variances + ridge)
        )
        distances = np.maximum((centered**2).sum(axis=-1) - explained, _EPSILON)
        return np.stack([-vectors @ normalize(self.mean), np.log(distances / ridge)], axis=-1)


class Projection(NamedTuple):
    """Maps a stream's vectors to the scoring space, and detects those that are not evidence."""

    distribution: Distribution
    # Of `Distribution.compute_statistics` on held-out speakers.
    medians: FloatArray
    vector_stds: FloatArray
    speaker_stds: FloatArray
    impostor_std: FloatArray  # a scalar: of the cosine of two speakers' whitened vectors
    shared_vectors: Float32Array  # of audio that many speakers' calls contain
    min_shared_cosine: FloatArray  # a scalar

    @classmethod
    def fit(cls, data: TrainingVectors) -> Self:
        """Fit the parameters to the vectors of three or more speakers."""
        shared_vectors, min_shared_cosine = _find_shared_vectors(data)
        is_unique = ~_is_near(data.vectors, shared_vectors, min_shared_cosine)
        if len(np.unique(data.speakers[is_unique])) >= _FOLD_COUNT:
            data = data.select(is_unique)
        speakers = np.unique_inverse(data.speakers).inverse_indices
        statistics = np.empty((len(speakers), 2))
        for fold in range(_FOLD_COUNT):
            is_held_out = speakers % _FOLD_COUNT == fold
            distribution = Distribution.fit(data.select(~is_held_out))
            statistics[is_held_out] = distribution.compute_statistics(data.vectors[is_held_out])
        means = [statistics[speakers == index].mean(axis=0) for index in range(speakers.max() + 1)]
        distribution, sample = Distribution.fit(data), _take_sample(data)
        cosines = _compare_speakers(distribution.whiten(sample.vectors), sample.speakers)
        return cls(
            distribution=distribution,
            medians=np.median(statistics, axis=0),
            vector_stds=_compute_robust_std(statistics),
            speaker_stds=np.std(means, axis=0).clip(_MIN_STD),
            impostor_std=_compute_robust_std(cosines),
            shared_vectors=shared_vectors,
            min_shared_cosine=np.array(min_shared_cosine),
        )

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any]) -> Self:
        """Invert `to_arrays`. Raises `KeyError` if an array is missing."""
        distribution = Distribution._make(arrays[name] for name in Distribution._fields)
        return cls._make([distribution, *(arrays[name] for name in cls._fields[1:])])

    def to_arrays(self) -> dict[str, Any]:
        """Return the parameters by name."""
        arrays = self._asdict()
        return self.distribution._asdict() | {name: arrays[name] for name in self._fields[1:]}

    @property
    def dimension(self) -> int:
        return len(self.distribution.mean)

    def is_outlier(self, vectors: Float32Array) -> BoolArray:
        """Return whether each unit vector is unlike speech from the training extractor."""
        deviations = self.distribution.compute_statistics(vectors) - self.medians
        return np.asarray((deviations > _MAX_DEVIATIONS * self.vector_stds).any(axis=-1))

    def is_shared(self, vectors: Float32Array) -> BoolArray:
        """Return whether each unit vector is of audio that many speakers' calls contain."""
        return _is_near(vectors, self.shared_vectors, float(self.min_shared_cosine))

    def compute_speaker_deviation(self, vectors: Float32Array) -> float:
        """Return how unlike the training speakers one speaker's unit vectors are, in z-scores."""
        means = self.distribution.compute_statistics(vectors).mean(axis=0)
        return float(np.abs((means - self.medians) / self.speaker_stds).max())


def normalize(vectors: FloatArray) -> Float32Array:
    """Scale `vectors` to unit length along the last axis. A zero vector stays zero."""
    norms = np.sqrt(np.square(vectors, dtype=float).sum(axis=-1, keepdims=True))
    return np.asarray(vectors / np.where(norms > 0, norms, 1), np.float32)


def _is_near(vectors: Float32Array, references: Float32Array, min_cosine: float) -> BoolArray:
    return np.asarray((vectors @ references.T >= min_cosine).any(axis=-1))


def _find_shared_vectors(data: TrainingVectors) -> tuple[Float32Array, float]:
    """Return vectors that many speakers nearly repeat, and the least cosine of such a repeat."""
    sample = _take_sample(data)
    cosines = _compare_speakers(sample.vectors, sample.speakers)
    median = float(np.median(cosines))
    # The constants apply to the cosine after centering, whose median is zero.
    scale = 1 - median + _EPSILON
    limit = _MIN_SHARED_DEVIATIONS * float(_compute_robust_std(cosines)) / scale
    min_cosine = median + scale * min(max(limit, _MIN_SHARED_COSINE), _MAX_SHARED_COSINE)
    is_near = sample.vectors @ sample.vectors.T >= min_cosine
    speakers = np.unique(sample.speakers)
    counts = sum(is_near[sample.speakers == speaker].any(axis=0) * 1 for speaker in speakers)
    min_count = max(_MIN_SHARED_SPEAKERS, _MIN_SHARED_FRACTION * len(speakers))
    counts, indices = np.where(counts >= min_count, counts, 0), list[int]()
    while counts.any() and len(indices) < _MAX_SHARED_VECTORS:
        indices.append(int(counts.argmax()))
        counts[is_near[indices[-1]]] = counts[indices[-1]] = 0
    return sample.vectors[indices], min_cosine


def _take_sample(data: TrainingVectors) -> TrainingVectors:
    """Return at most `_MAX_COMPARED_VECTORS`. A stride could miss a fixed position in each call."""
    ranks = np.random.default_rng(0).permutation(len(data.vectors))
    return data.select(ranks < _MAX_COMPARED_VECTORS)


def _compare_speakers(vectors: Float32Array, speakers: IntArray) -> Float32Array:
    """Return the cosines of a sample of pairs of unit vectors of different speakers."""
    rows = slice(None, None, 1 + len(vectors) // 100)
    cosines: Float32Array = (vectors[rows] @ vectors.T)[speakers[rows, None] != speakers]
    return cosines


def _compute_robust_std(values: FloatArray) -> FloatArray:
    deviation = np.median(np.abs(values - np.median(values, axis=0)), axis=0)
    return np.asarray(np.maximum(_MAD_TO_STD * deviation, _MIN_STD))
