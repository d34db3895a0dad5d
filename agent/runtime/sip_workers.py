"""The supervisor's side of the pjsua2 program: its probe, its fork server and its workers."""

import os
import select
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from agent.errors import InputError
from agent.ipc.messages import (
    HasDescriptor,
    LogRecord,
    MessageSocket,
    ProgramReady,
    WorkerConfig,
    WorkerStarted,
)
from agent.ipc.processes import adopt_orphans, set_parent_death_signal, start_sip_program
from agent.ipc.shared_state import HealthStatus, Heartbeat, PendingBye, SharedArray, WorkerState
from agent.logs import write_record
from agent.runtime.supervisor import HANG_TIMEOUT_S, LINGER_S, ChildProcess, MonitoredChild

MAX_CALLS_PER_WORKER = 64
MAX_LOG_RECORDS_PER_POLL = 500
WATCHDOG_INTERVAL_S = 0.2


def probe_call_limit(sip_python: Path, requested_count: int) -> int:
    """Return how many calls one worker holds. pjsua2 lowers a higher limit silently."""
    process = start_sip_program(
        sip_python,
        "probe",
        str(min(requested_count, MAX_CALLS_PER_WORKER)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    output, errors = process.communicate()
    if process.returncode or not output.strip().isdigit():
        error_message = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise InputError(
            f"pjsua2 does not start in {sip_python} "
            f"({error_message or f'status {process.returncode}'}): "
            "run `pehchan setup`, or set sip_python to Python 3.12 or later with pjsua2"
        )
    return int(output)


def flush_pending_byes(pending_byes: Sequence[PendingBye], config: WorkerConfig) -> None:
    """Send and clear `pending_byes`. The worker that `config` describes must not be running."""
    for pending_bye in pending_byes:
        pending_bye.send((config.sip_host, config.sip_port), config.proxy_port)
        pending_bye.clear_request()


def run_watchdog(
    pending_byes: Sequence[PendingBye], configs: Sequence[WorkerConfig], heartbeat: Heartbeat
) -> None:
    """Send each call's BYE if the supervisor is killed, which kills the workers too.

    Delivery is not confirmed, so the entries stay for the next start to send again.
    """
    supervisor_pid = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    set_parent_death_signal(supervisor_pid, signal.SIGHUP)
    while os.getppid() == supervisor_pid:
        if heartbeat.update_timestamp() is WorkerState.STOPPING:
            return
        signal.sigtimedwait([signal.SIGHUP], WATCHDOG_INTERVAL_S)
    deadline = time.monotonic() + LINGER_S
    unsent = [(bye, config) for config in configs for bye in pending_byes[config.slots]]
    while unsent and time.monotonic() < deadline:
        time.sleep(0.01)  # A worker's port is free only once it has exited.
        unsent = [
            (bye, config)
            for bye, config in unsent
            if not bye.send((config.sip_host, config.sip_port), config.proxy_port)
        ]


class ForkServer(ChildProcess):
    """The process that forks the workers. Its death ends no call."""

    def __init__(self, sip_python: Path) -> None:
        super().__init__("sip-forkserver")
        self._sip_python, self._is_ready = sip_python, False
        self._log_reader, self._log_writer = MessageSocket.create_pair()

    def is_ready(self) -> bool:
        if self.pid and not self._is_ready and select.select([self._requests], [], [], 0)[0]:
            self._is_ready = self._requests.receive()[0] == ProgramReady()
        return bool(self.pid) and self._is_ready

    def poll_exit_status(self) -> int | None:
        with suppress(BlockingIOError):
            for _ in range(MAX_LOG_RECORDS_PER_POLL):
                if isinstance(record := self._log_reader.receive()[0], LogRecord):
                    write_record(record.level, record.event, record.fields)
        return super().poll_exit_status()

    def fork_worker(self, config: WorkerConfig, attachments: Sequence[HasDescriptor]) -> int:
        """Return the process ID of the new worker, which is our child, or 0 on failure."""
        if not self.is_ready():
            return 0
        reply, worker_end = MessageSocket.create_pair(HANG_TIMEOUT_S)
        with closing(reply), adopt_orphans():
            with closing(worker_end):
                self._requests.send(config, [worker_end, self._log_writer, *attachments])
            with suppress(TimeoutError):
                if isinstance(started := reply.receive()[0], WorkerStarted):
                    return started.pid
        self.kill_group()
        return 0

    def _spawn_process(self) -> int:
        self._is_ready = False
        self._requests, server_end = MessageSocket.create_pair(timeout_s=None)
        with closing(server_end):
            self._process = start_sip_program(
                self._sip_python, "fork-server", stdin=server_end.fileno()
            )
        return self._process.pid

    def _reap_process(self) -> int:
        self._requests.close()
        return self._process.wait()


class SipWorker(MonitoredChild):
    def __init__(
        self,
        fork_server: ForkServer,
        config: WorkerConfig,
        media_queue: MessageSocket,
        heartbeats: SharedArray[Heartbeat],
        health: SharedArray[HealthStatus],
        pending_byes: SharedArray[PendingBye],
        callback_queue: MessageSocket,
    ) -> None:
        super().__init__(config.name, heartbeats.items[config.worker_index])
        self.config, self._fork_server = config, fork_server
        self._pending_byes = pending_byes.items[config.slots]
        self._attachments: list[HasDescriptor] = [
            media_queue,
            heartbeats,
            health,
            pending_byes,
            callback_queue,
        ]

    def poll_exit_status(self) -> int | None:
        if (status := super().poll_exit_status()) is not None:
            flush_pending_byes(self._pending_byes, self.config)
        return status

    def _spawn_process(self) -> int:
        self.heartbeat.reset_fields()
        return self._fork_server.fork_worker(self.config, self._attachments)
