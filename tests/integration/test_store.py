"""Keys, encryption, the cache, erasure, backups and the stored format."""

import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pyotp
import pytest
import redis
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from agent.dialogue.config import Destinations
from agent.errors import InputError, NotFound
from agent.records import CallQuery
from agent.service import (
    accounts,
    approvals,
    call_history,
    duplicates,
    maintenance,
    pilot,
    provisioning,
    speakers,
    undo,
    verdicts,
    watchlist,
)
from agent.service.model_repository import ModelRepository
from agent.service.provisioning import Invitation
from agent.service.verification import verify_recordings
from agent.settings import Settings
from agent.store import calls, enrolments, schema
from agent.store.speakers import list_speakers
from agent.store.store import DAY_S, Store
from testbed.server_process import PEHCHAN_COMMAND, build_environment, find_free_port
from tests.scripted import run_call
from tests.support import (
    FakeClock,
    build_unshare_command,
    enrol_speaker,
    find_call,
    find_program,
    load_audio,
    run_maintenance,
)


def verify_speaker(repository, speaker_id, voice="man"):
    return verify_recordings(repository, "test", speaker_id, load_audio(voice, 8)).reason


def create_host_settings(store, directory, **settings):
    """Return settings for a new host that has only the key and the journal."""
    directory.mkdir()
    for path in (store.keyring.path, store.journal.path):
        shutil.copy(path, directory)
    return Settings(data_dir=directory, **settings)


def test_migrations_match_schema(store):
    with store.read() as connection:
        differences = compare_metadata(MigrationContext.configure(connection), schema.metadata)
    expected = [] if store.database.file else ["ix_calls_exported"]
    assert [change[1].name for change in differences] == expected


def test_format_1_data_directory_is_migrated(tmp_path):
    """tests/data/format-1 must never change. Its README lists the contents."""
    directory = shutil.copytree(Path(__file__).parents[1] / "data/format-1", tmp_path / "data")
    repository = ModelRepository(Store(Settings(data_dir=directory), FakeClock(1_800_700_000.0)))
    stored_speakers = list_speakers(repository.store)
    assert [(s.id, s.state, s.phones) for s in stored_speakers] == [
        ("0012345", "enrolled", ()),
        ("3520212345671", "enrolled", ("+923001234567",)),
        ("5555", "opted_out", ()),
        ("7777", "invited", ()),
    ]
    assert stored_speakers[0].refreshed_at
    assert (
        verify_speaker(repository, "0012345")
        == verify_speaker(repository, "3520212345671", "woman")
        == "voice_match"
    )
    assert verify_speaker(repository, "0012345", "other-man") == "watchlist"
    assert (
        verify_recordings(repository, "test", "0012345", load_audio("man", 6, 6)).reason == "replay"
    )
    assert speakers.get_profile(repository.store, "test", "0012345").lockout.attempts_left == 4
    assert [c.outcome for c in calls.search_calls(repository.store, CallQuery(), 9)] == [
        "reject",
        "accept",
    ]
    assert run_call(repository, ["9999#"], load_audio("other-man", 6)).record.flagged
    code = (directory / "code.txt").read_text().strip()
    assert (
        run_call(repository, ["*", "7777#", f"{code}#", "1"], load_audio("woman")).verdict[0]
        == "enrolled"
    )


@pytest.mark.parametrize("stored_format", [2, 3])
def test_format_2_and_3_data_directories_are_migrated(tmp_path, stored_format):
    """These directories must never change. Their README lists the contents."""
    directory = shutil.copytree(
        Path(__file__).parents[1] / f"data/format-{stored_format}", tmp_path / "data"
    )
    repository = ModelRepository(Store(Settings(data_dir=directory), FakeClock(1_800_700_000.0)))
    assert [s.state for s in list_speakers(repository.store)] == [
        "enrolled",
        "enrolled",
        "opted_out",
        "invited",
    ]
    assert (
        verify_speaker(repository, "0012345")
        == verify_speaker(repository, "3520212345671", "woman")
        == "voice_match"
    )
    store = repository.store
    with store.read() as connection:
        assert len(enrolments.read_recordings(store, connection, store.get_ref("0012345"))[1]) == 2
    for speaker_id, voice, utterance_index in (
        ("0012345", "man", 7),
        ("3520212345671", "woman", 6),
    ):
        assert (
            verify_recordings(
                repository, "test", speaker_id, load_audio(voice, utterance_index, utterance_index)
            ).reason
            == "replay"
        )
    records = calls.search_calls(repository.store, CallQuery(), 9)
    assert [c.details.confirmed_by for c in records] == [None, None, None, "clerk", None]
    assert records[0].pbx_call == "pbx-1" and pilot.list_unlabelled(repository.store) == []
    assert [mark.marked_by for mark in watchlist.list_entries(repository.store)] == ["clerk"]
    assert accounts.log_in(repository.store, "clerk", "correct horse battery", "127.0.0.1")
    assert maintenance.check_clock(repository.store) is None
    assert run_call(repository, ["9999#"], load_audio("other-man", 6)).record.flagged
    code = (directory / "code.txt").read_text().strip()
    assert (
        run_call(repository, ["*", "7777#", f"{code}#", "1"], load_audio("woman")).verdict[0]
        == "enrolled"
    )


