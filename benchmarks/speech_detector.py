"""Measure how many genuine words the speech detector refuses, and how much music it passes.

    python -m benchmarks.speech_detector CORPUS [--half tuning] [--music DIR]

Each word passes through a random handset, with recorded noise 15 to 30 dB below it, and each
speaker through a random mobile codec. Music is cut into 0.6 s excerpts and treated as words.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from agent.audio.features import SAMPLE_RATE, compute_levels_db, compute_log_mel
from agent.audio.files import list_audio_files, read_audio
from agent.audio.segment_features import extract_segment_features
from agent.audio.segment_selection import CONFIDENT_SPEECH_LOG_ODDS, MIN_SPEECH_LOG_ODDS
from agent.audio.speech_detector import compute_speech_log_odds
from agent.audio.vad import compute_quantile, find_loudest_segment
from benchmarks.simulation.channel import (
    Audio,
    NoiseSources,
    compute_rms,
    read_noise,
    simulate_other_phone,
    transmit_words,
)
from benchmarks.simulation.hold_music import generate_hold_music
from training.corpus import read_recording

SPEECH_SETS = ("vowels", "digits", "bank-calls", "one-microphone")
VOICES_DIRECTORY = Path(__file__).parents[1] / "prompts/voices"
MAX_CLIP_COUNT = 40  # per speaker or piece
EXCERPT_SAMPLES = int(0.6 * SAMPLE_RATE)


def score_clips(clips: Sequence[Audio], noises: NoiseSources, seed: int) -> Iterator[float]:
    """Yield the log odds of speech for the loudest segment of each clip."""
    for clip in transmit_words(clips, simulate_other_phone, noises, np.random.default_rng(seed)):
        samples = clip.astype(np.float32)
        levels = compute_levels_db(mel := compute_log_mel(samples))
        segment = find_loudest_segment(levels, compute_quantile(levels, 0.15) + 7)
        if segment and segment.frame_count > 1:
            yield compute_speech_log_odds(extract_segment_features(segment, samples, mel, levels))


def read_words(directory: Path) -> list[Audio]:
    paths = sorted(path for path in directory.rglob("*") if path.suffix in (".flac", ".wav"))
    return [read_audio(path) for path in paths[:: -(-len(paths) // MAX_CLIP_COUNT)]]


def cut_excerpts(music: Audio) -> list[Audio]:
    starts = np.linspace(0, len(music) - EXCERPT_SAMPLES, MAX_CLIP_COUNT, dtype=int)
    excerpts = [music[start : start + EXCERPT_SAMPLES] for start in starts]
    return [clip for clip in excerpts if compute_rms(clip) > compute_rms(music) / 4]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--half", choices=["tuning", "untouched"], default="untouched")
    parser.add_argument("--music", type=Path, help="a directory of music, mono at 8 kHz")
    args = parser.parse_args()
    half = slice(int(args.half == "untouched"), None, 2)
    noises = NoiseSources([read_noise(p) for p in list_audio_files(args.corpus / "noise/test")], [])
    sets = {
        name: [read_words(path) for path in sorted((args.corpus / name).iterdir())[half]]
        for name in SPEECH_SETS
    }
    sets["synthetic voices"] = [read_words(path) for path in sorted(VOICES_DIRECTORY.iterdir())]
    sets["synthetic music"] = [cut_excerpts(generate_hold_music(n)) for n in range(24)[half]]
    if args.music:
        pieces = map(read_recording, list_audio_files(args.music))
        sets["recorded music"] = [cut_excerpts(piece) for piece in pieces]
    print("| Set | Segments | Not speech % | Uncertain % | Speech % |")
    for name, groups in sets.items():
        scores = [s for seed, clips in enumerate(groups) for s in score_clips(clips, noises, seed)]
        edges = [-np.inf, MIN_SPEECH_LOG_ODDS, CONFIDENT_SPEECH_LOG_ODDS, np.inf]
        cells = [f"{100 * count / len(scores):.1f}" for count in np.histogram(scores, edges)[0]]
        print("|", " | ".join([name, str(len(scores)), *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
