"""Stored speakers, their phone numbers, and single-use enrolment codes, stored as keyed hashes."""

import hmac
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from agent.errors import NotFound
from agent.identifiers import CODE_LENGTH
from agent.policy.claims import Speaker, State
from agent.store.database import acquire_locks
from agent.store.inserts import insert_rows, upsert_rows
from agent.store.journal import ANY_PHONE, OPTED_OUT, ChangeKind, record_change
from agent.store.schema import changes, codes, phones, speakers, suspensions
from agent.store.store import Store


class Registration(NamedTuple):
    """The speaker fields that staff provide: everything except the voiceprint."""

    ref: str
    id: str
    state: State
    any_phone: bool
    created_at: float
    phones_changed_at: float | None
    phones: tuple[str, ...]


_SELECT_WITH_PHONES = sa.select(
    speakers,
    phones.c.number,
    suspensions.c.at.label("id_suspended_at"),
    suspensions.c.reason.label("id_suspension_reason"),
).select_from(
    speakers.outerjoin(phones).outerjoin(suspensions, suspensions.c.ref == speakers.c.ref)
)
_SELECT_BY_REFS = _SELECT_WITH_PHONES.where(
    speakers.c.ref.in_(sa.bindparam("refs", expanding=True))
)
_SELECT_OPT_OUTS = changes.select().where(
    changes.c.kind == ChangeKind.ERASURE.value,
    changes.c.subject.in_(sa.bindparam("refs", expanding=True)),
    changes.c.value == OPTED_OUT,
)
_SELECT_PHONES = sa.select(phones).where(
    phones.c.number.in_(sa.bindparam("numbers", expanding=True))
)


def fetch_speakers(connection: Connection, refs: Sequence[str]) -> dict[str, Speaker]:
    rows = defaultdict(list)
    for row in connection.execute(_SELECT_BY_REFS, {"refs": refs}):
        rows[row.ref].append(row)
    result = {}
    for ref, group in rows.items():
        fields = group[0]._asdict()
        del fields["number"]
        fields["phones"] = tuple(sorted(row.number for row in group if row.number))
        fields["state"] = State(fields["state"])
        result[ref] = Speaker(**fields)
    return result


def find_journalled_opt_outs(connection: Connection, ids: Mapping[str, str]) -> dict[str, Speaker]:
    """Return those of `ids`, by ref, who opted out after a restored backup that lacked their ID."""
    return {
        row.subject: Speaker(
            row.subject,
            ids[row.subject],
            State.OPTED_OUT,
            False,
            row.version,
            None,
            None,
            None,
            None,
            None,
            (),
        )
        for row in connection.execute(_SELECT_OPT_OUTS, {"refs": [*ids]})
    }


def get_refs_by_phone(
    connection: Connection, phone_numbers: Sequence[str]
) -> defaultdict[str, set[str]]:
    """Return the refs of the speakers registered on each phone number."""
    result = defaultdict(set)
    for row in connection.execute(_SELECT_PHONES, {"numbers": phone_numbers}):
        result[row.number].add(row.ref)
    return result


def list_by_phone(connection: Connection, phone_number: str) -> list[Speaker]:
    refs = [*get_refs_by_phone(connection, [phone_number])[phone_number]]
    return sorted(fetch_speakers(connection, refs).values(), key=lambda speaker: speaker.id)


def list_speakers(
    store: Store, after: str = "", prefix: str = "", limit: int = 100, state: State | None = None
) -> list[Speaker]:
    """Return up to `limit` speakers with IDs greater than `after`, ordered by ID."""
    query = sa.select(speakers.c.ref).where(speakers.c.id > after)
    if prefix:
        # A range uses the index under any collation, which LIKE does not.
        query = query.where(speakers.c.id.between(prefix, prefix + "Z" * 20))
    if state:
        query = query.where(speakers.c.state == state)
    with store.read() as connection:
        refs = connection.scalars(query.order_by(speakers.c.id).limit(limit)).all()
        result = fetch_speakers(connection, refs)
    return [result[ref] for ref in refs]


def iterate_irregular_ids(connection: Connection, lengths: Sequence[int]) -> Iterable[str]:
    """Return the enrolled or invited IDs that have a letter, or a length not in `lengths`."""
    speaker_id = speakers.c.id
    is_irregular = sa.func.lower(speaker_id) != speaker_id
    if lengths:
        is_irregular |= sa.func.length(speaker_id).not_in(lengths)
    is_active = speakers.c.state.in_([State.ENROLLED, State.INVITED])
    return connection.scalars(sa.select(speaker_id).where(is_irregular, is_active))


def get_zero_padded_id_lengths(connection: Connection) -> set[int]:
    """Return the lengths of the stored IDs that start with 0."""
    query = sa.select(sa.func.length(speakers.c.id)).where(speakers.c.id < "1").distinct()
    return set(connection.scalars(query))


def get_speaker_id(connection: Connection, ref: str | None) -> str | None:
    return connection.scalar(sa.select(speakers.c.id).where(speakers.c.ref == ref))


def find_speaker(store: Store, connection: Connection, speaker_id: str) -> Speaker:
    ref = store.get_ref(speaker_id)
    if speaker := fetch_speakers(connection, [ref]).get(ref):
        return speaker
    raise NotFound(f"there is no speaker {speaker_id}")


