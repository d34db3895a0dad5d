"""The main call flow, over real SIP, RTP and Redis."""

import numpy as np
import pytest
import redis

from agent.audio.fingerprint import compute_fingerprint, compute_similarity
from agent.ipc.sockets import get_socket_address
from agent.service import provisioning, speakers
from agent.service.provisioning import Invitation
from agent.store.speakers import list_speakers
from testbed.rtp_endpoint import PCMU, NetworkImpairments
from testbed.server_process import ServerProcess
from testbed.softphone import run_phones
from tests.support import (
    SILENCE,
    enrol_speaker,
    find_events,
    finish_calls,
    get_verdict,
    load_audio,
    run_until,
    start_call,
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("line")) as server:
        yield server


def issue_code(server, speaker_id):
    return provisioning.invite_speaker(server.store, "test", Invitation(speaker_id, any_phone=True))


def test_four_concurrent_speakers_enrol_and_verify(server):
    names = ["vowels/v03", "vowels/v05", "vowels/v10", "vowels/v19"]
    ids = ["1001", "1002", "1003", "1004"]
    handsets = [{}, {"codec": PCMU}, {"keys": "info"}, {"codec": PCMU, "keys": "info"}]
    enrolments = [
        start_call(server, i, load_audio(name, 1, 6), issue_code(server, i), **handset)
        for i, name, handset in zip(ids, names, handsets, strict=True)
    ]
    run_phones(enrolments, 1)
    excess_call = start_call(server)
    finish_calls(*enrolments, excess_call)
    assert [phone.script.outcome for phone in enrolments] == ["enrolled"] * 4
    assert excess_call.status == 486

    claims = [("1001", names[0]), ("1002", names[1]), ("1001", names[2]), ("9999", names[3])]
    phones = [start_call(server, i, load_audio(name, 7)) for i, name in claims]
    finish_calls(*phones)
    assert [get_verdict(server, phone) for phone in phones] == [
        ("accept", "voice_match"),
        ("accept", "voice_match"),
        ("reject", "voice_mismatch"),
        ("reject", "unknown_id"),
    ]
    assert [phone.script.outcome for phone in phones] == ["accept", "accept", "reject", "reject"]
    fingerprints = [
        compute_fingerprint(utterances[0])
        for _, name in claims
        for utterances in load_audio(name, 7).values()
    ]
    for phone in phones:
        segments = [p for p in np.array_split(phone.received_audio, 10) if p.std() > 1e-3]
        assert (
            max(
                compute_similarity(word, [*map(compute_fingerprint, segments)]).max()
                for word in fingerprints
            )
            < 0.3
        )


def test_silence_and_echo_neither_enrol_nor_verify(server):
    enrol_speaker(server.repository, "2001")
    echo = NetworkImpairments(echo_frames=15)
    phones = [
        start_call(server, "2001", SILENCE),
        start_call(server, "2001", SILENCE, wire=echo),
        start_call(server, "2002", SILENCE, issue_code(server, "2002")),
        start_call(
            server,
            "2003",
            SILENCE,
            issue_code(server, "2003"),
            wire=NetworkImpairments(echo_frames=25, echo_db=0),
        ),
    ]
    finish_calls(*phones)
    assert [phone.script.outcome for phone in phones] == ["unsure"] * 2 + ["not_enrolled"] * 2
    for phone in phones:
        assert (
            len(find_events(server, phone, "word_missed"))
            == len(find_events(server, phone, "listening"))
            == 3
        )


def test_hang_up_at_any_step_frees_the_slot_and_stores_nothing(server):
    code = issue_code(server, "3001")
    for steps in (
        ["call_started", "asking_code", "asking_consent", "listening"],
        ["asking_id"] * 4,
    ):
        phones = [start_call(server, "3001", load_audio("woman"), code) for _ in steps]

        def hang_up_at_step(phones=phones, steps=steps):
            for phone, step in zip(phones, steps, strict=True):
                if phone.status and len(find_events(server, phone, step)) > (step == "listening"):
                    phone.hang_up()
            return all(phone.is_finished for phone in phones)

        assert run_phones(phones, 60, hang_up_at_step)
        assert [phone.status for phone in phones] == [200] * 4
        for phone in phones:
            server.wait_for_event("call_ended", sip_call_id=phone.sip.call_id)
    assert speakers.get_profile(server.store, "test", "3001").speaker.revision is None


def test_call_is_logged_and_voiceprint_survives_flush_and_restart(server):
    enrol_speaker(server.repository, "4000123")
    server.repository.load_voiceprints(list_speakers(server.store, prefix="4000123"))
    cache = redis.Redis(
        unix_socket_path=get_socket_address(server.directory / "redis.sock"), protocol=2
    )
    assert cache.dbsize() > 0
    cache.flushall()
    phone = start_call(server, "4000123", load_audio("man", 6, 7))
    run_until(server, [phone], phone, "decision")
    phone.hang_up()
    assert get_verdict(server, phone) == ("accept", "voice_match")
    assert cache.dbsize() == 1

    events = [e["event"] for e in server.events if e.get("sip_call_id") == phone.sip.call_id]
    assert events == [
        "call_started",
        "asking_id",
        "verifying",
        *["listening"] * 5,
        "decision",
        "call_ended",
    ]
    assert sorted(e["word"] for e in find_events(server, phone, "listening")) == list("aeiou")
    (decision,) = find_events(server, phone, "decision")
    assert decision["speaker"] == "*****23"
    assert decision["score"] > decision["threshold"] > 0 < decision["decision_ms"]
    assert all({"event", "level", "timestamp"} <= set(event) for event in server.events)

    assert server.stop() == 0
    server.start()
    phone = start_call(server, "4000123", load_audio("man", 8))
    finish_calls(phone)
    assert get_verdict(server, phone) == ("accept", "voice_match")


def test_paper_engine_verifies_a_neural_enrolment(tmp_path):
    with ServerProcess(tmp_path) as server:
        enrol_speaker(server.repository, "5001", "vowels/v03")
    with ServerProcess(tmp_path, engine="paper") as server:
        phones = [
            start_call(server, "5001", load_audio(name, 6)) for name in ("vowels/v03", "vowels/v05")
        ]
        finish_calls(*phones)
        assert [get_verdict(server, phone)[0] for phone in phones] == ["accept", "reject"]
        assert server.find_events("decision")[0]["engine"].startswith("paper-")
