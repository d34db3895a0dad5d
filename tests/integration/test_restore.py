"""A restore applies every later erasure and revocation, whatever the order of the backups."""

import os
import random
import shutil
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import sqlalchemy as sa

from agent.errors import DatabaseError, InputError, OptionRequired
from agent.policy.roles import Role
from agent.service import accounts, maintenance, provisioning, speakers, watchlist
from agent.service.model_repository import ModelRepository
from agent.service.provisioning import Invitation
from agent.service.verification import verify_recordings
from agent.settings import Settings
from agent.store import attempts, call_audio, enrolments, journal, schema
from agent.store import call_audio as stored_watchlist
from agent.store import speakers as stored_speakers
from agent.store.store import Store
from tests.support import PASSWORD, enrol_speaker, load_audio, run_cli

PHONES = ("+923001234567", "+923007654321", "+923005555555")
FORMAT_3_DIRECTORY = Path(__file__).parents[1] / "data/format-3"


def store_voiceprint(store, speaker_id, audio=b"voice"):
    """Enrol placeholder audio, which is enough for a test that scores nothing."""
    with store.write() as connection:
        invitation = Invitation(speaker_id, PHONES[:2])
        ref = provisioning.register_speaker(store, connection, invitation, True, True)
        enrolments.save_enrolment(store, connection, ref, {"a": [audio]}, {"a": [b"print"]}, "test")


def mark_call(store, call_id):
    with store.write() as connection:
        call_audio.save_audio(
            store, connection, call_id, "ref", call_audio.FRAUD, {"a": [b"thief"]}
        )
        stored_watchlist.add_watchlist_entry(store, connection, call_id, call_id, "test", False)


def create_backup(store, name="backup"):
    path = store.settings.data_dir.parent / name
    maintenance.create_backup(store, "test", path)
    return path


def drop_database(store):
    if store.database.file:
        store.close()
        for path in store.settings.data_dir.glob("pehchan.db*"):
            path.unlink()
    else:
        with store.database.begin_write() as connection:
            connection.exec_driver_sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        store.close()


def restore_backup(store, path, **options):
    return maintenance.restore_backup(store.settings, "test", path, **options)


def reopen_store(store):
    return closing(Store(store.settings, store.clock))


def get_speakers(store):
    return {speaker.id: speaker for speaker in stored_speakers.list_speakers(store)}


def read_state(store):
    """Return the stored state that determines who is accepted."""
    tables = (schema.phones, schema.accounts, schema.marks, schema.recordings, schema.suspects)
    with store.read() as connection:
        state = {t.name: sorted(map(tuple, connection.execute(t.select()))) for t in tables}
    return state | {
        s.id: (s.state, s.any_phone, s.enrolled_at, s.suspended_at is not None)
        for s in stored_speakers.list_speakers(store)
    }


@contextmanager
def fail_commit(store, error):
    def raise_error(_):
        raise error

    sa.event.listen(store.database.engine, "commit", raise_error)
    with pytest.raises(type(error)):
        yield
    sa.event.remove(store.database.engine, "commit", raise_error)
    store.close()


@pytest.mark.parametrize("has_journal", [True, False])
def test_later_backup_supersedes_an_earlier_one(repository, clock, has_journal):
    store = repository.store
    for speaker_id in ("1111", "2222", "3333"):
        enrol_speaker(repository, speaker_id)
    monday_backup = create_backup(store, "monday")
    clock.sleep(86400)
    speakers.delete_speaker(store, "test", "1111")
    speakers.opt_out_speaker(store, "test", "2222")
    enrol_speaker(repository, "3333", "woman", replace=True)
    key = accounts.add_api_key(store, "test", "desk", Role.VERDICT)
    with store.write() as connection:
        for index in range(5):
            attempts.record_failure(connection, "subject", f"call-{index}", clock())
    tuesday_backup = create_backup(store, "tuesday")
    drop_database(store)
    if not has_journal:
        store.journal.path.unlink()
    for path in (monday_backup, tuesday_backup):
        restore_backup(store, path, allow_incomplete_journal=not has_journal)
    with reopen_store(store) as restored_store:
        claims = [("1111", "man"), ("2222", "man"), ("3333", "man"), ("3333", "woman")]
        restored_repository = ModelRepository(restored_store)
        reasons = [
            verify_recordings(restored_repository, "test", i, load_audio(v, 8)).reason
            for i, v in claims
        ]
        assert reasons == ["unknown_id", "opted_out", "voice_mismatch", "voice_match"]
        assert accounts.find_by_key(restored_store, key).name == "desk"
        with restored_store.read() as connection:
            assert attempts.get_lockout_status(connection, "subject", clock()).locked


