"""The paper's engine: mean MFCCs, pitch and formants, and three nearest neighbours.

Yousaf, Iqbal, Raza, Raza and Iqbal, "Automatic Speaker Identification System for Urdu Speech".
The paper does closed-set identification. Here the distance to a speaker's three nearest
utterances is an open-set score, which needs no other speaker to be enrolled.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from python_speech_features import mfcc
from sklearn.neighbors import KDTree

from agent.audio.features import (
    HOP_LENGTH,
    SAMPLE_RATE,
    WINDOW_LENGTH,
    FloatArray,
    estimate_pitch,
    frame_signal,
)
from agent.recognition.engines.base import Embeddings, get_engine_version, l2_normalise

NEIGHBOUR_COUNT = 3
MFCC_COUNT = 13
FORMANT_COUNT = 3
_LPC_ORDER = 10
_SLOT_COUNT = 13  # Capacity of a model, in utterances per word.
_PAD_VALUE = 1e3  # Fills unused slots.
# Energy, cepstra, pitch, formants. Only pitch is channel-independent.
_WEIGHTS = np.array([0, *[1] * (MFCC_COUNT - 1), 3, *[0.5] * FORMANT_COUNT], np.float32)
CALIBRATION_PATH = Path(__file__).with_name("paper.json")


def _estimate_formants(frames: FloatArray) -> FloatArray:
    """Return the lowest narrow-band LPC pole frequencies of each frame, in Hz."""
    emphasised = (frames[:, 1:] - 0.9 * frames[:, :-1]) * np.hamming(WINDOW_LENGTH - 1)
    correlation = np.fft.irfft(np.abs(np.fft.rfft(emphasised, 512)) ** 2)[:, : _LPC_ORDER + 1]
    correlation[:, 0] = correlation[:, 0] * 1.0001 + 1e-12
    lags = np.abs(np.arange(_LPC_ORDER)[:, None] - np.arange(_LPC_ORDER))
    companion = np.tile(np.eye(_LPC_ORDER, k=-1), (len(frames), 1, 1))
    companion[:, 0] = np.linalg.solve(correlation[:, lags], correlation[:, 1:, None])[..., 0]
    poles = np.linalg.eigvals(companion)
    frequencies_hz = np.angle(poles) * SAMPLE_RATE / (2 * np.pi)
    is_formant = (frequencies_hz > 200) & (np.abs(poles) > 0.8)
    return np.sort(np.where(is_formant, frequencies_hz, SAMPLE_RATE / 2), axis=1)[
        :, :FORMANT_COUNT
    ].astype(np.float32)


def summarise_features(features: FloatArray) -> FloatArray:
    """Return mean MFCCs, median log pitch and log formants over the high-energy frames."""
    active = features[features[:, 0] > features[:, 0].max() - 3.5]  # 15 dB
    cepstra = active[:, :MFCC_COUNT].mean(axis=0)
    cepstra[0] -= active[:, 0].max()  # Normalise the channel gain.
    return np.concatenate([cepstra, np.log(np.median(active[:, MFCC_COUNT:], axis=0))])


class MfccKnnEngine:
    embedding_dtype = np.dtype([("summary", np.float32, MFCC_COUNT + 1 + FORMANT_COUNT)])

    def __init__(self) -> None:
        calibration = CALIBRATION_PATH.read_bytes()
        self.version = get_engine_version("paper", calibration)
        values = json.loads(calibration)
        self._mean, self._std = np.array([values["mean"], values["spread"]], np.float32)
        self._offset, self._slope = values["offset"], values["slope"]

    @staticmethod
    def extract_features(samples: FloatArray) -> FloatArray:
        frames = frame_signal(samples)
        if not len(frames):
            return np.zeros((0, MFCC_COUNT + 1 + FORMANT_COUNT), np.float32)
        # Every setting is passed: the defaults assume 16 kHz and apply no window. Pre-emphasis
        # only adds a constant to a mean MFCC.
        cepstra = mfcc(
            samples[: (len(frames) - 1) * HOP_LENGTH + WINDOW_LENGTH].astype(float),
            samplerate=SAMPLE_RATE,
            winlen=WINDOW_LENGTH / SAMPLE_RATE,
            winstep=HOP_LENGTH / SAMPLE_RATE,
            numcep=MFCC_COUNT,
            nfilt=26,
            nfft=512,
            lowfreq=200,
            highfreq=3600,
            preemph=0,
            ceplifter=22,
            appendEnergy=True,
            winfunc=np.hamming,
        )
        return np.column_stack(
            [cepstra, estimate_pitch(frames)[0], _estimate_formants(frames)]
        ).astype(np.float32)

    def compute_embedding(self, samples: FloatArray) -> Embeddings:
        features = self.extract_features(samples)
        summary = (summarise_features(features) - self._mean) / self._std * _WEIGHTS
        return np.array((summary,), self.embedding_dtype)

    def compute_phonetic_vectors(self, embeddings: Embeddings) -> FloatArray:
        return l2_normalise(np.delete(embeddings["summary"], [0, MFCC_COUNT], axis=-1))

    def build_model(self, word_embeddings: Sequence[Embeddings]) -> FloatArray:
        slots = np.full(
            (len(word_embeddings), _SLOT_COUNT, len(self._mean)), _PAD_VALUE, np.float32
        )
        for index, vectors in enumerate(embeddings["summary"] for embeddings in word_embeddings):
            rows = np.resize(
                vectors[:_SLOT_COUNT], (max(NEIGHBOUR_COUNT, len(vectors)), vectors.shape[1])
            )
            slots[index, : len(rows)] = rows[:_SLOT_COUNT]
        return slots.ravel()

    def score_models(self, models: FloatArray, probe: Embeddings) -> FloatArray:
        return np.array([self.score_words(model, probe).mean() for model in models], np.float32)

    def score_words(self, model: FloatArray, probe: Embeddings) -> FloatArray:
        size = len(self._mean)
        tree = KDTree(model.reshape(-1, size), metric="manhattan")  # L1 is robust to one outlier.
        distances, _ = tree.query(probe["summary"].reshape(-1, size), NEIGHBOUR_COUNT)
        similarity = -np.log(distances.mean(axis=1) + 1e-3).reshape(probe.shape).mean(axis=0)
        return np.asarray(self._offset + self._slope * similarity, np.float32)

    def fit_site_model(self, models: FloatArray, probes: Sequence[Embeddings]) -> None:
        return None

    def adapt_to_site(self, site_model: FloatArray) -> MfccKnnEngine:
        return self
