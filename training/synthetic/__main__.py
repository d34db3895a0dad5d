"""Train the synthetic speech detector, or evaluate it on each method left out of training.

    python -m training.synthetic CORPUS/train/manifest.csv --noise CORPUS/noise/train --kokoro DIR

DIR is the `voices` directory of the npm package kokoro-js. Needs espeak-ng and flite. Rates are
for held-out speakers, at the threshold that flags 1% of their bona fide rounds. `--leave-out`
trains for fewer steps without each method in turn, and does not replace the released model.
"""

import argparse
import shutil
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from agent.audio.files import list_audio_files
from agent.recognition.engines.base import open_session
from agent.recognition.synthetic_detection import (
    FLAG_THRESHOLD,
    WEIGHTS_PATH,
    compute_log_odds,
    crop_loudest_window,
    extract_excitation,
)
from training.augmentation import ChannelAugmenter
from training.corpus import read_manifest, read_recording
from training.export import export_detector
from training.synthetic.dataset import BONA_FIDE, DatasetBuilder, Examples, augment_words
from training.synthetic.generators import VOCODERS, load_tts_voices
from training.synthetic.model import DetectionObjective
from training.trainer import train_model

TRAIN_ROUNDS, TEST_ROUNDS, BONA_FIDE_RATIO = 600, 80, 8  # per method; bona fide multiplier
STEP_COUNT, ABLATION_STEP_COUNT = 16000, 2000


def train_detector(
    train_set: dict[str, Examples], augmenter: ChannelAugmenter, step_count: int, path: Path
) -> None:
    """Train and export a detector. TTS voices are few and easy to fit, so they weigh less."""
    weights = [1 if method in VOCODERS else 0.6 for method in train_set][1:]
    torch.manual_seed(0)
    objective = DetectionObjective([*train_set.values()], [sum(weights), *weights], augmenter)
    train_model(objective, step_count, 0, path.with_suffix(".pt"))
    words = np.concatenate(
        [rounds.coded[:40, 0] for rounds in train_set.values()], dtype=np.float32
    )
    export_detector(objective.network, *extract_excitation(crop_loudest_window(words)), path)


def print_report(model: Path, test_set: dict[str, Examples], augmenter: ChannelAugmenter) -> None:
    session, rng, scores = open_session(str(model)), np.random.default_rng(1), {}
    for method, rounds in test_set.items():
        audio = np.array([augment_words(rounds.clean, augmenter, rng), rounds.coded], np.float32)
        scores[method] = np.apply_along_axis(partial(compute_log_odds, session), 3, audio).mean(
            axis=2
        )
    for method, method_scores in scores.items():
        cells = [
            f"{100 * is_flagged.mean():.1f} ({100 * is_flagged[0].mean():.0f}, "
            f"{100 * is_flagged[1].mean():.0f})"
            for is_flagged in (
                method_scores > np.quantile(scores[BONA_FIDE], 0.99),
                method_scores > FLAG_THRESHOLD,
            )
        ]
        print("|", " | ".join([method, *cells]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--noise", type=Path, required=True, help="a folder of noise recordings")
    parser.add_argument("--kokoro", type=Path, required=True, help="a folder of Kokoro's voices")
    parser.add_argument("--work", type=Path, default=Path("build/training/specimens"))
    parser.add_argument("--leave-out", action="store_true")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    noises = [read_recording(path) for path in list_audio_files(args.noise)]
    augmenter, voices = (
        ChannelAugmenter(noises, np.random.default_rng(0), True),
        load_tts_voices(args.kokoro),
    )
    load_splits = cache(partial(read_manifest, args.manifest))

    def load_datasets(split: int, round_count: int) -> dict[str, Examples]:
        builder = DatasetBuilder(lambda: load_splits()[split], voices, augmenter, args.work)
        counts = {BONA_FIDE: BONA_FIDE_RATIO * round_count} | dict.fromkeys(
            [*VOCODERS, *voices], round_count
        )
        return {method: builder.load_examples(method, count) for method, count in counts.items()}

    train_set, test_set = load_datasets(0, TRAIN_ROUNDS), load_datasets(1, TEST_ROUNDS)
    print("| Rounds caught, % (G.711, mobile codecs) | With 1% of real | At the line's threshold |")
    if not args.leave_out:
        train_detector(train_set, augmenter, STEP_COUNT, model := args.work / "all.onnx")
        shutil.copy(model, WEIGHTS_PATH)
        print_report(model, test_set, augmenter)
        return
    for family in dict.fromkeys(method.split()[0] for method in [*train_set][1:]):
        subset = {
            method: examples
            for method, examples in train_set.items()
            if not method.startswith(family)
        }
        train_detector(
            subset, augmenter, ABLATION_STEP_COUNT, model := args.work / f"without-{family}.onnx"
        )
        print_report(
            model,
            {m: examples for m, examples in test_set.items() if m == BONA_FIDE or m not in subset},
            augmenter,
        )


if __name__ == "__main__":
    main()
