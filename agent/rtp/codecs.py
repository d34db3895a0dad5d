"""G.711 and G.722, to and from 16-bit PCM at 8 kHz. Both use one payload byte per sample."""

import io
from functools import cache
from typing import Protocol

import av
import numpy as np
import soundfile as sf
from numpy.typing import NDArray

from agent.audio.features import SAMPLE_RATE, FloatArray

PCMU, PCMA, G722 = 0, 8, 9
PAYLOAD_TYPES = {"PCMU": PCMU, "PCMA": PCMA, "G722": G722}
_HALF_BAND_TAPS = (np.sinc(np.arange(-31, 32) / 2) * np.kaiser(63, 6) / 2).astype(np.float32)


class Codec(Protocol):
    def encode_pcm(self, pcm: bytes) -> bytes: ...

    def decode_payload(self, payload: bytes) -> bytes: ...


def create_codec(payload_type: int) -> Codec:
    return _G722Codec() if payload_type == G722 else _get_g711_codec(payload_type)


class _G711Codec:
    def __init__(self, subtype: str) -> None:
        options, encoded = (
            {"format": "RAW", "subtype": subtype, "samplerate": SAMPLE_RATE},
            io.BytesIO(),
        )
        all_samples = np.arange(2**16, dtype=np.uint16).view(np.int16)
        sf.write(encoded, np.maximum(all_samples, -32767), **options)
        self._encode_table = np.frombuffer(encoded.getvalue(), np.uint8)
        self._decode_table = sf.read(
            io.BytesIO(bytes(range(256))), dtype="int16", channels=1, **options
        )[0]

    def encode_pcm(self, pcm: bytes) -> bytes:
        return self._encode_table.take(np.frombuffer(pcm, np.uint16)).tobytes()

    def decode_payload(self, payload: bytes) -> bytes:
        return self._decode_table.take(np.frombuffer(payload, np.uint8)).tobytes()


@cache
def _get_g711_codec(payload_type: int) -> _G711Codec:
    return _G711Codec("ALAW" if payload_type == PCMA else "ULAW")


class _LowPassFilter:
    """Low-passes a 16 kHz stream at 4 kHz. soxr would emit bursts, not one output per frame."""

    def __init__(self) -> None:
        self._history: FloatArray = np.zeros(len(_HALF_BAND_TAPS) - 1, np.float32)

    def filter_samples(self, samples: NDArray[np.number]) -> NDArray[np.int16]:
        audio = np.concatenate([self._history, samples], dtype=np.float32)
        self._history = audio[len(samples) :]
        return np.convolve(audio, _HALF_BAND_TAPS, "valid").clip(-32767, 32767).astype(np.int16)


class _G722Codec:
    def __init__(self) -> None:
        self._encoder = av.CodecContext.create("g722", "w")
        self._decoder = av.CodecContext.create("g722", "r")
        for context in (self._encoder, self._decoder):
            assert isinstance(context, av.AudioCodecContext)
            context.format, context.layout, context.sample_rate = "s16", "mono", 2 * SAMPLE_RATE
        self._tx_filter, self._rx_filter = _LowPassFilter(), _LowPassFilter()

    def encode_pcm(self, pcm: bytes) -> bytes:
        upsampled = np.zeros(len(pcm), np.float32)
        upsampled[::2] = np.frombuffer(pcm, np.int16) * np.float32(2)
        frame = av.AudioFrame.from_ndarray(
            self._tx_filter.filter_samples(upsampled)[None], "s16", "mono"
        )
        frame.sample_rate = 2 * SAMPLE_RATE
        return b"".join(map(bytes, self._encoder.encode(frame)))  # type: ignore[attr-defined]

    def decode_payload(self, payload: bytes) -> bytes:
        frames = self._decoder.decode(av.Packet(payload))  # type: ignore[attr-defined]
        return b"".join(
            self._rx_filter.filter_samples(frame.to_ndarray()[0])[::2].tobytes() for frame in frames
        )
