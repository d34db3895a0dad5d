"""Vocoders and text-to-speech voices that generate spoofed speech to train the detector.

The TTS text mixes pseudo-words with the prompted words, so that content does not predict the label.
"""

import json
import subprocess
from collections.abc import Callable
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import parselmouth
import pyworld
import soundfile as sf
import soxr
from huggingface_hub import hf_hub_download
from parselmouth.praat import call
from scipy import linalg, signal

from agent.audio.features import SAMPLE_RATE, FloatArray
from agent.recognition.engines.base import open_session
from prompts.render import Kokoro, phonemise_english

Random = np.random.Generator
_WIDEBAND_HZ = 16000


def draw_ratio(rng: Random, semitones: float = 4) -> float:
    return float(2 ** (rng.uniform(-semitones, semitones) / 12))


def _vocode_world(word: FloatArray, rng: Random, vtl_factor: float = 1) -> FloatArray:
    wideband = soxr.resample(word.astype(float), SAMPLE_RATE, _WIDEBAND_HZ)
    f0, times = pyworld.dio(wideband, _WIDEBAND_HZ, frame_period=10)
    f0 = pyworld.stonemask(wideband, f0, times, _WIDEBAND_HZ)
    envelope = pyworld.cheaptrick(wideband, f0, times, _WIDEBAND_HZ)
    aperiodicity = pyworld.d4c(wideband, f0, times, _WIDEBAND_HZ, threshold=0)
    bins = (
        (np.arange(envelope.shape[1]) / vtl_factor)
        .round()
        .astype(int)
        .clip(0, envelope.shape[1] - 1)
    )
    output = pyworld.synthesize(
        f0 * draw_ratio(rng), envelope[:, bins].copy(order="C"), aperiodicity, _WIDEBAND_HZ, 10
    )
    return soxr.resample(output, _WIDEBAND_HZ, SAMPLE_RATE)


def _apply_psola(word: FloatArray, rng: Random) -> FloatArray:
    sound = parselmouth.Sound(np.pad(word, 800).astype(float), SAMPLE_RATE)
    f0 = call(sound.to_pitch(None, 65, 500), "Get quantile", 0, 0, 0.5, "Hertz")
    if not f0 > 0:
        return np.zeros(0, np.float32)
    output = call(
        sound,
        "Change gender",
        65,
        500,
        draw_ratio(rng, 1),
        f0 * draw_ratio(rng),
        1,
        draw_ratio(rng, 3),
    )
    return output.values[0]


def _draw_stft(rng: Random) -> signal.ShortTimeFFT:
    size = int(rng.choice([256, 384, 512]))
    return signal.ShortTimeFFT(
        signal.windows.hann(size, sym=False), size // 4, SAMPLE_RATE, phase_shift=None
    )


def _apply_phase_vocoder(word: FloatArray, rng: Random) -> FloatArray:
    stft, ratio = _draw_stft(rng), draw_ratio(rng, 3) ** rng.choice([-1, 1]) * 1.03
    spectra = stft.stft(np.pad(word, 512))
    positions = np.arange(0, spectra.shape[1] - 1, 1 / ratio)
    previous, following = spectra[:, positions.astype(int)], spectra[:, positions.astype(int) + 1]
    magnitude = np.abs(previous) * (1 - positions % 1) + np.abs(following) * (positions % 1)
    output = stft.istft(
        magnitude * np.exp(1j * np.angle(following * previous.conj()).cumsum(axis=1))
    )
    return soxr.resample(output, SAMPLE_RATE * ratio, SAMPLE_RATE) if rng.random() < 0.6 else output


