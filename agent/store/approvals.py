"""Approval requests, encrypted because they hold IDs and phone numbers.

Like enrolment codes, they are not backed up, so a restore cannot revive a decided request.
"""

import json
from dataclasses import asdict

import sqlalchemy as sa
from sqlalchemy import Connection

from agent.errors import NotFound
from agent.policy.approvals import REQUEST_TTL_S, Action, ApprovalRequest, Proposal, RequestState
from agent.store.database import acquire_locks
from agent.store.journal import ChangeKind
from agent.store.schema import accounts, approvals, audit, changes
from agent.store.store import Store

REQUEST_ACTION = "request_approval"  # in the audit trail


def insert_request(
    store: Store, connection: Connection, ref: str, actor: str, proposal: Proposal
) -> ApprovalRequest:
    """Store a request. The caller must audit it as REQUEST_ACTION in the same transaction.

    Numbers count those audit entries, which are permanent. An approver therefore never finds
    another request under the number of an erased one.
    """
    acquire_locks(connection, "approvals")
    count_query = sa.select(sa.func.count()).where(audit.c.action == REQUEST_ACTION)
    number, now = connection.execute(count_query).scalar_one() + 1, store.clock()
    data = json.dumps({"requested_by": actor, **asdict(proposal)}).encode()
    columns = {"state": RequestState.PENDING.value, "created_at": now}
    store.insert_value(
        connection, approvals, ref, proposal.action.value, data, str(number), columns
    )
    return ApprovalRequest(number, proposal, actor, now)


def _read_requests(
    store: Store, connection: Connection, query: sa.Executable
) -> list[ApprovalRequest]:
    """Return the requests that `query` selects, except corrupt ones."""
    requests = []
    for row in connection.execute(query).all():
        if (data := store.try_decrypt_row(approvals, row)) is None:
            continue
        fields, state = json.loads(data), RequestState(row.state)
        if state is RequestState.PENDING and store.clock() >= row.created_at + REQUEST_TTL_S:
            state = RequestState.EXPIRED
        actor = fields.pop("requested_by")
        proposal = Proposal(**fields | {"action": Action(row.kind)})
        requests.append(
            ApprovalRequest(
                int(row.id), proposal, actor, row.created_at, state, row.decided_by, row.decided_at
            )
        )
    return requests


def find_request(store: Store, connection: Connection, number: int) -> ApprovalRequest:
    query = approvals.select().where(approvals.c.id == str(number))
    if requests := _read_requests(store, connection, query):
        return requests[0]
    raise NotFound(f"there is no approval request {number}")


def _build_pending_filter(now: float) -> sa.ColumnElement[bool]:
    is_undecided = approvals.c.state == RequestState.PENDING.value
    return is_undecided & (approvals.c.created_at > now - REQUEST_TTL_S)


def list_requests(
    store: Store,
    connection: Connection,
    is_pending: bool,
    offset: int = 0,
    limit: int | None = None,
    ref: str | None = None,
) -> list[ApprovalRequest]:
    """Return the pending requests, or else all others, newest first."""
    condition = _build_pending_filter(store.clock())
    query = approvals.select().where(condition if is_pending else ~condition)
    if ref is not None:
        query = query.where(approvals.c.ref == ref)
    query = query.order_by(sa.cast(approvals.c.id, sa.Integer).desc())
    return _read_requests(store, connection, query.offset(offset).limit(limit))


def close_request(
    connection: Connection, number: int, state: RequestState, actor: str, now: float
) -> bool:
    """Return whether the request was pending. Only one concurrent call returns True."""
    update = approvals.update().where(approvals.c.id == str(number), _build_pending_filter(now))
    values = {"state": state.value, "decided_by": actor, "decided_at": now}
    return connection.execute(update.values(values)).rowcount == 1


def has_been_enrolled(connection: Connection, ref: str) -> bool:
    """Return whether the ID ever had a voiceprint, even one that has since been erased.

    The audit trail covers formats before the journal, and the journal covers a restore.
    """
    is_journalled = sa.exists().where(
        changes.c.kind == ChangeKind.ENROLMENT.value, changes.c.subject == ref
    )
    is_audited = sa.exists().where(audit.c.ref == ref, audit.c.action + "" == "enrol")
    return bool(connection.scalar(sa.select(is_journalled | is_audited)))


def list_grants(connection: Connection, since: float) -> set[tuple[str, str]]:
    """Return (actor, account) for each creation or reset by an account after `since`.

    They are read from the audit trail, which keeps them after either account is removed.
    """
    query = sa.select(audit.c.action, audit.c.actor, audit.c.detail).where(
        audit.c.action.in_(["add_account", "set_password", "reset_totp", "remove_account"]),
        audit.c.at > since,
    )
    # Each detail starts with the account's name.
    entries = [(r.action, r.actor, r.detail.partition(" ")[0]) for r in connection.execute(query)]
    names = {*connection.scalars(sa.select(accounts.c.name)), *(name for *_, name in entries)}
    return {
        (actor, name)
        for action, actor, name in entries
        if action != "remove_account" and actor in names
    }
