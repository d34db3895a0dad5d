"""Lock files, private files, and temporary directories for working copies of the database.

A killed process cannot clean up. Each temporary directory is therefore locked while in use and
linked from the data directory, and opening the store removes those that are not locked.
"""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from agent.errors import InputError

# These are two files because `serve` excludes a restore before it opens the store, and must not
# then be mistaken for an older server.
_IN_USE_LOCK, _RESTORE_LOCK = "in-use.lock", "restore.lock"


def create_private_file(path: Path) -> None:
    """Create an empty 0600 file if absent. As root, assign it to the directory's owner."""
    path = path.resolve()
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        if os.geteuid() == 0:
            parent_status = path.parent.stat()
            os.chown(path, parent_status.st_uid, parent_status.st_gid, follow_symlinks=False)
        directory_fd = os.open(path.parent, os.O_RDONLY)
        os.fsync(directory_fd)
        os.close(directory_fd)


def _lock_file(path: Path, operation: int) -> BinaryIO:
    """Return the file with a `flock`, which lasts until it is closed."""
    create_private_file(path)
    file = path.open("rb")
    try:
        fcntl.flock(file, operation)
    except BlockingIOError:
        file.close()
        raise
    return file


def mark_in_use(data_dir: Path) -> BinaryIO:
    """Make `is_in_use` true until the result is closed. Call this once the store is open."""
    return _lock_file(data_dir / _IN_USE_LOCK, fcntl.LOCK_SH)


def is_in_use(data_dir: Path) -> bool:
    """Return whether a server or console, of any release, has the store open."""
    try:
        _lock_file(data_dir / _IN_USE_LOCK, fcntl.LOCK_EX | fcntl.LOCK_NB).close()
    except BlockingIOError:
        return True
    return False


def lock_data_dir(data_dir: Path, exclusive: bool = False) -> BinaryIO:
    """Lock `data_dir` until the result is closed: shared for servers, exclusive for a restore."""
    data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    operation = (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB
    if not (exclusive and is_in_use(data_dir)):
        with suppress(BlockingIOError):
            return _lock_file(data_dir / _RESTORE_LOCK, operation)
    if exclusive:
        raise InputError(f"a server or console is using {data_dir}: stop it first")
    raise InputError(f"a backup is being restored in {data_dir}: wait for it")


COPY_FILENAME = "copy.db"
_TEMP_PREFIX = ".pehchan-"


@contextmanager
def create_temp_directory(data_dir: Path, parent: Path) -> Iterator[Path]:
    name = f"{_TEMP_PREFIX}{secrets.token_hex(4)}"
    directory, link = parent.resolve() / name, data_dir / f"{name}.link"
    directory.mkdir(0o700)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        link.symlink_to(directory)
        yield directory
    finally:
        _remove_directory(directory)
        link.unlink(missing_ok=True)
        os.close(descriptor)


def remove_stale_directories(data_dir: Path) -> None:
    for link in data_dir.glob(f"{_TEMP_PREFIX}*.link"):
        # The directory may be locked, owned by another user, or on an unmounted filesystem.
        with suppress(OSError):
            directory = link.readlink()
            descriptor = os.open(directory, os.O_RDONLY | os.O_NOFOLLOW)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if directory.name == link.stem:
                    _remove_directory(directory)
                link.unlink()
            finally:
                os.close(descriptor)


def _remove_directory(directory: Path) -> None:
    for path in directory.glob(f"{COPY_FILENAME}*"):
        path.unlink()
    directory.rmdir()
