"""Add calibration checks, samples of live calls and adapted models."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, ForeignKey, LargeBinary, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    """Create the tables, which start empty."""
    op.create_table(
        "calibration_checks",
        Column("model", Text, primary_key=True),
        Column("rate", Double, primary_key=True),
        Column("kind", Text, primary_key=True),
        Column("threshold_offset", Double),
        Column("result", Text, nullable=False),
    )
    speaker_key = ForeignKey("speakers.revision", ondelete="CASCADE")
    op.create_table(
        "call_samples",
        Column("id", LargeBinary, primary_key=True),
        Column("revision", BigInteger, speaker_key, nullable=False, index=True),
        Column("time", Double, nullable=False),
        Column("is_failure", Boolean, nullable=False),
        Column("is_screened", Boolean, nullable=False),
        Column("message", LargeBinary, nullable=False),
    )
    op.create_table(
        "adapted_models",
        Column("version", Text, ForeignKey("models.version", ondelete="CASCADE"), primary_key=True),
        Column("customer_count", BigInteger, nullable=False),
        Column("change_cursor", BigInteger, nullable=False),
        Column("revoked", Double),
    )
    op.create_table(
        "adapted_archives",
        Column("version", Text, ForeignKey("models.version", ondelete="CASCADE"), primary_key=True),
        Column("archive", LargeBinary, nullable=False),
    )
