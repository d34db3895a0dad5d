"""The `pehchan` command. Commands import their dependencies lazily, to cut start-up time."""

import gc
import os
import sys


def main() -> None:
    if sys.platform != "linux":
        print(f"pehchan: only Linux is supported, and this is {sys.platform}", file=sys.stderr)
        sys.exit(2)
    os.umask(0o077)
    import resource  # only on Unix

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would expose keys and audio
    # The matrices are small, so more BLAS threads would only add start-up time and memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # Imports allocate many objects and no garbage. Garbage collection during imports and at exit
    # would dominate the run time of a short command.
    gc.set_threshold(50_000)
    from agent.cli.app import run

    exit_status = run(sys.argv[1:])
    gc.freeze()
    sys.exit(exit_status)
