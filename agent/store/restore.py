"""Restoring a backup into an empty or a used database.

The backup's working copy and the database first receive every change recorded in either of them
or in the journal. Neither then contains revoked data, so the result is their union, and does not
depend on the order in which backups are restored.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection, Row, Table

from agent.errors import InputError
from agent.policy.claims import State
from agent.store import accounts, call_audio, journal, recovery, schema, speakers, suspensions
from agent.store import enrolments as enrolment_store
from agent.store.backup import copy_tables, iterate_batches, read_unjournalled_until
from agent.store.inserts import insert_missing, upsert_rows
from agent.store.journal import ChangeKind, Changes, JournalContents
from agent.store.store import Store


@dataclass(frozen=True)
class RestoreReport:
    """What a restore did, and the journalled changes whose new values it could not recover."""

    voiceprint_count: int
    changed_refs: list[str]
    journal_gap: str | None
    journal_ends_at: float | None
    in_doubt_count: int
    ids_without_voiceprint: list[str]
    ids_missing_phones: list[str]
    disabled_accounts: list[str]
    lost_speaker_count: int
    lost_account_count: int
    lost_mark_count: int


def find_journal_gap(backup: Store, contents: JournalContents) -> str | None:
    with backup.read() as source:
        return contents.find_gap(source)


def is_ancestor(backup: Store, store: Store) -> bool:
    """Return whether the database has the backup's whole history, and so all that followed it."""
    audit = schema.audit.c
    max_time = sa.select(sa.func.max(audit.at)).scalar_subquery()
    query = sa.select(audit.id).where((audit.action == "backup") | (audit.at == max_time))
    with backup.read() as source, store.read() as target:
        entry_ids = source.scalars(query).all()
        return store.get_ref("") == backup.get_ref("") and all(
            target.scalar(sa.select(audit.id).where(audit.id == entry_id)) for entry_id in entry_ids
        )


def merge_backup(
    backup: Store,
    store: Store,
    target: Connection,
    contents: JournalContents,
    journal_gap: str | None,
) -> RestoreReport:
    """Restore `backup` in the transaction `target`. Raise InputError if that is another site's."""
    has_new_history = not is_ancestor(backup, store)
    if target.dialect.name == "postgresql":
        target.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        target.exec_driver_sql("LOCK TABLE changes IN EXCLUSIVE MODE")  # against other hosts
    changes = [*contents.iterate_changes(contents.committed)]
    in_doubt = []
    with backup.database.begin_write() as source:
        if is_empty := store.get_ref("") != backup.get_ref(""):
            _import_hash_key(store, source, target)
            # A used database shows which of these committed. Without one, assume that all did.
            in_doubt = [
                *map(recovery.make_restrictive, contents.iterate_changes(contents.in_doubt))
            ]
        if has_new_history:
            changes = [*journal.read_changes(source).values(), *changes]
        applied = recovery.apply_changes(store, target, [*changes, *in_doubt])
        latest = journal.read_changes(target)
        newer_than_backup = recovery.apply_changes(backup, source, latest.values())
    with backup.read() as source:
        merger = _Merger(store, source, target, latest, has_new_history, is_empty)
        voiceprint_count = merger.merge_speakers()
        merger.merge_accounts()
        suspensions.restore_reasons(source, target)
        if has_new_history:
            merger.merge_watchlist()
            merger.merge_activity()
            for rows in iterate_batches(source, schema.webhook_events):
                insert_missing(target, schema.webhook_events, rows)
        _repair_values(store, source, target)
        copy_tables(source, target, (schema.calls, schema.audit, schema.erasures))
    journal_only = {key: change for key, change in applied.items() if key in newer_than_backup}
    return RestoreReport(
        voiceprint_count,
        [*{change.subject for change in applied.values()} & merger.existing_refs],
        journal_gap,
        contents.last_version,
        len(in_doubt),
        *_find_unrecovered(store, target, journal_only, latest),
    )


