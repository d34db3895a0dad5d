"""The API routes and the console page for changes that need a second approver."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import JSONResponse

from agent.service import approvals
from agent.service.approvals import ApprovalPending, dump_request
from agent.web import api
from agent.web.auth import StoreDep, get_repository
from agent.web.models import ApprovalOut, ApprovedOut
from agent.web.rendering import FormRoute, Manager, build_current_url, redirect_to, render_page
from agent.web.speaker_views import redirect_with_code

api_router = APIRouter(prefix="/v1/approvals", dependencies=[Depends(api.reject_unknown_input)])
router = APIRouter(include_in_schema=False, prefix="/approvals", route_class=FormRoute)
Offset = Annotated[int, Query(ge=0, le=10**9)]
PAGE_SIZE = 20


def respond_pending(request: Request, pending: Exception) -> Response:
    """The exception handler for a change that was stored as a request."""
    assert isinstance(pending, ApprovalPending)
    if not request.url.path.startswith("/v1"):
        return redirect_to("/approvals?requested=1")
    body = ApprovalOut(**dump_request(pending.request)).model_dump(mode="json")
    return JSONResponse(body, 202, {"Location": f"/v1/approvals/{pending.request.number}"})


@api_router.get("", response_model=list[ApprovalOut])
def list_approvals(
    store: StoreDep,
    actor: api.Manager,
    closed: bool = False,
    skip: Offset = 0,
    limit: api.Limit = 100,
) -> Any:
    """List the pending requests, newest first. `closed` lists decided and expired ones instead."""
    return map(dump_request, approvals.list_requests(store, actor, not closed, skip, limit))


@api_router.get("/{number}", response_model=ApprovalOut)
def show_approval(store: StoreDep, actor: api.Manager, number: int) -> Any:
    return dump_request(approvals.view_request(store, actor, number))


@api_router.post("/{number}/approve")
def approve_request(
    request: Request, store: StoreDep, actor: api.Manager, number: int
) -> ApprovedOut:
    """Make the change. The status is 403 if this key is not independent of the requester, and 409
    if the request is closed or its subject has changed.
    """
    approved, code = approvals.approve_request(
        store, actor, number, partial(get_repository, request)
    )
    return ApprovedOut(id=approved.proposal.speaker_id, code=code)


@api_router.post("/{number}/deny", status_code=204)
def deny_request(store: StoreDep, actor: api.Manager, number: int) -> None:
    approvals.deny_request(store, actor, number)


@router.get("")
def show_requests(
    request: Request, store: StoreDep, actor: Manager, closed: bool = False, skip: Offset = 0
) -> Response:
    requests = approvals.list_requests(store, actor, not closed, skip, PAGE_SIZE + 1)
    older_url = len(requests) > PAGE_SIZE and build_current_url(
        request, skip=skip + PAGE_SIZE, requested=None
    )
    return render_page(
        request,
        "approvals",
        requests=requests[:PAGE_SIZE],
        closed=closed,
        older=older_url,
        get_ref=store.get_ref,
    )


@router.post("/{number}/approve")
def submit_approval(request: Request, store: StoreDep, actor: Manager, number: int) -> Response:
    approved, code = approvals.approve_request(
        store, actor, number, partial(get_repository, request)
    )
    if code and (speaker_id := approved.proposal.speaker_id):
        return redirect_with_code(request, store.get_ref(speaker_id), code)
    return redirect_to("/approvals?done=1")


@router.post("/{number}/deny")
def submit_denial(store: StoreDep, actor: Manager, number: int) -> Response:
    approvals.deny_request(store, actor, number)
    return redirect_to("/approvals?done=1")
