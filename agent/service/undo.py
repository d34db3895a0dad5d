"""Reverting a speaker to the voiceprint and phones from before the last change."""

import secrets
from dataclasses import dataclass
from typing import Any

from agent.errors import InputError
from agent.formatting import format_iso
from agent.policy.approvals import Action
from agent.policy.claims import Speaker
from agent.service import webhooks
from agent.service.proposals import Gate, propose_speaker_change
from agent.service.provisioning import format_phones
from agent.store import attempts, audit, call_audio, calls, enrolments, previous_values, speakers
from agent.store.database import Connection, acquire_locks
from agent.store.previous_values import PreviousPhones, PreviousVoice
from agent.store.store import Store


@dataclass(frozen=True)
class RestorePoint:
    """The values from before the last change. None means that the change did not replace one."""

    voice: PreviousVoice | None
    phones: PreviousPhones | None
    changed_at: float
    has_earlier: bool  # A second revert would undo an earlier change.

    def describe_values(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        if self.phones:
            values |= {"phones": self.phones.phones, "any_phone": self.phones.any_phone}
        if self.voice:
            values["enrolled_at"] = format_iso(self.voice.columns["enrolled_at"])
        return values


@dataclass(frozen=True)
class RevertResult:
    restored: RestorePoint
    marked_call_id: str | None  # The watchlist entry of the removed voice.
    accepted_call_ids: list[str]  # The calls that were accepted since the change.


def find_restore_point(store: Store, connection: Connection, ref: str) -> RestorePoint | None:
    """A new voice and new phones are one change, unless a call was accepted between them."""
    if not (values := previous_values.read_values(store, connection, ref)):
        return None
    latest, *earlier = values
    selected = [latest]
    if (
        earlier
        and type(earlier[0]) is not type(latest)
        and not calls.list_accepted_ids(connection, ref, earlier[0].replaced_at, latest.replaced_at)
    ):
        selected.append(earlier[0])
    return RestorePoint(
        next((value for value in selected if isinstance(value, PreviousVoice)), None),
        next((value for value in selected if isinstance(value, PreviousPhones)), None),
        selected[-1].replaced_at,
        len(values) > len(selected),
    )


def revert_speaker(
    store: Store,
    actor: str,
    speaker_id: str,
    should_mark_voice: bool = False,
    gate: Gate | None = None,
) -> RevertResult:
    """Undo the last change. With `should_mark_voice`, the removed voice joins the watchlist.

    The removed values are not kept, so a second revert goes further back.
    """
    with store.write() as connection:
        acquire_locks(connection, store.get_ref(speaker_id), "watchlist")
        speaker = speakers.find_speaker(store, connection, speaker_id)
        ref = speaker.ref
        if not (point := find_restore_point(store, connection, ref)):
            raise InputError(f"{speaker_id} has no change in the last 30 days", "nothing_to_revert")
        if should_mark_voice and not (point.voice and speaker.revision):
            raise InputError("the last change replaced no voice, so none can be marked")
        if gate:
            new = point.describe_values() | {"mark_voice": should_mark_voice}
            gate(
                connection,
                propose_speaker_change(
                    Action.REVERT, speaker_id, speaker, new, mark_voice=should_mark_voice
                ),
            )
        marked_id = (
            _mark_enrolment(store, connection, actor, speaker) if should_mark_voice else None
        )
        details = []
        if point.phones:
            _restore_phones(store, connection, speaker, point.phones)
            restored = speakers.find_speaker(store, connection, speaker_id)
            details.append(f"{format_phones(restored)}; was {format_phones(speaker)}")
        if point.voice:
            _restore_voice(store, connection, ref, point.voice)
            details.append("voice")
        speakers.cancel_code(connection, ref)
        calls.revoke_accept_tokens(store, connection, ref)
        audit.record_action(store, connection, actor, "revert", [ref], "; ".join(details))
        webhooks.queue_event(
            store,
            connection,
            webhooks.EventType.REVERTED,
            ref,
            actor=actor,
            voice_restored=point.voice is not None,
        )
        accepted_ids = calls.list_accepted_ids(connection, ref, point.changed_at)
    enrolments.purge_residual_data(store, ref)
    return RevertResult(point, marked_id, accepted_ids)


def _restore_phones(
    store: Store, connection: Connection, speaker: Speaker, previous: PreviousPhones
) -> None:
    """MAX_PHONE_SPEAKERS is not checked, or an intruder could block this by filling the phone."""
    registration = speakers.Registration(
        speaker.ref,
        speaker.id,
        speaker.state,
        previous.any_phone,
        speaker.created_at,
        store.clock(),
        (*previous.phones,),
    )
    speakers.register_speakers(connection, [registration], [speaker.ref])
    webhooks.queue_phone_change(store, connection, speaker, previous.any_phone)
    previous_values.delete_value(connection, previous.id)


def _restore_voice(store: Store, connection: Connection, ref: str, previous: PreviousVoice) -> None:
    consent_by = previous.columns["consent_by"]
    enrolments.save_enrolment(
        store, connection, ref, previous.audio, previous.fingerprints, consent_by
    )
    speakers.update_speaker(connection, ref, **previous.columns)
    if previous.embeddings:
        enrolments.save_embeddings(store, connection, ref, previous.engine, previous.embeddings)
    if previous.suspension_reason is not None:
        enrolments.suspend_voiceprint(store, connection, ref, previous.suspension_reason)
    attempts.clear_lockouts(connection, [ref])  # The customer failed against the removed voice.
    previous_values.delete_value(connection, previous.id)


def _mark_enrolment(store: Store, connection: Connection, actor: str, speaker: Speaker) -> str:
    """Add the current enrolment to the watchlist, and return the entry's ID."""
    ref = speaker.ref
    call_id = audit.find_enrolment_call(connection, ref, speaker.enrolled_at or 0)
    if not call_id or call_audio.find_audio(connection, call_id):
        call_id = secrets.token_hex(8)
    audio = enrolments.read_recordings(store, connection, ref)[0]
    call_audio.save_audio(store, connection, call_id, ref, call_audio.FRAUD, audio)
    call_audio.add_watchlist_entry(store, connection, call_id, call_id, actor, is_replay=False)
    audit.record_action(store, connection, actor, "mark_fraud", [ref], call_id)
    return call_id
