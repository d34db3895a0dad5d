"""The watchlist's false match rate on genuine calls and enrolments, and its detection rate.

    python -m benchmarks.watchlist TRIALS...
    python -m benchmarks.watchlist --detection TRIALS TRIALS TRIALS

For false matches, the list holds other speakers of the same set, built from one or three enrolment
rounds, and calls have one or two rounds. A cell is the worst of those combinations. Lists of 100
add speed-perturbed copies, each of which counts as an entry.

For detection, the directories are one set with three seeds. An entry is built from one enrolment
round in each, so over three channels. Its speaker then makes the first directory's calls, claiming
each other speaker in turn, and enrols over a channel that the entry was not built from.
"""

import argparse
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import numpy as np
import soxr
from numpy.typing import NDArray

from agent.audio.features import SAMPLE_RATE
from agent.audio.files import read_utterances
from agent.evaluation.trials import find_trials, load_caller
from agent.policy.scoring import MAX_ROUNDS, is_watchlist_match
from agent.recognition.engines.base import Engine
from agent.recognition.enrolment import build_voiceprint
from agent.recognition.identification import WatchlistIndex, WatchlistVoiceprint
from agent.recognition.utterance_set import RecordedCaller, UtteranceSet
from benchmarks.trial_sets import load_adapted_engine

FALSE_MATCH_SIZES = (1, 10, 100)
DETECTION_SIZES = (1, 10, 100, 1000)
ENTRY_ROUND_COUNTS = (1, 3)
SPEEDS = (1, 0.94, 1.06, 0.88, 1.13, 0.82, 1.2)
RANDOM_LIST_COUNT = 20

type Result = tuple[int, bool]  # the speaker's index, and whether the trial matched


def build_entry(
    engine: Engine, enrolments: Sequence[Path], speed: float = 1
) -> WatchlistVoiceprint | None:
    """Return an entry with round n from `enrolments[n]`, or None if no round is usable."""
    sources = [read_utterances(directory) for directory in enrolments]
    recordings = {
        word: [
            soxr.resample(clip, SAMPLE_RATE * speed, SAMPLE_RATE)
            for index, source in enumerate(sources)
            for clip in source[word][index : index + 1]
        ]
        for word in sources[0]
    }
    utterances = RecordedCaller(engine, recordings).capture_all()
    return WatchlistVoiceprint.from_utterances(utterances) if utterances.rounds else None


def _compute_rates(results: Sequence[Result]) -> tuple[float, float]:
    """Return the percentage of matches for all speakers, and for the held-out half."""
    indices, matches = np.array(results).T
    return 100 * matches.mean(), 100 * matches[indices % 2 == 1].mean()


def _draw_lists(speakers: NDArray[np.int_], excluded: int, size: int) -> list[NDArray[np.int_]]:
    """Return lists of indices into `speakers`, whose first entries are at the original speed."""
    others = np.flatnonzero(speakers != excluded)
    originals = others[: len(set(speakers[others]))]
    if size == 1:
        return list(originals[:, None])
    if size > len(originals):
        return [others[:size]]
    rng = np.random.default_rng(excluded)
    return [rng.choice(originals, size, replace=False) for _ in range(RANDOM_LIST_COUNT)]


def _read_calls(engine: Engine, calls: Sequence[Path], enrolment: Path) -> Iterator[UtteranceSet]:
    """Yield each call by the speaker of `enrolment`, after one round and after two."""
    for call in (call for call in calls if call.parent == enrolment.parent):
        caller = load_caller(engine, call)
        yield from filter(None, map(caller.capture_first_rounds, range(1, MAX_ROUNDS + 1)))


