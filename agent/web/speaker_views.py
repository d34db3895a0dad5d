"""Console views for speakers. URLs contain a speaker's ref, never the ID."""

import re
from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import APIRouter, Form, Request, Response

from agent.errors import InputError
from agent.identifiers import parse_id
from agent.records import AuditQuery, CallQuery
from agent.service import call_history, provisioning, speakers
from agent.service.approvals import open_gate
from agent.service.provisioning import Invitation, set_phones
from agent.web import api
from agent.web.auth import StoreDep
from agent.web.models import Revert
from agent.web.rendering import (
    FormRoute,
    FormText,
    Listener,
    Manager,
    build_next_url,
    read_flash,
    redirect_to,
    render_page,
    set_flash,
    to_problem,
)

router = APIRouter(include_in_schema=False, prefix="/speakers", route_class=FormRoute)
Checkbox = Annotated[bool, Form()]
PAGE_SIZE = 50


def _parse_invitation(speaker_id: str, phones: str, any_phone: bool) -> Invitation:
    return Invitation.from_input(
        speaker_id, [n for n in re.split("[,;،]", phones) if n.strip()], any_phone
    )


def redirect_with_code(request: Request, ref: str, code: str) -> Response:
    """Redirect to the speaker's page, so that a reload shows `code` and issues no new one."""
    return set_flash(request, redirect_to(f"/speakers/{ref}?code=1"), "code", {"code": code})


@router.get("")
def list_speakers(
    request: Request,
    store: StoreDep,
    actor: Manager,
    prefix: str = "",
    after: str = "",
    phone: str = "",
) -> Response:
    try:
        results = speakers.list_speakers(store, actor, after, prefix, PAGE_SIZE + 1, phone)
    except InputError as error:
        return render_page(request, "speakers", 400, problem=to_problem(error))
    next_url = build_next_url(request, results, PAGE_SIZE, "after", "id")
    return render_page(
        request,
        "speakers",
        speakers=results[:PAGE_SIZE],
        locked=speakers.find_locked_refs(store, results),
        more=next_url,
    )


@router.post("")
def invite_speaker(
    request: Request,
    store: StoreDep,
    actor: Manager,
    speaker_id: FormText = "",
    phones: FormText = "",
    any_phone: Checkbox = False,
) -> Response:
    invitation = _parse_invitation(speaker_id, phones, any_phone)
    with open_gate(store, actor) as gate:
        code = provisioning.invite_speaker(store, actor, invitation, only_new=True, gate=gate)
    return redirect_with_code(request, store.get_ref(invitation.speaker_id), code)


@router.post("/opt-out")
def opt_out_speaker(store: StoreDep, actor: Manager, speaker_id: FormText = "") -> Response:
    """Record an opt-out for an ID that may never have been invited."""
    speakers.opt_out_speaker(store, actor, parse_id(speaker_id))
    return redirect_to(f"/speakers/{store.get_ref(parse_id(speaker_id))}?done=1")


@router.get("/{ref}")
def show_speaker(
    request: Request, store: StoreDep, actor: Manager, ref: str, code: bool = False
) -> Response:
    profile = speakers.get_profile(store, actor, speakers.get_speaker_id(store, ref))
    recent_calls = call_history.search_calls(
        store,
        CallQuery(ref, speaker_phones=(*map(store.hash_source, profile.speaker.phones),)),
        10,
        should_load_details=True,
    )
    issued_code = read_flash(request, "code").get("code", "") if code else ""
    return render_page(
        request,
        "speaker",
        profile=profile,
        calls=recent_calls,
        withdrawn=call_history.find_withdrawn_matches(store, recent_calls),
        actions=call_history.search_audit(store, AuditQuery(ref, is_changes_only=True), 20),
        code=issued_code
        if issued_code and provisioning.is_code_valid(store, ref, issued_code)
        else None,
    )


@router.post("/{ref}/code")
def issue_code(
    request: Request,
    store: StoreDep,
    actor: Manager,
    ref: str,
    phones: FormText = "",
    any_phone: Checkbox = False,
    replace: Checkbox = False,
    opt_in: Checkbox = False,
) -> Response:
    invitation = _parse_invitation(speakers.get_speaker_id(store, ref), phones, any_phone)
    with open_gate(store, actor) as gate:
        code = provisioning.invite_speaker(store, actor, invitation, replace, opt_in, gate=gate)
    return redirect_with_code(request, ref, code)


@router.get("/{ref}/audio.wav")
def get_enrolment_audio(store: StoreDep, actor: Listener, ref: str) -> Response:
    return api.listen_to_enrolment(store, actor, speakers.get_speaker_id(store, ref))


@router.post("/{ref}/phones")
def change_phones(
    store: StoreDep, actor: Manager, ref: str, phones: FormText = "", any_phone: Checkbox = False
) -> Response:
    invitation = _parse_invitation(speakers.get_speaker_id(store, ref), phones, any_phone)
    with open_gate(store, actor) as gate:
        set_phones(store, actor, invitation, gate)
    return redirect_to(f"/speakers/{ref}?done=1")


@router.post("/{ref}/confirm/{call_id}")
def confirm_call(
    request: Request, store: StoreDep, actor: Manager, ref: str, call_id: str
) -> Response:
    api.confirm_call(request, actor, speakers.get_speaker_id(store, ref), call_id)
    return redirect_to(f"/calls/{quote(call_id, safe='')}?done=1")


@router.post("/{ref}/suspend")
def suspend_speaker(store: StoreDep, actor: Manager, ref: str, reason: FormText = "") -> Response:
    speakers.suspend_speaker(store, actor, speakers.get_speaker_id(store, ref), reason)
    return redirect_to(f"/speakers/{ref}?done=1")


@router.post("/{ref}/resume")
def resume_speaker(store: StoreDep, actor: Manager, ref: str) -> Response:
    api.resume_speaker(store, actor, speakers.get_speaker_id(store, ref))
    return redirect_to(f"/speakers/{ref}?done=1")


@router.post("/{ref}/revert")
def revert_speaker(
    store: StoreDep, actor: Manager, ref: str, mark_voice: Checkbox = False
) -> Response:
    speaker_id = speakers.get_speaker_id(store, ref)
    api.revert_speaker(store, actor, speaker_id, Revert(mark_voice=mark_voice))
    return redirect_to(f"/speakers/{ref}?done=1")


@router.post("/{ref}/{action}")
def apply_speaker_action(
    store: StoreDep,
    actor: Manager,
    ref: str,
    action: Literal["unlock", "roll-back", "opt-out", "delete", "withdraw-code"],
) -> Response:
    speakers.ACTIONS[action](store, actor, speakers.get_speaker_id(store, ref))
    return redirect_to("/speakers?done=1" if action == "delete" else f"/speakers/{ref}?done=1")
