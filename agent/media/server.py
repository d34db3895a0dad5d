"""A media process: one event loop that bridges many calls' RTP to the dialogue server.

A SIP worker holds only four calls. Waking each worker every 20 ms, with cold CPU caches, would
cost several times as much as the audio processing itself.
"""

import gc
import selectors
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from ipaddress import IPv4Address

from agent.audio.prompts import PromptCatalogue
from agent.dialogue.actions import (
    CaptureFailed,
    Disconnected,
    Event,
    HangUp,
    Ringing,
    SetLanguage,
    Transfer,
    TransferResult,
)
from agent.dialogue.config import CallInfo, IvrParameters
from agent.ipc.messages import (
    CallAttached,
    CallbackAnswered,
    CallConfirmed,
    CallEnded,
    DtmfDigits,
    HangUpRequest,
    InviteReceived,
    MediaUpdated,
    Message,
    MessageSocket,
    TransferProgress,
    TransferRequest,
)
from agent.ipc.shared_state import Heartbeat, WorkerState
from agent.logs import log
from agent.media.channel import MediaChannel
from agent.media.dialogue_connection import MediaConnection
from agent.policy.decision import Reason
from agent.redaction import describe_error
from agent.rtp.session import RtpSession
from agent.settings import Settings
from agent.sip.invite import parse_call_info

GREETING_TIMEOUT_S, ERROR_PROMPT_TIMEOUT_S = 12, 8
MAX_UNREAD_FRAMES = 5  # RTP is read in batches, and sooner when a word may have ended.
MIN_STALL_FRAMES = 20  # A stall of this length audibly corrupts the prompt.


