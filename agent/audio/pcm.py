"""PCM conversion, and the frame buffer between the media thread and its consumer."""

from collections import deque

import numpy as np

from agent.audio.features import FloatArray

FRAME_SAMPLES = 160  # samples in 20 ms
SILENT_FRAME = bytes(2 * FRAME_SAMPLES)


def to_pcm(samples: FloatArray) -> bytes:
    return np.clip(np.round(samples * 32768), -32768, 32767).astype("<i2").tobytes()


def from_pcm(pcm: bytes) -> FloatArray:
    return np.frombuffer(pcm, "<i2") / np.float32(32768)


def split_frames(samples: FloatArray) -> list[bytes]:
    """Return 20 ms PCM frames, with the last one zero-padded."""
    pcm, size = to_pcm(np.pad(samples, (0, -len(samples) % FRAME_SAMPLES))), 2 * FRAME_SAMPLES
    return [pcm[start : start + size] for start in range(0, len(pcm), size)]


class FrameBuffer:
    """A single-producer, single-consumer queue that drops the oldest frames on overflow."""

    def __init__(self, capacity_frames: int = 250) -> None:
        self._frames: deque[bytes] = deque(maxlen=capacity_frames)
        self.put = self._frames.append
        self.clear = self._frames.clear

    def __len__(self) -> int:
        return len(self._frames)

    def drain_samples(self) -> FloatArray:
        return from_pcm(b"".join([self._frames.popleft() for _ in range(len(self._frames))]))
