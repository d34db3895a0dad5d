"""Loading of a corpus manifest, split into training and held-out speakers."""

import csv
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import soundfile as sf

from agent.audio.features import SAMPLE_RATE, FloatArray

VOWELS = ("a", "e", "i", "o", "u")


@dataclass(frozen=True)
class Utterance:
    speaker: str
    word: str  # empty for continuous speech
    samples: FloatArray
    text: str = ""  # identifies a sentence or sustained vowel shared between speakers
    style: str = ""  # emotion, pitch or session, if known


def read_recording(path: Path) -> FloatArray:
    samples: FloatArray
    samples, rate = sf.read(path, dtype="float32")
    if rate != SAMPLE_RATE or samples.ndim != 1:
        raise SystemExit(f"{path} is not mono at {SAMPLE_RATE} Hz")
    return samples


def read_manifest(manifest: Path, source: str = "") -> tuple[list[Utterance], list[Utterance]]:
    """Return the training utterances and those of the held-out speakers."""
    with manifest.open(newline="", encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["file"].startswith(source)]
    sources = defaultdict(set)
    for row in rows:
        sources[Path(row["file"]).parent].add(row["speaker"])
    # A small source holds out a larger fraction, so that each yields within-source trials.
    held_out = {
        speaker
        for speakers in sources.values()
        for speaker in sorted(speakers)[:: 7 if len(speakers) < 50 else 25]
    }
    read_cached = cache(read_recording)
    training: list[Utterance] = []
    validation: list[Utterance] = []
    for row in rows:
        samples = read_cached(manifest.parent / row["file"])[int(row["start"]) : int(row["end"])]
        split = validation if row["speaker"] in held_out else training
        text, style = row.get("text", ""), row.get("manner", "")
        word = row["word"] or (f"vowel {text}" if text in VOWELS else "")
        split.append(Utterance(row["speaker"], word, samples, text, style))
    return training, validation
