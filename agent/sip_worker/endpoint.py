"""pjsua2's endpoint and its workarounds. One thread owns every pjsua2 object."""

import ctypes
import itertools
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_char_p, c_int, c_ssize_t, c_void_p
from functools import partialmethod
from typing import Literal

import pjsua2.pjsua2 as pj  # The package imports this lazily, which must precede the fork.
from pjsua2 import _pjsua2

from agent.errors import InputError
from agent.ipc.messages import LogRecord, MessageSocket
from agent.redaction import redact_text
from agent.sip.messages import MAX_SIP_MESSAGE_BYTES, Headers

SAMPLE_RATE = 8000
OFFER_HINT = "the offer needs G.711 or G.722, over RTP or, with TLS, over SRTP with SDES"
JITTER_BUFFER_MS, MAX_JITTER_BUFFER_MS = 80, 300
IDLE_CLOCK_MS = 250
MAX_WARNINGS_PER_MINUTE = 30
_CODEC_PRIORITIES = {"PCMA/8000": 128, "PCMU/8000": 128, "G722/16000": 100}
_BEFORE_TRANSACTIONS_PRIORITY = 15
_AFTER_DIALOGS_PRIORITY = 63  # After dialogs have consumed their own requests, and before pjsua.
# Indexes in `pjsip_cfg_t`, from sip_config.h. Workers have only UDP, and Kamailio ends TCP and TLS.
# Without these, pjsip cannot send a request to a `sips:` Contact.
_DISABLE_TCP_SWITCH, _DISABLE_TLS_SWITCH, _DISABLE_SECURE_DIALOG_CHECK = 4, 5, 9
_POINTER_BYTES = ctypes.sizeof(c_void_p)
_MAX_SDP_BYTES = 2 * MAX_SIP_MESSAGE_BYTES
_DESTROY_NO_NETWORK = 3

# pjsip's C API, for what pjsua2 does not expose.
PJSIP = ctypes.CDLL(_pjsua2.__file__)
PJSIP.pjsip_rdata_get_dlg.restype = PJSIP.pjsua_get_pjsip_endpt.restype = c_void_p
PJSIP.pjsip_tsx_get_dlg.restype = PJSIP.pjsip_dlg_get_inv_session.restype = c_void_p
PJSIP.pjsip_rx_data_get_info.restype = c_void_p
_RequestCallback = ctypes.CFUNCTYPE(c_int, c_void_p)


class RemoteLogger:
    """Sends log records to the parent process, and drops them if its queue is full."""

    connection: MessageSocket | None = None

    def _send_record(self, level: str, event: str, **fields: object) -> None:
        if self.connection:
            with suppress(OSError):
                self.connection.send(LogRecord(level, event, fields))

    debug = partialmethod(_send_record, "debug")
    info = partialmethod(_send_record, "info")
    warning = partialmethod(_send_record, "warning")
    error = partialmethod(_send_record, "error")


log = RemoteLogger()


def try_sip_action(action: Callable[[], object]) -> bool:
    """Return whether `action` succeeded. Any action fails if the peer has just hung up."""
    try:
        action()
    except pj.Error as error:
        log.debug("sip_action_failed", detail=redact_text(error.info()))  # str(error) is empty.
        return False
    return True


def build_call_parameters(status_code: int = 0) -> pj.CallOpParam:
    parameters = pj.CallOpParam(True)
    parameters.statusCode, parameters.opt.videoCount = status_code, 0
    return parameters


def accept_in_dialog_request(request: pj.SipRxData) -> None:
    """Answer 200. An unanswered keep-alive would get 500, which ends the call."""
    data = c_void_p(int(request.pjRxData))
    PJSIP.pjsip_dlg_respond(c_void_p(PJSIP.pjsip_rdata_get_dlg(data)), data, 200, None, None, None)


def _find_pointer_offset(struct_address: int, pointer: int) -> int:
    """Return the offset of the field that holds `pointer`. Offsets differ between builds."""
    offsets = itertools.count(0, _POINTER_BYTES)
    return next(n for n in offsets if c_void_p.from_address(struct_address + n).value == pointer)


