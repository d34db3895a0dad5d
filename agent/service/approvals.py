"""The second approver: storing, listing, approving and denying requests."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from agent.errors import Conflict, Forbidden, InputError
from agent.policy.approvals import (
    INDEPENDENCE_WINDOW_S,
    Action,
    ApprovalRequest,
    Proposal,
    RequestState,
    are_independent,
)
from agent.service import provisioning, speakers, undo, webhooks
from agent.service.proposals import Gate, compute_version
from agent.store import approvals, audit
from agent.store.database import Connection, acquire_locks
from agent.store.speakers import fetch_speakers
from agent.store.store import Store

if TYPE_CHECKING:
    from agent.service.model_repository import ModelRepository

_STALE_MESSAGE = "the speaker or watchlist entry has changed meanwhile: request the change again"


class ApprovalPending(Exception):
    """The change was not made, and `request` is stored instead."""

    def __init__(self, request: ApprovalRequest) -> None:
        super().__init__(request.number)
        self.request = request


class _Proposed(Exception):
    def __init__(self, proposal: Proposal) -> None:
        super().__init__(proposal.action)
        self.proposal = proposal


def _raise_proposal(_: Connection, proposal: Proposal) -> None:
    raise _Proposed(proposal)


@contextmanager
def open_gate(store: Store, actor: str) -> Iterator[Gate | None]:
    """Yield the gate for a change by an account. Raise ApprovalPending if it needs approval."""
    try:
        yield _raise_proposal if store.settings.require_approval else None
    except _Proposed as signal:
        raise ApprovalPending(_save_request(store, actor, signal.proposal)) from None


def _get_ref(store: Store, proposal: Proposal) -> str | None:
    return store.get_ref(proposal.speaker_id) if proposal.speaker_id else None


def _audit_request(
    store: Store, connection: Connection, actor: str, action: str, request: ApprovalRequest
) -> None:
    refs, detail = (
        [_get_ref(store, request.proposal)],
        f"{request.number} {request.proposal.action}",
    )
    audit.record_action(store, connection, actor, action, refs, detail)


def _save_request(store: Store, actor: str, proposal: Proposal) -> ApprovalRequest:
    """Store a request, unless `actor` has an identical one pending, as after a retry."""
    ref = _get_ref(store, proposal) or ""
    with store.write() as connection:
        acquire_locks(connection, ref, "approvals")
        if ref and compute_version(fetch_speakers(connection, [ref]).get(ref)) != proposal.version:
            raise Conflict(_STALE_MESSAGE, "request_stale")  # It may have just been erased.
        for request in approvals.list_requests(store, connection, is_pending=True, ref=ref):
            if (request.requested_by, request.proposal) == (actor, proposal):
                return request
        request = approvals.insert_request(store, connection, ref, actor, proposal)
        _audit_request(store, connection, actor, approvals.REQUEST_ACTION, request)
        webhooks.queue_approval(store, connection, actor, ref or None, request, request.state)
        return request


def dump_request(request: ApprovalRequest) -> dict[str, Any]:
    fields = vars(request) | vars(request.proposal) | {"expires_at": request.expires_at}
    del fields["proposal"], fields["arguments"], fields["version"]
    return fields


def list_requests(
    store: Store, actor: str, is_pending: bool = True, offset: int = 0, limit: int | None = None
) -> list[ApprovalRequest]:
    """Return the pending requests, or else the closed ones, newest first."""
    audit.record_access(store, actor, "list_approvals")
    with store.read() as connection:
        return approvals.list_requests(store, connection, is_pending, offset, limit)


def view_request(store: Store, actor: str, number: int) -> ApprovalRequest:
    with store.write() as connection:
        request = approvals.find_request(store, connection, number)
        _audit_request(store, connection, actor, "list_approvals", request)
        return request


def _close_request(
    store: Store, connection: Connection, actor: str, request: ApprovalRequest, state: RequestState
) -> None:
    if not approvals.close_request(connection, request.number, state, actor, store.clock()):
        raise Conflict(f"request {request.number} is no longer pending", "request_closed")
    _audit_request(store, connection, actor, f"request_{state}", request)
    ref = _get_ref(store, request.proposal)
    webhooks.queue_approval(store, connection, actor, ref, request, state)


def deny_request(store: Store, actor: str, number: int) -> None:
    """Deny a request. Its requester may do so too, which withdraws it."""
    with store.write() as connection:
        request = approvals.find_request(store, connection, number)
        _close_request(store, connection, actor, request, RequestState.DENIED)


def approve_request(
    store: Store, actor: str, number: int, load_repository: Callable[[], ModelRepository]
) -> tuple[ApprovalRequest, str | None]:
    """Make the requested change. Return the request, and the enrolment code if it issued one."""
    with store.read() as connection:
        request = approvals.find_request(store, connection, number)
        grants = approvals.list_grants(connection, request.requested_at - INDEPENDENCE_WINDOW_S)
    if request.state is not RequestState.PENDING:
        raise Conflict(f"request {number} is not pending, but {request.state}", "request_closed")
    if not are_independent(request.requested_by, actor, grants):
        with store.write() as connection:
            _audit_request(store, connection, actor, "approval_refused", request)
        raise Forbidden(
            f"{actor} cannot approve a request by {request.requested_by}: they are the same "
            "account, or are linked by an account creation or a reset in the last 7 days",
            "not_independent",
        )
    is_applied = False

    def consume_request(connection: Connection, proposal: Proposal) -> None:
        nonlocal is_applied
        if proposal != request.proposal:
            raise InputError(_STALE_MESSAGE)
        _close_request(store, connection, actor, request, RequestState.APPROVED)
        is_applied = True

    try:
        code = _execute_request(store, request, consume_request, load_repository)
        if not is_applied:  # The use case found nothing left to change.
            raise InputError(_STALE_MESSAGE)
    except InputError as error:
        with store.write() as connection:
            _close_request(store, connection, actor, request, RequestState.FAILED)
        raise Conflict(f"request {number} failed: {error}", "request_stale") from None
    return request, code


def _execute_request(
    store: Store,
    request: ApprovalRequest,
    gate: Gate,
    load_repository: Callable[[], ModelRepository],
) -> str | None:
    """Call the request's use case as its requester. Return the enrolment code, if any."""
    from agent.service import adaptation, watchlist  # They import the engine's libraries.

    proposal, actor = request.proposal, request.requested_by
    speaker_id, arguments = proposal.speaker_id or "", dict(proposal.arguments)
    invitation = provisioning.Invitation(
        speaker_id, (*arguments.pop("phones", ()),), arguments.pop("any_phone", False)
    )
    match proposal.action:
        case Action.RE_ENROL:
            return provisioning.invite_speaker(store, actor, invitation, **arguments, gate=gate)
        case Action.PHONES:
            provisioning.set_phones(store, actor, invitation, gate)
        case Action.RESUME:
            speakers.resume_speaker(store, actor, speaker_id, gate)
        case Action.REVERT:
            undo.revert_speaker(store, actor, speaker_id, arguments["mark_voice"], gate)
        case Action.CONFIRM:
            adaptation.confirm_call(
                load_repository(), actor, speaker_id, arguments["call_id"], gate
            )
        case Action.UNMARK_FRAUD:
            watchlist.unmark_call(store, actor, arguments["call_id"], gate)
        case Action.MERGE_VOICE:
            call_id, same_as = arguments["call_id"], arguments["same_as"]
            watchlist.mark_call(load_repository(), actor, call_id, same_as, False, gate)
        case Action.MARK_RECORDING:
            watchlist.mark_call(load_repository(), actor, arguments["call_id"], None, True, gate)
    return None
