"""Render a directory of clean words as telephone calls, deterministically.

    python -m benchmarks.make_trials CORPUS/vowels OUT --line other-phone

Reads   CORPUS/<set>/<speaker>/<word>_<take>.flac
Writes  OUT/<speaker>/enrol/<word>_<n>.wav    the first utterances, over one channel
        OUT/<speaker>/call01/<word>_1.wav     the first round of a later call
        OUT/<speaker>/call01/<word>_2.wav     its second round, used if requested

Noise comes from CORPUS/noise/test. Needs Debian's sox and libsox-fmt-all, and for the hard
channel ffmpeg.
"""

import argparse
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import soundfile as sf

from agent.audio.features import SAMPLE_RATE
from agent.audio.files import WORD_COUNT
from benchmarks.simulation.channel import (
    CHANNELS,
    Audio,
    Channel,
    load_noise_sources,
    transmit_words,
)
from benchmarks.simulation.voice_transforms import (
    VoiceTransform,
    apply_transform,
    compute_median_pitch_hz,
)

ENROLMENT_ROUNDS = 5
MIN_SESSION_ROUNDS = 4  # for a session to serve as the enrolment
MAX_MIMICRY_SEMITONES = 12
IDENTITY_TRANSFORM = VoiceTransform()

Round = Sequence[Path]  # one utterance of each word


@cache
def _read_transformed(path: Path, transform: VoiceTransform) -> Audio:
    return apply_transform(sf.read(path)[0], transform)


def _parse_word(path: Path) -> str:
    return path.stem.split("_")[0]


def list_rounds(directory: Path) -> list[Round]:
    """Return the complete rounds in `directory`, ordered by utterance number."""
    files = sorted(directory.glob("*.flac"), key=lambda path: int(path.stem.split("_")[1]))
    utterances = [
        [f for f in files if _parse_word(f) == word] for word in sorted({*map(_parse_word, files)})
    ]
    return list(zip(*utterances, strict=False))


def _select_two_rounds(rounds: Sequence[Round], call_index: int) -> list[Round]:
    return [rounds[(call_index + offset) % len(rounds)] for offset in (0, 1)]


