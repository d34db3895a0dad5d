"""Recognising, in a rejected call, a phone or voice that was recently replaced on the claimed ID.

The result is for staff only. It does not flag the call, because a flag changes the transfer
target, which would disclose a score to a caller who has used no attempt.
"""

from collections.abc import Mapping

import numpy as np

from agent.audio.features import FloatArray
from agent.policy.claims import Speaker
from agent.recognition.engines.base import Engine
from agent.recognition.enrolment import build_voiceprint
from agent.recognition.utterance_set import UtteranceSet
from agent.recognition.verifier import Candidate
from agent.service.model_repository import ModelRepository
from agent.service.utterance_storage import embed_audio, unpack_embeddings
from agent.store import previous_values
from agent.store.previous_values import PreviousPhones, PreviousVoice

MAX_VOICES = 3  # per speaker. The oldest are compared, so that later enrolments cannot evict them.


class TakeoverDetector:
    def __init__(
        self, repository: ModelRepository, candidates: Mapping[Speaker, Candidate]
    ) -> None:
        """Load the previous values now, so that they add no latency to the decision."""
        store = repository.store
        self._current_models = [c.voiceprint.enrolment_model for c in candidates.values()]
        self._previous_models: list[FloatArray] = []
        self._previous_phones: set[str] = set()
        for speaker in candidates:
            with store.read() as connection:
                values = previous_values.read_values(store, connection, speaker.ref)
            numbers = {n for v in values if isinstance(v, PreviousPhones) for n in v.phones}
            self._previous_phones |= numbers - {*speaker.phones}
            voices = [v for v in values if isinstance(v, PreviousVoice)]
            self._previous_models += [
                _build_model(repository.engine, voice)
                for voice in voices[-MAX_VOICES:]
                if tuple(sorted(voice.audio)) == store.settings.words
            ]

    def find_matches(
        self, utterances: UtteranceSet, phone_number: str | None, threshold: float
    ) -> tuple[str, ...]:
        """Return "phone" and "voice", for each that matches a previous value and no current one."""
        matches = []
        if phone_number in self._previous_phones:
            matches.append("phone")
        if self._previous_models and utterances.rounds:
            previous_score, current_score = (
                utterances.engine.score_models(np.stack(models), utterances.probe).max()
                for models in (self._previous_models, self._current_models)
            )
            if previous_score >= threshold > current_score:
                matches.append("voice")
        return (*matches,)


def _build_model(engine: Engine, voice: PreviousVoice) -> FloatArray:
    if voice.embeddings and voice.engine == engine.version:
        embeddings = unpack_embeddings(engine, voice.embeddings)
    else:
        embeddings = embed_audio(engine, voice.audio)
    return build_voiceprint(engine, embeddings).enrolment_model
