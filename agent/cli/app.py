"""The command table, and the mapping of exceptions to error messages and exit statuses."""

import os
import sys
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from agent.cli import (
    accounts,
    approvals,
    callbacks,
    calls,
    duplicates,
    evaluation,
    maintenance,
    pilot,
    provisioning,
    recognition,
    server,
    speakers,
    watchlist,
)
from agent.errors import DatabaseError, InputError, IntegrityError, OptionRequired

_OPTIONS_BY_CHOICE = {
    "phones": "--phone or --any-phone",
    "opt_in": "--opt-in",
    "replace": "--replace",
}


def _build_group(summary: str, *command_tables: Mapping[str, Any]) -> typer.Typer:
    group = typer.Typer(
        help=summary, rich_markup_mode=None, add_completion=False, pretty_exceptions_enable=False
    )
    for table in command_tables:
        for name, command in table.items():
            group.command(name)(command)
    return group


app = _build_group(
    "A phone line that knows its callers by voice.",
    {"setup": maintenance.set_up_runtime},
    server.COMMANDS,
    recognition.COMMANDS,
    calls.COMMANDS,
    {"console": accounts.serve_console},
    evaluation.COMMANDS,
    maintenance.COMMANDS,
)
app.add_typer(
    _build_group(
        "Invite and manage speakers.", speakers.COMMANDS, provisioning.COMMANDS, callbacks.COMMANDS
    ),
    name="speakers",
)
app.add_typer(_build_group("Try the line on your own callers.", pilot.COMMANDS), name="pilot")
app.add_typer(_build_group("Console accounts and API keys.", accounts.COMMANDS), name="staff")
app.add_typer(_build_group("Voices marked as fraud.", watchlist.COMMANDS), name="watchlist")
app.add_typer(_build_group("One voice on several IDs.", duplicates.COMMANDS), name="duplicates")
app.add_typer(
    _build_group("Changes that need a second approver.", approvals.COMMANDS), name="approvals"
)
app.add_typer(_build_group("The encryption key.", maintenance.KEY_COMMANDS), name="key")


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print("pehchan", version("pehchan"))
        raise typer.Exit


@app.callback()
def _parse_global_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def _format_error(error: Exception) -> str | None:
    """Return a one-line message for a user or environment error, or None for a bug."""
    if isinstance(error, OptionRequired):
        return f"{error} ({_OPTIONS_BY_CHOICE[error.choice]})"
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, typer.TyperException):
        return error.format_message()
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else str(error)
    if isinstance(error, IntegrityError):
        return f"the database has been altered: {error}"
    if isinstance(error, DatabaseError):
        return f"cannot use the database: {error}"
    return None


def run(arguments: list[str]) -> int:
    try:
        exit_status = app(arguments or ["--help"], prog_name="pehchan", standalone_mode=False)
        sys.stdout.flush()
    except KeyboardInterrupt, typer.Abort:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if (message := _format_error(error)) is None:
            raise
        from agent.formatting import escape_text

        print("pehchan:", escape_text(" ".join(message.split())), file=sys.stderr)
        return 2
    return exit_status if isinstance(exit_status, int) else 0
