"""Staff workflows in Chromium, with the server on UTC and the browser in Asia/Karachi."""

import csv
import re
import socket
import subprocess
import time
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from agent.policy.decision import Outcome, Reason
from agent.policy.roles import Role
from agent.service import accounts, provisioning, speakers, watchlist
from agent.service.call_records import create_record
from agent.service.claims import CallSource
from agent.service.model_repository import ModelRepository
from agent.service.provisioning import Invitation
from agent.store import calls
from agent.store.store import Store
from testbed.server_process import find_free_port
from tests.scripted import run_call
from tests.support import (
    PASSWORD,
    add_user,
    enrol_speaker,
    find_program,
    load_audio,
    make_console,
    read_audit,
    run_cli,
)

REGISTERED_NUMBER, LONG_NAME = (
    "+923001234567",
    "a.very.long.name.that.goes.on.and.on@a-bank-in-karachi.example",
)
NGINX_CONFIG = """daemon off; master_process off; pid {directory}/pid; error_log stderr; events {{}}
http {{
  access_log off; {temporary}
  server {{
    listen 127.0.0.1:{port} ssl; ssl_certificate {0}; ssl_certificate_key {1};
    location / {{
      proxy_pass {console}; proxy_set_header Host $http_host;
      proxy_set_header X-Forwarded-Proto https; proxy_set_header X-Forwarded-For $remote_addr;
    }}
  }}
}}"""


@contextmanager
def start_console(directory, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC")
        with make_console(directory, **settings) as server:
            server.url = server.find_events("ready")[0]["uri"]
            add_user(server.store, "boss", Role.ADMIN)
            yield server


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    with start_console(tmp_path_factory.mktemp("office")) as web:
        yield web


def log_in(page, web, path="/", name="boss", password=PASSWORD):
    page.goto(web.url + path)
    page.get_by_label("Name").fill(name)
    page.get_by_label("Password").fill(password)
    click_button(page, "Log in")


def click_button(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def open_confirmation(scope, name):
    details = scope.locator("details").filter(
        has=scope.page.locator(f"> summary:text-is('{name}')")
    )
    details.locator("> summary").click()
    details.get_by_label("I know").check()
    return details.get_by_role("button", name=name, exact=True)


def approve_as_colleague(page, web, name="boss"):
    click_button(page, "Log out")
    log_in(page, web, "/approvals", name)
    page.get_by_label("I have checked").check()
    click_button(page, "Approve")
    expect(page.get_by_role("status")).to_contain_text("Done")


def export_csv(page):
    with page.expect_download() as download:
        click_button(page, "Export CSV")
    return list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))


def add_calls(store, times, reason):
    with store.write() as connection:
        for started_at in times:
            record = create_record(store, "test", "id", CallSource("127.0.0.1"), "")
            result_fields = {
                "outcome": Outcome.UNSURE,
                "reason": reason,
                "score": 2.5,
                "threshold": 3.29,
            }
            calls.save_decision(
                store,
                connection,
                replace(record, started_at=started_at, ended_at=started_at, **result_fields),
            )


def test_pages_exports_and_commands_use_the_site_time_zone(web, page):
    timestamp = datetime.now(ZoneInfo("Asia/Karachi")).replace(
        hour=2, minute=17, second=0
    ) - timedelta(days=3)
    add_calls(web.store, [timestamp.timestamp(), timestamp.timestamp() + 86400], Reason.TOO_LONG)
    log_in(page, web, "/calls?reason=too_long")
    for label in ("From date", "To date"):
        page.get_by_label(label).fill(day := timestamp.date().isoformat())
    (row,) = export_csv(page)  # with filters that have not been submitted
    assert (row["local_time"], row["started_at"][11:16]) == (f"{day} 02:17:00", "21:17")
    click_button(page, "Search")
    expect(page.locator("tbody .when")).to_have_text([f"{day} 02:17:00 PKT"])
    assert (
        f"{day} 02:17:00 PKT"
        in run_cli(web.directory, "calls", "--since", day, "--until", day).stdout
    )

    page.goto(f"{web.url}/charts?since={day}&until={day}")
    expect(page.locator(".series strong").first).to_have_text("1")
    expect(page.locator(".axis span").last).to_have_text(
        f"{timestamp.date() + timedelta(days=1)} 00:00 PKT"
    )
    expect(page.locator("svg.scores")).to_contain_text(
        re.compile(f"Threshold 3.29.*{day} 00:00", re.S)
    )
    page.get_by_role("link", name="Today").click()
    expect(page.get_by_role("link", name="Today")).to_have_attribute("aria-current", "page")


