"""Replay detection after re-enrolment, flooding, data corruption and audio transforms."""

import numpy as np
import pytest
import soxr

from agent.audio.fingerprint import compute_fingerprint
from agent.dialogue.actions import Disconnected
from agent.recognition.engines import load_engine
from agent.recognition.replay_detection import ReplayDetector
from agent.recognition.utterance_set import RecordedCaller
from agent.service import maintenance, provisioning, speakers
from agent.service.calibration import set_threshold
from agent.service.enrolment import enrol_recordings
from agent.service.provisioning import Invitation
from agent.store import enrolments, schema
from benchmarks.simulation.voice_transforms import VoiceTransform, apply_transform
from tests.scripted import run_call
from tests.support import enrol_speaker, generate_noise, load_audio, read_rows, simulate_channel

HOME_PHONE, OTHER_PHONE = "+923001234567", "+923119876543"
REPLAY_VERDICT = ("reject", "replay")


@pytest.fixture
def repository(repository):
    enrol_speaker(repository, "1234", phones=[HOME_PHONE])
    return repository


def make_call(repository, recordings, phone_number=HOME_PHONE, **options):
    return run_call(
        repository,
        ["#1234#" if phone_number == HOME_PHONE else "1234#"],
        recordings,
        number=phone_number,
        **options,
    ).verdict


def corrupt_rows(repository, table, kind):
    with repository.store.write() as connection:
        condition = (table.c.kind == kind) & (table.c.ref == repository.store.get_ref("1234"))
        assert connection.execute(table.update().where(condition).values(sealed=b"rot")).rowcount


def test_replay_of_replaced_enrolment_is_detected(repository, clock):
    clock.sleep(60)
    enrol_recordings(
        repository, "test", Invitation("1234"), load_audio("man", 6, 9), should_replace=True
    )
    assert make_call(repository, simulate_channel(load_audio("man", 2, 3))) == REPLAY_VERDICT


def test_replay_of_abandoned_enrolment_is_detected(repository):
    code = provisioning.invite_speaker(repository.store, "test", Invitation("1234"), replace=True)
    dtmf_entries = ["*", "1234#", f"{code}#", "1"]
    run_call(
        repository,
        dtmf_entries,
        load_audio("man", 6),
        number=HOME_PHONE,
        instead={11: Disconnected()},
    )
    assert make_call(repository, simulate_channel(load_audio("man", 6, 7))) == REPLAY_VERDICT


@pytest.mark.parametrize("flood_audio", ["other-man", "the recording"])
@pytest.mark.parametrize("failure", ["a high threshold", "another phone", "hanging up"])
def test_uncounted_calls_do_not_evict_failed_call_fingerprints(
    repository, clock, failure, flood_audio
):
    original_audio = load_audio("man", 6, 6)
    if failure == "a high threshold":
        score = run_call(repository, voice=load_audio("man", 9, 9), number=HOME_PHONE).record.score
        set_threshold(repository, "test", score + 1.2)
        assert make_call(repository, original_audio)[0] == "reject"
        set_threshold(repository, "test", None)
    elif failure == "another phone":
        assert make_call(repository, original_audio, OTHER_PHONE) == (
            "reject",
            "unregistered_phone",
        )
    else:
        for missing_word in "au":
            make_call(
                repository,
                {word: original_audio[word] for word in original_audio if word != missing_word},
            )
    for _ in range(11):
        clock.sleep(1)
        recordings = original_audio if flood_audio == "the recording" else load_audio(flood_audio)
        make_call(repository, recordings, instead={5: Disconnected()})
    assert make_call(repository, simulate_channel(original_audio)) == REPLAY_VERDICT
    assert make_call(repository, simulate_channel(load_audio("man", 7)))[0] == "accept"


@pytest.mark.parametrize("kind", ["enrolment", "accepted"])
def test_corrupt_fingerprint_does_not_block_verification(repository, kind):
    enrol_speaker(repository, "5678", "woman", [HOME_PHONE])
    assert make_call(repository, load_audio("man", 6))[0] == "accept"
    corrupt_rows(repository, schema.fingerprints, kind)
    assert (
        run_call(repository, voice=load_audio("woman", 6), number=HOME_PHONE).verdict[0] == "accept"
    )
    assert make_call(repository, load_audio("man", 7))[0] == "accept"
    assert make_call(repository, simulate_channel(load_audio("man", 1, 2))) == REPLAY_VERDICT


def test_corrupt_enrolment_does_not_block_shared_phone(repository):
    enrol_speaker(repository, "5678", "woman", [HOME_PHONE])
    corrupt_rows(repository, schema.recordings, "enrolment")
    assert (
        run_call(repository, voice=load_audio("woman", 6), number=HOME_PHONE).verdict[0] == "accept"
    )
    assert make_call(repository, load_audio("man", 6)) == ("unsure", "service_error")


