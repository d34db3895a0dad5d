"""Non-blocking logging, as JSON lines or as text on a terminal. docs/logs.md lists the events."""

import atexit
import os
import queue
import sys
import threading
from ctypes import c_longlong
from multiprocessing.sharedctypes import RawValue
from typing import TYPE_CHECKING, Any, TextIO, cast

MAX_QUEUED_LINES = 20_000  # per process
DRAIN_TIMEOUT_S = 1.0


class LogWriter:
    """Writes lines from one thread per process, and drops new lines when the queue is full.

    Create it before forking, so that all processes share `dropped_count`.
    """

    _is_started: bool

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._dropped_count = descriptor, RawValue(c_longlong)
        self._reset_queue()
        os.register_at_fork(after_in_child=self._reset_queue)

    @property
    def dropped_count(self) -> int:
        return int(self._dropped_count.value)

    def write(self, line: str) -> None:
        if not self._is_started:
            self._is_started = True
            threading.Thread(target=self._run_write_loop, daemon=True).start()
        if self._queue.qsize() < MAX_QUEUED_LINES:
            self._queue.put(line.encode(errors="backslashreplace"))
        else:
            self._dropped_count.value += 1

    def flush(self) -> None:
        """Do nothing: structlog calls this after each line, so only `drain_queue` may block."""

    def drain_queue(self) -> None:
        if self._is_started:
            self._queue.put(drained := threading.Event())
            drained.wait(DRAIN_TIMEOUT_S)

    def _reset_queue(self) -> None:
        # An Event in the queue is set once the lines before it are written.
        self._queue: queue.SimpleQueue[bytes | threading.Event] = queue.SimpleQueue()
        self._is_started = False

    def _run_write_loop(self) -> None:
        while line := self._queue.get():
            if isinstance(line, threading.Event):
                line.set()
                continue
            try:
                while line:  # one write per line, so that processes never interleave output
                    line = line[os.write(self._descriptor, line) :]
            except OSError:
                self._dropped_count.value += 1


if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger


_writers: list[LogWriter] = []


def count_dropped_lines() -> int:
    return sum(writer.dropped_count for writer in _writers)


def drain_writers() -> None:
    """Wait up to DRAIN_TIMEOUT_S for each writer's queued lines, before the process exits."""
    for writer in _writers:
        writer.drain_queue()


def configure_server_logging() -> None:
    """Log to stdout, without ever blocking or raising in the caller."""

    writer = LogWriter(sys.stdout.fileno())
    configure_logging(cast("TextIO", writer), sys.stdout.isatty())
    _writers.append(writer)
    atexit.register(drain_writers)


def configure_logging(stream: TextIO, is_terminal: bool = False) -> None:
    import structlog

    class Logger:
        """A lock-free logger: a forked child could inherit structlog's write lock held."""

        def msg(self, line: str) -> None:
            stream.write(f"{line}\n")
            stream.flush()

        debug = info = warning = error = msg

    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(
                "%H:%M:%S" if is_terminal else "iso", utc=not is_terminal
            ),
            # repr escapes terminal control sequences in caller-supplied text.
            structlog.dev.ConsoleRenderer(repr_native_str=True, pad_event_to=16, sort_keys=False)
            if is_terminal
            else structlog.processors.JSONRenderer(),
        ],
        logger_factory=lambda *_: Logger(),
    )


class _LazyLogger:
    """Imports structlog on first use: it is slow to import, and most commands log nothing."""

    def __getattr__(self, name: str) -> Any:
        import structlog

        if not structlog.is_configured():
            # Only servers log to stdout: other commands print their results there.
            configure_logging(sys.stderr, sys.stderr.isatty())
        return getattr(structlog.get_logger(), name)


log = cast("FilteringBoundLogger", _LazyLogger())


def write_record(level: str, event: str, fields: dict[str, Any]) -> None:
    """Log a record that another program sent. An unknown `level` is logged as an error."""
    getattr(log, level if level in ("debug", "info", "warning") else "error")(event, **fields)
