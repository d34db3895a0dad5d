"""Replay detection, model adaptation and voiceprint expiry, on both databases."""

import numpy as np
import pytest

from agent.recognition.utterance_set import RecordedCaller
from agent.service import speakers
from agent.store import schema
from agent.store.speakers import list_speakers
from agent.store.store import DAY_S
from tests.scripted import run_call
from tests.support import enrol_speaker, load_audio, read_rows, run_maintenance, simulate_channel


@pytest.fixture
def repository(repository):
    enrol_speaker(repository, "1234")
    return repository


def load_voiceprint(repository, speaker_id="1234"):
    return repository.load_voiceprints(
        [speakers.get_profile(repository.store, "test", speaker_id).speaker]
    )[0]


def test_spliced_enrolment_over_another_channel_is_replay(repository):
    spliced_audio = {
        word: [recordings[n][200:-200]]
        for n, (word, recordings) in enumerate(load_audio("man").items())
    }
    assert run_call(repository, ["1234#"], simulate_channel(spliced_audio)).verdict == (
        "reject",
        "replay",
    )


def test_replay_of_accepted_call_is_detected_after_flooding(repository):
    assert run_call(repository, ["1234#"], load_audio("man", 6, 6)).verdict[0] == "accept"
    for _ in range(11):
        run_call(
            repository,
            ["1234#"],
            {
                word: recordings
                for word, recordings in load_audio("man", 6, 6).items()
                if word != "u"
            },
        )
    assert run_call(repository, ["1234#"], simulate_channel(load_audio("man", 6, 6))).verdict == (
        "reject",
        "replay",
    )
    assert (
        run_call(repository, ["1234#"], simulate_channel(load_audio("man", 7))).verdict[0]
        == "accept"
    )


def test_confident_accept_adapts_model_and_can_be_rolled_back(repository, clock):
    initial_voiceprint = load_voiceprint(repository)
    assert not run_call(repository, ["1234#"], load_audio("man", 6)).record.details.refreshed
    clock.sleep(8 * DAY_S)
    assert run_call(repository, ["1234#"], load_audio("man", 7)).record.details.refreshed
    assert not np.array_equal(load_voiceprint(repository).model, initial_voiceprint.model)
    np.testing.assert_array_equal(
        load_voiceprint(repository).enrolment_model, initial_voiceprint.model
    )
    speakers.roll_back_model(repository.store, "test", "1234")
    np.testing.assert_array_equal(load_voiceprint(repository).model, initial_voiceprint.model)


@pytest.mark.parametrize("database_url", [None])
def test_repeated_impostor_calls_do_not_adapt_model(repository, clock):
    """The threshold is set low enough for the nearest impostor's weekly calls to be accepted."""
    from agent.service.calibration import set_threshold

    def compute_score(speaker):
        caller = RecordedCaller(repository.engine, load_audio(speaker))
        caller.capture_round()
        return float(
            repository.engine.score_models(
                load_voiceprint(repository, "5555").model[None], caller.utterances.probe
            )[0]
        )

    enrol_speaker(repository, "5555", "vowels/v03")
    impostor = max(["vowels/v05", "vowels/v10", "vowels/v13", "vowels/v20"], key=compute_score)
    initial_score, outcomes = compute_score(impostor), []
    set_threshold(repository, "test", initial_score - 0.3)
    for week in range(len(load_audio(impostor)["a"])):
        clock.sleep(8 * DAY_S)
        speakers.unlock_speaker(repository.store, "test", "5555")
        outcomes.append(run_call(repository, ["5555#"], load_audio(impostor, week + 1)).verdict[0])
    assert "accept" in outcomes
    assert compute_score(impostor) == initial_score


def test_voiceprint_unused_for_three_years_is_erased(repository, clock):
    enrol_speaker(repository, "5678", "woman")
    clock.sleep(2 * 365 * DAY_S)
    assert run_call(repository, ["5678#"], load_audio("woman", 6)).verdict[0] == "accept"
    clock.sleep(366 * DAY_S)
    run_maintenance(repository.store)
    assert run_call(repository, ["1234#"], load_audio("man", 6)).verdict == ("reject", "expired")
    assert [speaker.state for speaker in list_speakers(repository.store)] == ["expired", "enrolled"]
    for table in (schema.recordings, schema.fingerprints, schema.suspects):
        assert repository.store.get_ref("1234") not in {
            row.ref for row in read_rows(repository, table)
        }
