"""The API routes and the console page of a call-back."""

from typing import Any

from fastapi import APIRouter, Depends, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from agent.identifiers import parse_id
from agent.policy.decision import Outcome, Reason
from agent.service import callbacks, speakers
from agent.service.callbacks import CallbackState, CallbackStatus
from agent.web import api
from agent.web.auth import StoreDep
from agent.web.i18n import explain_reason
from agent.web.models import CallOut
from agent.web.rendering import FormRoute, FormText, Manager, redirect_to, render_page

api_router = APIRouter(prefix="/v1/callbacks", dependencies=[Depends(api.reject_unknown_input)])
router = APIRouter(include_in_schema=False, prefix="/callbacks", route_class=FormRoute)
REFRESH_INTERVAL_S = 2


class NewCallback(BaseModel):
    model_config = ConfigDict(extra="forbid")
    id: str = Field(description="The speaker's ID.")
    phone: str | None = Field(None, description="A registered number. Needed if there are several.")
    language: str | None = Field(None, description="Such as `ur` or `en`.")


class CallbackOut(BaseModel):
    id: str = Field(description="The call-back's own ID, with which to poll it.")
    state: CallbackState
    requested_at: str
    requested_by: str
    outcome: Outcome | None = Field(description="Null until `state` is `done`.")
    reason: Reason | None
    factors: list[str] = Field(description="`callback` is present only if we dialled the phone.")
    speaker_id: str | None = Field(description="Null unless the speaker was accepted.")
    claimed_id: str = Field(description="The speaker whose phone is dialled.")
    next_step: str | None
    call: CallOut | None = Field(description="Null unless a server has dialled.")


def _serialise_status(status: CallbackStatus) -> dict[str, Any]:
    call, reason = status.call, status.reason
    return status.to_json() | {
        "call": call and api.serialise_call(call),
        "next_step": reason and explain_reason(reason, flagged=status.is_flagged).next_step,
    }


@api_router.post("", status_code=202, response_model=CallbackOut)
def request_callback(store: StoreDep, actor: api.Manager, body: NewCallback) -> Any:
    """Dial a registered phone, and verify the speaker there. 429 means that a limit is reached."""
    return _serialise_status(
        callbacks.request_callback(store, actor, parse_id(body.id), body.phone, body.language)
    )


@api_router.get("/{callback_id}", response_model=CallbackOut)
def poll_callback(store: StoreDep, actor: api.VerdictClient, callback_id: str) -> Any:
    """Return the call-back's progress, and its verdict for `verdict_minutes`."""
    return _serialise_status(callbacks.get_status(store, actor, callback_id))


@router.post("")
def submit_callback(
    store: StoreDep, actor: Manager, ref: FormText = "", phone: FormText = ""
) -> Response:
    status = callbacks.request_callback(store, actor, speakers.get_speaker_id(store, ref), phone)
    return redirect_to(f"/callbacks/{status.request.id}")


@router.get("/{callback_id}")
def show_callback(request: Request, store: StoreDep, actor: Manager, callback_id: str) -> Response:
    status = callbacks.get_status(store, actor, callback_id)
    response = render_page(request, "callback", callback=status)
    if status.state is not CallbackState.DONE:
        response.headers["Refresh"] = str(REFRESH_INTERVAL_S)
    return response
