"""Call, audit and watchlist records, shared by all layers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from agent.audio.utterance import SignalQuality
from agent.policy.decision import Outcome, Reason

NOISY_SNR_DB = 22
STRONG_MATCH_SCORE = 4.2
# Scripts read CSV fields by index, so append new ones.
CSV_FIELDS = (
    *("id", "started_at", "outcome", "reason", "score", "threshold", "speaker", "ref"),
    *("source", "caller_name", "flagged", "sip_call_id", "pbx_call"),
)


def _drop_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


@dataclass(frozen=True)
class TimelineEvent:
    at: float  # Seconds since the start of the call.
    event: str
    source: str | None = None
    speaker: str | None = None
    word: str | None = None
    fault: str | None = None
    language: str | None = None


@dataclass(frozen=True)
class CallDetails:
    """The evidence behind a decision. docs/logs.md describes each field."""

    engine: str | None = None
    factors: tuple[str, ...] | None = None
    rounds: int | None = None
    quality: Mapping[str, SignalQuality] | None = None
    word_scores: Mapping[str, float] | None = None
    watchlist: str | None = None
    watchlist_score: float | None = None
    maybe_synthetic: bool | None = None
    attempts_left: int | None = None
    locked: bool | None = None  # This call caused the lockout.
    refreshed: bool | None = None
    confirmed_by: str | None = None
    pilot_reason: str | None = None  # The reason that would apply outside a pilot.
    site_model: str | None = None  # The ID of the snapshot that scored the call.
    voice_changed_at: str | None = None  # ISO 8601
    phones_changed_at: str | None = None
    possible_takeover: tuple[str, ...] | None = None  # The replaced factors that this call has.

    @property
    def flagged(self) -> bool:
        """Whether the call needs fraud review, regardless of its outcome."""
        return self.watchlist is not None or bool(self.maybe_synthetic)

    @property
    def watchlist_strength(self) -> str:
        """The match category. A same-phone target trial scores about 5."""
        return "strong_match" if (self.watchlist_score or 0) >= STRONG_MATCH_SCORE else "weak_match"

    def add_match(self, call_id: str, score: float) -> Self:
        return replace(self, watchlist=call_id, watchlist_score=round(score, 2))

    @property
    def was_noisy(self) -> bool:
        """Whether noise or interfering speech was enough to lower the score of most words."""
        measured = (self.quality or {}).values()
        return (
            sum(min(q.snr_db, q.talker_below_db or 99) < NOISY_SNR_DB for q in measured)
            > len(measured) / 2
        )

    def to_json(self) -> dict[str, Any]:
        """Return the fields that are not None, and `watchlist` even if it is."""
        fields = _drop_nulls(vars(self)) | {"watchlist": self.watchlist}
        if self.quality:
            fields["quality"] = {word: vars(quality) for word, quality in self.quality.items()}
        return fields

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        converted = dict(fields)
        if "quality" in fields:
            converted["quality"] = {
                word: SignalQuality(**quality) for word, quality in fields["quality"].items()
            }
        for name in fields.keys() & {"factors", "possible_takeover"}:
            converted[name] = tuple(fields[name])
        return cls(**converted)


@dataclass(frozen=True)
class CallRecord:
    id: str
    sip_call_id: str
    server: str
    source: str  # a masked number, or the SIP host
    caller_name: str
    started_at: float
    changed_at: float
    ended_at: float | None = None
    ref: str | None = None  # Of the claimed or accepted speaker.
    speaker: str | None = None  # The masked speaker ID.
    outcome: Outcome | None = None
    reason: Reason | None = None
    score: float | None = None
    threshold: float | None = None
    decided_at: float | None = None
    details: CallDetails = field(default_factory=CallDetails)
    timeline: tuple[TimelineEvent, ...] = ()
    pbx_call: str | None = None  # The PBX's call ID.
    phone_ref: str | None = None  # The keyed hash of the asserted phone number.
    flagged: bool = False  # A copy of details.flagged.

    def dump_details(self) -> dict[str, Any]:
        """Return the details and timeline in their stored and exported JSON form."""
        return self.details.to_json() | {"timeline": [_drop_nulls(vars(s)) for s in self.timeline]}


@dataclass(frozen=True)
class CallQuery:
    ref: str | None = None
    outcome: str | None = None
    reason: str | None = None
    flagged: bool = False
    since: float | None = None
    before: float | None = None
    phone_ref: str | None = None
    speaker_phones: tuple[str, ...] = ()  # Calls from these with no speaker also match.


@dataclass(frozen=True)
class AuditQuery:
    ref: str | None = None
    actor: str | None = None
    action: str | None = None
    since: float | None = None
    before: float | None = None
    is_changes_only: bool = False


@dataclass(frozen=True)
class CallCount:
    period: float  # The start of the period.
    outcome: str
    reason: str
    calls: int


@dataclass(frozen=True)
class AuditEntry:
    at: float
    actor: str
    action: str
    speaker_id: str | None  # None once the speaker has been deleted
    detail: str
    id: str


class Cursor(NamedTuple):
    """The timestamp and the ID of the last call or audit entry that a client has read."""

    at: float
    id: str


@dataclass(frozen=True)
class PageRequest:
    limit: int
    cursor: Cursor | None
    is_newest_first: bool


@dataclass(frozen=True)
class Page[Row]:
    rows: list[Row]
    next_cursor: Cursor | None


@dataclass(frozen=True)
class WatchlistEntry:
    """A call on the watchlist."""

    call_id: str
    called_at: float
    voice: str  # Shared by all calls of one fraudster.
    marked_by: str
    marked_at: float
    is_replay: bool  # The audio is the victim's, so it is excluded from screening.
    claimed_id: str | None  # None if the speaker has been deleted.