class MediaCall:
    def __init__(
        self,
        settings: Settings,
        catalogue: PromptCatalogue,
        dialogue_address: str,
        set_reader: Callable[[int, Callable[[], None] | None], None],
        worker: MessageSocket,
        call_info: CallInfo,
        sockets: Sequence[socket.socket],
    ) -> None:
        """`set_reader` registers a descriptor's read callback, or unregisters it given None."""
        self._settings, self._catalogue, self._dialogue_address = (
            settings,
            catalogue,
            dialogue_address,
        )
        self._set_reader, self._worker, self._call_info = set_reader, worker, call_info
        self._log = log.bind(sip_call_id=call_info.sip_call_id)
        self._session = session = RtpSession(sockets, self._is_host_allowed)
        language = call_info.ivr_parameters.language or settings.languages[0]
        self._channel = MediaChannel(
            catalogue,
            language,
            session.rx_buffer,
            session.tx_queue,
            self._send_event,
            time.monotonic,
        )
        self._dialogue: MediaConnection | None = None
        self._has_logged_no_audio = self._has_logged_source = self._has_logged_srtp = False
        self._unread_frames = self._next_read_frames = 0
        self._confirmed_at: float | None = None
        self._hang_up_at: float | None = None
        worker.send(CallAttached())

    def handle_sip_event(self, event: Message) -> None:
        match event:
            case MediaUpdated(media):
                was_on_hold = self._session.is_on_hold
                self._receive_audio(now := time.monotonic())  # It belongs to the old session.
                self._session.update_media(media, now)
                if was_on_hold and not self._session.is_on_hold:
                    self._channel.interrupt_listening()
            case CallConfirmed():  # A greeting before the ACK could be partly lost.
                self._confirmed_at = time.monotonic()
                self._dialogue = MediaConnection(self._dialogue_address, self._call_info)
                self._set_reader(self._dialogue.fileno(), self._handle_command)
            case DtmfDigits(digits):
                for digit in digits:
                    self._channel.handle_digit(digit, "info")
            case TransferProgress(status_code) if status_code > 100:
                self._send_event(
                    TransferResult(status_code < 300) if status_code >= 200 else Ringing()
                )

    def send_audio(self, frame_count: int) -> bool:
        """Send `frame_count` frames, and return whether `process_audio` is due."""
        if frame_count >= MIN_STALL_FRAMES:
            self._channel.interrupt_listening()
        tx_queue = self._session.tx_queue
        was_playing = bool(tx_queue)
        self._session.send_frames(frame_count)
        self._unread_frames += frame_count
        return self._unread_frames >= self._next_read_frames or (was_playing and not tx_queue)

    def process_audio(self, now: float) -> None:
        self._receive_audio(now)
        if self._hang_up_at is not None and (not self._session.tx_queue or now > self._hang_up_at):
            self._hang_up_at = None
            self._worker.send(HangUpRequest())
        if self._dialogue and self._confirmed_at:
            if not self._dialogue.command_count and now - self._confirmed_at > GREETING_TIMEOUT_S:
                raise TimeoutError(f"no dialogue command within {GREETING_TIMEOUT_S} s of the ACK")
            self._channel.poll_audio()
        self._next_read_frames = min(MAX_UNREAD_FRAMES, self._channel.count_frames_until_due())

    def _receive_audio(self, now: float) -> None:
        session, frame_count, self._unread_frames = self._session, self._unread_frames, 0
        for digit in session.receive_frames(now, frame_count):
            self._channel.handle_digit(digit, "rtp")
        self._channel.has_audio = session.latch.source is not None
        if (sender := session.latch.ignored_sender) and not self._has_logged_source:
            self._has_logged_source = True
            hint = "it is not the SDP's address: add the caller's media gateway to media_networks"
            self._log.warning("rtp_ignored", source="{}:{}".format(*sender), hint=hint)
        if session.srtp.authentication_failure_count and not self._has_logged_srtp:
            self._has_logged_srtp = True
            hint = "a packet was not protected with the key in the caller's SDP"
            self._log.warning("srtp_authentication_failed", hint=hint)

    def handle_error(self, error: Exception) -> None:
        self._log.error("service_error", detail=describe_error(error))
        self._play_error_prompt()

    def close(self, is_internal_error: bool) -> None:
        self._warn_if_no_audio()
        self._close_dialogue(is_internal_error)
        self._session.close()

    def _is_host_allowed(self, host: str) -> bool:
        networks = self._settings.media_networks
        return host == self._call_info.host or any(IPv4Address(host) in n for n in networks)

    def _handle_command(self) -> None:
        """Read and execute one command from the dialogue server."""
        assert self._dialogue
        try:
            self._receive_audio(time.monotonic())  # Earlier audio must not count as the answer.
            command = self._dialogue.receive()
            if isinstance(command, HangUp):
                self._worker.send(HangUpRequest())
                self._close_dialogue(is_internal_error=False)  # Or EOF would play the error prompt.
            elif isinstance(command, Transfer):
                self._worker.send(TransferRequest(command.uri))
            elif isinstance(command, SetLanguage):
                self._channel.language = command.language
            else:
                self._channel.handle_command(command)
        except EOFError, ConnectionError:
            self._play_error_prompt()
        except Exception as error:
            self.handle_error(error)

    def _play_error_prompt(self) -> None:
        """Close the dialogue connection, and queue an error prompt and a hang-up."""
        self._close_dialogue(is_internal_error=True)
        self._hang_up_at = self._hang_up_at or time.monotonic() + ERROR_PROMPT_TIMEOUT_S
        self._session.tx_queue.clear()
        self._session.tx_queue.extend(
            self._catalogue.get_frames(self._channel.language, ["unsure", "seek_help"])
        )

    def _warn_if_no_audio(self) -> None:
        elapsed_s = time.monotonic() - self._confirmed_at if self._confirmed_at else 0
        if elapsed_s > 4 and not (self._channel.has_audio or self._has_logged_no_audio):
            self._has_logged_no_audio, settings = True, self._settings
            self._log.warning(
                "no_audio",
                advertised_address=str(settings.advertised_address or settings.listen.host),
                rtp_ports="-".join(map(str, settings.rtp_ports)),
                hint="no RTP has come: check that the caller can reach the advertised address",
            )

    def _close_dialogue(self, is_internal_error: bool) -> None:
        if connection := self._dialogue:
            self._dialogue = None
            self._set_reader(connection.fileno(), None)
            with suppress(OSError):
                connection.send(Disconnected(is_internal_error))
            connection.close()

    def _send_event(self, event: Event) -> None:
        if event == CaptureFailed(Reason.NO_AUDIO):
            self._warn_if_no_audio()
        if self._dialogue:
            with suppress(ConnectionError):  # `_handle_command` detects the disconnection.
                self._dialogue.send(event)


