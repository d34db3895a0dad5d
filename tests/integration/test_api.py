"""Tests of the API and of the console's access control, without a browser."""

import csv
import hashlib
import io
import re

import pytest
from fastapi.testclient import TestClient

from agent.dialogue.config import Destinations
from agent.policy.decision import Outcome, Reason
from agent.policy.roles import Role
from agent.records import CallQuery
from agent.service import accounts, provisioning
from agent.service.provisioning import Invitation
from agent.settings import Settings
from agent.store import calls, schema
from agent.store.speakers import list_speakers
from agent.store.store import Store
from agent.web.app import ROUTERS, create_app
from agent.web.i18n import LANGUAGES, explain_reason, get_phrase
from tests.scripted import run_call
from tests.support import (
    PASSWORD,
    add_user,
    enrol_speaker,
    load_audio,
    read_audit,
    run_cli,
    update_settings,
)

INJECTION_PAYLOADS = [
    "<script>alert(1)</script>",
    "\x1b[31mred\x1b]0;title\x07",
    "=cmd|' /C calc'!A0",
]
MIN_ROLE_BY_SECTION = {
    "verdicts": Role.VERDICT,
    "speakers": Role.MANAGE,
    "approvals": Role.MANAGE,
    "accounts": Role.ADMIN,
    "staff": Role.ADMIN,
    "audit": Role.AUDIT,
}


def create_client(store, role=None):
    client = TestClient(create_app(store), follow_redirects=False)
    if role:
        client.headers["Authorization"] = (
            f"Bearer {accounts.add_api_key(store, 'test', f'{role}-key', role)}"
        )
    return client


def create_session(store, role):
    add_user(store, role, role)
    client = create_client(store)
    assert (
        client.post("/login", data={"name": role.upper(), "password": PASSWORD}).status_code == 303
    )
    client.token = re.search(r'name="token" value="(\w+)"', client.get("/").text)[1]
    return client


def list_routes(is_api):
    from agent.web import (
        account_views,
        approval_views,
        call_views,
        speaker_views,
        totp_views,
        verdict_api,
    )
    from agent.web import api as api_module

    modules = (
        [api_module, verdict_api]
        if is_api
        else [account_views, totp_views, call_views, speaker_views]
    )
    routers = [module.router for module in modules]
    routers.append(approval_views.api_router if is_api else approval_views.router)
    for route in (route for router in routers for route in router.routes):
        section = route.path.removeprefix("/v1").split("/")[1]
        if section not in ("login", "logout", "language"):
            (method,) = route.methods
            is_manager_only = section == "watchlist" and method != "GET"
            is_manager_only |= any(
                part in route.path for part in ("audio.wav", "/caller", "/unblock")
            )
            required_role = (
                Role.MANAGE if is_manager_only else MIN_ROLE_BY_SECTION.get(section, Role.WATCH)
            )
            if route.path.removeprefix("/v1") in (
                "/",
                "/calls",
                "/calls/{call_id}",
                "/password",
                "/totp",
            ):
                required_role = Role.DESK
            yield method, re.sub("{.*?}", "1234", route.path), required_role


@pytest.mark.parametrize("database_url", [None])
def test_every_route_requires_credentials(store):
    client = create_client(store)
    for route in (route for router in ROUTERS for route in router.routes):
        (method,), path = route.methods, re.sub("{.*?}", "1234", route.path)
        if path.startswith("/v1"):
            for header in ({}, {"Authorization": "Bearer pehchan_guess"}):
                assert client.request(method, path, headers=header).status_code == 401, path
        elif not path.startswith(("/login", "/logout", "/language")):
            assert client.request(method, path).headers["location"].startswith("/login"), path
    assert create_session(store, Role.ADMIN).get("/v1/calls").status_code == 401
    assert "/v1/speakers" in client.get("/openapi.json").json()["paths"]


@pytest.mark.parametrize("database_url", [None])
@pytest.mark.parametrize("role", Role)
def test_each_route_enforces_its_minimum_role(store, role):
    key_client, session_client = (
        create_client(store, role),
        not role.is_key_only and create_session(store, role),
    )
    for client, is_api in [(key_client, True), (session_client, False)][: 1 + bool(session_client)]:
        for method, path, required_role in list_routes(is_api):
            form = {} if is_api or method == "GET" else {"data": {"token": session_client.token}}
            is_forbidden = client.request(method, path, **form).status_code == 403
            assert is_forbidden != role.covers(required_role), (method, path)


