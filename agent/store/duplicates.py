"""Pairs of speakers who may share a voice, and the sketches that shortlist them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import Connection

from agent.store.database import acquire_locks
from agent.store.inserts import insert_missing
from agent.store.schema import duplicates, sketches, speakers
from agent.store.store import Store

_PAGE_SIZE = 2000


@dataclass(frozen=True)
class DuplicatePair:
    id: str
    other_id: str
    score: float
    found_at: float
    reviewed_by: str | None


def list_unscreened(connection: Connection, kind: str, limit: int) -> dict[str, float]:
    """Return the enrolment times, by ref, of enrolled speakers with no sketch of `kind`."""
    has_sketch = sa.exists().where(sketches.c.ref == speakers.c.ref, sketches.c.kind == kind)
    query = sa.select(speakers.c.ref, speakers.c.enrolled_at)
    query = query.where(speakers.c.revision.is_not(None), ~has_sketch).limit(limit)
    return {row.ref: row.enrolled_at for row in connection.execute(query)}


def iterate_sketches(store: Store, kind: str) -> Iterator[dict[str, bytes]]:
    """Yield pages of non-empty sketches by ref, each read in its own transaction."""
    query = sketches.select().where(sketches.c.kind == kind).order_by(sketches.c.id)
    last_id = ""
    while True:
        with store.read() as connection:
            rows = connection.execute(query.where(sketches.c.id > last_id).limit(_PAGE_SIZE)).all()
        if not rows:
            return
        yield {row.ref: data for row in rows if (data := store.try_decrypt_row(sketches, row))}
        last_id = rows[-1].id


def save_screening(
    store: Store,
    connection: Connection,
    kind: str,
    sketch_by_ref: Mapping[str, bytes],
    pairs: Sequence[tuple[str, str, float]],
    enrolled_at: Mapping[str, float],
) -> None:
    """Save all but the results for enrolments that have changed since `enrolled_at` was read."""
    acquire_locks(connection, *enrolled_at)
    current = read_enrolment_times(connection, [*enrolled_at])
    valid = {ref for ref in current if current[ref] == enrolled_at[ref]}
    screened = [ref for ref in sketch_by_ref if ref in valid]
    connection.execute(sketches.delete().where(sketches.c.ref.in_(screened)))
    for ref in screened:
        store.insert_value(connection, sketches, ref, kind, sketch_by_ref[ref], ref)
    rows = [
        {"ref": min(refs), "other_ref": max(refs), "score": score, "found_at": store.clock()}
        for *refs, score in pairs
        if valid.issuperset(refs)
    ]
    insert_missing(connection, duplicates, rows)


def read_enrolment_times(connection: Connection, refs: Sequence[str]) -> dict[str, float]:
    query = sa.select(speakers.c.ref, speakers.c.enrolled_at).where(speakers.c.ref.in_(refs))
    return {row.ref: row.enrolled_at for row in connection.execute(query) if row.enrolled_at}


def count_enrolled(connection: Connection) -> int:
    return connection.scalar(sa.select(sa.func.count(speakers.c.revision))) or 0


def list_pairs(connection: Connection, offset: int, limit: int | None) -> list[DuplicatePair]:
    """Return unreviewed pairs first, and then the newest first."""
    pair, other = duplicates.c, speakers.alias()
    query = (
        sa.select(speakers.c.id, other.c.id, pair.score, pair.found_at, pair.reviewed_by)
        .where(speakers.c.ref == pair.ref, other.c.ref == pair.other_ref)
        .order_by(pair.reviewed_by.is_not(None), pair.found_at.desc(), pair.ref, pair.other_ref)
    )
    return [DuplicatePair(*row) for row in connection.execute(query.offset(offset).limit(limit))]


def mark_reviewed(connection: Connection, refs: Sequence[str], actor: str) -> bool:
    """Return whether the two `refs` are a listed pair."""
    is_pair = (duplicates.c.ref == min(refs)) & (duplicates.c.other_ref == max(refs))
    update = duplicates.update().where(is_pair).values(reviewed_by=actor)
    return connection.execute(update).rowcount > 0


def delete_screening(connection: Connection, ref: str) -> None:
    """Delete the sketch and the pairs of `ref`, whose enrolment is being erased or replaced."""
    connection.execute(sketches.delete().where(sketches.c.ref == ref))
    is_in_pair = (duplicates.c.ref == ref) | (duplicates.c.other_ref == ref)
    connection.execute(duplicates.delete().where(is_in_pair))
