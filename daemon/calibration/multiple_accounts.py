"""Finds one voice that has failed to verify as several accounts."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from phonoprint.daemon.store import AuditRecord, Store
from phonoprint.data.call import Call
from phonoprint.schemas.evidence import SessionContext
from phonoprint.schemas.results import Alert
from phonoprint.schemas.samples import CallSample
from phonoprint.speaker.options import MIN_SPEECH_SECONDS
lazy from phonoprint.model import Model
lazy from phonoprint.speaker import Voiceprint

MIN_CLAIMED_ACCOUNTS = 3
_MAX_SCREENINGS_PER_PASS = 20
# An alert needs two matches, so each may be false this many times as often as a watchlist match.
_MATCH_RATE_FACTOR = 10


class PendingAlert(NamedTuple):
    """An alert to publish. Every pass returns it again until `record_alert` is called."""

    sample_id: str
    context: SessionContext
    alert: Alert


class FailureScreener:
    """Compares each failed attempt with the stored failures that precede it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._voiceprints: dict[tuple[str, str], Voiceprint | None] = {}  # by version and sample id

    def screen_failures(self, model: Model, *, is_calibrated: bool) -> list[PendingAlert]:
        """Screen a batch of new failures. They wait while the scores are not calibrated."""
        failures = [entry for entry in self._store.samples.list_samples() if entry.is_failure]
        keys = {(model.version, entry.id) for entry in failures}
        self._voiceprints = {key: self._voiceprints[key] for key in self._voiceprints.keys() & keys}
        if not is_calibrated:
            return []
        alerts = []
        new_indices = [index for index, entry in enumerate(failures) if not entry.is_screened]
        for index in new_indices[:_MAX_SCREENINGS_PER_PASS]:
            entry = failures[index]
            claims = {other.id: other.claim for other in failures[:index]}
            sample = self._store.samples.get_sample(entry.id)
            if sample and self._matches_other_accounts(model, sample, claims):
                alerts.append(PendingAlert(entry.id, sample.context, _create_alert(sample)))
            else:
                self._store.samples.mark_screened(entry.id)
        return alerts

    def _matches_other_accounts(
        self, model: Model, sample: CallSample, claims: Mapping[str, str]
    ) -> bool:
        """Return whether the voice of `sample` made enough of the `claims`, given by sample id."""
        other_claims = {key: claim for key, claim in claims.items() if claim != sample.claim}
        if len(set(other_claims.values())) < MIN_CLAIMED_ACCOUNTS - 1:
            return False
        attempts = [
            (claim, voiceprint)
            for sample_id, claim in other_claims.items()
            if (voiceprint := self._get_voiceprint(model, sample_id))
        ]
        speaker_model, call = model.require_speaker(), Call.from_bytes(sample.call)
        for _ in range(MIN_CLAIMED_ACCOUNTS - 1):
            if not attempts:
                return False
            batch = speaker_model.stack_voiceprints([voiceprint for _, voiceprint in attempts])
            list_size = math.ceil(len(attempts) / _MATCH_RATE_FACTOR)
            if (index := speaker_model.find_watchlist_match(call, batch, list_size)) is None:
                return False
            matched_claim, _ = attempts[index]
            attempts = [(claim, other) for claim, other in attempts if claim != matched_claim]
        return True

    def _get_voiceprint(self, model: Model, sample_id: str) -> Voiceprint | None:
        if (key := (model.version, sample_id)) not in self._voiceprints:
            sample = self._store.samples.get_sample(sample_id)
            self._voiceprints[key] = _create_voiceprint(model, sample) if sample else None
        return self._voiceprints[key]


def record_alert(store: Store, pending: PendingAlert) -> None:
    """Audit an alert that the broker has confirmed, and stop returning it."""
    alert = pending.alert
    record = AuditRecord(
        id=f"{alert.id}/{pending.context.serial}",
        kind="alert",
        speaker=alert.claim,
        session=alert.session,
        outcome=alert.kind,
        detail=f"model {alert.model}",
    )
    store.audit.write_record(record)
    store.samples.mark_screened(pending.sample_id)


def _create_voiceprint(model: Model, sample: CallSample) -> Voiceprint | None:
    """Return the voiceprint of the sample's caller, or None if the speech is too short."""
    speaker_model, call = model.require_speaker(), Call.from_bytes(sample.call)
    if speaker_model.compute_speech_seconds(speaker_model.encode_call(call)) < MIN_SPEECH_SECONDS:
        return None
    return speaker_model.create_unchecked_voiceprint(call)


def _create_alert(sample: CallSample) -> Alert:
    context, streams = sample.context, Call.from_bytes(sample.call).streams.values()
    return Alert(
        id=f"{context.session}/alert-multiple_accounts",
        session=context.session,
        correlation_id=context.correlation_id,
        model=context.model,
        kind="multiple_accounts",
        claim=sample.claim,
        at=max((float(phones.ends[-1]) for phones in streams if len(phones)), default=0.0),
    )
