"""As a step in a bank's own IVR, and in several languages."""

import shutil

import pytest

from agent.audio.prompts import BUILTIN_DIRECTORY, PromptCatalogue
from agent.dialogue.config import IvrParameters
from agent.errors import InputError
from agent.service import provisioning, speakers
from agent.service.model_repository import ModelRepository
from agent.service.provisioning import Invitation
from agent.settings import Settings
from agent.store.store import Store
from testbed.server_process import ServerProcess
from testbed.softphone import run_phones
from tests.scripted import run_call
from tests.support import (
    WORDS,
    enrol_speaker,
    find_call,
    find_events,
    finish_calls,
    get_prompts,
    get_verdict,
    load_audio,
    run_cli,
    run_until,
    start_call,
)

TRUNK = "127.0.0.2"


def build_headers(**headers):
    return "".join(f"X-Pehchan-{name.title()}: {value}\r\n" for name, value in headers.items())


@pytest.fixture(scope="module", params=[4, 8], ids=["direct", "kamailio"])
def server(request, tmp_path_factory, kamailio):
    settings = {
        "trunks": TRUNK,
        "dialled_languages": "222=english",
        "on_enrolled": "sip:desk@127.0.0.1:9",
    }
    with ServerProcess(tmp_path_factory.mktemp("ivr"), lines=request.param, **settings) as server:
        yield server


def test_only_a_trunk_sets_id_language_and_code(server):
    for speaker_id in ("1001", "1002"):
        enrol_speaker(server.repository, speaker_id)
    code = provisioning.invite_speaker(server.store, "test", Invitation("2001", any_phone=True))
    urdu = start_call(
        server,
        None,
        load_audio("man", 6),
        host=TRUNK,
        headers=build_headers(id="1001", call="=17.3 <b>"),
    )
    english = start_call(
        server,
        None,
        load_audio("man", 6),
        language="en",
        host=TRUNK,
        headers=build_headers(id="10-02", language="en-GB"),
    )
    enrolment = start_call(
        server,
        None,
        load_audio("woman", 1, 5),
        host=TRUNK,
        stays=True,
        headers=build_headers(id="2001", code=code),
    )
    untrusted = start_call(
        server, headers=build_headers(id="1001", language="en", call="x", code=code)
    )
    run_phones(
        [urdu, english, enrolment, untrusted], 40, lambda: urdu.is_finished and english.is_finished
    )
    untrusted.hang_up()
    finish_calls(enrolment, untrusted)

    for phone in (urdu, english):
        assert get_verdict(server, phone) == ("accept", "voice_match")
        assert [prompt[:4] for prompt in phone.script.prompts] == [*["word"] * 5, "acce"]
    assert find_call(server.store, "=17.3 <b>").sip_call_id == urdu.sip.call_id
    assert (enrolment.script.prompts[0], enrolment.script.outcome) == ("consent", "enrolled")
    assert enrolment.refer_target.startswith("<sip:desk@")
    assert (
        speakers.get_profile(server.store, "test", "2001").speaker.consent_wording
        == get_prompts().consent_version
    )
    assert find_events(server, untrusted, "asking_id") and not find_events(
        server, untrusted, "language"
    )
    assert find_call(server.store, untrusted.sip.call_id).pbx_call is None
    assert code not in "".join(server.log_lines)


def test_invalid_headers_are_ignored_and_dialled_number_sets_language(server):
    invalid_headers = build_headers(id="12", code="77123456", language="xx", call="y" * 300)
    invalid_call, duplicate_call = (
        start_call(server, host=TRUNK, headers=h)
        for h in (invalid_headers, build_headers(id="1001") + build_headers(id="1002"))
    )
    dialled = start_call(server, dials="222")
    for phone in (phones := [invalid_call, duplicate_call, dialled]):
        run_until(server, phones, phone, "asking_id")
    assert len({e["header"] for e in find_events(server, invalid_call, "header_ignored")}) == 4
    assert find_events(server, duplicate_call, "header_ignored") and find_events(
        server, dialled, "language", language="en"
    )
    assert "77123456" not in "".join(server.log_lines)
    for phone in phones:
        phone.hang_up()
    finish_calls(*phones)


def test_dtmf_selects_the_language_and_consent_records_it(tmp_path):
    repository = ModelRepository(Store(Settings(data_dir=tmp_path, languages="ur, en")))
    code = provisioning.invite_speaker(repository.store, "test", Invitation("1234", any_phone=True))
    caller = run_call(repository, ["2", "*", "1234#", f"{code}#", "1"], load_audio("man", 1, 5))
    assert caller.prompts[:3] == ["ur/language_1", "en/language_2", "greeting"]
    assert speakers.get_profile(repository.store, "test", "1234").speaker.consent_wording == "en:2"
    assert (
        run_call(
            repository, [], load_audio("man", 6), given=IvrParameters("1234", None, "en")
        ).prompts[0]
        == "verify_intro"
    )


def test_wrong_code_from_a_trunk_is_requested_again(repository):
    code = provisioning.invite_speaker(repository.store, "test", Invitation("1234", any_phone=True))
    caller = run_call(
        repository,
        [f"{code}#", "1"],
        load_audio("man", 1, 5),
        given=IvrParameters("1234", "00000000"),
    )
    assert (caller.prompts[0], caller.verdict[0]) == ("ask_code", "enrolled")


def test_subdirectory_adds_a_language_and_doctor_lists_missing_prompts(tmp_path):
    for directory in ("Punjabi", "spare takes"):
        (prompt_directory := tmp_path / "prompts" / directory).mkdir(parents=True)
        shutil.copy(BUILTIN_DIRECTORY / "audio/en/goodbye.wav", prompt_directory / "greeting.wav")
    prompt_sets = PromptCatalogue(WORDS, prompt_directory.parent).prompt_sets
    assert len(prompt_sets["pa"].audio["greeting"]) < len(prompt_sets["ur"].audio["greeting"]) / 2
    assert (
        prompt_sets["pa"].consent_version
        == prompt_sets["ur"].consent_version
        != prompt_sets["en"].consent_version
    )
    assert prompt_sets["en"].missing_names == set()
    report = run_cli(tmp_path / "data", "doctor", prompts_dir=prompt_directory.parent).stdout
    assert (
        "pa: 1 load" in report and "in Urdu: accept," in report and "ignored: spare takes" in report
    )
    with pytest.raises(InputError, match="language sd needs a directory"):
        PromptCatalogue(WORDS, prompt_directory.parent, ["sd"])
