"""Random music, call progress tones and held vowels, as training examples."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, signal

from agent.audio.features import SAMPLE_RATE, FloatArray

MAX_PARTIAL_HZ = 3900
SCALES = ([0, 2, 4, 5, 7, 9, 11], [0, 2, 3, 5, 7, 8, 10], [0, 2, 4, 7, 9])  # in semitones
TONES_HZ = ([400], [425], [450], [400, 450], [440, 480], [350, 440], [480, 620], [1000], [1400])


def normalise_rms(samples: NDArray[np.floating]) -> FloatArray:
    return np.asarray(samples / (np.sqrt(np.mean(samples**2)) + 1e-9), np.float32)


def draw_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _draw_smooth_noise(rng: np.random.Generator, length: int, rate_hz: float) -> FloatArray:
    """Return Gaussian noise drawn at `rate_hz` and interpolated to `length` samples."""
    positions = np.arange(length) * rate_hz / SAMPLE_RATE
    knots = rng.standard_normal(int(positions[-1]) + 2)
    return np.interp(positions, np.arange(len(knots)), knots).astype(np.float32)


@dataclass(frozen=True)
class Instrument:
    partial_ratios: FloatArray
    partial_gains: FloatArray
    decay_per_s: float  # 0 for a bowed or blown note
    damping: float  # the exponent by which higher partials decay faster
    attack_s: float
    release_s: float
    vibrato_ratio: float
    drift_ratio: float
    detune_ratio: float  # of a second oscillator, or 0
    noise_gain: float

    def render_note(self, f0_hz: float, duration_s: float, rng: np.random.Generator) -> FloatArray:
        length = int((duration_s + min(0.6, 3 * self.release_s)) * SAMPLE_RATE)
        times_s = np.arange(length, dtype=np.float32) / SAMPLE_RATE
        vibrato = np.sin(2 * np.pi * rng.uniform(4.5, 7) * times_s + rng.uniform(0, 7))
        deviation = self.vibrato_ratio * vibrato
        deviation += self.drift_ratio * _draw_smooth_noise(rng, length, 8)
        phase = 2 * np.pi * f0_hz * (times_s + deviation.cumsum() / SAMPLE_RATE)
        is_audible = self.partial_ratios * f0_hz < MAX_PARTIAL_HZ
        ratios = self.partial_ratios[is_audible, None]
        partials = np.sin(ratios * phase + 7 * rng.random(ratios.shape, np.float32))
        if self.detune_ratio:
            partials += 0.7 * np.sin(ratios * phase * (1 + self.detune_ratio))
        if self.decay_per_s:
            partials *= np.exp(-np.minimum(self.decay_per_s * ratios**self.damping * times_s, 20))
        note = self.partial_gains[is_audible] @ partials
        noise_envelope = np.exp(-np.minimum(8 * self.decay_per_s * times_s, 20))
        note += self.noise_gain * noise_envelope * rng.standard_normal(length, np.float32)
        release = np.exp(-np.maximum(0, times_s - duration_s) / self.release_s)
        return note * np.minimum(1, times_s / self.attack_s) * release


def draw_instrument(rng: np.random.Generator) -> Instrument:
    """Draw a string, a wind instrument, an organ or a bell, with a random spectrum."""
    numbers = np.arange(1, rng.choice([3, 6, 10, 16, 28]) + 1)
    gains = numbers ** -rng.uniform(0.2, 2.2) * np.exp(
        rng.normal(0, rng.uniform(0, 0.9), len(numbers))
    )
    if rng.random() < 0.2:
        gains[1::2] *= rng.uniform(0, 0.3)
    is_struck = rng.random() < 0.5
    ratios = numbers * np.sqrt(1 + is_struck * draw_log_uniform(rng, 1e-6, 1e-3) * numbers**2)
    if is_struck and rng.random() < 0.15:
        ratios = numbers ** rng.uniform(1.1, 1.9)
    return Instrument(
        ratios.astype(np.float32),
        (gains / np.linalg.norm(gains)).astype(np.float32),
        is_struck * draw_log_uniform(rng, 0.7, 12),
        rng.uniform(0, 1),
        draw_log_uniform(rng, 0.002, 0.015 if is_struck else 0.15),
        draw_log_uniform(rng, 0.01, 0.25),
        (not is_struck and rng.random() < 0.55) * draw_log_uniform(rng, 0.002, 0.025),
        (not is_struck and rng.random() < 0.4) * draw_log_uniform(rng, 0.0005, 0.003),
        (rng.random() < 0.25) * draw_log_uniform(rng, 0.001, 0.008),
        draw_log_uniform(rng, 0.001, 0.3 if is_struck else 0.05),
    )


def _render_drum(rng: np.random.Generator) -> FloatArray:
    times_s = np.arange(SAMPLE_RATE // 2) / SAMPLE_RATE
    frequency_hz = draw_log_uniform(rng, 55, 500) * (1 + rng.uniform(0, 1) * np.exp(-30 * times_s))
    phase = 2 * np.pi * frequency_hz.cumsum() / SAMPLE_RATE
    body = sum(rng.random() * np.sin(ratio * phase) for ratio in (1, 1.59, 2.14))
    noise = signal.lfilter([1], [1, rng.uniform(-0.9, 0.9)], rng.standard_normal(len(times_s)))
    hit = body + draw_log_uniform(rng, 0.02, 4) * noise
    return normalise_rms(hit * np.exp(-draw_log_uniform(rng, 8, 60) * times_s))


def _mix_at(track: FloatArray, sound: FloatArray, start_s: float) -> None:
    tail = track[int(start_s * SAMPLE_RATE) :]
    tail[: len(sound)] += sound[: len(tail)]


def synthesise_music(rng: np.random.Generator, duration_s: float) -> FloatArray:
    """Return one to three instruments that play melodies or chords, with optional drums."""
    music = np.zeros(int(duration_s * SAMPLE_RATE), np.float32)
    scale, beat_s = SCALES[rng.integers(len(SCALES))], rng.uniform(0.15, 0.6)
    tonic_hz = draw_log_uniform(rng, 65, 130)
    for _ in range(rng.choice([1, 1, 2, 3])):
        instrument, track, start_s = draw_instrument(rng), np.zeros_like(music), 0.0
        degree = int(rng.integers(3 * len(scale)))
        chord_size, legato_ratio = rng.choice([1, 1, 1, 2, 3]), rng.uniform(0.4, 1.3)
        while start_s < duration_s:
            note_s = beat_s * int(rng.choice([1, 1, 2, 3]))
            degree = int(np.clip(degree + rng.integers(-3, 4), 0, 3 * len(scale)))
            for chord_degree in range(degree, degree + 2 * chord_size, 2):
                octave, step = divmod(chord_degree, len(scale))
                f0_hz = tonic_hz * 2 ** (octave + scale[step] / 12)
                note = instrument.render_note(f0_hz, note_s * legato_ratio, rng)
                _mix_at(track, note * rng.uniform(0.3, 1), start_s)
            start_s += note_s + beat_s * (rng.random() < 0.25)
        music += normalise_rms(track) * rng.uniform(0.3, 1)
    if rng.random() < 0.35:
        drums, gain = [_render_drum(rng) for _ in range(3)], draw_log_uniform(rng, 0.1, 2)
        for start_s in np.arange(0, duration_s, beat_s).tolist():
            _mix_at(music, drums[rng.integers(3)] * gain * rng.random(), start_s)
    if rng.random() < 0.15:
        music = np.tanh(normalise_rms(music) * rng.uniform(0.5, 3))
    return normalise_rms(music)


def synthesise_solo(rng: np.random.Generator, duration_s: float) -> FloatArray:
    """Return separate notes of a bright instrument at a voice's pitch: the hardest music."""
    instrument, music = draw_instrument(rng), np.zeros(int(duration_s * SAMPLE_RATE), np.float32)
    numbers, start_s = np.arange(1, 31, dtype=np.float32), 0.0
    gains = np.exp(rng.normal(0, rng.uniform(0.1, 1.2), len(numbers)))
    gains /= 1 + (numbers / draw_log_uniform(rng, 2, 20)) ** rng.uniform(1, 6)
    gains[1::2] *= rng.choice([1, 1, 1, 0.3, 0])
    instrument = replace(
        instrument, partial_ratios=numbers, partial_gains=normalise_rms(gains) / 5.5
    )
    while start_s < duration_s:
        note_s = rng.uniform(0.2, 0.9)
        _mix_at(music, instrument.render_note(draw_log_uniform(rng, 90, 400), note_s, rng), start_s)
        start_s += note_s + rng.choice([0, rng.uniform(0, 0.7)])
    return normalise_rms(music)


