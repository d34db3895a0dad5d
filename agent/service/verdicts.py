"""Redeeming a call's verdict once, by a transfer's token or by the PBX's call ID."""

from typing import NoReturn

from agent.errors import Conflict, NotFound
from agent.records import CallRecord
from agent.store import audit, calls, speakers, verdict_receipts
from agent.store.database import Connection, acquire_locks
from agent.store.store import Store

type Verdict = tuple[CallRecord, str | None]  # the call, and the claimed speaker's ID


def redeem_verdict(
    store: Store, actor: str, token: str, idempotency_key: str | None = None
) -> Verdict:
    with store.write() as connection:
        call = calls.find_by_verdict_token(store, connection, token)
        verdict = _redeem_call(store, connection, actor, call, f"token:{token}", idempotency_key)
    return verdict or _raise_not_found(store, "reference")


def redeem_pbx_verdict(
    store: Store, actor: str, pbx_call: str, since: float, idempotency_key: str | None = None
) -> Verdict:
    """Redeem the verdict of the call that the PBX began at the time `since`.

    A PBX may reuse an ID, so a call that started before `since` never matches. Raises Conflict if
    two calls have the ID, after `since` or within `verdict_minutes`.
    """
    with store.write() as connection:
        cutoff = min(since, calls.get_verdict_cutoff(store))
        matches = calls.list_by_pbx_call(connection, pbx_call, cutoff, limit=2)
        if len(matches) > 1:
            raise Conflict(
                "several recent calls have this pbx_call: treat the caller as unverified"
            )
        verdict = None
        if matches and (call := matches[0]).started_at >= since:
            subject = f"call:{call.id}"
            verdict = _redeem_call(store, connection, actor, call, subject, idempotency_key)
    return verdict or _raise_not_found(store, "call")


def _raise_not_found(store: Store, subject: str) -> NoReturn:
    minutes = store.settings.verdict_minutes
    raise NotFound(f"this {subject} is unknown, used already, or over {minutes} minutes old")


def _redeem_call(
    store: Store,
    connection: Connection,
    actor: str,
    call: CallRecord | None,
    subject: str,
    idempotency_key: str | None,
) -> Verdict | None:
    """Redeem `call`, or repeat the verdict that `actor` got for this `subject` and key."""
    receipt_id = store.compute_digest("receipt", repr((actor, subject, idempotency_key)))
    # The ref's lock keeps a concurrent erasure or suspension from missing the new receipt.
    acquire_locks(connection, receipt_id, (call and call.ref) or receipt_id)
    verdict: Verdict | None = None
    if call and (call := calls.consume_verdict_token(store, connection, call.id)):
        verdict = call, speakers.get_speaker_id(connection, call.ref)
        if idempotency_key:
            verdict_receipts.save_receipt(store, connection, receipt_id, *verdict)
    elif idempotency_key:
        verdict = verdict_receipts.find_receipt(store, connection, receipt_id)
    if verdict:
        audit.record_action(store, connection, actor, "verdict", [verdict[0].ref], verdict[0].id)
    return verdict
