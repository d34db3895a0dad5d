"""Interoperation with Linphone and sipp."""

import os
import subprocess
import time

import numpy as np
import pytest
import soundfile as sf

from agent.audio.files import read_audio
from agent.sip_client.script import PromptDetector
from testbed.server_process import ServerProcess, find_free_port
from tests.support import enrol_speaker, find_program, get_cues, load_audio

LINPHONE_CONFIG = """
[sip]
bind_address=127.0.0.1
sip_port={port}
sip_tcp_port=0
sip_tls_port=0
use_ipv6=0
use_info={info}
use_rfc2833={rtp}
[rtp]
bind_address=127.0.0.1
audio_rtp_port=-1
[net]
stun_server=
dns_srv_enabled=0
[misc]
config-uri=
version_check_url_root=
[sound]
echocancellation=0
"""


@pytest.fixture(scope="module", params=[4, 8], ids=["direct", "kamailio"])
def server(request, tmp_path_factory):
    if request.param > 4:
        find_program("kamailio")
    with ServerProcess(tmp_path_factory.mktemp("softphones"), lines=request.param) as server:
        yield server


def build_stdin_writer(process):
    def write_lines(*lines):
        process.stdin.write("".join(f"{line}\n" for line in lines))
        process.stdin.flush()

    return write_lines


def test_linphone_is_accepted_and_receives_the_prompts(server, tmp_path):
    linphone, uses_info = find_program("linphonec"), server.settings["lines"] > 4
    voice = "vowels/v03"
    enrol_speaker(server.repository, "1234", voice)
    for word, utterances in load_audio(voice, 6).items():
        # Linphone plays a file over and over, so each ends in a long silence.
        sf.write(tmp_path / f"{word}.wav", np.pad(utterances[0], (800, 80000)), 8000, "PCM_16")
    sf.write(tmp_path / "quiet.wav", np.zeros(80000), 8000, "PCM_16")
    (tmp_path / ".local/share/linphone").mkdir(parents=True)
    (tmp_path / "rc").write_text(
        LINPHONE_CONFIG.format(port=find_free_port(), info=int(uses_info), rtp=int(not uses_info))
    )
    with subprocess.Popen(
        [linphone, "-c", "rc"],
        cwd=tmp_path,
        env={"HOME": str(tmp_path), "PATH": os.environ["PATH"]},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as phone:
        try:
            write_lines, calls = build_stdin_writer(phone), len(server.find_events("asking_id"))
            write_lines(
                "soundcard use files", f"play {tmp_path}/quiet.wav", f"record {tmp_path}/heard.wav"
            )
            write_lines(f"call {server.uri}")
            call = {"sip_call_id": server.wait_for_event("asking_id", calls + 1, 40)["sip_call_id"]}
            time.sleep(3.6)  # lets the greeting be recorded whole
            write_lines(*"1234#")
            words = []
            for count in range(1, 6):
                words.append(server.wait_for_event("listening", count, **call)["word"])
                write_lines(f"play {tmp_path}/{words[-1]}.wav")
            assert server.wait_for_event("decision", **call)["outcome"] == "accept"
            server.wait_for_event("call_ended", **call)
            write_lines("quit")
            phone.wait(20)
        finally:
            phone.kill()
    prompts = PromptDetector(get_cues()).detect_prompts(read_audio(tmp_path / "heard.wav"))
    assert prompts == ["greeting", *(f"word_{word}" for word in words), "accept"]


def test_sipp_calls_are_all_answered_and_ended(server, tmp_path):
    host, port = server.address
    end_count = len(server.find_events("call_ended"))
    address_options = [
        "-i",
        host,
        "-p",
        find_free_port(),
        "-mi",
        host,
        "-mp",
        find_free_port(),
        "-ci",
        host,
    ]
    calls = ["-m", 30, "-r", 10, "-l", 3, "-d", 150, "-timeout", 40, "-timeout_error", "-nostdin"]
    command = [find_program("sipp"), "-sn", "uac", *address_options, *calls, f"{host}:{port}"]
    result = subprocess.run([*map(str, command)], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]
    server.wait_for_event("call_ended", end_count + 30)
