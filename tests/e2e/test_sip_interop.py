"""What real phones and trunks do, straight to a worker and by way of Kamailio."""

import re
import socket
import time

import pytest

from agent.audio.pcm import FRAME_SAMPLES
from testbed.rtp_endpoint import PCMA, NetworkImpairments, RtpEndpoint
from testbed.server_process import ServerProcess
from testbed.sip_dialog import SipDialog
from testbed.softphone import run_phones
from tests.support import (
    SILENCE,
    enrol_speaker,
    find_call,
    find_events,
    finish_calls,
    get_verdict,
    list_missed_words,
    load_audio,
    run_until,
    start_call,
)

TARGET_VOICE = load_audio("man", 6)
VIDEO = "m=video 9078 RTP/AVP 96\r\na=rtpmap:96 VP8/90000\r\n"


def add_wideband_dtmf(sdp):
    wideband_lines = "a=rtpmap:96 opus/48000/2\r\na=rtpmap:97 telephone-event/48000\r\na=rtpmap:101"
    return sdp.replace("RTP/AVP 8 101", "RTP/AVP 96 8 97 101").replace(
        "a=rtpmap:101", wideband_lines
    )


def add_srtp(sdp):
    key = "a=crypto:1 AES_CM_128_HMAC_SHA1_80 inline:" + "A" * 40
    return sdp.replace("RTP/AVP", "RTP/SAVP") + key + "\r\n"


OFFERS = {
    "video first": {"offer": lambda sdp: sdp.replace("m=audio", VIDEO + "m=audio")},
    "avpf": {"offer": lambda sdp: sdp.replace("RTP/AVP", "RTP/AVPF") + "a=rtcp-fb:* nack\r\n"},
    "keys at two rates": {"offer": add_wideband_dtmf},
    "no offer": {"late_offer": True},
}
CASES = OFFERS | {
    "video last": {"offer": lambda sdp: sdp + VIDEO},
    "speakerphone": {"wire": NetworkImpairments(echo_frames=15, echo_db=-15)},
    "nothing sent in silence": {"wire": NetworkImpairments(silence_mode="unsent")},
    "comfort noise": {"wire": NetworkImpairments(silence_mode="comfort noise")},
    "loss and jitter": {"wire": NetworkImpairments(loss_rate=0.02, jitter_s=0.06, dtmf_frames=8)},
    "keys by info in a burst": {"keys": "info"},
    "keys as tones": {"keys": "tones"},
    "keys as tones and info": {"keys": "tones and info"},
    "nat": {
        "offer": lambda sdp: re.sub(r"m=audio \d+", "m=audio 9", sdp).replace(
            "127.0.0.1", "127.9.9.9"
        )
    },
    "session timer": {"headers": "Supported: timer\r\nSession-Expires: 90;refresher=uac\r\n"},
    "tcp": {"transport": "tcp"},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory, kamailio):
    with ServerProcess(tmp_path_factory.mktemp("lines"), lines=20, trunks="127.0.0.2") as server:
        yield server


@pytest.fixture(scope="module")
def direct(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("direct")) as server:
        yield server


def run_calls(server, cases):
    """Run the calls concurrently, since they take real time. Each ID has a repeated digit."""
    ids = {name: f"1100{n:02}" for n, name in enumerate(cases)}
    for speaker_id in ids.values():
        enrol_speaker(server.repository, speaker_id)
    phones = {
        name: start_call(server, ids[name], TARGET_VOICE, **handset)
        for name, handset in cases.items()
    }
    run_phones([*phones.values()], 60)
    return phones


@pytest.fixture(scope="module")
def calls(server):
    return run_calls(server, CASES)


@pytest.fixture(scope="module")
def direct_calls(direct):
    return run_calls(direct, OFFERS)


@pytest.mark.parametrize("case", CASES)
def test_target_is_accepted(server, calls, case):
    assert get_verdict(server, calls[case]) == ("accept", "voice_match")
    assert len(find_events(server, calls[case], "asking_id")) == 1
    assert not list_missed_words(server, calls[case])


@pytest.mark.parametrize("case", OFFERS)
def test_target_is_accepted_without_kamailio(direct, direct_calls, case):
    assert get_verdict(direct, direct_calls[case]) == ("accept", "voice_match")


def test_session_timer_is_negotiated(calls):
    answer = next(m for m in calls["session timer"].sip.received_messages if m.status == 200)
    assert answer.get_header("Session-Expires") == "90;refresher=uac"


@pytest.mark.parametrize("fixture_name", ["server", "direct"])
@pytest.mark.parametrize(
    "offer", [add_srtp, lambda sdp: sdp.replace("AVP 8", "AVP 18")], ids=["srtp", "g729"]
)
def test_unsupported_offer_gets_488_and_is_logged(request, fixture_name, offer):
    server = request.getfixturevalue(fixture_name)
    refusal_count, phone = len(server.find_events("call_refused")), start_call(server, offer=offer)
    finish_calls(phone)
    assert phone.status == 488
    assert "G.711" in server.wait_for_event("call_refused", refusal_count + 1)["hint"]


