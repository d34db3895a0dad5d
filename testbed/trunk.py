"""A SIP trunk for tests, whose phones receive the server's call-backs."""

import re
import secrets
import socket
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from agent.sip_client.script import CallerScript
from testbed.sip_dialog import SipDialog, SipMessage
from testbed.softphone import Softphone, UserAgentConfig

TRUNK_HOST = "127.0.0.2"


@dataclass(frozen=True)
class Subscriber:
    """What happens when a number is dialled."""

    responses: Sequence[str] = ("180 Ringing", "200 OK")  # Each may have header lines after it.
    script: CallerScript | None = None
    early_digits: str = ""  # DTMF that is sent as early media, before any response.


class _CalleeDialog(SipDialog):
    """The UAS side of the dialog that `invite` begins, on the trunk's socket."""

    def __init__(self, trunk_socket: socket.socket, peer: tuple[str, int], invite: SipMessage):
        self.socket, self.inbox = trunk_socket, deque[SipMessage]()
        super().__init__(peer, TRUNK_HOST, "callee")
        self.call_id, self.to_header = invite.get_header("Call-ID"), invite.get_header("From")
        self._from_header = self.local_party = (
            f"{invite.get_header('To')};tag={secrets.token_hex(4)}"
        )
        self.target = re.findall("<(.*?)>", invite.get_header("Contact"))[0]
        self.routes = "".join(f"Route: {r}\r\n" for r in invite.get_headers("Record-Route"))
        self._max_retries = 0

    def open_connection(self) -> None:
        """Keep the trunk's socket."""

    def send(self, text: str) -> None:
        self.socket.sendto(text.encode(), self._server)

    def poll_messages(self) -> list[SipMessage]:
        messages = [self.inbox.popleft() for _ in range(len(self.inbox))]
        self.received_messages += messages
        return messages


class CalledPhone(Softphone):
    """`status` is the final response that it gave, and `was_cancelled` is set by a CANCEL."""

    sip: _CalleeDialog

    def __init__(self, dialog: _CalleeDialog, invite: SipMessage, subscriber: Subscriber) -> None:
        config = UserAgentConfig(host=TRUNK_HOST, stays=True)
        super().__init__(dialog.socket.getsockname(), subscriber.script, config)
        self.sip.socket.close()
        self.sip, self.invite, self.was_cancelled = dialog, invite, False
        self._apply_remote_sdp(invite)
        self.rtp.queue_dtmf(subscriber.early_digits)
        for _ in range(10 * len(subscriber.early_digits)):
            self.rtp.send_frame(time.monotonic())
        for response in subscriber.responses:
            self.send_response(response)

    def send_response(self, response: str) -> None:
        status_line, _, headers = response.partition("\r\n")
        status, body = int(status_line[:3]), ""
        if status < 300:
            headers += self.sip.contact + self.sip.routes.replace("Route:", "Record-Route:")
        if status in (183, 200):
            headers += "Content-Type: application/sdp\r\n"
            body = self._build_answer(self.invite)
        text = self.invite.build_response(status_line, headers, body)
        self.sip.send(text.replace(self.invite.get_header("To"), self.sip.local_party, 1))
        if status >= 200:
            self.status, self.has_ended = status, status != 200

    def _send_invite(self, sdp: str) -> None:
        """Send nothing: the server has sent the INVITE."""

    def _on_request(self, request: SipMessage) -> None:
        if request.text == self.invite.text:  # a retransmission
            return
        super()._on_request(request)
        if request.method == "CANCEL" and not self.status:
            self.was_cancelled = True
            self.send_response("487 Request Terminated")


class Trunk:
    """Pass `phones` to `run_phones`, with a stop condition that calls `poll_socket`."""

    def __init__(self) -> None:
        self._socket = socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.bind((TRUNK_HOST, 0))
        self.address = "{}:{}".format(*self._socket.getsockname())
        self.subscribers: dict[str, Subscriber] = {}  # by E.164 number
        self.phones: list[Softphone] = []
        self.dialled: dict[str, list[CalledPhone]] = {}  # by E.164 number
        self._dialogs: dict[str, _CalleeDialog] = {}

    def poll_socket(self) -> None:
        while True:
            try:
                data, peer = self._socket.recvfrom(65536)
            except BlockingIOError:
                return
            message = SipMessage(data.decode())
            if dialog := self._dialogs.get(call_id := message.get_header("Call-ID")):
                dialog.inbox.append(message)
            elif match := re.match(r"INVITE sip:([^@]*)@", message.text):
                dialog = self._dialogs[call_id] = _CalleeDialog(self._socket, peer, message)
                subscriber = self.subscribers.get(match[1], Subscriber(["404 Not Found"]))
                self.phones.append(phone := CalledPhone(dialog, message, subscriber))
                self.dialled.setdefault(match[1], []).append(phone)

    def close(self) -> None:
        for phone in self.phones:
            phone.close()
        self._socket.close()
