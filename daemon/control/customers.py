"""Loads enrolled accounts with their speech, for calibration checks and adaptation."""

from contextlib import suppress

from phonoprint.daemon.control.voiceprints import decode_speech, load_voiceprint
from phonoprint.daemon.store import Store
from phonoprint.daemon.store.speakers import ConflictError
from phonoprint.errors import BadInput
from phonoprint.model import Model
lazy from phonoprint.speaker.customers import Customer


def load_customers(store: Store, model: Model | None, limit: int) -> list[Customer]:
    """Return the last `limit` accounts to be enrolled, oldest first.

    A customer has no voiceprint if `model` is None or cannot use the speech, and no calls if the
    speech is corrupt. An account that changes during the load is omitted; that change also
    increases the population revision.
    """
    customers = []
    for entry in store.voiceprints.get_latest_accounts(model.version if model else "", limit):
        with suppress(ConflictError):
            result = load_voiceprint(store, model, entry) if model else None
            try:
                calls = decode_speech(store.speakers.get_speech(entry.revision))
            except BadInput:
                calls = {}
            voiceprint = None if isinstance(result, str) else result
            customers.append(Customer(entry.name, entry.person, calls, voiceprint))
    return customers
