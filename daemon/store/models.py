"""Model archives, stored so that every host can load them, and their activation history."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    LargeBinary,
    delete,
    func,
    literal,
    select,
    update,
)

from phonoprint.daemon.store.audit import AuditRecord, AuditRepository
from phonoprint.daemon.store.changes import ChangeRepository
from phonoprint.daemon.store.database import Database
from phonoprint.daemon.store.tables import (
    adapted_archives,
    adapted_models,
    calibration_checks,
    head,
    models,
    partitions,
    sessions,
    speakers,
    voiceprints,
)
from phonoprint.errors import BadInput
from phonoprint.schemas import limits
lazy from phonoprint.model import Model

REMOVAL_DELAY_SECONDS = 2 * limits.MAX_CALL_SECONDS
_ACTIVE_VERSION = select(head.c.active_model)
_REVOKED_VERSIONS = select(adapted_models.c.version).where(adapted_models.c.revoked.is_not(None))
_PREVIOUS_VERSION = (
    select(models.c.version)
    .where(models.c.activation.is_not(None), models.c.version.not_in(_REVOKED_VERSIONS))
    .where(models.c.version != _ACTIVE_VERSION.scalar_subquery())
    .order_by(models.c.activation.desc())
    .limit(1)
)
_ALL_ARCHIVES = models.outerjoin(adapted_archives)


class Population(NamedTuple):
    """The enrolled customers at one `revision` of the store."""

    revision: int
    customer_count: int


class AdaptedModel(NamedTuple):
    """A stored model that contains customers' voice statistics. Times are Unix times."""

    customer_count: int  # enrolled when it was fitted
    change_cursor: int  # the store's revision when it was fitted
    registered: float
    retired: float | None  # when it last stopped being active
    revoked: float | None  # when it was found to contain a removed customer


class StoredModel(NamedTuple):
    """One line of `phonoprint model list`."""

    version: str
    status: str  # active, previous (the target of a rollback), revoked or stored
    registered: float  # Unix time
    byte_count: int
    voiceprint_count: int


