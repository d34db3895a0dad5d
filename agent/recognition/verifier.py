"""The verifier shared by calls, commands and evaluation, with its replay and word checks.

A check takes the utterances so far, a candidate speaker and the score, and returns a CheckFailure
or None. `policy.scoring` decides the effect on the call. The word check compares a speaker only
with their own enrolment, so it is accent-independent.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from agent.audio.features import FloatArray
from agent.policy import scoring
from agent.policy.claims import CLAIM_POLICIES, ClaimState
from agent.policy.decision import Decision, NextAction, Outcome, Reason
from agent.policy.scoring import POSSIBLE_TARGET_MARGIN, CheckFailure, Comparison, RoundResult
from agent.recognition.engines.base import Embeddings, l2_normalise
from agent.recognition.enrolment import Voiceprint, score_utterance
from agent.recognition.replay_detection import ReplayDetector
from agent.recognition.synthetic_detection import (
    check_synthetic,
    compute_spoof_score,
    is_suspect_round,
)
from agent.recognition.utterance_set import EmbeddedUtterance, RecordedCaller, UtteranceSet


@dataclass(frozen=True, eq=False)
class Candidate:
    voiceprint: Voiceprint
    replay_detector: ReplayDetector


def check_replay(
    utterances: UtteranceSet, candidate: Candidate, score: float
) -> CheckFailure | None:
    if any(map(candidate.replay_detector.is_replay, utterances.rounds)):
        return CheckFailure(Reason.REPLAY, score, is_final=True)
    return None


REORDER_MARGIN = 0.08  # Similarity gain at which another word order fails the check.
WRONG_WORD_MARGIN = 0.1  # The same, for a single utterance against another word.

_PERMUTATIONS = np.array(list(permutations(range(5))))
_WORD_INDICES = np.arange(5)


def check_words(
    utterances: UtteranceSet, candidate: Candidate, score: float
) -> CheckFailure | None:
    engine, voiceprint, probe = utterances.engine, candidate.voiceprint, utterances.probe
    if (
        order := find_word_permutation(
            engine.compute_phonetic_vectors(probe), voiceprint.phonetic_vectors
        )
    ) is None:
        return None
    reordered_score = engine.score_models(voiceprint.model[None], probe[:, order])[0]
    return CheckFailure(Reason.WRONG_WORD, float(reordered_score), is_final=False)


def find_word_permutation(probe: FloatArray, enrolled: FloatArray) -> NDArray[np.intp] | None:
    """Return None if the words are correct, else the best-matching permutation of `probe`.

    `probe` has the shape (rounds, words, size). The words of a round share a channel, so comparing
    permutations cancels the channel effect.
    """
    similarity = enrolled @ probe.mean(axis=0).T
    totals = similarity[_WORD_INDICES, _PERMUTATIONS].sum(axis=1)
    max_excess = (similarity.max(axis=0) - similarity.diagonal()).max()
    if totals.max() - totals[0] > REORDER_MARGIN or max_excess > WRONG_WORD_MARGIN:
        best: NDArray[np.intp] = _PERMUTATIONS[totals.argmax()]
        return best
    return None


type Check = Callable[[UtteranceSet, Candidate, float], CheckFailure | None]

# Most severe first. The first failure becomes the decision's reason.
CHECKS: tuple[Check, ...] = (check_replay, check_words)


@dataclass(frozen=True, eq=False)
class Verifier:
    """A stateless verifier for one claim."""

    candidates: Sequence[Candidate]
    threshold: float
    synthetic_check: bool
    decoy_seed: int = 0

    def precompute_checks(self, utterances: UtteranceSet, item: EmbeddedUtterance) -> None:
        """Cache check results for `item`, the latest of `utterances`, before the round ends.

        The synthetic-speech detector waits for the round's last two words, since it is faster on
        consecutive inputs. The replay check must not wait: its duration depends on the claim, and
        a batch could exceed the dialogue's fixed reply delay.
        """
        captured = [word.utterance for word in utterances]
        remaining_count = -len(captured) % len(utterances.by_word)
        if self.synthetic_check and remaining_count <= 1:
            compute_spoof_score(captured)
        for candidate in self.candidates:
            candidate.replay_detector.match_utterance(item)

    def verify_rounds(
        self, utterances: UtteranceSet, state: ClaimState = ClaimState.OPEN
    ) -> RoundResult:
        """Return the result of the rounds so far. Possibly synthetic rounds are not scored."""
        spoof_failure = check_synthetic(utterances) if self.synthetic_check else None
        if spoof_failure or not self.synthetic_check:
            return self._score_rounds(utterances, state, spoof_failure)
        trusted = [words for words in utterances.rounds if not is_suspect_round(words)]
        result = self._score_rounds(utterances.select_rounds(trusted), state) if trusted else None
        if result and not is_suspect_round(utterances.rounds[-1]):
            return result
        suspect_count = len(utterances.rounds) - len(trusted)
        return scoring.decide_suspect_round(result, suspect_count, self.threshold)

    def _score_rounds(
        self, utterances: UtteranceSet, state: ClaimState, spoof_failure: CheckFailure | None = None
    ) -> RoundResult:
        count = len(utterances.rounds)
        if reason := CLAIM_POLICIES[state].reject_reason:
            score = self._compute_decoy_score(utterances)
            return scoring.decide_decoy_round(
                score, reason, self.threshold, count, is_final=bool(spoof_failure)
            )
        comparisons = [
            compare_candidate(utterances, candidate, spoof_failure) for candidate in self.candidates
        ]
        return scoring.decide_round(comparisons, self.threshold, count)

    def verify_recording(
        self, caller: RecordedCaller, state: ClaimState = ClaimState.OPEN
    ) -> Decision:
        """Return the decision as in a live call. With no second round, the first decides."""
        if not (utterances := caller.capture_first_rounds(1)):
            return Decision(Outcome.UNSURE, caller.last_error, None, self.threshold)
        result = self.verify_rounds(utterances, state)
        while result.next_action is NextAction.ANOTHER_ROUND and (
            utterances := caller.capture_first_rounds(len(utterances.rounds) + 1)
        ):
            result = self.verify_rounds(utterances, state)
        return result.decision

    def _compute_decoy_score(self, utterances: UtteranceSet) -> float:
        """Return the first round's projection on a random direction seeded by the claim.

        Like an impostor's score, it is standard normal over claims and stable across calls.
        """
        vector = l2_normalise(
            utterances.engine.compute_phonetic_vectors(utterances.probe[0]).ravel()
        )
        return float(np.random.default_rng(self.decoy_seed).standard_normal(len(vector)) @ vector)


def compare_candidate(
    utterances: UtteranceSet, candidate: Candidate, spoof_failure: CheckFailure | None = None
) -> Comparison:
    """`spoof_failure` is the result of the synthetic speech check."""
    voiceprint = candidate.voiceprint
    scores = utterances.engine.score_words(voiceprint.model, utterances.probe)
    if not np.isfinite(score := float(scores.mean())):
        raise ArithmeticError("the engine returned a non-finite score")
    failures = filter(
        None, (spoof_failure, *(check(utterances, candidate, score) for check in CHECKS))
    )
    return Comparison(
        score, tuple(zip(voiceprint.words, scores.tolist(), strict=True)), (*failures,)
    )


def compute_passing_scores(
    score_probe: Callable[[Embeddings], FloatArray], probe: Embeddings
) -> FloatArray:
    """Return, for each model scored, the highest threshold at which `probe` would be accepted."""
    first, both = (score_probe(probe[:count]) for count in (1, scoring.MAX_ROUNDS))
    return scoring.compute_passing_score(first, both, np.maximum, np.minimum)


def select_replay_references(
    utterances: UtteranceSet,
    candidates: Mapping[str, Candidate],
    threshold: float,
    is_attempt_counted: bool,
) -> dict[str, list[EmbeddedUtterance]]:
    """Return a failed call's utterances to store for replay detection, by best candidate.

    Low scores and copies are excluded, so evicting stored references needs many new utterances in
    the target speaker's voice.
    """
    if not candidates or not any(utterances):
        return {}
    scores = {
        name: {
            s: score_utterance(utterances.engine, c.voiceprint, s.word, s.embedding)
            for s in utterances
        }
        for name, c in candidates.items()
    }
    name = max(scores, key=lambda name: fmean(scores[name].values()))
    detector, min_score = candidates[name].replay_detector, threshold - POSSIBLE_TARGET_MARGIN
    if is_attempt_counted and fmean(scores[name].values()) >= min_score:
        selected = [
            item for words in utterances.rounds if not detector.is_replay(words) for item in words
        ]
    else:
        selected = [
            item
            for item in utterances
            if scores[name][item] >= min_score and not detector.is_copy(item)
        ]
    return {name: selected} if selected else {}