def _import_hash_key(store: Store, source: Connection, target: Connection) -> None:
    """Copy the backup's hash key into an empty database."""
    if target.execute(schema.speakers.select().limit(1)).first():
        raise InputError("the database holds another site's speakers: restore into an empty one")
    for table in (schema.secrets, schema.changes, schema.journal_heads):
        target.execute(table.delete())
    insert_missing(target, schema.secrets, _read_rows(source, schema.secrets))
    store.load_hash_key(target)


def _read_rows(
    connection: Connection, table: Table, *conditions: sa.ColumnElement[bool]
) -> list[dict[str, Any]]:
    return [row._asdict() for row in connection.execute(table.select().where(*conditions))]


def _read_phones(connection: Connection) -> defaultdict[str, set[str]]:
    phones = defaultdict(set)
    for row in connection.execute(schema.phones.select()):
        phones[row.ref].add(row.number)
    return phones


class _Merger:
    """Adds to `target` what `source` has, once both have the `latest` changes."""

    def __init__(
        self,
        store: Store,
        source: Connection,
        target: Connection,
        latest: Changes,
        has_new_history: bool,
        is_empty: bool,
    ) -> None:
        self._store, self._source, self._target, self._latest = store, source, target, latest
        self._has_new_history, self._is_empty = has_new_history, is_empty
        self._backup_time = source.scalar(sa.select(sa.func.max(schema.audit.c.at))) or 0.0
        self._existing = {row.ref: row for row in target.execute(schema.speakers.select())}
        self.existing_refs = self._existing.keys()
        # Formats 1 to 3 journalled no phone, account or mark. For those, the later copy wins.
        until = read_unjournalled_until(source)
        self._is_later_copy = has_new_history and until > read_unjournalled_until(target)
        if self._is_later_copy:
            upsert_rows(
                target, schema.timestamps, [{"name": schema.UNJOURNALLED_UNTIL, "at": until}]
            )

    def merge_speakers(self) -> int:
        """Return the number of voiceprints restored."""
        source, target = self._source, self._target
        source_phones, target_phones = _read_phones(source), _read_phones(target)
        inserted, restored, adapted = set(), set(), set()
        for row in source.execute(schema.speakers.select()).all():
            if (current := self._existing.get(row.ref)) is None:
                inserted.add(row.ref)
            else:
                self._merge_phones(row, current, source_phones[row.ref], target_phones[row.ref])
            if row.revision and not (current and current.revision):
                if current and not self._restore_voiceprint(row, current):
                    continue
                restored.add(row.ref)
            elif row.revision and current and self._update_voiceprint(row, current):
                adapted.add(row.ref)
        self._copy_rows(schema.speakers, inserted)
        self._copy_rows(schema.phones, inserted)
        self._copy_rows(schema.recordings, restored | adapted)
        if self._has_new_history:
            self._copy_rows(schema.fingerprints, inserted | self.existing_refs)
            self._copy_rows(schema.previous_values, inserted | self.existing_refs)
        else:
            self._copy_rows(schema.fingerprints, inserted | restored)
            for ref in restored - inserted:  # An earlier format did not journal a rollback.
                enrolment_store.delete_adaptations(target, ref)
        return len(restored)

    def _copy_rows(self, table: Table, refs: Collection[str]) -> None:
        if refs:
            for rows in iterate_batches(self._source, table):
                insert_missing(self._target, table, [row for row in rows if row["ref"] in refs])

    def _merge_phones(
        self, row: Row[Any], current: Row[Any], phones: set[str], current_phones: set[str]
    ) -> None:
        any_phone = row.any_phone
        if (ChangeKind.PHONES, row.ref) in self._latest:
            if row.created_at != current.created_at and (current_phones or current.any_phone):
                return  # Staff invited this ID again after an earlier restore.
            phones, any_phone = phones | current_phones, any_phone or current.any_phone
        elif not self._is_later_copy:
            return
        elif State.OPTED_OUT in (row.state, current.state) and not current.revision:
            speakers.update_speaker(self._target, row.ref, state=row.state)
        if (phones, any_phone) != (current_phones, current.any_phone):
            speakers.set_phones(self._target, row.ref, phones, any_phone)

    def _restore_voiceprint(self, row: Row[Any], current: Row[Any]) -> bool:
        if current.state == State.OPTED_OUT and not self._is_later_copy:
            return False
        values = {name: getattr(row, name) for name in enrolment_store.VOICEPRINT_COLUMNS}
        speakers.update_speaker(self._target, row.ref, state=State.ENROLLED, **values)
        return True

    def _update_voiceprint(self, row: Row[Any], current: Row[Any]) -> bool:
        """Merge a later use of this voiceprint. Return whether to copy the backup's adaptations."""
        if not self._has_new_history or row.enrolled_at != current.enrolled_at:
            return False
        if (row.used_at or 0) > (current.used_at or 0):
            speakers.update_speaker(self._target, row.ref, used_at=row.used_at)
        if row.revision == current.revision or (current.refreshed_at or 0) > self._backup_time:
            return False
        enrolment_store.delete_adaptations(self._target, row.ref)
        speakers.update_speaker(self._target, row.ref, refreshed_at=row.refreshed_at)
        return True

    def merge_accounts(self) -> None:
        target, table = self._target, schema.accounts
        restored = {row["name"]: row for row in _read_rows(self._source, table)}
        existing = {row["name"]: row for row in _read_rows(target, table)}
        for name in restored.keys() | existing.keys():
            row, current = restored.get(name), existing.get(name)
            if (ChangeKind.ACCOUNT, self._store.journal.hash_account_name(name)) in self._latest:
                if row and (not current or current["digest"] == accounts.DISABLED_DIGEST):
                    upsert_rows(target, table, [row])
            elif self._is_later_copy and not self._is_empty:
                accounts.delete_account(target, name)
                insert_missing(target, table, [row] if row else [])
            elif self._is_empty and row:
                insert_missing(target, table, [row])
        totp_secrets = schema.totp_secrets
        insert_missing(target, totp_secrets, _read_rows(self._source, totp_secrets))
        is_in_use = sa.exists().where(table.c.totp_id == totp_secrets.c.id)
        target.execute(totp_secrets.delete().where(~is_in_use))

    def merge_watchlist(self) -> None:
        source, target = self._source, self._target
        marks = {row["call_id"]: row for row in _read_rows(source, schema.marks)}
        marked_ids = set(target.scalars(sa.select(schema.marks.c.call_id)))
        for call_id in marked_ids - marks.keys():
            if self._is_later_copy and (ChangeKind.MARK, call_id) not in self._latest:
                call_audio.delete_audio(target, call_id)
        reviewed_kinds = (call_audio.FRAUD, call_audio.CONFIRMED)
        for rows in iterate_batches(source, schema.suspects):
            insert_missing(target, schema.suspects, rows)
            reviewed = [
                r for r in rows if r["kind"] in reviewed_kinds and r["id"] not in marked_ids
            ]
            upsert_rows(target, schema.suspects, reviewed)
        staff_entries = [row for row in marks.values() if row["marked_by"] != recovery.ACTOR]
        upsert_rows(target, schema.marks, staff_entries)
        insert_missing(target, schema.marks, [*marks.values()])
        target.execute(schema.fraud_models.delete())  # They are rebuilt from the marks.
        for table in (schema.site_models, schema.sketches):  # They may be of a replaced enrolment.
            target.execute(table.delete())
        upsert_rows(target, schema.pilot_labels, _read_rows(source, schema.pilot_labels))

    def merge_activity(self) -> None:
        """Copy the lockouts, thresholds and counts, except where the database has later ones."""
        source, target, backup_time = self._source, self._target, self._backup_time
        failures, locks, calls = schema.failures, schema.locks, schema.calls
        target.execute(failures.delete().where(failures.c.at <= backup_time))
        target.execute(locks.delete().where(locks.c.subject.not_in(sa.select(failures.c.subject))))
        for table in (failures, locks):
            insert_missing(target, table, _read_rows(source, table))
        audit = schema.audit.c
        calibration_query = sa.select(audit.id).where(
            audit.action == "calibrate", audit.at > backup_time
        )
        write_rows = insert_missing if target.scalar(calibration_query.limit(1)) else upsert_rows
        write_rows(target, schema.calibrations, _read_rows(source, schema.calibrations))
        for call_id in target.scalars(
            sa.select(calls.c.id).where(calls.c.ended_at.is_(None))
        ).all():
            if source.scalar(sa.select(calls.c.ended_at).where(calls.c.id == call_id)):
                target.execute(calls.delete().where(calls.c.id == call_id))  # It is copied again.
        counts = {row[:-1]: row.calls for row in target.execute(schema.tallies.select())}
        tallies = source.execute(schema.tallies.select())
        larger_rows = [row._asdict() for row in tallies if row.calls > counts.get(row[:-1], 0)]
        upsert_rows(target, schema.tallies, larger_rows)


