"""Authentication and authorisation: by API key under /v1, and by session in the console."""

import hashlib
import hmac
import threading
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.concurrency import run_in_threadpool

from agent.policy.roles import Account, Role
from agent.service import accounts, key_limits
from agent.store.store import Store

if TYPE_CHECKING:
    from agent.service.model_repository import ModelRepository

SESSION_COOKIE = "pehchan_session"
_REPOSITORY_LOCK = threading.Lock()


class LoginRequired(Exception):
    pass


class PasswordChangeRequired(Exception):
    pass


def _get_store(request: Request) -> Store:
    store: Store = request.app.state.store
    store.reload_hash_key()
    return store


def get_repository(request: Request) -> ModelRepository:
    return load_repository(request.app)


def load_repository(app: FastAPI) -> ModelRepository:
    """Return the repository, created lazily: the engine loads slowly and few requests need it."""
    from agent.service.model_repository import ModelRepository

    state = app.state
    with _REPOSITORY_LOCK:
        if not hasattr(state, "repository"):
            repository = ModelRepository(state.store)
            if getattr(state, "is_serving", False):  # Otherwise each call checks for a refit.
                repository.site_adaptation.start_polling()
            state.repository = repository
    return state.repository


StoreDep = Annotated[Store, Depends(_get_store)]
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def _check_access(account: Account, required_role: Role, needs_audio: bool) -> str:
    if not account.role.covers(required_role):
        raise HTTPException(403, f"this needs the role {required_role}")
    if needs_audio and not account.has_audio_access:
        raise HTTPException(403, "this needs the permission to listen")
    return account.name


def get_client_address(request: Request) -> str:
    """Return the client's IP address. Uvicorn reads X-Forwarded-For only from console_proxies."""
    return request.client.host if request.client else ""


def get_max_call_age(request: Request) -> float | None:
    """Return the age in seconds of the oldest call that the account may see, or None for any."""
    account: Account = request.state.account
    return account.max_call_age_s


def require_api_key(required_role: Role, needs_audio: bool = False) -> Any:
    """Return a dependency that yields the actor's name. Without cookies, CSRF does not apply."""

    def authenticate_request(store: StoreDep, request: Request, bearer: _Bearer) -> str:
        account = bearer and accounts.find_by_key(store, bearer.credentials)
        if not account:
            raise HTTPException(401, "give an API key", {"WWW-Authenticate": "Bearer"})
        if refusal := key_limits.check_key_use(store, account, get_client_address(request)):
            raise HTTPException(401, refusal, {"WWW-Authenticate": "Bearer"})
        request.state.account = account
        return _check_access(account, required_role, needs_audio)

    return Depends(authenticate_request)


def get_csrf_token(request: Request) -> str:
    """Return the session's CSRF token. Another site can send the cookie, but cannot derive this."""
    return hashlib.sha256(f"form:{request.cookies.get(SESSION_COOKIE)}".encode()).hexdigest()


def reject_cross_site(request: Request) -> None:
    origin = request.headers.get("origin", f"//{request.url.netloc}").partition("//")[2]
    fetch_site = request.headers.get("sec-fetch-site")
    if fetch_site not in ("same-origin", "none") and (fetch_site or origin != request.url.netloc):
        raise HTTPException(403, "this form was sent from another site")


def require_session(required_role: Role, needs_audio: bool = False) -> Any:
    async def authenticate_request(store: StoreDep, request: Request) -> str:
        token = request.cookies.get(SESSION_COOKIE, "")
        request.state.account = await run_in_threadpool(accounts.find_by_session, store, token)
        if not request.state.account:
            raise LoginRequired
        if request.method == "POST":
            reject_cross_site(request)
            csrf_token = request.headers.get("x-csrf-token") or str(
                (await request.form()).get("token")
            )
            if not hmac.compare_digest(csrf_token.encode(), get_csrf_token(request).encode()):
                raise HTTPException(403, "this form is out of date: load its page again")
        if request.state.account.must_change and request.url.path not in ("/password", "/logout"):
            raise PasswordChangeRequired
        return _check_access(request.state.account, required_role, needs_audio)

    return Depends(authenticate_request)
