"""Whether the service accepts callers, and if not, why and what is still needed."""

from typing import Literal, NamedTuple

from phonoprint.daemon.calibration.thresholds import NO_LIVE_CHECK, combine_offsets
from phonoprint.daemon.store import Store
from phonoprint.daemon.store.calibrations import StoredCheck
from phonoprint.speaker.options import MIN_ADAPTATION_CUSTOMERS

Cause = Literal["none", "too_few_customers", "enrollment_check", "live_check"]
_NO_ENROLLMENT_CHECK = StoredCheck(threshold_offset=None, reason="the model has not been checked")


class CalibrationStatus(NamedTuple):
    """The stored checks of model `version`, and the last failed attempt to replace it."""

    version: str
    customer_count: int
    enrollment: StoredCheck
    live: StoredCheck
    failed_adaptation: StoredCheck | None

    @property
    def threshold_offset(self) -> float | None:
        """The offset that live calls get; None if nobody is accepted."""
        return combine_offsets(self.enrollment, self.live)

    @property
    def missing_customer_count(self) -> int:
        """The number of enrollments that are still needed before an adaptation can start."""
        return max(MIN_ADAPTATION_CUSTOMERS - self.customer_count, 0)

    @property
    def cause(self) -> Cause:
        """Why nobody is accepted, as a metric's label."""
        if self.enrollment.threshold_offset is None:
            return "too_few_customers" if self.missing_customer_count else "enrollment_check"
        return "live_check" if self.live.threshold_offset is None else "none"

    @property
    def reason(self) -> str:
        """The explanation of the failed check, or of the enrollment check if none has failed."""
        is_live = self.cause == "live_check"
        return f"on live calls, {self.live.reason}" if is_live else self.enrollment.reason

    def describe_remedy(self, *, auto_adapt: bool) -> str:
        """Return what is still needed before an uncalibrated service accepts callers."""
        if count := self.missing_customer_count:
            step = "the service then adapts by itself" if auto_adapt else "then run adapt --store"
            return f"enroll at least {count} more customers; {step}"
        if not auto_adapt:
            return "auto_adapt is off: run adapt --store, then model activate"
        if self.failed_adaptation:
            reason = self.failed_adaptation.reason
            return f"the last adaptation failed ({reason}); it is retried after more enrollments"
        return "the monitor adapts within minutes, unless a model was rolled back in the last day"


def load_status(
    store: Store, version: str, rate: float | None, customer_count: int
) -> CalibrationStatus:
    """Read the status of model `version` at false-accept `rate`. This runs no check."""
    checks = store.calibrations.get_checks(version, rate)
    return CalibrationStatus(
        version=version,
        customer_count=customer_count,
        enrollment=checks.get("enrollment", _NO_ENROLLMENT_CHECK),
        live=checks.get("live", NO_LIVE_CHECK),
        failed_adaptation=checks.get("adaptation"),
    )