def test_format_4_data_directory_opens_and_its_journal_applies(tmp_path):
    fixtures, clock = Path(__file__).parents[1] / "data", FakeClock(1_800_700_000.0)
    data_directory = shutil.copytree(fixtures / "format-4", tmp_path / "data")
    repository = ModelRepository(Store(Settings(data_dir=data_directory), clock))
    assert verify_speaker(repository, "0012345") == "voice_match"
    assert verify_speaker(repository, "3520212345671", "woman") == "suspended"
    speakers.resume_speaker(repository.store, "test", "3520212345671")
    assert verify_speaker(repository, "3520212345671", "woman") == "voice_match"
    assert (
        verify_recordings(repository, "test", "8888", load_audio("woman", 9)).reason
        == "voice_match"
    )
    assert accounts.log_in(repository.store, "clerk", "correct horse battery", "127.0.0.1")
    assert [mark.marked_by for mark in watchlist.list_entries(repository.store)] == ["clerk"]

    for stored_format in (3, 4):
        data_directory = shutil.copytree(
            fixtures / "format-4", tmp_path / f"restored-{stored_format}"
        )
        (data_directory / "pehchan.db").unlink()
        settings, backup = Settings(data_dir=data_directory), fixtures / f"format-{stored_format}"
        report = maintenance.restore_backup(
            settings, "test", backup / "pehchan.db", (), stored_format == 3
        )
        restored = ModelRepository(Store(settings, clock))
        assert verify_speaker(restored, "3520212345671", "woman") == "suspended"
        assert report.lost_speaker_count == (stored_format == 3)


def test_format_5_data_directory_opens(tmp_path):
    directory = shutil.copytree(Path(__file__).parents[1] / "data/format-5", tmp_path / "data")
    store = Store(Settings(data_dir=directory), clock := FakeClock(1_800_700_000.0))
    repository = ModelRepository(store)
    assert verify_speaker(repository, "0012345") == "voice_match"
    assert verify_speaker(repository, "8888", "woman") == "suspended"
    (request,) = approvals.list_requests(store, "test")
    approvals.approve_request(store, "test", request.number, lambda: repository)
    assert not speakers.get_profile(store, "test", "8888").speaker.is_suspended
    (pair,) = duplicates.list_pairs(store, "test")
    assert {pair.id, pair.other_id} == {"8888", "3520212345671"}
    undo.revert_speaker(store, "test", "3520212345671", False)
    assert speakers.get_profile(store, "test", "3520212345671").speaker.phones == ("+923001234567",)
    code = pyotp.TOTP("JBSWY3DPEHPK3PXPJBSWY3DPEHPK3PXP").at(int(clock()))
    assert not accounts.log_in(store, "clerk", "correct horse battery", "127.0.0.1")
    assert accounts.log_in(store, "clerk", "correct horse battery", "127.0.0.1", code)
    (key,) = [item for item in accounts.list_accounts(store) if item.kind == "key"]
    assert ([*key.networks], key.expires_at) == (["10.0.0.0/8"], 1_800_696_000 + 30 * 86400)
    with store.read() as connection:
        assert len(connection.execute(schema.callbacks.select()).all()) == 1
        events = connection.execute(schema.webhook_events.select()).all()
    assert events and all(store.decrypt_row(schema.webhook_events, row) for row in events)


def test_format_3_calibration_survives_migration(tmp_path):
    data_directory = shutil.copytree(Path(__file__).parents[1] / "data/format-3", tmp_path / "data")
    with closing(sqlite3.connect(data_directory / "pehchan.db")) as database, database:
        database.execute("UPDATE calibrations SET shift = 0.6 WHERE engine = 'neural-a42f3c7f'")
    assert (
        ModelRepository(Store(Settings(data_dir=data_directory)))
        .get_operating_point()
        .threshold_offset
        == 0.6
    )


