"""The SIP proxy, the supervisor, trunks and transfers."""

import hashlib
import random
import re
import signal
import socket
import time

import psutil
import pytest

from agent.service import verdicts
from testbed.server_process import ServerProcess, find_free_port
from testbed.sip_dialog import SipDialog, SipMessage
from testbed.softphone import run_phones
from tests.support import (
    enrol_speaker,
    find_call,
    find_child,
    find_events,
    finish_calls,
    get_verdict,
    kill_process,
    load_audio,
    probe_monitor,
    run_cli,
    run_until,
    start_call,
)


@pytest.fixture(scope="module")
def server(tmp_path_factory, kamailio, certificate):
    with ServerProcess(
        tmp_path_factory.mktemp("edge"),
        lines=10,
        allowed_hosts="127.0.0.1, 127.0.0.4",
        tls_certificate=certificate[0],
        tls_key=certificate[1],
        on_accept="sip:desk@127.0.0.1:9",
        monitor=f"127.0.0.1:{find_free_port()}",
    ) as server:
        yield server


def get_response_status(address, method, host="127.0.0.1", prepare=None, **request):
    call = SipDialog(address, host, "prober")
    if prepare:
        prepare(call)
    call.send_request(method, **request)
    deadline = time.monotonic() + 1
    while time.monotonic() < deadline and not [
        m for m in call.received_messages if m.status >= 200
    ]:
        call.poll_messages()
        time.sleep(0.01)
    return next((m.status for m in call.received_messages if m.status >= 200), None)


def open_calls(server, count):
    phones = [start_call(server) for _ in range(count)]
    assert run_phones(phones, 10, lambda: all(phone.status for phone in phones))
    return phones


def hang_up(phones):
    for phone in phones:
        phone.hang_up()
    finish_calls(*phones, timeout_s=20)
    for phone in phones:
        phone.close()


@pytest.mark.parametrize(
    ("method", "request_", "status"),
    [
        ("OPTIONS", {}, 200),
        ("SUBSCRIBE", {"headers": "Event: presence\r\n"}, 405),
        ("REGISTER", {}, 405),
        ("MESSAGE", {"body": "hello", "content_type": "text/plain"}, 405),
        ("INVITE", {"body": "hello", "content_type": "text/plain"}, 415),
        ("INVITE", {"headers": "Require: teleport\r\n"}, 420),
        ("INVITE", {"headers": "Proxy-Require: teleport\r\n"}, 420),
        ("INVITE", {"body": "v=0\r\nm=audio\r\n"}, 488),
        ("INVITE", {"headers": f"Subject: {'x' * 17000}\r\n"}, 513),
        ("INVITE", {"host": "127.0.0.3"}, 403),
        ("OPTIONS", {"host": "127.0.0.3"}, None),
    ],
)
def test_proxy_passes_only_supported_requests(server, method, request_, status):
    assert get_response_status(server.address, method, **request_) == status
    if status not in (200, None):
        assert server.wait_for_event("call_refused", status=status)["hint"]


def test_unused_sdp_attributes_are_stripped(server):
    extra_attributes = "a=ptime:65535\r\na=ice-ufrag:" + "x" * 600 + "\r\na=crypto:1 X inline:\r\n"
    phone = start_call(server, "9999", load_audio("man"), offer=lambda sdp: sdp + extra_attributes)
    run_until(server, [phone], phone, "verifying")
    assert {len(payload) for payload in phone.received_payloads} == {160}
    hang_up([phone])


def test_proxy_is_not_an_open_relay(server):
    with socket.socket(type=socket.SOCK_DGRAM) as third_party:
        third_party.bind(("127.0.0.1", 0))
        foreign_uri = f"sip:x@127.0.0.1:{third_party.getsockname()[1]}"

        def set_foreign_route(call):
            call.target, call.to_header = foreign_uri, f"<{foreign_uri}>;tag=made-up"
            call.routes = f"Route: <{server.uri};lr>, <{foreign_uri};lr>\r\n"

        for method in ("INVITE", "BYE", "OPTIONS"):
            assert get_response_status(server.address, method, prepare=set_foreign_route) == 481
        (phone,) = open_calls(server, 1)
        phone.sip.target, phone.sip.routes = foreign_uri, f"Route: <{foreign_uri};lr>\r\n"
        hang_up([phone])
        server.wait_for_event("call_ended", sip_call_id=phone.sip.call_id)
        with pytest.raises(BlockingIOError):
            third_party.recv(100, socket.MSG_DONTWAIT)


def test_workers_accept_sip_only_from_kamailio(server):
    for worker in find_child(server, "workers"):
        address = max(
            worker.net_connections("udp"), key=lambda c: (c.laddr.port > 32000, c.fd)
        ).laddr
        assert get_response_status(tuple(address), "OPTIONS") is None


