"""The routes that verify and enrol from uploaded audio. docs/http.md describes them."""

import asyncio
import re
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Depends, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.concurrency import run_in_threadpool

from agent.identifiers import normalise_digits, parse_id, parse_phone_number
from agent.policy.decision import Outcome, Reason
from agent.policy.roles import Role
from agent.recognition.enrolment import MAX_UTTERANCES, MIN_UTTERANCES
from agent.service import challenges, http_enrolment, uploads
from agent.service.uploads import CaptureError
from agent.web.api import reject_unknown_parameters
from agent.web.auth import StoreDep, get_repository, require_api_key
from agent.web.models import Timestamp
from agent.web.multipart import MAX_ANSWER_BYTES, MAX_ENROLMENT_BYTES, read_audio_form

# A claim that cannot pass needs less computation, which the response time must not reveal.
MIN_RESPONSE_S = 0.3
_UPLOAD_PATH = re.compile(r"/(?:v1|try)/(?:challenges/[^/]+|(?P<enrolment>enrolments))")


class NewChallenge(BaseModel):
    model_config = ConfigDict(extra="forbid")
    id: str = Field(description="The speaker's ID.")
    phone: str | None = Field(None, description="A number that your system has authenticated.")

    def parse_phone(self) -> str | None:
        return parse_phone_number(self.phone) if self.phone else None


class NewEnrolment(NewChallenge):
    code: str = Field(description="The enrolment code.")
    consent: bool = Field(description="The customer has agreed that their voice is stored.")


class ChallengeOut(BaseModel):
    challenge: str
    words: list[str] = Field(description="In the order to say them.")
    expires_at: Timestamp


class UploadOut(BaseModel):
    call: str = Field(description="The ID of the call's record.")
    outcome: Outcome | None = Field(description="Null if there is another challenge to answer.")
    reason: Reason | None = Field(description="Null for a rejection. The verdict has every reason.")
    reference: str | None = Field(description="For `POST /v1/verdicts/{reference}`.")
    faults: list[CaptureError] = Field(description="One for each unusable file.")


class AnswerOut(UploadOut):
    challenge: str | None = None
    words: list[str] | None = None
    expires_at: Timestamp | None = None


def get_upload_limit(path: str) -> int | None:
    """Return the maximum body size in bytes if `path` takes audio, and otherwise None."""
    if not (match := _UPLOAD_PATH.fullmatch(path)):
        return None
    return MAX_ENROLMENT_BYTES if match["enrolment"] else MAX_ANSWER_BYTES


async def _run_padded[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Run `function` in a thread, and return no sooner than MIN_RESPONSE_S."""
    result, _ = await asyncio.gather(
        run_in_threadpool(function, *arguments), asyncio.sleep(MIN_RESPONSE_S)
    )
    return result


def create_challenge(request: Request, store: StoreDep, body: NewChallenge) -> Any:
    """Start a verification. The response is the same whether or not the ID is enrolled."""
    actor = request.state.account.name
    return challenges.create_challenge(store, actor, parse_id(body.id), body.parse_phone())


async def answer_challenge(request: Request, store: StoreDep, challenge: str) -> Any:
    """Send one audio file in a field named for each word. A challenge can be answered once."""
    actor = request.state.account.name
    await run_in_threadpool(challenges.check_challenge, store, actor, challenge)
    form = await read_audio_form(request, (), store.settings.words, range(1, 2))
    audio = await run_in_threadpool(uploads.capture_utterances, form.files)
    repository = await run_in_threadpool(get_repository, request)
    result, next_challenge = await _run_padded(
        challenges.answer_challenge, repository, actor, challenge, audio
    )
    return vars(result) | (vars(next_challenge) if next_challenge else {})


async def enrol_speaker(request: Request, store: StoreDep) -> Any:
    """Send three to ten audio files for each word, in fields named for the word."""
    file_counts = range(MIN_UTTERANCES, MAX_UTTERANCES + 1)
    form = await read_audio_form(
        request, NewEnrolment.model_fields, store.settings.words, file_counts
    )
    try:
        body = NewEnrolment.model_validate(form.fields)
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None
    source = uploads.build_source(request.state.account.name, body.parse_phone())
    speaker_id, code = parse_id(body.id), normalise_digits(body.code)
    audio = await run_in_threadpool(uploads.capture_utterances, form.files)
    repository = await run_in_threadpool(get_repository, request)
    return await _run_padded(
        http_enrolment.enrol_uploads, repository, source, speaker_id, code, body.consent, audio
    )


def _describe_multipart(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the OpenAPI body. FastAPI cannot derive it, since the words are a setting."""
    schema = schema | {"additionalProperties": {"type": "string", "format": "binary"}}
    return {
        "requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}
    }


def add_audio_routes(router: APIRouter) -> None:
    """Add the routes to `router`, whose dependencies must set `request.state.account`."""
    router.post("/challenges", status_code=201, response_model=ChallengeOut)(create_challenge)
    router.post(
        "/challenges/{challenge}",
        response_model=AnswerOut,
        openapi_extra=_describe_multipart({"type": "object"}),
    )(answer_challenge)
    router.post(
        "/enrolments",
        response_model=UploadOut,
        openapi_extra=_describe_multipart(NewEnrolment.model_json_schema()),
    )(enrol_speaker)


router = APIRouter(
    prefix="/v1", dependencies=[require_api_key(Role.VERIFY), Depends(reject_unknown_parameters)]
)
add_audio_routes(router)