def test_restore_after_database_loss_applies_every_revocation(store):
    for speaker_id in ("1111", "2222", "3333", "4444", "5555"):
        store_voiceprint(store, speaker_id)
    rolled_back_ref, suspended_ref = store.get_ref("4444"), store.get_ref("5555")
    with store.write() as connection:
        enrolments.add_adaptation(
            store, connection, rolled_back_ref, {"a": [b"x"]}, enrolments.ACCEPTED, "call-1"
        )
        enrolments.add_adaptation(
            store, connection, suspended_ref, {"a": [b"x"]}, enrolments.ACCEPTED, "call-2"
        )
        call_audio.save_audio(
            store, connection, "pilot", suspended_ref, call_audio.PILOT, {"a": [b"x"]}
        )
        call_audio.save_audio(
            store, connection, "theft", suspended_ref, call_audio.REJECTED, {"a": [b"x"]}
        )
    mark_call(store, "unmarked")
    names = ("removed", "reissued", "demoted")
    keys = [accounts.add_api_key(store, "test", name, Role.ADMIN) for name in names]
    for name in ("reset", "unchanged"):
        accounts.add_account(store, "test", name, Role.ADMIN, PASSWORD)
    path = create_backup(store)

    speakers.delete_speaker(store, "test", "1111")
    speakers.opt_out_speaker(store, "test", "2222")
    store_voiceprint(store, "3333", b"replacement")
    speakers.roll_back_model(store, "test", "4444")
    provisioning.set_phones(store, "test", Invitation("4444", PHONES[1:]))
    speakers.opt_out_speaker(store, "test", "6666")
    store_voiceprint(store, "7777")
    with store.write() as connection:
        enrolments.suspend_voiceprint(store, connection, suspended_ref, "fraud")
        enrolments.revert_adaptation(store, connection, suspended_ref, "call-2")
        stored_watchlist.add_watchlist_entry(store, connection, "theft", "theft", "test", False)
        call_audio.erase_pilot_audio(connection)
    watchlist.unmark_call(store, "test", "unmarked")
    mark_call(store, "lost")
    for name in names[:2]:
        accounts.remove_account(store, "test", name)
    accounts.add_api_key(store, "test", "reissued", Role.ADMIN)
    accounts.set_role(store, "test", "demoted", Role.WATCH)
    accounts.reset_password(store, "test", "reset", "another long password")
    drop_database(store)

    report = restore_backup(store, path)
    assert (report.ids_without_voiceprint, report.ids_missing_phones) == (["3333"], ["4444"])
    assert (report.disabled_accounts, report.journal_gap) == (["reset"], None)
    assert report.lost_speaker_count == report.lost_account_count == report.lost_mark_count == 1
    with reopen_store(store) as restored_store:
        speakers_by_id = get_speakers(restored_store)
        assert {
            i: (s.state, s.phones, bool(s.suspended_at)) for i, s in speakers_by_id.items()
        } == {
            "2222": ("opted_out", (), False),
            "3333": ("invited", PHONES[:2], False),
            "4444": ("enrolled", PHONES[1:2], False),
            "5555": ("enrolled", PHONES[:2], True),
        }
        state = read_state(restored_store)
        assert [row[2] for row in state["recordings"]] == ["enrolment"] * 2
        assert [row[0] for row in state["suspects"]] == [row[0] for row in state["marks"]]
        assert [row[0] for row in state["marks"]] == ["theft"]
        roles = [
            (account := accounts.find_by_key(restored_store, key)) and account.role for key in keys
        ]
        assert roles == [None, None, Role.WATCH]
        assert accounts.log_in(restored_store, "reset", PASSWORD, "127.0.0.1") is None
        assert accounts.log_in(restored_store, "unchanged", PASSWORD, "127.0.0.1")
        with pytest.raises(OptionRequired, match="6666 has opted out"):
            provisioning.invite_speaker(restored_store, "test", Invitation("6666", any_phone=True))
    text = store.journal.path.read_text()
    assert not any(value in text for value in ('"4444"', PHONES[1][3:], "demoted", "argon2"))


