"""Time every user-facing operation, in milliseconds, on a store of each size.

    python -m benchmarks.speed [--speakers 1000 100000]

A store has ten decisions and twenty audit rows a speaker. `speakers import` invites them all,
and one in a hundred (at least 20) has a synthetic voice. A time is the median of three runs, or one
run of a bulk job.
"""

import argparse
import io
import tempfile
from pathlib import Path

from agent import logs
from benchmarks.speed import commands, engine, routes
from benchmarks.speed.fixtures import Deployment, Timings


def time_deployment(directory: Path, speaker_count: int) -> Timings:
    deployment = Deployment(directory, speaker_count)
    times = commands.time_once(deployment, commands.IMPORT_COMMAND)
    with deployment.server:
        deployment.populate_store()
        times |= engine.time_steps(deployment)
        times |= commands.time_routine_commands(deployment)
        times |= routes.time_routes(deployment)
        times |= commands.time_once(deployment, commands.BULK_COMMANDS)
    return (
        times
        | commands.time_startups(deployment)
        | commands.time_once(deployment, commands.OFFLINE_COMMANDS)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speakers", type=int, nargs="+", default=[1000, 100_000])
    sizes, columns = parser.parse_args().speakers, []
    logs.configure_logging(io.StringIO())
    for speaker_count in sizes:
        with tempfile.TemporaryDirectory() as directory:
            columns.append(time_deployment(Path(directory), speaker_count))
    with tempfile.TemporaryDirectory() as directory:
        storeless_times = commands.time_once(
            Deployment(Path(directory), 0), commands.STORELESS_COMMANDS
        )
    columns[0] |= storeless_times

    print(*(f"{speaker_count:>9}" for speaker_count in sizes), "speakers")
    for name in columns[0]:
        times = [column[name] for column in columns if name in column]
        target = commands.get_target_ms(name)
        verdict = f"  ({'under' if max(times) < target else 'OVER'} {target})" if target else ""
        print(" ".join(f"{ms:9.1f}" for ms in times).ljust(10 * len(sizes)) + name + verdict)


if __name__ == "__main__":
    main()
