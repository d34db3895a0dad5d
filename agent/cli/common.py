"""Options, store access and output helpers shared by the commands."""

import atexit
import os
import pwd
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import tzinfo
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from agent.formatting import escape_text, format_local_time
from agent.progress import ProgressCallback, ignore_progress

if TYPE_CHECKING:
    from agent.service.model_repository import ModelRepository
    from agent.store.store import Store

SpeakerId = Annotated[
    str, typer.Argument(metavar="ID", help="4 to 20 digits, or digits and letters.")
]
AudioDirectory = Annotated[Path, typer.Argument(help="Utterances, in files named like a_1.wav.")]
Phones = Annotated[
    list[str] | None, typer.Option("--phone", help="A number that they call from. Repeatable.")
]
AnyPhoneFlag = Annotated[bool, typer.Option("--any-phone", help="Voice alone, from any phone.")]
ReplaceFlag = Annotated[bool, typer.Option("--replace", help="Replace the voice already enrolled.")]
DaysOption = Annotated[int, typer.Option(help="How many days a code is good for.")]
EngineName = Annotated[str | None, typer.Option("--engine", help="neural (default) or paper.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ListenOption = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where to listen.")]


def get_actor() -> str:
    """Return the audit log's actor name, from the UID: the user controls the environment."""
    try:
        return f"shell:{pwd.getpwuid(os.getuid()).pw_name}"
    except KeyError:
        return f"shell:{os.getuid()}"


def open_store(**overrides: Any) -> Store:
    from agent.settings import load_settings
    from agent.store.store import Store

    os.nice(5)  # live calls have CPU priority
    store = Store(load_settings(**overrides))
    atexit.register(store.close)  # checkpoints SQLite's write-ahead log
    return store


def format_time(timestamp: float | None) -> str:
    """Format `timestamp` in the configured time zone."""
    return format_local_time(timestamp, _get_timezone())


def format_value(value: object) -> str:
    """Format a field of a record for the terminal. A float is a timestamp."""
    match value:
        case bool():
            return "yes" if value else "no"
        case float():
            return format_time(value)
        case tuple() | list():
            return " ".join(value) or "-"
        case dict():
            return ", ".join(f"{k.replace('_', ' ')} {format_value(v)}" for k, v in value.items())
    return "-" if value in (None, "") else escape_text(str(value))


@cache
def _get_timezone() -> tzinfo:
    from agent.settings import load_settings

    return load_settings().timezone


def open_repository(engine: str | None) -> ModelRepository:
    from agent.service.model_repository import ModelRepository

    return ModelRepository(open_store(engine=engine))


@contextmanager
def show_progress(description: str, total: int | None) -> Iterator[ProgressCallback]:
    """Show a progress bar if stderr is a terminal, and yield a callback that advances it."""
    if not sys.stderr.isatty():
        yield ignore_progress
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [[escape_text("" if v is None else str(v)) for v in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for cells in lines:
        print("  ".join(map(str.ljust, cells, widths, strict=False)).rstrip())
