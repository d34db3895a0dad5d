"""Screening of new enrolments for a voice that another ID has, and the review of such pairs."""

import sys
from contextlib import suppress
from functools import lru_cache
from itertools import chain

import numpy as np

from agent.errors import IntegrityError, NotFound
from agent.progress import ProgressCallback, ignore_progress
from agent.recognition.duplicates import (
    compute_duplicate_threshold,
    compute_sketch,
    find_shortlists,
    score_pair,
)
from agent.recognition.site_adaptation import Enrolment
from agent.service.model_repository import ModelRepository
from agent.store import audit, duplicates
from agent.store.duplicates import DuplicatePair
from agent.store.store import Store

BATCH_SIZE = 500


def screen_enrolments(
    repository: ModelRepository,
    on_progress: ProgressCallback = ignore_progress,
    max_batch_count: int = sys.maxsize,
) -> None:
    """Compare every enrolment that has not been screened with all the others."""
    store = repository.store
    kind = " ".join([repository.engine.version, *store.settings.words])
    for _ in range(max_batch_count):
        with store.read() as connection:
            enrolled_at = duplicates.list_unscreened(connection, kind, BATCH_SIZE)
        if not enrolled_at:
            return
        _screen_batch(repository, kind, enrolled_at)
        on_progress(len(enrolled_at))


def _screen_batch(repository: ModelRepository, kind: str, enrolled_at: dict[str, float]) -> None:
    store, words = repository.store, repository.store.settings.words
    engine = repository.get_adapted_engine(words)

    @lru_cache(2 * BATCH_SIZE)
    def load_enrolment(ref: str) -> Enrolment | None:
        """Return None if the enrolment has other words, is corrupt or has just been erased."""
        with suppress(IntegrityError):
            enrolment = repository.load_enrolment(ref)
            return enrolment if tuple(sorted(enrolment)) == words else None
        return None

    queries = {r: compute_sketch(engine, item) for r in enrolled_at if (item := load_enrolment(r))}
    stored = (
        {ref: np.frombuffer(data, np.float32) for ref, data in page.items()}
        for page in duplicates.iterate_sketches(store, kind)
    )
    shortlists = find_shortlists(queries, chain(stored, [queries])) if queries else {}
    with store.read() as connection:
        threshold = compute_duplicate_threshold(max(1, duplicates.count_enrolled(connection)))
        others = duplicates.read_enrolment_times(connection, [*{*chain(*shortlists.values())}])
    pairs = [
        (ref, other_ref, score)
        for ref, shortlist in shortlists.items()
        for other_ref in shortlist
        if (first := load_enrolment(ref)) and (second := load_enrolment(other_ref))
        if (score := score_pair(engine, first, second)) >= threshold
    ]
    sketches = {ref: queries[ref].tobytes() if ref in queries else b"" for ref in enrolled_at}
    with store.write() as connection:
        duplicates.save_screening(store, connection, kind, sketches, pairs, others | enrolled_at)


def list_pairs(
    store: Store, actor: str, offset: int = 0, limit: int | None = None
) -> list[DuplicatePair]:
    audit.record_access(store, actor, "list_duplicates")
    with store.read() as connection:
        return duplicates.list_pairs(connection, offset, limit)


def review_pair(store: Store, actor: str, ref: str, other_ref: str) -> None:
    """Record that `actor` has checked the pair. It stays listed, so that nobody can hide one."""
    with store.write() as connection:
        if not duplicates.mark_reviewed(connection, [ref, other_ref], actor):
            raise NotFound("these two speakers are not listed as one voice")
        audit.record_action(store, connection, actor, "review_duplicate", [ref, other_ref])
