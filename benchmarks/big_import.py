"""Measure a bulk import's time and memory, and its effect on concurrent calls.

    python -m benchmarks.big_import [--rows 2000000]

"Work" is the dialogue server's total processing time for a call, over all its steps.
"Decision" is the latency that the caller observes.
"""

import argparse
import io
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from agent import logs
from benchmarks.seed_data import enrol_copies
from benchmarks.speed.fixtures import Deployment
from testbed.server_process import PEHCHAN_COMMAND, build_environment

CALL_INTERVAL_S = 0.5
CALLER_COUNT = 1000


def measure_calls(deployment: Deployment) -> Iterator[tuple[float, float]]:
    """Yield (total_ms, decision_ms) per call, each with a new ID to avoid replay detection."""
    ids = [str(10_000 + n) for n in range(CALLER_COUNT)]
    enrol_copies(deployment.server.repository, ids, deployment.load_utterances("man", slice(5)))
    for speaker_id in ids:
        utterances = deployment.load_utterances("man", slice(5, 6))
        start_time, decision_ms = (
            time.perf_counter(),
            deployment.verify_speaker(speaker_id, utterances).decision_ms,
        )
        yield 1000 * (time.perf_counter() - start_time), decision_ms
        time.sleep(CALL_INTERVAL_S)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    row_count = parser.parse_args().rows
    logs.configure_logging(io.StringIO())
    with (
        tempfile.TemporaryDirectory() as directory,
        (deployment := Deployment(Path(directory), row_count)).server,
    ):
        deployment.server.store.database.enable_low_latency()  # as the server does
        calls = measure_calls(deployment)
        before, during, peak_rss = [next(calls) for _ in range(10)], [], 0
        command = [*PEHCHAN_COMMAND, "speakers", "import", "import.csv", "--out", "codes.csv"]
        start_time = time.monotonic()
        with subprocess.Popen(
            command, cwd=directory, env=build_environment(**deployment.server.settings)
        ) as process:
            while process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    peak_rss = max(peak_rss, psutil.Process(process.pid).memory_info().rss)
                during.append(next(calls))
        print(f"{row_count} rows: {time.monotonic() - start_time:.0f} s, {peak_rss / 1e6:.0f} MB")
        for name, times in (("before", before), ("during", during)):
            for metric, times_ms in zip(("Work", "Decision"), np.transpose(times), strict=True):
                median, p95, maximum = np.quantile(times_ms, [0.5, 0.95, 1])
                print(f"{metric} {name}: median {median:.0f} ms, p95 {p95:.0f}, most {maximum:.0f}")


if __name__ == "__main__":
    main()
