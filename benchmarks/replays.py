"""Measure the replay detection rate, and the false rejection rate for target speakers.

    python -m benchmarks.replays CORPUS

Each round of each speaker passes through its own channel and is stored; the first five are the
enrolment. A replay draws its five words from different stored rounds, trims up to 10% from each
end, alters them, and passes them through another channel. It counts only if its score reaches the
threshold. A target trial is a round that is not stored.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from agent.audio.features import FloatArray
from agent.audio.files import read_utterances
from agent.policy.scoring import OperatingPoint
from agent.recognition.engines import load_engine
from agent.recognition.engines.base import Engine
from agent.recognition.enrolment import build_voiceprint
from agent.recognition.replay_detection import ReplayDetector
from agent.recognition.synthetic_detection import check_synthetic
from agent.recognition.utterance_set import RecordedCaller, UtteranceSet
from benchmarks.simulation.channel import CHANNELS, Audio, load_noise_sources, transmit_words
from benchmarks.simulation.voice_transforms import HELD_OUT_ATTACKS, REPLAY_ATTACKS

SETS = [("vowels", "same-phone"), ("vowels", "other-phone"), ("digits", "other-phone")]
THRESHOLD = OperatingPoint(0.001).compute_threshold()


def _build_detector(rounds: Iterable[UtteranceSet]) -> ReplayDetector:
    fingerprints = defaultdict(list)
    for utterance in (utterance for utterances in rounds for utterance in utterances):
        fingerprints[utterance.word].append(utterance.utterance.fingerprint)
    return ReplayDetector(fingerprints)


def _is_refused(utterances: UtteranceSet, detector: ReplayDetector) -> bool:
    return detector.is_replay(utterances.rounds[0]) or bool(check_synthetic(utterances))


def run_trials(
    engine: Engine, speaker: Path, channel: str, repeat_count: int, rng: np.random.Generator
) -> Iterator[tuple[str, bool]]:
    """Yield each trial's type, and whether it was refused as a replay or as synthetic."""
    recordings, background, corpus = (
        read_utterances(speaker),
        load_noise_sources(speaker),
        speaker.parents[1],
    )

    def simulate_round(words: Sequence[Audio]) -> UtteranceSet | None:
        # A real replay is not aligned to our frame boundaries.
        clips = [
            c[rng.integers(80) :] for c in transmit_words(words, CHANNELS[channel], background, rng)
        ]
        by_word = {word: [c.astype(np.float32)] for word, c in zip(recordings, clips, strict=True)}
        return RecordedCaller(engine, by_word).capture_first_rounds(1)

    def trim_edges(clip: FloatArray) -> FloatArray:
        start, end = (rng.uniform(0, 0.1, 2) * len(clip)).astype(int)
        return clip[start : len(clip) - end]

    clean_rounds = [*zip(*recordings.values(), strict=False)]
    rounds = {
        n: utterances
        for n, words in enumerate(clean_rounds)
        if (utterances := simulate_round(words))
    }
    for probe_index, utterances in rounds.items():
        others = [other for n, other in rounds.items() if n != probe_index]
        yield "target", _is_refused(utterances, _build_detector(others))
        yield "target's first call", _is_refused(utterances, _build_detector(others[:5]))

    *stored, unseen = rounds
    detector, enrolment = (
        _build_detector(rounds[n] for n in stored),
        [rounds[n].embeddings for n in stored[:5]],
    )
    enrolled = {
        word: np.concatenate([embeddings[word] for embeddings in enrolment]) for word in recordings
    }
    model = build_voiceprint(engine, enrolled).model
    attacks = (
        REPLAY_ATTACKS | HELD_OUT_ATTACKS | {"three words of five": REPLAY_ATTACKS["unaltered"]}
    )
    for trial_type, attack in [*attacks.items()] * repeat_count:
        sources = rng.choice(stored, 5)
        if trial_type == "three words of five":
            sources[rng.permutation(5)[:2]] = unseen
        replay = simulate_round(
            attack([trim_edges(clean_rounds[n][w]) for w, n in enumerate(sources)], rng, corpus)
        )
        if replay and engine.score_models(model[None], replay.probe)[0] >= THRESHOLD:
            yield trial_type, _is_refused(replay, detector)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=3, help="replays of each kind a speaker")
    args = parser.parse_args()
    engine, rng = load_engine("neural"), np.random.default_rng(args.seed)
    rows: dict[str, dict[str, list[tuple[int, bool]]]] = defaultdict(lambda: defaultdict(list))
    for subset, channel in SETS:
        for index, speaker in enumerate(sorted((args.corpus / subset).iterdir())):
            for trial_type, is_refused in run_trials(engine, speaker, channel, args.count, rng):
                rows[trial_type][f"{subset}, {channel}"].append((index % 2, is_refused))
    print("| Refused, % (untouched half) |", " | ".join(map(", ".join, SETS)), "| All | Trials |")
    for trial_type, by_set in rows.items():
        columns = [np.array(results, bool) for results in by_set.values()]
        columns.append(np.concatenate(columns))
        cells = [f"{100 * c[:, 1].mean():.1f} ({100 * c[c[:, 0], 1].mean():.1f})" for c in columns]
        print("|", " | ".join([trial_type, *cells, str(len(columns[-1]))]), "|")


if __name__ == "__main__":
    main()
