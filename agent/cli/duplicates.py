"""The `pehchan duplicates` commands."""

from typing import Annotated

import typer

from agent.cli.common import (
    format_time,
    get_actor,
    open_repository,
    open_store,
    print_table,
    show_progress,
)
from agent.identifiers import parse_id


def list_pairs() -> None:
    """Screen any new enrolments, and list the pairs of IDs that may have one voice."""
    from agent.service import duplicates

    repository = open_repository(None)
    with show_progress("Screening", None) as advance:
        duplicates.screen_enrolments(repository, advance)
    rows = [
        (p.id, p.other_id, f"{p.score:.1f}", format_time(p.found_at), p.reviewed_by or "")
        for p in duplicates.list_pairs(repository.store, get_actor())
    ]
    print_table(("ID", "OTHER ID", "SCORE", "FOUND", "REVIEWED BY"), rows)


def review_pair(
    speaker_id: Annotated[str, typer.Argument(metavar="ID")],
    other_id: Annotated[str, typer.Argument(metavar="OTHER_ID")],
) -> None:
    """Record that you have checked a pair, such as one person who holds two accounts."""
    from agent.service import duplicates

    store = open_store()
    refs = (store.get_ref(parse_id(value)) for value in (speaker_id, other_id))
    duplicates.review_pair(store, get_actor(), *refs)
    print("Marked as reviewed.")


COMMANDS = {"list": list_pairs, "review": review_pair}
