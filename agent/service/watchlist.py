"""Adding and removing fraud calls, and screening calls and enrolments against the watchlist."""

import math
from dataclasses import dataclass, replace

from agent.errors import InputError, NotFound
from agent.policy.approvals import Action
from agent.policy.claims import Speaker
from agent.policy.decision import Outcome, Reason
from agent.policy.scoring import OperatingPoint, is_watchlist_match
from agent.recognition.site_adaptation import stack_rounds
from agent.recognition.utterance_set import UtteranceSet
from agent.records import CallRecord, WatchlistEntry
from agent.redaction import mask_number
from agent.service import webhooks
from agent.service.model_repository import ModelRepository
from agent.service.proposals import Gate, propose_entry_change
from agent.service.utterance_storage import decode_audio
from agent.store import audit, call_audio, calls, enrolments, speakers
from agent.store.database import Connection, acquire_locks
from agent.store.store import Store

_UNLISTED = {"voice_listed": False}


def list_entries(store: Store, offset: int = 0, limit: int | None = None) -> list[WatchlistEntry]:
    """Return the entries, newest first. IDs are masked, so the read is not audited."""
    with store.read() as connection:
        entries = call_audio.list_watchlist_entries(connection, offset, limit)
    return [replace(m, claimed_id=m.claimed_id and mask_number(m.claimed_id)) for m in entries]


@dataclass(frozen=True)
class MarkResult:
    is_voice_listed: bool
    suspended_id: str | None  # the speaker whose voiceprint matches the call


def mark_call(
    repository: ModelRepository,
    actor: str,
    call_name: str,
    same_as: str | None = None,
    is_recording: bool | None = None,
    gate: Gate | None = None,
) -> MarkResult:
    """Mark a call as fraud, and undo the model adaptation that it caused.

    An impostor's voice is listed, and suspends the claimed voiceprint if it matches that. A
    recording of the customer does neither. `is_recording` defaults to whether the call was
    rejected as a replay. `same_as` names a marked call in the same voice, to share its model.
    """
    store = repository.store
    with store.read() as connection:
        # An entry can outlive its call record.
        existing = call_audio.find_watchlist_entry(connection, call_name)
        call = None if existing else calls.find_call(connection, call_name)
        call_id = call.id if call else call_name
        existing = existing or call_audio.find_watchlist_entry(connection, call_id)
        stored_audio = call_audio.find_audio(connection, call_id)
    if existing and is_recording in (None, existing.is_replay):
        return MarkResult(not existing.is_replay, None)
    if is_recording is None:
        is_recording = bool(call and call.reason is Reason.REPLAY)
    ref = stored_audio.ref if stored_audio else (call and call.ref) or ""
    matched = None if is_recording else _find_matching_speaker(repository, ref, call_id, call)

    with store.write() as connection:
        acquire_locks(connection, ref, "watchlist")
        peer = call_audio.find_watchlist_entry(connection, same_as) if same_as else None
        if same_as and not peer:
            raise InputError(f"call {same_as!r} is not on the watchlist")
        existing = call_audio.find_watchlist_entry(connection, call_id)
        if gate and is_recording and existing and not existing.is_replay:
            gate(
                connection,
                propose_entry_change(Action.MARK_RECORDING, existing, _UNLISTED, call_id=call_id),
            )
        elif gate and peer and not is_recording and not _has_matched(connection, call, peer):
            arguments = {"call_id": call_id, "same_as": peer.call_id}
            gate(
                connection,
                propose_entry_change(Action.MERGE_VOICE, peer, {"call_id": call_id}, **arguments),
            )
        adaptation = enrolments.revert_adaptation(store, connection, ref, call_id)
        if call_audio.find_audio(connection, call_id):
            call_audio.set_audio_kind(store, connection, call_id, call_audio.FRAUD)
        elif adaptation:
            call_audio.save_audio(store, connection, call_id, ref, call_audio.FRAUD, adaptation)
        elif not matched:
            raise NotFound(
                f"no voice is kept for call {call_id!r}: only a judged call for an enrolled ID "
                f"has one, for {store.settings.keep_takes_days} days"
            )
        if has_audio := call_audio.find_audio(connection, call_id) is not None:
            if existing:
                call_audio.delete_model(connection, existing.voice)
            voice = peer.voice if peer else call_id
            call_audio.add_watchlist_entry(store, connection, call_id, voice, actor, is_recording)
        audit.record_action(store, connection, actor, "mark_fraud", [ref], call_id)
        current = speakers.fetch_speakers(connection, [ref]).get(ref)
        is_suspended = bool(matched and current and current.enrolled_at == matched.enrolled_at)
        if is_suspended:
            suspend_listed_voiceprint(store, connection, actor, ref, call_id)
    store.cache.invalidate_refs(ref)
    suspended_id = matched.id if matched and is_suspended else None
    return MarkResult(has_audio and not is_recording, suspended_id)


