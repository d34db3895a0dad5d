"""Format 2: the last trusted time, the watchlist, pilot labels, and more indexes on calls."""

import time

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    _add_clock()
    _add_marks()
    _add_remaining_schema()


def _add_clock() -> None:
    timestamps = op.create_table(
        "timestamps",
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    connection = op.get_bind()
    latest_times = [
        connection.scalar(sa.text(query))
        for query in ("SELECT max(started_at) FROM calls", "SELECT max(at) FROM audit")
    ]
    op.bulk_insert(
        timestamps, [{"name": "clock", "at": max(filter(None, latest_times), default=time.time())}]
    )
    # An enrolment is audited a moment after it is stored, in the same transaction.
    op.execute(
        "UPDATE erasures SET at = coalesce((SELECT max(audit.at) - 5 FROM audit "
        "WHERE audit.ref = erasures.ref AND action = 'enrol'), at) "
        "WHERE ref IN (SELECT ref FROM speakers WHERE state = 'expired')"
    )


def _add_encrypted_table(name: str, *foreign_keys: sa.ForeignKey) -> None:
    op.create_table(
        name,
        sa.Column("id", sa.String(), primary_key=True),
        sa.Column("ref", sa.String(), *foreign_keys, nullable=False, index=True),
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("sealed", sa.LargeBinary(), nullable=False),
    )


def _add_remaining_schema() -> None:
    _add_encrypted_table("embeddings", sa.ForeignKey("speakers.ref", ondelete="CASCADE"))
    foreign_key = sa.ForeignKey("suspects.id", ondelete="CASCADE")
    op.create_table(
        "pilot_labels",
        sa.Column("call_id", sa.String(), foreign_key, primary_key=True),
        sa.Column("ref", sa.String(), index=True),
    )
    op.add_column("speakers", sa.Column("consent_wording", sa.String()))
    op.add_column("accounts", sa.Column("must_change", sa.Boolean()))
    op.add_column("calls", sa.Column("pbx_call", sa.String()))
    op.add_column("calls", sa.Column("phone_ref", sa.String()))
    op.create_index("ix_calls_pbx_call", "calls", ["pbx_call"])
    op.create_index("ix_calls_phone_ref", "calls", ["phone_ref", "started_at"])
    op.create_index("ix_audit_actor", "audit", ["actor", "at"])
    op.create_index("ix_audit_actor_action", "audit", ["actor", "action", "at"])
    op.create_index("ix_audit_action", "audit", ["action", "at"])


def _add_marks() -> None:
    _add_encrypted_table("fraud_models")
    foreign_key = sa.ForeignKey("suspects.id", ondelete="CASCADE")
    op.create_table(
        "marks",
        sa.Column("call_id", sa.String(), foreign_key, primary_key=True),
        sa.Column("voice", sa.String(), nullable=False),
        sa.Column("marked_by", sa.String(), nullable=False),
        sa.Column("marked_at", sa.Double(), nullable=False),
        sa.Column("is_replay", sa.Boolean(), nullable=False),
    )
    audit_clause = (
        "FROM audit a WHERE a.ref = s.ref AND a.action = 'mark_fraud' AND a.detail = s.id"
    )
    op.execute(
        f"INSERT INTO marks SELECT s.id, s.id, coalesce((SELECT min(a.actor) {audit_clause}), ''), "
        f"coalesce((SELECT min(a.at) {audit_clause}), s.created_at), "
        "EXISTS (SELECT 1 FROM calls c WHERE c.id = s.id AND c.reason = 'replay') "
        "FROM suspects s WHERE s.kind = 'fraud'"
    )
