"""An overloaded or failing server reports its state, and leaves no caller in silence."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from collections import namedtuple
from pathlib import Path

import numpy as np
import psutil
import pytest

from agent.audio.features import HOP_LENGTH
from agent.audio.utterance import MAX_UTTERANCE_MS
from agent.dialogue.actions import DtmfDigit
from agent.ipc.shared_state import HealthStatus, Heartbeat, WorkerState
from agent.ipc.sockets import get_socket_address
from agent.logs import MAX_QUEUED_LINES, LogWriter
from agent.media.dialogue_connection import MediaConnection
from agent.runtime.admission import (
    CONTENDED_CALLS_PER_CORE,
    HIGH_CALLS_PER_CORE,
    LOW_CALLS_PER_CORE,
    AdmissionController,
)
from agent.runtime.monitoring import Monitor
from agent.service import maintenance
from agent.service.model_repository import ModelRepository
from agent.settings import Settings
from agent.store.store import Store
from testbed.server_process import PEHCHAN_COMMAND, ServerProcess, build_environment, find_free_port
from testbed.softphone import run_phones
from tests.scripted import run_call
from tests.support import (
    enrol_speaker,
    find_call,
    find_child,
    find_events,
    find_program,
    finish_calls,
    get_verdict,
    kill_process,
    load_audio,
    probe_monitor,
    run_cli,
    run_until,
    start_call,
)

PROMETHEUS_DIRECTORY = Path(__file__).parents[2] / "deploy/prometheus"


def run_doctor(server):
    return run_cli(
        server.directory, "doctor", **{k: v for k, v in server.settings.items() if k != "data_dir"}
    )


@pytest.mark.parametrize("process_name", ["worker", "media"])
def test_process_death_ends_calls_and_stall_costs_no_attempt(tmp_path, process_name):
    with ServerProcess(tmp_path) as server:
        enrol_speaker(server.repository, "1234")
        target, idle_call = start_call(server, "1234", load_audio("man", 6)), start_call(server)
        run_until(server, [target, idle_call], target, "listening")
        find_child(server, "media").suspend()
        run_phones([target, idle_call], 1)
        find_child(server, "media").resume()
        finish_calls(target)
        assert get_verdict(server, target) == ("accept", "voice_match")
        assert [e["fault"] for e in find_events(server, target, "word_missed")] == ["interrupted"]
        kill_process(find_child(server, process_name))
        assert run_phones([idle_call], 2) and idle_call.was_ended_by_server
        ended_event = server.wait_for_event("call_ended", sip_call_id=idle_call.sip.call_id)
        assert find_call(server.store, ended_event["call"]).reason == "service_error"
        server.wait_for_event("process_started")
        time.sleep(1)
        run_until(server, [redial := start_call(server)], redial, "asking_id")


def test_call_ends_if_no_media_process_attaches(tmp_path):
    with ServerProcess(tmp_path) as server:
        (supervisor := psutil.Process(server.process.pid)).suspend()
        try:
            kill_process(find_child(server, "media"))
            assert run_phones([phone := start_call(server)], 11) and phone.was_ended_by_server
        finally:
            supervisor.resume()


def test_blocked_dialogue_connection_never_blocks_the_sender(tmp_path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(name := get_socket_address(tmp_path / "deaf"))
        listener.listen()
        connection = MediaConnection(name, None)
        largest_payload = np.zeros((MAX_UTTERANCE_MS // 10 + 50, HOP_LENGTH), np.float32)
        connection.send(largest_payload)
        with pytest.raises(BlockingIOError):
            for _ in range(10_000):
                connection.send(DtmfDigit("1"))


def test_stopped_postgresql_times_out_only_once(tmp_path, postgres, postgres_url):
    repository = ModelRepository(Store(Settings(data_dir=tmp_path, database_url=postgres_url)))
    enrol_speaker(repository, "1234")
    repository.store.database.enable_low_latency()
    master = psutil.Process(
        int((postgres.directory / "data/postmaster.pid").read_text().split()[0])
    )
    stopped = []

    def suspend_postgresql():
        stopped.extend([master, *master.children()])
        for process in stopped:
            process.suspend()

    started_at = time.monotonic()
    try:
        first_call, second_call = (
            run_call(repository, ["1234#"], load_audio("man", 6), instead={3: suspend_postgresql}),
            run_call(repository, ["1234#"], load_audio("man", 7)),
        )
        elapsed_s = time.monotonic() - started_at
    finally:
        for process in stopped:
            process.resume()
    assert first_call.verdict == second_call.verdict == ("unsure", "service_error")
    assert elapsed_s < 7  # Two timeouts would take longer.
    time.sleep(5)
    assert run_call(repository, ["1234#"], load_audio("man", 8)).verdict[0] == "accept"


def test_unread_log_lines_are_dropped_and_counted():
    reader, writer = os.pipe()
    log_writer = LogWriter(writer)
    for _ in range(MAX_QUEUED_LINES + 5000):
        log_writer.write("x" * 99 + "\n")
    assert 4000 < (dropped_count := log_writer.dropped_count) <= 5000
    os.close(reader)
    log_writer.drain_queue()
    assert log_writer.dropped_count > dropped_count


def test_calls_continue_after_the_log_reader_exits(tmp_path):
    server = ServerProcess(tmp_path, monitor=f"127.0.0.1:{find_free_port()}")
    enrol_speaker(server.repository, "1234")
    env = build_environment(**server.settings)
    with subprocess.Popen([*PEHCHAN_COMMAND, "serve"], env=env, stdout=subprocess.PIPE) as process:
        try:
            assert json.loads(process.stdout.readline())["event"] == "ready"
            process.stdout.close()
            finish_calls(phone := start_call(server, "1234", load_audio("man", 6)))
            assert phone.script.outcome == "accept"
            assert "pehchan_log_lines_dropped 0.0" not in probe_monitor(server, "/metrics")[1]
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def test_lateness_saturates_the_server_until_it_recovers():
    worker, media, dialogues, health = Heartbeat(), Heartbeat(), Heartbeat(), HealthStatus()
    admission = AdmissionController([worker], [media, Heartbeat()], dialogues, health, lambda: 1)

    def get_state_after(lateness_s, sample_count):
        for _ in range(sample_count):
            media.update_timestamp()
            media.record_lateness(lateness_s, weight=0.02)
        dialogues.update_timestamp()
        admission.update_state()
        return worker.update_timestamp()

    assert get_state_after(0.001, 200) is get_state_after(5, 1) is WorkerState.SERVING
    assert get_state_after(0.03, 100) is get_state_after(0.01, 200) is WorkerState.SATURATED
    assert "saturated" in health.get_error()
    assert get_state_after(0.001, 100) is WorkerState.SERVING


def test_call_count_limit_applies_before_lateness():
    worker, media, core_count = Heartbeat(), Heartbeat(), len(os.sched_getaffinity(0))
    dialogues, idle_ratios = Heartbeat(), [0.5]
    admission = AdmissionController(
        [worker], [media], dialogues, HealthStatus(), lambda: idle_ratios[-1]
    )

    def get_state_with(calls_per_core):
        media.call_count = calls_per_core * core_count
        dialogues.update_timestamp()
        admission.update_state()
        return worker.update_timestamp()

    assert get_state_with(HIGH_CALLS_PER_CORE - 1) is WorkerState.SERVING
    assert (
        get_state_with(HIGH_CALLS_PER_CORE)
        is get_state_with(LOW_CALLS_PER_CORE)
        is WorkerState.SATURATED
    )
    assert get_state_with(LOW_CALLS_PER_CORE - 1) is WorkerState.SERVING
    idle_ratios.append(0)  # Other programs now take all the CPU.
    assert get_state_with(CONTENDED_CALLS_PER_CORE) is WorkerState.SATURATED
    assert get_state_with(CONTENDED_CALLS_PER_CORE - 1) is WorkerState.SERVING


def test_saturated_server_answers_503(tmp_path, kamailio):
    with ServerProcess(tmp_path, lines=8) as server:
        run_until(server, [active_call := start_call(server)], active_call, "asking_id")
        while not server.find_events("saturated"):
            for signal_number in (signal.SIGSTOP, signal.SIGCONT):
                find_child(server, "media").send_signal(signal_number)
                run_phones([active_call], 0.3 if signal_number == signal.SIGSTOP else 0.03)
        finish_calls(late_call := start_call(server))
        assert late_call.status == 503
        assert "saturated" in server.wait_for_event("call_refused")["hint"]
        assert run_phones([active_call], 20, lambda: server.find_events("unsaturated"))
        assert run_phones([redial := start_call(server)], 3, lambda: redial.status == 200)


def test_stopped_kamailio_is_reported_and_restarted(tmp_path, kamailio):
    with ServerProcess(tmp_path, lines=8, monitor=f"127.0.0.1:{find_free_port()}") as server:
        assert probe_monitor(server, "/readyz")[0] == 200
        os.killpg(find_child(server, "kamailio").pid, signal.SIGSTOP)
        time.sleep(2.1)
        assert (
            HealthStatus.from_file(next(tmp_path.glob("*.vitals"))).get_error()
            == "Kamailio does not answer"
        )
        assert probe_monitor(server, "/readyz")[0] == 503
        assert "pehchan_edge_up 0.0" in probe_monitor(server, "/metrics")[1]
        server.wait_for_event("process_started", process="kamailio")
        assert run_phones([phone := start_call(server)], 5, lambda: phone.status == 200)


def test_failed_registration_is_reported(tmp_path):
    with socket.socket(type=socket.SOCK_DGRAM) as registrar:
        registrar.bind(("127.0.0.1", 0))
        account = f"sip:7000@127.0.0.1:{registrar.getsockname()[1]}"
        with ServerProcess(
            tmp_path, register_as=account, monitor=f"127.0.0.1:{find_free_port()}"
        ) as server:
            assert probe_monitor(server, "/readyz")[0] == 503
            assert "pehchan_registered 0.0" in probe_monitor(server, "/metrics")[1]
            assert (
                result := run_doctor(server)
            ).returncode == 1 and "registration has failed" in result.stdout


def test_full_disk_is_reported_and_alerts_use_existing_metrics(tmp_path, monkeypatch):
    server = ServerProcess(tmp_path, monitor=f"127.0.0.1:{find_free_port()}")
    Monitor(server.store, lambda: 4, HealthStatus())
    assert probe_monitor(server, "/readyz")[0] == 200
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(10**6))
    assert probe_monitor(server, "/readyz")[0] == 503
    assert "1 MB" in maintenance.check_disk(server.store.settings)
    metrics = probe_monitor(server, "/metrics")[1]
    assert "pehchan_disk_ok 0.0" in metrics
    metric_names = set(
        re.findall(r"pehchan_\w+", (PROMETHEUS_DIRECTORY / "alerts.yml").read_text())
    )
    assert len(metric_names) > 10 and [name for name in metric_names if name not in metrics] == []


@pytest.mark.parametrize("command", ["check rules alerts.yml", "test rules alerts.test.yml"])
def test_promtool_accepts_the_alert_rules(command):
    result = subprocess.run(
        [find_program("promtool"), *command.split()], cwd=PROMETHEUS_DIRECTORY, capture_output=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