def test_pagination_preserves_filters(web, page):
    add_calls(web.store, [time.time() - 10**6 - n for n in range(173)], Reason.TOO_QUIET)
    log_in(page, web, "/calls?reason=too_quiet")
    first_row_id = page.locator("tbody a").first.get_attribute("id")
    for _ in range(3):
        page.get_by_role("link", name="Older").click()
    expect(page.locator("tbody tr")).to_have_count(23)
    expect(page.locator("#count")).to_contain_text("173")
    expect(page.get_by_label("To date")).to_have_value("")
    assert len(export_csv(page)) == 173
    for _ in range(3):
        page.get_by_role("link", name="Newer").click()
    expect(page.locator("tbody a").first).to_have_attribute("id", first_row_id)
    expect(page.get_by_role("link", name="Newer")).to_have_count(0)


def test_login_throttling_role_change_and_password_reset(web, page):
    store = web.store
    for n in range(30):
        assert not accounts.log_in(store, f"typo{n}", "wrong", "127.0.0.1")
    add_user(store, "clerk", Role.WATCH)
    for _ in range(2):
        log_in(page, web, "/staff", "clerk", "wrong")
    expect(page.get_by_label("Name")).to_have_value("clerk")
    log_in(page, web, "/staff", "clerk")
    expect(page.get_by_role("alert")).to_contain_text("Too many tries")
    log_in(page, web, "/staff")
    row = page.locator("tr", has_text="clerk")
    click_button(row, "Unlock")
    row.get_by_text("Change", exact=True).click()
    row.get_by_label("Role").select_option("manage")
    click_button(row, "Save role")
    row.get_by_text("Change", exact=True).click()
    row.get_by_label("New password").fill("a password to be changed")
    click_button(row, "Reset password")
    click_button(page, "Log out")

    log_in(page, web, "/speakers", "clerk", "a password to be changed")
    for repeated, label in (
        ("my own long passwor", "passwords differ"),
        ("my own long password", None),
    ):
        page.get_by_label("Present password").fill("a password to be changed")
        page.get_by_label("New password").fill("my own long password")
        page.get_by_label("The new one again").fill(repeated)
        click_button(page, "Change password")
        expect(page.get_by_role("alert") if label else page.locator("h1")).to_contain_text(
            label or "Speakers"
        )
    assert sum(e.action == "log_in_failed" and e.actor == "clerk" for e in read_audit(store)) == 2
    assert "typo" not in repr(read_audit(store))


def test_successful_login_resets_failures(store):
    add_user(store, "clerk", Role.WATCH)
    for _ in range(2):
        results = [
            accounts.log_in(store, "clerk", word, "127.0.0.1") for word in [*"abcd", PASSWORD]
        ]
        assert results[-1]


def test_shared_phone_call_is_searchable_and_unlockable(web, page):
    repository = web.repository
    for speaker_id, voice in (("3001", "man"), ("3002", "woman")):
        enrol_speaker(repository, speaker_id, voice, [REGISTERED_NUMBER])
    failed = [
        run_call(repository, [], load_audio("other-man"), number=REGISTERED_NUMBER).record
        for _ in range(11)
    ]
    assert failed[-1].reason == "source_limited"
    log_in(page, web, "/speakers?phone=0300%E2%80%931234567")
    expect(page.locator("tbody .badge")).to_have_text(["✕ Locked"] * 2)
    for query in ("speaker=3002", "phone=03001234567"):
        for path in ("/calls", "/"):
            page.goto(f"{web.url}{path}?{query}")
            expect(page.locator("tbody tr")).to_have_count(11)
    expect(page.locator("#line-down")).to_be_visible()
    page.locator(f"#call-{failed[-1].id}").click()
    click_button(page, "Unblock this number or host")
    assert (
        run_call(repository, [], load_audio("man", 6), number=REGISTERED_NUMBER).verdict[1]
        == "locked"
    )
    page.goto(f"{web.url}/speakers/{repository.store.get_ref('3001')}")
    click_button(page, "Unlock")
    accepted = run_call(repository, [], load_audio("man", 7), number=REGISTERED_NUMBER).record

    add_user(repository.store, "junior", Role.WATCH)
    click_button(page, "Log out")
    log_in(page, web, f"/calls/{accepted.id}", "junior")
    expect(page.locator("dl")).to_contain_text("3001")
    expect(page.locator("audio")).to_have_count(0)
    assert (
        read_audit(repository.store, "3001")[0].actor,
        read_audit(repository.store, "3001")[0].action,
    ) == (
        "junior",
        "view_call",
    )


