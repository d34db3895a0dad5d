"""DTMF, ordering and source selection of RTP packets, without SIP or real time."""

import random
import socket
import struct

import numpy as np
import pytest

from agent.audio.pcm import from_pcm, to_pcm
from agent.ipc.messages import DTMF_DIGITS, CryptoAttribute, NegotiatedMedia
from agent.ipc.sockets import bind_rtp_ports
from agent.media.channel import DtmfDeduplicator
from agent.rtp import packet
from agent.rtp.codecs import G722, PCMA, PCMU, create_codec
from agent.rtp.dtmf import TelephoneEventDecoder
from agent.rtp.jitter_buffer import JitterBuffer
from agent.rtp.packet import Packet
from agent.rtp.session import RtpSession, SourceLatch
from agent.rtp.srtp import SrtpContext
from agent.sip.messages import parse_info_digit

SPEAKER_ID = "1100223#"
# A packet's timestamp, from the event's start, the packet's index and the count of updates.
TIMESTAMPS = {
    "steady": lambda start, step, update_count: start,
    "rising": lambda start, step, update_count: start + 160 * step,
    "frozen": lambda start, step, update_count: 0,
    "the end has its own": lambda start, step, update_count: (
        start + 160 * (update_count + 1) * (step >= update_count)
    ),
}


def generate_events(
    digits,
    update_count=2,
    scheme="steady",
    has_marker=lambda step: step == 0,
    is_end_only=False,
    first_sequence=65500,
):
    for digit_index, digit in enumerate(digits):
        for step in range(update_count * is_end_only, update_count + 3):
            index, start = (
                digit_index * (update_count + 3) + step,
                2**32 - 3000 + 160 * digit_index * (update_count + 3),
            )
            body = struct.pack(
                "!BBH",
                DTMF_DIGITS.index(digit),
                0x80 * (step >= update_count),
                160 * min(step + 1, update_count + 1),
            )
            timestamp = TIMESTAMPS[scheme](start, step, update_count) % 2**32
            yield (
                0.02 * index,
                Packet(101, has_marker(step), (first_sequence + index) % 65536, timestamp, 7, body),
            )


def decode_digits(timed_packets, loss=0.0, jitter=0.0, seed=0):
    rng, decoder, digits = random.Random(seed), TelephoneEventDecoder(), ""
    for arrived_at, rtp_packet in sorted(
        (arrived_at + jitter * rng.random(), p)
        for arrived_at, p in timed_packets
        if rng.random() >= loss
    ):
        decoder.add_packet(rtp_packet, arrived_at)
        digits += decoder.pop_digits(arrived_at)
    return digits + decoder.pop_digits(1e9)


@pytest.mark.parametrize("update_count", [2, 8])
@pytest.mark.parametrize("scheme", TIMESTAMPS)
def test_dtmf_is_decoded_for_any_timestamp_scheme(scheme, update_count):
    assert decode_digits(generate_events(SPEAKER_ID, update_count, scheme)) == SPEAKER_ID
    assert (
        decode_digits(generate_events(SPEAKER_ID, update_count, scheme, has_marker=lambda _: False))
        == SPEAKER_ID
    )
    assert (
        decode_digits(generate_events(SPEAKER_ID, update_count, scheme, has_marker=lambda _: True))
        == SPEAKER_ID
    )
    assert decode_digits([*generate_events(SPEAKER_ID, update_count, scheme)] * 2) == SPEAKER_ID


def test_dtmf_is_decoded_from_end_packets_alone():
    assert decode_digits(generate_events(SPEAKER_ID, is_end_only=True)) == SPEAKER_ID


@pytest.mark.parametrize(
    ("scheme", "max_error_count"), [("steady", 0), ("rising", 3), ("frozen", 3)]
)
def test_short_dtmf_survives_loss_and_jitter(scheme, max_error_count):
    errors = [
        decode_digits(generate_events(SPEAKER_ID, 2, scheme), 0.02, 0.06, seed) != SPEAKER_ID
        for seed in range(1000)
    ]
    assert sum(errors) <= max_error_count


@pytest.mark.parametrize(
    ("content_type", "body", "digit"),
    [
        ("dtmf-relay", "Signal=11\r\nDuration=160\r\n", "#"),
        ("dtmf-relay", "signal = 10\n", "*"),
        ("DTMF-Relay", "Duration=250\r\nSignal= #", "#"),
        ("dtmf-relay", "Signal=1\r\n", "1"),
        ("dtmf-relay", "Signal=16\r\n", None),
        ("dtmf-relay", "Signal=A\r\n", None),
        ("dtmf", "11\r\n", "#"),
        ("dtmf", "5", "5"),
        ("vnd.nortelnetworks.digits", "p=Digit-Collection\r\ny=Digits\r\nd=7\r\n", "7"),
        ("media_control+xml", "Signal=1", None),
    ],
)
def test_info_digit_formats(content_type, body, digit):
    assert (
        parse_info_digit(
            f"INFO sip:x SIP/2.0\r\nContent-Type: application/{content_type}\r\n\r\n{body}"
        )
        == digit
    )


