"""One site's database, key and cache, opened together."""

import fcntl
import hmac
import math
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection, Row, Table

from agent.errors import DatabaseError, InputError, IntegrityError
from agent.logs import log
from agent.settings import Settings
from agent.store import filesystem, schema, site_state
from agent.store.cache import Cache
from agent.store.database import (
    MISSING_DATABASE,
    Database,
    acquire_locks,
    get_schema_revision,
    migrate_schema,
)
from agent.store.encryption import Keyring
from agent.store.filesystem import create_private_file, is_in_use, lock_data_dir, mark_in_use
from agent.store.journal import Journal

DAY_S = 86400

_TRIM_STATEMENTS = {
    table: table.delete().where(
        table.c.id.in_(
            sa.select(table.c.id)
            .where(table.c.ref == sa.bindparam("who"), table.c.kind == sa.bindparam("sort"))
            .order_by(table.c.created_at.desc())
            .offset(sa.bindparam("kept"))
        )
    )
    for table in (schema.recordings, schema.fingerprints)
}
_build_insert = cache(Table.insert)  # a reused statement keeps its SQLAlchemy cache key
_SELECT_HASH_KEY = schema.secrets.select().where(schema.secrets.c.kind == "hash_key")


def get_key_path(settings: Settings) -> Path:
    return settings.key_file or settings.data_dir / "pehchan.key"


