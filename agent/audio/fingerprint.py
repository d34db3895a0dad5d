"""Replay fingerprints: pitch, band energy modulation and spectral fine structure per frame.

All are robust to handsets and codecs. A fingerprint is 15 bytes per frame, against G.711's 80,
and omits level and spectral envelope, which identify the word and the speaker.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from agent.audio.features import (
    FFT_SIZE,
    HARMONIC_BIN_COUNT,
    SAMPLE_RATE,
    WINDOW_LENGTH,
    FloatArray,
    compute_power,
    compute_spectra,
    estimate_pitch,
    frame_signal,
    refine_pitch,
)

_BINS = slice(14, 206)  # 220 to 3,200 Hz
_HARMONIC_BINS = slice(HARMONIC_BIN_COUNT)  # within `_BINS`
_FINE_BIT_COUNT = 96
_BIN_HZ = np.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE).astype(np.float32)[_BINS]
_WINDOW = np.hanning(WINDOW_LENGTH + 2)[1:-1].astype(np.float32)
_WINDOW_DERIVATIVE = np.gradient(_WINDOW) * np.float32(SAMPLE_RATE / (2 * np.pi))
_OCTAVE_STEPS = 2**16  # pitch is stored modulo one octave, so octave errors have no effect
_PITCH_TOLERANCE = _OCTAVE_STEPS * 2 / 1200  # two cents
_SLOPE_RATIO = 0.3
_SILENT, _UNVOICED, VOICED = range(3)
_MODULATION_EDGES = np.array([0, 18, 40, 68, 102, 142])  # the first bin of each band
CENTS_PER_STEP = 1200 / _OCTAVE_STEPS

# The two low bits of `marks` are the frame type. The other six flag the bands whose energy exceeds
# its local mean, and are zero in format 1. `grain` holds the signs of the fine structure.
FRAME_DTYPE = np.dtype([("pitch", "<i2"), ("marks", "u1"), ("grain", "u1", _FINE_BIT_COUNT // 8)])
type Fingerprint = NDArray[np.void]


_BAND_MATRIX_STEP = 128
# Row n holds the bits of byte n as -1 or 1.
_BYTE_SIGNS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1) * np.float32(2) - 1


@lru_cache(8)
def _build_band_matrix(size: int, width: int) -> FloatArray:
    distances = np.abs(np.arange(size)[:, None] - np.arange(size))
    return np.asarray(distances <= width // 2, np.float32)


def _subtract_local_mean(values: FloatArray, width: int) -> FloatArray:
    """Return each row of `values` minus the mean of the `width` rows centred on it."""
    row_count = len(values)
    # One cached matrix serves a range of row counts, so that the cache does not thrash.
    size = row_count + -row_count % _BAND_MATRIX_STEP
    band = _build_band_matrix(size, width)[:row_count, :row_count]
    means = band @ values
    means /= band @ np.ones((row_count, 1), np.float32)
    return values - means


_BAND_DETREND_MATRIX = _subtract_local_mean(np.eye(_FINE_BIT_COUNT, dtype=np.float32), 7).T


def compute_fingerprint(samples: FloatArray) -> Fingerprint:
    frames = frame_signal(samples)
    # Matching time is the product of the two lengths, so trim the silent margins.
    level = np.vecdot(frames, frames)
    (audible,) = (level >= level.max() * 10 ** (-20 / 10)).nonzero()
    frames = frames[max(0, audible[0] - 2) : audible[-1] + 3]
    f0_hz, periodicity = estimate_pitch(frames)
    spectra = compute_spectra(frames, _WINDOW)[:, _BINS]
    power = compute_power(spectra)
    power += 1e-14
    slopes = compute_spectra(frames, _WINDOW_DERIVATIVE)[:, _BINS][:, _HARMONIC_BINS]
    cross_spectra = slopes * spectra[:, _HARMONIC_BINS].conj()
    reassigned_hz = _BIN_HZ[_HARMONIC_BINS] - cross_spectra.imag / power[:, _HARMONIC_BINS]
    f0_hz = refine_pitch(f0_hz, reassigned_hz, power)

    bands = np.add.reduceat(power, _MODULATION_EDGES, axis=1)
    energy = bands.sum(axis=1)
    max_energy, mean_power = float(energy.max()), float(energy.sum()) / power.size
    fine_structure = (
        _subtract_local_mean(np.log(power[:, ::2] + mean_power * 1e-3), 9) @ _BAND_DETREND_MATRIX
    )
    modulation = _subtract_local_mean(np.log(bands + max_energy * 1e-4), 11)
    is_active = energy > max_energy * 10 ** (-18 / 10)
    frame_types = np.where(is_active, np.where(periodicity > 0.5, VOICED, _UNVOICED), _SILENT)
    records = np.empty(len(frames), FRAME_DTYPE)
    records["pitch"] = (np.log2(f0_hz) % 1 - 0.5) * (_OCTAVE_STEPS - 1)
    records["marks"] = frame_types | np.packbits(modulation > 0, axis=1)[:, 0]
    records["grain"] = np.packbits(fine_structure > 0, axis=1)
    return records


def get_frame_types(records: Fingerprint) -> NDArray[np.uint8]:
    return records["marks"] & np.uint8(3)


def has_modulation(records: Fingerprint) -> NDArray[np.bool_]:
    return records["marks"] > 3


def concatenate_fingerprints(parts: Iterable[Fingerprint], gap_frames: int = 0) -> Fingerprint:
    """Join `parts` as bytes, because `np.concatenate` is slow for structured arrays."""
    gap = bytes(gap_frames * FRAME_DTYPE.itemsize)
    return np.frombuffer(gap.join([records.tobytes() for records in parts]), FRAME_DTYPE)


def _unpack_signs(records: Fingerprint, frame_types: NDArray[np.uint8]) -> FloatArray:
    signs: FloatArray = _BYTE_SIGNS.take(records["grain"], axis=0).reshape(-1, _FINE_BIT_COUNT)
    signs[frame_types == _SILENT] = 0
    return signs


def compute_similarity(probe: Fingerprint, references: Sequence[Fingerprint]) -> FloatArray:
    """Return the best-alignment similarity of `probe` to each of `references`: 1 for a copy."""
    stored = concatenate_fingerprints(references)
    rows, columns = len(probe), len(stored)
    probe_types, stored_types = get_frame_types(probe), get_frame_types(stored)
    is_voiced, probe_pitch = probe_types == VOICED, probe["pitch"]
    # Frames can be misaligned by half a hop, so the tolerance grows with the pitch slope.
    slope = np.zeros(rows, np.float32)
    slope[1:] = probe_pitch[1:] - probe_pitch[:-1]
    squared_tolerance = (
        _PITCH_TOLERANCE + np.minimum(_SLOPE_RATIO * np.abs(slope), 4 * _PITCH_TOLERANCE)
    ) ** 2
    weights = squared_tolerance * is_voiced * (0.4 / max(15, int(np.count_nonzero(is_voiced))))
    scores = (probe_pitch[:, None] - stored["pitch"].copy()).astype(np.float32)
    scores *= scores  # in place: these are the largest arrays of a call
    scores += squared_tolerance[:, None]
    np.divide(weights[:, None], scores, out=scores)
    scores *= (stored_types == VOICED).astype(np.float32)
    probe_signs = _unpack_signs(probe, probe_types)
    probe_signs *= 0.6 / _FINE_BIT_COUNT / max(15, int(np.count_nonzero(probe_types)))
    scores += probe_signs @ _unpack_signs(stored, stored_types).T

    # Reshaping with a row length one shorter turns each diagonal (one alignment) into a column.
    padded = np.zeros((rows, rows + columns), np.float32)
    padded[:, :columns] = scores[::-1]
    alignments = np.ones(rows, np.float32) @ padded.ravel()[:-rows].reshape(rows, -1)
    starts = accumulate(map(len, references[:-1]), initial=rows // 2)  # by probe centre
    last_index = len(alignments) - 1
    return np.maximum.reduceat(alignments, [min(start, last_index) for start in starts])
