"""Measure the false rejection rate and CPU time of replay and synthetic speech detection.

    python -m benchmarks.checks TRIALS... [--codecs]

Each target trial's first round is checked against its enrolment. With --codecs, the calls also go
through each codec in turn. For timing, the detector holds 55 rounds, copied from the enrolment.
Fingerprints are computed before timing starts, since the server needs them for echo detection.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from agent.audio.features import FloatArray
from agent.audio.files import read_utterances
from agent.audio.pcm import from_pcm, split_frames
from agent.evaluation.trials import find_trials, load_caller
from agent.recognition.engines import load_engine
from agent.recognition.engines.base import Engine
from agent.recognition.replay_detection import ReplayDetector
from agent.recognition.synthetic_detection import (
    FLAG_THRESHOLD,
    REJECT_THRESHOLD,
    compute_enrolment_spoof_score,
    compute_spoof_score,
)
from agent.recognition.utterance_set import RecordedCaller
from agent.rtp.codecs import PAYLOAD_TYPES, create_codec
from training.augmentation import CODECS, transcode_audio


def _read_transcoded(call: Path, codec: str) -> dict[str, list[FloatArray]]:
    if not codec:
        return read_utterances(call)
    first_round = {word: utterances[0] for word, utterances in read_utterances(call).items()}
    audio = np.concatenate([*first_round.values()])
    if codec in PAYLOAD_TYPES:
        rtp_codec = create_codec(PAYLOAD_TYPES[codec])
        audio = from_pcm(
            b"".join(rtp_codec.decode_payload(rtp_codec.encode_pcm(f)) for f in split_frames(audio))
        )
    else:
        audio = transcode_audio(audio, codec)
    parts = np.split(audio, np.cumsum([*map(len, first_round.values())]))
    return {word: [part] for word, part in zip(first_round, parts, strict=False)}


def measure_checks(engine: Engine, directory: Path, codec: str) -> np.ndarray:
    """Return a row per call: (split, spoof score, whether detected as a replay, CPU ms)."""
    trials, rows = find_trials(directory), []
    for index, enrolment in enumerate(trials.enrolments):
        fingerprints = load_caller(engine, enrolment).capture_all().fingerprints
        for call in (call for call in trials.calls if call.parent == enrolment.parent):
            if not (
                utterances := RecordedCaller(
                    engine, _read_transcoded(call, codec)
                ).capture_first_rounds(1)
            ):
                continue
            full_detector = ReplayDetector(
                {word: (stored * 55)[:55] for word, stored in fingerprints.items()}
            )
            assert utterances.fingerprints
            start_time = time.process_time()
            spoof_score = compute_spoof_score([utterance.utterance for utterance in utterances])
            full_detector.is_replay(utterances.rounds[0])
            cpu_ms = 1000 * (time.process_time() - start_time)
            rows.append(
                (
                    index % 2,
                    spoof_score,
                    ReplayDetector(fingerprints).is_replay(utterances.rounds[0]),
                    cpu_ms,
                )
            )
    return np.array(rows)


def score_enrolments(engine: Engine, directory: Path) -> list[float]:
    """Return the mean spoof score of each enrolment that has a complete round."""
    enrolled = (
        load_caller(engine, path).capture_all() for path in find_trials(directory).enrolments
    )
    return [
        compute_enrolment_spoof_score(utterances) for utterances in enrolled if utterances.rounds
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", type=Path, nargs="+")
    parser.add_argument("--codecs", action="store_true")
    args, engine = parser.parse_args(), load_engine("neural")
    print(
        "| Set | Rounds | Replay, % | Synthetic, % | Doubtful or synthetic, % | CPU ms "
        "| Highest artifice (tuning half, untouched half) | Highest of an enrolment |"
    )
    for directory in args.trials:
        max_enrolment_score = max(score_enrolments(engine, directory))
        for codec in [*PAYLOAD_TYPES, *CODECS] if args.codecs else [""]:
            split, spoof_score, replay, cpu_ms = measure_checks(engine, directory, codec).T
            percentages = [
                f"{100 * x.mean():.1f} ({100 * x[split == 1].mean():.1f})"
                for x in (replay, spoof_score > REJECT_THRESHOLD, spoof_score > FLAG_THRESHOLD)
            ]
            cells = [
                f"{directory.name} {codec}",
                str(len(split)),
                *percentages,
                f"{np.median(cpu_ms):.1f}",
                f"{spoof_score[split == 0].max():.2f}, {spoof_score[split == 1].max():.2f}",
                f"{max_enrolment_score:.2f}",
            ]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
