"""The synthetic speech detector's network and training objective."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from agent.recognition.synthetic_detection import (
    FINE_STRUCTURE_BINS,
    crop_loudest_window,
    extract_excitation,
)
from training.augmentation import CROP_SAMPLES, ChannelAugmenter
from training.losses import Objective, StepInputs
from training.synthetic.dataset import Examples, augment_words, gate_words

BATCH_SIZE, WINDOW_SAMPLES = 64, 3072
CLASS_COUNT = 12  # class 0 is bona fide; the rest are enough for every spoofing method
_WIDTH = 96


def _build_conv_layer(
    in_channels: int, out_channels: int, kernel: tuple[int, int], stride: tuple[int, int]
) -> nn.Module:
    padding = (kernel[0] // 2, kernel[1] // 2)
    convolution = nn.Conv2d(in_channels, out_channels, kernel, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


class _ResidualLayer(nn.Module):
    def __init__(self, width: int, kernel: tuple[int, int]) -> None:
        super().__init__()
        self.layer = _build_conv_layer(width, width, kernel, (1, 1))

    def forward(self, feature_maps: Tensor) -> Tensor:
        return feature_maps + self.layer(feature_maps)


class DetectorNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.of_pulses = nn.Sequential(
            _build_conv_layer(2, 32, (1, 25), (1, 4)),
            _build_conv_layer(32, 48, (1, 5), (1, 2)),
            _build_conv_layer(48, 64, (1, 5), (1, 2)),
            _ResidualLayer(64, (1, 3)),
            _build_conv_layer(64, 64, (1, 5), (1, 2)),
            _ResidualLayer(64, (1, 3)),
            _build_conv_layer(64, _WIDTH, (1, 3), (1, 2)),
            _ResidualLayer(_WIDTH, (1, 3)),
        )
        self.of_grain = nn.Sequential(
            _build_conv_layer(6, 16, (3, 3), (1, 2)),
            _build_conv_layer(16, 32, (3, 3), (2, 2)),
            _ResidualLayer(32, (3, 3)),
            _build_conv_layer(32, 48, (3, 3), (2, 2)),
            nn.Conv2d(48, _WIDTH, (1, FINE_STRUCTURE_BINS // 8), bias=False),
            nn.BatchNorm2d(_WIDTH),
            nn.ReLU(),
            _ResidualLayer(_WIDTH, (3, 1)),
        )
        self.head = nn.Sequential(nn.Linear(2 * _WIDTH, 64), nn.ReLU(), nn.Linear(64, CLASS_COUNT))

    def compute_logits(self, pulses: Tensor, grain: Tensor) -> Tensor:
        branches = (
            self.of_pulses(pulses.permute(0, 3, 1, 2)),
            self.of_grain(grain.permute(0, 3, 1, 2)),
        )
        return self.head(torch.cat([branch.mean(dim=(2, 3)) for branch in branches], dim=1)).float()

    def forward(self, pulses: Tensor, grain: Tensor) -> Tensor:
        return _compute_log_odds(self.compute_logits(pulses, grain))


def _compute_log_odds(logits: Tensor) -> Tensor:
    """Return the log odds that each word is synthetic."""
    return logits[:, 1:].logsumexp(dim=1) - logits[:, 0]


class DetectionObjective(Objective):
    """Binary cross-entropy plus method classification, which is a stronger training signal."""

    def __init__(
        self, datasets: Sequence[Examples], weights: Sequence[float], augmenter: ChannelAugmenter
    ) -> None:
        super().__init__()
        self.network, self._datasets, self._augmenter = DetectorNet(), datasets, augmenter
        self._priors = np.array(weights) / sum(weights)

    def prepare_step(self, seed: int, step: int, step_count: int) -> StepInputs:
        rng = np.random.default_rng([seed, step])
        labels = rng.choice(len(self._datasets), BATCH_SIZE, p=self._priors)
        is_coded = rng.random(BATCH_SIZE) < 0.5
        words = np.empty((BATCH_SIZE, CROP_SAMPLES), np.float32)
        for row, label in enumerate(labels.tolist()):
            rounds = self._datasets[label].coded if is_coded[row] else self._datasets[label].clean
            words[row] = rounds[rng.integers(len(rounds)), rng.integers(5)] * rng.choice([-1, 1])
        is_gated = rng.random(BATCH_SIZE) < np.where(is_coded, 0.3, 0.5)
        words[is_gated] = gate_words(words[is_gated], rng)
        is_augmented = is_gated | ~is_coded
        words[is_augmented] = augment_words(words[is_augmented], self._augmenter, rng)
        jitter = rng.uniform(
            0.7, 1, (BATCH_SIZE, (CROP_SAMPLES - WINDOW_SAMPLES) // 64 + 1)
        ).astype(np.float32)
        learning_rate = 6e-3 * min(step / 60, 1, 0.01 + (1 - step / step_count) / 0.7)
        return (
            *extract_excitation(crop_loudest_window(words, WINDOW_SAMPLES, jitter)),
            labels,
        ), learning_rate

    def forward(self, pulses: Tensor, grain: Tensor, labels: Tensor) -> Tensor:
        logits = self.network.compute_logits(pulses, grain)
        binary_loss = functional.binary_cross_entropy_with_logits(
            _compute_log_odds(logits), (labels > 0).float()
        )
        return binary_loss + 0.5 * functional.cross_entropy(logits, labels)
