"""Replay detection, by matching fingerprints against a speaker's earlier utterances.

A consistent speaker on a clean channel resembles all earlier utterances. A replay resembles one
far more than the rest, so the best similarity is divided by the second best (the peak ratio).

Edited replays are detected by pitch jitter (a few cents) and band energy modulation (1-2 dB).
These differ in every utterance, and their contours survive changes of speed, pitch, tempo and
direction, so each utterance is aligned at many tempos, forwards and reversed. This evidence is
weaker, and is weighted up when the words of a round agree on the pitch shift and tempo.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from agent.audio.features import FloatArray
from agent.audio.fingerprint import (
    CENTS_PER_STEP,
    FRAME_DTYPE,
    VOICED,
    Fingerprint,
    compute_similarity,
    concatenate_fingerprints,
    get_frame_types,
    has_modulation,
)
from agent.recognition.utterance_set import EmbeddedUtterance

_TEMPO_STEPS = np.arange(-9, 10)
_FORWARD_TEMPOS = np.exp(0.03 * _TEMPO_STEPS)
_TEMPOS = np.concatenate([_FORWARD_TEMPOS, -_FORWARD_TEMPOS])
_TEMPO_CODES = np.concatenate([_TEMPO_STEPS, _TEMPO_STEPS + 1000])  # Ordered by tempo.
_PROBE_FRAMES, _PROBE_STRIDE = 56, 36  # Utterances are searched in overlapping segments.
_TREND_KERNEL = np.full(13, 1 / 13, np.float32)
_JITTER_CENTS, _TOLERANCE_CENTS, _JUMP_CENTS = 8, 7, 120
_JITTER_WEIGHT = 2.0  # Relative to one band's modulation.
_MIN_FRAMES = 15
_GAP_FRAMES = 8
_FINE_OFFSETS = np.arange(-3, 4)  # Frames around the coarse search's peak.
_BLOCK_SIZE = 6
_FLAG_VALUES = np.arange(256, dtype=np.uint8)[:, None]
# Indexed by a frame's flag byte: a zero column for jitter, then each band's modulation.
_CONTOUR_TABLE: FloatArray = np.pad(
    (np.unpackbits(_FLAG_VALUES, 1)[:, :6] * 2.0 - 1) * (_FLAG_VALUES & 3 > 0), ((0, 0), (1, 0))
).astype(np.float32)


@dataclass(frozen=True)
class Alignments:
    """The probe's best alignment with each selected reference."""

    correlation: FloatArray  # Of jitter and modulation, at most 1.
    pitch_match: (
        FloatArray  # The fraction of frames at a constant pitch interval from the reference.
    )
    cents: FloatArray  # that interval
    tempo: NDArray[np.intp]  # In steps of 3%; reversed tempos are offset by 1000.


class _Contours:
    """Contours of concatenated fingerprints, with a gap after each and a margin at both ends."""

    def __init__(self, fingerprints: Sequence[Fingerprint], margin: int = 0) -> None:
        padding = np.zeros(margin, FRAME_DTYPE)
        frames = concatenate_fingerprints(
            [
                padding,
                concatenate_fingerprints(fingerprints, _GAP_FRAMES),
                np.zeros(_GAP_FRAMES + margin, FRAME_DTYPE),
            ]
        )
        self.modulation_mask = has_modulation(frames)
        self.pitch, voiced = frames["pitch"].copy(), get_frame_types(frames) == VOICED
        steps = (self.pitch[1:] - self.pitch[:-1]) * np.float32(CENTS_PER_STEP)
        smooth = voiced[1:] & voiced[:-1] & (np.abs(steps) < _JUMP_CENTS)
        self.cents = np.zeros(len(frames), np.float32)  # Pitch with discontinuities removed.
        np.cumsum(steps * smooth, out=self.cents[1:])
        self.is_reliable = np.append(smooth, False)
        self.is_reliable[1:] |= smooth
        padded = self.cents.take(np.arange(-6, len(frames) + 6), mode="clip")
        jitter = np.tanh((self.cents - np.convolve(padded, _TREND_KERNEL, "valid")) / _JITTER_CENTS)
        self.features: FloatArray = _CONTOUR_TABLE.take(frames["marks"], axis=0)
        self.features[:, 0] = _JITTER_WEIGHT * jitter * self.is_reliable


