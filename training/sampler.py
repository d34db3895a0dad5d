"""Batches of labelled, augmented crops, deterministic in seed and step so that runs resume."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from agent.audio.features import HOP_LENGTH, FloatArray, compute_log_mel
from training.augmentation import (
    CODECS,
    ChannelAugmenter,
    apply_styles,
    draw_styles,
    get_segment_length,
    transcode_audio,
)
from training.corpus import Utterance

# Each vocal tract length factor makes a new class of every speaker, with pitch shifted to match.
VTL_FACTORS = np.array([0.85, 0.92, 1, 1.085, 1.17])
CODEC_RATE, SUSTAIN_RATE, STRETCH_RATE = 0.4, 0.12, 0.3
CROSSTALK_RATE, GROUP_CROSSTALK_RATE = 0.12, 0.3  # of crops with an interfering speaker
EMOTIONS = ("angry", "happy", "fearful", "sad", "disgust", "bored")
EMOTION_WEIGHT = 2.0  # speakers recorded in several emotions are few and the most informative
NO_WORD = -100  # the label that cross-entropy ignores


@dataclass(frozen=True)
class Batch:
    features: FloatArray
    speakers: NDArray[np.int64]
    words: NDArray[np.int64]


def transcode_corpus(utterances: list[Utterance], cache_path: Path, seed: int) -> list[FloatArray]:
    """Return each utterance through one codec, cached because codecs are too slow per batch."""
    bounds = np.cumsum([0] + [len(utterance.samples) for utterance in utterances])
    if not cache_path.exists():
        rng = np.random.default_rng(seed)
        transcoded = np.zeros(bounds[-1], np.float16)
        for codec_index, codec in enumerate(CODECS):
            indices = range(codec_index, len(utterances), len(CODECS))
            clips = []
            for index in indices:
                clip = utterances[index].samples / (utterances[index].samples.std() + 1e-6)
                noise = rng.standard_normal(len(clip), np.float32) * 10 ** rng.uniform(-2.5, -1.2)
                clips.append((clip + noise) * 10 ** (rng.uniform(-34, -20) / 20))
            decoded, start = transcode_audio(np.concatenate(clips), codec), 0
            for index, clip in zip(indices, clips, strict=True):
                transcoded[bounds[index] : bounds[index + 1]] = decoded[start : start + len(clip)]
                start += len(clip)
        np.save(cache_path.with_suffix(".part.npy"), transcoded)
        cache_path.with_suffix(".part.npy").rename(cache_path)
    return np.split(np.load(cache_path).astype(np.float32), bounds[1:-1])


def _find_speech_offsets(samples: FloatArray) -> NDArray[np.intp]:
    energy = np.square(
        samples[: len(samples) // HOP_LENGTH * HOP_LENGTH].reshape(-1, HOP_LENGTH)
    ).mean(axis=1)
    smoothed = np.convolve(energy, np.ones(min(15, len(energy))), "same")
    return np.flatnonzero(smoothed >= 0.15 * np.percentile(smoothed, 95)) * HOP_LENGTH


class CropSampler:
    def __init__(
        self, utterances: list[Utterance], transcoded: list[FloatArray], augmenter: ChannelAugmenter
    ) -> None:
        self._waveforms = [utterance.samples for utterance in utterances], transcoded
        self._augmenter = augmenter
        self._speech_offsets = [_find_speech_offsets(utterance.samples) for utterance in utterances]
        speakers, self.speaker_ids = np.unique([u.speaker for u in utterances], return_inverse=True)
        words, word_ids = np.unique([u.word for u in utterances], return_inverse=True)
        self.word_ids = np.where(words[word_ids] == "", NO_WORD, word_ids)
        self.speaker_count, self.word_count = len(speakers) * len(VTL_FACTORS), len(words)
        # A speaker's sampling weight grows sublinearly with their amount of speech.
        length = np.array([len(offsets) for offsets in self._speech_offsets], float)
        weights = length * np.bincount(self.speaker_ids, length)[self.speaker_ids] ** -0.45
        self._is_emotional = np.isin([u.style for u in utterances], EMOTIONS)
        weights[np.isin(self.speaker_ids, self.speaker_ids[self._is_emotional])] *= EMOTION_WEIGHT
        self._cdf = np.cumsum(weights / weights.sum())
        indices_by_key = defaultdict(list)
        keys = [(u.speaker, u.word or u.text or index) for index, u in enumerate(utterances)]
        for index, key in enumerate(keys):
            indices_by_key[key].append(index)
        self._repetitions = [indices_by_key[key] for key in keys]

    def sample_batch(self, size: int, rng: np.random.Generator) -> Batch:
        indices, vtl_ids = self._draw_indices(size, rng), rng.integers(len(VTL_FACTORS), size=size)
        return self._build_batch(indices, vtl_ids, None, None, rng)

    def sample_groups(
        self, group_count: int, size: int, rng: np.random.Generator, block_size: int = 1
    ) -> Batch:
        """Return groups of `size` crops of one speaker and text, each on its own channel.

        A group uses different utterances of the word or sentence, in any emotion, if there are any,
        and otherwise one offset in one utterance. Each block of `block_size` groups shares a word
        and a VTL factor, so that only the speaker differs.
        """
        pool = self._draw_indices(group_count if block_size == 1 else 60 * group_count, rng)
        anchors = [
            rng.choice(pool[self.word_ids[pool] == self.word_ids[reference]], block_size)
            if block_size > 1
            else [reference]
            for reference in pool[: group_count // block_size]
        ]
        indices: list[int] = []
        offsets = []
        for anchor in np.concatenate(anchors).tolist():
            repetitions = np.resize(rng.permutation(self._repetitions[anchor]), size).tolist()
            fraction = rng.random()
            indices += repetitions
            offsets += [
                self._speech_offsets[n][int(fraction * len(self._speech_offsets[n]))]
                for n in repetitions
            ]
        vtl_ids = rng.integers(len(VTL_FACTORS), size=group_count // block_size).repeat(
            block_size * size
        )
        is_sustained = (rng.random(group_count) < SUSTAIN_RATE).repeat(size)
        return self._build_batch(np.array(indices), vtl_ids, np.array(offsets), is_sustained, rng)

    def _draw_indices(self, count: int, rng: np.random.Generator) -> NDArray[np.intp]:
        return np.searchsorted(self._cdf[:-1], rng.random(count))

    def _build_batch(
        self,
        indices: NDArray[np.intp],
        vtl_ids: NDArray[np.int64],
        offsets: NDArray[np.intp] | None,
        is_sustained: NDArray[np.bool_] | None,
        rng: np.random.Generator,
    ) -> Batch:
        crosstalk_rate = CROSSTALK_RATE if offsets is None else GROUP_CROSSTALK_RATE
        styles = draw_styles(self._is_emotional[indices], rng)
        semitones = np.clip(styles.semitones + 12 * np.log2(VTL_FACTORS[vtl_ids]), -9, 12)
        segments = [
            self._crop_segment(
                index,
                get_segment_length(semitones[row]),
                None if offsets is None else offsets[row],
                rng,
            )
            for row, index in enumerate(indices)
        ]
        spectra = apply_styles(segments, VTL_FACTORS[vtl_ids], styles.effort)
        features = compute_log_mel(self._augmenter.augment_batch(spectra, crosstalk_rate, rng))
        # Raising the pitch also raised the tempo, so those crops are stretched more often.
        for row in np.flatnonzero(rng.random(len(indices)) < STRETCH_RATE + semitones / 12):
            features[row] = _stretch_time(features[row], rng)
        words = self.word_ids[indices]
        for row in np.flatnonzero(
            rng.random(len(indices)) < SUSTAIN_RATE if is_sustained is None else is_sustained
        ):
            features[row], words[row] = _simulate_vowel(features[row], rng), NO_WORD
        return Batch(features, self.speaker_ids[indices] * len(VTL_FACTORS) + vtl_ids, words)

    def _crop_segment(
        self, index: int, span: int, offset: int | None, rng: np.random.Generator
    ) -> FloatArray:
        samples, offsets = (
            self._waveforms[rng.random() < CODEC_RATE][index],
            self._speech_offsets[index],
        )
        centre = offsets[rng.integers(len(offsets))] if offset is None else offset
        start = centre - span // 2 + rng.integers(-400, 400)
        slack = len(samples) - span
        start = min(max(start, min(0, slack)), max(0, slack))
        segment = samples[max(0, start) : start + span]
        crop = np.zeros(span, np.float32)
        crop[max(0, -start) :][: len(segment)] = segment
        return crop


def _stretch_time(features: FloatArray, rng: np.random.Generator) -> FloatArray:
    from_centre = np.arange(len(features)) - len(features) / 2
    return features[(from_centre / rng.uniform(1.1, 1.6) + len(features) / 2).astype(int)]


def _simulate_vowel(features: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Reflect-pad the loudest frames, because continuous speech has few sustained vowels."""
    width = int(rng.integers(10, 22))
    start = np.convolve(features.max(axis=1), np.ones(width), "valid").argmax()
    left_pad = int(rng.integers(len(features) - width))
    right_pad = len(features) - width - left_pad
    return features[start + np.pad(np.arange(width), (left_pad, right_pad), "reflect")]
