"""`pehchan serve`: validates the settings, and creates and connects the server's processes."""

import gc
import math
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from ipaddress import IPv4Address, IPv4Network
from itertools import cycle
from pathlib import Path

from agent.audio.prompts import PromptCatalogue
from agent.errors import InputError
from agent.identifiers import parse_phone_number
from agent.ipc.messages import MessageSocket, WorkerConfig
from agent.ipc.shared_state import (
    HealthStatus,
    Heartbeat,
    PendingBye,
    RegistrationState,
    SharedArray,
)
from agent.ipc.sockets import get_socket_address, is_listening
from agent.logs import log
from agent.media.server import MediaServer
from agent.rtp.codecs import PCMA, PCMU, create_codec
from agent.runtime import sidecars
from agent.runtime.admission import AdmissionController, CpuMonitor
from agent.runtime.installation import find_sip_python
from agent.runtime.sidecars import SipProxy
from agent.runtime.sip_workers import (
    ForkServer,
    SipWorker,
    flush_pending_byes,
    probe_call_limit,
    run_watchdog,
)
from agent.runtime.supervisor import ExternalProgram, ForkedChild, Supervisor
from agent.settings import Address, Settings
from agent.store import cache
from agent.store.filesystem import lock_data_dir

LOOPBACK = IPv4Address("127.0.0.1")
MAX_CALLS_PER_MEDIA = 150  # Per media process. Each call holds four file descriptors.
PORTS_PER_SLOT = 4  # RTP and RTCP, plus a second pair for a call that is being refused.


def is_proxy_required(settings: Settings, call_limit: int) -> bool:
    """pjsua2 has known remotely reachable bugs, so SIP from other hosts must be proxied."""
    is_public = not settings.listen.host.is_loopback or settings.advertised_address
    return bool(
        settings.lines > call_limit or is_public or settings.tls_certificate or settings.fronts
    )


def check_front_hop(settings: Settings, peers: Sequence[IPv4Address | IPv4Network]) -> None:
    """Raise InputError if SRTP is required, and its keys would go to `peers` over a network."""
    if settings.require_srtp and not all(peer.is_loopback for peer in peers):
        raise InputError(
            "setting require_srtp: SIP between a front and its hosts is not encrypted, and would "
            "expose the SRTP keys. Have the PBX call each host by TLS, with no front"
        )


def check_sip_settings(settings: Settings) -> None:
    check_front_hop(settings, settings.fronts)
    host = settings.listen.host
    if not host.is_loopback and not (settings.allowed_hosts or settings.trunks or settings.fronts):
        raise InputError(f"to listen on {host}, list the peers in allowed_hosts or trunks")
    if host.is_unspecified and not settings.advertised_address:
        raise InputError(f"to listen on {host}, set advertised_address to the one callers reach")
    if bool(settings.tls_certificate) != bool(settings.tls_key):
        raise InputError("set both tls_certificate and tls_key, or neither")
    if settings.require_srtp and not (settings.tls_certificate or settings.fronts):
        raise InputError(
            "setting require_srtp: its keys need TLS, so set tls_certificate and tls_key"
        )
    if settings.register_as and "@" not in settings.register_as:
        raise InputError("setting register_as: give the user too, like sip:1000@10.0.0.5")
    if trunk := settings.callback_trunk:
        if not any(trunk.host in network for network in settings.trunks):
            raise InputError(f"setting callback_trunk: list {trunk.host} in trunks too")
        if settings.require_srtp:
            raise InputError(
                "setting callback_trunk: a call-back uses UDP and RTP, which require_srtp forbids"
            )
    if settings.rtp_ports[1] - settings.rtp_ports[0] < PORTS_PER_SLOT * settings.lines + 2:
        raise InputError(f"setting rtp_ports: allow more than {PORTS_PER_SLOT} ports per call slot")


def check_port(address: Address) -> None:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.bind((str(address.host), address.port))
        except OSError as error:
            raise InputError(f"cannot listen on {address}: {error.strerror}") from None


def get_dialogue_socket_path(settings: Settings) -> Path:
    """Return the path at which media processes connect to the dialogue server."""
    return settings.data_dir / f"line-{settings.listen}.sock"


def get_health_path(settings: Settings) -> Path:
    return settings.data_dir / f"line-{settings.listen}.vitals"


