"""A speaker's encrypted recordings, cached embeddings and replay fingerprints.

Embeddings can be recomputed from the recordings. Each kind of call has its own fingerprint quota,
so calls that consume no attempt cannot evict the other kinds.
"""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import Connection

from agent.errors import IntegrityError
from agent.policy.claims import State
from agent.redaction import mask_number
from agent.store import (
    call_audio,
    callbacks,
    duplicates,
    journal,
    schema,
    site_models,
    site_state,
    speakers,
    suspensions,
    webhook_events,
)
from agent.store import calls as call_records
from agent.store.database import acquire_locks
from agent.store.encryption import BytesByWord, pack_utterances, unpack_utterances
from agent.store.inserts import upsert_rows
from agent.store.journal import ChangeKind, record_change
from agent.store.schema import (
    calls,
    embeddings,
    erasures,
    fingerprints,
    phones,
    recordings,
    suspects,
)
from agent.store.store import Store

ENROLMENT_CALL, ACCEPTED_CALL, CONFIRMED_CALL = "enrolment", "accepted", "confirmed"
FAILED_CALL = "failed"  # The call consumed an attempt.
UNCOUNTED_CALL = "uncharged"  # The call consumed no attempt. The quota is per word.
_LEGACY_KIND = "other"  # Format 1 stored all other calls so, for each speaker on the phone.
MAX_FINGERPRINT_ROWS, MAX_ACCEPTED_ROWS = 10, 50  # The first applies to each other kind.

_SELECT_FINGERPRINTS = (
    fingerprints.select()
    .where(fingerprints.c.ref == sa.bindparam("who"))
    .order_by(fingerprints.c.created_at.desc())
)


@dataclass(frozen=True)
class StoredFingerprints:
    enrolment: dict[str, list[bytes]]  # The current enrolment. Empty if its row is corrupt.
    accepted: dict[str, list[bytes]]
    others: dict[str, list[bytes]]


def save_fingerprints(
    store: Store,
    connection: Connection,
    ref: str,
    kind: str,
    fingerprint_data: BytesByWord,
    call_id: str = "",
) -> None:
    rows, columns = {kind: fingerprint_data}, {}
    if kind == ENROLMENT_CALL:  # `read_fingerprints` takes the newest row as the current enrolment.
        columns["created_at"] = store.compute_latest_time(connection, fingerprints, ref)
    if kind == UNCOUNTED_CALL:
        rows = {f"{kind}:{word}": {word: items} for word, items in fingerprint_data.items()}
    for row_kind, items in rows.items():
        store.insert_bounded(
            connection,
            fingerprints,
            ref,
            row_kind,
            pack_utterances(items),
            MAX_ACCEPTED_ROWS if kind == ACCEPTED_CALL else MAX_FINGERPRINT_ROWS,
            call_id if kind == FAILED_CALL else "",
            columns,
        )


def read_fingerprints(
    store: Store, connection: Connection, ref: str, exclude_id: str = ""
) -> StoredFingerprints:
    """Return the fingerprints, skipping corrupt rows: an attacker could equally delete them."""
    result = StoredFingerprints(defaultdict(list), defaultdict(list), defaultdict(list))
    rows = connection.execute(_SELECT_FINGERPRINTS, {"who": ref}).all()
    enrolment_row = next((row for row in rows if row.kind == ENROLMENT_CALL), None)
    for row in (row for row in rows if row.id != exclude_id):
        if (data := store.try_decrypt_row(fingerprints, row)) is None:
            continue
        group = result.accepted if row.kind == ACCEPTED_CALL else result.others
        for word, items in unpack_utterances(data).items():
            (result.enrolment if row is enrolment_row else group)[word] += items
    return result


def delete_fingerprints(connection: Connection, ref: str, related_refs: Collection[str]) -> None:
    """Delete the fingerprints of `ref`, and format 1 rows of `related_refs` that may be theirs."""
    is_legacy = fingerprints.c.ref.in_(related_refs) & (fingerprints.c.kind == _LEGACY_KIND)
    connection.execute(fingerprints.delete().where((fingerprints.c.ref == ref) | is_legacy))


ENROLMENT = "enrolment"
# Adaptation audio comes from a high-confidence accept or a staff-confirmed false rejection.
# The first kind is stored, logged and displayed as "refresh".
ACCEPTED, CONFIRMED = "refresh", "confirmed"
MAX_ADAPTATIONS = 3  # Per kind.
# The columns of `speakers` that describe the voiceprint.
VOICEPRINT_COLUMNS = (
    *("revision", "enrolled_at", "consent_by", "consent_wording", "refreshed_at", "used_at"),
    *("suspended_at", "suspension_reason", "reviewed_at", "voice_changed_at"),
)

_SELECT_RECORDINGS = (
    recordings.select()
    .where(recordings.c.ref == sa.bindparam("who"))
    .order_by(recordings.c.kind, recordings.c.created_at.desc())
)


