"""The objectives of the two training stages."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from agent.audio.features import FloatArray
from agent.recognition.engines.neural import WORD_SIZE
from training.model import SPEAKER_HEAD_SIZE, SpeakerNet
from training.sampler import Batch, CropSampler

BATCH_SIZE = 88
MARGIN = 0.2
QUEUE_SIZE = 2048  # recent embeddings kept as extra negatives for the contrastive loss


type StepInputs = tuple[tuple[ArrayLike, ...], float]  # a step's inputs and learning rate


class Objective(nn.Module, ABC):
    """A module whose `forward` returns the loss."""

    @abstractmethod
    def prepare_step(self, seed: int, step: int, step_count: int) -> StepInputs: ...


def _pack_inputs(batch: Batch, margin: float) -> tuple[ArrayLike, ...]:
    return batch.features, batch.speakers, batch.words, np.float32(margin)


class MarginLoss(nn.Module):
    """Additive-margin softmax. Rows with a negative label are ignored."""

    def __init__(self, dimension: int, class_count: int, scale: float) -> None:
        super().__init__()
        self.centres = nn.Parameter(0.05 * torch.randn(class_count, dimension))
        self.scale = scale

    def forward(self, vectors: Tensor, labels: Tensor, margin: Tensor) -> Tensor:
        cosines = functional.normalize(vectors) @ functional.normalize(self.centres).T
        is_target = torch.arange(len(self.centres), device=labels.device) == labels[:, None]
        logits = self.scale * (cosines.float() - margin * is_target)
        return functional.cross_entropy(logits, labels, reduction="sum") / len(labels)


class ClassificationObjective(Objective):
    """Stage 1: text-independent speaker and speaker-independent word classification."""

    def __init__(self, sampler: CropSampler) -> None:
        super().__init__()
        self.network, self.sampler = SpeakerNet(), sampler
        self.voice_loss = MarginLoss(SPEAKER_HEAD_SIZE, sampler.speaker_count, scale=30)
        self.word_loss = MarginLoss(WORD_SIZE, sampler.word_count, scale=12)

    def prepare_step(self, seed: int, step: int, step_count: int) -> StepInputs:
        # Warm-up, a constant phase, then linear decay over the last 60% of the steps.
        learning_rate = 5e-3 * min(step / 100, 1, 0.01 + (1 - step / step_count) / 0.6)
        batch = self.sampler.sample_batch(BATCH_SIZE, np.random.default_rng([seed, step]))
        return _pack_inputs(batch, MARGIN * min(1, step / (0.4 * step_count))), learning_rate

    def forward(self, features: Tensor, speakers: Tensor, words: Tensor, margin: Tensor) -> Tensor:
        return self.compute_loss(self.network.pool_statistics(features), speakers, words, margin)

    def compute_loss(
        self, pooled: Tensor, speakers: Tensor, words: Tensor, margin: Tensor
    ) -> Tensor:
        loss = self.voice_loss(self.network.voice(pooled), speakers, margin)
        return loss + 0.4 * self.word_loss(self.network.word(pooled), words, 0 * margin)


class ContrastiveObjective(Objective):
    """Stage 2: adds a contrastive loss over pairs of one speaker and text on different channels."""

    def __init__(self, first: ClassificationObjective, projection: FloatArray) -> None:
        super().__init__()
        self.first = first
        self.projection = nn.Parameter(torch.tensor(0.05 * projection / projection.std()))
        self.rivals = nn.Buffer(torch.zeros(QUEUE_SIZE, projection.shape[1]))
        self.rival_voices = nn.Buffer(torch.full((QUEUE_SIZE,), -1))

    def prepare_step(self, seed: int, step: int, step_count: int) -> StepInputs:
        batch = self.first.sampler.sample_groups(
            BATCH_SIZE // 2, 2, np.random.default_rng([seed, 1, step]), block_size=4
        )
        return _pack_inputs(batch, MARGIN), 1.5e-3 * min(step / 50, 1.01 - step / step_count)

    def forward(self, features: Tensor, speakers: Tensor, words: Tensor, margin: Tensor) -> Tensor:
        pooled = self.first.network.pool_statistics(features)
        vectors = functional.normalize((pooled @ self.projection).float())
        keys, key_speakers = (
            torch.cat([vectors, self.rivals]),
            torch.cat([speakers, self.rival_voices]),
        )
        positives = torch.arange(len(vectors), device=speakers.device) ^ 1
        is_positive = positives[:, None] == torch.arange(len(keys), device=speakers.device)
        logits = 20 * ((vectors @ keys.T).float() - margin * is_positive)
        logits = logits.masked_fill((speakers[:, None] == key_speakers) & ~is_positive, -1e4)
        self.rivals.copy_(keys[:QUEUE_SIZE].detach())
        self.rival_voices.copy_(key_speakers[:QUEUE_SIZE])
        class_loss = self.first.compute_loss(pooled, speakers, words, margin)
        return functional.cross_entropy(logits, positives) + 0.5 * class_loss