def test_speaker_lifecycle_is_audited(repository, clock):
    update_settings(repository.store, require_approval=False)
    client = create_client(repository.store, Role.MANAGE)
    response = client.post(
        "/v1/speakers", json={"id": "35202-1234567-1", "phones": ["0300-1234567"]}
    )
    cnic, speaker_url = "3520212345671", "/v1/speakers/3520212345671"
    dtmf_inputs = ["*", f"{cnic}#", f"{response.json()['code']}#", "1"]
    assert (
        run_call(repository, dtmf_inputs, load_audio("man", 1, 5), number="+923001234567").verdict[
            0
        ]
        == "enrolled"
    )
    requests = [
        ("PUT", f"{speaker_url}/phones", {"any_phone": True}),
        ("POST", f"{speaker_url}/unlock", None),
        ("POST", f"{speaker_url}/roll-back", None),
        ("POST", "/v1/speakers", {"id": cnic, "replace": True}),
        ("GET", f"/v1/calls?speaker={cnic}", None),
        ("GET", speaker_url, None),
        ("POST", f"{speaker_url}/opt-out", None),
        ("DELETE", speaker_url, None),
    ]
    for method, path, body in requests:
        clock.sleep(1)
        assert client.request(method, path, json=body).is_success
    entries = [(e.actor, e.action) for e in read_audit(repository.store, cnic, limit=len(requests))]
    actions = ["phones", "unlock", "roll_back", "re_enrol", "search", "view", "opt_out", "delete"]
    assert entries[::-1] == [("manage-key", action) for action in actions]
    assert client.get("/v1/speakers/9999").status_code == 404
    assert "4 to 20 digits" in client.post("/v1/speakers", json={"id": "12"}).json()["detail"]
    assert client.post("/v1/speakers", json={"id": 12345, "any_phone": True}).status_code == 422
    assert client.post("/v1/speakers", content=b"x" * 70000).status_code == 413
    assert client.get("/v1/calls/%00").status_code in (400, 404)


def test_verdict_is_single_use_expires_and_identifies_only_on_accept(repository, clock):
    enrol_speaker(repository, "1234")
    client, destinations = (
        create_client(repository.store, Role.VERDICT),
        Destinations("sip:a@desk", "sip:b@desk"),
    )
    utterance_sets = [load_audio("man", 6), load_audio("other-man"), load_audio("man", 7)]
    target_url, impostor_url, expired_url = (
        f"/v1/verdicts/{run_call(repository, ['1234#'], v, to=destinations).transferred_to[-32:]}"
        for v in utterance_sets
    )
    clock.sleep(1799)
    verdict = client.post(target_url).json()
    assert (verdict["outcome"], verdict["speaker_id"], verdict["factors"]) == (
        "accept",
        "1234",
        ["voice"],
    )
    assert client.post(target_url).status_code == 404
    verdict = client.post(impostor_url).json()
    assert (verdict["outcome"], verdict["speaker_id"], verdict["claimed_id"]) == (
        "reject",
        None,
        "1234",
    )
    clock.sleep(2)
    assert client.post(expired_url).status_code == 404


def test_calls_are_filtered_paginated_and_counted(repository, clock):
    enrol_speaker(repository, "1234")
    for utterances in (load_audio("man", 6), load_audio("other-man"), None):
        run_call(repository, ["1234#"], utterances)
        clock.sleep(3600)
    client = create_client(repository.store, Role.WATCH)

    def get_outcomes(**query):
        return [record["outcome"] for record in client.get("/v1/calls", params=query).json()]

    assert get_outcomes() == ["unsure", "reject", "accept"]
    assert get_outcomes(speaker="1234", outcome="REJECT", reason="voice_mismatch") == ["reject"]
    assert (
        get_outcomes(outcome="accept", reason="voice_mismatch")
        == get_outcomes(speaker="9999")
        == []
    )
    assert get_outcomes(since="90m") == ["unsure"]
    assert get_outcomes(until=client.get("/v1/calls?limit=2").json()[-1]["started_at"]) == [
        "accept"
    ]
    assert client.get("/v1/calls?since=yesterday").status_code == 400
    assert sum(aggregate["calls"] for aggregate in client.get("/v1/tallies").json()) == 3


@pytest.mark.parametrize("database_url", [None])
@pytest.mark.parametrize("name", INJECTION_PAYLOADS)
def test_caller_name_is_escaped_in_every_view_and_export(repository, name):
    enrol_speaker(repository, "1234")
    record = run_call(repository, ["1234#"], load_audio("other-man"), name=name).record
    console, data_directory = (
        create_session(repository.store, Role.MANAGE),
        repository.store.settings.data_dir,
    )
    marker = re.search("alert|red|calc", name)[0]
    for path in ("/", "/calls", f"/calls/{record.id}", f"/speakers/{record.ref}"):
        html = console.get(path).text
        assert (marker in html, "<script>alert" in html, "\x1b" in html) == (True, False, False)
    for text in (
        console.get("/calls/export.csv").text,
        run_cli(data_directory, "calls", "--csv").stdout,
    ):
        (row,) = csv.DictReader(io.StringIO(text))
        assert marker in row["caller_name"]
        assert not any(
            value.startswith(("=", "+", "@")) or "\x1b" in value for value in row.values()
        )
    assert console.get("/calls/export.json").json()[0]["caller_name"] == name
    for arguments in (["calls", record.id], ["calls", "--json"]):
        text = run_cli(data_directory, *arguments).stdout
        assert (marker in text, "\x1b" in text, "\x07" in text) == (True, False, False)


