"""Times the routes of single sign-on and TOTP, whose input depends on earlier responses."""

import re

import httpx
import pyotp

from agent.policy.roles import Role
from agent.service import accounts
from agent.store.accounts import update_account
from benchmarks.speed.fixtures import RUN_COUNT, Deployment, Timings, measure_median_ms
from testbed.identity_provider import IdentityProvider, run_identity_provider
from testbed.server_process import PEHCHAN_COMMAND, ServerProcess, find_free_port

ROUTES = ("GET /login/sso", "GET /login/callback", "POST /totp")
_PASSWORD = "a long enough password"


def _get_redirect(response: httpx.Response) -> str:
    if not response.is_redirect:
        raise SystemExit(f"{response.url.path}: status {response.status_code}")
    return response.headers["location"]


def _time_sso(clients: list[httpx.Client], provider: IdentityProvider) -> list[float]:
    urls: list[str] = []
    start_ms = measure_median_ms(lambda i: urls.append(_get_redirect(clients[i].get("/login/sso"))))
    callback_urls = [provider.authorize_user(url, "person", {"groups": ["it"]}) for url in urls]
    return [start_ms, measure_median_ms(lambda i: _get_redirect(clients[i].get(callback_urls[i])))]


def _prepare_totp_form(deployment: Deployment, client: httpx.Client, name: str) -> dict[str, str]:
    store = deployment.server.store
    accounts.add_account(store, "benchmark", name, Role.DESK, _PASSWORD)
    with store.write() as connection:
        update_account(connection, name, must_change=False)
    _get_redirect(client.post("/login", data={"name": name, "password": _PASSWORD}))
    html = client.get("/totp").text
    token, secret = (re.findall(p, html)[0] for p in (r'"token" value="(\w+)', r"secret=(\w+)"))
    return {"token": token, "password": _PASSWORD, "code": pyotp.TOTP(secret).now()}


def time_logins(deployment: Deployment) -> Timings:
    address, command = f"127.0.0.1:{find_free_port()}", (*PEHCHAN_COMMAND, "console")
    with (
        run_identity_provider() as provider,
        ServerProcess(deployment.directory, command, console_listen=address, **provider.settings),
    ):
        clients = [
            httpx.Client(base_url=f"http://{address}", trust_env=False) for _ in range(RUN_COUNT)
        ]
        sso_times = _time_sso(clients, provider)
        forms = [_prepare_totp_form(deployment, c, f"totp{i}") for i, c in enumerate(clients)]
        totp_ms = measure_median_ms(
            lambda i: _get_redirect(clients[i].post("/totp", data=forms[i]))
        )
    return dict(zip(ROUTES, [*sso_times, totp_ms], strict=True))
