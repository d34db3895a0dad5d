"""Stored utterances: 16-bit PCM by word, replay fingerprints, and audited WAV playback."""

import io
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import soundfile as sf

from agent.audio.features import SAMPLE_RATE
from agent.audio.fingerprint import FRAME_DTYPE, compute_fingerprint, has_modulation
from agent.audio.pcm import from_pcm, to_pcm
from agent.audio.utterance import SignalQuality, Utterance
from agent.errors import NotFound
from agent.recognition.engines.base import Embeddings, Engine
from agent.recognition.replay_detection import ReplayDetector
from agent.recognition.utterance_set import EmbeddedUtterance, UtteranceSet
from agent.recognition.verifier import Candidate, select_replay_references
from agent.store import audit, enrolments, speakers
from agent.store import call_audio as audio_store
from agent.store.database import Connection
from agent.store.encryption import BytesByWord
from agent.store.store import Store

_UNKNOWN_QUALITY = SignalQuality(0, 0, 0, 0)


def encode_audio(utterances: UtteranceSet) -> BytesByWord:
    return {word: [to_pcm(clip) for clip in clips] for word, clips in utterances.samples.items()}


def decode_audio(engine: Engine, audio: BytesByWord) -> UtteranceSet:
    utterances = UtteranceSet(engine, audio)
    for word, clips in audio.items():
        for samples in map(from_pcm, clips):
            utterances.add_utterance(word, Utterance(samples, _UNKNOWN_QUALITY))
    return utterances


def pack_embeddings(embeddings: Mapping[str, Embeddings]) -> BytesByWord:
    return {word: [records.tobytes()] for word, records in embeddings.items()}


def unpack_embeddings(engine: Engine, packed: BytesByWord) -> dict[str, Embeddings]:
    return {word: np.frombuffer(data, engine.embedding_dtype) for word, (data,) in packed.items()}


def embed_audio(engine: Engine, audio: BytesByWord) -> dict[str, Embeddings]:
    return decode_audio(engine, audio).embeddings


def pack_fingerprints(utterances: Iterable[EmbeddedUtterance]) -> BytesByWord:
    by_word = defaultdict(list)
    for embedded in utterances:
        by_word[embedded.word].append(embedded.utterance.fingerprint.tobytes())
    return by_word


def load_detector(
    store: Store, connection: Connection, ref: str, excluded_call: str = ""
) -> ReplayDetector:
    stored = enrolments.read_fingerprints(store, connection, ref, excluded_call)
    verified, accepted, others = (
        {
            word: [np.frombuffer(p, FRAME_DTYPE) for p in fingerprints]
            for word, fingerprints in by_word.items()
        }
        for by_word in (stored.enrolment, stored.accepted, stored.others)
    )
    # Recompute from the recordings if the row is corrupt or in format 1.
    if not any(has_modulation(fingerprints[0]).any() for fingerprints in verified.values()):
        for word, clips in enrolments.read_recordings(store, connection, ref)[0].items():
            verified[word] = [compute_fingerprint(from_pcm(clip)) for clip in clips]
    for word, fingerprints in accepted.items():
        verified.setdefault(word, []).extend(fingerprints)
    return ReplayDetector(verified, others)


def save_accepted(store: Store, connection: Connection, ref: str, utterances: UtteranceSet) -> None:
    enrolments.save_fingerprints(
        store, connection, ref, enrolments.ACCEPTED_CALL, pack_fingerprints(utterances)
    )


def save_unaccepted(
    store: Store,
    connection: Connection,
    utterances: UtteranceSet,
    candidates: Mapping[str, Candidate],
    threshold: float,
    failed_call: str | None = None,
) -> None:
    """`candidates` is keyed by ref. `failed_call` is the call ID if it used an attempt."""
    kind = enrolments.FAILED_CALL if failed_call else enrolments.UNCOUNTED_CALL
    for ref, selected in select_replay_references(
        utterances, candidates, threshold, bool(failed_call)
    ).items():
        enrolments.save_fingerprints(
            store, connection, ref, kind, pack_fingerprints(selected), failed_call or ""
        )


_GAP_SAMPLES = SAMPLE_RATE // 4


def get_call_wav(store: Store, actor: str, call_id: str) -> bytes:
    with store.write() as connection:
        entry = audio_store.find_audio(connection, call_id)
        if not (entry and (clips := audio_store.read_audio(store, connection, call_id))):
            raise NotFound(f"no voice is kept for call {call_id!r}")
        audit.record_action(store, connection, actor, "listen_to_call", [entry.ref], call_id)
    return _encode_wav(clips)


def get_enrolment_wav(store: Store, actor: str, speaker_id: str) -> bytes:
    """Return only one round, which suffices for comparison and limits exposure."""
    with store.write() as connection:
        speaker = speakers.lock_speaker(store, connection, speaker_id)
        if not speaker.revision:
            raise NotFound(f"{speaker_id} has no voice")
        enrolment = enrolments.read_recordings(store, connection, speaker.ref)[0]
        audit.record_action(store, connection, actor, "listen_to_enrolment", [speaker.ref])
    return _encode_wav({word: clips[:1] for word, clips in enrolment.items()})


def _encode_wav(audio: BytesByWord) -> bytes:
    """Concatenate by round, with words sorted, so that two recordings are comparable."""
    rounds = zip(*(audio[word] for word in sorted(audio)), strict=False)
    samples = [np.pad(from_pcm(clip), (0, _GAP_SAMPLES)) for words in rounds for clip in words]
    file = io.BytesIO()
    sf.write(file, np.concatenate(samples), SAMPLE_RATE, "PCM_16", format="WAV")
    return file.getvalue()
