"""Signalling edge cases: `sips:`, SRTP keys, hold and long messages."""

import re
import select
import socket
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from agent.ipc.messages import CryptoAttribute
from agent.rtp.srtp import OLD_KEY_PACKET_COUNT, SrtpContext, create_session
from testbed.server_process import ServerProcess
from testbed.softphone import Softphone, UserAgentConfig, run_phones
from tests.support import find_events

SRTP = {"transport": "tls", "srtp": True}
UNUSED_KEY = CryptoAttribute.generate_key().key_parameters
TRANSFER_TARGET = "sip:desk@127.0.0.1:9"
MKI = (258).to_bytes(4)
LONG_HEADER = f"X-Carrier: {'x' * 4000}\r\n"
TERMINATED = "Event: refer\r\nSubscription-State: terminated;reason=timeout\r\n"


def rewrite_key(template: str) -> dict[str, Any]:
    """Return SRTP handset options that put the key parameter into `template`."""
    return SRTP | {"offer": lambda sdp: re.sub(r"inline:\S+", lambda m: template.format(m[0]), sdp)}


def get_statuses(phone: Softphone) -> list[int]:
    """Return the final status of each INVITE."""
    responses = [m for m in phone.sip.received_messages if m.method == "INVITE"]
    return [
        *{m.get_header("CSeq"): m.status for m in responses if m.status and m.status > 100}.values()
    ]


def count_requests(phone: Softphone, method: str) -> int:
    return sum(m.method == method and not m.status for m in phone.sip.received_messages)


# A scenario is a generator, which yields each condition that it waits for.
type Steps = Iterator[Callable[[], object]]
type Scenario = Callable[[ServerProcess, Softphone], Steps]


def wait_for_frames(phone: Softphone, frame_count: int) -> Callable[[], bool]:
    target_count = len(phone.received_payloads) + frame_count
    return lambda: len(phone.received_payloads) >= target_count


def request_agent(server: ServerProcess, phone: Softphone) -> Steps:
    """Press 0 by RTP. The REFER shows that the server can decrypt it, and can send requests."""
    yield wait_for_frames(phone, 25)
    phone.send_dtmf("0#")
    yield lambda: phone.refer_target


def send_reinvite(has_offer: bool = True) -> Scenario:
    def run_steps(server: ServerProcess, phone: Softphone) -> Steps:
        phone.send_reinvite(has_offer=has_offer)
        yield lambda: len(get_statuses(phone)) == 2
        yield from request_agent(server, phone)

    return run_steps


def send_update(server: ServerProcess, phone: Softphone) -> Steps:
    phone.send_update()
    yield lambda: any(m.method == "UPDATE" for m in phone.sip.received_messages)
    yield from request_agent(server, phone)


def hold_with_null_address(server: ServerProcess, phone: Softphone) -> Steps:
    """Such a peer gets no RTCP either (RFC 3264, 8.4)."""
    handset = phone.config
    phone.config = replace(handset, offer=lambda sdp: sdp.replace("127.0.0.1", "0.0.0.0"))
    phone.send_reinvite()
    yield lambda: len(get_statuses(phone)) == 2
    phone.config = handset
    phone.send_reinvite()
    yield from request_agent(server, phone)


def send_srtp_with_mki(server: ServerProcess, phone: Softphone) -> Steps:
    protect = phone.rtp.protect
    phone.rtp.protect = lambda packet: (data := protect(packet))[:-10] + MKI + data[-10:]
    yield from request_agent(server, phone)


def send_with_wrong_key(server: ServerProcess, phone: Softphone) -> Steps:
    protect, wrong_key = phone.rtp.protect, CryptoAttribute.generate_key()
    session = create_session(wrong_key.suite, wrong_key.parse_keys()[b""], is_outbound=True)
    phone.rtp.protect = session.protect
    yield wait_for_frames(phone, 25)
    phone.rtp.protect = protect
    yield from request_agent(server, phone)


def wait_for_refresh(server: ServerProcess, phone: Softphone) -> Steps:
    """The shortest session interval is 90 s, so the refresh comes after 45 s."""
    while not count_requests(phone, "ACK"):
        phone.send_dtmf("1*")  # The dialogue keeps waiting for an ID.
        yield wait_for_frames(phone, 150)
    yield from request_agent(server, phone)


def move_media(server: ServerProcess, phone: Softphone) -> Steps:
    phone.rtp.socket.close()
    phone.rtp.socket = phone.rtp.send_socket = create_udp_socket()
    phone.rtp.port = phone.rtp.socket.getsockname()[1]
    yield from send_reinvite()(server, phone)


