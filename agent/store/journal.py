"""The journal: an append-only file of erasures, replacements and revocations, beside the key.

A store function calls `record_change`. Just before the transaction commits, its changes get one
version, and go to the table `changes` and to one fsynced record of the file. A database therefore
reflects exactly the changes in its table, and a restore applies those that it lacks.

Each line is a CRC-32 and a JSON object: a record, or the outcome of a record's transaction. A
record with no outcome is in doubt. Each record names its parents, the latest record of every host
(the table `journal_heads`), so a reader detects a missing file or line without trusting a clock.
"""

import fcntl
import json
import math
import os
import secrets
import socket
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from agent.errors import DatabaseError
from agent.store import schema
from agent.store.database import Database
from agent.store.filesystem import create_private_file
from agent.store.inserts import upsert_rows

DELETED, OPTED_OUT, SUSPENDED, FRAUD, REPLAY = (
    "deleted",
    "opted_out",
    "suspended",
    "fraud",
    "replay",
)
ANY_PHONE = "any"
_PENDING_KEY = "pending_changes"  # the key in Connection.info


class ChangeKind(StrEnum):
    """What changed, in the order in which a restore applies it. The subject is a ref by default."""

    MARK = "mark"  # Of a call ID. The value is FRAUD, REPLAY, or empty once it is removed.
    UNLEARNING = "unlearning"  # of a call ID
    REVERT = "revert"  # of the ID of a row in `previous_values`
    PILOT_ERASURE = "pilot_erasure"  # It has no subject.
    ERASURE = "erasure"  # DELETED, OPTED_OUT, or empty if only the row in `erasures` is known
    ENROLMENT = "enrolment"
    PHONES = "phones"  # The value has a hash of each number, or of ANY_PHONE.
    ROLLBACK = "rollback"
    SUSPENSION = "suspension"  # SUSPENDED, or empty once it is resumed
    ID_SUSPENSION = "id_suspension"  # The same values, for an ID instead of a voiceprint.
    ACCOUNT = "account"  # Of a hashed name. The value has hashes of its kind, role and digest.


class Change(NamedTuple):
    kind: str
    subject: str
    version: float  # a Unix time, but greater than every earlier version whatever the clock does
    value: str


type Changes = dict[tuple[str, str], Change]  # the latest of each kind and subject


def record_change(connection: Connection, kind: ChangeKind, subject: str, *values: str) -> None:
    """Journal a change if the current `Store.write` transaction reaches its commit."""
    connection.info.setdefault(_PENDING_KEY, {})[kind, subject] = values


def read_changes(connection: Connection) -> Changes:
    return {(row[0], row[1]): Change(*row) for row in connection.execute(schema.changes.select())}


def save_changes(connection: Connection, changes: Iterable[Change]) -> None:
    upsert_rows(connection, schema.changes, [change._asdict() for change in changes])


def select_newer(changes: Iterable[Change], applied: Changes) -> Changes:
    """Return the latest of `changes` for each key, where it is newer than the one in `applied`."""
    newer: Changes = {}
    for change in changes:
        key = change.kind, change.subject
        previous = newer.get(key) or applied.get(key)
        if previous is None or previous.version < change.version:
            newer[key] = change
    return newer


@dataclass
class JournalContents:
    """One site's records in a set of journal files."""

    records: dict[str, dict[str, Any]] = field(default_factory=dict)  # by ID
    committed: set[str] = field(default_factory=set)
    aborted: set[str] = field(default_factory=set)
    last_committed: str | None = None

    @property
    def in_doubt(self) -> set[str]:
        return self.records.keys() - self.committed - self.aborted

    @property
    def last_version(self) -> float | None:
        return max((record["version"] for record in self.records.values()), default=None)

    def iterate_changes(self, record_ids: Iterable[str]) -> Iterator[Change]:
        for record_id in self.records.keys() & record_ids:
            yield from (Change(*change) for change in self.records[record_id]["changes"])

    def find_gap(self, backup: Connection) -> str | None:
        """Return why these records do not cover the time since `backup`, or None if they do."""
        heads = backup.execute(schema.journal_heads.select()).all()
        if not heads:
            return "the backup is older than the journal"
        if not self.records:
            return "the journal is missing"
        required_ids = {head.record_id for head in heads}
        backup_version = max(head.version for head in heads)
        for record in self.records.values():
            if record["version"] > backup_version:
                required_ids.update(record["parents"])
        if self.last_committed:  # It is no record's parent yet.
            required_ids.add(self.last_committed)
        if required_ids <= self.records.keys():
            return None
        return "the journal is incomplete: it is an older copy, is damaged, or lacks another host's"


