"""Erasure, expiry and purging under a wrong clock."""

import pytest
from structlog.testing import capture_logs

from agent.service import maintenance, provisioning, speakers
from agent.service.call_records import CallRecordWriter, create_record
from agent.service.claims import CallSource
from agent.service.provisioning import Invitation
from agent.store import call_audio, schema
from agent.store.speakers import list_speakers
from agent.store.store import DAY_S
from tests.scripted import run_call
from tests.support import enrol_speaker, find_call, load_audio, read_rows, run_cli, run_maintenance

REGISTERED_NUMBER = "+923001234567"


@pytest.fixture
def repository(repository):
    enrol_speaker(repository, "1234")
    return repository


def list_stored_kinds(repository):
    """Return the kind of every stored utterance and fingerprint, except enrolments."""
    stored_rows = read_rows(repository, schema.suspects) + read_rows(
        repository, schema.fingerprints
    )
    return [row.kind for row in stored_rows if row.kind != "enrolment"]


@pytest.mark.parametrize("claim", ["deleted", "expired", "invited", "mistyped"])
def test_no_audio_is_stored_for_an_id_without_a_voiceprint(repository, clock, claim):
    if claim == "expired":
        clock.sleep(1100 * DAY_S)
        run_maintenance(repository.store)
    else:
        speakers.delete_speaker(repository.store, "test", "1234")
    if claim == "invited":
        provisioning.invite_speaker(repository.store, "test", Invitation("1234", any_phone=True))
    keys = "1243#" if claim == "mistyped" else "1234#"
    assert run_call(repository, [keys], load_audio("man", 6)).verdict[0] == "reject"
    assert list_stored_kinds(repository) == []


def test_legacy_audio_of_a_deleted_id_is_deletable(repository):
    with repository.store.write() as connection:
        call_audio.save_audio(
            repository.store,
            connection,
            "call",
            repository.store.get_ref("9999"),
            "rejected",
            {"a": [b"voice"]},
        )
    speakers.delete_speaker(repository.store, "test", "9999")
    assert list_stored_kinds(repository) == []


@pytest.mark.parametrize("erase", [speakers.delete_speaker, speakers.opt_out_speaker])
def test_shared_phone_retains_no_audio_of_an_erased_member(repository, erase):
    enrol_speaker(repository, "5001", "man", [REGISTERED_NUMBER])
    enrol_speaker(repository, "5002", "woman", [REGISTERED_NUMBER])
    partial_voice = {
        word: utterances for word, utterances in load_audio("man", 6).items() if word != "u"
    }
    assert (
        run_call(repository, voice=partial_voice, number=REGISTERED_NUMBER).verdict[0] == "unsure"
    )
    assert (
        run_call(
            repository, ["#", "5002#"], load_audio("man", 7), number=REGISTERED_NUMBER
        ).verdict[0]
        == "reject"
    )
    erase(repository.store, "test", "5001")
    assert list_stored_kinds(repository) == []
    assert (
        run_call(repository, voice=load_audio("man", 8), number=REGISTERED_NUMBER).verdict[0]
        == "reject"
    )
    assert list_stored_kinds(repository) == []


@pytest.mark.parametrize("days", [1100, 40])
def test_clock_jump_erases_nothing_and_logs_an_error(repository, clock, days):
    run_call(repository, ["1234#"], load_audio("other-man"))
    clock.sleep(days * DAY_S)
    with capture_logs() as events:
        for _ in range(3):
            maintenance.purge_expired_data(repository.store)
            clock.sleep(300)
    assert (
        len(read_rows(repository, schema.calls)),
        len(read_rows(repository, schema.suspects)),
    ) == (1, 1)
    assert run_call(repository, ["1234#"], load_audio("man", 6)).verdict[0] == "accept"
    assert [event["event"] for event in events] == ["clock_not_credible"] * 3


def test_purge_continues_on_a_running_server(repository, clock):
    run_call(repository, ["1234#"], load_audio("other-man"))
    for _ in range(7):
        clock.sleep(5 * DAY_S)
        maintenance.purge_expired_data(repository.store)
    assert read_rows(repository, schema.suspects) == []


