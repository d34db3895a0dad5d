"""The verification service supplies the policy's inputs and applies its decisions."""

import pytest

from agent.recognition import verifier
from agent.recognition.utterance_set import RecordedCaller
from agent.service import provisioning, speakers
from agent.service.calibration import set_threshold
from agent.service.call_session import CallSession
from agent.service.provisioning import Invitation
from agent.service.utterance_storage import encode_audio
from agent.service.verification import verify_recordings
from agent.store import enrolments, schema
from agent.store.store import DAY_S
from tests import scripted
from tests.scripted import run_call
from tests.support import enrol_speaker, load_audio, read_rows

IMPOSTOR_AUDIO = load_audio("other-man")


@pytest.fixture
def database_url():
    return None


@pytest.fixture
def repository(repository):
    enrol_speaker(repository, "1234")
    return repository


def measure_prompt_times(repository, monkeypatch, delays_s, *call_arguments):
    """Return the prompt times of a call in which each CallSession method takes its `delays_s`."""
    clock = scripted.FakeClock(0.0)

    def delay_method(method, delay_s):
        return lambda *arguments: clock.sleep(delay_s) or method(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(scripted, "FakeClock", lambda start: clock)
        for name, delay_s in delays_s.items():
            patch.setattr(CallSession, name, delay_method(getattr(CallSession, name), delay_s))
        return run_call(repository, *call_arguments).prompt_times


@pytest.mark.parametrize(
    "delays_s",
    [
        {"begin_verification": 0.4},
        {"submit_utterance": 0.03},
        {"score_rounds": 0.03},
    ],
    ids=str,
)
def test_prompt_timing_hides_claim_processing_time(repository, monkeypatch, delays_s):
    call_arguments = ["1234#"], load_audio("woman")
    assert measure_prompt_times(
        repository, monkeypatch, delays_s, *call_arguments
    ) == measure_prompt_times(repository, monkeypatch, {}, *call_arguments)


def test_prompt_timing_hides_code_check_time(repository, monkeypatch):
    dtmf_entries = ["*", "7777#", *["00000000#"] * 3]
    delayed_times = measure_prompt_times(repository, monkeypatch, {"check_code": 0.2}, dtmf_entries)
    assert delayed_times == measure_prompt_times(repository, monkeypatch, {}, dtmf_entries)


def test_voiceprint_replaced_during_call_is_not_accepted(repository, clock):
    def replace_voiceprint():
        clock.sleep(5)
        enrol_speaker(repository, "1234", "woman", replace=True)

    caller = run_call(repository, ["1234#"], load_audio("man", 6), instead={3: replace_voiceprint})
    assert caller.verdict == ("unsure", "service_error")
    assert speakers.get_profile(repository.store, "test", "1234").lockout.attempts_left == 5


def test_rate_limited_source_stores_no_audio_or_failures(repository):
    for n in range(10):
        run_call(repository, [f"900{n}#"], IMPOSTOR_AUDIO, number="+923119876543")
    tables = schema.suspects, schema.failures, schema.fingerprints
    row_counts = [len(read_rows(repository, table)) for table in tables]
    assert (
        run_call(repository, ["1234#"], IMPOSTOR_AUDIO, number="+923119876543").verdict[1]
        == "source_limited"
    )
    assert [len(read_rows(repository, table)) for table in tables] == row_counts


def test_adaptation_is_scored_against_enrolment_only(repository, clock, monkeypatch):
    """The model is first adapted towards an impostor, whom it then accepts by a wide margin."""

    def compute_score():
        return verify_recordings(repository, "test", "1234", load_audio("other-man", 8, 8)).score

    initial_score = compute_score()
    impostor_utterances = RecordedCaller(
        repository.engine, load_audio("other-man", 1, 4)
    ).capture_all()
    with repository.store.write() as connection:
        enrolments.add_adaptation(
            repository.store,
            connection,
            repository.store.get_ref("1234"),
            encode_audio(impostor_utterances),
            enrolments.ACCEPTED,
            "call",
        )
    assert compute_score() > initial_score + 0.9
    set_threshold(repository, "test", initial_score)
    clock.sleep(8 * DAY_S)
    # The word check also compares with the enrolment, and would reject this speaker first.
    monkeypatch.setattr(verifier, "find_word_permutation", lambda utterances, enrolment: None)
    record = run_call(repository, ["1234#"], load_audio("other-man", 8)).record
    assert (record.outcome, record.details.refreshed) == ("accept", None)


def test_service_error_mentions_no_cli_option(repository):
    with pytest.raises(Exception, match=r"already has a voice[^-]*$"):
        provisioning.invite_speaker(repository.store, "test", Invitation("1234"))
