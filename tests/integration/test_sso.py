"""Single sign-on against a provider on loopback."""

import base64
import time

import httpx
import pytest
from joserfc import jwk, jwt
from pydantic import ValidationError

from agent.errors import InputError
from agent.policy.roles import Role
from agent.service import accounts, oidc_client, sso
from agent.settings import Settings
from testbed.identity_provider import run_identity_provider
from testbed.server_process import find_free_port
from tests.integration.test_api import create_client
from tests.integration.test_restore import (
    create_backup,
    drop_database,
    reopen_store,
    restore_backup,
)
from tests.support import add_user, read_audit, update_settings

sqlite_only = pytest.mark.parametrize("database_url", [None])


@pytest.fixture(scope="module")
def provider():
    with run_identity_provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def signing_keys():
    return [jwk.RSAKey.generate_key(2048, {"kid": "1"}) for _ in range(2)]


@pytest.fixture
def site(store, provider):
    settings = Settings(**provider.settings)
    update_settings(store, **{name: getattr(settings, name) for name in provider.settings})
    return store


def start_login(client, then="/"):
    client.base_url = "http://localhost"  # The provider refuses plain HTTP to any other host.
    return client.get("/login/sso", params={"then": then}).headers["location"]


def log_in(store, provider, subject="1", groups=("fraud",), username="Sana", then="/"):
    client, claims = create_client(store), {"groups": groups, "preferred_username": username}
    url = provider.authorize_user(start_login(client, then), subject, claims)
    return client, client.get(url)


def get_roles(store):
    return {account.name: account.role for account in accounts.list_accounts(store)}


def test_groups_set_the_role_at_every_login(site, provider, clock):
    assert "/login/sso" in create_client(site).get("/login").text
    client, response = log_in(site, provider, groups=["agents", "it", "other"], then="/staff")
    assert response.headers["location"] == "/staff"
    assert "sso:sana" in client.get("/staff").text
    assert 'type="password"' not in client.get("/password").text
    with pytest.raises(InputError, match="oidc_roles"):
        accounts.set_role(site, "test", "sso:sana", Role.DESK)
    clock.sleep(1)
    response = log_in(site, provider, groups="fraud", then="//example.invalid")[1]
    assert (response.headers["location"], client.get("/staff").status_code) == ("/", 403)
    assert log_in(site, provider, groups=["IT", "fraudsters"])[1].status_code == 403
    assert client.get("/").headers["location"] == "/login"
    actions = {entry.action for entry in read_audit(site)}
    assert actions == {"add_account", "log_in", "set_role", "log_in_failed"}


def test_identity_is_its_issuer_and_subject(site, provider):
    add_user(site, "sana", Role.ADMIN)
    for subject, username in (("1", "Sana"), ("2", "sana"), ("1", "renamed")):
        log_in(site, provider, subject, ["agents"], username)
    sso.log_in(site, {"iss": "other", "sub": "1", "email": "sana", "groups": ["agents"]}, "")
    roles = get_roles(site)
    assert sorted(roles.values()) == ["admin", "desk", "desk", "desk"]
    assert (roles["sana"], roles["sso:sana"]) == ("admin", "desk")
    accounts.remove_account(site, "test", "sso:sana")
    log_in(site, provider, "3")
    assert "sso:sana" not in get_roles(site)
    log_in(site, provider, "1", username="<script>")
    assert get_roles(site)["sso:sana"] == "manage"


@sqlite_only
def test_restore_keeps_the_identity_and_its_latest_role(site, provider):
    log_in(site, provider, groups=["it"])
    path = create_backup(site)
    log_in(site, provider, groups=["agents"])
    drop_database(site)
    restore_backup(site, path)
    with reopen_store(site) as restored_store:
        assert get_roles(restored_store) == {"sso:sana": "desk"}
        log_in(restored_store, provider, username="renamed")
        assert get_roles(restored_store) == {"sso:sana": "manage"}


@sqlite_only
@pytest.mark.parametrize("parameter", ["state", "nonce", "code_challenge"])
def test_response_to_another_authorization_request_is_refused(site, provider, parameter):
    client = create_client(site)
    url = httpx.URL(start_login(client)).copy_set_param(parameter, "x" * 43)
    callback_url = provider.authorize_user(str(url), "1", {"groups": ["it"]})
    assert create_client(site).get(callback_url).status_code == 401
    response = client.get(callback_url)
    assert (response.status_code, get_roles(site)) == (401, {})
    (entry,) = read_audit(site)
    assert {"code_challenge": "invalid_grant"}.get(parameter, parameter) in entry.detail
    assert httpx.URL(callback_url).params["code"] not in response.text + entry.detail


@sqlite_only
@pytest.mark.parametrize("fault", [None, "iss", "aud", "exp", "signature", "unsigned"])
def test_id_token_is_validated(site, provider, signing_keys, monkeypatch, fault):
    client, now = create_client(site), int(time.time())
    url = start_login(client)
    claims = {"iss": provider.issuer, "sub": "1", "aud": "pehchan", "iat": now, "exp": now + 60}
    claims |= {"nonce": httpx.URL(url).params["nonce"], "groups": ["it"]}
    claims |= {"iss": {"iss": "other"}, "aud": {"aud": "other"}, "exp": {"exp": 1}}.get(fault, {})
    token = jwt.encode({"alg": "RS256", "kid": "1"}, claims, signing_keys[fault == "signature"])
    if fault == "unsigned":
        header = base64.urlsafe_b64encode(b'{"alg":"none","kid":"1"}').decode()
        token = f"{header}.{token.split('.')[1]}."
    views, key_set = provider.app.view_functions, {"keys": [signing_keys[0].as_dict(private=False)]}
    body = {"access_token": "a", "token_type": "Bearer", "id_token": token}
    monkeypatch.setitem(views, "oidc-provider-mock.jwks", lambda: key_set)
    monkeypatch.setitem(views, "oidc-provider-mock.issue_token", lambda: body)
    response = client.get(provider.authorize_user(url, "1", {}))
    assert (response.status_code, len(get_roles(site))) == ((401, 0) if fault else (303, 1))


@sqlite_only
def test_unavailable_provider_leaves_the_local_login(site, monkeypatch):
    client = create_client(site)
    with monkeypatch.context() as patch:
        patch.setattr(oidc_client, "_REQUEST_SLOTS", oidc_client.threading.Semaphore(0))
        assert client.get("/login/sso").status_code == 502
    update_settings(site, oidc_issuer=f"http://127.0.0.1:{find_free_port()}")
    response = client.get("/login/sso")
    assert (response.status_code, 'action="/login"' in response.text) == (502, True)
    update_settings(site, oidc_issuer=None)
    assert client.get("/login/sso").status_code == 404


@pytest.mark.parametrize(
    "overrides",
    [{"oidc_issuer": "http://login.example"}, {"oidc_roles": ""}, {"oidc_roles": "a=verdict"}],
)
def test_invalid_settings_are_refused(provider, overrides):
    with pytest.raises(ValidationError):
        Settings(**provider.settings | overrides)
