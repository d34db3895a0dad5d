"""Speaker-independent detection of synthetic and processed speech. See docs/accuracy.md.

Natural glottal pulses vary from cycle to cycle and have coherent harmonic phase. Vocoded or edited
speech is too regular, or loses that coherence. The detector has two inputs: the excitation
residual after inverse filtering, and the spectral fine structure with its phases.
"""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from agent.audio.features import FloatArray
from agent.audio.utterance import Utterance
from agent.policy.decision import Reason
from agent.policy.scoring import CheckFailure
from agent.recognition.engines.base import open_session
from agent.recognition.utterance_set import EmbeddedUtterance, UtteranceSet

SEGMENT_LENGTH = 4096  # Samples per word.
_WINDOW_LENGTH, _HOP_LENGTH = 256, 64
_BINS = slice(6, 111)  # 190 to 3,440 Hz
FINE_STRUCTURE_BINS = _BINS.stop - _BINS.start - 1
_HANN_WINDOW = np.hanning(_WINDOW_LENGTH + 1)[:-1].astype(np.float32)
_ANGLES = (
    np.pi * np.outer(np.arange(_WINDOW_LENGTH // 2 + 1), np.arange(16)) / (_WINDOW_LENGTH // 2)
)
# Projections from log power to the spectral envelope's log magnitude and minimum phase.
_MAGNITUDE_BASIS, _PHASE_BASIS = (
    (0.5 * basis(_ANGLES[_BINS]) @ np.linalg.pinv(np.cos(_ANGLES))).T.astype(np.float32).copy()
    for basis in (np.cos, np.sin)
)
_PHASE_ADVANCE = np.exp(-1j * _HOP_LENGTH * _ANGLES[_BINS, 1][1:]).astype(np.complex64)  # Per hop.
_POWER_FLOOR, _FULL_GAIN_POWER = 4e-6, 0.12  # Relative to a mean word power of 0.37.


def crop_loudest_window(
    words: FloatArray, length: int = SEGMENT_LENGTH, weights: FloatArray | float = 1
) -> FloatArray:
    """Return each row's highest-energy segment. Training randomises the choice by `weights`."""
    if words.shape[1] < length:
        words = np.pad(words, ((0, 0), (0, length - words.shape[1])))
    blocks = words[:, : words.shape[1] // _HOP_LENGTH * _HOP_LENGTH].reshape(
        len(words), -1, _HOP_LENGTH
    )
    energy, count = np.einsum("ijk,ijk->ij", blocks, blocks).cumsum(axis=1), length // _HOP_LENGTH
    loudness = energy[:, count - 1 :] - energy[:, : energy.shape[1] - count + 1]
    starts = _HOP_LENGTH * (loudness * weights).argmax(axis=1)
    return np.array(
        [word[start : start + length] for word, start in zip(words, starts, strict=True)]
    )


def extract_excitation(words: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each row's residual (1, samples, 2) and fine structure (frames, bins, 6)."""
    power = np.einsum("ij,ij->i", words, words)[:, None] / words.shape[1]
    words = words / np.sqrt(power + np.float32(1e-16))
    spectra = np.fft.rfft(
        sliding_window_view(words, _WINDOW_LENGTH, 1)[:, ::_HOP_LENGTH] * _HANN_WINDOW, norm="ortho"
    )
    power = np.square(spectra.real) + np.square(spectra.imag) + np.float32(_POWER_FLOOR)
    log_power = np.log(power)
    envelope, phase, band = (
        log_power @ _MAGNITUDE_BASIS,
        log_power @ _PHASE_BASIS,
        spectra[..., _BINS],
    )

    gain = np.exp(-envelope) * np.sqrt(
        np.minimum(1, power.mean(axis=2, keepdims=True) / _FULL_GAIN_POWER)
    )
    whitened = np.zeros_like(spectra)
    whitened.real[..., _BINS], whitened.imag[..., _BINS] = (
        gain * np.cos(phase),
        gain * np.sin(phase),
    )
    whitened *= spectra
    frames = np.fft.irfft(whitened, norm="ortho")
    frames *= _HANN_WINDOW
    parts = frames.reshape(len(words), -1, 4, _HOP_LENGTH)
    overlap_sum = parts[:, 3:, 0] + parts[:, 2:-1, 1] + parts[:, 1:-2, 2] + parts[:, :-3, 3]
    residual = np.stack(
        [
            0.4 * overlap_sum.reshape(len(words), -1),
            words[:, 3 * _HOP_LENGTH : -3 * _HOP_LENGTH] / 2,
        ],
        2,
    )

    phasors = band * (1 / np.sqrt(power[..., _BINS]))
    structure = np.empty((len(words), len(phasors[0]) - 1, FINE_STRUCTURE_BINS, 3), np.complex64)
    structure[..., 0].real = (0.5 * log_power[..., _BINS] - envelope)[:, 1:, 1:]
    structure[..., 0].imag = 0.4 * envelope[:, 1:, 1:] + 1
    conjugates = phasors.conj()
    structure[..., 1] = phasors[:, 1:, 1:] * conjugates[:, :-1, 1:] * _PHASE_ADVANCE
    structure[..., 2] = phasors[:, 1:, 1:] * conjugates[:, 1:, :-1]
    return residual[:, None], structure.view(np.float32)


WEIGHTS_PATH = Path(__file__).with_name("synthetic_detector.onnx")
# A round above FLAG_THRESHOLD is discarded, and one above REJECT_THRESHOLD rejects the call. At
# most 0.5% of the genuine first rounds of each evaluation set may exceed FLAG_THRESHOLD.
FLAG_THRESHOLD, REJECT_THRESHOLD = 2.8, 3.5
_MAX_LOG_ODDS = 6  # Prevents one outlier word from deciding a round.


def compute_log_odds(session: Any, word: FloatArray) -> float:
    """Return the clipped log odds that `word` is synthetic."""
    residual, structure = extract_excitation(crop_loudest_window(word[None]))
    log_odds = float(session.run(None, {"pulses": residual, "grain": structure})[0][0])
    return min(_MAX_LOG_ODDS, max(log_odds, -_MAX_LOG_ODDS))


@cache
def _load_detector() -> Any:
    return open_session(str(WEIGHTS_PATH))


_score_cache: WeakKeyDictionary[Utterance, float] = WeakKeyDictionary()


def compute_spoof_score(utterances: Sequence[Utterance]) -> float:
    """Return the mean log odds that `utterances` are synthetic, cached per utterance."""
    for utterance in (utterance for utterance in utterances if utterance not in _score_cache):
        _score_cache[utterance] = compute_log_odds(_load_detector(), utterance.samples)
    return fmean(_score_cache[utterance] for utterance in utterances)


def _compute_max_spoof_score(utterances: UtteranceSet) -> float:
    """Return the highest round score, so that a bona fide round cannot mask a synthetic one."""
    rounds = [[item.utterance for item in words] for words in utterances.rounds]
    return max(map(compute_spoof_score, rounds), default=-math.inf)


def check_synthetic(utterances: UtteranceSet) -> CheckFailure | None:
    """The failure's score is infinite, so every attempt is reported whatever the voice score."""
    return (
        CheckFailure(Reason.SYNTHETIC, math.inf, is_final=True)
        if _compute_max_spoof_score(utterances) > REJECT_THRESHOLD
        else None
    )


def has_suspect_round(utterances: UtteranceSet) -> bool:
    return any(map(is_suspect_round, utterances.rounds))


def is_suspect_round(words: Sequence[EmbeddedUtterance]) -> bool:
    return compute_spoof_score([item.utterance for item in words]) > FLAG_THRESHOLD


def compute_enrolment_spoof_score(utterances: UtteranceSet) -> float:
    """Score all utterances together: per-round scoring would multiply the false alarm rate."""
    return compute_spoof_score([item.utterance for item in utterances])
