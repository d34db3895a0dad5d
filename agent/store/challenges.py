"""Open HTTP challenges. Deleting a row claims it, so exactly one transaction gets its value."""

from collections.abc import Collection

import sqlalchemy as sa
from sqlalchemy import Connection

from agent.store.schema import challenges
from agent.store.store import Store

_HAS_ID = challenges.c.id == sa.bindparam("digest")
_IS_OPEN = challenges.c.created_at > sa.bindparam("cutoff")
_SELECT_OPEN = sa.select(challenges.c.id).where(_HAS_ID, _IS_OPEN)
_SELECT_EXPIRED = sa.select(challenges.c.id).where(~_IS_OPEN, challenges.c.call_id.is_not(None))
_DELETE_RETURNING = challenges.delete().where(_HAS_ID).returning(*challenges.c)


def insert_challenge(
    store: Store, connection: Connection, digest: str, ref: str, call_id: str | None, data: bytes
) -> None:
    store.insert_value(connection, challenges, ref, "words", data, digest, {"call_id": call_id})


def is_open(connection: Connection, digest: str, cutoff: float) -> bool:
    """Return whether the challenge exists and was created after `cutoff`."""
    return connection.scalar(_SELECT_OPEN, {"digest": digest, "cutoff": cutoff}) is not None


def pop_challenge(store: Store, connection: Connection, digest: str) -> bytes | None:
    """Delete the challenge and return its value, or None if it is missing or corrupt."""
    row = connection.execute(_DELETE_RETURNING, {"digest": digest}).first()
    return store.try_decrypt_row(challenges, row) if row else None


def list_expired_with_call(connection: Connection, cutoff: float) -> Collection[str]:
    return connection.scalars(_SELECT_EXPIRED, {"cutoff": cutoff}).all()


def delete_expired_without_call(connection: Connection, cutoff: float) -> None:
    statement = challenges.delete().where(~_IS_OPEN, challenges.c.call_id.is_(None))
    connection.execute(statement, {"cutoff": cutoff})


def list_call_ids(connection: Connection) -> set[str]:
    """Return the IDs of the calls that are waiting for an answer."""
    query = sa.select(challenges.c.call_id).where(challenges.c.call_id.is_not(None))
    return set(connection.scalars(query))
