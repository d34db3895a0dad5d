"""Train and export the speaker model. Run it again with the same --work directory to resume.

    python -m training CORPUS/train/manifest.csv --noise CORPUS/noise/train

Needs `pip install -r training/requirements.txt`, ffmpeg, and sox with libsox-fmt-all. Run
`training.calibrate neural` afterwards.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from agent.audio.files import list_audio_files
from agent.recognition.engines.neural import WEIGHTS_PATH
from training.augmentation import ChannelAugmenter
from training.backend import extract_group_statistics, fit_backend, fit_lda
from training.corpus import read_manifest, read_recording
from training.export import export_speaker_model
from training.losses import ClassificationObjective, ContrastiveObjective
from training.model import SPEAKER_HEAD_SIZE
from training.sampler import CropSampler, transcode_corpus
from training.trainer import train_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--noise", type=Path, required=True, help="a folder of noise recordings")
    parser.add_argument("--work", type=Path, default=Path("build/training"), help="for checkpoints")
    parser.add_argument("--out", type=Path, default=WEIGHTS_PATH)
    parser.add_argument("--steps", type=int, default=21600, help="of the first stage")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)

    utterances, _ = read_manifest(args.manifest)
    noises = [read_recording(path) for path in list_audio_files(args.noise)]
    augmenter = ChannelAugmenter(noises, np.random.default_rng(args.seed))
    transcoded = transcode_corpus(utterances, args.work / f"coded-{args.seed}.npy", args.seed)
    sampler = CropSampler(utterances, transcoded, augmenter)
    torch.manual_seed(args.seed)
    objective, suffix = ClassificationObjective(sampler), f"{args.seed}-{args.steps}.pt"
    train_model(objective, args.steps, args.seed, args.work / f"voices-{suffix}")
    projection = fit_lda(
        extract_group_statistics(objective.network, sampler, args.seed, 1500), SPEAKER_HEAD_SIZE
    )
    train_model(
        ContrastiveObjective(objective, projection),
        args.steps // 4,
        args.seed,
        args.work / f"pairs-{suffix}",
    )
    examples = sampler.sample_batch(512, np.random.default_rng([args.seed, 2])).features
    export_speaker_model(fit_backend(objective.network, sampler, args.seed), examples, args.out)
    print(f"wrote {args.out}: {args.out.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
