"""Measure how often a target speaker is accepted with the wrong words.

    python -m benchmarks.words TRIALS...

Each target call is verified, second round included, with its words permuted. A word that is
repeated in a round uses two different utterances.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np

from agent.evaluation.trials import enrol_caller, find_trials, load_caller
from agent.policy.decision import Outcome
from agent.policy.scoring import OperatingPoint
from agent.recognition.replay_detection import ReplayDetector
from agent.recognition.utterance_set import UtteranceSet
from agent.recognition.verifier import Candidate, Verifier
from benchmarks.trial_sets import load_adapted_engine


def generate_wrong_orders(rng: np.random.Generator) -> dict[str, list[int]]:
    first, second, *_ = cycle = rng.permutation(5).tolist()
    reordered, swapped, repeated = [0] * 5, [*range(5)], [*range(5)]
    for slot, source in zip(cycle, np.roll(cycle, 1), strict=True):
        reordered[slot] = source
    swapped[first], swapped[second], repeated[first] = second, first, second
    return {"all out of place": reordered, "one pair swapped": swapped, "one word wrong": repeated}


def is_refused(utterances: UtteranceSet, order: list[int], candidate: Candidate) -> bool:
    reordered = UtteranceSet(utterances.engine, utterances.by_word)
    for round_index, words in enumerate(utterances.rounds):
        for slot, (recorded, source) in enumerate(
            zip(reordered.by_word.values(), order, strict=True)
        ):
            is_repeated = source != slot and order[source] == source
            recorded.append((utterances.rounds[round_index - 1] if is_repeated else words)[source])
        result = Verifier(
            [candidate], OperatingPoint(0.001).compute_threshold(), False
        ).verify_rounds(reordered)
        if not result.next_action:
            break
    return result.decision.outcome is not Outcome.ACCEPT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", type=Path, nargs="+")
    rng = np.random.default_rng(0)
    for directory in parser.parse_args().trials:
        engine = load_adapted_engine(directory)
        trials, refused = find_trials(directory), defaultdict(list)
        for index, enrolment in enumerate(trials.enrolments):
            enrolled = enrol_caller(load_caller(engine, enrolment))
            for call in (call for call in trials.calls if call.parent == enrolment.parent):
                utterances = load_caller(engine, call).capture_all()
                if enrolled and utterances.rounds:
                    candidate = Candidate(enrolled.voiceprint, ReplayDetector({}))
                    for name, order in generate_wrong_orders(rng).items():
                        refused[name].append((index % 2, is_refused(utterances, order, candidate)))
        for name, rows in refused.items():
            is_held_out, refusals = np.array(rows, bool).T
            print(
                f"{directory.name}, {name}: {refusals.mean():.1%} of {len(rows)} refused "
                f"(untouched half {refusals[is_held_out].mean():.1%})"
            )


if __name__ == "__main__":
    main()
