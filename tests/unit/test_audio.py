"""Features, endpointing, echo and DTMF detection."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from agent.audio.dtmf import InbandDtmfDetector
from agent.audio.endpointing import Endpointer
from agent.audio.features import FeatureStream, compute_levels_db, compute_log_mel, extract_rows
from agent.audio.files import read_audio
from agent.audio.fingerprint import compute_fingerprint, compute_similarity
from agent.audio.pcm import FrameBuffer, split_frames
from agent.audio.utterance import Utterance
from agent.policy.decision import Reason
from agent.recognition.engines import load_engine
from testbed.rtp_endpoint import generate_dtmf_tones
from tests.support import WORDS, find_corpus, generate_noise, get_prompts, load_audio

deterministic = settings(derandomize=True, deadline=None, max_examples=40, database=None)
WORD = load_audio("man")["o"][0]


def split_randomly(audio, seed):
    indices = np.random.default_rng(seed).integers(len(audio), size=30)
    return np.split(audio, np.sort(indices))


def mix_channel(*signals, noise_db=-60, seconds=9):
    """Return stationary noise with each (start_s, samples) of `signals` mixed in."""
    audio = generate_noise(seconds, noise_db)
    for start_s, samples in signals:
        tail = audio[int(8000 * start_s) :]
        tail[: len(samples)] += samples[: len(tail)]
    return audio


def run_endpointer(audio, word="o"):
    endpointer = Endpointer()
    endpointer.begin_word(get_prompts().echo_references[word])
    return endpointer.push_samples(audio)


def matches_word(result, word=WORD):
    return (
        isinstance(result, Utterance)
        and compute_similarity(compute_fingerprint(word), [compute_fingerprint(result.samples)])[0]
        > 0.3
    )


@pytest.mark.parametrize("seed", range(3))
def test_features_do_not_depend_on_chunking(seed):
    stream, audio = FeatureStream(), mix_channel((0.3, WORD), seconds=1.5)
    rows = np.concatenate([stream.push_samples(chunk) for chunk in split_randomly(audio, seed)])
    np.testing.assert_allclose(rows, compute_log_mel(audio), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_utterance_does_not_depend_on_chunking(seed):
    audio, endpointer = mix_channel((0.7, WORD), seconds=3), Endpointer()
    expected = Endpointer().push_samples(audio)
    utterance = next(
        item for chunk in split_randomly(audio, seed) if (item := endpointer.push_samples(chunk))
    )
    np.testing.assert_array_equal(utterance.samples, expected.samples)


@deterministic
@given(
    arrays(np.float32, st.integers(1, 200), elements=st.floats(-1, 1, width=32)),
    st.integers(1, 9000),
    st.integers(0, 3000),
)
def test_features_are_finite_for_arbitrary_audio(pattern, length, lead_samples):
    audio = np.pad(np.resize(pattern, length), (lead_samples, 0))
    assert np.isfinite(compute_log_mel(audio)).all()
    result = Endpointer().process_recording(audio)
    for engine in ENGINES:
        if isinstance(result, Utterance):
            assert np.isfinite(
                engine.compute_phonetic_vectors(engine.compute_embedding(result.samples))
            ).all()
            assert np.isfinite(
                compute_similarity(compute_fingerprint(result.samples), [compute_fingerprint(WORD)])
            )


ENGINES = [load_engine("neural"), load_engine("paper")]


@pytest.mark.parametrize("value", [0, 8 / 32768])
@pytest.mark.parametrize("silence_samples", [0, 321, 399, 400, 401, 4000])
@pytest.mark.parametrize("speech_samples", [0, 1, 1000])
def test_skipping_digital_silence_preserves_features(value, silence_samples, speech_samples):
    silence = np.full(silence_samples, value, np.float32)
    audio = np.concatenate([silence, generate_noise(1, -30)[:speech_samples]])
    np.testing.assert_allclose(extract_rows(audio), compute_log_mel(audio), atol=1e-4)


@pytest.mark.parametrize("delay_s", [0.05, 0.4, 0.78])
def test_final_echo_estimate_is_unchanged_by_later_audio(delay_s):
    reference = get_prompts().echo_references["o"]
    levels = compute_levels_db(
        compute_log_mel(mix_channel((delay_s, 0.2 * get_prompts().audio["word_o"]), (2, WORD)))
    )
    expected = reference.estimate_echo(levels)
    assert expected.is_final
    for frame_count in range(reference.frame_count, len(levels)):
        if (echo := reference.estimate_echo(levels[:frame_count])).is_final:
            np.testing.assert_array_equal(echo.frame_indices, expected.frame_indices)
            assert echo.is_correlated == expected.is_correlated


def test_levels_are_decibels_of_full_scale():
    tone = (0.1 * np.sqrt(2) * np.sin(np.arange(4000) * 0.8)).astype(np.float32)
    np.testing.assert_allclose(compute_levels_db(compute_log_mel(tone)), -20, atol=0.2)


def test_frame_buffer_drops_oldest_frames():
    buffer, audio = FrameBuffer(capacity_frames=3), np.arange(1600, dtype=np.float32) / 32768
    for frame in split_frames(audio):
        buffer.put(frame)
    np.testing.assert_array_equal(buffer.drain_samples(), audio[-480:])
    assert len(buffer) == 0


@pytest.mark.parametrize("noise_db", [-200, -65, -50, -38])
def test_word_is_detected_at_each_noise_level(noise_db):
    result = run_endpointer(mix_channel((1.5, WORD), noise_db=noise_db))
    assert matches_word(result)
    assert len(result.samples) < len(WORD) + 3800


@pytest.mark.parametrize(
    ("audio", "fault"),
    [
        (mix_channel(), Reason.NO_SPEECH),
        (mix_channel(noise_db=-200), Reason.NO_SPEECH),
        (mix_channel((1.5, WORD / 80), noise_db=-80), Reason.TOO_QUIET),
        (mix_channel((1.5, WORD), noise_db=-20), Reason.TOO_NOISY),
        (mix_channel((1.5, np.tile(WORD[400:3200], 24))), Reason.TOO_LONG),
        (mix_channel((0.1, WORD)), Reason.NO_SPEECH),
    ],
    ids=["hiss", "dead", "whisper", "din", "chatter", "before the beep"],
)
def test_capture_errors_are_classified(audio, fault):
    assert run_endpointer(audio) is fault


def test_cough_is_ignored():
    cough = generate_noise(0.25, -12, seed=1) * np.linspace(1, 0, 2000, dtype=np.float32)
    assert matches_word(run_endpointer(mix_channel((1.2, cough), (2.2, WORD))))


def test_word_overlapping_beep_is_not_truncated():
    assert matches_word(run_endpointer(mix_channel((0.9, WORD))))


def test_first_of_two_words_is_selected():
    assert matches_word(run_endpointer(mix_channel((1.4, WORD), (2.6, load_audio("man")["e"][0]))))


def test_background_speech_is_ignored():
    interference = (
        np.concatenate([load_audio("woman")[word][n] for n in range(3) for word in WORDS]) / 12
    )
    assert matches_word(run_endpointer(mix_channel((0, interference[:70000]), (1.6, WORD))))


@pytest.mark.parametrize("word", WORDS)
@pytest.mark.parametrize(
    ("delay_s", "gain_db"), [(0.05, -6), (0.3, -15), (0.6, 0), (1.3, -10), (2.5, 0)]
)
def test_prompt_echo_is_rejected(word, delay_s, gain_db):
    echo = get_prompts().audio[f"word_{word}"] * 10 ** (gain_db / 20)
    assert isinstance(run_endpointer(mix_channel((delay_s, echo)), word), Reason)


@pytest.mark.parametrize("word", WORDS)
def test_partial_prompt_echo_is_rejected(word):
    """Simulates an echo suppressor that opens late, or a caller who replays the prompt."""
    assert isinstance(
        run_endpointer(mix_channel((1.3, get_prompts().audio[f"word_{word}"][-5000:-1280])), word),
        Reason,
    )


@pytest.mark.parametrize("start_s", [1.1, 1.5, 2.0])
def test_word_is_detected_during_echo(start_s):
    result = run_endpointer(
        mix_channel((0.3, get_prompts().audio["word_o"] / 5.6), (start_s, WORD))
    )
    assert matches_word(result)
    assert len(result.samples) < len(WORD) + 3800


def test_speech_is_detected_in_ivr_recordings():
    """The recordings contain digit strings, so TOO_LONG is also a valid result.

    In two of them, breath on the microphone is louder than the voice, which gives TOO_NOISY.
    """
    results = [
        Endpointer().process_recording(read_audio(p))
        for p in sorted(find_corpus("ivr").glob("*/*"))
    ]
    errors = [item for item in results if isinstance(item, Reason) and item is not Reason.TOO_LONG]
    assert errors == [Reason.TOO_NOISY] * len(errors)
    assert len(errors) <= 2
    assert sum(isinstance(item, Utterance) for item in results) > 0.9 * len(results)


@pytest.mark.parametrize(("on_ms", "off_ms"), [(50, 50), (80, 80), (400, 100)])
def test_dtmf_tones_are_decoded(on_ms, off_ms):
    digits, detector = "0123456789*#1100", InbandDtmfDetector()
    audio = generate_dtmf_tones(digits, on_ms, off_ms)
    audio = audio + generate_noise(len(audio) / 8000, -40)
    assert "".join(detector.push_samples(chunk) for chunk in split_randomly(audio, 0)) == digits


def test_packet_loss_does_not_duplicate_digit():
    audio = generate_dtmf_tones("5", on_ms=300)
    audio[960:1120] = 0
    assert InbandDtmfDetector().push_samples(audio) == "5"


def test_prompts_do_not_trigger_dtmf():
    assert [
        name
        for name, audio in get_prompts().audio.items()
        if InbandDtmfDetector().push_samples(audio)
    ] == []


@pytest.mark.parametrize("part", ["vowels", "digits", "ivr"])
def test_speech_does_not_trigger_dtmf(part):
    files = sorted(find_corpus(part).glob("*/*.flac"))
    assert [path for path in files if InbandDtmfDetector().push_samples(read_audio(path))] == []
