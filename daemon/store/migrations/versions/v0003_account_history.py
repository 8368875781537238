"""Add the history of accounts, the record of removed accounts, and reasons for refused speech."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, LargeBinary, Text, true

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    """Add the tables and columns. Existing speech counts as checked for several voices."""
    op.add_column(
        "head", Column("population_revision", BigInteger, nullable=False, server_default="0")
    )
    op.execute("UPDATE head SET population_revision = revision")
    op.add_column(
        "speakers", Column("voices_checked", Boolean, nullable=False, server_default=true())
    )
    op.add_column("speakers", Column("history_start", Double, nullable=False, server_default="0"))
    op.add_column("speakers", Column("locked_until", Double))
    op.add_column("voiceprints", Column("refusal", Text))
    op.create_table(
        "removals",
        Column("revision", BigInteger, primary_key=True, autoincrement=False),
        Column("name", LargeBinary, nullable=False),
        Column("time", Double, nullable=False),
    )
    op.create_table(
        "session_events",
        Column("id", LargeBinary, primary_key=True),
        Column("speaker", LargeBinary, index=True),
        Column("session", LargeBinary, nullable=False, index=True),
        Column("time", Double, nullable=False),
        Column("expires", Double, nullable=False, index=True),
        Column("kind", Text, nullable=False),
        Column("outcome", Text, nullable=False),
        Column("is_failure", Boolean, nullable=False),
    )
    op.create_table(
        "fingerprints",
        Column("id", LargeBinary, primary_key=True),
        Column("speaker", LargeBinary, nullable=False, index=True),
        Column("time", Double, nullable=False),
        Column("expires", Double, nullable=False, index=True),
        Column("fingerprint", LargeBinary, nullable=False),
    )
