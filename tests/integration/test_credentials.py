"""TOTP, password strength, and the expiry and networks of API keys."""

import re

import httpx
import pyotp
import pytest
from argon2 import PasswordHasher

from agent.errors import InputError
from agent.policy.roles import Role
from agent.service import accounts, maintenance, totp
from agent.store import schema
from agent.store.accounts import rehash_password
from agent.store.store import DAY_S
from tests.integration.test_api import create_client, create_session
from tests.integration.test_restore import (
    create_backup,
    drop_database,
    reopen_store,
    restore_backup,
    store_voiceprint,
)
from tests.support import PASSWORD, add_user, make_console, read_audit

SECRET = "JBSWY3DPEHPK3PXPJBSWY3DPEHPK3PXP"
sqlite_only = pytest.mark.parametrize("database_url", [None])


def get_code(store, secret=SECRET, offset_s=0):
    return pyotp.HOTP(secret).at(int(store.clock() + offset_s) // 30)


def log_in(store, name, code="", password=PASSWORD):
    return accounts.log_in(store, name, password, "127.0.0.1", code)


def enable_totp(store, name):
    totp.enable_totp(store, name, PASSWORD, SECRET, get_code(store), log_in(store, name), "")


def read_secrets(store):
    with store.read() as connection:
        return connection.execute(schema.totp_secrets.select()).all()


def store_weak_hash(store, name, password):
    with store.write() as connection:
        rehash_password(connection, name, PasswordHasher(2, 8, 1).hash(password))


@sqlite_only
def test_user_enables_totp_and_an_administrator_resets_it(store, clock):
    console, other_session = create_session(store, Role.DESK), log_in(store, "desk")
    secret = re.search(r"secret=(\w+)", console.get("/totp").text)[1]
    form = {"token": console.token, "password": PASSWORD, "code": get_code(store, secret)}
    for overrides, status in (({"code": "۱"}, 400), ({"password": "wrong"}, 400), ({}, 303)):
        assert console.post("/totp", data=form | overrides).status_code == status
    assert not accounts.find_by_session(store, other_session)
    assert console.get("/totp").headers["location"] == "/password"
    assert secret.encode() not in read_secrets(store)[0].sealed
    clock.sleep(30)
    for code, status in (("", 401), (form["code"], 401), (get_code(store, secret), 303)):
        login_form = {"name": "desk", "password": PASSWORD, "code": code}
        assert create_client(store).post("/login", data=login_form).status_code == status
    admin = create_session(store, Role.ADMIN)
    admin.cookies["pehchan_language"] = "ur"
    assert "/staff/totp/reset" in admin.get("/staff").text
    for name, status in (("admin", 400), ("desk", 303)):
        response = admin.post("/staff/totp/reset", data={"token": admin.token, "name": name})
        assert response.status_code == status
    assert (console.get("/").status_code, read_secrets(store)) == (303, [])
    assert log_in(store, "desk")
    assert {"enable_totp", "reset_totp"} <= {entry.action for entry in read_audit(store)}


def test_code_is_single_use_and_throttled(store, clock):
    add_user(store, "sana", Role.DESK)
    enable_totp(store, "sana")
    with pytest.raises(InputError, match="already enabled"):
        session = log_in(store, "sana", get_code(store, offset_s=30))
        totp.enable_totp(store, "sana", PASSWORD, SECRET, get_code(store), session, "")
    clock.sleep(300)
    assert log_in(store, "sana", get_code(store))
    for offset_s in (0, -30, 60, -60, 90):
        assert not log_in(store, "sana", get_code(store, offset_s=offset_s))
    with pytest.raises(accounts.TooManyAttempts):
        log_in(store, "sana", get_code(store, offset_s=30))
    accounts.remove_account(store, "test", "sana")
    assert read_secrets(store) == []


@sqlite_only
def test_totp_reset_links_the_accounts_for_approval(store):
    store_voiceprint(store, "1234")
    admin, manager = create_client(store, Role.ADMIN), create_session(store, Role.MANAGE)
    assert admin.put("/v1/speakers/1234/phones", json={"any_phone": True}).status_code == 202
    admin.patch("/v1/accounts/manage", json={"reset_totp": True}).raise_for_status()
    manager.post("/login", data={"name": "manage", "password": PASSWORD})
    token = re.search(r'name="token" value="(\w+)"', manager.get("/approvals").text)[1]
    assert manager.post("/approvals/1/approve", data={"token": token}).status_code == 403


def test_restore_and_key_rotation_cover_totp_and_key_limits(store, clock):
    for name in ("unchanged", "reset", "enabled"):
        add_user(store, name, Role.DESK)
    enable_totp(store, "unchanged")
    enable_totp(store, "reset")
    key = accounts.add_api_key(store, "test", "crm", Role.DESK, days=1, networks=["10.0.0.0/8"])
    expected_key = accounts.find_by_key(store, key)
    maintenance.rotate_key(store, "test")
    maintenance.retire_keys(store, "test")
    path = create_backup(store)
    accounts.set_role(store, "test", "unchanged", Role.WATCH)
    totp.reset_totp(store, "test", "reset")
    enable_totp(store, "enabled")
    drop_database(store)
    assert restore_backup(store, path).disabled_accounts == ["enabled"]
    clock.sleep(60)
    with reopen_store(store) as restored:
        names = [name for name in ("unchanged", "reset", "enabled") if log_in(restored, name)]
        assert (names, len(read_secrets(restored))) == (["reset"], 1)
        assert log_in(restored, "unchanged", get_code(restored))
        assert accounts.find_by_key(restored, key) == expected_key


@sqlite_only
def test_common_password_is_refused_only_when_it_is_set(store):
    for password in ("password1234", "qwertyuiop123", "Pakistan1234", "zarghoona2027", "a" * 200):
        with pytest.raises(InputError, match="too common"):
            accounts.add_account(store, "test", "zarghoona", Role.DESK, password)
    add_user(store, "sana", Role.DESK)
    with pytest.raises(InputError, match="too common"):
        accounts.change_password(store, "sana", PASSWORD, "password1234", "")
    for password in ("my own long password", "a long enough password", "میرا اپنا لمبا جملہ"):
        accounts.reset_password(store, "test", "sana", password)
    store_weak_hash(store, "sana", "password1234")
    assert log_in(store, "sana", password="password1234")


@sqlite_only
@pytest.mark.parametrize("is_password_reset", [False, True])
def test_login_during_a_hash_upgrade_or_a_reset(store, monkeypatch, is_password_reset):
    add_user(store, "sana", Role.DESK)
    store_weak_hash(store, "sana", PASSWORD)

    def interleave_change(digest):
        monkeypatch.undo()
        if is_password_reset:
            accounts.reset_password(store, "test", "sana", "another long password")
        else:
            assert log_in(store, "sana")
        return True

    monkeypatch.setattr(accounts, "needs_rehash", interleave_change)
    assert bool(log_in(store, "sana")) != is_password_reset


@sqlite_only
def test_key_expires_and_its_refusals_are_audited_once(store, clock):
    admin, client = create_session(store, Role.ADMIN), create_client(store)
    form = {"token": admin.token, "kind": "key", "role": "desk", "name": "crm", "days": "2"}
    for overrides in ({"days": "0"}, {"networks": "10.0.0.1/8"}, {"networks": "intranet"}):
        assert admin.post("/staff", data=form | overrides).status_code == 400
    html = admin.post("/staff", data=form, follow_redirects=True).text
    client.headers["Authorization"] = "Bearer " + re.search(r'id="key".*?>(.*?)<', html)[1]
    clock.sleep(2 * DAY_S - 1)
    assert client.get("/v1/calls").status_code == 200
    clock.sleep(1)
    assert [client.get("/v1/calls").status_code for _ in range(2)] == [401, 401]
    assert [entry.action for entry in read_audit(store)].count("key_expired") == 1


def test_key_networks_apply_to_the_client_behind_a_proxy(tmp_path):
    expected = {"10.0.0.9": 200, "10.0.1.9": 401, "10.0.0.9, 10.0.1.9": 401, "unknown": 401}
    with make_console(tmp_path, console_proxies="127.0.0.1") as console:
        key = accounts.add_api_key(
            console.store, "test", "crm", Role.DESK, networks=["10.0.0.0/24", "127.0.0.1"]
        )
        url = f"http://{console.settings['console_listen']}/v1/calls"
        headers = {"Authorization": f"Bearer {key}", "X-Forwarded-Proto": "https"}
        with httpx.Client(headers=headers, trust_env=False) as client:
            statuses = {
                value: client.get(url, headers={"X-Forwarded-For": value}).status_code
                for value in expected
            }
    assert statuses == expected
    entry = read_audit(console.store)[0]
    assert (entry.actor, entry.action, entry.detail) == ("crm", "key_wrong_network", "10.0.1.9")
