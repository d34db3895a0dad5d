"""The `pehchan speakers` commands."""

import json
import sys
from typing import Annotated

import typer

from agent.cli.common import (
    AnyPhoneFlag,
    DaysOption,
    JsonFlag,
    Phones,
    ReplaceFlag,
    SpeakerId,
    format_time,
    format_value,
    get_actor,
    open_repository,
    open_store,
    print_table,
)
from agent.identifiers import parse_id


def invite_speaker(
    speaker_id: SpeakerId,
    phone: Phones = None,
    any_phone: AnyPhoneFlag = False,
    replace: ReplaceFlag = False,
    opt_in: Annotated[bool, typer.Option("--opt-in", help="Undo an opt-out, if they ask.")] = False,
    days: DaysOption = 1,
) -> None:
    """Issue an enrolment code. Check the customer's identity first."""
    from agent.service import provisioning

    invitation = provisioning.Invitation.from_input(speaker_id, phone or (), any_phone)
    print(
        provisioning.invite_speaker(open_store(), get_actor(), invitation, replace, opt_in, days),
        flush=True,
    )
    print(
        f"Good once, for {24 * days} hours. "
        "The customer calls, presses *, and keys the ID, #, this code, #.",
        file=sys.stderr,
    )


def list_speakers(
    prefix: Annotated[str, typer.Option(help="Only IDs that start with this.")] = "",
    after: Annotated[str, typer.Option(metavar="ID", help="Only IDs after this one.")] = "",
    phone: Annotated[str, typer.Option(metavar="NUMBER", help="Only those with this phone.")] = "",
    limit: Annotated[int, typer.Option(min=1, help="The most to show.")] = 1000,
    as_json: JsonFlag = False,
) -> None:
    """List speakers."""
    from agent.service import speakers

    store = open_store()
    results = speakers.list_speakers(store, get_actor(), after, prefix, limit + 1, phone)
    if as_json:
        print(json.dumps([speakers.dump_speaker(speaker) for speaker in results[:limit]]))
    else:
        locked_refs = speakers.find_locked_refs(store, results)
        rows = [
            (
                s.id,
                "suspended" if s.is_suspended else "locked" if s.ref in locked_refs else s.state,
                "any" if s.any_phone else " ".join(s.phones),
                format_time(s.used_at),
            )
            for s in results[:limit]
        ]
        print_table(("ID", "STATE", "PHONES", "LAST USED"), rows)
    if len(results) > limit:
        print(f"There are more: add --after {results[limit - 1].id}", file=sys.stderr)


def show_speaker(speaker_id: SpeakerId, as_json: JsonFlag = False) -> None:
    """Show one speaker."""
    from agent.service import speakers

    fields = speakers.get_profile(open_store(), get_actor(), parse_id(speaker_id)).to_json()
    if as_json:
        print(json.dumps(fields))
        return
    for name, value in fields.items():
        print(f"{name.replace('_', ' '):17} {format_value(value)}")


def update_phones(
    speaker_id: SpeakerId, phone: Phones = None, any_phone: AnyPhoneFlag = False
) -> None:
    """Set the phones that a speaker may call from."""
    from agent.service.provisioning import Invitation, set_phones

    set_phones(open_store(), get_actor(), Invitation.from_input(speaker_id, phone or (), any_phone))
    print("Phones set.")


def unlock_speaker(speaker_id: SpeakerId) -> None:
    """Lift a lock, and forget the failures."""
    from agent.service import speakers

    speakers.unlock_speaker(open_store(), get_actor(), parse_id(speaker_id))
    print("Unlocked.")


def suspend_speaker(
    speaker_id: SpeakerId,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="It stays in the audit trail.")],
) -> None:
    """Reject every call for an ID, at once and on every host. Nothing is erased."""
    from agent.service import speakers

    speakers.suspend_speaker(open_store(), get_actor(), parse_id(speaker_id), reason)
    print("Suspended.")


def resume_speaker(speaker_id: SpeakerId) -> None:
    """End a suspension. Check first that the voice and the phones are the customer's."""
    from agent.service import speakers

    speakers.resume_speaker(open_store(), get_actor(), parse_id(speaker_id))
    print("Resumed.")


def revert_speaker(
    speaker_id: SpeakerId,
    should_mark_voice: Annotated[
        bool | None,
        typer.Option(
            "--mark-voice/--no-mark-voice",
            help="Add the removed voice to the watchlist. Default: ask, on a terminal.",
        ),
    ] = None,
) -> None:
    """Restore the voiceprint and phones from before the last change."""
    from agent.service import speakers, undo

    store, speaker_id = open_store(), parse_id(speaker_id)
    if should_mark_voice is None and sys.stdin.isatty():
        previous = speakers.get_profile(store, get_actor(), speaker_id).previous or {}
        should_mark_voice = "enrolled_at" in previous and typer.confirm(
            "Mark the voice that is being removed as fraud?"
        )
    result = undo.revert_speaker(store, get_actor(), speaker_id, bool(should_mark_voice))
    print(f"Restored: {format_value(result.restored.describe_values())}.")
    if result.marked_call_id:
        print(f"The removed voice is on the watchlist as {result.marked_call_id}.")
    if result.accepted_call_ids:
        print(
            f"Accepted since the change: {' '.join(result.accepted_call_ids)}. "
            "Mark an intruder's call with `watchlist add CALL`."
        )
    if result.restored.has_earlier:
        print("There is an earlier change too. Run `revert` again to undo it.")


def confirm_call(
    speaker_id: SpeakerId,
    call: Annotated[str, typer.Argument(metavar="CALL", help="As `pehchan calls` shows it.")],
) -> None:
    """Say that a rejected call was this customer. Check their identity another way first."""
    from agent.service import adaptation

    adaptation.confirm_call(open_repository(None), get_actor(), parse_id(speaker_id), call)
    print("Confirmed. The attempt is given back, and the model has learned from the call.")


def withdraw_code(speaker_id: SpeakerId) -> None:
    """Cancel an enrolment code."""
    from agent.service import provisioning

    provisioning.withdraw_code(open_store(), get_actor(), parse_id(speaker_id))
    print("The code no longer works.")


def roll_back_model(speaker_id: SpeakerId) -> None:
    """Undo all that a model has learned since its enrolment."""
    from agent.service import speakers

    speakers.roll_back_model(open_store(), get_actor(), parse_id(speaker_id))
    print("Rolled back to the enrolment.")


def opt_out_speaker(speaker_id: SpeakerId) -> None:
    """Erase a voice, and remember not to invite this ID again."""
    from agent.service import speakers

    speakers.opt_out_speaker(open_store(), get_actor(), parse_id(speaker_id))
    print("Opted out, and the voice erased.")


def delete_speaker(speaker_id: SpeakerId) -> None:
    """Erase a speaker. An opt-out stays."""
    from agent.service import speakers

    speakers.delete_speaker(open_store(), get_actor(), parse_id(speaker_id))
    print("Deleted.")


COMMANDS = {
    "invite": invite_speaker,
    "list": list_speakers,
    "show": show_speaker,
    "phones": update_phones,
    "unlock": unlock_speaker,
    "suspend": suspend_speaker,
    "resume": resume_speaker,
    "revert": revert_speaker,
    "confirm": confirm_call,
    "withdraw": withdraw_code,
    "roll-back": roll_back_model,
    "opt-out": opt_out_speaker,
    "delete": delete_speaker,
}