def apply_random_change(store, generator, index):
    speaker_id, name = generator.choice(["1111", "2222", "3333"]), generator.choice("ab")
    speaker = get_speakers(store).get(speaker_id)
    phone_numbers = tuple(sorted(generator.sample(PHONES, generator.randrange(3))))
    invitation = Invitation(speaker_id, phone_numbers, not phone_numbers)

    def change_voiceprint(function, *arguments):
        if speaker and speaker.revision:
            with store.write() as connection:
                function(store, connection, speaker.ref, *arguments)

    actions = [
        *[lambda: store_voiceprint(store, speaker_id, b"%d" % index)] * 3,
        *[
            lambda: change_voiceprint(
                enrolments.add_adaptation, {"a": [b"x"]}, enrolments.ACCEPTED, f"c{index}"
            )
        ]
        * 2,
        lambda: change_voiceprint(enrolments.suspend_voiceprint, "fraud"),
        lambda: speakers.resume_speaker(store, "test", speaker_id),
        lambda: speakers.roll_back_model(store, "test", speaker_id),
        lambda: speakers.delete_speaker(store, "test", speaker_id),
        lambda: speakers.opt_out_speaker(store, "test", speaker_id),
        lambda: provisioning.invite_speaker(store, "test", invitation, True, True),
        lambda: provisioning.set_phones(store, "test", invitation),
        lambda: accounts.add_api_key(store, "test", name, Role.ADMIN),
        lambda: accounts.set_role(store, "test", name, generator.choice([*Role])),
        lambda: accounts.remove_account(store, "test", name),
        lambda: mark_call(store, f"m{index}"),
        lambda: [
            watchlist.unmark_call(store, "test", m.call_id)
            for m in watchlist.list_entries(store)[-1:]
        ],
    ]
    try:
        generator.choice(actions)()
    except InputError as error:
        assert error.kind in ("", "not_found", "name_taken", "needs_opt_in")


@pytest.mark.parametrize("seed", range(int(os.environ.get("RESTORE_SEEDS", 4))))
def test_backups_restored_in_any_order_converge(store, clock, seed):
    generator, paths = random.Random(seed), []
    for index in range(60):
        clock.sleep(generator.choice([1, 60, 3600]))
        apply_random_change(store, generator, index)
        if index % 15 == 14:
            paths.append(create_backup(store, f"backup-{index}"))
    expected = read_state(store)
    restore_backup(store, paths[0])
    assert read_state(store) == expected
    drop_database(store)
    if seed % 2:
        store.journal.path.unlink()
    for path in generator.sample(paths, len(paths)):
        restore_backup(store, path, allow_incomplete_journal=bool(seed % 2))
    with reopen_store(store) as restored_store:
        assert read_state(restored_store) == expected


def test_erasure_applies_when_the_clock_went_backwards(store, clock):
    store_voiceprint(store, "1111")
    path = create_backup(store)
    clock.sleep(-86400)
    speakers.delete_speaker(store, "test", "1111")
    drop_database(store)
    assert restore_backup(store, path).voiceprint_count == 0


@pytest.mark.parametrize("fault", ["missing", "older_copy", "restarted", "damaged", "truncated"])
def test_incomplete_journal_stops_the_restore_until_allowed(store, fault):
    journal_path = store.journal.path
    for speaker_id in ("1111", "2222"):
        store_voiceprint(store, speaker_id)
    older_copy = journal_path.read_bytes()
    path = create_backup(store)
    speakers.delete_speaker(store, "test", "1111")
    if fault in ("missing", "restarted"):
        journal_path.unlink()
    elif fault == "older_copy":
        journal_path.write_bytes(older_copy)
    else:
        journal_path.write_bytes(journal_path.read_bytes().replace(b"deleted", b"delated"))
    if fault in ("restarted", "damaged"):
        speakers.roll_back_model(store, "test", "2222")
    drop_database(store)
    with pytest.raises(InputError, match=r"journal is (missing|incomplete).*cannot be known"):
        restore_backup(store, path)
    with pytest.raises(InputError, match="database is missing"):
        Store(store.settings)
    report = restore_backup(store, path, allow_incomplete_journal=True)
    assert report.journal_gap
    assert report.voiceprint_count == (1 if fault == "restarted" else 2)  # A new file is seeded.


