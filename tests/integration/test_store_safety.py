"""Data loss is reported, and the store works with pooled and replicated servers."""

import fcntl
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa

from agent.errors import DatabaseError, InputError
from agent.service import maintenance, provisioning
from agent.service.model_repository import ModelRepository
from agent.service.provisioning import Invitation
from agent.settings import Settings
from agent.store import schema, site_state
from agent.store.database import Database, has_wal_reset_bug
from agent.store.encryption import Keyring
from agent.store.filesystem import is_in_use, lock_data_dir
from agent.store.store import Store
from testbed.server_process import ServerProcess, find_free_port
from tests.scripted import run_call
from tests.support import (
    enrol_speaker,
    find_call,
    find_program,
    load_audio,
    read_rows,
    run_cli,
    run_until,
    start_call,
)


def drop_database(store):
    if store.database.file:
        for path in store.settings.data_dir.glob("pehchan.db*"):
            path.unlink()
    else:
        with store.write() as connection:
            connection.exec_driver_sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")


def delete_all_rows(store):
    with store.write() as connection:
        for table in reversed(schema.metadata.sorted_tables):
            connection.execute(table.delete())


@pytest.mark.parametrize("destroy", [drop_database, delete_all_rows])
def test_lost_database_is_reported_until_it_is_restored(repository, tmp_path, destroy):
    store = repository.store
    enrol_speaker(repository, "1234")
    maintenance.create_backup(store, "test", tmp_path / "backup")
    destroy(store)
    assert maintenance.check_database(store)
    assert run_call(repository, ["1234#"], load_audio("man", 6)).verdict == (
        "unsure",
        "service_error",
    )
    store.close()
    with pytest.raises(InputError, match="pehchan restore"):
        Store(store.settings)
    Store(store.settings, allow_create=True).close()  # a restore that fails before its commit
    with pytest.raises(InputError, match="pehchan restore"):
        Store(store.settings)
    maintenance.restore_backup(store.settings, "test", tmp_path / "backup")
    restored = ModelRepository(Store(store.settings))
    assert run_call(restored, ["1234#"], load_audio("man", 6)).verdict[0] == "accept"


def test_truncated_sqlite_file_is_reported(tmp_path):
    store = Store(Settings(data_dir=tmp_path))
    assert maintenance.check_database(store) is None
    store.database.file.write_bytes(b"")
    assert "pehchan restore" in maintenance.check_database(store)


def test_doctor_reports_a_missing_database_and_does_not_create_it(tmp_path):
    store = Store(Settings(data_dir=tmp_path))
    store.close()
    drop_database(store)
    report = run_cli(tmp_path, "doctor")
    (line,) = (line for line in report.stdout.splitlines() if line.startswith("FIX  database"))
    assert report.returncode and "pehchan restore" in line
    assert not store.database.file.exists()


@pytest.mark.parametrize("is_key_written", [False, True])
def test_interrupted_first_start_is_completed(tmp_path, database_url, monkeypatch, is_key_written):
    settings = Settings(
        data_dir=tmp_path / "data", key_file=tmp_path / "key", database_url=database_url
    )
    add_key = Keyring.add_key

    def interrupt_add_key(keyring):
        add_key(keyring) if is_key_written else keyring.path.touch(0o600)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Keyring, "add_key", interrupt_add_key)
        Store(settings)
    store = Store(settings)
    assert maintenance.check_database(store) is None
    drop_database(store)
    with pytest.raises(InputError, match="pehchan restore"):
        Store(settings)


def test_host_with_retired_key_is_not_ready_and_cannot_enrol(repository, tmp_path):
    current_key, stale_key = repository.store.keyring.path, tmp_path / "stale.key"
    stale_key.write_bytes(current_key.read_bytes())
    settings = repository.store.settings.model_copy(update={"key_file": stale_key})
    host = ModelRepository(Store(settings, repository.store.clock))
    code = provisioning.invite_speaker(repository.store, "test", Invitation("1234", any_phone=True))
    dtmf_inputs = ["*", "1234#", f"{code}#", "1"]

    def replace_key():
        maintenance.rotate_key(repository.store, "test")
        maintenance.retire_keys(repository.store, "test")

    caller = run_call(host, dtmf_inputs, load_audio("man", 1, 5), instead={3: replace_key})
    assert caller.verdict == ("not_enrolled", "service_error")
    assert read_rows(repository, schema.recordings) == []
    assert "wrong key" in maintenance.check_database(host.store)
    stale_key.write_bytes(current_key.read_bytes())
    assert maintenance.check_database(host.store) is None
    assert run_call(host, dtmf_inputs, load_audio("man", 1, 5)).verdict[0] == "enrolled"


