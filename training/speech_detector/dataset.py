"""Labelled speech and non-speech clips, and their features after a random telephone channel."""

import csv
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import fft, signal

from agent.audio.features import SAMPLE_RATE, FloatArray, compute_levels_db, compute_log_mel
from agent.audio.files import list_audio_files
from agent.audio.segment_features import extract_segment_features
from agent.audio.vad import compute_quantile, find_loudest_segment
from training.augmentation import transcode_audio
from training.corpus import read_recording
from training.speech_detector.synthesis import (
    draw_log_uniform,
    normalise_rms,
    synthesise_held_vowel,
    synthesise_music,
    synthesise_solo,
    synthesise_tone,
)

CLIP_SAMPLES = 10240
MUSIC_COUNT, SOLO_COUNT, TONE_COUNT, HELD_VOWEL_COUNT = 1500, 1200, 100, 5000
PIECE_S = 3
# The number of files read from each source of the corpus.
FILE_COUNTS = {
    "speech-commands": 600,
    "saarbruecken": 283,
    "arabic-commands": 6,
    "dspspeech": 6,
    "alphanumeric": 30,
    "crema-d": 8,
    "speechocean": 10,
}
# The words of Speech Commands whose loudest part is close to each vowel.
VOWEL_WORDS = {
    "a": ("a", "on", "stop", "marvin", "five", "up"),
    "e": ("e", "eight", "bed", "yes"),
    "i": ("i", "three", "tree"),
    "o": ("o", "go", "no", "four"),
    "u": ("u", "two"),
}
# The corpus is stored as Opus, so music has it most often: a codec must not reveal the class.
SPEECH_CODECS = ("", "", "", "gsm", "gsm", "amr-5.9", "amr-12.2")
MUSIC_CODECS = (*SPEECH_CODECS, "opus-8", "opus-8")

_HZ = np.maximum(fft.rfftfreq(CLIP_SAMPLES, 1 / SAMPLE_RATE), 20).astype(np.float32)
_OCTAVES = np.log2(_HZ / 1000)


@dataclass(frozen=True)
class Clip:
    samples: FloatArray
    is_speech: bool
    vowel: str = ""
    repeat_count: int = 1  # of examples, each with another crop and channel


@dataclass(frozen=True)
class Examples:
    features: FloatArray
    is_speech: NDArray[np.bool_]
    vowels: NDArray[np.str_]  # empty if unknown


