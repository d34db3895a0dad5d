"""The softphone's RTP: audio and DTMF, with simulated packet loss, jitter and echo."""

import heapq
import itertools
import random
import socket
import struct
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from agent.audio.dtmf import COLUMN_HZ, DTMF_DIGITS, ROW_HZ
from agent.audio.features import SAMPLE_RATE, FloatArray
from agent.audio.pcm import FRAME_SAMPLES, from_pcm, to_pcm
from agent.rtp.codecs import create_codec

PCMU, PCMA, G722, COMFORT_NOISE, TELEPHONE_EVENT = 0, 8, 9, 13, 101


@dataclass(frozen=True)
class NetworkImpairments:
    """Impairments of the path between the softphone and the server."""

    loss_rate: float = 0
    jitter_s: float = 0
    echo_frames: int = 0  # 0 for no echo
    echo_db: float = -15
    silence_mode: str = "sent"  # or "unsent", or "comfort noise"
    dtmf_frames: int = 2  # Machine-dialled; a human holds a digit for 5 frames or more.
    has_rising_dtmf_timestamp: bool = False  # Within one event, which violates RFC 4733.
    background: FloatArray | None = None  # Mixed into the audio for the whole call.
    is_blocked: bool = False  # Drop every outgoing RTP packet.


def encode_g711(samples: FloatArray, codec: int) -> bytes:
    return create_codec(codec).encode_pcm(to_pcm(samples))


def decode_g711(payload: bytes, codec: int) -> FloatArray:
    return from_pcm(create_codec(codec).decode_payload(payload))


def generate_dtmf_tones(digits: str, on_ms: int = 80, off_ms: int = 80) -> FloatArray:
    times_s, tones = np.arange(on_ms * 8) / SAMPLE_RATE, []
    for digit in digits:
        row, column = divmod("".join(DTMF_DIGITS).index(digit), 3)
        tone = np.sin(2 * np.pi * np.outer([ROW_HZ[row], COLUMN_HZ[column]], times_s)).sum(axis=0)
        tones += [0.15 * tone, np.zeros(off_ms * 8)]
    return np.concatenate(tones).astype(np.float32)