def invite_and_reload(page, web, speaker_id):
    log_in(page, web, "/speakers")
    form = page.locator("#invite")
    form.get_by_label("ID").fill(speaker_id)
    form.get_by_label("Phones").fill("0300")
    page.get_by_role("link", name="اردو").click()
    form.locator("[name=speaker_id]").fill(speaker_id)
    form.locator("[name=phones]").fill("0300")
    form.get_by_role("button").click()
    expect(form.locator("label:has([name=phones]) .error")).to_contain_text("فون نمبر")
    expect(form.locator("[name=speaker_id]")).to_have_value(speaker_id)
    form.locator("[name=phones]").fill("03119876543")
    form.get_by_role("button").dblclick()
    code = page.locator("#code").inner_text()
    page.reload()
    page.get_by_role("link", name="English").click()
    expect(page.locator("#code")).to_have_text(code)
    assert [e.action for e in read_audit(web.store, speaker_id)].count("invite") == 1
    return code


def test_code_is_issued_once_and_can_be_withdrawn(web, page):
    store, code = web.store, invite_and_reload(page, web, "4001")
    code_url = page.url
    page.goto(f"{web.url}/speakers")
    page.locator("#invite").get_by_label("ID").fill("4001")
    page.get_by_label("Any phone").check()
    click_button(page, "Issue a code")
    expect(page.get_by_role("alert")).to_contain_text("already invited")
    assert provisioning.is_code_valid(store, store.get_ref("4001"), code)
    for _ in range(12):
        page.goto(code_url)
    expect(page.locator("tbody").last).to_contain_text("Issued a code")
    click_button(page, "Withdraw the code")
    assert not provisioning.is_code_valid(store, store.get_ref("4001"), code)

    click_button(page, "Issue a code")
    for _ in range(2):
        run_call(web.repository, ["*", "4001#", *["11111111#"] * 3], number="+923119876543")
    page.reload()
    expect(page.get_by_text("keyed wrongly five times")).to_be_visible()
    speakers.opt_out_speaker(store, "colleague", "4001")
    click_button(page, "Issue a code")
    expect(page.locator("h2").first).to_have_text("Opted out")
    expect(page.get_by_role("alert")).to_be_visible()
    expect(page.get_by_role("button", name="Unlock")).to_have_count(0)


def test_deletion_is_idempotent_and_stays_in_the_audit_trail(web, page):
    provisioning.invite_speaker(web.store, "colleague", Invitation("5001", any_phone=True))
    log_in(page, web, f"/speakers/{web.store.get_ref('5001')}")
    button = open_confirmation(page.locator("main"), "Delete")
    expect(page.get_by_text("the audit trail stay")).to_be_visible()
    button.evaluate(
        "b => fetch(b.form.action, {method: 'POST', "
        "body: new URLSearchParams(new FormData(b.form))})"
    )
    button.click()
    expect(page.get_by_role("status")).to_contain_text("Done")
    button = open_confirmation(page.locator("#opt-out"), "Record an opt-out")
    page.locator("#opt-out").get_by_label("ID", exact=True).fill("5002")
    button.click()
    expect(page.locator("h2").first).to_have_text("Opted out")

    page.goto(f"{web.url}/audit")
    page.get_by_role("textbox", name="ID").fill("5001")
    assert [row["action"] for row in export_csv(page)][-3:] == ["delete", "view", "invite"]
    page.get_by_role("textbox", name="Who").fill("Colleague")
    page.get_by_label("Action").select_option("invite")
    click_button(page, "Search")
    expect(page.locator("tbody tr")).to_have_count(1)