def end_subscription(body: str) -> Scenario:
    def run_steps(server: ServerProcess, phone: Softphone) -> Steps:
        yield from request_agent(server, phone)
        phone.send_notify("180 Ringing", is_last=False)  # The dialogue now waits for over a minute.
        phone.sip.send_request("NOTIFY", body, "text/plain", TERMINATED)
        yield lambda: find_events(server, phone, "transfer_failed")

    return run_steps


def hold_call(direction: str) -> Scenario:
    def run_steps(server: ServerProcess, phone: Softphone) -> Steps:
        handset = phone.config
        with create_udp_socket() as rtcp_socket:
            attribute = f"a=rtcp:{rtcp_socket.getsockname()[1]} IN IP4 127.0.0.1\r\n"
            phone.config = replace(handset, offer=lambda sdp: sdp + attribute)
            phone.send_reinvite(direction)
            yield lambda: select.select([rtcp_socket], [], [], 0)[0]
            assert rtcp_socket.recv(1500)[1] in (200, 201)
        phone.config = handset
        phone.send_reinvite()
        yield from request_agent(server, phone)

    return run_steps


def send_long_reinvite(server: ServerProcess, phone: Softphone) -> Steps:
    phone.config = replace(phone.config, headers=LONG_HEADER)
    yield from send_reinvite()(server, phone)


def create_udp_socket() -> socket.socket:
    udp_socket = socket.socket(type=socket.SOCK_DGRAM)
    udp_socket.bind(("127.0.0.1", 0))
    udp_socket.setblocking(False)
    return udp_socket


REKEYS = SRTP | {"rekeys": True}
SIPS = {"transport": "tls", "scheme": "sips"}
REFRESH = "Supported: timer\r\nSession-Expires: 90;refresher=uas\r\n"
SCENARIOS: dict[str, tuple[dict[str, Any], Scenario]] = {
    "sips": (SIPS, send_reinvite()),
    "sips route": (SIPS | {"headers": "Record-Route: <sips:127.0.0.1:9;lr>\r\n"}, send_reinvite()),
    "key in offer": (REKEYS, send_reinvite()),
    "key in update": (REKEYS, send_update),
    "key in later ack": (REKEYS, send_reinvite(has_offer=False)),
    "key in answer to refresh": (REKEYS | {"headers": REFRESH}, wait_for_refresh),
    "key at new address": (REKEYS, move_media),
    "mki": (rewrite_key("{}|258:4"), send_srtp_with_mki),
    "several keys": (rewrite_key(f"{UNUSED_KEY}|2^20|1:4;{{}}|2^20|258:4"), send_srtp_with_mki),
    "wrong key": (SRTP, send_with_wrong_key),
    "session parameters": (rewrite_key("{}|2^31 WSH=128 -VENDOR=1"), request_agent),
    "notify without body": ({"transfer": None}, end_subscription("")),
    "sendonly": (REKEYS, hold_call("sendonly")),
    "inactive": ({}, hold_call("inactive")),
    "null address": (SRTP, hold_with_null_address),
    "direct notify without body": ({"transfer": None}, end_subscription("")),
    "direct notify with text": ({"transfer": None}, end_subscription("Done")),
    "direct long reinvite": ({}, send_long_reinvite),
}


def dial_server(server: ServerProcess, **options: Any) -> Softphone:
    host, port = server.address
    return Softphone(
        (host, port + (options.get("transport") == "tls")), None, UserAgentConfig(**options)
    )


@pytest.fixture(scope="module")
def proxied(
    tmp_path_factory: pytest.TempPathFactory, kamailio: Path, certificate: tuple[str, str]
) -> Iterator[ServerProcess]:
    tls = {"tls_certificate": certificate[0], "tls_key": certificate[1]}
    with ServerProcess(
        tmp_path_factory.mktemp("edge"), lines=16, on_unsure=TRANSFER_TARGET, **tls
    ) as server:
        yield server


@pytest.fixture(scope="module")
def direct(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ServerProcess]:
    with ServerProcess(tmp_path_factory.mktemp("direct"), on_unsure=TRANSFER_TARGET) as server:
        yield server


def run_scenario(server: ServerProcess, phone: Softphone, scenario: Scenario) -> Steps:
    yield lambda: phone.status
    yield from scenario(server, phone)
    yield lambda: phone.was_ended_by_server or find_events(server, phone, "transfer_failed")


