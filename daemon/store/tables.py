"""The current schema. A change here requires a migration and a new `SCHEMA_REVISION`."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Double,
    ForeignKey,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
    true,
)

SCHEMA_REVISION = "0003"
VERSION_TABLE = "phonoprint_version"
SQLITE_PAGE_BYTES = 16384  # part of the stored format; see ErasableBinary
_OVERFLOW_PAYLOAD_BYTES = SQLITE_PAGE_BYTES - 4  # an overflow page starts with a page number
_ZERO_PREFIX = bytes(4096)  # exceeds SQLite's minimum B-tree payload, an eighth of a page
_UNPADDED_PREFIX = b"\1"
_LENGTH_BYTES = 4


class BinaryText(TypeDecorator[str]):
    """User-supplied text as UTF-8 bytes, because PostgreSQL's text type cannot contain NUL."""

    impl = LargeBinary
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> bytes | None:
        return None if value is None else value.encode(errors="surrogatepass")

    def process_result_value(self, value: Any, dialect: Dialect) -> str | None:
        return None if value is None else str(value, "utf-8", "surrogatepass")


class UnpaddedBytes(bytes):
    """A value for an `ErasableBinary` column that contains no speech, and so needs no padding."""


class ErasableBinary(TypeDecorator[bytes]):
    """Speech, or data derived from it, of which a delete must leave no copy.

    SQLite stores the start of a row in a B-tree page, where rebalancing leaves stale copies that
    `secure_delete` misses; it does erase overflow pages. The stored value is therefore a prefix of
    zeros, which stays in the B-tree, then the data, padding to whole overflow pages, and the data's
    length. Any later column of the table must be null whenever this one is not.
    """

    impl = LargeBinary
    cache_ok = True

    def process_bind_param(self, value: bytes | None, dialect: Dialect) -> bytes | None:
        if value is None or dialect.name != "sqlite":
            return value
        if isinstance(value, UnpaddedBytes):
            return _UNPADDED_PREFIX + value
        padding = bytes(-(len(value) + _LENGTH_BYTES) % _OVERFLOW_PAYLOAD_BYTES)
        return b"".join([_ZERO_PREFIX, value, padding, len(value).to_bytes(_LENGTH_BYTES)])

    def process_result_value(self, value: bytes | None, dialect: Dialect) -> bytes | None:
        if value is None or dialect.name != "sqlite":
            return value
        if value.startswith(_UNPADDED_PREFIX):
            return value.removeprefix(_UNPADDED_PREFIX)
        start, length = len(_ZERO_PREFIX), int.from_bytes(value[-_LENGTH_BYTES:])
        return value[start : start + length]


def _create_speaker_key() -> Column[int]:
    key = ForeignKey("speakers.revision", ondelete="CASCADE")
    return Column("revision", BigInteger, key, primary_key=True)


metadata = MetaData()

