"""Failure counting and lockout for a claim.

An attempt is reserved before a round is scored, so concurrent calls cannot share one. An accept
releases it and resets the consecutive count. A reject records it as a failure, and then:

    failures                  lock
    5 consecutive             15 minutes
    each further consecutive  twice the previous duration
    10 in 30 days             until staff unlock it
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

MAX_CONSECUTIVE_FAILURES = 5
FIRST_LOCK_S = 15 * 60
MAX_DOUBLINGS = 20
MAX_MONTHLY_FAILURES, MONTH_S = 10, 30 * 86400


class FailureState(StrEnum):
    RESERVED = "reserved"  # By a call in progress.
    IN_STREAK = "running"  # No accept has followed it.
    PAST = "past"


@dataclass(frozen=True)
class Failure:
    at: float
    state: FailureState


@dataclass(frozen=True)
class Lock:
    until: float | None  # None if only staff can unlock.


@dataclass(frozen=True)
class LockoutStatus:
    attempts_left: int
    locked: bool
    locked_until: float | None
    in_a_row: int
    in_a_month: int


def get_lockout_status(failures: Sequence[Failure], lock: Lock | None, now: float) -> LockoutStatus:
    completed = [failure for failure in failures if failure.state is not FailureState.RESERVED]
    consecutive_count = sum(failure.state is FailureState.IN_STREAK for failure in completed)
    monthly_count = sum(failure.at > now - MONTH_S for failure in completed)
    if lock and (lock.until is None or lock.until > now):
        return LockoutStatus(0, True, lock.until, consecutive_count, monthly_count)
    # After a lock expires one attempt is allowed, and its failure locks again.
    allowed_count = min(
        max(MAX_CONSECUTIVE_FAILURES - consecutive_count, 1), MAX_MONTHLY_FAILURES - monthly_count
    )
    reserved_count = len(failures) - len(completed)
    return LockoutStatus(
        max(0, allowed_count - reserved_count), False, None, consecutive_count, monthly_count
    )


def compute_latest_lock(failures: Sequence[Failure]) -> Lock | None:
    """Return the lock that the latest of `failures` triggers, or None."""
    latest_at = max((f.at for f in failures if f.state is not FailureState.RESERVED), default=0)
    return compute_lock(get_lockout_status(failures, None, latest_at), latest_at)


def compute_lock(status: LockoutStatus, now: float) -> Lock | None:
    """Return the lock for `status`, which includes a failure at `now`, or None."""
    if status.in_a_month >= MAX_MONTHLY_FAILURES:
        return Lock(until=None)
    if status.in_a_row >= MAX_CONSECUTIVE_FAILURES:
        doublings = min(status.in_a_row - MAX_CONSECUTIVE_FAILURES, MAX_DOUBLINGS)
        return Lock(now + FIRST_LOCK_S * 2**doublings)
    return None
