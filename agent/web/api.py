"""The HTTP API. docs/api.md has usage examples."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.dependencies.utils import get_flat_params
from fastapi.responses import JSONResponse, StreamingResponse

from agent import exports
from agent.identifiers import parse_id
from agent.policy.roles import Account, Role
from agent.records import CallRecord
from agent.service import (
    accounts,
    adaptation,
    call_history,
    pilot,
    provisioning,
    speakers,
    totp,
    undo,
    utterance_storage,
    watchlist,
)
from agent.service.approvals import open_gate
from agent.service.provisioning import Invitation
from agent.web.auth import StoreDep, get_max_call_age, get_repository, require_api_key
from agent.web.cursors import Paginator
from agent.web.i18n import explain_call
from agent.web.models import (
    AccountChange,
    AccountOut,
    ApprovalOut,
    AuditOut,
    CallOut,
    Invite,
    MarkOut,
    NewAccount,
    Phones,
    ProfileOut,
    Revert,
    SpeakerOut,
    Suspension,
    SuspensionOut,
    TallyOut,
)


async def reject_unknown_parameters(request: Request) -> None:
    """Return 422 for a parameter that the route would ignore, which would match every row."""
    route, query = request.scope["route"], request.query_params
    known_names = {parameter.alias for parameter in get_flat_params(route.dependant)}
    for name in query:
        if name not in known_names - request.path_params.keys():
            raise HTTPException(422, f"query.{name[:40]}: this route has no such parameter")
        if len(query.getlist(name)) > 1:
            raise HTTPException(422, f"query.{name}: give this parameter only once")


async def reject_unknown_input(request: Request) -> None:
    await reject_unknown_parameters(request)
    takes_body = request.scope["route"].body_field
    if not takes_body and (await request.body()).strip() not in (b"", b"{}", b"null"):
        raise HTTPException(422, "body: this route takes no body")


router = APIRouter(prefix="/v1", dependencies=[Depends(reject_unknown_input)])
DeskAgent = Annotated[str, require_api_key(Role.DESK)]
Listener = Annotated[str, require_api_key(Role.WATCH, needs_audio=True)]
Watcher = Annotated[str, require_api_key(Role.WATCH)]
Manager = Annotated[str, require_api_key(Role.MANAGE)]
Auditor = Annotated[str, require_api_key(Role.AUDIT)]
Admin = Annotated[str, require_api_key(Role.ADMIN)]
VerdictClient = Annotated[str, require_api_key(Role.VERDICT)]
Filters = Annotated[call_history.Filters, Depends()]
AuditFilters = Annotated[call_history.AuditFilters, Depends()]
Limit = Annotated[int, Query(ge=1, le=1000)]
PENDING: dict[int | str, dict[str, Any]] = {
    202: {"model": ApprovalOut, "description": "The change needs a second approver."}
}


class WavResponse(Response):
    media_type = "audio/wav"


def serialise_call(call: CallRecord) -> dict[str, Any]:
    return exports.to_json(call) | {"next_step": call.reason and explain_call(call).next_step}


@router.get("/calls", response_model=list[CallOut])
def search_calls(
    request: Request, store: StoreDep, actor: DeskAgent, given: Filters, paginator: Paginator
) -> Any:
    """List calls, newest first by default. The `Link` header has the next page's URL."""
    query = call_history.build_call_query(store, actor, given, get_max_call_age(request))
    page = call_history.fetch_call_page(store, query, paginator.build_request())
    return map(serialise_call, paginator.link_next_page(page))


def _stream_attachment(filename: str, chunks: Iterator[str]) -> StreamingResponse:
    media_type = "text/csv" if filename.endswith("csv") else "application/json"
    return StreamingResponse(
        chunks, 200, {"Content-Disposition": f"attachment; filename={filename}"}, media_type
    )


@router.get("/calls/export.{form}")
def export_calls(
    store: StoreDep, actor: Watcher, given: Filters, form: Literal["csv", "json"]
) -> StreamingResponse:
    query = call_history.build_call_query(store, actor, given)
    if form == "json":
        return _stream_attachment(
            "calls.json", exports.to_json_list(call_history.export_calls(store, actor, query))
        )
    return _stream_attachment(
        "calls.csv",
        exports.to_csv(call_history.export_rows(store, actor, query), store.settings.timezone),
    )


