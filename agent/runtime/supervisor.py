"""Starts child processes in stages, restarts those that die or hang, and stops them in reverse.

No child outlives the server.
"""

import os
import signal
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from agent import logs
from agent.errors import InputError
from agent.ipc.processes import initialise_child, set_parent_death_signal
from agent.ipc.shared_state import Heartbeat, SharedArray, WorkerState
from agent.logs import log
from agent.redaction import describe_error

HANG_TIMEOUT_S, START_TIMEOUT_S = 5.0, 60.0
LINGER_S = 0.5
# Runs its arguments, and kills its process group LINGER_S after standard input reaches EOF.
_LINGER_SCRIPT = (
    f'exec 3<&0 </dev/null; ( (read _ <&3; sleep {LINGER_S}; kill -KILL 0) & ); exec "$@" 3<&-'
)


class ChildProcess(ABC):
    """Each child leads its own process group, so that only the supervisor receives Ctrl-C."""

    def __init__(self, name: str) -> None:
        self.name, self.pid, self.started_at = name, 0, 0.0

    def start(self) -> None:
        self.started_at = time.monotonic()
        self.pid = self._spawn_process()

    def poll_exit_status(self) -> int | None:
        """Reap the child and return its exit status, only once. Otherwise return None."""
        if not (self.pid and os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            return None
        self.kill_group()  # Kill the rest of its group before the PID can be reused.
        status, self.pid = self._reap_process(), 0
        return status

    @abstractmethod
    def is_ready(self) -> bool: ...

    def is_hung(self) -> bool:
        return False

    def stop(self) -> None:
        if self.pid:
            os.kill(self.pid, signal.SIGTERM)

    def kill_group(self) -> None:
        for send_signal in (os.killpg, os.kill) if self.pid else ():
            with suppress(ProcessLookupError):
                send_signal(self.pid, signal.SIGKILL)

    @abstractmethod
    def _spawn_process(self) -> int: ...

    def _reap_process(self) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


class MonitoredChild(ChildProcess):
    """A child that updates a heartbeat, and reads its requested state from it."""

    def __init__(self, name: str, heartbeat: Heartbeat) -> None:
        super().__init__(name)
        self.heartbeat = heartbeat

    def is_ready(self) -> bool:
        return bool(self.pid and self.heartbeat.updated_at)

    def is_hung(self) -> bool:
        timeout_s = HANG_TIMEOUT_S if self.heartbeat.updated_at else START_TIMEOUT_S
        return (
            bool(self.pid)
            and time.monotonic() - (self.heartbeat.updated_at or self.started_at) > timeout_s
        )

    def stop(self) -> None:
        self.heartbeat.requested_state = WorkerState.STOPPING


class ForkedChild(MonitoredChild):
    """A child that runs `target` after a fork, and so shares the imported libraries' memory."""

    def __init__(self, name: str, target: Callable[[Heartbeat], None]) -> None:
        super().__init__(name, SharedArray.create_mapping(Heartbeat).items[0])
        self._target = target

    def _spawn_process(self) -> int:
        parent_pid = os.getpid()
        self.heartbeat.reset_fields()
        if pid := os.fork():
            return pid
        status = 1
        try:
            initialise_child(self.name, parent_pid)
            self._target(self.heartbeat)
            status = 0
        except InputError as error:
            print(f"pehchan: {error}", file=sys.stderr, flush=True)
            status = 2
        except BaseException as error:
            log.error("process_failed", process=self.name, detail=describe_error(error))
        finally:
            logs.drain_writers()
            os._exit(status)


class ExternalProgram(ChildProcess):
    """A child that runs `command`. Each line of its stderr is passed to `on_stderr`."""

    should_linger = False  # Whether it runs for LINGER_S more after the supervisor is killed.

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        directory: Path,
        probe: Callable[[], bool],
        on_stderr: Callable[[str], None] | None = None,
    ) -> None:
        super().__init__(name)
        self._command, self._directory, self._probe, self._on_stderr = (
            command,
            directory,
            probe,
            on_stderr,
        )
        self._process: subprocess.Popen[bytes] | None = None
        self._partial_line = b""

    def is_ready(self) -> bool:
        return bool(self.pid) and self._probe()

    def poll_exit_status(self) -> int | None:
        self._read_stderr()
        return super().poll_exit_status()

    def _read_stderr(self) -> None:
        if self.pid and self._process and self._process.stderr and self._on_stderr:
            *lines, self._partial_line = (
                self._partial_line + (self._process.stderr.read() or b"")
            ).split(b"\n")
            for line in lines:
                self._on_stderr(line.decode(errors="replace"))

    def _spawn_process(self) -> int:
        parent_pid, death_signal = os.getpid(), 0 if self.should_linger else signal.SIGTERM
        wrapper = ["/bin/sh", "-c", _LINGER_SCRIPT, "sh"] if self.should_linger else []
        self._process = subprocess.Popen(
            [*wrapper, *self._command],
            cwd=self._directory,
            stdin=subprocess.PIPE if self.should_linger else subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE if self._on_stderr else subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=lambda: set_parent_death_signal(parent_pid, death_signal),
        )
        if self._process.stderr:
            os.set_blocking(self._process.stderr.fileno(), False)
        return self._process.pid

    def _reap_process(self) -> int:
        assert self._process
        self._read_stderr()
        with self._process:
            return self._process.wait()


