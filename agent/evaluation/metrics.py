"""Error rates in per cent, with 95% confidence intervals.

Intervals are bootstrapped over speakers, which gives zero width when there are no errors. They are
therefore widened to the exact binomial interval, and to the zero-error bound for the number of
speakers or speaker pairs.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from agent.evaluation.trials import Scores
from agent.policy.decision import Outcome

RESAMPLE_COUNT = 500
LABELS = {
    "speakers": "Speakers",
    "calls": "Calls",
    "impostor_trials": "Impostor trials",
    "eer": "Equal error rate, five words",
    "impostors_accepted": "Impostors accepted",
    "owners_not_accepted": "Target speakers not accepted",
    "failures_to_acquire": "Calls with a word not acquired",
    "identified": "Caller is the best match",
}
Float64Array = NDArray[np.float64]


@dataclass(frozen=True)
class Rate:
    value: float
    low: float  # of the 95% interval
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f}% ({self.low:.2f} to {self.high:.2f})"


@dataclass(frozen=True)
class Rates:
    speakers: int
    calls: int
    impostor_trials: int
    eer: Rate
    impostors_accepted: Rate
    owners_not_accepted: Rate
    failures_to_acquire: Rate
    identified: Rate

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a flat dict: `eer`, `eer_interval`, and so on."""
        values = dict(vars(self))
        for name, rate in vars(self).items():
            if isinstance(rate, Rate):
                values |= {name: rate.value, f"{name}_interval": [rate.low, rate.high]}
        return values


def compute_det_curve(
    ranks: NDArray[np.intp], genuine: NDArray[np.bool_], weights: Float64Array
) -> Float64Array:
    """Return false reject and false accept rates at each distinct score, given trial `ranks`."""
    size = ranks.max() + 2
    cumulative = [np.bincount(ranks[k] + 1, weights[k], size).cumsum() for k in (genuine, ~genuine)]
    return np.array([cumulative[0] / cumulative[0][-1], 1 - cumulative[1] / cumulative[1][-1]])


def compute_eer(curve: Float64Array) -> float:
    """Return the mean of the two rates of a DET `curve` at the point where they are closest."""
    return float(curve[:, np.abs(curve[0] - curve[1]).argmin()].mean())


def compute_rates(scores: Scores) -> Rates | None:
    """Return the error rates, or None if there are no target trials or no impostor trials."""
    score, genuine = scores.first_round, scores.genuine
    if genuine.all() or not genuine.any():
        return None
    names = sorted({*scores.speakers, *(speaker for speaker, _ in scores.calls)})
    callers = np.searchsorted(names, [speaker for speaker, _ in scores.calls])
    claimed = np.searchsorted(names, scores.speakers)
    accepted = scores.outcomes == Outcome.ACCEPT.value
    ranks = np.unique(score, return_inverse=True)[1].reshape(score.shape)
    target_score, competitor = (
        np.where(mask, score, -np.inf).max(axis=1) for mask in (genuine, ~genuine)
    )
    enrolled = genuine.any(axis=1)

    def estimate_rates(draws: Float64Array) -> list[float]:
        """Return the five rates, weighting each caller and claim by its count in `draws`."""
        calls = draws[callers]
        weights = calls[:, None] * np.where(genuine, 1, draws[claimed])
        if not (weights[genuine].any() and weights[~genuine].any()):
            return [np.nan] * 5
        return [
            compute_eer(compute_det_curve(ranks, genuine, weights)),
            np.average(accepted[~genuine], weights=weights[~genuine]),
            np.average(~accepted[genuine], weights=weights[genuine]),
            np.average(scores.not_acquired, weights=calls),
            np.average((target_score > competitor)[enrolled], weights=calls[enrolled]),
        ]

    rng, count = np.random.default_rng(0), len(names)
    draws = rng.multinomial(count, np.full(count, 1 / count), RESAMPLE_COUNT).astype(float)
    low, high = np.nanpercentile([estimate_rates(draw) for draw in draws], [2.5, 97.5], axis=0)
    target_count, impostor_count = int(genuine.sum()), int((~genuine).sum())
    pairs = {frozenset((a, b)) for a in {*callers} for b in claimed if a != b}
    target_speakers = len({*callers[enrolled]})
    samples = [  # For each rate: the trial count and the count of independent sources.
        min((target_count, target_speakers), (impostor_count, len(pairs))),
        (impostor_count, len(pairs)),
        (target_count, target_speakers),
        (len(callers), len({*callers})),
        (target_count, target_speakers),
    ]
    estimates = zip(estimate_rates(np.ones(count)), low, high, samples, strict=True)
    intervals = [
        _build_rate(value, lower, upper, *sample) for value, lower, upper, sample in estimates
    ]
    return Rates(len(claimed), len(callers), impostor_count, *intervals)


def _build_rate(value: float, low: float, high: float, trial_count: int, source_count: int) -> Rate:
    error_count = value * trial_count
    exact_low = betaincinv(error_count, trial_count - error_count + 1, 0.025) if value > 0 else 0
    exact_high = betaincinv(error_count + 1, trial_count - error_count, 0.975) if value < 1 else 1
    zero_error_bound = 1 - 0.025 ** (1 / source_count)
    bounds = min(low, exact_low, 1 - zero_error_bound), max(high, exact_high, zero_error_bound)
    return Rate(*(round(100 * float(ratio), 4) for ratio in (value, *bounds)))
