"""The dialogue server: the one process on a host that runs dialogues, a thread for each call.

It alone holds the engine and the database connections, so neither grows with the workers.
"""

import ctypes
import gc
import select
import socket
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.connection import Connection
from random import SystemRandom

from agent.dialogue.actions import run_dialogue
from agent.dialogue.config import CallInfo, Destinations, DialogueConfig, IvrParameters
from agent.dialogue.flow import Dialogue
from agent.ipc.messages import MessageSocket
from agent.ipc.shared_state import HealthStatus, Heartbeat, WorkerState
from agent.logs import log
from agent.media.dialogue_connection import DialogueConnection
from agent.policy.decision import Reason
from agent.redaction import describe_error
from agent.runtime.callback_dialler import CallbackDialler
from agent.runtime.monitoring import Monitor
from agent.service import challenges, duplicates, maintenance
from agent.service.call_records import CallRecordWriter, create_record
from agent.service.call_session import CallSession
from agent.service.claims import CallSource
from agent.service.model_repository import ModelRepository
from agent.service.relays import start_relays
from agent.settings import Settings
from agent.store.site_state import HEARTBEAT_INTERVAL_S
from agent.store.store import Store

MAINTENANCE_INTERVAL_S = 300
MAX_UNSAVED_CALLS = 20_000  # Held in memory while the database is down.
FLUSH_TIMEOUT_S = 3
TICK_S = 0.2
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h
_MALLOC_OPTIONS = {_M_ARENA_MAX: 1, _M_MMAP_THRESHOLD: 4 * 2**20, _M_TRIM_THRESHOLD: 8 * 2**20}


