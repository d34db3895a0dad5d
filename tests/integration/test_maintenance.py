"""Maintenance commands when run as root, interrupted, concurrent or on non-default servers."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sqlalchemy as sa

import agent
from agent.service import maintenance
from agent.service.model_repository import ModelRepository
from agent.settings import Settings
from agent.store import attempts, schema
from agent.store.database import acquire_locks
from agent.store.store import Store
from testbed.server_process import PEHCHAN_COMMAND, ServerProcess, build_environment, find_free_port
from tests.scripted import run_call
from tests.support import build_unshare_command, enrol_speaker, find_program, load_audio, run_cli


@pytest.fixture
def database_url():
    return None


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
@pytest.mark.parametrize("command", ["backup", "restore"])
def test_interrupted_command_leaves_no_database_copy(store, tmp_path, command, signal_number):
    data_directory, output_directory = store.settings.data_dir, tmp_path / "out"
    output_directory.mkdir()
    with store.write() as connection:
        for n in range(40):
            store.insert_value(
                connection, schema.suspects, "ref", "rejected", bytes(1_000_000), str(n)
            )
    if command == "restore":
        maintenance.create_backup(store, "test", output_directory / "b")

    def list_copies():
        return [
            path
            for directory in (data_directory, output_directory)
            for path in directory.glob("*/*")
            if path.is_file()
        ]

    process = subprocess.Popen(
        [*PEHCHAN_COMMAND, command, output_directory / "b"],
        env=build_environment(data_dir=data_directory),
    )
    while not list_copies():
        assert process.poll() is None
        time.sleep(0.001)
    process.send_signal(signal_number)
    assert process.wait(60)
    if signal_number == signal.SIGKILL:
        run_cli(data_directory, "speakers", "list")
    assert list_copies() == []


def test_restore_is_refused_while_server_runs(repository, tmp_path):
    maintenance.create_backup(repository.store, "test", tmp_path / "backup")
    data_dir = repository.store.settings.data_dir
    with ServerProcess(data_dir):
        result = run_cli(data_dir, "restore", tmp_path / "backup")
    assert (result.returncode, "stop it first" in result.stderr) == (2, True)


def test_server_on_another_host_reads_restored_data(repository, tmp_path, postgres_url):
    enrol_speaker(repository, "1234")
    maintenance.create_backup(repository.store, "test", tmp_path / "backup")
    shared_settings = {"key_file": repository.store.keyring.path, "database_url": postgres_url}
    server_repository = ModelRepository(
        Store(Settings(data_dir=tmp_path / "one", **shared_settings), allow_create=True)
    )
    maintenance.restore_backup(
        Settings(data_dir=tmp_path / "two", **shared_settings), "test", tmp_path / "backup"
    )
    assert run_call(server_repository, ["1234#"], load_audio("man", 6)).verdict[0] == "accept"


def test_key_rotation_preserves_file_owner_mode_and_links(store, tmp_path):
    link, target_path = store.keyring.path, tmp_path / "shared.key"
    link.rename(target_path)
    link.symlink_to(target_path)
    (tmp_path / "mounted.key").hardlink_to(target_path)
    target_path.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(target_path, 4321, 4321)
    old_stat, old_key = target_path.stat(), target_path.read_bytes()
    maintenance.rotate_key(store, "test")
    maintenance.retire_keys(store, "test")
    new_stat = link.stat()
    assert (link.is_symlink(), new_stat.st_uid, new_stat.st_mode) == (
        True,
        old_stat.st_uid,
        old_stat.st_mode,
    )
    assert old_key != link.read_bytes() == (tmp_path / "mounted.key").read_bytes()


def test_new_files_inherit_directory_owner(tmp_path):
    if os.geteuid() == 0:
        os.chown(tmp_path, 4321, 4321)
    run_cli(tmp_path, "speakers", "list")
    owners = {(tmp_path / name).stat().st_uid for name in ("pehchan.db", "pehchan.key")}
    assert owners == {tmp_path.stat().st_uid}


def test_concurrent_rotation_and_retirement_preserve_keys_in_use(repository):
    enrol_speaker(repository, "1234")
    stores = [Store(repository.store.settings) for _ in range(6)]

    def rotate_or_retire(n):
        for _ in range(15):
            (maintenance.rotate_key if n % 3 else maintenance.retire_keys)(stores[n], "test")

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(rotate_or_retire, range(6)))
    reopened_repository = ModelRepository(Store(repository.store.settings))
    assert run_call(reopened_repository, ["1234#"], load_audio("man", 6)).verdict[0] == "accept"


@pytest.mark.parametrize("directory", ["/", "/etc/pehchan"])
def test_commands_use_installed_service_data_and_settings(tmp_path, directory):
    script = f"""set -e
    mount -t tmpfs none /var/lib && cp /etc/ld.so.cache . && mount -t tmpfs none /etc
    mkdir /etc/pehchan /var/lib/pehchan && cp ld.so.cache /etc
    echo 'key_file = "site.key"' >/etc/pehchan/pehchan.toml
    echo 'PEHCHAN_DATABASE_URL=sqlite:////var/lib/pehchan/named.db' >/etc/pehchan/secrets.env
    cd {directory} && "$@" speakers invite 1234 --any-phone >/dev/null
    ls /etc/pehchan/site.key /var/lib/pehchan/*.db
    cd / && PEHCHAN_DATA_DIR=$HOME/trial "$@" speakers list --json"""
    env = {k: v for k, v in build_environment().items() if k != "XDG_DATA_HOME"} | {
        "HOME": str(tmp_path)
    }
    result = subprocess.run(
        [*build_unshare_command("mount"), script, "sh", *PEHCHAN_COMMAND],
        env=env,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.stdout.split() == ["/etc/pehchan/site.key", "/var/lib/pehchan/named.db", "[]"]


@pytest.mark.parametrize("isolation", ["repeatable read", "serializable"])
def test_attempt_limit_is_independent_of_postgresql_defaults(tmp_path, postgres_url, isolation):
    with sa.create_engine(postgres_url, isolation_level="AUTOCOMMIT").connect() as connection:
        for default in (
            f"default_transaction_isolation = '{isolation}'",
            "synchronous_commit = off",
        ):
            connection.exec_driver_sql(
                f"ALTER DATABASE {connection.engine.url.database} SET {default}"
            )
    store = Store(Settings(data_dir=tmp_path, database_url=postgres_url))

    def reserve_attempt(n):
        with store.write() as connection:
            acquire_locks(connection, "subject")
            if (
                is_granted := attempts.get_lockout_status(connection, "subject", 0).attempts_left
                > 0
            ):
                attempts.reserve_attempt(connection, "subject", str(n), 0)
            time.sleep(0.05)
            return is_granted

    with ThreadPoolExecutor(10) as pool:
        assert sum(pool.map(reserve_attempt, range(10))) == 5
    with store.write() as connection:
        assert connection.exec_driver_sql("SHOW synchronous_commit").scalar() == "on"


def test_database_url_options_are_preserved(tmp_path, postgres_url):
    url = f"{postgres_url}?options=-c%20statement_timeout%3D7s&connect_timeout=9"
    with Store(Settings(data_dir=tmp_path, database_url=url)).read() as connection:
        names = ("statement_timeout", "lock_timeout")
        assert [connection.exec_driver_sql(f"SHOW {name}").scalar() for name in names] == [
            "7s",
            "3s",
        ]
        assert "connect_timeout=9" in connection.connection.dbapi_connection.info.dsn


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--replicaof", "127.0.0.1", "1"], "read only replica"),
        (["--cluster-enabled", "yes"], "slot"),
        (["--maxmemory", "1", "--maxmemory-policy", "noeviction"], "maxmemory"),
    ],
)
def test_unwritable_redis_is_reported(tmp_path, redis_server, options, message):
    find_program("redis-server")
    url = f"redis://127.0.0.1:{redis_server(*options)[1]}"
    assert not Store(Settings(data_dir=tmp_path, redis_url=url)).cache.is_available()
    report = run_cli(
        tmp_path, "doctor", redis_url=url, listen=f"127.0.0.1:{find_free_port()}"
    ).stdout
    assert message in next(line for line in report.splitlines() if line.startswith("FIX  redis"))


@pytest.mark.parametrize(
    ("engine", "relative_path", "appended_text", "should_change"),
    [
        ("neural", "recognition/engines/neural.json", " ", True),
        ("neural", "recognition/engines/neural.py", "UNUSED = 1", False),
        ("paper", "recognition/engines/paper.json", " ", True),
        ("paper", "audio/features.py", "UNUSED = 1", False),
    ],
)
def test_engine_version_changes_with_model_files_but_not_with_source_code(
    tmp_path, engine, relative_path, appended_text, should_change
):
    shutil.copytree(Path(agent.__file__).parent, tmp_path / "agent")
    script = (
        f"from agent.recognition.engines import load_engine; print(load_engine('{engine}').version)"
    )
    old_version = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    with (tmp_path / "agent" / relative_path).open("a") as source:
        source.write(appended_text)
    new_version = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    assert (old_version != new_version) == should_change


def test_doctor_reports_threshold_for_another_engine_version(store):
    with store.write() as connection:
        connection.execute(schema.calibrations.insert(), {"engine": "neural-0ld", "shift": 0.5})
    data_directory = store.settings.data_dir
    assert "FIX  engine" in run_cli(data_directory, "doctor").stdout
    run_cli(data_directory, "calibrate", "--reset")
    assert "ok   engine" in run_cli(data_directory, "doctor").stdout


def test_calibration_excludes_duplicate_speakers(repository):
    for speaker_id, speaker in (
        ("1001", "man"),
        ("1002", "woman"),
        ("1003", "other-man"),
        ("1004", "man"),
    ):
        enrol_speaker(repository, speaker_id, speaker)
    result = json.loads(
        run_cli(repository.store.settings.data_dir, "calibrate", "--set", "--json").stdout
    )
    assert run_call(repository, ["1002#"], load_audio("woman", 6)).verdict[0] == "accept"
    assert (result["set_aside"], result["pairs"]) == ([["1001", "1004"]], 10)


def test_threshold_with_high_false_reject_rate_is_refused(repository):
    from dataclasses import replace

    from agent.errors import InputError
    from agent.service import calibration

    enrol_speaker(repository, "1001")
    enrol_speaker(repository, "1002", "woman")
    enrol_speaker(repository, "1003", "other-man")
    result = calibration.calibrate_threshold(repository, alias_groups=[["1001", "1003"]])
    assert (result.set_aside, result.owners_turned_away < 0.5) == ([("1001", "1003")], True)
    strict_result = replace(result, suggested_threshold=9, owners_turned_away_if_set=0.6)
    with pytest.raises(InputError, match="would reject about 60% of target speakers"):
        calibration.apply_calibration(repository, "test", strict_result)
    assert run_call(repository, ["1002#"], load_audio("woman", 6)).verdict[0] == "accept"