class SdpNegotiator:
    """A call's `pjmedia_sdp_neg`, which is valid until the call ends.

    Only it holds the active SDP, whichever message carried it, and it discards a rejected offer.
    """

    def __init__(self, transaction: pj.SipTransaction) -> None:
        dialog = PJSIP.pjsip_tsx_get_dlg(c_void_p(int(transaction.pjTransaction)))
        session = PJSIP.pjsip_dlg_get_inv_session(c_void_p(dialog))
        # In `pjsip_inv_session`, `dlg` is followed by two ints and then by `neg`.
        offset = _find_pointer_offset(session, dialog) + _POINTER_BYTES + 2 * ctypes.sizeof(c_int)
        self._negotiator = c_void_p.from_address(session + offset)

    def get_active_sdp(self, side: Literal["local", "remote"]) -> str:
        """Return an empty string until the first offer is answered."""
        get_session, session = PJSIP[f"pjmedia_sdp_neg_get_active_{side}"], c_void_p()
        if not self._negotiator or get_session(self._negotiator, ctypes.byref(session)):
            return ""
        buffer = ctypes.create_string_buffer(_MAX_SDP_BYTES)
        length = PJSIP.pjmedia_sdp_print(session, buffer, c_ssize_t(_MAX_SDP_BYTES))
        return buffer.raw[: max(0, length)].decode(errors="replace")


class Call(pj.Call):
    """Once `has_ended` is set, only the Python attributes may be used."""

    def __init__(self, account: pj.Account, call_id: int) -> None:
        super().__init__(account, call_id)
        self.has_ended = self.is_confirmed = False
        self.status_line = ""

    def onCallState(self, _: pj.OnCallStateParam) -> None:
        info = self.getInfo()
        self.is_confirmed |= info.state == pj.PJSIP_INV_STATE_CONFIRMED
        if info.state == pj.PJSIP_INV_STATE_DISCONNECTED:
            self.has_ended, self.status_line = True, f"{info.lastStatusCode} {info.lastReason}"
            self._destroy_native_call()

    def _destroy_native_call(self) -> None:
        """Destroyed after its callback, it would hang up the next call that reuses its ID."""
        pj.Call.__swig_destroy__(self)

    def get_active_audio(self) -> tuple[int, int] | None:
        """Return the audio's media index and conference slot, or None if it has no stream."""
        info = self.getInfo()  # `media` dangles unless this reference is kept.
        for media in info.media:
            if media.type == pj.PJMEDIA_TYPE_AUDIO and media.status != pj.PJSUA_CALL_MEDIA_NONE:
                has_failed = media.status == pj.PJSUA_CALL_MEDIA_ERROR
                return None if has_failed else (media.index, media.audioConfSlot)
        return None

    def onCallTransferRequest(self, request: pj.OnCallTransferRequestParam) -> None:
        request.statusCode = 603  # By default pjsua2 dials any URI that the peer names.

    def onCallReplaceRequest(self, request: pj.OnCallReplaceRequestParam) -> None:
        request.statusCode = 603

    def hang_up(self, status_code: int = 0) -> None:
        if not self.has_ended:
            try_sip_action(lambda: self.hangup(build_call_parameters(status_code)))


class _RateLimitedLogWriter(pj.LogWriter):
    """Any sender can trigger pjsua2's warnings, so their rate is limited."""

    def __init__(self) -> None:
        super().__init__()
        self._logged_at = deque([float("-inf")] * MAX_WARNINGS_PER_MINUTE, MAX_WARNINGS_PER_MINUTE)

    def write(self, entry: pj.LogEntry) -> None:
        if time.monotonic() - self._logged_at[0] > 60:
            self._logged_at.append(time.monotonic())
            log.warning("pjsua2", detail=redact_text(entry.msg))


class _LoggingEndpoint(pj.Endpoint):
    def onRejectedIncomingCall(self, rejection: pj.OnRejectedIncomingCallParam) -> None:
        """Log an INVITE that pjsua2 rejected before onIncomingCall."""
        status_code, invite = rejection.statusCode, Headers.from_message(rejection.rdata.wholeMsg)
        extensions = redact_text(invite.get_first("require"))
        hints = {
            420: f"the call requires an extension that we lack: {extensions}",
            486: "every line is busy",
            **dict.fromkeys((406, 488), OFFER_HINT),
        }
        hint = hints.get(status_code) or redact_text(rejection.reason) or "the INVITE is malformed"
        log.warning("call_refused", sip_call_id=invite.call_id, status=status_code, hint=hint)