def find_free_addresses(address_count: int) -> list[Address]:
    with ExitStack() as stack:
        probes = [
            stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)) for _ in range(address_count)
        ]
        for probe in probes:
            probe.bind((str(LOOPBACK), 0))
        return [Address(LOOPBACK, probe.getsockname()[1]) for probe in probes]


def _build_worker_configs(settings: Settings, call_limit: int) -> list[WorkerConfig]:
    first_slots = range(0, settings.lines, call_limit)
    proxy, addresses = None, [settings.listen]
    if is_proxy_required(settings, call_limit):
        proxy, *addresses = find_free_addresses(len(first_slots) + 1)
    min_port, max_port = settings.rtp_ports
    min_port += min_port % 2
    ports_per_slot = (max_port + 1 - min_port) // settings.lines // 2 * 2
    configs = []
    for index, (address, first_slot) in enumerate(zip(addresses, first_slots, strict=True)):
        slot_count = min(call_limit, settings.lines - first_slot)
        password = settings.register_password if index == 0 else None
        config = WorkerConfig(
            name=f"worker-{index + 1}",
            worker_index=index,
            first_slot_index=first_slot,
            slot_count=slot_count,
            sip_host=str(address.host),
            sip_port=address.port,
            public_host=str(settings.advertised_address or settings.listen.host),
            public_port=settings.listen.port,
            rtp_host=str(settings.listen.host),
            min_rtp_port=min_port + ports_per_slot * first_slot,
            max_rtp_port=min_port + ports_per_slot * (first_slot + slot_count) - 1,
            proxy_port=proxy.port if proxy else None,
            allowed_networks=[] if proxy else [*map(str, settings.callers)],
            require_srtp=settings.require_srtp,
            register_as=settings.register_as if index == 0 else None,
            register_password=password.get_secret_value() if password else None,
        )
        configs.append(config)
    return configs


def _run_dialogue_server(
    settings: Settings,
    listener: socket.socket,
    count_slots: Callable[[], int],
    health: HealthStatus,
    consent_versions: dict[str, str],
    callback_queue: MessageSocket,
    heartbeat: Heartbeat,
) -> None:
    from agent.runtime.dialogue_server import DialogueServer

    DialogueServer(settings, count_slots, health, consent_versions, callback_queue).run(
        listener, heartbeat
    )


def _run_media_server(
    settings: Settings,
    catalogue: PromptCatalogue,
    dialogue_address: str,
    call_queue: MessageSocket,
    heartbeat: Heartbeat,
) -> None:
    MediaServer(settings, catalogue, dialogue_address).run(call_queue, heartbeat)


def _create_listener(path: Path, slot_count: int, cleanup: ExitStack) -> tuple[socket.socket, str]:
    """The supervisor owns the socket, so connections queue while the dialogue server restarts."""
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address := get_socket_address(path))
    cleanup.callback(path.unlink, missing_ok=True)
    path.chmod(0o600)
    listener.listen(2 * slot_count)
    return listener, address


