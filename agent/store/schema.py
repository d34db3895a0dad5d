"""The tables. Times are Unix seconds. A `ref` is the keyed hash of a speaker's ID.

A change here needs a migration, and a new REVISION.
"""

from typing import Any

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
)

from agent.records import CSV_FIELDS

REVISION = "5"

metadata = MetaData()


def _define_column(name: str, column_type: Any, index: bool = False) -> Column[Any]:
    return Column(name, column_type, nullable=False, index=index)


def _define_ref_column(primary_key: bool = False, index: bool = False) -> Column[str]:
    foreign_key = ForeignKey("speakers.ref", ondelete="CASCADE")
    return Column("ref", String, foreign_key, nullable=False, primary_key=primary_key, index=index)


def _define_encrypted_table(name: str, ref_column: Column[str], *extra_items: Any) -> Table:
    """Return a table of encrypted values, each bound to its table, id, ref and kind."""
    return Table(
        name,
        metadata,
        Column("id", String, primary_key=True),
        ref_column,
        _define_column("kind", String),
        _define_column("created_at", Double),
        *extra_items,
        _define_column("sealed", LargeBinary),
    )


speakers = Table(
    "speakers",
    metadata,
    Column("ref", String, primary_key=True),
    Column("id", String, nullable=False, unique=True),
    _define_column("state", String),
    _define_column("any_phone", Boolean),
    _define_column("created_at", Double),
    Column("revision", String),  # random, and new whenever the recordings change
    Column("enrolled_at", Double),  # also the time of consent
    Column("consent_by", String),
    Column("consent_wording", String),  # The language and a digest of the consent prompt.
    Column("refreshed_at", Double),
    Column("used_at", Double, index=True),
    Column("suspended_at", Double),
    Column("suspension_reason", String),
    Column("reviewed_at", Double),  # when staff last resumed the voiceprint
    Column("voice_changed_at", Double),  # the last enrolment or revert
    Column("phones_changed_at", Double),
)

# Suspended IDs. There is no foreign key, so a suspension outlives the deletion of its speaker.
suspensions = Table(
    "suspensions",
    metadata,
    Column("ref", String, primary_key=True),
    _define_column("at", Double),
    _define_column("reason", String),
)

phones = Table(
    "phones",
    metadata,
    Column("number", String, primary_key=True),
    _define_ref_column(True, index=True),
)

codes = Table(
    "codes",
    metadata,
    _define_ref_column(primary_key=True),
    _define_column("digest", String),
    _define_column("replaces", Boolean),
    _define_column("expires_at", Double),
    _define_column("guesses_left", Integer),
    Column("is_suspended", Boolean),  # It was issued before the suspension of its ID.
)

