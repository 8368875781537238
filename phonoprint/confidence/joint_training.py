"""Fits the exponents that combine word confidences into those of utterances and runs."""

from collections.abc import Iterable

import numpy as np
from scipy.optimize import minimize

from phonoprint.arrays import Float64Array, Int8Array
from phonoprint.confidence.labeling import CORRECT, UNLABELED
from phonoprint.confidence.runs import JointCalibration

_PENALTY = 5.0  # on the squared distance from the default exponents
_EXPONENT_BOUNDS = (0.1, 2.0)


def fit_joint_calibration(groups: Iterable[tuple[Float64Array, Int8Array]]) -> JointCalibration:
    """Fit to the confidences and labels of each utterance or run, by penalized cross-entropy."""
    inputs, is_correct = [], []
    for confidences, labels in groups:
        if len(labels) > 1 and UNLABELED not in labels:
            logs = np.log(confidences.clip(1e-6, 1 - 1e-6))
            inputs.append((logs.min(), logs.sum() - logs.min()))
            is_correct.append((labels == CORRECT).all())
    design, defaults = np.reshape(inputs, (-1, 2)), np.array(JointCalibration())

    def compute_loss(exponents: Float64Array) -> float:
        logs = design @ exponents
        log_likelihood = np.where(is_correct, logs, np.log(-np.expm1(logs))).sum()
        return float(_PENALTY * np.square(exponents - defaults).sum() - log_likelihood)

    result = minimize(compute_loss, defaults, bounds=[_EXPONENT_BOUNDS] * len(defaults))
    return JointCalibration(*result.x.round(3).tolist())
