"""The audit log of staff changes and read access."""

import secrets
from collections.abc import Sequence

import sqlalchemy as sa
from sqlalchemy import Connection

from agent.records import AuditEntry, AuditQuery
from agent.store.audit_log_queue import enqueue_batch
from agent.store.inserts import insert_rows
from agent.store.schema import audit, speakers
from agent.store.store import Store

READ_ACTIONS = (
    "view",
    "view_call",
    "list",
    "search",
    "export",
    "export_audit",
    "verdict",
    "list_approvals",
)
DEDUP_WINDOW_S = 60


def record_action(
    store: Store,
    connection: Connection,
    actor: str,
    action: str,
    refs: Sequence[str | None] = (None,),
    detail: str | Sequence[str] = "",
) -> None:
    """Insert one entry per ref in the action's own transaction, so that both commit atomically."""
    now = store.clock()
    details = [detail] * len(refs) if isinstance(detail, str) else detail
    # IDs increase with time, which keeps a bulk import's inserts adjacent in the index.
    # Timestamps are unique, because pagination by time would skip entries that share one.
    batch_id, common = f"{int(now):x}{secrets.token_hex(6)}", {"actor": actor, "action": action}
    rows = [
        {"id": f"{batch_id}{n:04x}", "at": now + n * 1e-6, "ref": ref, "detail": text, **common}
        for n, (ref, text) in enumerate(zip(refs, details, strict=True))
    ]
    insert_rows(connection, audit, rows)
    if rows:
        enqueue_batch(connection, str(rows[0]["id"]), str(rows[-1]["id"]), now)


def record_access(
    store: Store, actor: str, action: str, ref: str | None = None, detail: str = ""
) -> None:
    """Record a read access in its own transaction."""
    with store.write() as connection:
        record_action(store, connection, actor, action, [ref], detail)


def record_access_once(
    store: Store, actor: str, action: str, refs: Sequence[str | None], detail: str = ""
) -> None:
    """Record a read access at most once per DEDUP_WINDOW_S, for pages that poll."""
    recent_entries = search_entries(
        store, AuditQuery(refs[0], actor, action, store.clock() - DEDUP_WINDOW_S), 1
    )
    if not recent_entries:
        with store.write() as connection:
            record_action(store, connection, actor, action, refs, detail)


def search_entries(
    store: Store, criteria: AuditQuery, limit: int, newest_first: bool = True
) -> list[AuditEntry]:
    """Return up to `limit` matching entries."""
    query = sa.select(
        audit.c.at, audit.c.actor, audit.c.action, speakers.c.id, audit.c.detail, audit.c.id
    )
    query = query.select_from(audit.outerjoin(speakers, speakers.c.ref == audit.c.ref))
    if criteria.ref:
        query = query.where(audit.c.ref == criteria.ref)
    for column, value in ((audit.c.actor, criteria.actor), (audit.c.action, criteria.action)):
        if value:  # With a ref, `+ ""` disables the other indexes, which are less selective.
            query = query.where((column + "" if criteria.ref else column) == value)
    if criteria.is_changes_only:
        query = query.where(audit.c.action.not_in(READ_ACTIONS))
    if criteria.since is not None:
        query = query.where(audit.c.at >= criteria.since)
    if criteria.before is not None:
        query = query.where(audit.c.at < criteria.before)
    with store.read() as connection:
        order = audit.c.at.desc() if newest_first else audit.c.at
        rows = connection.execute(query.order_by(order).limit(limit))
        return [AuditEntry(*row) for row in rows]


def find_enrolment_call(connection: Connection, ref: str, enrolled_at: float) -> str | None:
    """Return the ID of the call that made this enrolment, or None if no call did."""
    query = sa.select(audit.c.actor, audit.c.detail).where(
        audit.c.ref == ref, audit.c.action + "" == "enrol", audit.c.at >= enrolled_at
    )
    row = connection.execute(query.order_by(audit.c.at).limit(1)).first()
    return row.detail if row and row.actor == "caller" else None


def list_details(connection: Connection, actor: str, action: str) -> Sequence[str]:
    query = sa.select(audit.c.detail).where(audit.c.actor == actor, audit.c.action == action)
    return connection.scalars(query).all()