def _find_unrecovered(
    store: Store, target: Connection, journal_only: Changes, latest: Changes
) -> tuple[list[str], list[str], list[str], int, int, int]:
    """Return the last six fields of a RestoreReport, for changes that only the journal had."""
    ids_without_voiceprint, ids_missing_phones, lost_refs = [], [], set()
    lost_account_count = lost_mark_count = 0
    digests = {row["name"]: row["digest"] for row in _read_rows(target, schema.accounts)}
    hashed_names = set(map(store.journal.hash_account_name, digests))
    marked_ids = set(target.scalars(sa.select(schema.marks.c.call_id)))
    for kind, subject, version, value in journal_only.values():
        lost_account_count += bool(
            kind == ChangeKind.ACCOUNT and value and subject not in hashed_names
        )
        lost_mark_count += bool(kind == ChangeKind.MARK and value and subject not in marked_ids)
        erasure = latest.get((ChangeKind.ERASURE, subject))
        if kind not in (ChangeKind.ENROLMENT, ChangeKind.PHONES) or (
            erasure and erasure.version >= version
        ):
            continue
        if not (speaker := speakers.fetch_speakers(target, [subject]).get(subject)):
            lost_refs.add(subject)
        elif kind == ChangeKind.ENROLMENT and not speaker.revision:
            ids_without_voiceprint.append(speaker.id)
        elif kind == ChangeKind.PHONES and len(speaker.phones) + speaker.any_phone < len(
            value.split()
        ):
            ids_missing_phones.append(speaker.id)
    return (
        sorted(ids_without_voiceprint),
        sorted(ids_missing_phones),
        sorted(name for name, digest in digests.items() if digest == accounts.DISABLED_DIGEST),
        len(lost_refs),
        lost_account_count,
        lost_mark_count,
    )


