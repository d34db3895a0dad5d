"""The verdict, cursor and webhook examples of docs/api.md, and webhook delivery across crashes."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from agent.formatting import format_iso
from agent.policy.roles import Role
from agent.service import accounts, speakers
from agent.service.webhook_delivery import WebhookSender
from agent.store import schema
from agent.store.webhook_events import LEASE_S, measure_backlog
from testbed.server_process import ServerProcess, find_free_port
from tests.integration.test_verdicts import accept_call
from tests.integration.test_webhooks import NEW_PHONE, OLD_PHONE, SECRET, change_phone
from tests.support import find_program, make_console, read_audit, run_cli

API_PAGE = Path(__file__).parents[2] / "docs/api.md"


def read_example(heading):
    """Return the first code block under `heading`."""
    pattern = rf"(?ms)^#+ {heading}\n.*?^```\w+\n(.*?)^```"
    return re.search(pattern, API_PAGE.read_text())[1]


def wait_until(predicate, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not predicate():
        assert time.monotonic() < deadline, f"timed out after {timeout_s} s"
        time.sleep(0.02)


class ExampleReceiver:
    """The receiver of docs/api.md in a subprocess. Its output survives a restart."""

    def __init__(self, output_path):
        self._port, self._output_path = find_free_port(), output_path
        self.settings = {"webhook_url": f"http://127.0.0.1:{self._port}/", "webhook_secret": SECRET}

    def start(self):
        source = read_example("Webhooks").replace("9000", str(self._port))
        with self._output_path.open("a") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-c", source],
                env=os.environ | {"PEHCHAN_WEBHOOK_SECRET": SECRET},
                stdout=output,
            )
        wait_until(self._is_listening)

    def _is_listening(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._port), 1):
            return True

    def kill(self):
        self.process.kill()
        self.process.wait()

    def read_events(self):
        lines = self._output_path.read_text().split("\n")[:-1]
        return {line.split()[0]: json.loads(line.partition(" ")[2]) for line in lines}


@pytest.fixture
def receiver(tmp_path):
    receiver = ExampleReceiver(tmp_path / "events.txt")
    receiver.start()
    yield receiver
    receiver.kill()


def test_documented_examples_work(tmp_path, receiver):
    find_program("curl")
    console = make_console(tmp_path / "data", **receiver.settings)
    store, started_at = console.store, format_iso(time.time())

    def run_example(heading, role, **variables):
        key = accounts.add_api_key(store, "test", heading.split()[0], role)
        script = read_example(heading).replace("127.0.0.1:8080", console.settings["console_listen"])
        environment = {"PATH": os.environ["PATH"], "KEY": key, **variables}
        output = subprocess.check_output(["sh", "-ec", script], env=environment, timeout=30)
        return [*map(json.loads, output.splitlines())]

    token = accept_call(store, speaker_id="1001")[1]
    accept_call(store, "1801386000.42", "1002")
    change_phone(store)
    result = run_cli(console.directory, "speakers", "unlock", "1001")
    assert (result.returncode, result.stderr, "audit" in result.stdout) == (0, "", False)
    with console:
        verdicts = [
            run_example(heading, Role.VERDICT, REFERENCE=token, CALL_STARTED_AT=started_at)[0]
            for heading in ("Retrying after a lost response", "By the PBX's call ID")
        ]
        assert [verdict["speaker_id"] for verdict in verdicts] == ["1001", "1002"]
        pages = run_example("Cursors", Role.AUDIT)
        entry_ids = [entry.id for entry in read_audit(store)]
        assert len(pages) > 1
        assert [entry["id"] for page in pages for entry in page] == entry_ids
        console.wait_for_event("audit", count=len(entry_ids))
        wait_until(lambda: len(receiver.read_events()) == 3)
    assert sorted(event["id"] for event in console.find_events("audit")) == sorted(entry_ids)
    data = {event["type"]: event["data"] for event in receiver.read_events().values()}
    change = data["speaker.phones_changed"]
    assert (change["old_phones"], change["phones"]) == ([OLD_PHONE], [NEW_PHONE])


def test_no_event_is_lost_if_the_server_and_the_receiver_are_killed(tmp_path, receiver):
    server = ServerProcess(tmp_path / "data", **receiver.settings)
    store, table = server.store, schema.webhook_events
    reasons = [f"Report {number}" for number in range(30)]

    def has_leased_events():
        with store.read() as connection:
            return connection.execute(table.select().where(table.c.attempt_count > 0)).first()

    with server:
        change_phone(store)
        wait_until(lambda: receiver.read_events() and not measure_backlog(store).event_count)
        receiver.process.send_signal(signal.SIGSTOP)  # Requests now stay in flight.
        for reason in reasons:
            speakers.suspend_speaker(store, "test", "7654321", reason)
        wait_until(has_leased_events)
        # The sender is blocked, and the same process still writes to the database.
        server.wait_for_event("audit", count=len(reasons), action="suspend")
        server.stop(signal.SIGKILL)
    receiver.kill()
    assert measure_backlog(store).event_count == len(reasons)
    sender = WebhookSender(store)
    sender.deliver_due_events()  # The connections are refused.
    assert measure_backlog(store).event_count == len(reasons)
    receiver.start()
    store.clock = lambda: time.time() + LEASE_S  # The dead server's leases have expired.
    sender.deliver_due_events()
    assert measure_backlog(store).event_count == 0
    received = [event["data"].get("suspension_reason") for event in receiver.read_events().values()]
    assert sorted(filter(None, received)) == sorted(reasons)
    assert SECRET not in "".join(server.log_lines)