def _has_matched(connection: Connection, call: CallRecord | None, entry: WatchlistEntry) -> bool:
    """Return whether screening matched `call` to the voice of `entry`."""
    matched_id = call and call.details.watchlist
    matched = call_audio.find_watchlist_entry(connection, matched_id) if matched_id else None
    return matched is not None and matched.voice == entry.voice


def _find_matching_speaker(
    repository: ModelRepository, ref: str, call_id: str, call: CallRecord | None
) -> Speaker | None:
    """Return the speaker `ref` if the call's voice passes against their current enrolment."""
    store = repository.store
    with store.read() as connection:
        speaker = speakers.fetch_speakers(connection, [ref]).get(ref)
        audio = call_audio.read_audio(store, connection, call_id)
    if not speaker or speaker.voice_changed_at is None:
        return None
    if call and call.outcome is Outcome.ACCEPT and call.started_at >= speaker.voice_changed_at:
        return speaker
    (voiceprint,) = repository.load_voiceprints([speaker])
    if not audio or tuple(sorted(audio)) != voiceprint.words:
        return None
    engine = repository.get_adapted_engine(audio)
    probe = decode_audio(engine, audio).probe
    score = engine.score_models(voiceprint.enrolment_model[None], probe).item()
    return speaker if score >= repository.get_operating_point().compute_threshold() else None


def suspend_listed_voiceprint(
    store: Store, connection: Connection, actor: str, ref: str, marked_call_id: str
) -> None:
    reason = f"matches the fraud call {marked_call_id}"
    enrolments.suspend_voiceprint(store, connection, ref, reason)
    audit.record_action(store, connection, actor, "suspend", [ref], reason)
    webhooks.queue_suspension(store, connection, actor, ref, reason)


def unmark_call(store: Store, actor: str, call_id: str, gate: Gate | None = None) -> None:
    """Remove a call from the watchlist, and erase its audio."""
    with store.write() as connection:
        call_audio.lock_watchlist(connection)
        if not (entry := call_audio.find_watchlist_entry(connection, call_id)):
            raise NotFound(f"call {call_id!r} is not on the watchlist")
        if gate:
            gate(
                connection,
                propose_entry_change(Action.UNMARK_FRAUD, entry, _UNLISTED, call_id=call_id),
            )
        call_audio.delete_audio(connection, call_id)
        call_audio.delete_model(connection, entry.voice)
        audit.record_action(store, connection, actor, "unmark_fraud", detail=call_id)
    store.database.truncate_wal()


@dataclass(frozen=True)
class WatchlistMatch:
    call_id: str  # of the marked call
    score: float
    is_enrolment_listed: bool = False  # The claimed speaker's enrolment is the listed voice too.


def screen_utterances(
    repository: ModelRepository,
    utterances: UtteranceSet,
    point: OperatingPoint,
    speaker: Speaker | None = None,
    speaker_score: float | None = None,
) -> WatchlistMatch | None:
    """Return the listed voice that `utterances` match, if any.

    A higher `speaker_score` against the claimed `speaker` overrules a match, unless that speaker's
    enrolment is itself the listed voice and staff have not reviewed it since it was listed.
    """
    watchlist = repository.watchlist.get_current_list()
    if not (nearest := watchlist.find_nearest(utterances)):
        return None
    call_id, score, voice_count = nearest.speaker, nearest.score, len(watchlist)
    if speaker and is_watchlist_match(score, -math.inf, voice_count, point.threshold_offset):
        with repository.store.read() as connection:
            entry = call_audio.find_watchlist_entry(connection, call_id)
        if entry and entry.marked_at > (speaker.reviewed_at or 0):
            enrolment = stack_rounds(repository.load_enrolment(speaker.ref))
            model = watchlist.get_model(call_id)
            enrolment_score = utterances.engine.score_models(model[None], enrolment)
            if is_watchlist_match(
                enrolment_score.item(), None, voice_count, point.threshold_offset
            ):
                return WatchlistMatch(call_id, score, is_enrolment_listed=True)
    if is_watchlist_match(score, speaker_score, voice_count, point.threshold_offset):
        return WatchlistMatch(call_id, score)
    return None
