"""The neural engine: a small network on ONNX Runtime. docs/model.md is its model card."""

import json
from collections.abc import Sequence
from copy import copy
from pathlib import Path
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from agent.audio.features import FloatArray, compute_log_mel
from agent.recognition.engines.base import (
    MIN_SITE_SPEAKERS,
    Embeddings,
    get_engine_version,
    l2_normalise,
    open_session,
)

WEIGHTS_PATH = Path(__file__).with_name("neural.onnx")
CALIBRATION_PATH = Path(__file__).with_name("neural.json")
VOICE_SIZE, WORD_SIZE = 384, 48
MAX_FRAMES = 150  # Longer utterances are cropped to their loudest 1.5 s, to bound the cost.

_WORD_WEIGHT = 0.6
_MEAN_REMOVAL_RATIO = 0.4  # of the component common to all words, which is partly the channel
_COHORT_WEIGHT = 0.5

# Consistency is the mean cosine between two utterances of one word by one speaker.
_MIN_CONSISTENCY, _DEFAULT_CONSISTENCY = 0.45, 0.65
_MAX_CONSISTENCY_DROP = 0.1  # from enrolment to call, so that mixing two voices gains nothing
_MIN_GAIN_COUNT = 4  # The gain of a model of fewer utterances would amplify mostly noise.
_CONSISTENCY_EXPONENT = 0.2  # A further gain, which helps only once a site's mean is removed.

FULL_WEIGHT_SPEAKERS = 14
# Removing all of the site's mean makes the impostor tail differ more between sites.
_CENTRING_RATIO = 0.5
MIN_PENALTY_SPEAKERS = 100  # Fewer pairs describe the bulk of the impostor scores, not the tail.
MAX_PENALTY = 1.0
_SAME_VOICE_COSINE = 0.7

# A speaker model has one of these per word.
_WORD_DTYPE = np.dtype(
    [
        ("vector", np.float32, VOICE_SIZE),
        *((name, np.float32) for name in ("squared_norm", "cohort", "consistency", "count")),
    ]
)


