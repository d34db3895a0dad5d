"""Applying journalled changes to a database that is older than they are.

If the journal lacks the new value, such as a voiceprint or password, the old one is removed.
"""

from collections.abc import Iterable

import sqlalchemy as sa
from sqlalchemy import Connection

from agent.policy.claims import Speaker, State
from agent.policy.roles import Role
from agent.store import (
    accounts,
    call_audio,
    enrolments,
    journal,
    previous_values,
    schema,
    speakers,
    suspensions,
)
from agent.store.inserts import insert_missing
from agent.store.journal import Change, ChangeKind, Changes
from agent.store.store import Store

ACTOR = "restore:"  # No account name has a colon.
_KIND_ORDER = {kind.value: index for index, kind in enumerate(ChangeKind)}


def apply_changes(store: Store, connection: Connection, changes: Iterable[Change]) -> Changes:
    """Apply the `changes` that the database lacks, and return those."""
    applied = journal.read_changes(connection)
    newer = journal.select_newer(changes, applied)
    names_by_hash = {
        store.journal.hash_account_name(a.name): a.name for a in accounts.list_accounts(connection)
    }
    refs = set(connection.scalars(sa.select(schema.speakers.c.ref)))
    for change in sorted(newer.values(), key=lambda change: _KIND_ORDER[change.kind]):
        match change.kind:
            case ChangeKind.MARK:
                _apply_watchlist_change(store, connection, change)
            case ChangeKind.UNLEARNING:
                recordings = schema.recordings.c
                ref_query = sa.select(recordings.ref).where(recordings.id == change.subject)
                enrolments.revert_adaptation(
                    store, connection, connection.scalar(ref_query) or "", change.subject
                )
            case ChangeKind.REVERT:
                previous_values.delete_value(connection, change.subject)
            case ChangeKind.PILOT_ERASURE:
                call_audio.erase_pilot_audio(connection)
            case ChangeKind.ACCOUNT:
                if change.subject in names_by_hash:
                    _apply_account_change(store, connection, names_by_hash[change.subject], change)
            case ChangeKind.ID_SUSPENSION if change.value:
                suspensions.suspend_id(
                    connection, change.subject, suspensions.RESTORED_REASON, change.version
                )
            case ChangeKind.ID_SUSPENSION:
                suspensions.resume_id(connection, change.subject)
            case _ if change.subject in refs:
                enrolment = applied.get((ChangeKind.ENROLMENT, change.subject))
                speaker = speakers.fetch_speakers(connection, [change.subject]).get(change.subject)
                # A voiceprint enrolled after an incomplete restore supersedes the missed changes.
                if speaker and not (enrolment and enrolment.version > change.version):
                    _apply_speaker_change(store, connection, speaker, change)
    erasures = [change for change in newer.values() if change.kind == ChangeKind.ERASURE]
    insert_missing(
        connection, schema.erasures, [{"ref": c.subject, "at": c.version} for c in erasures]
    )
    journal.save_changes(connection, newer.values())
    return newer


def make_restrictive(change: Change) -> Change:
    """Return what is safe to apply of a change whose transaction may not have committed."""
    values = {
        ChangeKind.SUSPENSION: journal.SUSPENDED,
        ChangeKind.ID_SUSPENSION: journal.SUSPENDED,
        ChangeKind.ACCOUNT: "",
    }
    return change._replace(value=values.get(ChangeKind(change.kind), change.value))


def _apply_speaker_change(
    store: Store, connection: Connection, speaker: Speaker, change: Change
) -> None:
    ref = speaker.ref
    match change.kind:
        case ChangeKind.ERASURE if change.value:
            enrolments.erase_voiceprint(store, connection, ref, State.OPTED_OUT)
            if change.value == journal.DELETED:
                speakers.delete_speaker(connection, ref)
            else:
                speakers.set_phones(connection, ref, (), any_phone=False)
        case ChangeKind.PHONES:
            allowed_hashes = change.value.split()
            current_phones = (*speaker.phones, *[journal.ANY_PHONE] * speaker.any_phone)
            valid_phones = {
                value
                for value in current_phones
                if store.journal.hash_value(ref, value) in allowed_hashes
            }
            speakers.set_phones(
                connection,
                ref,
                valid_phones - {journal.ANY_PHONE},
                journal.ANY_PHONE in valid_phones,
            )
            speakers.update_speaker(connection, ref, phones_changed_at=change.version)
            if (
                allowed_hashes and speaker.state is State.OPTED_OUT
            ):  # Only an opt-in gives them a phone.
                speakers.update_speaker(connection, ref, state=State.INVITED)
        case ChangeKind.ENROLMENT if speaker.revision:
            enrolments.delete_recordings(connection, ref)
            speakers.update_speaker(
                connection, ref, state=State.INVITED, **dict.fromkeys(enrolments.VOICEPRINT_COLUMNS)
            )
        case ChangeKind.ROLLBACK if speaker.revision:
            enrolments.delete_adaptations(connection, ref)
        case ChangeKind.SUSPENSION if speaker.revision and not change.value:
            enrolments.resume_voiceprint(store, connection, ref)
        case ChangeKind.SUSPENSION if speaker.revision and speaker.suspended_at is None:
            enrolments.suspend_voiceprint(store, connection, ref, suspensions.RESTORED_REASON)


def _apply_watchlist_change(store: Store, connection: Connection, change: Change) -> None:
    call_id, entry = change.subject, call_audio.find_watchlist_entry(connection, change.subject)
    if entry:
        call_audio.delete_model(connection, entry.voice)
    row = connection.execute(
        schema.suspects.select().where(schema.suspects.c.id == call_id)
    ).first()
    if not change.value:
        call_audio.delete_audio(connection, call_id)
    elif row and store.try_decrypt_row(schema.suspects, row) is not None:
        call_audio.set_audio_kind(store, connection, call_id, call_audio.FRAUD)
        voice_id, actor = (entry.voice, entry.marked_by) if entry else (call_id, ACTOR)
        call_audio.add_watchlist_entry(
            store, connection, call_id, voice_id, actor, change.value == journal.REPLAY
        )


def _apply_account_change(store: Store, connection: Connection, name: str, change: Change) -> None:
    def is_current(value: str) -> bool:
        return store.journal.hash_value(change.subject, value) in change.value.split()

    row = connection.execute(schema.accounts.select().where(schema.accounts.c.name == name)).one()
    has_valid_secret = is_current(row.digest)
    if not is_current(row.kind) or (row.kind != "password" and not has_valid_secret):
        accounts.delete_account(connection, name)
        return
    role = next(role for role in Role if is_current(role))
    can_listen = next((v for v in (False, True) if is_current(*accounts.encode_listening(v))), None)
    accounts.update_account(connection, name, role=role, can_listen=can_listen)
    if not (row.totp_id and is_current(row.totp_id)):
        accounts.update_account(connection, name, totp_id=None)
        # If the TOTP secret is lost, the password alone must not be enough to log in.
        has_valid_secret = has_valid_secret and not is_current(accounts.HAS_TOTP)
    if not has_valid_secret:
        accounts.update_account(connection, name, digest=accounts.DISABLED_DIGEST)
        accounts.delete_sessions(connection, name)
