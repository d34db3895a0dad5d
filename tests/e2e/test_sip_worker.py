"""The pjsua2 program: its isolation from secrets, its fork server and its JSON messages."""

import base64
import os
import pickle
import sys
from pathlib import Path

import pytest

from agent.ipc.messages import CryptoAttribute, MediaUpdated, MessageSocket, NegotiatedMedia
from testbed.server_process import ServerProcess
from testbed.softphone import run_phones
from tests.support import find_child, kill_process, run_cli, run_until, start_call


def read_writable_memory(pid):
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        for mapping in Path(f"/proc/{pid}/maps").read_text().splitlines():
            addresses, permissions = mapping.split()[:2]
            if permissions.startswith("rw"):
                start, end = (int(address, 16) for address in addresses.split("-"))
                yield os.pread(memory.fileno(), end - start, start)


def test_worker_holds_neither_the_database_key_nor_its_url(tmp_path, postgres_url):
    with ServerProcess(tmp_path, database_url=postgres_url) as server:
        run_until(server, [phone := start_call(server)], phone, "asking_id")
        key = (tmp_path / "pehchan.key").read_bytes().split()[0]
        secrets = [postgres_url.encode(), key, base64.urlsafe_b64decode(key)]

        def find_secrets(process_name):
            regions = list(read_writable_memory(find_child(server, process_name).pid))
            return [secret for secret in secrets if any(secret in region for region in regions)]

        assert len(find_secrets("dialogues")) >= 2
        assert find_secrets("worker") == find_secrets("sip-forkserver") == []
        worker = find_child(server, "worker")
        assert not [m.path for m in worker.memory_maps() if "numpy" in m.path]
        assert not [f for f in Path(f"/proc/{worker.pid}/fd").iterdir() if f.is_dir()]


def test_fork_server_death_ends_no_call_and_workers_are_still_replaced(tmp_path):
    with ServerProcess(tmp_path) as server:
        run_until(server, [phone := start_call(server)], phone, "asking_id")
        kill_process(find_child(server, "sip-forkserver"))
        server.wait_for_event("process_started", process="sip-forkserver")
        assert not run_phones([phone], 1)
        kill_process(find_child(server, "worker"))
        server.wait_for_event("process_started", process="worker-1")
        run_until(server, [next_phone := start_call(server)], next_phone, "asking_id")


@pytest.mark.parametrize(("command", "exit_status"), [("serve", 2), ("doctor", 1)])
def test_sip_python_without_pjsua2_is_reported(tmp_path, command, exit_status):
    result = run_cli(tmp_path, command, sip_python=sys.executable)
    output = result.stdout + result.stderr
    assert result.returncode == exit_status
    assert "No module named 'pjsua2'" in output and "pehchan setup" in output


def test_nested_message_survives_a_round_trip():
    sender, receiver = MessageSocket.create_pair()
    media = NegotiatedMedia("127.0.0.1", 4000, "PCMA", 8, True, CryptoAttribute.generate_key())
    sender.send(MediaUpdated(media))
    assert receiver.receive() == (MediaUpdated(media), [])


@pytest.mark.parametrize(
    "data",
    [pickle.dumps(MediaUpdated(None)), b'{"$type": "Popen"}', b'{"$type": "WorkerStarted"}', b"[]"],
)
def test_invalid_message_reads_as_a_closed_socket(data):
    sender, receiver = MessageSocket.create_pair()
    os.write(sender.fileno(), data)
    assert receiver.receive() == (None, [])
