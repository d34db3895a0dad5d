"""Fitting of a site model to enrolments, and its cross-validated use in evaluation."""

from collections.abc import Mapping, Sequence

import numpy as np

from agent.audio.features import FloatArray
from agent.policy.scoring import MAX_ROUNDS
from agent.recognition.engines.base import Embeddings, Engine

MAX_SITE_SPEAKERS = 500  # A larger sample would barely change a site model.
FOLD_COUNT = 16

type Enrolment = Mapping[str, Embeddings]  # by word


def stack_rounds(enrolment: Enrolment) -> Embeddings:
    """Return the first MAX_ROUNDS rounds of `enrolment`, in the shape of a call's probe."""
    round_count = min(MAX_ROUNDS, *map(len, enrolment.values()))
    return np.stack([enrolment[word][:round_count] for word in sorted(enrolment)], axis=1)


def build_models(engine: Engine, enrolments: Sequence[Enrolment]) -> FloatArray:
    return np.array([engine.build_model([e[word] for word in sorted(e)]) for e in enrolments])


def fit_site_model(engine: Engine, enrolments: Sequence[Enrolment]) -> FloatArray | None:
    return engine.fit_site_model(build_models(engine, enrolments), [*map(stack_rounds, enrolments)])


class CrossValidatedScorer:
    """Scores each trial with a site model that excludes both of its speakers' folds."""

    def __init__(self, engine: Engine, enrolments: Mapping[str, Enrolment]) -> None:
        self._engine, self._names = engine, [*enrolments]
        self._fold_by_name = {name: index % FOLD_COUNT for index, name in enumerate(enrolments)}
        self._folds = np.array([*self._fold_by_name.values()])
        self.models = build_models(engine, [*enrolments.values()])
        self._probes = [*map(stack_rounds, enrolments.values())]
        self._engines: dict[frozenset[int], Engine] = {}

    def get_engine(self, *speakers: str) -> Engine:
        """Return the engine adapted to the enrolments outside the folds of `speakers`."""
        excluded = frozenset(self._fold_by_name.get(name, -1) for name in speakers)
        if excluded not in self._engines:
            rows = np.flatnonzero(~np.isin(self._folds, [*excluded]))[:MAX_SITE_SPEAKERS]
            fitted = self._engine.fit_site_model(self.models[rows], [self._probes[n] for n in rows])
            engine = self._engine if fitted is None else self._engine.adapt_to_site(fitted)
            self._engines[excluded] = engine
        return self._engines[excluded]

    def score_probe(
        self, caller: str, probe: Embeddings, models: FloatArray | None = None
    ) -> FloatArray:
        """Return a score per enrolled speaker, against `models` if given, or else their own."""
        models = self.models if models is None else models
        scores = np.empty(len(models), np.float32)
        for fold, claimed in enumerate(self._names[:FOLD_COUNT]):
            engine = self.get_engine(caller, claimed)
            scores[fold::FOLD_COUNT] = engine.score_models(models[fold::FOLD_COUNT], probe)
        return scores
