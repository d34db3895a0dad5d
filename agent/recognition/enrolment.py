"""Enrolment validation and voiceprint construction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import mode

import numpy as np

from agent.audio.features import FloatArray
from agent.audio.utterance import (
    ENROLLED_UTTERANCE_LIMITS,
    ENROLMENT_LIMITS,
    QualityLimits,
    check_quality,
)
from agent.policy.decision import Reason
from agent.recognition.engines.base import Embeddings, Engine, l2_normalise
from agent.recognition.synthetic_detection import FLAG_THRESHOLD, compute_enrolment_spoof_score
from agent.recognition.utterance_set import EmbeddedUtterance, UtteranceSet

OUTLIER_WORD_MARGIN = 0.15  # Maximum excess similarity to another word over its own.
OUTLIER_MEDIAN_MARGIN = 0.45  # Maximum drop below the median within-word similarity.
MIN_CONTRAST = 0.08  # Within-word minus between-word similarity.
MIN_UTTERANCES = 3
MAX_UTTERANCES = 10  # More only slow down every rebuild and replay check.


def check_enrolment_quality(utterances: UtteranceSet, limits: QualityLimits) -> Reason | None:
    """Return the most common quality error if most utterances have one, otherwise None."""
    results = [check_quality(item.utterance.quality, limits) for item in utterances]
    errors = [error for error in results if error]
    return mode(errors) if len(errors) > len(results) / 2 else None


def drop_outlier(utterances: UtteranceSet) -> str | None:
    """Remove the worst outlier and return its word, or None if there is no outlier."""
    outlier = find_outlier(utterances)
    if outlier is None:
        return None
    utterances.by_word[outlier.word].remove(outlier)
    return outlier.word


def validate_enrolment(
    utterances: UtteranceSet, synthetic_check: bool, min_count: int = MIN_UTTERANCES
) -> Reason | None:
    """Drop unusable utterances. Return the reason the rest cannot be enrolled, or None."""
    if reason := check_enrolment_quality(utterances, ENROLMENT_LIMITS):
        return reason
    for group in utterances.by_word.values():
        group[:] = [
            item
            for item in group
            if not check_quality(item.utterance.quality, ENROLLED_UTTERANCE_LIMITS)
        ]
    if all(utterances.by_word.values()) and is_single_word(utterances):
        return Reason.SAME_WORDS
    while drop_outlier(utterances):
        pass
    for group in utterances.by_word.values():
        del group[MAX_UTTERANCES:]
    if min(map(len, utterances.by_word.values())) < min_count:
        return Reason.UNEVEN_TAKES
    if synthetic_check and compute_enrolment_spoof_score(utterances) > FLAG_THRESHOLD:
        return Reason.SYNTHETIC
    return None


def _compute_word_vectors(utterances: UtteranceSet) -> list[FloatArray]:
    return [
        utterances.engine.compute_phonetic_vectors(vectors)
        for vectors in utterances.embeddings.values()
    ]


def find_outlier(utterances: UtteranceSet) -> EmbeddedUtterance | None:
    """Return the utterance that most exceeds an outlier margin, or None."""
    if not all(utterances.by_word.values()):
        return None
    vectors = _compute_word_vectors(utterances)
    centroids = l2_normalise(np.stack([group.mean(axis=0) for group in vectors]))
    max_deviation, outlier = 0.0, None
    for index, (group, items) in enumerate(zip(vectors, utterances.by_word.values(), strict=True)):
        if len(group) < 3:
            continue  # An outlier is undefined among two utterances.
        within = (group * l2_normalise(group.sum(axis=0) - group)).sum(axis=1)
        between = (group @ np.delete(centroids, index, axis=0).T).max(axis=1)
        deviation = np.maximum(
            between - within - OUTLIER_WORD_MARGIN,
            np.median(within) - within - OUTLIER_MEDIAN_MARGIN,
        )
        if deviation.max() > max_deviation:
            max_deviation, outlier = deviation.max(), items[int(deviation.argmax())]
    return outlier


def is_single_word(utterances: UtteranceSet) -> bool:
    """Return whether between-word similarity is within MIN_CONTRAST of within-word similarity."""
    vectors = _compute_word_vectors(utterances)
    labels = np.repeat(range(len(vectors)), [len(group) for group in vectors])
    stacked = np.concatenate(vectors)
    similarity, is_same_word = stacked @ stacked.T, labels[:, None] == labels
    within = similarity[is_same_word & ~np.eye(len(labels), dtype=bool)]
    return bool(
        (within.mean() if len(within) else 1) - similarity[~is_same_word].mean() < MIN_CONTRAST
    )


@dataclass(frozen=True, eq=False)
class Voiceprint:
    words: tuple[str, ...]
    model: FloatArray
    enrolment_model: FloatArray  # the model before any adaptation
    phonetic_vectors: FloatArray  # One per word.
    example: Embeddings  # One enrolment embedding per word.


def build_voiceprint(
    engine: Engine,
    enrolled: Mapping[str, Embeddings],
    adaptations: Sequence[Mapping[str, Embeddings]] = (),
) -> Voiceprint:
    """`adaptations` holds the embeddings of later calls, highest priority first."""
    words = tuple(sorted(enrolled))
    model = enrolment_model = engine.build_model([enrolled[word] for word in words])
    if adaptations:
        model = engine.build_model(
            [_append_adaptations(enrolled[w], [a[w] for a in adaptations]) for w in words]
        )
    phonetic_vectors = l2_normalise(
        np.stack([engine.compute_phonetic_vectors(enrolled[word]).mean(axis=0) for word in words])
    )
    example = np.array([enrolled[word][0] for word in words])
    return Voiceprint(words, model, enrolment_model, phonetic_vectors, example)


def _append_adaptations(enrolled: Embeddings, adaptations: Sequence[Embeddings]) -> Embeddings:
    """Concatenate the embeddings, truncated so that `enrolled` remains the majority."""
    return np.concatenate([enrolled, np.concatenate(adaptations)[: len(enrolled) - 1]])


def score_utterance(
    engine: Engine, voiceprint: Voiceprint, word: str, embedding: Embeddings
) -> float:
    """Return one utterance's score, filling the rest of its round from the enrolment."""
    probe, index = voiceprint.example.copy(), voiceprint.words.index(word)
    probe[index] = embedding
    return float(engine.score_words(voiceprint.model, probe[None])[index])
