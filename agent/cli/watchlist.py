"""The `pehchan watchlist` commands."""

from typing import Annotated

import typer

from agent.cli.common import format_time, get_actor, open_repository, open_store, print_table

CallId = Annotated[str, typer.Argument(metavar="CALL", help="As `pehchan calls` shows it.")]


def add_entry(
    call: CallId,
    same_as: Annotated[
        str | None, typer.Option(metavar="CALL", help="A marked call in the same voice.")
    ] = None,
    is_recording: Annotated[
        bool | None,
        typer.Option(
            "--recording/--stranger",
            help="A recording of the customer, or an impostor's voice (default, unless a replay).",
        ),
    ] = None,
) -> None:
    """Mark a call as fraud, and undo anything that was learned from it."""
    from agent.service import watchlist

    result = watchlist.mark_call(open_repository(None), get_actor(), call, same_as, is_recording)
    if result.is_voice_listed:
        print("Marked. Calls and enrolments in this voice will be rejected.")
    else:
        print("Marked. The voice is not listed: it is the customer's, or no audio was kept.")
    if result.suspended_id:
        print(
            f"The call matches the enrolment of {result.suspended_id}, so that voiceprint is "
            "suspended. Check the customer's identity, then re-enrol them or run `speakers resume`."
        )


def remove_entry(call: CallId) -> None:
    """Take a voice off the list, and erase it."""
    from agent.service import watchlist

    watchlist.unmark_call(open_store(), get_actor(), call)
    print("Removed.")


def list_entries() -> None:
    """List the marked voices."""
    from agent.service import watchlist

    rows = [
        (entry.call_id, format_time(entry.called_at), entry.voice, entry.marked_by)
        for entry in watchlist.list_entries(open_store())
    ]
    print_table(("CALL", "CALLED AT", "VOICE", "MARKED BY"), rows)


COMMANDS = {"add": add_entry, "remove": remove_entry, "list": list_entries}
