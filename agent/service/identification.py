"""Speaker identification from recordings. It runs no spoofing checks, so it is no proof."""

from collections.abc import Mapping, Sequence

import numpy as np

from agent.audio.features import FloatArray
from agent.errors import InputError
from agent.progress import ProgressCallback, ignore_progress
from agent.recognition.identification import Gallery, Match
from agent.recognition.utterance_set import RecordedCaller
from agent.service.model_repository import ModelRepository
from agent.store import audit


def load_gallery(
    repository: ModelRepository,
    words: tuple[str, ...],
    on_progress: ProgressCallback = ignore_progress,
) -> Gallery:
    """Load the models of all speakers enrolled with `words`."""
    ids, models = [], []
    for page in repository.iter_speaker_pages():
        for speaker, voiceprint in zip(page, repository.load_voiceprints(page), strict=True):
            if voiceprint.words == words:
                ids.append(speaker.id)
                models.append(voiceprint.model)
        on_progress(len(page))
    return Gallery(ids, np.array(models, np.float32))


def identify_recordings(
    repository: ModelRepository,
    actor: str,
    gallery: Gallery,
    recordings: Mapping[str, Sequence[FloatArray]],
    match_count: int,
) -> tuple[list[Match], float]:
    """Return the best matches and the open-set identification threshold."""
    engine = repository.get_adapted_engine(recordings)
    caller = RecordedCaller(engine, recordings)
    if not caller.capture_round():
        raise InputError(f"a word has no usable utterance ({caller.last_error})")
    caller.capture_round()
    audit.record_access(repository.store, actor, "identify")
    threshold = repository.get_operating_point().compute_threshold(max(1, len(gallery.ids)))
    return gallery.find_top_matches(engine, caller.utterances.probe, match_count), threshold
