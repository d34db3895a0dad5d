"""On-disk staging that sorts a large spreadsheet's rows by ref before an import.

Most indexes are by ref, which is a hash. In that order, a batch of rows modifies few pages.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

from agent.errors import InputError
from agent.store.filesystem import COPY_FILENAME, create_temp_directory
from agent.store.store import Store

StagedRow = tuple[str, int, str, str]  # A ref, a line number and two text fields.


class StagingTable:
    def __init__(self, connection: sqlite3.Connection, row_count: int) -> None:
        self._connection, self.row_count = connection, row_count

    def iterate_batches(self, batch_size: int) -> Iterator[list[StagedRow]]:
        rows = self._connection.execute("SELECT * FROM rows ORDER BY ref, line")
        while batch := rows.fetchmany(batch_size):
            yield batch

    def find_line(self, ref: str) -> int | None:
        """Return the number of the first line with `ref`, or None."""
        query = "SELECT min(line) FROM rows WHERE ref = ?"
        return self._connection.execute(query, (ref,)).fetchone()[0]


@contextmanager
def stage_rows(store: Store, rows: Iterable[StagedRow]) -> Iterator[StagingTable]:
    data_dir = store.settings.data_dir
    with (
        create_temp_directory(data_dir, data_dir) as directory,
        closing(sqlite3.connect(directory / COPY_FILENAME)) as connection,
    ):
        try:
            connection.executescript(
                "PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; PRAGMA cache_size=-150000;"
                "CREATE TABLE rows (ref, line, one, other, PRIMARY KEY (ref, line)) WITHOUT ROWID"
            )
            row_count = connection.executemany(
                "INSERT INTO rows VALUES (?, ?, ?, ?)", rows
            ).rowcount
            connection.commit()
        except sqlite3.OperationalError as error:
            raise InputError(f"cannot sort the spreadsheet in {data_dir}: {error}") from None
        connection.execute("PRAGMA cache_size=-2000")
        store.database.enable_bulk_mode()
        yield StagingTable(connection, row_count)
