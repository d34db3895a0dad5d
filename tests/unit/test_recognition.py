"""The engines, the word checks and the policy."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from agent.audio.features import SAMPLE_RATE
from agent.policy import scoring
from agent.policy.claims import ClaimState
from agent.policy.scoring import OperatingPoint
from agent.recognition.engines import load_engine
from agent.recognition.engines.mfcc_knn import MFCC_COUNT, MfccKnnEngine
from agent.recognition.enrolment import build_voiceprint, validate_enrolment
from agent.recognition.identification import Gallery
from agent.recognition.replay_detection import ReplayDetector
from agent.recognition.utterance_set import RecordedCaller
from agent.recognition.verifier import Candidate, Verifier
from tests.support import WORDS, find_corpus, load_audio

ENGINE, THRESHOLD = load_engine("neural"), OperatingPoint(0.001).compute_threshold()


def embed_recordings(recordings, engine=ENGINE):
    return RecordedCaller(engine, recordings).capture_all()


def build_candidate(name, engine=ENGINE):
    return Candidate(
        build_voiceprint(engine, embed_recordings(load_audio(name, 1, 5), engine).embeddings),
        ReplayDetector({}),
    )


def build_round(name, order):
    recordings = load_audio(name, 6, 6)
    return embed_recordings(
        {prompted: recordings[spoken] for prompted, spoken in zip(WORDS, order, strict=True)}
    )


def verify_round(utterances, enrolled, threshold):
    return Verifier(enrolled, threshold, False).verify_rounds(utterances)


def swap_words(first, second):
    return WORDS.translate(str.maketrans(first + second, second + first))


@pytest.mark.parametrize("name", ["man", "woman", "other-man"])
def test_target_speaker_with_wrong_words_is_rejected(name):
    enrolled = [build_candidate(name)]
    assert verify_round(build_round(name, WORDS), enrolled, THRESHOLD).decision.outcome == "accept"
    assert (
        verify_round(build_round(name, "eioua"), enrolled, THRESHOLD).decision.reason
        == "wrong_word"
    )
    for order in ["aaaaa", *(swap_words(*pair) for pair in combinations(WORDS, 2))]:
        assert (
            verify_round(build_round(name, order), enrolled, THRESHOLD).decision.outcome == "reject"
        ), order


def test_enrolment_accepts_corpus_speakers_and_rejects_repeated_word():
    for corpus_set in ("vowels", "digits"):
        for directory in sorted(find_corpus(corpus_set).iterdir()):
            recordings = load_audio(f"{corpus_set}/{directory.name}")
            assert (
                validate_enrolment(
                    embed_recordings({word: spoken[:5] for word, spoken in recordings.items()}),
                    False,
                )
                is None
            )
            one_word = next(iter(recordings.values()))
            repeated = {
                word: [one_word[(n + k) % len(one_word)] for k in (0, 3, 6)]
                for n, word in enumerate(recordings)
            }
            assert validate_enrolment(embed_recordings(repeated), False) == "same_words"


def test_decoy_retry_rate_matches_normal_distribution():
    from statistics import NormalDist

    utterances = embed_recordings(load_audio("man", 6, 6))
    decoys = [Verifier([], THRESHOLD, False, seed) for seed in range(4000)]
    retry_rate = np.mean(
        [bool(decoy.verify_rounds(utterances, ClaimState.LOCKED).next_action) for decoy in decoys]
    )
    assert retry_rate == pytest.approx(
        NormalDist().cdf(scoring.SECOND_ROUND_MARGIN - THRESHOLD), abs=0.008
    )


@pytest.mark.parametrize("name", ["neural", "paper"])
def test_identification_ranks_the_speaker_first(name):
    engine, names = load_engine(name), ["woman", "man", "other-man"]
    gallery = Gallery(names, np.stack([build_candidate(n, engine).voiceprint.model for n in names]))
    assert [
        gallery.find_top_matches(engine, embed_recordings(load_audio(n, 6, 6), engine).probe, 2)[
            0
        ].speaker
        for n in names
    ] == names


@pytest.mark.parametrize(
    ("name", "version", "expected_scores"),
    [
        ("neural", "neural-41f92882", [[6.201, -0.027, -2.062], [0.12, 5.989, -2.878]]),
        ("paper", "paper-0600d028", [[8.103, 0.301, 0.618], [0.675, 6.778, -1.714]]),
    ],
)
def test_engine_version_pins_the_weights_and_the_reference_scores(name, version, expected_scores):
    """If the scores change on purpose, declare a new version in RELEASED_VERSIONS."""
    engine, speakers = load_engine(name), ["man", "woman", "other-man"]
    models = np.stack([build_candidate(speaker, engine).voiceprint.model for speaker in speakers])
    scores = [
        engine.score_models(models, embed_recordings(load_audio(s, 6, 6), engine).probe)
        for s in speakers[:2]
    ]
    assert engine.version == version
    np.testing.assert_allclose(scores, expected_scores, atol=0.003)


def test_mfcc_knn_features_estimate_pitch_and_formants_at_8_khz():
    from scipy.signal import lfilter

    audio = (np.arange(SAMPLE_RATE) % 64 == 0).astype(float)  # 125 Hz
    for formant_hz in (500, 1500, 2500):
        audio = lfilter(
            [1], [1, -2 * 0.96 * np.cos(2 * np.pi * formant_hz / SAMPLE_RATE), 0.96**2], audio
        )
    features = MfccKnnEngine.extract_features(audio.astype(np.float32))[5:]
    np.testing.assert_allclose(
        np.median(features[:, MFCC_COUNT:], axis=0), [125, 500, 1500, 2500], rtol=0.08
    )
    # With python_speech_features' default of no window, a stationary signal's cepstra would vary.
    assert features[:, 1:MFCC_COUNT].std(axis=0).max() < 0.5


def test_tightly_trimmed_recording_is_captured():
    def trim_samples(samples):
        indices = np.flatnonzero(np.abs(samples) > np.abs(samples).max() / 2)
        return samples[indices[0] : indices[-1]]

    trimmed = {
        word: [trim_samples(samples) for samples in spoken]
        for word, spoken in load_audio("man", 1, 5).items()
    }
    assert len(list(embed_recordings(trimmed))) == 25


@pytest.mark.parametrize(("margin_db", "expected"), [(13, None), (11, "too_noisy")])
def test_enrolment_allows_an_interfering_speaker_down_to_12_db(margin_db, expected):
    utterances = embed_recordings(load_audio("man", 1, 3))
    for item in utterances:
        item.utterance.quality = replace(item.utterance.quality, talker_below_db=margin_db)
    assert validate_enrolment(utterances, False) == expected
