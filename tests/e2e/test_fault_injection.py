"""Killing Redis, the database and the server at each step of a call."""

import resource
import signal
import time
from contextlib import suppress
from functools import partialmethod

import psutil
import pytest
import redis
import sqlalchemy as sa

from agent.audio.pcm import to_pcm
from agent.ipc.sockets import get_socket_address
from agent.records import CallQuery
from agent.service import maintenance, provisioning, speakers
from agent.service.call_session import CallSession
from agent.service.model_repository import ModelRepository
from agent.service.provisioning import Invitation
from agent.settings import Settings
from agent.store import calls, schema
from agent.store.speakers import list_speakers
from agent.store.store import Store
from testbed.server_process import ServerProcess
from testbed.softphone import run_phones
from tests.scripted import run_call
from tests.support import (
    enrol_speaker,
    find_call,
    find_child,
    find_events,
    finish_calls,
    get_verdict,
    kill_process,
    load_audio,
    run_until,
    start_call,
)


def issue_code(store, speaker_id):
    return provisioning.invite_speaker(store, "test", Invitation(speaker_id, any_phone=True))


def assert_atomic_enrolment(store, speaker_id, is_confirmed):
    profile, ref = speakers.get_profile(store, "test", speaker_id), store.get_ref(speaker_id)
    with store.read() as connection:
        parts = [
            connection.execute(t.select().where(t.c.ref == ref)).all()
            for t in (schema.recordings, schema.fingerprints)
        ]
    is_stored = [*map(bool, parts), bool(profile.speaker.revision), profile.code_expires_at is None]
    assert is_stored == [True] * 4 if is_confirmed else len(set(is_stored)) == 1


def inject_fault(store, statement_number, action):
    """Run `action` just before statement or commit number `statement_number` from now."""
    remaining_count = [statement_number]

    def count_statement(connection, *_):
        remaining_count[0] -= 1
        if remaining_count[0] == 0:
            action(connection)

    for event in ("before_cursor_execute", "commit"):
        sa.event.listen(store.database.engine, event, count_statement)

    def was_reached():
        for event in ("before_cursor_execute", "commit"):
            sa.event.remove(store.database.engine, event, count_statement)
        return remaining_count[0] <= 0

    return was_reached


def close_connection(connection):
    connection.connection.dbapi_connection.close()


def test_enrolment_is_atomic_under_connection_loss(repository):
    for step in range(1, 200):
        speaker_id = f"1{step:03}"
        keys = ["*", f"{speaker_id}#", f"{issue_code(repository.store, speaker_id)}#", "1"]
        was_reached = inject_fault(repository.store, step, close_connection)
        caller = run_call(repository, keys, load_audio("man", 1, 5))
        if not was_reached():
            break
        assert_atomic_enrolment(repository.store, speaker_id, "enrolled" in caller.prompts)
        assert ("enrolled" in caller.prompts) == bool(
            list_speakers(repository.store, prefix=speaker_id)[0].revision
        )
    assert 20 < step < 199


@pytest.mark.parametrize("voice", ["man", "other-man"])
def test_verification_is_atomic_under_connection_loss(repository, voice):
    enrol_speaker(repository, "1234")
    outcomes = set()
    for step in range(1, 200):
        with repository.store.write() as connection:
            connection.execute(
                schema.fingerprints.delete().where(schema.fingerprints.c.kind != "enrolment")
            )
        speakers.unlock_speaker(repository.store, "test", "1234")
        was_reached = inject_fault(repository.store, step, close_connection)
        caller = run_call(repository, ["1234#"], load_audio(voice, 6))
        if not was_reached():
            break
        (outcome,) = {"accept", "reject", "unsure"} & {*caller.prompts}
        outcomes.add(outcome)
        assert find_call(repository.store, caller.record.id).outcome == outcome
        remaining_count = speakers.get_profile(
            repository.store, "test", "1234"
        ).lockout.attempts_left
        assert remaining_count == (4 if outcome == "reject" else 5)
    assert outcomes == {"accept" if voice == "man" else "reject", "unsure"}


def test_redis_death_at_any_step_changes_no_outcome(tmp_path, redis_server, monkeypatch):
    process, port = redis_server()
    repository = ModelRepository(
        Store(Settings(data_dir=tmp_path, redis_url=f"redis://127.0.0.1:{port}"))
    )
    countdown = [0]

    def kill_redis_and_call(session, method, *arguments):
        countdown[0] -= 1
        if countdown[0] == 0:
            process.kill()
            process.wait()
        return method(session, *arguments)

    for name, method in vars(CallSession).copy().items():
        if not name.startswith(("_", "log_event", "submit_utterance")):
            monkeypatch.setattr(CallSession, name, partialmethod(kill_redis_and_call, method))
    for step in range(1, 12):
        countdown[0], speaker_id = step, f"1{step:03}"
        assert repository.store.cache.is_available()
        keys = ["*", f"{speaker_id}#", f"{issue_code(repository.store, speaker_id)}#", "1"]
        assert run_call(repository, keys, load_audio("man", 1, 5)).verdict[0] == "enrolled"
        assert run_call(repository, [f"{speaker_id}#"], load_audio("man", 6)).verdict[0] == "accept"
        assert (
            run_call(repository, [f"{speaker_id}#"], load_audio("other-man")).verdict[0] == "reject"
        )
        assert process.poll() is not None
        process, _ = redis_server(port=port)


