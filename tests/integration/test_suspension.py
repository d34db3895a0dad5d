"""Suspension of an ID, and the cooling-off period after a change."""

import pytest

from agent.dialogue.config import Destinations
from agent.formatting import format_iso
from agent.policy.roles import Role
from agent.service import provisioning, speakers
from agent.service.provisioning import Invitation
from tests.integration.test_api import create_client, create_session
from tests.integration.test_restore import (
    PHONES,
    create_backup,
    drop_database,
    get_speakers,
    reopen_store,
    restore_backup,
    store_voiceprint,
)
from tests.scripted import run_call
from tests.support import enrol_speaker, load_audio, read_audit, run_cli, update_settings

DESTINATIONS = Destinations("sip:a@desk", "sip:b@desk")


def call_as(repository, voice="man", index=6, **options):
    return run_call(repository, ["1234#"], load_audio(voice, index, index), **options)


def suspend_id(store, speaker_id="1234"):
    speakers.suspend_speaker(store, "test", speaker_id, "fraud report")


def test_suspension_stops_a_call_in_progress_and_revokes_a_verdict(repository):
    enrol_speaker(repository, "1234")
    client = create_client(repository.store, Role.MANAGE)
    reference = call_as(repository, to=DESTINATIONS).transferred_to[-32:]

    def suspend_by_api():
        response = client.post("/v1/speakers/1234/suspend", json={"reason": "fraud report"})
        assert response.status_code == 204

    caller = call_as(repository, index=7, instead={3: suspend_by_api})
    assert caller.verdict == ("reject", "suspended")
    assert client.post(f"/v1/verdicts/{reference}").status_code == 404
    assert client.get("/v1/speakers/1234").json()["suspension_reason"] == "fraud report"
    entries = {(e.actor, e.action, e.detail) for e in read_audit(repository.store, "1234")}
    assert ("manage-key", "suspend", "fraud report") in entries
    speakers.resume_speaker(repository.store, "test", "1234")
    assert call_as(repository, index=8).verdict[0] == "accept"


@pytest.mark.parametrize("database_url", [None])
def test_suspension_survives_re_enrolment_and_deletion(repository):
    enrol_speaker(repository, "1234")
    suspend_id(repository.store)
    enrol_speaker(repository, "1234", "woman", replace=True)
    assert call_as(repository, "woman").verdict == ("reject", "suspended")
    speakers.delete_speaker(repository.store, "test", "1234")
    enrol_speaker(repository, "1234")
    assert call_as(repository).verdict == ("reject", "suspended")
    assert "fraud report" not in get_speakers(repository.store)["1234"].id_suspension_reason


def test_suspension_disables_only_an_earlier_code(repository):
    store, invitation = repository.store, Invitation("1234", any_phone=True)

    def enrol_with(code, **options):
        keys = ["*", "1234#", f"{code}#", "1"]
        return run_call(repository, keys, load_audio("man", 1, 5), **options).verdict

    code = provisioning.invite_speaker(store, "test", invitation)
    assert enrol_with(code, instead={3: lambda: suspend_id(store)}) == ("not_enrolled", "suspended")
    assert enrol_with(code) == ("not_enrolled", "suspended")
    assert enrol_with(provisioning.invite_speaker(store, "test", invitation))[0] == "enrolled"
    assert call_as(repository).verdict == ("reject", "suspended")


def test_restore_applies_suspensions_and_resumptions(store):
    for speaker_id in ("1111", "2222", "3333"):
        store_voiceprint(store, speaker_id)
    suspend_id(store, "1111")
    suspend_id(store, "2222")
    path = create_backup(store)
    speakers.resume_speaker(store, "test", "2222")
    suspend_id(store, "3333")
    drop_database(store)
    restore_backup(store, path)
    with reopen_store(store) as restored_store:
        reasons = [s.id_suspension_reason for s in get_speakers(restored_store).values()]
    assert reasons == ["fraud report", None, "suspended after the restored backup"]


@pytest.mark.parametrize("database_url", [None])
def test_console_and_commands_show_the_reason_as_text(store):
    speakers.opt_out_speaker(store, "test", "1234")
    console, path = create_session(store, Role.MANAGE), f"/speakers/{store.get_ref('1234')}"
    for reason, status in ((" ", 400), ("x" * 201, 400), ("<script>\x1b[31m", 303)):
        form = {"token": console.token, "reason": reason}
        assert console.post(f"{path}/suspend", data=form).status_code == status
    for language in ("en", "ur"):
        console.get(f"/language/{language}")
        html = console.get(path).text
        assert ('id="suspended"' in html, "<script>" in html, "\x1b" in html) == (
            True,
            False,
            False,
        )
    output = run_cli(store.settings.data_dir, "speakers", "show", "1234").stdout
    assert ("<script>" in output, "\x1b" in output) == (True, False)


def test_cooling_off_follows_each_change_and_costs_no_attempt(repository, clock):
    store, enrolled_at = repository.store, clock()
    update_settings(store, cooling_off_hours=2)
    enrol_speaker(repository, "1234")
    clock.sleep(7199)
    record = call_as(repository).record
    assert (record.outcome, record.reason, record.details.attempts_left) == (
        "reject",
        "cooling_off",
        5,
    )
    clock.sleep(2)
    provisioning.invite_speaker(store, "test", Invitation("1234"), replace=True)  # no change yet
    assert call_as(repository, index=7).verdict[0] == "accept"

    provisioning.set_phones(store, "test", Invitation("1234", PHONES[:1]))
    caller = run_call(repository, [], load_audio("man", 8), PHONES[0], DESTINATIONS)
    client = create_client(store, Role.VERDICT)
    verdict = client.post(f"/v1/verdicts/{caller.transferred_to[-32:]}").json()
    assert verdict["reason"] == "cooling_off"
    assert verdict["voice_changed_at"] == format_iso(enrolled_at)
    assert verdict["phones_changed_at"] == format_iso(clock())


@pytest.mark.parametrize("database_url", [None])
def test_cooling_off_on_a_shared_phone_rejects_only_the_changed_speaker(repository, clock):
    update_settings(repository.store, cooling_off_hours=1)
    enrol_speaker(repository, "5678", "woman", PHONES[:1])
    clock.sleep(3601)
    enrol_speaker(repository, "1234", "man", PHONES[:1])
    callers = [run_call(repository, [], load_audio(v, 6), PHONES[0]) for v in ("man", "woman")]
    assert [caller.record.reason for caller in callers] == ["cooling_off", "voice_match"]
