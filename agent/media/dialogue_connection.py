"""The per-call connection between a media process and the dialogue server.

The media process sends a CallInfo and then events, and the dialogue server sends commands. Each
event carries the count of preceding commands, so that one for a superseded prompt can be dropped.
"""

import pickle
import select
import socket
from multiprocessing.connection import Connection

from agent.dialogue.actions import (
    CaptureFailed,
    Command,
    Disconnected,
    Event,
    PlaybackEnded,
    WordCaptured,
)
from agent.dialogue.config import CallInfo
from agent.ipc.sockets import connect_unix_socket

_SEND_BUFFER_BYTES = 2**19  # Fits the longest utterance, as does Linux's default cap of 416 kB.


class MediaConnection:
    """The media process's non-blocking end. A full send buffer raises an error."""

    def __init__(self, dialogue_address: str, call_info: CallInfo) -> None:
        unix_socket = connect_unix_socket(dialogue_address)
        unix_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        self._connection, self.command_count = Connection(unix_socket.detach()), 0
        self.fileno, self.close = self._connection.fileno, self._connection.close
        self._connection.send(call_info)

    def receive(self) -> Command:
        command: Command = self._connection.recv()
        self.command_count += 1
        return command

    def send(self, event: Event) -> None:
        self._connection.send_bytes(pickle.dumps((self.command_count, event)))


class DialogueConnection:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._command_count = connection, 0
        self._poller = select.poll()  # `Connection.poll` builds a selector on every call
        self._poller.register(connection, select.POLLIN)
        self.call_info: CallInfo = connection.recv()

    def send(self, command: Command) -> None:
        self._command_count += 1
        try:
            self._connection.send_bytes(pickle.dumps(command))
        except OSError:
            return  # `receive` reports that the peer has closed.

    def receive(self, timeout_s: float) -> Event | None:
        """Return the next event, or None on timeout or if the event is stale."""
        try:
            if not self._poller.poll(1000 * max(0, timeout_s)):
                return None
            event: Event
            command_count, event = self._connection.recv()
        except EOFError, OSError:
            return Disconnected(is_internal_error=True)
        is_stale = command_count != self._command_count and isinstance(
            event, PlaybackEnded | WordCaptured | CaptureFailed
        )
        return None if is_stale else event
