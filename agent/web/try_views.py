"""The "Try it" page, which uses the audio routes with a manager's session instead of a key."""

import io

import soundfile as sf
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from agent.audio.features import SAMPLE_RATE
from agent.audio.prompts import PromptCatalogue
from agent.errors import NotFound
from agent.policy.roles import Role
from agent.service import provisioning
from agent.service.approvals import open_gate
from agent.service.provisioning import Invitation
from agent.web.api import WavResponse
from agent.web.audio_api import add_audio_routes
from agent.web.auth import StoreDep, require_session
from agent.web.rendering import render_page

router = APIRouter(
    prefix="/try", include_in_schema=False, dependencies=[require_session(Role.MANAGE)]
)
add_audio_routes(router)


class NewInvitation(BaseModel):
    id: str


@router.get("")
def show_page(request: Request, store: StoreDep) -> Response:
    return render_page(request, "try", words=store.settings.words)


@router.post("/invitations")
def invite_speaker(request: Request, store: StoreDep, body: NewInvitation) -> dict[str, str]:
    """Return a code for a new ID, which may then use any phone."""
    actor, invitation = request.state.account.name, Invitation.from_input(body.id, (), True)
    with open_gate(store, actor) as gate:
        code = provisioning.invite_speaker(store, actor, invitation, only_new=True, gate=gate)
    return {"code": code}


@router.get("/prompts/{language}/{word}.wav")
def get_word_prompt(request: Request, store: StoreDep, language: str, word: str) -> WavResponse:
    state = request.app.state
    if not hasattr(state, "prompts"):
        state.prompts = PromptCatalogue.from_settings(store.settings)
    if word not in store.settings.words or language not in state.prompts.prompt_sets:
        raise NotFound("there is no such prompt")
    samples, file = state.prompts.prompt_sets[language].audio[f"word_{word}"], io.BytesIO()
    sf.write(file, samples, SAMPLE_RATE, "PCM_16", format="WAV")
    return WavResponse(file.getvalue())
