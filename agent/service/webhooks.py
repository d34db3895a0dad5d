"""Webhook events, each queued in the transaction of its cause. docs/webhooks.md lists them."""

from collections.abc import Iterable
from enum import StrEnum

from agent.formatting import format_iso
from agent.policy.approvals import ApprovalRequest, RequestState
from agent.policy.claims import Speaker
from agent.policy.lockout import LockoutStatus
from agent.records import CallRecord
from agent.store import speakers, webhook_events
from agent.store.database import Connection
from agent.store.store import Store
from agent.store.webhook_events import Backlog


class EventType(StrEnum):
    CALL_DECIDED = "call.decided"
    WATCHLIST_MATCHED = "watchlist.matched"
    LOCKED = "speaker.locked"
    ENROLLED = "speaker.enrolled"
    PHONES_CHANGED = "speaker.phones_changed"
    SUSPENDED = "speaker.suspended"
    RESUMED = "speaker.resumed"
    REVERTED = "speaker.reverted"
    APPROVAL_REQUESTED = "approval.requested"
    APPROVAL_APPROVED = "approval.approved"
    APPROVAL_DENIED = "approval.denied"
    APPROVAL_FAILED = "approval.failed"


def queue_event(
    store: Store, connection: Connection, event_type: EventType, ref: str | None, **fields: object
) -> None:
    """Queue an event with `fields`, and the ID and phones that the speaker `ref` has now.

    A field with personal data must be listed in `webhook_events._PERSONAL_FIELDS`.
    """
    if not store.settings.webhook_url:
        return
    speaker = speakers.fetch_speakers(connection, [ref]).get(ref) if ref else None
    data = {
        "speaker_ref": ref,
        "speaker_id": speaker.id if speaker else None,
        "phones": speaker.phones if speaker else None,
    }
    payload = {"type": event_type, "timestamp": format_iso(store.clock()), "data": data | fields}
    webhook_events.insert_event(store, connection, ref, payload)


def queue_decision(store: Store, connection: Connection, call: CallRecord) -> None:
    if not store.settings.webhook_url:
        return
    names = ("sip_call_id", "pbx_call", "outcome", "reason", "score", "threshold", "flagged")
    fields = {name: getattr(call, name) for name in names} | call.details.to_json()
    queue_event(store, connection, EventType.CALL_DECIDED, call.ref, call=call.id, **fields)
    if call.details.watchlist:
        queue_watchlist_match(store, connection, call.ref, call.id, call.details.watchlist)


def queue_watchlist_match(
    store: Store, connection: Connection, ref: str | None, call_id: str | None, marked_call_id: str
) -> None:
    queue_event(
        store, connection, EventType.WATCHLIST_MATCHED, ref, call=call_id, watchlist=marked_call_id
    )


def queue_lock(
    store: Store, connection: Connection, refs: Iterable[str], call_id: str, lockout: LockoutStatus
) -> None:
    """Queue an event for each of `refs`, since the lock of a shared phone affects them all."""
    locked_until = format_iso(lockout.locked_until)
    for ref in refs:
        queue_event(
            store, connection, EventType.LOCKED, ref, call=call_id, locked_until=locked_until
        )


def queue_enrolment(store: Store, connection: Connection, ref: str, consent_by: str) -> None:
    """Call this before the voiceprint is stored, so that `replaced` describes the earlier one."""
    if store.settings.webhook_url:
        is_replaced = bool(speakers.fetch_speakers(connection, [ref])[ref].revision)
        queue_event(
            store, connection, EventType.ENROLLED, ref, replaced=is_replaced, consent_by=consent_by
        )


def queue_phone_change(store: Store, connection: Connection, old: Speaker, any_phone: bool) -> None:
    """Call this after the new phones are stored. `old` is the speaker from before the change."""
    fields = {"any_phone": any_phone, "old_phones": old.phones, "old_any_phone": old.any_phone}
    queue_event(store, connection, EventType.PHONES_CHANGED, old.ref, **fields)


def queue_suspension(
    store: Store, connection: Connection, actor: str, ref: str, reason: str
) -> None:
    queue_event(store, connection, EventType.SUSPENDED, ref, actor=actor, suspension_reason=reason)


def queue_approval(
    store: Store,
    connection: Connection,
    actor: str,
    ref: str | None,
    request: ApprovalRequest,
    state: RequestState,
) -> None:
    name = "requested" if state is RequestState.PENDING else state
    queue_event(
        store,
        connection,
        EventType(f"approval.{name}"),
        ref,
        number=request.number,
        action=request.proposal.action,
        requested_by=request.requested_by,
        actor=actor,
        new_phones=request.proposal.new.get("phones"),
    )


def measure_backlog(store: Store) -> Backlog:
    return webhook_events.measure_backlog(store)
