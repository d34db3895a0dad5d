"""Enrolment: by a caller with a code, or by staff from recordings."""

import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from agent.audio.features import FloatArray
from agent.audio.utterance import FIRST_ROUND_LIMITS, Utterance
from agent.errors import InputError, IntegrityError
from agent.policy.decision import Decision, Outcome, Reason
from agent.recognition.enrolment import (
    MIN_UTTERANCES,
    check_enrolment_quality,
    drop_outlier,
    validate_enrolment,
)
from agent.recognition.synthetic_detection import compute_spoof_score
from agent.recognition.utterance_set import RecordedCaller, UtteranceSet
from agent.recognition.verifier import Candidate
from agent.records import CallDetails
from agent.service import provisioning, utterance_storage, webhooks
from agent.service.call_records import SessionResult
from agent.service.claims import CallSource
from agent.service.model_repository import ModelRepository
from agent.service.provisioning import Invitation
from agent.service.utterance_storage import encode_audio, pack_embeddings
from agent.service.watchlist import screen_utterances, suspend_listed_voiceprint
from agent.store import attempts, audit, enrolments, previous_values, speakers, suspensions
from agent.store.database import Connection, acquire_locks
from agent.store.store import Store

_ERROR_MESSAGES: dict[Reason | None, str] = {
    Reason.SAME_WORDS: "the five words all sound the same: record five different words",
    Reason.TOO_NOISY: "the utterances have too much noise, or another voice: "
    "record in a quiet place",
    Reason.SYNTHETIC: "the voice sounds synthetic or processed: for a trial with made voices, "
    "set synthetic_check to false",
    Reason.TOO_LOUD: "the utterances are clipped: record them at a lower level",
}


class Enrolment:
    """A live call's enrolment. Each decision that it returns is passed to `apply_decision`."""

    def __init__(self, repository: ModelRepository, source: CallSource, call_id: str) -> None:
        self._repository, self._source, self._call_id = repository, source, call_id
        self._store = repository.store
        words = self._store.settings.words
        self._utterances = UtteranceSet(repository.get_adapted_engine(words), words)
        self._operating_point = repository.get_operating_point()
        self._ref = self._code = ""
        self.consent_wording: str | None = None
        self._code_error: Reason | None = None  # For the latest code.
        self._old_candidates: dict[str, Candidate] = {}  # By ref. Set only on re-enrolment.

    def check_code(self, speaker_id: str, code: str) -> bool:
        """Return whether `code` is accepted. The caller is not told the reason for a refusal."""
        store, self._ref = self._store, self._store.get_ref(speaker_id)
        with store.write() as connection:
            speaker = speakers.fetch_speakers(connection, [self._ref]).get(self._ref)
            if self._source.is_limited(store, connection):
                self._code_error = Reason.SOURCE_LIMITED
                return False
            if speaker and speaker.phones and not speaker.can_call_from(self._source.phone_number):
                self._code_error = Reason.UNREGISTERED_PHONE  # Uses no code attempt.
            elif suspensions.is_code_suspended(connection, self._ref):
                self._code_error = Reason.SUSPENDED
            elif speakers.check_code(store, connection, self._ref, code):
                self._code_error, self._code = None, code
            else:
                self._code_error = Reason.WRONG_CODE
            if self._code_error:
                self._source.count_failure(store, connection, secrets.token_hex(8))
                return False
        if speaker and speaker.revision:
            with suppress(IntegrityError):  # Re-enrolment repairs a corrupt voiceprint.
                candidate = self._repository.load_candidates([speaker])[speaker]
                if candidate.voiceprint.words == store.settings.words:
                    self._old_candidates = {speaker.ref: candidate}
        return True

    def add_utterance(self, word: str, utterance: Utterance) -> None:
        self._utterances.add_utterance(word, utterance)
        if self._store.settings.synthetic_check:
            compute_spoof_score([utterance])  # Precomputed to reduce the final latency.

    def discard_utterance(self, word: str) -> None:
        self._utterances.by_word[word].pop()

    def check_quality(self) -> Reason | None:
        if reason := check_enrolment_quality(self._utterances, FIRST_ROUND_LIMITS):
            self._utterances = UtteranceSet(self._utterances.engine, self._utterances.by_word)
        return reason

    def drop_outlier(self) -> str | None:
        return drop_outlier(self._utterances)

    def complete_enrolment(self) -> Decision:
        if reason := validate_enrolment(self._utterances, self._store.settings.synthetic_check):
            return Decision(Outcome.NOT_ENROLLED, reason)
        return Decision(Outcome.ENROLLED, Reason.VOICE_STORED)

    def abort_call(self, reason: Reason) -> Decision:
        """After a refused code, report that refusal instead of `reason`."""
        if self._code_error and reason is not Reason.SERVICE_ERROR:
            return Decision(Outcome.NOT_ENROLLED, self._code_error)
        return Decision(Outcome.NOT_ENROLLED, reason)

    def screen_call(self, decision: Decision) -> tuple[Decision, CallDetails]:
        details = CallDetails(maybe_synthetic=decision.reason is Reason.SYNTHETIC or None)
        if decision.outcome is Outcome.ENROLLED and (
            match := screen_utterances(self._repository, self._utterances, self._operating_point)
        ):
            details = details.add_match(match.call_id, match.score)
        return decision, details

    def apply_decision(
        self, connection: Connection, decision: Decision, details: CallDetails
    ) -> SessionResult:
        """Store the voiceprint if the code and the phone number are still valid."""
        store, ref = self._store, self._ref
        acquire_locks(connection, ref)
        speaker = speakers.fetch_speakers(connection, [ref]).get(ref)
        if decision.outcome is not Outcome.ENROLLED:
            reason = decision.reason
        elif speaker and not speaker.can_call_from(self._source.phone_number):
            reason = Reason.UNREGISTERED_PHONE
        elif suspensions.is_code_suspended(connection, ref):
            reason = Reason.SUSPENDED
        elif not (
            speaker
            and speakers.consume_code(store, connection, ref, self._code, bool(speaker.revision))
        ):
            reason = Reason.WRONG_CODE
        else:
            actor = self._source.actor
            _save_enrolment(
                store, connection, ref, self._utterances, actor or "keypad", self.consent_wording
            )
            audit.record_action(store, connection, actor or "caller", "enrol", [ref], self._call_id)
            if details.watchlist:  # It is stored for review, and the caller is not enrolled yet.
                suspend_listed_voiceprint(store, connection, "system", ref, details.watchlist)
                decision = Decision(Outcome.NOT_ENROLLED, Reason.WATCHLIST)
            return SessionResult(decision, details, changed_ref=ref)
        if speaker and speaker.revision:  # A replay would pass against the existing voiceprint.
            threshold = self._operating_point.compute_threshold()
            utterance_storage.save_unaccepted(
                store, connection, self._utterances, self._old_candidates, threshold
            )
        return SessionResult(Decision(Outcome.NOT_ENROLLED, reason), details)

    def get_error_result(self) -> SessionResult:
        return SessionResult(Decision(Outcome.NOT_ENROLLED, Reason.SERVICE_ERROR))


