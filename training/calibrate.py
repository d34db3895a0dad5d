"""Calibrate an engine's scores, and check the fit by cross-validation over speakers.

    python -m training.calibrate ENGINE TRIALS...

Directories that differ only in their seed form one set. A slope and an offset are fitted for one
round and for two, each on the hardest set. The slope matches the impostor scores' upper tail to a
standard normal's. The offsets put the default threshold at half the target false accept rate per
call. Each of two speaker folds is first tested on a fit to the other. The released fit uses both.

The neural engine is calibrated without and with a site model. If NAME-other is given beside
NAME or NAME-same, the latter is also scored with the former's site model. That is an impostor on
the target speaker's own handset, at a site whose speakers all have different ones. Being the worst
case, it is allowed the whole of the target rate.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from agent.audio.features import FloatArray
from agent.evaluation.trials import enrol_caller, find_trials, load_caller
from agent.policy.scoring import SECOND_ROUND_MARGIN, OperatingPoint, compute_passing_score
from agent.recognition.engines import load_engine, mfcc_knn, neural
from agent.recognition.engines.base import Embeddings, Engine
from agent.recognition.site_adaptation import CrossValidatedScorer, build_models

TARGET_FAR, MIMIC_FAR = 0.001, 0.003  # the second is for impostors who match the target's pitch
TAIL_PROBABILITIES = np.array([0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002])
OTHER_SITE_SUFFIX = ", at a site of other phones"
THRESHOLD = OperatingPoint(TARGET_FAR).compute_threshold()

# `scores` are after one round and two, and the second is -inf if the call has only one.
# `fold` is 0 or 1 if that fold contains both the caller and the claimed speaker, else -1.
TRIAL_DTYPE = np.dtype([("scores", float, 2), ("target", bool), ("mimic", bool), ("fold", int)])
type TrialSets = Mapping[str, NDArray[np.void]]
type Scales = NDArray[np.float64]  # an offset and a slope for each round count


class EmbeddedTrials:
    def __init__(self, engine: Engine, directory: Path) -> None:
        trials, self._engine = find_trials(directory), engine
        callers = ((path.parent.name, load_caller(engine, path)) for path in trials.enrolments)
        self.enrolments = {n: c.utterances.embeddings for n, c in callers if enrol_caller(c)}
        self._calls = [(c, load_caller(engine, c).capture_all().probe) for c in trials.calls]

    def score_trials(self, site: EmbeddedTrials | None) -> NDArray[np.void]:
        """Adapt to `site`, if any. A call named `as-<target>-<n>` claims only that target."""
        names = [name for name in self.enrolments if name in (site or self).enrolments]
        models = build_models(self._engine, [self.enrolments[name] for name in names])
        scorer = site and CrossValidatedScorer(self._engine, {n: site.enrolments[n] for n in names})
        folds = {name: index % 2 for index, name in enumerate(names)}
        rows = []
        for call, probe in (item for item in self._calls if len(item[1])):
            speaker = call.parent.name
            target = call.name.split("-")[1] if call.name.startswith("as-") else None
            score: Callable[[Embeddings], FloatArray] = partial(self._engine.score_models, models)
            if scorer:
                score = partial(scorer.score_probe, speaker, models=models)
            both = score(probe[:2]) if len(probe) > 1 else np.full(len(names), -np.inf)
            for name, *scores in zip(names, score(probe[:1]), both, strict=True):
                if target in (None, name):
                    fold = folds[name] if folds[name] == folds.get(speaker) else -1
                    rows.append((scores, name == speaker, bool(target), fold))
        return np.array(rows, TRIAL_DTYPE)


def compute_call_scores(scales: Scales, trials: NDArray[np.void]) -> NDArray[np.float64]:
    first, both = (scales[:, 0] + scales[:, 1] * trials["scores"]).T
    return compute_passing_score(first, both, np.maximum, np.minimum)


def _find_threshold(sets: TrialSets, get_scores: Callable[..., NDArray[np.float64]]) -> float:
    """Return the lowest score at which every set is within its share of the false accept rate."""
    thresholds = []
    for name, trials in sets.items():
        has_mimics = trials["mimic"].any()
        scores = get_scores(trials[trials["mimic"] if has_mimics else ~trials["target"]])
        rate = MIMIC_FAR if has_mimics else TARGET_FAR
        rate /= 1 if name.endswith(OTHER_SITE_SUFFIX) else 2
        thresholds.append(np.quantile(scores[np.isfinite(scores)], 1 - rate))
    return float(max(thresholds))


def _get_column(column: int, trials: NDArray[np.void]) -> NDArray[np.float64]:
    return trials["scores"][:, column]


def fit_scales(sets: TrialSets, is_per_round: bool) -> Scales:
    """Unless `is_per_round`, two rounds use the scale of one."""
    impostors = [trials["scores"][~trials["target"] & ~trials["mimic"]] for trials in sets.values()]
    deviates = [-NormalDist().inv_cdf(probability) for probability in TAIL_PROBABILITIES]
    scales = np.empty((2, 2))
    for row, column in enumerate((0, int(is_per_round))):
        columns = (scores[:, column] for scores in impostors)
        tails = [np.quantile(c[np.isfinite(c)], 1 - TAIL_PROBABILITIES) for c in columns]
        slope = np.polyfit(np.max(tails, axis=0), deviates, 1)[0]
        scales[row] = -slope * _find_threshold(sets, partial(_get_column, column)), slope
    scales[:, 0] += THRESHOLD - _find_threshold(sets, partial(compute_call_scores, scales))
    return scales


def _select_fold(sets: TrialSets, fold: int) -> TrialSets:
    return {name: trials[trials["fold"] == fold] for name, trials in sets.items()}


def _print_report(title: str, scales: Scales, sets: TrialSets) -> None:
    print(title)
    for name, trials in sets.items():
        scores, is_target = compute_call_scores(scales, trials), trials["target"]
        gaps = THRESHOLD - scales[0, 0] - scales[0, 1] * trials["scores"][is_target, 0]
        print(
            f"  {name}: FAR {np.mean(scores[~is_target] >= THRESHOLD):.2%}, "
            f"FRR {np.mean(scores[is_target] < THRESHOLD):.1%}, "
            f"second rounds {np.mean((gaps > 0) & (gaps <= SECOND_ROUND_MARGIN)):.0%}, "
            f"median target score {np.median(scores[is_target]):.1f}"
        )


def refit_scales(current: Sequence[Sequence[float]], sets: TrialSets, is_per_round: bool) -> Scales:
    """Return the scales that replace `current`, with which `sets` were scored."""
    for fold in (0, 1):
        scales = fit_scales(_select_fold(sets, 1 - fold), is_per_round)
        _print_report(f"Half {fold + 1}, fitted on the other", scales, _select_fold(sets, fold))
    _print_report("All, fitted on all", scales := fit_scales(sets, is_per_round), sets)
    return (np.array(current) * scales[:, 1:] + scales * [1, 0]).round(4)


def score_sets(embedded: Mapping[Path, EmbeddedTrials], is_adapted: bool) -> TrialSets:
    by_set = defaultdict(list)
    for directory, trials in embedded.items():
        name, _, seed = directory.name.rpartition("-")
        by_set[name].append(trials.score_trials(trials if is_adapted else None))
        site = embedded.get(directory.with_name(f"{name.removesuffix('-same')}-other-{seed}"))
        if site and is_adapted:
            by_set[name + OTHER_SITE_SUFFIX].append(trials.score_trials(site))
    return {name: np.concatenate(arrays) for name, arrays in by_set.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["neural", "paper"])
    parser.add_argument("trials", type=Path, nargs="+")
    args = parser.parse_args()
    engine = load_engine(args.engine)
    embedded = {directory: EmbeddedTrials(engine, directory) for directory in args.trials}
    path = {"neural": neural, "paper": mfcc_knn}[args.engine].CALIBRATION_PATH
    values = json.loads(path.read_text())
    if args.engine == "paper":
        current = [[values["offset"], values["slope"]]]
        scales = refit_scales(current, score_sets(embedded, False), is_per_round=False)
        values["offset"], values["slope"] = scales[0].tolist()
    else:
        for name, current in values.items():
            print(f"The {name} scales")
            sets = score_sets(embedded, name == "adapted")
            values[name] = refit_scales(current, sets, is_per_round=True).tolist()
    path.write_text(json.dumps(values) + "\n")


if __name__ == "__main__":
    main()
