"""The inputs of a dialogue, from the site's settings and the SIP INVITE."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from agent.policy.decision import CallResult, Outcome


@dataclass(frozen=True)
class Destinations:
    accept: str | None = None
    reject: str | None = None
    unsure: str | None = None
    human_agent: str | None = None
    flagged: str | None = None
    enrolled: str | None = None

    def get_target(self, result: CallResult) -> str | None:
        by_outcome = {
            Outcome.ACCEPT: self.accept,
            Outcome.REJECT: self.reject,
            Outcome.UNSURE: self.unsure,
            Outcome.ENROLLED: self.enrolled,
        }
        return (result.flagged and self.flagged) or by_outcome.get(result.outcome)


@dataclass(frozen=True)
class DialogueConfig:
    words: Sequence[str]
    destinations: Destinations = field(default_factory=Destinations)
    id_lengths: Sequence[int] = ()
    languages: Sequence[str] = ("ur",)  # The first is the default. Several enable a menu.
    is_pilot: bool = False


@dataclass(frozen=True)
class IvrParameters:
    """Values that the bank's IVR has collected, so their prompts are skipped."""

    speaker_id: str | None = None
    code: str | None = field(default=None, repr=False)
    language: str | None = None


@dataclass(frozen=True)
class CallInfo:
    sip_call_id: str
    host: str
    phone_number: str | None  # Set only if asserted by a trunk.
    caller_name: str
    ivr_parameters: IvrParameters
    pbx_call: str | None = None
    is_callback: bool = False  # We dialled the call. No INVITE can set this.
