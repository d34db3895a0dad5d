"""The engine adapted to the site, from a stored snapshot that is refitted as speakers enrol."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from agent.errors import IntegrityError
from agent.logs import log
from agent.recognition.engines.base import MIN_SITE_SPEAKERS, Engine
from agent.recognition.site_adaptation import MAX_SITE_SPEAKERS, Enrolment, fit_site_model
from agent.redaction import describe_error
from agent.store import site_models
from agent.store.store import Store

POLL_INTERVAL_S = 5.0
REFIT_RATIO = 0.1  # The fraction of the current sample that a snapshot may lack.


@dataclass(frozen=True)
class AdaptedEngine:
    engine: Engine
    snapshot_id: str | None = None  # None with the shipped values.


class SiteAdaptation:
    def __init__(
        self, store: Store, engine: Engine, load_enrolment: Callable[[str], Enrolment]
    ) -> None:
        self._store, self._engine, self._load_enrolment = store, engine, load_enrolment
        self._kind = " ".join([engine.version, *store.settings.words])
        self._current, self._is_polling = AdaptedEngine(engine), False

    def start_polling(self) -> None:
        """Load the latest snapshot, then refit in a background thread so that no call waits."""
        self._is_polling = True
        self._load_snapshot()
        threading.Thread(target=self._poll_snapshots, daemon=True).start()

    def get_engine(self, words: tuple[str, ...]) -> AdaptedEngine:
        """Only the site's current words have a site model."""
        if words != self._store.settings.words:
            return AdaptedEngine(self._engine)
        if not self._is_polling:
            self._refit_if_stale()
        return self._current

    def _poll_snapshots(self) -> None:
        while True:
            try:
                self._refit_if_stale()
            except Exception as error:
                log.error("housekeeping_failed", detail=describe_error(error))
                time.sleep(10 * POLL_INTERVAL_S)
            time.sleep(POLL_INTERVAL_S)

    def _refit_if_stale(self) -> None:
        store = self._store
        with store.read() as connection:
            sample = site_models.sample_enrolments(connection, MAX_SITE_SPEAKERS)
            latest = site_models.read_latest_snapshot(store, connection, self._kind)
        missing_count = len(sample.keys() - (latest.refs if latest else ()))
        if len(sample) < MIN_SITE_SPEAKERS or missing_count < REFIT_RATIO * len(sample):
            self._apply_snapshot(latest)
            return
        enrolments = []
        for ref in sample:
            with suppress(IntegrityError):  # The enrolment is corrupt, or has just been erased.
                enrolments.append(self._load_enrolment(ref))
        usable = [item for item in enrolments if tuple(sorted(item)) == store.settings.words]
        site_model = fit_site_model(self._engine, usable)
        with store.write() as connection:
            data = b"" if site_model is None else site_model.tobytes()
            site_models.save_snapshot(store, connection, self._kind, data, sample)
        self._load_snapshot()

    def _load_snapshot(self) -> None:
        with self._store.read() as connection:
            latest = site_models.read_latest_snapshot(self._store, connection, self._kind)
        self._apply_snapshot(latest)

    def _apply_snapshot(self, snapshot: site_models.Snapshot | None) -> None:
        if not (snapshot and snapshot.data):
            self._current = AdaptedEngine(self._engine)
        elif snapshot.id != self._current.snapshot_id:
            engine = self._engine.adapt_to_site(np.frombuffer(snapshot.data, np.float32))
            self._current = AdaptedEngine(engine, snapshot.id)