class NeuralEngine:
    # The cohort term is an utterance's similarity to the nearest speakers of a background cohort.
    embedding_dtype = np.dtype(
        [("voice", np.float32, VOICE_SIZE), ("word", np.float32, WORD_SIZE), ("cohort", np.float32)]
    )

    def __init__(self) -> None:
        weights, calibration = WEIGHTS_PATH.read_bytes(), CALIBRATION_PATH.read_bytes()
        self.version = get_engine_version("neural", weights, calibration)
        # An offset and a slope for one round and for two, without and with a site model.
        scales = json.loads(calibration)
        self._shipped_scales = np.array(scales["shipped"], np.float32)
        self._adapted_scales = np.array(scales["adapted"], np.float32)
        self._scales, self._centre = self._shipped_scales, np.zeros((1, VOICE_SIZE), np.float32)
        self._exponent = 0.0
        self._session = open_session(weights)

    def compute_embedding(self, samples: FloatArray) -> Embeddings:
        features = compute_log_mel(samples)
        if len(features) > MAX_FRAMES:
            start = np.convolve(features.max(axis=1), np.ones(MAX_FRAMES), "valid").argmax()
            features = features[start : start + MAX_FRAMES]
        record: Embeddings = self._session.run(None, {"features": features[None]})[0].view(
            self.embedding_dtype
        )
        return record.reshape(())

    def compute_phonetic_vectors(self, embeddings: Embeddings) -> FloatArray:
        return l2_normalise(
            np.concatenate([embeddings["voice"], _WORD_WEIGHT * embeddings["word"]], -1)
        )

    def build_model(self, word_embeddings: Sequence[Embeddings]) -> FloatArray:
        return _summarise_words(word_embeddings).view(np.float32)

    def score_models(self, models: FloatArray, probe: Embeddings) -> FloatArray:
        return self._score_words(models, probe).mean(axis=1)

    def score_words(self, model: FloatArray, probe: Embeddings) -> FloatArray:
        return self._score_words(model[None], probe)[0]

    def fit_site_model(self, models: FloatArray, probes: Sequence[Embeddings]) -> FloatArray | None:
        """Return the adaptation weight, a score penalty, and the mean vector of each word.

        No vector is longer than 1, which bounds each speaker's influence on the mean. The penalty
        compares the median speaker's best impostor score with the calibration's prediction, so
        it too ignores a minority. It is never negative: enrolments from different handsets say
        nothing about an impostor on the target speaker's own.
        """
        indices = _find_distinct_voices(models) if len(models) else []
        if len(indices) < MIN_SITE_SPEAKERS:
            return None
        models, probes = models[indices], [probes[index] for index in indices]
        means = models.view(_WORD_DTYPE)["vector"].mean(axis=0)
        site_model = np.append([min(1, len(models) / FULL_WEIGHT_SPEAKERS), 0], means)
        if len(models) >= MIN_PENALTY_SPEAKERS:
            adapted = self.adapt_to_site(site_model)
            best_scores = [
                np.delete(adapted.score_models(models, probe), index).max()
                for index, probe in enumerate(probes[:MIN_PENALTY_SPEAKERS])
            ]
            expected = NormalDist().inv_cdf(0.5 ** (1 / (len(models) - 1)))
            site_model[1] = np.clip(np.median(best_scores) - expected, 0, MAX_PENALTY)
        return site_model.astype(np.float32)

    def adapt_to_site(self, site_model: FloatArray) -> NeuralEngine:
        adapted, (weight, penalty) = copy(self), site_model[:2].tolist()
        means = site_model[2:].reshape(-1, VOICE_SIZE).astype(np.float32)
        adapted._centre = weight * _CENTRING_RATIO * means
        adapted._exponent = weight * _CONSISTENCY_EXPONENT
        adapted._scales = (1 - weight) * self._shipped_scales + weight * self._adapted_scales
        adapted._scales[:, 0] -= penalty
        return adapted

    def _score_words(self, models: FloatArray, probe: Embeddings) -> FloatArray:
        """Return scores of the shape (models, words).

        The cosine is between centred vectors, and is expanded so that `models` is not copied.
        Cohort normalisation makes a common voice type need a higher cosine to match.
        """
        enrolled, called = models.view(_WORD_DTYPE), _summarise_words([*probe.T])
        centre, vectors = self._centre, l2_normalise(called["vector"] - self._centre)
        squared_norms = enrolled["squared_norm"] + np.vecdot(centre, centre)
        squared_norms -= 2 * np.vecdot(enrolled["vector"], centre)
        cosines = np.vecdot(enrolled["vector"], vectors) - np.vecdot(centre, vectors)
        cosines /= np.sqrt(squared_norms)

        consistency, count = enrolled["consistency"], np.maximum(enrolled["count"], _MIN_GAIN_COUNT)
        gain = probe_gain = _compute_gain(consistency, count, self._exponent)
        if len(probe) > 1:
            consistency = np.maximum(called["consistency"], consistency - _MAX_CONSISTENCY_DROP)
            probe_gain = _compute_gain(consistency, called["count"], self._exponent)
        cohort = _COHORT_WEIGHT * (enrolled["cohort"] + called["cohort"])
        offset, slope = self._scales[int(len(probe) > 1)]
        return offset + slope * (gain * probe_gain * cosines - cohort)


def _find_distinct_voices(models: FloatArray) -> list[int]:
    """Return the indices of the models that match no earlier one, so that a voice counts once."""
    vectors = l2_normalise(models.view(_WORD_DTYPE)["vector"].reshape(len(models), -1))
    is_repeat = np.tril(vectors @ vectors.T > _SAME_VOICE_COSINE, -1).any(axis=1)
    return np.flatnonzero(~is_repeat).tolist()


def _summarise_words(word_embeddings: Sequence[Embeddings]) -> NDArray[np.void]:
    """Return a _WORD_DTYPE record per word. Consistency and count are means over all words."""
    words = np.empty(len(word_embeddings), _WORD_DTYPE)
    counts = np.array([len(embeddings) for embeddings in word_embeddings])
    means = np.stack([embeddings["voice"].mean(axis=0) for embeddings in word_embeddings])
    vectors = l2_normalise(means)
    words["vector"] = vectors - _MEAN_REMOVAL_RATIO * vectors.mean(axis=0)
    words["squared_norm"] = np.vecdot(words["vector"], words["vector"])
    words["cohort"] = [embeddings["cohort"].mean() for embeddings in word_embeddings]
    words["count"], words["consistency"] = counts.mean(), _DEFAULT_CONSISTENCY
    if counts.max() > 1:
        pair_cosines = (counts * np.vecdot(means, means) - 1).sum() / (counts - 1).sum()
        words["consistency"] = max(_MIN_CONSISTENCY, pair_cosines)
    return words


def _compute_gain(consistency: FloatArray, count: FloatArray, exponent: float) -> FloatArray:
    """Return the factor that undoes the attenuation of a cosine by noise in a mean of `count`.

    Short or noisy words lower target and impostor cosines alike. Without this factor, the
    threshold for long, clean words would reject speakers of the others.
    """
    return np.sqrt(1 + (1 / consistency - 1) / count) / consistency**exponent
