"""Enrolment and verification over HTTP."""

import io
import sqlite3
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache

import av
import numpy as np
import pytest

from agent.errors import DatabaseError
from agent.policy import scoring
from agent.policy.roles import Role
from agent.service import accounts, challenges, maintenance, provisioning, speakers, watchlist
from agent.service.calibration import set_threshold
from agent.service.model_repository import ModelRepository
from agent.store import attempts, calls, schema
from agent.web import audio_api
from testbed.http_client import AudioClient, encode_uploads
from tests.integration.test_api import create_client, create_session
from tests.integration.test_restore import create_backup
from tests.scripted import run_call
from tests.support import (
    enrol_speaker,
    find_call,
    load_audio,
    read_audit,
    read_rows,
    update_settings,
)

sqlite_only = pytest.mark.parametrize("database_url", [None])
PHONE = "03001234567"


@cache
def load_uploads(voice, first, last=None):
    return encode_uploads(load_audio(voice, first, last or first))


def silence_word(uploads, word):
    return [u for u in uploads if u[0] != word] + encode_uploads({word: [np.zeros(4000)]})


def get_attempts_left(store):
    with store.read() as connection:
        status = attempts.get_lockout_status(connection, store.get_ref("1234"), store.clock())
    return status.attempts_left


def get_reason(store, result):
    return find_call(store, result["call"]).reason


@pytest.fixture
def client(repository, monkeypatch):
    monkeypatch.setattr(audio_api, "MIN_RESPONSE_S", 0)
    enrol_speaker(repository, "1234")
    http_client = create_client(repository.store, Role.VERIFY)
    http_client.app.state.repository = repository
    return AudioClient(http_client)


@pytest.fixture
def second_challenge(client, monkeypatch):
    """The response to an impostor's first round, with every score counted as close."""
    monkeypatch.setattr(scoring, "SECOND_ROUND_MARGIN", 100)
    result = client.verify_speaker("1234", load_uploads("other-man", 1))
    assert (result["outcome"], sorted(result["words"])) == (None, [*"aeiou"])
    return result


@sqlite_only
def test_audio_used_on_one_interface_is_a_replay_on_the_other(client, repository, store):
    result = client.verify_speaker("1234", encode_uploads(load_audio("man", 6, 6), 48_000))
    assert (result["outcome"], result["reason"]) == ("accept", "voice_match")
    verdict = create_client(store, Role.VERDICT).post(f"/v1/verdicts/{result['reference']}").json()
    assert (verdict["speaker_id"], verdict["source"]) == ("1234", "http:verify-key")
    assert verdict["ended_at"]
    assert run_call(repository, ["1234#"], load_audio("man", 6, 6)).verdict == ("reject", "replay")
    assert run_call(repository, ["1234#"], load_audio("man", 7, 7)).verdict[0] == "accept"
    assert get_reason(store, client.verify_speaker("1234", load_uploads("man", 7))) == "replay"


def test_parallel_guesses_over_http_and_sip_share_one_lock(client, repository, store):
    def send_guess(index):
        if index % 2:
            return run_call(repository, ["1234#"], load_audio("woman")).record.reason
        return get_reason(store, client.verify_speaker("1234", load_uploads("woman", 1)))

    with ThreadPoolExecutor(8) as pool:
        assert Counter(pool.map(send_guess, range(8))) == {"voice_mismatch": 5, "locked": 3}
    assert get_reason(store, client.verify_speaker("1234", load_uploads("man", 6))) == "locked"


def test_parallel_answers_decide_one_call(client, repository):
    path, uploads = f"/v1/challenges/{client.create_challenge('1234')}", load_uploads("man", 6)
    with ThreadPoolExecutor(4) as pool:
        statuses = pool.map(lambda _: client.client.post(path, files=uploads).status_code, range(4))
        assert sorted(statuses) == [200, 404, 404, 404]
    assert len(read_rows(repository, schema.calls)) == 1