def report_false_matches(engine: Engine, directory: Path) -> None:
    trials = find_trials(directory)
    galleries = {}
    for round_count in ENTRY_ROUND_COUNTS:
        entries = [
            (speaker, entry.model)
            for speed, (speaker, enrolment) in product(SPEEDS, enumerate(trials.enrolments))
            if (entry := build_entry(engine, [enrolment] * round_count, speed))
        ]
        galleries[round_count] = (
            np.array([v[0] for v in entries]),
            np.stack([v[1] for v in entries]),
        )

    results: dict[tuple[str, int], dict[tuple[int, int], list[Result]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for speaker, enrolment in enumerate(trials.enrolments):
        enrolled = load_caller(engine, enrolment).capture_all()
        if not enrolled.rounds:
            continue
        target_model = build_voiceprint(engine, enrolled.embeddings).model[None]
        calls = list(_read_calls(engine, trials.calls, enrolment))
        target_scores = [engine.score_models(target_model, call.probe).item() for call in calls]
        for round_count, (speakers, models) in galleries.items():
            enrolment_scores = engine.score_models(models, enrolled.probe[:MAX_ROUNDS])
            call_scores = [engine.score_models(models, call.probe) for call in calls]
            for size in FALSE_MATCH_SIZES:
                for list_indices in _draw_lists(speakers, speaker, size):
                    has_match = is_watchlist_match(
                        float(enrolment_scores[list_indices].max()), None, size
                    )
                    results["enrolments", size][round_count, 0].append((speaker, has_match))
                    for call, target_score, scores in zip(
                        calls, target_scores, call_scores, strict=True
                    ):
                        nearest, key = (
                            list_indices[scores[list_indices].argmax()],
                            (round_count, len(call.rounds)),
                        )
                        # As in agent.service.screening, a listed enrolment cannot overrule a match.
                        is_listed = is_watchlist_match(enrolment_scores[nearest], None, size)
                        score = float(scores[nearest])
                        has_match = is_watchlist_match(
                            score, -math.inf if is_listed else target_score, size
                        )
                        results["calls", size][key].append((speaker, has_match))
                        results["no claim", size][key].append(
                            (speaker, is_watchlist_match(score, None, size))
                        )
    for kind in ("calls", "no claim", "enrolments"):
        cells = [
            "{:.2f} ({:.2f})".format(*max(map(_compute_rates, results[kind, size].values())))
            for size in FALSE_MATCH_SIZES
        ]
        print("|", " | ".join([directory.name, kind, *cells]), "|", flush=True)


def _print_detection(label: str, trials: Sequence[tuple[int, float, float | None]]) -> None:
    """Print a row of detection rates. Each trial is (speaker index, entry score, claim score)."""
    cells = [
        "{:.1f} ({:.1f})".format(
            *_compute_rates(
                [
                    (index, is_watchlist_match(score, claim_score, size))
                    for index, score, claim_score in trials
                ]
            )
        )
        for size in DETECTION_SIZES
    ]
    print("|", " | ".join([label, *cells]), "|", flush=True)


def report_detection(engine: Engine, directories: Sequence[Path]) -> None:
    trials = find_trials(directories[0])
    names = [directory.parent.name for directory in trials.enrolments]
    enrolled = [load_caller(engine, directory).capture_all() for directory in trials.enrolments]
    models = np.stack(
        [build_voiceprint(engine, utterances.embeddings).model for utterances in enrolled]
    )
    callers = [(names.index(call.parent.name), load_caller(engine, call)) for call in trials.calls]
    calls = [
        (index, utterances)
        for index, caller in callers
        if (utterances := caller.capture_first_rounds(1))
    ]
    # A call's two rounds simulate a new enrolment, of which only two rounds are screened.
    enrolments = [
        (index, utterances)
        for index, caller in callers
        if (utterances := caller.capture_first_rounds(2))
    ]

    def score_entry(entry: WatchlistVoiceprint | None, utterances: UtteranceSet) -> float:
        return (
            engine.score_models(entry.model[None], utterances.probe).item() if entry else -math.inf
        )

    for round_count in ENTRY_ROUND_COUNTS:
        entries = [
            build_entry(
                engine, [directory / name / "enrol" for directory in directories[:round_count]]
            )
            for name in names
        ]
        scores = [score_entry(entries[index], utterances) for index, utterances in calls]
        _print_detection(
            f"Calls, marked from {round_count}",
            [
                (index, score, float(claim_score))
                for (index, utterances), score in zip(calls, scores, strict=True)
                for claim_score in np.delete(engine.score_models(models, utterances.probe), index)
            ],
        )
        _print_detection(
            f"Enrolments, marked from {round_count}",
            [
                (index, score_entry(entries[index], utterances), None)
                for index, utterances in enrolments
            ],
        )

    usable = [entry for entry in entries if entry]
    copies = [WatchlistVoiceprint(v.model.copy(), v.sketch) for v in (usable * 10_000)[:10_000]]
    watchlist, start_time = WatchlistIndex([""] * len(copies), copies), time.process_time()
    for _, utterances in calls:
        watchlist.find_nearest(utterances)
    cpu_ms = 1000 * (time.process_time() - start_time) / len(calls)
    print(f"With {len(copies)} listed: {cpu_ms:.1f} ms a call")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", type=Path, nargs="+")
    parser.add_argument("--detection", action="store_true")
    args = parser.parse_args()
    if args.detection:
        if len(args.trials) != max(ENTRY_ROUND_COUNTS):
            parser.error(f"--detection needs {max(ENTRY_ROUND_COUNTS)} trial directories")
        print(f"| Detected, % (untouched half) | List sizes {DETECTION_SIZES} |")
        report_detection(load_adapted_engine(args.trials[0]), args.trials)
        return
    print(f"| Set | Genuine matches, % (untouched half) | List sizes {FALSE_MATCH_SIZES} |")
    for directory in args.trials:
        report_false_matches(load_adapted_engine(directory), directory)


if __name__ == "__main__":
    main()
