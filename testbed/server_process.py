"""A `pehchan serve` subprocess in its own directory, with its log parsed into events."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import psutil

from agent.service.model_repository import ModelRepository
from agent.settings import Settings
from agent.store.store import Store

PEHCHAN_COMMAND = (sys.executable, "-m", "agent")


def find_free_port(host: str = "127.0.0.1") -> int:
    """Return an even port that is free for UDP and TCP, outside the RTP and ephemeral ranges."""
    while True:
        port = 20000 + 2 * (int.from_bytes(os.urandom(2)) % 6000)
        try:
            for socket_type in (socket.SOCK_DGRAM, socket.SOCK_STREAM):
                with socket.socket(type=socket_type) as probe:
                    probe.bind((host, port))
        except OSError:
            continue
        return port


def build_environment(**settings: object) -> dict[str, str]:
    """Return os.environ with only `settings` as PEHCHAN_*. `synthetic_check` defaults to off."""
    settings = {"synthetic_check": False, **settings}
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith("PEHCHAN_")
    }
    return inherited | {f"PEHCHAN_{name.upper()}": str(value) for name, value in settings.items()}


class ServerProcess:
    def __init__(
        self, directory: Path, command: Sequence[str] = (*PEHCHAN_COMMAND, "serve"), **settings: Any
    ) -> None:
        self.settings = {
            "data_dir": directory,
            "listen": f"127.0.0.1:{find_free_port()}",
            "synthetic_check": False,
            **settings,
        }
        host, port = self.settings["listen"].split(":")
        self.address, self.uri = (host, int(port)), f"sip:pehchan@{host}:{port}"
        self.directory, self._command = directory, command
        self.log_lines: list[str] = []
        self.events: list[dict[str, Any]] = []

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    @cached_property
    def store(self) -> Store:
        return Store(Settings(**self.settings))

    @cached_property
    def repository(self) -> ModelRepository:
        return ModelRepository(self.store)

    def start(self) -> Self:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        ready_count = len(self.find_events("ready"))
        self.process = subprocess.Popen(
            self._command,
            env=build_environment(**self.settings),
            cwd=self.directory,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._log_reader = threading.Thread(target=self._read_log, daemon=True)
        self._log_reader.start()
        self.wait_for_event("ready", count=ready_count + 1, timeout_s=90)
        return self

    def stop(self, signal_number: int = signal.SIGINT) -> int:
        self.process.send_signal(signal_number)
        exit_code = self.process.wait(60)
        self._log_reader.join(10)
        return exit_code

    def find_events(self, event: str, **fields: object) -> list[dict[str, Any]]:
        expected = (fields | {"event": event}).items()
        return [e for e in self.events if all(e.get(name) == value for name, value in expected)]

    def wait_for_event(
        self, event: str, count: int = 1, timeout_s: float = 20, **fields: object
    ) -> dict[str, Any]:
        deadline = time.monotonic() + timeout_s
        while True:
            is_running = self._log_reader.is_alive()
            if len(matches := self.find_events(event, **fields)) >= count:
                return matches[count - 1]
            if time.monotonic() > deadline or not is_running:
                raise TimeoutError(
                    f"no {event} event with {fields}:\n{''.join(self.log_lines[-30:])}"
                )
            time.sleep(0.02)

    def list_processes(self) -> list[psutil.Process]:
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def _read_log(self) -> None:
        assert self.process.stdout
        with self.process.stdout:
            for line in self.process.stdout:
                self.log_lines.append(line)
                self.events.append(json.loads(line))
