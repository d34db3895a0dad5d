"""Disfluent caller behaviour and background sounds, randomised for each call."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import cycle
from pathlib import Path

import numpy as np
from scipy import signal

from agent.audio.features import SAMPLE_RATE, FloatArray
from agent.audio.files import list_audio_files, read_audio
from benchmarks.simulation.channel import Audio, compute_rms, generate_handset_filter
from benchmarks.simulation.hold_music import generate_hold_music
from testbed.simulated_call import CallerResponse

SpeakerRecordings = Mapping[str, Sequence[FloatArray]]
BACKGROUND_S = 60
SLOW_DELAY_S = (1.3, 1.9)
HOLD_START_S, HOLD_S = -1.0, 5.0  # from about the start of a prompt to its timeout
MIN_WORD_CORRELATION = 0.7


@dataclass(frozen=True)
class CallerBehaviour:
    delay_s: tuple[float, float] = (0.3, 0.9)  # from the beep's end to the caller's first sound
    interferer_db: float | None = None  # below the caller
    noise_db: tuple[float, float] | None = None  # of a recorded noise, below the caller
    tone: tuple[float, float, float] | None = None  # (frequency_hz, on_s, off_s)
    tone_db: float = 0
    filler_ratio: float = 0  # of words preceded by "ji" or "aa"
    filler_s: tuple[float, float] = (0.25, 0.25)
    gap_s: tuple[float, float] = (0.4, 0.4)  # between a filler or cough and the word
    cough_ratio: float = 0
    trailing_filler_ratio: float = 0  # of words followed by "ji"
    overdrive_db: tuple[float, float] | None = None  # above the handset's clipping level
    voice_count: int = 1  # an impostor may answer each prompt in several voices
    hold_count: int = 0  # of consecutive prompts that get hold music instead of an answer


TUNING_BEHAVIOURS = {
    "plain": CallerBehaviour(),
    "noisy line": CallerBehaviour(noise_db=(15, 30)),
    "talker 20 dB below": CallerBehaviour(interferer_db=20),
    "talker 20 dB below, slow": CallerBehaviour(SLOW_DELAY_S, interferer_db=20),
    "talker 30 dB below, slow": CallerBehaviour(SLOW_DELAY_S, interferer_db=30),
    "talker 10 dB below": CallerBehaviour(interferer_db=10),
    "ji before half": CallerBehaviour(filler_ratio=0.5),
    "ji before all": CallerBehaviour(filler_ratio=1),
    "cough before a fifth": CallerBehaviour(cough_ratio=0.2),
    "shouting, clipped": CallerBehaviour(overdrive_db=(12, 24)),
    "on the beep": CallerBehaviour((-0.15, 0)),
    "three voices": CallerBehaviour(voice_count=3),
    "talker 15 dB below, very slow": CallerBehaviour((2, 3), interferer_db=15),
    "ji after half": CallerBehaviour(trailing_filler_ratio=0.5),
    "hold music": CallerBehaviour(hold_count=2),
}
HELD_OUT_BEHAVIOURS = {
    "ji of any length and gap": CallerBehaviour(
        filler_ratio=0.5, filler_s=(0.15, 0.4), gap_s=(0.2, 0.8)
    ),
    "everything at once": CallerBehaviour(
        (0, 1.9), 22, (20, 30), filler_ratio=0.3, cough_ratio=0.1
    ),
}
BEHAVIOURS = TUNING_BEHAVIOURS | HELD_OUT_BEHAVIOURS
DEGRADED_ENROLMENTS = {
    "plain": BEHAVIOURS["plain"],
    "noisy line": BEHAVIOURS["noisy line"],
    "ring-back tone": CallerBehaviour(tone=(400, 1, 2)),
    "steady tone": CallerBehaviour(tone=(425, 1, 0), tone_db=12),
    "hum": CallerBehaviour(tone=(50, 1, 0), tone_db=12),
    "talker 15 dB below": CallerBehaviour(interferer_db=15),
    "talker 22 dB below": CallerBehaviour(interferer_db=22),
    "clipped": CallerBehaviour(overdrive_db=(12, 24)),
    "a little clipped": CallerBehaviour(overdrive_db=(3, 8)),
}


@dataclass(frozen=True)
class BackgroundSounds:
    interferers: list[Audio]
    noises: list[Audio]
    coughs: list[Audio]
    music: Sequence[Audio] = ()


@cache
def load_background_sounds(corpus: Path, is_held_out: bool) -> BackgroundSounds:
    """Load the tuning or held-out half of the interfering speakers, noises and coughs."""
    split = slice(int(is_held_out), None, 2)
    interferers = [
        np.concatenate([read_audio(path) for path in sorted(directory.glob("*/*.flac"))[::2]])
        for directory in sorted((corpus / "moods").iterdir())[split]
    ]
    noises = [read_audio(path) for path in list_audio_files(corpus / "noise/test")]
    # The corpus has no coughs, so sneezes are used instead.
    sneezes = read_audio(corpus / "noise/test/person-sneeze.opus")
    power = signal.fftconvolve(sneezes**2, np.hanning(2400), "same")
    peaks = signal.find_peaks(power, power.max() / 30, distance=SAMPLE_RATE)[0]
    coughs = [_apply_fade(sneezes[peak - 1200 : peak + 1600]) for peak in peaks if peak > 1200]
    music = [generate_hold_music(seed) for seed in range(24)]
    return BackgroundSounds(interferers, noises[split], coughs[split], music[split])


def _apply_fade(samples: Audio) -> Audio:
    return samples * signal.windows.tukey(len(samples), 0.3)


class SimulatedCaller:
    """The voice, handset and background of one call."""

    def __init__(
        self,
        voices: Sequence[SpeakerRecordings],
        behaviour: CallerBehaviour,
        sounds: BackgroundSounds,
        rng: np.random.Generator,
    ) -> None:
        self._voices, self._behaviour, self._sounds, self._rng = voices, behaviour, sounds, rng
        self._utterances = [{word: cycle(clips) for word, clips in v.items()} for v in voices]
        self._handset_sos, self._level = (
            generate_handset_filter(rng),
            10 ** (rng.uniform(-30, -18) / 20),
        )
        self._overdrive_db = (
            rng.uniform(*behaviour.overdrive_db) if behaviour.overdrive_db else None
        )
        first_hold_index = int(rng.integers(5)) if behaviour.hold_count else 0
        self._hold_indices = range(first_hold_index, first_hold_index + behaviour.hold_count)
        self._prompt_count = 0
        self._spoken_words = defaultdict[str, list[Audio]](list)

    def generate_background(self) -> FloatArray:
        behaviour, rng, length = self._behaviour, self._rng, BACKGROUND_S * SAMPLE_RATE
        background = rng.standard_normal(length) * self._level * 10 ** (-45 / 20)

        def add_sound(sound: Audio, attenuation_db: float) -> None:
            looped = sound.take(rng.integers(len(sound)) + np.arange(length), mode="wrap")
            background[:] += self._apply_handset(looped) * 10 ** (-attenuation_db / 20)

        if behaviour.interferer_db is not None:
            add_sound(self._choose_clip(self._sounds.interferers), behaviour.interferer_db)
        if behaviour.noise_db:
            add_sound(self._choose_clip(self._sounds.noises), rng.uniform(*behaviour.noise_db))
        if behaviour.tone:
            frequency_hz, on_s, off_s = behaviour.tone
            times_s = np.arange(length) / SAMPLE_RATE + rng.uniform(0, 3)
            harmonics = range(1, 12, 2) if frequency_hz < 100 else [1]  # odd, as in mains hum
            tone = sum(np.sin(2 * np.pi * frequency_hz * n * times_s) for n in harmonics)
            gain = self._level * 10 ** (-behaviour.tone_db / 20) / compute_rms(np.asarray(tone))
            background += gain * tone * (times_s % (on_s + off_s) < on_s)
        return background.astype(np.float32)

    def answer_prompt(self, word: str) -> CallerResponse:
        behaviour, rng = self._behaviour, self._rng
        self._prompt_count += 1
        if self._prompt_count - 1 in self._hold_indices:
            return self._make_hold_music()
        gap, parts = np.zeros(int(SAMPLE_RATE * rng.uniform(*behaviour.gap_s))), []
        if rng.random() < behaviour.cough_ratio:
            parts += [
                self._apply_handset(self._choose_clip(self._sounds.coughs)) * rng.uniform(0.6, 1.6),
                gap,
            ]
        if rng.random() < behaviour.filler_ratio:
            parts += [self._make_filler(), gap]
        for clips in self._utterances[1 : behaviour.voice_count]:
            parts += [self._apply_handset(next(clips[word])), gap]
        parts.append(
            self._apply_handset(next(self._utterances[0][word])) * 10 ** (rng.uniform(-2, 2) / 20)
        )
        self._spoken_words[word].append(parts[-1])
        word_end_s = sum(map(len, parts)) / SAMPLE_RATE
        if rng.random() < behaviour.trailing_filler_ratio:
            parts += [gap, self._make_filler()]
        samples = np.concatenate(parts)
        if self._overdrive_db is not None:
            samples = np.clip(
                samples / np.abs(samples).max() * 10 ** (self._overdrive_db / 20), -1, 1
            )
        return CallerResponse(
            samples.astype(np.float32), rng.uniform(*behaviour.delay_s), word_end_s
        )

    def is_spoken_word(self, word: str, samples: FloatArray) -> bool:
        """Return whether `samples` is an answer to `word`, rather than a filler or background."""
        return any(
            np.abs(signal.fftconvolve(samples, spoken[::-1])).max()
            > MIN_WORD_CORRELATION * np.linalg.norm(samples) * np.linalg.norm(spoken)
            for spoken in self._spoken_words[word]
        )

    def _make_hold_music(self) -> CallerResponse:
        music, length = self._choose_clip(self._sounds.music), int(HOLD_S * SAMPLE_RATE)
        start = self._rng.integers(len(music) - length)
        samples = self._apply_handset(music[start : start + length]) * self._rng.uniform(0.3, 1.2)
        return CallerResponse(samples.astype(np.float32), HOLD_START_S, HOLD_S)

    def _make_filler(self) -> Audio:
        """Return the highest-energy segment of the caller's own "a" or "i"."""
        words = sorted(self._voices[0])
        clip = self._choose_clip(self._voices[0][words[self._rng.choice([0, 2])]])
        length = min(len(clip), int(SAMPLE_RATE * self._rng.uniform(*self._behaviour.filler_s)))
        start = int(signal.fftconvolve(clip**2, np.ones(length), "valid").argmax())
        return self._apply_handset(_apply_fade(clip[start : start + length])) * self._rng.uniform(
            0.6, 1.1
        )

    def _apply_handset(self, sound: Audio) -> Audio:
        filtered = signal.sosfilt(self._handset_sos, sound)
        return filtered / compute_rms(filtered) * self._level

    def _choose_clip(self, choices: Sequence[Audio]) -> Audio:
        return choices[int(self._rng.integers(len(choices)))]
