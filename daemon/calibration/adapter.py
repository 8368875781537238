"""Decides when the active model must be replaced, and fits and activates its replacement."""

import logging
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from phonoprint.daemon.calibration.status import CalibrationStatus
from phonoprint.daemon.calibration.thresholds import (
    NO_LIVE_CHECK,
    run_enrollment_check,
    run_live_check,
)
from phonoprint.daemon.settings import Settings
from phonoprint.daemon.store import AuditRecord, Store
from phonoprint.daemon.store.calibrations import StoredCheck
from phonoprint.daemon.store.models import AdaptedModel, Population
from phonoprint.errors import BadInput, StoreError
from phonoprint.speaker.options import MAX_ADAPTATION_CUSTOMERS, MAX_CHECKED_CUSTOMERS
from phonoprint.workers.state_machine import format_error_location
lazy from phonoprint.adaptation import adapt_to_customers
lazy from phonoprint.daemon.control.customers import load_customers
lazy from phonoprint.daemon.control.voiceprints import load_watchlist
lazy from phonoprint.model import Model
lazy from phonoprint.workers.warm_up import warm_up_model

log = logging.getLogger(__name__)
AdaptationOutcome = Literal["activated", "failed", "fallback"]
Trigger = Literal["not_calibrated", "growth", "erasure"]
ACTOR = "monitor"
ROLLBACK_HOLD_SECONDS = 86_400.0
ERASURE_BATCH_SECONDS = 600.0  # the minimum age of a model that is replaced for an erasure
_GROWTH_FACTOR, _RETRY_GROWTH_FACTOR = 1.5, 1.1
_MAX_REPEATED_VOICE_FRACTION = 0.2
_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS = 30.0, 6 * 3600.0
_MAX_PRECOMPUTED_VOICEPRINTS = 2000  # a lookup computes any other voiceprint on first use


class _Failure(NamedTuple):
    """The inputs of the last failed adaptation, and the backoff after it."""

    population: Population
    sampled_until: float
    time: float
    delay_seconds: float


