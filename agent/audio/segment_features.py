"""The speech detector's input: a vector of fixed size that describes one segment.

A held vowel is almost as steady as a note. It differs in its formants, and in the jitter of its
pitch, which broadens the upper harmonics and decorrelates the spectral fine structure over time.
"""

import numpy as np
from numpy.typing import NDArray

from agent.audio.features import (
    BAND_COUNT,
    HOP_LENGTH,
    FloatArray,
    estimate_pitch,
    frame_signal,
)
from agent.audio.vad import Segment

MAX_FRAMES = 80  # analysed around the peak of a longer segment
ENVELOPE_SIZE = BAND_COUNT // 2  # the leading features, which are the mean spectral envelope
_ANCHOR_COUNT = 10
_ANCHOR_POSITIONS = (np.arange(_ANCHOR_COUNT) + 0.5) / _ANCHOR_COUNT
_CONTOUR_POSITIONS = np.linspace(0, 0.999, 12)
_LAGS = np.array([0, 2, 4, 8, 16])[:, None]  # in frames
_LOG_RANGE = 11.0  # about 48 dB, to hide the channel's noise floor
_LONG_WINDOW = np.hanning(1024).astype(np.float32)  # 128 ms resolves the notes of a chord
_LONG_BINS = slice(24, 408)  # 190 to 3,190 Hz


def _build_pooling_matrix(size: int, group_count: int) -> FloatArray:
    return np.eye(group_count, dtype=np.float32).repeat(size // group_count, 0) * (
        group_count / size
    )


def _build_smoothing_matrix(size: int, width: int) -> FloatArray:
    weights = np.maximum(0, width - np.abs(np.arange(size)[:, None] - np.arange(size)))
    return np.asarray(weights / weights.sum(axis=0), np.float32)


_SMOOTHING = _build_smoothing_matrix(BAND_COUNT, 4)
_TO_ENVELOPE = _build_pooling_matrix(BAND_COUNT, ENVELOPE_SIZE)
_TO_GROUPS = _build_pooling_matrix(BAND_COUNT, 8)


def extract_segment_features(
    segment: Segment, samples: FloatArray, mel: FloatArray, levels: FloatArray
) -> FloatArray:
    """Return features that are independent of gain. The three arrays cover the whole stream."""
    peak = segment.start + int(levels[segment.start : segment.end].argmax())
    start = max(segment.start, min(peak - MAX_FRAMES // 2, segment.end - MAX_FRAMES))
    end = min(segment.end, start + MAX_FRAMES)
    relative_db = np.maximum(levels[start:end] - levels[peak], -30)
    loud_frames = start + (relative_db > -10).nonzero()[0]
    anchors = loud_frames[(_ANCHOR_POSITIONS * len(loud_frames)).astype(np.intp)]
    contour = relative_db[(_CONTOUR_POSITIONS * (end - start)).astype(np.intp)]
    steps_db = np.abs(relative_db[1:] - relative_db[:-1])
    timing = [np.log(end - start), len(loud_frames) / (end - start), (peak - start) / (end - start)]
    step_indices = (_CONTOUR_POSITIONS[2::3] * len(steps_db)).astype(np.intp)
    parts = _describe_spectra(mel, anchors, start, end)
    parts += _describe_pitch(frame_signal(samples)[anchors])
    parts += _describe_harmonics(samples, anchors[2::3])
    parts += [contour, np.log(np.sort(steps_db)[step_indices] + 0.03), np.array(timing, np.float32)]
    return np.concatenate(parts, dtype=np.float32)


def _describe_spectra(
    mel: FloatArray, anchors: NDArray[np.intp], start: int, end: int
) -> list[FloatArray]:
    """Return the mean envelope, and how envelope and fine structure change over each lag."""
    lagged = np.where(anchors + _LAGS < end, anchors + _LAGS, np.maximum(start, anchors - _LAGS))
    spectra = mel[lagged]
    spectra = np.maximum(spectra - spectra.max(axis=2, keepdims=True), -_LOG_RANGE)
    envelopes = spectra @ _SMOOTHING
    fine = spectra - envelopes
    energy = (fine * fine).sum(axis=1) @ _TO_GROUPS + 0.01
    correlation = (fine[1:] * fine[0]).sum(axis=1) @ _TO_GROUPS / np.sqrt(energy[1:] * energy[0])
    change = np.abs(envelopes[1:] - envelopes[0]).sum(axis=1) @ _TO_GROUPS
    return [
        spectra[0].sum(axis=0) @ _TO_ENVELOPE / _ANCHOR_COUNT,
        np.log(energy[0]),
        np.log(1.01 - correlation).ravel(),
        np.log(change + 0.1).ravel(),
    ]


def _describe_pitch(frames: FloatArray) -> list[FloatArray]:
    """Return the order statistics of pitch, of its steps and of periodicity."""
    f0_hz, periodicity = estimate_pitch(frames)
    octaves = np.log2(f0_hz)
    return [
        np.sort(octaves)[1::2],
        np.log(np.sort(np.abs(octaves[1:] - octaves[:-1])) + 0.01),
        np.log(1.05 - np.minimum(np.sort(periodicity), 1)),
    ]


def _describe_harmonics(samples: FloatArray, anchors: NDArray[np.intp]) -> list[FloatArray]:
    """Return the sharpness, regularity and sparsity of the peaks in long-window spectra."""
    offsets = anchors[:, None] * HOP_LENGTH + np.arange(-352, len(_LONG_WINDOW) - 352)
    frames = samples.take(offsets, mode="clip") * _LONG_WINDOW
    magnitude = np.abs(np.fft.rfft(frames, norm="ortho")[:, _LONG_BINS]) + 1e-9
    magnitude /= magnitude.max(axis=1, keepdims=True)
    spectra = np.log(magnitude + 0.002)
    # Differences across 3 bins respond to narrow peaks, and those across 1 bin to noise.
    bands = spectra.reshape(len(anchors), 8, -1)
    sharpness = [np.abs(bands[..., n:] - bands[..., :-n]).sum(axis=(0, 2)) / 144 for n in (1, 3)]
    ordered = np.sort(bands).sum(axis=0) / len(anchors)
    cepstra = np.abs(np.fft.rfft(spectra[:, 1:] - spectra[:, :-1], 512, norm="ortho"))
    cepstral_peaks = cepstra[:, :128].reshape(len(anchors), 16, -1).max(axis=2)
    return [
        *sharpness,
        ordered[:, -1],
        ordered[:, -1] - ordered[:, 24],
        ordered[:, -1] - ordered[:, -6],
        np.sort(spectra)[:, [-4, -8, -16, -32, -64, -128]].sum(axis=0) / len(anchors),
        np.log(cepstral_peaks.sum(axis=0) + 0.01),
        np.sort(cepstral_peaks.max(axis=1)),
    ]
