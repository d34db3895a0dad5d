"""RTP packets and outgoing RTCP reports (RFC 3550)."""

import struct
import time
from typing import NamedTuple

_HEADER_FORMAT = struct.Struct("!BBHII")
_NTP_OFFSET_S = 2_208_988_800
_RTCP_TYPES = range(64, 96)  # Payload types that indicate multiplexed RTCP (RFC 5761).


class Packet(NamedTuple):
    payload_type: int
    marker: bool
    sequence: int
    timestamp: int
    ssrc: int
    payload: bytes


def parse_rtp(data: bytes) -> Packet | None:
    """Return the RTP packet in `data`, or None for a keep-alive, STUN, RTCP or other data."""
    if len(data) < _HEADER_FORMAT.size:
        return None
    flags, payload_type, sequence, timestamp, ssrc = _HEADER_FORMAT.unpack_from(data)
    if flags >> 6 != 2 or payload_type & 0x7F in _RTCP_TYPES:
        return None
    start = _HEADER_FORMAT.size + 4 * (flags & 0x0F)
    if flags & 0x10:
        start += 4 + 4 * int.from_bytes(data[start + 2 : start + 4])
    end = max(0, len(data) - data[-1]) if flags & 0x20 else None
    return Packet(
        payload_type & 0x7F, payload_type > 0x7F, sequence, timestamp, ssrc, data[start:end]
    )


def build_rtp(payload_type: int, sequence: int, timestamp: int, ssrc: int, payload: bytes) -> bytes:
    return (
        _HEADER_FORMAT.pack(0x80, payload_type, sequence & 0xFFFF, timestamp & 0xFFFFFFFF, ssrc)
        + payload
    )


def build_sender_report(ssrc: int, timestamp: int, packet_count: int, octet_count: int) -> bytes:
    """Return a compound SR and SDES packet. Some gateways end a call that sends no RTCP."""
    ntp_time = int((time.time() + _NTP_OFFSET_S) * 2**32) % 2**64
    report = struct.pack(
        "!BBHIQIII", 0x80, 200, 6, ssrc, ntp_time, timestamp % 2**32, packet_count, octet_count
    )
    return report + _build_source_description(ssrc)


def build_receiver_report(ssrc: int) -> bytes:
    """Return the compound RTCP packet of a participant that sent no RTP lately."""
    return struct.pack("!BBHI", 0x80, 201, 1, ssrc) + _build_source_description(ssrc)


def _build_source_description(ssrc: int) -> bytes:
    return struct.pack("!BBHIBB10s", 0x81, 202, 4, ssrc, 1, 8, b"%08x" % ssrc)


def compute_serial_distance(value: int, reference: int, bit_count: int) -> int:
    """Return the signed difference `value - reference`, modulo 2**bit_count."""
    half_range = 1 << (bit_count - 1)
    return (value - reference + half_range) % (2 * half_range) - half_range