class Store:
    def __init__(
        self, settings: Settings, clock: Callable[[], float] = time.time, allow_create: bool = False
    ) -> None:
        """Open the site, or create one if there is neither a key nor a database.

        A key without a database raises InputError, unless `allow_create` is set for a restore.
        That creates the tables but stores no hash key, so the database still counts as empty
        until the restore commits the backup's.
        """
        self.settings, self.clock = settings, clock
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        url, redis_url = settings.database_url, settings.redis_url
        sqlite_path = settings.data_dir / "pehchan.db"
        self.keyring = Keyring(get_key_path(settings))
        # It exists from before a new site's key is written until its database is committed.
        self._creation_marker = Path(f"{self.keyring.path}.creating")
        self.cache = Cache(
            redis_url.get_secret_value() if redis_url else None, settings.data_dir, self.keyring
        )
        directory_fd = os.open(settings.data_dir, os.O_RDONLY)
        try:
            fcntl.flock(directory_fd, fcntl.LOCK_EX)  # Concurrent first runs must create one key.
            can_create = allow_create or self._is_new_site()
            self.database = Database(
                url.get_secret_value() if url else sqlite_path, allow_create=can_create
            )
            self.journal = Journal(
                self.database, self.keyring.path, settings.data_dir, clock, self.compute_digest
            )
            self.read, self.write = self.database.begin_read, self.journal.write
            try:
                self._prepare_database(allow_create)
            except BaseException:
                self.close()
                raise
        finally:
            os.close(directory_fd)
        filesystem.remove_stale_directories(settings.data_dir)

    def compute_digest(self, purpose: str, text: str) -> str:
        """Return a keyed hash. Its key is stored encrypted, so hashes survive a key rotation."""
        mac = self._hmac.copy()  # Faster than initialising from the key.
        mac.update(f"{purpose}:{text}".encode(errors="replace"))
        return mac.hexdigest()[:32]

    def get_ref(self, speaker_id: str) -> str:
        """Return the pseudonym that replaces `speaker_id` in logs and decisions."""
        return self.compute_digest("speaker", speaker_id)

    def hash_shared_phone(self, phone_number: str) -> str:
        """Return the lockout subject for failures on a shared phone."""
        return self.compute_digest("shared", phone_number)

    def hash_source(self, number_or_host: str) -> str:
        return self.compute_digest("source", number_or_host)

    def insert_value(
        self,
        connection: Connection,
        table: Table,
        ref: str,
        kind: str,
        data: bytes,
        row_id: str = "",
        columns: Mapping[str, object] | None = None,
    ) -> None:
        """Encrypt and insert `data`. `columns` adds or overrides unencrypted columns."""
        if table is not schema.secrets:
            self.check_key(connection)
        row_id = row_id or secrets.token_hex(8)
        ciphertext = self.encrypt_row(table, row_id, ref, kind, data)
        row = {
            "id": row_id,
            "ref": ref,
            "kind": kind,
            "created_at": self.clock(),
            "sealed": ciphertext,
            **(columns or {}),
        }
        connection.execute(_build_insert(table), row)

    def insert_bounded(
        self,
        connection: Connection,
        table: Table,
        ref: str,
        kind: str,
        data: bytes,
        max_rows: int,
        row_id: str = "",
        columns: Mapping[str, object] | None = None,
    ) -> None:
        """Insert a value, and keep only the newest `max_rows` rows with this `ref` and `kind`."""
        connection.execute(
            _TRIM_STATEMENTS[table], {"who": ref, "sort": kind, "kept": max_rows - 1}
        )
        self.insert_value(connection, table, ref, kind, data, row_id, columns)

    def compute_latest_time(self, connection: Connection, table: Table, ref: str) -> float:
        """Return a `created_at` after those of all rows of `ref`, even if the clock is behind."""
        query = sa.select(sa.func.max(table.c.created_at)).where(table.c.ref == ref)
        return max(self.clock(), math.nextafter(connection.scalar(query) or 0, math.inf))

    def encrypt_row(self, table: Table, row_id: str, ref: str, kind: str, data: bytes) -> bytes:
        return self.keyring.encrypt_value(data, f"{table.name}:{row_id}:{ref}:{kind}")

    def decrypt_row(self, table: Table, row: Row[Any]) -> bytes:
        return self.keyring.decrypt_value(row.sealed, f"{table.name}:{row.id}:{row.ref}:{row.kind}")

    def try_decrypt_row(self, table: Table, row: Row[Any]) -> bytes | None:
        """Return the plaintext, or log an error and return None if the value is corrupt."""
        try:
            return self.decrypt_row(table, row)
        except IntegrityError:
            log.error("damaged_value", table=table.name, id=row.id)
            return None

    def close(self) -> None:
        self.database.engine.dispose()

    @contextmanager
    def acquire_usage_lock(self) -> Iterator[None]:
        """Exclude a restore in the data directory, and a migration by a later release."""
        with lock_data_dir(self.settings.data_dir), mark_in_use(self.settings.data_dir):
            self.journal.register_host()
            yield

    def reload_hash_key(self) -> None:
        """Reload the hash key, which a restore on another host replaces in an empty database."""
        with self.read() as connection:
            self._hmac = self.check_key(connection)

    def load_hash_key(self, connection: Connection) -> None:
        self._hmac = self._read_hash_key(connection)

    def check_key(self, connection: Connection) -> hmac.HMAC:
        """Return the hash key, or raise DatabaseError if the key file no longer decrypts it.

        Another host may have rotated the key. Values encrypted with this host's would be lost.
        """
        try:
            return self._read_hash_key(connection)
        except (InputError, OSError) as error:
            raise DatabaseError(str(error)) from None

    def _read_hash_key(self, connection: Connection) -> hmac.HMAC:
        """Return the hash key. Decrypting it verifies that the key file matches this database."""
        path = self.keyring.path
        if not path.exists():
            raise InputError(
                f"the database exists but its key {path} is missing: restore the key file; "
                "a new key cannot decrypt the voiceprints"
            )
        if (row := connection.execute(_SELECT_HASH_KEY).first()) is None:
            raise InputError(MISSING_DATABASE)
        try:
            return hmac.new(self.decrypt_row(schema.secrets, row), digestmod="sha256")
        except IntegrityError:
            raise InputError(
                f"{path} is the wrong key for this database: after a rotation, copy the new key "
                "file to every host"
            ) from None

    def _has_key(self) -> bool:
        return self.keyring.path.exists() and self.keyring.path.stat().st_size > 0

    def _is_new_site(self) -> bool:
        return not self._has_key() or self._creation_marker.exists()

    def _prepare_database(self, allow_create: bool) -> None:
        with self.read() as connection:
            stored_format = get_schema_revision(connection)
            is_empty = not stored_format or (
                allow_create and not connection.execute(_SELECT_HASH_KEY).first()
            )
            if not is_empty:
                self.load_hash_key(connection)
        if stored_format and (process := self._find_older_process(stored_format)):
            raise InputError(
                f"cannot migrate the database from format {stored_format} to {schema.REVISION} "
                f"while {process} is using it: stop every older server and console first"
            )
        if is_empty or stored_format != schema.REVISION:
            with self.write() as connection:
                acquire_locks(connection, "migration")
                self._migrate_database(connection, allow_create)
        with suppress(OSError):  # the key's directory may be read-only
            self._creation_marker.unlink()

    def _find_older_process(self, stored_format: str) -> str | None:
        """Describe a process that would keep writing an older format, or return None."""
        if stored_format not in map(str, range(1, int(schema.REVISION))):
            return None
        if is_in_use(self.settings.data_dir):
            return f"a server or console in {self.settings.data_dir}"
        if stored_format == "1":  # its servers have neither a lock file nor a heartbeat
            return "another database client" if self.database.has_other_clients() else None
        with self.read() as connection:
            # A heartbeat far in the future was left by a wrong clock, and would never expire.
            now = self.clock()
            names = site_state.list_live_servers(connection, now) - site_state.list_live_servers(
                connection, now + DAY_S
            )
            # Another host may have migrated, and started its server, since the format was read.
            is_older = get_schema_revision(connection) == stored_format
        return f"the server {min(names)}" if names and is_older else None

    def _migrate_database(self, connection: Connection, allow_create: bool) -> None:
        """Create or upgrade the tables. Another host may have done so before we got the lock."""
        is_new = get_schema_revision(connection) is None
        if is_new and not (allow_create or self._is_new_site()):
            raise InputError(MISSING_DATABASE)
        migrate_schema(connection)
        if allow_create and self._has_key() and not connection.execute(_SELECT_HASH_KEY).first():
            self._hmac = hmac.new(os.urandom(32), digestmod="sha256")
            site_state.set_trusted_time(connection, self.clock())
            return
        if is_new:
            if not self._has_key():
                create_private_file(self._creation_marker)
                self.keyring.add_key()
            self.insert_value(connection, schema.secrets, "", "hash_key", os.urandom(32))
            site_state.set_trusted_time(connection, self.clock())
        self.load_hash_key(connection)