@router.put("/calls/{call_id}/caller/{caller}", status_code=204)
def label_pilot_call(store: StoreDep, actor: Manager, call_id: str, caller: str) -> None:
    """Label a pilot call with the true caller's ID, or `other`."""
    pilot.label_call(store, actor, call_id, caller)


@router.get("/calls/{call_id}", response_model=CallOut)
def show_call(request: Request, store: StoreDep, actor: DeskAgent, call_id: str) -> Any:
    """Return a call record. It is informational: only a verdict authenticates the caller."""
    return serialise_call(
        call_history.view_call(store, actor, call_id, get_max_call_age(request)).call
    )


@router.get("/calls/{call_id}/audio.wav", response_class=WavResponse)
def listen_to_call(store: StoreDep, actor: Listener, call_id: str) -> WavResponse:
    return WavResponse(utterance_storage.get_call_wav(store, actor, call_id))


@router.get("/tallies", response_model=list[TallyOut])
def count_decisions(
    store: StoreDep, _: Watcher, days: Annotated[int, Query(ge=1, le=90)] = 7
) -> Any:
    """Count calls by outcome and reason per 24-hour period. `period` is its start time."""
    return call_history.count_by_period(store, store.clock() - (24 * days - 1) * 3600, 24)


@router.get("/speakers", response_model=list[SpeakerOut])
def list_speakers(
    store: StoreDep,
    actor: Manager,
    prefix: str = "",
    after: str = "",
    phone: str = "",
    limit: Limit = 100,
) -> Any:
    """List speakers, ordered by ID. For the next page, pass the last ID as `after`."""
    return [
        speakers.dump_speaker(speaker)
        for speaker in speakers.list_speakers(store, actor, after, prefix, limit, phone)
    ]


@router.post("/speakers", status_code=201, responses=PENDING)
def invite_speaker(store: StoreDep, actor: Manager, body: Invite) -> dict[str, str]:
    invitation = Invitation.from_input(body.id, body.phones, body.any_phone)
    with open_gate(store, actor) as gate:
        code = provisioning.invite_speaker(
            store, actor, invitation, body.replace, body.opt_in, body.days, gate=gate
        )
    return {"id": invitation.speaker_id, "code": code}


@router.get("/speakers/{speaker_id}", response_model=ProfileOut)
def show_speaker(store: StoreDep, actor: Manager, speaker_id: str) -> Any:
    return speakers.get_profile(store, actor, parse_id(speaker_id)).to_json()


@router.get("/speakers/{speaker_id}/audio.wav", response_class=WavResponse)
def listen_to_enrolment(store: StoreDep, actor: Listener, speaker_id: str) -> WavResponse:
    return WavResponse(utterance_storage.get_enrolment_wav(store, actor, parse_id(speaker_id)))


@router.put("/speakers/{speaker_id}/phones", status_code=204, responses=PENDING)
def set_phones(store: StoreDep, actor: Manager, speaker_id: str, body: Phones) -> None:
    invitation = Invitation.from_input(speaker_id, body.phones, body.any_phone)
    with open_gate(store, actor) as gate:
        provisioning.set_phones(store, actor, invitation, gate)


@router.post("/speakers/{speaker_id}/suspend", status_code=204)
def suspend_speaker(store: StoreDep, actor: Manager, speaker_id: str, body: Suspension) -> None:
    """Reject every call for this ID, including one in progress, until it is resumed."""
    speakers.suspend_speaker(store, actor, parse_id(speaker_id), body.reason)


@router.post("/speakers/{speaker_id}/resume", status_code=204, responses=PENDING)
def resume_speaker(store: StoreDep, actor: Manager, speaker_id: str) -> None:
    with open_gate(store, actor) as gate:
        speakers.resume_speaker(store, actor, parse_id(speaker_id), gate)


@router.post("/speakers/{speaker_id}/revert", status_code=204, responses=PENDING)
def revert_speaker(
    store: StoreDep, actor: Manager, speaker_id: str, body: Revert | None = None
) -> None:
    """Restore the voiceprint and phones from before the last change."""
    with open_gate(store, actor) as gate:
        undo.revert_speaker(
            store, actor, parse_id(speaker_id), bool(body and body.mark_voice), gate
        )


@router.post("/speakers/{speaker_id}/{action}", status_code=204)
def act_on_speaker(
    store: StoreDep,
    actor: Manager,
    speaker_id: str,
    action: Literal["unlock", "roll-back", "opt-out", "withdraw-code"],
) -> None:
    speakers.ACTIONS[action](store, actor, parse_id(speaker_id))