def read_speech(manifest: Path, rng: np.random.Generator) -> Iterator[Clip]:
    rows_by_file = defaultdict(list)
    with manifest.open(newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            rows_by_file[row["file"]].append(row)
    vowel_by_word = {word: vowel for vowel, words in VOWEL_WORDS.items() for word in words}
    for source, file_count in FILE_COUNTS.items():
        names = [name for name in rows_by_file if name.startswith(f"{source}/")]
        is_held = source == "saarbruecken"
        for name in rng.permutation(names)[:file_count]:
            recording = read_recording(manifest.parent / name)
            for row in rows_by_file[name]:
                samples = normalise_rms(recording[int(row["start"]) : int(row["end"])])
                label = {"speech-commands": row["word"], "saarbruecken": row["text"]}.get(source)
                repeat_count = 8 if is_held else 1 + len(samples) // CLIP_SAMPLES
                yield Clip(samples, True, vowel_by_word.get(label or "", ""), repeat_count)


def transcode_clips(
    clips: list[Clip], codecs: tuple[str, ...], rng: np.random.Generator
) -> Iterator[Clip]:
    """Yield each clip after one of `codecs`, of which an empty name leaves it unchanged."""
    groups = np.array_split(rng.permutation(len(clips)), len(codecs))
    for codec, indices in zip(codecs, groups, strict=True):
        group = [clips[index] for index in indices]
        audio = 0.08 * np.concatenate([clip.samples for clip in group])
        audio = transcode_audio(audio, codec) if codec else audio
        parts = np.split(audio, np.cumsum([len(clip.samples) for clip in group])[:-1])
        for clip, samples in zip(group, parts, strict=True):
            yield Clip(samples, clip.is_speech, clip.vowel, clip.repeat_count)


def build_clips(corpus: Path, rng: np.random.Generator) -> list[Clip]:
    speech = list(read_speech(corpus / "train/manifest.csv", rng))
    words_by_vowel = [[clip for clip in speech if clip.vowel == vowel] for vowel in VOWEL_WORDS]
    for words in islice(cycle(words_by_vowel), HELD_VOWEL_COUNT):
        word = words[rng.integers(len(words))]
        speech.append(Clip(synthesise_held_vowel(word.samples, rng), True, word.vowel))
    music = [Clip(synthesise_music(rng, PIECE_S), False, "", 10) for _ in range(MUSIC_COUNT)]
    music += [Clip(synthesise_solo(rng, PIECE_S), False, "", 8) for _ in range(SOLO_COUNT)]
    music += [Clip(synthesise_tone(rng, PIECE_S), False, "", 10) for _ in range(TONE_COUNT)]
    noises = [
        Clip(read_recording(path), False, "", 200)
        for path in list_audio_files(corpus / "noise/train")
    ]
    return [
        *transcode_clips(speech, SPEECH_CODECS, rng),
        *transcode_clips(music, MUSIC_CODECS, rng),
        *noises,
    ]


def _crop_clip(clip: Clip, rng: np.random.Generator) -> FloatArray:
    """Return `CLIP_SAMPLES` samples: a whole word or a faded excerpt, at a random speed."""
    samples = clip.samples
    if len(samples) > CLIP_SAMPLES - 2400 or rng.random() < 0.1:
        length = min(len(samples), int(draw_log_uniform(rng, 1200, CLIP_SAMPLES - 1200)))
        length = length if clip.is_speech else int(rng.choice([length, CLIP_SAMPLES - 1200]))
        start = rng.integers(len(samples) - length + 1)
        if clip.is_speech and len(samples) < CLIP_SAMPLES:
            start = np.clip(np.abs(samples).argmax() - length // 2, 0, len(samples) - length)
        fade = signal.windows.tukey(length, rng.uniform(0.02, 0.6))
        samples = samples[start : start + length] * fade
    padded = np.zeros(CLIP_SAMPLES + 512 * int(rng.integers(-3, 3)), np.float32)
    padded[600 : 600 + len(samples)] = samples[: len(padded) - 600]
    return normalise_rms(signal.resample(padded, CLIP_SAMPLES))


def _draw_handset_gains(rng: np.random.Generator) -> FloatArray:
    gain_db = rng.uniform(-3, 3) * _OCTAVES
    for _ in range(3):
        distance = (_OCTAVES - rng.uniform(-1.8, 1.8)) / rng.uniform(0.15, 0.9)
        gain_db += rng.uniform(-7, 7) / (1 + distance**2)
    low_cut = 1 + (rng.uniform(50, 420) / _HZ) ** rng.uniform(3, 8)
    high_cut = 1 + (_HZ / rng.uniform(3000, 4200)) ** rng.uniform(8, 40)
    return 10 ** (gain_db / 20) / np.sqrt(low_cut * high_cut)


def _draw_room_spectrum(rng: np.random.Generator) -> NDArray[np.complex64]:
    decay = 10 ** (-3 * np.arange(4000) / SAMPLE_RATE / rng.uniform(0.1, 0.8))
    response = rng.standard_normal(len(decay)) * decay
    response *= 10 ** (-rng.uniform(0, 18) / 20) / np.linalg.norm(response)
    response[0] = 1
    return fft.rfft(response.astype(np.float32), CLIP_SAMPLES)


def extract_examples(clips: list[Clip], rng: np.random.Generator) -> Examples:
    """Return the features of each clip's loudest segment, as the endpointer would find it."""
    handsets = [_draw_handset_gains(rng) for _ in range(1000)]
    rooms = [_draw_room_spectrum(rng) for _ in range(500)]
    weights = np.array([clip.repeat_count for clip in clips])
    backgrounds = [
        _crop_clip(clips[index], rng)
        for index in rng.choice(len(clips), 1000, p=weights / weights.sum())
    ]
    rows, labels = [], []
    for clip in (item for item in clips for _ in range(item.repeat_count)):
        audio = _crop_clip(clip, rng)
        for noise, probability, max_gain in (
            (np.roll(backgrounds[rng.integers(1000)], rng.integers(CLIP_SAMPLES)), 0.4, 0.25),
            (rng.standard_normal(CLIP_SAMPLES, np.float32), 0.9, 0.3),
        ):
            audio += (rng.random() < probability) * draw_log_uniform(rng, 0.005, max_gain) * noise
        spectrum = fft.rfft(audio) * handsets[rng.integers(len(handsets))]
        if rng.random() < (0.25 if clip.is_speech else 0.5):
            spectrum *= rooms[rng.integers(len(rooms))]
        audio = fft.irfft(spectrum)
        audio /= np.abs(audio).max() + 1e-9
        if rng.random() < 0.1:
            audio = np.clip(audio * draw_log_uniform(rng, 1, 10), -1, 1)
        if rng.random() < 0.1:  # packet loss
            audio *= (rng.random(CLIP_SAMPLES // 160) > 0.04).repeat(160)
        audio += draw_log_uniform(rng, 1e-4, 5e-3) * rng.standard_normal(CLIP_SAMPLES, np.float32)
        levels = compute_levels_db(mel := compute_log_mel(audio))
        segment = find_loudest_segment(levels, compute_quantile(levels, 0.15) + 7)
        if segment and segment.frame_count >= 6:
            rows.append(extract_segment_features(segment, audio, mel, levels))
            labels.append(clip)
    return Examples(
        np.array(rows),
        np.array([clip.is_speech for clip in labels]),
        np.array([clip.vowel for clip in labels]),
    )
