"""Helpers for Unix sockets and RTP ports."""

import os
import secrets
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def _open_directory(directory: Path) -> int:
    return os.open(directory, os.O_PATH)


def get_socket_address(path: Path) -> str:
    """Return an alias of `path` that fits the 108-byte limit on Unix socket addresses."""
    return f"/proc/self/fd/{_open_directory(path.parent)}/{path.name}"


def is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return path.exists() and probe.connect_ex(get_socket_address(path)) == 0


def connect_unix_socket(address: str) -> socket.socket:
    """Return a non-blocking stream socket. Raise OSError if the listener's backlog is full."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def duplicate_udp_socket(port: int) -> socket.socket:
    """Return a duplicate of the UDP socket that a library has bound to `port` in this process."""
    for entry in Path("/proc/self/fd").iterdir():
        if not entry.is_socket():
            continue
        duplicate = socket.socket(fileno=os.dup(int(entry.name)))
        is_udp = (duplicate.family, duplicate.type) == (socket.AF_INET, socket.SOCK_DGRAM)
        if is_udp and duplicate.getsockname()[1] == port:
            return duplicate
        duplicate.close()
    raise OSError(f"no UDP socket is bound to port {port}")


def discard_datagrams(udp_socket: socket.socket, max_count: int = 10_000) -> None:
    """Empty the receive buffer of the non-blocking `udp_socket`."""
    with suppress(OSError):
        for _ in range(max_count):
            udp_socket.recv(1)


def bind_rtp_ports(host: str, port_range: tuple[int, int]) -> tuple[socket.socket, socket.socket]:
    """Return sockets for RTP and RTCP, on a random even port and the next odd one."""
    even_ports = range(port_range[0], port_range[1], 2)
    start_index = secrets.randbelow(len(even_ports))
    for index in range(start_index, start_index + len(even_ports)):
        socket_type = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        rtp, rtcp = socket.socket(type=socket_type), socket.socket(type=socket_type)
        try:
            rtp.bind((host, port := even_ports[index % len(even_ports)]))
            rtcp.bind((host, port + 1))
        except OSError:
            rtp.close()
            rtcp.close()
        else:
            rtcp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 0)  # Incoming RTCP is not read.
            return rtp, rtcp
    raise OSError("every port of rtp_ports is in use")
