"""Session state, voiceprints, models and the audit log, in SQLite or PostgreSQL."""

from typing import Self

from phonoprint.daemon.store.audit import AuditRecord, AuditRepository
from phonoprint.daemon.store.calibrations import CalibrationRepository, SampleRepository
from phonoprint.daemon.store.changes import ChangeRepository, Changes
from phonoprint.daemon.store.database import Database
from phonoprint.daemon.store.history import HistoryRepository
from phonoprint.daemon.store.models import ModelRepository
from phonoprint.daemon.store.sessions import FencedError, PartitionState, SessionRepository
from phonoprint.daemon.store.speakers import SpeakerRepository
from phonoprint.daemon.store.tables import head
from phonoprint.daemon.store.voiceprints import VoiceprintRepository

__all__ = ["AuditRecord", "Changes", "FencedError", "PartitionState", "Store"]


class Store:
    """The repositories of one database, at `sqlite:///path` or `postgresql://...`.

    Thread-safe. Every repository method blocks, and raises `StoreError` if the database fails.
    """

    def __init__(self, url: str, *, create: bool = True) -> None:
        """Connect and migrate. Unless `create` is set, a missing SQLite file is a `BadInput`."""
        self.database = Database(url, create=create)
        self.audit = AuditRepository(self.database)
        self.calibrations = CalibrationRepository(self.database)
        self.samples = SampleRepository(self.database)
        self.changes = ChangeRepository(self.database)
        self.history = HistoryRepository(self.database, self.changes, self.audit)
        self.sessions = SessionRepository(self.database, self.audit, self.history)
        self.speakers = SpeakerRepository(self.database, self.changes, self.audit)
        self.models = ModelRepository(self.database, self.changes, self.audit)
        self.voiceprints = VoiceprintRepository(self.database)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the pooled connections."""
        self.database.close()

    def check_connection(self) -> None:
        """Raise `StoreError` unless the database answers a query, reconnecting if necessary."""
        with self.database.begin_read() as connection:
            connection.execute(head.select()).one()
