"""Several hosts, and baresip, in network namespaces of the test's own."""

import ctypes
import os
import secrets
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
import soundfile as sf
import soxr
import sqlalchemy as sa

from agent.service import provisioning
from agent.service.provisioning import Invitation
from testbed.server_process import PEHCHAN_COMMAND, ServerProcess
from testbed.softphone import run_phones
from tests.scripted import run_call
from tests.support import (
    Postgres,
    enrol_speaker,
    find_events,
    find_program,
    finish_calls,
    get_verdict,
    load_audio,
    start_call,
)

HUB, HOSTS = "10.77.0.1", ("10.77.0.2", "10.77.0.3")


def run_ip(*arguments):
    subprocess.run([find_program("ip"), *" ".join(arguments).split()], check=True)


@contextmanager
def enter_namespace(namespace):
    """This thread's new sockets and processes belong to the namespace."""
    setns = ctypes.CDLL(None).setns
    with (
        Path("/proc/thread-self/ns/net").open() as original,
        Path("/run/netns", namespace).open() as destination,
    ):
        assert setns(destination.fileno(), 0) == 0
        try:
            yield
        finally:
            setns(original.fileno(), 0)


@pytest.fixture
def network():
    """A hub, which the test runs in, and two hosts on its bridge. Nothing leads anywhere else."""
    if not os.access("/run", os.W_OK):
        pytest.skip("network namespaces need root, or .ci/run")
    hub, *hosts = (f"pehchan-{secrets.token_hex(3)}" for _ in range(3))
    with ExitStack() as stack:
        for name in (hub, *hosts):
            run_ip("netns add", name)
            stack.callback(run_ip, "netns delete", name)
            run_ip("-n", name, "link set lo up")
        run_ip("-n", hub, "link add br0 up type bridge")
        run_ip("-n", hub, f"address add {HUB}/24 dev br0")
        for n, (name, address) in enumerate(zip(hosts, HOSTS, strict=True)):
            run_ip(
                "-n", hub, f"link add port{n} up master br0 type veth peer name eth0 netns", name
            )
            run_ip("-n", name, f"address add {address}/24 dev eth0")
            run_ip("-n", name, "link set eth0 up")
        with enter_namespace(hub):
            yield hosts


@pytest.fixture
def shared_settings(network, redis_server):
    with tempfile.TemporaryDirectory(prefix="pehchan-postgres-") as directory:
        database = Postgres(Path(directory), 5432)
        with Path(directory, "data/pg_hba.conf").open("a") as rules:
            rules.write("host all all 10.77.0.0/24 trust\n")
        database.start(HUB)
        redis_server("--requirepass", "s3cret", port=6379, host=HUB)
        yield {
            "database_url": database.get_url("postgres", HUB),
            "redis_url": f"redis://:s3cret@{HUB}",
        }
        database.kill()


def test_two_hosts_share_state_and_survive_a_failure(tmp_path, network, shared_settings, kamailio):
    key, addresses = tmp_path / "key", [f"{host}:5060" for host in HOSTS]
    with ExitStack() as stack:
        hosts = []
        for name, listen in zip(network, addresses, strict=True):
            with enter_namespace(name):
                host = ServerProcess(
                    tmp_path / name,
                    listen=listen,
                    lines=16,
                    fronts=HUB,
                    trunks=HUB,
                    key_file=key,
                    **shared_settings,
                )
                hosts.append(stack.enter_context(host))
        command = (*PEHCHAN_COMMAND, "front", *addresses)
        front = stack.enter_context(
            ServerProcess(tmp_path / "front", command, listen=f"{HUB}:5060", trunks=HUB)
        )
        first, second = hosts

        enrol_speaker(first.repository, "2222", "woman")
        enrol_speaker(first.repository, "3333", phones=["03001234567"])
        for _ in range(4):
            run_call(second.repository, ["2222#"], load_audio("other-man"))
        code = provisioning.invite_speaker(first.store, "test", Invitation("1111", any_phone=True))
        finish_calls(
            start_call(first, "1111", load_audio("man", 1, 5), code, host=HUB),
            start_call(first, "2222", load_audio("other-man"), host=HUB),
        )
        target = start_call(second, "1111", load_audio("man", 6), host=HUB)
        locked = [start_call(host, "2222", load_audio("woman", 6), host=HUB) for host in hosts]
        proxied_call = start_call(
            front, None, load_audio("man", 6), host=HUB, user="03001234567", stays=True
        )
        finish_calls(target, proxied_call, *locked)
        assert get_verdict(second, target) == ("accept", "voice_match")
        assert [get_verdict(h, p)[1] for h, p in zip(hosts, locked, strict=True)] == ["locked"] * 2
        assert (proxied_call.script.outcome, proxied_call.was_ended_by_server) == ("accept", True)

        with first.store.read() as connection:
            query = sa.text("SELECT count(*) FROM pg_stat_activity WHERE client_addr = :host")
            assert connection.scalar(query, {"host": HOSTS[0]}) <= 4

        run_ip("-n", network[0], "link set eth0 down")
        first.stop(signal.SIGKILL)
        phones = [start_call(front, host=HUB) for _ in range(6)]
        assert run_phones(
            phones, 5, lambda: all(find_events(second, phone, "asking_id") for phone in phones)
        )


BARESIP_CONFIG = """
module_path /usr/lib/baresip/modules
sip_listen {host}:5080
net_interface br0
audio_source aufile,{directory}/mic.wav
audio_player aubridge,nowhere
audio_alert aubridge,nowhere
module stdio.so
module {codec}.so
module srtp.so
module aufile.so
module aubridge.so
module_tmp account.so
module_app menu.so
"""


@pytest.mark.parametrize("codec", ["g711", "g722"])
def test_baresip_sends_dtmf_and_audio_over_rtp_and_srtp(
    tmp_path, network, kamailio, certificate, codec
):
    """baresip loops one file, so it repeats one word by an impostor."""
    baresip = find_program("baresip")
    word = np.pad(load_audio("other-man")["a"][0], (0, 9000))
    is_secure, sample_rate = codec == "g722", 16000 if codec == "g722" else 8000
    sf.write(
        tmp_path / "mic.wav",
        np.tile(soxr.resample(word, 8000, sample_rate), 40),
        sample_rate,
        "PCM_16",
    )
    (tmp_path / "config").write_text(
        BARESIP_CONFIG.format(host=HUB, directory=tmp_path, codec=codec)
    )
    account = (
        f"<sip:caller@{HUB};transport=tls>;mediaenc=srtp-mand"
        if is_secure
        else f"<sip:caller@{HUB}>"
    )
    (tmp_path / "accounts").write_text(f"{account};regint=0\n")
    tls = {"tls_certificate": certificate[0], "tls_key": certificate[1], "require_srtp": is_secure}
    with ServerProcess(tmp_path / "data", listen=f"{HUB}:5060", allowed_hosts=HUB, **tls) as server:
        enrol_speaker(server.repository, "123456")
        uri = f"sip:pehchan@{HUB}:5061;transport=tls" if is_secure else server.uri
        command = [baresip, "-4", "-f", tmp_path, "-e", f"/dial {uri}"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as phone:
            try:
                server.wait_for_event("asking_id")
                time.sleep(0.5)
                phone.stdin.write("/sndcode 123456#\n")
                phone.stdin.flush()
                decision = server.wait_for_event("decision", timeout_s=60)
            finally:
                phone.kill()
    assert (decision["speaker"], decision["reason"]) == ("****56", "voice_mismatch")
