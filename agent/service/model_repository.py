"""Speaker models, cached or rebuilt from recordings, and the watchlist's models."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from agent.errors import DatabaseError, IntegrityError
from agent.logs import log
from agent.policy.claims import Speaker, State
from agent.policy.scoring import OperatingPoint
from agent.recognition.engines import load_engine
from agent.recognition.engines.base import Embeddings, Engine
from agent.recognition.enrolment import MAX_UTTERANCES, Voiceprint, build_voiceprint
from agent.recognition.identification import WatchlistIndex, WatchlistVoiceprint
from agent.recognition.verifier import Candidate
from agent.redaction import describe_error
from agent.service import utterance_storage
from agent.service.site_adaptation import SiteAdaptation
from agent.service.utterance_storage import decode_audio, embed_audio, pack_embeddings
from agent.store import call_audio, enrolments, site_state, speakers
from agent.store.encryption import pack_utterances, unpack_utterances
from agent.store.store import Store

POLL_INTERVAL_S = 1.0
_BATCH_SIZE = 200  # Models per read, so that calls can run between batches.


class WatchlistCache:
    def __init__(self, store: Store, engine: Engine) -> None:
        self._store, self._engine = store, engine
        self._version: object = None
        self._models: dict[str, WatchlistVoiceprint | None] = {}  # None if the words differ.
        self._index = WatchlistIndex([], [])
        self._is_polling, self._refresh_lock = False, threading.Lock()

    def start_polling(self) -> None:
        """Refresh the list in a background thread, so that calls do not block on it."""
        self._is_polling = True
        threading.Thread(target=self._poll_watchlist, daemon=True).start()

    def get_current_list(self) -> WatchlistIndex:
        """Raise RuntimeError until the list has loaded once, since a listed voice could pass."""
        if not self._is_polling:
            with self._refresh_lock:  # The console's requests run in parallel.
                self._refresh_models()
        if self._version is None:
            raise RuntimeError("the watchlist has not loaded yet")
        return self._index

    def _poll_watchlist(self) -> None:
        while True:
            try:
                self._refresh_models()
            except Exception as error:
                log.error("watchlist_not_loaded", detail=describe_error(error))
                time.sleep(10 * POLL_INTERVAL_S)
            time.sleep(POLL_INTERVAL_S)

    def _refresh_models(self) -> None:
        store = self._store
        with store.read() as connection:
            if (version := call_audio.get_watchlist_version(connection)) == self._version:
                return
            call_ids_by_voice = call_audio.group_calls_by_voice(connection)
        # A model's key is a hash of all its inputs, so a stored model is never stale.
        key_prefix = f"{self._engine.version} {' '.join(store.settings.words)}"
        entries = {
            store.compute_digest("fraud", f"{key_prefix} {' '.join(call_ids)}"): (voice, call_ids)
            for voice, call_ids in call_ids_by_voice.items()
        }
        self._models = {key: model for key, model in self._models.items() if key in entries}
        missing = [key for key in entries if key not in self._models]
        for start in range(0, len(missing), _BATCH_SIZE):
            with store.read() as connection:
                stored = call_audio.read_models(
                    store, connection, missing[start : start + _BATCH_SIZE]
                )
                self._models |= {key: _unpack_model(data) for key, data in stored}
        for count, key in enumerate([key for key in missing if key not in self._models]):
            if count % (5 * _BATCH_SIZE) == _BATCH_SIZE:  # A full rebuild can take minutes.
                self._publish_index(entries)
            self._models[key] = self._build_model(key, *entries[key])
        self._publish_index(entries)
        self._version = version

    def _publish_index(self, entries: dict[str, tuple[str, list[str]]]) -> None:
        usable = {entries[key][1][0]: voice for key, voice in self._models.items() if voice}
        self._index = WatchlistIndex([*usable], [*usable.values()])

    def _build_model(
        self, key: str, voice: str, call_ids: Sequence[str]
    ) -> WatchlistVoiceprint | None:
        store, words = self._store, self._store.settings.words
        audio: dict[str, list[bytes]] = defaultdict(list)
        for call_id in call_ids[-MAX_UTTERANCES:]:
            try:
                with store.read() as connection:
                    utterances = call_audio.read_audio(store, connection, call_id) or {}
            except IntegrityError:  # One corrupt entry must not fail every verification.
                log.error("damaged_value", table="suspects", id=call_id)
                continue
            for word in words if tuple(sorted(utterances)) == words else ():
                audio[word] += utterances[word]
        if not audio:
            return None
        entry = WatchlistVoiceprint.from_utterances(decode_audio(self._engine, audio))
        data = pack_utterances({"arrays": [entry.model.tobytes(), entry.sketch.tobytes()]})
        with store.write() as connection:
            call_audio.save_model(store, connection, key, voice, call_ids, data)
        return entry


def _unpack_model(data: bytes) -> WatchlistVoiceprint:
    return WatchlistVoiceprint(
        *(np.frombuffer(array, np.float32) for array in unpack_utterances(data)["arrays"])
    )


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Map `function` over `items` in a thread pool. The engine's libraries release the GIL."""
    # Each thread may hold one of the database's ten connections.
    with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
        yield from pool.map(function, items)


