"""Verification of a claim, from a call or recordings. The rules are in `agent.policy`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from agent.audio.features import FloatArray
from agent.audio.utterance import Utterance
from agent.errors import InputError
from agent.formatting import format_iso
from agent.policy import scoring
from agent.policy.claims import (
    ClaimFacts,
    ClaimState,
    Speaker,
    compute_cooling_off_start,
    get_claim_state,
)
from agent.policy.decision import INTERNAL_ERROR, Decision, NextAction, Outcome, Reason
from agent.policy.finalisation import (
    AttemptResult,
    CurrentFacts,
    Evidence,
    FinalDecision,
    finalise_decision,
    finalise_pilot_decision,
)
from agent.policy.scoring import MAX_ROUNDS, RoundResult
from agent.recognition.synthetic_detection import has_suspect_round
from agent.recognition.utterance_set import RecordedCaller, UtteranceSet
from agent.recognition.verifier import Verifier
from agent.records import CallDetails
from agent.service import utterance_storage, webhooks
from agent.service.call_records import SessionResult
from agent.service.claims import CallSource, Claim, claim_by_id
from agent.service.model_repository import ModelRepository
from agent.service.takeover_warning import TakeoverDetector
from agent.service.utterance_storage import encode_audio
from agent.service.watchlist import WatchlistMatch, screen_utterances, suspend_listed_voiceprint
from agent.store import attempts, audit, call_audio, enrolments, speakers
from agent.store.database import Connection, acquire_locks


class _LoadedClaim:
    """A claim with its speakers' models loaded."""

    def __init__(
        self,
        repository: ModelRepository,
        claim: Claim,
        words: tuple[str, ...],
        should_use_cache: bool = True,
    ) -> None:
        self._repository, self._store, self._claim = repository, repository.store, claim
        # Load even if the claim cannot pass: the audio may be genuine and replayed later.
        loaded = repository.load_candidates(
            [s for s in claim.speakers if s.revision], should_use_cache
        )
        self.enrolled_words = [candidate.voiceprint.words for candidate in loaded.values()]
        self.candidates = {s: c for s, c in loaded.items() if c.voiceprint.words == words}
        self.operating_point = repository.get_operating_point()
        self.verifier = Verifier(
            [*self.candidates.values()],
            self.operating_point.compute_threshold(max(1, len(claim.speakers))),
            self._store.settings.synthetic_check,
            decoy_seed=int(self._store.compute_digest("decoy", claim.subject), 16),
        )

    def get_state(self, connection: Connection, source: CallSource | None) -> ClaimState:
        """`source` is None for recordings, which skips the phone checks."""
        since = compute_cooling_off_start(
            self._store.clock(), self._store.settings.cooling_off_hours
        )
        # A shared phone stays open while any of its speakers can be accepted.
        speaker = min(
            self._claim.speakers,
            key=lambda s: (s.is_suspended, s.has_changed_since(since)),
            default=None,
        )
        facts = ClaimFacts(
            speaker,
            attempts.get_lockout_status(connection, self._claim.subject, self._store.clock()),
            is_registered_phone=source is None
            or bool(speaker and speaker.can_call_from(source.phone_number, source.is_callback)),
            has_same_words=bool(self.candidates),
            is_source_limited=source is not None and source.is_limited(self._store, connection),
            cooling_off_since=since,
        )
        return get_claim_state(facts)

    def screen_decision(
        self, utterances: UtteranceSet, decision: Decision, speaker: Speaker | None
    ) -> tuple[Decision, WatchlistMatch | None]:
        """Return `decision` about `speaker`, as a rejection if `speech` matches the watchlist."""
        if decision.reason is Reason.SERVICE_ERROR:
            return decision, None
        point = self.operating_point
        match = screen_utterances(self._repository, utterances, point, speaker, decision.score)
        return scoring.to_rejection(decision, Reason.WATCHLIST) if match else decision, match


def verify_recordings(
    repository: ModelRepository,
    actor: str,
    speaker_id: str,
    recordings: Mapping[str, Sequence[FloatArray]],
) -> Decision:
    """Decide as for a call, without counting an attempt or adapting the model."""
    store = repository.store
    claim = claim_by_id(store, speaker_id)
    audit.record_access(store, actor, "verify", claim.subject)
    # For one speaker, rebuilding the model is faster than importing the Redis client.
    loaded = _LoadedClaim(repository, claim, tuple(sorted(recordings)), should_use_cache=False)
    with store.read() as connection:
        state = loaded.get_state(connection, None)
    if state is ClaimState.WORDS_CHANGED:
        enrolled, provided = ", ".join(loaded.enrolled_words[0]), ", ".join(recordings)
        raise InputError(
            f"{speaker_id} enrolled the words {enrolled}, but the files hold {provided}"
        )
    caller = RecordedCaller(repository.get_adapted_engine(recordings), recordings)
    decision = loaded.verifier.verify_recording(caller, state)
    compared = None if decision.score is None else claim.speakers[0]
    return loaded.screen_decision(caller.utterances, decision, compared)[0]


