"""One pass of the monitor: refreshes the checks, adapts the model and applies erasures."""

import logging
import math
from collections.abc import Callable
from typing import NamedTuple

from phonoprint.daemon.calibration.adapter import AdaptationOutcome, Adapter
from phonoprint.daemon.calibration.erasure import ModelEraser
from phonoprint.daemon.calibration.multiple_accounts import FailureScreener, PendingAlert
from phonoprint.daemon.calibration.status import CalibrationStatus, load_status
from phonoprint.daemon.calibration.thresholds import (
    is_check_fresh,
    list_checked_revisions,
    run_enrollment_check,
    run_live_check,
)
from phonoprint.daemon.settings import Settings
from phonoprint.daemon.store import Store
from phonoprint.errors import StoreError
lazy from phonoprint.model import Model

log = logging.getLogger(__name__)
CHECK_INTERVAL_SECONDS = 30.0  # also the longest wait for a batch of enrollments to end
SETTLING_SECONDS = 1.5  # without an enrollment, which ends a batch


class PassResult(NamedTuple):
    """The active model's status after a pass, and what the pass produced."""

    status: CalibrationStatus
    adaptation: AdaptationOutcome | None
    alerts: list[PendingAlert]


class CalibrationMonitor:
    """Does whatever is due at each call of `run_pass`. `clock` returns the Unix time.

    A pass loads the speaker model only if it has trials to run.
    """

    def __init__(
        self,
        store: Store,
        settings: Settings,
        clock: Callable[[], float],
        has_evidence_backlog: Callable[[], bool],
    ) -> None:
        self._store, self._rate, self._clock = store, settings.false_accept_rate, clock
        self._adapter = Adapter(store, settings, clock)
        self._eraser = ModelEraser(store, settings, clock, has_evidence_backlog)
        self._screener = FailureScreener(store)
        self._model: Model | None = None
        self._population_revision, self._customer_count = -1, 0
        self._changed_at = self._settled_at = clock()
        self._enrollment_checked_at = self._live_checked_at = -math.inf
        self._logged_cause = ""

    def run_pass(self) -> PassResult:
        """Run the due work. Blocks for as long as an adaptation takes; raises `StoreError`."""
        version = self._get_active_version()
        self._store.samples.delete_expired_samples(now=self._clock())
        self._eraser.revoke_models()
        self._eraser.delete_unused_models()
        is_settled = self._is_population_settled()
        if is_settled:
            self._refresh_enrollment_check(version)
        self._refresh_live_check(version)
        status, adaptation = self._load_status(version), None
        if is_settled and (trigger := self._adapter.find_trigger(status)):
            adaptation = self._adapter.replace_model(self._load_model(version), status, trigger)
            status = self._load_status(self._get_active_version())
        if is_settled:
            self._log_status(status)
        return PassResult(status, adaptation, self._screen_failures(status))

    def _get_active_version(self) -> str:
        if (version := self._store.models.get_active_version()) is None:
            raise StoreError("the store has no active model; start serve")
        if self._model and self._model.version != version:
            self._model = None
        return version

    def _load_model(self, version: str) -> Model:
        if self._model is None or self._model.version != version:
            self._model = self._store.models.load_model(version)
        return self._model

    def _load_status(self, version: str) -> CalibrationStatus:
        return load_status(self._store, version, self._rate, self._customer_count)

    def _screen_failures(self, status: CalibrationStatus) -> list[PendingAlert]:
        if self._model is None and not self._store.samples.list_samples():
            return []
        model = self._load_model(status.version)
        return self._screener.screen_failures(model, is_calibrated=status.cause == "none")

    def _is_population_settled(self) -> bool:
        """Return whether enrollments have paused, or have gone on for `CHECK_INTERVAL_SECONDS`."""
        now, revision = self._clock(), self._store.speakers.get_population_revision()
        if revision != self._population_revision:
            self._population_revision, self._changed_at = revision, now
            self._customer_count = self._store.speakers.count_accounts()
        if (
            now - self._changed_at < SETTLING_SECONDS
            and now - self._settled_at < CHECK_INTERVAL_SECONDS
        ):
            return False
        self._settled_at = now
        return True

    def _refresh_enrollment_check(self, version: str) -> None:
        check = self._store.calibrations.get_checks(version, self._rate).get("enrollment")
        revisions, now = list_checked_revisions(self._store), self._clock()
        if check and is_check_fresh(check, revisions):
            is_due = now >= self._enrollment_checked_at + CHECK_INTERVAL_SECONDS
            if check.revisions == revisions or not is_due:
                return
        self._enrollment_checked_at = now
        check = run_enrollment_check(self._store, self._load_model(version), self._rate)
        self._store.calibrations.save_check(version, self._rate, "enrollment", check)

    def _refresh_live_check(self, version: str) -> None:
        """Run the check if a sample is new, so that expiry or deletion alone changes nothing."""
        if (now := self._clock()) < self._live_checked_at + CHECK_INTERVAL_SECONDS:
            return
        if not (entries := self._store.samples.list_samples()):
            return
        previous = self._load_status(version).live
        if entries[-1].time > previous.sampled_until:
            self._live_checked_at = now
            check = run_live_check(
                self._store, self._load_model(version), self._rate, previous=previous
            )
            self._store.calibrations.save_check(version, self._rate, "live", check)

    def _log_status(self, status: CalibrationStatus) -> None:
        if status.cause != self._logged_cause:
            self._logged_cause = status.cause
            if status.threshold_offset is None:
                log.warning("not calibrated, so nobody is accepted: %s", status.reason)
            else:
                log.info("calibrated: %s", status.reason)