def test_expired_format_1_voiceprint_is_restored_from_backup(tmp_path):
    original = Path(__file__).parents[1] / "data/format-1"
    directory = shutil.copytree(original, tmp_path / "data")
    with closing(sqlite3.connect(directory / "pehchan.db")) as database:
        database.executescript(
            """INSERT INTO erasures SELECT ref, 1.9e9 FROM speakers WHERE id = '0012345';
            DELETE FROM recordings WHERE ref IN (SELECT ref FROM erasures);
            UPDATE speakers SET state = 'expired', revision = NULL WHERE id = '0012345'"""
        )
    assert (
        maintenance.restore_backup(
            Settings(data_dir=directory), "test", original / "pehchan.db"
        ).voiceprint_count
        == 1
    )
    assert (
        verify_speaker(ModelRepository(Store(Settings(data_dir=directory))), "0012345")
        == "voice_match"
    )


def test_missing_or_wrong_key_fails_startup_and_is_not_replaced(store, tmp_path):
    key_path = store.keyring.path
    key_path.unlink()
    with pytest.raises(InputError, match=r"its key .* is missing"):
        Store(store.settings)
    assert not key_path.exists()
    shutil.copy(Store(Settings(data_dir=tmp_path / "other")).keyring.path, key_path)
    with pytest.raises(InputError, match="wrong key"):
        Store(store.settings)
    key_path.write_text("hunter2")
    with pytest.raises(InputError, match="not a Pehchan key file"):
        Store(store.settings)


def test_newer_format_is_rejected(store):
    with store.write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '999'")
    with pytest.raises(InputError, match="later release"):
        Store(store.settings)


def test_recordings_moved_to_another_speaker_are_rejected(repository):
    enrol_speaker(repository, "1234")
    enrol_speaker(repository, "6666", "other-man")
    table, ref = schema.recordings, repository.store.get_ref
    with repository.store.write() as connection:
        connection.execute(table.delete().where(table.c.ref == ref("1234")))
        connection.execute(table.update().values(ref=ref("1234")))
    assert run_call(repository, ["1234#"], load_audio("other-man", 6)).verdict == (
        "unsure",
        "service_error",
    )


@pytest.fixture
def redis_site(tmp_path, redis_server):
    process, port = redis_server("--requirepass", "s3cret")
    url = f"redis://:s3cret@127.0.0.1:{port}"
    repository = ModelRepository(Store(Settings(data_dir=tmp_path, redis_url=url)))
    enrol_speaker(repository, "1234")
    enrol_speaker(repository, "6666", "other-man")
    repository.load_voiceprints(list_speakers(repository.store))
    return repository, redis.Redis.from_url(url, protocol=2), process


def test_swapped_or_injected_cache_value_is_rejected(redis_site):
    repository, client, _ = redis_site
    victim, impostor = (f"pehchan:voice:{repository.store.get_ref(i)}" for i in ("1234", "6666"))
    (field,) = client.hkeys(victim)
    for injected in (*client.hvals(impostor), b"junk", b""):
        client.hset(victim, field, injected)
        assert (
            run_call(repository, ["1234#"], load_audio("other-man", 6)).verdict[1]
            == "voice_mismatch"
        )
    client.set(victim, "not even a hash")
    assert run_call(repository, ["1234#"], load_audio("man", 6)).verdict[0] == "accept"


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_calls_succeed_when_redis_is_killed_or_suspended(redis_site, signal_number):
    repository, _, process = redis_site
    process.send_signal(signal_number)
    assert run_call(repository, ["1234#"], load_audio("man", 6)).verdict[0] == "accept"


def test_redis_sentinel_discovery(tmp_path, redis_server):
    _, port = redis_server("--requirepass", "s3cret")
    config = tmp_path / "sentinel.conf"
    config.write_text(
        f"requirepass s3cret\nsentinel monitor main 127.0.0.1 {port} 1\n"
        "sentinel auth-pass main s3cret\n"
    )
    _, sentinel = redis_server(str(config), "--sentinel")
    url = f"redis+sentinel://:s3cret@127.0.0.1:{find_free_port()},127.0.0.1:{sentinel}/main/2"
    cache = Store(Settings(data_dir=tmp_path, redis_url=url)).cache
    cache.set_value("ref", "version", b"model")
    assert cache.get_values([("ref", "version")]) == [b"model"]
    assert redis.Redis("127.0.0.1", port, 2, "s3cret", protocol=2).dbsize() == 1