secrets = _define_encrypted_table("secrets", _define_column("ref", String))
recordings = _define_encrypted_table("recordings", _define_ref_column(index=True))
fingerprints = _define_encrypted_table("fingerprints", _define_ref_column(index=True))
# The utterances of decided calls, by call ID.
suspects = _define_encrypted_table(
    "suspects",
    _define_column("ref", String, index=True),
    Index("ix_suspects_kind", "kind", "created_at"),
)
# Watchlist models. `ref` is the voice ID.
fraud_models = _define_encrypted_table("fraud_models", _define_column("ref", String, index=True))
# Enrolment embeddings, cached to speed up a rebuild. `kind` includes the engine version.
embeddings = _define_encrypted_table("embeddings", _define_ref_column(index=True))
# Snapshots of the engine's adaptation to the site. `kind` is the engine version and the words.
site_models = _define_encrypted_table("site_models", _define_column("ref", String))
# A short vector per speaker who has been screened for duplicates. `kind` is as in `site_models`.
sketches = _define_encrypted_table("sketches", _define_ref_column(index=True))
# Replaced enrolments and phones, which `revert` restores.
previous_values = _define_encrypted_table("previous_values", _define_ref_column(index=True))
# Approval requests. `id` is the request's number, and `kind` is its action.
approvals = _define_encrypted_table(
    "approvals",
    _define_column("ref", String, index=True),
    _define_column("state", String, index=True),
    Column("decided_by", String),
    Column("decided_at", Double),
)
# Open HTTP challenges. `id` is a keyed hash of the token, and `ref` may be of an unknown ID.
challenges = _define_encrypted_table(
    "challenges", _define_column("ref", String, index=True), Column("call_id", String)
)
# Undelivered webhook events. `kind` is the event's type, and `ref` may be empty.
webhook_events = _define_encrypted_table(
    "webhook_events",
    _define_column("ref", String, index=True),
    _define_column("due_at", Double, index=True),  # the next attempt, or the end of a lease
    _define_column("attempt_count", Integer),
    Column("last_error", String),
    Index("ix_webhook_events_created_at", "created_at"),
)
# Verdicts that were redeemed with an `Idempotency-Key`. `kind` is the outcome.
verdict_receipts = _define_encrypted_table(
    "verdict_receipts", _define_column("ref", String, index=True)
)
# `ref` is the account's name, and `last_step` is the time step of its latest accepted code.
totp_secrets = _define_encrypted_table(
    "totp_secrets", _define_column("ref", String), _define_column("last_step", Integer)
)
ENCRYPTED_TABLES = (
    secrets,
    challenges,
    totp_secrets,
    previous_values,
    approvals,
    recordings,
    fingerprints,
    suspects,
    fraud_models,
    embeddings,
    site_models,
    sketches,
    webhook_events,
    verdict_receipts,
)

# The speakers whose enrolments each site model was fitted to.
site_model_speakers = Table(
    "site_model_speakers",
    metadata,
    Column("model_id", String, ForeignKey("site_models.id", ondelete="CASCADE"), primary_key=True),
    Column("ref", String, primary_key=True, index=True),
)

# Pairs of speakers whose enrolments may be one voice. `ref` sorts before `other_ref`.
duplicates = Table(
    "duplicates",
    metadata,
    Column("ref", String, primary_key=True),
    Column("other_ref", String, primary_key=True, index=True),
    _define_column("score", Double),
    _define_column("found_at", Double),
    Column("reviewed_by", String),
)

# The true speaker of a pilot call. The ref is null if the caller is not a registered speaker.
pilot_labels = Table(
    "pilot_labels",
    metadata,
    Column("call_id", String, ForeignKey("suspects.id", ondelete="CASCADE"), primary_key=True),
    Column("ref", String, index=True),
)

marks = Table(
    "marks",
    metadata,
    Column("call_id", String, ForeignKey("suspects.id", ondelete="CASCADE"), primary_key=True),
    _define_column("voice", String),  # The ID of the first call with the same voice.
    _define_column("marked_by", String),
    _define_column("marked_at", Double),
    _define_column("is_replay", Boolean),
)

# Speakers whose voiceprints were erased on request, and their phones. In formats 1 to 3, an
# expired voiceprint also has a row, with the time of its enrolment.
erasures = Table(
    "erasures", metadata, Column("ref", String, primary_key=True), _define_column("at", Double)
)

# The latest journalled change of each kind to each subject. `journal.Kind` describes the values.
changes = Table(
    "changes",
    metadata,
    Column("kind", String, primary_key=True),
    Column("subject", String, primary_key=True),
    _define_column("version", Double, index=True),
    _define_column("value", String),
)

# The latest record that each host has appended to its journal file.
journal_heads = Table(
    "journal_heads",
    metadata,
    Column("host", String, primary_key=True),
    _define_column("record_id", String),
    _define_column("version", Double),
)

UNJOURNALLED_UNTIL = "unjournalled_until"  # The journal is complete since this timestamp.
# Named timestamps, such as the last trusted clock reading.
timestamps = Table(
    "timestamps", metadata, Column("name", String, primary_key=True), _define_column("at", Double)
)

failures = Table(
    "failures",
    metadata,
    Column("call_id", String, primary_key=True),
    Column("subject", String, primary_key=True),
    _define_column("at", Double),
    _define_column("state", String),
    Index("ix_failures_subject", "subject", "at"),
)

