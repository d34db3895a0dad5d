"""Immutable snapshots of the site model, each erased with any enrolment that it was fitted to."""

from collections.abc import Mapping
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import Connection

from agent.store.database import acquire_locks
from agent.store.duplicates import read_enrolment_times
from agent.store.inserts import insert_rows
from agent.store.schema import site_model_speakers, site_models, speakers
from agent.store.store import Store


@dataclass(frozen=True)
class Snapshot:
    id: str
    data: bytes  # Empty if the engine fitted no site model.
    refs: frozenset[str]


def sample_enrolments(connection: Connection, limit: int) -> dict[str, float]:
    """Return enrolment times by ref. Refs are keyed hashes, so nobody can choose to be sampled."""
    query = (
        sa.select(speakers.c.ref, speakers.c.enrolled_at)
        .where(speakers.c.revision.is_not(None), speakers.c.suspended_at.is_(None))
        .order_by(speakers.c.ref)
        .limit(limit)
    )
    return {row.ref: row.enrolled_at for row in connection.execute(query)}


def read_latest_snapshot(store: Store, connection: Connection, kind: str) -> Snapshot | None:
    """Return None if there is no snapshot of `kind`, or the latest is corrupt."""
    query = site_models.select().where(site_models.c.kind == kind)
    row = connection.execute(query.order_by(site_models.c.created_at.desc()).limit(1)).first()
    if row is None or (data := store.try_decrypt_row(site_models, row)) is None:
        return None
    refs = sa.select(site_model_speakers.c.ref).where(site_model_speakers.c.model_id == row.id)
    return Snapshot(row.id, data, frozenset(connection.scalars(refs)))


def save_snapshot(
    store: Store, connection: Connection, kind: str, data: bytes, sample: Mapping[str, float]
) -> None:
    """Save it as the latest, unless an enrolment in `sample` has since been erased or replaced."""
    acquire_locks(connection, "site_model", *sample)
    if read_enrolment_times(connection, [*sample]) != sample:
        return
    # Hosts that fit the same sample get the same ID.
    model_id = store.compute_digest("site_model", f"{kind} {sorted(sample.items())}")[:12]
    latest_at = connection.scalar(sa.select(sa.func.max(site_models.c.created_at))) or 0
    connection.execute(site_models.delete().where(site_models.c.id == model_id))
    store.insert_value(connection, site_models, "", kind, data, model_id)
    created_at = max(store.clock(), latest_at + 0.001)  # Another host's clock may be ahead.
    connection.execute(
        site_models.update().where(site_models.c.id == model_id).values(created_at=created_at)
    )
    insert_rows(connection, site_model_speakers, [{"model_id": model_id, "ref": r} for r in sample])


def delete_snapshots(connection: Connection, ref: str) -> None:
    """Delete every snapshot that was fitted to the enrolment of `ref`."""
    model_ids = sa.select(site_model_speakers.c.model_id).where(site_model_speakers.c.ref == ref)
    connection.execute(site_models.delete().where(site_models.c.id.in_(model_ids)))
