"""Error rates from score files: python -m benchmarks.metrics SCORES.csv ...

A score file has a row for every call against every enrolled speaker:

    speaker,call,claimed,score,outcome

`score` is from the first round only (five words); higher means more similar, and an
empty score counts as -inf. `outcome` is the server's decision, second round included;
it may be empty. If there are calls named `as-<target>-<n>`, the only impostor trials
are those calls against their targets.
"""

import csv
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from agent.evaluation.metrics import compute_det_curve, compute_eer


def compute_metrics(path: Path) -> dict[str, float]:
    """Return the trial counts, and the error rates in per cent."""
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    scores = np.array([float(row["score"] or "-inf") for row in rows])
    if np.isnan(scores).any():
        raise SystemExit(f"{path} has a score that is not a number")
    is_target = np.array([row["speaker"] == row["claimed"] for row in rows])

    is_mimic = np.array([row["call"].startswith(f"as-{row['claimed']}-") for row in rows])
    is_impostor = is_mimic if is_mimic.any() else ~is_target
    is_target &= np.array([not row["call"].startswith("as-") for row in rows])

    is_trial = is_target | is_impostor
    ranks = np.unique(scores[is_trial], return_inverse=True)[1]
    curve = compute_det_curve(ranks, is_target[is_trial], np.ones(ranks.shape))
    false_reject, false_accept = curve

    calls = defaultdict(list)
    for index, row in enumerate(rows):
        calls[row["speaker"], row["call"]].append(index)
    if len(rows) != len(calls) * len({row["claimed"] for row in rows}):
        raise SystemExit(f"{path} does not score every call against every speaker")
    top_indices = [
        max(call, key=lambda index: (scores[index], not is_target[index]))
        for call in calls.values()
    ]

    metrics = {
        "calls": len(calls),
        "impostor_trials": int(is_impostor.sum()),
        "identified": 100 * is_target[top_indices].mean(),
        "eer": 100 * compute_eer(curve),
        "frr_at_far_0.1": 100 * false_reject[np.argmax(false_accept <= 0.001)],
    }
    if any(row.get("outcome") for row in rows):
        is_accepted = np.array([row["outcome"] == "accept" for row in rows])
        metrics["impostors_accepted"] = 100 * is_accepted[is_impostor].mean()
        metrics["owners_not_accepted"] = 100 * (~is_accepted[is_target]).mean()
    return metrics


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(
            name,
            *(f"{key}={round(value, 2)}" for key, value in compute_metrics(Path(name)).items()),
        )
