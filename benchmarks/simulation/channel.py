"""Simulated telephone channels for evaluation. Training has separate simulators.

They need Debian's sox and libsox-fmt-all, and the hard channel needs ffmpeg.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import soundfile as sf
from numpy.typing import NDArray
from scipy import signal

from agent.audio.features import SAMPLE_RATE
from training.augmentation import CODECS, transcode_audio

Audio = NDArray[Any]
MARGIN_SAMPLES = 3200  # of channel noise on each side of a word


@dataclass(frozen=True)
class NoiseSources:
    noises: list[Audio]
    interferers: list[Path]  # utterances by other speakers


# A channel's inputs are one call's audio and its speech mask.
Channel = Callable[[Audio, Audio, NoiseSources, np.random.Generator], Audio]


@cache
def read_noise(path: Path) -> Audio:
    return np.asarray(sf.read(path)[0])


def compute_rms(audio: Audio) -> float:
    return float(np.sqrt(np.mean(audio**2))) + 1e-9


def generate_handset_filter(rng: np.random.Generator) -> Audio:
    """Return a band-pass filter with three resonances of up to 6 dB, as second-order sections."""
    band = [rng.uniform(150, 400), rng.uniform(3100, 3700)]
    sections = [signal.butter(2, band, "band", fs=SAMPLE_RATE, output="sos")]
    for _ in range(3):
        omega = 2 * np.pi * np.exp(rng.uniform(np.log(400), np.log(3200))) / SAMPLE_RATE
        gain = 10 ** (rng.uniform(-6, 6) / 40)
        alpha, cosine_term = np.sin(omega) / (2 * rng.uniform(0.5, 2)), -2 * np.cos(omega)
        numerator = [1 + alpha * gain, cosine_term, 1 - alpha * gain]
        denominator = [1 + alpha / gain, cosine_term, 1 - alpha / gain]
        sections.append(np.array(numerator + denominator) / denominator[0])
    return np.vstack(sections)


def apply_mobile_codec(audio: Audio, rng: np.random.Generator) -> Audio:
    """Apply a random codec: none, GSM full rate, or AMR at 5.9, 7.4 or 12.2 kbit/s."""
    codec = rng.choice(["", "gsm", "amr-5.9", "amr-7.4", "amr-12.2"])
    return transcode_audio(audio, codec) if codec else audio


def mix_noise(
    audio: Audio, speech_mask: Audio, noise: Audio, snr_db: float, level_db: float
) -> Audio:
    """Return speech at `level_db` dBFS, with noise `snr_db` below it."""
    return (
        audio / compute_rms(audio[speech_mask]) + noise / compute_rms(noise) / 10 ** (snr_db / 20)
    ) * 10 ** (level_db / 20)


def simulate_same_phone(
    audio: Audio, speech_mask: Audio, sources: NoiseSources, rng: np.random.Generator
) -> Audio:
    """Apply the same low-noise landline channel to every call."""
    band = signal.butter(4, [300, 3400], "band", fs=SAMPLE_RATE, output="sos")
    return mix_noise(
        signal.sosfilt(band, audio), speech_mask, rng.standard_normal(len(audio)), 45, -24
    )


def simulate_other_phone(
    audio: Audio, speech_mask: Audio, sources: NoiseSources, rng: np.random.Generator
) -> Audio:
    """Apply a random handset, background noise, level and codec."""
    response = generate_handset_filter(rng)
    source = sources.noises[rng.integers(len(sources.noises))]
    noise = source.take(rng.integers(len(source)) + np.arange(len(audio)), mode="wrap")
    voice, noise = signal.sosfilt(response, audio), signal.sosfilt(response, noise)
    return apply_mobile_codec(
        mix_noise(voice, speech_mask, noise, rng.uniform(15, 30), rng.uniform(-32, -18)), rng
    )


def _add_room_and_interferers(
    audio: Audio,
    speech_mask: Audio,
    sources: NoiseSources,
    rng: np.random.Generator,
    sir_range_db: tuple[float, float],
    interferer_count: int = 1,
) -> Audio:
    tail = rng.standard_normal(SAMPLE_RATE // 2) * 10 ** (
        -3 * np.arange(SAMPLE_RATE // 2) / SAMPLE_RATE / rng.uniform(0.2, 0.5)
    )
    room_response = np.append(1, tail / np.linalg.norm(tail) * 10 ** (-rng.uniform(5, 15) / 20))
    interference = np.zeros(len(audio))
    for indices in rng.integers(len(sources.interferers), size=(interferer_count, 20)):
        clips = [sf.read(sources.interferers[index])[0] for index in indices]
        interference += np.resize(np.concatenate(clips), len(audio))
    reverberant = signal.fftconvolve(audio, room_response)[: len(audio)]
    return mix_noise(reverberant, speech_mask, interference, rng.uniform(*sir_range_db), -24)


def simulate_babble(
    audio: Audio, speech_mask: Audio, sources: NoiseSources, rng: np.random.Generator
) -> Audio:
    """Apply reverb and three interferers, 15 to 28 dB down in all, on the same phone."""
    mixed = _add_room_and_interferers(audio, speech_mask, sources, rng, (15, 28), 3)
    return simulate_same_phone(mixed, speech_mask, sources, rng)


def simulate_processed_channel(
    audio: Audio, speech_mask: Audio, sources: NoiseSources, rng: np.random.Generator
) -> Audio:
    """Apply another phone, then noise suppression, 2:1 compression and a second codec."""
    transform = signal.ShortTimeFFT.from_window("hann", SAMPLE_RATE, 256, 192)
    spectra = transform.stft(simulate_other_phone(audio, speech_mask, sources, rng))
    power = np.abs(spectra) ** 2 + 1e-12
    noise_power = rng.uniform(1.5, 4) * np.quantile(power, 0.4, axis=1, keepdims=True)
    spectra *= np.maximum(1 - noise_power / power, 0.15)
    frame_power = signal.lfilter([0.3], [1, -0.7], (np.abs(spectra) ** 2).sum(axis=0))
    spectra *= np.maximum(frame_power / frame_power.max(), 0.01) ** -0.25
    processed = transform.istft(spectra, k1=len(audio))
    processed *= 10 ** (-24 / 20) / compute_rms(processed[speech_mask])
    return transcode_audio(processed, rng.choice(["gsm", "amr-7.4", "amr-12.2"]))


def simulate_hard_channel(
    audio: Audio, speech_mask: Audio, sources: NoiseSources, rng: np.random.Generator
) -> Audio:
    """Apply reverb, an interferer, a random handset, clipping, a second codec and 2% loss."""
    mixed = _add_room_and_interferers(audio, speech_mask, sources, rng, (20, 30))
    received = simulate_other_phone(mixed, speech_mask, sources, rng)
    clip_level = np.abs(received).max() * 10 ** (-rng.uniform(0, 6) / 20)
    received = transcode_audio(
        np.clip(received, -clip_level, clip_level), rng.choice(list(CODECS)[-2:])
    )
    output: Audio = (
        received * (rng.random(len(received) // 160 + 1) > 0.02).repeat(160)[: len(received)]
    )
    return output


CHANNELS: dict[str, Channel] = {
    "same-phone": simulate_same_phone,
    "other-phone": simulate_other_phone,
    "babble": simulate_babble,
    "processed": simulate_processed_channel,
    "hard": simulate_hard_channel,
}


@cache
def load_noise_sources(speaker: Path) -> NoiseSources:
    noises = sorted((speaker.parents[1] / "noise/test").glob("*.opus"))
    interferers = [
        path for path in sorted(speaker.parent.glob("*/*_1.flac")) if path.parent != speaker
    ]
    return NoiseSources([read_noise(path) for path in noises], interferers)


def transmit_words(
    words: Sequence[Audio], channel: Channel, sources: NoiseSources, rng: np.random.Generator
) -> list[Audio]:
    """Return the words after one pass through `channel`, each with a margin of its noise."""
    clips = [np.pad(word / compute_rms(word), MARGIN_SAMPLES) for word in words]
    speech_mask = np.concatenate(
        [np.pad(np.ones(len(word), bool), MARGIN_SAMPLES) for word in words]
    )
    received = np.clip(channel(np.concatenate(clips), speech_mask, sources, rng), -1, 1)
    return np.split(received, np.cumsum([len(clip) for clip in clips])[:-1])
