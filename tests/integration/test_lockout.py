"""Lockout, ID enumeration, enrolment codes and the phone as a second factor, on both databases."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent.dialogue.actions import CaptureFailed, Disconnected, DtmfDigit
from agent.dialogue.config import Destinations
from agent.errors import InputError
from agent.policy import scoring
from agent.policy.decision import Reason
from agent.service import provisioning, speakers
from agent.service.model_repository import ModelRepository
from agent.service.provisioning import Invitation
from agent.settings import Settings
from agent.store import attempts
from agent.store.store import DAY_S, Store
from tests.scripted import run_call
from tests.support import enrol_speaker, load_audio

TARGET_AUDIO, IMPOSTOR_AUDIO = load_audio("man", 6), load_audio("other-man")
HOME_PHONE, OTHER_PHONE = "+923001234567", "+923119876543"


@pytest.fixture
def repository(repository):
    enrol_speaker(repository, "1234")
    return repository


def get_lockout_status(repository, speaker_id="1234"):
    return speakers.get_profile(repository.store, "test", speaker_id).lockout


def make_impostor_calls(repository, call_count=1, **options):
    return [
        run_call(repository, ["1234#"], IMPOSTOR_AUDIO, **options).verdict[1]
        for _ in range(call_count)
    ]


@pytest.fixture
def forced_second_round(monkeypatch):
    monkeypatch.setattr(scoring, "SECOND_ROUND_MARGIN", 100)


def test_lockout_doubles_from_five_failures_and_is_permanent_at_ten(repository, clock):
    assert make_impostor_calls(repository, 6) == ["voice_mismatch"] * 5 + ["locked"]
    for minutes in (15, 30, 60, 120, 240):
        assert get_lockout_status(repository).locked_until == clock() + 60 * minutes
        assert run_call(repository, ["1234#"], TARGET_AUDIO).verdict == ("reject", "locked")
        clock.sleep(60 * minutes)
        assert make_impostor_calls(repository) == ["voice_mismatch"]
    clock.sleep(400 * DAY_S)
    assert make_impostor_calls(repository) == ["locked"]
    speakers.unlock_speaker(repository.store, "test", "1234")
    assert run_call(repository, ["1234#"], load_audio("man", 8)).verdict[0] == "accept"


def test_accept_resets_consecutive_but_not_monthly_failures(repository, clock):
    for utterance_index, attempts_left in ((6, 5), (7, 2)):
        make_impostor_calls(repository, 4)
        assert (
            run_call(
                repository, ["1234#"], load_audio("man", utterance_index)
            ).record.details.attempts_left
            == attempts_left
        )
    assert make_impostor_calls(repository, 3) == ["voice_mismatch", "voice_mismatch", "locked"]
    assert get_lockout_status(repository).locked_until is None


def test_attempt_limit_holds_for_concurrent_calls_on_two_hosts(repository):
    repositories = [
        repository,
        ModelRepository(Store(repository.store.settings, repository.store.clock)),
    ]
    barrier = threading.Barrier(20)

    def make_attempt(n):
        return make_impostor_calls(
            repositories[n % 2], instead={5: lambda: barrier.wait(60) and None}
        )[0]

    with ThreadPoolExecutor(20) as pool:
        reasons = sorted(pool.map(make_attempt, range(20)))
    assert reasons == ["locked"] * 15 + ["voice_mismatch"] * 5


@pytest.mark.parametrize(
    ("overrides", "verdict"),
    [
        ({5: Disconnected()}, ("reject", "abandoned")),
        (dict.fromkeys((5, 6, 7), CaptureFailed(Reason.NO_SPEECH)), ("unsure", "no_speech")),
    ],
)
def test_incomplete_first_round_is_not_scored_or_counted(repository, overrides, verdict):
    caller = run_call(repository, ["1234#"], IMPOSTOR_AUDIO, instead=overrides)
    assert (caller.verdict, caller.record.score) == (verdict, None)
    assert get_lockout_status(repository).attempts_left == 5


@pytest.mark.parametrize("event", [Disconnected(), CaptureFailed(Reason.NO_SPEECH), DtmfDigit("0")])
def test_abandoned_second_round_counts_as_failure(repository, forced_second_round, event):
    caller = run_call(
        repository, ["1234#"], IMPOSTOR_AUDIO, instead=dict.fromkeys((6, 7, 8), event)
    )
    assert caller.verdict == ("reject", "abandoned")
    assert get_lockout_status(repository).attempts_left == 4


def test_internal_error_in_second_round_releases_attempt(repository, forced_second_round):
    caller = run_call(
        repository, ["1234#"], IMPOSTOR_AUDIO, instead={7: Disconnected(is_internal_error=True)}
    )
    assert caller.verdict == ("unsure", "service_error")
    assert get_lockout_status(repository).attempts_left == 5


def test_ineligible_ids_have_same_prompts_and_timing_as_mismatch(repository, monkeypatch):
    monkeypatch.setattr(scoring, "SECOND_ROUND_MARGIN", -100)
    for speaker_id, phones in (("2222", ()), ("3333", ()), ("4444", [HOME_PHONE])):
        enrol_speaker(repository, speaker_id, phones=phones)
    speakers.opt_out_speaker(repository.store, "test", "2222")
    for _ in range(5):
        run_call(repository, ["3333#"], IMPOSTOR_AUDIO)
    transfer_targets = Destinations(reject="sip:desk@bank")
    callers = [
        run_call(repository, [f"{i}#"], IMPOSTOR_AUDIO, to=transfer_targets)
        for i in ("1234", "9999", "2222", "3333", "4444")
    ]
    reasons = ["voice_mismatch", "unknown_id", "opted_out", "locked", "unregistered_phone"]
    assert [caller.verdict[1] for caller in callers] == reasons
    assert (
        len({(tuple(c.prompts), tuple(c.prompt_times), len(c.transferred_to)) for c in callers})
        == 1
    )


def test_decoy_requests_second_round_and_rejects(repository, forced_second_round):
    caller = run_call(repository, ["9999#"], TARGET_AUDIO)
    assert (caller.word_count, caller.verdict) == (10, ("reject", "unknown_id"))


def test_phone_number_failing_on_many_ids_is_rate_limited(repository, clock):
    for n in range(10):
        assert (
            run_call(repository, [f"900{n}#"], IMPOSTOR_AUDIO, number=OTHER_PHONE).verdict[1]
            == "unknown_id"
        )
    assert run_call(repository, ["1234#"], TARGET_AUDIO, number=OTHER_PHONE).verdict == (
        "reject",
        "source_limited",
    )
    assert run_call(repository, ["9999#"], TARGET_AUDIO, number=OTHER_PHONE).verdict == (
        "reject",
        "source_limited",
    )
    assert get_lockout_status(repository).attempts_left == 5
    assert (
        run_call(repository, ["1234#"], load_audio("man", 7), number=HOME_PHONE).verdict[0]
        == "accept"
    )
    clock.sleep(3600)
    assert (
        run_call(repository, ["1234#"], load_audio("man", 8), number=OTHER_PHONE).verdict[0]
        == "accept"
    )


def test_anonymous_calls_share_host_rate_limit(tmp_path):
    repository = ModelRepository(Store(Settings(data_dir=tmp_path, host_failures_per_hour=2)))
    enrol_speaker(repository, "1234")
    assert [
        run_call(repository, ["1234#"], load_audio("man", n)).verdict[0] for n in (6, 7, 8)
    ] == ["accept"] * 3
    run_call(repository, ["*", "5555#", "11111111#", "."])
    assert make_impostor_calls(repository, 2) == ["voice_mismatch", "source_limited"]
    assert make_impostor_calls(repository, host="127.0.0.2") == ["voice_mismatch"]


def enrol_by_phone(repository, code, speaker_id="7777", speaker="woman", **options):
    return run_call(
        repository,
        ["*", f"{speaker_id}#", f"{code}#", "1", "."],
        load_audio(speaker, 1, 5),
        **options,
    ).verdict


def invite_speaker(repository, speaker_id="7777", phones=(), **options):
    return provisioning.invite_speaker(
        repository.store, "test", Invitation(speaker_id, phones, not phones), **options
    )


def test_code_expires_after_one_use_one_day_or_five_failures(repository, clock):
    code = invite_speaker(repository)
    assert (len(code), code.isdecimal()) == (8, True)
    clock.sleep(DAY_S)
    assert enrol_by_phone(repository, code) == ("not_enrolled", "wrong_code")

    code = invite_speaker(repository)
    for _ in range(5):
        enrol_by_phone(repository, "00000000")
    assert enrol_by_phone(repository, code) == ("not_enrolled", "wrong_code")

    code = invite_speaker(repository)
    assert enrol_by_phone(repository, code, "1234") == ("not_enrolled", "wrong_code")
    for _ in range(4):
        enrol_by_phone(repository, "00000000")
    assert enrol_by_phone(repository, code)[0] == "enrolled"
    assert enrol_by_phone(repository, code, speaker="other-man") == ("not_enrolled", "wrong_code")


def test_concurrent_use_of_one_code_enrols_once(repository):
    code, barrier = invite_speaker(repository), threading.Barrier(2)

    def enrol_concurrently(speaker):
        return enrol_by_phone(
            repository, code, speaker=speaker, instead={25: lambda: barrier.wait(60) and None}
        )

    with ThreadPoolExecutor(2) as pool:
        results = dict(
            zip(["woman", "man"], pool.map(enrol_concurrently, ["woman", "man"]), strict=True)
        )
    assert sorted(results.values()) == [
        ("enrolled", "voice_stored"),
        ("not_enrolled", "wrong_code"),
    ]
    for speaker, (outcome, _) in results.items():
        is_accepted = run_call(repository, ["7777#"], load_audio(speaker, 6)).verdict[0] == "accept"
        assert is_accepted == (outcome == "enrolled")


def test_old_voiceprint_is_valid_until_replacement_completes(repository):
    with pytest.raises(InputError, match="already has a voice"):
        invite_speaker(repository, "1234")
    code = invite_speaker(repository, "1234", replace=True)
    enrol_by_phone(repository, code, "1234", instead={25: Disconnected()})
    assert run_call(repository, ["1234#"], TARGET_AUDIO).verdict[0] == "accept"
    assert enrol_by_phone(repository, code, "1234")[0] == "enrolled"
    assert run_call(repository, ["1234#"], load_audio("man", 8)).verdict[0] == "reject"
    assert run_call(repository, ["1234#"], load_audio("woman", 6)).verdict[0] == "accept"


@pytest.mark.parametrize("days", [0, -900])
def test_replay_into_concurrent_call_is_detected(repository, clock, days):
    clock.sleep(days * DAY_S)
    assert run_call(repository, ["1234#"], load_audio("man", 9)).verdict[0] == "accept"

    def make_accepted_call():
        clock.sleep(20)
        assert run_call(repository, ["1234#"], TARGET_AUDIO).verdict[0] == "accept"

    assert run_call(
        repository, ["1234#"], TARGET_AUDIO, instead={1: make_accepted_call}
    ).verdict == (
        "reject",
        "replay",
    )


def test_speaker_deleted_during_call_is_rejected(repository):
    caller = run_call(
        repository,
        ["1234#"],
        TARGET_AUDIO,
        instead={4: lambda: speakers.delete_speaker(repository.store, "test", "1234")},
    )
    assert caller.verdict == ("reject", "unknown_id")


def test_enrolment_and_verification_require_registered_phone(repository):
    code = invite_speaker(repository, phones=(HOME_PHONE,))
    for phone_number in (None, OTHER_PHONE) * 3:
        assert enrol_by_phone(repository, code, number=phone_number) == (
            "not_enrolled",
            "unregistered_phone",
        )
    assert enrol_by_phone(repository, code, number=HOME_PHONE)[0] == "enrolled"
    for phone_number in (None, OTHER_PHONE) * 3:
        caller = run_call(repository, ["7777#"], load_audio("woman", 6, 7), number=phone_number)
        assert caller.verdict == ("reject", "unregistered_phone")
    assert get_lockout_status(repository, "7777").attempts_left == 5

    caller = run_call(repository, voice=load_audio("woman", 8), number=HOME_PHONE)
    assert (caller.prompts[:2], caller.verdict[0]) == (["greeting_known", "verify_intro"], "accept")
    assert caller.record.details.factors == ("voice", "phone")
    caller = run_call(repository, ["#", "1234#"], TARGET_AUDIO, number=HOME_PHONE)
    assert (caller.verdict[0], caller.record.details.factors) == ("accept", ("voice",))


def test_shared_phone_identifies_speaker_and_counts_failures_per_number(repository):
    enrol_speaker(repository, "5001", "man", [HOME_PHONE])
    enrol_speaker(repository, "5002", "woman", [HOME_PHONE])
    caller = run_call(repository, voice=load_audio("woman", 6), number=HOME_PHONE)
    assert (caller.verdict[0], caller.record.ref) == ("accept", repository.store.get_ref("5002"))
    assert caller.record.threshold == round(
        scoring.OperatingPoint(0.001 / 2).compute_threshold(), 2
    )
    reasons = [
        run_call(repository, voice=IMPOSTOR_AUDIO, number=HOME_PHONE).verdict[1] for _ in range(6)
    ]
    assert reasons == ["voice_mismatch"] * 5 + ["locked"]
    assert get_lockout_status(repository, "5001").attempts_left == 5
    speakers.unlock_speaker(repository.store, "test", "5001")
    assert run_call(
        repository, voice=TARGET_AUDIO, number=HOME_PHONE
    ).record.ref == repository.store.get_ref("5001")


@pytest.mark.parametrize(
    ("digits", "verdict"),
    [
        ("5002#", "voice_match"),
        ("5003#", "voice_mismatch"),
        ("1234#", "voice_mismatch"),
        (".", "abandoned"),
    ],
)
def test_two_matches_on_shared_phone_prompt_for_id(repository, digits, verdict):
    for speaker_id, speaker in (("5001", "man"), ("5002", "man"), ("5003", "woman")):
        enrol_speaker(repository, speaker_id, speaker, [HOME_PHONE])
    caller = run_call(repository, ["", digits], TARGET_AUDIO, number=HOME_PHONE)
    assert ("ask_id" in caller.prompts, caller.verdict[1]) == (True, verdict)
    assert (caller.record.ref == repository.store.get_ref("5002")) == (verdict == "voice_match")


def test_shared_phone_does_not_bypass_lockout(repository):
    enrol_speaker(repository, "5001", "man", [HOME_PHONE])
    enrol_speaker(repository, "5002", "woman", [HOME_PHONE])
    with repository.store.write() as connection:
        for n in range(5):
            attempts.record_failure(
                connection, repository.store.get_ref("5001"), str(n), repository.store.clock()
            )
    assert run_call(repository, voice=TARGET_AUDIO, number=HOME_PHONE).verdict == (
        "reject",
        "locked",
    )


def test_phone_is_limited_to_five_speakers(repository):
    for n in range(5):
        invite_speaker(repository, f"600{n}", (HOME_PHONE,))
    with pytest.raises(InputError, match="already has 5 speakers"):
        invite_speaker(repository, "6005", (HOME_PHONE,))
