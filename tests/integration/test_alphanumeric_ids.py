"""Speaker IDs that contain letters."""

import pytest

from agent.errors import InputError
from agent.identifiers import parse_id
from agent.policy.roles import Role
from agent.service import maintenance, provisioning
from agent.service.provisioning import Invitation
from agent.settings import Settings
from agent.sip.invite import parse_ivr_parameters
from tests.integration.test_api import create_client, create_session
from tests.scripted import run_call
from tests.support import load_audio, run_cli, update_settings

PHONE_NUMBER = "+923001234567"
sqlite_only = pytest.mark.parametrize("database_url", [None])


def invite_speaker(store, speaker_id):
    invitation = Invitation.from_input(speaker_id, [PHONE_NUMBER], False)
    return provisioning.invite_speaker(store, "test", invitation)


def parse_headers(settings, *headers):
    message = "\r\n".join(["INVITE sip:pehchan@127.0.0.1 SIP/2.0", "Call-ID: 1", *headers, "", ""])
    return parse_ivr_parameters(message, True, settings, ["ur"])[0]


@pytest.mark.parametrize("text", ["other", "C1", "CIF_001", "ß0012", "\u0421IF00123", "352E12"])
def test_invalid_id_is_refused(text):
    with pytest.raises(InputError):
        parse_id(text)


def test_api_and_console_use_one_letter_case(store):
    client = create_client(store, Role.MANAGE)
    for speaker_id in ("cif-00123", "0012A", "00123"):
        client.post("/v1/speakers", json={"id": speaker_id, "any_phone": True}).raise_for_status()
    assert client.get("/v1/speakers/Cif00123").json()["id"] == "CIF00123"
    for prefix, expected in (("c", ["CIF00123"]), ("001", ["00123", "0012A"])):
        assert [s["id"] for s in client.get(f"/v1/speakers?prefix={prefix}").json()] == expected
    assert "CIF00123" in create_session(store, Role.MANAGE).get("/speakers?prefix=cif").text
    update_settings(store, id_lengths=(5,), id_patterns=("CIF#####",))
    assert maintenance.count_invalid_ids(store) == 1


@sqlite_only
def test_import_stores_the_canonical_id(store, tmp_path):
    path = tmp_path / "speakers.csv"
    path.write_text("id,phone\ncif00123,03001234567\n")
    assert "CIF00123" in run_cli(store.settings.data_dir, "speakers", "import", path).stdout
    assert create_client(store, Role.MANAGE).get("/v1/speakers/CIF00123").status_code == 200


@sqlite_only
@pytest.mark.parametrize("patterns", [(), ("CIF#####",)])
def test_letter_in_place_of_a_digit_creates_no_speaker(store, patterns):
    update_settings(store, id_lengths=(8,), id_patterns=patterns)
    for speaker_id in ("O0987654", "0098765l", "CIFO0123"):
        with pytest.raises(InputError, match="id_patterns"):
            invite_speaker(store, speaker_id)
        assert parse_headers(store.settings, f"X-Pehchan-Id: {speaker_id}").speaker_id is None


@sqlite_only
@pytest.mark.parametrize("id_entries", [[], ["00123#"]])
def test_speaker_enrols_and_verifies_by_registered_phone(repository, id_entries):
    update_settings(repository.store, id_lengths=(13,), id_patterns=("@@@#####",))
    code = invite_speaker(repository.store, "CIF00123")
    if id_entries:
        invite_speaker(repository.store, "CIF00456")
    entries = ["*", *id_entries, f"{code}#", "1"]
    enrolment = run_call(repository, entries, load_audio("man", 1, 5), PHONE_NUMBER)
    call = run_call(repository, [], load_audio("man", 6), PHONE_NUMBER)
    assert (enrolment.verdict[0], call.verdict[0]) == ("enrolled", "accept")
    assert call.record.ref == repository.store.get_ref("CIF00123")


@sqlite_only
def test_speaker_enrols_and_verifies_by_trunk_header(repository):
    settings, header = Settings(id_lengths="13", id_patterns="cif#####"), "X-Pehchan-Id: cif00123"
    code = invite_speaker(repository.store, "CIF00123")
    parameters = parse_headers(settings, header, f"X-Pehchan-Code: {code}")
    enrolment = run_call(repository, ["1"], load_audio("man", 1, 5), PHONE_NUMBER, given=parameters)
    parameters = parse_headers(settings, header)
    call = run_call(repository, [], load_audio("man", 6), PHONE_NUMBER, given=parameters)
    assert (enrolment.verdict[0], call.verdict[0]) == ("enrolled", "accept")
