"""Changes that need a second approver, and who is independent enough to approve them."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

REQUEST_TTL_S = 24 * 3600
INDEPENDENCE_WINDOW_S = 7 * 86400


class Action(StrEnum):
    PHONES = "phones"
    RE_ENROL = "re_enrol"  # Any enrolment code for an ID that has, or once had, a voiceprint.
    RESUME = "resume"
    CONFIRM = "confirm"
    REVERT = "revert"
    UNMARK_FRAUD = "unmark_fraud"
    MARK_RECORDING = "mark_recording"  # of a call whose voice is listed, which unlists that voice
    MERGE_VOICE = "merge_voice"  # A call that did not match an entry joins it, and so dilutes it.


class RequestState(StrEnum):
    PENDING = "pending"
    APPROVED = "approved"
    DENIED = "denied"
    EXPIRED = "expired"
    FAILED = "failed"  # Its subject changed before the approval.


@dataclass(frozen=True)
class Proposal:
    """A change that needs approval. Each value must be unchanged by a JSON round trip."""

    action: Action
    speaker_id: str | None  # None for a watchlist entry
    arguments: dict[str, Any]  # The input from which the change is executed.
    old: dict[str, Any]
    new: dict[str, Any]
    version: str  # The state of the subject, which must be the same at the approval.


@dataclass(frozen=True)
class ApprovalRequest:
    number: int
    proposal: Proposal
    requested_by: str
    requested_at: float
    state: RequestState = RequestState.PENDING
    decided_by: str | None = None
    decided_at: float | None = None

    @property
    def expires_at(self) -> float:
        return self.requested_at + REQUEST_TTL_S


def find_controllers(name: str, grants: Collection[tuple[str, str]]) -> set[str]:
    """Return `name` and every account that may know its secret, directly or transitively.

    In each pair of `grants`, the first account created the second or reset its password or TOTP.
    """
    controllers = {name}
    while parents := {actor for actor, target in grants if target in controllers} - controllers:
        controllers |= parents
    return controllers


def are_independent(requester: str, approver: str, grants: Collection[tuple[str, str]]) -> bool:
    """Return whether no one account controls both `requester` and `approver`."""
    return find_controllers(requester, grants).isdisjoint(find_controllers(approver, grants))
