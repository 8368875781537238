"""Screens enrollment speech against the watchlist."""

from collections.abc import Mapping

from phonoprint.daemon.control.voiceprints import load_watchlist
from phonoprint.daemon.store import Store
from phonoprint.data.call import Call
from phonoprint.errors import EnrolmentRefused
from phonoprint.model import Model
from phonoprint.workers.model_registry import ModelRegistry


class WatchlistScreen:
    """Caches the watchlist of one model until the store's watchlist changes."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._registry: ModelRegistry | None = None
        self._cursor: int | None = None

    def validate_calls(self, model: Model, calls: Mapping[str, Call]) -> None:
        """Raise `EnrolmentRefused` if one of `calls`, by id, matches a watchlist entry."""
        changes, registry = self._store.changes.get_changes(self._cursor), self._registry
        if registry is None or registry.active_model is not model or changes.watchlist_changed:
            registry = ModelRegistry(model)
            registry.set_watchlist(model, load_watchlist(self._store, model))
        self._registry, self._cursor = registry, changes.cursor
        if (watchlist := registry.get_watchlist(model.version)) is None:
            return
        find_match = model.require_speaker().find_watchlist_match
        for call_id, call in calls.items():
            if (index := find_match(call, watchlist.voiceprints, len(watchlist.names))) is not None:
                message = f"call {call_id} matches watchlist entry {watchlist.names[index]}"
                raise EnrolmentRefused("on_watchlist", message)
