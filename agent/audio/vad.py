"""Energy-based voice activity detection and background noise tracking. A frame is 10 ms."""

from collections import deque
from dataclasses import dataclass
from math import log, log10
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from agent.audio.features import FloatArray, estimate_pitch, frame_signal

HANGOVER_FRAMES = 20  # silence that ends a segment: longer than a stop closure
SILENCE_FLOOR_DB = -85.0  # below any channel noise: packet loss or silence suppression
MIN_SEGMENT_DB = -62.0
EDGE_DROPS_DB = 11.0, 18.0  # edge threshold below the peak, in high noise and in none
TRIM_DROP_DB = 4.0  # a burst that peaks further below the word may be an interferer's

_SMOOTHING_KERNEL = (
    np.hanning(13).astype(np.float32) / 6
)  # symmetric, so correlation is convolution
_DB_TO_LOG_ROOT_AMPLITUDE = log(10) / 40


@dataclass(frozen=True)
class Segment:
    start: int
    end: int
    level_db: float

    @property
    def frame_count(self) -> int:
        return self.end - self.start


def compute_quantile(values: FloatArray, fraction: float) -> float:
    """Return the lower quantile. `np.quantile` is many times slower on small arrays."""
    ordered = values.copy()
    ordered.sort()
    return ordered.item(int(fraction * (len(values) - 1)))


def find_loudest_segment(levels: FloatArray, noise_db: float) -> Segment | None:
    """Return the active frames around the peak, merging gaps shorter than the hangover."""
    smoothed = np.correlate(np.exp(levels * _DB_TO_LOG_ROOT_AMPLITUDE), _SMOOTHING_KERNEL, "same")
    peak = int(smoothed.argmax())
    level_db = 40 * log10(smoothed.item(peak))
    if level_db < MIN_SEGMENT_DB:
        return None
    # A noise-relative threshold fails on trimmed audio, and a peak-relative one on noisy audio.
    threshold = min(max(noise_db, level_db - EDGE_DROPS_DB[1]), level_db - EDGE_DROPS_DB[0])
    (active,) = (levels > threshold).nonzero()
    (edges,) = (active[1:] - active[:-1] > HANGOVER_FRAMES).nonzero()
    run_index = int(active[edges].searchsorted(peak))
    start = active[edges[run_index - 1] + 1] if run_index else active[0]
    end = active[edges[run_index]] if run_index < len(edges) else active[-1]
    return Segment(int(start), int(end) + 1, level_db)


def trim_segment(segment: Segment, levels: FloatArray) -> Segment:
    """Return `segment` without the quieter bursts of an interferer that were merged into it."""
    inner_db = levels[segment.start : segment.end]
    is_active = inner_db > segment.level_db - EDGE_DROPS_DB[0]
    run_indices = (~is_active).cumsum()  # constant within each run of active frames
    is_loud = inner_db > segment.level_db - TRIM_DROP_DB
    (kept,) = (is_active & np.isin(run_indices, run_indices[is_loud])).nonzero()
    if len(kept) < 2:
        return segment
    return Segment(
        segment.start + int(kept[0]), segment.start + int(kept[-1]) + 1, segment.level_db
    )


def measure_peak_periodicity(segment: Segment, samples: FloatArray, levels: FloatArray) -> float:
    """Return 0 for noise and about 1 for a vowel. `samples` and `levels` cover the whole stream."""
    top_frames = (
        segment.start
        + levels[segment.start : segment.end].argsort()[::-1][: max(8, segment.frame_count // 2)]
    )
    _, periodicity = estimate_pitch(
        frame_signal(samples)[top_frames[:: max(1, len(top_frames) // 8)]]
    )
    return compute_quantile(periodicity, 0.9)


HISTORY_FRAMES = 300
MIN_INTERFERER_PERIODICITY, MAX_INTERFERER_HZ = 0.55, 340
INTERFERER_RANGE_DB = 30.0  # an interferer further below the word is harmless
INTERFERER_EXPIRY_WORDS = 3
MIN_BACKGROUND_FRAMES = 40  # fewer give an unreliable estimate


@dataclass(frozen=True, eq=False)
class BackgroundFrames:
    """The background frames around one word."""

    indices: NDArray[np.intp]
    levels_db: FloatArray


class NoiseTracker:
    def __init__(self) -> None:
        self.history_db: FloatArray = np.zeros(0, np.float32)  # around the earlier words
        self._interferer_db: deque[float] = deque(maxlen=6)  # around each of the latest words

    def get_upper_quartile_db(self, background: BackgroundFrames) -> float:
        levels = np.concatenate([self.history_db, background.levels_db])
        return compute_quantile(levels, 0.75) if len(levels) else SILENCE_FLOOR_DB

    def update_history(
        self, background: BackgroundFrames, samples: FloatArray, word_db: float
    ) -> float | None:
        """Record `background`, and return the word's level above any recent interferer, in dB."""
        self.history_db = np.concatenate([self.history_db, background.levels_db])[-HISTORY_FRAMES:]
        self._interferer_db.append(
            _measure_interferer_db(background, samples, word_db - INTERFERER_RANGE_DB)
        )
        levels = [level for level in self._interferer_db if level > SILENCE_FLOOR_DB]
        # An interferer who is silent around this word may still overlap it.
        is_expired = max([*self._interferer_db][-INTERFERER_EXPIRY_WORDS:]) == SILENCE_FLOOR_DB
        # Interfering speech fills much of the background, unlike a brief noise from the caller.
        if is_expired or compute_quantile(self.history_db, 0.75) < word_db - INTERFERER_RANGE_DB:
            return None
        return word_db - max(self._interferer_db[-1], fmean(levels))


def _measure_interferer_db(
    background: BackgroundFrames, samples: FloatArray, min_db: float
) -> float:
    """Return the background's 90th percentile level if it is voiced speech, else the floor."""
    if len(background.indices) < MIN_BACKGROUND_FRAMES:
        return SILENCE_FLOOR_DB
    top_frames = background.levels_db.argsort()[::-1][: len(background.indices) // 5]
    if (level_db := float(background.levels_db[top_frames[len(top_frames) // 2]])) < min_db:
        return SILENCE_FLOOR_DB
    f0_hz, periodicity = estimate_pitch(
        frame_signal(samples)[background.indices[top_frames[:: len(top_frames) // 8]]]
    )
    is_voiced = (periodicity > MIN_INTERFERER_PERIODICITY) & (f0_hz < MAX_INTERFERER_HZ)
    return level_db if np.count_nonzero(is_voiced) / len(is_voiced) >= 0.4 else SILENCE_FLOOR_DB