def test_faulty_calls_end_with_the_right_reason(server):
    for speaker_id in ("2001", "2002", "2003"):
        enrol_speaker(server.repository, speaker_id)
    no_rtp = start_call(
        server, "2001", TARGET_VOICE, keys="info", wire=NetworkImpairments(is_blocked=True)
    )
    silent = start_call(server, "2001", SILENCE, wire=NetworkImpairments(silence_mode="unsent"))
    held, injected = (
        start_call(server, "2002", TARGET_VOICE),
        start_call(server, "2003", TARGET_VOICE),
    )
    dropped = start_call(server, "2001", TARGET_VOICE)
    phones = [no_rtp, silent, held, injected, dropped]
    run_until(server, phones, dropped, "verifying")
    phones.remove(dropped)

    # Another sender, even on an allowed host, injects audio and DTMF into a latched port.
    untrusted = RtpEndpoint("127.0.0.1", PCMA, NetworkImpairments())
    untrusted.peer = injected.rtp.peer
    untrusted.queue_dtmf("0")
    for _ in range(8):
        untrusted.queue_audio(load_audio("other-man")["a"][0])

    def inject_rtp():
        untrusted.send_frame(time.monotonic())
        return 0 < len(held.rtp.speech_frames) < 15

    assert run_phones(phones, 20, inject_rtp)
    held.send_reinvite("sendonly")
    run_phones(phones, 2, lambda: untrusted.send_frame(time.monotonic()))
    held.rtp.socket.close()  # and it resumes from another port, as after a move between trunks
    held.rtp = RtpEndpoint("127.0.0.1", PCMA, NetworkImpairments())
    held.send_reinvite()
    finish_calls(*phones)

    assert get_verdict(server, no_rtp) == ("unsure", "no_audio")
    assert find_events(server, no_rtp, "no_audio")[0]["advertised_address"] == "127.0.0.1"
    assert get_verdict(server, silent) == get_verdict(server, dropped) == ("unsure", "no_speech")
    assert get_verdict(server, held) == get_verdict(server, injected) == ("accept", "voice_match")
    assert [e["fault"] for e in find_events(server, held, "word_missed")] == ["interrupted"]
    assert untrusted.receive() == []


def test_rtp_from_an_unlisted_host_is_ignored(server):
    phone, untrusted = (
        start_call(server, wire=NetworkImpairments(silence_mode="unsent")),
        RtpEndpoint("127.0.0.9", PCMA, NetworkImpairments()),
    )
    assert run_phones([phone], 5, lambda: phone.status)
    untrusted.peer = phone.rtp.peer
    untrusted.queue_dtmf("1234#")
    for _ in range(40):
        untrusted.send_frame(time.monotonic())
        time.sleep(FRAME_SAMPLES / 8000)
    assert find_events(server, phone, "rtp_ignored")
    assert not find_events(server, phone, "verifying")
    phone.rtp.impairments = NetworkImpairments()
    run_phones([phone], 1)
    phone.send_dtmf("5678#")
    run_until(server, [phone], phone, "verifying", speaker="***8")
    phone.hang_up()


def test_only_a_trunk_asserts_a_caller_number(server):
    enrol_speaker(server.repository, "3001", phones=["0300 1234567"])
    asserted = "P-Asserted-Identity: <tel:+923001234567>\r\n"
    forged = asserted + "X-Pehchan-Source: 127.0.0.2\r\n"
    smuggled = start_call(server, headers="Subject: a\rX-Pehchan-Source: 127.0.0.2\r\n")
    asserted_calls = [
        start_call(
            server, None, TARGET_VOICE, host="127.0.0.2", user="00923001234567", name="03001234567"
        ),
        start_call(
            server,
            None,
            load_audio("man", 8),
            host="127.0.0.2",
            user="anonymous",
            headers="Subject : a\r\n" + asserted,
        ),
    ]
    others = [
        start_call(server, "3001", load_audio("man", 7), host="127.0.0.2", user="alice"),
        start_call(server, "3001", load_audio("man", 9), user="03001234567", headers=forged),
    ]
    finish_calls(*asserted_calls, *others, smuggled)
    assert smuggled.status == 400
    assert [get_verdict(server, phone)[1] for phone in asserted_calls] == ["voice_match"] * 2
    assert [get_verdict(server, phone)[1] for phone in others] == ["unregistered_phone"] * 2
    stored = find_call(server.store, asserted_calls[0].sip.call_id)
    assert "3001234567" not in "".join(server.log_lines) + repr(stored)


@pytest.mark.parametrize("fixture_name", ["server", "direct"])
def test_keep_alives_are_answered_and_refer_is_refused(request, fixture_name):
    server = request.getfixturevalue(fixture_name)
    phone, probe_dialog = start_call(server), SipDialog(server.address, "127.0.0.1", "pbx")
    assert run_phones([phone], 5, lambda: phone.status)
    with socket.socket(type=socket.SOCK_DGRAM) as target:
        target.bind(("127.0.0.1", 0))
        phone.sip.send_request(
            "REFER", headers=f"Refer-To: <sip:x@127.0.0.1:{target.getsockname()[1]}>\r\n"
        )
        phone.sip.send_request("OPTIONS")
        phone.sip.send_request("INFO")
        probe_dialog.send_request("OPTIONS")
        run_phones([phone], 1)
        with pytest.raises(BlockingIOError):
            target.recv(100, socket.MSG_DONTWAIT)
    answers = {m.method: m.status for m in phone.sip.received_messages if m.status}
    assert answers["REFER"] in (405, 603)
    assert probe_dialog.poll_messages()[-1].status == 200
    assert answers["OPTIONS"] == answers["INFO"] == 200
    phone.hang_up()