@sqlite_only
def test_challenge_is_random_and_bound_to_its_key_and_ttl(client, repository, store, clock):
    bodies = [client.post_request("challenges", json={"id": "1234"}) for _ in range(5)]
    assert len({tuple(body["words"]) for body in bodies}) > 1
    path, uploads = f"/v1/challenges/{bodies[0]['challenge']}", load_uploads("man", 6)
    assert create_client(store, Role.MANAGE).post(path, files=uploads).status_code == 404
    clock.sleep(120)
    assert client.client.post(path, files=uploads).status_code == 404
    challenges.expire_challenges(store, lambda: repository)
    assert read_rows(repository, schema.challenges) == read_rows(repository, schema.calls) == []


@sqlite_only
def test_second_challenge_continues_on_another_host(client, second_challenge, repository, store):
    with closing(sqlite3.connect(create_backup(store))) as backup:
        assert backup.execute("SELECT * FROM challenges").fetchall() == []
    maintenance.rotate_key(store, "test")
    maintenance.retire_keys(store, "test")
    other_host = create_client(store)
    other_host.headers.update(client.client.headers)
    result = AudioClient(other_host).answer_challenge(
        second_challenge["challenge"], load_uploads("other-man", 2)
    )
    record = find_call(store, second_challenge["call"])
    assert (result["outcome"], record.details.rounds, get_attempts_left(store)) == ("reject", 2, 4)
    sip_record = run_call(repository, ["1234#"], load_audio("other-man", 1, 2)).record
    assert record.score == pytest.approx(sip_record.score, abs=0.1)


@sqlite_only
@pytest.mark.parametrize("is_suspended", [False, True])
def test_second_round_is_accepted_unless_suspended(client, repository, store, is_suspended):
    score = find_call(store, client.verify_speaker("1234", load_uploads("man", 6))["call"]).score
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scoring, "SECOND_ROUND_MARGIN", 100)
        set_threshold(repository, "test", score + 3)
        challenge = client.verify_speaker("1234", load_uploads("man", 7))["challenge"]
    set_threshold(repository, "test", None)
    if is_suspended:
        speakers.suspend_speaker(store, "test", "1234", "fraud")
    result = client.answer_challenge(challenge, load_uploads("man", 8))
    assert get_reason(store, result) == ("suspended" if is_suspended else "voice_match")


def test_abandoned_second_challenge_costs_the_attempt(second_challenge, repository, store, clock):
    clock.sleep(maintenance.ORPHAN_AGE_S + 1)
    maintenance.close_orphaned_calls(store)
    challenges.expire_challenges(store, lambda: repository)
    record = find_call(store, second_challenge["call"])
    assert (record.outcome, record.reason, bool(record.ended_at)) == ("reject", "abandoned", True)
    assert (get_attempts_left(store), read_rows(repository, schema.challenges)) == (4, [])


@sqlite_only
def test_erasure_deletes_an_open_challenge(second_challenge, repository, store):
    (row,) = read_rows(repository, schema.challenges)
    assert b"speaker_id" not in row.sealed
    speakers.delete_speaker(store, "test", "1234")
    assert read_rows(repository, schema.challenges) == []


@sqlite_only
def test_unknown_id_gets_the_same_responses(client, second_challenge, store, monkeypatch):
    def mask_random_fields(result):
        return result | {n: bool(result[n]) for n in ("call", "reference", "challenge", "words")}

    first_results = [second_challenge, client.verify_speaker("9999", load_uploads("other-man", 1))]
    monkeypatch.setattr(audio_api, "MIN_RESPONSE_S", 0.5)
    results = []
    for result in first_results:
        start_time = time.monotonic()
        results.append(client.answer_challenge(result["challenge"], load_uploads("other-man", 2)))
        assert time.monotonic() - start_time >= 0.5
    for known, unknown in (first_results, results):
        assert mask_random_fields(known) == mask_random_fields(unknown)
    assert get_reason(store, results[1]) == "unknown_id"