@lru_cache(256)
def _map_frames(length: int, step: int) -> tuple[NDArray[np.intp], FloatArray]:
    """Return each reference frame's position in the probe per tempo, as floor and fraction."""
    width = int(length * _TEMPOS.max()) + 1
    positions = (np.arange(0, width, step) - (width - 1) / 2) / _TEMPOS[::step, None] + (
        length - 1
    ) / 2
    positions = positions.clip(-1, length)
    return np.floor(positions).astype(int), (positions % 1).astype(np.float32)


class _ReferenceContours:
    """The references' contours, shared by all probes of `probe_length` frames."""

    def __init__(self, references: Sequence[Fingerprint], probe_length: int) -> None:
        margin = _map_frames(probe_length, 2)[0].shape[1] // 2 * 2
        self.contours = contours = _Contours(references, margin)
        self.paired_features = contours.features[:-1:2] + contours.features[1::2]
        # An alignment's index is that of the probe's middle.
        bounds = np.cumsum([0, *(len(frames) + _GAP_FRAMES for frames in references)])
        self.paired_bounds = bounds // 2
        self.has_modulation = np.logical_or.reduceat(contours.modulation_mask[margin:], bounds[:-1])


class AlignmentSearch:
    """A coarse search of every reference at a stride of two frames, then fine alignment."""

    def __init__(self, probe: Fingerprint, references: _ReferenceContours) -> None:
        self.probe, self._probe_contours = probe, _Contours([probe])
        self._reference_contours, self._bounds = references.contours, references.paired_bounds
        query, paired = self._probe_contours.features, references.paired_features
        query_paired = query + np.concatenate([query[1:], query[:1]])
        self._correlation = _correlate_tempos(
            _stretch_features(query_paired, len(self.probe), 2), paired
        )
        # Infinite for a reference with no modulation data.
        self.coarse_scores: FloatArray = np.where(
            references.has_modulation,
            np.maximum.reduceat(self._correlation[: self._bounds[-1]], self._bounds[:-1]),
            np.inf,
        )

    def align_references(self, indices: Sequence[int]) -> Alignments:
        query, reference, bounds = self._probe_contours, self._reference_contours, self._bounds
        peaks = [bounds[n] + self._correlation[bounds[n] : bounds[n + 1]].argmax() for n in indices]
        stretched, (floor, fraction) = (
            _stretch_features(query.features, len(self.probe), 1),
            _map_frames(len(self.probe), 1),
        )
        width, rows = floor.shape[1], np.arange(len(indices))
        starts = (2 * np.array(peaks)[:, None] + _FINE_OFFSETS).clip(
            0, len(reference.features) - width
        )
        correlation = (
            _view_windows(reference.features, width)[starts.ravel()] @ stretched.T
        ).reshape(len(rows), -1)
        offsets, tempos = np.divmod(correlation.argmax(axis=1), len(_TEMPOS))

        floor, fraction, span = (
            floor[tempos],
            fraction[tempos],
            starts[rows, offsets, None] + np.arange(width),
        )
        distance = (query.pitch[floor] - reference.pitch[span]) * np.float32(CENTS_PER_STEP)
        distance += fraction * (query.cents[floor + 1] - query.cents[floor])
        usable = query.is_reliable[floor] & query.is_reliable[floor + 1]
        overlap = usable & reference.is_reliable[span]
        shift = np.sort(np.where(overlap, distance, 1e4))[rows, overlap.sum(axis=1) // 2]
        weights = overlap / (1 + np.square((distance - shift[:, None]) / _TOLERANCE_CENTS))
        pitch_match = weights.sum(axis=1) / np.maximum(_MIN_FRAMES, usable.sum(axis=1))
        return Alignments(correlation.max(axis=1), pitch_match, shift, _TEMPO_CODES[tempos])


def search_references(
    fingerprint: Fingerprint, references: Sequence[Fingerprint]
) -> AlignmentSearch:
    """Return the most prominent segment's search. All are tried, or padding would hide a replay."""
    (voiced,) = (get_frame_types(fingerprint) == VOICED).nonzero()
    first, end = (voiced[0], voiced[-1] + 1) if len(voiced) else (0, len(fingerprint))
    excess = int(end - first) - _PROBE_FRAMES
    count = max(1, round(excess / _PROBE_STRIDE + 1))
    middle = max(0, min(first + excess // 2, len(fingerprint) - _PROBE_FRAMES))
    starts = np.linspace(first, first + excess, count, dtype=int) if count > 1 else [middle]
    contours = _ReferenceContours(references, min(len(fingerprint), _PROBE_FRAMES))
    searches = [
        AlignmentSearch(fingerprint[start : start + _PROBE_FRAMES], contours) for start in starts
    ]
    return max(searches, key=_compute_prominence) if count > 1 else searches[0]


def _compute_prominence(search: AlignmentSearch) -> float:
    best = np.sort(search.coarse_scores[np.isfinite(search.coarse_scores)])[-5:]
    return float(best[-1] - best.mean()) if len(best) else 0


def _stretch_features(features: FloatArray, length: int, step: int) -> FloatArray:
    """Return `features` resampled at each tempo, one row per tempo."""
    floor, fraction = _map_frames(length, step)
    left, right = (
        features.take(positions, axis=0).reshape(len(positions), -1)
        for positions in (floor, floor + 1)
    )
    rows = left + fraction.repeat(features.shape[1], axis=1) * (right - left)
    return rows / (np.abs(rows).sum(axis=1, keepdims=True) + _MIN_FRAMES)


def _view_windows(features: FloatArray, width: int) -> FloatArray:
    """Return a strided view with one row per window of `width` frames."""
    return as_strided(
        features, (len(features) - width + 1, width * features.shape[1]), features.strides
    )


def _correlate_tempos(stretched: FloatArray, features: FloatArray) -> FloatArray:
    """Return the best correlation per offset, in blocks: copying every window would be slower."""
    size, channels = stretched.shape[1], features.shape[1]
    shifted = np.zeros((_BLOCK_SIZE, len(stretched), size + _BLOCK_SIZE * channels), np.float32)
    for offset in range(_BLOCK_SIZE):
        shifted[offset, :, offset * channels :][:, :size] = stretched
    padded = np.concatenate([features, np.zeros((2 * _BLOCK_SIZE + 2, channels), np.float32)])
    spans = _view_windows(padded, size // channels + _BLOCK_SIZE)[::_BLOCK_SIZE].copy()
    products = shifted.reshape(-1, shifted.shape[2]) @ spans.T
    return products.reshape(_BLOCK_SIZE, len(stretched), -1).max(axis=1).T.ravel()


type FingerprintsByWord = Mapping[str, Sequence[Fingerprint]]

PEAK_RATIO_THRESHOLD = 1.12  # Best over second-best similarity, averaged over a round.
MIN_SIMILARITY, COPY_SIMILARITY = 0.18, 0.55
_RATIO_EPSILON = 0.05  # Stabilises the ratio when all similarities are low.
EDIT_THRESHOLD = 0.13  # Minimum edit score of a round, for one pitch shift and tempo.
_PITCH_MATCH_WEIGHT = 0.6  # Relative to the contour correlation.
_SHIFT_SCALE_CENTS, _TEMPO_SCALE_STEPS = 8, 3
_BASE_WEIGHT = 0.25  # The weight of an alignment that no other word agrees with.
_VERIFIED_TOP_K, _UNVERIFIED_TOP_K = 6, 3  # References that get a fine alignment.


@dataclass(frozen=True)
class _ReplayScores:
    similarity: float  # To the nearest reference.
    peak_ratio: float
    edits: FloatArray  # Per alignment: prominence, pitch shift in cents, and tempo.
    chance_bias: float  # Chance peaks are more frequent with few references.


_NO_MATCH = _ReplayScores(0, 0, np.zeros((1, 3), np.float32), 0)


class ReplayDetector:
    def __init__(
        self, verified: FingerprintsByWord, unverified: FingerprintsByWord | None = None
    ) -> None:
        """Only `verified` fingerprints (enrolment and accepted calls) can be the second best.

        Any caller can add to `unverified`, and could fill it with copies of one recording.
        """
        self._verified, self._unverified = verified, unverified or {}
        self._cache: WeakKeyDictionary[EmbeddedUtterance, _ReplayScores] = WeakKeyDictionary()

    def match_utterance(self, item: EmbeddedUtterance) -> _ReplayScores:
        """Match one word independently, so that splicing a recording does not evade detection."""
        if not (verified := self._verified.get(item.word)):
            return _NO_MATCH
        if item not in self._cache:
            unverified = self._unverified.get(item.word, ())
            self._cache[item] = _match_fingerprint(item.utterance.fingerprint, verified, unverified)
        return self._cache[item]

    def is_replay(self, words: Sequence[EmbeddedUtterance]) -> bool:
        results = [self.match_utterance(item) for item in words]
        return _is_copied(results) or _compute_edit_score(results) > EDIT_THRESHOLD

    def is_copy(self, item: EmbeddedUtterance) -> bool:
        """Test a single utterance, which is weaker evidence than a round."""
        return self.match_utterance(item).similarity > COPY_SIMILARITY


def _match_fingerprint(
    frames: Fingerprint, verified: Sequence[Fingerprint], unverified: Sequence[Fingerprint]
) -> _ReplayScores:
    references = [*verified, *unverified]
    search = search_references(frames, references)
    nearest = _select_top_k(search.coarse_scores[: len(verified)], _VERIFIED_TOP_K)
    competitors = np.flatnonzero(np.isfinite(search.coarse_scores[nearest]))
    indices = [
        *nearest,
        *len(verified) + _select_top_k(search.coarse_scores[len(verified) :], _UNVERIFIED_TOP_K),
    ]

    similarity, alignments = (
        compute_similarity(search.probe, [references[n] for n in indices]),
        search.align_references(indices),
    )
    runner_up = max(0, np.sort(similarity[: len(nearest)])[-2:][0])
    scores = alignments.correlation + _PITCH_MATCH_WEIGHT * alignments.pitch_match
    next_best = np.sort(scores[competitors])[-5 : -1 if len(competitors) > 1 else None]
    evidence = np.maximum(0, scores - (next_best.mean() if len(competitors) else np.inf))
    edits = np.stack([evidence, alignments.cents, alignments.tempo], axis=1, dtype=np.float32)
    best = float(similarity.max())
    return _ReplayScores(best, best / (float(runner_up) + _RATIO_EPSILON), edits, 1 / len(verified))


def _select_top_k(coarse_scores: FloatArray, count: int) -> NDArray[np.intp]:
    """Return the top `count` indices, plus format 1 references, which have no coarse score."""
    return np.argsort(-coarse_scores)[: count + np.count_nonzero(np.isinf(coarse_scores))]


def _is_copied(results: Sequence[_ReplayScores]) -> bool:
    best = np.mean([word.similarity for word in results])
    peak_ratio = np.mean([word.peak_ratio - word.chance_bias for word in results])
    return bool(
        best > COPY_SIMILARITY or (best > MIN_SIMILARITY and peak_ratio > PEAK_RATIO_THRESHOLD)
    )


def _compute_edit_score(results: Sequence[_ReplayScores]) -> float:
    """Return the best support for any one alignment's pitch shift and tempo across the round."""
    _, cents, tempo = np.concatenate([word.edits for word in results]).T[..., None]
    support = []
    for word in results:
        evidence, word_cents, word_tempo = word.edits.T
        distance = np.square((word_cents - cents) / _SHIFT_SCALE_CENTS)
        distance += np.square((word_tempo - tempo) / _TEMPO_SCALE_STEPS)
        weighted = evidence * (_BASE_WEIGHT + (1 - _BASE_WEIGHT) / (1 + distance))
        support.append(weighted.max(axis=1) - 0.23 * word.chance_bias)
    return float(np.mean(support, axis=0).max())
