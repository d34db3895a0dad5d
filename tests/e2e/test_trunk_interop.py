"""Non-conforming carrier equipment, directly to a worker and through Kamailio."""

import re
import socket
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest

from testbed.rtp_endpoint import G722, PCMU, NetworkImpairments
from testbed.server_process import ServerProcess
from testbed.softphone import run_phones
from tests.support import (
    enrol_speaker,
    find_events,
    finish_calls,
    get_verdict,
    list_missed_words,
    load_audio,
    run_until,
    start_call,
)

TARGET_VOICE, TRUNK = load_audio("man", 6), "127.0.0.2"
EVENT_CODES = {"#": 11, "*": 10}
HISTORY = "".join(
    f'History-Info: "Desk, {n}" <sip:+9221111{n:04}@ims.mnc001.mcc410.3gppnetwork.org;user=phone'
    f"?Reason=SIP%3Bcause%3D302>;index=1.{n}\r\n"
    for n in range(40)
)
PROXIES = [f"proxy{n}.ims.mnc001.mcc410.3gppnetwork.invalid;x={'y' * 80}" for n in range(12)]
PROXY_HEADERS = "".join(
    f"Via: SIP/2.0/UDP {p};branch=z9hG4bK{n}\r\nRecord-Route: <sip:{p};lr>\r\n"
    for n, p in enumerate(PROXIES)
)
COMMON_CASES = {
    "keys by rtp and info": {"keys": "rtp and info"},
    "keys by number": {
        "keys": "info",
        "info": lambda key: (f"Signal={EVENT_CODES.get(key, key)}\r\n", "application/dtmf-relay"),
    },
    "bare keys": {"keys": "info", "info": lambda key: (key, "application/dtmf")},
    "keys on the answer's type": {"late_offer": True, "keeps_events_type": True},
    "rising timestamps": {
        "wire": NetworkImpairments(has_rising_dtmf_timestamp=True, dtmf_frames=5)
    },
    "short keys on a bad line": {"wire": NetworkImpairments(loss_rate=0.02, jitter_s=0.06)},
    "another codec than it chose": {
        "late_offer": True,
        "codec": PCMU,
        "offer": lambda sdp: sdp.replace("AVP 0", "AVP 8 0"),
    },
    "g722": {"codec": G722},
    "sip-i": {"isup": True},
    "listens on its via": {"listens_on_via": True},
    "sends from another port": {},
    "moves to another port": {},
}
PROXY_CASES = {
    "long headers": {"headers": f"X-Carrier: {'x' * 6000}\r\n{HISTORY}{PROXY_HEADERS}"},
    "a name for its address": {
        "offer": lambda sdp: sdp.replace("c=IN IP4 127.0.0.1", "c=IN IP4 sbc.invalid")
    },
    "srtp": {"transport": "tls", "srtp": True},
}
SCENARIOS = [(topology, case) for topology in ("direct", "edge") for case in COMMON_CASES]
SCENARIOS += [("edge", case) for case in PROXY_CASES]


def get_tls_endpoint(server):
    return SimpleNamespace(address=(server.address[0], server.address[1] + 1))


def bind_udp_socket():
    udp_socket = socket.socket(type=socket.SOCK_DGRAM)
    udp_socket.bind(("127.0.0.1", 0))
    udp_socket.setblocking(False)
    return udp_socket


@pytest.fixture(scope="module")
def proxied(tmp_path_factory, kamailio, certificate):
    tls = {"tls_certificate": certificate[0], "tls_key": certificate[1]}
    settings = {"lines": 16, "trunks": TRUNK, "on_accept": "sip:desk@127.0.0.1:9", **tls}
    with ServerProcess(tmp_path_factory.mktemp("edge"), **settings) as server:
        yield server


@pytest.fixture(scope="module")
def direct_servers(tmp_path_factory):
    servers = [
        ServerProcess(tmp_path_factory.mktemp("direct"), on_accept="sip:desk@127.0.0.1:9")
        for _ in range(3)
    ]
    yield [server.start() for server in servers]
    for server in servers:
        server.stop()


