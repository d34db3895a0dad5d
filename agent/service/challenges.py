"""Verification over HTTP. Each challenge is one round of a call, and any host can continue it.

The call starts when the first challenge is answered. If it needs another round, its utterances are
stored with the next challenge, and its attempt stays reserved until that is answered or expires.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace

from agent.dialogue.input_collection import MAX_ATTEMPTS
from agent.errors import NotFound
from agent.policy.decision import NextAction, Reason
from agent.service import uploads
from agent.service.call_records import CallRecordWriter
from agent.service.call_session import CallSession
from agent.service.challenge_state import ChallengeState
from agent.service.model_repository import ModelRepository
from agent.service.uploads import CapturedAudio, UploadResult
from agent.store import calls, challenges
from agent.store.database import Connection
from agent.store.store import Store

CHALLENGE_TTL_S = 120
_NOT_FOUND_MESSAGE = f"this challenge is unknown, answered already, or over {CHALLENGE_TTL_S} s old"


@dataclass(frozen=True)
class Challenge:
    challenge: str
    words: list[str]
    expires_at: float


def create_challenge(
    store: Store, actor: str, speaker_id: str, phone_number: str | None
) -> Challenge:
    """Return a challenge that only `actor` can answer. It does not read the speaker."""
    with store.write() as connection:
        return _insert_challenge(store, connection, ChallengeState(actor, speaker_id, phone_number))


def check_challenge(store: Store, actor: str, token: str) -> None:
    """Raise NotFound unless the challenge can be answered, so that no upload is read in vain."""
    with store.read() as connection:
        _get_open_digest(store, connection, actor, token)


def answer_challenge(
    repository: ModelRepository, actor: str, token: str, audio: CapturedAudio
) -> tuple[UploadResult, Challenge | None]:
    """Return the result, and the next challenge if the call has no decision yet."""
    store, next_challenge = repository.store, None
    with store.write() as connection:
        digest = _get_open_digest(store, connection, actor, token)
        data = challenges.pop_challenge(store, connection, digest)
    if data is None:
        raise NotFound(_NOT_FOUND_MESSAGE)
    state = ChallengeState.from_bytes(data)
    session, writer = _open_session(repository, state)
    with uploads.finalise_call(session, writer):
        if next_state := _run_round(session, state, audio):
            with store.write() as connection:
                calls.save_call(connection, writer.record)
                next_state = replace(next_state, call_id=writer.record.id)
                next_challenge = _insert_challenge(store, connection, next_state)
    # If the transaction failed to commit, the call has ended and `next_challenge` is not stored.
    return uploads.build_result(
        writer, audio.errors
    ), None if writer.call_result else next_challenge


def expire_challenges(store: Store, get_repository: Callable[[], ModelRepository]) -> None:
    """Erase expired challenges, and decide their calls as if the caller had hung up."""
    cutoff = store.clock() - CHALLENGE_TTL_S
    with store.write() as connection:
        challenges.delete_expired_without_call(connection, cutoff)
        digests = challenges.list_expired_with_call(connection, cutoff)
    for digest in digests:
        repository = get_repository()
        with store.write() as connection:
            data = challenges.pop_challenge(store, connection, digest)
        if data is None:
            continue
        state = ChallengeState.from_bytes(data)
        session, writer = _open_session(repository, state)
        with uploads.finalise_call(session, writer):
            session.begin_verification(state.speaker_id, state.snapshot)
            session.abort_call(Reason.ABANDONED)


def _compute_digest(store: Store, actor: str, token: str) -> str:
    return store.compute_digest("challenge", f"{actor} {token}")


def _get_open_digest(store: Store, connection: Connection, actor: str, token: str) -> str:
    digest = _compute_digest(store, actor, token)
    if not challenges.is_open(connection, digest, store.clock() - CHALLENGE_TTL_S):
        raise NotFound(_NOT_FOUND_MESSAGE)
    return digest


def _insert_challenge(store: Store, connection: Connection, state: ChallengeState) -> Challenge:
    token, words = secrets.token_hex(16), store.settings.words
    expires_at = store.clock() + CHALLENGE_TTL_S
    digest, ref = _compute_digest(store, state.actor, token), store.get_ref(state.speaker_id)
    challenges.insert_challenge(store, connection, digest, ref, state.call_id, state.to_bytes())
    return Challenge(token, secrets.SystemRandom().sample(words, len(words)), expires_at)


def _open_session(
    repository: ModelRepository, state: ChallengeState
) -> tuple[CallSession, CallRecordWriter]:
    store, source = repository.store, uploads.build_source(state.actor, state.phone_number)
    if state.call_id:
        with store.read() as connection:
            writer = CallRecordWriter(store, calls.find_call(connection, state.call_id))
    else:
        writer = uploads.start_call(store, source)
    return CallSession(repository, writer, source), writer


def _run_round(
    session: CallSession, state: ChallengeState, audio: CapturedAudio
) -> ChallengeState | None:
    """Return the state for the next challenge, or None if the call has been decided."""
    uploads.log_capture_errors(session, audio)
    # Ending the call after a scored round is a rejection, so unusable audio gets a retry.
    if audio.errors and state.snapshot and state.unusable_count + 1 < MAX_ATTEMPTS:
        return replace(state, unusable_count=state.unusable_count + 1)
    session.begin_verification(state.speaker_id, state.snapshot)
    uploads.submit_utterances(session, audio)
    if audio.errors:
        session.abort_call(audio.errors[0].fault)
    elif session.score_rounds() is NextAction.ANOTHER_ROUND:
        return replace(state, snapshot=session.create_snapshot())
    return None
