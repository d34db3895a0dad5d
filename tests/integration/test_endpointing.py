"""Endpointing of disfluent, clipped and noisy speech, with real audio through the dialogue."""

from functools import cache

import numpy as np
import pytest

from agent.audio.endpointing import Endpointer
from agent.audio.utterance import Utterance
from agent.errors import InputError
from agent.policy.decision import Reason
from agent.recognition.engines import load_engine
from agent.recognition.enrolment import validate_enrolment
from agent.recognition.utterance_set import RecordedCaller
from agent.service import provisioning, speakers
from agent.service.enrolment import enrol_recordings
from agent.service.provisioning import Invitation
from benchmarks.simulation.caller_behaviour import (
    BEHAVIOURS,
    DEGRADED_ENROLMENTS,
    BackgroundSounds,
    CallerBehaviour,
    SimulatedCaller,
)
from benchmarks.simulation.channel import CHANNELS, load_noise_sources, transmit_words
from benchmarks.simulation.hold_music import generate_hold_music
from testbed import simulated_call
from tests.support import (
    WORDS,
    enrol_speaker,
    find_corpus,
    generate_noise,
    get_prompts,
    load_audio,
    load_catalogue,
)

USABLE_BEHAVIOURS = [
    "talker 20 dB below",
    "talker 20 dB below, slow",
    "talker 30 dB below, slow",
    "ji before half",
    "ji before all",
    "cough before a fifth",
    "on the beep",
]
UNUSABLE_BEHAVIOURS = {"talker 10 dB below": "too_noisy", "shouting, clipped": "too_loud"}
ENROLMENT_ERRORS = {
    "ring-back tone": "too_noisy",
    "talker 15 dB below": "too_noisy",
    "clipped": "too_loud",
}


@pytest.fixture
def database_url():
    return None


@cache
def build_synthetic_noises():
    babble = np.concatenate(
        [audio for name, audio in get_prompts().audio.items() if "word_" not in name]
    )
    cough = generate_noise(0.3, -12, seed=1) * np.linspace(1, 0, 2400, dtype=np.float32)
    music = [generate_hold_music(seed) for seed in range(6)]
    return BackgroundSounds([babble[::-1]], [generate_noise(5, -20)], [cough], music)


def run_call(repository, digits, recording_sets, behaviour, seed=0):
    caller = SimulatedCaller(
        recording_sets, behaviour, build_synthetic_noises(), np.random.default_rng(seed)
    )
    return simulated_call.simulate_call(
        repository, load_catalogue(), [digits], caller.answer_prompt, caller.generate_background()
    )


def get_outcome(result):
    return result.record.outcome, result.record.reason


def invite_speaker(repository):
    return provisioning.invite_speaker(repository.store, "test", Invitation("1234", any_phone=True))


@pytest.mark.parametrize("behaviour", USABLE_BEHAVIOURS)
def test_target_speaker_is_accepted(repository, behaviour):
    enrol_speaker(repository, "1234")
    assert (
        get_outcome(run_call(repository, "1234#", [load_audio("man", 6)], BEHAVIOURS[behaviour]))[0]
        == "accept"
    )


@pytest.mark.parametrize("behaviour", UNUSABLE_BEHAVIOURS)
@pytest.mark.parametrize("speaker", ["man", "other-man"])
def test_unusable_audio_plays_advice_and_is_not_scored(repository, behaviour, speaker):
    enrol_speaker(repository, "1234")
    result = run_call(repository, "1234#", [load_audio(speaker, 6)], BEHAVIOURS[behaviour])
    assert get_outcome(result) == ("unsure", UNUSABLE_BEHAVIOURS[behaviour])
    assert UNUSABLE_BEHAVIOURS[behaviour] in result.prompts
    assert result.record.score is None
    assert speakers.get_profile(repository.store, "test", "1234").lockout.in_a_month == 0


def test_only_one_segment_per_prompt_is_scored(repository):
    enrol_speaker(repository, "1234")
    recording_sets = [load_audio("other-man"), load_audio("woman"), load_audio("woman", 3)]
    result = run_call(repository, "1234#", recording_sets, BEHAVIOURS["three voices"])
    assert get_outcome(result)[0] != "accept"
    assert len(result.utterances) <= 10