def save_enrolment(
    store: Store,
    connection: Connection,
    ref: str,
    audio: BytesByWord,
    fingerprint_data: BytesByWord,
    consent_by: str,
    consent_wording: str | None = None,
) -> None:
    """Replace any existing voiceprint. Its fingerprints stay, since its audio would still pass."""
    record_change(connection, ChangeKind.ENROLMENT, ref)
    delete_recordings(connection, ref)
    store.insert_value(connection, recordings, ref, ENROLMENT, pack_utterances(audio))
    save_fingerprints(store, connection, ref, ENROLMENT_CALL, fingerprint_data)
    speakers.cancel_code(connection, ref)
    speakers.update_speaker(
        connection,
        ref,
        state=State.ENROLLED,
        revision=speakers.generate_revision(),
        enrolled_at=(now := store.clock()),
        voice_changed_at=now,
        consent_by=consent_by,
        consent_wording=consent_wording,
        **dict.fromkeys(("refreshed_at", "suspended_at", "suspension_reason", "reviewed_at")),
    )
    update_used_at(store, connection, ref)


def delete_recordings(connection: Connection, ref: str) -> None:
    site_models.delete_snapshots(connection, ref)
    duplicates.delete_screening(connection, ref)
    for table in (recordings, schema.embeddings):
        connection.execute(table.delete().where(table.c.ref == ref))


def suspend_voiceprint(store: Store, connection: Connection, ref: str, reason: str) -> None:
    """Make the speaker's current voiceprint fail every verification. Nothing is erased."""
    record_change(connection, ChangeKind.SUSPENSION, ref, journal.SUSPENDED)
    speakers.update_speaker(connection, ref, suspended_at=store.clock(), suspension_reason=reason)


def resume_voiceprint(store: Store, connection: Connection, ref: str) -> None:
    record_change(connection, ChangeKind.SUSPENSION, ref)
    speakers.update_speaker(
        connection, ref, suspended_at=None, suspension_reason=None, reviewed_at=store.clock()
    )


def update_used_at(store: Store, connection: Connection, ref: str) -> None:
    """Increase `used_at`, which signals to concurrent calls that this one was accepted.

    The lower bound prevents a slow clock from expiring the voiceprint once it is corrected.
    """
    now, previous = store.clock(), speakers.fetch_speakers(connection, [ref])[ref].used_at or 0
    if now <= (lower_bound := max(previous, site_state.get_trusted_time(connection))):
        now = math.nextafter(lower_bound, math.inf)
    speakers.update_speaker(connection, ref, used_at=now)


def add_adaptation(
    store: Store, connection: Connection, ref: str, audio: BytesByWord, kind: str, call_id: str
) -> None:
    store.insert_bounded(
        connection, recordings, ref, kind, pack_utterances(audio), MAX_ADAPTATIONS, call_id
    )
    speakers.update_speaker(
        connection, ref, revision=speakers.generate_revision(), refreshed_at=store.clock()
    )


def revert_adaptation(
    store: Store, connection: Connection, ref: str, call_id: str
) -> BytesByWord | None:
    """Delete the adaptation audio of `call_id` and return it, or None if there is none."""
    record_change(connection, ChangeKind.UNLEARNING, call_id)  # A backup may still have them.
    is_from_call = (recordings.c.id == call_id) & (recordings.c.ref == ref)
    row = connection.execute(recordings.delete().where(is_from_call).returning(recordings)).first()
    if row is None:
        return None
    is_adaptation = (recordings.c.ref == ref) & (recordings.c.kind != ENROLMENT)
    refreshed_at = connection.scalar(
        sa.select(sa.func.max(recordings.c.created_at)).where(is_adaptation)
    )
    speakers.update_speaker(
        connection, ref, revision=speakers.generate_revision(), refreshed_at=refreshed_at
    )
    return unpack_utterances(data) if (data := store.try_decrypt_row(recordings, row)) else None


def delete_adaptations(connection: Connection, ref: str) -> None:
    record_change(connection, ChangeKind.ROLLBACK, ref)
    is_adaptation = (recordings.c.ref == ref) & (recordings.c.kind != ENROLMENT)
    connection.execute(recordings.delete().where(is_adaptation))
    speakers.update_speaker(
        connection, ref, revision=speakers.generate_revision(), refreshed_at=None
    )


def read_recordings(
    store: Store, connection: Connection, ref: str
) -> tuple[BytesByWord, list[BytesByWord]]:
    """Return the enrolment and adaptation audio: confirmed first, each kind newest first."""
    rows = connection.execute(_SELECT_RECORDINGS, {"who": ref}).all()
    enrolments = [store.decrypt_row(recordings, row) for row in rows if row.kind == ENROLMENT]
    if len(enrolments) != 1:
        raise IntegrityError("an enrolled speaker does not have exactly one enrolment")
    adaptations = (store.try_decrypt_row(recordings, row) for row in rows if row.kind != ENROLMENT)
    return unpack_utterances(enrolments[0]), [
        unpack_utterances(data) for data in adaptations if data
    ]


