"""Speaker administration. Every read and change is audited under `actor`."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from agent.errors import InputError, NotFound
from agent.identifiers import parse_id_prefix, parse_phone_number
from agent.policy.approvals import Action
from agent.policy.claims import Speaker, State
from agent.policy.lockout import LockoutStatus
from agent.service import provisioning, undo, webhooks
from agent.service.claims import CallSource
from agent.service.proposals import Gate, propose_speaker_change
from agent.store import attempts, audit, call_audio, calls, enrolments, speakers, suspensions
from agent.store.database import acquire_locks
from agent.store.store import Store

MAX_REASON_LENGTH = 200


@dataclass(frozen=True)
class Profile:
    speaker: Speaker
    lockout: LockoutStatus
    phone_locked: bool
    code_expires_at: float | None
    code_guessed_out: bool
    phone_blocked: bool  # One of the speaker's numbers exceeded its hourly failure limit.
    previous: dict[str, Any] | None  # The values that `revert` would restore.

    def to_json(self) -> dict[str, Any]:
        fields = {name: v for name, v in vars(self).items() if name not in ("speaker", "lockout")}
        return dump_speaker(self.speaker) | vars(self.lockout) | fields


def dump_speaker(speaker: Speaker) -> dict[str, Any]:
    """Return all fields except `revision`, which is part of the model's cache key.

    `suspended_at` and `suspension_reason` cover both the ID's suspension and the voiceprint's.
    """
    fields = vars(speaker) | {
        "suspended_at": speaker.id_suspended_at or speaker.suspended_at,
        "suspension_reason": speaker.describe_suspension(),
    }
    del fields["revision"], fields["id_suspension_reason"]
    return fields


def list_speakers(
    store: Store, actor: str, after: str, prefix: str, limit: int, phone: str = ""
) -> list[Speaker]:
    after, prefix = parse_id_prefix(after), parse_id_prefix(prefix)
    if phone.strip():
        with store.read() as connection:
            holders = speakers.list_by_phone(connection, parse_phone_number(phone))
        results = [s for s in holders if s.id > after and s.id.startswith(prefix)][:limit]
    else:
        results = speakers.list_speakers(store, after, prefix, limit)
    audit.record_access(store, actor, "list", results[0].ref if len(results) == 1 else None)
    return results


def find_locked_refs(store: Store, page: Sequence[Speaker]) -> set[str]:
    """Return the refs of the speakers whose ID or shared phone is locked."""
    subjects = {s.ref: [s.ref, *map(store.hash_shared_phone, s.phones)] for s in page if s.revision}
    with store.read() as connection:
        locked_subjects = attempts.filter_locked(
            connection, [*chain(*subjects.values())], store.clock()
        )
    return {ref for ref, keys in subjects.items() if locked_subjects.intersection(keys)}


def unblock_source(store: Store, actor: str, call_id: str) -> None:
    """Reset the failure count of the call's phone number, or else of its host."""
    with store.write() as connection:
        call = calls.find_call(connection, call_id)
        attempts.clear_lockouts(connection, [call.phone_ref or store.hash_source(call.source)])
        audit.record_action(store, connection, actor, "unblock", [call.ref], call.source)


def get_speaker_id(store: Store, ref: str) -> str:
    with store.read() as connection:
        if speaker_id := speakers.get_speaker_id(connection, ref):
            return speaker_id
    raise NotFound("there is no such speaker")


def get_profile(store: Store, actor: str, speaker_id: str) -> Profile:
    with store.write() as connection:
        speaker, now = speakers.lock_speaker(store, connection, speaker_id), store.clock()
        audit.record_action(store, connection, actor, "view", [speaker.ref])
        restore_point = undo.find_restore_point(store, connection, speaker.ref)
        subjects = [store.hash_shared_phone(phone_number) for phone_number in speaker.phones]
        return Profile(
            speaker,
            attempts.get_lockout_status(connection, speaker.ref, now),
            any(
                attempts.get_lockout_status(connection, subject, now).locked for subject in subjects
            ),
            speakers.get_code_expiry(connection, speaker.ref, now),
            speakers.is_code_exhausted(connection, speaker.ref),
            any(
                CallSource("", phone_number).is_limited(store, connection)
                for phone_number in speaker.phones
            ),
            restore_point.describe_values() if restore_point else None,
        )


