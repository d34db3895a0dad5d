"""A SIP worker: one pjsua2 endpoint, which signals as many calls as its build allows."""

import gc
import select
import time
from collections.abc import Callable
from functools import partial
from ipaddress import IPv4Address, IPv4Network
from typing import Any

import pjsua2.pjsua2 as pj

from agent.ipc.messages import (
    CallbackAnswered,
    CallbackOrder,
    CallbackStarted,
    InviteReceived,
    Message,
    MessageSocket,
    WorkerConfig,
)
from agent.ipc.shared_state import (
    HealthStatus,
    Heartbeat,
    PendingBye,
    RegistrationState,
    SharedArray,
    WorkerState,
)
from agent.ipc.sockets import discard_datagrams, duplicate_udp_socket
from agent.redaction import describe_error, redact_text
from agent.sip_worker.call import CallBridge, IncomingCall, WorkerCall
from agent.sip_worker.callback import CallbackCall
from agent.sip_worker.endpoint import OFFER_HINT, Endpoint, log, try_sip_action

TIMER_INTERVAL_S = 0.5  # pjsua2 runs its timers at least this often.
GC_INTERVAL_S = 10
REGISTER_RETRY_S = 20


class _Account(pj.Account):
    def __init__(
        self, config: WorkerConfig, health: HealthStatus, new_calls: list[IncomingCall]
    ) -> None:
        super().__init__()
        self._config, self._health, self._new_calls = config, health, new_calls

    def onIncomingCall(self, incoming: pj.OnIncomingCallParam) -> None:
        self._new_calls.append(IncomingCall(self, incoming, self._config))

    def onIncomingSubscribe(self, request: pj.OnIncomingSubscribeParam) -> None:
        request.code = 405

    def onRegState(self, state: pj.OnRegStateParam) -> None:
        if state.code != 200:
            self._health.registration = RegistrationState.FAILED
            log.error("registration_failed", status=state.code, detail=redact_text(state.reason))
            return
        self._health.registration = RegistrationState.REGISTERED
        if state.expiration:
            log.info("registered", expires_s=state.expiration)


