"""Admission control: new calls are refused before they would degrade those in progress.

Each process measures its wake-up delay, which stays near zero until the CPU is almost saturated
and then rises quickly. Delayed audio is buffered by the kernel, so there is time to react. A call
uses little CPU until its utterances arrive, so the call count is limited too, and to a lower
number while other programs leave no CPU idle.
"""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

from agent.ipc.shared_state import HealthStatus, Heartbeat, WorkerState
from agent.logs import log

HIGH_LATENESS_S, LOW_LATENESS_S = 0.015, 0.006  # Mean media delay to start, and stop, refusing.
MAX_DIALOGUE_LATENESS_S = 0.25
HIGH_CALLS_PER_CORE, LOW_CALLS_PER_CORE = 110, 105  # The load to start, and stop, refusing.
CONTENDED_CALLS_PER_CORE = 20
MIN_IDLE_RATIO = 0.05
CPU_SAMPLE_INTERVAL_S = 1.0


class CpuMonitor:
    """Measures the idle time of the cores in this process's affinity mask."""

    def __init__(self) -> None:
        self._sampled_at, self._idle_ticks, self._total_ticks = float("-inf"), 0, 0
        self._idle_ratio = 1.0

    def get_idle_ratio(self) -> float:
        """Time spent on low-priority work counts as idle, since calls preempt it."""
        if (now := time.monotonic()) - self._sampled_at >= CPU_SAMPLE_INTERVAL_S:
            core_names = {f"cpu{core}" for core in os.sched_getaffinity(0)}
            rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
            # The columns are user, nice, system, idle, iowait, irq, softirq and steal.
            ticks = [[*map(int, row[1:9])] for row in rows if row[0] in core_names]
            idle_ticks = sum(core[1] + core[3] + core[4] for core in ticks)
            total_ticks = sum(map(sum, ticks))
            if (elapsed_ticks := total_ticks - self._total_ticks) > 0:
                self._idle_ratio = (idle_ticks - self._idle_ticks) / elapsed_ticks
            self._sampled_at, self._idle_ticks, self._total_ticks = now, idle_ticks, total_ticks
        return self._idle_ratio


class AdmissionController:
    def __init__(
        self,
        workers: Sequence[Heartbeat],
        media: Sequence[Heartbeat],
        dialogues: Heartbeat,
        health: HealthStatus,
        get_idle_ratio: Callable[[], float],
    ) -> None:
        self._media, self._get_idle_ratio = media, get_idle_ratio
        self._workers, self._dialogues, self._health = workers, dialogues, health
        self._state = WorkerState.SERVING

    def update_state(self) -> WorkerState:
        """Return the state that the server should be in, and request it of every worker."""
        if self._check_saturation():
            state = WorkerState.SATURATED
        else:
            state = WorkerState.SERVING if self._dialogues.is_serving else WorkerState.UNAVAILABLE
        if state is not self._state:
            self._state = state
            for worker in self._workers:
                worker.requested_state = state
        return state

    def _check_saturation(self) -> bool:
        was_saturated, now = bool(self._health.is_saturated), time.monotonic()
        # A stale heartbeat does not indicate load. The supervisor handles a hung process.
        delays = [m.lateness_s for m in self._media if m.lateness_s and now - m.updated_at < 1]
        lateness_s = fmean(delays) if delays else 0.0
        is_late = lateness_s > (LOW_LATENESS_S if was_saturated else HIGH_LATENESS_S)
        is_dialogue_late = bool(delays) and self._dialogues.lateness_s > MAX_DIALOGUE_LATENESS_S
        call_limit = LOW_CALLS_PER_CORE if was_saturated else HIGH_CALLS_PER_CORE
        if self._get_idle_ratio() < MIN_IDLE_RATIO:
            call_limit = CONTENDED_CALLS_PER_CORE
        calls_per_core = sum(m.call_count for m in self._media) / len(os.sched_getaffinity(0))
        is_saturated = is_late or is_dialogue_late or calls_per_core >= call_limit
        if is_saturated != was_saturated:
            self._health.is_saturated = is_saturated
            event = "saturated" if is_saturated else "unsaturated"
            log.warning(event, late_ms=round(1000 * lateness_s))
        return is_saturated
