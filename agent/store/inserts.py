"""Multi-row inserts and upserts for SQLite and PostgreSQL."""

import importlib
from functools import cache
from operator import itemgetter
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection, Table


def _build_insert(dialect: str, table: Table) -> Any:
    return importlib.import_module(f"sqlalchemy.dialects.{dialect}").insert(table)


@cache
def _build_upsert(
    dialect: str, table: Table, column_names: tuple[str, ...], increment_column: str
) -> Any:
    """Return the statement, cached because building it costs several times its execution."""
    statement = _build_insert(dialect, table)
    new_values = {name: statement.excluded[name] for name in column_names}
    updates = (
        {increment_column: table.c[increment_column] + new_values[increment_column]}
        if increment_column
        else new_values
    )
    return statement.on_conflict_do_update(index_elements=table.primary_key, set_=updates)


def upsert_rows(
    connection: Connection, table: Table, rows: list[dict[str, Any]], increment_column: str = ""
) -> None:
    """Insert rows. On conflict, update all columns, or only add to `increment_column`."""
    if rows:
        _execute_many(
            connection,
            _build_upsert(connection.dialect.name, table, (*rows[0],), increment_column),
            rows,
        )


def insert_rows(connection: Connection, table: Table, rows: list[dict[str, Any]]) -> None:
    if rows:
        _execute_many(connection, table.insert(), rows)


def _execute_many(connection: Connection, statement: Any, rows: list[dict[str, Any]]) -> None:
    """Execute for each row. Large SQLite batches bypass SQLAlchemy's slower row processing."""
    should_use_core = len(rows) < 100 or connection.dialect.name != "sqlite"
    if should_use_core or any(isinstance(column.type, sa.JSON) for column in statement.table.c):
        connection.execute(statement, rows)
        return
    compiled = statement.compile(connection, column_keys=[*rows[0]])
    connection.exec_driver_sql(str(compiled), [*map(itemgetter(*compiled.positiontup), rows)])


def insert_missing(connection: Connection, table: Table, rows: list[dict[str, Any]]) -> None:
    """Insert rows, skipping those that already exist."""
    if rows:
        connection.execute(
            _build_insert(connection.dialect.name, table).on_conflict_do_nothing(), rows
        )
