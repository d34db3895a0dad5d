"""Backups, key rotation, health checks, orphaned calls and data retention."""

import shutil
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from agent.errors import DatabaseError, InputError
from agent.identifiers import check_id_format
from agent.logs import log
from agent.policy.decision import INTERNAL_ERROR
from agent.redaction import redact_text
from agent.service.call_records import CallRecordWriter, SessionResult
from agent.settings import Settings
from agent.store import (
    attempts,
    audit,
    backup,
    calls,
    challenges,
    enrolments,
    filesystem,
    maintenance,
    site_state,
    speakers,
)
from agent.store.filesystem import lock_data_dir
from agent.store.restore import RestoreReport, find_journal_gap, is_ancestor, merge_backup
from agent.store.store import Store

MIN_FREE_BYTES = 200_000_000
UNKNOWN_CHANGES = (
    "which voices were deleted, opted out, replaced, rolled back or suspended since the backup, "
    "nor which phones, accounts, passwords, API keys and watchlist entries were changed"
)


def create_backup(store: Store, actor: str, path: Path) -> None:
    backup.check_destination(path)
    audit.record_access(store, actor, "backup")
    store.journal.sync_with_database()
    backup.write_backup(store, path)


def restore_backup(
    settings: Settings,
    actor: str,
    path: Path,
    journal_paths: Sequence[Path] = (),
    allow_incomplete_journal: bool = False,
) -> RestoreReport:
    """Merge a backup into the database, and apply the changes journalled since it was taken.

    `journal_paths` are other hosts' journals. Raises InputError, having created no database, if
    neither they nor the database cover the time since the backup, unless that is allowed.
    """
    with (
        lock_data_dir(settings.data_dir, exclusive=True),
        backup.open_backup(settings, path) as source,
    ):
        contents = source.journal.read(journal_paths)
        gap = find_journal_gap(source, contents)
        if gap and _is_backup_of_current_database(source, settings):
            gap = None
        if gap and not allow_incomplete_journal:
            raise InputError(
                f"{gap}, so it cannot be known {UNKNOWN_CHANGES}. Put the current journal at "
                f"{source.journal.path}, and give other hosts' with --journal. To restore "
                "regardless, and then repeat those changes, use --allow-incomplete-journal"
            )
        with closing(Store(settings, allow_create=True)) as store:
            with store.database.begin_write() as connection:  # Applied changes keep their versions.
                report = merge_backup(source, store, connection, contents, gap)
                detail = f"{report.voiceprint_count} voices" + (f"; {gap}" if gap else "")
                audit.record_action(store, connection, actor, "restore", detail=detail)
            store.journal.sync_with_database()
            enrolments.purge_residual_data(store, *report.changed_refs)
    return report


def _is_backup_of_current_database(source: Store, settings: Settings) -> bool:
    with suppress(InputError), closing(Store(settings)) as store:  # The database may be missing.
        return is_ancestor(source, store)
    return False


def rotate_key(store: Store, actor: str) -> int:
    """Add a key and re-encrypt all values with it. Older keys remain, for older backups."""
    audit.record_access(store, actor, "rotate_key")
    store.keyring.add_key()
    return maintenance.reencrypt_values(store)


def retire_keys(store: Store, actor: str) -> None:
    """Drop every key but the newest, once nothing in the database needs them."""
    audit.record_access(store, actor, "retire_keys")
    newest_key = (
        store.keyring.active_key_id
    )  # A concurrent rotation may leave values under this key.
    while maintenance.reencrypt_values(store):
        pass
    store.keyring.retire_keys_before(newest_key)


def confirm_clock(store: Store, actor: str) -> None:
    with store.write() as connection:
        site_state.set_trusted_time(connection, store.clock())
        audit.record_action(store, connection, actor, "confirm_clock")


def check_clock(store: Store) -> str | None:
    with store.read() as connection:
        return site_state.check_clock_jump(connection, store.clock())


def is_threshold_outdated(store: Store, engine_version: str) -> bool:
    with store.read() as connection:
        return site_state.is_calibration_outdated(connection, engine_version)


def count_invalid_ids(store: Store) -> int:
    """Return the number of speakers whose ID `id_lengths` and `id_patterns` do not allow."""
    lengths, patterns = store.settings.id_lengths, store.settings.id_patterns
    if not (lengths or patterns):
        return 0
    with store.read() as connection:
        speaker_ids = speakers.iterate_irregular_ids(connection, lengths)
        return sum(bool(check_id_format(i, lengths, patterns)) for i in speaker_ids)


def check_database(store: Store) -> str | None:
    """Return an error message if the database cannot store a decision."""
    try:
        with store.write() as connection:
            store.check_key(connection)
            site_state.write_probe(connection, store.clock())
    except DatabaseError as error:
        return redact_text(str(error))
    return None


def check_disk(settings: Settings) -> str | None:
    if (free_bytes := shutil.disk_usage(settings.data_dir).free) < MIN_FREE_BYTES:
        return f"only {free_bytes // 10**6} MB are free in {settings.data_dir}: free some space"
    return None


ORPHAN_AGE_S = 15 * 60  # Exceeds the maximum call duration.


def update_heartbeat(store: Store, server: str, is_up: bool) -> None:
    with suppress(DatabaseError), store.write() as connection:  # Calls and /readyz report it.
        if is_up:
            site_state.write_heartbeat(connection, server, store.clock())
        else:
            site_state.delete_heartbeat(connection, server)


def close_orphaned_calls(store: Store, dead_server: str | None = None) -> None:
    """End calls whose process died, and release their attempts as for an internal error."""
    cutoff = store.clock() - ORPHAN_AGE_S
    with store.read() as connection:
        # A call with a challenge is decided when that expires, and its attempt must then count.
        waiting_ids = challenges.list_call_ids(connection)
        open_calls = [c for c in calls.list_active_calls(connection) if c.id not in waiting_ids]
    for record in open_calls:
        if record.server != dead_server and record.started_at > cutoff:
            continue
        writer = CallRecordWriter(store, record)
        with store.write() as connection:
            attempts.release_attempt(connection, record.id)
        if record.outcome is None and any(step.event == "verifying" for step in record.timeline):
            writer.log_unsaved_result(SessionResult(INTERNAL_ERROR, record.details))
        writer.end_call()


def purge_expired_data(store: Store) -> None:
    """Purge nothing after a clock jump, which could make all data appear expired."""
    filesystem.remove_stale_directories(store.settings.data_dir)
    now = store.clock()  # Read once, since the clock may jump during the purge.
    with store.write() as connection:
        if clock_error := site_state.check_clock_jump(connection, now):
            log.error(
                "clock_not_credible", detail=clock_error, hint="correct it, or run confirm-clock"
            )
            return
        site_state.set_trusted_time(connection, now)
    _expire_voiceprints(store, now)
    maintenance.purge_expired(store, now)


def _expire_voiceprints(store: Store, now: float) -> None:
    while True:
        with store.write() as connection:
            refs = maintenance.lock_unused_speakers(connection, now)
            for ref in refs:
                enrolments.expire_voiceprint(store, connection, ref)
            audit.record_action(store, connection, "system", "expire", refs)
        if not refs:
            return
        enrolments.purge_residual_data(store, *refs)
        log.info("voices_expired", count=len(refs))
