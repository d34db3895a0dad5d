"""The interface through which a dialogue verifies or enrols a caller. It knows nothing of SIP."""

from dataclasses import dataclass
from typing import Protocol

from agent.audio.utterance import Utterance
from agent.policy.decision import CallResult, NextAction, Reason


class ServiceError(Exception):
    """Raised by any method of VerificationService except `abort_call` and `log_event`."""


@dataclass(frozen=True)
class NumberStatus:
    has_enrolled: bool
    invited_ids: list[str]  # These speakers have an enrolment code and no voiceprint.


class VerificationService(Protocol):
    """One instance holds one call's claim and utterances, and stores exactly one decision."""

    def log_event(self, event: str, **fields: str) -> None: ...

    def look_up_number(self) -> NumberStatus:
        """Look up the speakers registered to the phone number asserted by a trunk."""

    def begin_verification(self, speaker_id: str | None) -> None:
        """If `speaker_id` is None, the phone number is the identity claim."""

    def submit_utterance(self, word: str, utterance: Utterance) -> None: ...

    def discard_utterance(self, word: str) -> None:
        """Discard the latest utterance of `word`, which came from an interfering speaker."""

    def score_rounds(self) -> CallResult | NextAction: ...

    def select_speaker(self, speaker_id: str) -> CallResult: ...

    def begin_enrolment(self) -> None: ...

    def check_code(self, speaker_id: str, code: str) -> bool: ...

    def record_consent(self, language: str) -> None:
        """Record agreement to the consent prompt of `language`."""

    def check_quality(self) -> Reason | None:
        """If the enrolment utterances fail the quality check, drop them and return the reason."""

    def drop_outlier(self) -> str | None:
        """Drop an outlier utterance and return the word to record again, if any."""

    def complete_enrolment(self) -> CallResult: ...

    def abort_call(self, reason: Reason) -> CallResult | None:
        """End the call early. Return None if the caller hung up before making a claim."""