TICK_S = 0.05
RESTART_INTERVAL_S = 1.0
STOP_TIMEOUT_S = 5.0


class Supervisor:
    """The only other thread is the log writer, which holds no lock that a forked child needs."""

    def __init__(self) -> None:
        self._stages: list[Sequence[ChildProcess]] = []
        self._signals: list[int] = []
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, lambda signum, _: self._signals.append(signum))

    def start(self, *children: ChildProcess) -> None:
        """Start `children` concurrently as one stage, and wait until all are ready."""
        self._stages.append(children)
        for child in children:
            child.start()
        deadline, pending = time.monotonic() + START_TIMEOUT_S, list(children)
        while (
            pending := [child for child in pending if not child.is_ready()]
        ) and not self._signals:
            for child in pending:
                if (status := child.poll_exit_status()) is not None or time.monotonic() > deadline:
                    log.error("start_failed", process=child.name, status=status)
                    raise SystemExit(2)  # The child has already reported the error.
            time.sleep(0.01)

    def run_until_signal(self, on_tick: Callable[[], None]) -> None:
        """Supervise the children until SIGTERM or SIGINT."""
        self._supervise_until(lambda: bool(self._signals), on_tick)

    def drain_workers(
        self, workers: Sequence[MonitoredChild], timeout_s: float, on_tick: Callable[[], None]
    ) -> None:
        """After SIGTERM, wait for calls to end. SIGINT or a second signal skips the wait."""
        on_tick()
        log.info("stopping")
        self._stages = [stage for stage in self._stages if stage[0] not in workers]
        for worker in workers:
            worker.heartbeat.requested_state = WorkerState.DRAINING
        deadline = time.monotonic() + timeout_s

        def is_done() -> bool:
            for worker in workers:
                if worker.is_hung():
                    worker.kill_group()
                worker.poll_exit_status()
            is_forced = self._signals != [signal.SIGTERM] or time.monotonic() > deadline
            return is_forced or not any(worker.pid for worker in workers)

        self._supervise_until(is_done, on_tick)
        self._stages.append(workers)  # Stopped first, while their BYEs can still be relayed.

    def stop(self) -> None:
        for stage in reversed(self._stages):
            for child in stage:
                child.stop()
            deadline = time.monotonic() + STOP_TIMEOUT_S
            while running := [child for child in stage if child.pid]:
                time.sleep(0.01)
                for child in running:
                    if child.poll_exit_status() is None and time.monotonic() > deadline:
                        child.kill_group()

    def _supervise_until(self, is_done: Callable[[], bool], on_tick: Callable[[], None]) -> None:
        polled_at = time.monotonic()
        while not is_done():
            time.sleep(TICK_S)
            # After a suspension of the supervisor itself, stale heartbeats do not indicate a hang.
            was_suspended, polled_at = time.monotonic() - polled_at > 2, time.monotonic()
            if was_suspended:
                time.sleep(1)
                continue
            on_tick()
            for child in (child for stage in self._stages for child in stage):
                if child.is_hung():
                    log.error("process_hung", process=child.name, pid=child.pid)
                    child.kill_group()
                if (status := child.poll_exit_status()) is not None:
                    log.error("process_died", process=child.name, status=status)
                if not child.pid and time.monotonic() - child.started_at > RESTART_INTERVAL_S:
                    child.start()
                    if child.pid:
                        log.info("process_started", process=child.name, pid=child.pid)
