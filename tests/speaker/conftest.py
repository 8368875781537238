from functools import cache

import pytest
from support.speaker import enroll_phones

from phonoprint.data.inventory import Inventory
from phonoprint.folder import DataFolder
from phonoprint.speaker import SpeakerOptions
from phonoprint.speaker.training import collect_training_calls, fit_speaker_model


@pytest.fixture(scope="session")
def train(simulated_directory):
    return DataFolder(simulated_directory / "train")


@pytest.fixture(scope="session")
def inventory(train):
    return Inventory.from_calls(train.calls.values())


@pytest.fixture(scope="session")
def training_calls(train, inventory):
    return collect_training_calls([train], inventory)


@pytest.fixture(scope="session")
def train_model(training_calls, inventory):
    """`train_model("paper")` returns a speaker model of the simulated training speakers."""
    return cache(
        lambda *options: fit_speaker_model(training_calls, inventory, SpeakerOptions(*options))
    )


@pytest.fixture(scope="session")
def default_model(train_model):
    return train_model("best")


@pytest.fixture(scope="session")
def callers(dev, inventory):
    """Each test speaker's nine calls, as phone arrays. The first three are of one recording."""
    calls_by_speaker = {}
    for call in collect_training_calls([dev], inventory):
        calls_by_speaker.setdefault(call.speaker, []).append(call.window.phones)
    return list(calls_by_speaker.values())


@pytest.fixture(scope="session")
def voiceprints(default_model, callers):
    return [enroll_phones(default_model, calls[:3]) for calls in callers]