def test_postgresql_outage_gives_unsure_and_recovers(tmp_path, postgres, postgres_url):
    repository = ModelRepository(Store(Settings(data_dir=tmp_path, database_url=postgres_url)))
    enrol_speaker(repository, "1234")
    try:
        first_call = run_call(
            repository, ["1234#"], load_audio("man", 6), instead={3: postgres.kill}
        )
        second_call = run_call(repository, ["1234#"], load_audio("man", 7))
    finally:
        postgres.start()
    assert first_call.verdict == second_call.verdict == ("unsure", "service_error")
    assert "unsure" in first_call.prompts
    maintenance.close_orphaned_calls(repository.store, dead_server="test")
    assert find_call(repository.store, first_call.record.id).reason == "service_error"
    assert run_call(repository, ["1234#"], load_audio("man", 8)).verdict[0] == "accept"


def test_full_disk_gives_unsure(tmp_path):
    with ServerProcess(tmp_path) as server:
        enrol_speaker(server.repository, "1234")
        phone = start_call(server, "1234", load_audio("man", 6))
        run_until(server, [phone], phone, "listening", 4)
        find_child(server, "dialogues").rlimit(resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
        finish_calls(phone)
        assert (get_verdict(server, phone), phone.script.outcome) == (
            ("unsure", "service_error"),
            "unsure",
        )


def test_sigkill_at_any_step_loses_and_leaks_nothing(tmp_path, kamailio):
    with ServerProcess(tmp_path, lines=32) as server:
        ids = [f"352021234{n:04}" for n in range(28)]
        codes = {i: issue_code(server.store, i) for i in ids[:14]}
        for speaker_id in ids[14:]:
            enrol_speaker(server.repository, speaker_id)
        # Staggered so that, when the first enrolment is confirmed, every step has a call in it.
        starts = [*range(0, 70, 5)[:14], *(48 + 2.2 * n for n in range(14))]
        dial_times, phones, ticks = dict(zip(ids, starts, strict=True)), {}, iter(range(10**6))
        running = []

        def dial_due_calls():
            now = next(ticks) / 50
            for speaker_id in [
                i for i, start in dial_times.items() if start <= now and i not in phones
            ]:
                code, index = codes.get(speaker_id), ids.index(speaker_id)
                voice = (
                    load_audio("woman", 1, 5)
                    if code
                    else load_audio(("man", "other-man")[index % 2], 6)
                )
                phones[speaker_id] = start_call(server, speaker_id, voice, code)
                running.append(phones[speaker_id])
            return phones[ids[0]].script.outcome

        assert run_phones(running, 120, dial_due_calls)
        cache = redis.Redis(
            unix_socket_path=get_socket_address(tmp_path / "redis.sock"), protocol=2
        )
        cached = b"".join(key + b"".join(cache.hvals(key)) for key in cache.scan_iter())
        processes = server.list_processes()
        server.stop(signal.SIGKILL)
        with suppress(psutil.NoSuchProcess):
            _, alive = psutil.wait_procs(processes, 5)
            assert [p for p in alive if p.status() != psutil.STATUS_ZOMBIE] == []
        server.start()

        stored = {c.sip_call_id: c for c in calls.search_calls(server.store, CallQuery(), 99)}
        assert all(record.ended_at for record in stored.values())
        for speaker_id, phone in phones.items():
            record = stored.get(phone.sip.call_id)
            if phone.script.outcome:
                assert record.outcome == phone.script.outcome
            if speaker_id in codes:
                assert_atomic_enrolment(
                    server.store, speaker_id, phone.script.outcome == "enrolled"
                )
            elif find_events(server, phone, "verifying"):
                assert record.outcome in ("unsure", ("accept", "reject")[ids.index(speaker_id) % 2])
                remaining_count = speakers.get_profile(
                    server.store, "test", speaker_id
                ).lockout.attempts_left
                assert remaining_count == (4 if record.outcome == "reject" else 5)
        assert {"enrolled", "accept", "reject", "unsure"} <= {c.outcome for c in stored.values()}

        files = b"".join(path.read_bytes() for path in tmp_path.glob("pehchan.db*"))
        log = "".join(server.log_lines).encode()
        embeddings = server.repository.load_enrolment(server.store.get_ref(ids[14]))
        model = server.repository.load_voiceprints(list_speakers(server.store, prefix=ids[14]))[
            0
        ].model
        secrets = [
            *(to_pcm(utterances[0])[2000:2032] for utterances in load_audio("man").values()),
            model.tobytes()[:16],
            embeddings["a"].tobytes()[:16],
            server.store.keyring.path.read_bytes().strip(),
            *(code.encode() for code in codes.values()),
        ]
        assert cached
        assert not [secret for secret in secrets if secret in files + cached + log]
        assert not [i for i in ids if i.encode() in log + cached]


def test_dead_dialogue_server_and_redis_are_restarted(tmp_path):
    with ServerProcess(tmp_path) as server:
        enrol_speaker(server.repository, "1234")
        phone = start_call(server, "1234", load_audio("man", 6))
        run_until(server, [phone], phone, "listening", 2)
        kill_process(find_child(server, "dialogues"))
        kill_process(find_child(server, "redis"))
        finish_calls(phone)
        assert phone.script.outcome == "unsure"
        assert get_verdict(server, phone) == ("unsure", "service_error")
        time.sleep(2)  # Calls get 503 until the new dialogue server is ready.
        phone = start_call(server, "1234", load_audio("man", 8))
        finish_calls(phone)
        assert get_verdict(server, phone)[0] == "accept"
        assert server.store.cache.is_available()
