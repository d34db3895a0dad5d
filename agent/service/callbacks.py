"""Call-back: a request to dial a registered phone, its claim by one host, and its verdict."""

import secrets
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from agent.errors import InputError, NotFound, RateLimited
from agent.formatting import format_iso
from agent.identifiers import parse_phone_number
from agent.policy.claims import Speaker
from agent.policy.decision import Decision, Outcome, Reason
from agent.records import CallRecord
from agent.redaction import mask_number
from agent.service.call_records import CallRecordWriter, SessionResult, create_record
from agent.service.claims import CallSource
from agent.service.maintenance import ORPHAN_AGE_S
from agent.settings import parse_language_code
from agent.store import audit, callbacks, calls, speakers
from agent.store.callbacks import CallbackRequest, RequestState
from agent.store.database import Connection, acquire_locks
from agent.store.store import Store

QUEUE_TIMEOUT_S = 60  # A later call would surprise the customer.
RATE_WINDOW_S = 3600


class CallbackState(StrEnum):
    QUEUED = "queued"
    CALLING = "calling"
    DONE = "done"


@dataclass(frozen=True)
class CallbackStatus:
    request: CallbackRequest
    claimed_id: str
    state: CallbackState
    call: CallRecord | None = None
    outcome: Outcome | None = None  # These two are set once `state` is DONE.
    reason: Reason | None = None

    @property
    def verified_id(self) -> str | None:
        return self.claimed_id if self.outcome is Outcome.ACCEPT else None

    @property
    def is_flagged(self) -> bool:
        return bool(self.call and self.call.flagged)

    def to_json(self) -> dict[str, Any]:
        """Return every field of the verdict but the call's record."""
        return {
            "id": self.request.id,
            "state": self.state,
            "requested_at": format_iso(self.request.requested_at),
            "requested_by": self.request.requested_by,
            "outcome": self.outcome,
            "reason": self.reason,
            "factors": (self.call and self.call.details.factors) or (),
            "speaker_id": self.verified_id,
            "claimed_id": self.claimed_id,
        }


@dataclass(frozen=True)
class ClaimedCallback:
    writer: CallRecordWriter
    source: CallSource
    speaker_id: str
    language: str | None


def request_callback(
    store: Store, actor: str, speaker_id: str, phone: str | None = None, language: str | None = None
) -> CallbackStatus:
    """Queue a call to `phone`, which may be omitted if the speaker has only one number."""
    if not store.settings.callback_trunk:
        raise InputError("a call-back needs the setting callback_trunk", "no_callback_trunk")
    language = _parse_language(store, language) if language else None
    with store.write() as connection:
        acquire_locks(connection, "callbacks", store.get_ref(speaker_id))
        speaker = speakers.find_speaker(store, connection, speaker_id)
        phone_number = _select_number(speaker, phone)
        _check_rate_limits(store, connection, speaker)
        request = CallbackRequest(
            secrets.token_hex(16),
            speaker.ref,
            store.hash_source(phone_number),
            language,
            actor,
            store.clock(),
        )
        callbacks.insert_request(connection, request)
        detail = mask_number(phone_number)
        audit.record_action(store, connection, actor, "call_back", [speaker.ref], detail)
    return CallbackStatus(request, speaker.id, CallbackState.QUEUED)


def _parse_language(store: Store, text: str) -> str:
    settings = store.settings
    languages = sorted({"ur", "en", *settings.languages, *settings.dialled_languages.values()})
    try:
        if (code := parse_language_code(text)) in languages:
            return code
    except ValueError as error:
        raise InputError(str(error)) from None
    raise InputError(f"language {code} is not one of: {', '.join(languages)}")


def _select_number(speaker: Speaker, phone: str | None) -> str:
    if not speaker.can_be_called_back:
        raise InputError(
            f"{speaker.id} cannot be called back: that needs an enrolled voice that is not "
            "suspended, and a registered phone",
            "cannot_call_back",
        )
    if not phone:
        if len(speaker.phones) > 1:
            raise InputError(f"{speaker.id} has {len(speaker.phones)} phones: give the one to dial")
        return speaker.phones[0]
    if (phone_number := parse_phone_number(phone)) not in speaker.phones:
        raise InputError(
            f"{mask_number(phone_number)} is not registered to {speaker.id}", "cannot_call_back"
        )
    return phone_number


