"""Encrypted copies of redeemed verdicts, for retries that have the same `Idempotency-Key`."""

import json

from sqlalchemy import Connection

from agent.records import CallRecord
from agent.store import calls
from agent.store.schema import verdict_receipts
from agent.store.store import Store


def save_receipt(
    store: Store, connection: Connection, receipt_id: str, call: CallRecord, speaker_id: str | None
) -> None:
    """The row's `kind` is the outcome, and its `created_at` is the time of the decision."""
    assert call.outcome
    data = json.dumps([[*calls.to_row(call).values()], speaker_id]).encode()
    connection.execute(verdict_receipts.delete().where(verdict_receipts.c.id == receipt_id))
    store.insert_value(
        connection,
        verdict_receipts,
        call.ref or "",
        call.outcome.value,
        data,
        receipt_id,
        {"created_at": call.decided_at},
    )


def find_receipt(
    store: Store, connection: Connection, receipt_id: str
) -> tuple[CallRecord, str | None] | None:
    """Return the call and the speaker ID as they were redeemed, within `verdict_minutes`."""
    query = verdict_receipts.select().where(
        verdict_receipts.c.id == receipt_id,
        verdict_receipts.c.created_at > calls.get_verdict_cutoff(store),
    )
    row = connection.execute(query).first()
    if not (row and (data := store.try_decrypt_row(verdict_receipts, row))):
        return None
    call_values, speaker_id = json.loads(data)
    return calls.to_record(call_values), speaker_id
