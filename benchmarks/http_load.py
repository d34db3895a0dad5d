"""Measure decisions per CPU-second of a console that verifies over HTTP, on loopback.

    python -m benchmarks.http_load CORPUS/vowels [--decisions 200] [--sample-rate 48000]

Each decision is for another enrolled ID, in one round or two, with every check enabled.
The console runs on one core, beside a SIP server that provides Redis.
"""

import argparse
import io
import os
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from agent import logs
from agent.audio.files import read_utterances
from agent.recognition.utterance_set import RecordedCaller
from agent.service.model_repository import ModelRepository
from benchmarks.seed_data import enrol_copies
from testbed.http_client import Uploads, connect_client, encode_uploads
from testbed.server_process import PEHCHAN_COMMAND, ServerProcess, find_free_port

CLIENT_COUNT = 16


def measure_load(console: ServerProcess, rounds_by_id: dict[str, list[Uploads]]) -> None:
    process = psutil.Process(console.process.pid)
    with connect_client(console) as client, ThreadPoolExecutor(CLIENT_COUNT) as pool:
        client.run_call(*rounds_by_id.popitem())  # It loads the engine.
        start_time, start_cpu_s = time.perf_counter(), sum(process.cpu_times()[:2])
        outcomes = Counter(pool.map(client.run_call, rounds_by_id, rounds_by_id.values()))
        elapsed_s, cpu_s = time.perf_counter() - start_time, sum(process.cpu_times()[:2])
    print(
        f"{outcomes.total() / (cpu_s - start_cpu_s):.1f} decisions per CPU-second, "
        f"{outcomes.total() / elapsed_s:.1f} per second: {dict(outcomes)}"
    )


def enrol_speakers(
    repository: ModelRepository, corpus: Path, speaker_count: int, sample_rate: int
) -> dict[str, list[Uploads]]:
    """Divide the IDs among the corpus's voices. Return two later rounds for each ID."""
    directories = sorted(path for path in corpus.iterdir() if path.is_dir())
    rounds_by_id: dict[str, list[Uploads]] = {}
    for index, voice in enumerate(map(read_utterances, directories)):
        ids = [str(1000 + n) for n in range(index, speaker_count, len(directories))]
        caller = RecordedCaller(repository.engine, {w: clips[:5] for w, clips in voice.items()})
        enrol_copies(repository, ids, caller.capture_all())
        rounds = [
            encode_uploads({w: [c[n]] for w, c in voice.items()}, sample_rate) for n in (5, 6)
        ]
        rounds_by_id |= dict.fromkeys(ids, rounds)
    return rounds_by_id


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--decisions", type=int, default=200)
    parser.add_argument("--sample-rate", type=int, default=48_000)
    arguments = parser.parse_args()
    logs.configure_logging(io.StringIO())
    core = str(max(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as directory, ServerProcess(Path(directory)) as server:
        rounds_by_id = enrol_speakers(
            server.repository, arguments.corpus, arguments.decisions + 1, arguments.sample_rate
        )
        with ServerProcess(
            Path(directory),
            ("taskset", "-c", core, *PEHCHAN_COMMAND, "console"),
            console_listen=f"127.0.0.1:{find_free_port()}",
            synthetic_check=True,
        ) as console:
            measure_load(console, rounds_by_id)


if __name__ == "__main__":
    main()
