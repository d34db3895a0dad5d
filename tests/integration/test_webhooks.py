"""Webhook events: their causes, their storage, and their delivery to a receiver on loopback."""

import base64
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pydantic import SecretStr
from standardwebhooks import Webhook
from structlog.testing import capture_logs

from agent.cli.doctor import Diagnostics
from agent.errors import InputError
from agent.ipc.shared_state import HealthStatus
from agent.runtime.monitoring import Monitor
from agent.service import (
    approvals,
    maintenance,
    provisioning,
    speakers,
    undo,
    watchlist,
    webhook_delivery,
)
from agent.service.provisioning import Invitation
from agent.service.webhook_delivery import WebhookSender
from agent.settings import load_settings
from agent.store import schema
from agent.store.webhook_events import LEASE_S, lease_due_events, measure_backlog
from testbed.server_process import ServerProcess, find_free_port
from tests.integration.test_restore import (
    create_backup,
    drop_database,
    reopen_store,
    restore_backup,
)
from tests.scripted import run_call
from tests.support import enrol_speaker, load_audio, probe_monitor, update_settings

SECRET = f"whsec_{base64.b64encode(bytes(range(32))).decode()}"
OLD_PHONE, NEW_PHONE = "+923001234567", "+923007654321"
sqlite_only = pytest.mark.parametrize("database_url", [None])


class ReceiverHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        event = Webhook(SECRET).verify(body, dict(self.headers))
        self.server.events.append(event | {"id": self.headers["webhook-id"]})
        time.sleep(self.server.delay_s)
        self.send_response(self.server.status)
        self.send_header("Location", "/redirected")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver(store):
    """A receiver that checks each signature, and that `store` is configured to send to."""
    with ThreadingHTTPServer(("127.0.0.1", 0), ReceiverHandler, bind_and_activate=False) as server:
        server.request_queue_size, server.events, server.status, server.delay_s = 64, [], 204, 0
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/url-token"
        update_settings(store, webhook_url=SecretStr(url), webhook_secret=SecretStr(SECRET))
        yield server
        server.shutdown()


def deliver_events(store, receiver):
    """Return the `data` of each event that is due, by type."""
    receiver.events.clear()
    WebhookSender(store).deliver_due_events()
    data_by_type = {event["type"]: event["data"] for event in receiver.events}
    assert len(data_by_type) == len(receiver.events)
    return data_by_type


def change_phone(store, speaker_id="7654321"):
    provisioning.invite_speaker(store, "test", Invitation(speaker_id, (OLD_PHONE,)))
    provisioning.set_phones(store, "test", Invitation(speaker_id, (NEW_PHONE,)))


def request_phone_change(store):
    with (
        pytest.raises(approvals.ApprovalPending) as pending,
        approvals.open_gate(store, "maker") as gate,
    ):
        provisioning.set_phones(store, "maker", Invitation("1234", (NEW_PHONE,)), gate)
    return pending.value.request.number


@sqlite_only
def test_staff_changes_send_events_only_if_they_commit(repository, receiver):
    store = repository.store
    for is_replaced in (False, True):
        enrol_speaker(repository, "1234", phones=[OLD_PHONE], replace=is_replaced)
        assert deliver_events(store, receiver)["speaker.enrolled"]["replaced"] == is_replaced
    provisioning.update_phones(store, "test", True, [Invitation("1234", (NEW_PHONE,))])
    approvals.deny_request(store, "checker", request_phone_change(store))
    events = deliver_events(store, receiver)
    assert events.keys() == {"approval.requested", "approval.denied"}
    assert events["approval.requested"]["new_phones"] == [NEW_PHONE]

    approvals.approve_request(store, "checker", request_phone_change(store), lambda: repository)
    events = deliver_events(store, receiver)
    assert events["approval.approved"]["actor"] == "checker"
    assert events["speaker.phones_changed"] == {
        "speaker_ref": store.get_ref("1234"),
        "speaker_id": "1234",
        "phones": [NEW_PHONE],
        "any_phone": False,
        "old_phones": [OLD_PHONE],
        "old_any_phone": False,
    }
    speakers.suspend_speaker(store, "manager", "1234", "Report 7")
    undo.revert_speaker(store, "manager", "1234")
    speakers.resume_speaker(store, "manager", "1234")
    events = deliver_events(store, receiver)
    assert events["speaker.suspended"]["suspension_reason"] == "Report 7"
    assert events["speaker.phones_changed"]["old_phones"] == [NEW_PHONE]
    assert (
        events["speaker.reverted"]["phones"] == events["speaker.resumed"]["phones"] == [OLD_PHONE]
    )


@sqlite_only
def test_calls_send_decisions_watchlist_matches_and_locks(repository, receiver):
    store = repository.store
    enrol_speaker(repository, "1234", phones=[OLD_PHONE])

    def call_as_impostor():
        return run_call(repository, ["1234#"], load_audio("other-man"), number=OLD_PHONE).record

    marked_call = call_as_impostor()
    decision = deliver_events(store, receiver)["call.decided"]
    assert (decision["call"], decision["outcome"]) == (marked_call.id, "reject")
    for _ in range(3):
        call_as_impostor()
        assert deliver_events(store, receiver).keys() == {"call.decided"}
    watchlist.mark_call(repository, "test", marked_call.id)
    locking_call, events = call_as_impostor(), deliver_events(store, receiver)
    assert events["watchlist.matched"]["watchlist"] == marked_call.id
    lock = events["speaker.locked"]
    assert (lock["call"], lock["phones"]) == (locking_call.id, [OLD_PHONE])
    assert lock["locked_until"] == "2027-01-15T08:15:00.000000+00:00"
    enrol_speaker(repository, "5678", "other-man")
    expected_types = {"speaker.enrolled", "watchlist.matched", "speaker.suspended"}
    assert deliver_events(store, receiver).keys() == expected_types


