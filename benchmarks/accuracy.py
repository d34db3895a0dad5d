"""Print the tables of docs/accuracy.md: our engines and the baselines, on the same trials.

    python -m benchmarks.accuracy CORPUS [--sets NAME ...] [--seeds 11 12] [--peers PYTHON]

PYTHON is the interpreter that `make peers` builds. Each cell shows all speakers, then the held-out
half in brackets. Trial sets that exist in the --work directory are reused.
"""

import argparse
import csv
import re
import subprocess
from pathlib import Path

import numpy as np

from agent.evaluation.metrics import compute_rates
from agent.evaluation.trials import Scores, find_trials, score_trials
from agent.policy.scoring import SECOND_ROUND_MARGIN, OperatingPoint
from agent.recognition.engines import load_engine
from benchmarks import trial_sets
from benchmarks.metrics import compute_metrics
from benchmarks.trial_sets import (
    BASE_SETS,
    MIMIC_SETS,
    TRANSFORMED_SETS,
    TRIAL_SETS,
    TrialSet,
    ensure_rendered,
)

THRESHOLD = OperatingPoint(0.001).compute_threshold()
GROUPS = {"plain": BASE_SETS, "changed": TRANSFORMED_SETS, "mimics": MIMIC_SETS}


def write_held_out_scores(scores_path: Path) -> Path:
    """Write the rows of the held-out (odd-indexed) speakers to a new file; return its path."""
    with scores_path.open(newline="") as file:
        header, *rows = csv.reader(file)
    held_out_speakers = set(sorted({row[2] for row in rows})[1::2])
    output_path = scores_path.with_suffix(".half.csv")
    with output_path.open("w", newline="") as file:
        csv.writer(file).writerows(
            [header, *(row for row in rows if {row[0], row[2]} <= held_out_speakers)]
        )
    return output_path


def describe_scores(scores: Scores) -> str:
    """Return the 95% intervals, and the percentage of target trials with a second round."""
    rates, gaps = compute_rates(scores), THRESHOLD - scores.first_round[scores.genuine]
    assert rates
    far, frr = rates.impostors_accepted, rates.owners_not_accepted
    return (
        f"FAR {far.low:.2f} to {far.high:.2f}, FRR {frr.low:.1f} to {frr.high:.1f}, "
        f"second rounds {100 * np.mean((gaps > 0) & (gaps <= SECOND_ROUND_MARGIN)):.0f}"
    )


def score_system(
    system: str, trials_directory: Path, baseline_python: str | None, trial_set: TrialSet
) -> tuple[Path, float, str]:
    """Return the score file, CPU ms per call and details. A baseline is in its better mode."""
    output_prefix = trials_directory.with_name(f"{trials_directory.name}-{system}")
    if system in ("neural", "paper"):
        engine = load_engine("neural" if system == "neural" else "paper")
        if not trial_set.has_words:
            scores = trial_sets.score_without_word_check(engine, trials_directory)
        else:
            scores = score_trials(
                engine, find_trials(trials_directory), THRESHOLD, trial_set.is_natural
            )
        scores.write_csv(output_prefix.with_suffix(".csv"))
        return (
            output_prefix.with_suffix(".csv"),
            scores.cpu_ms_per_call or np.nan,
            describe_scores(scores),
        )
    stdout = subprocess.check_output(
        [
            str(baseline_python),
            "-W",
            "ignore",
            "-m",
            "benchmarks.baselines",
            system,
            trials_directory,
            output_prefix,
        ],
        text=True,
    )
    cpu_ms_by_path = {
        Path(path): float(ms) for path, ms in re.findall(r"(.*): ([\d.]+) ms", stdout)
    }
    best_path = min(cpu_ms_by_path, key=lambda path: compute_metrics(path)["eer"])
    return best_path, min(cpu_ms_by_path.values()), ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12])
    parser.add_argument("--sets", nargs="+", choices=[*GROUPS, *TRIAL_SETS], default=["plain"])
    parser.add_argument(
        "--engines", nargs="*", choices=["neural", "paper"], default=["neural", "paper"]
    )
    parser.add_argument("--peers", metavar="PYTHON")
    parser.add_argument("--peer-models", nargs="+", default=["campplus", "resemblyzer"])
    parser.add_argument("--work", type=Path, default=Path("build/trials"))
    args = parser.parse_args()
    print("| System | Set | Seed | EER % | FAR % | FRR % | CPU ms | Details |")
    for name in [name for set_name in args.sets for name in GROUPS.get(set_name, [set_name])]:
        for seed in args.seeds:
            trials = ensure_rendered(args.corpus, args.work, name, seed)
            for system in [*args.engines, *(args.peer_models if args.peers else [])]:
                scores_path, cpu_ms, details = score_system(
                    system, trials, args.peers, TRIAL_SETS[name]
                )
                all_metrics, held_out = (
                    compute_metrics(scores_path),
                    compute_metrics(write_held_out_scores(scores_path)),
                )
                metric_names = ("eer", "impostors_accepted", "owners_not_accepted")
                cells = [
                    f"{all_metrics[metric]:.2f} ({held_out[metric]:.2f})"
                    if metric in all_metrics
                    else ""
                    for metric in metric_names
                ]
                print(
                    "|",
                    " | ".join([system, name, str(seed), *cells, f"{cpu_ms:.1f}", details]),
                    "|",
                    flush=True,
                )


if __name__ == "__main__":
    main()
