"""Transactions with the same semantics on SQLite and PostgreSQL."""

import fcntl
import os
import re
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from agent.errors import DatabaseError, InputError
from agent.store import schema
from agent.store.circuit_breaker import CircuitBreaker
from agent.store.filesystem import create_private_file

TIMEOUT_S = 3  # After this timeout, the call's outcome is `unsure`.
_SCRUB_TIMEOUT_MS, _CHECKPOINT_INTERVAL_S = 150, 2
_TRUNCATE_WAL = sa.text("PRAGMA wal_checkpoint(TRUNCATE)")  # Its first column is the busy flag.
_ADVISORY_LOCK = sa.text(
    "SELECT pg_advisory_xact_lock(n) FROM unnest(CAST(:numbers AS bigint[])) n"
)
_TIMEOUTS = {"lock_timeout": f"{TIMEOUT_S}s", "idle_in_transaction_session_timeout": "60s"}
# A decision must be on disk before it is announced, whatever the server's default.
_SET_SYNCHRONOUS_COMMIT = (
    "SELECT set_config('synchronous_commit', 'on', true) "
    "WHERE current_setting('synchronous_commit') = 'off'"
)
_COUNT_UNNAMED_CLIENTS = sa.text(
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() "
    "AND usename = current_user AND application_name = '' AND pid <> pg_backend_pid()"
)
MISSING_DATABASE = (
    "the database is missing or empty, but its key exists: check data_dir and database_url, or "
    "run `pehchan restore` with a backup. To create a new site instead, move the key file away"
)

# The service layer passes this between store functions as an opaque transaction handle.
type Connection = sa.Connection


def _parse_url(address: str | Path) -> sa.URL:
    if isinstance(address, Path):
        return sa.URL.create("sqlite", database=str(address))
    try:
        return sa.make_url(address)
    except sa.exc.ArgumentError, ValueError:
        raise InputError("setting database_url: this is not a database URL") from None


def has_wal_reset_bug(version: tuple[int, int, int]) -> bool:
    """Return whether this SQLite has the race described at sqlite.org/wal.html#walresetbug."""
    first_fixed = {(3, 44): (3, 44, 6), (3, 50): (3, 50, 7)}.get(version[:2], (3, 51, 3))
    return version < first_fixed


class _BusyError(DatabaseError):
    def __init__(self) -> None:
        super().__init__("the database is busy")