def test_segment_selection_is_independent_of_claim(repository):
    enrol_speaker(repository, "1234")
    enrol_speaker(repository, "5678", "woman")
    behaviour = CallerBehaviour(interferer_db=22, filler_ratio=0.5, cough_ratio=0.2)
    first_result, second_result = (
        run_call(repository, digits, [load_audio("man", 6)], behaviour)
        for digits in ("1234#", "5678#")
    )
    for (_, first), (_, second) in zip(
        first_result.utterances[:5], second_result.utterances[:5], strict=True
    ):
        np.testing.assert_array_equal(first.samples, second.samples)


def test_clean_utterance_has_low_endpoint_delay(repository):
    enrol_speaker(repository, "1234")
    assert (
        run_call(repository, "1234#", [load_audio("man", 6)], CallerBehaviour()).endpoint_delay_s
        < 0.3
    )


def capture_word(endpointer, *signals):
    """Return the result and its time, for a quiet channel with each (start_s, samples) mixed in."""
    audio = generate_noise(9, -65)
    for start_s, samples in signals:
        audio[int(8000 * start_s) :][: len(samples)] += samples
    endpointer.begin_word(get_prompts().echo_references["o"])
    index, result = 0, None
    while result is None:
        start, index = index, index + endpointer.required_sample_count
        result = endpointer.push_samples(audio[start:index])
    return result, index / 8000


def contains_samples(result, samples):
    if not isinstance(result, Utterance):
        return False
    norm = np.linalg.norm(result.samples) * np.linalg.norm(samples)
    return np.correlate(result.samples, samples, "full").max() > 0.8 * norm


def load_short_word(word, take=0):
    return load_audio("other-man")[word][take]


def cut_filler(duration_s):
    """Return the loudest part of an "ee", which is the vowel of "ji"."""
    clip, length = load_short_word("e", 1), int(8000 * duration_s)
    start = np.convolve(clip**2, np.ones(length), "valid").argmax()
    return 0.7 * clip[start : start + length] * np.hanning(length) ** 0.25


@pytest.mark.parametrize("seed", range(6))
def test_hold_music_is_not_a_word_and_does_not_affect_the_next_word(seed):
    endpointer, music = Endpointer(), 0.1 * build_synthetic_noises().music[seed]
    for excerpt in (music[:40000], music[40000:80000]):
        assert isinstance(capture_word(endpointer, (0, excerpt))[0], Reason)
    word = load_short_word("o") / 4
    assert contains_samples(capture_word(endpointer, (1.6, word))[0], word)


def test_word_after_music_stops_is_accepted():
    music, word = 0.1 * build_synthetic_noises().music[1][:16000], load_short_word("o")
    assert contains_samples(capture_word(Endpointer(), (0, music), (2.8, word))[0], word)


def test_ring_back_tone_is_not_a_word():
    tone = 0.1 * np.sin(2 * np.pi * 400 * np.arange(2400) / 8000)
    assert capture_word(Endpointer(), (1.6, tone))[0] is Reason.NO_SPEECH


def test_call_continues_after_hold_music(repository):
    enrol_speaker(repository, "1234")
    result = run_call(repository, "1234#", [load_audio("man", 6)], BEHAVIOURS["hold music"])
    assert get_outcome(result)[0] == "accept"
    assert result.prompts.count("no_speech") + result.prompts.count("too_noisy") == 2


@pytest.mark.parametrize("voice", ["man", "other-man", "woman"])
def test_detector_passes_every_synthetic_word(voice):
    recordings = [clip for clips in load_audio(voice).values() for clip in clips]
    assert all(isinstance(Endpointer().process_recording(c), Utterance) for c in recordings)


@pytest.mark.parametrize("filler_start_s", [1.2, 2.7], ids=["before", "after"])
@pytest.mark.parametrize("name", WORDS)
def test_word_is_selected_over_filler(name, filler_start_s):
    word = load_short_word(name)
    result, _ = capture_word(Endpointer(), (1.9, word), (filler_start_s, cut_filler(0.22)))
    assert contains_samples(result, word)


def test_ambiguous_answer_is_retried_once():
    endpointer, word = Endpointer(), load_short_word("e")
    assert capture_word(endpointer, (1.4, word), (2.2, word))[0] is Reason.TOO_LONG
    assert contains_samples(capture_word(endpointer, (1.4, word), (2.2, word))[0], word)


def test_trailing_filler_does_not_delay_the_last_word():
    endpointer = Endpointer()
    for name in "aeiu":
        capture_word(endpointer, (1.4, load_short_word(name)), (2.2, cut_filler(0.22)))
    word = load_short_word("o")
    result, time_s = capture_word(endpointer, (1.4, word))
    assert contains_samples(result, word)
    assert time_s - 1.4 - len(word) / 8000 < 0.3


