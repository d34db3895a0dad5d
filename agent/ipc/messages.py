"""The JSON messages between the pjsua2 program and the rest of Pehchan.

That program parses SIP with an unpatched library, so its messages are never unpickled.
"""

import base64
import json
import os
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, Self

DTMF_DIGITS = "0123456789*#"  # Indexed by RFC 4733 event code.
MAX_MESSAGE_BYTES = 2**16
MAX_DESCRIPTOR_COUNT = 8
# Master key and salt, optional lifetime (enforced only by the sender), and MKI value and length.
_KEY_PARAMETER_PATTERN = re.compile(
    r"inline:([A-Za-z0-9+/]{40})(?:\|[\d^]+(?![\d:]))?(?:\|(\d{1,20}):(\d{1,3}))?", re.I
)
_CRYPTO_PATTERN = re.compile(
    r"^a=crypto:(\d{1,9}) (AES_CM_128_HMAC_SHA1_(?:80|32)) (inline:\S+)\r$", re.M | re.I
)


class Message:
    """Base of the dataclasses that MessageSocket serialises, tagged with their class name."""

    types_by_name: ClassVar[dict[str, type["Message"]]] = {}

    def __init_subclass__(cls) -> None:
        Message.types_by_name[cls.__name__] = cls


# Between the supervisor and the program.


@dataclass(frozen=True)
class ProgramReady(Message):
    """pjsua2 is imported."""


@dataclass(frozen=True)
class WorkerConfig(Message):
    """A request to fork a worker, with every setting that the worker may know."""

    name: str
    worker_index: int
    first_slot_index: int
    slot_count: int
    sip_host: str
    sip_port: int
    public_host: str
    public_port: int
    rtp_host: str
    min_rtp_port: int
    max_rtp_port: int
    proxy_port: int | None  # Kamailio's internal port on `sip_host`
    allowed_networks: list[str]
    require_srtp: bool
    register_as: str | None
    register_password: str | None = field(repr=False)

    @property
    def slots(self) -> slice:
        """This worker's part of an array with one item per call slot of the server."""
        return slice(self.first_slot_index, self.first_slot_index + self.slot_count)


@dataclass(frozen=True)
class WorkerStarted(Message):
    pid: int


@dataclass(frozen=True)
class LogRecord(Message):
    level: str
    event: str
    fields: dict[str, Any]


# From the dialogue server to a worker.


@dataclass(frozen=True)
class CallbackOrder(Message):
    """A request to dial. It is sent with a socket, on which the worker replies.

    The replies are CallbackStarted and then CallEnded. Closing the socket cancels the call, unless
    it has been answered.
    """

    sip_call_id: str
    phone_number: str = field(repr=False)
    trunk_address: str
    ring_timeout_s: float


@dataclass(frozen=True)
class CallbackStarted(Message):
    """A worker has taken the CallbackOrder."""


# From a worker to a media process.


@dataclass(frozen=True)
class InviteReceived(Message):
    """Sent with three sockets: the call's own message socket, RTP and RTCP."""

    invite: str
    source_host: str


@dataclass(frozen=True)
class CallbackAnswered(Message):
    """Sent in place of InviteReceived for a call that the worker dialled."""

    sip_call_id: str
    trunk_host: str


@dataclass(frozen=True)
class CryptoAttribute(Message):
    """One side's `a=crypto` line (RFC 4568)."""

    tag: str
    suite: str
    key_parameters: str = field(repr=False)

    @classmethod
    def from_sdp(cls, sdp: str) -> Self | None:
        match = _CRYPTO_PATTERN.search(sdp)
        return cls(match[1], match[2].upper(), match[3]) if match else None

    @classmethod
    def generate_key(cls, tag: str = "1", suite: str = "AES_CM_128_HMAC_SHA1_80") -> Self:
        return cls(tag, suite, f"inline:{base64.b64encode(os.urandom(30)).decode()}")

    def parse_keys(self) -> dict[bytes, bytes]:
        """Return each master key and salt by its MKI, which is empty if packets carry none."""
        keys = {}
        for key, mki_value, mki_length in _KEY_PARAMETER_PATTERN.findall(self.key_parameters):
            byte_count = int(mki_length or 0)
            mki = (int(mki_value or 0) % 256**byte_count).to_bytes(byte_count)
            keys[mki] = base64.b64decode(key)
        return keys

    def to_sdp(self) -> str:
        return f"a=crypto:{self.tag} {self.suite} {self.key_parameters}\r\n"


