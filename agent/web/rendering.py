"""Localised page rendering, flash messages and idempotent form handling for the console."""

import asyncio
import base64
import json
import re
import secrets
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlencode

import jinja2
from fastapi import Form, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute

from agent.errors import InputError, IntegrityError
from agent.formatting import escape_text, format_local_time
from agent.policy.decision import Outcome, Reason
from agent.policy.roles import Role
from agent.web.auth import SESSION_COOKIE, get_csrf_token, require_session
from agent.web.i18n import LANGUAGES, explain_call, explain_reason, get_phrase, list_phrase_keys

FLASH_TTL_S = 600
_MAX_CACHED_RESPONSES = 5000
_UNECHOED_FIELDS = ("token", "once", "back", "password", "old_password", "again", "code")
_Handler = Callable[[Request], Coroutine[Any, Any, Response]]


def to_local_path(url: str) -> str:
    """Return `url` if it is a local path, and otherwise "/", to prevent an open redirect."""
    return (
        url
        if re.fullmatch(r"(/[\w-]+)*/?(\?[\w=&%.+:*-]*)?", url, re.ASCII) and url[:1] == "/"
        else "/"
    )


def redirect_to(path: str) -> RedirectResponse:
    return RedirectResponse(path, 303)


def _get_associated_data(request: Request, name: str) -> str:
    return f"note:{name}:{request.cookies.get(SESSION_COOKIE)}"


def set_flash(request: Request, response: Response, name: str, payload: dict[str, Any]) -> Response:
    """Set a flash cookie bound to this session. It is encrypted, since it may contain a code."""
    store = request.app.state.store
    text = json.dumps(payload | {"until": store.clock() + FLASH_TTL_S}, ensure_ascii=False)
    ciphertext = store.keyring.encrypt_value(
        text.encode(errors="replace"), _get_associated_data(request, name)
    )
    value, is_secure = base64.urlsafe_b64encode(ciphertext).decode(), request.url.scheme == "https"
    response.set_cookie(
        f"pehchan_{name}", value, FLASH_TTL_S, httponly=True, samesite="lax", secure=is_secure
    )
    return response


def read_flash(request: Request, name: str) -> dict[str, Any]:
    if not (value := request.cookies.get(f"pehchan_{name}")):
        return {}
    store = request.app.state.store
    try:
        payload = json.loads(
            store.keyring.decrypt_value(
                base64.urlsafe_b64decode(value), _get_associated_data(request, name)
            )
        )
    except IntegrityError, ValueError:
        return {}
    return payload if payload["until"] > store.clock() else {}


def to_problem(
    error: InputError, form: str = "", form_values: dict[str, str] | None = None
) -> dict[str, Any]:
    return {"form": form, "kind": error.kind, "cause": str(error)[:300], "typed": form_values or {}}


class FormRoute(APIRoute):
    """An idempotent route: each form has a nonce, and a resubmission gets the cached response."""

    def get_route_handler(self) -> _Handler:
        handler = super().get_route_handler()
        responses: OrderedDict[tuple[object, ...], asyncio.Future[Response]] = OrderedDict()

        async def handle_form(request: Request, fields: dict[str, str]) -> Response:
            try:
                return await handler(request)
            except InputError as error:
                if "back" not in fields:
                    raise
                form_values = {
                    name: value[:150]
                    for name, value in [*fields.items()][:10]
                    if name not in _UNECHOED_FIELDS
                }
                problem = to_problem(error, request.url.path, form_values)
                return set_flash(
                    request, redirect_to(to_local_path(fields["back"])), "problem", problem
                )

        async def handle_idempotently(request: Request) -> Response:
            if request.method != "POST":
                return await handler(request)
            fields = {name: str(value) for name, value in (await request.form()).items()}
            if "once" not in fields:
                return await handle_form(request, fields)
            key = request.cookies.get(SESSION_COOKIE), request.url.path, hash((*fields.items(),))
            if key not in responses:
                responses[key] = asyncio.ensure_future(handle_form(request, fields))
                if len(responses) > _MAX_CACHED_RESPONSES:
                    responses.popitem(last=False)
            try:
                return await asyncio.shield(responses[key])
            except Exception:
                responses.pop(key, None)  # the request had no effect, so allow a retry
                raise

        return handle_idempotently


LANGUAGE_COOKIE = "pehchan_language"
FormText = Annotated[str, Form()]
DeskAgent = Annotated[str, require_session(Role.DESK)]
Listener = Annotated[str, require_session(Role.WATCH, needs_audio=True)]
Watcher = Annotated[str, require_session(Role.WATCH)]
Manager = Annotated[str, require_session(Role.MANAGE)]
Auditor = Annotated[str, require_session(Role.AUDIT)]
Admin = Annotated[str, require_session(Role.ADMIN)]


def _create_environment(language: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {"plain": escape_text}
    environment.globals |= {
        "language": language,
        "Outcome": Outcome,
        "Reason": Reason,
        "Role": Role,
    }
    environment.globals |= {
        "keys_of": list_phrase_keys,
        "local_time": format_local_time,
        "parse_iso": datetime.fromisoformat,
        "fresh": secrets.token_hex,
    }
    environment.globals["t"] = partial(get_phrase, language=language)
    environment.globals["explain"] = partial(explain_reason, language=language)
    environment.globals["explain_call"] = partial(explain_call, language=language)
    return environment


_ENVIRONMENTS = {language: _create_environment(language) for language in LANGUAGES}


def compile_templates() -> None:
    for environment in _ENVIRONMENTS.values():
        for name in environment.list_templates():
            environment.get_template(name)


def render_page(request: Request, template: str, status: int = 200, **values: Any) -> HTMLResponse:
    environment = _ENVIRONMENTS.get(request.cookies.get(LANGUAGE_COOKIE, ""), _ENVIRONMENTS["en"])
    account = getattr(request.state, "account", None)
    context = {"request": request, "account": account, "token": get_csrf_token(request)}
    context["manages"] = bool(account and account.role.covers(Role.MANAGE))
    context |= {
        "zone": request.app.state.store.settings.timezone,
        "here": build_current_url(request),
    }
    context["problem"] = read_flash(request, "problem")
    html = environment.get_template(f"{template}.html").render(context | values)
    response = HTMLResponse(html, status)
    if context["problem"] and template != "live_rows":
        response.delete_cookie("pehchan_problem")
    return response


def build_current_url(request: Request, **overrides: object) -> str:
    """Return the current URL with `overrides` and without `done`. None removes a parameter."""
    parameters = {**request.query_params, "done": None, **overrides}
    query = urlencode(
        {name: value for name, value in parameters.items() if value not in (None, "")}
    )
    return f"{request.url.path}?{query}" if query else request.url.path


def build_next_url(
    request: Request, rows: Sequence[object], page_size: int, parameter: str, attribute: str
) -> str | None:
    """If `rows` exceed a page, return a URL whose `parameter` is its last row's `attribute`."""
    if len(rows) <= page_size:
        return None
    return build_current_url(request, **{parameter: getattr(rows[page_size - 1], attribute)})
