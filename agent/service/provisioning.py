"""Registering speakers and phones and issuing enrolment codes, singly or in batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from agent.errors import InputError, NotFound, OptionRequired
from agent.identifiers import (
    check_id_format,
    parse_id,
    parse_phone_number,
)
from agent.policy.approvals import Action
from agent.policy.claims import Speaker, State
from agent.redaction import mask_number
from agent.service import webhooks
from agent.service.proposals import Gate, propose_speaker_change
from agent.store import approvals, audit, previous_values, speakers
from agent.store.database import Connection, acquire_locks
from agent.store.store import DAY_S, Store

MAX_PHONE_SPEAKERS = 5
MAX_PHONES = 10


@dataclass(frozen=True)
class Invitation:
    """If `phones` and `any_phone` are both unset, an existing speaker's phones are unchanged."""

    speaker_id: str
    phones: tuple[str, ...] = ()
    any_phone: bool = False

    @classmethod
    def from_input(cls, speaker_id: str, phone_numbers: Sequence[str], any_phone: bool) -> Self:
        return cls(
            parse_id(speaker_id),
            tuple(sorted({*map(parse_phone_number, phone_numbers)})),
            any_phone,
        )

    def dump_phones(self) -> dict[str, Any]:
        """Return the new phones for a proposal, or nothing if they are unchanged."""
        is_set = self.phones or self.any_phone
        return {"phones": [*self.phones], "any_phone": self.any_phone} if is_set else {}


def register_speakers(
    store: Store,
    connection: Connection,
    refs: Sequence[str],
    invitations: Sequence[Invitation],
    replace: bool,
    opt_in: bool = False,
) -> list[str | InputError]:
    """Create or update speakers and their phones. Return a ref or an error for each."""
    phone_numbers = [number for invitation in invitations for number in invitation.phones]
    acquire_locks(connection, *refs, *phone_numbers)
    existing, holders = (
        speakers.fetch_speakers(connection, refs),
        speakers.get_refs_by_phone(connection, phone_numbers),
    )
    new_ids = {r: i.speaker_id for r, i in zip(refs, invitations, strict=True) if r not in existing}
    existing |= speakers.find_journalled_opt_outs(connection, new_ids)

    results: list[str | InputError] = []
    entries, phone_changes = [], []
    id_formats = store.settings.id_lengths, store.settings.id_patterns
    for ref, invitation in zip(refs, invitations, strict=True):
        old = existing.get(ref)
        full_phones = [
            n for n in invitation.phones if len(holders[n] - {ref}) >= MAX_PHONE_SPEAKERS
        ]
        error = None if old else check_id_format(invitation.speaker_id, *id_formats)
        if error := error or _check_invitation(invitation, old, full_phones, replace, opt_in):
            results.append(error)
            continue
        results.append(ref)
        for number in invitation.phones:
            holders[number].add(ref)
        phone_source = (
            old if old and not (invitation.phones or invitation.any_phone) else invitation
        )
        state = State.ENROLLED if old and old.revision else State.INVITED
        created_at = old.created_at if old else store.clock()
        is_same = old and (old.phones, old.any_phone) == (
            phone_source.phones,
            phone_source.any_phone,
        )
        if old and not is_same:
            phone_changes.append((old, phone_source.any_phone))
        if old and old.revision and not is_same:
            previous_values.save_phones(store, connection, old)
        entries.append(
            speakers.Registration(
                ref,
                invitation.speaker_id,
                state,
                phone_source.any_phone,
                created_at,
                old.phones_changed_at if old and is_same else store.clock(),
                phone_source.phones,
            )
        )
    speakers.register_speakers(
        connection, entries, [entry.ref for entry in entries if entry.ref in existing]
    )
    for old, any_phone in phone_changes:
        webhooks.queue_phone_change(store, connection, old, any_phone)
    return results


def _check_invitation(
    new: Invitation, old: Speaker | None, full_phones: list[str], replace: bool, opt_in: bool
) -> InputError | None:
    if new.phones and new.any_phone:
        return InputError("give phone numbers or allow any phone, not both", "phones_and_any")
    if not (new.phones or new.any_phone or (old and (old.phones or old.any_phone))):
        return OptionRequired("give the speaker's phone number, or allow any phone", "phones")
    if len(new.phones) > MAX_PHONES:
        return InputError(f"a speaker can have at most {MAX_PHONES} phones", "too_many_phones")
    if full_phones:
        return InputError(
            f"{full_phones[0]} already has {MAX_PHONE_SPEAKERS} speakers, the maximum per phone",
            "phone_full",
        )
    if old and old.state is State.OPTED_OUT and not opt_in:
        return OptionRequired(
            f"{old.id} has opted out: only opt them in again if they ask", "opt_in"
        )
    if old and old.revision and not replace:
        return OptionRequired(
            f"{old.id} already has a voice: to record a new one, replace it", "replace"
        )
    return None


def register_speaker(
    store: Store,
    connection: Connection,
    invitation: Invitation,
    replace: bool,
    opt_in: bool = False,
) -> str:
    (result,) = register_speakers(
        store, connection, [store.get_ref(invitation.speaker_id)], [invitation], replace, opt_in
    )
    if isinstance(result, InputError):
        raise result
    return result


class IssuedCode(NamedTuple):
    invitation: Invitation
    code: str


def compute_expiry(store: Store, days: int) -> float:
    if not 1 <= days <= speakers.MAX_CODE_DAYS:
        raise InputError(f"a code can last 1 to {speakers.MAX_CODE_DAYS} days")
    return store.clock() + days * DAY_S