@dataclass(frozen=True)
class NegotiatedMedia(Message):
    """The result of an SDP offer and answer."""

    remote_host: str
    remote_port: int
    codec_name: str
    payload_type: int
    can_send: bool
    local_crypto: CryptoAttribute | None = None
    remote_crypto: CryptoAttribute | None = None
    remote_rtcp_host: str | None = None  # These two are set only by `a=rtcp:` (RFC 3605).
    remote_rtcp_port: int | None = None
    is_on_hold: bool = False


@dataclass(frozen=True)
class MediaUpdated(Message):
    media: NegotiatedMedia | None  # None if there is no usable stream


@dataclass(frozen=True)
class CallConfirmed(Message):
    """The dialog is confirmed by an ACK."""


@dataclass(frozen=True)
class DtmfDigits(Message):
    """Digits that a worker received by INFO, or that the user agent should send."""

    digits: str


@dataclass(frozen=True)
class TransferProgress(Message):
    status_code: int


@dataclass(frozen=True)
class CallEnded(Message):
    is_internal_error: bool = False
    status_line: str = ""
    is_diverted: bool = False  # Only for a call-back.


# From a media process to a worker.


@dataclass(frozen=True)
class CallAttached(Message):
    """The media process has taken over the call's RTP sockets."""


@dataclass(frozen=True)
class TransferRequest(Message):
    uri: str


@dataclass(frozen=True)
class HangUpRequest(Message):
    pass


# Between the scripted caller and its user agent.


@dataclass(frozen=True)
class DialRequest(Message):
    uri: str


@dataclass(frozen=True)
class AudioFrames(Message):
    """Whole 20 ms frames of 16-bit PCM at 8 kHz."""

    pcm_base64: str

    @classmethod
    def from_pcm(cls, pcm: bytes) -> Self:
        return cls(base64.b64encode(pcm).decode())

    def to_pcm(self) -> bytes:
        return base64.b64decode(self.pcm_base64)


class HasDescriptor(Protocol):
    def fileno(self) -> int: ...


def _encode_object(message: Message) -> dict[str, Any]:
    return {"$type": type(message).__name__, **vars(message)}


def _decode_object(fields: dict[str, Any]) -> object:
    return Message.types_by_name[fields.pop("$type")](**fields) if "$type" in fields else fields


class MessageSocket:
    """A Unix SOCK_SEQPACKET socket that carries one message, and its descriptors, per packet."""

    def __init__(self, descriptor: int, timeout_s: float | None = 0) -> None:
        """With `timeout_s` 0, an operation that would block raises BlockingIOError."""
        self._socket = socket.socket(fileno=descriptor)
        self._socket.settimeout(timeout_s)
        self.fileno, self.close = self._socket.fileno, self._socket.close
        self.set_timeout = self._socket.settimeout

    @classmethod
    def create_pair(cls, timeout_s: float | None = 0) -> tuple[Self, Self]:
        first, second = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return cls(first.detach(), timeout_s), cls(second.detach(), timeout_s)

    def send(self, message: Message, attachments: Sequence[HasDescriptor] = ()) -> None:
        data = json.dumps(message, default=_encode_object).encode()
        try:
            socket.send_fds(self._socket, [data], [item.fileno() for item in attachments])
        except ConnectionError:
            return  # `receive` reports that the peer has closed.

    def receive(self) -> tuple[Message | None, list[int]]:
        """Return a message and its descriptors. The message is None at EOF or if malformed."""
        limits = MAX_MESSAGE_BYTES, MAX_DESCRIPTOR_COUNT
        try:
            data, descriptors, *_ = socket.recv_fds(self._socket, *limits)
        except ConnectionError:
            # The peer closed with our data unread. Its own last messages are still queued.
            data, descriptors, *_ = socket.recv_fds(self._socket, *limits)
        try:
            message = json.loads(data, object_hook=_decode_object)
        except (ValueError, KeyError, TypeError, RecursionError):
            message = None
        return message if isinstance(message, Message) else None, descriptors
