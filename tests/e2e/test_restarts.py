"""Calls in progress when Kamailio, a front or the whole server is killed."""

import os
import re
import signal
import socket
import ssl
import struct
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from agent.ipc.shared_state import DIALOG_TTL_S, PendingBye
from agent.settings import Settings
from agent.sip.kamailio import prune_dialogs, supports_parameter, write_config
from testbed.server_process import PEHCHAN_COMMAND, ServerProcess, build_environment, find_free_port
from testbed.softphone import Softphone, run_phones
from tests.support import (
    Postgres,
    build_unshare_command,
    enrol_speaker,
    find_child,
    find_events,
    kill_process,
    load_audio,
    run_until,
    start_call,
)

type Certificate = tuple[str, str]
PROXY_ROUTES = ["<sip:proxy1.invalid;lr>", "<sip:proxy2.invalid;lr>"]
# This makes an INVITE so long that Kamailio keeps its Record-Route headers from the worker.
LONG_HISTORY = f'History-Info: "{"x" * 3000}" <sip:desk@pbx>;index=1\r\n'


class ReconnectingCallers:
    """Phones that listen on their Via port once their TCP or TLS connection is lost."""

    def __init__(self, certificate: Certificate) -> None:
        self.phones: list[Softphone] = []
        self.listeners: dict[Softphone, socket.socket] = {}
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._context.load_cert_chain(*certificate)

    def place_call(
        self, server: ServerProcess, *script: object, transport: str, **options: object
    ) -> Softphone:
        host, port = server.address
        target = SimpleNamespace(address=(host, port + (transport == "tls")))
        self.phones.append(start_call(target, *script, transport=transport, stays=True, **options))
        return self.phones[-1]

    def run_until(self, condition: Callable[[], object], timeout_s: float = 20) -> bool:
        def accept_connections() -> object:
            for phone, listener in self.listeners.items():
                with suppress(BlockingIOError):
                    connection = listener.accept()[0]
                    if phone.config.transport == "tls":
                        connection.settimeout(10)
                        connection = self._context.wrap_socket(connection, server_side=True)
                    connection.setblocking(False)
                    phone.sip.socket.close()
                    phone.sip.socket = connection
            return condition()

        return run_phones(self.phones, timeout_s, accept_connections)

    def wait_for_audio(self) -> None:
        assert self.run_until(
            lambda: all(len(phone.received_payloads) > 10 for phone in self.phones)
        )

    def listen_on_via_ports(self) -> None:
        for phone in self.phones:
            if phone.config.transport != "udp":
                address = phone.sip.socket.getsockname()
                phone.sip.socket.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
                phone.sip.socket.close()
                phone.sip.socket = socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
                self.listeners[phone] = socket.create_server(address)
                self.listeners[phone].setblocking(False)


@pytest.fixture
def callers(certificate: Certificate) -> Iterator[ReconnectingCallers]:
    callers = ReconnectingCallers(certificate)
    yield callers
    for resource in (*callers.phones, *callers.listeners.values()):
        resource.close()


@pytest.fixture
def tls_settings(kamailio: object, certificate: Certificate) -> dict[str, str]:
    return {"tls_certificate": certificate[0], "tls_key": certificate[1]}


def kill_all(server: ServerProcess) -> None:
    """Kill every process of `server` before any can react, as systemd does."""
    processes = server.list_processes()
    for signal_number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)
    server.process.wait()


