"""One call of a worker. pjsua2's callbacks only record events, which the worker's loop forwards."""

import re
import socket
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Literal

import pjsua2.pjsua2 as pj

from agent.ipc.messages import (
    CallAttached,
    CallConfirmed,
    CallEnded,
    CryptoAttribute,
    DtmfDigits,
    HangUpRequest,
    MediaUpdated,
    Message,
    MessageSocket,
    NegotiatedMedia,
    TransferProgress,
    TransferRequest,
    WorkerConfig,
)
from agent.ipc.shared_state import PendingBye
from agent.ipc.sockets import bind_rtp_ports
from agent.sip.messages import (
    Headers,
    build_callee_bye,
    is_transfer_result_missing,
    parse_audio_address,
    parse_info_digit,
)
from agent.sip_worker.endpoint import (
    Call,
    SdpNegotiator,
    accept_in_dialog_request,
    build_call_parameters,
    try_sip_action,
)

ATTACH_TIMEOUT_S = 8  # Long enough for the supervisor to replace a hung media process.
_DISCARD_PORT = 9
_NULL_HOST = "0.0.0.0"
_NO_TRANSFER_RESULT = 408
_AUDIO_PORT = re.compile(r"^m=audio [1-9]\d*( .*\n)", re.M)
_RTCP_ATTRIBUTES = re.compile(r"^a=(rtcp|ssrc):.*\n", re.M)


class WorkerCall(Call):
    """The SIP dialog and the SDP negotiation, in either direction."""

    sip_call_id: str
    adjacent_hop: str  # The address of Kamailio, or else of the peer.

    def __init__(self, account: pj.Account, call_id: int, config: WorkerConfig) -> None:
        super().__init__(account, call_id)
        self._local_address = f"{config.sip_host}:{config.sip_port}"
        is_proxied = config.proxy_port is not None
        # Only Kamailio can tell whether an SDP's keys arrived over TLS.
        self._is_srtp_allowed, self._is_srtp_required = (
            is_proxied,
            is_proxied and config.require_srtp,
        )
        self.rtp_sockets: Sequence[socket.socket] = ()
        self.bind_error: OSError | None = None
        self._rtp_port = _DISCARD_PORT
        self.info_digits = ""
        self.transfer_statuses: list[int] = []
        self.has_media_changed = False
        self.is_transferring = False
        self._negotiator: SdpNegotiator | None = None
        try:
            port_range = config.min_rtp_port, config.max_rtp_port
            self.rtp_sockets = bind_rtp_ports(config.rtp_host, port_range)
            self._rtp_port = self.rtp_sockets[0].getsockname()[1]
        except OSError as error:
            self.bind_error = error

    def onCallSdpCreated(self, event: pj.OnCallSdpCreatedParam) -> None:
        """Replace pjmedia's unbound port with ours, and add our SRTP key.

        Kamailio presents an SRTP offer to pjmedia as plain RTP, and converts the answer back.
        """
        local = self._select_local_crypto(event.remSdp.wholeSdp)
        crypto_line = local.to_sdp() if local else ""
        parts = _AUDIO_PORT.split(_RTCP_ATTRIBUTES.sub("", event.sdp.wholeSdp), maxsplit=1)
        if len(parts) == 3:
            head, formats, tail = parts
            event.sdp.wholeSdp = f"{head}m=audio {self._rtp_port}{formats}" + re.sub(
                r"(?m)^(?=m=)|\Z", crypto_line, tail, count=1
            )

    def onCallMediaState(self, _: object) -> None:
        self.has_media_changed = True

    def onCallTsxState(self, change: pj.OnCallTsxStateParam) -> None:
        event = change.e.body.tsxState
        transaction = event.tsx
        self._negotiator = self._negotiator or SdpNegotiator(transaction)
        is_new_request = (
            transaction.state == pj.PJSIP_TSX_STATE_TRYING and transaction.role == pj.PJSIP_ROLE_UAS
        )
        if is_new_request and transaction.method in ("INFO", "OPTIONS"):
            self.info_digits += parse_info_digit(event.src.rdata.wholeMsg) or ""
            accept_in_dialog_request(event.src.rdata)
        is_notify = transaction.method == "NOTIFY" and event.type == pj.PJSIP_EVENT_RX_MSG
        # pjsua does not report such a NOTIFY, although the subscription has ended.
        if is_notify and is_transfer_result_missing(event.src.rdata.wholeMsg):
            self._record_transfer_status(_NO_TRANSFER_RESULT)

    def onCallTransferStatus(self, status: pj.OnCallTransferStatusParam) -> None:
        code = status.statusCode
        # A subscription that ends on a provisional status never reports the result.
        is_result_missing = status.finalNotify and code < 200
        self._record_transfer_status(_NO_TRANSFER_RESULT if is_result_missing else code)
        status.cont = code < 200

    def _record_transfer_status(self, status_code: int) -> None:
        if self.is_transferring:
            self.transfer_statuses.append(status_code)
            self.is_transferring = status_code < 200

    def get_negotiated_media(self) -> NegotiatedMedia | None:
        """Return None if there is no audio stream, or only one side has an SRTP key."""
        remote_sdp = self._get_active_sdp("remote")
        local, remote = map(self._parse_crypto, (self._get_active_sdp("local"), remote_sdp))
        if not (audio := self.get_active_audio()) or (local and not remote):
            return None
        stream = self.getStreamInfo(audio[0])
        host, _, port = stream.remoteRtpAddress.rpartition(":")
        rtcp_host, _, rtcp_port = stream.remoteRtcpAddress.rpartition(":")
        has_rtcp_address = "\na=rtcp:" in remote_sdp and rtcp_host != _NULL_HOST
        can_send = bool(stream.dir & pj.PJMEDIA_DIR_ENCODING)
        return NegotiatedMedia(
            host,
            int(port),
            stream.codecName.upper(),
            stream.txPt,
            can_send,
            local,
            local and remote,
            remote_rtcp_host=rtcp_host if has_rtcp_address else None,
            remote_rtcp_port=int(rtcp_port) if has_rtcp_address else None,
            is_on_hold=not can_send,
        )

    def _get_active_sdp(self, side: Literal["local", "remote"]) -> str:
        return self._negotiator.get_active_sdp(side) if self._negotiator else ""

    def _parse_crypto(self, sdp: str) -> CryptoAttribute | None:
        return CryptoAttribute.from_sdp(sdp) if self._is_srtp_allowed else None

    def _select_local_crypto(self, offer: str) -> CryptoAttribute | None:
        """Return our key for the answer to `offer`, or for our own offer if that is empty."""
        local = self._parse_crypto(self._get_active_sdp("local"))
        if not (remote := self._parse_crypto(offer)):
            # If SRTP is required and `offer` has no key, the call has no audio.
            fallback = CryptoAttribute.generate_key() if self._is_srtp_required else None
            return fallback if offer else local or fallback
        previous_sdp = self._get_active_sdp("remote")
        # A new key at a new address may be another gateway, which does not know our rollover
        # counter. A new key of ours restarts it (RFC 4568, 7.1.4).
        is_new_endpoint = remote != self._parse_crypto(previous_sdp) and (
            parse_audio_address(offer) != parse_audio_address(previous_sdp)
        )
        if not local or local.suite != remote.suite or is_new_endpoint:
            return CryptoAttribute.generate_key(remote.tag, remote.suite)
        return replace(local, tag=remote.tag)

    def close_rtp_sockets(self) -> None:
        for rtp_socket in self.rtp_sockets:
            rtp_socket.close()

    def build_bye(self) -> bytes:
        """Return a BYE for the confirmed dialog, which another process can send."""
        raise NotImplementedError


