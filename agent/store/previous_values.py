"""Replaced enrolments and phones, encrypted, which are kept for RETENTION_S.

Every replacement adds a row, so a second change cannot evict the customer's values.
"""

import json
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from agent.errors import IntegrityError
from agent.policy.claims import Speaker
from agent.store import enrolments, speakers
from agent.store.encryption import BytesByWord, pack_utterances, unpack_utterances
from agent.store.journal import ChangeKind, record_change
from agent.store.schema import previous_values
from agent.store.store import DAY_S, Store

RETENTION_S = 30 * DAY_S
_PHONES, _VOICE = "phones", "voice"
# The columns of `speakers` that a revert restores.
_VOICE_COLUMNS = ("enrolled_at", "consent_by", "consent_wording", "reviewed_at")
_SELECT_VALUES = (
    previous_values.select()
    .where(
        previous_values.c.ref == sa.bindparam("who"),
        previous_values.c.created_at > sa.bindparam("since"),
    )
    .order_by(previous_values.c.created_at.desc())
)


@dataclass(frozen=True)
class PreviousPhones:
    id: str
    replaced_at: float
    phones: list[str]
    any_phone: bool


@dataclass(frozen=True)
class PreviousVoice:
    id: str
    replaced_at: float
    columns: dict[str, Any]
    suspension_reason: str | None  # None unless this voiceprint was suspended
    engine: str  # The version that computed `embeddings`.
    audio: BytesByWord
    fingerprints: BytesByWord
    embeddings: BytesByWord  # Empty if none were stored.


type PreviousValue = PreviousPhones | PreviousVoice


def _insert_value(
    store: Store,
    connection: Connection,
    ref: str,
    kind: str,
    fields: dict[str, Any],
    **arrays: BytesByWord,
) -> None:
    parts = {name: [pack_utterances(by_word)] for name, by_word in arrays.items()}
    data = pack_utterances(parts | {"fields": [json.dumps(fields).encode()]})
    now = store.compute_latest_time(connection, previous_values, ref)
    store.insert_value(connection, previous_values, ref, kind, data, columns={"created_at": now})


def save_phones(store: Store, connection: Connection, speaker: Speaker) -> None:
    fields = {"phones": speaker.phones, "any_phone": speaker.any_phone}
    _insert_value(store, connection, speaker.ref, _PHONES, fields)


def save_voice(store: Store, connection: Connection, ref: str, engine: str) -> None:
    """Keep the speaker's current enrolment, if it is intact. Adaptations are not kept."""
    speaker = speakers.fetch_speakers(connection, [ref])[ref]
    if not speaker.revision:
        return
    try:
        audio = enrolments.read_recordings(store, connection, ref)[0]
    except IntegrityError:  # Re-enrolment must still repair it.
        return
    fields = {
        "columns": {name: getattr(speaker, name) for name in _VOICE_COLUMNS},
        "suspension_reason": speaker.suspension_reason,
        "engine": engine,
    }
    _insert_value(
        store,
        connection,
        ref,
        _VOICE,
        fields,
        audio=audio,
        fingerprints=enrolments.read_fingerprints(store, connection, ref).enrolment,
        embeddings=enrolments.read_embeddings(store, connection, ref, engine) or {},
    )


def read_values(store: Store, connection: Connection, ref: str) -> list[PreviousValue]:
    """Return the intact values that were replaced within RETENTION_S, newest first."""
    values: list[PreviousValue] = []
    parameters = {"who": ref, "since": store.clock() - RETENTION_S}
    for row in connection.execute(_SELECT_VALUES, parameters).all():
        if data := store.try_decrypt_row(previous_values, row):
            parts = unpack_utterances(data)
            fields = json.loads(parts.pop("fields")[0])
            fields |= {name: unpack_utterances(packed) for name, (packed,) in parts.items()}
            value_type = PreviousVoice if row.kind == _VOICE else PreviousPhones
            values.append(value_type(row.id, row.created_at, **fields))
    return values


def delete_value(connection: Connection, value_id: str) -> None:
    record_change(connection, ChangeKind.REVERT, value_id)
    connection.execute(previous_values.delete().where(previous_values.c.id == value_id))
