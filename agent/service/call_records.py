"""Writing a call's record to the log and the database."""

import secrets
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace

from agent.logs import log
from agent.policy.decision import CallResult, Decision, Outcome
from agent.records import CallDetails, CallRecord, TimelineEvent
from agent.redaction import describe_error, mask_number
from agent.service import webhooks
from agent.service.claims import CallSource
from agent.store import attempts, calls
from agent.store.database import Connection
from agent.store.store import Store

_EVENT_NAMES = {Outcome.ENROLLED: "enrolled", Outcome.NOT_ENROLLED: "not_enrolled"}


@dataclass(frozen=True)
class SessionResult:
    """The result of a verification or an enrolment."""

    decision: Decision
    details: CallDetails = field(default_factory=CallDetails)
    accepted_id: str | None = None
    changed_ref: str | None = None  # The speaker whose cached model is stale.


def create_record(
    store: Store,
    server: str,
    sip_call_id: str,
    source: CallSource,
    caller_name: str,
    pbx_call: str | None = None,
) -> CallRecord:
    now, call_id = store.clock(), secrets.token_hex(8)
    return CallRecord(
        call_id,
        _sanitise_text(sip_call_id),
        server,
        str(source),
        _sanitise_text(caller_name),
        now,
        now,
        pbx_call=pbx_call,
        phone_ref=source.phone_number and store.hash_source(source.phone_number),
    )


class CallRecordWriter:
    """Only the decision write is mandatory. The call continues if other writes fail."""

    def __init__(self, store: Store, record: CallRecord) -> None:
        self._store, self.record = store, record
        self.log = log.bind(sip_call_id=record.sip_call_id, call=record.id)
        if record.pbx_call:
            self.log = self.log.bind(pbx_call=record.pbx_call)
        self.call_result: CallResult | None = None
        self.decision_ms = 0.0
        self._is_decision_unsaved = False
        self._input_at = time.perf_counter()

    def start(self) -> None:
        self.log_event("call_started", source=self.record.source)
        with suppress(Exception):  # The save below also fails, and logs the error.
            self._store.reload_hash_key()
        self.try_save()

    def log_event(self, event: str, **fields: str | None) -> None:
        self.log.info(event, **fields)
        self._append_event(event, **fields)

    def reset_timer(self) -> None:
        """Start timing `decision_ms` from the caller's latest input."""
        self._input_at = time.perf_counter()

    def record_claim(self, event: str, speaker_id: str | None, engine: str | None = None) -> None:
        self.record = replace(self._apply_speaker(speaker_id), details=CallDetails(engine=engine))
        self.log_event(event, speaker=self.record.speaker)
        self.try_save()

    def save_result(self, connection: Connection, result: SessionResult) -> str:
        """Save `result` in the transaction of its side effects. Return the verdict token."""
        self._store.check_key(connection)  # An emptied database would reject every customer.
        return self._save_decision(connection, self._apply_result(result))

    def log_result(self, result: SessionResult, verdict_token: str | None) -> CallResult:
        """Log `result` after its transaction has ended."""
        record = self.record = self._apply_result(result)
        self.call_result = CallResult(result.decision.outcome, verdict_token, record.flagged)
        self.decision_ms = round(1000 * (time.perf_counter() - self._input_at), 1)
        event = _EVENT_NAMES.get(result.decision.outcome, "decision")
        self._append_event(event)
        self.log.info(
            event,
            outcome=result.decision.outcome.value,
            reason=result.decision.reason.value,
            score=record.score,
            threshold=record.threshold,
            speaker=record.speaker,
            speaker_ref=record.ref,
            **record.details.to_json(),
            decision_ms=self.decision_ms,
        )
        return self.call_result

    def log_unsaved_result(self, result: SessionResult) -> CallResult:
        """Log an internal error result, which the next save will store."""
        self._is_decision_unsaved = True
        return self.log_result(result, None)

    def end_call(self) -> bool:
        """Return whether the complete record was saved."""
        now = self._store.clock()
        self.record = replace(self.record, ended_at=now)
        self._append_event("call_ended")
        is_saved = self.try_save()
        self.log.info("call_ended", seconds=round(now - self.record.started_at, 1))
        return is_saved

    def try_save(self) -> bool:
        record = replace(self.record, changed_at=self._store.clock())
        try:
            with self._store.write() as connection:
                if self._is_decision_unsaved:
                    attempts.release_attempt(connection, record.id)
                    self._save_decision(connection, record)
                else:
                    calls.save_call(connection, record)
        except Exception as error:
            self.log.error("call_not_stored", detail=describe_error(error))
            return False
        return True

    def _save_decision(self, connection: Connection, record: CallRecord) -> str:
        webhooks.queue_decision(self._store, connection, record)
        return calls.save_decision(self._store, connection, record)

    def _append_event(self, event: str, **fields: str | None) -> None:
        step = TimelineEvent(
            round(self._store.clock() - self.record.started_at, 1), event, **fields
        )
        self.record = replace(self.record, timeline=(*self.record.timeline, step))

    def _apply_speaker(self, speaker_id: str | None) -> CallRecord:
        if speaker_id is None:
            return self.record
        return replace(
            self.record, ref=self._store.get_ref(speaker_id), speaker=mask_number(speaker_id)
        )

    def _apply_result(self, result: SessionResult) -> CallRecord:
        decision, details, now = result.decision, result.details, self._store.clock()
        if decision.outcome not in _EVENT_NAMES:
            scores = {word: round(score, 2) for word, score in decision.word_scores}
            details = replace(details, word_scores=scores, factors=details.factors or ())
        return replace(
            self._apply_speaker(result.accepted_id),
            outcome=decision.outcome,
            reason=decision.reason,
            score=_round_score(decision.score),
            threshold=_round_score(decision.threshold),
            details=details,
            flagged=details.flagged,
            decided_at=now,
            changed_at=now,
        )


def _round_score(score: float | None) -> float | None:
    return None if score is None else round(score, 2)


def _sanitise_text(text: str) -> str:
    return text.encode(errors="replace").decode().replace("\0", "")
