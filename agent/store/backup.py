"""Backups: one SQLite file from either backend, with voiceprints still encrypted and no key."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from pydantic import SecretStr
from sqlalchemy import Connection, Table

from agent.errors import DatabaseError, InputError
from agent.settings import Settings
from agent.store import calls, schema
from agent.store.database import Database, get_schema_revision, migrate_schema
from agent.store.filesystem import COPY_FILENAME, create_temp_directory
from agent.store.inserts import insert_missing, upsert_rows
from agent.store.store import Store, get_key_path

_TABLES = [
    table
    for table in schema.metadata.sorted_tables
    if table.name not in ("codes", "sessions", "timestamps", "fraud_models", "embeddings")
    and table is not schema.challenges  # A restored challenge could be answered twice.
    and table not in (schema.verdict_receipts, schema.audit_log_queue)
    and not table.name.startswith(("site_model", "sketches", "duplicates", "approvals"))
]


def iterate_batches(connection: Connection, table: Table) -> Iterable[list[dict[str, Any]]]:
    rows = connection.execute(table.select().execution_options(yield_per=200))
    column_names = table.c.keys()
    return (
        [dict(zip(column_names, row, strict=True)) for row in batch] for batch in rows.partitions()
    )


def copy_tables(source: Connection, target: Connection, tables: Iterable[Table]) -> None:
    """Insert the rows that `target` lacks. Two SQLite files use ATTACH, which is much faster."""
    if source.dialect.name != "sqlite" or target.dialect.name != "sqlite":
        for table in tables:
            for rows in iterate_batches(source, table):
                insert_missing(target, table, rows)
        return
    target.exec_driver_sql("ATTACH ? AS source", (source.engine.url.database,))
    for name in (table.name for table in tables):  # Same migrations, so the same column order.
        target.exec_driver_sql(f"INSERT OR IGNORE INTO main.{name} SELECT * FROM source.{name}")


def read_unjournalled_until(connection: Connection) -> float:
    """Return the time of the last action that formats 1 to 3 stored, or 0 if there was none."""
    timestamps = schema.timestamps.c
    query = sa.select(timestamps.at).where(timestamps.name == schema.UNJOURNALLED_UNTIL)
    return connection.scalar(query) or 0.0


def check_destination(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} exists already: choose another name")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: {path.parent} is not a directory")


def write_backup(store: Store, path: Path) -> None:
    """Write a consistent snapshot of the database to `path` without blocking calls."""
    with create_temp_directory(store.settings.data_dir, path.parent) as directory:
        # No WAL: SQLite reports no error if the final checkpoint fails on a full disk.
        database = Database((directory / COPY_FILENAME), is_shared=False)
        try:
            with store.read() as source, database.begin_write() as target:
                migrate_schema(target)
                copy_tables(source, target, _TABLES)
                timestamp_row = {
                    "name": schema.UNJOURNALLED_UNTIL,
                    "at": read_unjournalled_until(source),
                }
                upsert_rows(target, schema.timestamps, [timestamp_row])
                calls.revoke_verdict_tokens(store, target)
        except DatabaseError as error:
            raise InputError(f"cannot write {path}: {error}") from None
        finally:
            database.engine.dispose()
        (directory / COPY_FILENAME).rename(path)


@contextmanager
def open_backup(settings: Settings, path: Path) -> Iterator[Store]:
    """Yield a Store on a temporary copy of the backup, because an older format needs migrating."""
    if not get_key_path(settings).exists():
        raise InputError(f"put the backup's key at {get_key_path(settings)} first")
    with create_temp_directory(settings.data_dir, settings.data_dir) as directory:
        shutil.copyfile(path, directory / COPY_FILENAME)
        backup = _open_copy(settings, directory / COPY_FILENAME, path)
        try:
            with backup.write() as connection:
                calls.revoke_verdict_tokens(backup, connection)
            yield backup
        finally:
            backup.close()


def _open_copy(settings: Settings, copy_path: Path, path: Path) -> Store:
    overrides = {
        "database_url": SecretStr(
            sa.URL.create("sqlite", database=str(copy_path)).render_as_string()
        )
    }
    try:
        with Database(copy_path).begin_read() as connection:
            is_intact = connection.exec_driver_sql("PRAGMA quick_check").scalar() == "ok"
            is_backup = is_intact and get_schema_revision(connection)
        connection.engine.dispose()  # a migration is refused while another client is connected
        if is_backup:
            return Store(settings.model_copy(update=overrides))
    except DatabaseError:
        pass
    raise InputError(f"{path} is not a Pehchan backup, or is damaged")
