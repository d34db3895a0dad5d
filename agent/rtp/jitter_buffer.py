"""Converts audio packets of any order and size into a real-time stream of fixed-size frames.

The audio is not played live, so it is delayed only while a packet is missing. A late burst is
forwarded in full, and only time that no packet covers is filled with silence.
"""

from collections.abc import Callable

from agent.audio.pcm import FRAME_SAMPLES
from agent.rtp.packet import Packet, compute_serial_distance

LOSS_TIMEOUT_FRAMES = 4  # The wait for a missing packet.
DTX_SAMPLES = 7 * FRAME_SAMPLES  # A longer gap is treated as discontinuous transmission.
_MAX_SEQUENCE_JUMP = 200  # A larger jump in sequence number starts a new stream.
RESTART_PACKET_COUNT = 5  # So many consecutive old sequence numbers mean a restart (RFC 3550, A.1).
_FRAME_BYTES = 2 * FRAME_SAMPLES


class JitterBuffer:
    def __init__(
        self, decode: Callable[[Packet], bytes], on_frame: Callable[[bytes], None]
    ) -> None:
        self._decode, self._on_frame = decode, on_frame
        self._pending: dict[int, Packet] = {}
        self._old_packets: list[Packet] = []
        self._ssrc: int | None = None
        self._next_sequence = self._next_timestamp = self._pending_frames = 0
        self._lag_samples = 0  # How far the output is behind the clock.
        self._was_silent = False
        self._partial_frame = b""

    def add_packet(self, packet: Packet) -> None:
        distance = compute_serial_distance(packet.sequence, self._next_sequence, 16)
        if packet.ssrc != self._ssrc or abs(distance) > _MAX_SEQUENCE_JUMP:
            self._restart_stream([packet])
        elif distance < 0:
            old_packets = self._old_packets
            if (
                old_packets
                and compute_serial_distance(packet.sequence, old_packets[-1].sequence, 16) != 1
            ):
                old_packets.clear()
            old_packets.append(packet)
            if len(old_packets) >= RESTART_PACKET_COUNT:
                self._restart_stream(old_packets)
        elif distance > 0:
            self._pending[packet.sequence] = packet
        else:
            self._old_packets.clear()
            self._play_packet(packet)
            while next_packet := self._pending.pop(self._next_sequence, None):
                self._play_packet(next_packet)

    def _restart_stream(self, packets: list[Packet]) -> None:
        self._pending, self._old_packets, self._was_silent = {}, [], True
        self._ssrc, self._next_timestamp = packets[0].ssrc, packets[0].timestamp
        for packet in packets:
            self._play_packet(packet)

    def start_frames(self, frame_count: int) -> None:
        """Advance the clock by `frame_count`. Call it before adding that period's packets."""
        self._lag_samples += frame_count * FRAME_SAMPLES
        self._pending_frames = self._pending_frames + frame_count if self._pending else 0

    def end_frames(self) -> None:
        while self._pending and self._pending_frames >= LOSS_TIMEOUT_FRAMES:
            self._next_sequence = min(
                self._pending, key=lambda n: compute_serial_distance(n, self._next_sequence, 16)
            )
            self.add_packet(self._pending.pop(self._next_sequence))
            self._pending_frames -= 1
        if self._lag_samples > DTX_SAMPLES and not self._pending:
            silence_samples = self._lag_samples - DTX_SAMPLES
            self._emit_frames(bytes(2 * silence_samples))
            self._next_timestamp += silence_samples
            self._was_silent = True

    def _play_packet(self, packet: Packet) -> None:
        pcm = self._decode(packet)
        if packet.timestamp != self._next_timestamp:
            # Timestamps give the gap's length, and the clock gives its upper bound.
            gap_samples = max(
                0,
                min(
                    compute_serial_distance(packet.timestamp, self._next_timestamp, 32),
                    self._lag_samples,
                ),
            )
            pcm = bytes(2 * gap_samples) + pcm
        self._emit_frames(pcm)
        self._next_sequence = (packet.sequence + 1) & 0xFFFF
        self._next_timestamp = packet.timestamp + len(packet.payload)
        if self._was_silent:
            self._lag_samples, self._was_silent = 0, False

    def _emit_frames(self, pcm: bytes) -> None:
        self._lag_samples = max(0, self._lag_samples - len(pcm) // 2)
        pcm = self._partial_frame + pcm
        complete_bytes = len(pcm) - len(pcm) % _FRAME_BYTES
        for start in range(0, complete_bytes, _FRAME_BYTES):
            self._on_frame(pcm[start : start + _FRAME_BYTES])
        self._partial_frame = pcm[complete_bytes:]
