"""One-to-many identification, and watchlist search in near-constant time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from agent.audio.features import FloatArray
from agent.policy.scoring import MAX_ROUNDS
from agent.recognition.engines.base import Embeddings, Engine, l2_normalise
from agent.recognition.enrolment import build_voiceprint
from agent.recognition.utterance_set import UtteranceSet


@dataclass(frozen=True)
class Match:
    speaker: str
    score: float


@dataclass(frozen=True, eq=False)
class Gallery:
    ids: Sequence[str]
    models: FloatArray

    def find_top_matches(self, engine: Engine, probe: Embeddings, count: int) -> list[Match]:
        if not self.ids:
            return []
        scores = engine.score_models(self.models, probe)
        indices = np.argpartition(-scores, min(count, len(scores)) - 1)[:count]
        return [Match(self.ids[n], float(scores[n])) for n in indices[np.argsort(-scores[indices])]]


SHORTLIST_SIZE = 600  # The number of candidates that are fully scored.


@dataclass(frozen=True, eq=False)
class WatchlistVoiceprint:
    model: FloatArray
    sketch: FloatArray  # A low-dimensional vector for shortlisting.

    @classmethod
    def from_utterances(cls, utterances: UtteranceSet) -> WatchlistVoiceprint:
        return cls(
            build_voiceprint(utterances.engine, utterances.embeddings).model,
            _compute_sketch(utterances),
        )


def _compute_sketch(utterances: UtteranceSet) -> FloatArray:
    return l2_normalise(
        utterances.engine.compute_phonetic_vectors(utterances.probe).mean(axis=(0, 1))
    )


class WatchlistIndex:
    def __init__(self, names: Sequence[str], voiceprints: Sequence[WatchlistVoiceprint]) -> None:
        self._names, self._models = names, [voiceprint.model for voiceprint in voiceprints]
        sketches = np.array([voiceprint.sketch for voiceprint in voiceprints])
        self._centroid = sketches.mean(axis=0) if voiceprints else 0
        self._sketches = l2_normalise(sketches - self._centroid) if voiceprints else sketches

    def __len__(self) -> int:
        return len(self._names)

    def get_model(self, name: str) -> FloatArray:
        return self._models[self._names.index(name)]

    def find_nearest(self, utterances: UtteranceSet) -> Match | None:
        if not (self._names and utterances.rounds):
            return None
        similarity = self._sketches @ (_compute_sketch(utterances) - self._centroid)
        shortlist = np.argpartition(-similarity, min(SHORTLIST_SIZE, len(similarity)) - 1)[
            :SHORTLIST_SIZE
        ].tolist()
        gallery = Gallery(
            [self._names[n] for n in shortlist], np.array([self._models[n] for n in shortlist])
        )
        return gallery.find_top_matches(utterances.engine, utterances.probe[:MAX_ROUNDS], 1)[0]
