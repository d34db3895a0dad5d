"""The hook by which a use case submits a change for approval.

A use case calls its `gate` inside its transaction, once the change is validated. The gate raises to
roll the change back. Commands pass no gate, so they act at once.
"""

import json
from collections.abc import Callable
from typing import Any

from agent.formatting import format_iso
from agent.policy.approvals import Action, Proposal
from agent.policy.claims import Speaker
from agent.records import WatchlistEntry
from agent.store.database import Connection

type Gate = Callable[[Connection, Proposal], None]

# These change with use of the line, which must not invalidate a request.
_VOLATILE_FIELDS = ("revision", "refreshed_at", "used_at")


def compute_version(speaker: Speaker | None) -> str:
    fields = vars(speaker) if speaker else {}
    return json.dumps({k: v for k, v in fields.items() if k not in _VOLATILE_FIELDS})


def propose_speaker_change(
    action: Action,
    speaker_id: str,
    speaker: Speaker | None,
    new: dict[str, Any],
    **arguments: Any,
) -> Proposal:
    """`speaker` is the state before the change, or None if the ID has been deleted."""
    old: dict[str, Any] = {"state": "deleted"}
    if speaker:
        old = {
            "state": speaker.state.value,
            "phones": [*speaker.phones],
            "any_phone": speaker.any_phone,
            "phones_changed_at": format_iso(speaker.phones_changed_at),
            "enrolled_at": format_iso(speaker.enrolled_at),
            "suspension_reason": speaker.describe_suspension(),
        }
    return Proposal(action, speaker_id, arguments, old, new, compute_version(speaker))


def propose_entry_change(
    action: Action, entry: WatchlistEntry, new: dict[str, Any], **arguments: Any
) -> Proposal:
    old = {
        "call_id": entry.call_id,
        "marked_by": entry.marked_by,
        "voice_listed": not entry.is_replay,
    }
    return Proposal(action, None, arguments, old, new, repr(entry.marked_at))
