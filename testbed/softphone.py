"""A softphone for tests and benchmarks: real SIP and RTP, independent of pjsua2 and its limits."""

import re
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from agent.audio.features import FloatArray
from agent.audio.pcm import FRAME_SAMPLES
from agent.ipc.messages import CryptoAttribute
from agent.rtp.srtp import SrtpContext
from agent.sip_client.script import CallerScript
from testbed.rtp_endpoint import (
    PCMA,
    NetworkImpairments,
    RtpEndpoint,
    decode_g711,
    generate_dtmf_tones,
)
from testbed.sip_dialog import SipDialog, SipMessage

TICK_S = 0.02
ANSWER_TIMEOUT_S = 5


_MULTIPART_TYPE = 'multipart/mixed;boundary="part"'
_ISUP_PART = "--part\r\nContent-Type: application/ISUP\r\n\r\n\x01\r\x60\0\n\r\n--part--\r\n"


def _build_dtmf_info(digit: str) -> tuple[str, str]:
    return f"Signal={digit}\r\nDuration=160\r\n", "application/dtmf-relay"


@dataclass(frozen=True)
class UserAgentConfig:
    host: str = "127.0.0.1"
    user: str = "caller"
    name: str = ""
    dials: str = "pehchan"
    transport: str = "udp"
    scheme: str = "sip"  # of the Request-URI, To, From and Contact
    codec: int = PCMA
    keys: str = "rtp"  # DTMF method: "rtp", "info", "tones" or several, as in "rtp and tones".
    info: Callable[[str], tuple[str, str]] = _build_dtmf_info  # Digit to (body, content type).
    srtp: bool = False
    rekeys: bool = False  # Offer a new SRTP key in every SDP.
    isup: bool = False  # Add an ISUP part to the INVITE and the BYE, as in SIP-I.
    keeps_events_type: bool = False  # Ignore the server's telephone-event payload type.
    listens_on_via: bool = False  # Receive SIP on the Via port, and send from another.
    headers: str = ""
    offer: Callable[[str], str] = str  # may rewrite the SDP
    late_offer: bool = False
    transfer: str | None = "200 OK"  # The NOTIFY status after a REFER; None sends no NOTIFY.
    stays: bool = False  # Stay connected after the result.
    wire: NetworkImpairments = field(default_factory=NetworkImpairments)