class IncomingCall(WorkerCall):
    def __init__(
        self, account: pj.Account, incoming: pj.OnIncomingCallParam, config: WorkerConfig
    ) -> None:
        super().__init__(account, incoming.callId, config)
        self.invite: str = incoming.rdata.wholeMsg
        self.adjacent_hop = incoming.rdata.srcAddress
        headers, is_proxied = Headers.from_message(self.invite), config.proxy_port is not None
        self.sip_call_id, self._ack = headers.call_id, ""
        self.source_host = headers.source_host if is_proxied else self.adjacent_hop.split(":")[0]

    def onCallState(self, change: pj.OnCallStateParam) -> None:
        if not self.is_confirmed and self.getInfo().state == pj.PJSIP_INV_STATE_CONFIRMED:
            body = change.e.body
            is_message = change.e.type == pj.PJSIP_EVENT_RX_MSG
            self._ack = (body.rxMsg.rdata if is_message else body.tsxState.src.rdata).wholeMsg
        super().onCallState(change)

    def accept_invite(self) -> None:
        if not try_sip_action(lambda: self.answer(build_call_parameters(200))):
            self.hang_up(488)

    def build_bye(self) -> bytes:
        return build_callee_bye(self.invite, self._ack, self._local_address)


class CallBridge:
    """Relays events and commands between an answered call and its media process."""

    def __init__(
        self,
        call: WorkerCall,
        first_message: Message,
        media_queue: MessageSocket,
        pending_bye: PendingBye,
    ) -> None:
        """Pass `call` to a media process. Raise OSError if `media_queue` is full."""
        self.call, self._pending_bye = call, pending_bye
        self.media, media_end = MessageSocket.create_pair()
        with closing(media_end):
            media_queue.send(first_message, [media_end, *call.rtp_sockets])
        self.has_failed = self._is_confirmed = False
        self._attach_deadline: float | None = time.monotonic() + ATTACH_TIMEOUT_S

    def handle_command(self) -> None:
        """Read and execute one message from the media process."""
        call = self.call
        match self.media.receive()[0]:
            case CallAttached():
                self._attach_deadline = None
            case TransferRequest(uri):
                call.is_transferring = True
                if call.has_ended or not try_sip_action(
                    lambda: call.xfer(f"<{uri}>", build_call_parameters())
                ):
                    self.media.send(TransferProgress(500))
            case command:
                self.has_failed = not isinstance(command, HangUpRequest)
                call.hang_up()

    def forward_events(self) -> None:
        call = self.call
        if self._attach_deadline and time.monotonic() > self._attach_deadline:
            raise TimeoutError(f"no reply from the media process within {ATTACH_TIMEOUT_S} s")
        if call.has_media_changed and not call.has_ended:
            call.has_media_changed = False
            self.media.send(MediaUpdated(call.get_negotiated_media()))
        if call.is_confirmed and not (self._is_confirmed or call.has_ended):
            self._is_confirmed = True
            self._pending_bye.store_request(call.adjacent_hop, call.build_bye())
            self.media.send(CallConfirmed())
        if call.info_digits and self._is_confirmed:
            self.media.send(DtmfDigits(call.info_digits))
            call.info_digits = ""
        # Also after the call has ended: a PBX may hang up straight after its last NOTIFY.
        while call.transfer_statuses:
            self.media.send(TransferProgress(call.transfer_statuses.pop(0)))

    def close(self, is_internal_error: bool) -> None:
        self._pending_bye.clear_request()
        with suppress(OSError):
            self.media.send(CallEnded(is_internal_error))
        self.media.close()