class Adapter:
    """Replaces the active model with one that is fitted to the enrolled customers."""

    def __init__(self, store: Store, settings: Settings, clock: Callable[[], float]) -> None:
        self._store, self._clock = store, clock
        self._rate, self._is_enabled = settings.false_accept_rate, settings.auto_adapt
        self._failure: _Failure | None = None

    def find_trigger(self, status: CalibrationStatus) -> Trigger | None:
        """Return why the active model, which `status` describes, must be replaced now, or None."""
        models, now = self._store.models, self._clock()
        adapted = models.get_adapted_models().get(status.version)
        if adapted and adapted.revoked is not None:
            return "erasure" if now >= adapted.registered + ERASURE_BATCH_SECONDS else None
        if not self._is_enabled or status.missing_customer_count or self._is_backing_off(status):
            return None
        if now < (models.get_rollback_time() or -math.inf) + ROLLBACK_HOLD_SECONDS:
            return None
        if status.threshold_offset is None:
            return "not_calibrated"
        return "growth" if adapted and has_grown(adapted, status) else None

    def replace_model(
        self, model: Model, status: CalibrationStatus, trigger: Trigger
    ) -> AdaptationOutcome:
        """Adapt the active `model`. If that fails for an erasure, activate a fallback."""
        population = Population(
            self._store.speakers.get_population_revision(), status.customer_count
        )
        log.info("adapting to %d customers (%s)", status.customer_count, trigger)
        try:
            candidate = self._fit_candidate(model, status, population, trigger)
        except StoreError:
            raise
        except Exception as error:  # the same input would fail again, so every error backs off
            reason = str(error) if isinstance(error, BadInput) else format_error_location(error)
            self._record_failure(status, population, reason)
            if trigger != "erasure":
                return "failed"
            self._activate_model(self._find_fallback(model), model, "erasure_fallback")
            return "fallback"
        self._failure = None
        self._activate_model(candidate.version, model, trigger)
        return "activated"

    def _is_backing_off(self, status: CalibrationStatus) -> bool:
        """A retry needs new input, and either the delay to pass or a tenth more customers."""
        if (failure := self._failure) is None:
            return False
        if status.customer_count >= _RETRY_GROWTH_FACTOR * failure.population.customer_count:
            return False
        has_new_input = self._store.speakers.get_population_revision() != (
            failure.population.revision
        ) or (status.cause == "live_check" and status.live.sampled_until != failure.sampled_until)
        return not has_new_input or self._clock() < failure.time + failure.delay_seconds

    def _fit_candidate(
        self, model: Model, status: CalibrationStatus, population: Population, trigger: Trigger
    ) -> Model:
        """Fit, check and store a model, ready for activation. Raise `BadInput` if it fails."""
        store = self._store
        candidate = adapt_to_customers(load_customers(store, None, MAX_ADAPTATION_CUSTOMERS), model)
        warm_up_model(candidate)
        is_new = candidate.version not in store.models.get_adapted_models()
        store.models.register_model(candidate, population)
        try:
            self._check_candidate(candidate, status, must_pass=trigger != "erasure")
        except BadInput:
            if is_new:
                store.models.remove_model(candidate.version, actor=ACTOR)
            raise
        load_watchlist(store, candidate)
        load_customers(store, candidate, _MAX_PRECOMPUTED_VOICEPRINTS)
        return candidate

    def _check_candidate(
        self, candidate: Model, status: CalibrationStatus, *, must_pass: bool
    ) -> None:
        # The live check of a model that fits the enrollments applies until samples overrule it.
        previous = NO_LIVE_CHECK if status.enrollment.threshold_offset is None else status.live
        enrollment = run_enrollment_check(self._store, candidate, self._rate)
        live = run_live_check(self._store, candidate, self._rate, previous=previous)
        for name, check in (("enrollment", enrollment), ("live", live)):
            if must_pass and check.threshold_offset is None:
                raise BadInput(f"the adapted model fails the {name} check: {check.reason}")
        self._store.calibrations.save_check(candidate.version, self._rate, "live", live)
        self._store.calibrations.save_check(candidate.version, self._rate, "enrollment", enrollment)

    def _find_fallback(self, model: Model) -> str:
        """Return the rollback target, or else `model` without its speaker component."""
        try:
            return self._store.models.get_previous_version()
        except BadInput:
            confidence = model.confidence if model.has_confidence else None
            fallback = Model.from_components(model.inventory, None, confidence)
            self._store.models.register_model(fallback)
            return fallback.version

    def _activate_model(self, version: str, former: Model, reason: str) -> None:
        self._store.models.activate_model(
            version, actor=ACTOR, reason=reason, expected_version=former.version
        )
        log.info("activated model %s in place of %s (%s)", version, former.version, reason)

    def _record_failure(
        self, status: CalibrationStatus, population: Population, reason: str
    ) -> None:
        log.warning("adaptation failed: %s", reason)
        delay = 2 * self._failure.delay_seconds if self._failure else _FIRST_RETRY_SECONDS
        self._failure = _Failure(
            population, status.live.sampled_until, self._clock(), min(delay, _MAX_RETRY_SECONDS)
        )
        check = StoredCheck(threshold_offset=None, reason=reason)
        self._store.calibrations.save_check(status.version, self._rate, "adaptation", check)
        detail = {"model": status.version, "actor": ACTOR, "reason": reason}
        self._store.audit.write_record(
            AuditRecord(kind="model", outcome="adaptation_failed", detail=detail)
        )


def has_grown(adapted: AdaptedModel, status: CalibrationStatus) -> bool:
    """Return whether enough new customers have enrolled to fit a better model.

    A person's undetected second account cancels their voice in a model that is fitted to both. So
    a small population is not refitted while many new accounts repeat another's voice.
    """
    required_count = _GROWTH_FACTOR * adapted.customer_count
    if status.customer_count > MAX_CHECKED_CUSTOMERS:
        return status.customer_count >= required_count
    check = status.enrollment
    is_distinct = check.repeated_voice_fraction <= _MAX_REPEATED_VOICE_FRACTION
    duplicate_count = len(check.revisions) - check.customer_count  # accounts that share a call
    return is_distinct and status.customer_count - duplicate_count >= required_count