def synthesise_tone(rng: np.random.Generator, duration_s: float) -> FloatArray:
    """Return a ring-back, busy or warning tone with a random cadence."""
    times_s = np.arange(int(duration_s * SAMPLE_RATE)) / SAMPLE_RATE
    frequencies_hz = TONES_HZ[rng.integers(len(TONES_HZ))]
    shift = 1 if rng.random() < 0.5 else draw_log_uniform(rng, 0.6, 2.5)
    tone = np.sin(2 * np.pi * shift * np.outer(frequencies_hz, times_s)).sum(axis=0)
    tone *= 1 + (rng.random() < 0.3) * np.sin(2 * np.pi * rng.uniform(16, 50) * times_s)
    on_s = draw_log_uniform(rng, 0.1, 1.2)
    return normalise_rms(tone * (times_s % (on_s + rng.uniform(0.15, 0.6)) < on_s))


def synthesise_held_vowel(word: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Return the loudest 50 ms of `word`, sustained by linear prediction with a new source.

    The corpus has few held vowels from men, and those are the product's words.
    """
    start = int(signal.fftconvolve(word**2, np.ones(400), "valid").argmax())
    frame = signal.lfilter([1, -0.95], 1, word)[start : start + 400] * np.hanning(400)
    correlation = np.correlate(frame, frame, "full")[399:412]
    correlation[0] = correlation[0] * 1.0001 + 1e-12
    predictor = np.append(1, -linalg.solve_toeplitz(correlation[:-1], correlation[1:]))
    length = int(rng.uniform(0.25, 1.1) * SAMPLE_RATE)
    progress = np.linspace(0, 1, length)
    log_f0 = rng.normal(-0.01, 0.03) * progress + rng.normal(0, 0.05) * np.exp(-12 * progress)
    log_f0 += draw_log_uniform(rng, 0.002, 0.012) * _draw_smooth_noise(rng, length, 10)
    log_f0 += draw_log_uniform(rng, 0.0015, 0.01) * _draw_smooth_noise(rng, length, 90)
    f0_hz = draw_log_uniform(rng, 85, 240) * np.exp(log_f0)
    phase = (2 * np.pi * f0_hz.cumsum() / SAMPLE_RATE).astype(np.float32)
    numbers = np.arange(1, int(MAX_PARTIAL_HZ / f0_hz.max()) + 1, dtype=np.float32)
    source = normalise_rms(np.cos(np.outer(numbers, phase)).sum(axis=0))
    source += draw_log_uniform(rng, 0.015, 0.3) * rng.standard_normal(length, np.float32)
    shimmer = rng.uniform(0.02, 0.1) * _draw_smooth_noise(rng, length, 12)
    source *= np.exp(shimmer - rng.uniform(-0.3, 0.8) * progress)
    source *= np.minimum(progress / rng.uniform(0.03, 0.25), 1)
    source *= np.minimum((1 - progress) / rng.uniform(0.05, 0.4), 1)
    return normalise_rms(signal.lfilter([1], np.convolve(predictor, [1, -0.95]), source))
