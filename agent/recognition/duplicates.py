"""Detection of one voice enrolled under several IDs: a shortlist by sketch, then a full score."""

from collections.abc import Iterable, Mapping
from statistics import NormalDist

import numpy as np

from agent.audio.features import FloatArray
from agent.recognition.engines.base import Engine, l2_normalise
from agent.recognition.site_adaptation import Enrolment, build_models, stack_rounds

SHORTLIST_SIZE = 5
FALSE_ALARM_RATE = 0.01  # For each enrolment, divided among the other speakers.
MAX_RATE_PER_PAIR = 0.0001


def compute_duplicate_threshold(speaker_count: int) -> float:
    return -NormalDist().inv_cdf(min(MAX_RATE_PER_PAIR, FALSE_ALARM_RATE / speaker_count))


def compute_sketch(engine: Engine, enrolment: Enrolment) -> FloatArray:
    means = [engine.compute_phonetic_vectors(item).mean(axis=0) for item in enrolment.values()]
    return l2_normalise(np.mean(means, axis=0))


def find_shortlists(
    queries: Mapping[str, FloatArray], pages: Iterable[Mapping[str, FloatArray]]
) -> dict[str, list[str]]:
    """Return each query's nearest other names in `pages`, holding only one page in memory."""
    vectors, query_names = np.array([*queries.values()]), np.array([*queries], object)[:, None]
    similarities, names = np.empty((len(queries), 0)), np.empty((len(queries), 0), object)
    centroid = None
    for page in filter(None, pages):
        sketches = np.array([*page.values()])
        if centroid is None:
            # Shrunk towards zero, since a small page's mean is mostly its own speakers.
            centroid = sketches.sum(axis=0) / (len(sketches) + SHORTLIST_SIZE)
            vectors = l2_normalise(vectors - centroid)
        page_similarities = vectors @ l2_normalise(sketches - centroid).T
        count = min(SHORTLIST_SIZE + 1, len(page))  # One of these may be the query itself.
        best = np.argpartition(-page_similarities, count - 1)[:, :count]
        names = np.hstack([names, np.array([*page], object)[best]])
        similarities = np.hstack([similarities, np.take_along_axis(page_similarities, best, 1)])
    similarities[names == query_names] = -np.inf
    nearest = np.take_along_axis(names, np.argsort(-similarities)[:, :SHORTLIST_SIZE], 1)
    return {q: [n for n in row if n != q] for q, row in zip(queries, nearest, strict=True)}


def score_pair(engine: Engine, first: Enrolment, second: Enrolment) -> float:
    """Return the mean score of each enrolment's first two rounds against the other's model."""
    models = build_models(engine, [first, second])
    forward = engine.score_models(models[:1], stack_rounds(second))
    return (forward + engine.score_models(models[1:], stack_rounds(first))).item() / 2
