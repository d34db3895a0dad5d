"""One call's RTP session, and the latching of its remote source.

The SDP's address outranks another port on its host, which outranks any other allowed host. A
higher-ranked sender becomes the source immediately. Any other does so only after the current
source stops sending, and only if it continues the same SSRC from the same host, or the SDP's
address has just changed.
"""

import ctypes
import secrets
import socket
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial

from agent.audio.features import SAMPLE_RATE
from agent.audio.pcm import FRAME_SAMPLES, SILENT_FRAME, FrameBuffer
from agent.ipc.messages import NegotiatedMedia
from agent.rtp import packet
from agent.rtp.codecs import G722, PAYLOAD_TYPES, Codec, create_codec
from agent.rtp.dtmf import TelephoneEventDecoder
from agent.rtp.jitter_buffer import JitterBuffer
from agent.rtp.packet import Packet
from agent.rtp.srtp import SrtpContext

type TransportAddress = tuple[str, int]
MOVE_TIMEOUT_S = 5.0  # After the SDP's address changes, the old source may send for this long.
MIN_SILENCE_S, MIN_PACKET_COUNT = 0.05, 3  # Required to switch to a sender of no higher rank.


class SourceLatch:
    def __init__(self, is_host_allowed: Callable[[str], bool]) -> None:
        self._is_host_allowed = is_host_allowed
        self.sdp_address: TransportAddress = ("", 0)
        self.source: TransportAddress | None = None
        self.destinations: tuple[TransportAddress, ...] = ()  # For outgoing RTP.
        self.is_moving = False
        self.ignored_sender: TransportAddress | None = None  # Only the first, for logging.
        self._ssrc, self._moved_at, self._received_at = 0, 0.0, 0.0
        self._previous_source: TransportAddress | None = None
        self._candidate: TransportAddress | None = None
        self._candidate_packets: list[Packet] = []

    def set_sdp_address(self, address: TransportAddress, now: float) -> None:
        if address != self.sdp_address:
            self.sdp_address, self._moved_at, self.is_moving = address, now, True
            self._update_destinations()

    def admit_packet(self, sender: TransportAddress, packet: Packet, now: float) -> list[Packet]:
        """Return the packets to use: `packet`, none, or all that a new source has sent."""
        if sender == self.source:
            self._ssrc, self._received_at, self._candidate = packet.ssrc, now, None
            has_moved = sender == self.sdp_address or now - self._moved_at > MOVE_TIMEOUT_S
            if self.is_moving and has_moved:
                self.is_moving = False
                self._update_destinations()
            return [packet]
        rank = self._rank_sender(sender)
        if not rank and not self._is_host_allowed(sender[0]):
            return self._ignore_sender(sender)
        if self.source is None or rank > self._rank_sender(self.source):
            return self._switch_source(sender, [packet], now)
        is_same_stream = sender[0] == self.source[0] and packet.ssrc == self._ssrc
        if not (is_same_stream or self.is_moving):
            return self._ignore_sender(sender)
        if sender != self._candidate:
            self._candidate, self._candidate_packets = sender, []
        self._candidate_packets.append(packet)
        is_silent = now - self._received_at >= MIN_SILENCE_S
        if is_silent and len(self._candidate_packets) >= MIN_PACKET_COUNT:
            return self._switch_source(sender, self._candidate_packets, now)
        return []

    def _rank_sender(self, sender: TransportAddress) -> int:
        return (sender[0] == self.sdp_address[0]) + (sender == self.sdp_address)

    def _ignore_sender(self, sender: TransportAddress) -> list[Packet]:
        if sender != self._previous_source:
            self.ignored_sender = self.ignored_sender or sender
        return []

    def _switch_source(
        self, sender: TransportAddress, packets: list[Packet], now: float
    ) -> list[Packet]:
        self._previous_source, self.source = self.source, sender
        self.is_moving, self._candidate = False, None
        self._ssrc, self._received_at = packets[-1].ssrc, now
        self._update_destinations()
        return packets

    def _update_destinations(self) -> None:
        """Send to both the source and the SDP's address while either may be the receiver.

        A source on the SDP's host but another port is behind a NAT, or is a gateway that listens
        on the SDP's port. The two cannot be told apart.
        """
        source, sdp_address = self.source, self.sdp_address
        if source is None or source == sdp_address:
            self.destinations = () if sdp_address[0] == "0.0.0.0" else (sdp_address,)
        elif self.is_moving or source[0] == sdp_address[0]:
            self.destinations = (source, sdp_address)
        else:
            self.destinations = (source,)