def erase_voiceprint(store: Store, connection: Connection, ref: str, state: State) -> None:
    """Erase permanently, on request. Call `purge_residual_data` after the transaction ends."""
    subjects, speaker = [ref], speakers.fetch_speakers(connection, [ref]).get(ref)
    if speaker and speaker.state is not State.INVITED:
        subjects += map(store.hash_shared_phone, speaker.phones)
    upsert_rows(
        connection, erasures, [{"ref": subject, "at": store.clock()} for subject in subjects]
    )
    for subject in subjects:
        record_change(connection, ChangeKind.ERASURE, subject)
    value = journal.OPTED_OUT if state is State.OPTED_OUT else journal.DELETED
    record_change(connection, ChangeKind.ERASURE, ref, value)
    suspensions.erase_reason(connection, ref)
    webhook_events.erase_personal_data(store, connection, ref)
    call_records.erase_caller_names(store, connection, ref, speaker.phones if speaker else ())
    _delete_voice_data(store, connection, ref, state)


def expire_voiceprint(store: Store, connection: Connection, ref: str) -> None:
    """Erase an unused voiceprint. A backup may restore this one, but not an earlier one."""
    _delete_voice_data(store, connection, ref, State.EXPIRED)


def has_erased_speaker(store: Store, connection: Connection, phone_number: str) -> bool:
    """Return whether a speaker on `phone_number` had a voiceprint erased on request."""
    query = erasures.select().where(erasures.c.ref == store.hash_shared_phone(phone_number))
    return connection.execute(query).first() is not None


def _delete_voice_data(store: Store, connection: Connection, ref: str, state: State) -> None:
    delete_recordings(connection, ref)
    speakers.cancel_code(connection, ref)
    callbacks.delete_speaker_requests(connection, ref)
    for table in (
        schema.previous_values,
        schema.approvals,
        schema.challenges,
        schema.verdict_receipts,
    ):
        connection.execute(table.delete().where(table.c.ref == ref))
    phone_numbers = connection.scalars(sa.select(phones.c.number).where(phones.c.ref == ref)).all()
    related_refs = {
        r for refs in speakers.get_refs_by_phone(connection, phone_numbers).values() for r in refs
    }
    delete_fingerprints(connection, ref, related_refs)
    call_audio.delete_speaker_audio(connection, [ref, *map(store.hash_shared_phone, phone_numbers)])
    # A shared-phone call is stored under the best-matching speaker, who may be the wrong one.
    is_from_phone = sa.exists().where(
        calls.c.id == suspects.c.id, calls.c.source.in_([*map(mask_number, phone_numbers)])
    )
    connection.execute(
        suspects.delete().where(
            suspects.c.kind.in_([call_audio.REJECTED, call_audio.PILOT]),
            suspects.c.ref.in_(related_refs),
            is_from_phone,
        )
    )
    speakers.update_speaker(connection, ref, state=state, **dict.fromkeys(VOICEPRINT_COLUMNS))


def purge_residual_data(store: Store, *refs: str) -> None:
    """Remove data that a committed transaction erased from the cache and from SQLite's WAL."""
    store.cache.invalidate_refs(*refs)
    store.database.truncate_wal()


_SELECT_ENROLMENT_ID = sa.select(recordings.c.id).where(
    recordings.c.ref == sa.bindparam("ref"), recordings.c.kind == ENROLMENT
)


def _get_embedding_kind(connection: Connection, ref: str, engine: str) -> str:
    """Return the row's `kind`, which binds it to one engine version and one enrolment.

    A row of an earlier enrolment, or of a format that named no enrolment, then never matches.
    """
    return f"{engine}:{connection.scalar(_SELECT_ENROLMENT_ID, {'ref': ref})}"


def read_embeddings(
    store: Store, connection: Connection, ref: str, engine: str
) -> BytesByWord | None:
    kind = _get_embedding_kind(connection, ref, engine)
    query = embeddings.select().where(embeddings.c.ref == ref, embeddings.c.kind == kind)
    row = connection.execute(query).first()
    return (
        unpack_utterances(data)
        if row and (data := store.try_decrypt_row(embeddings, row))
        else None
    )


def save_embeddings(
    store: Store, connection: Connection, ref: str, engine: str, vectors: BytesByWord
) -> None:
    connection.execute(embeddings.delete().where(embeddings.c.ref == ref))
    store.insert_value(
        connection,
        embeddings,
        ref,
        _get_embedding_kind(connection, ref, engine),
        pack_utterances(vectors),
    )


def save_embeddings_if_current(
    store: Store, ref: str, revision: str | None, engine: str, vectors: BytesByWord
) -> None:
    """Save the embeddings, unless the voiceprint's revision is no longer `revision`."""
    with store.write() as connection:
        acquire_locks(connection, ref)
        if (
            speaker := speakers.fetch_speakers(connection, [ref]).get(ref)
        ) and speaker.revision == revision:
            save_embeddings(store, connection, ref, engine, vectors)
