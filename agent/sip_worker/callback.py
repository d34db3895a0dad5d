"""A call that the worker dials through a trunk, from its INVITE until it is answered."""

import select
import time
from contextlib import suppress

import pjsua2.pjsua2 as pj

from agent.ipc.messages import CallbackOrder, CallEnded, MessageSocket, WorkerConfig
from agent.sip.messages import build_caller_bye, is_diversion_signalled
from agent.sip_worker.call import WorkerCall
from agent.sip_worker.endpoint import build_call_parameters, try_sip_action


class CallbackCall(WorkerCall):
    def __init__(
        self, account: pj.Account, order: CallbackOrder, reply: MessageSocket, config: WorkerConfig
    ) -> None:
        super().__init__(account, pj.PJSUA_INVALID_ID, config)
        self.order, self.reply, self.sip_call_id = order, reply, order.sip_call_id
        proxy_address = f"{config.sip_host}:{config.proxy_port}"
        self.adjacent_hop = proxy_address if config.proxy_port else order.trunk_address
        self._ring_deadline = time.monotonic() + order.ring_timeout_s
        self._answer = ""  # The 2xx response to the first INVITE.
        self._is_diverted = self._is_sending_invite = False

    def send_invite(self) -> None:
        """Dial the order's number. If that fails, `has_ended` is set."""
        order, parameters = self.order, build_call_parameters()
        parameters.opt.customCallId = order.sip_call_id
        parameters.txOption.targetUri = f"sip:{order.phone_number}@{self.adjacent_hop};user=phone"
        to_uri = f"<sip:{order.phone_number}@{order.trunk_address};user=phone>"
        self._is_sending_invite = True
        is_sent = not (self.bind_error or self.is_cancelled()) and try_sip_action(
            lambda: self.makeCall(to_uri, parameters)
        )
        self._is_sending_invite = False
        if self.has_ended or not is_sent:
            self.has_ended = True
            self._destroy_native_call()

    def _destroy_native_call(self) -> None:
        if not self._is_sending_invite:  # `makeCall` writes to the object after its callbacks.
            super()._destroy_native_call()

    def onCallRedirected(self, _: pj.OnCallRedirectedParam) -> int:
        return int(pj.PJSIP_REDIRECT_STOP)

    def onCallState(self, change: pj.OnCallStateParam) -> None:
        self._inspect_response(change.e)  # No callback follows a final response other than 2xx.
        super().onCallState(change)

    def onCallTsxState(self, change: pj.OnCallTsxStateParam) -> None:
        self._inspect_response(change.e)
        super().onCallTsxState(change)

    def _inspect_response(self, event: pj.SipEvent) -> None:
        if self._answer or event.type != pj.PJSIP_EVENT_TSX_STATE:
            return
        state = event.body.tsxState
        transaction = state.tsx
        is_ours = transaction.method == "INVITE" and transaction.role == pj.PJSIP_ROLE_UAC
        if is_ours and state.type == pj.PJSIP_EVENT_RX_MSG:
            response = state.src.rdata.wholeMsg
            self._is_diverted |= is_diversion_signalled(response)
            if 200 <= transaction.statusCode < 300:
                self._answer = response

    def is_cancelled(self) -> bool:
        """Return whether the dialogue server has closed `reply`. It sends nothing on it."""
        return bool(select.select([self.reply], [], [], 0)[0])

    def poll_answer(self) -> bool:
        """Return whether the dialled phone has answered. End the call if it must not continue."""
        is_answered = self.is_confirmed and bool(self._answer)
        is_overdue = not is_answered and time.monotonic() > self._ring_deadline
        if not self.has_ended and (self._is_diverted or is_overdue or self.is_cancelled()):
            self.hang_up()
        return is_answered and not (self.has_ended or self._is_diverted)

    def report_end(self, is_internal_error: bool) -> None:
        """Send the final reply to the dialogue server."""
        has_no_status = not self.status_line  # The INVITE was not sent.
        with suppress(OSError):
            self.reply.send(
                CallEnded(is_internal_error or has_no_status, self.status_line, self._is_diverted)
            )
        self.reply.close()

    def build_bye(self) -> bytes:
        return build_caller_bye(self._answer, self._local_address)
