"""Measure the screening for one voice on several IDs.

    python -m benchmarks.duplicates [--speakers 100000] TRIALS ...

Every pair of enrolments in a set is a chance of a false alarm. Each call of two rounds stands in
for a second enrolment by its speaker. The time is for one enrolment among random sketches.
"""

import argparse
import tempfile
import time
from itertools import combinations
from pathlib import Path

import numpy as np

from agent.audio.files import read_utterances
from agent.audio.prompts import BUILTIN_DIRECTORY
from agent.evaluation.trials import find_trials, load_caller
from agent.policy.claims import State
from agent.recognition.duplicates import compute_duplicate_threshold, compute_sketch, score_pair
from agent.recognition.engines import load_engine
from agent.recognition.site_adaptation import CrossValidatedScorer
from agent.recognition.utterance_set import RecordedCaller
from agent.service.duplicates import screen_enrolments
from agent.service.model_repository import ModelRepository
from agent.settings import Settings
from agent.store import schema
from agent.store.inserts import insert_rows
from agent.store.store import Store
from benchmarks.seed_data import enrol_copies

SITE_SIZES = (100, 100_000)


def report_error_rates(directory: Path) -> None:
    engine, trials = load_engine("neural"), find_trials(directory)
    enrolments = {
        path.parent.name: load_caller(engine, path).capture_all().embeddings
        for path in trials.enrolments
    }
    scorer = CrossValidatedScorer(engine, enrolments)
    impostor_scores = [
        score_pair(scorer.get_engine(*names), *(enrolments[name] for name in names))
        for names in combinations(enrolments, 2)
    ]
    target_scores = [
        score_pair(scorer.get_engine(name), enrolments[name], utterances.embeddings)
        for path in trials.calls
        if (name := path.parent.name) in enrolments
        and (utterances := load_caller(engine, path).capture_first_rounds(2))
    ]
    for size in SITE_SIZES:
        threshold = compute_duplicate_threshold(size)
        print(
            f"{directory.name}, threshold {threshold:.2f} for {size} speakers: "
            f"{sum(s >= threshold for s in impostor_scores)} of {len(impostor_scores)} pairs, "
            f"{np.mean(np.array(target_scores) >= threshold):.0%} of duplicates are detected"
        )


def report_time(speaker_count: int, directory: Path) -> None:
    store = Store(Settings.model_validate({"data_dir": directory}))
    repository, rng = ModelRepository(store), np.random.default_rng(0)
    recordings = read_utterances(BUILTIN_DIRECTORY / "voices/man")
    utterances = RecordedCaller(repository.engine, recordings).capture_all()
    size = len(compute_sketch(repository.engine, utterances.embeddings))
    kind = " ".join([repository.engine.version, *store.settings.words])
    common = {"state": State.INVITED, "any_phone": True, "created_at": 0}
    with store.write() as connection:
        refs = [f"{index:08}" for index in range(speaker_count)]
        insert_rows(connection, schema.speakers, [{"ref": r, "id": r, **common} for r in refs])
        for ref in refs:
            sketch = rng.standard_normal(size, np.float32).tobytes()
            store.insert_value(connection, schema.sketches, ref, kind, sketch, ref)
    for ids in (["9"], [f"9{index}" for index in range(500)]):
        enrol_copies(repository, ids, utterances)
        repository.get_adapted_engine(recordings)
        started_at = time.process_time()
        screen_enrolments(repository)
        print(f"{len(ids)} among {speaker_count}: {time.process_time() - started_at:.1f} s of CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", type=Path, nargs="*")
    parser.add_argument("--speakers", type=int, default=100_000)
    args = parser.parse_args()
    for directory in args.trials:
        report_error_rates(directory)
    with tempfile.TemporaryDirectory() as temporary:
        report_time(args.speakers, Path(temporary))


if __name__ == "__main__":
    main()
