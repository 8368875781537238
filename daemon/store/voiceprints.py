"""Serialized voiceprints, by speaker revision and model version."""

from collections.abc import Collection
from itertools import batched
from typing import NamedTuple

from sqlalchemy import ColumnElement, select, update

from phonoprint.daemon.store.database import MAX_NAMES_PER_QUERY, Database
from phonoprint.daemon.store.speakers import ConflictError, is_enrolled_account, is_unexpired
from phonoprint.daemon.store.tables import speakers, voiceprints


class VoiceprintEntry(NamedTuple):
    """An unexpired speaker, and their voiceprint `data` under one model, if it is stored."""

    name: str
    revision: int
    person: str
    opted_out: bool
    voices_checked: bool
    locked_until: float | None
    data: bytes | None
    refusal: str | None  # the outcome with which the model refused the speech


class VoiceprintRepository:
    """Reads and writes voiceprints; `daemon.control.voiceprints` computes them."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def get_entries(
        self, model_version: str, *, watchlist: bool, names: Collection[str] | None
    ) -> list[VoiceprintEntry]:
        """Return the entries of those `names` that exist. None selects all, in order of name."""
        is_in_group = speakers.c.watchlist == watchlist
        if names is None:
            return self._query_entries(model_version, is_in_group)
        return [
            entry
            for batch in batched(names, MAX_NAMES_PER_QUERY, strict=False)
            for entry in self._query_entries(model_version, is_in_group, speakers.c.name.in_(batch))
        ]

    def get_entries_without_data(self, model_version: str) -> list[VoiceprintEntry]:
        """Return the enrolled speakers and watchlist entries that have no voiceprint."""
        has_no_data = voiceprints.c.voiceprint.is_(None)
        return self._query_entries(model_version, ~speakers.c.opted_out, has_no_data)

    def get_latest_accounts(self, model_version: str, limit: int) -> list[VoiceprintEntry]:
        """Return the entries of the last `limit` accounts to be enrolled, oldest first."""
        latest = select(speakers.c.revision).where(is_enrolled_account()).correlate(None)
        latest = latest.order_by(speakers.c.revision.desc()).limit(limit)
        entries = self._query_entries(model_version, speakers.c.revision.in_(latest))
        return sorted(entries, key=lambda entry: entry.revision)

    def save_voiceprint(self, revision: int, model_version: str, data: bytes) -> None:
        """Store `data`. Raises `ConflictError` if the speaker's `revision` no longer exists."""
        self._save_row(revision, model_version, voiceprint=data, refusal=None)

    def save_refusal(self, revision: int, model_version: str, outcome: str) -> None:
        """Store why the model cannot use the speech. Raises as `save_voiceprint` does."""
        self._save_row(revision, model_version, voiceprint=None, refusal=outcome)

    def _save_row(
        self, revision: int, model_version: str, *, voiceprint: bytes | None, refusal: str | None
    ) -> None:
        insert = self._database.backend.insert(voiceprints).values(
            revision=revision, model=model_version, voiceprint=voiceprint, refusal=refusal
        )
        upsert = insert.on_conflict_do_update(
            index_elements=["revision", "model"],
            set_={"voiceprint": insert.excluded.voiceprint, "refusal": insert.excluded.refusal},
        )
        # The update also locks the speaker's row against deletion.
        mark_checked = (
            update(speakers)
            .filter_by(revision=revision)
            .values(voices_checked=speakers.c.voices_checked if refusal else True)
        )
        with self._database.begin_write() as connection:
            if not connection.execute(mark_checked).rowcount:
                raise ConflictError
            connection.execute(upsert)

    def _query_entries(
        self, model_version: str, *conditions: ColumnElement[bool]
    ) -> list[VoiceprintEntry]:
        is_same_speaker = voiceprints.c.revision == speakers.c.revision
        query = (
            select(*speakers.c["name", "revision", "person", "opted_out"])
            .add_columns(speakers.c.voices_checked, speakers.c.locked_until)
            .add_columns(voiceprints.c.voiceprint.label("data"), voiceprints.c.refusal)
            .outerjoin(voiceprints, is_same_speaker & (voiceprints.c.model == model_version))
            .where(is_unexpired(), *conditions)
            .order_by(speakers.c.name)
        )
        with self._database.begin_read() as connection:
            return [VoiceprintEntry(**row._asdict()) for row in connection.execute(query)]
