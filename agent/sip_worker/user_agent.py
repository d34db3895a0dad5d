"""The scripted caller's user agent. It uses pjmedia, so our RTP meets another implementation."""

import ctypes
import select
import time
from collections import deque
from functools import cache

import pjsua2.pjsua2 as pj

from agent.errors import InputError
from agent.ipc.messages import (
    AudioFrames,
    CallConfirmed,
    CallEnded,
    DialRequest,
    DtmfDigits,
    HangUpRequest,
    Message,
    MessageSocket,
)
from agent.sip_worker.endpoint import (
    PJSIP,
    SAMPLE_RATE,
    Call,
    Endpoint,
    build_call_parameters,
    try_sip_action,
)

DTMF_INTERVAL_S = 0.24
POLL_INTERVAL_S = 0.01
FRAMES_PER_MESSAGE = 5
_FRAME_US = 20_000
_FRAME_BYTES = 2 * SAMPLE_RATE * _FRAME_US // 1_000_000
_SILENT_FRAME = bytes(_FRAME_BYTES)
_FrameBytes = ctypes.c_char * _FRAME_BYTES
_VectorBounds = ctypes.c_size_t * 2  # A std::vector starts with its begin and end pointers.


def _check_vector_layout() -> None:
    vector = pj.ByteVector(b"layout")
    start, end = _VectorBounds.from_address(int(vector.this))
    if end - start != 6 or ctypes.string_at(start, 6) != b"layout":
        raise InputError("this build of pjsua2 has an unsupported std::vector layout")


@cache
def _retain_thread_state() -> None:
    """Leak one reference to the media clock thread's state.

    Otherwise Python allocates and frees that state, with an mmap, for every callback.
    """
    ctypes.pythonapi.PyGILState_Ensure()


class _QueuePort(pj.AudioMediaPort):
    """Its callbacks run on the media clock's thread, and touch only the two deques.

    One instance serves every call: a port made during a call gets callbacks before it is built.
    """

    def __init__(self) -> None:
        _check_vector_layout()
        super().__init__()
        self.rx_frames: deque[bytes] = deque(maxlen=250)
        self.tx_frames: deque[bytes] = deque()
        self._tx_vector = pj.ByteVector(_SILENT_FRAME)
        start = _VectorBounds.from_address(int(self._tx_vector.this))[0]
        self._tx_bytes = _FrameBytes.from_address(start)
        audio = pj.MediaFormatAudio()
        audio.type, audio.clockRate, audio.channelCount = pj.PJMEDIA_TYPE_AUDIO, SAMPLE_RATE, 1
        audio.bitsPerSample, audio.frameTimeUsec = 16, _FRAME_US
        self.createPort("line", audio)

    def onFrameRequested(self, frame: pj.MediaFrame) -> None:
        _retain_thread_state()
        try:
            self._tx_bytes.raw = self.tx_frames.popleft()
        except IndexError:
            self._tx_bytes.raw = _SILENT_FRAME
        frame.type, frame.buf = pj.PJMEDIA_FRAME_TYPE_AUDIO, self._tx_vector

    def onFrameReceived(self, frame: pj.MediaFrame) -> None:
        _retain_thread_state()
        # bytes(frame.buf) copies one byte at a time through Python, a hundred times slower.
        start, end = _VectorBounds.from_address(int(frame.buf.this))
        is_complete = end - start == _FRAME_BYTES
        self.rx_frames.append(_FrameBytes.from_address(start).raw if is_complete else _SILENT_FRAME)


class _OutgoingCall(Call):
    def __init__(self, account: pj.Account, port: _QueuePort) -> None:
        super().__init__(account, pj.PJSUA_INVALID_ID)
        self._port = port

    def onCallMediaState(self, _: object) -> None:
        """Connect the port. Each re-INVITE drops the connections, and calls this again."""
        if (audio := self.get_active_audio()) and audio[1] != pj.PJSUA_INVALID_ID:
            # getAudioMedia fails when a declined video stream precedes the audio.
            PJSIP.pjsua_conf_connect(audio[1], self._port.getPortId())
            PJSIP.pjsua_conf_connect(self._port.getPortId(), audio[1])


class UserAgent:
    """Places one call at a time, and answers each DialRequest with one final CallEnded."""

    def __init__(self, parent: MessageSocket, host: str, user: str) -> None:
        self._parent, self._endpoint = parent, Endpoint(2, has_media=True)
        config = self._endpoint.start(host, 0)
        self._port = _QueuePort()
        config.idUri = f"sip:{user}@{host}"
        transport = config.mediaConfig.transportConfig
        transport.boundAddress, transport.port = host, 0
        self._account = pj.Account()
        self._account.create(config)
        self._calls: list[_OutgoingCall] = []  # Referenced until the endpoint closes.
        self._is_active = self._is_confirmed = False
        self._pending_digits: deque[str] = deque()
        self._digit_sent_at = 0.0

    def run(self) -> None:
        """Serve the parent process until it closes its socket."""
        while True:
            if select.select([self._parent], [], [], POLL_INTERVAL_S)[0]:
                if not (command := self._parent.receive()[0]):
                    break
                self._handle_command(command)
            self._endpoint.handle_events()
            if self._is_active:
                self._poll_call(self._calls[-1])
        self._endpoint.close(self._account, self._port)

    def _handle_command(self, command: Message) -> None:
        match command:
            case DialRequest(uri):
                for queue in (self._port.rx_frames, self._port.tx_frames, self._pending_digits):
                    queue.clear()
                self._calls.append(call := _OutgoingCall(self._account, self._port))
                self._is_active, self._is_confirmed = True, False
                if not try_sip_action(lambda: call.makeCall(uri, build_call_parameters())):
                    self._end_call("the INVITE could not be sent")
            case DtmfDigits(digits):
                self._pending_digits.extend(digits)
            case AudioFrames():
                pcm = command.to_pcm()
                offsets = range(0, len(pcm), _FRAME_BYTES)
                self._port.tx_frames.extend(pcm[n : n + _FRAME_BYTES] for n in offsets)
            case HangUpRequest() if self._is_active:
                self._end_call(self._calls[-1].status_line)
                self._calls[-1].hang_up()

    def _poll_call(self, call: _OutgoingCall) -> None:
        if call.is_confirmed and not self._is_confirmed:
            self._is_confirmed = True
            self._parent.send(CallConfirmed())
        if len(rx_frames := self._port.rx_frames) >= FRAMES_PER_MESSAGE:
            pcm = b"".join([rx_frames.popleft() for _ in range(FRAMES_PER_MESSAGE)])
            self._parent.send(AudioFrames.from_pcm(pcm))
        elif call.has_ended:
            self._end_call(call.status_line)
        is_digit_due = time.monotonic() - self._digit_sent_at > DTMF_INTERVAL_S
        if self._pending_digits and is_digit_due and not call.has_ended:
            self._digit_sent_at = time.monotonic()
            try_sip_action(lambda: call.dialDtmf(self._pending_digits.popleft()))

    def _end_call(self, status_line: str) -> None:
        self._is_active = False
        self._parent.send(CallEnded(status_line=status_line))
