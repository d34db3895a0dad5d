"""Fit the paper engine's feature scales on the training corpus's isolated words.

    python -m training.fit_mfcc_knn CORPUS/train/manifest.csv

Run `training.calibrate paper` afterwards.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from agent.recognition.engines.mfcc_knn import CALIBRATION_PATH, MfccKnnEngine, summarise_features
from training.corpus import read_manifest


def main() -> None:
    vectors_by_word = defaultdict(list)
    for utterance in read_manifest(Path(sys.argv[1]))[1]:
        if utterance.word:
            vector = summarise_features(MfccKnnEngine.extract_features(utterance.samples))
            vectors_by_word[utterance.speaker, utterance.word].append(vector)
    repeated = [np.array(vectors) for vectors in vectors_by_word.values() if len(vectors) > 2]
    # Each feature is weighted by the inverse of its deviation within one speaker and word.
    deviation = np.concatenate([np.abs(v - np.median(v, axis=0)) for v in repeated]).mean(axis=0)
    statistics = {"mean": np.concatenate(repeated).mean(axis=0), "spread": deviation}
    rounded = {name: values.astype(float).round(4).tolist() for name, values in statistics.items()}
    CALIBRATION_PATH.write_text(json.dumps(rounded | {"offset": 0, "slope": 1}) + "\n")


if __name__ == "__main__":
    main()
