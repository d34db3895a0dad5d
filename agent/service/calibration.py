"""Threshold calibration, using pairs of a site's enrolled speakers as impostor trials."""

import random
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from agent.errors import InputError
from agent.policy.scoring import OperatingPoint
from agent.progress import ProgressCallback, ignore_progress
from agent.recognition.engines.base import Embeddings, Engine
from agent.recognition.enrolment import build_voiceprint
from agent.recognition.site_adaptation import CrossValidatedScorer, stack_rounds
from agent.recognition.verifier import compute_passing_scores
from agent.service.model_repository import ModelRepository, map_parallel
from agent.store import audit, site_state

SESSION_PENALTY = 1.6  # Median target score loss from another phone and a 2-semitone shift.
MAX_FALSE_REJECT_RATE = 0.5
MAX_SPEAKERS = 1000  # One million pairs.
MIN_EXPECTED_ERRORS = 10  # Required before the threshold may be lowered.


@dataclass(frozen=True)
class Calibration:
    speakers: int
    pairs: int
    accepted: int
    false_accept_rate: float
    threshold: float
    suggested_threshold: float
    alike: list[tuple[str, str]]  # The highest-scoring accepted pairs: possible aliases.
    set_aside: list[tuple[str, str]]  # Pairs excluded as aliases of one person.
    owners_turned_away: float  # The estimated false-reject rate at `threshold`.
    owners_turned_away_if_set: float


def calibrate_threshold(
    repository: ModelRepository,
    alias_groups: Sequence[Collection[str]] = (),
    on_progress: ProgressCallback = ignore_progress,
) -> Calibration:
    """Each of `alias_groups` holds IDs known to belong to one person."""
    engine, enrolments = (
        repository.engine,
        _sample_enrolments(repository, alias_groups, on_progress),
    )
    point = repository.get_operating_point()
    ids, threshold = list(enrolments), point.compute_threshold()
    scorer = CrossValidatedScorer(engine, enrolments)
    scores = np.array(
        [
            compute_passing_scores(partial(scorer.score_probe, name), stack_rounds(by_word))
            for name, by_word in enrolments.items()
        ]
    )
    target_scores = np.array(
        [_estimate_target_score(scorer.get_engine(name), enrolments[name]) for name in ids]
    )

    declared = np.zeros(scores.shape, bool)
    for group in alias_groups:
        members = np.isin(ids, [*group])
        declared[np.ix_(members, members)] = True
    # Two IDs are aliases if both cross-scores reach the median cross-session target score.
    alias_threshold = max(threshold, np.median(target_scores))
    inferred = ~declared & (np.minimum(scores, scores.T) >= alias_threshold)
    np.fill_diagonal(inferred, False)
    impostors = ~(declared | inferred | np.eye(len(ids), dtype=bool))
    if not impostors.any():
        raise InputError("calibrating needs two or more people, and these IDs are all one person's")

    accepted = np.argwhere(impostors & (scores >= threshold))
    closest = sorted(accepted.tolist(), key=lambda pair: -scores[pair[0], pair[1]])[:5]
    suggested = _suggest_threshold(scores[impostors], point)
    if inferred.any():  # Inferred aliases may be impostors, so never go below the default.
        suggested = max(suggested, OperatingPoint(point.false_accept_rate).compute_threshold())
    return Calibration(
        len(ids),
        int(impostors.sum()),
        len(accepted),
        len(accepted) / int(impostors.sum()),
        threshold,
        suggested,
        [(ids[caller], ids[claimed]) for caller, claimed in closest],
        [
            (ids[first], ids[second])
            for first, second in np.argwhere(np.triu(declared | inferred, 1))
        ],
        float(np.mean(target_scores < threshold)),
        float(np.mean(target_scores < suggested)),
    )


def _sample_enrolments(
    repository: ModelRepository,
    alias_groups: Sequence[Collection[str]],
    on_progress: ProgressCallback,
) -> dict[str, dict[str, Embeddings]]:
    """Return the embeddings, by ID, of a random sample of speakers with the same words."""
    enrolled = [speaker for page in repository.iter_speaker_pages() for speaker in page]
    if unknown := {i for group in alias_groups for i in group} - {s.id for s in enrolled}:
        raise InputError(f"{min(unknown)} has no voice")
    sampled = random.Random(0).sample(enrolled, min(len(enrolled), MAX_SPEAKERS))
    sampled.sort(key=lambda speaker: speaker.id)
    enrolments = {}
    stored = map_parallel(repository.load_enrolment, [speaker.ref for speaker in sampled])
    for speaker, enrolment in zip(sampled, stored, strict=True):
        enrolments[speaker.id] = enrolment
        on_progress(1)
    word_sets = Counter(map(tuple, enrolments.values())).most_common(1)
    matching = {
        i: by_word for i, by_word in enrolments.items() if tuple(by_word) == word_sets[0][0]
    }
    if len(matching) < 2:
        raise InputError("calibrating needs two or more speakers enrolled with the same words")
    return matching


def _estimate_target_score(engine: Engine, by_word: Mapping[str, Embeddings]) -> float:
    """Estimate a cross-session score from the first enrolment round against the others."""
    model = build_voiceprint(engine, {word: vectors[1:] for word, vectors in by_word.items()}).model
    probes = np.stack([vectors[:1] for vectors in by_word.values()], axis=1)
    return float(engine.score_models(model[None], probes)[0]) - SESSION_PENALTY


def _suggest_threshold(scores: NDArray[np.float32], point: OperatingPoint) -> float:
    """Return a threshold that meets the rate with 95% confidence. Few pairs can only raise it."""
    expected_errors = point.false_accept_rate * len(scores)
    allowed_errors = max(
        0, int(expected_errors - NormalDist().inv_cdf(0.95) * expected_errors**0.5)
    )
    required = float(np.sort(scores)[-1 - allowed_errors]) + 0.001
    default = OperatingPoint(point.false_accept_rate).compute_threshold()
    return required if expected_errors >= MIN_EXPECTED_ERRORS else max(required, default)


def apply_calibration(repository: ModelRepository, actor: str, result: Calibration) -> None:
    if (
        result.owners_turned_away_if_set > MAX_FALSE_REJECT_RATE
        and result.suggested_threshold > result.threshold
    ):
        raise InputError(
            f"a threshold of {result.suggested_threshold:.2f} would reject about "
            f"{result.owners_turned_away_if_set:.0%} of target speakers, so it is not set: "
            "check whether the closest pairs are one person, or allow a higher false_accept_rate"
        )
    set_threshold(repository, actor, result.suggested_threshold)


def set_threshold(repository: ModelRepository, actor: str, threshold: float | None) -> None:
    """Store `threshold` as an offset, so that it follows the rate. None restores the default."""
    store = repository.store
    default = OperatingPoint(store.settings.false_accept_rate).compute_threshold()
    offset = 0 if threshold is None else threshold - default
    with store.write() as connection:
        site_state.set_threshold_offset(connection, repository.engine.version, offset)
        audit.record_action(store, connection, actor, "calibrate", detail=f"{default + offset:.2f}")