class Database:
    def __init__(
        self, address: str | Path, is_shared: bool = True, allow_create: bool = True
    ) -> None:
        """Open a URL or an SQLite file. With `is_shared` false, the file does not use a WAL.

        Raises InputError if the file does not exist and `allow_create` is false.
        """
        url = _parse_url(address)
        self.file: Path | None = None
        if url.get_backend_name() == "sqlite" and url.database:
            self.file = Path(url.database)
            if not (allow_create or self.file.exists()):
                raise InputError(MISSING_DATABASE)
            create_private_file(self.file)
            # Not the database itself: closing a descriptor of that would drop SQLite's locks.
            self._lock_file = Path(f"{self.file.resolve()}-lock")
            create_private_file(self._lock_file)
            self._file_status, self._is_shared = self.file.stat(), is_shared
            options: dict[str, Any] = {"creator": partial(_connect_sqlite, self.file.resolve())}
        elif url.get_backend_name() in ("postgresql", "postgres"):
            url = url.set(drivername="postgresql+psycopg")
            self._local_settings = _build_local_settings(url)
            options = {
                "pool_pre_ping": True,
                # After waiting for a lock, a writer must see what the lock's last holder wrote.
                "isolation_level": "READ COMMITTED",
                "connect_args": _build_connect_args(url),
            }
        else:
            raise InputError("setting database_url: give a postgresql:// or a sqlite:/// URL")
        self.engine = sa.create_engine(
            url,
            hide_parameters=True,
            pool_size=4,
            max_overflow=6,
            pool_timeout=TIMEOUT_S,
            **options,
        )
        if self.file:
            sa.event.listen(self.engine, "connect", partial(_prepare_sqlite, is_shared))
        self._writer_lock = threading.Lock()  # so that only one thread at a time polls `_lock_file`
        self._circuit_breaker: CircuitBreaker | None = None

    def enable_low_latency(self) -> None:
        """Bound call latency: checkpoint SQLite in the background, or time out PostgreSQL."""
        if self.file:  # Otherwise the write that fills the WAL also runs the checkpoint.
            self._add_pragmas("wal_autocheckpoint=0")
            threading.Thread(target=self._run_checkpoint_loop, daemon=True).start()
        else:
            from agent.store.postgres_timeout import TimeoutBreaker  # it imports psycopg

            self.engine.dispose()
            self._circuit_breaker = TimeoutBreaker(TIMEOUT_S + 0.5)
            sa.event.listen(self.engine, "do_connect", self._circuit_breaker.create_connection)

    def reset_backoff(self) -> None:
        """Make the next transaction try the server, even if one has just timed out."""
        if self._circuit_breaker:
            self._circuit_breaker.reset_backoff()

    def enable_bulk_mode(self) -> None:
        """Tune SQLite for an import, which modifies the same index pages repeatedly."""
        if self.file:
            self._add_pragmas("wal_autocheckpoint=50000", "cache_size=-250000")

    def _add_pragmas(self, *pragmas: str) -> None:
        self.engine.dispose()
        sa.event.listen(
            self.engine, "connect", lambda connection, _: _execute_pragmas(connection, *pragmas)
        )

    def _run_checkpoint_loop(self) -> None:
        while True:
            time.sleep(_CHECKPOINT_INTERVAL_S)
            with suppress(DatabaseError, OSError):
                self.run_checkpoint()

    def run_checkpoint(self) -> None:
        """Copy SQLite's write-ahead log into its file, without waiting for readers."""
        should_lock = has_wal_reset_bug(sqlite3.sqlite_version_info)
        with (
            _translate_errors(),
            self._lock_writers(TIMEOUT_S) if should_lock else nullcontext(),
            self.engine.connect() as connection,
        ):
            for _ in range(3):  # The WAL is reset only if nothing was appended during the pass.
                connection.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)").all()

    def has_other_clients(self) -> bool:
        """Return whether another process is connected. Call this outside any transaction.

        On PostgreSQL, only connections of our role that have no `application_name` count.
        """
        if not self.file:
            with self.begin_read() as connection:
                return bool(connection.scalar(_COUNT_UNNAMED_CLIENTS))
        self.engine.dispose()
        with closing(sqlite3.connect(self.file, timeout=0)) as probe:
            try:  # in WAL mode, even an idle connection holds a shared lock on the file
                probe.executescript("PRAGMA locking_mode=EXCLUSIVE; BEGIN EXCLUSIVE; ROLLBACK")
            except sqlite3.OperationalError:
                return True
        return False

    @property
    def dialect_name(self) -> str:
        return self.engine.dialect.name

    def _check_file(self) -> None:
        """Raise DatabaseError if the SQLite file was deleted, replaced or truncated.

        Open connections would otherwise commit to a file that no later process can read.
        """
        if self.file and self._is_shared:
            with suppress(OSError):
                status = self.file.stat()
                is_truncated = self._file_status.st_size and not status.st_size
                if os.path.samestat(status, self._file_status) and not is_truncated:
                    self._file_status = status
                    return
            raise DatabaseError(
                f"{self.file} was deleted, replaced or truncated while in use: "
                "stop the server, and run `pehchan restore` with a backup"
            )

    @contextmanager
    def begin_read(self) -> Iterator[Connection]:
        """Yield a transaction that reads one consistent snapshot."""
        self._check_file()
        with _translate_errors(), self.engine.connect() as connection:
            if self.file:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
                connection.exec_driver_sql(self._local_settings)
            yield connection

    @contextmanager
    def begin_write(self) -> Iterator[Connection]:
        """Yield an atomic transaction that is durable when the block exits."""
        self._check_file()
        with (
            _translate_errors(),
            self._lock_writers(TIMEOUT_S) if self.file else nullcontext(),
            self.engine.begin() as connection,
        ):
            if self.file:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                connection.exec_driver_sql(f"{self._local_settings}; {_SET_SYNCHRONOUS_COMMIT}")
            yield connection

    @contextmanager
    def _lock_writers(self, timeout_s: float) -> Iterator[None]:
        """Exclude SQLite writes in every thread and process, or raise DatabaseError.

        The WAL-reset bug needs a checkpoint that overlaps another connection's write. An
        automatic checkpoint runs inside the commit, so under this lock. A closing checkpoint
        runs only under SQLite's exclusive lock, when no other connection is open.
        """
        deadline = time.monotonic() + timeout_s
        with ExitStack() as stack:
            if not self._writer_lock.acquire(timeout=timeout_s):
                raise _BusyError
            stack.callback(self._writer_lock.release)
            descriptor = os.open(self._lock_file, os.O_RDONLY | os.O_CREAT, 0o600)
            stack.callback(os.close, descriptor)
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if time.monotonic() > deadline:
                    raise _BusyError
                time.sleep(0.0005)  # Short enough to acquire it between an import's batches.
            yield

    def truncate_wal(self) -> None:
        """Remove deleted rows from SQLite's write-ahead log as well as its main file.

        This blocks writers while it waits for readers. Behind a long reader, such as a backup, it
        returns after _SCRUB_TIMEOUT_MS, and the maintenance task retries.
        """
        if self.file:
            with (
                suppress(_BusyError),
                _translate_errors(),
                self._lock_writers(_SCRUB_TIMEOUT_MS / 1000),
                self.engine.connect() as connection,
            ):
                connection.exec_driver_sql(f"PRAGMA busy_timeout={_SCRUB_TIMEOUT_MS}")
                try:
                    # The busy timeout does not cover a concurrent checkpoint, such as the server's.
                    deadline = time.monotonic() + _SCRUB_TIMEOUT_MS / 1000
                    while connection.scalar(_TRUNCATE_WAL) and time.monotonic() < deadline:
                        time.sleep(0.005)
                finally:
                    connection.exec_driver_sql(f"PRAGMA busy_timeout={1000 * TIMEOUT_S}")


