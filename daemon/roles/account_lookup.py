"""Looks up claimed identities for the phone workers."""

from collections.abc import Collection

from phonoprint.daemon.calibration.thresholds import get_threshold_offset
from phonoprint.daemon.control.voiceprints import load_entries
from phonoprint.daemon.store import Store
from phonoprint.daemon.store.history import is_locked
from phonoprint.model import Model
from phonoprint.workers.accounts import AccountLookup, ClaimedAccount


def load_accounts(
    store: Store, model: Model, names: Collection[str], false_accept_rate: float | None
) -> dict[str, AccountLookup]:
    """Return each name's account under `model`, or the outcome that explains why there is none."""
    accounts: dict[str, AccountLookup] = dict.fromkeys(names, "not_enrolled")
    entries = load_entries(store, model, watchlist=False, names=names)
    accounts |= {entry.name: result for entry, result in entries if isinstance(result, str)}
    usable_entries = [(entry, result) for entry, result in entries if not isinstance(result, str)]
    if not usable_entries:
        return accounts
    offset = dry_run_offset = get_threshold_offset(store, model, false_accept_rate)
    if offset != 0:  # a dry run's offset is between 0 and `offset`
        dry_run_offset = get_threshold_offset(store, model, false_accept_rate, dry_run=True)
    fingerprints = store.history.get_fingerprints(names)
    for entry, voiceprint in usable_entries:
        accounts[entry.name] = ClaimedAccount(
            voiceprints=[voiceprint],
            threshold_offset=offset,
            dry_run_threshold_offset=dry_run_offset,
            recent_fingerprints=fingerprints.get(entry.name, ()),
            is_locked=is_locked(entry.locked_until),
        )
    return accounts