def test_current_database_needs_no_journal(store):
    store_voiceprint(store, "1111")
    path = create_backup(store)
    speakers.delete_speaker(store, "test", "1111")
    store.journal.path.unlink()
    assert restore_backup(store, path).journal_gap is None
    assert get_speakers(store) == {}


@pytest.mark.parametrize("is_database_lost", [False, True])
def test_uncommitted_erasure_is_not_applied(store, is_database_lost):
    store_voiceprint(store, "1111")
    path = create_backup(store)
    with fail_commit(store, KeyboardInterrupt()):
        speakers.delete_speaker(store, "test", "1111")
    assert len(store.journal.read().in_doubt) == 1
    if is_database_lost:
        create_backup(store, "later")  # This resolves the record in doubt.
        drop_database(store)
    restore_backup(store, path)
    with reopen_store(store) as restored_store:
        assert get_speakers(restored_store)["1111"].state == "enrolled"


def test_change_in_doubt_revokes_but_never_grants(store):
    for speaker_id in ("1111", "2222"):
        store_voiceprint(store, speaker_id)
    with store.write() as connection:
        enrolments.suspend_voiceprint(store, connection, store.get_ref("2222"), "fraud")
    path = create_backup(store)
    for change, speaker_id in (
        (speakers.delete_speaker, "1111"),
        (speakers.resume_speaker, "2222"),
    ):
        with fail_commit(store, KeyboardInterrupt()):
            change(store, "test", speaker_id)
    drop_database(store)
    assert restore_backup(store, path).in_doubt_count >= 2
    with reopen_store(store) as restored_store:
        assert {i: bool(s.suspended_at) for i, s in get_speakers(restored_store).items()} == {
            "2222": True
        }


def test_change_is_refused_if_the_journal_cannot_be_synced(store, monkeypatch):
    def fail_fsync(_):
        raise OSError(28, "No space left on device")

    store_voiceprint(store, "1111")
    monkeypatch.setattr(journal.os, "fsync", fail_fsync)
    with pytest.raises(DatabaseError, match=r"cannot write the journal .*No space left"):
        speakers.delete_speaker(store, "test", "1111")
    assert "1111" in get_speakers(store)


def test_batch_costs_one_fsync_and_a_dry_run_none(store, monkeypatch):
    def make_batch(prefix):
        return [Invitation(str(n), (f"+92{prefix}000{n}",)) for n in range(1000, 1200)]

    store_voiceprint(store, "9999")
    descriptors = []
    monkeypatch.setattr(journal.os, "fsync", descriptors.append)
    provisioning.invite_speakers(store, "test", store.clock() + 60, make_batch("300"))
    provisioning.update_phones(store, "test", True, make_batch("301"))
    assert descriptors == []
    provisioning.update_phones(store, "test", False, make_batch("301"))
    assert len(descriptors) == 1


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_restore_needs_the_journal_of_every_host(store, tmp_path):
    (tmp_path / "second").mkdir()
    shutil.copy(store.keyring.path, tmp_path / "second")
    settings = store.settings.model_copy(update={"data_dir": tmp_path / "second"})
    store_voiceprint(store, "1111")
    with closing(Store(settings, store.clock)) as second_store, second_store.acquire_usage_lock():
        path = create_backup(store)
        speakers.delete_speaker(second_store, "test", "1111")
    drop_database(store)
    with pytest.raises(InputError, match="another host's"):
        restore_backup(store, path)
    assert (
        restore_backup(store, path, journal_paths=[second_store.journal.path]).voiceprint_count == 0
    )


