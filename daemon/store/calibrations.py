"""The results of calibration checks, and the samples of live calls that they test."""

from typing import Literal, NamedTuple

import msgspec
from sqlalchemy import delete, select, update

from phonoprint.daemon.store.database import Database
from phonoprint.daemon.store.speakers import is_unexpired
from phonoprint.daemon.store.tables import calibration_checks, call_samples, speakers
from phonoprint.schemas.codec import encode_message
from phonoprint.schemas.samples import CALL_SAMPLES, CallSample

CheckKind = Literal["enrollment", "live", "adaptation"]  # the last is stored only if it fails
MAX_SAMPLES_PER_GROUP = 300  # failed attempts are one group, and all other calls the second
SAMPLE_LIFETIME_SECONDS = 23 * 3600
_MODEL_DEFAULT_RATE = 0.0
_IS_ACCOUNT = ~speakers.c.watchlist & ~speakers.c.opted_out


class StoredCheck(msgspec.Struct, frozen=True, kw_only=True):
    """A `CalibrationCheck` and its inputs. Reading one does not import the speaker models."""

    threshold_offset: float | None
    reason: str
    customer_count: int = 0
    trial_count: int = 0
    measured_rate: float | None = None
    repeated_voice_fraction: float = 0.0
    promised_rate: float | None = None
    revisions: tuple[int, ...] = ()  # of the accounts that an enrollment check covers
    sampled_until: float = 0.0  # the Unix time of the newest sample that a live check has seen


class SampleEntry(NamedTuple):
    """A stored sample without its speech. `time` is the Unix time at which it was stored."""

    id: str
    claim: str
    time: float
    is_failure: bool
    is_screened: bool


class CalibrationRepository:
    """Stores the latest check of each kind, by model version and false-accept rate."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def get_checks(self, version: str, rate: float | None) -> dict[CheckKind, StoredCheck]:
        """Return the stored checks by kind. A `rate` of None is the model's own."""
        query = select(calibration_checks).filter_by(
            model=version, rate=rate or _MODEL_DEFAULT_RATE
        )
        with self._database.begin_read() as connection:
            rows = connection.execute(query).all()
        return {row.kind: msgspec.json.decode(row.result, type=StoredCheck) for row in rows}

    def save_check(
        self, version: str, rate: float | None, kind: CheckKind, check: StoredCheck
    ) -> None:
        """Replace the check of this `kind`."""
        key = {"model": version, "rate": rate or _MODEL_DEFAULT_RATE, "kind": kind}
        values = {
            "threshold_offset": check.threshold_offset,
            "result": msgspec.json.encode(check).decode(),
        }
        insert = self._database.backend.insert(calibration_checks).values(key | values)
        with self._database.begin_write() as connection:
            connection.execute(insert.on_conflict_do_update(index_elements=list(key), set_=values))

    def get_offsets(self) -> set[tuple[object, ...]]:
        """Return every check's key and threshold offset, for detecting a change."""
        query = select(*calibration_checks.c["model", "rate", "kind", "threshold_offset"])
        with self._database.begin_read() as connection:
            return {tuple(row) for row in connection.execute(query)}

    def list_newest_revisions(self, limit: int) -> tuple[int, ...]:
        """Return the revisions of the last `limit` enrolled accounts, newest first."""
        query = select(speakers.c.revision).where(_IS_ACCOUNT, is_unexpired())
        with self._database.begin_read() as connection:
            return tuple(
                connection.scalars(query.order_by(speakers.c.revision.desc()).limit(limit))
            )


class SampleRepository:
    """Stores a bounded number of samples. Deleting an account deletes those that claimed it."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def save_sample(self, sample: CallSample, *, now: float) -> None:
        """Store `sample` unless it is stored or its account is gone, and evict the oldest."""
        account_query = select(speakers.c.revision).where(
            _IS_ACCOUNT, is_unexpired(), speakers.c.name == sample.claim
        )
        evicted_ids = (
            select(call_samples.c.id)
            .filter_by(is_failure=sample.is_failure)
            .order_by(call_samples.c.time.desc())
            .offset(MAX_SAMPLES_PER_GROUP)
        )
        with self._database.begin_write() as connection:
            if (revision := connection.scalar(account_query.with_for_update(read=True))) is None:
                return
            row = {
                "id": f"{sample.context.session}/{sample.context.serial}",
                "revision": revision,
                "time": now,
                "is_failure": sample.is_failure,
                "is_screened": False,
                "message": encode_message(sample),
            }
            insert = self._database.backend.insert(call_samples)
            connection.execute(insert.on_conflict_do_nothing(), row)
            connection.execute(delete(call_samples).where(call_samples.c.id.in_(evicted_ids)))

    def list_samples(self) -> list[SampleEntry]:
        """Describe every sample, oldest first."""
        columns = call_samples.c["id", "time", "is_failure", "is_screened"]
        query = (
            select(*columns, speakers.c.name.label("claim"))
            .join(speakers)
            .order_by(call_samples.c.time, call_samples.c.id)
        )
        with self._database.begin_read() as connection:
            return [SampleEntry(**row._asdict()) for row in connection.execute(query)]

    def get_sample(self, sample_id: str) -> CallSample | None:
        """Return the sample with its speech, or None if it has been deleted."""
        with self._database.begin_read() as connection:
            message = connection.scalar(select(call_samples.c.message).filter_by(id=sample_id))
        return None if message is None else CALL_SAMPLES.decode(message)

    def mark_screened(self, sample_id: str) -> None:
        """Record that the sample has been compared with the earlier failed attempts."""
        statement = update(call_samples).filter_by(id=sample_id).values(is_screened=True)
        with self._database.begin_write() as connection:
            connection.execute(statement)

    def delete_expired_samples(self, *, now: float) -> None:
        """Delete the samples that are older than `SAMPLE_LIFETIME_SECONDS` at Unix time `now`."""
        is_expired = call_samples.c.time <= now - SAMPLE_LIFETIME_SECONDS
        with self._database.begin_read() as connection:
            if connection.scalar(select(call_samples.c.id).where(is_expired).limit(1)) is None:
                return
        with self._database.begin_write() as connection:
            connection.execute(delete(call_samples).where(is_expired))