class Journal:
    def __init__(
        self,
        database: Database,
        key_path: Path,
        data_directory: Path,
        clock: Callable[[], float],
        digest: Callable[[str, str], str],
    ) -> None:
        self._database, self._clock, self._digest = database, clock, digest
        name = f"{key_path.stem}.journal"
        # The second is for a key on a read-only mount. A linked key shares its target's journal.
        self._paths = (key_path.resolve().with_name(name), data_directory.resolve() / name)

    @property
    def path(self) -> Path:
        """The file that this process appends to."""
        preferred, fallback = self._paths
        is_writable = os.access(preferred if preferred.exists() else preferred.parent, os.W_OK)
        return preferred if is_writable else fallback

    def hash_account_name(self, name: str) -> str:
        return self._digest("account", name)

    def hash_value(self, subject: str, value: str) -> str:
        return self._digest("journal", f"{subject}:{value}")[:16]

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """Like `Database.write`, but the recorded changes are on disk before the commit."""
        record_id = None
        try:
            with self._database.begin_write() as connection:
                pending = connection.info[_PENDING_KEY] = {}
                yield connection
                if pending and connection.in_transaction():  # A dry run has rolled back.
                    record_id = self._append_record(connection, pending)
        except DatabaseError:
            if record_id and self._database.file:  # PostgreSQL may have committed nevertheless.
                self._append_outcome("aborted", record_id)
            raise
        if record_id:
            self._append_outcome("committed", record_id)

    def register_host(self) -> None:
        """Add this host to the heads, so that a restore notices if its file is absent."""
        with suppress(DatabaseError):  # The first journalled change also registers it.
            with self._database.begin_write() as connection:
                record_id = self._append_record(connection, {})
            self._append_outcome("committed", record_id)

    def sync_with_database(self) -> None:
        """Append the changes that only the database has, and abort the records in doubt.

        A transaction that is still running appends "committed" later, which takes precedence.
        """
        contents = self.read()
        journalled = select_newer(contents.iterate_changes(contents.committed), {})
        with self._database.begin_read() as connection:
            missing_changes = select_newer(read_changes(connection).values(), journalled)
        with self._database.begin_write() as connection:
            record_id = self._append_record(connection, {}, [*missing_changes.values()])
            # One head is enough for the hosts that share this file.
            heads = schema.journal_heads
            for head in connection.execute(heads.select()).all():
                if head.record_id in contents.records:
                    connection.execute(heads.delete().where(heads.c.record_id == head.record_id))
        self._append_outcome("committed", record_id)
        for record_id in contents.in_doubt:
            self._append_outcome("aborted", record_id)

    def read(self, other_paths: Sequence[Path] = ()) -> JournalContents:
        """Return this site's records, from this host's files and from `other_paths`."""
        contents, site_id = JournalContents(), self._get_site_id()
        for path in {*filter(Path.exists, self._paths), *other_paths}:
            for line in _read_lines(path):
                if line["site"] != site_id:
                    continue
                if "changes" in line:
                    contents.records[line["id"]] = line
                elif line["outcome"] == "committed":
                    contents.committed.add(line["id"])
                    contents.last_committed = line["id"]
                else:
                    contents.aborted.add(line["id"])
        return contents

    def _get_site_id(self) -> str:
        return self._digest("journal", "site")[:8]

    def _append_record(
        self,
        connection: Connection,
        pending: dict[tuple[ChangeKind, str], tuple[str, ...]],
        existing_changes: Sequence[Change] = (),
    ) -> str:
        """Store the `pending` changes, append them after `existing_changes`, and return the ID."""
        path, record_id = self.path, secrets.token_hex(8)
        heads = connection.execute(schema.journal_heads.select()).all()
        max_version = connection.scalar(sa.select(sa.func.max(schema.changes.c.version))) or 0.0
        max_version = max([max_version, *(head.version for head in heads)])
        version = max(self._clock(), math.nextafter(max_version, math.inf))
        changes = [self._encode_change(*key, version, values) for key, values in pending.items()]
        save_changes(connection, changes)
        location = "" if self._database.file else f"{socket.gethostname()}:{path}"
        head = {"host": self._digest("host", location), "record_id": record_id, "version": version}
        upsert_rows(connection, schema.journal_heads, [head])
        if not heads or not path.exists():  # A new file starts with every stored change.
            changes, existing_changes = [*read_changes(connection).values()], ()
        parents = [head.record_id for head in heads]
        record = {"id": record_id, "version": version, "parents": parents}
        try:
            self._append_line(record | {"changes": [*existing_changes, *changes]}, is_durable=True)
        except OSError as error:
            raise DatabaseError(f"cannot write the journal {path}: {error.strerror}") from None
        return record_id

    def _encode_change(
        self, kind: ChangeKind, subject: str, version: float, values: tuple[str, ...]
    ) -> Change:
        if kind is ChangeKind.ACCOUNT:
            subject = self.hash_account_name(subject)
        if kind in (ChangeKind.ACCOUNT, ChangeKind.PHONES):
            values = tuple(self.hash_value(subject, value) for value in values)
        return Change(kind.value, subject, version, " ".join(values))

    def _append_outcome(self, outcome: str, record_id: str) -> None:
        with suppress(OSError):  # The record then stays in doubt, which is safe.
            self._append_line({"id": record_id, "outcome": outcome}, is_durable=False)

    def _append_line(self, fields: dict[str, Any], is_durable: bool) -> None:
        text = json.dumps({"site": self._get_site_id(), **fields}, separators=(",", ":")).encode()
        create_private_file(path := self.path)
        with path.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0, os.SEEK_END)  # On NFS, O_APPEND alone is not atomic.
            # The leading newline ends a line that a crash left incomplete.
            file.write(b"\n%08x %s" % (zlib.crc32(text), text))
            file.flush()
            if is_durable:
                os.fsync(file.fileno())


def _read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the object of each line whose checksum is correct."""
    with path.open("rb") as file:
        for line in file:
            checksum, _, text = line.strip().partition(b" ")
            if text and checksum == b"%08x" % zlib.crc32(text):
                yield json.loads(text)