def invite_speakers(
    store: Store, actor: str, expires_at: float, invitations: Sequence[Invitation]
) -> list[IssuedCode | InputError]:
    """Return an enrolment code or an error for each invitation."""
    refs = [store.get_ref(invitation.speaker_id) for invitation in invitations]
    codes = [speakers.generate_code(store, ref) for ref in refs]  # Before taking the write lock.
    with store.write() as connection:
        results = register_speakers(store, connection, refs, invitations, replace=False)
        valid = [
            item for item, result in zip(codes, results, strict=True) if isinstance(result, str)
        ]
        speakers.save_codes(connection, valid, False, expires_at)
        audit.record_action(
            store, connection, actor, "invite", [item.ref for item in valid], "import"
        )
    return [
        IssuedCode(invitation, item.code) if isinstance(result, str) else result
        for invitation, item, result in zip(invitations, codes, results, strict=True)
    ]


def invite_speaker(
    store: Store,
    actor: str,
    invitation: Invitation,
    replace: bool = False,
    opt_in: bool = False,
    days: int = 1,
    only_new: bool = False,
    gate: Gate | None = None,
) -> str:
    """Return the enrolment code. An existing voiceprint stays valid until it is replaced.

    With `only_new`, an ID that is already invited is refused, and keeps its phones and its code.
    """
    expires_at = compute_expiry(store, days)
    with store.write() as connection:
        acquire_locks(connection, ref := store.get_ref(invitation.speaker_id), *invitation.phones)
        old = speakers.fetch_speakers(connection, [ref]).get(ref)
        if only_new and old and old.state is State.INVITED:
            raise InputError(f"{invitation.speaker_id} is already invited", "already_invited")
        register_speaker(store, connection, invitation, replace, opt_in)
        if gate and _needs_approval(connection, ref, old):
            phones = invitation.dump_phones()
            arguments = phones | {"replace": replace, "opt_in": opt_in, "days": days}
            new = phones | {"code_days": days}
            gate(
                connection,
                propose_speaker_change(
                    Action.RE_ENROL, invitation.speaker_id, old, new, **arguments
                ),
            )
        action = "re_enrol" if replace else "invite"
        audit.record_action(
            store,
            connection,
            actor,
            "opt_in" if opt_in else action,
            [ref],
            format_phones(invitation),
        )
        speakers.save_codes(
            connection, [issued := speakers.generate_code(store, ref)], replace, expires_at
        )
        return issued.code


def _needs_approval(connection: Connection, ref: str, speaker: Speaker | None) -> bool:
    """Return whether the ID ever had a voiceprint, so that erasing one avoids no approval."""
    return bool(speaker and speaker.revision) or approvals.has_been_enrolled(connection, ref)


def is_code_valid(store: Store, ref: str, code: str) -> bool:
    with store.read() as connection:
        return speakers.is_code_valid(store, connection, ref, code)


def withdraw_code(store: Store, actor: str, speaker_id: str) -> None:
    with store.write() as connection:
        speaker = speakers.lock_speaker(store, connection, speaker_id)
        speakers.cancel_code(connection, speaker.ref)
        audit.record_action(store, connection, actor, "withdraw_code", [speaker.ref])


def format_phones(phone_source: Invitation | Speaker) -> str:
    """Mask the phone numbers, since the audit trail outlives a deleted speaker."""
    return (
        "any phone" if phone_source.any_phone else " ".join(map(mask_number, phone_source.phones))
    )


class PhoneChange(NamedTuple):
    old: Speaker
    new: Invitation

    @property
    def is_modified(self) -> bool:
        return (self.old.phones, self.old.any_phone) != (self.new.phones, self.new.any_phone)


def set_phones(store: Store, actor: str, requested: Invitation, gate: Gate | None = None) -> None:
    if not (requested.phones or requested.any_phone):
        raise OptionRequired("give the speaker's phone numbers, or allow any phone", "phones")
    (result,) = update_phones(store, actor, False, [requested], gate)
    if isinstance(result, InputError):
        raise result


def update_phones(
    store: Store,
    actor: str,
    is_dry_run: bool,
    requested: Sequence[Invitation],
    gate: Gate | None = None,
) -> list[PhoneChange | InputError]:
    refs = [store.get_ref(item.speaker_id) for item in requested]
    with store.write() as connection:
        acquire_locks(connection, *refs, *(number for item in requested for number in item.phones))
        existing = speakers.fetch_speakers(connection, refs)
        results: dict[str, PhoneChange | InputError] = {
            ref: PhoneChange(existing[ref], item)
            if ref in existing
            else NotFound(f"there is no speaker {item.speaker_id}")
            for ref, item in zip(refs, requested, strict=True)
        }
        changes = [c for c in results.values() if isinstance(c, PhoneChange) and c.is_modified]
        applied = []
        changed_refs, new = [c.old.ref for c in changes], [c.new for c in changes]
        for change, result in zip(
            changes, register_speakers(store, connection, changed_refs, new, True), strict=True
        ):
            if isinstance(result, InputError):
                results[change.old.ref] = result
                continue
            if gate and _needs_approval(connection, result, change.old):
                phones = change.new.dump_phones()
                gate(
                    connection,
                    propose_speaker_change(
                        Action.PHONES, change.old.id, change.old, phones, **phones
                    ),
                )
            applied.append(change)
            if change.old.state is State.EXPIRED:  # Registration set INVITED, with no code.
                speakers.update_speaker(connection, result, state=State.EXPIRED)
        details = [f"{format_phones(new)}; was {format_phones(old)}" for old, new in applied]
        audit.record_action(
            store, connection, actor, "phones", [c.old.ref for c in applied], details
        )
        if is_dry_run:
            connection.rollback()
    return [*results.values()]
