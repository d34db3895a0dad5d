"""Request and response models of the API."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer

from agent.formatting import format_iso
from agent.policy.approvals import Action, RequestState
from agent.policy.claims import State
from agent.policy.decision import Outcome, Reason
from agent.policy.roles import Role

Timestamp = Annotated[
    float, PlainSerializer(format_iso, return_type=str), Field(description="ISO 8601, in UTC.")
]


class CallOut(BaseModel):
    """A call record. It also has the other fields of a `decision` log line, and a timeline."""

    model_config = ConfigDict(extra="allow")
    id: str
    sip_call_id: str
    pbx_call: str | None = Field(description="From X-Pehchan-Call.")
    started_at: str
    ended_at: str | None
    source: str
    speaker: str | None = Field(description="Masked.")
    speaker_ref: str | None
    outcome: Outcome | None
    reason: Reason | None
    score: float | None
    threshold: float | None
    flagged: bool = Field(
        description="The voice matches the watchlist, or may be synthetic. Never true of an accept."
    )
    next_step: str | None


class Verdict(CallOut):
    speaker_id: str | None = Field(description="Who the caller is. Null unless they were accepted.")
    claimed_id: str | None = Field(description="Who they said they were, if that is a speaker.")
    voice_changed_at: str | None = Field(None, description="The last enrolment or revert.")
    phones_changed_at: str | None = None
    possible_takeover: list[str] | None = Field(
        None, description="A rejected caller has the ID's previous `phone` or `voice`."
    )


class SpeakerOut(BaseModel):
    id: str
    ref: str
    state: State
    phones: list[str]
    any_phone: bool
    enrolled_at: Timestamp | None
    consent_by: str | None
    consent_wording: str | None
    refreshed_at: Timestamp | None
    used_at: Timestamp | None
    suspended_at: Timestamp | None
    suspension_reason: str | None
    reviewed_at: Timestamp | None
    id_suspended_at: Timestamp | None = Field(
        description="Null if only the voiceprint is suspended."
    )
    voice_changed_at: Timestamp | None
    phones_changed_at: Timestamp | None


class ProfileOut(SpeakerOut):
    locked: bool
    locked_until: Timestamp | None
    phone_locked: bool
    phone_blocked: bool
    attempts_left: int
    code_guessed_out: bool
    code_expires_at: Timestamp | None
    previous: dict[str, Any] | None = Field(description="The values that a revert would restore.")


class ApprovalOut(BaseModel):
    number: int
    state: RequestState
    action: Action
    speaker_id: str | None = Field(description="Null for a watchlist entry.")
    old: dict[str, Any]
    new: dict[str, Any] = Field(description="Only the values that the change sets.")
    requested_by: str
    requested_at: Timestamp
    expires_at: Timestamp
    decided_by: str | None
    decided_at: Timestamp | None


class ApprovedOut(BaseModel):
    id: str | None = Field(description="The speaker's ID.")
    code: str | None = Field(description="The enrolment code, if the change issued one.")


class TallyOut(BaseModel):
    period: Timestamp
    outcome: str
    reason: str
    calls: int


class MarkOut(BaseModel):
    call_id: str
    called_at: Timestamp
    voice: str = Field(description="The same for all the calls of one fraudster.")
    marked_by: str
    marked_at: Timestamp
    is_replay: bool
    claimed_id: str | None = Field(description="Masked.")


class SuspensionOut(BaseModel):
    suspended_id: str = Field(description="The speaker whose enrolment matches the marked call.")


class AuditOut(BaseModel):
    id: str = Field(description="The same as in the `audit` log event.")
    at: Timestamp
    actor: str
    action: str
    speaker_id: str | None
    detail: str


class Phones(BaseModel):
    model_config = ConfigDict(extra="forbid")
    phones: list[str] = []
    any_phone: bool = False


class Invite(Phones):
    id: str = Field(description="A string, since leading zeros count.")
    replace: bool = Field(False, description="Re-enrol a speaker who has a voice.")
    opt_in: bool = Field(False, description="Undo an opt-out, at the customer's request.")
    days: int = Field(1, description="How long the code is good for.")


class Suspension(BaseModel):
    model_config = ConfigDict(extra="forbid")
    reason: str = Field(description="It stays in the audit trail.")


class Revert(BaseModel):
    model_config = ConfigDict(extra="forbid")
    mark_voice: bool = Field(False, description="Add the removed voice to the watchlist.")


class AccountOut(BaseModel):
    name: str
    role: Role
    kind: str = Field(description="`password`, `sso` or `key`.")
    must_change: bool
    can_listen: bool | None
    has_totp: bool
    expires_at: Timestamp | None
    networks: list[str]


class AccountChange(BaseModel):
    model_config = ConfigDict(extra="forbid")
    role: Role | None = None
    password: str | None = Field(None, description="It must be changed at the next log-in.")
    unlock: bool = False
    reset_totp: bool = Field(False, description="Remove the second factor, and end all sessions.")
    can_listen: bool | None = Field(None, description="If null, the role decides.")


class NewAccount(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str
    role: Role
    password: str | None = Field(None, description="With none, an API key is made.")
    days: int | None = Field(None, description="The API key expires after this many days.")
    networks: list[str] = Field([], description="The API key works only from these networks.")
    can_listen: bool | None = Field(None, description="If null, the role decides.")