@router.post("/speakers/{speaker_id}/confirm/{call_id}", status_code=204, responses=PENDING)
def confirm_call(request: Request, actor: Manager, speaker_id: str, call_id: str) -> None:
    """Attribute a rejected call to this speaker, after verifying their identity another way."""
    repository = get_repository(request)
    with open_gate(repository.store, actor) as gate:
        adaptation.confirm_call(repository, actor, parse_id(speaker_id), call_id, gate)


@router.delete("/speakers/{speaker_id}", status_code=204)
def delete_speaker(store: StoreDep, actor: Manager, speaker_id: str) -> None:
    speakers.delete_speaker(store, actor, parse_id(speaker_id))


@router.get("/watchlist", response_model=list[MarkOut])
def list_marked_voices(store: StoreDep, _: Watcher) -> Any:
    return watchlist.list_entries(store)


@router.put(
    "/watchlist/{call_id}", status_code=204, responses={200: {"model": SuspensionOut}, **PENDING}
)
def mark_fraud(
    request: Request,
    actor: Manager,
    call_id: str,
    same_as: str | None = None,
    recording: bool | None = None,
) -> Response:
    """`same_as` is a marked call by the same speaker. `recording` means a replay of the customer,
    so no voice is listed. The status is 200 if the claimed voiceprint was suspended.
    """
    repository = get_repository(request)
    with open_gate(repository.store, actor) as gate:
        result = watchlist.mark_call(repository, actor, call_id, same_as, recording, gate)
    if result.suspended_id:
        return JSONResponse({"suspended_id": result.suspended_id})
    return Response(status_code=204)


@router.delete("/watchlist/{call_id}", status_code=204, responses=PENDING)
def unmark_fraud(store: StoreDep, actor: Manager, call_id: str) -> None:
    with open_gate(store, actor) as gate:
        watchlist.unmark_call(store, actor, call_id, gate)


@router.get("/audit", response_model=list[AuditOut])
def list_actions(
    store: StoreDep,
    _: Auditor,
    given: AuditFilters,
    paginator: Paginator,
    before: datetime | None = None,
) -> Any:
    """List audit entries, newest first by default. The `Link` header has the next page's URL."""
    query = call_history.build_audit_query(store, given)
    if before:
        cursor = before.replace(tzinfo=before.tzinfo or store.settings.timezone).timestamp()
        query = replace(query, before=min(cursor, query.before or cursor))
    page = call_history.fetch_audit_page(store, query, paginator.build_request())
    return paginator.link_next_page(page)


@router.get("/audit/export.csv")
def export_actions(store: StoreDep, actor: Auditor, given: AuditFilters) -> StreamingResponse:
    entries = call_history.export_audit(store, actor, call_history.build_audit_query(store, given))
    return _stream_attachment("audit.csv", exports.audit_to_csv(entries, store.settings.timezone))


@router.get("/accounts", response_model=list[AccountOut])
def list_accounts(store: StoreDep, _: Admin) -> list[Account]:
    return accounts.list_accounts(store)


@router.post("/accounts", status_code=201)
def add_account(store: StoreDep, actor: Admin, body: NewAccount) -> dict[str, str]:
    if body.password is None:
        key = accounts.add_api_key(
            store, actor, body.name, body.role, body.can_listen, body.days, body.networks
        )
        return {"key": key}
    if body.days is not None or body.networks:
        raise HTTPException(422, "body: days and networks apply only to an API key")
    accounts.add_account(store, actor, body.name, body.role, body.password, body.can_listen)
    return {}


@router.patch("/accounts/{name}", status_code=204)
def change_account(store: StoreDep, actor: Admin, name: str, body: AccountChange) -> None:
    if body.password is not None:
        accounts.reset_password(store, actor, name, body.password)
    if body.role:
        accounts.set_role(store, actor, name, body.role)
    if "can_listen" in body.model_fields_set:
        accounts.set_listening(store, actor, name, body.can_listen)
    if body.reset_totp:
        totp.reset_totp(store, actor, name)
    if body.unlock:
        accounts.unlock_account(store, actor, name)


@router.delete("/accounts/{name}", status_code=204)
def remove_account(store: StoreDep, actor: Admin, name: str) -> None:
    accounts.remove_account(store, actor, name)
