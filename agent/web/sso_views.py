"""Console views for login through an OpenID Connect provider."""

from fastapi import APIRouter, HTTPException, Request, Response

from agent.logs import log
from agent.service import sso
from agent.service.accounts import TooManyAttempts
from agent.web.account_views import redirect_with_session
from agent.web.auth import StoreDep, get_client_address
from agent.web.rendering import read_flash, redirect_to, render_page, set_flash

router = APIRouter(include_in_schema=False)


def _check_enabled(store: StoreDep) -> None:
    if not store.settings.oidc_issuer:
        raise HTTPException(404, "the setting oidc_issuer is not set")


@router.get("/login/sso")
def start_login(request: Request, store: StoreDep, then: str = "/") -> Response:
    _check_enabled(store)
    from agent.service import oidc_client

    try:
        url, authorization = oidc_client.create_authorization(
            store.settings, str(request.url_for("finish_login"))
        )
    except oidc_client.OidcError as error:
        log.warning("sso_failed", hint=str(error))
        return render_page(request, "login", 502, refusal="sso_failed", here="/login")
    return set_flash(request, redirect_to(url), "sso", authorization | {"then": then[:1000]})


@router.get("/login/callback")
def finish_login(request: Request, store: StoreDep) -> Response:
    _check_enabled(store)
    response = _handle_callback(request, store)
    response.delete_cookie("pehchan_sso")
    return response


def _handle_callback(request: Request, store: StoreDep) -> Response:
    from agent.service import oidc_client

    def render_refusal(status: int, refusal: str) -> Response:
        # This request's URL contains the authorization code, so no link may repeat it.
        return render_page(request, "login", status, refusal=refusal, here="/login")

    if not (authorization := read_flash(request, "sso")):
        return render_refusal(401, "sso_failed")
    address = get_client_address(request)
    try:
        sso.count_callback(store, authorization["state"], address)
        claims = oidc_client.fetch_claims(store.settings, authorization, request.query_params)
    except TooManyAttempts:
        return render_refusal(429, "too_many_tries")
    except oidc_client.OidcError as error:
        log.warning("sso_failed", hint=str(error))
        sso.record_failure(store, address, str(error))
        return render_refusal(401, "sso_failed")
    if not (token := sso.log_in(store, claims, address)):
        return render_refusal(403, "sso_no_role")
    return redirect_with_session(request, token, authorization["then"])