def _save_enrolment(
    store: Store,
    connection: Connection,
    ref: str,
    utterances: UtteranceSet,
    consent_by: str,
    consent_version: str | None = None,
) -> None:
    webhooks.queue_enrolment(store, connection, ref, consent_by)
    previous_values.save_voice(store, connection, ref, utterances.engine.version)
    enrolments.save_enrolment(
        store,
        connection,
        ref,
        encode_audio(utterances),
        utterance_storage.pack_fingerprints(utterances),
        consent_by,
        consent_version,
    )
    enrolments.save_embeddings(
        store, connection, ref, utterances.engine.version, pack_embeddings(utterances.embeddings)
    )
    attempts.clear_lockouts(connection, [ref])


@dataclass(frozen=True)
class EnrolmentSummary:
    used_count: int
    unused_count: int
    watchlist_call_id: str | None


def enrol_recordings(
    repository: ModelRepository,
    actor: str,
    invitation: Invitation,
    recordings: Mapping[str, Sequence[FloatArray]],
    should_replace: bool = False,
) -> EnrolmentSummary:
    """Enrol from `recordings`. `actor` attests to the speaker's identity and consent."""
    if tuple(sorted(recordings)) != (words := repository.store.settings.words):
        raise InputError(
            f"the server asks for the words {', '.join(words)}, but the files "
            f"hold {', '.join(recordings)}"
        )
    caller = RecordedCaller(repository.get_adapted_engine(words), recordings)
    utterances = caller.capture_all()
    reason = validate_enrolment(utterances, repository.store.settings.synthetic_check)
    if reason in _ERROR_MESSAGES:
        raise InputError(_ERROR_MESSAGES[reason])
    if reason:
        word, usable = min(utterances.by_word.items(), key=lambda item: len(item[1]))
        errors = [
            error.value for failed_word, error in caller.capture_errors if failed_word == word
        ]
        errors += ["unlike the others"] * (len(recordings[word]) - len(usable) - len(errors))
        raise InputError(
            f"the word {word!r} has {len(usable)} usable utterances and needs {MIN_UTTERANCES}"
            + (f" (unusable: {', '.join(errors)})" if errors else "")
        )
    match = screen_utterances(repository, utterances, repository.get_operating_point())
    store = repository.store
    with store.write() as connection:
        ref = provisioning.register_speaker(store, connection, invitation, should_replace)
        _save_enrolment(store, connection, ref, utterances, consent_by=actor)
        audit.record_action(store, connection, actor, "enrol", [ref], "from files")
        if match:
            webhooks.queue_watchlist_match(store, connection, ref, None, match.call_id)
            suspend_listed_voiceprint(store, connection, "system", ref, match.call_id)
    store.cache.invalidate_refs(ref)
    used_count = len(list(utterances))
    return EnrolmentSummary(
        used_count,
        sum(map(len, recordings.values())) - used_count,
        match.call_id if match else None,
    )
