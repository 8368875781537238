"""Word confidence: the probability that each recognized word is correct.

Imports are lazy, so that the command line can read `options` without importing Numba.
"""

from collections.abc import Sequence

from phonoprint.confidence.options import ConfidenceOptions
lazy from phonoprint.confidence.adaptation import adapt_confidence_model
lazy from phonoprint.confidence.model import (
    ConfidenceModel,
    WordMeasurements,
    create_default_confidence_model,
    create_default_inventory,
)
lazy from phonoprint.confidence.training import ConfidenceTrainer
lazy from phonoprint.data.inventory import Inventory
lazy from phonoprint.folder import DataFolder

__all__ = [
    "ConfidenceModel",
    "ConfidenceOptions",
    "WordMeasurements",
    "adapt_confidence_model",
    "create_default_confidence_model",
    "create_default_inventory",
    "train_confidence_model",
]


def train_confidence_model(
    directories: Sequence[DataFolder], inventory: Inventory, options: ConfidenceOptions
) -> ConfidenceModel:
    """Train on data directories that contain words, with or without `reference.stm`."""
    return ConfidenceTrainer(directories, inventory, options).fit_model(options.method)
