"""Reports failed store jobs in the log and in the worker's health."""

import logging

from phonoprint.errors import PhonoprintError
from phonoprint.workers.state_machine import format_error_location

log = logging.getLogger(__name__)
STORE_RETRY_SECONDS = 0.5


class StoreErrorReporter:
    """Tracks the error of each failing job, and logs an error once for as long as it persists."""

    def __init__(self) -> None:
        self._errors_by_job: dict[str, str] = {}

    @property
    def health_error(self) -> str:
        """The error of one failing job; empty if none is failing."""
        return next(iter(self._errors_by_job.values()), "")

    def record_result(self, job_name: str, error: BaseException | None) -> bool:
        """Record the latest result of `job_name`, and return whether it succeeded."""
        if error is None:
            self.clear_error(job_name)
            return True
        # The text of any other exception may quote a caller's words.
        message = str(error) if isinstance(error, PhonoprintError) else format_error_location(error)
        if message not in self._errors_by_job.values():
            log.warning("waiting for the store: %s", message)
        self._errors_by_job[job_name] = message
        return False

    def clear_error(self, job_name: str) -> None:
        """Stop reporting the error of `job_name`, if it has one."""
        self._errors_by_job.pop(job_name, None)
