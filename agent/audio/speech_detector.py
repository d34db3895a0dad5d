"""Two small multilayer perceptrons that classify a segment. Neither depends on any speaker."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from agent.audio.features import FloatArray
from agent.audio.segment_features import ENVELOPE_SIZE

WEIGHTS_PATH = Path(__file__).with_suffix(".npz")  # written by `training.speech_detector`


@dataclass(frozen=True, eq=False)
class Perceptron:
    """Each layer is a matrix whose last row is the bias. Hidden units are rectified linear."""

    layers: list[FloatArray]

    def compute_log_odds(self, features: FloatArray) -> float:
        for layer in self.layers[:-1]:
            features = np.maximum(features @ layer[:-1] + layer[-1], 0)
        return float((features @ self.layers[-1][:-1] + self.layers[-1][-1]).item())


@cache
def load_perceptron(name: str) -> Perceptron:
    with np.load(WEIGHTS_PATH) as arrays:
        keys = sorted(key for key in arrays.files if key.startswith(name))
        return Perceptron([arrays[key] for key in keys])


def compute_speech_log_odds(features: FloatArray) -> float:
    """Return the log odds of speech, against music, a tone or a noise."""
    return load_perceptron("speech").compute_log_odds(features)


def compute_filler_vowel_log_odds(features: FloatArray) -> float:
    """Return the log odds that the vowel is that of "ji" or "aa", against any other vowel."""
    return load_perceptron("filler_vowel").compute_log_odds(features[:ENVELOPE_SIZE])
