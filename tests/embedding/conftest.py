import pytest
from support.embeddings import Extractor

from phonoprint.data.inventory import Inventory
from phonoprint.folder import DataFolder
from phonoprint.model import Model
from phonoprint.speaker import SpeakerOptions
from phonoprint.speaker.evidence import TrainingCall
from phonoprint.speaker.training import fit_speaker_model


def fit_model(calls, speakers, inventory):
    """Return a speaker model that has been through its file format."""
    training_calls = [
        TrainingCall(name, speakers[name], name, "f", inventory.encode_window(call))
        for name, call in sorted(calls.items(), key=lambda item: (speakers[item[0]], item[0]))
    ]
    model = fit_speaker_model(training_calls, inventory, SpeakerOptions(), max_repeat_count=1)
    return Model.from_bytes(Model.from_components(inventory, model).to_bytes())


@pytest.fixture(scope="package")
def extractor():
    return Extractor()


@pytest.fixture(scope="package")
def embedding_model(extractor):
    """A model of embeddings alone."""
    speakers = {f"{s}-{c}": f"train{s:02}" for s in range(32) for c in range(6)}
    calls = {name: extractor.create_call(speaker) for name, speaker in speakers.items()}
    return fit_model(calls, speakers, Inventory({}))


@pytest.fixture(scope="package")
def fused_model(extractor, simulated_directory):
    train = DataFolder(simulated_directory / "train")
    speakers = sorted(set(train.utt2spk.values()))[:12]
    calls = {
        name: extractor.add_embeddings(train.calls[name], speaker)
        for name, speaker in train.utt2spk.items()
        if speaker in speakers
    }
    return fit_model(calls, train.utt2spk, Inventory.from_calls(train.calls.values()))


@pytest.fixture(scope="package")
def fused_callers(extractor, dev):
    """Each test speaker's calls, with both kinds of evidence."""
    calls_by_speaker = {}
    for name, speaker in dev.utt2spk.items():
        call = extractor.add_embeddings(dev.calls[name], speaker)
        calls_by_speaker.setdefault(speaker, []).append(call)
    return list(calls_by_speaker.values())
