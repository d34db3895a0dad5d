"""Train the speech detector and the filler vowel classifier, and replace the shipped weights.

    python -m training.speech_detector CORPUS

Reads only CORPUS/train and CORPUS/noise/train. Needs scikit-learn, sox and ffmpeg.
"""

import argparse
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

from agent.audio.features import FloatArray
from agent.audio.segment_features import ENVELOPE_SIZE
from agent.audio.speech_detector import WEIGHTS_PATH
from training.speech_detector.dataset import Examples, build_clips, extract_examples

EPOCH_COUNT = 16
FILLER_VOWELS = ("a", "i")


def train_perceptron(
    features: FloatArray, labels: NDArray[np.bool_], hidden_sizes: tuple[int, ...]
) -> list[FloatArray]:
    """Return the layers of a `Perceptron`, with input standardisation folded into the first."""
    mean, deviation = features.mean(axis=0), features.std(axis=0) + 1e-3
    inputs = (features - mean) / deviation
    model = MLPClassifier(
        hidden_sizes, alpha=0.05, batch_size=256, max_iter=EPOCH_COUNT, random_state=0
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(inputs, labels)
    print(f"{len(labels)} examples, training accuracy {model.score(inputs, labels):.3f}")
    layers = [np.vstack(pair) for pair in zip(model.coefs_, model.intercepts_, strict=True)]
    layers[0][:-1] /= deviation[:, None]
    layers[0][-1] -= mean @ layers[0][:-1]
    return [layer.astype(np.float32) for layer in layers]


def write_weights(examples: Examples, path: Path) -> None:
    has_vowel = examples.vowels != ""
    models = {
        "speech": train_perceptron(examples.features, examples.is_speech, (128, 32)),
        "filler_vowel": train_perceptron(
            examples.features[has_vowel, :ENVELOPE_SIZE],
            np.isin(examples.vowels[has_vowel], FILLER_VOWELS),
            (64, 32),
        ),
    }
    arrays: dict[str, Any] = {
        f"{name}_{index}": layer
        for name, layers in models.items()
        for index, layer in enumerate(layers)
    }
    np.savez(path, **arrays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    clips = build_clips(parser.parse_args().corpus, np.random.default_rng(0))
    write_weights(extract_examples(clips, np.random.default_rng(1)), WEIGHTS_PATH)


if __name__ == "__main__":
    main()
