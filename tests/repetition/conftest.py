import pytest

from phonoprint.data.inventory import Inventory


@pytest.fixture(scope="session")
def inventory(dev):
    return Inventory.from_calls(dev.calls.values())


@pytest.fixture(scope="session")
def callers(dev, inventory):
    """Each simulated speaker's nine calls. All of them repeat the same 14 sentences."""
    calls_by_speaker = {}
    for call_id, call in dev.calls.items():
        calls_by_speaker.setdefault(dev.utt2spk[call_id], []).append(inventory.encode_window(call))
    return list(calls_by_speaker.values())
