"""Follows the store's active model and its changes to speakers, and loads models off the loop."""

import logging
from collections.abc import Container
from concurrent.futures import Future
from functools import partial
from typing import Protocol

from phonoprint.daemon.runtime.worker import WorkerContext
from phonoprint.daemon.store import Changes
from phonoprint.errors import StoreError
from phonoprint.model import Model
from phonoprint.workers.model_registry import ModelRegistry
from phonoprint.workers.warm_up import warm_up_model

log = logging.getLogger(__name__)
_JOB_NAME = "changes"


class SpeakerCache(Protocol):
    """Speaker data that must follow the store."""

    def refresh_watchlist(self, model: Model, *, has_changed: bool) -> None:
        """Load the watchlist of `model` if it is missing or has changed. Runs off the I/O loop."""

    def invalidate_voiceprints(self, speakers: Container[str]) -> None:
        """Discard the voiceprints of `speakers`, who were changed, deleted or opted out."""


class _AllSpeakers:
    def __contains__(self, _: object) -> bool:
        return True


class ModelWatcher:
    """Keeps `registry` up to date. The constructor blocks while it loads the active model."""

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        changes = context.store.changes.get_changes(None)
        if changes.active_model is None:
            raise StoreError("the store has no active model; start serve with --model")
        self.registry = ModelRegistry(self._read_model(changes.active_model))
        self._cursor = changes.cursor
        self._threshold_offsets = context.store.calibrations.get_offsets()
        self._is_polling = False
        # The registry's references are weak: a finished load holds its model until the next poll.
        self._loads: dict[str, Future[Model]] = {}

    def load_model(self, version: str) -> Model:
        """Return model `version`, from the store if it is not registered. Call it off the loop."""
        registry = self.registry
        return registry.find_model(version) or registry.add_model(self._read_model(version))

    def request_model(self, version: str) -> None:
        """Start to load model `version` in the background, or raise the error of a failed load."""
        load = self._loads.get(version)
        if load is None:
            job = partial(self.load_model, version)
            self._loads[version] = self._context.run_in_background(job, lambda _: None, _JOB_NAME)
        elif load.done() and (error := load.exception()):
            del self._loads[version]
            raise error

    def poll_changes(self, speaker_cache: SpeakerCache | None = None) -> None:
        """Start to read the store's changes, unless a read is in progress. Call it every second."""
        self._context.metrics.set_gauge(1, "model", self.registry.active_model.version)
        self._loads = {version: load for version, load in self._loads.items() if not load.done()}
        if not self._is_polling:
            self._is_polling = True
            self._context.run_in_background(
                partial(self._read_changes, speaker_cache),
                partial(self._apply_changes, speaker_cache),
                _JOB_NAME,
            )

    def _read_model(self, version: str) -> Model:
        model = self._context.store.models.load_model(version)
        warm_up_model(model)
        return model

    def _read_changes(self, speaker_cache: SpeakerCache | None) -> tuple[Changes, Model]:
        changes = self._context.store.changes.get_changes(self._cursor)
        active_model = self.load_model(changes.active_model or self.registry.active_model.version)
        if speaker_cache:
            has_changed = changes.watchlist_changed or changes.invalidate_all
            for model in self.registry.list_models():
                speaker_cache.refresh_watchlist(model, has_changed=has_changed)
            # A lookup includes the threshold offset, so a new offset invalidates every lookup.
            offsets = self._context.store.calibrations.get_offsets()
            if offsets - self._threshold_offsets:
                changes = changes._replace(invalidate_all=True)
            self._threshold_offsets = offsets
        return changes, active_model

    def _apply_changes(
        self, speaker_cache: SpeakerCache | None, future: Future[tuple[Changes, Model]]
    ) -> None:
        self._is_polling = False
        if not self._context.store_errors.record_result(_JOB_NAME, future.exception()):
            return
        changes, active_model = future.result()
        self._cursor = changes.cursor
        if active_model is not self.registry.active_model:
            log.info("new calls use model %s", active_model.version)
            self.registry.activate_model(active_model)
        speakers: Container[str] = _AllSpeakers() if changes.invalidate_all else changes.speakers
        if speaker_cache and speakers:
            speaker_cache.invalidate_voiceprints(speakers)
