"""Console views with which a user enables TOTP, and an administrator resets it."""

from fastapi import APIRouter, Request, Response

from agent.errors import InputError
from agent.service import totp
from agent.web.auth import SESSION_COOKIE, StoreDep, get_client_address
from agent.web.rendering import (
    Admin,
    DeskAgent,
    FormRoute,
    FormText,
    read_flash,
    redirect_to,
    render_page,
    set_flash,
)

router = APIRouter(include_in_schema=False, route_class=FormRoute)


@router.get("/totp")
def show_totp_form(request: Request, actor: DeskAgent) -> Response:
    account = request.state.account
    if account.has_totp or account.kind != "password":
        return redirect_to("/password")
    secret = read_flash(request, "totp").get("secret") or totp.generate_secret()
    response = render_page(request, "totp", secret=secret, uri=totp.build_setup_uri(actor, secret))
    return set_flash(request, response, "totp", {"secret": secret})


@router.post("/totp")
def enable_totp(
    request: Request,
    store: StoreDep,
    actor: DeskAgent,
    password: FormText = "",
    code: FormText = "",
) -> Response:
    if not (secret := read_flash(request, "totp").get("secret")):
        raise InputError("the setup key has expired", "totp_expired")
    session, address = request.cookies[SESSION_COOKIE], get_client_address(request)
    totp.enable_totp(store, actor, password, secret, code, session, address)
    response = redirect_to("/password?done=1")
    response.delete_cookie("pehchan_totp")
    return response


@router.post("/staff/totp/reset")
def reset_totp(store: StoreDep, actor: Admin, name: FormText) -> Response:
    totp.reset_totp(store, actor, name)
    return redirect_to("/staff?done=1")