def test_failures_are_retried_with_backoff_and_no_redirect(store, receiver, clock, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"http://127.0.0.1:{find_free_port()}")
    change_phone(store)
    sender = WebhookSender(store)
    with capture_logs() as log_events:
        for attempt_count, receiver.status in enumerate((500, 307, 410), 1):
            for delay_s in (0, 2 ** (attempt_count - 1) - 0.01):
                clock.sleep(delay_s)
                sender.deliver_due_events()
                assert len(receiver.events) == attempt_count
            clock.sleep(2**attempt_count)
        with monkeypatch.context() as patch:
            patch.setattr(webhook_delivery, "TIMEOUT_S", 0.05)
            receiver.status, receiver.delay_s = 204, 0.3
            sender.deliver_due_events()
    errors = [event["detail"] for event in log_events]
    assert errors == ["HTTP 500", "HTTP 307", "HTTP 410", "TimeoutError"]
    assert "url-token" not in str(log_events)
    receiver.delay_s = 0
    clock.sleep(16)
    sender.deliver_due_events()
    assert measure_backlog(store).event_count == 0
    assert len({event["id"] for event in receiver.events}) == 1
    assert 150 <= webhook_delivery.compute_retry_delay(10**6) <= 300


def test_concurrent_senders_deliver_each_event_once_and_take_over_a_lease(store, receiver, clock):
    change_phone(store)
    for number in range(29):
        speakers.suspend_speaker(store, "test", "7654321", f"Report {number}")
    assert len(lease_due_events(store, 5)) == 5  # Their sender dies.
    with ThreadPoolExecutor(3) as pool:
        [*pool.map(lambda _: WebhookSender(store).deliver_due_events(), range(3))]
    assert len(receiver.events) == 25
    clock.sleep(LEASE_S)
    WebhookSender(store).deliver_due_events()
    assert len(receiver.events) == len({event["id"] for event in receiver.events}) == 30


@sqlite_only
def test_event_from_a_host_with_a_fast_clock_is_delivered(store, receiver, clock):
    change_phone(store)
    clock.sleep(-86400)
    assert deliver_events(store, receiver).keys() == {"speaker.phones_changed"}


def test_events_are_encrypted_and_follow_rotation_restore_and_erasure(store, receiver, clock):
    for speaker_id in ("7654321", "7654322"):
        change_phone(store, speaker_id)
    maintenance.rotate_key(store, "test")
    maintenance.retire_keys(store, "test")
    with store.read() as connection:
        rows = connection.execute(schema.webhook_events.select()).all()
    assert len(rows) == 2
    assert not any(text in str(rows) for text in (OLD_PHONE, "7654321"))
    backup_path = create_backup(store)
    speakers.delete_speaker(store, "test", "7654322")
    drop_database(store)
    restore_backup(store, backup_path)
    with reopen_store(store) as restored:
        WebhookSender(restored).deliver_due_events()
    fields = ("speaker_id", "phones", "old_phones")
    assert {e["data"]["speaker_ref"]: [*map(e["data"].get, fields)] for e in receiver.events} == {
        store.get_ref("7654321"): ["7654321", [NEW_PHONE], [OLD_PHONE]],
        store.get_ref("7654322"): [None, None, None],
    }


@sqlite_only
def test_backlog_is_in_doctor_and_the_metrics(store, receiver, clock):
    diagnostics = Diagnostics(store.settings)
    diagnostics._store = store
    assert diagnostics.check_webhooks() == "the backlog is empty"
    change_phone(store)
    receiver.status = 503
    WebhookSender(store).deliver_due_events()
    assert "the backlog is 1" in diagnostics.check_webhooks()
    clock.sleep(601)
    with pytest.raises(InputError, match=r"601 s old .*HTTP 503"):
        diagnostics.check_webhooks()
    server = ServerProcess(store.settings.data_dir, monitor=f"127.0.0.1:{find_free_port()}")
    update_settings(store, monitor=server.store.settings.monitor)
    Monitor(store, lambda: 4, HealthStatus())
    metrics = probe_monitor(server, "/metrics")[1].splitlines()
    assert {"pehchan_webhook_backlog 1.0", "pehchan_webhook_oldest_seconds 601.0"} <= {*metrics}


@sqlite_only
def test_no_event_is_stored_without_webhook_url(store):
    change_phone(store)
    assert measure_backlog(store).event_count == 0


@pytest.mark.parametrize(
    ("url", "secret", "invalid_setting"),
    [
        ("http://bank.invalid/hidden", SECRET, "webhook_url"),
        ("hidden", SECRET, "webhook_url"),
        ("https://bank.invalid:hidden", SECRET, "webhook_url"),
        ("https://bank.invalid", None, "webhook_secret"),
        ("https://bank.invalid", "whsec_hidden", "webhook_secret"),
    ],
)
def test_invalid_settings_are_refused_without_being_quoted(url, secret, invalid_setting):
    with pytest.raises(InputError, match=f"setting {invalid_setting}") as error:
        load_settings(webhook_url=url, webhook_secret=secret)
    assert "hidden" not in str(error.value)
