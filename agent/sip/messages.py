"""Parsing and building of SIP messages. The SIP worker's Python 3.12 imports this module too."""

import re
import secrets
from dataclasses import dataclass
from typing import Self

from agent.ipc.messages import DTMF_DIGITS

MAX_SIP_MESSAGE_BYTES = 4000  # pjsip's receive buffer, to which it truncates a datagram.
_DTMF_PATTERN = re.compile(
    r"""(?:^|[\s;])(?:signal|d|digit|dtmf)\s*[=:]\s*"?([^\s;"]+)|\A\s*(\S{1,2})\s*\Z"""
)
_DTMF_NAMES = {str(code): digit for code, digit in enumerate(DTMF_DIGITS)} | {
    "*": "*",
    "#": "#",
    "%23": "#",
}
_DTMF_NAMES |= {"star": "*", "hash": "#", "pound": "#"}
_DTMF_CONTENT_TYPES = ("application/dtmf", "application/vnd.nortelnetworks.digits")
# The CSeq must exceed all that pjsip has used in the dialog, which start below 32,768.
_BYE_CSEQ = 1_000_000


@dataclass(frozen=True)
class Headers:
    pairs: list[tuple[str, str]]
    body: str | None  # None if pjsip's 4,000-byte limit truncated the headers.

    @classmethod
    def from_message(cls, message: str) -> Self:
        # Only a line feed ends a line, as for Kamailio. The email parser also splits at a lone
        # carriage return, which would let a caller hide a header from Kamailio inside another.
        head, *body = re.split(r"\r?\n\r?\n", message, maxsplit=1)
        lines = [line.partition(":") for line in re.split(r"\r?\n(?![ \t])", head)[1:]]
        pairs = [(name.strip().lower(), " ".join(value.split())) for name, _, value in lines]
        return cls(pairs, body[0] if body else None)

    def get_values(self, *names: str) -> list[str]:
        return [value for name, value in self.pairs if name in names]

    def get_first(self, *names: str) -> str:
        return "".join(self.get_values(*names)[:1])

    @property
    def call_id(self) -> str:
        return self.get_first("call-id", "i")

    @property
    def source_host(self) -> str:
        """The sender's address according to our Kamailio, which strips any other such header."""
        return ["255.255.255.255", *self.get_values("x-pehchan-source")][-1]


def parse_info_digit(info: str) -> str | None:
    """Return the DTMF digit in an INFO request, sent as a character or an RFC 4733 event code."""
    message = Headers.from_message(info)
    if not message.get_first("content-type", "c").lower().startswith(_DTMF_CONTENT_TYPES):
        return None
    match = _DTMF_PATTERN.search((message.body or "").lower())
    return _DTMF_NAMES.get(match[1] or match[2]) if match else None


def is_transfer_result_missing(notify: str) -> bool:
    """Return whether a NOTIFY ends a REFER's subscription with no status line in its body."""
    message = Headers.from_message(notify)
    has_status_line = message.get_first("content-type", "c").lower().startswith(
        "message/sipfrag"
    ) and re.match(r"SIP/2\.0 +\d{3}", message.body or "")
    return (
        message.get_first("event", "o").lower().startswith("refer")
        and message.get_first("subscription-state").lower().startswith("terminated")
        and not has_status_line
    )


def parse_audio_address(sdp: str) -> tuple[str, ...]:
    """Return the audio's host and port, from an SDP that Kamailio has rewritten."""
    match = re.search(r"(?ms)^c=IN IP4 (\S+).*?^m=audio ([1-9]\d*)", sdp)
    return match.groups() if match else ()


def is_diversion_signalled(response: str) -> bool:
    """Return whether a response to our INVITE shows, or may show, that the call is forwarded.

    Our INVITE does not ask for History-Info (RFC 7044), so an ordinary response has none.
    """
    headers = Headers.from_message(response)
    return bool(
        re.match(r"SIP/2\.0\s+(181|3\d\d)", response, re.I)
        or headers.get_values("diversion", "history-info")
        or headers.body is None  # Either header may be in the truncated part.
    )


def build_callee_bye(invite: str, ack: str, local_address: str) -> bytes:
    """Return our BYE for the dialog that the caller's `invite` and `ack` established."""
    headers, ack_headers = Headers.from_message(invite), Headers.from_message(ack)
    local, remote = ack_headers.get_first("to", "t"), ack_headers.get_first("from", "f")
    return _build_bye(headers, headers.get_values("record-route"), local, remote, local_address)


def build_caller_bye(response: str, local_address: str) -> bytes:
    """Return our BYE for the dialog that the 2xx `response` to our INVITE established."""
    headers = Headers.from_message(response)
    # A UAC's route set is Record-Route in reverse order (RFC 3261, 12.1.2).
    routes = re.findall(r"<[^>]*>", ",".join(headers.get_values("record-route")))[::-1]
    local, remote = headers.get_first("from", "f"), headers.get_first("to", "t")
    return _build_bye(headers, routes, local, remote, local_address)


def _build_bye(
    peer_headers: Headers, routes: list[str], local: str, remote: str, local_address: str
) -> bytes:
    target = re.search(
        r"sips?:[^>\s]+", peer_headers.get_first("contact", "m").rpartition("<")[2], re.I
    )
    lines = [
        f"BYE {target[0] if target else 'sip:caller@invalid'} SIP/2.0",
        f"Via: SIP/2.0/UDP {local_address};branch=z9hG4bK{secrets.token_hex(8)}",
        *(f"Route: {route}" for route in routes),
        "Max-Forwards: 70",
        f"From: {local}",
        f"To: {remote}",
        f"Call-ID: {peer_headers.call_id}",
        f"CSeq: {_BYE_CSEQ} BYE",
        'Reason: Q.850;cause=41;text="Temporary failure"',
        "Content-Length: 0",
    ]
    return "\r\n".join([*lines, "", ""]).encode(errors="surrogateescape")
