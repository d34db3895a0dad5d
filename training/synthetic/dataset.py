"""Bona fide and spoofed words for the synthetic speech detector, cached on disk."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
import soundfile as sf
import soxr
from numpy.typing import NDArray
from scipy import fft, ndimage, signal

from agent.audio.features import SAMPLE_RATE, FloatArray
from training.augmentation import CROP_SAMPLES, ChannelAugmenter, transcode_audio
from training.corpus import Utterance
from training.synthetic.generators import VOCODERS, Random, TtsVoice

BONA_FIDE = "Real"
CODECS = ("gsm", "amr-5.9", "amr-7.4", "amr-12.2")  # assigned to rounds in rotation
_MIN_SNR_DB, _DENOISE_RATE = 15, 0.2


@dataclass(frozen=True)
class Examples:
    """Rounds of five words by one speaker, as (rounds, 5, CROP)."""

    clean: NDArray[np.float16]
    coded: NDArray[np.float16]  # after channel augmentation and a mobile codec


def _crop_speech(samples: FloatArray, rng: Random, min_ratio: float = 0.6) -> FloatArray:
    samples = np.pad(samples, (0, max(0, CROP_SAMPLES - len(samples))))
    energy = np.cumsum(np.square(samples, dtype=float))
    loudness = energy[CROP_SAMPLES - 1 :] - energy[: len(energy) - CROP_SAMPLES + 1]
    crop = samples[rng.choice(np.flatnonzero(loudness >= min_ratio * loudness.max())) :][
        :CROP_SAMPLES
    ]
    return (0.3 * crop / (np.abs(crop).max() + 1e-9)).astype(np.float32)


def _denoise_word(word: FloatArray, rng: Random) -> FloatArray:
    """Apply Wiener-style noise suppression, as many phones do to bona fide speech."""
    spectra = signal.stft(word, nperseg=256)[2]
    power = np.abs(spectra) ** 2
    floor = power.mean() * 10 ** rng.uniform(-3.5, -1.5) + 1e-20
    return signal.istft(spectra * (0.05 + power / (power + floor)), nperseg=256)[1][:CROP_SAMPLES]


def _transcode_rounds(rounds: FloatArray, codec: str) -> FloatArray:
    return transcode_audio(rounds.ravel(), codec).reshape(rounds.shape)


def _apply_opus(rounds: FloatArray) -> FloatArray:
    """Encode and decode with the corpus's Opus settings."""
    sf.write(
        file := BytesIO(), rounds.ravel(), SAMPLE_RATE, "OPUS", format="OGG", compression_level=0.94
    )
    return sf.read(BytesIO(file.getvalue()), dtype="float32")[0].reshape(rounds.shape)


def _enhance_harmonics(words: FloatArray, rng: Random) -> FloatArray:
    """Deepen the spectral valleys between harmonics, which Opus coding fills."""
    spectra = signal.stft(words, nperseg=384)[2]
    power = np.abs(spectra) ** 2
    peaks = ndimage.maximum_filter1d(power, 15, axis=1) + 1e-20
    return signal.istft(spectra * (power / peaks) ** rng.uniform(0.05, 0.3), nperseg=384)[1]


def _balance_codec_artefacts(rounds: FloatArray, is_bona_fide: bool, rng: Random) -> FloatArray:
    """Decorrelate Opus artefacts from the label: the corpus is Opus-coded, and calls are not."""
    rounds = rounds if is_bona_fide else _apply_opus(rounds)
    is_recoded = rng.random(len(rounds)) < (0.25 if is_bona_fide else 0.35)
    rounds[is_recoded] = _apply_opus(rounds[is_recoded])
    for index in np.flatnonzero(rng.random(len(rounds)) < (0.4 if is_bona_fide else 0.25)):
        rounds[index] = _enhance_harmonics(rounds[index], rng)
    return rounds