RTCP_INTERVAL_S = 5.0
MAX_READS_PER_FRAME = 30  # A flood must not delay the other calls.
MAX_BURST_SAMPLES = (
    3 * SAMPLE_RATE
)  # Audio that arrives faster than real time beyond this is dropped.
_FIRST_DYNAMIC_TYPE = 96
_MARKER_BIT = 0x80


@lru_cache(2**15)
def _encode_g711_frame(payload_type: int, frame: bytes) -> bytes:
    """Every call plays the same prompts, and G.711 has no state."""
    return create_codec(payload_type).encode_pcm(frame)


class RtpSession:
    """`send_frames` drains `tx_queue`, and `receive_frames` fills `rx_buffer`."""

    def __init__(
        self, sockets: Sequence[socket.socket], is_host_allowed: Callable[[str], bool]
    ) -> None:
        self._rtp_socket, self._rtcp_socket = sockets
        for udp_socket in sockets:
            udp_socket.setblocking(False)
        self.rx_buffer, self.tx_queue = FrameBuffer(), deque[bytes]()
        self.latch, self.srtp = SourceLatch(is_host_allowed), SrtpContext()
        self._media: NegotiatedMedia | None = None
        self.is_on_hold = True  # Also until the first SDP answer.
        self._jitter_buffer, self._dtmf_decoder = (
            JitterBuffer(self._decode_packet, self.rx_buffer.put),
            TelephoneEventDecoder(),
        )
        self._audio_types = {payload_type: payload_type for payload_type in PAYLOAD_TYPES.values()}
        self._codecs: dict[int, Codec] = {}
        self._encode: Callable[[bytes], bytes] = bytes
        self._filter_host = ""
        self._ssrc, self._first_sequence = secrets.randbits(32), secrets.randbits(15)
        self._timestamp, self._sent_count, self._reported_count = secrets.randbits(31), 0, 0
        self._sample_budget, self._next_report_at = MAX_BURST_SAMPLES, float("inf")

    def update_media(self, media: NegotiatedMedia | None, now: float) -> None:
        self._media, self.is_on_hold = media, media is None or media.is_on_hold
        if media:
            codec = self._audio_types[media.payload_type] = PAYLOAD_TYPES[media.codec_name]
            is_stateful = codec == G722
            self._encode = (
                self._get_codec(codec).encode_pcm
                if is_stateful
                else partial(_encode_g711_frame, codec)
            )
            self.srtp.update_keys(media.local_crypto, media.remote_crypto)
            self.latch.set_sdp_address((media.remote_host, media.remote_port), now)
            self._next_report_at = min(self._next_report_at, now + RTCP_INTERVAL_S)
            self._update_host_filter()

    def send_frames(self, frame_count: int) -> None:
        media = self._media
        if self.is_on_hold or not media:
            self._timestamp += frame_count * FRAME_SAMPLES
            return
        for _ in range(frame_count):
            frame = self.tx_queue.popleft() if self.tx_queue else SILENT_FRAME
            self._timestamp += FRAME_SAMPLES
            if not media.can_send:
                continue
            data = packet.build_rtp(
                media.payload_type if self._sent_count else media.payload_type | _MARKER_BIT,
                self._first_sequence + self._sent_count,
                self._timestamp,
                self._ssrc,
                self._encode(frame),
            )
            self._sent_count += 1
            if self.srtp.is_active:
                data = self.srtp.protect_rtp(data)
            for destination in self.latch.destinations:
                _send_datagram(self._rtp_socket, data, destination)

    def receive_frames(self, now: float, frame_count: int) -> str:
        """Read what arrived in the last `frame_count` frame periods, and return its DTMF digits."""
        if now >= self._next_report_at:
            self._next_report_at = now + RTCP_INTERVAL_S
            self._send_report()
        if self.is_on_hold:
            self._read_packets(now, frame_count)
            return ""
        refill_samples = frame_count * (FRAME_SAMPLES + FRAME_SAMPLES // 10)
        self._sample_budget = min(self._sample_budget, MAX_BURST_SAMPLES) + refill_samples
        self._jitter_buffer.start_frames(frame_count)
        self._read_packets(now, frame_count)
        self._jitter_buffer.end_frames()
        self._update_host_filter()
        return self._dtmf_decoder.pop_digits(now) if self._dtmf_decoder.pending_events else ""

    def close(self) -> None:
        self._rtp_socket.close()
        self._rtcp_socket.close()

    def _get_codec(self, payload_type: int) -> Codec:
        codecs = self._codecs
        return codecs.get(payload_type) or codecs.setdefault(
            payload_type, create_codec(payload_type)
        )

    def _decode_packet(self, audio: packet.Packet) -> bytes:
        return self._get_codec(self._audio_types[audio.payload_type]).decode_payload(audio.payload)

    def _send_report(self) -> None:
        """Send RTCP in every direction mode, including hold (RFC 3264, section 5.1)."""
        if not ((media := self._media) and self.latch.destinations):
            return
        if self._sent_count > self._reported_count:
            octet_count = self._sent_count * FRAME_SAMPLES
            data = packet.build_sender_report(
                self._ssrc, self._timestamp, self._sent_count, octet_count
            )
        else:
            data = packet.build_receiver_report(self._ssrc)
        self._reported_count = self._sent_count
        destination = self.latch.destinations[-1]
        host, port = destination[0], destination[1] + 1
        if destination == self.latch.sdp_address:  # Behind a NAT, `a=rtcp` is unreachable too.
            host, port = media.remote_rtcp_host or host, media.remote_rtcp_port or port
        data = self.srtp.protect_rtcp(data) if self.srtp.is_active else data
        _send_datagram(self._rtcp_socket, data, (host, port & 0xFFFF))

    def _read_packets(self, now: float, frame_count: int) -> None:
        for _ in range(MAX_READS_PER_FRAME * max(1, frame_count)):
            try:
                data, sender = self._rtp_socket.recvfrom(1500)
            except BlockingIOError:
                return
            except OSError:
                continue  # An ICMP error for an earlier packet of ours.
            if self.is_on_hold:
                continue
            if self.srtp.is_active:
                data = self.srtp.unprotect_rtp(data)
            # A keep-alive must not latch its sender.
            if (received := packet.parse_rtp(data)) and received.payload:
                for admitted in self.latch.admit_packet(sender, received, now):
                    self._dispatch_packet(admitted, now)

    def _dispatch_packet(self, received: packet.Packet, now: float) -> None:
        """Peers often send another payload type than was negotiated, so any known one is used."""
        if received.payload_type in self._audio_types:
            if len(received.payload) <= self._sample_budget:
                self._sample_budget -= len(received.payload)
                self._jitter_buffer.add_packet(received)
        elif received.payload_type >= _FIRST_DYNAMIC_TYPE:
            self._dtmf_decoder.add_packet(received, now)

    def _update_host_filter(self) -> None:
        """Once the SDP's own host is the source, have the kernel drop every other host's RTP."""
        source, sdp_host = self.latch.source, self.latch.sdp_address[0]
        host = sdp_host if source and source[0] == sdp_host and not self.latch.is_moving else ""
        if host == self._filter_host:
            return
        self._filter_host = host
        if host:
            with suppress(OSError):
                self._rtp_socket.connect((host, 0))
        else:  # An AF_UNSPEC address disconnects the socket, and Python cannot express one.
            ctypes.CDLL(None).connect(self._rtp_socket.fileno(), bytes(16), 16)


def _send_datagram(sender: socket.socket, data: bytes, destination: TransportAddress) -> None:
    try:
        try:
            sender.sendto(data, destination)
        except ConnectionRefusedError:  # An ICMP error for an earlier packet blocked this one.
            sender.sendto(data, destination)
    except OSError:
        return  # An unreachable destination is not an internal error.
