"""A minimal SIP user agent client for tests. It does not validate what it sends."""

import re
import secrets
import socket
import ssl
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class SipMessage:
    text: str

    @property
    def status(self) -> int | None:
        return int(self.text[8:11]) if self.text.startswith("SIP/2.0") else None

    @property
    def method(self) -> str:
        return self.get_header("CSeq").split()[1]

    @property
    def body(self) -> str:
        return self.text.partition("\r\n\r\n")[2]

    def get_headers(self, name: str) -> list[str]:
        return re.findall(rf"(?im)^{name}: *(.*?)\r$", self.text.partition("\r\n\r\n")[0] + "\r")

    def get_header(self, name: str) -> str:
        return "".join(self.get_headers(name)[:1])

    def build_response(self, status: str, headers: str = "", body: str = "") -> str:
        copied_names = ("Via", "From", "To", "Call-ID", "CSeq")
        copied_headers = "".join(
            f"{name}: {value}\r\n" for name in copied_names for value in self.get_headers(name)
        )
        return (
            f"SIP/2.0 {status}\r\n{copied_headers}{headers}Content-Length: "
            f"{len(body)}\r\n\r\n{body}"
        )


def _open_socket(server: tuple[str, int], host: str, transport: str) -> socket.socket:
    sock = socket.socket(type=socket.SOCK_DGRAM if transport == "udp" else socket.SOCK_STREAM)
    sock.bind((host, 0))
    sock.connect(server)
    if transport == "tls":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        sock = context.wrap_socket(sock)
    sock.setblocking(False)
    return sock


class SipDialog:
    def __init__(
        self,
        server: tuple[str, int],
        host: str,
        user: str,
        display_name: str = "",
        transport: str = "udp",
        has_separate_send_port: bool = False,
        scheme: str = "sip",
    ) -> None:
        self._server, self._host, self._transport = server, host, transport
        self.open_connection()
        self._send_socket = (
            _open_socket(server, host, transport) if has_separate_send_port else None
        )
        local_address = f"{host}:{self.socket.getsockname()[1]}"
        self.call_id = secrets.token_hex(12)
        self.target = f"{scheme}:pehchan@{server[0]}:{server[1]}"
        self.contact = f"Contact: <{scheme}:phone@{local_address};transport={transport}>\r\n"
        rport = "" if has_separate_send_port else ";rport"
        self._via = f"SIP/2.0/{transport.upper()} {local_address}{rport};branch=z9hG4bK"
        address = user if ":" in user else f"{scheme}:{user}@{host}"
        self._from_header = f'"{display_name}" <{address}>;tag={secrets.token_hex(4)}'
        self.to_header, self.routes = f"<{self.target}>", ""
        self._sequence, self._rx_buffer, self._invite_branch = 0, b"", ""
        # By CSeq: the retransmission time, the retries left and the request text.
        self._pending_requests: dict[str, tuple[float, int, str]] = {}
        self._max_retries = 6 if transport == "udp" else 0
        self.received_messages: list[SipMessage] = []

    def open_connection(self) -> None:
        self.socket = _open_socket(self._server, self._host, self._transport)

    def send(self, text: str) -> None:
        try:
            (self._send_socket or self.socket).send(text.encode(errors="surrogateescape"))
        except ConnectionError:
            return  # Some tests stop the server deliberately.

    def send_request(
        self,
        method: str,
        body: str = "",
        content_type: str = "application/sdp",
        headers: str = "",
        branch: str = "",
    ) -> None:
        if method not in ("ACK", "CANCEL"):
            self._sequence += 1
        branch = branch or (self._invite_branch if method == "CANCEL" else secrets.token_hex(8))
        if method == "INVITE":
            self._invite_branch, self._invite_sequence = branch, self._sequence
        cseq = self._invite_sequence if method in ("ACK", "CANCEL") else self._sequence
        text = (
            f"{method} {self.target} SIP/2.0\r\nVia: {self._via}{branch}\r\nMax-Forwards: 70\r\n"
            f"{self.routes}From: {self._from_header}\r\nTo: {self.to_header}\r\n"
            f"Call-ID: {self.call_id}\r\n"
            f"CSeq: {cseq} {method}\r\n{self.contact}{headers}"
            + f"Content-Type: {content_type}\r\n" * bool(body)
            + f"Content-Length: {len(body.encode())}\r\n\r\n{body}"
        )
        if method != "ACK" and self._max_retries:
            self._pending_requests[f"{cseq} {method}"] = (
                time.monotonic() + 0.5,
                self._max_retries,
                text,
            )
        self.send(text)

    def send_ack(self, response: SipMessage, body: str = "") -> None:
        self.to_header = response.get_header("To")
        if response.status == 200:
            self.target = re.findall("<(.*?)>", response.get_header("Contact"))[0]
            if record_routes := re.findall("<.*?>", ",".join(response.get_headers("Record-Route"))):
                self.routes = "".join(f"Route: {route}\r\n" for route in reversed(record_routes))
        self.send_request("ACK", body, branch="" if response.status == 200 else self._invite_branch)

    @property
    def has_pending_requests(self) -> bool:
        return bool(self._pending_requests)

    def poll_messages(self) -> list[SipMessage]:
        """Retransmit overdue requests, and return the messages received since the last call."""
        for cseq, (resend_time, retry_count, text) in list(self._pending_requests.items()):
            if time.monotonic() > resend_time:
                self._pending_requests[cseq] = resend_time + 0.5, retry_count - 1, text
                self.send(text)
                if retry_count == 1:
                    del self._pending_requests[cseq]
        try:
            while data := self.socket.recv(65536):
                self._rx_buffer += data
        except BlockingIOError, ConnectionError, ssl.SSLWantReadError:
            pass
        messages = []
        while (end := self._rx_buffer.find(b"\r\n\r\n")) >= 0:
            length_match = re.search(rb"(?i)Content-Length: *(\d+)", self._rx_buffer[:end])
            end += 4 + (int(length_match[1]) if length_match else 0)
            if end > len(self._rx_buffer):
                break
            messages.append(SipMessage(self._rx_buffer[:end].decode(errors="replace")))
            self._rx_buffer = self._rx_buffer[end:]
            if messages[-1].status:
                self._pending_requests.pop(messages[-1].get_header("CSeq"), None)
        self.received_messages += messages
        return messages