def copy_site(tmp_path, stored_format):
    source = Path(__file__).parents[1] / f"data/format-{stored_format}"
    return Settings(data_dir=shutil.copytree(source, tmp_path / "data"))


def connect_sqlite(settings):
    return closing(sqlite3.connect(settings.data_dir / "pehchan.db", autocommit=True))


def test_migration_is_refused_while_an_older_server_holds_the_lock_file(tmp_path):
    settings = copy_site(tmp_path, 3)
    with (settings.data_dir / "in-use.lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_SH)
        with pytest.raises(InputError, match=r"from format 3 .* while a server or console"):
            Store(settings)
        with pytest.raises(InputError, match="stop it first"):
            lock_data_dir(settings.data_dir, exclusive=True)
    with lock_data_dir(settings.data_dir):  # as our own `serve` does before it opens the store
        store = Store(settings)
    with store.acquire_usage_lock():
        assert is_in_use(settings.data_dir)


@pytest.mark.parametrize("stored_format", [2, 3])
def test_migration_is_refused_until_an_older_servers_heartbeat_expires(
    tmp_path, clock, stored_format
):
    settings = copy_site(tmp_path, stored_format)
    with connect_sqlite(settings) as database:
        heartbeats = [("line other-host", clock()), ("line wrong-clock", 2 * clock())]
        database.executemany("INSERT INTO timestamps VALUES (?, ?)", heartbeats)
    with pytest.raises(InputError, match="while the server other-host is using it"):
        Store(settings, clock)
    clock.sleep(site_state.HEARTBEAT_TIMEOUT_S)
    assert maintenance.check_database(Store(settings, clock)) is None


def test_migration_from_format_1_is_refused_while_another_client_is_connected(tmp_path):
    settings = copy_site(tmp_path, 1)
    with connect_sqlite(settings) as database:
        database.execute("PRAGMA journal_mode=WAL")
        database.execute("SELECT * FROM speakers").fetchall()
        with pytest.raises(InputError, match="while another database client"):
            Store(settings)
    assert maintenance.check_database(Store(settings)) is None


def test_only_older_postgresql_clients_are_detected(tmp_path, postgres_url):
    stores = [Store(Settings(data_dir=tmp_path, database_url=postgres_url)) for _ in range(2)]
    assert not stores[0].database.has_other_clients()
    with sa.create_engine(postgres_url, poolclass=sa.NullPool).connect():
        assert stores[0].database.has_other_clients()


@pytest.mark.parametrize("is_older_format", [False, True])
def test_embeddings_of_a_replaced_enrolment_are_not_used(repository, is_older_format):
    store, table = repository.store, schema.embeddings
    enrol_speaker(repository, "1234")
    (stale_row,) = read_rows(repository, table)
    enrol_speaker(repository, "1234", "woman", replace=True)
    with store.write() as connection:
        connection.execute(table.delete())
        kind = repository.engine.version if is_older_format else stale_row.kind
        store.insert_value(
            connection, table, stale_row.ref, kind, store.decrypt_row(table, stale_row)
        )
    assert run_call(repository, ["1234#"], load_audio("man", 6)).verdict == (
        "reject",
        "voice_mismatch",
    )
    assert run_call(repository, ["1234#"], load_audio("woman", 6)).verdict[0] == "accept"
    assert [row.kind for row in read_rows(repository, table)] != [kind]


def test_decision_during_outage_is_stored_at_graceful_shutdown(tmp_path, postgres, postgres_url):
    with ServerProcess(tmp_path, database_url=postgres_url) as server:
        phone = start_call(server, "1234", load_audio("man", 6))
        run_until(server, [phone], phone, "listening")
        postgres.kill()
        try:
            phone.hang_up()
            run_until(server, [phone], phone, "call_ended")
        finally:
            postgres.start()
        assert server.stop(signal.SIGTERM) == 0
    (decision,) = server.find_events("decision")
    record = find_call(server.store, decision["call"])
    assert (record.outcome, record.reason) == (decision["outcome"], decision["reason"])
    assert record.ended_at


def test_sqlite_versions_with_the_wal_reset_bug():
    affected = [(3, 40, 1), (3, 44, 5), (3, 46, 1), (3, 50, 6), (3, 51, 2)]
    fixed = [(3, 44, 6), (3, 50, 7), (3, 51, 3), (3, 53, 0)]
    assert list(filter(has_wal_reset_bug, affected + fixed)) == affected


@pytest.mark.parametrize("operation", ["run_checkpoint", "truncate_wal", "begin_write"])
def test_no_other_process_writes_during_a_checkpoint(tmp_path, monkeypatch, operation):
    """An automatic checkpoint is part of a commit, which ends before the pool's `reset`."""
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 40, 1))
    monkeypatch.setattr("agent.store.database.TIMEOUT_S", 0)
    # The two share no Python object, so only a file lock can make one exclude the other.
    database, other = (Database(tmp_path / "pehchan.db") for _ in range(2))
    write_results = []

    def try_write(*_):
        try:
            with other.begin_write():
                write_results.append("written")
        except DatabaseError as error:
            write_results.append(str(error))

    for event in ("before_cursor_execute", "reset"):
        sa.event.listen(database.engine, event, try_write)
    if operation == "begin_write":
        with database.begin_write() as connection:
            connection.exec_driver_sql("CREATE TABLE example (value)")
    else:
        getattr(database, operation)()
    assert set(write_results) == {"the database is busy"}
    try_write()
    assert write_results[-1] == "written"