class Softphone:
    def __init__(
        self,
        server: tuple[str, int],
        script: CallerScript | None,
        config: UserAgentConfig | None = None,
    ) -> None:
        self.config = config = config or UserAgentConfig()
        self.script = script
        self.sip = SipDialog(
            server,
            config.host,
            config.user,
            config.name,
            config.transport,
            config.listens_on_via,
            config.scheme,
        )
        self.sip.target = self.sip.target.replace("pehchan", config.dials)
        self.rtp = RtpEndpoint(config.host, config.codec, config.wire)
        self.status: int | None = None  # of the first INVITE
        self.has_ended = self.was_ended_by_server = False
        self.refer_target = ""
        self.received_payloads: list[bytes] = []
        self.answered_at = self.reply_delay_s = 0.0
        self.dialled_at = time.monotonic()
        self._processed_count, self._sdp_version, self._is_awaiting_reply = 0, 0, False
        self._crypto = CryptoAttribute.generate_key() if config.srtp else None
        self._srtp = SrtpContext()
        if config.srtp:
            self.rtp.protect, self.rtp.unprotect = self._srtp.protect_rtp, self._srtp.unprotect_rtp
        self._answers_by_cseq: dict[str, str] = {}  # A retransmission gets the same SDP.
        self._info_digits: deque[str] = deque()
        self._send_invite("" if config.late_offer else self._build_sdp())

    @property
    def received_audio(self) -> FloatArray:
        return decode_g711(b"".join(self.received_payloads), self.rtp.codec)

    def send_dtmf(self, digits: str) -> None:
        if "rtp" in self.config.keys:
            self.rtp.queue_dtmf(digits)
        if "tones" in self.config.keys:
            self.rtp.queue_audio(generate_dtmf_tones(digits))
        if "info" in self.config.keys:
            self._info_digits.extend(digits)

    def send_audio(self, samples: FloatArray) -> None:
        self.rtp.queue_audio(samples)
        self._is_awaiting_reply = True

    def send_reinvite(self, direction: str = "sendrecv", has_offer: bool = True) -> None:
        self._send_invite(self._build_sdp(direction) if has_offer else "")

    def send_update(self) -> None:
        self.sip.send_request("UPDATE", self._build_sdp())

    def hang_up(self) -> None:
        if not self.has_ended and self.status and self.config.isup:
            self.sip.send_request("BYE", _ISUP_PART, _MULTIPART_TYPE)
        elif not self.has_ended:
            self.sip.send_request("BYE" if self.status else "CANCEL")
        self.has_ended = True

    @property
    def is_finished(self) -> bool:
        is_invite_done = (
            self.status is not None or time.monotonic() - self.dialled_at > ANSWER_TIMEOUT_S
        )
        return self.has_ended and is_invite_done and not self.sip.has_pending_requests

    def close(self) -> None:
        self.sip.socket.close()
        self.rtp.socket.close()

    def process_tick(self, now: float) -> None:
        for message in self.sip.poll_messages():
            if message.status:
                self._on_response(message, now)
            else:
                self._on_request(message)
        if self.has_ended or not self.status:
            return
        while self._info_digits:
            self.sip.send_request("INFO", *self.config.info(self._info_digits.popleft()))
        for payload in self.rtp.receive():
            self.received_payloads.append(payload)
            if self._is_awaiting_reply and not self.rtp.is_speaking and self._is_audible(payload):
                self._is_awaiting_reply, self.reply_delay_s = False, now - self.rtp.speech_end_time
        if len(self.received_payloads) - self._processed_count >= 12:
            self._advance_script()
            if self.script and self.script.outcome and not self.config.stays:
                self.hang_up()
        self.rtp.send_frame(now)

    def _advance_script(self, padding: bytes = b"") -> None:
        new_audio = b"".join(self.received_payloads[self._processed_count :]) + padding
        self._processed_count = len(self.received_payloads)
        if self.script:
            self.script.process_audio(
                decode_g711(new_audio, self.rtp.codec), self.send_dtmf, self.send_audio
            )

    def _is_audible(self, payload: bytes) -> bool:
        if payload == payload[:1] * FRAME_SAMPLES:
            return False
        return bool(np.abs(decode_g711(payload, self.rtp.codec)).max() > 0.003)

    def _send_invite(self, sdp: str) -> None:
        self._has_offered = bool(sdp)
        content_type = _MULTIPART_TYPE if self.config.isup else "application/sdp"
        if self.config.isup:
            sdp = f"--part\r\nContent-Type: application/sdp\r\n\r\n{sdp}\r\n{_ISUP_PART}"
        self.sip.send_request("INVITE", sdp, content_type, self.config.headers)

    def send_notify(self, status: str, is_last: bool = True) -> None:
        """Send a NOTIFY with the `status` of a transfer."""
        state = "terminated;reason=noresource" if is_last else "active;expires=300"
        headers = f"Event: refer\r\nSubscription-State: {state}\r\n"
        self.sip.send_request("NOTIFY", f"SIP/2.0 {status}\r\n", "message/sipfrag", headers)

    def _build_sdp(self, direction: str = "sendrecv") -> str:
        host, self._sdp_version = self.config.host, self._sdp_version + 1
        if self.config.rekeys:
            self._crypto = CryptoAttribute.generate_key()
        profile, crypto_line = ("SAVP", self._crypto.to_sdp()) if self._crypto else ("AVP", "")
        return self.config.offer(
            f"v=0\r\no=- 1 {self._sdp_version} IN IP4 {host}\r\ns=-\r\nc=IN IP4 {host}\r\nt=0 0\r\n"
            f"m=audio {self.rtp.port} RTP/{profile} {self.config.codec} "
            f"{self.rtp.dtmf_payload_type}\r\n"
            f"a=rtpmap:{self.rtp.dtmf_payload_type} telephone-event/8000\r\n"
            f"a={direction}\r\n{crypto_line}"
        )

    def _build_answer(self, offer: SipMessage) -> str:
        if (cseq := offer.get_header("CSeq")) not in self._answers_by_cseq:
            self._answers_by_cseq[cseq] = self._build_sdp()
        return self._answers_by_cseq[cseq]

    def _update_keys(self, message: SipMessage) -> None:
        self._srtp.update_keys(self._crypto, CryptoAttribute.from_sdp(message.body))

    def _apply_remote_sdp(self, message: SipMessage) -> None:
        if not self.config.keeps_events_type:
            for payload_type in re.findall(r"rtpmap:(\d+) telephone-event/8000", message.body):
                self.rtp.dtmf_payload_type = int(payload_type)
        session, _, audio = message.body.partition("m=audio")
        hosts = re.findall(r"c=IN IP4 (\S+)", audio + session)
        self.rtp.peer = hosts[0], int(re.findall(r"m=audio (\d+)", message.body)[0])

    def _on_response(self, response: SipMessage, now: float) -> None:
        if response.status == 200 and response.method == "UPDATE":
            self._update_keys(response)
        if response.method != "INVITE" or (response.status or 0) < 200:
            return
        is_first = self.status is None
        if response.status == 200:
            self._apply_remote_sdp(response)
        has_offer = response.status == 200 and not self._has_offered
        self.sip.send_ack(response, self._build_answer(response) if has_offer else "")
        if is_first:
            self.status, self.answered_at = response.status, now
        if response.status == 200:
            self._update_keys(response)
            # The 200 crossed the CANCEL, or answers a retransmission of a rejected INVITE.
            if self.has_ended and (is_first or self.status != 200):
                self.sip.send_request("BYE")
        elif is_first:
            self.has_ended = True

    def _on_request(self, request: SipMessage) -> None:
        if request.method == "REFER":
            self.sip.send(request.build_response("202 Accepted", self.sip.contact))
            self.refer_target = request.get_header("Refer-To")
            if self.config.transfer:
                self.send_notify(self.config.transfer)
        elif request.method == "INVITE":  # a session refresh
            headers = f"{self.sip.contact}Content-Type: application/sdp\r\n"
            self.sip.send(request.build_response("200 OK", headers, self._build_answer(request)))
            self._update_keys(request)
        elif request.method != "ACK":
            self.sip.send(request.build_response("200 OK"))
            if request.method == "BYE":
                self.received_payloads += self.rtp.receive()
                self._advance_script(self.rtp.silent_frame * 10)
                self.has_ended = self.was_ended_by_server = True


def run_phones(
    phones: Sequence[Softphone],
    timeout_s: float,
    stop_condition: Callable[[], object] | None = None,
) -> bool:
    """Run `phones` until `stop_condition` holds or all have finished. Return False on timeout.

    `stop_condition` is called once per tick, and may add or remove items of `phones`.
    """
    next_tick = time.monotonic()
    deadline = next_tick + timeout_s
    while not (stop_condition() if stop_condition else all(phone.is_finished for phone in phones)):
        if time.monotonic() > deadline:
            return False
        for phone in phones:
            phone.process_tick(time.monotonic())
        next_tick += TICK_S
        time.sleep(max(0, next_tick - time.monotonic()))
    return True
