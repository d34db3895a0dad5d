"""Identity claims, by ID or asserted phone number, and rate limits per call source."""

from dataclasses import dataclass

from agent.policy.claims import Speaker, State
from agent.redaction import mask_number
from agent.store import attempts, speakers
from agent.store.database import Connection
from agent.store.store import Store


@dataclass(frozen=True)
class Claim:
    speakers: tuple[Speaker, ...]  # Empty for an unknown ID. Several on a shared phone.
    speaker_id: str | None  # None on a shared phone
    subject: str  # The key under which failures are counted.
    is_by_number: bool


def claim_by_id(store: Store, speaker_id: str) -> Claim:
    ref = store.get_ref(speaker_id)
    with store.read() as connection:
        return Claim(
            (*speakers.fetch_speakers(connection, [ref]).values(),), speaker_id, ref, False
        )


def claim_by_number(store: Store, phone_number: str | None) -> Claim | None:
    """Return None unless an enrolled speaker has registered `phone_number`."""
    if phone_number is None:
        return None
    with store.read() as connection:
        holders = [
            s for s in speakers.list_by_phone(connection, phone_number) if s.state is State.ENROLLED
        ]
    if len(holders) > 1:
        # A shared phone's failures cannot be attributed, so they count against the number.
        return Claim((*holders,), None, store.hash_shared_phone(phone_number), True)
    return Claim((*holders,), holders[0].id, holders[0].ref, True) if holders else None


def list_invited_ids(store: Store, phone_number: str | None) -> list[str]:
    """Return the IDs on `phone_number` that have a valid code and no voiceprint."""
    if phone_number is None:
        return []
    with store.read() as connection:
        invited = [
            s for s in speakers.list_by_phone(connection, phone_number) if s.state is State.INVITED
        ]
        return [s.id for s in invited if speakers.get_code_expiry(connection, s.ref, store.clock())]


@dataclass(frozen=True)
class CallSource:
    host: str
    phone_number: str | None = None  # Set only if asserted by a trunk or `actor`, or dialled by us.
    is_callback: bool = False
    actor: str | None = None  # The account that sent the audio over HTTP.

    def __str__(self) -> str:
        return mask_number(self.phone_number) if self.phone_number else self.host

    def is_limited(self, store: Store, connection: Connection) -> bool:
        if self.is_callback:  # Or calls with a forged caller ID could block the call-back too.
            return False
        settings = store.settings
        limit = (
            settings.number_failures_per_hour
            if self.phone_number
            else settings.host_failures_per_hour
        )
        since = store.clock() - 3600
        return attempts.count_failures_since(connection, self._get_subject(store), since) >= limit

    def count_failure(self, store: Store, connection: Connection, event_id: str) -> None:
        attempts.record_source_failure(
            connection, self._get_subject(store), event_id, store.clock()
        )

    def _get_subject(self, store: Store) -> str:
        return store.hash_source(self.phone_number or self.host)