def test_direct_worker_rejects_unlisted_hosts(tmp_path):
    with ServerProcess(tmp_path, allowed_hosts="127.0.0.4") as server:
        phones = [start_call(server), start_call(server, host="127.0.0.4")]
        run_phones(phones, 1)
        assert [phone.status for phone in phones] == [403, 200]


def test_transfer_over_tls_and_udp_and_on_failure(server):
    for speaker_id in ("1001", "1002", "1003"):
        enrol_speaker(server.repository, speaker_id)
    tls_server = type("TLS", (), {"address": (server.address[0], server.address[1] + 1)})
    phones = [
        start_call(tls_server, "1001", load_audio("man", 6), stays=True, transport="tls"),
        start_call(server, "1002", load_audio("man", 6), stays=True),
        start_call(server, "1003", load_audio("man", 6), stays=True, transfer="486 Busy Here"),
    ]
    finish_calls(*phones)
    assert all(phone.was_ended_by_server for phone in phones)
    assert [bool(find_events(server, phone, "transferred")) for phone in phones] == [
        True,
        True,
        False,
    ]
    assert len(phones[2].received_payloads) > len(phones[1].received_payloads) + 100  # the apology
    reference = re.fullmatch(
        r"<sip:desk@127.0.0.1:9;pehchan-ref=(\w{32})>", phones[0].refer_target
    )[1]
    assert verdicts.redeem_verdict(server.store, "test", reference)[1] == "1001"
    assert reference not in "".join(server.log_lines)


def test_excess_calls_get_486_and_active_calls_continue(server):
    enrol_speaker(server.repository, "2001")
    target = start_call(server, "2001", load_audio("man", 6))
    idle_calls, burst = open_calls(server, 9), []
    run_until(server, [target, *idle_calls], target, "listening")
    phones = [target, *idle_calls]

    def dial_burst():
        if len(burst) < 400:
            burst.extend(start_call(server, host="127.0.0.4") for _ in range(4))
            phones.extend(burst[-4:])
        for phone in [phone for phone in phones[10:] if phone.is_finished]:
            phones.remove(phone)
            phone.close()
        return target.is_finished

    assert run_phones(phones, 40, dial_burst)
    assert {phone.status for phone in burst} == {486}
    assert get_verdict(server, target) == ("accept", "voice_match")
    hang_up(idle_calls)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_failed_worker_is_restarted_and_its_calls_end(server, signal_number):
    phones, start_count = open_calls(server, 10), len(server.find_events("process_started"))
    run_phones(phones, 0.5)
    end_count = len(server.find_events("call_ended"))
    worker = find_child(server, "workers")[0]
    worker.send_signal(signal_number)
    assert run_phones(phones, 15, lambda: len(server.find_events("process_started")) > start_count)
    ended_event = server.wait_for_event("call_ended", end_count + 2)
    assert find_call(server.store, ended_event["call"]).reason == "service_error"
    assert run_phones(phones, 1, lambda: sum(phone.was_ended_by_server for phone in phones) >= 2)
    hang_up(phones)
    time.sleep(2.5)
    redial = open_calls(server, 10)
    assert [phone.status for phone in redial] == [200] * 10
    hang_up(redial)


def test_kamailio_is_restarted(server):
    start_count = len(server.find_events("process_started"))
    kill_process(find_child(server, "kamailio"))
    server.wait_for_event("process_started", start_count + 1)
    phones = open_calls(server, 1)
    assert phones[0].status == 200
    hang_up(phones)


@pytest.mark.parametrize("lines", [4, 8])
def test_random_bye_and_cancel_leak_no_slot(tmp_path, kamailio, lines):
    rng, phones = random.Random(0), []
    with ServerProcess(tmp_path, lines=lines) as server:

        def dial_and_hang_up():
            if len(phones) < 250:
                phones.append(start_call(server))
            for phone in phones:
                if not phone.has_ended and rng.random() < 0.25:
                    phone.hang_up()
            return all(phone.is_finished for phone in phones)

        assert run_phones(phones, 60, dial_and_hang_up)
        run_phones(
            phones, 2, lambda: False
        )  # an answer that nobody acknowledges holds a line for 32 s
        hang_up(phones)
        assert [phone.status for phone in open_calls(server, lines)] == [200] * lines
        assert not server.find_events("process_died") + server.find_events("service_error")
    assert len(server.find_events("call_started")) == len(server.find_events("call_ended")) > lines


def test_cancel_backlog_does_not_abort_a_worker(tmp_path):
    with ServerProcess(tmp_path) as server:
        (worker,) = find_child(server, "workers")
        worker.suspend()
        phones = []
        for _ in range(60):
            phones.append(start_call(server))
            phones[-1].hang_up()
        worker.resume()
        finish_calls(*phones)
        assert open_calls(server, 1)[0].status == 200
        assert not server.find_events("process_died")


