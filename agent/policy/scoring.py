"""Round decisions at a per-call false accept rate, and watchlist match thresholds.

Impostor scores are approximately standard normal, and all margins use that scale.

A watchlist match rejects a call, so at most 0.5% of genuine calls may match, for any list size.
docs/accuracy.md has the measured false match and detection rates.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

from agent.policy.decision import Decision, NextAction, Outcome, Reason

MAX_ROUNDS = 2
MAX_SUSPECT_ROUNDS = 2  # This many rounds of possibly synthetic speech end a call.
SECOND_ROUND_MARGIN = 1.0  # A first round within this margin of the threshold gets a second.
POSSIBLE_TARGET_MARGIN = 1.5  # A score within this margin may still be the target speaker's.
AMBIGUITY_MARGIN = 0.5  # Two scores on a shared phone within this margin are ambiguous.


@dataclass(frozen=True)
class OperatingPoint:
    false_accept_rate: float
    threshold_offset: float = 0.0  # Site-specific, from `pehchan calibrate`.

    def compute_threshold(self, voiceprint_count: int = 1) -> float:
        """Return the threshold, dividing the false accept rate among rounds and voiceprints."""
        return self.threshold_offset - NormalDist().inv_cdf(
            self.false_accept_rate / (MAX_ROUNDS * voiceprint_count)
        )


@dataclass(frozen=True)
class CheckFailure:
    """A failed check on the rounds so far."""

    reason: Reason
    score: float  # The score, or the higher score expected without this failure.
    is_final: bool  # Another round cannot clear it.


@dataclass(frozen=True)
class Comparison:
    """The result of scoring the rounds so far against one speaker."""

    score: float
    word_scores: tuple[tuple[str, float], ...] = ()
    failures: tuple[CheckFailure, ...] = ()  # Most severe first.


@dataclass(frozen=True)
class RoundResult:
    decision: Decision  # Final if no further input arrives.
    best_index: int | None  # Index of the deciding comparison, if any.
    next_action: NextAction | None


def decide_round(
    comparisons: Sequence[Comparison], threshold: float, round_count: int
) -> RoundResult:
    best_index = max(range(len(comparisons)), key=lambda index: comparisons[index].score)
    score, word_scores = comparisons[best_index].score, comparisons[best_index].word_scores
    # A check failure is the reason only near the threshold. Lower scores are plain mismatches.
    failures = [
        f
        for f in comparisons[best_index].failures
        if max(score, f.score) >= threshold - SECOND_ROUND_MARGIN
    ]

    if score >= threshold and not failures:
        matches = [c for c in comparisons if c.score >= min(threshold, score - AMBIGUITY_MARGIN)]
        accepted = Decision(Outcome.ACCEPT, Reason.VOICE_MATCH, score, threshold, word_scores)
        return RoundResult(
            accepted, best_index, NextAction.REQUEST_ID if len(matches) > 1 else None
        )
    reason = failures[0].reason if failures else Reason.VOICE_MISMATCH
    rejected = Decision(Outcome.REJECT, reason, score, threshold, word_scores)
    is_final = any(failure.is_final for failure in failures)
    return RoundResult(
        rejected, best_index, None if is_final else _get_retry_action(score, threshold, round_count)
    )


def decide_decoy_round(
    score: float, reason: Reason, threshold: float, round_count: int, is_final: bool = False
) -> RoundResult:
    """Reject a claim that cannot pass. The decoy `score` triggers a retry as a real one would.

    `is_final` means that a speaker-independent check would have ended a real claim's call.
    """
    rejected = Decision(Outcome.REJECT, reason, None, threshold)
    return RoundResult(
        rejected, None, None if is_final else _get_retry_action(score, threshold, round_count)
    )


def decide_suspect_round(
    previous: RoundResult | None, suspect_count: int, threshold: float
) -> RoundResult:
    """Discard the latest round as possibly synthetic, and request it once more.

    `previous` is the result of the scored rounds. If there is one the call must be rejected, or
    the caller would learn of a near miss without using an attempt.
    """
    retry = NextAction.ANOTHER_ROUND if suspect_count < MAX_SUSPECT_ROUNDS else None
    if previous:
        return RoundResult(
            to_rejection(previous.decision, Reason.SYNTHETIC), previous.best_index, retry
        )
    return RoundResult(Decision(Outcome.UNSURE, Reason.SYNTHETIC, None, threshold), None, retry)


def _get_retry_action(score: float, threshold: float, round_count: int) -> NextAction | None:
    return (
        NextAction.ANOTHER_ROUND
        if round_count < MAX_ROUNDS and score >= threshold - SECOND_ROUND_MARGIN
        else None
    )


def compute_passing_score[Scores](
    first: Scores,
    both: Scores,
    maximum: Callable[[Any, Any], Scores] = max,
    minimum: Callable[[Any, Any], Scores] = min,
) -> Scores:
    """Return the highest threshold at which a call passes, from its one- and two-round scores.

    For arrays, pass element-wise `maximum` and `minimum` functions.
    """
    return maximum(first, minimum(first + SECOND_ROUND_MARGIN, both))  # type: ignore[operator]


def decide_early_exit(reason: Reason, previous: Decision | None, threshold: float) -> Decision:
    """Return the decision for an incomplete call. After a scored round it is a reject."""
    if reason is Reason.SERVICE_ERROR:
        return Decision(Outcome.UNSURE, reason, None, threshold)
    if previous and previous.outcome is not Outcome.UNSURE:
        return to_rejection(previous, Reason.ABANDONED)
    outcome = Outcome.REJECT if reason is Reason.ABANDONED else Outcome.UNSURE
    return Decision(outcome, reason, None, threshold)


def to_rejection(decision: Decision, reason: Reason) -> Decision:
    return replace(decision, outcome=Outcome.REJECT, reason=reason)


WATCHLIST_FALSE_MATCH_RATE = 0.005  # For the whole list, divided among its entries.
# Scores of two rounds on a shared channel have a heavier tail than the score scale assumes, so a
# short list cannot use the whole of WATCHLIST_FALSE_MATCH_RATE.
MAX_RATE_PER_ENTRY = 0.0001
# A compared caller must also score higher against the watchlist entry than against the claimed
# speaker. Few genuine callers do, so their threshold is lower by this much.
COMPARED_CALLER_MARGIN = 0.6


def is_watchlist_match(
    score: float, claim_score: float | None, entry_count: int, threshold_offset: float = 0.0
) -> bool:
    """`score` is the best of `entry_count` entries; `claim_score` is for the claimed speaker."""
    if claim_score is not None and score <= claim_score:
        return False
    margin = 0.0 if claim_score is None else COMPARED_CALLER_MARGIN
    false_match_rate = min(MAX_RATE_PER_ENTRY, WATCHLIST_FALSE_MATCH_RATE / entry_count)
    return score + margin >= threshold_offset - NormalDist().inv_cdf(false_match_rate)
