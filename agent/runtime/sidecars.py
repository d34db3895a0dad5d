"""Supervised sidecars: Kamailio, probed by SIP OPTIONS, and the default Redis.

Redis starts only if `redis_url` is unset. It listens on a Unix socket, without persistence.
"""

import secrets
import socket
import time
from collections.abc import Mapping
from contextlib import suppress

from agent.ipc.shared_state import HealthStatus
from agent.runtime.installation import find_redis_server
from agent.runtime.supervisor import HANG_TIMEOUT_S, START_TIMEOUT_S, ExternalProgram
from agent.settings import Address, Settings
from agent.sip import kamailio
from agent.store.cache import SOCKET_NAME

PROBE_INTERVAL_S = 0.5
PRUNE_INTERVAL_S = 10


class SipProxy(ExternalProgram):
    should_linger = True  # It relays the watchdog's BYEs.

    def __init__(
        self,
        settings: Settings,
        targets: Mapping[Address, int],
        internal_address: Address,
        health: HealthStatus,
    ) -> None:
        self._internal_address, self._health, self._secret = (
            internal_address,
            health,
            secrets.token_hex(16),
        )
        directory = kamailio.write_config(settings, targets, internal_address, self._secret)
        super().__init__(
            "kamailio",
            kamailio.build_command(),
            directory,
            self._probe_readiness,
            kamailio.relay_log_line,
        )
        self._socket = socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.connect((str(internal_address.host), internal_address.port))
        self._state, self._probed_at, self._pruned_at = "serving", 0.0, 0.0

    def set_state(self, state: str) -> None:
        """Send `serving`, `stopping` or `saturated`. It is resent in case Kamailio restarts."""
        now = time.monotonic()
        if (
            state != self._state
            or now - self._probed_at > PROBE_INTERVAL_S
            or not self._has_responded
        ):
            self._state = state
            self._send_probe()
        if now - self._pruned_at > PRUNE_INTERVAL_S:
            self._pruned_at = now
            kamailio.prune_dialogs(self._directory)

    def is_hung(self) -> bool:
        self._read_responses()
        answered_at = self._health.proxy_answered_at
        timeout_s = HANG_TIMEOUT_S if answered_at > self.started_at else START_TIMEOUT_S
        return bool(self.pid) and self._probed_at - max(answered_at, self.started_at) > timeout_s

    def _probe_readiness(self) -> bool:
        self._read_responses()
        self._send_probe()
        return self._has_responded

    @property
    def _has_responded(self) -> bool:
        return bool(self._health.proxy_answered_at > self.started_at)

    def _send_probe(self) -> None:
        self._probed_at = time.monotonic()
        self._send_command("OPTIONS", self._state, secrets.token_hex(8))

    def _send_command(self, method: str, command: str, call_id: str) -> None:
        branch = secrets.token_hex(8)
        request = (
            f"{method} sip:{command}@{self._secret} SIP/2.0\r\n"
            f"Via: SIP/2.0/UDP 127.0.0.1;rport;branch=z9hG4bK{branch}\r\nCall-ID: {call_id}\r\n"
            f"From: <sip:supervisor>;tag=1\r\nTo: <sip:edge>\r\nCSeq: 1 {method}\r\n\r\n"
        )
        with suppress(OSError):
            self._socket.send(request.encode())

    def _read_responses(self) -> None:
        with suppress(OSError):
            while self._socket.recv(1000):
                if not self._has_responded:  # A new Kamailio counts no load for earlier calls.
                    for call_id in kamailio.read_call_ids(self._directory):
                        # The dispatcher counts load only for an INVITE.
                        self._send_command("INVITE", "restore", call_id)
                self._health.proxy_answered_at = time.monotonic()


def find_redis_executable() -> str:
    """Returns the path of redis-server, or raises InputError if none is installed."""
    return str(find_redis_server())


def build_redis_command() -> list[str]:
    """Return the redis-server command, which must run in the data directory."""
    listen_options = ["--port", "0", "--unixsocket", SOCKET_NAME, "--unixsocketperm", "600"]
    memory_options = ["--save", "", "--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru"]
    return [find_redis_executable(), *listen_options, *memory_options]
