"""Run concurrent verification calls over real SIP, with the load generator on this machine.

    python -m benchmarks.load TRIALS [--lines 120] [--minutes 10] [--loss 0.02 --jitter 0.06]
    python -m benchmarks.load TRIALS --lines 600 --server-core 0 --rival

TRIALS comes from benchmarks.make_trials. One call in five is an impostor's. Each ID has ten earlier
calls to check for replays, and its model in Redis. --server-core pins the server to that core,
and --rival adds three competing CPU-bound processes on it.
"""

import argparse
import gc
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import psutil

from agent.audio.features import FloatArray
from agent.audio.files import read_utterances
from agent.audio.pcm import FRAME_SAMPLES
from agent.audio.prompts import PromptSet
from agent.evaluation.trials import Trials, find_trials, load_caller, score_trials
from agent.policy.scoring import OperatingPoint
from agent.sip_client.script import CallerScript, build_templates
from benchmarks.seed_data import enrol_copies
from benchmarks.simulation.channel import MARGIN_SAMPLES
from testbed.rtp_endpoint import NetworkImpairments
from testbed.server_process import ServerProcess
from testbed.softphone import Softphone, UserAgentConfig, run_phones

MIN_CALL_S = 16
MAX_CALLS_PER_S = 30
DTMF_FRAMES = 5
DTMF_DIGIT_S = 0.02 * (DTMF_FRAMES + 3)


@dataclass(frozen=True)
class CallPlan:
    speaker_id: str
    call: Path
    claimed_speaker: str


@dataclass(frozen=True)
class CallMeasurement:
    plan: CallPlan
    outcome: str | None
    latency_s: float
    refusal_latency_s: float | None  # time until a 503 response
    duration_s: float | None  # from answer to result, less DTMF entry; None for two rounds


def plan_calls(server: ServerProcess, trials: Trials, call_count: int) -> list[CallPlan]:
    """Plan two target calls per ID, with disjoint utterances to avoid replay detection."""
    rng, planned, engine = random.Random(0), [], server.repository.engine
    enrolments = {f.parent.name: load_caller(engine, f).capture_all() for f in trials.enrolments}
    ids_per_speaker = call_count // (2 * len(enrolments)) + 1
    for index, (name, utterances) in enumerate(enrolments.items()):
        target_calls = [call for call in trials.calls if call.parent.name == name]
        impostor_calls = [call for call in trials.calls if call.parent.name != name]
        ids = [f"{index + 10}{n:05}" for n in range(ids_per_speaker)]
        enrol_copies(
            server.repository, ids, utterances, history=enrolments[impostor_calls[0].parent.name]
        )
        for n, speaker_id in enumerate(ids):
            offset = n % (len(target_calls) - 2)
            calls = [
                target_calls[offset],
                target_calls[offset + 2],
                *[rng.choice(impostor_calls)] * (n % 2),
            ]
            planned += [CallPlan(speaker_id, call, name) for call in calls]
    rng.shuffle(planned)
    return planned