def test_restore_repairs_corrupt_rows_after_voiceprint_change(repository, tmp_path):
    assert make_call(repository, load_audio("man", 6))[0] == "accept"
    maintenance.create_backup(repository.store, "test", tmp_path / "backup")
    speakers.roll_back_model(repository.store, "test", "1234")
    corrupt_rows(repository, schema.fingerprints, "accepted")
    corrupt_rows(repository, schema.recordings, "enrolment")
    maintenance.restore_backup(repository.store.settings, "test", tmp_path / "backup")
    assert make_call(repository, load_audio("man", 6, 6)) == REPLAY_VERDICT


TRANSFORMS = {
    "faster": lambda samples: soxr.resample(samples, 8160, 8000),
    "slower": lambda samples: soxr.resample(samples, 7750, 8000),
    "backwards": lambda samples: samples[::-1],
    "two semitones up and shorter": lambda samples: apply_transform(
        samples.astype(float), VoiceTransform(2, 0.86)
    ),
    "shifted and stretched": lambda samples: apply_transform(
        samples.astype(float), VoiceTransform(0.7, 1.1)
    ),
}


@pytest.mark.parametrize("database_url", [None])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transformed_enrolment_is_replay_but_transformed_new_audio_is_not(repository, transform):
    def transform_round(utterance_index):
        recordings = load_audio("vowels/v03", utterance_index, utterance_index)
        return {
            w: [TRANSFORMS[transform](t[0]).astype(np.float32)] * 2 for w, t in recordings.items()
        }

    enrol_speaker(repository, "1234", "vowels/v03", phones=[HOME_PHONE], replace=True)
    set_threshold(repository, "test", 2)
    assert make_call(repository, simulate_channel(transform_round(2))) == REPLAY_VERDICT
    assert make_call(repository, simulate_channel(transform_round(8))) != REPLAY_VERDICT


@pytest.mark.parametrize("padding", ["ticks", "another sound"])
@pytest.mark.parametrize("speed", [1, 1.03])
def test_padded_replay_is_detected_among_many_fingerprints(padding, speed):
    recordings, engine = load_audio("vowels/v03"), load_engine("neural")
    fingerprints = [
        compute_fingerprint(samples) for word_audio in recordings.values() for samples in word_audio
    ]
    tail = np.tile(np.pad(generate_noise(0.02, 0), (1120, 0)), 8)
    if padding == "another sound":
        tail = np.concatenate([*load_audio("other-man")["o"][:4]])[:10_000]
        tail /= tail.std()
    padded = {
        word: [
            np.r_[
                soxr.resample(word_audio[1], 8000 * speed, 8000), 0.4 * word_audio[1].std() * tail
            ]
        ]
        for word, word_audio in recordings.items()
    }
    utterances = RecordedCaller(engine, simulate_channel(padded)).capture_first_rounds(1)
    assert ReplayDetector(dict.fromkeys(recordings, fingerprints)).is_replay(utterances.rounds[0])


def compute_format_1_fingerprint(samples):
    frames = compute_fingerprint(samples)
    frames["marks"] &= 3
    return frames


def test_format_1_fingerprint_matches_among_newer_formats():
    rounds = [*zip(*load_audio("vowels/v03").values(), strict=False)]
    stored_fingerprints = {
        word: [
            compute_format_1_fingerprint(rounds[0][n]),
            *(compute_fingerprint(later_round[n]) for later_round in rounds[1:9]),
        ]
        for n, word in enumerate("aeiou")
    }
    engine = load_engine("neural")
    for utterance_index, is_replay in ((1, True), (10, False)):
        caller = RecordedCaller(
            engine, simulate_channel(load_audio("vowels/v03", utterance_index, utterance_index))
        )
        assert (
            ReplayDetector(stored_fingerprints).is_replay(caller.capture_first_rounds(1).rounds[0])
            is is_replay
        )


@pytest.mark.parametrize("database_url", [None])
def test_transformed_replay_of_format_1_enrolment_is_detected(repository, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("agent.audio.utterance.compute_fingerprint", compute_format_1_fingerprint)
        enrol_speaker(repository, "1234", "vowels/v03", phones=[HOME_PHONE], replace=True)
    set_threshold(repository, "test", 2)
    faster_audio = {
        w: [TRANSFORMS["faster"](t[0])] * 2 for w, t in load_audio("vowels/v03", 2, 2).items()
    }
    assert make_call(repository, simulate_channel(faster_audio)) == REPLAY_VERDICT


def test_fingerprints_of_last_fifty_accepted_calls_are_retained(repository, clock):
    with repository.store.write() as connection:
        for index in range(55):
            clock.sleep(1)
            fingerprints = {"a": [bytes([index]) * 15]}
            enrolments.save_fingerprints(
                repository.store,
                connection,
                repository.store.get_ref("1234"),
                "accepted",
                fingerprints,
            )
    assert sum(row.kind == "accepted" for row in read_rows(repository, schema.fingerprints)) == 50
