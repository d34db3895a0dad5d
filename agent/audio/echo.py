"""Detection of the prompt's echo in received audio.

The prompt contains the requested word. Echo is masked per frame, which preserves double-talk.
Echo that is too delayed or distorted for masking is detected by its fingerprint.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from agent.audio.features import HOP_LENGTH, FloatArray, compute_levels_db, compute_log_mel
from agent.audio.fingerprint import Fingerprint, compute_fingerprint, compute_similarity

MAX_DELAY_FRAMES = 80
HEADROOM_DB = 8.0
PROMPT_SIMILARITY_THRESHOLD = 0.33
_MAX_GAIN_SPREAD_DB = 4.0
_DELAYS = np.arange(MAX_DELAY_FRAMES)
# Applied to each prompt frame: a lead for jitter, then a reverberation decay.
_JITTER_FRAMES = 3
_DECAY_KERNEL = 10 ** (
    -0.1 * np.concatenate([np.zeros(2 * _JITTER_FRAMES + 1), np.arange(1.0, 30)])
)


@dataclass(frozen=True, eq=False)
class EchoEstimate:
    frame_indices: NDArray[np.intp]  # frames whose level is within the echo bound
    is_correlated: bool  # their levels track the prompt, unlike background noise
    is_final: bool  # later audio cannot change this result


class EchoReference:
    """The levels and fingerprints of one word's transmitted prompt, including the beep."""

    def __init__(self, samples: FloatArray) -> None:
        levels = compute_levels_db(compute_log_mel(samples))
        self.frame_count = len(levels)
        self._peak_frames = np.flatnonzero(levels > levels.max() - 15)
        self._peak_db = levels[self._peak_frames]
        self._delayed_frames = _DELAYS[:, None] + self._peak_frames
        self._envelope_db = (
            10 * np.log10(np.convolve(10 ** (levels / 10), _DECAY_KERNEL))[_JITTER_FRAMES:]
        )
        self._fingerprints = [
            compute_fingerprint(samples[lag:]) for lag in range(0, HOP_LENGTH, HOP_LENGTH // 4)
        ]

    def estimate_echo(self, rx_db: FloatArray) -> EchoEstimate:
        """Return the echo estimate for `rx_db`, which is aligned with the start of the prompt.

        At each delay, the lowest received levels bound the echo gain. On a channel without echo
        the bound is the noise floor, so no speech is masked.
        """
        frame_count, padded_size = len(rx_db), MAX_DELAY_FRAMES + self.frame_count
        padded_db = np.empty(padded_size, np.float32)
        padded_db[:frame_count] = rx_db[:padded_size]
        padded_db[frame_count:] = np.inf
        gains = padded_db.take(self._delayed_frames)
        gains -= self._peak_db
        gains.sort()
        counts = self._peak_frames.searchsorted(frame_count - _DELAYS)
        bounds = gains[_DELAYS, counts // 6]
        delay = int(np.where(counts > len(self._peak_frames) // 3, bounds, -np.inf).argmax())
        bound_db = float(bounds[delay])
        overlap = rx_db[delay : delay + len(self._envelope_db)]
        (masked,) = (
            overlap < self._envelope_db[: len(overlap)] + (bound_db + HEADROOM_DB)
        ).nonzero()
        is_correlated = float(gains[delay, counts[delay] // 2]) - bound_db < _MAX_GAIN_SPREAD_DB
        is_final = int(counts[-1]) == len(self._peak_frames) and len(overlap) == len(
            self._envelope_db
        )
        return EchoEstimate(delay + masked, is_correlated, is_final)

    def matches_prompt(self, probe: Fingerprint) -> bool:
        return bool(
            compute_similarity(probe, self._fingerprints).max() > PROMPT_SIMILARITY_THRESHOLD
        )
