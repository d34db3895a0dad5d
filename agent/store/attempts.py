"""Stored failures and lockouts. `policy.lockout` defines the rules.

A subject is a speaker's ref, or the keyed hash of a phone number, a host or a login name.
"""

from collections.abc import Sequence

import sqlalchemy as sa
from sqlalchemy import Connection

from agent.policy import lockout
from agent.policy.lockout import Failure, FailureState, Lock, LockoutStatus
from agent.store.database import acquire_locks
from agent.store.inserts import upsert_rows
from agent.store.schema import failures, locks

_SUBJECT = sa.bindparam("who", type_=sa.String)
_SELECT_FAILURES = sa.select(failures.c.at, failures.c.state).where(failures.c.subject == _SUBJECT)
_SELECT_LOCK = sa.select(locks.c.until).where(locks.c.subject == _SUBJECT)
_COUNT_SINCE = sa.select(sa.func.count()).where(
    failures.c.subject == _SUBJECT, failures.c.at > sa.bindparam("since")
)
_INSERT_FAILURE = failures.insert()
_DELETE_RESERVATION = failures.delete().where(
    failures.c.call_id == sa.bindparam("call"), failures.c.state == FailureState.RESERVED
)
_END_STREAK = (
    failures.update()
    .where(failures.c.subject == _SUBJECT, failures.c.state == FailureState.IN_STREAK)
    .values(state=FailureState.PAST)
)


def get_lockout_status(connection: Connection, subject: str, now: float) -> LockoutStatus:
    """Return the status of `subject`. Call `acquire_locks` first if a write depends on it."""
    lock_row = connection.execute(_SELECT_LOCK, {"who": subject}).first()
    return lockout.get_lockout_status(
        _read_failures(connection, subject), Lock(lock_row.until) if lock_row else None, now
    )


def reserve_attempt(connection: Connection, subject: str, call_id: str, now: float) -> None:
    connection.execute(_INSERT_FAILURE, _build_row(subject, call_id, now, FailureState.RESERVED))


def release_attempt(connection: Connection, call_id: str) -> None:
    connection.execute(_DELETE_RESERVATION, {"call": call_id})


def record_success(connection: Connection, subject: str, call_id: str) -> None:
    release_attempt(connection, call_id)
    connection.execute(_END_STREAK, {"who": subject})


def record_failure(connection: Connection, subject: str, call_id: str, now: float) -> None:
    acquire_locks(connection, subject)
    upsert_rows(connection, failures, [_build_row(subject, call_id, now, FailureState.IN_STREAK)])
    _update_lock(connection, subject)


def list_subjects(connection: Connection, call_id: str) -> list[str]:
    return list(
        connection.scalars(sa.select(failures.c.subject).where(failures.c.call_id == call_id))
    )


def undo_failure(connection: Connection, call_id: str) -> None:
    """Recompute each lockout without this call. Lock the subjects from `list_subjects` first."""
    subjects = list_subjects(connection, call_id)
    delete_failures(connection, call_id)
    for subject in subjects:
        if connection.execute(locks.delete().where(locks.c.subject == subject)).rowcount:
            _update_lock(connection, subject)


def clear_lockouts(connection: Connection, subjects: Sequence[str]) -> None:
    connection.execute(locks.delete().where(locks.c.subject.in_(subjects)))
    is_final = failures.c.state != FailureState.RESERVED
    connection.execute(failures.delete().where(failures.c.subject.in_(subjects), is_final))


def record_source_failure(connection: Connection, source: str, event_id: str, now: float) -> None:
    """Record a failure that counts towards the rate limit of `source`, but not its lockout."""
    connection.execute(_INSERT_FAILURE, _build_row(source, event_id, now, FailureState.PAST))


def delete_failures(connection: Connection, event_id: str) -> None:
    connection.execute(failures.delete().where(failures.c.call_id == event_id))


def reset_failures(connection: Connection, subject: str) -> None:
    """Delete the failures of `subject`, and the rows of the same events under other subjects."""
    event_ids = sa.select(failures.c.call_id).where(failures.c.subject == subject)
    connection.execute(failures.delete().where(failures.c.call_id.in_(event_ids)))


def filter_locked(connection: Connection, subjects: Sequence[str], now: float) -> set[str]:
    candidates = connection.scalars(
        sa.select(locks.c.subject).where(locks.c.subject.in_(subjects))
    ).all()
    return {
        subject for subject in candidates if get_lockout_status(connection, subject, now).locked
    }


def count_failures_since(connection: Connection, source: str, since: float) -> int:
    return int(connection.execute(_COUNT_SINCE, {"who": source, "since": since}).scalar_one())


def purge_expired(connection: Connection, now: float) -> None:
    is_expired = failures.c.at < now - lockout.MONTH_S
    connection.execute(
        failures.delete().where(is_expired, failures.c.state != FailureState.IN_STREAK)
    )
    connection.execute(locks.delete().where(locks.c.until < now))


def _read_failures(connection: Connection, subject: str) -> list[Failure]:
    rows = connection.execute(_SELECT_FAILURES, {"who": subject})
    return [Failure(row.at, FailureState(row.state)) for row in rows]


def _update_lock(connection: Connection, subject: str) -> None:
    if new_lock := lockout.compute_latest_lock(_read_failures(connection, subject)):
        upsert_rows(connection, locks, [{"subject": subject, "until": new_lock.until}])


def _build_row(subject: str, call_id: str, now: float, state: FailureState) -> dict[str, object]:
    return {"call_id": call_id, "subject": subject, "at": now, "state": state}
