"""Call outcomes and their reasons."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto


class Outcome(StrEnum):
    """A verification ends in one of the first three, and an enrolment in one of the last two."""

    ACCEPT = "accept"
    REJECT = "reject"
    UNSURE = "unsure"
    ENROLLED = "enrolled"
    NOT_ENROLLED = "not_enrolled"


class Reason(StrEnum):
    VOICE_MATCH = "voice_match"

    VOICE_MISMATCH = "voice_mismatch"
    WRONG_WORD = "wrong_word"
    REPLAY = "replay"
    SYNTHETIC = "synthetic"
    WATCHLIST = "watchlist"
    SUSPENDED = "suspended"
    COOLING_OFF = "cooling_off"
    LOCKED = "locked"
    UNKNOWN_ID = "unknown_id"
    OPTED_OUT = "opted_out"
    EXPIRED = "expired"
    UNREGISTERED_PHONE = "unregistered_phone"
    SOURCE_LIMITED = "source_limited"
    ABANDONED = "abandoned"

    # Capture errors. None depends on a speaker model, so all may be disclosed to callers.
    NO_AUDIO = "no_audio"
    NO_SPEECH = "no_speech"
    TOO_QUIET = "too_quiet"
    TOO_LOUD = "too_loud"
    TOO_NOISY = "too_noisy"
    TOO_LONG = "too_long"
    INTERRUPTED = "interrupted"

    NO_ID = "no_id"
    ASKED_FOR_PERSON = "asked_for_person"
    SERVICE_ERROR = "service_error"
    PILOT = "pilot"

    # A call-back that ended before any word was requested.
    NOT_DIALLED = "not_dialled"
    DIAL_FAILED = "dial_failed"
    BUSY = "busy"
    NO_ANSWER = "no_answer"
    DIVERTED = "diverted"
    NO_KEYPRESS = "no_keypress"
    DECLINED = "declined"

    VOICE_STORED = "voice_stored"
    WRONG_CODE = "wrong_code"
    NO_CONSENT = "no_consent"
    SAME_WORDS = "same_words"
    UNEVEN_TAKES = "uneven_takes"


@dataclass(frozen=True)
class Decision:
    outcome: Outcome
    reason: Reason
    score: float | None = None
    threshold: float | None = None
    word_scores: tuple[tuple[str, float], ...] = ()


INTERNAL_ERROR = Decision(Outcome.UNSURE, Reason.SERVICE_ERROR)


class NextAction(Enum):
    """What a verification needs before it can decide."""

    ANOTHER_ROUND = auto()
    REQUEST_ID = auto()  # Two voiceprints on a shared phone both match.


@dataclass(frozen=True)
class CallResult:
    outcome: Outcome
    verdict_token: str | None  # Key for the verdict API; None if the decision is not stored.
    flagged: bool = False
