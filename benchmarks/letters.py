"""Evaluate the word check on the letter names A, E, I, O and U, cut from AN4's spelled words.

    python -m benchmarks.letters CORPUS/train/manifest.csv

Needs torch and transformers. The letters are model-labelled, by wav2vec2-base-960h, and some
labels and boundaries are wrong. Few speakers say all five twice, so letters are tested in pairs:
one utterance of each, swapped and in order, against that speaker's other utterances of the two.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import soxr

from agent.audio.features import SAMPLE_RATE, FloatArray
from agent.recognition.engines import load_engine
from agent.recognition.engines.base import l2_normalise
from agent.recognition.verifier import REORDER_MARGIN
from training.corpus import read_manifest

ASR_MODEL = "facebook/wav2vec2-base-960h"
SAMPLES_PER_FRAME = SAMPLE_RATE // 50  # of the ASR model


@dataclass(frozen=True)
class Word:
    text: str  # upper case
    start: int  # sample index of the first letter's CTC spike
    end: int


@cache
def _load_asr_model() -> tuple[Any, Any]:
    from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

    return Wav2Vec2Processor.from_pretrained(ASR_MODEL), Wav2Vec2ForCTC.from_pretrained(ASR_MODEL)


def transcribe_words(samples: FloatArray) -> list[Word]:
    import torch

    processor, model = _load_asr_model()
    inputs = processor(
        soxr.resample(samples, SAMPLE_RATE, 16000), sampling_rate=16000, return_tensors="pt"
    )
    with torch.no_grad():
        tokens = model(inputs.input_values).logits.argmax(-1)[0]
    offsets = processor.decode(tokens, output_word_offsets=True).word_offsets
    return [
        Word(w["word"], w["start_offset"] * SAMPLES_PER_FRAME, w["end_offset"] * SAMPLES_PER_FRAME)
        for w in offsets
    ]


SPELLINGS = {"A": "a", "E": "e", "I": "i", "O": "o", "OH": "o", "U": "u", "YOU": "u"}
SAMPLES_BEFORE, SAMPLES_AFTER = 640, 1920  # around the CTC spike, which is near the onset


def extract_letters(manifest: Path) -> Iterator[tuple[str, str, FloatArray]]:
    training, held_out = read_manifest(manifest, source="an4")
    for utterance in training + held_out:
        if len(utterance.samples) > 3 * SAMPLE_RATE:
            continue  # those are mostly numbers
        for word in transcribe_words(utterance.samples):
            if letter := SPELLINGS.get(word.text):
                start = max(0, word.start - SAMPLES_BEFORE)
                yield (
                    utterance.speaker,
                    letter,
                    utterance.samples[start : start + SAMPLES_BEFORE + SAMPLES_AFTER],
                )


def main() -> None:
    engine = load_engine("neural")
    vectors: dict[str, dict[str, list[FloatArray]]] = defaultdict(lambda: defaultdict(list))
    for speaker, letter, samples in extract_letters(Path(sys.argv[1])):
        vectors[speaker][letter].append(
            engine.compute_phonetic_vectors(engine.compute_embedding(samples))
        )
    gains = defaultdict(list)
    for by_letter in vectors.values():
        for pair in combinations(
            sorted(letter for letter in by_letter if len(by_letter[letter]) > 1), 2
        ):
            enrolled = l2_normalise(
                np.array([np.mean(by_letter[letter][:-1], axis=0) for letter in pair])
            )
            similarity = enrolled @ np.array([by_letter[letter][-1] for letter in pair]).T
            gains["-".join(pair)].append(2 * similarity.trace() - similarity.sum())
    all_gains = [gain for pair_gains in gains.values() for gain in pair_gains]
    for name, pair_gains in [*sorted(gains.items()), ("all", all_gains)]:
        swapped, correct = (
            np.mean(sign * np.array(pair_gains) > REORDER_MARGIN) for sign in (1, -1)
        )
        print(
            f"{name}: {len(pair_gains)} pairs, refused {swapped:.0%} if "
            f"swapped, {correct:.0%} if right"
        )


if __name__ == "__main__":
    main()