partitions = Table(
    "partitions",
    metadata,
    Column("queue", BinaryText, primary_key=True),
    Column("epoch", BigInteger, nullable=False),
    Column("header", ErasableBinary),
)
sessions = Table(
    "sessions",
    metadata,
    Column("queue", BinaryText, primary_key=True),
    Column("session", BinaryText, primary_key=True),
    Column("state", ErasableBinary, nullable=False),
)
# One row. Every change to speakers or models locks it first, so revisions commit in order.
head = Table(
    "head",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("revision", BigInteger, nullable=False),
    Column("forgotten_revision", BigInteger, nullable=False),  # the last one deleted from changes
    Column("active_model", Text),
    Column("configured_model", Text),
    # The last revision that changed the set of enrolled accounts, or their speech.
    Column("population_revision", BigInteger, nullable=False, server_default="0"),
)
changes = Table(
    "changes",
    metadata,
    Column("revision", BigInteger, primary_key=True, autoincrement=False),
    Column("watchlist", Boolean, nullable=False),
    Column("name", BinaryText, nullable=False),
    Column("time", Double, nullable=False, index=True),
)
# New speech replaces the row under a new revision, which deletes its calls and voiceprints.
speakers = Table(
    "speakers",
    metadata,
    Column("revision", BigInteger, primary_key=True, autoincrement=False),
    Column("watchlist", Boolean, nullable=False),
    Column("name", BinaryText, nullable=False),
    Column("opted_out", Boolean, nullable=False),
    Column("person", BinaryText, nullable=False),  # excluded from the model's background
    Column("created", Double, nullable=False),
    Column("updated", Double, nullable=False),
    Column("expires", Double, index=True),
    # False if the speech was stored without a model, and no model has accepted it yet.
    Column("voices_checked", Boolean, nullable=False, server_default=true()),
    # Sessions before this time claimed an earlier enrollment. Adding speech does not change it.
    Column("history_start", Double, nullable=False, server_default="0"),
    Column("locked_until", Double),
    UniqueConstraint("watchlist", "name", name="uq_speakers_name"),
)
# Accounts whose speech was deleted, until the models adapted to them have been removed.
removals = Table(
    "removals",
    metadata,
    Column("revision", BigInteger, primary_key=True, autoincrement=False),
    Column("name", BinaryText, nullable=False),
    Column("time", Double, nullable=False),
)
# An account's history is keyed by name, because adding speech changes the speaker's revision.
session_events = Table(
    "session_events",
    metadata,
    Column("id", BinaryText, primary_key=True),
    Column("speaker", BinaryText, index=True),  # null: an alert that belongs to no account
    Column("session", BinaryText, nullable=False, index=True),
    Column("time", Double, nullable=False),
    Column("expires", Double, nullable=False, index=True),
    Column("kind", Text, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("is_failure", Boolean, nullable=False),  # counts toward a lockout; an unlock clears it
)
fingerprints = Table(
    "fingerprints",
    metadata,
    Column("id", BinaryText, primary_key=True),
    Column("speaker", BinaryText, nullable=False, index=True),
    Column("time", Double, nullable=False),
    Column("expires", Double, nullable=False, index=True),
    Column("fingerprint", ErasableBinary, nullable=False),
)
calls = Table(
    "calls",
    metadata,
    _create_speaker_key(),
    Column("position", Integer, primary_key=True),
    Column("call", BinaryText, nullable=False),
    Column("speech", ErasableBinary, nullable=False),
)
voiceprints = Table(
    "voiceprints",
    metadata,
    _create_speaker_key(),
    Column("model", Text, primary_key=True),
    Column("voiceprint", ErasableBinary),  # null: this model cannot use the speech
    Column("refusal", Text),  # why it cannot. With both null, the voiceprint is computed again
)
models = Table(
    "models",
    metadata,
    Column("version", Text, primary_key=True),
    Column("registered", Double, nullable=False),
    Column("activation", BigInteger),  # orders the models that a rollback returns through
    Column("retired", Double),  # when it last stopped being active
    Column("archive", LargeBinary, nullable=False),
)
audit = Table(
    "audit",
    metadata,
    Column("id", BinaryText, primary_key=True),
    Column("time", Double, nullable=False, index=True),
    Column("kind", BinaryText, nullable=False),
    Column("speaker", BinaryText, index=True),
    Column("session", BinaryText),
    Column("outcome", BinaryText),
    Column("detail", Text, nullable=False),
)
calibration_checks = Table(
    "calibration_checks",
    metadata,
    Column("model", Text, primary_key=True),
    Column("rate", Double, primary_key=True),  # the false-accept rate; 0 is the model's own
    Column("kind", Text, primary_key=True),
    Column("threshold_offset", Double),  # copied from the result, for workers that poll it
    Column("result", Text, nullable=False),
)
call_samples = Table(
    "call_samples",
    metadata,
    Column("id", BinaryText, primary_key=True),
    Column(
        "revision",  # of the claimed account
        BigInteger,
        ForeignKey("speakers.revision", ondelete="CASCADE"),
        nullable=False,
        index=True,
    ),
    Column("time", Double, nullable=False),
    Column("is_failure", Boolean, nullable=False),
    Column("is_screened", Boolean, nullable=False),  # has been compared with the earlier failures
    Column("message", ErasableBinary, nullable=False),
)
adapted_models = Table(
    "adapted_models",
    metadata,
    Column("version", Text, ForeignKey("models.version", ondelete="CASCADE"), primary_key=True),
    Column("customer_count", BigInteger, nullable=False),  # enrolled when it was fitted
    Column("change_cursor", BigInteger, nullable=False),  # the revision that it was fitted at
    Column("revoked", Double),  # when it was found to contain a removed customer
)
# A table of its own, because updating a row would copy the archive.
adapted_archives = Table(
    "adapted_archives",
    metadata,
    Column("version", Text, ForeignKey("models.version", ondelete="CASCADE"), primary_key=True),
    Column("archive", ErasableBinary, nullable=False),
)