def test_redis_over_tls(tmp_path, redis_server, certificate):
    find_program("redis-server")  # the bundled build has no TLS
    cert, key, port = *certificate, find_free_port()
    tls_options = ["--tls-cert-file", cert, "--tls-key-file", key, "--tls-auth-clients", "no"]
    redis_server("--tls-port", str(port), *tls_options)
    for query, is_trusted in ((f"?ssl_ca_certs={cert}", True), ("", False)):
        url = f"rediss://127.0.0.1:{port}{query}"
        assert Store(Settings(data_dir=tmp_path, redis_url=url)).cache.is_available() is is_trusted


def test_delete_removes_ciphertext_from_files_and_cache(redis_site):
    repository, client, _ = redis_site
    run_call(repository, ["1234#"], load_audio("man", 6))
    run_call(repository, ["1234#"], load_audio("man", 6))
    ref = repository.store.get_ref("1234")
    with repository.store.read() as connection:
        ciphertexts = [
            v
            for t in schema.ENCRYPTED_TABLES
            for v in connection.scalars(sa.select(t.c.sealed).where(t.c.ref == ref))
        ]
    assert len(ciphertexts) == 6
    speakers.delete_speaker(repository.store, "test", "1234")
    file_bytes = b"".join(
        path.read_bytes() for path in repository.store.settings.data_dir.glob("pehchan.db*")
    )
    assert not any(
        value[offset : offset + 24] in file_bytes
        for value in ciphertexts
        for offset in (20, len(value) // 2, -30)
    )
    assert client.keys() == [f"pehchan:voice:{repository.store.get_ref('6666')}".encode()]


def test_opt_out_persists_after_delete(repository):
    enrol_speaker(repository, "1234")
    speakers.opt_out_speaker(repository.store, "test", "1234")
    speakers.delete_speaker(repository.store, "test", "1234")
    assert run_call(repository, ["1234#"], load_audio("man", 6)).verdict == ("reject", "opted_out")
    with repository.store.read() as connection:
        assert not any(connection.execute(t.select()).first() for t in schema.ENCRYPTED_TABLES[1:])
    with pytest.raises(InputError, match="opted out"):
        enrol_speaker(repository, "1234")
    assert provisioning.invite_speaker(
        repository.store, "test", Invitation("1234", any_phone=True), opt_in=True
    )


def test_key_rotation_is_reloaded_and_invalidates_old_key(repository, tmp_path):
    enrol_speaker(repository, "1234")
    watchlist.mark_call(
        repository, "test", run_call(repository, ["1234#"], load_audio("other-man")).record.id
    )
    old_key = repository.store.keyring.path.read_bytes()
    staff_store = Store(repository.store.settings, repository.store.clock)
    assert maintenance.rotate_key(staff_store, "test") == 5
    maintenance.retire_keys(staff_store, "test")
    assert old_key not in repository.store.keyring.path.read_bytes()
    assert run_call(repository, ["1234#"], load_audio("man", 6)).verdict[0] == "accept"
    repository.store.keyring.path.write_bytes(old_key)
    with pytest.raises(InputError, match="wrong key"):
        Store(repository.store.settings)


def test_backup_restores_on_new_host(repository, tmp_path, postgres_url, database_url):
    enrol_speaker(repository, "1234", phones=["03001234567"])
    run_call(repository, ["1234#"], load_audio("other-man"), number="+923001234567")
    maintenance.create_backup(repository.store, "test", tmp_path / "backup")
    assert (
        repository.store.keyring.path.read_bytes().strip() not in (tmp_path / "backup").read_bytes()
    )
    other_backend_url = None if database_url else postgres_url
    settings = create_host_settings(
        repository.store, tmp_path / "new", database_url=other_backend_url
    )
    assert maintenance.restore_backup(settings, "test", tmp_path / "backup").voiceprint_count == 1
    restored = ModelRepository(Store(settings, repository.store.clock))
    assert verify_speaker(restored, "1234") == "voice_match"
    assert speakers.get_profile(restored.store, "test", "1234").lockout.attempts_left == 4
    assert (
        len(calls.search_calls(restored.store, CallQuery(restored.store.get_ref("1234")), 9)) == 1
    )


def test_backup_excludes_enrolment_codes_and_verdict_tokens(repository, tmp_path):
    enrol_speaker(repository, "1234")
    provisioning.invite_speaker(repository.store, "test", Invitation("7777", any_phone=True))
    caller = run_call(repository, ["1234#"], load_audio("man", 6), to=Destinations("sip:yes@desk"))
    token = caller.transferred_to.rpartition("=")[2]
    maintenance.create_backup(repository.store, "test", tmp_path / "backup")
    settings = create_host_settings(repository.store, tmp_path / "new", database_url=None)
    assert maintenance.restore_backup(settings, "test", tmp_path / "backup").voiceprint_count == 1
    restored = Store(settings, repository.store.clock)
    assert find_call(restored, caller.record.id) == find_call(repository.store, caller.record.id)
    assert speakers.get_profile(restored, "test", "7777").code_expires_at is None
    with pytest.raises(NotFound):
        verdicts.redeem_verdict(restored, "test", token)
    assert verdicts.redeem_verdict(repository.store, "test", token)[1] == "1234"


def test_restore_skips_used_codes_and_revoked_voiceprints(repository, tmp_path, clock):
    for speaker_id in ("1111", "2222", "3333", "4444"):
        enrol_speaker(repository, speaker_id)
    code = provisioning.invite_speaker(repository.store, "test", Invitation("7777", any_phone=True))
    dtmf_inputs = ["*", "7777#", f"{code}#", "1"]
    maintenance.create_backup(repository.store, "test", tmp_path / "backup")
    clock.sleep(60)
    run_call(repository, dtmf_inputs, load_audio("woman", 1, 5))
    speakers.delete_speaker(repository.store, "test", "1111")
    speakers.opt_out_speaker(repository.store, "test", "2222")
    enrol_speaker(repository, "3333", "woman", replace=True)
    with repository.store.write() as connection:
        update = schema.recordings.update().where(
            schema.recordings.c.ref == repository.store.get_ref("4444")
        )
        connection.execute(update.values(sealed=b"bit rot"))
    maintenance.restore_backup(repository.store.settings, "test", tmp_path / "backup")
    reasons = [verify_speaker(repository, i) for i in ("1111", "2222", "3333", "4444")]
    assert reasons == ["unknown_id", "opted_out", "voice_mismatch", "voice_match"]
    assert verify_speaker(repository, "7777", "woman") == "voice_match"
    assert run_call(repository, dtmf_inputs, load_audio("other-man")).verdict == (
        "not_enrolled",
        "wrong_code",
    )


@pytest.mark.parametrize("size_ratio", [0.6, 1.4])
def test_backup_on_small_disk_is_complete_or_fails(tmp_path, size_ratio):
    repository = ModelRepository(Store(Settings(data_dir=tmp_path / "data")))
    for speaker_id in range(1000, 1010):
        enrol_speaker(repository, str(speaker_id))
    repository.store.close()
    size = int(size_ratio * (tmp_path / "data/pehchan.db").stat().st_size)
    (tmp_path / "disk").mkdir()
    script = f'mount -t tmpfs -o size={size} none disk && "$@" backup disk/b && "$@" restore disk/b'
    result = subprocess.run(
        [*build_unshare_command("mount"), f"{script}; ls -A disk", "sh", *PEHCHAN_COMMAND],
        env=build_environment(data_dir=tmp_path / "data"),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    if size_ratio > 1:
        assert (result.stderr, "Restored" in result.stdout) == ("", True)
    else:
        assert result.stderr == "pehchan: cannot write disk/b: database or disk is full\n"
        assert not result.stdout


def test_invalid_backup_file_is_rejected(store, tmp_path):
    (tmp_path / "notes").write_text("not a database" * 100)
    with pytest.raises(InputError, match="not a Pehchan backup"):
        maintenance.restore_backup(store.settings, "test", tmp_path / "notes")


def test_decisions_are_purged_after_a_year(repository, clock):
    run_call(repository)
    clock.sleep(200 * DAY_S)
    recent_id = run_call(repository).record.id
    clock.sleep(166 * DAY_S)
    run_maintenance(repository.store)
    assert [c.id for c in calls.iterate_calls(repository.store, CallQuery())] == [recent_id]
    assert sum(tally.calls for tally in call_history.count_by_period(repository.store, 0, 24)) == 1


def test_concurrent_first_runs_create_one_key(tmp_path):
    commands = [
        [*PEHCHAN_COMMAND, "speakers", "invite", f"100{n}", "--any-phone"] for n in range(3)
    ]
    processes = [
        subprocess.Popen(c, env=build_environment(data_dir=tmp_path / "new")) for c in commands
    ]
    assert [process.wait(60) for process in processes] == [0] * 3
    assert len(list_speakers(Store(Settings(data_dir=tmp_path / "new")))) == 3
    assert all(path.stat().st_mode & 0o077 == 0 for path in tmp_path.rglob("*"))
