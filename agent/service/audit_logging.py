"""Writing each committed audit entry to the log of a running server or console."""

from agent.formatting import format_iso
from agent.logs import log
from agent.store import audit_log_queue
from agent.store.store import Store

_FREE_TEXT_ACTIONS = ("suspend",)  # Staff type this `detail`, so it may contain an ID.


def log_queued_entries(store: Store) -> None:
    for entry, ref in audit_log_queue.claim_entries(store):
        log.info(
            "audit",
            id=entry.id,
            at=format_iso(entry.at),
            actor=entry.actor,
            action=entry.action,
            speaker_ref=ref,
            detail=None if entry.action in _FREE_TEXT_ACTIONS else entry.detail,
        )
