"""The loaded models and their watchlists. State machines read them; the runtime updates them."""

from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakValueDictionary

from phonoprint.model import Model
lazy from phonoprint.speaker import Voiceprint, VoiceprintBatch


class ModelNotLoadedError(LookupError):
    """A model version is not in the registry."""


class Watchlist(NamedTuple):
    """The names of known fraudsters, and their voiceprints in the same order."""

    names: list[str]
    voiceprints: VoiceprintBatch


class ModelRegistry:
    """Models by version. No method loads or compiles a model.

    References are weak: an inactive model stays registered only while another object uses it.
    """

    def __init__(self, active_model: Model) -> None:
        self._models: WeakValueDictionary[str, Model] = WeakValueDictionary()
        self._watchlists: dict[str, Watchlist] = {}
        self.activate_model(active_model)

    def add_model(self, model: Model) -> Model:
        """Register `model` unless its version is registered, and return the registered instance."""
        return self._models.setdefault(model.version, model)

    def activate_model(self, model: Model) -> None:
        """Use `model` for new sessions."""
        self.active_model = self.add_model(model)

    def find_model(self, version: str) -> Model | None:
        """Return the model with `version`, or None if it is not loaded."""
        return self._models.get(version)

    def get_model(self, version: str) -> Model:
        """Return the model with `version`, or raise `ModelNotLoadedError`."""
        if (model := self.find_model(version)) is None:
            raise ModelNotLoadedError(f"model version {version!r} is not loaded")
        return model

    def list_models(self) -> list[Model]:
        """Return the active model and every other model that is still in use."""
        return list(self._models.values())

    def get_watchlist(self, version: str) -> Watchlist | None:
        """Return the watchlist of a model version, or None if it is empty."""
        return self._watchlists.get(version)

    def set_watchlist(self, model: Model, voiceprints: Mapping[str, Voiceprint]) -> None:
        """Replace the watchlist of `model` in one assignment, so that any thread may call this."""
        watchlists = {
            version: watchlist
            for version, watchlist in self._watchlists.items()
            if version != model.version and version in self._models
        }
        if voiceprints:
            names = sorted(voiceprints)
            batch = model.require_speaker().stack_voiceprints([voiceprints[name] for name in names])
            watchlists[model.version] = Watchlist(names, batch)
        self._watchlists = watchlists