def run_server(settings: Settings, on_ready: Callable[[str], None]) -> None:
    check_sip_settings(settings)
    check_port(settings.listen)
    sip_python = find_sip_python(settings)
    configs = _build_worker_configs(settings, probe_call_limit(sip_python, settings.lines))
    catalogue = PromptCatalogue.from_settings(settings)
    directory_lock = lock_data_dir(settings.data_dir)
    health_file = SharedArray.create_mapping(HealthStatus, path=get_health_path(settings))
    health, proxy = health_file.items[0], None
    if settings.register_as:
        health.registration = RegistrationState.FAILED
    if proxy_port := configs[0].proxy_port:
        targets = {Address(LOOPBACK, config.sip_port): config.slot_count for config in configs}
        proxy = SipProxy(settings, targets, Address(LOOPBACK, proxy_port), health)

    cleanup = ExitStack()
    listener, dialogue_address = _create_listener(
        get_dialogue_socket_path(settings), settings.lines, cleanup
    )
    # The supervisor holds both ends, so new calls queue while a media process is replaced.
    queues = [
        MessageSocket.create_pair() for _ in range(math.ceil(settings.lines / MAX_CALLS_PER_MEDIA))
    ]
    media = [
        ForkedChild(
            f"media-{n}",
            partial(_run_media_server, settings, catalogue, dialogue_address, reader),
        )
        for n, (reader, _) in enumerate(queues, 1)
    ]
    fork_server = ForkServer(sip_python)
    heartbeats = SharedArray.create_mapping(Heartbeat, len(configs))
    bye_path = settings.data_dir / f"line-{settings.listen}.byes"
    pending_byes = SharedArray.create_mapping(
        PendingBye, settings.lines, bye_path, should_truncate=False
    )
    watchdog = ForkedChild("watchdog", partial(run_watchdog, pending_byes.items, configs))
    callback_reader, callback_writer = MessageSocket.create_pair()
    workers = [
        SipWorker(
            fork_server, config, writer, heartbeats, health_file, pending_byes, callback_reader
        )
        for config, (_, writer) in zip(configs, cycle(queues))
    ]

    def count_slots() -> int:
        return sum(
            worker.config.slot_count
            for worker, media_process in zip(workers, cycle(media))
            if worker.heartbeat.is_serving and media_process.heartbeat.is_serving
        )

    consent_versions = {
        language: prompt_set.consent_version
        for language, prompt_set in catalogue.prompt_sets.items()
    }
    dialogues = ForkedChild(
        "dialogues",
        partial(
            _run_dialogue_server,
            settings,
            listener,
            count_slots,
            health,
            consent_versions,
            callback_writer,
        ),
    )
    admission = AdmissionController(
        [worker.heartbeat for worker in workers],
        [m.heartbeat for m in media],
        dialogues.heartbeat,
        health,
        CpuMonitor().get_idle_ratio,
    )

    def update_admission() -> None:
        if not dialogues.pid:  # Its last heartbeat may still be recent.
            dialogues.heartbeat.reset_fields()
        state = admission.update_state()
        if proxy:
            proxy.set_state(state.name.lower())

    def refuse_calls() -> None:
        if proxy:
            proxy.set_state("stopping")

    for payload_type in (PCMA, PCMU):
        create_codec(payload_type)  # Build the lookup tables once, before forking.
    if settings.trunks:
        parse_phone_number("03001234567")  # Load its library before forking, not during a call.
    gc.freeze()  # A collection in a child would write to, and so copy, every shared page.
    supervisor = Supervisor()
    try:
        is_cache_ready = partial(is_listening, settings.data_dir / cache.SOCKET_NAME)
        if not (settings.redis_url or is_cache_ready()):
            supervisor.start(
                ExternalProgram(
                    "redis", sidecars.build_redis_command(), settings.data_dir, is_cache_ready
                )
            )
        supervisor.start(dialogues, fork_server)
        supervisor.start(*media, watchdog)
        if proxy:
            supervisor.start(proxy)
        flush_pending_byes(pending_byes.items, configs[0])  # The calls of a server that was killed.
        cleanup.callback(bye_path.unlink, missing_ok=True)
        supervisor.start(*workers)
        on_ready(_log_ready(settings, settings.lines))
        supervisor.run_until_signal(update_admission)
        supervisor.drain_workers(workers, settings.drain_seconds, refuse_calls)
    finally:
        supervisor.stop()
        cleanup.close()
        get_health_path(settings).unlink(missing_ok=True)
        directory_lock.close()


def run_front_proxy(settings: Settings, hosts: Sequence[Address]) -> None:
    """Run only Kamailio, as a load balancer for `hosts`, which each run `pehchan serve`."""
    check_front_hop(settings, [address.host for address in hosts])
    check_sip_settings(settings)
    check_port(settings.listen)
    settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    supervisor = Supervisor()
    try:
        proxy = SipProxy(
            settings, dict.fromkeys(hosts, 0), find_free_addresses(1)[0], HealthStatus()
        )
        supervisor.start(proxy)
        _log_ready(settings, None)
        supervisor.run_until_signal(partial(proxy.set_state, "serving"))
    finally:
        supervisor.stop()


def _log_ready(settings: Settings, slot_count: int | None) -> str:
    uri = (
        f"sip:pehchan@{settings.advertised_address or settings.listen.host}:{settings.listen.port}"
    )
    log.info("ready", uri=uri, lines=slot_count)
    return uri
