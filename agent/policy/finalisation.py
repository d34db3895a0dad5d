"""The final decision of a verification: failure accounting, audio retention and adaptation.

State can change during a call, so it is read again in the transaction that stores the decision.

A model is adapted after a high-confidence accept, or when staff confirm a rejected call. The call
is scored against the enrolment alone, so repeated adaptation cannot drift to another speaker.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from agent.policy.claims import CLAIM_POLICIES, ClaimState, Speaker, get_speaker_state
from agent.policy.decision import Decision, Outcome, Reason
from agent.policy.pilot import mask_decision
from agent.policy.scoring import POSSIBLE_TARGET_MARGIN, Comparison, to_rejection

ADAPT_INTERVAL_S = 7 * 86400
ADAPT_MARGIN = 0.8


def can_adapt(speaker: Speaker, enrolment_score: float, threshold: float, now: float) -> bool:
    """Return whether the score exceeds ADAPT_MARGIN and ADAPT_INTERVAL_S has elapsed."""
    last_changed_at = speaker.refreshed_at or speaker.enrolled_at or now
    return now - last_changed_at >= ADAPT_INTERVAL_S and enrolment_score >= threshold + ADAPT_MARGIN


def check_confirmable(comparison: Comparison, threshold: float) -> Reason | None:
    """Return the reason a rejected call must not adapt the model even if confirmed, or None."""
    if comparison.score < threshold - POSSIBLE_TARGET_MARGIN:
        return Reason.VOICE_MISMATCH
    return next((failure.reason for failure in comparison.failures), None)


@dataclass(frozen=True)
class Evidence:
    """The data collected during the call."""

    decision: Decision
    threshold: float
    state: ClaimState | None  # None if no round was finished
    claimed: tuple[Speaker, ...]  # Snapshot from the time of the claim.
    best: Speaker | None  # The best-scoring claimed speaker.
    phone_number: str | None  # The caller ID, if asserted by a trusted trunk.
    is_by_phone: bool  # No ID was entered.
    round_count: int
    enrolment_score: float | None  # against the best speaker's enrolment alone
    is_scored: bool = True  # False if every round was discarded as possibly synthetic
    is_callback: bool = False  # We dialled `phone_number`.


@dataclass(frozen=True)
class CurrentFacts:
    """The state at the time the decision is stored."""

    now: float
    speakers: Mapping[str, Speaker]  # By ref: the claimed speakers that still exist.
    is_best_locked: bool
    is_concurrent_replay: bool  # The utterances match a call accepted during this one.
    has_erased_speaker: bool  # A voiceprint on the caller's phone number has been erased.
    cooling_off_since: float = math.inf


class AttemptResult(Enum):
    RELEASE = auto()
    SUCCEED = auto()
    FAIL = auto()


@dataclass(frozen=True)
class FinalDecision:
    decision: Decision
    attempt: AttemptResult
    target: Speaker | None = None  # The accepted speaker.
    should_adapt: bool = False
    should_count_source: bool = False
    should_save_audio: bool = False
    factors: tuple[str, ...] = ()


def finalise_decision(evidence: Evidence, current: CurrentFacts) -> FinalDecision:
    decision = _revalidate_accept(evidence, current)
    if decision.reason is Reason.SERVICE_ERROR:
        return FinalDecision(decision, AttemptResult.RELEASE)
    enrolled = [speaker for speaker in current.speakers.values() if speaker.revision]
    phone_factors = ("phone", "callback") if evidence.is_callback else ("phone",)
    factors = phone_factors if any(evidence.phone_number in s.phones for s in enrolled) else ()

    if decision.outcome is Outcome.ACCEPT and evidence.best:
        target = current.speakers[evidence.best.ref]
        should_adapt = _should_adapt(target, evidence, current.now)
        return FinalDecision(
            decision,
            AttemptResult.SUCCEED,
            target,
            should_adapt,
            should_save_audio=True,
            factors=("voice", *factors),
        )
    if evidence.state is None:  # Nothing was scored, so nothing was disclosed to the caller.
        return FinalDecision(decision, AttemptResult.RELEASE, factors=factors)

    policy = CLAIM_POLICIES[evidence.state]
    is_possibly_erased = evidence.is_by_phone and current.has_erased_speaker
    return FinalDecision(
        decision,
        AttemptResult.FAIL
        if policy.should_count_attempt and evidence.is_scored
        else AttemptResult.RELEASE,
        should_count_source=policy.should_count_source,
        should_save_audio=_can_save_audio(evidence, current) and not is_possibly_erased,
        factors=factors,
    )


def finalise_pilot_decision(evidence: Evidence, current: CurrentFacts) -> FinalDecision:
    """Mask the decision. Non-accepts count against the source, so that none can fill the disk."""
    assert evidence.state
    return FinalDecision(
        mask_decision(evidence.decision),
        AttemptResult.RELEASE,
        should_count_source=CLAIM_POLICIES[evidence.state].should_count_source
        and evidence.decision.outcome is not Outcome.ACCEPT,
        should_save_audio=_can_save_audio(evidence, current),
    )


def _can_save_audio(evidence: Evidence, current: CurrentFacts) -> bool:
    """Return False if the claim's policy forbids it, or a claimed voiceprint has been erased."""
    assert evidence.state
    enrolled_count = sum(bool(speaker.revision) for speaker in current.speakers.values())
    is_erased = enrolled_count < len(evidence.claimed)
    return CLAIM_POLICIES[evidence.state].should_save_audio and not is_erased


def _revalidate_accept(evidence: Evidence, current: CurrentFacts) -> Decision:
    """Return the decision, overriding an accept that a change during the call invalidated."""
    decision, claimed = evidence.decision, evidence.best
    if decision.outcome is not Outcome.ACCEPT:
        return decision
    internal_error = Decision(Outcome.UNSURE, Reason.SERVICE_ERROR, None, evidence.threshold)
    if claimed is None or evidence.state is not ClaimState.OPEN:
        return internal_error
    speaker = current.speakers.get(claimed.ref)
    is_registered_phone = speaker is not None and speaker.can_call_from(
        evidence.phone_number, evidence.is_callback
    )
    state = get_speaker_state(speaker, is_registered_phone, current.cooling_off_since)
    if reject_reason := CLAIM_POLICIES[state].reject_reason:
        return to_rejection(decision, reject_reason)
    if speaker and speaker.enrolled_at != claimed.enrolled_at:
        return internal_error  # The compared voiceprint has been replaced.
    # A shared phone's attempt was reserved against the number, so this lock is not yet checked.
    if len(evidence.claimed) > 1 and current.is_best_locked:
        return to_rejection(decision, Reason.LOCKED)
    if current.is_concurrent_replay:
        return to_rejection(decision, Reason.REPLAY)
    return decision


def _should_adapt(target: Speaker, evidence: Evidence, now: float) -> bool:
    if evidence.round_count > 1 or evidence.enrolment_score is None:
        return False
    return can_adapt(target, evidence.enrolment_score, evidence.threshold, now)
