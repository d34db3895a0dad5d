"""Policy functions, tested without a database or a model."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.policy import finalisation, lockout, scoring
from agent.policy.claims import (
    CLAIM_POLICIES,
    ClaimFacts,
    ClaimState,
    Speaker,
    State,
    get_claim_state,
)
from agent.policy.decision import Decision, NextAction, Outcome, Reason
from agent.policy.finalisation import (
    AttemptResult,
    CurrentFacts,
    Evidence,
    FinalDecision,
    finalise_decision,
)
from agent.policy.lockout import Failure, FailureState, Lock, LockoutStatus
from agent.policy.roles import Role
from agent.policy.scoring import CheckFailure, Comparison, OperatingPoint, RoundResult

NOW, DAY_S, PHONE, OTHER_PHONE = 1e9, 86400, "+923001234567", "+923119876543"
SPEAKER = Speaker(
    "ref",
    "1234",
    State.ENROLLED,
    False,
    0,
    "revision",
    NOW - 8 * DAY_S,
    "keypad",
    None,
    0,
    (PHONE,),
)
SECOND_SPEAKER = replace(SPEAKER, ref="relative", id="5678")
ERASED = replace(SPEAKER, state=State.OPTED_OUT, revision=None)
WORD_SCORES = (("a", 1.0),)
deterministic = settings(derandomize=True, database=None, max_examples=300, deadline=None)


def build_failures(consecutive=0, past=0, reserved=0, age_s=0):
    counts = {
        FailureState.IN_STREAK: consecutive,
        FailureState.PAST: past,
        FailureState.RESERVED: reserved,
    }
    return [
        Failure(NOW - age_s, state)
        for state, round_count in counts.items()
        for _ in range(round_count)
    ]


@pytest.mark.parametrize(
    ("failures", "lock", "expected"),
    [
        ([], None, LockoutStatus(5, False, None, 0, 0)),
        (build_failures(consecutive=4), None, LockoutStatus(1, False, None, 4, 4)),
        (build_failures(consecutive=2, reserved=2), None, LockoutStatus(1, False, None, 2, 2)),
        (build_failures(consecutive=4, reserved=3), None, LockoutStatus(0, False, None, 4, 4)),
        (build_failures(past=8), None, LockoutStatus(2, False, None, 0, 8)),
        (build_failures(past=8, age_s=30 * DAY_S - 1), None, LockoutStatus(2, False, None, 0, 8)),
        (build_failures(past=8, age_s=30 * DAY_S), None, LockoutStatus(5, False, None, 0, 0)),
        (
            build_failures(consecutive=3, age_s=90 * DAY_S),
            None,
            LockoutStatus(2, False, None, 3, 0),
        ),
        (
            build_failures(consecutive=5, past=1),
            Lock(NOW + 1),
            LockoutStatus(0, True, NOW + 1, 5, 6),
        ),
        (build_failures(consecutive=6), Lock(NOW), LockoutStatus(1, False, None, 6, 6)),
        ([], Lock(None), LockoutStatus(0, True, None, 0, 0)),
    ],
)
def test_lockout_status_counts_remaining_attempts(failures, lock, expected):
    assert lockout.get_lockout_status(failures, lock, NOW) == expected


@pytest.mark.parametrize(
    ("consecutive_count", "monthly_count", "lock"),
    [
        (4, 9, None),
        (5, 5, Lock(NOW + 900)),
        (6, 6, Lock(NOW + 1800)),
        (8, 9, Lock(NOW + 7200)),
        (2000, 1, Lock(NOW + 900 * 2**20)),
        (1, 10, Lock(None)),
        (11, 11, Lock(None)),
    ],
)
def test_lock_duration_follows_failure_counts(consecutive_count, monthly_count, lock):
    assert (
        lockout.compute_lock(LockoutStatus(0, False, None, consecutive_count, monthly_count), NOW)
        == lock
    )


def test_lock_starts_at_latest_completed_failure():
    earlier = build_failures(consecutive=4, age_s=500) + build_failures(consecutive=1, age_s=100)
    assert lockout.compute_latest_lock(earlier + build_failures(reserved=1)) == Lock(NOW + 800)
    assert lockout.compute_latest_lock([]) is None


OPEN_CLAIM = ClaimFacts(SPEAKER, LockoutStatus(1, False, None, 0, 0), True, True, False)
# In order of precedence: (overrides, reject reason, effects of a reject).
CLAIM_CASES = [
    ({"is_source_limited": True}, "source_limited", ""),
    ({"speaker": None}, "unknown_id", "source"),
    ({"speaker": replace(ERASED, state=State.INVITED)}, "unknown_id", "source"),
    ({"speaker": ERASED}, "opted_out", "source"),
    ({"speaker": replace(ERASED, state=State.EXPIRED)}, "expired", "source"),
    ({"speaker": replace(SPEAKER, suspended_at=NOW)}, "suspended", "source audio"),
    ({"is_registered_phone": False}, "unregistered_phone", "source audio"),
    (
        {"speaker": replace(SPEAKER, phones_changed_at=NOW), "cooling_off_since": NOW - 1},
        "cooling_off",
        "source audio",
    ),
    ({"has_same_words": False}, "wrong_word", "source audio"),
    ({"lockout_status": LockoutStatus(0, True, None, 5, 5)}, "locked", "source audio"),
    ({"lockout_status": LockoutStatus(0, False, None, 0, 0)}, "locked", "source audio"),
    ({}, None, "attempt source audio"),
]
ACCEPT = Decision(Outcome.ACCEPT, Reason.VOICE_MATCH, 5, 3, WORD_SCORES)
REJECT = Decision(Outcome.REJECT, Reason.VOICE_MISMATCH, 1, 3, WORD_SCORES)
ERROR = Decision(Outcome.UNSURE, Reason.SERVICE_ERROR, None, 3)
EVIDENCE = Evidence(ACCEPT, 3, ClaimState.OPEN, (SPEAKER,), SPEAKER, PHONE, False, 1, 5)
CURRENT = CurrentFacts(NOW, {"ref": SPEAKER}, False, False, False)


@pytest.mark.parametrize("index", range(len(CLAIM_CASES)))
def test_claim_state_precedence_and_policy(index):
    overrides, reason, effects = CLAIM_CASES[index]
    combined = {
        name: value for changes, *_ in CLAIM_CASES[index:][::-1] for name, value in changes.items()
    }
    state = get_claim_state(replace(OPEN_CLAIM, **overrides))
    assert (
        get_claim_state(replace(OPEN_CLAIM, **combined)),
        CLAIM_POLICIES[state].reject_reason,
    ) == (state, reason)
    assert finalise_decision(
        replace(EVIDENCE, decision=REJECT, state=state), CURRENT
    ) == FinalDecision(
        REJECT,
        AttemptResult.FAIL if "attempt" in effects else AttemptResult.RELEASE,
        should_count_source="source" in effects,
        should_save_audio="audio" in effects,
        factors=("phone",),
    )


def test_cases_cover_every_claim_state():
    assert {get_claim_state(replace(OPEN_CLAIM, **overrides)) for overrides, *_ in CLAIM_CASES} == {
        *ClaimState
    }


def test_false_accept_rate_is_divided_among_rounds_and_voiceprints():
    assert OperatingPoint(0.001).compute_threshold() == pytest.approx(3.2905, abs=1e-3)
    assert OperatingPoint(0.001).compute_threshold(5) == OperatingPoint(0.0002).compute_threshold()
    assert OperatingPoint(0.001, threshold_offset=0.5).compute_threshold() == pytest.approx(
        3.7905, abs=1e-3
    )


def build_replay_failure(score):
    return CheckFailure(Reason.REPLAY, score, is_final=True)


def build_word_failure(score):
    return CheckFailure(Reason.WRONG_WORD, score, is_final=False)


@pytest.mark.parametrize(
    ("score", "failures", "round_count", "reason", "next_action"),
    [
        (3, [], 1, "voice_match", None),
        (3, [], 2, "voice_match", None),
        (2.99, [], 1, "voice_mismatch", NextAction.ANOTHER_ROUND),
        (2, [], 1, "voice_mismatch", NextAction.ANOTHER_ROUND),
        (1.99, [], 1, "voice_mismatch", None),
        (2.99, [], 2, "voice_mismatch", None),
        (9, [build_replay_failure(9)], 1, "replay", None),
        (2, [build_replay_failure(2)], 1, "replay", None),
        (1.99, [build_replay_failure(1.99)], 1, "voice_mismatch", None),
        (9, [build_word_failure(0)], 1, "wrong_word", NextAction.ANOTHER_ROUND),
        (9, [build_word_failure(9)], 2, "wrong_word", None),
        (0, [build_word_failure(2)], 1, "wrong_word", None),
        (9, [build_replay_failure(9), build_word_failure(9)], 1, "replay", None),
    ],
)
def test_round_decision_for_one_voiceprint(score, failures, round_count, reason, next_action):
    outcome = Outcome.ACCEPT if reason == "voice_match" else Outcome.REJECT
    assert scoring.decide_round(
        [Comparison(score, WORD_SCORES, tuple(failures))], 3, round_count
    ) == RoundResult(Decision(outcome, reason, score, 3, WORD_SCORES), 0, next_action)


@pytest.mark.parametrize(
    ("scores", "best_index", "next_action"),
    [
        ([1, 6], 1, None),
        ([6, 3], 0, NextAction.REQUEST_ID),
        ([6, 2.99], 0, None),
        ([2.75, 0, 3.25], 2, NextAction.REQUEST_ID),
        ([2.74, 3.25], 1, None),
        ([2.5, 2.6], 1, NextAction.ANOTHER_ROUND),
    ],
)
def test_ambiguous_match_requests_id(scores, best_index, next_action):
    result = scoring.decide_round([Comparison(score) for score in scores], 3, 1)
    assert (result.best_index, result.next_action) == (best_index, next_action)


SCORES = st.integers(-40, 80).map(lambda eighths: eighths / 8)


@deterministic
@given(SCORES, st.integers(1, 2))
def test_decoy_rejects_and_retries_like_mismatch(score, round_count):
    decoy = scoring.decide_decoy_round(score, Reason.LOCKED, 3, round_count)
    real = scoring.decide_round([Comparison(min(score, 2.9))], 3, round_count)
    assert decoy == RoundResult(
        Decision(Outcome.REJECT, Reason.LOCKED, None, 3), None, real.next_action
    )


@deterministic
@given(SCORES, SCORES, SCORES)
def test_passing_score_is_highest_accepting_threshold(first, both, threshold):
    result = scoring.decide_round([Comparison(first)], threshold, 1)
    if result.next_action:
        result = scoring.decide_round([Comparison(both)], threshold, 2)
    is_accepted = result.decision.outcome is Outcome.ACCEPT
    assert is_accepted == (scoring.compute_passing_score(first, both) >= threshold)


@pytest.mark.parametrize(
    ("reason", "previous", "expected"),
    [
        (Reason.NO_SPEECH, None, Decision(Outcome.UNSURE, Reason.NO_SPEECH, None, 3)),
        (Reason.ABANDONED, None, Decision(Outcome.REJECT, Reason.ABANDONED, None, 3)),
        (Reason.NO_SPEECH, REJECT, replace(REJECT, reason=Reason.ABANDONED)),
        (Reason.NO_ID, ACCEPT, replace(ACCEPT, outcome=Outcome.REJECT, reason=Reason.ABANDONED)),
        (Reason.SERVICE_ERROR, REJECT, ERROR),
    ],
)
def test_early_exit_decision(reason, previous, expected):
    assert scoring.decide_early_exit(reason, previous, 3) == expected


def test_valid_accept_is_finalised():
    assert finalise_decision(EVIDENCE, CURRENT) == FinalDecision(
        ACCEPT,
        AttemptResult.SUCCEED,
        SPEAKER,
        should_adapt=True,
        should_save_audio=True,
        factors=("voice", "phone"),
    )
    speakers = {"ref": replace(SPEAKER, any_phone=True)}
    result = finalise_decision(
        replace(EVIDENCE, phone_number=OTHER_PHONE), replace(CURRENT, speakers=speakers)
    )
    assert (result.target, result.factors) == (speakers["ref"], ("voice",))
    assert finalise_decision(EVIDENCE, replace(CURRENT, is_best_locked=True)).decision == ACCEPT


@pytest.mark.parametrize(
    ("evidence", "current", "reason"),
    [
        ({}, {"speakers": {}}, "unknown_id"),
        ({}, {"speakers": {"ref": ERASED}}, "opted_out"),
        ({}, {"speakers": {"ref": replace(SPEAKER, phones=(OTHER_PHONE,))}}, "unregistered_phone"),
        ({"claimed": (SPEAKER, SECOND_SPEAKER)}, {"is_best_locked": True}, "locked"),
        ({}, {"is_concurrent_replay": True}, "replay"),
    ],
)
def test_accept_is_rejected_after_concurrent_change(evidence, current, reason):
    result = finalise_decision(replace(EVIDENCE, **evidence), replace(CURRENT, **current))
    assert result.decision == replace(ACCEPT, outcome=Outcome.REJECT, reason=reason)
    assert (result.attempt, result.target, result.should_adapt) == (AttemptResult.FAIL, None, False)


@pytest.mark.parametrize(
    ("evidence", "current"),
    [
        ({}, {"speakers": {"ref": replace(SPEAKER, enrolled_at=NOW)}}),
        ({"best": None}, {}),
        ({"state": ClaimState.LOCKED}, {}),
        ({"state": None}, {}),
        ({"decision": ERROR}, {}),
    ],
)
def test_internal_error_releases_attempt_without_accept(evidence, current):
    result = finalise_decision(replace(EVIDENCE, **evidence), replace(CURRENT, **current))
    assert result == FinalDecision(ERROR, AttemptResult.RELEASE)


def test_unscored_call_releases_attempt_and_saves_no_audio():
    result = finalise_decision(replace(EVIDENCE, decision=REJECT, state=None), CURRENT)
    assert result == FinalDecision(REJECT, AttemptResult.RELEASE, factors=("phone",))


@pytest.mark.parametrize(
    ("evidence", "current", "is_saved"),
    [
        ({}, {"speakers": {"ref": ERASED}}, False),
        ({"claimed": (SPEAKER, SECOND_SPEAKER)}, {}, False),
        ({"is_by_phone": True}, {"has_erased_speaker": True}, False),
        ({"is_by_phone": True}, {}, True),
        ({}, {"has_erased_speaker": True}, True),
    ],
)
def test_audio_of_possibly_erased_speaker_is_not_saved(evidence, current, is_saved):
    result = finalise_decision(
        replace(EVIDENCE, decision=REJECT, **evidence), replace(CURRENT, **current)
    )
    assert result.should_save_audio is is_saved


@pytest.mark.parametrize(
    ("evidence", "speaker", "should_adapt"),
    [
        ({"round_count": 2}, {}, False),
        ({"enrolment_score": None}, {}, False),
        ({"enrolment_score": 3.79}, {}, False),
        ({"enrolment_score": 3.8}, {}, True),
        ({}, {"enrolled_at": NOW - 7 * DAY_S + 1}, False),
        ({}, {"enrolled_at": NOW - 7 * DAY_S}, True),
        ({}, {"refreshed_at": NOW - DAY_S}, False),
    ],
)
def test_adaptation_requires_margin_and_interval(evidence, speaker, should_adapt):
    target = replace(SPEAKER, **speaker)
    result = finalise_decision(
        replace(EVIDENCE, best=target, **evidence), replace(CURRENT, speakers={"ref": target})
    )
    assert (result.decision, result.should_adapt) == (ACCEPT, should_adapt)


@pytest.mark.parametrize(
    ("score", "failures", "reason"),
    [
        (1.5, (), None),
        (1.49, (), "voice_mismatch"),
        (2, (build_replay_failure(2), build_word_failure(2)), "replay"),
    ],
)
def test_confirmation_requires_score_and_no_check_failure(score, failures, reason):
    assert finalisation.check_confirmable(Comparison(score, WORD_SCORES, failures), 3) == reason


def test_each_role_includes_lower_roles():
    roles = [role for role in Role if role not in (Role.VERIFY, Role.AUDIT)]
    assert [[role.covers(required) for required in roles] for role in roles] == [
        [True, False, False, False, False],
        [True, True, False, False, False],
        [True, True, True, False, False],
        [True, True, True, True, False],
        [True, True, True, True, True],
    ]