def test_duplicate_dtmf_across_transports_counts_once():
    deduplicator, arrivals = (
        DtmfDeduplicator(),
        [*zip("110", ["info"] * 3, strict=True), *zip("1105", ["rtp"] * 4, strict=True)],
    )
    assert (
        "".join(digit for digit, transport in arrivals if deduplicator.is_new(digit, transport, 0))
        == "1105"
    )
    assert deduplicator.is_new("5", "info", 10)


def run_jitter_buffer(arrivals, tick_count):
    """`arrivals` are by tick. Each packet's samples all equal its one repeated byte."""
    frames = []
    jitter_buffer = JitterBuffer(
        lambda p: np.frombuffer(p.payload, np.uint8).astype("<i2").tobytes(), frames.append
    )
    for tick in range(tick_count):
        jitter_buffer.start_frames(1)
        for rtp_packet in arrivals.get(tick, ()):
            jitter_buffer.add_packet(rtp_packet)
        jitter_buffer.end_frames()
    return [frame[0] for frame in frames]


def build_audio(frame_index, size=160, ssrc=1, sequence=None):
    sequence = frame_index if sequence is None else sequence
    return Packet(
        8, False, (65530 + sequence) % 65536, size * frame_index, ssrc, bytes([frame_index]) * size
    )


def test_audio_is_reordered_and_loss_leaves_a_gap():
    order = [1, 3, 2, 2, 4, 6, 7, 8, 9, 10, 11, 12, 5]
    assert run_jitter_buffer({n: [build_audio(k)] for n, k in enumerate(order)}, 13) == [
        1,
        2,
        3,
        4,
        0,
        *range(6, 13),
    ]


def test_burst_after_a_stall_loses_nothing():
    received = run_jitter_buffer(
        {0: [build_audio(1)], 20: [build_audio(n) for n in range(2, 22)]}, 21
    )
    assert [frame for frame in received if frame] == [*range(1, 22)]


def test_timing_survives_packet_size_gaps_and_ssrc_change():
    assert run_jitter_buffer({3 * n: [build_audio(n + 1, 480)] for n in range(3)}, 9) == [
        1,
        1,
        1,
        2,
        2,
        2,
        3,
        3,
        3,
    ]
    assert run_jitter_buffer({0: [build_audio(1)], 30: [build_audio(31, sequence=2)]}, 31) == [
        1,
        *[0] * 29,
        31,
    ]
    assert run_jitter_buffer({0: [build_audio(100)], 1: [build_audio(7, ssrc=2)]}, 2) == [100, 7]


def test_source_moves_only_after_the_old_port_is_silent():
    latch, old, new = SourceLatch(lambda host: False), ("10.0.0.1", 4000), ("10.0.0.1", 4010)
    latch.set_sdp_address(old, 0)
    assert latch.admit_packet(old, build_audio(1), 2)
    for n in range(2, 10):
        assert latch.admit_packet(old, build_audio(n), 2 + n / 50)
        assert not latch.admit_packet(new, build_audio(n), 2 + n / 50)
    assert not any(latch.admit_packet(new, build_audio(n, ssrc=9), 3 + n) for n in range(9))
    assert not any(latch.admit_packet(("10.0.0.2", 4000), build_audio(n), 3 + n) for n in range(9))
    assert latch.admit_packet(old, build_audio(10), 20)
    moved = [p for n in (11, 12, 13) for p in latch.admit_packet(new, build_audio(n), 20 + n / 50)]
    assert (moved, latch.source) == ([build_audio(11), build_audio(12), build_audio(13)], new)


def test_parser_handles_extensions_padding_and_garbage():
    extended_packet = (
        bytes([0xB1, 8]) + bytes(14) + bytes([0, 0, 0, 1]) + bytes(4) + b"voice" + bytes([0, 2])
    )
    assert packet.parse_rtp(extended_packet).payload == b"voice"
    assert packet.parse_rtp(packet.build_sender_report(1, 2, 3, 4)) is packet.parse_rtp(b"") is None
    rng = random.Random(0)
    for size in range(2000):
        match = packet.parse_rtp(b"\xbf" + rng.randbytes(size % 90))
        assert match is None or len(match.payload) < 90


