"""State in shared memory, which stays readable when the process that writes it hangs or dies."""

import ctypes
import mmap
import os
import socket
import time
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Self

_MFD_CLOEXEC = 1
MAX_BYE_BYTES = 4200
DIALOG_TTL_S = 900  # Longer than any call.
PROXY_TIMEOUT_S = 2.0
MAX_LATENESS_SAMPLE_S = 0.5  # One long stall, such as a paused VM, must not dominate the mean.


class SharedArray[T: ctypes.Structure]:
    """Structures mapped from a file descriptor, which another program can map as well."""

    def __init__(self, item_type: type[T], descriptor: int) -> None:
        self.descriptor, mapping = descriptor, mmap.mmap(descriptor, 0)
        item_size = ctypes.sizeof(item_type)
        offsets = range(0, len(mapping) - item_size + 1, item_size)
        self.items = [item_type.from_buffer(mapping, offset) for offset in offsets]

    @classmethod
    def create_mapping(
        cls,
        item_type: type[T],
        item_count: int = 1,
        path: Path | None = None,
        should_truncate: bool = True,
    ) -> Self:
        """Return zeroed items, backed by the file `path` or else by anonymous memory.

        Unless `should_truncate`, existing items in `path` are kept, even beyond `item_count`.
        """
        if path:
            flags = os.O_RDWR | os.O_CREAT | (os.O_TRUNC if should_truncate else 0)
            descriptor = os.open(path, flags, 0o600)
        else:
            # conda-forge's Python is built without os.memfd_create.
            descriptor = ctypes.CDLL(None).memfd_create(item_type.__name__.encode(), _MFD_CLOEXEC)
        # Allocated now, so that a disk that fills up later causes no SIGBUS.
        os.posix_fallocate(descriptor, 0, item_count * ctypes.sizeof(item_type))
        return cls(item_type, descriptor)

    def fileno(self) -> int:
        return self.descriptor


class WorkerState(IntEnum):
    SERVING = 0
    SATURATED = 1  # Refuse new calls for now.
    UNAVAILABLE = 2  # Refuse new calls, since no dialogue server is running.
    DRAINING = 3  # Refuse new calls, and exit after the last one.
    STOPPING = 4


class Heartbeat(ctypes.Structure):
    """A child process's liveness and load, and the state that its supervisor requests."""

    _fields_ = (
        ("updated_at", ctypes.c_double),  # 0 until the child is ready
        ("lateness_s", ctypes.c_double),
        ("call_count", ctypes.c_int),
        ("requested_state", ctypes.c_int),
    )

    def update_timestamp(self) -> WorkerState:
        """Record that the child is alive, and return the requested state."""
        self.updated_at = time.monotonic()
        return WorkerState(self.requested_state)

    def record_lateness(self, lateness_s: float | None, weight: float) -> None:
        """Add a wake-up delay to the moving average. None resets it, for an idle child."""
        if lateness_s is None:
            self.lateness_s = 0.0
        else:
            self.lateness_s += weight * (min(lateness_s, MAX_LATENESS_SAMPLE_S) - self.lateness_s)

    def reset_fields(self) -> None:
        self.updated_at = self.lateness_s = self.call_count = 0

    @property
    def is_serving(self) -> bool:
        is_alive = time.monotonic() - self.updated_at < 2
        return is_alive and self.requested_state < WorkerState.DRAINING


class RegistrationState(IntEnum):
    NOT_REQUIRED = 0
    FAILED = 1  # Also before the first REGISTER is answered.
    REGISTERED = 2


class HealthStatus(ctypes.Structure):
    """The health of a running server, in a file that `doctor` reads."""

    _fields_ = (
        ("proxy_answered_at", ctypes.c_double),  # 0 without Kamailio
        ("registration", ctypes.c_int),
        ("is_saturated", ctypes.c_bool),
    )

    @classmethod
    def from_file(cls, path: Path) -> Self:
        return cls.from_buffer_copy(path.read_bytes())

    @property
    def is_proxy_responsive(self) -> bool:
        answered_at = self.proxy_answered_at
        return not answered_at or time.monotonic() - answered_at < PROXY_TIMEOUT_S

    def get_error(self) -> str | None:
        """Return the reason why no call can be answered now, or None."""
        if not self.is_proxy_responsive:
            return "Kamailio does not answer"
        if self.registration == RegistrationState.FAILED:
            return "registration has failed: check register_as and register_password"
        if self.is_saturated:
            return "the processor is saturated, so new calls are refused: lower lines"
        return None


class PendingBye(ctypes.Structure):
    """The BYE for one call slot, which another process sends if the slot's worker dies."""

    _fields_ = (
        ("stored_at", ctypes.c_double),  # Unix time, which is still valid after a reboot.
        ("destination", ctypes.c_char * 24),
        ("request", ctypes.c_char * MAX_BYE_BYTES),
    )

    def store_request(self, destination: str, request: bytes) -> None:
        self.destination, self.request = destination.encode(), request[:MAX_BYE_BYTES]
        self.stored_at = time.time()

    def clear_request(self) -> None:
        ctypes.memset(ctypes.addressof(self), 0, ctypes.sizeof(self))

    def send(self, source: tuple[str, int], proxy_port: int | None) -> bool:
        """Send the BYE, unless stale, from a worker's address `source`, which Kamailio trusts.

        Return False on failure, such as when the worker still has `source` bound.
        """
        destination, request = self.destination, self.request
        if not (request and abs(time.time() - self.stored_at) < DIALOG_TTL_S):
            return True
        if proxy_port:  # It differs for each run of the server, and a Route header names it too.
            destination = f"{source[0]}:{proxy_port}".encode()
            request = request.replace(b"<sip:%b;" % self.destination, b"<sip:%b;" % destination)
        with suppress(OSError, ValueError), socket.socket(type=socket.SOCK_DGRAM) as sender:
            host, _, port = destination.decode().partition(":")
            sender.bind(source)
            sender.sendto(request, (host, int(port)))
            return True
        return False
