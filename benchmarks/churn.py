"""End calls at random times, to detect crashes and leaks of memory or file descriptors.

    python -m benchmarks.churn [--calls 5000]

Most calls end within 2 s; a few reach the word prompts.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

from agent.audio.files import read_utterances
from agent.audio.prompts import BUILTIN_DIRECTORY, PromptSet
from agent.recognition.utterance_set import RecordedCaller
from agent.sip_client.script import CallerScript, build_templates
from benchmarks.seed_data import enrol_copies
from testbed.server_process import ServerProcess
from testbed.softphone import Softphone, run_phones

CALL_SLOTS = 120
STAGE_COUNT = 5


def run_churn(server: ServerProcess, call_count: int, rng: random.Random) -> int:
    """Make `call_count` calls, and return the number refused."""
    prompt_cues, voice = (
        build_templates(PromptSet("aeiou")),
        read_utterances(BUILTIN_DIRECTORY / "voices/other-man"),
    )
    phones: list[Softphone] = []
    hangup_times: dict[Softphone, float] = {}
    dialled_count = refused_count = 0

    def update_calls() -> bool:
        nonlocal dialled_count, refused_count
        now = time.monotonic()
        for phone in list(phones):
            if now > hangup_times[phone]:
                phone.hang_up()
            if phone.is_finished:
                refused_count += phone.status not in (200, 487)
                phones.remove(phone)
                del hangup_times[phone]
                phone.close()
        if dialled_count < call_count and len(phones) < CALL_SLOTS - 10:
            dialled_count += 1
            phones.append(
                Softphone(
                    server.address, CallerScript(prompt_cues, f"{1000 + dialled_count % 50}", voice)
                )
            )
            hangup_times[phones[-1]] = now + rng.uniform(0, rng.choices([0.1, 2, 14], [3, 6, 1])[0])
        return dialled_count == call_count and not phones

    if not run_phones(phones, call_count, update_calls):
        raise SystemExit(f"{len(phones)} calls never ended")
    return refused_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=5000)
    calls_per_stage, rng = parser.parse_args().calls // STAGE_COUNT, random.Random(0)
    with (
        tempfile.TemporaryDirectory() as directory,
        ServerProcess(Path(directory), lines=CALL_SLOTS) as server,
    ):
        utterances = RecordedCaller(
            server.repository.engine, read_utterances(BUILTIN_DIRECTORY / "voices/man")
        ).capture_all()
        enrol_copies(server.repository, [str(1000 + n) for n in range(50)], utterances)
        for stage in range(1, STAGE_COUNT + 1):
            refused_count, processes = (
                run_churn(server, calls_per_stage, rng),
                server.list_processes(),
            )
            time.sleep(1)
            started_count, ended_count, died_count = (
                len(server.find_events(e)) for e in ("call_started", "call_ended", "process_died")
            )
            pss_bytes = sum(process.memory_full_info().pss for process in processes)
            print(
                f"{stage * calls_per_stage} calls: {pss_bytes / 1e6:.0f} MB PSS, "
                f"{sum(p.num_fds() for p in processes)} open files, {refused_count} refused, "
                f"{started_count - ended_count} not ended, {died_count} processes died",
                flush=True,
            )


if __name__ == "__main__":
    main()