class _PjsipModule(ctypes.Structure):
    """`pjsip_module`, from sip_module.h."""

    _fields_ = (
        ("links", c_void_p * 2),
        ("name", c_char_p),
        ("name_length", c_ssize_t),
        ("id", c_int),
        ("priority", c_int),
        ("lifecycle_callbacks", c_void_p * 4),
        ("on_rx_request", _RequestCallback),
        ("other_callbacks", c_void_p * 4),
    )


def _build_endpoint_config(max_call_count: int, has_media: bool) -> pj.EpConfig:
    config = pj.EpConfig()
    agent, media, logging = config.uaConfig, config.medConfig, config.logConfig
    agent.maxCalls, agent.threadCnt, agent.mainThreadOnly = max_call_count, 0, True
    agent.userAgent, agent.natTypeInSdp, agent.mwiUnsolicitedEnabled = "Pehchan", 0, False
    logging.level = logging.consoleLevel = 2
    logging.msgLogging = logging.decor = 0
    # Other values resample, cancel echo or drop frames, which alters the voice.
    media.clockRate = media.sndClockRate = SAMPLE_RATE
    media.noVad, media.ecTailLen, media.sndAutoCloseTime = True, 0, -1
    media.hasIoqueue, media.threadCnt = False, 0
    media.jbInit = media.jbMinPre = media.jbMaxPre = JITTER_BUFFER_MS
    media.jbMax = MAX_JITTER_BUFFER_MS
    if not has_media:  # pjmedia frees a call's conference slot only when its clock ticks.
        media.audioFramePtime = IDLE_CLOCK_MS
    discard_algorithm = media.jbDiscardAlgo  # An opaque pointer to a copy of the enum.
    discard_algorithm.disown()
    ctypes.c_int.from_address(int(discard_algorithm)).value = 0
    media.jbDiscardAlgo = discard_algorithm
    return config