class Worker:
    def __init__(
        self,
        config: WorkerConfig,
        media_descriptor: int,
        heartbeats_descriptor: int,
        health_descriptor: int,
        pending_byes_descriptor: int,
        callback_descriptor: int,
    ) -> None:
        self._config, self._media_queue = config, MessageSocket(media_descriptor)
        self._heartbeat = SharedArray(Heartbeat, heartbeats_descriptor).items[config.worker_index]
        self._health = SharedArray(HealthStatus, health_descriptor).items[0]
        self._pending_byes = SharedArray(PendingBye, pending_byes_descriptor).items[config.slots]
        self._allowed_networks = [IPv4Network(network) for network in config.allowed_networks]
        self._state = WorkerState.SERVING
        self._new_calls: list[IncomingCall] = []
        self._bridges: dict[int, CallBridge] = {}  # by slot index
        self._callback_queue = MessageSocket(callback_descriptor)  # Every worker reads it.
        self._ringing_calls: list[CallbackCall] = []  # Each has a call slot reserved.
        self._ending_calls: list[WorkerCall] = []  # Referenced until pjsua2 is done with them.

        self._endpoint = Endpoint(config.slot_count)
        contact_host = "" if config.proxy_port else config.public_host
        account_config = self._endpoint.start(config.sip_host, config.sip_port, contact_host)
        account_config.idUri = f"sip:pehchan@{config.public_host}"
        # The loop transport binds nothing, so this address only appears in the SDP.
        account_config.mediaConfig.transportConfig.boundAddress = config.public_host
        self._sip_socket = duplicate_udp_socket(config.sip_port)
        if config.proxy_port:  # The kernel now drops SIP from any other source.
            self._sip_socket.connect((config.sip_host, config.proxy_port))
        self._endpoint.reject_options_unless(lambda: self._state is WorkerState.SERVING)
        self._endpoint.reject_truncated_requests()
        self._account = _Account(config, self._health, self._new_calls)
        self._account.create(account_config, True)
        self._registered_account = config.register_as and self._register_account(
            account_config, config.register_as
        )

    def run(self) -> None:
        """Serve calls until the supervisor requests a stop, or draining has finished."""
        next_gc_at, readable = time.monotonic(), list[Any]()
        while self._apply_state(self._heartbeat.update_timestamp()):
            for bridge in self._bridges.values():
                if bridge.media in readable:
                    self._run_isolated(bridge, bridge.handle_command)
            if self._callback_queue in readable and self._can_dial():
                self._dial_callback()
            self._endpoint.handle_events()
            self._poll_ringing_calls()
            self._forward_events()
            while self._new_calls:
                self._answer_call(self._new_calls.pop(0))
                self._forward_events()
            if (now := time.monotonic()) > next_gc_at:
                next_gc_at = now + GC_INTERVAL_S
                gc.collect()
            sockets: list[Any] = [bridge.media for bridge in self._bridges.values()]
            if self._can_dial():
                sockets.append(self._callback_queue)
            readable = select.select([self._sip_socket, *sockets], [], [], TIMER_INTERVAL_S)[0]
        for bridge in self._bridges.values():
            bridge.close(is_internal_error=True)
        if self._registered_account:
            self._registered_account.shutdown()
        self._endpoint.close(self._account)

    def _apply_state(self, state: WorkerState) -> bool:
        """Return whether the worker should keep running in `state`."""
        previous_state, self._state = self._state, state
        if state is not WorkerState.DRAINING:
            return state is not WorkerState.STOPPING
        if self._registered_account and previous_state is not state:
            try_sip_action(partial(self._registered_account.setRegistration, False))
        return bool(self._bridges or self._ringing_calls)

    def _register_account(self, account_config: pj.AccountConfig, uri: str) -> _Account:
        """Return a second account, so that other trunks' calls avoid the registrar's route."""
        config, sip, registration = self._config, account_config.sipConfig, account_config.regConfig
        user, _, registrar = uri.partition(":")[2].partition("@")
        account_config.idUri, registration.registrarUri = uri, f"sip:{registrar}"
        registration.retryIntervalSec = registration.firstRetryIntervalSec = REGISTER_RETRY_S
        if config.register_password:
            sip.authCreds.append(pj.AuthCredInfo("digest", "*", user, 0, config.register_password))
        if config.proxy_port:
            sip.proxies.append(f"sip:{config.sip_host}:{config.proxy_port};lr")
            sip.contactForced = f"<sip:{user}@{config.public_host}:{config.public_port}>"
        account = _Account(config, self._health, self._new_calls)
        account.create(account_config)
        return account

    def _answer_call(self, call: IncomingCall) -> None:
        rejection = None if call.has_ended else self._check_admission(call)
        if not (call.has_ended or rejection):
            try:
                self._create_bridge(call, InviteReceived(call.invite, call.source_host))
                call.accept_invite()
            except OSError as error:
                rejection = 503, f"cannot queue the call for the media process: {error.strerror}"
        call.close_rtp_sockets()
        if rejection:
            status_code, hint = rejection
            log.warning(
                "call_refused",
                sip_call_id=call.sip_call_id,
                host=call.source_host,
                status=status_code,
                hint=hint,
            )
            call.hang_up(status_code)
            self._ending_calls.append(call)

    def _has_free_slot(self) -> bool:
        return len(self._bridges) + len(self._ringing_calls) < self._config.slot_count

    def _create_bridge(self, call: WorkerCall, first_message: Message) -> None:
        slot_index = next(n for n in range(self._config.slot_count) if n not in self._bridges)
        self._bridges[slot_index] = CallBridge(
            call, first_message, self._media_queue, self._pending_byes[slot_index]
        )

    def _can_dial(self) -> bool:
        return (
            self._state in (WorkerState.SERVING, WorkerState.SATURATED)
            and self._has_free_slot()
            and self._endpoint.count_calls() < self._endpoint.max_call_count
        )

    def _dial_callback(self) -> None:
        try:
            order, descriptors = self._callback_queue.receive()
        except BlockingIOError:  # Another worker has taken the order.
            return
        assert isinstance(order, CallbackOrder)
        call = CallbackCall(self._account, order, MessageSocket(descriptors[0]), self._config)
        call.reply.send(CallbackStarted())
        self._ringing_calls.append(call)
        call.send_invite()

    def _poll_ringing_calls(self) -> None:
        for call in [*self._ringing_calls]:
            is_answered = call.poll_answer()
            if not (is_answered or call.has_ended):
                continue
            self._ringing_calls.remove(call)
            if is_answered:
                self._attach_callback(call)
            else:
                call.report_end(is_internal_error=False)
            call.close_rtp_sockets()

    def _attach_callback(self, call: CallbackCall) -> None:
        discard_datagrams(call.rtp_sockets[0])  # Early media is the network's, not the speaker's.
        trunk_host = call.order.trunk_address.partition(":")[0]
        try:
            self._create_bridge(call, CallbackAnswered(call.sip_call_id, trunk_host))
        except OSError as error:
            log.error("service_error", sip_call_id=call.sip_call_id, detail=describe_error(error))
            call.hang_up()
            call.report_end(is_internal_error=True)
            self._ending_calls.append(call)

    def _check_admission(self, call: IncomingCall) -> tuple[int, str] | None:
        """Return the status code and the hint with which to reject `call`, or None."""
        if not self._config.proxy_port and not any(
            IPv4Address(call.source_host) in network for network in self._allowed_networks
        ):
            return 403, "the host is not in allowed_hosts or trunks"
        if self._state is WorkerState.SATURATED:
            return 503, "the server is saturated"
        if self._state is WorkerState.UNAVAILABLE:
            return 503, "the dialogue server is not running"
        if self._state is not WorkerState.SERVING:
            return 503, "the server is stopping"
        if not self._has_free_slot():
            return 486, "every line is busy"
        return (503, f"cannot bind an RTP port: {call.bind_error}") if call.bind_error else None

    def _forward_events(self) -> None:
        for slot_index, bridge in [*self._bridges.items()]:
            call = bridge.call
            self._run_isolated(bridge, bridge.forward_events)
            if not (call.has_ended or bridge.has_failed):
                continue
            if not call.is_confirmed and call.status_line.startswith(("406", "488")):
                log.warning(
                    "call_refused", sip_call_id=call.sip_call_id, status=488, hint=OFFER_HINT
                )
            self._bridges.pop(slot_index).close(bridge.has_failed)
            if isinstance(call, CallbackCall):
                call.report_end(bridge.has_failed)
            self._ending_calls.append(call)
        self._ending_calls = [call for call in self._ending_calls if not call.has_ended]

    @staticmethod
    def _run_isolated(bridge: CallBridge, action: Callable[[], None]) -> None:
        """Run `action`, and end only this bridge's call if it raises."""
        try:
            action()
        except Exception as error:
            is_pjsua2 = isinstance(error, pj.Error)
            detail = redact_text(pj.Error.info(error)) if is_pjsua2 else describe_error(error)
            log.error("service_error", sip_call_id=bridge.call.sip_call_id, detail=detail)
            bridge.has_failed = True
            bridge.call.hang_up()
