"""The paper's neural baseline: a multilayer perceptron with one hidden layer of tanh units."""

from typing import NamedTuple

import numpy as np
from numba import njit

from phonoprint.arrays import Float32Array, Float64Array, Int64Array
from phonoprint.confidence.features import FEATURE_NAMES, to_kernel_layout


class Perceptron(NamedTuple):
    """Trained parameters. The field names are archive keys, after the prefix `mlp_`."""

    columns: Int64Array  # the feature column of each input
    scales: Float64Array  # [input, (mean, standard deviation)]; a missing input counts as its mean
    hidden: Float64Array  # [1 + input, unit], biases first
    output: Float64Array  # [1 + unit], bias first

    @property
    def features_by_block(self) -> list[set[str]]:
        """The input features, with the whole network as the only block."""
        return [{FEATURE_NAMES[column] for column in self.columns}]

    def evaluate_features(self, features: Float32Array) -> tuple[Float64Array, Int64Array]:
        """Return each word's confidence and block index, which is always 0."""
        return _run_network(to_kernel_layout(features), self), np.zeros(len(features), np.int64)


@njit(cache=True, nogil=True)
def _run_network(features: Float32Array, network: Perceptron) -> Float64Array:
    columns, hidden, output = network.columns, network.hidden, network.output
    means, deviations = network.scales.T
    confidences = np.empty(len(features))
    for word in range(len(features)):
        log_odds = output[0]
        for unit in range(hidden.shape[1]):
            activation = hidden[0, unit]
            for i in range(len(columns)):
                z_score = (features[word, columns[i]] - means[i]) / deviations[i]
                if np.isfinite(z_score):
                    activation += hidden[1 + i, unit] * z_score
            log_odds += output[1 + unit] * np.tanh(activation)
        confidences[word] = 1 / (1 + np.exp(-log_odds))
    return confidences