@dataclass(frozen=True)
class VerificationSnapshot:
    """A verification between two rounds. If `state` is OPEN, its attempt is reserved."""

    state: ClaimState
    utterances: Sequence[tuple[str, Utterance]]


class Verification:
    """A live call's verification. Each decision that it returns is passed to `apply_decision`."""

    def __init__(
        self, repository: ModelRepository, claim: Claim, source: CallSource, call_id: str
    ) -> None:
        self._repository, self._store = repository, repository.store
        self._claim, self._source, self._call_id = claim, source, call_id
        words = self._store.settings.words
        self._loaded = _LoadedClaim(repository, claim, words)
        self._threshold = self._loaded.verifier.threshold
        self._takeover_detector = TakeoverDetector(repository, self._loaded.candidates)
        self._adapted = repository.site_adaptation.get_engine(words)
        self._utterances = UtteranceSet(self._adapted.engine, words)
        self._state: ClaimState | None = None  # Set when the first round ends.
        self._round_result: RoundResult | None = None  # For the latest round.
        self._match: WatchlistMatch | None = None

    def add_utterance(self, word: str, utterance: Utterance) -> None:
        self._loaded.verifier.precompute_checks(
            self._utterances, self._utterances.add_utterance(word, utterance)
        )

    def discard_utterance(self, word: str) -> None:
        self._utterances.by_word[word].pop()

    def score_rounds(self) -> Decision | NextAction:
        """Score the rounds so far. The attempt is reserved before the first is scored."""
        if self._state is None:
            self._state = self._reserve_attempt()
        self._round_result = self._loaded.verifier.verify_rounds(self._utterances, self._state)
        return self._round_result.next_action or self._round_result.decision

    def create_snapshot(self) -> VerificationSnapshot:
        assert self._state
        return VerificationSnapshot(self._state, [(i.word, i.utterance) for i in self._utterances])

    def restore_snapshot(self, snapshot: VerificationSnapshot) -> None:
        """Rescore the rounds of `snapshot`, without reserving another attempt."""
        self._state = snapshot.state
        for word, utterance in snapshot.utterances:
            self.add_utterance(word, utterance)
        self.score_rounds()

    def select_speaker(self, speaker_id: str) -> Decision:
        """Rescore against `speaker_id` alone, as entered by the caller on a shared phone."""
        assert self._round_result
        for index, (speaker, candidate) in enumerate(self._loaded.candidates.items()):
            if speaker.id == speaker_id:
                result = replace(self._loaded.verifier, candidates=[candidate]).verify_rounds(
                    self._utterances
                )
                self._round_result = replace(result, best_index=index)
                return result.decision
        return scoring.to_rejection(self._round_result.decision, Reason.VOICE_MISMATCH)

    def abort_call(self, reason: Reason) -> Decision:
        decision = self._round_result.decision if self._round_result else None
        return scoring.decide_early_exit(reason, decision, self._threshold)

    def screen_call(self, decision: Decision) -> tuple[Decision, CallDetails]:
        """Apply the watchlist to `decision`, and return it with the call's details."""
        details = self._build_details()
        decision, self._match = self._loaded.screen_decision(
            self._utterances, decision, self._best_speaker
        )
        if self._match:
            details = details.add_match(self._match.call_id, self._match.score)
        if decision.outcome is Outcome.REJECT and self._state is not ClaimState.SOURCE_LIMITED:
            matches = self._takeover_detector.find_matches(
                self._utterances, self._source.phone_number, self._threshold
            )
            details = replace(details, possible_takeover=matches or None)
        # An accept is based on other rounds than a suspect one, so it is not flagged.
        is_exempt = decision.outcome is Outcome.ACCEPT or decision.reason is Reason.SERVICE_ERROR
        if self._store.settings.synthetic_check and not is_exempt:
            details = replace(details, maybe_synthetic=has_suspect_round(self._utterances) or None)
        return decision, details

    def apply_decision(
        self, connection: Connection, decision: Decision, details: CallDetails
    ) -> SessionResult:
        """Apply the side effects of `decision` in the transaction that stores it."""
        evidence, facts = self._lock_and_load(connection, decision)
        final = finalise_decision(evidence, facts)

        self._update_attempts(connection, final, facts.now)
        self._save_utterances(connection, final, facts)
        self._suspend_if_listed(connection, facts.speakers)
        if details.possible_takeover:
            audit.record_action(
                self._store,
                connection,
                "system",
                "possible_takeover",
                [*facts.speakers],
                self._call_id,
            )
        details = replace(details, factors=final.factors, refreshed=final.should_adapt or None)
        details = self._add_change_times(details, facts.speakers)
        has_voiceprint = any(speaker.revision for speaker in facts.speakers.values())
        if has_voiceprint and final.decision.reason is not Reason.SERVICE_ERROR:
            lockout = attempts.get_lockout_status(connection, self._claim.subject, facts.now)
            is_locked = (lockout.locked and final.attempt is AttemptResult.FAIL) or None
            details = replace(details, attempts_left=lockout.attempts_left, locked=is_locked)
            if is_locked:
                webhooks.queue_lock(self._store, connection, facts.speakers, self._call_id, lockout)
        if not (target := final.target):
            return SessionResult(final.decision, details)
        return SessionResult(
            final.decision, details, target.id, target.ref if final.should_adapt else None
        )

    def get_error_result(self) -> SessionResult:
        return SessionResult(INTERNAL_ERROR, self._build_details())

    @property
    def _best_speaker(self) -> Speaker | None:
        if self._round_result is None or self._round_result.best_index is None:
            return None
        return [*self._loaded.candidates][self._round_result.best_index]

    def _reserve_attempt(self) -> ClaimState:
        with self._store.write() as connection:
            acquire_locks(connection, self._claim.subject)
            state = self._loaded.get_state(connection, self._source)
            if state is ClaimState.OPEN:
                attempts.reserve_attempt(
                    connection, self._claim.subject, self._call_id, self._store.clock()
                )
        return state

    def _build_details(self) -> CallDetails:
        return CallDetails(
            engine=self._utterances.engine.version,
            site_model=self._adapted.snapshot_id,
            rounds=len(self._utterances.rounds),
            quality={item.word: item.utterance.quality for item in self._utterances},
        )

    def _lock_and_load(
        self, connection: Connection, decision: Decision
    ) -> tuple[Evidence, CurrentFacts]:
        refs = [speaker.ref for speaker in self._claim.speakers]
        acquire_locks(connection, self._claim.subject, *refs)
        evidence, current = (
            self._build_evidence(decision),
            speakers.fetch_speakers(connection, refs),
        )
        return evidence, self._load_facts(connection, evidence, current)

    def _build_evidence(self, decision: Decision) -> Evidence:
        best, enrolment_score = self._best_speaker, None
        if best and decision.outcome is Outcome.ACCEPT:
            model = self._loaded.candidates[best].voiceprint.enrolment_model
            enrolment_score = self._utterances.engine.score_models(
                model[None], self._utterances.probe
            ).item()
        return Evidence(
            decision=decision,
            threshold=self._threshold,
            state=self._state,
            claimed=self._claim.speakers,
            best=best,
            phone_number=self._source.phone_number,
            is_by_phone=self._claim.is_by_number,
            is_callback=self._source.is_callback,
            round_count=len(self._utterances.rounds),
            enrolment_score=enrolment_score,
            is_scored=bool(
                self._round_result and self._round_result.decision.outcome != Outcome.UNSURE
            ),
        )

    def _load_facts(
        self, connection: Connection, evidence: Evidence, current: Mapping[str, Speaker]
    ) -> CurrentFacts:
        store, now, best, phone_number = (
            self._store,
            self._store.clock(),
            evidence.best,
            evidence.phone_number,
        )
        is_locked = is_replayed = has_lost_holder = False
        if evidence.decision.outcome is not Outcome.ACCEPT:
            has_lost_holder = bool(
                phone_number and enrolments.has_erased_speaker(store, connection, phone_number)
            )
        elif best and (speaker := current.get(best.ref)) and speaker.revision:
            is_locked = attempts.get_lockout_status(connection, best.ref, now).locked
            if speaker.used_at != best.used_at:  # A concurrent accept may have been intercepted.
                detector = utterance_storage.load_detector(store, connection, best.ref)
                is_replayed = any(map(detector.is_replay, self._utterances.rounds))
        since = compute_cooling_off_start(now, store.settings.cooling_off_hours)
        return CurrentFacts(now, current, is_locked, is_replayed, has_lost_holder, since)

    def _add_change_times(
        self, details: CallDetails, current: Mapping[str, Speaker]
    ) -> CallDetails:
        """Add the times of the best-matching speaker, or else of the speaker claimed by ID."""
        best = self._best_speaker
        if not (speaker := current.get(best.ref if best else self._claim.subject)):
            return details
        return replace(
            details,
            voice_changed_at=format_iso(speaker.voice_changed_at),
            phones_changed_at=format_iso(speaker.phones_changed_at),
        )

    def _suspend_if_listed(self, connection: Connection, current: Mapping[str, Speaker]) -> None:
        best, match = self._best_speaker, self._match
        if not (best and match and match.is_enrolment_listed and best.ref in current):
            return
        speaker = current[best.ref]
        is_same = (speaker.enrolled_at, speaker.reviewed_at) == (best.enrolled_at, best.reviewed_at)
        if is_same and speaker.suspended_at is None:
            suspend_listed_voiceprint(self._store, connection, "system", best.ref, match.call_id)

    def _update_attempts(self, connection: Connection, final: FinalDecision, now: float) -> None:
        match final.attempt:
            case AttemptResult.SUCCEED:
                attempts.record_success(connection, self._claim.subject, self._call_id)
            case AttemptResult.FAIL:
                attempts.record_failure(connection, self._claim.subject, self._call_id, now)
            case AttemptResult.RELEASE:
                attempts.release_attempt(connection, self._call_id)
        if final.should_count_source:
            self._source.count_failure(self._store, connection, self._call_id)

    def _save_utterances(
        self, connection: Connection, final: FinalDecision, facts: CurrentFacts
    ) -> None:
        store, utterances = self._store, self._utterances
        target, call_id = final.target, self._call_id
        if final.should_save_audio and store.settings.keep_takes_days:
            self._save_audio(connection, call_audio.ACCEPTED if target else call_audio.REJECTED)
        if target:
            enrolments.update_used_at(store, connection, target.ref)
            utterance_storage.save_accepted(store, connection, target.ref, utterances)
            if final.should_adapt:
                audio = encode_audio(utterances)
                enrolments.add_adaptation(
                    store, connection, target.ref, audio, enrolments.ACCEPTED, call_id
                )
        else:
            self._save_unaccepted(connection, final, facts)

    def _save_audio(self, connection: Connection, kind: str) -> None:
        ref = self._best_speaker.ref if self._best_speaker else self._claim.subject
        audio = encode_audio(self._utterances)
        call_audio.save_audio(self._store, connection, self._call_id, ref, kind, audio)

    def _save_unaccepted(
        self, connection: Connection, final: FinalDecision, facts: CurrentFacts
    ) -> None:
        enrolled_refs = {ref for ref, speaker in facts.speakers.items() if speaker.revision}
        candidates = {
            s.ref: c for s, c in self._loaded.candidates.items() if s.ref in enrolled_refs
        }
        failed_call = self._call_id if final.attempt is AttemptResult.FAIL else None
        utterance_storage.save_unaccepted(
            self._store, connection, self._utterances, candidates, self._threshold, failed_call
        )