def has_exited(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_calls_survive_kamailio_and_front_restarts(
    tmp_path: Path, tls_settings: dict[str, str], callers: ReconnectingCallers
) -> None:
    front_host, transports = "127.0.0.9", ("udp", "tcp", "tls")
    settings = {"lines": 16, "fronts": front_host, "on_accept": "sip:desk@127.0.0.1:9"}
    with ExitStack() as stack:
        host = stack.enter_context(ServerProcess(tmp_path / "host", **settings, **tls_settings))
        front = ServerProcess(
            tmp_path / "front",
            (*PEHCHAN_COMMAND, "front", host.settings["listen"]),
            listen=f"{front_host}:{find_free_port(front_host)}",
            allowed_hosts="127.0.0.1",
            **tls_settings,
        )
        stack.enter_context(front)
        paths = [(server, transport) for server in (host, front) for transport in transports]
        for index in range(len(paths)):
            enrol_speaker(host.repository, f"100{index}")
        headers = LONG_HISTORY + "".join(f"Record-Route: {route}\r\n" for route in PROXY_ROUTES)
        transferred = [
            callers.place_call(
                server, f"100{index}", load_audio("man", 6), transport=transport, headers=headers
            )
            for index, (server, transport) in enumerate(paths)
        ]
        hanging_up = [
            callers.place_call(server, transport=transport) for server, transport in paths
        ]
        callers.wait_for_audio()

        kill_process(find_child(host, "kamailio"))
        kill_all(front)
        callers.listen_on_via_ports()
        with ThreadPoolExecutor() as executor:
            assert callers.run_until(executor.submit(front.start).done)
        host.wait_for_event("process_started", process="kamailio")
        assert callers.run_until(lambda: is_accepting(host))
        for phone in hanging_up:
            if phone.config.transport != "udp":
                phone.sip.open_connection()
            phone.hang_up()

        assert callers.run_until(lambda: all(p.was_ended_by_server for p in transferred), 60)
        for phone in callers.phones:
            host.wait_for_event("call_ended", sip_call_id=phone.sip.call_id)
        for phone in transferred:
            assert find_events(host, phone, "transferred")
            refer = next(m for m in phone.sip.received_messages if m.method == "REFER")
            assert re.findall("<.*?>", ",".join(refer.get_headers("Route"))) == PROXY_ROUTES
        for phone in hanging_up:
            assert [m.status for m in phone.sip.received_messages if m.method == "BYE"] == [200]
        assert {path.read_text() for path in tmp_path.glob("*/kamailio-*/dialogs/*")} == {"-"}


def is_accepting(server: ServerProcess) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(server.address) == 0


def test_restarted_kamailio_restores_load_and_checks_tags(
    tmp_path: Path, kamailio: object, callers: ReconnectingCallers
) -> None:
    with ServerProcess(tmp_path, lines=8) as server:
        phones = [callers.place_call(server, transport="udp") for _ in range(8)]
        callers.wait_for_audio()
        kill_process(find_child(server, "kamailio"))
        server.wait_for_event("process_started", process="kamailio")
        to_header = phones[0].sip.to_header
        phones[0].sip.to_header += "0"
        phones[0].sip.send_request("BYE")
        assert callers.run_until(lambda: phones[0].sip.received_messages[-1].status == 481)
        phones[0].sip.to_header = to_header
        phones[0].hang_up()
        assert callers.run_until(lambda: find_events(server, phones[0], "call_ended"))
        callers.run_until(lambda: False, 0.3)  # for the supervisor's next ticks
        new_phones = [callers.place_call(server, transport="udp") for _ in range(2)]
        assert callers.run_until(lambda: all(phone.status for phone in new_phones))
        assert [phone.status for phone in new_phones] == [200, 486]
        server.wait_for_event("call_refused")
    assert len(server.find_events("call_refused")) == 1  # No worker was offered a fifth call.


@pytest.mark.parametrize("is_proxied", [False, True], ids=["direct", "kamailio"])
def test_callers_get_a_bye_when_serve_is_killed(
    tmp_path: Path, tls_settings: dict[str, str], callers: ReconnectingCallers, is_proxied: bool
) -> None:
    def dial_each_transport() -> None:
        for transport in ("udp", "tcp", "tls") if is_proxied else ("udp",):
            callers.place_call(server, transport=transport)
        callers.wait_for_audio()

    def have_all_ended() -> bool:
        return all(phone.was_ended_by_server for phone in callers.phones)

    with ServerProcess(tmp_path, **(tls_settings if is_proxied else {})) as server:
        dial_each_transport()
        kill_all(server)
        callers.listen_on_via_ports()
        (bye_path,) = tmp_path.glob("*.byes")
        assert bye_path.stat().st_mode & 0o777 == 0o600
        with ThreadPoolExecutor() as executor:
            assert callers.run_until(executor.submit(server.start).done, 90)
        assert callers.run_until(have_all_ended)
        assert not any(
            phone.sip.received_messages[-1].get_headers("Route") for phone in callers.phones
        )
        assert not any(bye_path.read_bytes())

        dial_each_transport()
        processes = server.list_processes()
        server.process.kill()
        assert callers.run_until(have_all_ended)
        assert callers.run_until(lambda: all(map(has_exited, processes)))


def test_unsaved_call_is_logged_if_the_database_is_down_at_shutdown(
    tmp_path: Path, postgres: Postgres, postgres_url: str
) -> None:
    server = ServerProcess(tmp_path, database_url=postgres_url)
    with ExitStack() as stack, server:
        run_until(server, [phone := start_call(server)], phone, "asking_id")
        postgres.kill()
        stack.callback(postgres.start)
        phone.hang_up()
        run_until(server, [phone], phone, "call_ended")
    assert [event["count"] for event in server.find_events("calls_lost")] == [1]


def test_stale_bye_is_not_sent() -> None:
    with socket.socket(type=socket.SOCK_DGRAM) as caller:
        caller.bind(("127.0.0.1", 0))
        for request, age_s in ((b"stale", DIALOG_TTL_S + 1), (b"recent", 1)):
            pending_bye = PendingBye()
            pending_bye.store_request(f"127.0.0.1:{caller.getsockname()[1]}", request)
            pending_bye.stored_at -= age_s
            pending_bye.send(("127.0.0.1", 0), None)
        assert caller.recv(100, socket.MSG_DONTWAIT) == b"recent"


def test_ended_and_expired_dialog_files_are_deleted(tmp_path: Path) -> None:
    (directory := tmp_path / "dialogs").mkdir()
    files = {"active": ("a,", 60), "new": ("", 0), "ended": ("-", 60), "expired": ("a,", 1000)}
    for name, (content, age_s) in files.items():
        (directory / name).write_text(content)
        os.utime(directory / name, (0, time.time() - age_s))
    prune_dialogs(tmp_path)
    assert {path.name for path in directory.iterdir()} == {"active", "new"}


def test_core_parameters_are_detected(tmp_path: Path, kamailio: object) -> None:
    assert supports_parameter("tcp_children=2", tmp_path)
    assert not supports_parameter("unknown_parameter=2", tmp_path)


@pytest.mark.parametrize("is_supported", [True, False])
def test_tls_threads_mode_is_set_only_if_supported(
    tmp_path: Path, certificate: Certificate, monkeypatch: pytest.MonkeyPatch, is_supported: bool
) -> None:
    """The stub stands for `kamailio -c -E -f FILE`, which fails on an unknown parameter."""
    stub_path = tmp_path / "kamailio"
    check_command = "true" if is_supported else '! grep -q tls_threads_mode "$4"'
    stub_path.write_text(f"#!/bin/sh\n{check_command}\n")
    stub_path.chmod(0o700)
    monkeypatch.setattr("agent.sip.kamailio.find_executable", lambda: str(stub_path))
    settings = Settings(data_dir=tmp_path, tls_certificate=certificate[0], tls_key=certificate[1])
    directory = write_config(settings, {settings.listen: 4}, settings.listen, "secret")
    lines = (directory / "kamailio.cfg").read_text().splitlines()
    assert "enable_tls=yes" in lines
    assert ("tls_threads_mode=2" in lines) == is_supported


@pytest.mark.parametrize("role", ["front", "host"])
def test_require_srtp_is_refused_across_a_front(
    tmp_path: Path, tls_settings: dict[str, str], role: str
) -> None:
    arguments, settings = ["serve"], {"fronts": "192.0.2.1"}
    if role == "front":
        arguments, settings = ["front", "192.0.2.1:5060"], tls_settings
    listen = f"127.0.0.1:{find_free_port()}"
    # An empty network namespace: if the guard fails, no packet reaches the peer address.
    command = [*build_unshare_command("net"), 'ip link set lo up && exec "$@"', "sh"]
    result = subprocess.run(
        [*command, *PEHCHAN_COMMAND, *arguments],
        env=build_environment(data_dir=tmp_path, listen=listen, require_srtp=True, **settings),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == 2
    assert "would expose the SRTP keys" in result.stderr