def _repair_values(store: Store, source: Connection, target: Connection) -> None:
    """Restore each corrupt value that is intact in the backup, and any missing enrolment."""
    for table in schema.ENCRYPTED_TABLES:
        corrupt_ids = [
            row.id
            for row in target.execute(table.select().execution_options(yield_per=200))
            if store.try_decrypt_row(table, row) is None
        ]
        for row_id in corrupt_ids:
            for row in source.execute(table.select().where(table.c.id == row_id)):
                if store.try_decrypt_row(table, row) is not None:
                    upsert_rows(target, table, [row._asdict()])
    speaker_columns, recordings = schema.speakers.c, schema.recordings.c
    enrolments = sa.select(recordings.ref).where(recordings.kind == enrolment_store.ENROLMENT)
    lost_query = sa.select(speaker_columns.ref, speaker_columns.enrolled_at).where(
        speaker_columns.revision.is_not(None), speaker_columns.ref.not_in(enrolments)
    )
    for ref, enrolled_at in target.execute(lost_query).all():
        query = schema.recordings.select().where(
            recordings.ref == ref,
            recordings.kind == enrolment_store.ENROLMENT,
            sa.exists().where(
                speaker_columns.ref == ref, speaker_columns.enrolled_at == enrolled_at
            ),
        )
        insert_missing(target, schema.recordings, [row._asdict() for row in source.execute(query)])