def _apply_griffin_lim(word: FloatArray, rng: Random) -> FloatArray:
    size = int(rng.choice([256, 384, 512]))
    options = {"nperseg": size, "noverlap": size * 3 // 4}
    magnitude = np.abs(signal.stft(np.pad(word, 512), **options)[2])
    phases = rng.uniform(0, 2 * np.pi, magnitude.shape)
    for _ in range(16):
        output = signal.istft(magnitude * np.exp(1j * phases), **options)[1]
        phases = np.angle(signal.stft(output, **options)[2])
    return output


def _vocode_lpc(word: FloatArray, rng: Random) -> FloatArray:
    f0 = pyworld.dio(word.astype(float), SAMPLE_RATE, frame_period=10)[0] * draw_ratio(rng)
    increments = np.repeat(f0, 80) / SAMPLE_RATE
    pulses = np.diff(np.floor(increments.cumsum()), prepend=0) / np.sqrt(increments + 1e-9)
    source = np.where(increments > 0, pulses, 0) + rng.standard_normal(len(increments)) * np.where(
        increments > 0, 0.1, 1
    )
    padded, output, state = np.pad(np.diff(word, prepend=0), (120, 200)), [], np.zeros(12)
    for index in range(len(f0)):
        frame = padded[80 * index : 80 * index + 240] * np.hamming(240)
        autocorr = (
            np.correlate(frame, frame, "full")[239:252] * np.r_[1.0001, np.ones(12)]
            + np.r_[1e-12, np.zeros(12)]
        )
        coefficients = linalg.solve_toeplitz(autocorr[:-1], autocorr[1:])
        segment = source[80 * index : 80 * index + 80] * np.sqrt(
            max(0, autocorr[0] - coefficients @ autocorr[1:])
        )
        segment, state = signal.lfilter([1], np.r_[1, -coefficients], segment, zi=state)
        output.append(segment)
    return signal.lfilter([1], [1, -0.95], np.concatenate(output))


def _vocode_harmonic(word: FloatArray, rng: Random) -> FloatArray:
    """Resynthesise `word` as a sum of harmonics that follows its spectral envelope."""
    f0, times = pyworld.dio(word.astype(float), SAMPLE_RATE, frame_period=10)
    f0 = pyworld.stonemask(word.astype(float), f0, times, SAMPLE_RATE)
    if not f0.any():
        return np.zeros(0, np.float32)
    envelope = np.sqrt(pyworld.cheaptrick(word.astype(float), f0, times, SAMPLE_RATE))
    seconds, orders = np.arange(len(word)) / SAMPLE_RATE, np.arange(1, 41)[:, None]
    contour = np.interp(times, times[f0 > 0], f0[f0 > 0]) * draw_ratio(rng)
    bins = (orders * contour / SAMPLE_RATE * 2 * envelope.shape[1]).astype(int)
    amplitudes = np.pad(envelope, ((0, 0), (0, 1)))[
        np.arange(len(times)), bins.clip(0, envelope.shape[1])
    ]
    phase = np.interp(seconds, times, contour).cumsum() * (2 * np.pi / SAMPLE_RATE)
    offsets = rng.normal(0, rng.choice([0, 0.5, 3]), orders.shape)
    offsets = (
        offsets + rng.normal(0, rng.uniform(0, 0.02), amplitudes.shape).cumsum(axis=1) * orders
    )
    output = np.zeros(len(word))
    for order, amplitude, offset in zip(orders, amplitudes, offsets, strict=True):
        output += np.interp(seconds, times, amplitude) * np.cos(
            order * phase + np.interp(seconds, times, offset)
        )
    return output.astype(np.float32)


VOCODERS: dict[str, Callable[[FloatArray, Random], FloatArray]] = {
    "WORLD": _vocode_world,
    "WORLD with another throat": lambda word, rng: _vocode_world(word, rng, draw_ratio(rng, 2.5)),
    "PSOLA": _apply_psola,
    "Phase vocoder": _apply_phase_vocoder,
    "Griffin-Lim": _apply_griffin_lim,
    "LPC": _vocode_lpc,
    "Harmonic vocoder": _vocode_harmonic,
}

type TtsVoice = Callable[[Random], FloatArray]  # a few seconds of one speaker
_VOWEL_WORDS = ("ay", "ee", "eye", "oh", "you")
_VOWELS = ("a", "e", "i", "o", "u", "ee", "oo", "ai", "ow", "ar")


def _generate_text(rng: Random) -> str:
    def draw_word() -> str:
        if rng.random() < 0.25:
            return f"{rng.choice(_VOWEL_WORDS)},"
        consonants = rng.choice(list("bdfgjklmnprstvwz"), 2)
        return (
            f"{consonants[0]}{rng.choice(_VOWELS)}{consonants[1]}{rng.choice(['', 'y', 'er', 'a'])}"
        )

    return " ".join(draw_word() for _ in range(7)).rstrip(",") + "."


def _synthesise_espeak_or_flite(rng: Random) -> FloatArray:
    if rng.random() < 0.3:
        voice, pitch = rng.choice(["m1", "m3", "m7", "f2", "f4"]), rng.integers(25, 75)
        command = f"espeak-ng --stdout -v en+{voice} -p {pitch} -s 130"
    else:
        voice, tempo = rng.choice(["awb", "rms", "slt", "kal16"]), rng.uniform(1, 1.6)
        command = f"flite -voice {voice} --setf duration_stretch={tempo} -o /dev/stdout -t"
    output, rate = sf.read(
        BytesIO(subprocess.check_output([*command.split(), _generate_text(rng)]))
    )
    return soxr.resample(output, rate * draw_ratio(rng, 1.5), SAMPLE_RATE)


@cache
def _load_piper_model(voice: str) -> tuple[Any, dict[str, Any]]:
    path = f"en/en_US/{voice}/medium/en_US-{voice}-medium.onnx"
    model, config = (hf_hub_download("rhasspy/piper-voices", path + end) for end in ("", ".json"))
    return open_session(model), json.loads(Path(config).read_text("utf-8"))


def _synthesise_piper(rng: Random) -> FloatArray:
    session, config = _load_piper_model(rng.choice(["ljspeech", "john"]))
    phonemes = "_".join(f"^{phonemise_english(_generate_text(rng))}$")
    phoneme_ids = [config["phoneme_id_map"][phoneme][0] for phoneme in phonemes]
    inputs = {
        "input": np.array([phoneme_ids]),
        "input_lengths": np.array([len(phoneme_ids)]),
        "scales": rng.uniform((0.4, 0.9, 0.6), (0.8, 1.4, 1)).astype(np.float32),
    }
    output = session.run(None, inputs)[0].ravel()
    return soxr.resample(output, config["audio"]["sample_rate"] * draw_ratio(rng, 2), SAMPLE_RATE)


def load_tts_voices(kokoro_voices: Path) -> dict[str, TtsVoice]:
    load_model, names = cache(Kokoro), sorted(path.stem for path in kokoro_voices.glob("*.bin"))

    def synthesise_kokoro(rng: Random) -> FloatArray:
        phonemes, tempo = phonemise_english(_generate_text(rng)), rng.uniform(0.85, 1.15)
        return load_model(kokoro_voices).synthesise_speech(
            phonemes, rng.choice(names), tempo, draw_ratio(rng, 1)
        )

    return {
        "eSpeak NG and Flite": _synthesise_espeak_or_flite,
        "Piper": _synthesise_piper,
        "Kokoro": synthesise_kokoro,
    }
