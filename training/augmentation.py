"""Data augmentation: channel simulation, speech codecs and speaking style perturbation.

Filters are applied by circular convolution, so the reverberation tail also covers the start of a
crop, as that of preceding audio would. Codecs need sox (with libsox-fmt-all) and ffmpeg.

Pitch, vocal effort and vocal tract length (VTL) are perturbed independently: resampling shifts
pitch and formants together, and each frame's spectral envelope is then warped to its target.
The benchmark uses a different method, PSOLA, so that overfitting to this one gains nothing.
"""

import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from agent.audio.features import SAMPLE_RATE, FloatArray

CROP_SAMPLES = 6144  # 73 frames, about one word with its margins
PACKET_SAMPLES = 160
Spectra = NDArray[np.complex64]

_HZ = np.maximum(fft.rfftfreq(CROP_SAMPLES, 1 / SAMPLE_RATE), 20)
_OCTAVES = np.log2(_HZ / 1000)


def _draw_handset_gains(rng: np.random.Generator, count: int) -> FloatArray:
    def draw_uniform(low: float, high: float) -> NDArray[np.float64]:
        return rng.uniform(low, high, (count, 1))

    gain_db = draw_uniform(-3, 3) * _OCTAVES
    for _ in range(4):
        resonance = 1 / (1 + ((_OCTAVES - draw_uniform(-1.8, 1.8)) / draw_uniform(0.15, 0.9)) ** 2)
        gain_db += draw_uniform(-8, 8) * resonance
    gain_db *= draw_uniform(0.3, 1.1)
    low_cut = 1 + (draw_uniform(80, 480) / _HZ) ** draw_uniform(3, 9)
    high_cut = 1 + np.minimum(_HZ / draw_uniform(2950, 3950), 2) ** draw_uniform(12, 60)
    return np.asarray(10 ** (gain_db / 20) / np.sqrt(low_cut * high_cut), np.float32)