def test_voiceprint_used_under_a_slow_clock_does_not_expire(repository, clock):
    clock.sleep(-9000 * DAY_S)
    assert run_call(repository, ["1234#"], load_audio("man", 6)).verdict[0] == "accept"
    clock.sleep(9000 * DAY_S)
    maintenance.purge_expired_data(repository.store)
    assert run_call(repository, ["1234#"], load_audio("man", 7)).verdict[0] == "accept"


@pytest.mark.parametrize("database_url", [None])
def test_doctor_requests_confirmation_of_an_implausible_clock(repository, clock):
    clock.sleep(900 * DAY_S)
    maintenance.confirm_clock(repository.store, "test")
    data_directory = repository.store.settings.data_dir
    assert "FIX  clock" in run_cli(data_directory, "doctor").stdout
    assert run_cli(data_directory, "confirm-clock").returncode == 0
    assert "ok   clock" in run_cli(data_directory, "doctor").stdout


def test_restore_recovers_an_expired_voiceprint(repository, clock, tmp_path):
    enrol_speaker(repository, "2222")
    enrol_speaker(repository, "3333")
    record = run_call(repository, ["1234#"], load_audio("man", 6)).record
    maintenance.create_backup(repository.store, "test", tmp_path / "backup")
    clock.sleep(60)
    enrol_speaker(repository, "2222", "woman", replace=True)
    clock.sleep(1100 * DAY_S)
    run_maintenance(repository.store)
    speakers.delete_speaker(repository.store, "test", "3333")
    clock.sleep(-1100 * DAY_S)
    assert (
        maintenance.restore_backup(
            repository.store.settings, "test", tmp_path / "backup"
        ).voiceprint_count
        == 1
    )
    assert [(s.id, s.state) for s in list_speakers(repository.store)] == [
        ("1234", "enrolled"),
        ("2222", "expired"),
    ]
    assert find_call(repository.store, record.id).outcome == "accept"
    assert run_call(repository, ["1234#"], load_audio("man", 6, 6)).verdict[1] == "replay"
    assert run_call(repository, ["1234#"], load_audio("man", 7)).verdict[0] == "accept"


@pytest.mark.parametrize("erase", [speakers.delete_speaker, speakers.opt_out_speaker])
def test_erasure_removes_the_sip_display_name_from_calls(repository, erase):
    store = repository.store
    enrol_speaker(repository, "5001", "man", [REGISTERED_NUMBER])

    def start_call(speaker_id, phone_number=None):
        source = CallSource("127.0.0.1", phone_number)
        name = "Other Customer" if speaker_id == "1234" else "Ayesha Khan"
        recorder = CallRecordWriter(store, create_record(store, "server", "sip-call", source, name))
        recorder.start()
        recorder.record_claim("verifying", speaker_id)
        return recorder

    for speaker_id, phone_number in (("5001", None), (None, REGISTERED_NUMBER), ("1234", None)):
        start_call(speaker_id, phone_number).end_call()
    in_progress = start_call(None, REGISTERED_NUMBER)
    erase(store, "test", "5001")
    assert not any(b"Ayesha" in path.read_bytes() for path in store.settings.data_dir.iterdir())
    in_progress.end_call()
    start_call("5001").end_call()
    names = sorted(row.caller_name for row in read_rows(repository, schema.calls))
    assert names == ["", "", "", "", "Other Customer"]


def test_deleting_an_invitation_does_not_affect_its_phone(repository):
    provisioning.invite_speaker(repository.store, "test", Invitation("5010", (REGISTERED_NUMBER,)))
    speakers.delete_speaker(repository.store, "test", "5010")
    enrol_speaker(repository, "5001", "man", [REGISTERED_NUMBER])
    run_call(repository, voice=load_audio("woman"), number=REGISTERED_NUMBER)
    assert list_stored_kinds(repository) == ["rejected"]
