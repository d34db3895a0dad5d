"""Format 5: site models, duplicates, takeover controls, call-backs, challenges and webhooks."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "5"
down_revision = "4"


def _add_encrypted_table(
    name: str, ref_column: sa.Column[str], *extra_columns: sa.Column[Any]
) -> None:
    op.create_table(
        name,
        sa.Column("id", sa.String, primary_key=True),
        ref_column,
        sa.Column("kind", sa.String, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        *extra_columns,
        sa.Column("sealed", sa.LargeBinary, nullable=False),
    )


def _add_takeover_controls() -> None:
    for name in ("voice_changed_at", "phones_changed_at"):
        op.add_column("speakers", sa.Column(name, sa.Double))
    op.execute("UPDATE speakers SET voice_changed_at = enrolled_at")
    op.add_column("codes", sa.Column("is_suspended", sa.Boolean))
    op.add_column("accounts", sa.Column("can_listen", sa.Boolean))
    op.create_table(
        "suspensions",
        sa.Column("ref", sa.String, primary_key=True),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("reason", sa.String, nullable=False),
    )
    speaker_key = sa.ForeignKey("speakers.ref", ondelete="CASCADE")
    _add_encrypted_table(
        "previous_values", sa.Column("ref", sa.String, speaker_key, nullable=False, index=True)
    )
    _add_encrypted_table(
        "approvals",
        sa.Column("ref", sa.String, nullable=False, index=True),
        sa.Column("state", sa.String, nullable=False, index=True),
        sa.Column("decided_by", sa.String),
        sa.Column("decided_at", sa.Double),
    )


def _add_login_controls() -> None:
    op.add_column("accounts", sa.Column("totp_id", sa.String))
    op.add_column("accounts", sa.Column("expires_at", sa.Double))
    op.add_column("accounts", sa.Column("networks", sa.JSON))
    _add_encrypted_table(
        "totp_secrets",
        sa.Column("ref", sa.String, nullable=False),
        sa.Column("last_step", sa.Integer, nullable=False),
    )


def upgrade() -> None:
    _add_takeover_controls()
    _add_challenge_table()
    _add_integration_tables()
    _add_login_controls()
    _add_duplicate_tables()
    _add_callback_table()
    _add_encrypted_table("site_models", sa.Column("ref", sa.String, nullable=False))
    model_key = sa.ForeignKey("site_models.id", ondelete="CASCADE")
    op.create_table(
        "site_model_speakers",
        sa.Column("model_id", sa.String, model_key, primary_key=True),
        sa.Column("ref", sa.String, primary_key=True, index=True),
    )


def _add_challenge_table() -> None:
    _add_encrypted_table(
        "challenges",
        sa.Column("ref", sa.String, nullable=False, index=True),
        sa.Column("call_id", sa.String),
    )


def _add_integration_tables() -> None:
    op.create_table(
        "webhook_events",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("ref", sa.String, nullable=False, index=True),
        sa.Column("kind", sa.String, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False, index=True),
        sa.Column("due_at", sa.Double, nullable=False, index=True),
        sa.Column("attempt_count", sa.Integer, nullable=False),
        sa.Column("last_error", sa.String),
        sa.Column("sealed", sa.LargeBinary, nullable=False),
    )
    _add_encrypted_table(
        "verdict_receipts", sa.Column("ref", sa.String, nullable=False, index=True)
    )
    op.create_table(
        "audit_log_queue",
        sa.Column("first_id", sa.String, primary_key=True),
        sa.Column("last_id", sa.String, nullable=False),
        sa.Column("at", sa.Double, nullable=False, index=True),
        sa.Column("writer", sa.String, nullable=False),
    )


def _add_duplicate_tables() -> None:
    speaker_key = sa.ForeignKey("speakers.ref", ondelete="CASCADE")
    _add_encrypted_table(
        "sketches", sa.Column("ref", sa.String, speaker_key, nullable=False, index=True)
    )
    op.create_table(
        "duplicates",
        sa.Column("ref", sa.String, primary_key=True),
        sa.Column("other_ref", sa.String, primary_key=True, index=True),
        sa.Column("score", sa.Double, nullable=False),
        sa.Column("found_at", sa.Double, nullable=False),
        sa.Column("reviewed_by", sa.String),
    )


def _add_callback_table() -> None:
    speaker_key = sa.ForeignKey("speakers.ref", ondelete="CASCADE")
    op.create_table(
        "callbacks",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("ref", sa.String, speaker_key, nullable=False, index=True),
        sa.Column("phone_ref", sa.String, nullable=False),
        sa.Column("language", sa.String),
        sa.Column("requested_by", sa.String, nullable=False),
        sa.Column("requested_at", sa.Double, nullable=False, index=True),
        sa.Column("state", sa.String, nullable=False),
        sa.Column("call_id", sa.String),
    )