@pytest.mark.parametrize("payload_type", [PCMA, PCMU, G722])
def test_tone_round_trips_through_each_codec(payload_type):
    tone, codec = (
        (0.3 * np.sin(np.arange(1600) * 0.6)).astype(np.float32),
        create_codec(payload_type),
    )
    payloads = [codec.encode_pcm(to_pcm(frame)) for frame in tone.reshape(-1, 160)]
    assert {len(payload) for payload in payloads} == {160}
    decoded = from_pcm(b"".join(map(codec.decode_payload, payloads)))[400:]
    assert np.abs(np.fft.rfft(decoded)).argmax() == round(0.6 * len(decoded) / 2 / np.pi)
    assert decoded.std() == pytest.approx(tone.std(), rel=0.05)


def test_srtp_rejects_forged_and_replayed_packets():
    crypto, plain = CryptoAttribute.generate_key(), packet.build_rtp(8, 1, 160, 7, b"voice" * 32)
    context = SrtpContext()
    context.update_keys(crypto, CryptoAttribute.from_sdp(crypto.to_sdp()))
    protected, unprotect = context.protect_rtp(plain), context.unprotect_rtp
    assert b"voice" not in protected
    assert [
        unprotect(data) for data in (plain, protected[:-1] + b"x", b"", protected, protected)
    ] == [
        b"",
        b"",
        b"",
        plain,
        b"",
    ]


def test_session_sends_rtcp_and_drops_excess_audio():
    local_sockets, remote_sockets = (bind_rtp_ports("127.0.0.1", (19000, 19099)) for _ in range(2))
    session, peer = (
        RtpSession(local_sockets, lambda _: False),
        RtpSession(remote_sockets, lambda _: False),
    )
    session.update_media(
        NegotiatedMedia(*remote_sockets[0].getsockname(), "PCMA", PCMA, can_send=True), 0
    )
    received = 0
    with socket.socket(type=socket.SOCK_DGRAM) as flood:
        for tick in range(250):
            for n in range(10 * tick, 10 * tick + 10):
                flood.sendto(
                    packet.build_rtp(8, n, 160 * n, 1, bytes(160)), local_sockets[0].getsockname()
                )
            session.send_frames(1)
            session.receive_frames((tick + 1) / 50, 1)
            received += np.count_nonzero(session.rx_buffer.drain_samples()) // 160
    assert 200 < received < 450
    assert remote_sockets[1].recv(100)[1] == 200
    session.close()
    peer.close()


def test_dtmf_flood_is_rate_limited():
    flooded, fast_dialler = DtmfDeduplicator(), DtmfDeduplicator()
    assert sum(flooded.is_new("1", "rtp", n / 1500) for n in range(6000)) == 160
    assert all(fast_dialler.is_new("1", "rtp", n / 25) for n in range(500))


def test_sdp_address_outranks_a_latched_source_and_an_unchanged_sdp_opens_nothing():
    latch, gateway, other = SourceLatch(lambda host: True), ("10.0.0.1", 4000), ("10.0.0.2", 4000)
    latch.set_sdp_address(("10.0.0.9", 4000), 0)
    assert latch.admit_packet(gateway, build_audio(1), 0)
    latch.set_sdp_address(("10.0.0.9", 4000), 1)
    assert not any(latch.admit_packet(other, build_audio(n, ssrc=9), 1 + n) for n in range(9))
    assert latch.ignored_sender == other
    assert latch.admit_packet(("10.0.0.9", 4002), build_audio(2), 10)
    assert not latch.admit_packet(gateway, build_audio(3), 10)


@pytest.mark.parametrize("offset", [-10, -150, -5000])
def test_sequence_restart_loses_no_audio(offset):
    arrivals = {n: [build_audio(n + 1, sequence=n + offset * (n >= 20))] for n in range(40)}
    assert [frame for frame in run_jitter_buffer(arrivals, 40) if frame] == [*range(1, 41)]


def test_packed_events_count_once_across_updates():
    def build_packet(sequence, timestamp, *blocks):
        payload = b"".join(struct.pack("!BBH", *block) for block in blocks)
        return sequence / 50, Packet(101, False, sequence, timestamp, 7, payload)

    packets = [
        build_packet(0, 0, (1, 10, 160)),
        build_packet(1, 0, (1, 0x8A, 160), (1, 10, 160)),
        build_packet(2, 0, (1, 0x8A, 160), (1, 0x8A, 320), (5, 10, 160)),
        build_packet(3, 480, (5, 0x8A, 320), (0, 0, 0)),
    ]
    assert decode_digits(packets) == "115"