def _execute_pragmas(connection: sqlite3.Connection, *pragmas: str) -> None:
    for pragma in pragmas:
        connection.execute(f"PRAGMA {pragma}")


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except sa.exc.DataError:
        raise InputError("a value holds a character that cannot be stored") from None
    except sa.exc.SQLAlchemyError as error:
        # Use the driver's message, which omits the statement that SQLAlchemy would quote.
        raise DatabaseError(str(getattr(error, "orig", error))) from error


def _build_connect_args(url: sa.URL) -> dict[str, object]:
    """Return the default libpq parameters, except those that `url` overrides."""
    defaults = {
        "connect_timeout": TIMEOUT_S,
        "tcp_user_timeout": 1000 * TIMEOUT_S,
        "fallback_application_name": "pehchan",
    }
    unset = {name: value for name, value in defaults.items() if name not in url.query}
    # A transaction pooler reassigns server connections, which breaks prepared statements.
    return unset | {"prepare_threshold": None}


def _build_local_settings(url: sa.URL) -> str:
    """Return SQL that sets, for one transaction, the timeouts that libpq's `options` does not.

    PgBouncer refuses `options`, and would pass session-level settings on to other clients.
    """
    options = " ".join(url.normalized_query.get("options", [os.environ.get("PGOPTIONS", "")]))
    overridden = re.findall(r"(?:-c\s*|--)(\w[\w-]*)=", options.lower())
    names = _TIMEOUTS.keys() - {name.replace("-", "_") for name in overridden}
    return "; ".join(f"SET LOCAL {name} = '{_TIMEOUTS[name]}'" for name in sorted(names))


def _connect_sqlite(path: Path) -> sqlite3.Connection:
    """Return a connection to an existing file. Without `mode=rw`, SQLite would create it."""
    return sqlite3.connect(
        f"{path.as_uri()}?mode=rw", uri=True, timeout=TIMEOUT_S, check_same_thread=False
    )


def _prepare_sqlite(is_shared: bool, connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # `begin_read` and `begin_write` execute BEGIN
    journal_mode = "journal_mode=WAL" if is_shared else "journal_mode=DELETE"
    _execute_pragmas(
        connection, journal_mode, "synchronous=FULL", "foreign_keys=ON", "secure_delete=ON"
    )


def acquire_locks(connection: Connection, *names: str) -> None:
    """Lock `names` until the transaction ends. A no-op on SQLite, which has a single writer."""
    if connection.dialect.name == "postgresql":
        # 256 lock stripes, so that a bulk import cannot exhaust the lock table.
        lock_ids = sorted({zlib.crc32(name.encode()) % 256 for name in names})
        connection.execute(_ADVISORY_LOCK, {"numbers": lock_ids})


def get_schema_revision(connection: Connection) -> str | None:
    """Return the stored format version, or None for an empty database."""
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    return connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()


def migrate_schema(connection: Connection) -> None:
    from alembic import command, config, util  # slow to import, and seldom needed

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", "agent.store:migrations")
    try:
        command.upgrade(settings, schema.REVISION)
    except util.CommandError:
        raise InputError("the database is from a later release: upgrade Pehchan") from None
