"""The network: from log-mel frames to pooled statistics, with speaker and word heads."""

import torch
from torch import Tensor, nn

from agent.audio.features import BAND_COUNT
from agent.recognition.engines.neural import WORD_SIZE

SPEAKER_HEAD_SIZE = 192  # of the speaker embedding used only in training
WIDTH = 192
POOLED_WIDTH = 384


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: tuple[int, int]) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(),
            nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False),
            nn.BatchNorm2d(out_channels),
        )
        self.skip = nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)

    def forward(self, feature_maps: Tensor) -> Tensor:
        return torch.relu(self.body(feature_maps) + self.skip(feature_maps))


def _build_tdnn_layer(
    in_channels: int, out_channels: int, kernel: tuple[int, int], stride: int = 1
) -> nn.Module:
    """Return a time convolution over all bands, which retains absolute frequency position."""
    padding = (kernel[0] // 2, 0)
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel, (stride, 1), padding, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
    )


class SpeakerNet(nn.Module):
    """Feature maps are (batch, channel, time, band). Time is subsampled by 4, and bands to 1."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 24, 5, 2, 2, bias=False), nn.BatchNorm2d(24))
        self.band_bias = nn.Parameter(torch.zeros(24, 1, BAND_COUNT // 2))
        self.blocks = nn.Sequential(
            ResidualBlock(24, 32, (1, 2)),
            ResidualBlock(32, 64, (2, 2)),
            ResidualBlock(64, 96, (1, 2)),
        )
        self.gather = _build_tdnn_layer(96, WIDTH, (1, BAND_COUNT // 16))
        self.direct = _build_tdnn_layer(BAND_COUNT, WIDTH, (5, 1), stride=4)
        self.mix = _build_tdnn_layer(WIDTH, WIDTH, (3, 1))
        self.widen = _build_tdnn_layer(WIDTH, POOLED_WIDTH, (1, 1))
        self.attend = nn.Sequential(
            nn.Linear(POOLED_WIDTH, 48), nn.Tanh(), nn.Linear(48, POOLED_WIDTH)
        )
        self.settle = nn.BatchNorm1d(2 * POOLED_WIDTH)
        self.voice = nn.Sequential(
            nn.Linear(2 * POOLED_WIDTH, SPEAKER_HEAD_SIZE), nn.BatchNorm1d(SPEAKER_HEAD_SIZE)
        )
        self.word = nn.Sequential(nn.Linear(2 * POOLED_WIDTH, WORD_SIZE), nn.BatchNorm1d(WORD_SIZE))

    def pool_statistics(self, features: Tensor) -> Tensor:
        level = features.exp().mean(dim=(1, 2), keepdim=True).log()
        # Normalise only the overall level: per-band mean subtraction would erase a steady vowel.
        relative = (features - level).clamp(min=-11) / 3 + 1
        feature_maps = self.blocks(torch.relu(self.stem(relative[:, None]) + self.band_bias))
        frames = self.gather(feature_maps) + self.direct(relative.transpose(1, 2)[..., None])
        frames = self.widen(frames + self.mix(frames))[..., 0].transpose(1, 2).float()
        weights = self.attend(frames).float().softmax(dim=1)
        mean = (weights * frames).sum(dim=1)
        variance = (weights * frames.square()).sum(dim=1) - mean.square()
        pooled: Tensor = self.settle(torch.cat([mean, variance.clamp(min=1e-4).sqrt()], dim=1))
        return pooled
