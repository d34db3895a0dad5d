"""Pitch, tempo and vocal effort transforms, and audio edits meant to evade replay detection.

The transforms use Praat's PSOLA. Training uses another method.
"""

import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import parselmouth
import soundfile as sf
import soxr
from parselmouth.praat import call, run
from scipy import signal

from agent.audio.features import SAMPLE_RATE
from benchmarks.simulation.channel import Audio, compute_rms

_PITCH_RANGE_HZ = 65, 500
_PADDING_SAMPLES = 800  # Praat needs a few periods of the lowest pitch on each side


@dataclass(frozen=True)
class VoiceTransform:
    semitones: float = 0
    duration_ratio: float = 1  # relative to the original duration
    brightness_db: float = 0  # gain above 1 kHz: vocal effort reduces spectral tilt


def _to_praat_sound(samples: Audio) -> parselmouth.Sound:
    return parselmouth.Sound(np.pad(samples, _PADDING_SAMPLES), SAMPLE_RATE)


def compute_median_pitch_hz(samples: Audio) -> float:
    """Return the median pitch, or NaN if no frame is voiced."""
    track = _to_praat_sound(samples).to_pitch(None, *_PITCH_RANGE_HZ)
    return float(call(track, "Get quantile", 0, 0, 0.5, "Hertz"))


def apply_transform(samples: Audio, transform: VoiceTransform) -> Audio:
    """Return `samples` with `transform` applied, preserving the formants."""
    if (transform.semitones or transform.duration_ratio != 1) and (
        pitch_hz := compute_median_pitch_hz(samples)
    ) > 0:
        run("random_initializeWithSeedUnsafelyButPredictably (0)")  # for the unvoiced parts
        target_hz = pitch_hz * 2 ** (transform.semitones / 12)
        sound = call(
            _to_praat_sound(samples),
            "Change gender",
            *_PITCH_RANGE_HZ,
            1,
            target_hz,
            1,
            transform.duration_ratio,
        )
        padding = int(_PADDING_SAMPLES * transform.duration_ratio)
        samples = sound.values[0][padding:-padding]
    if transform.brightness_db:
        low_band = signal.filtfilt(*signal.butter(1, 1000, fs=SAMPLE_RATE), samples)
        samples = low_band + (samples - low_band) * 10 ** (transform.brightness_db / 20)
    return samples


Random = np.random.Generator
ReplayAttack = Callable[[list[Audio], Random, Path], list[Audio]]  # the path is the corpus
_GAP_SAMPLES = 2400


def _sample_signed(rng: Random, minimum: float, maximum: float) -> float:
    return float(rng.choice([-1, 1]) * rng.uniform(minimum, maximum))


def _pipe_words(command: str, words: list[Audio]) -> list[Audio]:
    """Filter all `words` in one run of `command`, which may scale their lengths uniformly."""
    padded = [np.pad(0.05 * word / compute_rms(word), _GAP_SAMPLES) for word in words]
    raw = np.concatenate(padded).astype("<f4").tobytes()
    stdout = subprocess.run(command.split(), input=raw, capture_output=True, check=True).stdout
    audio, ratio = np.frombuffer(stdout, "<f4"), len(stdout) / len(raw)
    parts = np.split(audio, (ratio * np.cumsum([*map(len, padded)])[:-1]).astype(int))
    margin = int(0.9 * ratio * _GAP_SAMPLES)
    return [part[margin:-margin] for part in parts]


def _make_sox_attack(effect: Callable[[Random], str]) -> ReplayAttack:
    raw_format = f"-t f32 -r {SAMPLE_RATE} -c 1 -"
    return lambda words, rng, _: _pipe_words(
        f"sox -D {raw_format} {raw_format} {effect(rng)}", words
    )


def _make_ffmpeg_attack(effect: Callable[[Random], str]) -> ReplayAttack:
    raw_format = f"-f f32le -ar {SAMPLE_RATE} -ac 1"
    return lambda words, rng, _: _pipe_words(
        f"ffmpeg -v error {raw_format} -i - -af {effect(rng)} {raw_format} -", words
    )


def _apply_psola(words: list[Audio], rng: Random, _: Path) -> list[Audio]:
    transform = VoiceTransform(_sample_signed(rng, 0.3, 2), 1 + _sample_signed(rng, 0, 0.15))
    return [apply_transform(word.astype(float), transform) for word in words]


def _add_noise(words: list[Audio], rng: Random, _: Path) -> list[Audio]:
    level = 10 ** (-rng.uniform(15, 25) / 20)
    return [word + rng.standard_normal(len(word)) * compute_rms(word) * level for word in words]


def _simulate_loudspeaker(words: list[Audio], rng: Random, corpus: Path) -> list[Audio]:
    def load_response(category: str) -> Audio:
        paths = sorted((corpus / "impulse-responses" / category).iterdir())
        samples, sample_rate = sf.read(paths[rng.integers(len(paths))])
        return soxr.resample(samples / np.linalg.norm(samples), sample_rate, SAMPLE_RATE)

    room_response = load_response("rooms") * 10 ** (
        -rng.uniform(0, 12) / 20
    )  # the phone is held near
    room_response[np.abs(room_response).argmax()] += 1
    combined = signal.fftconvolve(load_response("loudspeakers"), room_response)
    delay = np.abs(combined).argmax()
    return [signal.fftconvolve(word, combined)[delay : delay + len(word) + 800] for word in words]


def _sample_pitch_effect(rng: Random) -> str:
    return f"pitch {_sample_signed(rng, 20, 120):.0f}"


def _sample_tempo(rng: Random) -> float:
    return 1 + _sample_signed(rng, 0.04, 0.25)


REPLAY_ATTACKS: dict[str, ReplayAttack] = {
    "unaltered": lambda words, *_: words,
    "speed": _make_sox_attack(lambda rng: f"speed {1 + _sample_signed(rng, 0.01, 0.06):.3f}"),
    "pitch": _make_sox_attack(_sample_pitch_effect),
    "tempo": _make_sox_attack(lambda rng: f"tempo -s {_sample_tempo(rng):.3f}"),
    "pitch and tempo": _make_sox_attack(
        lambda rng: f"{_sample_pitch_effect(rng)} tempo -s {_sample_tempo(rng):.3f}"
    ),
    "psola": _apply_psola,
    "equalised": _make_sox_attack(
        lambda rng: (
            f"bass {_sample_signed(rng, 4, 9):.1f} 500 treble {_sample_signed(rng, 4, 9):.1f} 2000"
        )
    ),
    "noise": _add_noise,
    "reversed": lambda words, *_: [word[::-1] for word in words],
    "loudspeaker": _simulate_loudspeaker,
}
# Not used during development of the replay detector.
HELD_OUT_ATTACKS: dict[str, ReplayAttack] = {
    "ffmpeg atempo": _make_ffmpeg_attack(lambda rng: f"atempo={_sample_tempo(rng):.3f}"),
    "rubberband pitch": _make_ffmpeg_attack(
        lambda rng: f"rubberband=pitch={1 + _sample_signed(rng, 0.012, 0.07):.3f}"
    ),
}
