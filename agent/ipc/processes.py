"""Process control on Linux, and the launch of the pjsua2 program under its own interpreter."""

import ctypes
import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_prctl = ctypes.CDLL(None).prctl

# The package's directory goes last on the path: it may be another Python's site-packages.
_BOOTSTRAP = (
    f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); "
    "from agent.sip_worker.main import main; main(*sys.argv[1:])"
)


def set_parent_death_signal(parent_pid: int, signal_number: int) -> None:
    """Have the kernel send `signal_number` to this process when its parent dies. 0 is none."""
    _prctl(_PR_SET_PDEATHSIG, signal_number)
    if os.getppid() != parent_pid:
        os._exit(1)


def initialise_child(name: str, parent_pid: int) -> None:
    """Put this process in its own group, so that only its supervisor receives Ctrl-C."""
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    set_parent_death_signal(parent_pid, signal.SIGKILL)
    _prctl(_PR_SET_NAME, name.encode())
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGTTOU):
        signal.signal(signal_number, signal.SIG_IGN)


@contextmanager
def adopt_orphans() -> Iterator[None]:
    """Become the parent of any descendant that is orphaned inside the block."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        _prctl(_PR_SET_CHILD_SUBREAPER, 0)


def start_sip_program(python: Path, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    """Start agent.sip_worker with no access to our environment, which holds passwords."""
    # A site's own build of pjsua2 may link to pjproject's shared libraries.
    environment = {name: os.environ[name] for name in os.environ.keys() & {"LD_LIBRARY_PATH"}}
    return subprocess.Popen(
        [python, "-I", "-B", "-c", _BOOTSTRAP, *arguments],
        env=environment,
        cwd="/",
        start_new_session=True,
        **{"stdout": subprocess.DEVNULL, **options},
    )
