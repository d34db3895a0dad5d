"""The FastAPI application for the console and the API, with its middleware and error handlers."""

import socket
import ssl
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlencode

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from agent.errors import (
    Conflict,
    DatabaseError,
    Forbidden,
    InputError,
    IntegrityError,
    NotFound,
    RateLimited,
)
from agent.logs import log
from agent.redaction import describe_error
from agent.service import accounts
from agent.service.approvals import ApprovalPending
from agent.service.relays import start_relays
from agent.settings import Settings
from agent.store.store import Store
from agent.web import (
    account_views,
    api,
    approval_views,
    audio_api,
    call_views,
    callback_views,
    duplicate_views,
    rendering,
    speaker_views,
    sso_views,
    totp_views,
    try_views,
    verdict_api,
)
from agent.web.auth import LoginRequired, PasswordChangeRequired
from agent.web.challenge_expiry import start_expiry_thread
from agent.web.rendering import redirect_to

ROUTERS = (
    api.router,
    verdict_api.router,
    account_views.router,
    sso_views.router,
    totp_views.router,
    call_views.router,
    speaker_views.router,
    approval_views.api_router,
    approval_views.router,
    callback_views.api_router,
    callback_views.router,
    duplicate_views.api_router,
    duplicate_views.router,
    audio_api.router,
    try_views.router,
)
MAX_BODY_BYTES = 64_000
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; form-action 'self'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_INPUT_ERROR_STATUSES = {Forbidden: 403, NotFound: 404, Conflict: 409, RateLimited: 429}
_HANDLED_ERRORS = (
    InputError,
    HTTPException,
    RequestValidationError,
    DatabaseError,
    IntegrityError,
    LoginRequired,
    PasswordChangeRequired,
)


def _is_tls_required(settings: Settings) -> bool:
    return bool(settings.console_proxies) or not settings.console_listen.host.is_loopback


def _handle_error(request: Request, error: Exception) -> Response:
    headers = None
    match error:
        case LoginRequired() | PasswordChangeRequired():
            redirect_path = "/login" if isinstance(error, LoginRequired) else "/password"
            is_full_page = request.method == "GET" and "rows_only" not in request.query_params
            next_url = rendering.build_current_url(request) if is_full_page else "/"
            return redirect_to(
                redirect_path
                if next_url == "/"
                else f"{redirect_path}?{urlencode({'then': next_url})}"
            )
        case HTTPException():
            status, message, headers = error.status_code, error.detail, error.headers
        case RequestValidationError():
            first_error = error.errors()[0]
            status, message = 422, f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}"
        case InputError():
            status, message = _INPUT_ERROR_STATUSES.get(type(error), 400), str(error)
        case _:
            log.error("service_error", detail=describe_error(error))
            status, message = 503, "the database is not available"
    if request.url.path.startswith("/v1"):
        return JSONResponse({"detail": message}, status, headers)
    kinds_by_status = {
        403: "forbidden" if message.startswith("this needs") else "",
        404: "not_found",
        503: "down",
    }
    kind = error.kind if isinstance(error, InputError) else kinds_by_status.get(status, "")
    if request.headers.get("accept") == "application/json":  # The script translates `kind`.
        return JSONResponse({"detail": message}, status, {"X-Error-Kind": kind})
    return rendering.render_page(
        request, "problem", status, problem={"kind": kind, "cause": message}
    )


def create_app(store: Store) -> FastAPI:
    # FastAPI's own documentation pages load scripts from the internet.
    app = FastAPI(title="Pehchan", version=version("pehchan"), docs_url=None, redoc_url=None)
    app.state.store = store
    for router in ROUTERS:
        app.include_router(router)
    app.add_exception_handler(ApprovalPending, approval_views.respond_pending)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    for error_type in _HANDLED_ERRORS:
        app.add_exception_handler(error_type, _handle_error)

    @app.middleware("http")
    async def check_request(
        request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        max_bytes = audio_api.get_upload_limit(request.url.path) or MAX_BODY_BYTES
        if _is_tls_required(store.settings) and request.url.scheme != "https":
            response = _handle_error(
                request, HTTPException(403, "use HTTPS, by way of a declared proxy")
            )
        elif "transfer-encoding" in request.headers:
            response = _handle_error(request, HTTPException(411, "send a Content-Length"))
        elif int(request.headers.get("content-length", 0)) > max_bytes:
            response = _handle_error(request, HTTPException(413, f"the limit is {max_bytes} bytes"))
        else:
            response = await call_next(request)
        response.headers.update(_SECURITY_HEADERS)
        return response

    return app


def serve_app(store: Store) -> None:
    settings = store.settings
    address, certificate, key = (
        settings.console_listen,
        settings.console_certificate,
        settings.console_key,
    )
    if _is_tls_required(settings) and not (certificate or settings.console_proxies):
        raise InputError(
            f"on {address.host} the console needs TLS: set console_certificate and console_key, "
            "or name your TLS proxy in console_proxies"
        )
    config = uvicorn.Config(
        app := create_app(store),
        ssl_certfile=certificate,
        ssl_keyfile=key,
        proxy_headers=bool(settings.console_proxies),
        forwarded_allow_ips=[str(network) for network in settings.console_proxies],
        access_log=False,  # URLs can contain speaker IDs
        log_level="warning",
        server_header=False,
        timeout_graceful_shutdown=5,
    )
    try:
        config.load()
    except (ssl.SSLError, OSError) as error:
        raise InputError(f"cannot use console_certificate and console_key: {error}") from None
    try:
        listener = socket.create_server((str(address.host), address.port))
    except OSError as error:
        raise InputError(f"cannot listen on {address}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    rendering.compile_templates()
    app.state.is_serving = True
    start_expiry_thread(app)
    if not accounts.has_user_accounts(store):
        log.warning("no_accounts", hint="add the first with: pehchan staff add NAME --role admin")
    start_relays(store)
    log.info("ready", uri=f"{'https' if certificate else 'http'}://{address}")
    uvicorn.Server(config).run([listener])