@pytest.fixture(scope="module")
def calls(
    proxied: ServerProcess, direct: ServerProcess
) -> dict[str, tuple[ServerProcess, Softphone, bool]]:
    """Run every scenario concurrently. Return each server and phone, and whether it completed."""
    started, pending = {}, {}
    for name, (options, scenario) in SCENARIOS.items():
        server = direct if name.startswith("direct") else proxied
        started[name] = server, dial_server(server, **options)
        steps = run_scenario(*started[name], scenario)
        pending[name] = steps, next(steps)

    def advance_scenarios() -> bool:
        for name, (steps, condition) in [*pending.items()]:
            if condition():
                del pending[name]
                if next_condition := next(steps, None):
                    pending[name] = steps, next_condition
        return not pending

    run_phones([phone for _, phone in started.values()], 100, advance_scenarios)
    return {name: (*call, name not in pending) for name, call in started.items()}


@pytest.mark.parametrize("name", SCENARIOS)
def test_caller_is_heard_and_transferred(
    calls: dict[str, tuple[ServerProcess, Softphone, bool]], name: str
) -> None:
    server, phone, is_complete = calls[name]
    events = [e["event"] for e in server.events if e.get("sip_call_id") == phone.sip.call_id]
    assert is_complete, (get_statuses(phone), events)
    assert find_events(server, phone, "decision", reason="asked_for_person"), events
    assert set(get_statuses(phone)) == ({200, 513} if "long" in name else {200})


def test_srtp_authentication_failure_is_logged_once(
    calls: dict[str, tuple[ServerProcess, Softphone, bool]],
) -> None:
    assert len(find_events(*calls["wrong key"][:2], "srtp_authentication_failed")) == 1
    assert not find_events(*calls["session parameters"][:2], "srtp_authentication_failed")


def test_local_key_changes_only_for_a_new_media_address(
    calls: dict[str, tuple[ServerProcess, Softphone, bool]],
) -> None:
    for name, expected_count in (("key in offer", 1), ("key at new address", 2)):
        keys = {CryptoAttribute.from_sdp(m.body) for m in calls[name][1].sip.received_messages} - {
            None
        }
        assert len(keys) == expected_count


@pytest.mark.parametrize(
    "parameter", ["UNENCRYPTED_SRTP", "UNENCRYPTED_SRTCP", "UNAUTHENTICATED_SRTP", "KDR=1", "X=1"]
)
def test_refused_session_parameter_is_named(proxied: ServerProcess, parameter: str) -> None:
    phone = dial_server(proxied, **rewrite_key(f"{{}} {parameter}"))
    assert run_phones([phone], 10) and phone.status == 488
    hint = proxied.wait_for_event("call_refused", sip_call_id=phone.sip.call_id)["hint"]
    assert ("unknown session parameter" if parameter == "X=1" else parameter.split("=")[0]) in hint


@pytest.mark.parametrize("header_bytes", [3550, 4000, 20000])
def test_truncated_invite_gets_513(direct: ServerProcess, header_bytes: int) -> None:
    phone = dial_server(direct, headers=f"X-Carrier: {'x' * header_bytes}\r\n")
    assert run_phones([phone], 10) and phone.status == 513
    assert direct.wait_for_event("call_refused", sip_call_id=phone.sip.call_id)["status"] == 513


def build_packet(index: int) -> bytes:
    return struct.pack("!BBHII", 0x80, 8, index % 2**16, index, 7) + b"voice"


def create_sender(crypto: CryptoAttribute, first_index: int = 0) -> Callable[[int], bytes]:
    """Return a function that protects the packet with an index from `first_index` on."""
    session = create_session(crypto.suite, crypto.parse_keys()[b""], is_outbound=True)
    for index in range(0, first_index, 10_000):
        session.protect(build_packet(index))
    return lambda index: session.protect(build_packet(index))


@pytest.mark.parametrize("keeps_rollover_counter", [True, False])
def test_rekey_loses_no_packet_and_admits_no_replay(keeps_rollover_counter: bool) -> None:
    local, old_key, new_key = (CryptoAttribute.generate_key() for _ in range(3))
    context, protect_old = SrtpContext(), create_sender(old_key)
    protect_new = create_sender(new_key, 150_000 * keeps_rollover_counter)

    def assert_accepted(protect: Callable[[int], bytes], index: int) -> None:
        data = protect(index)
        assert context.unprotect_rtp(data) == build_packet(index)
        assert context.unprotect_rtp(data) == b""

    for index in range(0, 150_001, 10_000):
        context.update_keys(local, old_key)
        assert_accepted(protect_old, index)
    context.update_keys(local, new_key)
    assert_accepted(protect_new, 150_002)
    assert_accepted(protect_old, 150_001)
    for index in range(OLD_KEY_PACKET_COUNT):
        assert_accepted(protect_new, 150_003 + index)
    assert context.authentication_failure_count == 0
    assert context.unprotect_rtp(protect_old(150_500)) == b""
    assert context.authentication_failure_count == 1