def _check_rate_limits(store: Store, connection: Connection, speaker: Speaker) -> None:
    settings, since = store.settings, store.clock() - RATE_WINDOW_S
    recent = callbacks.list_speaker_requests(connection, speaker.ref, since)
    if any(_load_status(store, connection, r).state is not CallbackState.DONE for r in recent):
        raise RateLimited(f"a call-back to {speaker.id} is in progress", "callback_in_progress")
    for setting, request_count in (
        ("speaker_callbacks_per_hour", len(recent)),
        ("callbacks_per_hour", callbacks.count_requests(connection, since)),
    ):
        if request_count >= (limit := getattr(settings, setting)):
            raise RateLimited(f"the limit of {limit} in {setting} is reached", "callback_limit")


def get_status(store: Store, actor: str, request_id: str) -> CallbackStatus:
    """Return the request's progress. A verdict is available for `verdict_minutes`."""
    with store.read() as connection:
        request = callbacks.find_request(connection, request_id)
        status = request and _load_status(store, connection, request, should_drop=False)
    if request and request.state == RequestState.QUEUED and _is_expired(store, request):
        with store.write() as connection:
            status = _load_status(store, connection, request)
    minutes = store.settings.verdict_minutes
    if not status or _get_changed_at(status) < store.clock() - 60 * minutes:
        raise NotFound(f"this call-back is unknown, or its verdict is over {minutes} minutes old")
    if status.request.state == RequestState.REVOKED:
        raise NotFound("this call-back's verdict has been revoked")
    if status.state is CallbackState.DONE:
        audit.record_access_once(store, actor, "verdict", [status.request.ref])
    return status


def _get_changed_at(status: CallbackStatus) -> float:
    if not (call := status.call):
        return status.request.requested_at + QUEUE_TIMEOUT_S
    return call.decided_at or call.ended_at or call.started_at + ORPHAN_AGE_S


def _is_expired(store: Store, request: CallbackRequest) -> bool:
    return request.requested_at <= store.clock() - QUEUE_TIMEOUT_S


def _load_status(
    store: Store, connection: Connection, request: CallbackRequest, should_drop: bool = True
) -> CallbackStatus:
    """If `should_drop`, store an expiry, so that a host with a slow clock cannot dial after it."""
    if should_drop and request.state == RequestState.QUEUED and _is_expired(store, request):
        callbacks.dequeue_request(connection, request.id, None)
        request = callbacks.find_request(connection, request.id) or request
    speaker_id = speakers.get_speaker_id(connection, request.ref) or ""
    status = CallbackStatus(request, speaker_id, CallbackState.DONE, outcome=Outcome.UNSURE)
    if request.state == RequestState.QUEUED:
        return replace(status, state=CallbackState.QUEUED, outcome=None)
    if not request.call_id:
        return replace(status, reason=Reason.NOT_DIALLED)
    call = calls.find_call(connection, request.call_id)
    if call.outcome:
        return replace(status, call=call, outcome=call.outcome, reason=call.reason)
    if call.ended_at or call.started_at < store.clock() - ORPHAN_AGE_S:  # Its server died.
        return replace(status, call=call, reason=Reason.SERVICE_ERROR)
    return replace(status, call=call, state=CallbackState.CALLING, outcome=None)


def claim_request(store: Store, server_name: str) -> ClaimedCallback | None:
    """Claim the oldest request that can still be dialled, and store the record of its call."""
    while True:
        with store.read() as connection:
            request = callbacks.find_oldest_queued(connection, store.clock() - QUEUE_TIMEOUT_S)
        if not request:
            return None
        store.reload_hash_key()  # A host with an outdated key raises, and leaves the request.
        with store.write() as connection:
            callback = _try_claim(store, connection, request, server_name)
        if callback:
            callback.writer.record_claim("calling_back", callback.speaker_id)
            return callback


def _try_claim(
    store: Store, connection: Connection, request: CallbackRequest, server_name: str
) -> ClaimedCallback | None:
    acquire_locks(connection, request.ref)
    speaker = speakers.fetch_speakers(connection, [request.ref]).get(request.ref)
    phones = speaker.phones if speaker and speaker.can_be_called_back else ()
    phone_number = next((n for n in phones if store.hash_source(n) == request.phone_ref), None)
    if not (speaker and phone_number):
        callbacks.dequeue_request(connection, request.id, None)
        return None
    assert store.settings.callback_trunk
    source = CallSource(str(store.settings.callback_trunk.host), phone_number, is_callback=True)
    record = create_record(store, server_name, secrets.token_hex(16), source, "")
    if not callbacks.dequeue_request(connection, request.id, record.id):
        return None
    calls.save_call(connection, record)
    return ClaimedCallback(CallRecordWriter(store, record), source, speaker.id, request.language)


def record_failure(writer: CallRecordWriter, reason: Reason) -> None:
    """Decide a call-back that reached no dialogue. `writer.end_call` stores the decision."""
    writer.log_unsaved_result(SessionResult(Decision(Outcome.UNSURE, reason)))