class ModelRepository:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.engine = load_engine(store.settings.engine)
        self.watchlist = WatchlistCache(store, self.engine)
        self.site_adaptation = SiteAdaptation(store, self.engine, self.load_enrolment)

    def get_adapted_engine(self, words: Iterable[str]) -> Engine:
        """Return the engine that scores `words`. `self.engine` has only the shipped values."""
        return self.site_adaptation.get_engine(tuple(sorted(words))).engine

    def get_operating_point(self) -> OperatingPoint:
        with self.store.read() as connection:
            offset = site_state.get_threshold_offset(connection, self.engine.version)
        return OperatingPoint(self.store.settings.false_accept_rate, offset)

    def load_candidates(
        self, enrolled: Sequence[Speaker], should_use_cache: bool = True
    ) -> dict[Speaker, Candidate]:
        """Skip corrupt voiceprints, so that other speakers on a shared phone can still pass."""
        by_speaker = {}
        for speaker in enrolled:
            try:
                with self.store.read() as connection:
                    detector = utterance_storage.load_detector(self.store, connection, speaker.ref)
                voiceprint = (
                    self.load_voiceprints([speaker])[0]
                    if should_use_cache
                    else self._rebuild_voiceprint(speaker)
                )
            except IntegrityError:
                log.error("damaged_value", table="recordings", speaker_ref=speaker.ref)
            else:
                by_speaker[speaker] = Candidate(voiceprint, detector)
        if enrolled and not by_speaker:
            raise IntegrityError("the claimed speaker's recordings fail their integrity check")
        return by_speaker

    def load_voiceprints(self, enrolled: Sequence[Speaker]) -> list[Voiceprint]:
        cached = self.store.cache.get_values([self._get_cache_key(speaker) for speaker in enrolled])
        by_speaker = {
            s: self._unpack_model(data) for s, data in zip(enrolled, cached, strict=True) if data
        }
        missing = [speaker for speaker in enrolled if speaker not in by_speaker]
        for speaker, voiceprint in zip(
            missing, map_parallel(self._rebuild_voiceprint, missing), strict=True
        ):
            self.cache_voiceprint(speaker, voiceprint)
            by_speaker[speaker] = voiceprint
        return [by_speaker[speaker] for speaker in enrolled]

    def cache_voiceprint(self, speaker: Speaker, voiceprint: Voiceprint) -> None:
        arrays = [voiceprint.example, voiceprint.phonetic_vectors, voiceprint.enrolment_model]
        if voiceprint.model is not voiceprint.enrolment_model:
            arrays.append(voiceprint.model)
        words = [word.encode() for word in voiceprint.words]
        data = pack_utterances({"words": words, "arrays": [array.tobytes() for array in arrays]})
        self.store.cache.set_value(*self._get_cache_key(speaker), data)

    def load_enrolment(self, ref: str) -> dict[str, Embeddings]:
        """Return the enrolment's embeddings by word, computing and saving them if necessary."""
        store, engine = self.store, self.engine
        with store.read() as connection:
            if stored := enrolments.read_embeddings(store, connection, ref, engine.version):
                return utterance_storage.unpack_embeddings(engine, stored)
            # Read the revision first, so that a concurrent re-enrolment prevents the save.
            speaker = speakers.fetch_speakers(connection, [ref]).get(ref)
            audio = enrolments.read_recordings(store, connection, ref)[0]
        embeddings = embed_audio(engine, audio)
        with suppress(DatabaseError):  # Saving them is only an optimisation.
            enrolments.save_embeddings_if_current(
                store,
                ref,
                speaker.revision if speaker else None,
                engine.version,
                pack_embeddings(embeddings),
            )
        return embeddings

    def iter_speaker_pages(self) -> Iterator[list[Speaker]]:
        """Yield the enrolled speakers in pages."""
        last_id = ""
        while page := speakers.list_speakers(self.store, last_id, limit=500, state=State.ENROLLED):
            yield page
            last_id = page[-1].id

    def _rebuild_voiceprint(self, speaker: Speaker) -> Voiceprint:
        with self.store.read() as connection:
            _, calls = enrolments.read_recordings(self.store, connection, speaker.ref)
        adaptations = [embed_audio(self.engine, audio) for audio in calls]
        return build_voiceprint(self.engine, self.load_enrolment(speaker.ref), adaptations)

    def _get_cache_key(self, speaker: Speaker) -> tuple[str, str]:
        # The suffix excludes models that formats 2 and 3 may have built from stale embeddings.
        return speaker.ref, f"{speaker.revision}:{self.engine.version}:4"

    def _unpack_model(self, data: bytes) -> Voiceprint:
        fields = unpack_utterances(data)
        words = tuple(word.decode() for word in fields["words"])
        phonetic_vectors, *models = (
            np.frombuffer(array, np.float32) for array in fields["arrays"][1:]
        )
        example = np.frombuffer(fields["arrays"][0], self.engine.embedding_dtype)
        return Voiceprint(
            words, models[-1], models[0], phonetic_vectors.reshape(len(words), -1), example
        )
