"""Commands for backup, restore, key rotation and runtime installation."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from agent.cli.common import format_time, get_actor, open_store
from agent.errors import InputError


def _install_signal_handlers() -> None:
    """Handle SIGTERM and SIGHUP like SIGINT, so that the temporary database copy is removed."""
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) is not signal.SIG_IGN:
            signal.signal(signal_number, signal.default_int_handler)


def create_backup(file: Path) -> None:
    """Copy the database to a new file, without the key. Safe while serving."""
    from agent.service import maintenance

    store = open_store()
    _install_signal_handlers()
    maintenance.create_backup(store, get_actor(), file)
    print(
        f"Wrote {file}. It is useless without {store.keyring.path}: keep a copy of that elsewhere."
    )
    print(f"A restore also needs the current {store.journal.path}: keep it on another disk.")


def restore_backup(
    file: Path,
    journal: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Another host's journal. Repeat it for each host."),
    ] = None,
    allow_incomplete_journal: Annotated[
        bool,
        typer.Option(
            "--allow-incomplete-journal",
            help="Restore even though erasures and revocations since the backup may be undone.",
        ),
    ] = False,
) -> None:
    """Restore a backup, and apply later erasures and revocations. Stop the server first."""
    from agent.service import maintenance
    from agent.settings import load_settings

    _install_signal_handlers()
    report = maintenance.restore_backup(
        load_settings(), get_actor(), file, journal or (), allow_incomplete_journal
    )
    print(
        f"Restored {report.voiceprint_count} voices. "
        "Codes are never restored: issue new ones where needed."
    )
    if report.journal_ends_at:
        print(f"The journal's last record is from {format_time(report.journal_ends_at)}.")
    if report.journal_gap:
        print(
            f"Warning: {report.journal_gap}, so it is not known {maintenance.UNKNOWN_CHANGES}. "
            "Repeat those changes before you serve."
        )
    for label, value in (
        ("Enrolled after the backup, so invite again", ", ".join(report.ids_without_voiceprint)),
        ("Phones changed after the backup, so set again", ", ".join(report.ids_missing_phones)),
        ("Passwords changed after the backup, so reset", ", ".join(report.disabled_accounts)),
        ("Speakers added after the backup, and lost", report.lost_speaker_count),
        ("Accounts and API keys added after the backup, and lost", report.lost_account_count),
        ("Watchlist entries added after the backup, and lost", report.lost_mark_count),
        ("Changes applied although they may not have been committed", report.in_doubt_count),
    ):
        if value:
            print(f"{label}: {value}")


def rotate_key() -> None:
    """Add a new key, and encrypt everything with it."""
    from agent.service import maintenance

    store = open_store()
    value_count = maintenance.rotate_key(store, get_actor())
    print(f"Encrypted {value_count} values anew. Copy {store.keyring.path} to wherever it is kept.")


def retire_keys() -> None:
    """Drop the older keys. Backups made before the last rotation will no longer open."""
    from agent.service import maintenance

    maintenance.retire_keys(open_store(), get_actor())
    print("Only the newest key remains.")


def confirm_clock() -> None:
    """Say that the time is right, so that purging goes on after a long stop."""
    from agent.service import maintenance

    store = open_store()
    maintenance.confirm_clock(store, get_actor())
    print(f"Purging will take it that the time is {format_time(store.clock())}.")


COMMANDS = {"backup": create_backup, "restore": restore_backup, "confirm-clock": confirm_clock}
KEY_COMMANDS = {"rotate": rotate_key, "retire": retire_keys}


def set_up_runtime(
    package_directory: Annotated[
        Path | None,
        typer.Option("--from", metavar="DIRECTORY", help="Install offline, from these packages."),
    ] = None,
    download_directory: Annotated[
        Path | None,
        typer.Option("--download", metavar="DIRECTORY", help="Only save the packages for --from."),
    ] = None,
) -> None:
    """Install the SIP worker's Python, and Redis if there is none."""
    from agent.runtime import installation
    from agent.settings import load_settings

    if download_directory and package_directory:
        raise InputError("give either --from or --download, not both")
    if download_directory:
        installation.download_runtime(download_directory)
        print(f"Packages: {download_directory}")
        return
    settings = load_settings()
    installation.install_runtime(settings, package_directory)
    print(f"SIP worker's Python: {installation.find_sip_python(settings)}")
    print(f"Redis: {installation.find_redis_server()}")