def test_fraud_workflow_and_mobile_layout(web, page):
    repository, store = web.repository, web.store
    enrol_speaker(repository, "6001", "woman")
    add_user(store, LONG_NAME, Role.ADMIN)
    disputed = run_call(repository, ["6001#"], load_audio("woman", 6)).record
    log_in(page, web, f"/calls/{disputed.id}", LONG_NAME)
    for player in page.locator("audio").all():
        assert player.evaluate("a => a.play().then(() => a.duration)") > 2
    assert {"listen_to_call", "listen_to_enrolment"} <= {
        e.action for e in read_audit(store, "6001")
    }
    page.get_by_label("A stranger's voice").check()
    click_button(page, "Mark this voice as fraud")
    expect(page.locator("#suspended")).to_contain_text("so it is suspended")
    open_confirmation(page.locator("#suspended"), "Resume").click()
    expect(page.locator("#requested")).to_be_visible()
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    approve_as_colleague(page, web)
    page.goto(f"{web.url}/speakers/{disputed.ref}")
    expect(page.locator("#suspended")).to_have_count(0)
    page.goto(f"{web.url}/watchlist")
    expect(page.locator("tbody tr").first).to_contain_text(re.compile(r"\*1.*a.very.long", re.S))
    flagged = run_call(repository, ["9999#"], load_audio("woman", 7)).record
    page.goto(f"{web.url}/calls?flagged=true")
    page.locator(f"#call-{flagged.id}").click()
    expect(page.get_by_text("Do not serve this caller yet")).to_be_visible()

    page.set_viewport_size({"width": 360, "height": 700})
    for path in (
        "",
        "calls",
        f"calls/{flagged.id}",
        f"speakers/{disputed.ref}",
        "watchlist",
        "charts",
        "staff",
        "audit",
        "password",
        "speakers",
    ):
        page.goto(f"{web.url}/{path}")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
    assert "ID" in page.locator("td").first.evaluate(
        "td => getComputedStyle(td, '::before').content"
    )

    page.goto(f"{web.url}/watchlist")
    open_confirmation(page.locator("main"), "Remove").dblclick()
    expect(page.locator("section.card")).to_have_count(1)
    approve_as_colleague(page, web, LONG_NAME)
    assert watchlist.list_entries(store) == []
    page.goto(f"{web.url}/watchlist")
    expect(page.locator(".badge.flag")).to_have_count(0)
    page.goto(f"{web.url}/calls/{flagged.id}")
    expect(page.get_by_text("since been withdrawn")).to_be_visible()


def test_call_confirmation_and_pilot_labelling(web, page):
    enrol_speaker(web.repository, "7001")
    pilot_repository = ModelRepository(Store(web.store.settings.model_copy(update={"pilot": True})))
    log_in(
        page,
        web,
        f"/calls/{run_call(pilot_repository, ['7001#', '1'], load_audio('man', 6)).record.id}",
    )
    click_button(page, "It was this ID")
    expect(page.locator("#pilot-label")).to_contain_text("7001")
    page.goto(
        f"{web.url}/calls/{run_call(web.repository, ['7001#'], load_audio('other-man')).record.id}"
    )
    page.locator("summary").click()
    page.get_by_label("I have checked").check()
    click_button(page, "This was the customer")
    expect(page.get_by_role("alert")).to_contain_text("cannot be confirmed")


def test_console_works_on_postgresql_behind_a_tls_proxy(tmp_path, postgres_url, certificate, page):
    port, kinds = find_free_port(), ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    with start_console(
        tmp_path / "data", database_url=postgres_url, console_proxies="127.0.0.1"
    ) as web:
        temp_directives = " ".join(f"{kind}_temp_path {tmp_path};" for kind in kinds)
        (tmp_path / "conf").write_text(
            NGINX_CONFIG.format(
                *certificate,
                directory=tmp_path,
                port=port,
                console=web.url,
                temporary=temp_directives,
            )
        )
        with subprocess.Popen(
            [find_program("nginx"), "-e", "stderr", "-c", tmp_path / "conf"]
        ) as proxy:
            try:
                while proxy.poll() is None and socket.socket().connect_ex(("127.0.0.1", port)):
                    time.sleep(0.05)
                web.url = f"https://127.0.0.1:{port}"
                invite_and_reload(page, web, "8001")
                assert all(
                    cookie["secure"]
                    for cookie in page.context.cookies()
                    if "language" not in cookie["name"]
                )
                for path in (
                    "",
                    "calls?speaker=8001",
                    "charts",
                    "watchlist",
                    "staff",
                    "audit?speaker=8001&actor=boss",
                ):
                    assert page.goto(f"{web.url}/{path}").status == 200
            finally:
                proxy.terminate()
