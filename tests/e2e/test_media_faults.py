"""RTP, RTCP and DTMF as faulty equipment sends them, over real SIP. The calls run concurrently."""

import itertools
import re
import socket
import struct
import time

import pytest

from agent.rtp import packet
from testbed.rtp_endpoint import PCMA, NetworkImpairments, RtpEndpoint
from testbed.server_process import ServerProcess
from testbed.softphone import run_phones
from tests.support import find_child, find_events, kill_process, start_call

GATEWAY_HOST, OTHER_MEDIA_HOST = "127.0.0.5", "127.0.0.6"


def build_offer_rewriter(rtp, host):
    def rewrite_offer(sdp):
        sdp = sdp.replace("c=IN IP4 127.0.0.1", f"c=IN IP4 {host}")
        return re.sub(r"m=audio \d+", f"m=audio {rtp.port}", sdp)

    return rewrite_offer


def wait_for_greeting(server, phone):
    while not find_events(server, phone, "asking_id"):
        yield


def yield_for(duration_s, *senders):
    deadline = time.monotonic() + duration_s
    while time.monotonic() < deadline:
        for sender in senders:
            sender.send_frame(time.monotonic())
        yield


def send_raw_packet(phone, payload_type, sequence, payload):
    data = packet.build_rtp(payload_type, sequence, 8000, 7, payload)
    phone.rtp.socket.sendto(data, phone.rtp.peer)


# Each scenario yields its phone, and then once a tick. The caller keys 1224 and nothing else.


def send_stray_packet_before_the_gateway(server):
    gateway = RtpEndpoint(GATEWAY_HOST, PCMA, NetworkImpairments())
    phone = start_call(
        server,
        wire=NetworkImpairments(is_blocked=True),
        offer=build_offer_rewriter(gateway, GATEWAY_HOST),
    )
    yield phone
    yield from wait_for_greeting(server, phone)
    send_raw_packet(phone, PCMA, 1, bytes(160))
    yield from yield_for(0.5)
    gateway.peer, phone.rtp = phone.rtp.peer, gateway
    phone.send_dtmf("1224#")


def move_media_while_the_old_host_keeps_sending(server):
    gateway, rewriters = RtpEndpoint(GATEWAY_HOST, PCMA, NetworkImpairments()), [str]
    yield (phone := start_call(server, offer=lambda sdp: rewriters[-1](sdp)))
    yield from wait_for_greeting(server, phone)
    rewriters.append(build_offer_rewriter(gateway, GATEWAY_HOST))
    phone.send_reinvite()
    yield from yield_for(1.3)
    gateway.peer, phone.rtp = phone.rtp.peer, gateway
    phone.send_dtmf("1224#")


def send_from_another_host_after_an_unchanged_reinvite(server):
    yield (phone := start_call(server))
    yield from wait_for_greeting(server, phone)
    yield from yield_for(0.3)
    phone.rtp.impairments = NetworkImpairments(is_blocked=True)
    phone.send_reinvite()
    yield from yield_for(0.5)
    intruder = RtpEndpoint(OTHER_MEDIA_HOST, PCMA, NetworkImpairments())
    intruder.peer = phone.rtp.peer
    intruder.queue_dtmf("0#")
    yield from yield_for(0.8, intruder)
    phone.rtp.impairments = NetworkImpairments()
    phone.send_dtmf("1224#")


def send_keep_alives(server):
    yield (phone := start_call(server))
    yield from wait_for_greeting(server, phone)
    phone.send_dtmf("12")
    for sequence, payload_type in enumerate((120, 126)):
        yield from yield_for(0.4)
        send_raw_packet(phone, payload_type, sequence, bytes(4))
    yield from yield_for(0.4)
    phone.send_dtmf("24#")


def send_several_events_in_one_packet(server):
    yield (phone := start_call(server))
    yield from wait_for_greeting(server, phone)
    payload = b"".join(struct.pack("!BBH", code, 0x8A, 400) for code in (1, 2, 2, 4, 11))
    for sequence in range(3):
        send_raw_packet(phone, phone.rtp.dtmf_payload_type, sequence, payload)


