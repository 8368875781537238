"""Model files: versioned, private, and never a pickle."""

import json
import pickle

import numpy as np
import pytest

from phonoprint.data.call import Call, Phones
from phonoprint.data.inventory import Inventory
from phonoprint.errors import BadFile
from phonoprint.model import Model


def test_a_saved_model_is_private_and_keeps_its_version(model, tmp_path):
    model.save(tmp_path / "copy")
    assert (tmp_path / "copy").stat().st_mode & 0o077 == 0
    assert Model.load(tmp_path / "copy").version == model.version
    assert (
        Model.from_components(model.inventory, model.speaker, model.confidence).version
        == model.version
    )


def test_a_file_that_is_not_a_model_is_refused_with_its_path(model, tmp_path, run_cli, dev):
    for content in (b"", pickle.dumps({}), model.to_bytes()[:5000]):
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(BadFile, match="bad: not a phonoprint model"):
            Model.load(tmp_path / "bad")
    failure = run_cli("score", dev.path, "--model", tmp_path / "absent", status=2)
    assert "absent: cannot read" in failure.stderr


def test_a_later_format_is_refused(tmp_path):
    header = np.frombuffer(json.dumps({"format": 2}).encode(), np.uint8)
    np.savez(tmp_path / "later.npz", header=header)
    with pytest.raises(BadFile, match="needs a newer phonoprint"):
        Model.load(tmp_path / "later.npz")


def test_a_model_with_only_words_reports_that_it_cannot_score(run_cli, dev, tmp_path):
    Model.default().save(tmp_path / "words")
    failure = run_cli("score", dev.path, "--model", tmp_path / "words", status=2)
    assert "cannot verify speakers" in failure.stderr


def test_silence_labels_have_defaults_and_can_be_configured():
    labels = ["SIL", "+NOISE+", "[cough]", "pau", "S", "s", "q"]
    default, custom = Inventory({"x": labels}), Inventory({"x": labels}, silence_patterns=["q"])
    for inventory, expected in ((default, set(labels[:4])), (custom, {"q"})):
        assert {
            name for name in labels if inventory.is_silence[0][inventory.label_ids[0][name]]
        } == expected


def test_phones_and_speech_segments_round_trip_through_stored_speech(model, dev):
    streams = next(iter(dev.calls.values())).streams
    phones = model.inventory.encode_call(Call(streams, np.array([[1.0, 5.03], [9.5, 20.0]])))
    restored = Call.from_bytes(model.inventory.decode_phones(phones).to_bytes())
    assert not phones["speech"].all()
    assert model.inventory.encode_call(restored).tolist() == phones.tolist()


def test_phones_of_zero_duration_and_duplicates_are_dropped():
    call = Call({"x": Phones.from_labels(list("abcd"), [0, 0.1, 0, 0.1], [0.1, 0.1, 0.1, 0.2])})
    inventory = Inventory.from_calls([call])
    assert inventory.decode_phones(inventory.encode_call(call)).streams["x"].labels == ["a", "d"]
