"""Loads voiceprints, computing them from the stored speech when a model first needs them.

These functions block on the store and on the enrollment, so a worker calls them off its I/O loop.
"""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Literal

from phonoprint.daemon.store import Store
from phonoprint.daemon.store.speakers import ConflictError
from phonoprint.daemon.store.voiceprints import VoiceprintEntry
from phonoprint.data.call import Call
from phonoprint.errors import BadInput, EnrolmentRefused
from phonoprint.model import Model
from phonoprint.progress import track
lazy from phonoprint.speaker import Voiceprint

log = logging.getLogger(__name__)

UnusableReason = Literal[
    "not_enrolled", "opted_out", "not_calibrated", "phone_set_mismatch", "unusable_enrollment"
]


def decode_speech(speech: Mapping[str, bytes]) -> dict[str, Call]:
    """Deserialize stored calls by id. Raises `BadInput` if one is corrupt."""
    return {call_id: Call.from_bytes(data) for call_id, data in speech.items()}


def load_voiceprints(
    store: Store, model: Model, names: Collection[str], *, watchlist: bool = False
) -> dict[str, Voiceprint | UnusableReason]:
    """Return each name's voiceprint under `model`, or the reason why there is none."""
    entries = load_entries(store, model, watchlist=watchlist, names=names)
    results = {entry.name: result for entry, result in entries}
    return {name: results.get(name, "not_enrolled") for name in names}


def load_watchlist(store: Store, model: Model) -> dict[str, Voiceprint]:
    """Return the voiceprint of every watchlist entry that `model` can use, in order of name."""
    entries = load_entries(store, model, watchlist=True, names=None)
    return {entry.name: result for entry, result in entries if not isinstance(result, str)}


def precompute_voiceprints(store: Store, model: Model) -> list[str]:
    """Store every missing voiceprint, and return the names whose speech `model` cannot use."""
    entries = store.voiceprints.get_entries_without_data(model.version)
    if model.speaker is None:
        return [entry.name for entry in entries]
    for entry in track([entry for entry in entries if not entry.refusal], "voiceprints"):
        with suppress(ConflictError):
            load_voiceprint(store, model, entry)
    entries = store.voiceprints.get_entries_without_data(model.version)
    return [entry.name for entry in entries if entry.refusal]


def load_entries(
    store: Store, model: Model, *, watchlist: bool, names: Collection[str] | None
) -> list[tuple[VoiceprintEntry, Voiceprint | UnusableReason]]:
    """Return those `names` that exist, with `load_voiceprint`'s results. None selects all."""
    while True:
        with suppress(ConflictError):
            entries = store.voiceprints.get_entries(model.version, watchlist=watchlist, names=names)
            return [(entry, load_voiceprint(store, model, entry)) for entry in entries]


def load_voiceprint(
    store: Store, model: Model, entry: VoiceprintEntry
) -> Voiceprint | UnusableReason:
    """Decode the voiceprint of `entry`, or compute and store it. Raises `ConflictError`."""
    if entry.opted_out:
        return "opted_out"
    if model.speaker is None:
        return "not_calibrated"
    if entry.refusal:
        return _classify_refusal(entry.refusal)
    if entry.data is not None:
        with suppress(BadInput):  # a corrupt or outdated voiceprint is recomputed
            return model.speaker.load_voiceprint(entry.data)
    speech = store.speakers.get_speech(entry.revision)
    try:
        data = model.speaker.enroll_speaker(
            decode_speech(speech), entry.person, check_voices=not entry.voices_checked
        ).to_bytes()
    except (EnrolmentRefused, BadInput) as error:
        log.warning("model %s cannot use an enrollment: %s", model.version, error)
        refusal = getattr(error, "outcome", "invalid")
        store.voiceprints.save_refusal(entry.revision, model.version, refusal)
        return _classify_refusal(refusal)
    store.voiceprints.save_voiceprint(entry.revision, model.version, data)
    return model.speaker.load_voiceprint(data)


def _classify_refusal(refusal: str) -> UnusableReason:
    """Return a claim's outcome. `not_enough_speech`, for one, would describe the claiming call."""
    return "phone_set_mismatch" if refusal == "phone_set_mismatch" else "unusable_enrollment"