def test_health_readiness_and_metrics(server):
    assert probe_monitor(server, "/healthz")[0] == probe_monitor(server, "/readyz")[0] == 200
    hang_up(open_calls(server, 1))
    metrics = probe_monitor(server, "/metrics")[1]
    for line in ("pehchan_lines 10.0", "pehchan_cache_up 1.0", "pehchan_database_up 1.0"):
        assert line in metrics


@pytest.mark.parametrize("lines", [4, 8])
def test_sigterm_drains_calls_and_stops_all_children(tmp_path, kamailio, lines):
    monitor = f"127.0.0.1:{find_free_port()}"
    with ServerProcess(tmp_path, lines=lines, drain_seconds=14, monitor=monitor) as server:
        enrol_speaker(server.repository, "1001")
        target, idle_call = start_call(server, "1001", load_audio("man", 6)), start_call(server)
        run_until(server, [target, idle_call], target, "listening", 3)
        processes = server.list_processes()
        server.process.terminate()
        server.wait_for_event("stopping")
        run_phones([target, idle_call], 0.3)  # until the workers see the new state
        late_call = start_call(server)
        run_phones([target, idle_call, late_call], 0.5)
        assert (
            probe_monitor(server, "/readyz")[0]
            == get_response_status(server.address, "OPTIONS")
            == 503
        )
        finish_calls(target, idle_call, late_call)
        assert server.process.wait(20) == 0
    assert get_verdict(server, target) == ("accept", "voice_match")
    assert (idle_call.was_ended_by_server, late_call.status) == (True, 503)
    assert not [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize("lines", [4, 8])
def test_digest_registration_and_incoming_call(tmp_path, kamailio, lines):
    def compute_md5(text):
        return hashlib.md5(text.encode()).hexdigest()

    with socket.socket(type=socket.SOCK_DGRAM) as pbx:
        pbx.bind(("127.0.0.1", 0))
        pbx.settimeout(20)
        registrar = f"127.0.0.1:{pbx.getsockname()[1]}"
        account = {"register_as": f"sip:7000@{registrar}", "register_password": "s3cret"}
        with ServerProcess(tmp_path, lines=lines, trunks="127.0.0.1", **account) as server:
            while True:
                data, source = pbx.recvfrom(4000)
                request = SipMessage(data.decode())
                if request.get_header("Authorization"):
                    break
                challenge = 'WWW-Authenticate: Digest realm="pbx", nonce="abc"\r\n'
                pbx.sendto(request.build_response("401 Unauthorized", challenge).encode(), source)
            expected = compute_md5(
                f"{compute_md5('7000:pbx:s3cret')}:abc:{compute_md5(f'REGISTER:sip:{registrar}')}"
            )
            assert f'response="{expected}"' in request.get_header("Authorization")
            assert source == server.address
            assert f"sip:7000@{server.settings['listen']}" in request.get_header("Contact")
            response_headers = f"Contact: {request.get_header('Contact')}\r\nExpires: 300\r\n"
            response_headers += "Service-Route: <tel:+1>\r\n" * (lines > 4)
            pbx.sendto(request.build_response("200 OK", response_headers).encode(), source)
            server.wait_for_event("registered")
            assert open_calls(server, 1)[0].status == 200
            assert not server.find_events("pjsua2")
            assert "s3cret" not in "".join(server.log_lines)


def test_nat_uses_advertised_address_and_rtp_range(tmp_path, kamailio):
    with ServerProcess(
        tmp_path, advertised_address="127.0.0.77", rtp_ports="19000-19099"
    ) as server:
        (phone,) = open_calls(server, 1)
        assert phone.rtp.peer[0] == "127.0.0.77"
        assert 19000 <= phone.rtp.peer[1] < 19099
        assert "127.0.0.77" in phone.sip.routes


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"listen": "0.0.0.0:5060"}, "allowed_hosts"),
        ({"listen": "0.0.0.0:5060", "allowed_hosts": "127.0.0.1"}, "advertised_address"),
        ({"require_srtp": True}, "its keys need TLS"),
        ({"rtp_ports": "10000-10003"}, "rtp_ports"),
    ],
)
def test_invalid_network_settings_prevent_start(tmp_path, settings, cause):
    result = run_cli(tmp_path, "serve", **settings)
    assert (result.returncode, cause in result.stderr, result.stderr.count("\n")) == (2, True, 1)


def test_non_loopback_address_requires_kamailio(monkeypatch):
    from agent.errors import InputError
    from agent.runtime import server
    from agent.settings import Settings
    from agent.sip import kamailio

    assert server.is_proxy_required(Settings(listen="39.32.0.1:5060"), call_limit=4)
    assert server.is_proxy_required(Settings(listen="10.0.0.1:5060"), call_limit=4)
    assert not server.is_proxy_required(Settings(listen="127.0.0.1:5060"), call_limit=4)
    monkeypatch.setattr(kamailio.shutil, "which", lambda *_, **__: None)
    with pytest.raises(InputError, match="apt-get install kamailio"):
        kamailio.find_executable()
