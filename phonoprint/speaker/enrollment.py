"""The enrollment rule that needs no model: there must be enough distinct speech."""

from collections.abc import Mapping

from phonoprint.data.call import Call
from phonoprint.data.inventory import Inventory
from phonoprint.speaker.embedding.model import compute_embedding_seconds
from phonoprint.speaker.options import MIN_SPEECH_SECONDS, validate_speech_seconds
from phonoprint.speaker.phonetic.features import compute_speech_seconds
from phonoprint.speaker.repetition.duplicates import remove_duplicate_audio


def validate_speech_without_model(calls: Mapping[str, Call]) -> None:
    """Raise `EnrolmentRefused` if no model could make a voiceprint from `calls`."""
    inventory = Inventory.from_calls(calls.values())
    windows = {name: inventory.encode_window(call) for name, call in calls.items()}
    windows = remove_duplicate_audio(windows, inventory)
    phone_seconds = [
        compute_speech_seconds(window.phones, inventory)
        for window in windows.values()
        if len(window.phones)
    ]
    validate_speech_seconds(
        max(
            sum(seconds for seconds in phone_seconds if seconds >= MIN_SPEECH_SECONDS),
            sum(map(compute_embedding_seconds, windows.values())),
        )
    )
