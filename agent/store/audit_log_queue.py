"""The audit entries that no server has logged yet, queued as one row for each batch of entries."""

import os
import socket

import sqlalchemy as sa
from sqlalchemy import Connection

from agent.records import AuditEntry
from agent.store.schema import audit, audit_log_queue
from agent.store.store import Store

WRITER_PRIORITY_S = 2  # For this long, only the process that wrote a batch may claim it.
_MAX_BATCH_COUNT, _MAX_ENTRY_COUNT = 200, 2000  # per claim, to stay within the log's buffer
_INSERT = audit_log_queue.insert()


def _get_process_name() -> str:
    return f"{socket.gethostname()}/{os.getpid()}"


def enqueue_batch(connection: Connection, first_id: str, last_id: str, now: float) -> None:
    row = {"first_id": first_id, "last_id": last_id, "at": now, "writer": _get_process_name()}
    connection.execute(_INSERT, row)


def claim_entries(store: Store) -> list[tuple[AuditEntry, str | None]]:
    """Dequeue the oldest entries, each with its ref. Only one process gets each entry."""
    queue, now = audit_log_queue.c, store.clock()
    is_claimable = (queue.writer == _get_process_name()) | ~queue.at.between(
        now - WRITER_PRIORITY_S, now + WRITER_PRIORITY_S
    )
    query = audit_log_queue.select().where(is_claimable).order_by(queue.at)
    with store.read() as connection:
        batches = connection.execute(query.limit(_MAX_BATCH_COUNT)).all()
    entries: list[tuple[AuditEntry, str | None]] = []
    if not batches:
        return entries
    with store.write() as connection:
        for batch in batches:
            if len(entries) >= _MAX_ENTRY_COUNT:
                break
            statement = audit_log_queue.delete().where(queue.first_id == batch.first_id)
            if connection.execute(statement).rowcount:
                is_in_batch = audit.c.id.between(batch.first_id, batch.last_id)
                rows = connection.execute(sa.select(audit).where(is_in_batch).order_by(audit.c.id))
                entries += [
                    (AuditEntry(r.at, r.actor, r.action, None, r.detail, r.id), r.ref) for r in rows
                ]
    return entries
