"""Pilot (shadow) mode: decisions are stored but not acted on until the go-live criteria hold."""

from dataclasses import replace

from agent.policy.decision import Decision, Outcome, Reason

MIN_SPEAKERS, MIN_RETURNING_SPEAKERS, MIN_GAP_DAYS = 100, 50, 7
MAX_FRR_PERCENT = 10  # False reject rate.
MAX_FAR_MULTIPLE = 2  # The false accept rate's upper bound, as a multiple of the configured rate.


def mask_decision(decision: Decision) -> Decision:
    """Return `decision` as unsure, so that no log, verdict or transfer reports an accept."""
    return replace(decision, outcome=Outcome.UNSURE, reason=Reason.PILOT)


def list_unmet_criteria(
    speaker_count: int, returning_count: int, far_bound: float, frr_bound: float, target_far: float
) -> list[str]:
    """Return a message per unmet go-live criterion. The upper bounds are in per cent."""
    limit = 100 * MAX_FAR_MULTIPLE * target_far
    criteria = {
        (
            f"{speaker_count} speakers have labelled calls, and {MIN_SPEAKERS} are needed"
        ): speaker_count >= MIN_SPEAKERS,
        f"{returning_count} called {MIN_GAP_DAYS} days or more after enrolling, "
        f"and {MIN_RETURNING_SPEAKERS} are needed": returning_count >= MIN_RETURNING_SPEAKERS,
        f"up to {far_bound:.2f}% of impostors may pass, and the limit is {limit:g}%": far_bound
        <= limit,
        f"up to {frr_bound:.1f}% of target speakers may be rejected, "
        f"and the limit is {MAX_FRR_PERCENT}%": frr_bound <= MAX_FRR_PERCENT,
    }
    return [message for message, is_met in criteria.items() if not is_met]
