"""The outbox of webhook events. A row holds an encrypted request body until it is delivered."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from agent.store.schema import webhook_events
from agent.store.store import Store

LEASE_S = 20  # Another process retries an event after this long, if its sender has died.
MAX_RETRY_DELAY_S = 300
_PERSONAL_FIELDS = ("speaker_id", "phones", "old_phones", "new_phones", "suspension_reason")


@dataclass(frozen=True)
class LeasedEvent:
    id: str
    type: str
    body: bytes | None  # None if it cannot be decrypted.
    attempt_count: int  # Including the current attempt.


@dataclass(frozen=True)
class FailedDelivery:
    event_id: str
    error: str
    retry_delay_s: float


@dataclass(frozen=True)
class Backlog:
    event_count: int
    oldest_age_s: float
    last_error: str | None  # Of the oldest event.


def insert_event(
    store: Store, connection: Connection, ref: str | None, payload: Mapping[str, Any]
) -> None:
    columns = {"due_at": store.clock(), "attempt_count": 0}
    body, event_id = json.dumps(payload).encode(), f"msg_{secrets.token_hex(16)}"
    store.insert_value(
        connection, webhook_events, ref or "", payload["type"], body, event_id, columns
    )


def lease_due_events(store: Store, limit: int) -> list[LeasedEvent]:
    """Return up to `limit` due events, which are not due again for LEASE_S."""
    events, now = webhook_events.c, store.clock()
    # Only a wrong clock sets `due_at` so far ahead.
    is_due = (events.due_at <= now) | (events.due_at > now + 2 * MAX_RETRY_DELAY_S)
    query = sa.select(events.id).where(is_due).order_by(events.due_at).limit(limit)
    with store.read() as connection:  # An idle sender takes no write lock.
        if not connection.scalar(query):
            return []
    with store.write() as connection:
        store.check_key(connection)  # A host with an outdated key leaves the events to others.
        event_ids = connection.scalars(query.with_for_update(skip_locked=True)).all()
        update = webhook_events.update().where(events.id.in_(event_ids))
        update = update.values(due_at=now + LEASE_S, attempt_count=events.attempt_count + 1)
        rows = connection.execute(update.returning(webhook_events)).all()
    return [
        LeasedEvent(row.id, row.kind, store.try_decrypt_row(webhook_events, row), row.attempt_count)
        for row in sorted(rows, key=lambda row: row.created_at)
    ]


def save_results(
    store: Store, delivered_ids: Sequence[str], failures: Sequence[FailedDelivery]
) -> None:
    with store.write() as connection:
        connection.execute(webhook_events.delete().where(webhook_events.c.id.in_(delivered_ids)))
        for failure in failures:
            update = webhook_events.update().where(webhook_events.c.id == failure.event_id)
            due_at = store.clock() + failure.retry_delay_s
            connection.execute(update.values(due_at=due_at, last_error=failure.error))


def measure_backlog(store: Store) -> Backlog:
    events = webhook_events.c
    oldest_query = sa.select(events.created_at, events.last_error).order_by(events.created_at)
    with store.read() as connection:
        if not (oldest := connection.execute(oldest_query.limit(1)).first()):
            return Backlog(0, 0, None)
        event_count = connection.execute(sa.select(sa.func.count(events.id))).scalar_one()
    return Backlog(event_count, max(0, store.clock() - oldest.created_at), oldest.last_error)


def erase_personal_data(store: Store, connection: Connection, ref: str) -> None:
    """Set _PERSONAL_FIELDS to null in the speaker's queued events, which are still delivered."""
    for row in connection.execute(webhook_events.select().where(webhook_events.c.ref == ref)).all():
        is_this_row = webhook_events.c.id == row.id
        if (body := store.try_decrypt_row(webhook_events, row)) is None:
            connection.execute(webhook_events.delete().where(is_this_row))
            continue
        payload = json.loads(body)
        payload["data"] |= dict.fromkeys(payload["data"].keys() & _PERSONAL_FIELDS)
        body = json.dumps(payload).encode()
        ciphertext = store.encrypt_row(webhook_events, row.id, row.ref, row.kind, body)
        connection.execute(webhook_events.update().where(is_this_row).values(sealed=ciphertext))