def unlock_speaker(store: Store, actor: str, speaker_id: str) -> None:
    """Reset the failure counts of the ID and its phones."""
    with store.write() as connection:
        speaker = speakers.lock_speaker(store, connection, speaker_id)
        subjects = [
            *map(store.hash_shared_phone, speaker.phones),
            *map(store.hash_source, speaker.phones),
        ]
        attempts.clear_lockouts(connection, [speaker.ref, *subjects])
        audit.record_action(store, connection, actor, "unlock", [speaker.ref])


def suspend_speaker(store: Store, actor: str, speaker_id: str, reason: str) -> None:
    """Reject every call that claims the ID, including one in progress. Nothing is erased."""
    reason = " ".join(reason.encode(errors="replace").decode().replace("\0", "").split())
    if not 1 <= len(reason) <= MAX_REASON_LENGTH:
        raise InputError(f"give a reason of 1 to {MAX_REASON_LENGTH} characters", "bad_reason")
    with store.write() as connection:
        speaker = speakers.lock_speaker(store, connection, speaker_id)
        suspensions.suspend_id(connection, speaker.ref, reason, store.clock())
        calls.revoke_accept_tokens(store, connection, speaker.ref)
        audit.record_action(store, connection, actor, "suspend", [speaker.ref], reason)
        webhooks.queue_suspension(store, connection, actor, speaker.ref, reason)


def resume_speaker(store: Store, actor: str, speaker_id: str, gate: Gate | None = None) -> None:
    """End the suspension of the ID and of its voiceprint, after staff have reviewed them."""
    with store.write() as connection:
        speaker = speakers.lock_speaker(store, connection, speaker_id)
        if not speaker.is_suspended:
            raise InputError(f"{speaker_id} is not suspended")
        if gate:
            gate(
                connection,
                propose_speaker_change(
                    Action.RESUME, speaker_id, speaker, {"suspension_reason": None}
                ),
            )
        if speaker.id_suspended_at is not None:
            suspensions.resume_id(connection, speaker.ref)
        if speaker.suspended_at is not None:
            enrolments.resume_voiceprint(store, connection, speaker.ref)
        audit.record_action(store, connection, actor, "resume", [speaker.ref])
        webhooks.queue_event(
            store, connection, webhooks.EventType.RESUMED, speaker.ref, actor=actor
        )


def roll_back_model(store: Store, actor: str, speaker_id: str) -> None:
    """Drop all adaptations, restoring the enrolment model."""
    with store.write() as connection:
        speaker = speakers.lock_speaker(store, connection, speaker_id)
        if not speaker.revision:
            raise InputError(f"{speaker_id} has no voice to roll back")
        enrolments.delete_adaptations(connection, speaker.ref)
        audit.record_action(store, connection, actor, "roll_back", [speaker.ref])
    enrolments.purge_residual_data(store, speaker.ref)


def opt_out_speaker(store: Store, actor: str, speaker_id: str) -> None:
    """Erase the voiceprint and phones. The ID is retained to prevent accidental invitation."""
    ref = store.get_ref(speaker_id)
    with store.write() as connection:
        acquire_locks(connection, ref)
        existing = speakers.fetch_speakers(connection, [ref]).get(ref)
        enrolments.erase_voiceprint(store, connection, ref, State.OPTED_OUT)
        created_at = existing.created_at if existing else store.clock()
        speakers.register_speakers(
            connection,
            [speakers.Registration(ref, speaker_id, State.OPTED_OUT, False, created_at, None, ())],
            [ref],
        )
        audit.record_action(store, connection, actor, "opt_out", [ref])
    enrolments.purge_residual_data(store, ref)


def delete_speaker(store: Store, actor: str, speaker_id: str) -> None:
    """Past decisions, the audit trail and any opt-out are retained, under the ref alone."""
    ref = store.get_ref(speaker_id)
    with store.write() as connection:
        # Format 1 stored the audio of calls that claimed an unknown ID.
        dropped = call_audio.delete_speaker_audio(connection, [ref])
        if not dropped or speakers.fetch_speakers(connection, [ref]):
            speaker = speakers.lock_speaker(store, connection, speaker_id)
            enrolments.erase_voiceprint(store, connection, ref, speaker.state)
            attempts.clear_lockouts(connection, [ref])
            if speaker.state is not State.OPTED_OUT:
                speakers.delete_speaker(connection, ref)
        audit.record_action(store, connection, actor, "delete", [ref])
    enrolments.purge_residual_data(store, ref)


# Keyed by URL path segment in the API and the console.
ACTIONS = {
    "unlock": unlock_speaker,
    "roll-back": roll_back_model,
    "opt-out": opt_out_speaker,
    "delete": delete_speaker,
    "withdraw-code": provisioning.withdraw_code,
}
