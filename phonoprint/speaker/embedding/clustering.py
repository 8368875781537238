"""The test of whether an enrollment's vectors are of more than one voice."""

import numpy as np

from phonoprint.arrays import Float32Array, Float64Array
from phonoprint.speaker.decision import Calibration
from phonoprint.speaker.embedding.accumulator import pool_vectors
from phonoprint.speaker.embedding.projection import Projection, normalize

_MIN_SAME_VOICE_Z_SCORE = 2.1
# A smaller cluster is usually of noise or laughter.
_MIN_CLUSTER_SECONDS, _MIN_CLUSTER_FRACTION = 4.0, 0.15
_MAX_VECTORS, _ITERATION_COUNT = 500, 3


def has_two_clusters(
    vectors: Float32Array, seconds: Float64Array, projection: Projection, calibration: Calibration
) -> bool:
    """Return whether whitened `vectors` form two clusters that score as different speakers.

    The clusters come from 2-means, initialized by the first principal component.
    """
    stride = 1 + (len(vectors) - 1) // _MAX_VECTORS
    vectors, seconds = vectors[::stride], stride * seconds[::stride]
    centered = vectors - seconds @ vectors / seconds.sum()
    is_first = np.linalg.eigh(centered @ centered.T).eigenvectors[:, -1] > 0
    for _ in range(_ITERATION_COUNT):
        centroids = normalize(np.array([is_first, ~is_first]) * seconds @ vectors)
        is_first = vectors @ centroids[0] > vectors @ centroids[1]
    weights = np.array([is_first, ~is_first]) * seconds
    min_seconds = weights.sum(axis=1).min()
    if min_seconds < max(_MIN_CLUSTER_SECONDS, _MIN_CLUSTER_FRACTION * seconds.sum()):
        return False
    first, second = (pool_vectors(row @ vectors, row.sum()) for row in weights)
    mean, std = calibration.interpolate_moments(min_seconds)
    return bool((first @ second / projection.impostor_std - mean) / std < _MIN_SAME_VOICE_Z_SCORE)