@sqlite_only
def test_unusable_audio_is_named_and_gets_limited_retries(client, second_challenge, store):
    uploads = silence_word(load_uploads("other-man", 2), "o")
    result = client.verify_speaker("1234", uploads)
    assert (result["outcome"], result["reason"]) == ("unsure", "no_speech")
    assert result["faults"] == [{"word": "o", "fault": "no_speech"}]
    assert get_attempts_left(store) == 4  # Only `second_challenge` has reserved one.
    result = second_challenge
    for expected_outcome in (None, None, "reject"):
        result = client.answer_challenge(result["challenge"], uploads)
        assert (result["outcome"], result["faults"][0]["word"]) == (expected_outcome, "o")
    assert (get_reason(store, result), get_attempts_left(store)) == ("abandoned", 4)


@sqlite_only
def test_failure_accepts_nobody_and_releases_the_attempt(client, second_challenge, store):
    def raise_error(*_):
        raise DatabaseError("the disk is full")

    for target, name, challenge, voice in (
        (ModelRepository, "load_candidates", second_challenge["challenge"], "man"),
        (challenges, "_insert_challenge", client.create_challenge("1234"), "other-man"),
        (calls, "save_decision", client.create_challenge("1234"), "man"),
    ):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(target, name, raise_error)
            result = client.answer_challenge(challenge, load_uploads(voice, 6))
        assert (result["outcome"], result["reason"]) == ("unsure", "service_error")
        if target is not calls:  # That reservation is released when the orphaned call is closed.
            assert get_attempts_left(store) == 5


@sqlite_only
def test_watchlist_match_is_shown_only_in_the_record(client, repository, store):
    marked = client.verify_speaker("1234", load_uploads("woman", 1))
    watchlist.mark_call(repository, "test", marked["call"])
    result = client.verify_speaker("1234", load_uploads("woman", 6))
    assert (result["outcome"], result["reason"]) == ("reject", None)
    assert get_reason(store, result) == "watchlist"


@sqlite_only
def test_pilot_takes_two_rounds_and_accepts_nobody(client, store):
    update_settings(store, pilot=True)
    challenge = client.verify_speaker("1234", load_uploads("man", 6))["challenge"]
    result = client.answer_challenge(challenge, load_uploads("man", 7))
    assert (result["outcome"], result["reason"]) == ("unsure", "pilot")


@sqlite_only
def test_enrolment_needs_code_phone_consent_and_usable_audio(client, repository, store):
    invitation = provisioning.Invitation.from_input("5678", [PHONE], False)
    code, uploads = provisioning.invite_speaker(store, "t", invitation), load_uploads("woman", 1, 4)
    partly_silent = silence_word(uploads, "e") + 2 * silence_word([], "e")
    for fields, files, expected_reason in (
        ({"code": "0", "phone": PHONE}, uploads, "wrong_code"),
        ({"code": code}, uploads, "wrong_code"),
        ({"code": code, "phone": PHONE, "consent": "false"}, uploads, "no_consent"),
        ({"code": code, "phone": PHONE}, partly_silent, "no_speech"),
        ({"code": code, "phone": PHONE}, uploads, "voice_stored"),
        ({"code": code, "phone": PHONE}, uploads, "wrong_code"),
    ):
        assert client.enrol_speaker("5678", uploads=files, **fields)["reason"] == expected_reason
    assert ("verify-key", "enrol") in [(e.actor, e.action) for e in read_audit(store, "5678")]
    for phone, index, expected_reason in (
        (None, 6, "unregistered_phone"),
        ("03007654321", 7, "unregistered_phone"),
        (PHONE, 8, "voice_match"),
    ):
        result = client.verify_speaker("5678", load_uploads("woman", index), phone)
        assert get_reason(store, result) == expected_reason


