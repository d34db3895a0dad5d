"""Utterances, and the signal quality measurements stored with each call."""

from dataclasses import dataclass, replace
from math import inf

import numpy as np

from agent.audio.features import FloatArray, compute_power, frame_signal
from agent.audio.fingerprint import Fingerprint, compute_fingerprint
from agent.policy.decision import Reason


@dataclass(frozen=True)
class SignalQuality:
    level_db: float
    snr_db: float
    duration_ms: int
    clipped_share: float
    # The word's level above any interfering speaker, and above any stationary tone or hum.
    talker_below_db: float | None = None
    tone_below_db: float | None = None


MAX_UTTERANCE_MS = 3000


@dataclass(eq=False)
class Utterance:
    samples: FloatArray
    quality: SignalQuality
    _fingerprint: Fingerprint | None = None

    @property
    def fingerprint(self) -> Fingerprint:
        """Computed lazily. `cached_property` would serialise all threads on one lock."""
        if self._fingerprint is None:
            self._fingerprint = compute_fingerprint(self.samples)
        return self._fingerprint


_TONE_WINDOW_SIZE, _TONE_HOP_SIZE = 512, 400  # samples
_TONE_WINDOW = np.hanning(_TONE_WINDOW_SIZE).astype(np.float32)
_TONE_BINS = slice(10, 230)  # 150 to 3,600 Hz
_MIN_TONE_FRAMES = 5  # consecutive: 0.36 s, including the frames at both ends
_TONE_TOLERANCE = 0.15
_TO_MEAN_SQUARE = 8 / _TONE_WINDOW_SIZE  # for a sine at the centre of a bin


@dataclass(frozen=True)
class QualityLimits:
    min_snr_db: float
    min_sir_db: float  # interfering speech is more harmful than noise of equal level
    min_tone_margin_db: float
    max_clipped_ratio: float
    max_level_db: float  # codecs smooth clipped peaks, but the level still indicates clipping


CALL_LIMITS = QualityLimits(8, 15, 12, 0.25, -5)
# A recording cannot be retried, so interfering speech and tones do not reject it.
RECORDING_LIMITS = replace(CALL_LIMITS, min_sir_db=-inf, min_tone_margin_db=-inf)
# Most of an enrolment's utterances must meet these. It lasts for years, and its distortion favours
# impostors with the same one. Interfering speech does not, down to the lowest margin measured.
ENROLMENT_LIMITS = QualityLimits(14, 12, 22, 0.15, -6)
# A caller near the CALL_LIMITS would fail one of 25 words later, so is advised after five.
FIRST_ROUND_LIMITS = replace(ENROLMENT_LIMITS, min_sir_db=19)
# An utterance that fails these is dropped from an enrolment.
ENROLLED_UTTERANCE_LIMITS = replace(CALL_LIMITS, min_sir_db=ENROLMENT_LIMITS.min_sir_db)


def check_quality(quality: SignalQuality, limits: QualityLimits = CALL_LIMITS) -> Reason | None:
    margins = (
        (quality.snr_db, limits.min_snr_db),
        (quality.talker_below_db, limits.min_sir_db),
        (quality.tone_below_db, limits.min_tone_margin_db),
    )
    if any(value is not None and value < minimum for value, minimum in margins):
        return Reason.TOO_NOISY
    if quality.duration_ms > MAX_UTTERANCE_MS:
        return Reason.TOO_LONG
    if quality.clipped_share > limits.max_clipped_ratio or quality.level_db > limits.max_level_db:
        return Reason.TOO_LOUD
    return None


def compute_clipped_ratio(samples: FloatArray) -> float:
    """Return the ratio of clipped samples, allowing for gain applied after the clipping."""
    magnitude = np.abs(samples)
    if (peak := magnitude.max()) > 0.97:
        return int(np.count_nonzero(magnitude > 0.9)) / len(magnitude)
    is_clipped = magnitude > 0.98 * peak
    return int(np.count_nonzero(is_clipped[1:-1] & is_clipped[2:] & is_clipped[:-2])) / (
        len(is_clipped) - 2
    )


def measure_tone_db(samples: FloatArray) -> float | None:
    """Return the level of any ring-back tone, whistle or hum in `samples`, or None.

    A tone's bin has constant magnitude and a constant phase advance per frame, unlike speech.
    """
    frames = frame_signal(samples, _TONE_WINDOW_SIZE, _TONE_HOP_SIZE)
    if len(frames) < _MIN_TONE_FRAMES + 2:
        return None
    spectra = np.fft.rfft(frames * _TONE_WINDOW, norm="ortho")[:, _TONE_BINS].copy()
    power = compute_power(spectra[1:-1])
    is_stationary = (
        np.abs(spectra[2:] * spectra[:-2] - spectra[1:-1] ** 2) < _TONE_TOLERANCE * power
    )
    start_count = len(is_stationary) - _MIN_TONE_FRAMES + 1
    is_sustained = is_stationary[:start_count].copy()
    for offset in range(1, _MIN_TONE_FRAMES):
        is_sustained &= is_stationary[offset : offset + start_count]
    if not is_sustained.any():
        return None
    return 10 * float(np.log10(power[:start_count][is_sustained].max() * _TO_MEAN_SQUARE))