TICK_S, IDLE_TICK_S = 0.02, 0.2
MAX_CATCH_UP_FRAMES = 50  # Older frames would arrive too late for the peer to play.


class MediaServer:
    def __init__(
        self,
        settings: Settings,
        catalogue: PromptCatalogue,
        dialogue_address: str,
    ) -> None:
        self._selector = selectors.DefaultSelector()  # Each key's data is its callback.
        self._call_factory = partial(
            MediaCall, settings, catalogue, dialogue_address, self._set_reader
        )
        self._settings, self._languages = settings, [*catalogue.prompt_sets]
        self._calls: dict[MessageSocket, MediaCall] = {}

    def run(self, call_queue: MessageSocket, heartbeat: Heartbeat) -> None:
        """Run the event loop until the supervisor requests STOPPING."""
        self._set_reader(call_queue, partial(self._attach_call, call_queue))
        next_gc_at = tick_at = time.monotonic()
        while heartbeat.update_timestamp() is not WorkerState.STOPPING:
            had_calls, heartbeat.call_count = bool(self._calls), len(self._calls)
            self._wait_until(tick_at := tick_at + (TICK_S if had_calls else IDLE_TICK_S))
            now = time.monotonic()
            heartbeat.record_lateness(now - tick_at if had_calls else None, weight=0.02)
            missed_ticks = max(0, int((now - tick_at) / TICK_S)) if had_calls else 0
            tick_at = tick_at + missed_ticks * TICK_S if had_calls else now
            self._process_calls(now, min(1 + missed_ticks, MAX_CATCH_UP_FRAMES))
            if now > next_gc_at:  # An ended call is a reference cycle that retains caller audio.
                next_gc_at = now + 5
                gc.collect()

    def _process_calls(self, now: float, frame_count: int) -> None:
        """Send every call's packets before any call's audio is analysed."""
        due_calls = []
        for call in self._calls.values():
            try:
                if call.send_audio(frame_count):
                    due_calls.append(call)
            except Exception as error:
                call.handle_error(error)
                due_calls.append(call)
        for call in due_calls:
            try:
                call.process_audio(now)
            except Exception as error:
                call.handle_error(error)

    def _set_reader(self, source: MessageSocket | int, callback: Callable[[], None] | None) -> None:
        if callback:
            self._selector.register(source, selectors.EVENT_READ, callback)
        else:
            self._selector.unregister(source)

    def _wait_until(self, deadline: float) -> None:
        """Dispatch messages until `deadline`, or until a call arrives while idle."""
        had_calls, registered_keys = bool(self._calls), self._selector.get_map()
        while True:
            for key, _ in self._selector.select(deadline - time.monotonic()):
                if registered_keys.get(key.fd) is key:  # Unless an earlier callback closed it.
                    key.data()
            if time.monotonic() >= deadline or bool(self._calls) > had_calls:
                return

    def _attach_call(self, call_queue: MessageSocket) -> None:
        message, descriptors = call_queue.receive()
        worker = MessageSocket(descriptors[0])
        rtp_sockets = [socket.socket(fileno=descriptor) for descriptor in descriptors[1:]]
        try:
            call_info = self._build_call_info(message)
            self._calls[worker] = self._call_factory(worker, call_info, rtp_sockets)
        except Exception as error:  # The worker hangs up when its socket closes.
            log.error("service_error", detail=describe_error(error))
            worker.close()
        else:
            self._set_reader(worker, partial(self._receive_sip_event, worker))

    def _build_call_info(self, message: Message | None) -> CallInfo:
        if isinstance(message, CallbackAnswered):  # The dialogue server knows whom it dialled.
            call_id, host = message.sip_call_id, message.trunk_host
            return CallInfo(call_id, host, None, "", IvrParameters(), is_callback=True)
        assert isinstance(message, InviteReceived)
        return parse_call_info(message.invite, message.source_host, self._settings, self._languages)

    def _receive_sip_event(self, worker: MessageSocket) -> None:
        event = worker.receive()[0] or CallEnded(is_internal_error=True)
        if isinstance(event, CallEnded):
            self._set_reader(worker, None)
            worker.close()
            self._calls.pop(worker).close(event.is_internal_error)
            return
        try:
            self._calls[worker].handle_sip_event(event)
        except Exception as error:  # An error in one call must not end the others.
            self._calls[worker].handle_error(error)