@sqlite_only
def test_compressed_and_headerless_formats_are_accepted(client):
    uploads = []
    for (word, (samples,)), (suffix, container_format, codec, sample_rate) in zip(
        load_audio("man", 6, 6).items(),
        [
            ("webm", "webm", "libopus", 48_000),
            ("m4a", "mp4", "aac", 44_100),
            ("mp3", "mp3", "mp3", 22_050),
            ("flac", "flac", "flac", 16_000),
            ("ulaw", "mulaw", "pcm_mulaw", 8000),
        ],
        strict=True,
    ):
        frame = av.AudioFrame.from_ndarray(samples[None].copy(), "flt", "mono")
        frame.sample_rate, file = 8000, io.BytesIO()
        with av.open(file, "w", container_format) as container:
            stream = container.add_stream(codec, sample_rate, layout="mono")
            container.mux([*stream.encode(frame), *stream.encode(None)])
        uploads.append((word, (f"recording.{suffix}", file.getvalue())))
    assert client.verify_speaker("1234", uploads)["outcome"] == "accept"


@sqlite_only
def test_invalid_upload_is_refused_and_leaves_the_challenge_open(client):
    challenge, uploads = client.create_challenge("1234"), load_uploads("man", 6)
    path = f"/v1/challenges/{challenge}"
    for options, expected_status, expected_text in (
        ({"files": uploads[1:]}, 422, "body.a: give one audio file, not 0"),
        ({"files": uploads + uploads[:1]}, 422, "not 2"),
        ({"files": uploads * 2}, 422, "Too many files"),
        ({"files": [*uploads, ("x", ("x", b"x"))]}, 422, "the words are"),
        ({"files": uploads, "data": {"id": "9999"}}, 422, "body.id"),
        ({"files": uploads, "params": {"id": "9999"}}, 422, "query.id"),
        ({"files": [("a", ("a.wav", b"not audio")), *uploads[1:]]}, 400, "the word 'a'"),
        ({"files": encode_uploads({"a": [np.zeros(16 * 8000)]}) + uploads[1:]}, 400, "15 s"),
        ({"files": [("a", ("a.wav", bytes(10**7)))]}, 413, "10000000 bytes"),
        (
            {"content": b"x", "headers": {"Content-Type": "multipart/form-data; boundary=b"}},
            422,
            "",
        ),
        ({"json": {}}, 415, "multipart"),
    ):
        response = client.client.post(path, **options)
        assert response.status_code == expected_status
        assert expected_text in response.json()["detail"]
    assert client.client.post("/v1/challenges", content=bytes(64_001)).status_code == 413
    assert client.client.post("/v1/enrolments", content=bytes(30_000_001)).status_code == 413
    assert client.answer_challenge(challenge, uploads)["outcome"] == "accept"


@sqlite_only
def test_audio_routes_need_a_role_and_a_session_needs_its_csrf_token(store):
    client = create_client(store)
    for path in ("challenges", "challenges/1", "enrolments"):
        assert client.post(f"/v1/{path}").status_code == 401
        assert client.post(f"/try/{path}").headers["location"] == "/login"
    for role in Role:
        headers = {"Authorization": f"Bearer {accounts.add_api_key(store, 't', f'k{role}', role)}"}
        response = client.post("/v1/challenges", json={"id": "1234"}, headers=headers)
        assert response.status_code == (201 if role in ("verify", "manage", "admin") else 403)
    assert [role for role in Role if Role.VERIFY.covers(role)] == [Role.VERIFY]
    for role, expected_status in ((Role.WATCH, 403), (Role.MANAGE, 201)):
        session = create_session(store, role)
        statuses = [
            session.post("/try/challenges", json={"id": "1234"}, headers=headers).status_code
            for headers in ({}, {"X-CSRF-Token": "0"}, {"X-CSRF-Token": session.token})
        ]
        assert statuses == [403, 403, expected_status]
    assert session.get("/try/prompts/ur/a.wav").content.startswith(b"RIFF")
    assert session.get("/try/prompts/ur/consent.wav").status_code == 404