locks = Table(
    "locks", metadata, Column("subject", String, primary_key=True), Column("until", Double)
)

calls = Table(
    "calls",
    metadata,
    Column("id", String, primary_key=True),
    _define_column("sip_call_id", String, index=True),
    _define_column("server", String),
    _define_column("source", String),
    _define_column("caller_name", String),
    _define_column("started_at", Double, index=True),
    _define_column("changed_at", Double, index=True),
    Column("ended_at", Double, index=True),
    Column("ref", String),
    Column("speaker", String),  # masked
    Column("outcome", String),
    Column("reason", String),
    Column("score", Double),
    Column("threshold", Double),
    Column("flagged", Boolean),
    Column("details", JSON),
    Column("decided_at", Double),
    Column("reference", String, key="verdict_digest"),  # Cleared when the token is redeemed.
    Column("pbx_call", String, index=True),  # The PBX's ID for the call.
    Column("phone_ref", String),  # The keyed hash of an asserted phone number.
    Index("ix_calls_phone_ref", "phone_ref", "started_at"),
    Index("ix_calls_reference", "verdict_digest"),
    Index("ix_calls_ref", "ref", "started_at"),
    Index("ix_calls_outcome", "outcome", "started_at"),
    Index("ix_calls_reason", "reason", "started_at"),
    Index("ix_calls_flagged", "flagged", "started_at"),
)
# A covering index for exports. SQLite only, because PostgreSQL limits the size of an index entry.
Index(
    "ix_calls_exported", calls.c.started_at, *(calls.c[n] for n in CSV_FIELDS if n != "started_at")
).ddl_if(dialect="sqlite")

# Requests to dial a speaker. `callbacks.CallbackRequest` describes the columns.
callbacks = Table(
    "callbacks",
    metadata,
    Column("id", String, primary_key=True),
    _define_ref_column(index=True),
    _define_column("phone_ref", String),
    Column("language", String),
    _define_column("requested_by", String),
    _define_column("requested_at", Double, index=True),
    _define_column("state", String),
    Column("call_id", String),
)

# Counts for the charts, which would otherwise read every decision.
tallies = Table(
    "tallies",
    metadata,
    Column("hour", Integer, primary_key=True),
    Column("outcome", String, primary_key=True),
    Column("reason", String, primary_key=True),
    Column("score", Integer, primary_key=True),
    _define_column("calls", Integer),
)

calibrations = Table(
    "calibrations",
    metadata,
    Column("engine", String, primary_key=True),
    _define_column("shift", Double),
)

audit = Table(
    "audit",
    metadata,
    Column("id", String, primary_key=True),
    _define_column("at", Double, index=True),
    _define_column("actor", String),
    _define_column("action", String),
    Column("ref", String),
    _define_column("detail", String),
    Index("ix_audit_ref", "ref", "at"),
    Index("ix_audit_actor", "actor", "at"),
    Index("ix_audit_actor_action", "actor", "action", "at"),
    Index("ix_audit_action", "action", "at"),
)

# Ranges of audit entries that no server has logged yet. `writer` names a host and a process.
audit_log_queue = Table(
    "audit_log_queue",
    metadata,
    Column("first_id", String, primary_key=True),
    _define_column("last_id", String),
    _define_column("at", Double, index=True),
    _define_column("writer", String),
)

accounts = Table(
    "accounts",
    metadata,
    Column("name", String, primary_key=True),
    _define_column("role", String),
    _define_column("kind", String),
    _define_column("digest", String, index=True),
    Column("must_change", Boolean),  # Another user set the password.
    Column("can_listen", Boolean),  # If null, the role decides.
    Column("totp_id", String),
    # An API key's limits never change, so the journalled digest also identifies them.
    Column("expires_at", Double),
    Column("networks", JSON),
)

sessions = Table(
    "sessions",
    metadata,
    Column("digest", String, primary_key=True),
    Column("name", String, ForeignKey("accounts.name", ondelete="CASCADE"), nullable=False),
    _define_column("expires_at", Double),
)