def test_journal_is_in_the_data_directory_if_the_key_directory_is_read_only(tmp_path, monkeypatch):
    store = Store(Settings(data_dir=tmp_path / "data", key_file=tmp_path / "site.key"))
    assert store.journal.path == tmp_path / "site.journal"
    monkeypatch.setattr(journal.os, "access", lambda *_: False)  # Root ignores permissions.
    store_voiceprint(store, "1111")
    assert [*tmp_path.rglob("*.journal")] == [tmp_path / "data/site.journal"]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_format_3_backups_converge(tmp_path, database_url, order):
    later_backup = shutil.copy(FORMAT_3_DIRECTORY / "pehchan.db", tmp_path / "later")
    with closing(sqlite3.connect(later_backup)) as database:
        database.executescript(
            """PRAGMA foreign_keys = ON;
            INSERT INTO erasures SELECT ref, 1.81e9 FROM speakers WHERE id = '0012345';
            UPDATE calls SET caller_name = 'Ayesha' WHERE ref IN (SELECT ref FROM erasures);
            DELETE FROM speakers WHERE id = '0012345';
            UPDATE phones SET number = '+923007654321';
            UPDATE accounts SET name = 'successor';
            DELETE FROM suspects WHERE kind = 'fraud';
            INSERT INTO audit VALUES ('later', 1.81e9, 'test', 'backup', NULL, '')"""
        )
    key_file = shutil.copy(FORMAT_3_DIRECTORY / "pehchan.key", tmp_path)
    settings = Settings(data_dir=tmp_path / "data", key_file=key_file, database_url=database_url)
    paths = [FORMAT_3_DIRECTORY / "pehchan.db", later_backup]
    with pytest.raises(InputError, match="backup is older than the journal"):
        maintenance.restore_backup(settings, "test", paths[0])
    for index in order:
        maintenance.restore_backup(settings, "test", paths[index], allow_incomplete_journal=True)
    with closing(Store(settings)) as store:
        assert [*get_speakers(store)] == ["3520212345671", "5555", "7777"]
        assert get_speakers(store)["3520212345671"].phones == ("+923007654321",)
        assert [account.name for account in accounts.list_accounts(store)] == ["successor"]
        assert watchlist.list_entries(store) == []
        with store.read() as connection:
            assert "Ayesha" not in connection.scalars(sa.select(schema.calls.c.caller_name)).all()
        drop_database(store)
    maintenance.restore_backup(settings, "test", paths[0], allow_incomplete_journal=True)
    with closing(Store(settings)) as store:
        assert "0012345" not in get_speakers(store)  # The journal was seeded with the erasure.


def test_restore_into_another_sites_database_is_refused(store, tmp_path):
    store_voiceprint(store, "1111")
    expected = read_state(store)
    other_directory = tmp_path / "other"
    other_store = Store(Settings(data_dir=other_directory))
    store_voiceprint(other_store, "2222")
    path = create_backup(other_store)
    with pytest.raises(InputError, match="wrong key"):
        restore_backup(store, path)
    with store.keyring.path.open("ab") as key_file:
        key_file.write(other_store.keyring.path.read_bytes())
    with pytest.raises(InputError, match="holds another site's speakers"):
        restore_backup(store, path, journal_paths=[other_store.journal.path])
    with reopen_store(store) as reopened_store:
        assert read_state(reopened_store) == expected


@pytest.mark.parametrize("database_url", [None])
def test_restore_command_reports_what_is_unknown(store, tmp_path):
    store_voiceprint(store, "1111")
    path = create_backup(store)
    store_voiceprint(store, "1111", b"replacement")
    drop_database(store)
    moved_journal = store.journal.path.rename(tmp_path / "moved.journal")
    data_directory = store.settings.data_dir
    refused_result = run_cli(data_directory, "restore", path)
    assert (refused_result.returncode, "--allow-incomplete-journal" in refused_result.stderr) == (
        2,
        True,
    )
    complete_result = run_cli(data_directory, "restore", path, "--journal", moved_journal)
    assert "so invite again: 1111" in complete_result.stdout
    drop_database(store)
    forced_result = run_cli(data_directory, "restore", path, "--allow-incomplete-journal")
    assert "Warning: the journal is incomplete" in forced_result.stdout
