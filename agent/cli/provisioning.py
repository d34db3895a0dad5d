"""`pehchan speakers import` and `import-phones`: bulk provisioning from a spreadsheet."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from agent.cli.common import DaysOption, get_actor, open_store, show_progress
from agent.formatting import escape_text, format_iso

if TYPE_CHECKING:
    from agent.service.bulk_import import RowError

SpreadsheetFile = Annotated[
    Path, typer.Argument(help=".xlsx, CSV or text, with the columns id and phone.")
]
IdColumn = Annotated[str | None, typer.Option(metavar="HEADING", help="The column of IDs.")]
PhoneColumns = Annotated[
    list[str] | None,
    typer.Option("--phone-column", metavar="HEADING", help="A column of phones. Repeatable."),
]
ExactIds = Annotated[
    bool, typer.Option("--exact-ids", help="Confirm that no ID has lost its leading zeros.")
]


class _ImportProgress:
    def __init__(self, row_count: int) -> None:
        self._row_count, self.rejected_count = row_count, 0

    def track_batches[Result](
        self, batches: Iterator[tuple[list[Result], list[RowError]]]
    ) -> Iterator[list[Result]]:
        with show_progress("Storing", self._row_count) as advance:
            for results, rejected in batches:
                for line, error in rejected:
                    print(escape_text(f"line {line}: {error}"), file=sys.stderr)
                self.rejected_count += len(rejected)
                yield results
                advance(len(results) + len(rejected))

    def print_and_exit(self, summary: str) -> None:
        print(f"{summary}; refused {self.rejected_count}.", file=sys.stderr)
        raise typer.Exit(2 if self.rejected_count else 0)


def import_speakers(
    file: SpreadsheetFile,
    out: Annotated[
        Path | None, typer.Option(help="A new file for the codes. Default: print them.")
    ] = None,
    days: DaysOption = 1,
    id_column: IdColumn = None,
    phone_column: PhoneColumns = None,
    exact_ids: ExactIds = False,
) -> None:
    """Invite every speaker in a spreadsheet. Exit 2 if any row is refused."""
    from agent.service import bulk_import, provisioning

    store = open_store()
    expires_at = provisioning.compute_expiry(store, days) // 1
    expiry_text, invite_batch = (
        format_iso(expires_at),
        partial(provisioning.invite_speakers, store, get_actor(), expires_at),
    )
    with (
        bulk_import.open_import(
            store, file, id_column, phone_column or (), exact_ids
        ) as spreadsheet,
        out.open("x") if out else nullcontext(sys.stdout) as output,
    ):
        print("id,code,phone,expires_at", file=output)
        for invited in (tracker := _ImportProgress(spreadsheet.row_count)).track_batches(
            spreadsheet.process_batches(invite_batch)
        ):
            output.writelines(
                f"{invitation.speaker_id},{code},{''.join(invitation.phones[:1])},{expiry_text}\n"
                for invitation, code in invited
            )
            output.flush()
    tracker.print_and_exit(f"Invited {spreadsheet.row_count - tracker.rejected_count}")


def import_phones(
    file: SpreadsheetFile,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show what would change.")
    ] = False,
    id_column: IdColumn = None,
    phone_column: PhoneColumns = None,
    exact_ids: ExactIds = False,
) -> None:
    """Set known speakers' phones from a spreadsheet, and print each change."""
    from agent.service import bulk_import, provisioning

    store, change_count = open_store(), 0
    with bulk_import.open_import(
        store, file, id_column, phone_column or (), exact_ids
    ) as spreadsheet:
        print("id,old,new")
        batches = spreadsheet.process_batches(
            partial(provisioning.update_phones, store, get_actor(), dry_run)
        )
        for changes in (tracker := _ImportProgress(spreadsheet.row_count)).track_batches(batches):
            for change in (change for change in changes if change.is_modified):
                change_count += 1
                print(
                    change.old.id,
                    *(" ".join(version.phones) or "any" for version in change),
                    sep=",",
                )
    tracker.print_and_exit(
        f"{'Would change' if dry_run else 'Changed'} {change_count} of {spreadsheet.row_count}"
    )


COMMANDS = {"import": import_speakers, "import-phones": import_phones}
