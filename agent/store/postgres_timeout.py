"""Client-side timeouts for a PostgreSQL server that is suspended but still connected.

Its kernel keeps acknowledging packets, so neither TCP nor the server ever times out.
"""

import time
from typing import Any

import psycopg

from agent.store.circuit_breaker import CircuitBreaker

COOLDOWN_S = 5.0  # After a query times out, further queries fail immediately for this period.


class TimeoutBreaker(CircuitBreaker):
    def __init__(self, timeout_s: float) -> None:
        super().__init__(COOLDOWN_S)
        self.timeout_s = timeout_s

    def create_connection(
        self, _dialect: object, _record: object, args: Any, options: Any
    ) -> _Connection:
        self.raise_if_open()
        try:
            connection = _Connection.connect(*args, **options)
        except psycopg.errors.ConnectionTimeout:
            raise self.record_timeout() from None
        connection.breaker = self
        return connection

    def raise_if_open(self) -> None:
        """Raise OperationalError if a query timed out within the last COOLDOWN_S seconds."""
        if self.is_open:
            raise psycopg.OperationalError("the database has stopped answering")

    def record_timeout(self) -> psycopg.OperationalError:
        self.record_failure()
        return psycopg.OperationalError("the database has stopped answering")


class _Connection(psycopg.Connection[Any]):
    breaker: TimeoutBreaker

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        started_at = time.monotonic()
        try:
            self.breaker.raise_if_open()
        except psycopg.OperationalError:
            self.pgconn.finish()
            raise
        try:
            return super().wait(gen, interval, timeout or self.breaker.timeout_s)
        except Exception:
            if time.monotonic() - started_at < self.breaker.timeout_s:
                raise
            self.pgconn.finish()
            raise self.breaker.record_timeout() from None