def restart_the_sequence_150_packets_back(server):
    yield (phone := start_call(server, keys="tones"))
    yield from wait_for_greeting(server, phone)
    yield from yield_for(0.5)
    phone.rtp._sequence = itertools.count(next(phone.rtp._sequence) - 150)
    phone.send_dtmf("1224#")


SCENARIOS = [
    send_stray_packet_before_the_gateway,
    move_media_while_the_old_host_keeps_sending,
    send_from_another_host_after_an_unchanged_reinvite,
    send_keep_alives,
    send_several_events_in_one_packet,
    restart_the_sequence_150_packets_back,
]


@pytest.fixture(scope="module")
def server(tmp_path_factory, kamailio):
    data_directory = tmp_path_factory.mktemp("media")
    with ServerProcess(data_directory, lines=8, media_networks=OTHER_MEDIA_HOST) as server:
        yield server


@pytest.fixture(scope="module")
def phones(server):
    generators = [scenario(server) for scenario in SCENARIOS]
    phones = [next(generator) for generator in generators]

    def advance_scenarios():
        for generator in generators:
            next(generator, None)
        return all(find_events(server, phone, "verifying") for phone in phones)

    run_phones(phones, 15, advance_scenarios)
    return dict(zip(SCENARIOS, phones, strict=True))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_keyed_id_arrives_intact(server, phones, scenario):
    claims = find_events(server, phones[scenario], "verifying")
    assert [claim["speaker"] for claim in claims] == ["***4"]
    assert len(find_events(server, phones[scenario], "asking_id")) == 1


def test_ignored_sender_is_logged(server):
    """The SDP's host sends nothing, so the kernel's host filter is off."""
    phone = start_call(server, wire=NetworkImpairments(is_blocked=True))
    assert run_phones([phone], 10, lambda: find_events(server, phone, "asking_id"))
    gateway = RtpEndpoint(GATEWAY_HOST, PCMA, NetworkImpairments())
    with gateway.socket:
        gateway.peer = phone.rtp.peer
        gateway.send_frame(time.monotonic())
    event = server.wait_for_event("rtp_ignored", sip_call_id=phone.sip.call_id)
    assert "media_networks" in event["hint"]
    phone.hang_up()
    run_phones([phone], 5)


def test_rtcp_goes_to_the_rtcp_attribute_during_hold(server):
    with socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as rtcp:
        rtcp.bind(("127.0.0.1", 0))
        phone = start_call(server, offer=lambda sdp: f"{sdp}a=rtcp:{rtcp.getsockname()[1]}\r\n")
        assert run_phones([phone], 10, lambda: find_events(server, phone, "asking_id"))
        phone.send_reinvite("sendonly")
        packet_types = []

        def has_receiver_report():
            try:
                packet_types.append(rtcp.recv(100)[1])
            except BlockingIOError:
                return False
            return packet_types[-1] == 201  # Sent only after a whole interval without RTP.

        assert run_phones([phone], 20, has_receiver_report), packet_types


@pytest.mark.parametrize("lines", [4, 8])
def test_calls_get_503_while_the_dialogue_server_cannot_start(tmp_path, kamailio, lines):
    with ServerProcess(tmp_path, lines=lines) as server:
        (key_path := tmp_path / "pehchan.key").rename(tmp_path / "moved.key")
        kill_process(find_child(server, "dialogues"))
        server.wait_for_event("process_died", count=2, process="dialogues")
        refused = start_call(server)
        assert run_phones([refused], 5, lambda: refused.status) and refused.status == 503
        assert "dialogue server" in server.wait_for_event("call_refused")["hint"]

        (tmp_path / "moved.key").rename(key_path)
        phones = [refused]

        def redial_until_answered():
            if phones[-1].status == 503:
                time.sleep(0.2)
                phones.append(start_call(server))
            return find_events(server, phones[-1], "asking_id")

        assert run_phones(phones, 30, redial_until_answered)