def test_breathy_word_does_not_wait_for_another_segment():
    word = load_audio("man")["a"][0]
    envelope = np.sqrt(np.convolve(word**2, np.ones(200) / 200, "same"))
    spectrum = np.abs(np.fft.rfft(word)) * np.fft.rfft(generate_noise(1, 0)[: len(word)])
    breath = np.fft.irfft(spectrum, len(word))
    word = word + 1.1 * envelope * breath / breath.std()
    result, time_s = capture_word(Endpointer(), (1.4, word))
    assert contains_samples(result, word)
    assert time_s - 1.4 - len(word) / 8000 < 0.9


@pytest.mark.parametrize(("duration_s", "is_usable"), [(0.14, False), (0.5, True)])
def test_short_word_needs_a_quieter_interferer(duration_s, is_usable):
    clip = np.tile(cut_filler(0.1), 5)[: int(8000 * duration_s)]
    babble = build_synthetic_noises().interferers[0][:64000]
    gain = clip.std() / babble.std() * 10 ** (-21 / 20)
    result, _ = capture_word(Endpointer(), (0, gain * babble), (3, clip))
    assert isinstance(result, Utterance) == is_usable


@pytest.mark.parametrize("behaviour", ENROLMENT_ERRORS)
def test_low_quality_enrolment_stops_early_with_advice(repository, behaviour):
    digits = f"*1234#{invite_speaker(repository)}#1"
    result = run_call(repository, digits, [load_audio("man", 1, 5)], DEGRADED_ENROLMENTS[behaviour])
    assert get_outcome(result) == ("not_enrolled", ENROLMENT_ERRORS[behaviour])
    assert ENROLMENT_ERRORS[behaviour] in result.prompts
    assert len(result.utterances) <= 10


def enrol_degraded_files(repository, behaviour):
    clean_audio, rng = load_audio("man", 1, 5), np.random.default_rng(0)
    caller = SimulatedCaller([clean_audio], behaviour, build_synthetic_noises(), rng)
    backgrounds = iter(caller.generate_background().reshape(-1, 19200))
    files = {word: [next(backgrounds) for _ in clean_audio[word]] for word in WORDS}
    for word, recordings in files.items():
        for recording in recordings:
            response = caller.answer_prompt(word).samples
            recording[6000 : 6000 + len(response)] += response
    return enrol_recordings(repository, "test", Invitation("1234", any_phone=True), files, False)


@pytest.mark.parametrize("name", [*ENROLMENT_ERRORS, "steady tone"])
def test_low_quality_files_are_not_enrolled(repository, name):
    behaviour = CallerBehaviour(interferer_db=8) if "talker" in name else DEGRADED_ENROLMENTS[name]
    with pytest.raises(InputError, match="too_loud" if name == "clipped" else "another voice"):
        enrol_degraded_files(repository, behaviour)


def test_files_with_an_interfering_speaker_15_db_below_are_enrolled(repository):
    assert enrol_degraded_files(repository, CallerBehaviour(interferer_db=15)).used_count >= 20


def test_low_quality_utterance_is_dropped_from_enrolment():
    recordings = load_audio("man", 1, 5)
    padded = np.pad(recordings["a"][0], 4000)
    tone = np.sin(np.arange(len(padded)) * 0.33) * np.abs(padded).max() / 6
    recordings["a"] = [(padded + tone).astype(np.float32), *recordings["a"][1:]]
    utterances = RecordedCaller(load_engine("neural"), recordings).capture_all()
    assert len(utterances.by_word["a"]) == 5
    assert validate_enrolment(utterances, False) is None
    assert [embedded.utterance.quality.tone_below_db for embedded in utterances.by_word["a"]] == [
        None
    ] * 4


@pytest.mark.parametrize("speaker", ["v04", "v18", "v24"])
def test_steady_vowels_over_noisy_phones_are_not_taken_for_music(speaker):
    directory, rng = find_corpus("vowels") / speaker, np.random.default_rng(1)
    for words in list(zip(*load_audio(f"vowels/{speaker}").values(), strict=False))[:8]:
        clips = transmit_words(words, CHANNELS["other-phone"], load_noise_sources(directory), rng)
        results = [Endpointer().process_recording(clip.astype(np.float32)) for clip in clips]
        assert not [result for result in results if isinstance(result, Reason)]