class Endpoint:
    """At most one per process. The build's own limit may lower `max_call_count`."""

    def __init__(self, max_call_count: int, has_media: bool = False) -> None:
        """Without `has_media`, pjmedia only negotiates SDP, and opens no socket."""
        PJSIP.pj_log_set_level(0)  # It would print to stdout until `libInit`.
        self._endpoint, self._has_media = _LoggingEndpoint(), has_media
        self._endpoint.libCreate()
        for index in (_DISABLE_TCP_SWITCH, _DISABLE_TLS_SWITCH, _DISABLE_SECURE_DIALOG_CHECK):
            ctypes.pointer(c_int.in_dll(PJSIP, "pjsip_sip_cfg_var"))[index] = 1
        self._modules: list[_PjsipModule] = []  # pjsip keeps pointers to them.
        config = _build_endpoint_config(max_call_count, has_media)
        self._log_writer = config.logConfig.writer = _RateLimitedLogWriter().__disown__()
        self._endpoint.libInit(config)
        self.max_call_count: int = PJSIP.pjsua_call_get_max_count()

    def start(self, host: str, port: int, public_host: str = "") -> pj.AccountConfig:
        """Listen on UDP, and return an account configuration for that transport."""
        endpoint, transport = self._endpoint, pj.TransportConfig()
        transport.boundAddress, transport.port, transport.publicAddress = host, port, public_host
        account = pj.AccountConfig()
        try:
            account.sipConfig.transportId = endpoint.transportCreate(
                pj.PJSIP_TRANSPORT_UDP, transport
            )
        except pj.Error as error:
            raise InputError(f"cannot listen on {host}:{port}: {error.reason}") from None
        endpoint.libStart()
        endpoint.audDevManager().setNullDev()
        for codec in endpoint.codecEnum2():
            priority = _CODEC_PRIORITIES.get(codec.codecId.removesuffix("/1"), 0)
            endpoint.codecSetPriority(codec.codecId, priority)
            if priority:
                parameters = endpoint.codecGetParam(codec.codecId)
                parameters.setting.plc = parameters.setting.vad = False
                endpoint.codecSetParam(codec.codecId, parameters)
        account.mediaConfig.useLoopMedTp = not self._has_media
        account.mediaConfig.srtpUse = pj.PJMEDIA_SRTP_DISABLED
        account.mediaConfig.lockCodecEnabled = False
        nat = account.natConfig
        nat.contactRewriteUse = nat.viaRewriteUse = nat.sipOutboundUse = 0
        return account

    def reject_options_unless(self, is_available: Callable[[], bool]) -> None:
        """Answer out-of-dialog OPTIONS with 503 whenever `is_available()` is false."""

        def should_reject(method: str, _: int) -> bool:
            return method == "OPTIONS" and not is_available()

        self._reject_requests(503, _AFTER_DIALOGS_PRIORITY, should_reject)

    def reject_truncated_requests(self) -> None:
        """Answer 513 to a request that filled pjsip's buffer, and so may have lost its body."""
        info_offset = 0

        def should_reject(method: str, data_address: int) -> bool:
            nonlocal info_offset
            if method not in ("INVITE", "UPDATE", "INFO"):  # Others are useful even if truncated.
                return False
            # In `pjsip_rx_data`, `info` follows `msg_buf`, `len` and `msg`.
            info_offset = info_offset or _find_pointer_offset(
                data_address, PJSIP.pjsip_rx_data_get_info(c_void_p(data_address))
            )
            length_address = data_address + info_offset - 2 * _POINTER_BYTES
            if (length := c_int.from_address(length_address).value) < MAX_SIP_MESSAGE_BYTES:
                return False
            text = ctypes.string_at(c_void_p.from_address(length_address - _POINTER_BYTES), length)
            call_id = Headers.from_message(text.decode(errors="replace")).call_id
            hint = f"without Kamailio, {method} must be under {MAX_SIP_MESSAGE_BYTES} bytes"
            log.warning("call_refused", sip_call_id=call_id, status=513, hint=hint)
            return True

        self._reject_requests(513, _BEFORE_TRANSACTIONS_PRIORITY, should_reject)

    def _reject_requests(
        self, status_code: int, priority: int, should_reject: Callable[[str, int], bool]
    ) -> None:
        """Register a module. `should_reject` takes a method and a `pjsip_rx_data` address."""
        endpoint = c_void_p(PJSIP.pjsua_get_pjsip_endpt())

        def handle_request(data_address: int) -> bool:
            data = c_void_p(data_address)
            info = ctypes.string_at(PJSIP.pjsip_rx_data_get_info(data))  # Request msg INVITE/cseq=1
            method = info.partition(b"/")[0].split()[-1].decode(errors="replace")
            if is_rejected := should_reject(method, data_address):
                PJSIP.pjsip_endpt_respond_stateless(endpoint, data, status_code, None, None, None)
            return is_rejected

        name = f"reject-{status_code}".encode()
        module = _PjsipModule(name=name, name_length=len(name), id=-1, priority=priority)
        module.on_rx_request = _RequestCallback(handle_request)
        self._modules.append(module)
        PJSIP.pjsip_endpt_register_module(endpoint, ctypes.byref(module))

    def count_calls(self) -> int:
        """Include the calls that were hung up and still await the peer's final response."""
        return int(PJSIP.pjsua_call_get_count())

    def handle_events(self) -> None:
        """Process pending packets and timers, without blocking."""
        for _ in range(4):
            if self._endpoint.libHandleEvents(0) <= 0:
                return

    def close(self, account: pj.Account, port: pj.AudioMediaPort | None = None) -> None:
        """The order matters: a port or an account that outlives the library aborts the process."""
        self._endpoint.hangupAllCalls()
        deadline = time.monotonic() + 1
        while self.count_calls() and time.monotonic() < deadline:
            self._endpoint.libHandleEvents(20)
        if port:
            type(port).__swig_destroy__(port)
        account.shutdown()
        self._endpoint.libHandleEvents(20)
        self._endpoint.libDestroy(_DESTROY_NO_NETWORK)