def read_trimmed_call(call: Path) -> dict[str, list[FloatArray]]:
    """Trim leading noise so that, with the phone's delay, words start ~0.35 s after the beep."""
    return {
        word: [t[MARGIN_SAMPLES // 2 :] for t in clips]
        for word, clips in read_utterances(call).items()
    }


def generate_load(
    server: ServerProcess,
    pending_plans: Iterator[CallPlan],
    call_slots: int,
    steady_s: float,
    impairments: NetworkImpairments,
) -> tuple[list[CallMeasurement], str]:
    prompt_cues, read_call = build_templates(PromptSet("aeiou")), cache(read_trimmed_call)
    phones: list[Softphone] = []
    plan_by_phone: dict[Softphone, CallPlan] = {}
    results: list[CallMeasurement] = []
    start_time = time.monotonic()
    cpu_samples: list[tuple[float, float, float]] = []  # (time, server CPU s, client CPU s)
    active_counts: list[int] = []
    next_dial_at = [0.0]

    def update_calls() -> bool:
        now = time.monotonic() - start_time
        for phone in [phone for phone in phones if phone.is_finished]:
            plan, script = plan_by_phone.pop(phone), phone.script
            assert script
            ended_at = phone.rtp.speech_end_time + phone.reply_delay_s
            duration_s = ended_at - phone.answered_at - DTMF_DIGIT_S * (len(plan.speaker_id) + 1)
            results.append(
                CallMeasurement(
                    plan,
                    script.outcome,
                    phone.reply_delay_s,
                    phone.answered_at - phone.dialled_at if phone.status == 503 else None,
                    duration_s if len(script.prompts) == 7 else None,
                )
            )
            phones.remove(phone)
            phone.close()
        is_steady = MIN_CALL_S <= now <= MIN_CALL_S + steady_s
        if len(cpu_samples) == (0 if is_steady else 1) and now > MIN_CALL_S:
            cpu_s = sum(sum(p.cpu_times()[:2]) for p in server.list_processes())
            cpu_samples.append((now, cpu_s, time.process_time()))
        if is_steady:
            active_counts.append(len(phones))
        while now < MIN_CALL_S + steady_s and len(phones) < call_slots * min(1, now / MIN_CALL_S):
            if now < next_dial_at[0]:
                break
            next_dial_at[0] = max(next_dial_at[0], now - 0.1) + 1 / MAX_CALLS_PER_S
            plan = next(pending_plans)
            phone = Softphone(
                server.address,
                CallerScript(prompt_cues, plan.speaker_id, read_call(plan.call)),
                UserAgentConfig(wire=impairments),
            )
            phone.rtp.trailing_frames = MARGIN_SAMPLES // FRAME_SAMPLES
            phones.append(phone)
            plan_by_phone[phone] = plan
        return len(cpu_samples) == 2 and not phones

    gc.freeze()
    run_phones(phones, steady_s + 120, update_calls)
    results += [CallMeasurement(plan_by_phone[phone], None, 0, None, None) for phone in phones]
    elapsed_s, server_cpu_s, client_cpu_s = np.diff(cpu_samples, axis=0)[0]
    pss_bytes = sum(process.memory_full_info().pss for process in server.list_processes())
    mean_calls, cores = np.mean(active_counts), server_cpu_s / elapsed_s
    return results, (
        f"{mean_calls:.1f} calls at once for {elapsed_s:.0f} s on {psutil.cpu_count()} cores\n"
        f"server: {cores:.1%} of a core, {cores / mean_calls:.2%} a call, "
        f"{pss_bytes / 1e6:.0f} MB PSS; "
        f"load generator: {client_cpu_s / elapsed_s:.1%} of a core"
    )


def print_report(server: ServerProcess, trials: Trials, results: list[CallMeasurement]) -> None:
    completed = [result for result in results if result.outcome]
    latencies_ms = 1000 * np.percentile([result.latency_s for result in completed], [50, 95, 100])
    durations_s = np.percentile([r.duration_s for r in completed if r.duration_s], [50, 95, 100])
    decision_ms = np.percentile(
        [event["decision_ms"] for event in server.find_events("decision")], [50, 95]
    )
    refusals = [
        result.refusal_latency_s for result in results if result.refusal_latency_s is not None
    ]
    print(f"{len(results)} calls, {len(results) - len(completed) - len(refusals)} lost")
    if refusals:
        print(f"{len(refusals)} got 503, within {1000 * np.percentile(refusals, 99):.0f} ms (99%)")
    print("last word to result, ms: median {:.0f}, 95% {:.0f}, most {:.0f}".format(*latencies_ms))
    print("decision_ms: median {:.1f}, 95% {:.1f}".format(*decision_ms))
    print(
        "greeting to result, one round, s: median {:.1f}, 95% {:.1f}, most {:.1f}".format(
            *durations_s
        )
    )
    used_trials = Trials(trials.enrolments, sorted({result.plan.call for result in completed}))
    offline = score_trials(
        server.repository.engine, used_trials, OperatingPoint(0.001).compute_threshold(), True
    )
    for name, is_target in (("target speakers", True), ("impostors", False)):
        selected = [
            r for r in completed if (r.plan.call.parent.name == r.plan.claimed_speaker) == is_target
        ]
        indices = [
            (used_trials.calls.index(r.plan.call), offline.speakers.index(r.plan.claimed_speaker))
            for r in selected
        ]
        live_rate = np.mean([result.outcome == "accept" for result in selected])
        offline_rate = np.mean([offline.outcomes[index] == "accept" for index in indices])
        print(
            f"{len(selected)} {name} accepted: {live_rate:.2%} on the line, "
            f"{offline_rate:.2%} offline"
        )
    print("reasons:", dict(Counter(event["reason"] for event in server.find_events("decision"))))
    error_events = [event for event in server.events if event["level"] != "info"]
    print("warnings and errors:", dict(Counter(event["event"] for event in error_events)))


def _set_cpu_affinity(server: ServerProcess, core: int, contention_s: float) -> None:
    """Pin the server and competitors (for `contention_s`) to `core`, and this process elsewhere."""
    busy_loop = f"import time\nend = time.time() + {contention_s}\nwhile time.time() < end: pass"
    competitors = [
        psutil.Process(subprocess.Popen([sys.executable, "-c", busy_loop]).pid)
        for _ in range(3 * bool(contention_s))
    ]
    for process in (*server.list_processes(), *competitors):
        for thread in process.threads():
            os.sched_setaffinity(thread.id, {core})
    os.sched_setaffinity(0, os.sched_getaffinity(0) - {core})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", type=Path)
    parser.add_argument("--lines", type=int, default=120)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--loss", type=float, default=0, help="the share of packets lost")
    parser.add_argument("--jitter", type=float, default=0, help="maximum delay, in seconds")
    parser.add_argument("--server-core", type=int)
    parser.add_argument("--rival", action="store_true")
    args = parser.parse_args()
    trials, duration_s = find_trials(args.trials), 60 * args.minutes
    # All impostor calls come from this host, and would exceed its failure rate limit.
    settings = {"lines": args.lines, "host_failures_per_hour": 10**6, "synthetic_check": True}
    with (
        tempfile.TemporaryDirectory() as directory,
        ServerProcess(Path(directory), **settings) as server,
    ):
        call_count = args.lines * (duration_s / MIN_CALL_S + 2)
        if args.server_core is not None:  # refused calls are retried immediately
            call_count = MAX_CALLS_PER_S * (duration_s + MIN_CALL_S)
        pending_plans = plan_calls(server, trials, int(0.85 * call_count))
        if args.server_core is not None:
            _set_cpu_affinity(
                server, args.server_core, duration_s + 2 * MIN_CALL_S if args.rival else 0
            )
        results, usage = generate_load(
            server,
            iter(pending_plans),
            args.lines,
            duration_s,
            NetworkImpairments(args.loss, args.jitter, dtmf_frames=DTMF_FRAMES),
        )
        print(usage)
        print_report(server, trials, results)


if __name__ == "__main__":
    main()