@pytest.fixture(scope="module")
def calls(proxied, direct_servers):
    """All at once, since calls take real time."""
    servers = [
        direct_servers[n // 4] if topology == "direct" else proxied
        for n, (topology, _) in enumerate(SCENARIOS)
    ]
    for n, server in enumerate(servers):
        enrol_speaker(server.repository, f"1100{n:02}")
    calls_by_case = {}
    for n, ((topology, case), server) in enumerate(zip(SCENARIOS, servers, strict=True)):
        handset = (COMMON_CASES | PROXY_CASES)[case]
        phone = start_call(
            get_tls_endpoint(server) if case == "srtp" else server,
            f"1100{n:02}",
            TARGET_VOICE,
            **handset,
        )
        if case == "sends from another port":
            phone.rtp.send_socket = bind_udp_socket()
        calls_by_case[topology, case] = server, phone
    phones = [phone for _, phone in calls_by_case.values()]
    moving_endpoints = [
        calls_by_case[topology, "moves to another port"][1].rtp for topology in ("direct", "edge")
    ]

    def move_in_mid_word():
        for rtp in [rtp for rtp in moving_endpoints if 0 < len(rtp.speech_frames) < 20]:
            rtp.socket = rtp.send_socket = bind_udp_socket()
            moving_endpoints.remove(rtp)
        return all(phone.is_finished for phone in phones)

    run_phones(phones, 60, move_in_mid_word)
    return calls_by_case


@pytest.mark.parametrize(("topology", "case"), SCENARIOS)
def test_target_is_accepted_in_the_first_attempt(calls, topology, case):
    server, phone = calls[topology, case]
    assert get_verdict(server, phone) == ("accept", "voice_match")
    assert len(find_events(server, phone, "asking_id")) == 1
    assert not list_missed_words(server, phone)
    assert {m.status for m in phone.sip.received_messages if m.status} <= {100, 200}


def test_long_proxy_chain_gets_its_vias_and_routes(calls):
    answer = next(
        m for m in calls["edge", "long headers"][1].sip.received_messages if m.status == 200
    )
    for header in ("Via", "Record-Route"):
        assert re.findall(r"proxy(\d+)", ",".join(answer.get_headers(header))) == [
            *map(str, range(12))
        ]


def test_long_history_info_preserves_the_forwarding_check(proxied):
    enrol_speaker(proxied.repository, "2001", phones=["03001234567"])
    asserted = f"{HISTORY}P-Asserted-Identity: <tel:+923001234567>\r\n"
    forwarded = f"{asserted}History-Info: <sip:03001234567@x?Reason=y>;index=2\r\n"
    phones = [start_call(proxied, host=TRUNK, headers=headers) for headers in (asserted, forwarded)]
    for phone in phones:
        run_until(proxied, phones, phone, "call_started")
        phone.hang_up()
    assert [find_events(proxied, p, "call_started")[0]["source"][-4:] for p in phones] == [
        "4567",
        ".0.2",
    ]


def test_srtp_is_negotiated_and_can_be_required(calls, tmp_path, certificate):
    answer = next(m for m in calls["edge", "srtp"][1].sip.received_messages if m.status == 200)
    assert re.search(r"m=audio \d+ RTP/SAVP 8 ", answer.body)
    tls = {"tls_certificate": certificate[0], "tls_key": certificate[1]}
    with ServerProcess(tmp_path, require_srtp=True, **tls) as server:
        tls_server, corrupt_key = (
            get_tls_endpoint(server),
            lambda sdp: sdp.replace("inline:", "inline:AAAA"),
        )
        refused = [
            start_call(server, srtp=True),
            start_call(server, late_offer=True),
            start_call(tls_server, transport="tls"),
            start_call(tls_server, transport="tls", srtp=True, offer=corrupt_key),
        ]
        late_call = start_call(
            tls_server, "1234", TARGET_VOICE, transport="tls", srtp=True, late_offer=True
        )
        run_until(server, [late_call, *refused], late_call, "verifying", speaker="***4")
        assert [phone.status for phone in refused] == [488] * 4
        assert all("SRTP" in e["hint"].upper() for e in server.find_events("call_refused"))


def test_transfer_survives_ringing_long_notify_early_bye_and_reconnect(proxied, direct_servers):
    udp_cases = [
        (server, case)
        for server in (proxied, direct_servers[0])
        for case in ("rings", "wordy", "abrupt")
    ]
    cases, phones = [*udp_cases, (proxied, "reconnects"), (proxied, "is called back")], {}
    for n, (server, _) in enumerate(cases):
        enrol_speaker(server.repository, f"300{n}")
    for n, (server, case) in enumerate(cases):
        options = {"transfer": None} if case in ("rings", "abrupt") else {}
        if case == "wordy":
            options = {"transfer": f"200 OK\r\nContact: <sip:{'x' * 600}@desk>"}
        if (server, case) not in udp_cases:
            options = {"transport": "tcp", "host": TRUNK if case == "reconnects" else "127.0.0.1"}
        phones[server, case] = start_call(server, f"300{n}", TARGET_VOICE, stays=True, **options)
    reconnecting, listening = phones[proxied, "reconnects"], phones[proxied, "is called back"]
    run_until(proxied, [*phones.values()], reconnecting, "listening")
    reconnecting.sip.socket.close()
    reconnecting.sip.open_connection()
    reconnecting.sip.send(
        f"OPTIONS sip:x SIP/2.0\r\nVia: SIP/2.0/TCP {TRUNK};branch=z9hG4bKk\r\n"
        "From: <sip:a@b>;tag=1\r\nTo: <sip:a@b>\r\nCall-ID: k\r\n"
        "CSeq: 1 OPTIONS\r\nContent-Length: 0\r\n\r\n"
    )
    local_address = listening.sip.socket.getsockname()
    listening.sip.socket.setsockopt(
        socket.SOL_SOCKET, socket.SO_LINGER, bytes([1, 0, 0, 0, 0, 0, 0, 0])
    )
    listening.sip.socket.close()
    listener, listening.sip.socket = socket.create_server(local_address), bind_udp_socket()
    listener.setblocking(False)
    ringing_since = {}

    def simulate_pbx():
        for (_, case), phone in phones.items():
            if case == "abrupt" and phone.refer_target and not phone.has_ended:
                phone.send_notify("200 OK")
                phone.hang_up()
            elif case == "rings" and phone.refer_target and phone not in ringing_since:
                phone.send_notify("180 Ringing", is_last=False)
                ringing_since[phone] = time.monotonic()
            elif time.monotonic() - ringing_since.get(phone, 1e12) > 25:
                phone.send_notify("200 OK")
                ringing_since[phone] = 1e12
        with suppress(BlockingIOError):
            listening.sip.socket = listener.accept()[0]
            listening.sip.socket.setblocking(False)
        return all(phone.is_finished for phone in phones.values())

    assert run_phones([*phones.values()], 70, simulate_pbx), [
        case for (_, case), p in phones.items() if not p.is_finished
    ]
    for (server, case), phone in phones.items():
        server.wait_for_event("call_ended", sip_call_id=phone.sip.call_id)
        assert find_events(server, phone, "transferred") and not find_events(
            server, phone, "transfer_failed"
        ), case


def test_direct_worker_logs_the_rejection_cause(direct_servers):
    server = direct_servers[1]
    invalid_call = start_call(server, headers="Require: teleport\r\n")
    finish_calls(invalid_call)
    assert (
        "teleport"
        in server.wait_for_event("call_refused", status=420, sip_call_id=invalid_call.sip.call_id)[
            "hint"
        ]
    )
