"""Log-mel features and autocorrelation pitch, shared by endpointing, training and serving."""

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float32]

SAMPLE_RATE = 8000
HOP_LENGTH = 80  # 10 ms
WINDOW_LENGTH = 320  # 40 ms resolves the harmonics of a low F0
BAND_COUNT = 64
POWER_FLOOR = 1e-12  # well below G.711's smallest quantisation step


def _build_mel_filterbank() -> tuple[FloatArray, FloatArray]:
    low, high = np.log1p(np.array([100, 3800]) / 700)
    edges = 700 * np.expm1(np.linspace(low, high, BAND_COUNT + 2))
    bins = np.fft.rfftfreq(WINDOW_LENGTH, 1 / SAMPLE_RATE)
    triangles = [np.interp(bins, edges[band : band + 3], [0, 1, 0]) for band in range(BAND_COUNT)]
    return np.array(triangles, np.float32).T.copy(), edges[1:-1].astype(np.float32)


_FILTERBANK, _BAND_HZ = _build_mel_filterbank()
_SPEECH_BANDS = (_BAND_HZ > 180).astype(np.float32)
# Scaled so that a frame's bands sum to its mean square under an orthonormal FFT: levels are dBFS.
_WINDOW = np.hamming(WINDOW_LENGTH).astype(np.float32)
_WINDOW *= np.sqrt(2 / np.sum(_WINDOW**2))


def frame_signal(
    samples: FloatArray, window_size: int = WINDOW_LENGTH, hop_size: int = HOP_LENGTH
) -> FloatArray:
    """Return a read-only view of the complete frames along the last axis, `hop_size` apart."""
    samples = np.ascontiguousarray(samples)
    frame_count = max(0, (samples.shape[-1] - window_size) // hop_size + 1)
    shape = (*samples.shape[:-1], frame_count, window_size)
    strides = (*samples.strides[:-1], hop_size * samples.itemsize, samples.itemsize)
    # The constructor checks bounds, and has a fraction of the overhead of `as_strided`.
    view: FloatArray = np.ndarray(shape, samples.dtype, samples, 0, strides)
    view.setflags(write=False)
    return view


def compute_power(spectra: NDArray[np.complexfloating]) -> FloatArray:
    """Return the squared magnitudes. `abs` avoids the strided access of `real` and `imag`."""
    power: FloatArray = np.abs(spectra).astype(np.float32, copy=False)
    power *= power
    return power


def compute_power_spectra(samples: FloatArray) -> FloatArray:
    # A norm other than the default keeps NumPy's transform in single precision.
    return compute_power(np.fft.rfft(frame_signal(samples) * _WINDOW, norm="ortho"))


def compute_log_mel(samples: FloatArray) -> FloatArray:
    """Return natural-log band powers: (..., samples) to (..., frames, BAND_COUNT)."""
    bands: FloatArray = compute_power_spectra(samples) @ _FILTERBANK
    bands += POWER_FLOOR
    np.log(bands, out=bands)
    return bands


def compute_levels_db(mel: FloatArray) -> FloatArray:
    """Return each frame's level in dBFS, excluding the mains hum bands."""
    levels: FloatArray = 10 * np.log10(np.exp(mel) @ _SPEECH_BANDS)
    return levels


def extract_rows(samples: FloatArray) -> FloatArray:
    """Return `compute_log_mel(samples)`, computing only one row for leading digital silence.

    Digital silence is any constant value, because A-law has no code for zero.
    """
    if len(samples) < WINDOW_LENGTH + HOP_LENGTH or samples.item(0) != samples.item(WINDOW_LENGTH):
        return compute_log_mel(samples)
    constant_count = int((samples != samples[0]).argmax()) or len(samples)
    skipped_count = max(0, (constant_count - WINDOW_LENGTH) // HOP_LENGTH)
    rows = compute_log_mel(samples[skipped_count * HOP_LENGTH :])
    return np.concatenate([rows[:1].repeat(skipped_count, axis=0), rows])


class FeatureStream:
    """Incremental feature extraction, with the same output as for the whole recording."""

    def __init__(self) -> None:
        self._pending: FloatArray = np.zeros(0, np.float32)

    def push_samples(self, samples: FloatArray) -> FloatArray:
        """Return the feature rows of the frames that `samples` completes."""
        pending = np.concatenate([self._pending, samples])
        rows = compute_log_mel(pending)
        self._pending = pending[len(rows) * HOP_LENGTH :]
        return rows


FFT_SIZE = 512  # at least WINDOW_LENGTH + _MAX_LAG, to avoid circular wrap-around
HARMONIC_BIN_COUNT = 110  # the bins from 220 Hz up that `refine_pitch` reads
_MIN_LAG, _MAX_LAG = SAMPLE_RATE // 500, SAMPLE_RATE // 62  # periods, in samples
_OVERLAP = (1 - np.arange(_MIN_LAG, _MAX_LAG) / WINDOW_LENGTH).astype(np.float32)
_LAG_HZ = (SAMPLE_RATE / np.arange(_MIN_LAG, _MAX_LAG)).astype(np.float32)


def compute_spectra(frames: FloatArray, window: FloatArray | None = None) -> NDArray[np.complex64]:
    """Return each frame's FFT. Pads first, as NumPy vectorises only rows that need no padding."""
    padded = np.zeros((len(frames), FFT_SIZE), np.float32)
    padded[:, :WINDOW_LENGTH] = frames if window is None else frames * window
    return np.asarray(np.fft.rfft(padded, norm="ortho"), np.complex64)


def estimate_pitch(frames: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each frame's F0 in Hz, and its periodicity from 0 (noise) to about 1."""
    spectra = compute_spectra(frames)
    spectra *= spectra.conj()
    correlation = np.fft.irfft(spectra, norm="ortho")
    peaks = correlation[:, _MIN_LAG:_MAX_LAG]
    # Pick the peak before overlap normalisation, to prefer a period to its multiples.
    peak_indices = peaks.argmax(axis=1)
    periodicity = peaks[np.arange(len(peak_indices)), peak_indices] / (correlation[:, 0] + 1e-12)
    return _LAG_HZ[peak_indices], periodicity / _OVERLAP[peak_indices]


def refine_pitch(f0_hz: FloatArray, reassigned_hz: FloatArray, power: FloatArray) -> FloatArray:
    """Return `f0_hz` refined to one cent, from the harmonics in the bins from 220 Hz up.

    `reassigned_hz` is each bin's instantaneous frequency.
    """
    for bin_count in (50, HARMONIC_BIN_COUNT):
        bin_hz = np.ascontiguousarray(reassigned_hz[:, :bin_count])
        ratio = bin_hz / f0_hz[:, None]
        harmonic = np.maximum(1, np.rint(ratio))
        ratio -= harmonic
        weight = np.sqrt(power[:, :bin_count])
        weight *= np.abs(ratio, out=ratio) < 0.2
        weight += 1e-12
        f0_hz = np.maximum(np.vecdot(weight, bin_hz) / np.vecdot(weight, harmonic), 30)
    return f0_hz