def _configure_malloc() -> None:
    """Make all threads share one heap, which keeps freed arrays' pages for the next call.

    By default glibc has up to eight arenas per core, and each retains its own peak. The GIL
    already serialises most allocations. A libc without `mallopt` is left as it is.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, value in _MALLOC_OPTIONS.items():
            mallopt(option, value)


class DialogueServer:
    def __init__(
        self,
        settings: Settings,
        count_slots: Callable[[], int],
        health: HealthStatus,
        consent_versions: Mapping[str, str],
        callback_queue: MessageSocket,
    ) -> None:
        _configure_malloc()
        self._store = Store(settings)
        self._repository = ModelRepository(self._store)
        targets = Destinations(
            settings.on_accept,
            settings.on_reject,
            settings.on_unsure,
            settings.agent_uri,
            settings.on_flagged,
            settings.on_enrolled,
        )
        self._config = DialogueConfig(
            settings.words, targets, settings.id_lengths, settings.languages, settings.pilot
        )
        self._consent_versions, self._health, self._is_stopping = consent_versions, health, False
        path_crc = zlib.crc32(bytes(settings.data_dir))
        self._name = f"{socket.gethostname()}/{settings.listen}/{path_crc:08x}"
        self._unsaved_calls: deque[CallRecordWriter] = deque(maxlen=MAX_UNSAVED_CALLS)
        self._retry_lock = threading.Lock()
        self._monitor = Monitor(self._store, count_slots, health)
        self._count_slots, self._connections = count_slots, set[Connection]()
        self._dialler = CallbackDialler(
            self._store, self._name, callback_queue, self._count_free_slots, self._end_call
        )

    def run(self, listener: socket.socket, heartbeat: Heartbeat) -> None:
        """Serve calls until the supervisor requests STOPPING."""
        with self._store.acquire_usage_lock():
            self._serve_calls(listener, heartbeat)

    def _serve_calls(self, listener: socket.socket, heartbeat: Heartbeat) -> None:
        maintenance.close_orphaned_calls(self._store, dead_server=self._name)
        # The Redis client is imported lazily. Load it now, so that no call is delayed.
        self._store.cache.is_available()
        if maintenance.is_threshold_outdated(self._store, self._repository.engine.version):
            log.warning("threshold_outdated", hint="the engine has changed: run calibrate")
        self._store.database.enable_low_latency()
        self._repository.watchlist.start_polling()
        self._repository.site_adaptation.start_polling()
        threading.Thread(target=self._run_maintenance_loop, daemon=True).start()
        self._publish_status()
        threading.Thread(target=self._run_heartbeat_loop, daemon=True).start()
        self._dialler.start_polling()
        start_relays(self._store)
        gc.freeze()
        gc.set_threshold(700)  # Short GC pauses, and a call's audio is freed promptly.
        listener.setblocking(False)
        tick_at = time.monotonic()
        while heartbeat.update_timestamp() is not WorkerState.STOPPING:
            if (now := time.monotonic()) >= tick_at:
                heartbeat.record_lateness(now - tick_at, weight=0.3)
                tick_at = now + TICK_S
            if select.select([listener], [], [], tick_at - now)[0]:
                media_socket, _ = listener.accept()
                connection = Connection(media_socket.detach())
                threading.Thread(target=self._run_dialogue, args=[connection]).start()
        deadline, self._is_stopping = time.monotonic() + FLUSH_TIMEOUT_S, True
        self._store.database.reset_backoff()
        self._retry_unsaved_calls()
        self._publish_status()
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
        while not self._retry_unsaved_calls() and time.monotonic() < deadline:
            time.sleep(TICK_S)
        if self._unsaved_calls:
            log.error("calls_lost", count=len(self._unsaved_calls))

    def _retry_unsaved_calls(self) -> bool:
        """Retry calls that could not be stored. Return whether none is left."""
        with self._retry_lock:
            while self._unsaved_calls:
                writer = self._unsaved_calls.popleft()
                if not writer.try_save():
                    self._unsaved_calls.append(writer)  # Requeued last, so that it blocks no other.
                    return False
        return True

    def _run_dialogue(self, connection: Connection) -> None:
        with connection, self._monitor.active_calls.track_inprogress():
            try:
                transport = DialogueConnection(connection)
            except EOFError, OSError:
                return
            call_info = transport.call_info
            if not (call := self._begin_call(call_info)):
                return
            writer, source, ivr_parameters = call
            session = CallSession(self._repository, writer, source, self._consent_versions)
            dialogue = Dialogue(
                self._config, session, time.monotonic, SystemRandom(), ivr_parameters
            )
            self._connections.add(connection)
            try:
                steps = dialogue.run(call_info.is_callback)
                run_dialogue(steps, transport, time.monotonic, time.sleep)
            except Exception as error:
                writer.log.error("service_error", detail=describe_error(error))
                session.abort_call(Reason.SERVICE_ERROR)
            finally:
                self._connections.remove(connection)
                self._end_call(writer)

    def _begin_call(
        self, call_info: CallInfo
    ) -> tuple[CallRecordWriter, CallSource, IvrParameters] | None:
        """Return None for a call-back that has ended already, or that we did not dial."""
        if call_info.is_callback:
            if not (callback := self._dialler.take_callback(call_info.sip_call_id)):
                return None
            writer, source = callback.writer, callback.source
            ivr_parameters = IvrParameters(callback.speaker_id, language=callback.language)
        else:
            source, name = CallSource(call_info.host, call_info.phone_number), call_info.caller_name
            record = create_record(
                self._store, self._name, call_info.sip_call_id, source, name, call_info.pbx_call
            )
            writer, ivr_parameters = CallRecordWriter(self._store, record), call_info.ivr_parameters
        writer.start()
        return writer, source, ivr_parameters

    def _end_call(self, writer: CallRecordWriter) -> None:
        self._monitor.record_call(writer)
        if not writer.end_call():
            self._unsaved_calls.append(writer)

    def _count_free_slots(self) -> int:
        """Return 0 while this server should start no call."""
        if self._is_stopping or self._health.is_saturated or not self._health.is_proxy_responsive:
            return 0
        return self._count_slots() - len(self._connections)

    def _publish_status(self) -> None:
        is_up = self._health.is_proxy_responsive and not self._is_stopping
        maintenance.update_heartbeat(self._store, self._name, is_up)

    def _run_heartbeat_loop(self) -> None:
        while True:
            time.sleep(HEARTBEAT_INTERVAL_S)
            self._publish_status()
            self._retry_unsaved_calls()

    def _run_maintenance_loop(self) -> None:
        tasks = (
            partial(challenges.expire_challenges, self._store, lambda: self._repository),
            partial(maintenance.close_orphaned_calls, self._store),
            partial(maintenance.purge_expired_data, self._store),
            partial(duplicates.screen_enrolments, self._repository, max_batch_count=1),
        )
        while True:
            # Retry first, or these calls would be treated as orphans and finalised twice.
            self._retry_unsaved_calls()
            for task in tasks:
                try:
                    task()
                except Exception as error:
                    log.error("housekeeping_failed", detail=describe_error(error))
            time.sleep(MAINTENANCE_INTERVAL_S)