def lock_speaker(store: Store, connection: Connection, speaker_id: str) -> Speaker:
    """Return the speaker, locked until the transaction ends, or raise NotFound."""
    acquire_locks(connection, store.get_ref(speaker_id))
    return find_speaker(store, connection, speaker_id)


def register_speakers(
    connection: Connection, entries: Sequence[Registration], existing_refs: Collection[str]
) -> None:
    """Upsert speakers and replace the phones of `existing_refs`. Voiceprints are unchanged."""
    upsert_rows(
        connection,
        speakers,
        [dict(zip(Registration._fields[:-1], e, strict=False)) for e in entries],
    )
    previous: dict[str, set[str]] = {ref: set() for ref in existing_refs}
    for row in connection.execute(
        phones.delete().where(phones.c.ref.in_(existing_refs)).returning(phones)
    ):
        previous[row.ref].add(row.number)
    for entry in entries:
        if entry.ref in previous and (not entry.phones or previous[entry.ref] != {*entry.phones}):
            allowed = (ANY_PHONE,) if entry.any_phone else entry.phones
            record_change(connection, ChangeKind.PHONES, entry.ref, *allowed)
    insert_rows(
        connection, phones, [{"number": n, "ref": e.ref} for e in entries for n in e.phones]
    )


def set_phones(
    connection: Connection, ref: str, phone_numbers: Collection[str], any_phone: bool
) -> None:
    """Replace the phones during a restore. Unlike `register_speakers`, this is not journalled."""
    connection.execute(phones.delete().where(phones.c.ref == ref))
    insert_rows(connection, phones, [{"number": number, "ref": ref} for number in phone_numbers])
    update_speaker(connection, ref, any_phone=any_phone)


def delete_speaker(connection: Connection, ref: str) -> None:
    connection.execute(speakers.delete().where(speakers.c.ref == ref))


_UPDATE_SPEAKER = speakers.update().where(speakers.c.ref == sa.bindparam("who"))


def update_speaker(connection: Connection, ref: str, **values: object) -> None:
    connection.execute(_UPDATE_SPEAKER, {"who": ref, **values})


def generate_revision() -> str:
    return secrets.token_hex(16)


MAX_CODE_DAYS = 90
MAX_CODE_GUESSES = 5
_MIN_CODE = 10 ** (CODE_LENGTH - 1)


def _hash_code(store: Store, ref: str, code: str) -> str:
    return store.compute_digest("code", f"{ref}:{code}")


class EnrolmentCode(NamedTuple):
    ref: str
    code: str
    digest: str


def generate_code(store: Store, ref: str) -> EnrolmentCode:
    # No leading zero, which a spreadsheet of codes would drop.
    code = str(_MIN_CODE + secrets.randbelow(9 * _MIN_CODE))
    return EnrolmentCode(ref, code, _hash_code(store, ref, code))


def save_codes(
    connection: Connection, new_codes: Sequence[EnrolmentCode], replaces: bool, expires_at: float
) -> None:
    """Store `new_codes`, replacing any earlier code of the same speakers."""
    common = {
        "replaces": replaces,
        "expires_at": expires_at,
        "guesses_left": MAX_CODE_GUESSES,
        "is_suspended": False,
    }
    upsert_rows(
        connection,
        codes,
        [{"ref": code.ref, "digest": code.digest, **common} for code in new_codes],
    )


def check_code(store: Store, connection: Connection, ref: str, code: str) -> bool:
    """Return whether `code` is valid. A mismatch decrements `guesses_left`."""
    acquire_locks(connection, ref)
    row = connection.execute(codes.select().where(codes.c.ref == ref)).first()
    if not row or row.guesses_left <= 0 or row.expires_at <= store.clock():
        return False
    if hmac.compare_digest(row.digest, _hash_code(store, ref, code)):
        return True
    update = codes.update().where(codes.c.ref == ref).values(guesses_left=row.guesses_left - 1)
    connection.execute(update)
    return False


def consume_code(
    store: Store, connection: Connection, ref: str, code: str, is_replacing: bool
) -> bool:
    """Delete a code that passed `check_code`. Only one concurrent call returns True."""
    statement = codes.delete().where(
        codes.c.ref == ref, codes.c.digest == _hash_code(store, ref, code)
    )
    if is_replacing:
        statement = statement.where(codes.c.replaces)
    return connection.execute(statement).rowcount == 1


def get_code_expiry(connection: Connection, ref: str, now: float) -> float | None:
    is_valid = (codes.c.ref == ref) & (codes.c.expires_at > now) & (codes.c.guesses_left > 0)
    return connection.scalar(sa.select(codes.c.expires_at).where(is_valid))


def is_code_exhausted(connection: Connection, ref: str) -> bool:
    return connection.scalar(sa.select(codes.c.guesses_left).where(codes.c.ref == ref)) == 0


def is_code_valid(store: Store, connection: Connection, ref: str, code: str) -> bool:
    """Return whether a newly issued `code` is valid, without consuming a guess."""
    query = sa.select(codes.c.ref).where(
        codes.c.ref == ref, codes.c.digest == _hash_code(store, ref, code)
    )
    return bool(connection.scalar(query) and get_code_expiry(connection, ref, store.clock()))


def cancel_code(connection: Connection, ref: str) -> None:
    connection.execute(codes.delete().where(codes.c.ref == ref))
