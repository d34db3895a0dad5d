"""Call-back requests, their dialogue in virtual time, and the API, console and command."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from agent.dialogue.actions import Disconnected
from agent.dialogue.config import Destinations
from agent.errors import InputError, NotFound, RateLimited
from agent.policy.decision import Reason
from agent.policy.roles import Role
from agent.runtime.server import check_sip_settings
from agent.service import callbacks, maintenance, speakers
from agent.service.claims import CallSource
from agent.service.verification import Verification
from agent.settings import Settings
from agent.sip.invite import parse_call_info
from agent.sip.messages import is_diversion_signalled
from agent.store import schema
from agent.store.speakers import set_phones
from agent.store.store import Store
from tests.integration.test_api import create_client, create_session
from tests.scripted import run_call
from tests.support import enrol_speaker, load_audio, read_audit, read_rows, run_cli, run_maintenance

NUMBER, OTHER_NUMBER, TRUNK = "+923001234567", "+923119876543", "127.0.0.2:5060"
sqlite_only = pytest.mark.parametrize("database_url", [None])


@pytest.fixture
def store(tmp_path, clock, database_url):
    limits = {"callbacks_per_hour": 4, "number_failures_per_hour": 1}
    settings = Settings(
        data_dir=tmp_path / "data", database_url=database_url, callback_trunk=TRUNK, **limits
    )
    store = Store(settings, clock)
    yield store
    store.close()


@pytest.fixture
def site(repository):
    """A store in which 1234 is enrolled with NUMBER."""
    enrol_speaker(repository, "1234", phones=[NUMBER])
    return repository.store


def request_callback(store, speaker_id="1234", **options):
    return callbacks.request_callback(store, "test", speaker_id, **options).request.id


def get_verdict(store, request_id):
    status = callbacks.get_status(store, "test", request_id)
    return status.outcome, status.reason


def answer_callback(repository, keys=("1",), voice="man", **options):
    callback = callbacks.claim_request(repository.store, "host")
    return run_call(repository, keys, load_audio(voice, 6), callback=callback, **options)


def replace_phones(store, phone_numbers, any_phone=False):
    with store.write() as connection:
        set_phones(connection, store.get_ref("1234"), phone_numbers, any_phone)


def suspend_speaker(store):
    speakers.suspend_speaker(store, "test", "1234", "fraud report")


def test_api_queues_a_callback_and_returns_its_verdict_until_it_expires(site, repository, clock):
    manager, desk = create_client(site, Role.MANAGE), create_client(site, Role.VERDICT)
    body = {"id": "1234", "language": "English"}
    assert desk.post("/v1/callbacks", json=body).status_code == 403
    response = manager.post("/v1/callbacks", json=body)
    assert (response.status_code, response.json()["state"]) == (202, "queued")
    assert manager.post("/v1/callbacks", json=body).status_code == 429
    url, progress = f"/v1/callbacks/{response.json()['id']}", []
    assert create_client(site).get(url).status_code == 401
    caller = answer_callback(repository, instead={1: lambda: progress.append(desk.get(url).json())})
    assert [progress[0][key] for key in ("state", "outcome", "speaker_id")] == [
        "calling",
        None,
        None,
    ]
    assert "en" in [step.language for step in caller.record.timeline]
    clock.sleep(1)
    verdict = desk.get(url).json()
    assert (verdict["state"], verdict["outcome"], verdict["speaker_id"]) == (
        "done",
        "accept",
        "1234",
    )
    assert verdict["factors"] == verdict["call"]["factors"] == ["voice", "phone", "callback"]
    entries = {(entry.actor, entry.action, entry.detail) for entry in read_audit(site, "1234")}
    assert {("manage-key", "call_back", "*********4567"), ("verdict-key", "verdict", "")} <= entries
    clock.sleep(30 * 60)
    assert desk.get(url).status_code == 404


@sqlite_only
def test_impostor_on_the_registered_phone_is_rejected_and_loses_an_attempt(site, repository):
    request_id = request_callback(site)
    assert answer_callback(repository, voice="other-man").record.details.attempts_left == 4
    status = callbacks.get_status(site, "test", request_id)
    assert (status.outcome, status.verified_id) == ("reject", None)


@sqlite_only
def test_nothing_is_requested_or_transferred_without_the_digit_1(site, repository):
    destinations = Destinations(unsure="sip:desk@pbx", human_agent="sip:desk@pbx")
    for keys, reason in (((), "no_keypress"), ((".",), "no_keypress"), (("2",), "declined")):
        request_id = request_callback(site)
        caller = answer_callback(repository, keys, to=destinations)
        assert get_verdict(site, request_id) == ("unsure", reason)
        assert (caller.word_count, caller.transferred_to) == (0, None)
    assert read_rows(repository, schema.failures) == []


@sqlite_only
def test_only_a_registered_number_of_an_active_speaker_is_queued(site, repository):
    with pytest.raises(InputError, match="6543 is not registered to 1234"):
        request_callback(site, phone=OTHER_NUMBER)
    with pytest.raises(InputError, match="language sd is not one of: en, ur"):
        request_callback(site, language="sindhi")
    with pytest.raises(NotFound):
        request_callback(site, "9999")
    replace_phones(site, [NUMBER, OTHER_NUMBER])
    with pytest.raises(InputError, match="has 2 phones"):
        request_callback(site)
    replace_phones(site, [], any_phone=True)
    with pytest.raises(InputError, match="cannot be called back"):
        request_callback(site, phone=NUMBER)
    replace_phones(site, [NUMBER])
    suspend_speaker(site)
    with pytest.raises(InputError, match="cannot be called back"):
        request_callback(site)
    assert read_rows(repository, schema.callbacks) == []


@sqlite_only
@pytest.mark.parametrize("change", [lambda s: replace_phones(s, [OTHER_NUMBER]), suspend_speaker])
def test_speaker_is_checked_again_before_dialling(site, change):
    request_id = request_callback(site)
    change(site)
    assert callbacks.claim_request(site, "host") is None
    assert get_verdict(site, request_id) == ("unsure", "not_dialled")


@sqlite_only
@pytest.mark.parametrize("is_after_scoring", [False, True])
def test_number_is_checked_again_when_deciding(site, repository, monkeypatch, is_after_scoring):
    """`any_phone` would let an incoming call from the removed number pass."""
    method_name = "screen_call" if is_after_scoring else "score_rounds"
    method = getattr(Verification, method_name)

    def remove_number_first(*arguments):
        replace_phones(site, [], any_phone=True)
        return method(*arguments)

    request_id = request_callback(site)
    monkeypatch.setattr(Verification, method_name, remove_number_first)
    answer_callback(repository)
    assert get_verdict(site, request_id) == ("reject", "unregistered_phone")


@sqlite_only
def test_failures_with_a_forged_caller_id_do_not_block_the_callback(site, repository):
    with site.write() as connection:
        CallSource("127.0.0.2", NUMBER).count_failure(site, connection, "forged")
    assert run_call(repository, (), load_audio("man", 8), NUMBER).verdict[1] == "source_limited"
    request_callback(site)
    assert answer_callback(repository).verdict == ("accept", "voice_match")


def test_requests_are_limited_for_each_speaker_and_in_total(site, repository, clock):
    enrol_speaker(repository, "5678", phones=[OTHER_NUMBER])
    for speaker_id in ("1234", "1234", "1234", "5678"):
        request_callback(site, speaker_id)
        with pytest.raises(RateLimited, match="is in progress"):
            request_callback(site, speaker_id)
        clock.sleep(callbacks.QUEUE_TIMEOUT_S)
    with pytest.raises(RateLimited, match="limit of 3 in speaker_callbacks_per_hour"):
        request_callback(site, "1234")
    with pytest.raises(RateLimited, match="limit of 4 in callbacks_per_hour"):
        request_callback(site, "5678")
    clock.sleep(callbacks.RATE_WINDOW_S)
    assert get_verdict(site, request_callback(site)) == (None, None)


def test_exactly_one_host_claims_a_request(site, repository, monkeypatch):
    request_callback(site)
    barrier = Barrier(4, timeout=20)  # Every host has read the request before any claims it.
    monkeypatch.setattr(site, "reload_hash_key", barrier.wait)
    with ThreadPoolExecutor(4) as pool:
        claims = [*pool.map(lambda host: callbacks.claim_request(site, host), "abcd")]
    assert [claim.source.phone_number for claim in claims if claim] == [NUMBER]
    assert len(read_rows(repository, schema.calls)) == 1


def test_unclaimed_request_expires_even_for_a_host_with_a_slow_clock(site, clock):
    request_id = request_callback(site)
    clock.sleep(callbacks.QUEUE_TIMEOUT_S)
    assert callbacks.claim_request(site, "host") is None
    assert get_verdict(site, request_id) == ("unsure", "not_dialled")
    clock.sleep(-10)
    assert callbacks.claim_request(site, "slow host") is None


@sqlite_only
def test_internal_failures_end_unsure(site, repository, clock):
    request_id = request_callback(site)
    answer_callback(repository, instead={3: Disconnected(is_internal_error=True)})
    assert get_verdict(site, request_id) == ("unsure", "service_error")
    for end_server in (
        lambda: maintenance.close_orphaned_calls(site, dead_server="host"),
        lambda: clock.sleep(maintenance.ORPHAN_AGE_S + 1),
    ):
        request_id = request_callback(site)
        assert callbacks.claim_request(site, "host")
        end_server()
        assert get_verdict(site, request_id) == ("unsure", "service_error")


def test_suspension_revokes_an_accept(site, repository):
    request_id = request_callback(site)
    assert answer_callback(repository).verdict[0] == "accept"
    suspend_speaker(site)
    with pytest.raises(NotFound, match="revoked"):
        get_verdict(site, request_id)


@pytest.mark.parametrize("erase", [speakers.opt_out_speaker, speakers.delete_speaker])
def test_erasing_a_speaker_erases_their_requests(site, repository, erase):
    request_callback(site)
    erase(site, "test", "1234")
    assert read_rows(repository, schema.callbacks) == []


@sqlite_only
def test_old_requests_are_purged(site, repository, clock):
    request_callback(site)
    clock.sleep(366 * 86400)
    run_maintenance(site)
    assert read_rows(repository, schema.callbacks) == []


@sqlite_only
@pytest.mark.parametrize(
    ("language", "button", "result"),
    [("en", "Call back", "Phone busy"), ("ur", "واپس کال کریں", "فون مصروف")],
)
def test_console_requests_a_callback_and_shows_its_result(site, language, button, result):
    watcher, client = create_session(site, Role.WATCH), create_session(site, Role.MANAGE)
    client.cookies["pehchan_language"] = language
    form = {"ref": site.get_ref("1234"), "phone": NUMBER}
    assert f'value="{NUMBER}">{button}' in client.get(f"/speakers/{form['ref']}").text
    assert watcher.post("/callbacks", data=form | {"token": watcher.token}).status_code == 403
    url = client.post("/callbacks", data=form | {"token": client.token}).headers["location"]
    assert client.get(url).headers["refresh"] == "2"
    writer = callbacks.claim_request(site, "host").writer
    assert f"/calls/{writer.record.id}" in client.get(url).text
    callbacks.record_failure(writer, Reason.BUSY)
    writer.end_call()
    page = client.get(url)
    assert result in page.text and "refresh" not in page.headers
    assert result in client.get(f"/calls/{writer.record.id}").text
    assert watcher.get(url).status_code == 403


@sqlite_only
def test_command_waits_for_the_verdict(site, repository, clock):
    arguments = site.settings.data_dir, "speakers", "call-back", "1234", "--json"
    assert "needs the setting callback_trunk" in run_cli(*arguments).stderr
    clock.now = time.time()
    with ThreadPoolExecutor() as pool:
        command = pool.submit(run_cli, *arguments, callback_trunk=TRUNK)
        while not (command.done() or read_rows(repository, schema.callbacks)):
            time.sleep(0.05)
        answer_callback(repository)
    result = command.result()
    assert (result.returncode, json.loads(result.stdout)["speaker_id"]) == (0, "1234")


@pytest.mark.parametrize(
    ("headers", "expected_number"),
    [
        ("", None),
        (f"Remote-Party-ID: <sip:{NUMBER}@pbx>;party=calling;screen=yes\r\n", None),
        (f"P-Asserted-Identity: <tel:{OTHER_NUMBER}>\r\n", OTHER_NUMBER),
    ],
)
def test_require_asserted_identity_trusts_no_other_header(headers, expected_number):
    invite = f"INVITE sip:x SIP/2.0\r\nFrom: <sip:{NUMBER}@pbx>\r\n{headers}\r\n"
    settings = Settings(trunks="127.0.0.2", require_asserted_identity=True)
    assert parse_call_info(invite, "127.0.0.2", settings).phone_number == expected_number


def test_truncated_response_counts_as_diverted():
    assert not is_diversion_signalled("SIP/2.0 200 OK\r\nCall-ID: 1\r\n\r\n")
    assert is_diversion_signalled("SIP/2.0 200 OK\r\nCall-ID: 1\r\nX-Padding: xx")


def test_callback_trunk_must_be_a_trunk_that_may_use_rtp():
    settings = Settings(callback_trunk="sip:127.0.0.2", trunks="127.0.0.2")
    assert str(settings.callback_trunk) == TRUNK
    for overrides, message in (
        ({"trunks": ()}, "list 127.0.0.2 in trunks too"),
        ({"require_srtp": True, "tls_certificate": "c", "tls_key": "k"}, "require_srtp forbids"),
    ):
        with pytest.raises(InputError, match=message):
            check_sip_settings(settings.model_copy(update=overrides))