class RtpEndpoint:
    def __init__(self, host: str, codec: int, impairments: NetworkImpairments) -> None:
        self.socket = socket.socket(type=socket.SOCK_DGRAM)
        self.socket.bind((host, 0))
        self.socket.setblocking(False)
        self.impairments, self.port = impairments, self.socket.getsockname()[1]
        self.send_socket = (
            self.socket
        )  # A gateway may send from a port other than its receive port.
        self.protect: Callable[[bytes], bytes] = bytes  # for SRTP
        self.unprotect: Callable[[bytes], bytes] = bytes
        # G.722 is stateful, so only packets use it. Audio is then held internally as A-law.
        self._g722_codec = create_codec(G722) if codec == G722 else None
        self.codec = codec = PCMA if self._g722_codec else codec
        self.dtmf_payload_type = TELEPHONE_EVENT
        self.peer: tuple[str, int] | None = None
        self.silent_frame = encode_g711(np.zeros(FRAME_SAMPLES, np.float32), codec)
        self.speech_frames: deque[bytes] = deque()
        self.trailing_frames = 0  # Frames after the end of speech in each recording.
        self.speech_end_time = 0.0  # When the last speech frame was sent.
        self._dtmf_events: deque[tuple[bool, bytes]] = deque()
        self._echo_frames: deque[bytes] = deque([self.silent_frame] * impairments.echo_frames)
        self._in_flight: list[tuple[float, int, bytes]] = []
        self._random = random.Random(self.port)
        self._sequence, self._timestamp, self._event_timestamp = itertools.count(1), 0, 0
        self._ssrc = self._random.getrandbits(32)

    @property
    def is_speaking(self) -> bool:
        return len(self.speech_frames) > self.trailing_frames

    def queue_audio(self, samples: FloatArray) -> None:
        encoded = encode_g711(np.pad(samples, (0, -len(samples) % FRAME_SAMPLES)), self.codec)
        self.speech_frames.extend(
            encoded[start : start + FRAME_SAMPLES]
            for start in range(0, len(encoded), FRAME_SAMPLES)
        )

    def queue_dtmf(self, digits: str) -> None:
        """Queue RFC 4733 events: one packet per frame of each digit, then 3 end packets."""
        frame_count = self.impairments.dtmf_frames
        for digit in digits:
            for index in range(frame_count + 3):
                end_flag, duration = (
                    0x80 * (index >= frame_count),
                    FRAME_SAMPLES * min(index + 1, frame_count + 1),
                )
                event = struct.pack("!BBH", "0123456789*#".index(digit), end_flag | 10, duration)
                self._dtmf_events.append((index == 0, event))

    def receive(self) -> list[bytes]:
        payloads = []
        try:
            while True:
                packet = self.unprotect(self.socket.recv(2048))
                if len(packet) < 12:  # SRTP authentication failed.
                    continue
                payload_type, payload = packet[1] & 0x7F, packet[12:]
                if self._g722_codec and payload_type == G722:
                    payloads.append(
                        create_codec(PCMA).encode_pcm(self._g722_codec.decode_payload(payload))
                    )
                elif payload_type == self.codec:
                    payloads.append(payload)
                elif payload_type in (PCMU, PCMA):
                    payloads.append(encode_g711(decode_g711(payload, payload_type), self.codec))
        except BlockingIOError:
            if self.impairments.echo_frames:
                self._echo_frames.extend(payloads)
            return payloads

    def send_frame(self, now: float) -> None:
        """Queue the next frame and send the packets that are due. Call every 20 ms."""
        self._timestamp += FRAME_SAMPLES
        frame = self.silent_frame
        if self.speech_frames:
            self.speech_end_time = now if self.is_speaking else self.speech_end_time
            frame = self.speech_frames.popleft()
        if self._echo_frames:
            echo = decode_g711(self._echo_frames.popleft(), self.codec) * np.float32(
                10 ** (self.impairments.echo_db / 20)
            )
            frame = encode_g711(decode_g711(frame, self.codec) + echo, self.codec)
        if self.impairments.background is not None:
            background = self.impairments.background.take(
                np.arange(self._timestamp, self._timestamp + FRAME_SAMPLES), mode="wrap"
            )
            frame = encode_g711(decode_g711(frame, self.codec) + background, self.codec)
        if self._dtmf_events:
            is_first, event = self._dtmf_events.popleft()
            self._event_timestamp = (
                self._timestamp
                if is_first or self.impairments.has_rising_dtmf_timestamp
                else self._event_timestamp
            )
            self._queue_packet(
                self.dtmf_payload_type | 0x80 * is_first, self._event_timestamp, event, now
            )
        elif frame is not self.silent_frame or self.impairments.silence_mode == "sent":
            self._queue_packet(self.codec, self._timestamp, frame, now)
        elif (
            self.impairments.silence_mode == "comfort noise"
            and self._timestamp % (10 * FRAME_SAMPLES) == 0
        ):
            self._queue_packet(COMFORT_NOISE, self._timestamp, bytes([60]), now)
        while self._in_flight and self._in_flight[0][0] <= now + 0.01:
            packet = heapq.heappop(self._in_flight)[2]
            if self.peer:
                self.send_socket.sendto(self.protect(packet), self.peer)

    def _queue_packet(self, payload_type: int, timestamp: int, payload: bytes, now: float) -> None:
        sequence = next(self._sequence)
        if self._g722_codec and payload_type == PCMA:
            payload_type, payload = (
                G722,
                self._g722_codec.encode_pcm(create_codec(PCMA).decode_payload(payload)),
            )
        if not self.impairments.is_blocked and self._random.random() >= self.impairments.loss_rate:
            packet = (
                struct.pack("!BBHII", 0x80, payload_type, sequence % 65536, timestamp, self._ssrc)
                + payload
            )
            send_time = now + self._random.random() * self.impairments.jitter_s
            heapq.heappush(self._in_flight, (send_time, sequence, packet))
