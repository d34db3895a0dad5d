"""Format 4: a voiceprint can be suspended, and erasures and revocations are journalled."""

import sqlalchemy as sa
from alembic import op

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.add_column("speakers", sa.Column("suspended_at", sa.Double))
    op.add_column("speakers", sa.Column("suspension_reason", sa.String))
    op.add_column("speakers", sa.Column("reviewed_at", sa.Double))
    op.create_table(
        "changes",
        sa.Column("kind", sa.String, primary_key=True),
        sa.Column("subject", sa.String, primary_key=True),
        sa.Column("version", sa.Double, nullable=False, index=True),
        sa.Column("value", sa.String, nullable=False),
    )
    op.create_table(
        "journal_heads",
        sa.Column("host", sa.String, primary_key=True),
        sa.Column("record_id", sa.String, nullable=False),
        sa.Column("version", sa.Double, nullable=False),
    )
    _seed_changes()
    op.execute(
        "UPDATE calls SET caller_name = '' WHERE ref IN (SELECT ref FROM erasures "
        "WHERE ref NOT IN (SELECT ref FROM speakers WHERE state != 'opted_out'))"
    )


def _seed_changes() -> None:
    """Derive the erasures and enrolments. Earlier formats kept no record of any other change."""
    op.execute(
        "INSERT INTO changes SELECT 'erasure', erasures.ref, at, CASE "
        "WHEN state = 'opted_out' THEN 'opted_out' "
        "WHEN state IS NULL OR (created_at >= at AND state != 'expired') THEN 'deleted' "
        "ELSE '' END FROM erasures LEFT JOIN speakers ON speakers.ref = erasures.ref"
    )
    # Without a current voiceprint, the row in `erasures` still invalidates every earlier one.
    op.execute(
        "INSERT INTO changes SELECT 'enrolment', speakers.ref, coalesce(enrolled_at, at), '' "
        "FROM speakers LEFT JOIN erasures ON speakers.ref = erasures.ref "
        "WHERE coalesce(enrolled_at, at) IS NOT NULL"
    )
    op.execute(
        "INSERT INTO timestamps SELECT 'unjournalled_until', coalesce(max(at), 0) FROM audit"
    )
