"""Verdicts that are retried with an Idempotency-Key, or redeemed by the PBX's call ID."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from agent.errors import NotFound
from agent.formatting import format_iso
from agent.policy.decision import Decision, Outcome, Reason
from agent.policy.roles import Role
from agent.service import maintenance, provisioning, speakers, verdicts
from agent.service.call_records import CallRecordWriter, SessionResult, create_record
from agent.service.claims import CallSource
from agent.store import schema
from tests.integration.test_api import create_client
from tests.integration.test_restore import (
    create_backup,
    drop_database,
    reopen_store,
    restore_backup,
)
from tests.support import run_maintenance

sqlite_only = pytest.mark.parametrize("database_url", [None])
KEY_HEADER = {"Idempotency-Key": "first"}


def start_call(store, pbx_call=None):
    record = create_record(store, "test", "sip-call", CallSource("127.0.0.1"), "", pbx_call)
    writer = CallRecordWriter(store, record)
    writer.start()
    return writer


def accept_call(store, pbx_call=None, speaker_id="1234"):
    """Store an accept for a new speaker, and return the call's writer and its verdict token."""
    provisioning.invite_speaker(store, "test", provisioning.Invitation(speaker_id, (), True))
    writer = start_call(store, pbx_call)
    result = SessionResult(Decision(Outcome.ACCEPT, Reason.VOICE_MATCH), accepted_id=speaker_id)
    with store.write() as connection:
        token = writer.save_result(connection, result)
    writer.log_result(result, token)
    return writer, token


def post_pbx_call(client, since, pbx_call="pbx/1", **options):
    query = {"pbx_call": pbx_call, "since": format_iso(since)}
    return client.post("/v1/verdicts", params=query, **options)


def test_retry_gets_the_same_verdict_only_with_the_same_keys(store, clock):
    client, other_client = (create_client(store, role) for role in (Role.VERDICT, Role.DESK))
    writer, token = accept_call(store)
    url = f"/v1/verdicts/{token}"
    expected = client.post(url, headers=KEY_HEADER).json()
    assert (expected["outcome"], expected["speaker_id"]) == ("accept", "1234")
    writer.end_call()
    maintenance.rotate_key(store, "test")
    maintenance.retire_keys(store, "test")
    clock.sleep(30 * 60 - 1)
    assert client.post(url, headers=KEY_HEADER).json() == expected
    refused = [
        client.post(url),
        client.post(url, headers={"Idempotency-Key": "second"}),
        client.post(f"/v1/verdicts/{'0' * 32}", headers=KEY_HEADER),
        other_client.post(url, headers=KEY_HEADER),
    ]
    clock.sleep(2)
    refused.append(client.post(url, headers=KEY_HEADER))
    assert [response.status_code for response in refused] == [404] * 5
    run_maintenance(store)
    with store.read() as connection:
        assert connection.execute(schema.verdict_receipts.select()).all() == []


@sqlite_only
def test_retry_fails_after_suspension_erasure_or_restore(store):
    tokens = [accept_call(store, speaker_id=n)[1] for n in ("1001", "1002", "1003")]
    for token in tokens:
        verdicts.redeem_verdict(store, "crm", token, "key")
    speakers.suspend_speaker(store, "test", "1001", "fraud")
    speakers.delete_speaker(store, "test", "1002")
    for token in tokens[:2]:
        with pytest.raises(NotFound):
            verdicts.redeem_verdict(store, "crm", token, "key")
    assert verdicts.redeem_verdict(store, "crm", tokens[2], "key")[1] == "1003"
    backup_path = create_backup(store)
    drop_database(store)
    restore_backup(store, backup_path)
    with reopen_store(store) as restored, pytest.raises(NotFound):
        verdicts.redeem_verdict(restored, "crm", tokens[2], "key")


def test_concurrent_requests_with_two_keys_succeed_for_exactly_one_key(store, clock):
    accept_call(store, "pbx/1")

    def try_redeem(key):
        with suppress(NotFound):
            verdicts.redeem_pbx_verdict(store, "crm", "pbx/1", clock(), key)
            return key

    with ThreadPoolExecutor(6) as pool:
        successful_keys = [*filter(None, pool.map(try_redeem, "ababab"))]
    assert successful_keys in (["a"] * 3, ["b"] * 3)


@sqlite_only
def test_pbx_call_and_reference_share_one_redemption(store, clock):
    client, since = create_client(store, Role.VERDICT), clock()
    first_token, second_token = (accept_call(store, f"pbx/{n}")[1] for n in (1, 2))
    expected = post_pbx_call(client, since, headers=KEY_HEADER).json()
    assert (expected["speaker_id"], expected["pbx_call"]) == ("1234", "pbx/1")
    assert post_pbx_call(client, since, headers=KEY_HEADER).json() == expected
    assert client.post(f"/v1/verdicts/{second_token}").status_code == 200
    accept_call(store, "expired")
    start_call(store, "undecided")
    refused = [post_pbx_call(client, since, name) for name in ("pbx/1", "pbx/2", "undecided")]
    refused.append(client.post(f"/v1/verdicts/{first_token}"))
    clock.sleep(30 * 60 + 1)
    refused.append(post_pbx_call(client, since, "expired"))
    assert [response.status_code for response in refused] == [404] * 5
    assert client.post("/v1/verdicts?pbx_call=expired").status_code == 422


@sqlite_only
def test_reused_pbx_call_never_yields_another_callers_accept(store, clock):
    client, first_since = create_client(store, Role.VERDICT), clock()
    accept_call(store, "pbx/1")
    clock.sleep(60)
    second_since = clock()
    # The second caller has not reached Pehchan, and then has.
    assert post_pbx_call(client, second_since).status_code == 404
    start_call(store, "pbx/1")
    assert post_pbx_call(client, first_since).status_code == 409
    assert post_pbx_call(client, second_since).status_code == 409
    # The first caller is still queued after their verdict has expired, and a third is accepted.
    clock.sleep(30 * 60 + 1)
    accept_call(store, "pbx/1", "5678")
    assert post_pbx_call(client, first_since).status_code == 409
    assert post_pbx_call(client, clock()).json()["speaker_id"] == "5678"
