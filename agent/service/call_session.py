"""The verification service of one call, which stores exactly one decision."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Concatenate

from agent.audio.utterance import Utterance
from agent.dialogue.service import NumberStatus, ServiceError
from agent.policy.decision import INTERNAL_ERROR, CallResult, Decision, NextAction, Outcome, Reason
from agent.records import CallDetails
from agent.redaction import describe_error
from agent.service.call_records import CallRecordWriter, SessionResult
from agent.service.claims import CallSource, Claim, claim_by_id, claim_by_number, list_invited_ids
from agent.service.enrolment import Enrolment
from agent.service.model_repository import ModelRepository
from agent.service.verification import PilotVerification, Verification, VerificationSnapshot
from agent.store import attempts

type _Method[**P, R] = Callable[Concatenate[CallSession, P], R]


def _convert_errors[**P, R](method: _Method[P, R]) -> _Method[P, R]:
    """Log any exception from `method`, and raise ServiceError in its place."""

    @wraps(method)
    def call_method(session: CallSession, /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return method(session, *args, **kwargs)
        except Exception as error:
            session._writer.log.error("service_error", detail=describe_error(error))
            raise ServiceError from error

    return call_method


class CallSession:
    """Implements VerificationService, which documents the methods."""

    def __init__(
        self,
        repository: ModelRepository,
        writer: CallRecordWriter,
        source: CallSource,
        consent_versions: Mapping[str, str] | None = None,
    ) -> None:
        """`consent_versions` maps each language to the version of its consent prompt."""
        self._consent_versions = consent_versions or {}
        self._repository, self._writer, self._source = repository, writer, source
        self._store = repository.store
        self._number_claim: Claim | None = None
        self._task: Verification | Enrolment | None = None

    def log_event(self, event: str, **fields: str) -> None:
        self._writer.log_event(event, **fields)

    @_convert_errors
    def look_up_number(self) -> NumberStatus:
        self._number_claim = claim_by_number(self._store, self._source.phone_number)
        invited_ids = list_invited_ids(self._store, self._source.phone_number)
        return NumberStatus(self._number_claim is not None, invited_ids)

    @_convert_errors
    def begin_verification(
        self, speaker_id: str | None, snapshot: VerificationSnapshot | None = None
    ) -> None:
        """With `snapshot`, continue a verification that another session of this call began."""
        claim = claim_by_id(self._store, speaker_id) if speaker_id else self._number_claim
        assert claim and not self._task
        if not snapshot:
            self._writer.record_claim(
                "verifying", claim.speaker_id, self._repository.engine.version
            )
        task_type = PilotVerification if self._store.settings.pilot else Verification
        self._task = task_type(self._repository, claim, self._source, self._writer.record.id)
        if snapshot:
            self._task.restore_snapshot(snapshot)

    @_convert_errors
    def create_snapshot(self) -> VerificationSnapshot:
        return self._get_task(Verification).create_snapshot()

    @_convert_errors
    def submit_utterance(self, word: str, utterance: Utterance) -> None:
        assert self._task
        self._writer.reset_timer()
        self._task.add_utterance(word, utterance)

    @_convert_errors
    def discard_utterance(self, word: str) -> None:
        assert self._task
        self._task.discard_utterance(word)

    @_convert_errors
    def score_rounds(self) -> CallResult | NextAction:
        result = self._get_task(Verification).score_rounds()
        return result if isinstance(result, NextAction) else self._commit_decision(result)

    @_convert_errors
    def select_speaker(self, speaker_id: str) -> CallResult:
        self._writer.reset_timer()
        return self._commit_decision(self._get_task(Verification).select_speaker(speaker_id))

    @_convert_errors
    def begin_enrolment(self) -> None:
        assert not self._task
        self._task = Enrolment(self._repository, self._source, self._writer.record.id)

    @_convert_errors
    def check_code(self, speaker_id: str, code: str) -> bool:
        self._writer.record_claim("enrolling", speaker_id)
        return self._get_task(Enrolment).check_code(speaker_id, code)

    @_convert_errors
    def record_consent(self, language: str) -> None:
        self._get_task(Enrolment).consent_wording = self._consent_versions.get(language)

    @_convert_errors
    def check_quality(self) -> Reason | None:
        return self._get_task(Enrolment).check_quality()

    @_convert_errors
    def drop_outlier(self) -> str | None:
        return self._get_task(Enrolment).drop_outlier()

    @_convert_errors
    def complete_enrolment(self) -> CallResult:
        return self._commit_decision(self._get_task(Enrolment).complete_enrolment())

    def abort_call(self, reason: Reason) -> CallResult | None:
        self._writer.reset_timer()
        if self._writer.call_result:
            return self._writer.call_result
        if self._task:
            return self._commit_decision(self._task.abort_call(reason))
        if reason is Reason.ABANDONED:
            return None
        return self._commit_decision(Decision(Outcome.UNSURE, reason))

    def _get_task[Task](self, task_type: type[Task]) -> Task:
        if not isinstance(self._task, task_type):
            raise TypeError(f"the call has no {task_type.__name__} in progress")
        return self._task

    def _commit_decision(self, decision: Decision) -> CallResult:
        """Commit `decision` and its side effects before it is announced."""
        task = self._task
        try:
            # Screen outside the transaction, to avoid blocking other writers.
            decision, details = task.screen_call(decision) if task else (decision, CallDetails())
            with self._store.write() as connection:
                if task:
                    result = task.apply_decision(connection, decision, details)
                else:  # An earlier session of this call may have reserved an attempt.
                    attempts.release_attempt(connection, self._writer.record.id)
                    result = SessionResult(decision)
                verdict_token = self._writer.save_result(connection, result)
        except Exception as error:
            self._writer.log.error("service_error", detail=describe_error(error))
            return self._writer.log_unsaved_result(
                task.get_error_result() if task else SessionResult(INTERNAL_ERROR)
            )
        call_result = self._writer.log_result(result, verdict_token)
        if result.changed_ref:
            self._store.cache.invalidate_refs(result.changed_ref)
        return call_result
