"""Supervised model adaptation: a manager confirms that a call was falsely rejected."""

from dataclasses import replace

from agent.errors import InputError
from agent.policy.approvals import Action
from agent.policy.claims import Speaker
from agent.policy.decision import Reason
from agent.policy.finalisation import check_confirmable
from agent.recognition.synthetic_detection import check_synthetic
from agent.recognition.verifier import Candidate, compare_candidate
from agent.records import CallRecord
from agent.service import utterance_storage
from agent.service.model_repository import ModelRepository
from agent.service.proposals import Gate, propose_speaker_change
from agent.service.utterance_storage import decode_audio
from agent.store import attempts, audit, call_audio, calls, enrolments, speakers
from agent.store.database import Connection, acquire_locks

_ERROR_MESSAGES = {
    Reason.REPLAY: "its words are a recording",
    Reason.WRONG_WORD: "its words are not the ones asked for",
    Reason.VOICE_MISMATCH: "its voice is nowhere near this speaker's: re-enrol them instead",
}


def confirm_call(
    repository: ModelRepository,
    actor: str,
    speaker_id: str,
    call_name: str,
    gate: Gate | None = None,
) -> None:
    """Undo the failed attempt, and adapt the model with the call's audio until a rollback."""
    store = repository.store
    with store.read() as connection:
        call, speaker = (
            calls.find_call(connection, call_name),
            speakers.find_speaker(store, connection, speaker_id),
        )
        _raise_if_error(call, _find_error(connection, call, speaker))
        audio = call_audio.read_audio(store, connection, call.id) or {}
        detector = utterance_storage.load_detector(
            store, connection, speaker.ref, excluded_call=call.id
        )
    utterances, (voiceprint,) = (
        decode_audio(repository.get_adapted_engine(audio), audio),
        repository.load_voiceprints([speaker]),
    )
    candidate = Candidate(replace(voiceprint, model=voiceprint.enrolment_model), detector)
    threshold = repository.get_operating_point().compute_threshold()
    spoof_check = check_synthetic(utterances) if store.settings.synthetic_check else None
    if reason := check_confirmable(
        compare_candidate(utterances, candidate, spoof_check), threshold
    ):
        _raise_if_error(call, _ERROR_MESSAGES.get(reason, f"it fails a check ({reason})"))

    with store.write() as connection:
        acquire_locks(connection, speaker.ref, *attempts.list_subjects(connection, call.id))
        speaker = speakers.find_speaker(store, connection, speaker_id)
        _raise_if_error(call, _find_error(connection, call, speaker))
        if gate:
            new = {"call_id": call.id}
            gate(
                connection, propose_speaker_change(Action.CONFIRM, speaker_id, speaker, new, **new)
            )
        call_audio.set_audio_kind(store, connection, call.id, call_audio.CONFIRMED)
        enrolments.add_adaptation(
            store, connection, speaker.ref, audio, enrolments.CONFIRMED, call.id
        )
        fingerprints = utterance_storage.pack_fingerprints(utterances)
        enrolments.save_fingerprints(
            store, connection, speaker.ref, enrolments.CONFIRMED_CALL, fingerprints
        )
        attempts.undo_failure(connection, call.id)
        calls.save_call(
            connection, replace(call, details=replace(call.details, confirmed_by=actor))
        )
        audit.record_action(store, connection, actor, "confirm", [speaker.ref], call.id)
    store.cache.invalidate_refs(speaker.ref)


def _find_error(connection: Connection, call: CallRecord, speaker: Speaker) -> str | None:
    stored_audio = call_audio.find_audio(connection, call.id)
    if call.reason is Reason.REPLAY:
        return _ERROR_MESSAGES[Reason.REPLAY]
    if call.reason not in (Reason.VOICE_MISMATCH, Reason.ABANDONED) or call.score is None:
        return "only a call whose voice did not match can be"
    if not call.ended_at:
        return "the caller is still on the line"
    if not stored_audio or stored_audio.kind == call_audio.CONFIRMED:
        return "its voice is not kept, or it has been confirmed already"
    if stored_audio.kind == call_audio.FRAUD or call.flagged:
        return "its voice is on the watchlist, or is flagged"
    if stored_audio.ref != speaker.ref:
        return f"it did not claim to be {speaker.id}"
    if not speaker.voice_changed_at or call.started_at < speaker.voice_changed_at:
        return f"{speaker.id} has enrolled again since"
    return None


def _raise_if_error(call: CallRecord, message: str | None) -> None:
    if message:
        raise InputError(f"call {call.id} cannot be confirmed: {message}", "cannot_confirm")
