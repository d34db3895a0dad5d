"""Health, readiness and Prometheus metrics, served on the `monitor` address if one is set."""

import math
import threading
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, make_server

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from agent import logs
from agent.errors import DatabaseError, InputError
from agent.ipc.shared_state import HealthStatus, RegistrationState
from agent.service import maintenance, webhooks
from agent.service.call_records import CallRecordWriter
from agent.store.store import Store


class _RequestHandler(WSGIRequestHandler):
    timeout = 5

    def log_message(self, format: str, *args: Any) -> None:
        """Suppress the access log, since probes arrive every few seconds."""


class Monitor:
    def __init__(self, store: Store, count_slots: Callable[[], int], health: HealthStatus) -> None:
        self._store, self._count_slots, self._health = store, count_slots, health
        registry = CollectorRegistry()

        def create_gauge(name: str, description: str) -> Gauge:
            return Gauge(f"pehchan_{name}", description, registry=registry)

        self.active_calls = create_gauge("calls_in_progress", "Calls in progress")
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "ready": ("Whether /readyz answers 200", lambda: not self._get_health_error()),
            "lines": ("Call slots whose worker is serving", count_slots),
            "cache_up": ("Whether the Redis model cache responds", store.cache.is_available),
            "database_up": (
                "Whether the database accepts writes",
                lambda: not maintenance.check_database(store),
            ),
            "disk_ok": (
                "Whether the data directory has free space",
                lambda: not maintenance.check_disk(store.settings),
            ),
            "edge_up": (
                "Whether Kamailio answers, if it is in use",
                lambda: health.is_proxy_responsive,
            ),
            "registered": (
                "0 if register_as has failed",
                lambda: health.registration != RegistrationState.FAILED,
            ),
            "saturated": (
                "Whether calls are refused due to CPU saturation",
                lambda: health.is_saturated,
            ),
            "clock_credible": ("Whether the clock is trusted for purging", self._is_clock_trusted),
            "webhook_backlog": (
                "Undelivered webhook events, on all hosts",
                lambda: self._measure_backlog()[0],
            ),
            "webhook_oldest_seconds": (
                "The age of the oldest undelivered webhook event",
                lambda: self._measure_backlog()[1],
            ),
            "log_lines_dropped": (
                "Log lines dropped due to backpressure",
                logs.count_dropped_lines,
            ),
        }
        for name, (description, getter) in gauges.items():
            create_gauge(name, description).set_function(getter)
        self._lockouts = Counter("pehchan_locks", "Calls that locked an ID", registry=registry)
        self._flags = Counter(
            "pehchan_flags", "Calls flagged for the fraud team", registry=registry
        )
        self._failed_transfers = Counter(
            "pehchan_failed_transfers", "Calls whose transfer failed", registry=registry
        )
        self._calls = Counter(
            "pehchan_calls", "Ended calls", ["outcome", "reason"], registry=registry
        )
        self._decision_latency = Histogram(
            "pehchan_decision_seconds",
            "From the last word to the stored decision",
            buckets=(0.005, 0.01, 0.02, 0.04, 0.1, 0.25, 1, 5),
            registry=registry,
        )
        self._metrics_app = make_wsgi_app(registry)
        if address := store.settings.monitor:
            try:
                server = make_server(
                    str(address.host),
                    address.port,
                    self._handle_request,
                    ThreadingWSGIServer,
                    _RequestHandler,
                )
            except OSError as error:
                raise InputError(
                    f"setting monitor: cannot use {address}: {error.strerror}"
                ) from None
            threading.Thread(target=server.serve_forever, daemon=True).start()

    def record_call(self, writer: CallRecordWriter) -> None:
        self._calls.labels(writer.record.outcome or "none", writer.record.reason or "none").inc()
        record = writer.record
        self._lockouts.inc(bool(record.details.locked))
        self._flags.inc(record.flagged)
        self._failed_transfers.inc(any(step.event == "transfer_failed" for step in record.timeline))
        if writer.call_result:
            self._decision_latency.observe(writer.decision_ms / 1000)

    def _get_health_error(self) -> str | None:
        if not self._count_slots():
            return "no worker takes calls"
        return (
            self._health.get_error()
            or maintenance.check_disk(self._store.settings)
            or maintenance.check_database(self._store)
        )

    def _measure_backlog(self) -> tuple[float, float]:
        """Return the number of undelivered webhook events, and the age of the oldest."""
        try:
            backlog = webhooks.measure_backlog(self._store)
        except DatabaseError:
            return math.nan, math.nan  # `database_up` reports this error.
        return backlog.event_count, backlog.oldest_age_s

    def _is_clock_trusted(self) -> bool:
        try:
            return not maintenance.check_clock(self._store)
        except DatabaseError:
            return True  # `database_up` reports this error.

    def _handle_request(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        health_error = None
        match environ["PATH_INFO"]:
            case "/metrics":
                metrics: Iterable[bytes] = self._metrics_app(environ, start_response)
                return metrics
            case "/healthz":
                status = "200 OK"
            case "/readyz":
                health_error = self._get_health_error()
                status = "503 Service Unavailable" if health_error else "200 OK"
            case _:
                status = "404 Not Found"
        start_response(status, [("Content-Type", "text/plain")])
        return [f"{health_error or status[4:]}\n".encode()]
