"""In-band DTMF detection (ITU-T Q.23) and beep generation."""

import numpy as np

from agent.audio.features import SAMPLE_RATE, FloatArray

DTMF_DIGITS = ("123", "456", "789", "*0#")
ROW_HZ, COLUMN_HZ = (697, 770, 852, 941), (1209, 1336, 1477)

_BLOCK_SIZE, _STEP_SIZE = 160, 80
_ON_BLOCKS, _OFF_BLOCKS = 3, 4  # 40 ms of tone is a digit; one lost packet does not repeat it
_MIN_POWER = 10 ** (-42 / 10)
_MIN_PURITY = 0.85  # ratio of the two tones' power to the total power
_MAX_TWIST = 10 ** (9 / 10)
_DETUNE_RATIOS = (0.985, 1, 1.015)
_TONE_HZ = np.outer(ROW_HZ + COLUMN_HZ, _DETUNE_RATIOS).ravel()
_ANGLES = 2 * np.pi * np.outer(np.arange(_BLOCK_SIZE), _TONE_HZ) / SAMPLE_RATE
_BASIS = (np.hstack([np.cos(_ANGLES), np.sin(_ANGLES)]) * np.sqrt(2) / _BLOCK_SIZE).astype(
    np.float32
)


def generate_beep() -> FloatArray:
    """Return 40 ms of silence, then 120 ms of 1 kHz, which is neither a DTMF tone nor an F0."""
    sample_count = 960
    fade = np.minimum(1, np.minimum(np.arange(sample_count), np.arange(sample_count)[::-1]) / 80)
    tone = 0.12 * fade * np.sin(2 * np.pi * 1000 * np.arange(sample_count) / SAMPLE_RATE)
    return np.concatenate([np.zeros(320), tone]).astype(np.float32)


class InbandDtmfDetector:
    """Detects DTMF. Vowel harmonics can match two DTMF frequencies, but fail `_MIN_PURITY`."""

    def __init__(self) -> None:
        self._pending: FloatArray = np.zeros(0, np.float32)
        self._last_digit = self._active_digit = ""
        self._on_count = self._off_count = 0

    def push_samples(self, samples: FloatArray) -> str:
        """Return the DTMF digits that start in `samples`."""
        audio = np.concatenate([self._pending, samples])
        block_count = max(0, len(audio) // _STEP_SIZE - 1)
        self._pending = audio[block_count * _STEP_SIZE :]
        if not block_count:
            return ""
        half_blocks = audio[: (block_count + 1) * _STEP_SIZE].reshape(-1, _STEP_SIZE)
        digits = ""
        for digit in _detect_digits(np.concatenate([half_blocks[:-1], half_blocks[1:]], axis=1)):
            self._on_count = self._on_count + 1 if digit == self._last_digit else 1
            self._last_digit = digit
            self._off_count = 0 if digit == self._active_digit else self._off_count + 1
            if self._off_count >= _OFF_BLOCKS:
                self._active_digit = ""
            if digit and digit != self._active_digit and self._on_count >= _ON_BLOCKS:
                digits, self._active_digit, self._off_count = digits + digit, digit, 0
        return digits


def _detect_digits(blocks: FloatArray) -> list[str]:
    total_power = np.einsum("ij,ij->i", blocks, blocks) / _BLOCK_SIZE
    digits = [""] * len(blocks)
    if total_power.max() < _MIN_POWER:
        return digits
    projections = np.square(blocks @ _BASIS)
    power = (
        (projections[:, : len(_TONE_HZ)] + projections[:, len(_TONE_HZ) :])
        .reshape(len(blocks), -1, 3)
        .max(axis=2)
    )
    rows, columns = power[:, :4], power[:, 4:]
    row_power, column_power = rows.max(axis=1), columns.max(axis=1)
    for index in np.flatnonzero(
        (row_power + column_power > _MIN_PURITY * total_power) & (total_power > _MIN_POWER)
    ):
        if (
            row_power[index] < _MAX_TWIST * column_power[index]
            and column_power[index] < _MAX_TWIST * row_power[index]
        ):
            digits[index] = DTMF_DIGITS[rows[index].argmax()][columns[index].argmax()]
    return digits