class ModelRepository:
    """Stores models, and selects the active one, which new sessions use.

    A method that is given an unknown `version` raises `BadInput`.
    """

    def __init__(
        self, database: Database, changes: ChangeRepository, audit: AuditRepository
    ) -> None:
        self._database, self._changes, self._audit = database, changes, audit

    def register_model(self, model: Model, population: Population | None = None) -> None:
        """Store `model` without activating it, unless its version is already stored.

        `population` is what an adapted model was just fitted to; the default is the current one.
        """
        key = {"version": model.version}
        with self._database.begin_read() as connection:
            is_stored = connection.scalar(select(models.c.version).filter_by(**key))
        if is_stored and population is None:
            return
        fitted_count = model.speaker.adapted_customer_count if model.speaker else 0
        archive, insert = model.to_bytes(), self._database.backend.insert
        row = {"registered": time.time(), "archive": b"" if fitted_count else archive}
        with self._database.begin_write() as connection:
            connection.execute(insert(models).on_conflict_do_nothing(), key | row)
            if not fitted_count:
                return
            statement = insert(adapted_archives).on_conflict_do_nothing()
            connection.execute(statement, key | {"archive": archive})
            # A fit can repeat a revoked version, if its removed customer has enrolled again.
            revision, customer_count = population or _query_population(connection)
            state = {"change_cursor": revision, "customer_count": max(customer_count, fitted_count)}
            connection.execute(delete(adapted_models).filter_by(**key))
            connection.execute(insert(adapted_models), key | state)

    def load_model(self, version: str) -> Model:
        """Read and decode the archive of `version`."""
        query = select(models.c.archive, adapted_archives.c.archive.label("adapted_archive"))
        with self._database.begin_read() as connection:
            query = query.select_from(_ALL_ARCHIVES).where(models.c.version == version)
            if (row := connection.execute(query).first()) is None:
                raise _create_unknown_model_error(version)
        return Model.from_bytes(row.adapted_archive or row.archive, f"model {version}")

    def get_adapted_models(self) -> dict[str, AdaptedModel]:
        """Describe the adapted models by version."""
        query = select(adapted_models, models.c.registered, models.c.retired).join(models)
        with self._database.begin_read() as connection:
            rows = [row._asdict() for row in connection.execute(query)]
        return {row.pop("version"): AdaptedModel(**row) for row in rows}

    def get_rollback_time(self) -> float | None:
        """Return the Unix time of the rollback that activated the active model, if one did."""
        query = select(models.c.activation).filter_by(version=_ACTIVE_VERSION.scalar_subquery())
        with self._database.begin_read() as connection:
            revision = connection.scalar(query)
        record = self._audit.get_record(_format_record_id(revision or 0))
        return record.time if record and record.outcome == "rolled_back" else None

    def is_model_in_checkpoints(self, version: str) -> bool:
        """Return whether a stored session, or a partition's unconfirmed output, names `version`."""
        with self._database.begin_read() as connection:
            return any(
                connection.scalar(select(func.count()).where(self._find_bytes(column, version) > 0))
                for column in (sessions.c.state, partitions.c.header)
            )

    def get_active_version(self) -> str | None:
        """Return the active model's version, or None if no model has been activated."""
        return self._changes.get_changes(None).active_model

    def get_previous_version(self) -> str:
        """Return the version that a rollback would activate, or raise `BadInput`."""
        with self._database.begin_read() as connection:
            version: str | None = connection.scalar(_PREVIOUS_VERSION)
        if version is None:
            raise BadInput("there is no earlier model to roll back to")
        return version

    def list_models(self) -> list[StoredModel]:
        """Describe every stored model, in order of registration."""
        voiceprint_count = select(func.count()).where(voiceprints.c.model == models.c.version)
        archive = func.coalesce(adapted_archives.c.archive, models.c.archive)
        query = select(
            models.c.version,
            models.c.registered,
            func.length(archive).label("byte_count"),
            voiceprint_count.scalar_subquery().label("voiceprint_count"),
        )
        with self._database.begin_read() as connection:
            status = dict.fromkeys(connection.scalars(_REVOKED_VERSIONS), "revoked")
            status[connection.scalar(_PREVIOUS_VERSION)] = "previous"
            status[connection.scalar(_ACTIVE_VERSION)] = "active"
            query = query.select_from(_ALL_ARCHIVES).order_by(models.c.registered)
            rows = connection.execute(query).all()
        return [
            StoredModel(**row._asdict(), status=status.get(row.version, "stored")) for row in rows
        ]

    def activate_model(
        self, version: str, *, expected_version: str | None = None, **detail: str
    ) -> None:
        """Make `version` the active model, unless another has replaced `expected_version`.

        `detail`, such as the `actor`, goes into the audit record.
        """
        with self._changes.begin_change() as (connection, revision):
            if expected_version not in (None, connection.scalar(_ACTIVE_VERSION)):
                raise _create_conflict_error()
            self._set_active_model(connection, revision, version, "activated", detail)

    def configure_model(self, model: Model) -> str:
        """Register the model given to `serve`, and return the active version.

        `model` is stored and activated only if `serve` was last given another. So a restart keeps
        a rollout or an adapted model, and does not restore a deleted one.
        """
        with self._database.begin_read() as connection:
            state = connection.execute(select(head)).one()
        if state.configured_model == model.version:
            return str(state.active_model)
        self.register_model(model)
        with self._changes.begin_change() as (connection, revision):
            connection.execute(update(head).values(configured_model=model.version))
            self._set_active_model(connection, revision, model.version, "configured", {})
        return model.version

    def roll_back_model(self, version: str, **detail: str) -> None:
        """Activate `version`, from `get_previous_version`. A second rollback goes further back."""
        with self._changes.begin_change() as (connection, revision):
            if connection.scalar(_PREVIOUS_VERSION) != version:
                raise _create_conflict_error()
            statement = update(models).filter_by(version=connection.scalar(_ACTIVE_VERSION))
            connection.execute(statement.values(activation=None))
            self._set_active_model(connection, revision, version, "rolled_back", detail)

    def revoke_model(self, version: str, **detail: str) -> None:
        """Mark an adapted model as containing a removed customer. It cannot be activated again."""
        statement = update(adapted_models).filter_by(version=version).values(revoked=time.time())
        with self._changes.begin_change() as (connection, revision):
            connection.execute(statement)
            self._insert_audit_record(connection, revision, version, "revoked", detail)

    def remove_model(self, version: str, *, is_unused: bool = False, **detail: str) -> None:
        """Delete `version`, its voiceprints and its checks.

        Raises `BadInput` while a session may still use it, since a worker that takes over must load
        it. With `is_unused`, the caller has established that no session does.
        """
        with self._changes.begin_change() as (connection, revision):
            if connection.scalar(_ACTIVE_VERSION) == version:
                raise BadInput(f"model {version} is active")
            retired = connection.scalar(select(models.c.retired).filter_by(version=version))
            hours = (retired + REMOVAL_DELAY_SECONDS - time.time()) / 3600 if retired else 0
            if hours > 0 and not is_unused:
                raise BadInput(
                    f"calls may still be using model {version}; retry in {hours:.1f} hours"
                )
            if not connection.execute(delete(models).filter_by(version=version)).rowcount:
                raise _create_unknown_model_error(version)
            for table in (voiceprints, calibration_checks):
                connection.execute(delete(table).filter_by(model=version))
            self._insert_audit_record(connection, revision, version, "removed", detail)

    def _find_bytes(self, column: Column[bytes], value: str) -> ColumnElement[int]:
        """Return the position of `value` in `column`, or 0 if it is absent."""
        parameter = literal(value.encode(), LargeBinary)
        if self._database.backend.url.get_backend_name() == "sqlite":
            return func.instr(column, parameter)
        return func.pg_catalog.position(column, parameter)

    def _set_active_model(
        self,
        connection: Connection,
        revision: int,
        version: str,
        outcome: str,
        detail: Mapping[str, object],
    ) -> None:
        if (former := connection.scalar(_ACTIVE_VERSION)) == version:
            return
        if version in connection.scalars(_REVOKED_VERSIONS).all():
            raise BadInput(f"model {version} contains a removed customer; run adapt again")
        statement = update(models).filter_by(version=version).values(activation=revision)
        if not connection.execute(statement).rowcount:
            raise _create_unknown_model_error(version)
        connection.execute(update(models).filter_by(version=former).values(retired=time.time()))
        connection.execute(update(head).values(active_model=version))
        self._insert_audit_record(
            connection, revision, version, outcome, {"former": former, **detail}
        )

    def _insert_audit_record(
        self,
        connection: Connection,
        revision: int,
        version: str,
        outcome: str,
        detail: Mapping[str, object],
    ) -> None:
        record = AuditRecord(
            id=_format_record_id(revision),
            kind="model",
            outcome=outcome,
            detail={"model": version, **detail},
        )
        self._audit.insert_records(connection, [record])


def _query_population(connection: Connection) -> Population:
    count = select(func.count()).where(~speakers.c.watchlist, ~speakers.c.opted_out)
    return Population(
        revision=connection.execute(select(head.c.revision)).scalar_one(),
        customer_count=connection.execute(count).scalar_one(),
    )


def _format_record_id(revision: int) -> str:
    return f"model/{revision}"


def _create_conflict_error() -> BadInput:
    return BadInput("the active model changed meanwhile; see `phonoprint model list`")


def _create_unknown_model_error(version: str) -> BadInput:
    return BadInput(f"the store has no model {version}; see `phonoprint model list`")