@pytest.fixture
def pgbouncer_url(postgres, postgres_url):
    """All clients share one server connection, a transaction at a time."""
    port, url = find_free_port(), sa.make_url(postgres_url)
    config = postgres.directory / "pgbouncer.ini"
    config.write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=pehchan\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\ndefault_pool_size = 1\n"
    )
    config.chmod(0o644)
    command, user = [find_program("pgbouncer"), config], "postgres" if os.geteuid() == 0 else None
    with subprocess.Popen(command, user=user, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("process up" in line for line in process.stderr)
            yield url.set(port=port).render_as_string()
        finally:
            process.kill()


def test_pgbouncer_in_transaction_mode_works_and_keeps_no_session_state(tmp_path, pgbouncer_url):
    settings = Settings(data_dir=tmp_path, database_url=pgbouncer_url)
    first, second = (ModelRepository(Store(settings)) for _ in range(2))
    second.store.database.enable_low_latency()
    enrol_speaker(first, "1234")
    for repository, utterance_index in ((first, 6), (second, 7)):
        assert (
            run_call(
                repository, ["1234#"], load_audio("man", utterance_index, utterance_index)
            ).verdict[0]
            == "accept"
        )
    maintenance.create_backup(first.store, "test", tmp_path / "backup")
    query = (
        "SELECT current_setting('lock_timeout'), "
        "current_setting('idle_in_transaction_session_timeout'), "
        "(SELECT count(*) FROM pg_prepared_statements)"
    )
    for transaction in (first.store.read, first.store.write):
        with transaction() as connection:
            assert connection.exec_driver_sql(query).one() == ("3s", "1min", 0)
    with sa.create_engine(pgbouncer_url, poolclass=sa.NullPool).connect() as connection:
        assert connection.exec_driver_sql(query).one() == ("0", "0", 0)


@pytest.mark.parametrize("sentinel_password", ["", "other"])
def test_sentinel_with_tls_and_its_own_password(
    tmp_path, redis_server, certificate, sentinel_password
):
    find_program("redis-server")  # the bundled build has no TLS
    (cert, key), primary_port, sentinel_port = certificate, find_free_port(), find_free_port()
    tls = ["--tls-cert-file", cert, "--tls-key-file", key, "--tls-ca-cert-file", cert]
    tls += ["--tls-auth-clients", "no", "--tls-replication", "yes", "--tls-port"]
    redis_server("--requirepass", "s3c@ret", *tls, str(primary_port))
    config = tmp_path / "sentinel.conf"
    config.write_text(
        f'requirepass "{sentinel_password}"\nsentinel monitor main 127.0.0.1 {primary_port} 1\n'
        "sentinel auth-pass main s3c@ret\n"
    )
    redis_server(str(config), "--sentinel", *tls, str(sentinel_port))
    url = f"rediss+sentinel://:s3c%40ret@127.0.0.1:{sentinel_port}/main/2"
    url += f"?sentinel_password={sentinel_password}&" if sentinel_password else "?"

    def get_cache_error(query):
        return Store(Settings(data_dir=tmp_path, redis_url=url + query)).cache.check_health()

    assert get_cache_error(f"ssl_ca_certs={cert}") is None
    assert get_cache_error("")
    assert "TypeError" in get_cache_error(f"ssl_ca_cert={cert}")


def test_core_dumps_are_disabled():
    compose = (Path(__file__).parents[2] / "deploy/compose.yaml").read_text()
    shared, _, services = compose.partition("\nservices:\n")
    assert "\n  ulimits: { core: 0 }\n" in shared
    assert services.count("<<: *pehchan") == services.count("command:")
    script = (
        "import atexit, resource, agent.cli;"
        "atexit.register(lambda: print(resource.getrlimit(resource.RLIMIT_CORE)));"
        "agent.cli.main()"
    )
    output = subprocess.check_output([sys.executable, "-c", script, "--help"], text=True)
    assert output.splitlines()[-1] == "(0, 0)"
