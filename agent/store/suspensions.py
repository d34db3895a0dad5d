"""Suspended IDs. Unlike a voiceprint's suspension, only `resume_id` ends one."""

from sqlalchemy import Connection

from agent.store import journal
from agent.store.inserts import upsert_rows
from agent.store.journal import ChangeKind, record_change
from agent.store.schema import codes, suspensions

RESTORED_REASON = "suspended after the restored backup"  # The journal stores no reason.
_ERASED_REASON = "suspended before an erasure"


def suspend_id(connection: Connection, ref: str, reason: str, now: float) -> None:
    """Suspend the ID and its current enrolment code. A code that is issued later is valid."""
    record_change(connection, ChangeKind.ID_SUSPENSION, ref, journal.SUSPENDED)
    upsert_rows(connection, suspensions, [{"ref": ref, "at": now, "reason": reason}])
    connection.execute(codes.update().where(codes.c.ref == ref).values(is_suspended=True))


def resume_id(connection: Connection, ref: str) -> None:
    record_change(connection, ChangeKind.ID_SUSPENSION, ref)
    connection.execute(suspensions.delete().where(suspensions.c.ref == ref))
    connection.execute(codes.update().where(codes.c.ref == ref).values(is_suspended=False))


def is_code_suspended(connection: Connection, ref: str) -> bool:
    query = codes.select().where(codes.c.ref == ref, codes.c.is_suspended)
    return connection.execute(query).first() is not None


def erase_reason(connection: Connection, ref: str) -> None:
    connection.execute(
        suspensions.update().where(suspensions.c.ref == ref).values(reason=_ERASED_REASON)
    )


def restore_reasons(source: Connection, target: Connection) -> None:
    """Copy the time and reason of each suspension that `target` has only from the journal."""
    for row in source.execute(suspensions.select()).all():
        is_incomplete = (suspensions.c.ref == row.ref) & (suspensions.c.reason == RESTORED_REASON)
        target.execute(suspensions.update().where(is_incomplete).values(row._asdict()))
