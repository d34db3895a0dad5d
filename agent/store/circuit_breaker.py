"""The circuit breaker of the PostgreSQL and Redis clients."""

import math
import time


class CircuitBreaker:
    """Open for `cooldown_s` seconds after each failure. Callers fail immediately while it is."""

    def __init__(self, cooldown_s: float) -> None:
        self._cooldown_s, self._open_until = cooldown_s, -math.inf

    @property
    def is_open(self) -> bool:
        return time.monotonic() < self._open_until

    def record_failure(self) -> None:
        self._open_until = time.monotonic() + self._cooldown_s

    def reset_backoff(self) -> None:
        self._open_until = -math.inf
