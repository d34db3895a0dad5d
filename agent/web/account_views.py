"""Console views for login, passwords, language selection and administration."""

from dataclasses import replace
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Request, Response

from agent.errors import InputError
from agent.policy.roles import CAN_LISTEN_BY_CHOICE, Role
from agent.service import accounts, call_history
from agent.web import api
from agent.web.auth import SESSION_COOKIE, StoreDep, get_client_address, reject_cross_site
from agent.web.rendering import (
    LANGUAGE_COOKIE,
    Admin,
    Auditor,
    DeskAgent,
    FormRoute,
    FormText,
    build_current_url,
    build_next_url,
    read_flash,
    redirect_to,
    render_page,
    set_flash,
    to_local_path,
    to_problem,
)

router = APIRouter(include_in_schema=False, route_class=FormRoute)
RoleField = Annotated[Role, Form()]
ListeningField = Annotated[Literal["by_role", "allow", "deny"], Form()]
PAGE_SIZE = 100


@router.get("/login")
def show_login_form(request: Request, store: StoreDep) -> Response:
    return render_page(request, "login", nobody=not accounts.has_user_accounts(store))


@router.post("/login")
def log_in(
    request: Request,
    store: StoreDep,
    name: FormText = "",
    password: FormText = "",
    code: FormText = "",
    then: str = "/",
) -> Response:
    reject_cross_site(request)
    try:
        token = accounts.log_in(store, name, password, get_client_address(request), code)
    except accounts.TooManyAttempts:
        return render_page(request, "login", 429, refusal="too_many_tries", name=name)
    if not token:
        return render_page(request, "login", 401, refusal="wrong_log_in", name=name)
    return redirect_with_session(request, token, then)


def redirect_with_session(request: Request, token: str, then: str) -> Response:
    response, is_secure = redirect_to(to_local_path(then)), request.url.scheme == "https"
    response.set_cookie(SESSION_COOKIE, token, httponly=True, samesite="lax", secure=is_secure)
    return response


@router.post("/logout")
def log_out(request: Request, store: StoreDep, actor: DeskAgent) -> Response:
    accounts.log_out(store, actor, request.cookies[SESSION_COOKIE])
    response = redirect_to("/login")
    response.delete_cookie(SESSION_COOKIE)
    return response


@router.get("/password")
def show_password_form(request: Request, _: DeskAgent, then: str = "") -> Response:
    return render_page(request, "password", then=then)


@router.post("/password")
def change_password(
    request: Request,
    store: StoreDep,
    actor: DeskAgent,
    old_password: FormText = "",
    password: FormText = "",
    again: FormText = "",
    then: FormText = "",
) -> Response:
    if password != again:
        raise InputError("the two passwords differ", "passwords_differ")
    accounts.change_password(store, actor, old_password, password, request.cookies[SESSION_COOKIE])
    return redirect_to(to_local_path(then or "/?done=1"))


@router.get("/language/{language}")
def set_language(language: Literal["en", "ur"], then: str = "/") -> Response:
    response = redirect_to(to_local_path(then))
    response.set_cookie(LANGUAGE_COOKIE, language, max_age=365 * 86400, samesite="lax")
    return response


@router.get("/staff")
def list_accounts(request: Request, store: StoreDep, _: Admin, new_key: bool = False) -> Response:
    all_accounts, key = accounts.list_accounts(store), read_flash(request, "key").get("key", "")
    locked_names = accounts.find_throttled(store, [account.name for account in all_accounts])
    visible_key = key if new_key and accounts.find_by_key(store, key) else None
    return render_page(
        request,
        "staff",
        accounts=all_accounts,
        shut_out=locked_names,
        key=visible_key,
        listening_choices=CAN_LISTEN_BY_CHOICE,
    )


@router.post("/staff")
def add_account(
    request: Request,
    store: StoreDep,
    actor: Admin,
    role: RoleField,
    kind: FormText,
    name: FormText = "",
    password: FormText = "",
    listening: ListeningField = "by_role",
    days: Annotated[int | None, Form()] = None,
    networks: FormText = "",
) -> Response:
    can_listen = CAN_LISTEN_BY_CHOICE[listening]
    if kind == "key":
        key = accounts.add_api_key(
            store, actor, name, role, can_listen, days, networks.replace(",", " ").split()
        )
        return set_flash(request, redirect_to("/staff?new_key=1"), "key", {"key": key})
    accounts.add_account(store, actor, name, role, password, can_listen)
    return redirect_to("/staff?done=1")


@router.post("/staff/role")
def set_role(store: StoreDep, actor: Admin, name: FormText, role: RoleField) -> Response:
    accounts.set_role(store, actor, name, role)
    return redirect_to("/staff?done=1")


@router.post("/staff/listening")
def set_listening(
    store: StoreDep, actor: Admin, name: FormText, listening: ListeningField
) -> Response:
    accounts.set_listening(store, actor, name, CAN_LISTEN_BY_CHOICE[listening])
    return redirect_to("/staff?done=1")


@router.post("/staff/password")
def reset_password(
    store: StoreDep, actor: Admin, name: FormText, password: FormText = ""
) -> Response:
    accounts.reset_password(store, actor, name, password)
    return redirect_to("/staff?done=1")


@router.post("/staff/{action}")
def apply_account_action(
    store: StoreDep, actor: Admin, action: Literal["unlock", "remove"], name: FormText
) -> Response:
    (accounts.unlock_account if action == "unlock" else accounts.remove_account)(store, actor, name)
    return redirect_to("/staff?done=1")


@router.get("/audit")
def show_audit_log(
    request: Request,
    store: StoreDep,
    _: Auditor,
    given: api.AuditFilters,
    before: float | None = None,
) -> Response:
    try:
        query = call_history.build_audit_query(store, given)
    except InputError as error:
        return render_page(request, "audit", 400, actions=[], problem=to_problem(error))
    entries = call_history.search_audit(
        store, replace(query, before=before) if before else query, PAGE_SIZE + 1
    )
    older_url = build_next_url(request, entries, PAGE_SIZE, "before", "at")
    return render_page(
        request,
        "audit",
        actions=entries[:PAGE_SIZE],
        older=older_url,
        newest=before and build_current_url(request, before=None),
    )


@router.get("/audit/export.csv")
def export_audit_log(store: StoreDep, actor: Auditor, given: api.AuditFilters) -> Response:
    return api.export_actions(store, actor, given)
