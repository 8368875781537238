"""Create the first schema."""

from typing import Any

from alembic import op
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Integer,
    LargeBinary,
    Text,
    UniqueConstraint,
)

revision = "0001"
down_revision = None


def _make_key(name: str, column_type: Any, *foreign_keys: ForeignKey) -> Column[Any]:
    return Column(name, column_type, *foreign_keys, primary_key=True, autoincrement=False)


def _make_column(name: str, column_type: Any, index: bool = False) -> Column[Any]:
    """Return a NOT NULL column."""
    return Column(name, column_type, nullable=False, index=index)


def _make_speaker_key() -> Column[Any]:
    return _make_key("revision", BigInteger, ForeignKey("speakers.revision", ondelete="CASCADE"))


def upgrade() -> None:
    """Create the tables, and the single row of `head`."""
    op.create_table(
        "partitions",
        _make_key("queue", LargeBinary),
        _make_column("epoch", BigInteger),
        Column("header", LargeBinary),
    )
    op.create_table(
        "sessions",
        _make_key("queue", LargeBinary),
        _make_key("session", LargeBinary),
        _make_column("state", LargeBinary),
    )
    op.create_table(
        "head",
        _make_key("id", Integer),
        _make_column("revision", BigInteger),
        _make_column("forgotten_revision", BigInteger),
        Column("active_model", Text),
        Column("configured_model", Text),
    )
    op.execute("INSERT INTO head (id, revision, forgotten_revision) VALUES (1, 0, 0)")
    op.create_table(
        "changes",
        _make_key("revision", BigInteger),
        _make_column("watchlist", Boolean),
        _make_column("name", LargeBinary),
        _make_column("time", Double, index=True),
    )
    op.create_table(
        "speakers",
        _make_key("revision", BigInteger),
        _make_column("watchlist", Boolean),
        _make_column("name", LargeBinary),
        _make_column("opted_out", Boolean),
        _make_column("person", LargeBinary),
        _make_column("created", Double),
        _make_column("updated", Double),
        Column("expires", Double, index=True),
        UniqueConstraint("watchlist", "name", name="uq_speakers_name"),
    )
    op.create_table(
        "calls",
        _make_speaker_key(),
        _make_key("position", Integer),
        _make_column("call", LargeBinary),
        _make_column("speech", LargeBinary),
    )
    op.create_table(
        "voiceprints",
        _make_speaker_key(),
        _make_key("model", Text),
        Column("voiceprint", LargeBinary),
    )
    op.create_table(
        "models",
        _make_key("version", Text),
        _make_column("registered", Double),
        Column("activation", BigInteger),
        Column("retired", Double),
        _make_column("archive", LargeBinary),
    )
    op.create_table(
        "audit",
        _make_key("id", LargeBinary),
        _make_column("time", Double, index=True),
        _make_column("kind", LargeBinary),
        Column("speaker", LargeBinary, index=True),
        Column("session", LargeBinary),
        Column("outcome", LargeBinary),
        _make_column("detail", Text),
    )
    if op.get_bind().dialect.name == "postgresql":
        # Compressing state that is replaced seconds later costs more than writing it.
        op.execute("ALTER TABLE sessions ALTER COLUMN state SET STORAGE EXTERNAL")
