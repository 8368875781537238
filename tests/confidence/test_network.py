"""The phone network's forward pass."""

import numpy as np
import pytest
from scipy.special import log_softmax

from phonoprint.confidence.network import PhoneNetwork, compute_frame_scores


@pytest.mark.parametrize("seed", range(20))
def test_frame_scores_match_the_numpy_reference(seed):
    rng = np.random.default_rng(seed)
    frame_count, column_count, unit_count, class_count = rng.integers(1, 70, 4)
    embeddings, weights, bias, log_priors = (
        rng.normal(0, 0.3, shape).astype(np.float32)
        for shape in ((50, unit_count), (unit_count, class_count), class_count, class_count)
    )
    is_active = rng.random((frame_count, column_count)) < rng.choice([0, 0.5, 1], (frame_count, 1))
    inputs = rng.integers(1, 50, is_active.shape) * is_active

    hidden = embeddings[0] + (embeddings[inputs] * is_active[..., None]).sum(axis=1)
    expected = log_softmax(hidden.clip(0) @ weights + bias, axis=1) - log_priors
    expected[~is_active.any(axis=1)] = 0
    network = PhoneNetwork(np.ones(1, np.int64), embeddings, weights, bias, log_priors)
    actual = compute_frame_scores(inputs, network)
    assert actual == pytest.approx(expected[::2].repeat(2, axis=0)[:frame_count], abs=1e-4)
