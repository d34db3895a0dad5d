"""Claims call-back requests from the database, and has a SIP worker dial each of them."""

import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

from agent.errors import DatabaseError
from agent.ipc.messages import CallbackOrder, CallbackStarted, CallEnded, MessageSocket
from agent.logs import log
from agent.policy.decision import Reason
from agent.redaction import describe_error
from agent.service import callbacks
from agent.service.call_records import CallRecordWriter
from agent.service.callbacks import ClaimedCallback
from agent.store.store import Store

POLL_INTERVAL_S = 0.5
WORKER_TIMEOUT_S = 10  # For a worker with a free call slot to take an order.
# RFC 3261, 21. 487 follows our own CANCEL, and a 200 that reached no dialogue was hung up at once.
_REASONS_BY_STATUS = {
    **dict.fromkeys(("486", "600", "603"), Reason.BUSY),
    **dict.fromkeys(("480", "487"), Reason.NO_ANSWER),
    "200": Reason.NO_KEYPRESS,
}


def get_failure_reason(end: CallEnded) -> Reason:
    """Return the reason for a call-back that ended before its dialogue began."""
    if end.is_diverted:
        return Reason.DIVERTED
    if end.is_internal_error:
        return Reason.SERVICE_ERROR
    return _REASONS_BY_STATUS.get(end.status_line[:3], Reason.DIAL_FAILED)


class CallbackDialler:
    """A claimed call-back is ended by whichever thread takes it: its dialogue's, or else ours."""

    def __init__(
        self,
        store: Store,
        server_name: str,
        order_queue: MessageSocket,
        count_free_slots: Callable[[], int],
        end_call: Callable[[CallRecordWriter], None],
    ) -> None:
        self._store, self._server_name, self._order_queue = store, server_name, order_queue
        self._count_free_slots, self._end_call = count_free_slots, end_call
        self._unanswered: dict[str, ClaimedCallback] = {}  # by SIP Call-ID

    def start_polling(self) -> None:
        if self._store.settings.callback_trunk:
            threading.Thread(target=self._run_claim_loop, daemon=True).start()

    def take_callback(self, sip_call_id: str) -> ClaimedCallback | None:
        """Return the call-back to the first thread that asks, and None to any other."""
        return self._unanswered.pop(sip_call_id, None)

    def _run_claim_loop(self) -> None:
        while True:
            time.sleep(POLL_INTERVAL_S)
            try:
                self._claim_requests()
            except DatabaseError:
                continue  # Calls and /readyz report it, and the request expires.
            except Exception as error:
                log.error("service_error", detail=describe_error(error))

    def _claim_requests(self) -> None:
        while self._count_free_slots() > len(self._unanswered):
            if not (callback := callbacks.claim_request(self._store, self._server_name)):
                return
            self._unanswered[callback.writer.record.sip_call_id] = callback
            threading.Thread(target=self._dial_callback, args=[callback]).start()

    def _dial_callback(self, callback: ClaimedCallback) -> None:
        writer = callback.writer
        end = CallEnded(is_internal_error=True)
        with suppress(OSError):  # The queue is full, or no worker took the order in time.
            end = self._send_order(callback) or end
        if self.take_callback(writer.record.sip_call_id):
            status = end.status_line[:3]
            writer.log.info("callback_not_connected", status=int(status) if status else None)
            callbacks.record_failure(writer, get_failure_reason(end))
            self._end_call(writer)

    def _send_order(self, callback: ClaimedCallback) -> CallEnded | None:
        """Return the worker's report when the call has ended, or None if the worker died."""
        settings, phone_number = self._store.settings, callback.source.phone_number
        assert phone_number
        order = CallbackOrder(
            callback.writer.record.sip_call_id,
            phone_number,
            str(settings.callback_trunk),
            settings.callback_ring_seconds,
        )
        reply, worker_end = MessageSocket.create_pair(WORKER_TIMEOUT_S)
        with closing(reply):
            with closing(worker_end):
                self._order_queue.send(order, [worker_end])
            if reply.receive()[0] != CallbackStarted():
                return None
            reply.set_timeout(None)
            end = reply.receive()[0]
            return end if isinstance(end, CallEnded) else None
