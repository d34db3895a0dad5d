"""Retention purges and online re-encryption under the active key."""

import sqlalchemy as sa
from sqlalchemy import Connection

from agent.store import attempts, call_audio, previous_values, schema
from agent.store.database import acquire_locks
from agent.store.store import DAY_S, Store

MAX_UNUSED_S = 3 * 365 * DAY_S
_PURGE_BATCH_SIZE = 1000  # Rows per transaction, so that calls can write between batches.


def lock_unused_speakers(connection: Connection, now: float) -> list[str]:
    """Lock and return up to 50 refs whose voiceprints have been unused for MAX_UNUSED_S."""
    speakers = schema.speakers.c
    query = sa.select(speakers.ref).where(speakers.used_at < now - MAX_UNUSED_S)
    refs = connection.scalars(query.limit(50)).all()
    acquire_locks(connection, *refs)
    return list(connection.scalars(query.where(speakers.ref.in_(refs))))


def purge_expired(store: Store, now: float) -> None:
    call_cutoff = now - store.settings.keep_days * DAY_S
    audio_cutoff = now - store.settings.keep_takes_days * DAY_S
    verdict_cutoff = now - 60 * store.settings.verdict_minutes
    is_expired_audio = call_audio.IS_UNMARKED & (schema.suspects.c.created_at < audio_cutoff)
    for table, is_expired in (
        (schema.suspects, is_expired_audio),
        (
            schema.suspects,
            (schema.suspects.c.kind == call_audio.PILOT)
            & (schema.suspects.c.created_at < call_cutoff),
        ),
        (schema.callbacks, schema.callbacks.c.requested_at < call_cutoff),
        (schema.calls, schema.calls.c.started_at < call_cutoff),
        (schema.webhook_events, schema.webhook_events.c.created_at < call_cutoff),
        (schema.verdict_receipts, schema.verdict_receipts.c.created_at < verdict_cutoff),
        *(
            (t, t.c.created_at < now - previous_values.RETENTION_S)
            for t in (schema.previous_values, schema.approvals)
        ),
    ):
        statement = table.delete().where(
            table.c.id.in_(sa.select(table.c.id).where(is_expired).limit(_PURGE_BATCH_SIZE))
        )
        deleted_count = _PURGE_BATCH_SIZE
        while deleted_count == _PURGE_BATCH_SIZE:
            with store.write() as connection:
                deleted_count = connection.execute(statement).rowcount
    with store.write() as connection:
        attempts.purge_expired(connection, now)
        connection.execute(
            schema.tallies.delete().where(schema.tallies.c.hour < call_cutoff // 3600)
        )
        for table in (schema.codes, schema.sessions):
            connection.execute(table.delete().where(table.c.expires_at < now))
    store.database.truncate_wal()


_ROTATION_BATCH_SIZE = 50


def reencrypt_values(store: Store) -> int:
    """Return the number of values re-encrypted. Each batch commits, so this is resumable."""
    updated_count = 0
    for table in schema.ENCRYPTED_TABLES:
        last_id: str | None = ""
        while last_id is not None:
            query = (
                table.select()
                .where(table.c.id > last_id)
                .order_by(table.c.id)
                .limit(_ROTATION_BATCH_SIZE)
            )
            with store.read() as connection:
                rows = connection.execute(query).all()
            updates = []
            for row in (
                row for row in rows if not row.sealed.startswith(store.keyring.active_key_id)
            ):
                # Skip a corrupt value: no key decrypts it, so it needs no older key.
                if (data := store.try_decrypt_row(table, row)) is not None:
                    updates.append((row, store.encrypt_row(table, row.id, row.ref, row.kind, data)))
            with store.write() as connection:
                for row, ciphertext in updates:
                    is_unchanged = (table.c.id == row.id) & (table.c.sealed == row.sealed)
                    connection.execute(table.update().where(is_unchanged).values(sealed=ciphertext))
            updated_count += len(updates)
            last_id = rows[-1].id if rows else None
    store.database.truncate_wal()
    return updated_count