class PilotVerification(Verification):
    """Scored and stored, with no accept or lockout. Always two rounds, so no score is leaked."""

    def score_rounds(self) -> Decision | NextAction:
        with self._store.read() as connection:
            # Pass no source, so that calls from unregistered phones are also scored.
            self._state = self._loaded.get_state(connection, None)
            if self._source.is_limited(self._store, connection):
                self._state = ClaimState.SOURCE_LIMITED
        if self._round_result is None or self._round_result.next_action is NextAction.ANOTHER_ROUND:
            self._round_result = self._loaded.verifier.verify_rounds(self._utterances, self._state)
        return (
            NextAction.ANOTHER_ROUND
            if len(self._utterances.rounds) < MAX_ROUNDS
            else self._round_result.decision
        )

    def abort_call(self, reason: Reason) -> Decision:
        return (
            self._round_result.decision if self._round_result else Decision(Outcome.UNSURE, reason)
        )

    def apply_decision(
        self, connection: Connection, decision: Decision, details: CallDetails
    ) -> SessionResult:
        if not self._state:
            return SessionResult(decision, details)
        evidence, facts = self._lock_and_load(connection, decision)
        final = finalise_pilot_decision(evidence, facts)
        self._update_attempts(connection, final, facts.now)
        if final.should_save_audio:
            self._save_audio(connection, call_audio.PILOT)
            self._save_unaccepted(connection, final, facts)
        return SessionResult(final.decision, replace(details, pilot_reason=decision.reason.value))