def _add_phase(gains: FloatArray, rng: np.random.Generator) -> Spectra:
    """Return spectra with minimum (mostly) or zero phase, some with a hybrid's all-pass delay."""
    cepstra = fft.irfft(np.log(gains + 1e-3))[:, : CROP_SAMPLES // 2]
    phases = 2 * fft.rfft(cepstra, CROP_SAMPLES).imag * (rng.random((len(gains), 1)) < 0.85)
    corner_hz, q_factor = rng.uniform((100, 0.5), (600, 2), (len(gains), 1, 2)).transpose(2, 0, 1)
    all_pass = -2 * np.arctan2(_HZ * corner_hz / q_factor, corner_hz**2 - _HZ**2)
    phases += all_pass * (rng.random((len(gains), 1)) < 0.25)
    return np.asarray(
        gains * np.exp(1j * phases) * rng.choice([-1, 1], corner_hz.shape), np.complex64
    )


def _draw_room_responses(rng: np.random.Generator, count: int) -> Spectra:
    """Return spectra of a direct path, sparse early reflections and a dense decaying tail."""
    seconds = np.arange(CROP_SAMPLES) / SAMPLE_RATE
    is_reflection = rng.random((count, CROP_SAMPLES)) < 0.02 + (seconds / 0.04) ** 2
    decay = 10 ** (-3 * seconds / rng.uniform(0.1, 0.8, (count, 1)))
    tail = rng.standard_normal((count, CROP_SAMPLES)) * is_reflection * decay
    direct_db = rng.uniform(0, 18, (count, 1))
    tail *= 10 ** (-direct_db / 20) / np.linalg.norm(tail, axis=1, keepdims=True)
    tail[:, 0] = 1
    return np.asarray(fft.rfft(tail), np.complex64)


def _draw_noise_spectra(
    rng: np.random.Generator, count: int, recordings: list[FloatArray]
) -> Spectra:
    """Return 2/3 recorded noise and 1/3 white noise, each with a random spectral tilt."""
    crops = rng.standard_normal((count, CROP_SAMPLES))
    for index in range(count * 2 // 3):
        recording = recordings[index % len(recordings)]
        start = rng.integers(len(recording))
        crops[index] = 1e-5 * crops[index] + recording.take(
            start + np.arange(CROP_SAMPLES), mode="wrap"
        )
    tilt = 10 ** (rng.uniform(-6, 2, (count, 1)) * _OCTAVES / 20)
    return np.asarray(fft.rfft(crops) * tilt * (_HZ > 100), np.complex64)


def _normalise_spectra(spectra: Spectra) -> Spectra:
    components = spectra.view(np.float32)
    norms = np.sqrt(np.einsum("ij,ij->i", components, components)) + np.float32(1e-9)
    return np.asarray(components / norms[:, None]).view(np.complex64)


class ChannelAugmenter:
    def __init__(
        self, noises: list[FloatArray], rng: np.random.Generator, has_phase: bool = False
    ) -> None:
        """A model with waveform input needs `has_phase`, which gives handsets a phase response."""
        gains = _draw_handset_gains(rng, 8192)
        self._handset_filters: FloatArray | Spectra = _add_phase(gains, rng) if has_phase else gains
        self._room_filters = _draw_room_responses(rng, 2048)
        self._noise_spectra = _normalise_spectra(_draw_noise_spectra(rng, 6144, noises))

    def augment_batch(
        self,
        spectra: Spectra,
        crosstalk_rate: float,
        rng: np.random.Generator,
        min_snr_db: float = 9,
    ) -> FloatArray:
        """Return the waveform of each row of `spectra` after an independent random channel."""
        count = len(spectra)

        def draw_rows(probability: float) -> NDArray[np.intp]:
            return np.flatnonzero(rng.random(count) < probability)

        def draw_gain(low: float, high: float, rows: int) -> FloatArray:
            return (10 ** (-rng.uniform(low, high, (rows, 1)) / 20)).astype(np.float32)

        spectra = spectra.copy()
        rows = draw_rows(0.25)
        spectra[rows] *= rng.choice(self._room_filters, len(rows))
        spectra = _normalise_spectra(spectra)
        rows = draw_rows(crosstalk_rate)
        spectra[rows] += rng.choice(spectra, len(rows)) * draw_gain(10, 25, len(rows))
        spectra += rng.choice(self._noise_spectra, count) * draw_gain(min_snr_db, 42, count)
        audio: FloatArray = fft.irfft(spectra * rng.choice(self._handset_filters, count))
        audio /= np.abs(audio).max(axis=1, keepdims=True) + 1e-9

        rows = draw_rows(0.1)
        audio[rows] = np.clip(audio[rows] / draw_gain(0, 12, len(rows)), -1, 1)
        rows = draw_rows(0.6)
        attenuated = audio[rows] * draw_gain(0, 24, len(rows))
        levels = np.round(np.log1p(255 * np.abs(attenuated)) * np.float32(127 / np.log(256)))
        audio[rows] = np.sign(attenuated) * np.expm1(levels * np.float32(np.log(256) / 127)) / 255
        rows = draw_rows(0.1)
        is_received = rng.random((len(rows), CROP_SAMPLES // PACKET_SAMPLES + 1)) > 0.06
        audio[rows] *= is_received.repeat(PACKET_SAMPLES, axis=1)[:, :CROP_SAMPLES]
        return audio


_SOX_RAW = "-t s16 -r 8000 -c 1 -"
_FFMPEG = "ffmpeg -v error -threads 1"
_FFMPEG_RAW = "-f s16le -ar 8000 -ac 1"


def _build_sox_commands(file_type: str, options: str = "") -> tuple[str, str]:
    return f"sox -D {_SOX_RAW} -t {file_type} {options} -", f"sox -D -t {file_type} - {_SOX_RAW}"


def _build_ffmpeg_commands(options: str) -> tuple[str, str]:
    encode = f"{_FFMPEG} {_FFMPEG_RAW} -i - {options} -f ogg -"
    return encode, f"{_FFMPEG} -i - {_FFMPEG_RAW} -"


CODECS = {
    "gsm": _build_sox_commands("gsm"),
    "amr-4.75": _build_sox_commands("amr-nb", "-C 0"),
    "amr-5.9": _build_sox_commands("amr-nb", "-C 2"),
    "amr-7.4": _build_sox_commands("amr-nb", "-C 4"),
    "amr-12.2": _build_sox_commands("amr-nb", "-C 7"),
    "opus-8": _build_ffmpeg_commands("-c:a libopus -b:a 8k -application voip -compression_level 1"),
    "speex-8": _build_ffmpeg_commands("-c:a libspeex -b:a 8k -compression_level 1"),
}


def transcode_audio(audio: NDArray[np.floating], codec: str) -> FloatArray:
    """Encode and decode `audio` with `codec`, preserving its length."""
    data = (np.clip(audio, -1, 1) * 32767).astype("<i2").tobytes()
    for command in CODECS[codec]:
        data = subprocess.run(command.split(), input=data, capture_output=True, check=True).stdout
    decoded = np.frombuffer(data, "<i2")[: len(audio)] / np.float32(32768)
    return np.pad(decoded, (0, len(audio) - len(decoded)))


NEUTRAL_STD_SEMITONES = 1.8  # of pitch, slightly above that of real neutral speech
HIGH_AROUSAL_RATE, LOW_AROUSAL_RATE = 0.25, 0.12

_FFT_SIZE, _HOP = 256, 128
_BINS = _FFT_SIZE // 2 + 1
_STFT_HZ = fft.rfftfreq(_FFT_SIZE, 1 / SAMPLE_RATE)
_STFT_OCTAVES = np.log2(np.clip(_STFT_HZ, 150, 2500) / 700)
_HANN = np.hanning(_FFT_SIZE + 1)[:-1].astype(np.float32)
_MIN_PERIOD, _MAX_PERIOD = 18, 110  # samples
_CEPSTRUM_SIZE = 44
_COSINES = np.cos(np.pi * np.outer(np.arange(_BINS), np.arange(_BINS)) / _HOP).astype(np.float32)
_DCT_WEIGHTS = np.array([0.5, *[1] * (_BINS - 2), 0.5], np.float32)
_TO_CEPSTRUM = (_COSINES * _DCT_WEIGHTS[:, None] / _HOP)[:, :_CEPSTRUM_SIZE].copy()
_FROM_CEPSTRUM = (2 * _COSINES * _DCT_WEIGHTS[:, None])[:_CEPSTRUM_SIZE].copy()


@dataclass(frozen=True)
class SpeakingStyles:
    """One value per crop."""

    semitones: NDArray[np.float64]
    effort: NDArray[np.float64]  # vocal effort: 1 is shouted speech, and -1 is soft speech


def draw_styles(is_emotional: NDArray[np.bool_], rng: np.random.Generator) -> SpeakingStyles:
    """Draw mostly neutral styles. High arousal raises pitch and effort, and low lowers both.

    Crops with `is_emotional` already have an acted emotion, and get only the neutral variation.
    """
    count, variate = len(is_emotional), np.where(is_emotional, 1, rng.random(len(is_emotional)))
    is_high, is_low = (
        variate < HIGH_AROUSAL_RATE,
        (variate >= HIGH_AROUSAL_RATE) & (variate < HIGH_AROUSAL_RATE + LOW_AROUSAL_RATE),
    )
    arousal = rng.uniform(0.2, 1, count) * (is_high * 1.0 - is_low)
    semitones = arousal * np.where(is_high, 9, 4) + rng.normal(0, NEUTRAL_STD_SEMITONES, count)
    effort = arousal * rng.uniform(0, 1.3, count) + rng.normal(0, 0.12, count)
    return SpeakingStyles(semitones, effort)


def get_segment_length(semitones: float) -> int:
    """Return the sample count that, resampled to one crop, raises pitch by about `semitones`."""
    return 2 * int(fft.next_fast_len(round(0.99 * CROP_SAMPLES / 2 * 2 ** (semitones / 12))))


def apply_styles(
    segments: Sequence[FloatArray], vtl_factors: NDArray[np.float64], effort: NDArray[np.float64]
) -> Spectra:
    """Return each segment's spectrum at crop length, with formants scaled by `vtl_factors`."""
    ratios = np.array([len(segment) / CROP_SAMPLES for segment in segments])[:, None]
    # An open jaw raises the first formant, and the others far less.
    f1_warp = 1 + effort[:, None] * (0.1 * np.exp(-np.square(_STFT_HZ / 1300)) + 0.01)
    bins = np.arange(_BINS)
    warp = _build_warp_matrices(bins / vtl_factors[:, None] / f1_warp) - _build_warp_matrices(
        bins / ratios
    )
    tilt = effort[:, None] * _STFT_OCTAVES * 3.5 * np.log(10) / 20  # 3.5 dB an octave for a shout
    gains = np.exp(
        np.clip(_estimate_envelopes(segments) @ warp, -4, 4) + tilt[:, None].astype(np.float32)
    )

    blocks = _resample_segments(segments).reshape(len(segments), -1, _HOP)
    frames = np.concatenate([np.roll(blocks, 1, axis=1), blocks], axis=2) * np.sqrt(_HANN)
    frames = fft.irfft(fft.rfft(frames) * gains) * np.sqrt(_HANN)
    overlap_added = frames[..., _HOP:] + np.roll(frames[..., :_HOP], -1, axis=1)
    return np.asarray(fft.rfft(overlap_added.reshape(len(segments), CROP_SAMPLES)), np.complex64)


def _resample_segments(segments: Sequence[FloatArray]) -> FloatArray:
    """Resample to crop length, mirroring the spectrum into any upper band left empty."""
    spectra = np.empty((len(segments), CROP_SAMPLES // 2 + 1), np.complex64)
    for row, segment in zip(spectra, segments, strict=True):
        spectrum = fft.rfft(segment)[: len(row)]
        row[: len(spectrum)] = spectrum
        row[len(spectrum) :] = spectrum[::-1][1 : 1 + len(row) - len(spectrum)].conj()
    return np.asarray(fft.irfft(spectra))


def _estimate_envelopes(segments: Sequence[FloatArray]) -> FloatArray:
    """Return the log amplitude through the harmonic peaks, as (segments, frames, bins)."""
    offsets = np.arange(CROP_SAMPLES // _HOP) * _HOP / CROP_SAMPLES
    frames = np.empty((len(segments), len(offsets), _FFT_SIZE), np.float32)
    for row, segment in zip(frames, segments, strict=True):
        wrapped = np.concatenate([segment[-_HOP:], segment, segment[:_HOP]])
        windows = np.ndarray((len(segment), _FFT_SIZE), np.float32, wrapped, strides=(4, 4))
        row[:] = windows[(offsets * len(segment)).astype(int)]
    amplitude = np.abs(fft.rfft(frames * _HANN))
    correlation = amplitude.sum(axis=1) @ _COSINES[:, _MIN_PERIOD:_MAX_PERIOD]
    periods = _MIN_PERIOD + correlation.argmax(axis=1)
    cutoff = np.minimum(0.7 * periods, _CEPSTRUM_SIZE)[:, None, None]
    lifter = np.clip(3 * (1 - np.arange(_CEPSTRUM_SIZE) / cutoff), 0, 1).astype(np.float32)

    floor = 3e-4 * amplitude.max(axis=(1, 2), keepdims=True) + np.float32(1e-9)
    envelope = peaks = np.log(amplitude + floor)
    for _ in range(3):  # true-envelope iteration: each pass fills the valleys between harmonics
        cepstra = (np.maximum(peaks, envelope).reshape(-1, _BINS) @ _TO_CEPSTRUM).reshape(
            len(segments), len(offsets), -1
        )
        envelope = ((cepstra * lifter).reshape(-1, _CEPSTRUM_SIZE) @ _FROM_CEPSTRUM).reshape(
            peaks.shape
        )
    return envelope


def _build_warp_matrices(positions: NDArray[np.float64]) -> FloatArray:
    """Return matrices that interpolate a spectrum at fractional bins, mirrored at Nyquist."""
    mirrored = np.minimum(_HOP - np.abs(_HOP - positions), _HOP - 1e-3)
    lower_bins = mirrored.astype(int)
    matrices = np.zeros((len(positions), _BINS, _BINS), np.float32)
    rows, columns = np.indices(positions.shape)
    matrices[rows, lower_bins, columns] = 1 - (mirrored - lower_bins)
    matrices[rows, lower_bins + 1, columns] = mirrored - lower_bins
    return matrices
