"""Fixtures for word confidence, trained on the simulated data."""

import numpy as np
import pytest

from phonoprint.confidence import ConfidenceOptions
from phonoprint.confidence.examples import read_examples
from phonoprint.confidence.features import FEATURE_COLUMNS
from phonoprint.confidence.training import ConfidenceTrainer
from phonoprint.data.inventory import Inventory
from phonoprint.folder import DataFolder
from phonoprint.model import Model


@pytest.fixture(scope="session")
def trainer(simulated_directory):
    train = DataFolder(simulated_directory / "train")
    inventory = Inventory.from_calls(train.calls.values())
    return ConfidenceTrainer([train], inventory, ConfidenceOptions())


@pytest.fixture(scope="session")
def tuned_model(trainer):
    return trainer.fit_model("best")


@pytest.fixture(scope="session")
def tuned_model_file(tuned_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("words") / "model.npz"
    Model.from_components(tuned_model.extractor.inventory, confidence=tuned_model).save(path)
    return path


@pytest.fixture(scope="session")
def examples(dev, tuned_model):
    return read_examples(dev, tuned_model.extractor.inventory)


@pytest.fixture(scope="session")
def make_features():
    """`make_features(lsr=1)` returns a one-word matrix in which all other features are missing."""

    def make_matrix(**values):
        features = np.full((1, len(FEATURE_COLUMNS)), np.nan, np.float32)
        for name, value in values.items():
            features[0, FEATURE_COLUMNS[name]] = value
        return features

    return make_matrix