def augment_words(
    words: NDArray[np.floating], augmenter: ChannelAugmenter, rng: Random
) -> FloatArray:
    spectra = fft.rfft(words.reshape(-1, CROP_SAMPLES).astype(np.float32))
    return augmenter.augment_batch(spectra, 0.03, rng, _MIN_SNR_DB).reshape(words.shape)


def gate_words(words: FloatArray, rng: Random) -> FloatArray:
    """Window each crop to a word's duration, with silence on both sides."""
    half_width = rng.uniform(900, 2600, (len(words), 1))
    centre, fade = rng.uniform((2400, 1), (CROP_SAMPLES - 2400, 400), (len(words), 1, 2)).transpose(
        2, 0, 1
    )
    return words * ((half_width - np.abs(np.arange(CROP_SAMPLES) - centre)) / fade).clip(
        0, 1
    ).astype(np.float32)


class DatasetBuilder:
    """Builds examples from one speaker split, and caches them in `directory`."""

    def __init__(
        self,
        load_utterances: Callable[[], list[Utterance]],
        voices: Mapping[str, TtsVoice],
        augmenter: ChannelAugmenter,
        directory: Path,
    ) -> None:
        self._voices, self._augmenter, self._directory = voices, augmenter, directory
        self._load_utterances = load_utterances  # slow to read, and seldom needed

    def load_examples(self, method: str, round_count: int) -> Examples:
        if not (path := self._directory / f"{method}-{round_count}.npy").exists():
            rng = np.random.default_rng([round_count, *method.encode()])
            generate_words = (
                self._generate_from_tts if method in self._voices else self._generate_from_corpus
            )
            clean = np.array([*generate_words(method, round_count, rng)], np.float32).reshape(
                round_count, 5, CROP_SAMPLES
            )
            clean = _balance_codec_artefacts(clean, method == BONA_FIDE, rng)
            coded = 0.3 * augment_words(clean, self._augmenter, rng)
            for index, codec in enumerate(CODECS):
                coded[index :: len(CODECS)] = _transcode_rounds(coded[index :: len(CODECS)], codec)
            np.save(
                temp_path := path.with_suffix(".part.npy"), np.array([clean, coded], np.float16)
            )
            temp_path.rename(path)
        return Examples(*np.load(path, mmap_mode="r"))

    def _generate_from_corpus(
        self, method: str, round_count: int, rng: Random
    ) -> Iterator[FloatArray]:
        by_speaker = defaultdict(list)
        for utterance in self._load_utterances():
            by_speaker[utterance.speaker].append(utterance)
        speakers = [utterances for utterances in by_speaker.values() if len(utterances) >= 3]
        # Sustained vowels are rare, and are the bona fide speech most similar to synthetic.
        weights = np.array([60 if "vowel" in s[0].word else min(30, len(s)) for s in speakers])
        for index in rng.choice(len(speakers), round_count, p=weights / weights.sum()):
            utterances = speakers[index]
            speed, is_denoised = rng.triangular(0.78, 0.95, 1.35), rng.random() < _DENOISE_RATE
            for n in np.resize(rng.permutation(len(utterances)), 5):
                word = _crop_speech(
                    soxr.resample(utterances[n].samples, SAMPLE_RATE * speed, SAMPLE_RATE), rng
                )
                if method != BONA_FIDE:
                    word = _crop_speech(VOCODERS[method](word, rng), rng)
                yield _denoise_word(word, rng) if is_denoised else word

    def _generate_from_tts(
        self, method: str, round_count: int, rng: Random
    ) -> Iterator[FloatArray]:
        """Yield three rounds per sentence, each at its own speed, because synthesis is slow."""
        for index in range(round_count):
            if index % 3 == 0:
                sentence = self._voices[method](rng).astype(np.float32)
            resampled = soxr.resample(sentence, SAMPLE_RATE * rng.uniform(0.8, 1.12), SAMPLE_RATE)
            is_denoised = rng.random() < _DENOISE_RATE
            for word in (_crop_speech(resampled, rng, 0.25) for _ in range(5)):
                yield _denoise_word(word, rng) if is_denoised else word