@pytest.mark.parametrize("database_url", [None])
def test_cross_site_forms_are_rejected(store):
    console = create_session(store, Role.MANAGE)
    form = {"speaker_id": "1234", "any_phone": "on", "token": console.token}
    assert console.post("/speakers", data=form | {"token": "guess"}).status_code == 403
    for header in (
        {"Origin": "http://evil.test"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ):
        assert console.post("/speakers", data=form, headers=header).status_code == 403
        assert (
            console.post(
                "/login", data={"name": "manage", "password": PASSWORD}, headers=header
            ).status_code
            == 403
        )
    assert list_speakers(store) == []
    assert (
        console.post("/speakers", data=form, headers={"Origin": "http://testserver"}).status_code
        == 303
    )
    assert console.get("/language/ur?then=//evil.test").headers["location"] == "/"


def test_logins_are_rate_limited_and_sessions_expire(store, clock):
    console, second_client = create_session(store, Role.WATCH), create_client(store)

    def attempt_login(password):
        return second_client.post(
            "/login", data={"name": "watch", "password": password}
        ).status_code

    assert [attempt_login("guess") for _ in range(5)] + [attempt_login(PASSWORD)] == [401] * 5 + [
        429
    ]
    clock.sleep(15 * 60)
    assert attempt_login(PASSWORD) == 303
    clock.sleep(10 * 3600 - 60)
    assert (console.get("/").status_code, second_client.get("/").status_code) == (303, 200)
    accounts.remove_account(store, "test", "watch")
    assert second_client.get("/").status_code == 303


def test_console_requires_tls_except_on_loopback(tmp_path):
    result = run_cli(tmp_path, "console", "--listen", "0.0.0.0:8080")
    assert (result.returncode, "needs TLS" in result.stderr) == (2, True)
    app = create_app(Store(Settings(data_dir=tmp_path, console_proxies="127.0.0.2")))
    assert TestClient(app).get("/login").status_code == 403
    assert TestClient(app, "https://console.test").get("/login").status_code == 200


def test_every_reason_and_outcome_is_translated():
    for language in LANGUAGES:
        assert len({explain_reason(reason, language).meaning for reason in Reason}) == len(Reason)
        assert len({get_phrase(outcome, "outcome", language) for outcome in Outcome}) == len(
            Outcome
        )


def test_export_includes_calls_with_equal_timestamps(store):
    from agent.service.call_records import create_record
    from agent.service.claims import CallSource

    with store.write() as connection:
        for n in range(5100):
            store.clock.sleep(n % 7 == 0)
            calls.save_call(
                connection, create_record(store, "test", str(n), CallSource("127.0.0.1"), "")
            )
    assert sorted(int(c.sip_call_id) for c in calls.iterate_calls(store, CallQuery())) == [
        *range(5100)
    ]


def test_pagination_returns_each_entry_once(repository, clock):
    client = create_client(repository.store, Role.ADMIN)
    clock.sleep(1)
    invitations = [Invitation(str(1000 + n), any_phone=True) for n in range(9)]
    provisioning.invite_speakers(repository.store, "test", clock() + 60, invitations)
    for _ in range(9):
        clock.sleep(1.0000007)  # between two microseconds
        run_call(repository)

    def fetch_all_pages(path, cursor, field):
        records, query = [], {"limit": 2}
        while page := client.get(path, params=query).json():
            records += page
            query[cursor] = page[-1][field]
        return records

    invited_ids = [
        e["speaker_id"] for e in fetch_all_pages("/v1/audit", "before", "at") if e["speaker_id"]
    ]
    assert sorted(invited_ids) == [invitation.speaker_id for invitation in invitations]
    assert len(fetch_all_pages("/v1/calls", "until", "started_at")) == 9


def test_format_1_password_hash_is_accepted_and_upgraded(store):
    key = hashlib.scrypt(PASSWORD.encode(), salt=b"salt", n=2**15, r=8, p=1, maxmem=2**26)
    row = {"name": "old", "role": "watch", "kind": "password", "digest": f"scrypt$salt${key.hex()}"}
    with store.write() as connection:
        connection.execute(schema.accounts.insert(), row)
    assert not accounts.log_in(store, "old", "a wrong password", "127.0.0.1")
    for _ in range(2):
        assert accounts.log_in(store, "old", PASSWORD, "127.0.0.1")
        with store.read() as connection:
            assert (
                connection.execute(schema.accounts.select()).one().digest.startswith("$argon2id$")
            )


@pytest.mark.parametrize("database_url", [None])
def test_pages_set_security_headers(store):
    headers = create_client(store).get("/login").headers
    assert headers["Content-Security-Policy"].startswith(
        "default-src 'self'; frame-ancestors 'none'"
    )
    assert headers["Referrer-Policy"] == "same-origin"


@pytest.mark.parametrize("database_url", [None])
def test_api_timestamps_use_one_format(repository):
    client = create_client(repository.store, Role.ADMIN)
    enrol_speaker(repository, "1234")
    call_id = run_call(repository, ["1234#"], load_audio("other-man")).record.id
    assert client.put(f"/v1/watchlist/{call_id}").is_success
    for path in ("calls", "speakers", "tallies", "watchlist", "audit"):
        record = client.get(f"/v1/{path}").json()[0]
        times = [v for k, v in record.items() if v and re.fullmatch(r"(.*_)?at|period", k)]
        assert times and all(re.fullmatch(r"2027-\S{14}\.\d{6}\+00:00", at) for at in times), path


@pytest.mark.parametrize(
    ("method", "path", "body", "location"),
    [
        ("GET", "/v1/calls?pbx_call=x", None, "query.pbx_call"),
        ("GET", "/v1/calls/export.csv?speakr=1234", None, "query.speakr"),
        ("GET", "/v1/calls?speaker=1234&speaker=5678", None, "query.speaker"),
        ("GET", "/v1/speakers/1234?speaker_id=5678", None, "query.speaker_id"),
        ("PUT", "/v1/watchlist/abc", {"recording": True}, "body"),
        ("POST", "/v1/accounts", {"name": "x1", "role": "admin", "pasword": "p"}, "body.pasword"),
    ],
)
@pytest.mark.parametrize("database_url", [None])
def test_unknown_input_is_rejected_with_422(store, method, path, body, location):
    response = create_client(store, Role.ADMIN).request(method, path, json=body)
    assert response.status_code == 422
    assert response.json()["detail"].startswith(f"{location}:")
    assert [account.name for account in accounts.list_accounts(store)] == ["admin-key"]


def test_audit_cursor_without_an_offset_is_in_the_sites_time_zone(store):
    client = create_client(store, Role.ADMIN)  # The clock reads 2027-01-15T13:00 in Karachi.

    def count_entries(before):
        return len(client.get("/v1/audit", params={"before": before}).raise_for_status().json())

    assert count_entries("2027-01-15T12:59:00") == count_entries("0001-01-01T00:00:00") == 0
    assert count_entries("2027-01-15T13:01:00") == count_entries("2027-01-15T08:01:00Z") == 1


def test_fraud_mark_reports_suspension_and_resume_clears_it(repository):
    update_settings(repository.store, require_approval=False)
    enrol_speaker(repository, "1234")
    client = create_client(repository.store, Role.MANAGE)
    call_id = run_call(repository, ["1234#"], load_audio("man", 6)).record.id
    assert client.put(f"/v1/watchlist/{call_id}?recording=true").status_code == 204
    assert client.put(f"/v1/watchlist/{call_id}?recording=false").json() == {"suspended_id": "1234"}
    assert call_id in client.get("/v1/speakers/1234").json()["suspension_reason"]
    assert client.post("/v1/speakers/1234/resume").status_code == 204
    assert client.get("/v1/speakers/1234").json()["suspended_at"] is None


@pytest.mark.parametrize(("method", "body"), [("PATCH", {"role": "watch"}), ("DELETE", None)])
def test_account_cannot_change_or_remove_itself(store, method, body):
    client = create_client(store, Role.ADMIN)
    accounts.add_api_key(store, "test", "second-admin", Role.ADMIN)
    assert client.request(method, "/v1/accounts/Admin-Key", json=body).status_code == 400
    assert [account.role for account in accounts.list_accounts(store)] == [Role.ADMIN] * 2


@pytest.mark.parametrize("database_url", [None])
def test_chunked_body_cannot_bypass_the_size_limit(store):
    chunks = iter([b'{"id": "1234", "any_phone": true', b" " * 100_000, b"}"])
    headers = {"Content-Type": "application/json"}
    response = create_client(store, Role.ADMIN).post(
        "/v1/speakers", content=chunks, headers=headers
    )
    assert (response.status_code, list_speakers(store)) == (411, [])