@dataclass(frozen=True)
class TrialRenderer:
    """Writes trials to `output_directory`. No call reuses an enrolment utterance."""

    corpus: Path  # one set of speakers
    output_directory: Path
    channel: Channel
    seed: int

    def render_targets(
        self,
        call_count: int,
        transform: VoiceTransform = IDENTITY_TRANSFORM,
        enrolment_rounds: int = ENROLMENT_ROUNDS,
    ) -> None:
        """Render unmodified enrolments, and calls with `transform` applied."""
        for speaker in self._list_speakers():
            probe_rounds = self._write_enrolment(speaker, enrolment_rounds)
            for call in range(call_count):
                self._write_call(
                    speaker, f"call{call + 1:02}", _select_two_rounds(probe_rounds, call), transform
                )

    def render_mimics(self, call_count: int) -> None:
        """Render each speaker at every other speaker's pitch, as `as-<target>-<n>`."""
        pitch_hz = {
            speaker: np.nanmedian(
                [
                    compute_median_pitch_hz(_read_transformed(path, IDENTITY_TRANSFORM))
                    for path in speaker.glob("*_[1-5].flac")
                ]
            )
            for speaker in self._list_speakers()
        }
        for speaker in pitch_hz:
            probe_rounds = self._write_enrolment(speaker, ENROLMENT_ROUNDS)
            self._write_call(speaker, "call01", _select_two_rounds(probe_rounds, 0))
            for target in pitch_hz.keys() - {speaker}:
                # Rounded to half a semitone, so that several targets share a cached utterance.
                semitones = round(24 * np.log2(pitch_hz[target] / pitch_hz[speaker])) / 2
                transform = VoiceTransform(
                    np.clip(semitones, -MAX_MIMICRY_SEMITONES, MAX_MIMICRY_SEMITONES)
                )
                for call in range(call_count):
                    name = f"as-{target.name}-{call + 1}"
                    self._write_call(
                        speaker, name, _select_two_rounds(probe_rounds, self.seed + call), transform
                    )

    def render_moods(self) -> None:
        """Render enrolments from `neutral`, where it exists, and calls from the other moods."""
        for speaker in self._list_speakers():
            for mood in sorted(speaker.iterdir()):
                rounds = list_rounds(mood)[:ENROLMENT_ROUNDS]
                if len(rounds) < 2 or len(rounds[0]) < WORD_COUNT:
                    continue
                if mood.name == "neutral":
                    self._write_call(speaker, "enrol", rounds)
                    continue
                for call in range(len(rounds)):
                    self._write_call(
                        speaker, f"call-{mood.name}-{call + 1}", _select_two_rounds(rounds, call)
                    )

    def render_sessions(self, is_reversed: bool = False) -> None:
        """Render `<speaker>/<date>` directories, with each call from another date than `enrol`.

        The enrolment is the earliest date with `MIN_SESSION_ROUNDS`; the latest if `is_reversed`.
        """
        for speaker in self._list_speakers():
            sessions = {
                path.name: [
                    utterances for utterances in list_rounds(path) if len(utterances) == WORD_COUNT
                ]
                for path in speaker.iterdir()
            }
            eligible = [date for date in sessions if len(sessions[date]) >= MIN_SESSION_ROUNDS]
            if not eligible:
                continue
            enrolment = sessions.pop(max(eligible) if is_reversed else min(eligible))
            self._write_call(speaker, "enrol", enrolment[:ENROLMENT_ROUNDS])
            for date, rounds in sessions.items():
                for index in range(len(rounds)):
                    call_rounds = _select_two_rounds(rounds, index)[: len(rounds)]  # no repeats
                    self._write_call(speaker, f"call-{date}-{index + 1}", call_rounds)

    def _list_speakers(self) -> list[Path]:
        return sorted(path for path in self.corpus.iterdir() if path.is_dir())

    def _write_enrolment(self, speaker: Path, round_count: int) -> list[Round]:
        """Write the first `round_count` rounds as the enrolment, and return the rest."""
        rounds = list_rounds(speaker)
        if len(rounds) < round_count + 2:
            raise SystemExit(f"{speaker} needs at least {round_count + 2} utterances of each word")
        self._write_call(speaker, "enrol", rounds[:round_count])
        return rounds[round_count:]

    def _write_call(
        self,
        speaker: Path,
        call: str,
        rounds: Sequence[Round],
        transform: VoiceTransform = IDENTITY_TRANSFORM,
    ) -> None:
        """Pass the utterances through one channel, and save each as G.711 A-law."""
        rng = np.random.default_rng([self.seed, zlib.crc32(f"{speaker.name}/{call}".encode())])
        utterances = {
            f"{_parse_word(path)}_{n}": path for n, row in enumerate(rounds, 1) for path in row
        }
        words = [_read_transformed(path, transform) for path in utterances.values()]
        directory = self.output_directory / speaker.name / call
        directory.mkdir(parents=True)
        for name, clip in zip(
            utterances,
            transmit_words(words, self.channel, load_noise_sources(speaker), rng),
            strict=True,
        ):
            sf.write(directory / f"{name}.wav", clip, SAMPLE_RATE, subtype="ALAW")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--line", choices=CHANNELS, default="other-phone")
    parser.add_argument("--enrol", type=int, default=5, help="enrolment utterances per word")
    parser.add_argument("--calls", type=int, default=30, help="calls a speaker")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if any(args.out.glob("*")):
        parser.error(f"{args.out} is not empty")
    TrialRenderer(args.corpus, args.out, CHANNELS[args.line], args.seed).render_targets(
        args.calls, enrolment_rounds=args.enrol
    )


if __name__ == "__main__":
    main()
