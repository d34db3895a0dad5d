"""The LDA back end: from pooled statistics to embeddings for text-dependent verification.

The speaker loss makes the speaker embedding invariant to the word, which discards the speaker's
pronunciation of it. Trials always compare the same word, so LDA is fitted one layer earlier, on
the within-class variation of one speaker and word across speaking styles and channels.
"""

import numpy as np
import torch
from scipy import linalg
from torch import Tensor, nn
from torch.nn import functional

from agent.audio.features import FloatArray
from agent.recognition.engines.base import l2_normalise
from agent.recognition.engines.neural import VOICE_SIZE
from training.model import SpeakerNet
from training.sampler import CropSampler

GROUP_COUNT, GROUP_SIZE = 6000, 4
SHRINKAGE = 0.5
# Stops the few most discriminative directions of the training set from dominating the rest.
EIGENVALUE_EXPONENT = 0.35
COHORT_SIZE, COHORT_TOP_K = 2000, 30


class InferenceModel(nn.Module):
    """Outputs an utterance's speaker embedding, word embedding and mean top-k cohort score."""

    def __init__(
        self, network: SpeakerNet, centre: FloatArray, projection: FloatArray, cohort: FloatArray
    ) -> None:
        super().__init__()
        self.network = network
        self.centre, self.projection = torch.tensor(centre), torch.tensor(projection)
        self.cohort = torch.tensor(cohort.T.copy())

    def forward(self, features: Tensor) -> Tensor:
        pooled = self.network.pool_statistics(features)
        embedding = functional.normalize((pooled - self.centre) @ self.projection)
        cohort = (embedding @ self.cohort).topk(COHORT_TOP_K).values.mean(dim=1, keepdim=True)
        return torch.cat(
            [embedding, functional.normalize(self.network.word(pooled)), cohort], dim=1
        )


@torch.no_grad()
def extract_group_statistics(
    network: SpeakerNet, sampler: CropSampler, seed: int, count: int
) -> FloatArray:
    """Return pooled statistics with shape (groups, repetitions, statistics)."""
    rng = np.random.default_rng([seed, 0])
    batches = (sampler.sample_groups(25, GROUP_SIZE, rng) for _ in range(count // 25))
    pooled = np.concatenate(
        [network.pool_statistics(torch.tensor(b.features)).numpy() for b in batches]
    )
    return pooled.reshape(count, GROUP_SIZE, -1)


def fit_lda(groups: FloatArray, dimension: int, exponent: float = 0) -> FloatArray:
    """Return the LDA projection that best separates `groups`."""
    pooled = groups.reshape(-1, groups.shape[-1])
    within_cov = np.cov((groups - groups.mean(axis=1, keepdims=True)).reshape(pooled.shape).T)
    within_cov += SHRINKAGE * within_cov.diagonal().mean() * np.eye(len(within_cov))
    eigenvalues, eigenvectors = linalg.eigh(np.cov(pooled.T), within_cov)
    return np.asarray(
        eigenvectors[:, -dimension:] * eigenvalues[-dimension:] ** -exponent, np.float32
    )


def fit_backend(network: SpeakerNet, sampler: CropSampler, seed: int) -> InferenceModel:
    groups = extract_group_statistics(network, sampler, seed, GROUP_COUNT)
    centre, projection = groups.mean(axis=(0, 1)), fit_lda(groups, VOICE_SIZE, EIGENVALUE_EXPONENT)
    cohort = l2_normalise((groups[:COHORT_SIZE, 0] - centre) @ projection)
    return InferenceModel(network, centre, projection, cohort).eval()
