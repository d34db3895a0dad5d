"""Hold music for evaluation, by string and FM synthesis. Training uses additive synthesis."""

from collections.abc import Callable

import numpy as np
from scipy import signal

from agent.audio.features import SAMPLE_RATE
from benchmarks.simulation.channel import Audio, compute_rms

MAJOR_SCALE = np.array([0, 2, 4, 5, 7, 9, 11, 12])  # in semitones


def _render_plucked_note(f0_hz: float, times_s: Audio, rng: np.random.Generator) -> Audio:
    """Return a Karplus-Strong string: a noise burst in a delay line with low-pass feedback."""
    period = round(SAMPLE_RATE / f0_hz)
    burst, feedback = np.zeros(len(times_s)), np.zeros(period + 2)
    burst[:period] = rng.uniform(-1, 1, period)
    feedback[[0, -2, -1]] = 1, -0.495, -0.495
    return np.asarray(signal.lfilter([1], feedback, burst))


def _render_electric_piano_note(f0_hz: float, times_s: Audio, rng: np.random.Generator) -> Audio:
    phase = 2 * np.pi * f0_hz * times_s
    modulation = rng.uniform(1, 3) * np.exp(-4 * times_s) * np.sin(phase)
    return np.asarray(np.sin(phase + modulation) * np.exp(-3 * times_s))


def _render_reed_note(f0_hz: float, times_s: Audio, rng: np.random.Generator) -> Audio:
    vibrato = f0_hz * rng.uniform(0, 0.012) / 5.5 * np.sin(2 * np.pi * 5.5 * times_s)
    phase = 2 * np.pi * f0_hz * times_s + vibrato
    return np.asarray(np.sin(phase + 2 * np.sin(2 * phase)) * np.minimum(1, times_s / 0.05))


_INSTRUMENTS: list[Callable[[float, Audio, np.random.Generator], Audio]] = [
    _render_plucked_note,
    _render_electric_piano_note,
    _render_reed_note,
]


def generate_hold_music(seed: int, duration_s: float = 12) -> Audio:
    """Return notes or triads within the pitch range of speech, with rests between phrases."""
    rng = np.random.default_rng(seed)
    render_note, tonic_hz = _INSTRUMENTS[seed % len(_INSTRUMENTS)], rng.uniform(110, 220)
    intervals, parts = rng.choice([1, 1, 3]), list[Audio]()
    while sum(map(len, parts)) < duration_s * SAMPLE_RATE:
        times_s = np.arange(int(rng.uniform(0.25, 0.8) * SAMPLE_RATE)) / SAMPLE_RATE
        semitones = rng.choice(MAJOR_SCALE) + np.array([0, 4, 7])[:intervals]
        chord = sum(render_note(tonic_hz * 2 ** (n / 12), times_s, rng) for n in semitones)
        parts.append(chord * np.minimum(1, times_s[::-1] / 0.04))
        parts.append(np.zeros(int(rng.choice([0, 0.3, 0.8]) * SAMPLE_RATE)))
    music = np.concatenate(parts)
    return music / compute_rms(music)
