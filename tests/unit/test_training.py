"""The corpus reader, the sampler and augmentation, none of which needs PyTorch."""

import numpy as np
import pytest
import soundfile as sf
from scipy import fft, signal

from agent.audio.features import BAND_COUNT, SAMPLE_RATE, estimate_pitch, frame_signal
from tests.support import generate_noise, load_audio
from training.augmentation import (
    CROP_SAMPLES,
    ChannelAugmenter,
    apply_styles,
    draw_styles,
    get_segment_length,
)
from training.corpus import Utterance, read_manifest
from training.sampler import VTL_FACTORS, CropSampler


def synthesise_vowel(samples):
    """A voice of 125 Hz, with formants at 600 and 1,800 Hz."""
    audio = (np.arange(samples) % 64 == 0).astype(float)
    for frequency_hz in (600, 1800):
        audio = signal.lfilter(
            [1], [1, -1.9 * np.cos(2 * np.pi * frequency_hz / SAMPLE_RATE), 0.95**2], audio
        )
    return audio.astype(np.float32)


def measure_restyled(semitones=0, vtl_factor=1.0, effort=0.0):
    """The pitch, the second formant's centre, and the share of power above 1.2 kHz."""
    (spectrum,) = apply_styles(
        [synthesise_vowel(get_segment_length(semitones))],
        np.array([vtl_factor]),
        np.array([effort]),
    )
    frequency_hz, power = fft.rfftfreq(CROP_SAMPLES, 1 / SAMPLE_RATE), np.abs(spectrum) ** 2
    is_high_band = frequency_hz > 1200
    pitch_hz = np.median(estimate_pitch(frame_signal(fft.irfft(spectrum)))[0])
    return (
        pitch_hz,
        np.average(frequency_hz[is_high_band], weights=power[is_high_band] ** 2),
        power[is_high_band].sum() / power.sum(),
    )


@pytest.mark.parametrize("semitones", [-4, 0, 3, 7])
@pytest.mark.parametrize("vtl_factor", [0.85, 1, 1.17])
def test_pitch_and_formants_shift_independently(semitones, vtl_factor):
    pitch_hz, formant_hz, _ = measure_restyled(semitones, vtl_factor)
    assert pitch_hz == pytest.approx(125 * 2 ** (semitones / 12), rel=0.03)
    assert formant_hz == pytest.approx(1800 * vtl_factor, rel=0.05)


def test_vocal_effort_raises_spectral_tilt_and_pitch():
    assert measure_restyled(effort=-1)[2] < measure_restyled()[2] < measure_restyled(effort=1)[2]
    styles = draw_styles(np.zeros(2000, bool), np.random.default_rng(0))
    assert np.corrcoef(styles.semitones, styles.effort)[0, 1] > 0.5


@pytest.fixture(scope="module")
def sampler():
    utterances = [
        Utterance(voice, word, samples)
        for voice in ("man", "woman")
        for word, utterances in load_audio(voice).items()
        for samples in utterances
    ]
    channels = ChannelAugmenter([generate_noise(2, -30)], np.random.default_rng(0))
    return CropSampler(utterances, [utterance.samples for utterance in utterances], channels)


def test_batch_is_deterministic_for_a_seed(sampler):
    first, repeated, other = (
        sampler.sample_batch(16, np.random.default_rng(seed)) for seed in (1, 1, 2)
    )
    assert first.features.shape == (16, 73, BAND_COUNT)
    assert np.isfinite(first.features).all()
    assert np.array_equal(first.features, repeated.features)
    assert not np.array_equal(first.features, other.features)
    assert first.speakers.max() < sampler.speaker_count == 2 * len(VTL_FACTORS)


def test_repeat_group_has_one_speaker_and_one_word(sampler):
    batch = sampler.sample_groups(12, 3, np.random.default_rng(0))
    for labels in (batch.speakers, batch.words):
        assert (np.ptp(labels.reshape(12, 3), axis=1) == 0).all()


def test_held_out_speakers_are_excluded_from_training(tmp_path):
    (tmp_path / "set").mkdir()
    sf.write(tmp_path / "set/all.wav", generate_noise(1, -20), SAMPLE_RATE)
    lines = [f"set/all.wav,s{n % 14},0,800,,a,high" for n in range(28)]
    (tmp_path / "manifest.csv").write_text(
        "\n".join(["file,speaker,start,end,word,text,manner", *lines])
    )
    training, held_out = read_manifest(tmp_path / "manifest.csv")
    assert (len(training), len(held_out), {u.word for u in training}) == (24, 4, {"vowel a"})
    assert not {u.speaker for u in training} & {u.speaker for u in held_out}
