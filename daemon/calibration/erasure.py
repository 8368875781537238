"""Revokes the adapted models that contain a removed customer, and deletes them once unused."""

import logging
from collections.abc import Callable

from phonoprint.daemon.calibration.adapter import ACTOR
from phonoprint.daemon.settings import Settings
from phonoprint.daemon.store import Store
from phonoprint.daemon.store.models import REMOVAL_DELAY_SECONDS

log = logging.getLogger(__name__)
_SCAN_INTERVAL_SECONDS = 15.0
_PROPAGATION_SECONDS = 45.0  # for every worker to load the new model, or to drain its queue


class ModelEraser:
    """Applies deletions and opt-outs to the stored models. `Adapter` replaces the active one.

    `has_evidence_backlog` returns whether evidence, which names its model, waits in the broker.
    """

    def __init__(
        self,
        store: Store,
        settings: Settings,
        clock: Callable[[], float],
        has_evidence_backlog: Callable[[], bool],
    ) -> None:
        self._store, self._clock, self._has_evidence_backlog = store, clock, has_evidence_backlog
        self._grace_seconds = _PROPAGATION_SECONDS + settings.checkpoint_seconds
        self._unused_since: dict[str, float] = {}
        self._next_scan_at = 0.0

    def revoke_models(self) -> None:
        """Revoke each adapted model that was fitted before one of its customers was removed."""
        if not (removals := self._store.speakers.list_removals()):
            return
        for version, adapted in self._store.models.get_adapted_models().items():
            names = [entry.name for entry in removals if entry.revision > adapted.change_cursor]
            if names and adapted.revoked is None:
                speaker_model = self._store.models.load_model(version).require_speaker()
                if any(map(speaker_model.contains_customer, names)):
                    self._store.models.revoke_model(version, actor=ACTOR)
        self._store.speakers.delete_removals(removals[-1].revision)

    def delete_unused_models(self) -> None:
        """Delete the revoked, inactive models that no session has used for the grace period."""
        now, models = self._clock(), self._store.models
        if now < self._next_scan_at:
            return
        self._next_scan_at = now + _SCAN_INTERVAL_SECONDS
        active_version = models.get_active_version()
        for version, adapted in models.get_adapted_models().items():
            if adapted.revoked is None or version == active_version:
                continue
            is_expired = adapted.retired is None or now > adapted.retired + REMOVAL_DELAY_SECONDS
            if is_expired or self._is_unused(version, now):
                models.remove_model(version, actor=ACTOR, is_unused=True)
                self._unused_since.pop(version, None)
                self._store.database.truncate_wal()
                log.info("deleted model %s, which contained a removed customer", version)

    def _is_unused(self, version: str, now: float) -> bool:
        if self._store.models.is_model_in_checkpoints(version):
            self._unused_since.pop(version, None)
            return False
        unused_seconds = now - self._unused_since.setdefault(version, now)
        return unused_seconds >= self._grace_seconds and not self._has_evidence_backlog()
