"""Synthetic speech is rejected or flagged, identically for eligible and ineligible claims."""

import numpy as np
import pytest
from scipy import linalg, signal

from agent.errors import InputError
from agent.recognition import synthetic_detection
from agent.recognition.synthetic_detection import crop_loudest_window, extract_excitation
from agent.service import provisioning, speakers
from agent.service.calibration import set_threshold
from agent.service.enrolment import enrol_recordings
from agent.service.model_repository import ModelRepository
from agent.service.provisioning import Invitation
from agent.service.verification import verify_recordings
from agent.settings import Settings
from agent.store.store import DAY_S, Store
from tests.scripted import run_call
from tests.support import enrol_speaker, generate_noise, load_audio, run_cli, simulate_channel

TARGET_SPEAKER = "vowels/v03"


@pytest.fixture
def repository(tmp_path, clock):
    repository = ModelRepository(Store(Settings(data_dir=tmp_path, synthetic_check=True), clock))
    enrol_speaker(repository, "1234", TARGET_SPEAKER)
    return repository


def vocode_recordings(recordings):
    """Resynthesise `recordings` with an LPC vocoder excited by an impulse train."""

    def vocode_utterance(samples):
        emphasised = np.diff(samples)
        autocorrelation = np.correlate(emphasised, emphasised, "full")[len(emphasised) - 1 :][:13]
        lpc_coefficients = np.r_[
            1, -linalg.solve_toeplitz(autocorrelation[:-1], autocorrelation[1:])
        ]
        pulses = np.diff(np.floor(np.linspace(125, 110, len(samples)).cumsum() / 8000))
        output = (
            signal.lfilter([1], lpc_coefficients, pulses - pulses.mean())
            * np.abs(samples[1:]).max()
        )
        return (output * samples.std() / output.std()).astype(np.float32)

    return simulate_channel(
        {word: [*map(vocode_utterance, word_audio)] for word, word_audio in recordings.items()}
    )


def test_vocoded_speech_is_rejected_and_bona_fide_is_accepted(repository):
    assert run_call(
        repository, ["1234#"], vocode_recordings(load_audio(TARGET_SPEAKER, 6, 7))
    ).verdict == (
        "reject",
        "synthetic",
    )
    caller = run_call(repository, ["1234#"], simulate_channel(load_audio(TARGET_SPEAKER, 8)))
    assert (caller.verdict[0], caller.record.flagged) == ("accept", False)


def test_synthetic_speech_gets_no_second_round_for_any_claim(repository):
    recordings = vocode_recordings(load_audio(TARGET_SPEAKER, 6, 7))
    repository.store.settings = repository.store.settings.model_copy(
        update={"false_accept_rate": 0.05}
    )
    assert {run_call(repository, [f"{9000 + n}#"], recordings).word_count for n in range(25)} == {5}


def test_synthetic_speech_cannot_enrol(repository):
    recordings = vocode_recordings(load_audio("vowels/v05", 1, 5))
    with pytest.raises(InputError, match="sounds synthetic"):
        enrol_recordings(repository, "test", Invitation("5678", any_phone=True), recordings)
    code = provisioning.invite_speaker(repository.store, "test", Invitation("5678", any_phone=True))
    assert run_call(repository, ["*", "5678#", f"{code}#", "1"], recordings).verdict == (
        "not_enrolled",
        "synthetic",
    )


@pytest.fixture
def set_suspect_rounds(monkeypatch):
    """Make the detector flag the rounds with the given indices, in scoring order."""

    def set_indices(*indices):
        first_utterances = []

        def score_round(utterances):
            if not any(utterance is utterances[0] for utterance in first_utterances):
                first_utterances.append(utterances[0])
            is_suspect = any(
                first_utterances[n] is utterances[0] for n in indices if n < len(first_utterances)
            )
            return (
                (synthetic_detection.FLAG_THRESHOLD + synthetic_detection.REJECT_THRESHOLD) / 2
                if is_suspect
                else -5
            )

        monkeypatch.setattr(synthetic_detection, "compute_spoof_score", score_round)

    return set_indices


def concatenate_rounds(*recording_sets):
    return {
        word: [samples for recordings in recording_sets for samples in recordings[word]]
        for word in recording_sets[0]
    }


@pytest.mark.parametrize("speaker_id", ["1234", "9999"])
def test_two_suspect_rounds_end_unsure_for_any_claim(repository, set_suspect_rounds, speaker_id):
    set_suspect_rounds(0, 1)
    caller = run_call(repository, [f"{speaker_id}#"], load_audio(TARGET_SPEAKER, 6, 7))
    assert (caller.verdict, caller.word_count) == (("unsure", "synthetic"), 10)
    assert (caller.record.flagged, caller.record.score) == (True, None)
    assert speakers.get_profile(repository.store, "test", "1234").lockout.attempts_left == 5


def test_clean_round_after_a_suspect_one_is_accepted_unflagged(
    repository, clock, set_suspect_rounds
):
    clock.sleep(8 * DAY_S)
    set_suspect_rounds(0)
    caller = run_call(repository, ["1234#"], load_audio(TARGET_SPEAKER, 6, 7))
    assert (caller.verdict[0], caller.word_count, caller.record.flagged) == ("accept", 10, False)
    assert speakers.get_profile(repository.store, "test", "1234").speaker.refreshed_at is None


def test_suspect_round_adds_nothing_to_the_score(repository, set_suspect_rounds):
    set_suspect_rounds(0)
    recordings = concatenate_rounds(
        load_audio(TARGET_SPEAKER, 6, 6), load_audio("vowels/v05", 6, 7)
    )
    record = run_call(repository, ["1234#"], recordings).record
    set_suspect_rounds()
    impostor = run_call(repository, ["1234#"], load_audio("vowels/v05", 6, 7)).record
    assert (record.outcome, record.score) == ("reject", impostor.score)


def test_suspect_rounds_after_borderline_score_count_as_failure(repository, set_suspect_rounds):
    score = verify_recordings(repository, "test", "1234", load_audio(TARGET_SPEAKER, 6, 6)).score
    set_threshold(repository, "test", score + 0.5)
    set_suspect_rounds(1, 2)
    caller = run_call(repository, ["1234#"], load_audio(TARGET_SPEAKER, 6, 8))
    assert (caller.verdict, caller.word_count) == (("reject", "synthetic"), 15)
    assert caller.record.details.attempts_left == 4


def test_verify_and_enrol_commands_refuse_suspect_speech(repository, set_suspect_rounds):
    set_suspect_rounds(0)
    decision = verify_recordings(repository, "test", "1234", load_audio(TARGET_SPEAKER, 6, 6))
    assert (decision.outcome, decision.reason) == ("unsure", "synthetic")
    set_suspect_rounds(0)
    with pytest.raises(InputError, match="sounds synthetic"):
        enrol_speaker(repository, "5678", "vowels/v05")


@pytest.mark.parametrize(
    "samples", [np.zeros(400, np.float32), generate_noise(0.05, -20), generate_noise(3, -20)]
)
def test_features_are_finite_and_fixed_size_for_any_length(samples):
    residual, fine_structure = extract_excitation(crop_loudest_window(samples[None]))
    assert (residual.shape, fine_structure.shape) == ((1, 1, 3712, 2), (1, 60, 104, 6))
    assert np.isfinite(residual).all() and np.isfinite(fine_structure).all()


def test_check_is_enabled_by_default_and_doctor_warns_if_disabled(tmp_path):
    assert Settings.model_fields["synthetic_check"].default is True
    assert "synthetic_check is off" in run_cli(tmp_path, "doctor").stdout
