"""Runs the calibration checks on the stored speech, and derives the threshold offset from them.

These functions block on the store and on impostor trials, so a worker calls them off its I/O loop.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec import structs

from phonoprint.daemon.store import Store
from phonoprint.daemon.store.calibrations import SampleEntry, StoredCheck
from phonoprint.daemon.store.speakers import ConflictError
from phonoprint.data.call import Call
from phonoprint.speaker.options import MAX_CHECKED_CUSTOMERS
lazy from phonoprint.daemon.control.customers import load_customers
lazy from phonoprint.daemon.control.voiceprints import load_voiceprints
lazy from phonoprint.model import Model
lazy from phonoprint.speaker.calibration_check import check_calibration, check_live_calls
lazy from phonoprint.speaker.customers import Customer

NO_LIVE_CHECK = StoredCheck(threshold_offset=0.0, reason="too few live calls have been sampled")
_MIN_STABLE_CUSTOMERS, _MAX_CHANGED_FRACTION = 20, 0.1
_MAX_LIVE_ACCOUNTS, _MAX_LIVE_CALLS = 64, 128


def get_threshold_offset(
    store: Store, model: Model, rate: float | None, *, dry_run: bool = False
) -> float | None:
    """Return the z-scores to add to the threshold at `rate`, or None if nobody may be accepted.

    The result is the stricter of the enrollment check, which runs first if it is stale, and the
    live check, which a `dry_run` ignores.
    """
    checks = store.calibrations.get_checks(model.version, rate)
    enrollment = checks.get("enrollment")
    if enrollment is None or not is_check_fresh(enrollment, list_checked_revisions(store)):
        enrollment = run_enrollment_check(store, model, rate)
        store.calibrations.save_check(model.version, rate, "enrollment", enrollment)
    if dry_run or enrollment.threshold_offset is None:
        return enrollment.threshold_offset
    if (live := checks.get("live")) is None:  # a new model or rate must not evade the samples
        live = run_live_check(store, model, rate, previous=NO_LIVE_CHECK)
        store.calibrations.save_check(model.version, rate, "live", live)
    return combine_offsets(enrollment, live)


def combine_offsets(enrollment: StoredCheck, live: StoredCheck) -> float | None:
    """Return the stricter threshold offset; None is the strictest."""
    if enrollment.threshold_offset is None or live.threshold_offset is None:
        return None
    return max(enrollment.threshold_offset, live.threshold_offset)


def list_checked_revisions(store: Store) -> tuple[int, ...]:
    """Return the revisions of the accounts that an enrollment check would cover now."""
    return store.calibrations.list_newest_revisions(MAX_CHECKED_CUSTOMERS)


def is_check_fresh(check: StoredCheck, revisions: Sequence[int]) -> bool:
    """Return whether `check` covers `revisions`, or over 90% of at least 20."""
    checked, current = set(check.revisions), set(revisions)
    changed_count = max(len(checked - current), len(current - checked))
    count = min(len(checked), len(current))
    return changed_count == 0 or (
        count >= _MIN_STABLE_CUSTOMERS and changed_count < _MAX_CHANGED_FRACTION * count
    )


def run_enrollment_check(store: Store, model: Model, rate: float | None) -> StoredCheck:
    """Test the newest customers' enrollment calls against each other's voiceprints."""
    revisions = list_checked_revisions(store)
    if not revisions:
        return StoredCheck(threshold_offset=None, reason="no customer is enrolled")
    if model.speaker is None:
        reason = "there is no speaker model"
        return StoredCheck(threshold_offset=None, reason=reason, revisions=revisions)
    customers = load_customers(store, model, MAX_CHECKED_CUSTOMERS)
    return StoredCheck(
        **structs.asdict(check_calibration(model.speaker, customers, rate)),
        promised_rate=rate or model.speaker.false_accept_rate,
        revisions=revisions,
    )


def run_live_check(
    store: Store, model: Model, rate: float | None, *, previous: StoredCheck
) -> StoredCheck:
    """Test the newest samples against other customers' voiceprints.

    With too few trials the result is `previous`, so that losing samples never lowers the offset.
    """
    entries = store.samples.list_samples()
    if not entries or model.speaker is None:
        return previous
    check = check_live_calls(model.speaker, list(_iter_live_customers(store, model, entries)), rate)
    if check.measured_rate is None and check.threshold_offset is not None:
        return structs.replace(previous, sampled_until=entries[-1].time)
    return StoredCheck(**structs.asdict(check), sampled_until=entries[-1].time)


def _iter_live_customers(
    store: Store, model: Model, entries: Sequence[SampleEntry]
) -> Iterator[Customer]:
    """Yield the accounts that were claimed last, each with its two newest samples."""
    ids_by_claim: dict[str, list[str]] = {}
    for entry in reversed(entries[-_MAX_LIVE_CALLS:]):
        ids_by_claim.setdefault(entry.claim, []).append(entry.id)
    names = list(ids_by_claim)[:_MAX_LIVE_ACCOUNTS]
    for name, voiceprint in load_voiceprints(store, model, names).items():
        if isinstance(voiceprint, str) or not (speaker := store.speakers.get_speaker(name)):
            continue
        samples = map(store.samples.get_sample, ids_by_claim[name][:2])
        live_calls = [Call.from_bytes(sample.call) for sample in samples if sample]
        with suppress(ConflictError):  # the account was deleted meanwhile
            speech = store.speakers.get_speech(speaker.revision)
            calls = {call_id: Call.from_bytes(data) for call_id, data in speech.items()}
            yield Customer(name, speaker.person, calls, voiceprint, live_calls)
