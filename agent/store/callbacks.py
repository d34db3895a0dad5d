"""Call-back requests: a queue from which exactly one host claims each request."""

from dataclasses import dataclass
from enum import StrEnum

import sqlalchemy as sa
from sqlalchemy import Connection

from agent.policy.decision import Outcome
from agent.store.schema import callbacks, calls


class RequestState(StrEnum):
    QUEUED = "queued"
    CLAIMED = "claimed"  # The call's record has the verdict.
    DROPPED = "dropped"  # It expired, or its number could no longer be dialled.
    REVOKED = "revoked"  # It was accepted, and the speaker was later suspended or reverted.


@dataclass(frozen=True)
class CallbackRequest:
    id: str
    ref: str
    phone_ref: str  # A keyed hash, so only a registered number can be recovered from it.
    language: str | None
    requested_by: str
    requested_at: float
    state: str = RequestState.QUEUED
    call_id: str | None = None


def insert_request(connection: Connection, request: CallbackRequest) -> None:
    connection.execute(callbacks.insert(), vars(request))


def _fetch_requests(
    connection: Connection, condition: sa.ColumnElement[bool], limit: int | None = None
) -> list[CallbackRequest]:
    query = callbacks.select().where(condition).order_by(callbacks.c.requested_at).limit(limit)
    return [CallbackRequest(**row._asdict()) for row in connection.execute(query)]


def find_request(connection: Connection, request_id: str) -> CallbackRequest | None:
    return next(iter(_fetch_requests(connection, callbacks.c.id == request_id)), None)


def find_oldest_queued(connection: Connection, since: float) -> CallbackRequest | None:
    condition = (callbacks.c.state == RequestState.QUEUED) & (callbacks.c.requested_at > since)
    return next(iter(_fetch_requests(connection, condition, 1)), None)


def list_speaker_requests(connection: Connection, ref: str, since: float) -> list[CallbackRequest]:
    """Return the speaker's requests after `since`, oldest first."""
    return _fetch_requests(
        connection, (callbacks.c.ref == ref) & (callbacks.c.requested_at > since)
    )


def count_requests(connection: Connection, since: float) -> int:
    query = sa.select(sa.func.count()).where(callbacks.c.requested_at > since)
    return connection.execute(query).scalar_one()


def dequeue_request(connection: Connection, request_id: str, call_id: str | None) -> bool:
    """Claim the request for `call_id`, or drop it given None. Only one transaction gets True."""
    statement = callbacks.update().where(
        callbacks.c.id == request_id, callbacks.c.state == RequestState.QUEUED
    )
    state = RequestState.CLAIMED if call_id else RequestState.DROPPED
    return connection.execute(statement.values(state=state, call_id=call_id)).rowcount == 1


def revoke_accepts(connection: Connection, ref: str) -> None:
    is_accepted = sa.exists().where(
        calls.c.id == callbacks.c.call_id, calls.c.outcome == Outcome.ACCEPT.value
    )
    statement = callbacks.update().where(callbacks.c.ref == ref, is_accepted)
    connection.execute(statement.values(state=RequestState.REVOKED))


def delete_speaker_requests(connection: Connection, ref: str) -> None:
    connection.execute(callbacks.delete().where(callbacks.c.ref == ref))
