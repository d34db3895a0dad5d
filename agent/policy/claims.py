"""Speakers, claim states, and the policy for each state.

A claim is an ID, or all speakers registered to the caller's phone number. Its state is fixed after
the first round, and only an OPEN claim is scored. Every other state produces the same dialogue as
a voice mismatch, so the state is not disclosed to the caller.
"""

import math
from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from agent.policy.decision import Reason
from agent.policy.lockout import LockoutStatus


class State(StrEnum):
    INVITED = "invited"
    ENROLLED = "enrolled"
    OPTED_OUT = "opted_out"
    EXPIRED = "expired"


@dataclass(frozen=True)
class Speaker:
    ref: str  # Keyed hash of the ID, used in logs and other tables.
    id: str
    state: State
    any_phone: bool
    created_at: float
    revision: str | None  # Random; regenerated when the recordings change. None with no voiceprint.
    enrolled_at: float | None
    consent_by: str | None
    refreshed_at: float | None  # when the model was last adapted
    used_at: float | None
    phones: tuple[str, ...]
    consent_wording: str | None = None  # Such as "ur:1a2b3c4d", if consent was given in a call.
    suspended_at: float | None = None  # The voiceprint cannot pass until staff resume it.
    suspension_reason: str | None = None
    reviewed_at: float | None = None  # when staff last resumed it
    id_suspended_at: float | None = None  # No voiceprint can pass until staff resume the ID.
    id_suspension_reason: str | None = None
    voice_changed_at: float | None = None  # the last enrolment or revert
    phones_changed_at: float | None = None

    @property
    def is_suspended(self) -> bool:
        return self.suspended_at is not None or self.id_suspended_at is not None

    def describe_suspension(self) -> str | None:
        return "; ".join(filter(None, (self.id_suspension_reason, self.suspension_reason))) or None

    def has_changed_since(self, since: float) -> bool:
        return any(at and at > since for at in (self.voice_changed_at, self.phones_changed_at))

    @property
    def can_be_called_back(self) -> bool:
        return self.state is State.ENROLLED and bool(self.phones) and not self.is_suspended

    def can_call_from(self, phone_number: str | None, is_callback: bool = False) -> bool:
        """A call-back needs a registered number, even if the speaker may call from any phone."""
        return (self.any_phone and not is_callback) or phone_number in self.phones


class ClaimState(Enum):
    OPEN = auto()
    LOCKED = auto()  # Temporarily or indefinitely; see `lockout`.
    ATTEMPTS_IN_USE = auto()  # Concurrent calls have reserved all remaining attempts.
    SUSPENDED = auto()
    COOLING_OFF = auto()  # The voiceprint or the phones changed within `cooling_off_hours`.
    UNREGISTERED_PHONE = auto()
    WORDS_CHANGED = auto()  # the speaker enrolled before the site changed its words
    UNKNOWN = auto()
    OPTED_OUT = auto()
    EXPIRED = auto()
    SOURCE_LIMITED = auto()  # the caller's number or host has failed too often


@dataclass(frozen=True)
class ClaimPolicy:
    reject_reason: Reason | None  # None if the score decides.
    should_count_attempt: bool  # a reject counts towards locking the claim
    should_count_source: bool  # a reject counts against the caller's number or host
    should_save_audio: bool  # A reject's utterances are saved for review.


# Only an open claim counts attempts, so an unregistered phone cannot lock the speaker out.
# Audio is saved only for a speaker who consented and can request erasure.
# A rate-limited source records nothing further, or it could fill the disk.
# fmt: off
CLAIM_POLICIES = {
    #                                       reject_reason              attempt source audio
    ClaimState.OPEN:            ClaimPolicy(None,                      True,   True,  True),
    ClaimState.LOCKED:          ClaimPolicy(Reason.LOCKED,             False,  True,  True),
    ClaimState.ATTEMPTS_IN_USE: ClaimPolicy(Reason.LOCKED,             False,  True,  True),
    ClaimState.SUSPENDED:       ClaimPolicy(Reason.SUSPENDED,          False,  True,  True),
    ClaimState.COOLING_OFF:     ClaimPolicy(Reason.COOLING_OFF,        False,  True,  True),
    ClaimState.UNREGISTERED_PHONE:     ClaimPolicy(Reason.UNREGISTERED_PHONE, False,  True,  True),
    ClaimState.WORDS_CHANGED:     ClaimPolicy(Reason.WRONG_WORD,         False,  True,  True),
    ClaimState.UNKNOWN:         ClaimPolicy(Reason.UNKNOWN_ID,         False,  True,  False),
    ClaimState.OPTED_OUT:       ClaimPolicy(Reason.OPTED_OUT,          False,  True,  False),
    ClaimState.EXPIRED:         ClaimPolicy(Reason.EXPIRED,            False,  True,  False),
    ClaimState.SOURCE_LIMITED:  ClaimPolicy(Reason.SOURCE_LIMITED,     False,  False, False),
}
# fmt: on

_UNENROLLED_STATES = {
    State.INVITED: ClaimState.UNKNOWN,
    State.OPTED_OUT: ClaimState.OPTED_OUT,
    State.EXPIRED: ClaimState.EXPIRED,
}


@dataclass(frozen=True)
class ClaimFacts:
    speaker: Speaker | None  # On a shared phone, any speaker with a voiceprint.
    lockout_status: LockoutStatus
    is_registered_phone: bool
    has_same_words: bool
    is_source_limited: bool
    cooling_off_since: float = math.inf


def compute_cooling_off_start(now: float, hours: float) -> float:
    """Return the time after which a change prevents an accept. With 0 `hours`, none does."""
    return now - 3600 * hours if hours else math.inf


def get_claim_state(facts: ClaimFacts) -> ClaimState:
    """Return the first state that applies, in order of precedence."""
    if facts.is_source_limited:
        return ClaimState.SOURCE_LIMITED
    state = get_speaker_state(facts.speaker, facts.is_registered_phone, facts.cooling_off_since)
    if state is not ClaimState.OPEN:
        return state
    if not facts.has_same_words:
        return ClaimState.WORDS_CHANGED
    if facts.lockout_status.locked:
        return ClaimState.LOCKED
    if not facts.lockout_status.attempts_left:
        return ClaimState.ATTEMPTS_IN_USE
    return ClaimState.OPEN


def get_speaker_state(
    speaker: Speaker | None, is_registered_phone: bool, cooling_off_since: float
) -> ClaimState:
    """Return the claim state as determined by the speaker alone."""
    if speaker is None:
        return ClaimState.UNKNOWN
    if speaker.is_suspended:
        return ClaimState.SUSPENDED
    if speaker.state in _UNENROLLED_STATES:
        return _UNENROLLED_STATES[speaker.state]
    if not is_registered_phone:
        return ClaimState.UNREGISTERED_PHONE
    is_cooling_off = speaker.has_changed_since(cooling_off_since)
    return ClaimState.COOLING_OFF if is_cooling_off else ClaimState.OPEN
