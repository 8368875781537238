"""The library's counterpart of the store: accounts, their history and their calibration."""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from phonoprint.model import Model
from phonoprint.speaker.options import MAX_CHECKED_CUSTOMERS
from phonoprint.workers.accounts import AccountLookup, ClaimedAccount
from phonoprint.workers.history import (
    MAX_RECENT_FINGERPRINTS,
    AcceptedCall,
    Attempt,
    HistoryRecord,
    compute_lockout_end,
)
from phonoprint.workers.policy import Policy
lazy from phonoprint.speaker import calibration_check
lazy from phonoprint.speaker.customers import Customer

log = logging.getLogger(__name__)
type _Customer = Customer  # a dataclass would resolve the bare name, and so load the module


@dataclass
class _Account:
    customer: _Customer
    failure_times: list[float] = field(default_factory=list)
    fingerprints: deque[bytes] = field(
        default_factory=lambda: deque(maxlen=MAX_RECENT_FINGERPRINTS)
    )


class MemoryAccounts:
    """Times are seconds on the caller's clock. The calibration is checked when it is next used."""

    def __init__(self, model: Model, policy: Policy) -> None:
        self._model, self._policy = model, policy
        self._accounts: dict[str, _Account] = {}  # in order of enrollment
        self._threshold_offset: float | None = None
        self._is_checked = False

    def __contains__(self, name: object) -> bool:
        return name in self._accounts

    def add_customer(self, customer: Customer) -> None:
        """Add an account with no history."""
        self._accounts[customer.name], self._is_checked = _Account(customer), False

    def delete_customer(self, name: str) -> None:
        """Delete an account and its history, if it exists."""
        if self._accounts.pop(name, None):
            self._is_checked = False

    def find_account(self, name: str, now: float) -> AccountLookup:
        """Look up a claim."""
        account = self._accounts.get(name)
        if account is None or account.customer.voiceprint is None:
            return "not_enrolled"
        if not self._is_checked:
            customers = [each.customer for each in self._accounts.values()]
            self._threshold_offset = compute_threshold_offset(
                self._model, customers, self._policy.false_accept_rate
            )
            self._is_checked = True
        return ClaimedAccount(
            voiceprints=[account.customer.voiceprint],
            threshold_offset=self._threshold_offset,
            recent_fingerprints=[*account.fingerprints],
            is_locked=now < compute_lockout_end(account.failure_times, self._policy),
        )

    def add_record(self, record: HistoryRecord, now: float) -> bool:
        """Add `record` to its account's history, and return whether it changes later lookups."""
        if (account := self._accounts.get(record.claim or "")) is None:
            return False
        if isinstance(record, AcceptedCall):
            account.fingerprints.append(record.fingerprint)
            return True
        if not (isinstance(record, Attempt) and record.is_failure):
            return False
        cutoff = now - self._policy.attempt_window_seconds - self._policy.lockout_seconds
        account.failure_times = [*(time for time in account.failure_times if time >= cutoff), now]
        return now < compute_lockout_end(account.failure_times, self._policy)


def compute_threshold_offset(
    model: Model, customers: Sequence[Customer], false_accept_rate: float | None
) -> float | None:
    """Check `model` against the last of `customers`. If it fails, log why and return None."""
    checked_customers = customers[-MAX_CHECKED_CUSTOMERS:]
    check = calibration_check.check_calibration(
        model.require_speaker(), checked_customers, false_accept_rate
    )
    if check.threshold_offset is None:
        log.warning("no caller is accepted (not_calibrated): %s", check.reason)
    return check.threshold_offset
