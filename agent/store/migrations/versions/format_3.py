"""Format 3: an export index. Fingerprints also store band energy modulation, in unused bits."""

from alembic import op

revision = "3"
down_revision = "2"


def upgrade() -> None:
    if op.get_bind().dialect.name == "sqlite":
        columns = "started_at id outcome reason score threshold speaker ref source caller_name"
        op.create_index(
            "ix_calls_exported", "calls", [*columns.split(), "flagged", "sip_call_id", "pbx_call"]
        )
