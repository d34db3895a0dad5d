"""The audit trail as a bank's SIEM reads it: the role `audit`, log events and cursors."""

import pytest
from structlog.testing import capture_logs

from agent.policy.roles import Role
from agent.records import Cursor
from agent.service import provisioning, speakers
from agent.service.audit_logging import log_queued_entries
from agent.service.provisioning import Invitation
from agent.store import audit, audit_log_queue
from agent.web.cursors import encode_cursor
from tests.integration.test_api import create_client, create_session, list_routes
from tests.integration.test_verdicts import start_call
from tests.support import read_audit

sqlite_only = pytest.mark.parametrize("database_url", [None])


@sqlite_only
def test_audit_role_reads_the_trail_and_changes_nothing(store):
    client = create_client(store, Role.AUDIT)
    assert [client.get(path).status_code for path in ("/v1/audit", "/v1/calls")] == [200, 200]
    changes = [(method, path) for method, path, _ in list_routes(is_api=True) if method != "GET"]
    assert {client.request(*change).status_code for change in changes} == {403}
    assert create_client(store, Role.MANAGE).get("/v1/audit").status_code == 403


@sqlite_only
def test_logout_and_throttled_logins_are_audited(store, clock):
    console = create_session(store, Role.AUDIT)
    console.post("/logout", data={"token": console.token})
    for name in ["audit"] * 8 + ["a mistyped password"] * 6:
        clock.sleep(1)
        console.post("/login", data={"name": name, "password": "wrong"})
    actions = ("log_out", "log_in_throttled")
    assert [(e.actor, e.action, e.detail) for e in read_audit(store) if e.action in actions] == [
        ("visitor:", "log_in_throttled", "testclient"),
        ("audit", "log_in_throttled", "testclient"),
        ("audit", "log_out", ""),
    ]


def collect_audit_events(store):
    with capture_logs() as events:
        log_queued_entries(store)
    return events


def test_committed_entries_are_logged_once_and_without_ids(store, clock):
    invitations = [Invitation(speaker_id, (), True) for speaker_id in ("7654321", "7654322")]
    provisioning.invite_speakers(store, "clerk", clock() + 60, invitations)
    dry_run_change = Invitation("7654321", ("+923001234567",))
    provisioning.update_phones(store, "clerk", True, [dry_run_change])
    clock.sleep(1)
    speakers.suspend_speaker(store, "manager", "7654321", "The owner of 7654321 reported fraud")
    events = collect_audit_events(store)
    assert [(e["event"], e["actor"], e["action"], e["speaker_ref"]) for e in events] == [
        ("audit", "clerk", "invite", store.get_ref("7654321")),
        ("audit", "clerk", "invite", store.get_ref("7654322")),
        ("audit", "manager", "suspend", store.get_ref("7654321")),
    ]
    assert [e["id"] for e in events] == [entry.id for entry in read_audit(store)][::-1]
    assert "7654321" not in str(events)
    assert collect_audit_events(store) == []


@sqlite_only
def test_entry_of_a_command_is_logged_by_a_server_after_a_delay(store, clock, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(audit_log_queue, "_get_process_name", lambda: "command")
        audit.record_access(store, "shell:root", "backup")
    assert collect_audit_events(store) == []
    clock.sleep(audit_log_queue.WRITER_PRIORITY_S + 1)
    assert [event["action"] for event in collect_audit_events(store)] == ["backup"]


def read_pages(client, url):
    """Return the IDs on all pages, and the URL with which to poll for more."""
    row_ids = []
    for _ in range(20):
        response = client.get(url)
        row_ids += [row["id"] for row in response.json()]
        if not (response.json() and response.links):
            return row_ids, url
        url = response.links["next"]["url"]
    pytest.fail(f"the pages of {url} do not end")


def test_cursors_return_each_row_once_despite_equal_timestamps(store, clock):
    client = create_client(store, Role.AUDIT)

    def add_rows(row_count):
        clock.sleep(1)
        for _ in range(row_count):
            audit.record_access(store, "clerk", "view")
            start_call(store)

    for row_count in (1, 7, 2, 1, 3):
        add_rows(row_count)
    paths, poll_urls = ("/v1/calls?", "/v1/audit?actor=clerk&"), []
    for path in paths:
        expected = sorted(row["id"] for row in client.get(path).json())
        assert len(expected) == 14
        for query in ("limit=2", "limit=3", "limit=3&order=asc"):
            row_ids, last_url = read_pages(client, path + query)
            assert sorted(row_ids) == expected, query
        poll_urls.append(last_url)
    add_rows(1)
    for path, url in zip(paths, poll_urls, strict=True):
        assert read_pages(client, url)[0] == [client.get(path).json()[0]["id"]]


@sqlite_only
def test_cursor_is_validated_and_cannot_widen_the_desk_window(store, clock):
    client, old_call = create_client(store, Role.DESK), start_call(store).record
    clock.sleep(30 * 60 + 1)
    for at in (old_call.started_at, 0.0):
        query = {"cursor": encode_cursor(Cursor(at, "")), "order": "asc"}
        assert client.get("/v1/calls", params=query).json() == []
    for cursor in ("", "é", "abcd", encode_cursor(Cursor(float("nan"), "a"))):
        assert client.get("/v1/calls", params={"cursor": cursor}).status_code == 400
