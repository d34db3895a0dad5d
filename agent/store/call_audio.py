"""Retained call audio, pilot labels, and the fraud watchlist with its speaker models."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from agent.records import WatchlistEntry
from agent.store import journal
from agent.store.database import acquire_locks
from agent.store.encryption import BytesByWord, pack_utterances, unpack_utterances
from agent.store.inserts import upsert_rows
from agent.store.journal import REPLAY, ChangeKind, record_change
from agent.store.schema import fraud_models, marks, pilot_labels, speakers, suspects
from agent.store.store import Store

# Audio is stored as one of the first two kinds. Staff can change it to one of the other two.
ACCEPTED, REJECTED, CONFIRMED, FRAUD = "accepted", "rejected", "confirmed", "fraud"
PILOT = "pilot"  # Retained as long as the call record.
IS_UNMARKED = suspects.c.kind.in_([ACCEPTED, REJECTED, CONFIRMED])


@dataclass(frozen=True)
class StoredAudio:
    ref: str  # The best-matching speaker.
    kind: str


def save_audio(
    store: Store, connection: Connection, call_id: str, ref: str, kind: str, audio: BytesByWord
) -> None:
    store.insert_value(connection, suspects, ref, kind, pack_utterances(audio), call_id)


def find_audio(connection: Connection, call_id: str) -> StoredAudio | None:
    query = sa.select(suspects.c.ref, suspects.c.kind).where(suspects.c.id == call_id)
    return next((StoredAudio(*row) for row in connection.execute(query)), None)


def read_audio(store: Store, connection: Connection, call_id: str) -> BytesByWord | None:
    row = connection.execute(suspects.select().where(suspects.c.id == call_id)).first()
    return unpack_utterances(store.decrypt_row(suspects, row)) if row else None


def set_audio_kind(store: Store, connection: Connection, call_id: str, kind: str) -> None:
    row = connection.execute(suspects.select().where(suspects.c.id == call_id)).one()
    ciphertext = store.encrypt_row(
        suspects, row.id, row.ref, kind, store.decrypt_row(suspects, row)
    )
    connection.execute(
        suspects.update().where(suspects.c.id == call_id).values(kind=kind, sealed=ciphertext)
    )


def delete_audio(connection: Connection, call_id: str) -> None:
    record_change(connection, ChangeKind.MARK, call_id)
    connection.execute(suspects.delete().where(suspects.c.id == call_id))


def delete_speaker_audio(connection: Connection, refs: Collection[str]) -> int:
    """Delete audio that may be from `refs`. Fraud audio is kept unless it is a replay."""
    is_replay = sa.exists().where(marks.c.call_id == suspects.c.id, marks.c.is_replay)
    is_own_audio = suspects.c.ref.in_(refs) & (IS_UNMARKED | is_replay | (suspects.c.kind == PILOT))
    labelled_calls = sa.select(pilot_labels.c.call_id).where(pilot_labels.c.ref.in_(refs))
    return sum(
        connection.execute(suspects.delete().where(condition)).rowcount
        for condition in (
            is_own_audio,
            suspects.c.id.in_(labelled_calls) & (suspects.c.kind == PILOT),
        )
    )


class Label(NamedTuple):
    call_id: str
    is_set: bool
    speaker_id: str | None  # None if the caller is not a registered speaker.


_SELECT_LABELS = (
    sa.select(suspects.c.id, pilot_labels.c.call_id.is_not(None), speakers.c.id)
    .select_from(
        suspects.outerjoin(pilot_labels).outerjoin(speakers, speakers.c.ref == pilot_labels.c.ref)
    )
    .where(suspects.c.kind == PILOT)
    .order_by(suspects.c.created_at)
)


def list_labels(connection: Connection, call_id: str | None = None) -> list[Label]:
    query = _SELECT_LABELS.where(suspects.c.id == call_id) if call_id else _SELECT_LABELS
    return [Label(*row) for row in connection.execute(query)]


def set_label(connection: Connection, call_id: str, ref: str | None) -> None:
    upsert_rows(connection, pilot_labels, [{"call_id": call_id, "ref": ref}])


def erase_pilot_audio(connection: Connection) -> int:
    record_change(connection, ChangeKind.PILOT_ERASURE, "")
    return connection.execute(suspects.delete().where(suspects.c.kind == PILOT)).rowcount


_MODEL_KIND = "model"
_SELECT_ENTRIES = (
    sa.select(
        marks.c.call_id,
        suspects.c.created_at,
        marks.c.voice,
        marks.c.marked_by,
        marks.c.marked_at,
        marks.c.is_replay,
        speakers.c.id,
    )
    .join_from(marks, suspects)
    .outerjoin(speakers, speakers.c.ref == suspects.c.ref)
    .order_by(marks.c.marked_at.desc(), marks.c.call_id)
)


def lock_watchlist(connection: Connection) -> None:
    """Lock the watchlist until the transaction ends."""
    acquire_locks(connection, "watchlist")


def add_watchlist_entry(
    store: Store, connection: Connection, call_id: str, voice_id: str, actor: str, is_replay: bool
) -> None:
    row = {"call_id": call_id, "voice": voice_id, "marked_by": actor, "is_replay": is_replay}
    record_change(connection, ChangeKind.MARK, call_id, REPLAY if is_replay else journal.FRAUD)
    upsert_rows(connection, marks, [row | {"marked_at": store.clock()}])


def find_watchlist_entry(connection: Connection, call_id: str) -> WatchlistEntry | None:
    rows = connection.execute(_SELECT_ENTRIES.where(marks.c.call_id == call_id))
    return next((WatchlistEntry(*row) for row in rows), None)


def list_watchlist_entries(
    connection: Connection, offset: int = 0, limit: int | None = None
) -> list[WatchlistEntry]:
    """Return a page of watchlist entries, newest first."""
    return [
        WatchlistEntry(*row)
        for row in connection.execute(_SELECT_ENTRIES.offset(offset).limit(limit))
    ]


_SELECT_VERSION = sa.select(
    sa.func.count().filter(marks.c.is_replay),
    sa.func.count(),
    sa.func.sum(marks.c.marked_at),
    sa.func.max(marks.c.voice),
)


def get_watchlist_version(connection: Connection) -> tuple[object, ...]:
    """Return a value that changes whenever an entry is added, updated or deleted."""
    return tuple(connection.execute(_SELECT_VERSION).one())


def group_calls_by_voice(connection: Connection) -> dict[str, list[str]]:
    """Return call IDs in marking order, excluding replays, which contain the victim's voice."""
    query = sa.select(marks.c.voice, marks.c.call_id).where(~marks.c.is_replay)
    calls_by_voice: dict[str, list[str]] = {}
    for voice, call_id in connection.execute(query.order_by(marks.c.marked_at, marks.c.call_id)):
        calls_by_voice.setdefault(voice, []).append(call_id)
    return calls_by_voice


def read_models(
    store: Store, connection: Connection, names: Collection[str]
) -> Iterator[tuple[str, bytes]]:
    for row in connection.execute(fraud_models.select().where(fraud_models.c.id.in_(names))).all():
        if data := store.try_decrypt_row(fraud_models, row):
            yield row.id, data


def save_model(
    store: Store,
    connection: Connection,
    name: str,
    voice_id: str,
    call_ids: Collection[str],
    data: bytes,
) -> None:
    """Replace the model of `voice_id`, unless one of `call_ids` has left the watchlist."""
    lock_watchlist(connection)
    marked_count = connection.scalar(
        sa.select(sa.func.count()).where(marks.c.call_id.in_(call_ids))
    )
    if marked_count == len(call_ids):
        delete_model(connection, voice_id)
        store.insert_value(connection, fraud_models, voice_id, _MODEL_KIND, data, name)


def delete_model(connection: Connection, voice_id: str) -> None:
    connection.execute(fraud_models.delete().where(fraud_models.c.ref == voice_id))
