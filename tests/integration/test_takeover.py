"""Account takeovers by dishonest staff, and their undo."""

import json
import re
import time

import pytest

from agent.dialogue.config import Destinations
from agent.policy.roles import Role
from agent.service import accounts, maintenance, provisioning, speakers, undo, watchlist
from agent.service.provisioning import Invitation
from agent.store import enrolments, schema
from agent.store.store import DAY_S
from tests.integration.test_adaptation import make_rejected_call
from tests.integration.test_api import create_client, create_session
from tests.integration.test_restore import (
    create_backup,
    drop_database,
    get_speakers,
    reopen_store,
    restore_backup,
    store_voiceprint,
)
from tests.scripted import run_call
from tests.support import (
    PASSWORD,
    add_user,
    enrol_speaker,
    load_audio,
    read_audit,
    read_rows,
    run_cli,
    run_maintenance,
    update_settings,
)

CUSTOMER_PHONE, CLERK_PHONE, OTHER_PHONE = "+923001234567", "+923119999999", "+923217777777"
SPEAKER_URL = "/v1/speakers/1234"
TAKEOVER = {"id": "1234", "replace": True, "phones": [CLERK_PHONE]}
sqlite_only = pytest.mark.parametrize("database_url", [None])


def create_key_client(store, name, creator="shell:root"):
    client = create_client(store)
    client.headers["Authorization"] = (
        f"Bearer {accounts.add_api_key(store, creator, name, Role.ADMIN)}"
    )
    return client


@pytest.fixture
def clerk(store):
    return create_key_client(store, "clerk")


@pytest.fixture
def colleague(store):
    return create_key_client(store, "colleague")


@pytest.fixture
def customer(repository, clock):
    enrol_speaker(repository, "1234", "man", [CUSTOMER_PHONE])
    clock.sleep(60)


def approve_request(client, response):
    assert response.status_code == 202, response.text
    return client.post(f"/v1/approvals/{response.json()['number']}/approve")


def request_phones(client, phone=CLERK_PHONE):
    return client.put(f"{SPEAKER_URL}/phones", json={"phones": [phone]})


def call_as(repository, voice, index, phone, **options):
    repository.store.clock.sleep(60)
    # A random second round repeats this utterance, and so uses none of a later call's.
    return run_call(repository, ["1234#"], load_audio(voice, index, index), phone, **options)


def enrol_clerk(repository, code):
    repository.store.clock.sleep(60)
    keys = ["*", "1234#", f"{code}#", "1"]
    return run_call(repository, keys, load_audio("other-man", 1, 5), CLERK_PHONE)


def test_one_clerk_cannot_take_over_an_account(repository, customer, clerk):
    response = clerk.post("/v1/speakers", json=TAKEOVER)
    request = response.json()
    assert (request["old"]["phones"], request["new"]["phones"]) == ([CUSTOMER_PHONE], [CLERK_PHONE])
    assert "code" not in request and not read_rows(repository, schema.codes)
    assert approve_request(clerk, response).status_code == 403
    key = clerk.post("/v1/accounts", json={"name": "second", "role": "manage"}).json()["key"]
    headers = {"Authorization": f"Bearer {key}"}
    assert clerk.post("/v1/approvals/1/approve", headers=headers).status_code == 403

    assert enrol_clerk(repository, "12345678").verdict[0] == "not_enrolled"
    assert call_as(repository, "other-man", 6, CLERK_PHONE).verdict == (
        "reject",
        "unregistered_phone",
    )
    assert call_as(repository, "man", 6, CUSTOMER_PHONE).verdict == ("accept", "voice_match")
    refused = {
        e.actor for e in read_audit(repository.store, "1234") if e.action == "approval_refused"
    }
    assert refused == {"clerk", "second"}


def test_takeover_by_two_accounts_is_detected_and_undone(repository, customer, clerk, colleague):
    store = repository.store
    code = approve_request(colleague, clerk.post("/v1/speakers", json=TAKEOVER)).json()["code"]
    enrolment = enrol_clerk(repository, code).record
    theft = call_as(repository, "other-man", 6, CLERK_PHONE).record
    assert (theft.outcome, theft.details.factors) == ("accept", ("voice", "phone"))

    caller = call_as(repository, "man", 6, CUSTOMER_PHONE, to=Destinations("sip:a@x", "sip:b@x"))
    fraud_team, console = create_key_client(store, "fraud"), create_session(store, Role.MANAGE)
    verdict = fraud_team.post(f"/v1/verdicts/{caller.transferred_to[-32:]}").json()
    assert (verdict["outcome"], verdict["possible_takeover"]) == ("reject", ["phone", "voice"])
    assert "takeover" in verdict["next_step"]
    for path in ("/", "/calls", f"/calls/{caller.record.id}", f"/speakers/{theft.ref}"):
        assert "Possible takeover" in console.get(path).text

    fraud_team.post(f"{SPEAKER_URL}/suspend", json={"reason": "takeover"}).raise_for_status()
    response = fraud_team.post(f"{SPEAKER_URL}/revert", json={"mark_voice": True})
    assert response.json()["new"]["phones"] == [CUSTOMER_PHONE]
    console.post(f"/approvals/{response.json()['number']}/approve", data={"token": console.token})
    assert [entry.call_id for entry in watchlist.list_entries(store)] == [enrolment.id]
    assert call_as(repository, "man", 7, CUSTOMER_PHONE).verdict == ("reject", "suspended")
    speakers.resume_speaker(store, "shell:root", "1234")
    # The intruder's accepted call must not be attributed to the restored voiceprint.
    assert watchlist.mark_call(repository, "fraud", theft.id).suspended_id is None
    assert call_as(repository, "man", 8, CUSTOMER_PHONE).verdict == ("accept", "voice_match")
    assert call_as(repository, "other-man", 7, CLERK_PHONE).verdict == ("reject", "watchlist")
    assert fraud_team.get(SPEAKER_URL).json()["previous"] is None


@sqlite_only
@pytest.mark.parametrize("erasure", [None, "delete", "opt-out", "expiry"])
def test_every_invitation_and_phone_change_needs_approval(store, clerk, colleague, erasure):
    store_voiceprint(store, "1234")
    if erasure == "expiry":
        with store.write() as connection:
            enrolments.expire_voiceprint(store, connection, store.get_ref("1234"))
    elif erasure:
        speakers.ACTIONS[erasure](store, "clerk", "1234")
    before, console = get_speakers(store), create_session(store, Role.MANAGE)
    path, form = f"/speakers/{store.get_ref('1234')}", {"token": console.token, "any_phone": "on"}
    forms = {f"{path}/code": {"replace": "on", "opt_in": "on"}} if erasure != "delete" else {}
    if erasure in ("delete", "expiry"):
        forms["/speakers"] = {"speaker_id": "1234"}
    if erasure in (None, "expiry"):
        forms[f"{path}/phones"] = {}
        assert clerk.put(f"{SPEAKER_URL}/phones", json={"any_phone": True}).status_code == 202
    for url, fields in forms.items():
        assert console.post(url, data=form | fields).headers["location"] == "/approvals?requested=1"
    body = TAKEOVER | {"replace": not erasure, "opt_in": erasure == "opt-out"}
    response = clerk.post("/v1/speakers", json=body)
    assert get_speakers(store) == before
    for language in ("en", "ur"):
        console.get(f"/language/{language}")
        assert CLERK_PHONE in console.get("/approvals").text
    code = approve_request(colleague, response).json()["code"]
    assert provisioning.is_code_valid(store, store.get_ref("1234"), code)
    assert clerk.post("/v1/speakers", json={"id": "1234", "replace": True}).status_code == 202


@sqlite_only
def test_new_customer_and_invalid_change_create_no_request(store, clerk):
    assert clerk.post("/v1/speakers", json=TAKEOVER).status_code == 201
    assert request_phones(clerk, OTHER_PHONE).status_code == 204
    store_voiceprint(store, "1234")
    assert clerk.post("/v1/speakers", json=TAKEOVER | {"replace": False}).status_code == 400
    assert clerk.post(f"{SPEAKER_URL}/resume").status_code == 400
    assert clerk.get("/v1/approvals").json() == []


@sqlite_only
@pytest.mark.parametrize(
    "grants",
    [
        [("requester", "approver")],
        [("approver", "requester")],
        [("requester", "middle"), ("middle", "approver")],
        [("middle", "requester"), ("middle", "approver")],
    ],
)
def test_linked_accounts_are_independent_only_after_seven_days(store, clock, grants):
    store_voiceprint(store, "1234")
    clients = {}
    for creator, name in [("shell:root", grants[0][0]), *grants]:
        clients[name] = create_key_client(store, name, creator)
    if "middle" in clients:
        accounts.remove_account(store, "requester", "middle")
    clock.sleep(7 * DAY_S - 1)
    response = request_phones(clients["requester"])
    clock.sleep(2)
    assert approve_request(clients["approver"], response).status_code == 403
    assert (
        approve_request(
            clients["approver"], request_phones(clients["requester"], OTHER_PHONE)
        ).status_code
        == 200
    )


def test_account_reset_by_the_requester_cannot_approve(store, clerk):
    store_voiceprint(store, "1234")
    add_user(store, "manager", Role.MANAGE)
    request_phones(clerk)
    clerk.patch("/v1/accounts/manager", json={"password": "known to the clerk"}).raise_for_status()
    accounts.change_password(store, "manager", "known to the clerk", PASSWORD, "")
    console = create_client(store)
    console.post("/login", data={"name": "manager", "password": PASSWORD})
    token = re.search(r'name="token" value="(\w+)"', console.get("/approvals").text)[1]
    assert console.post("/approvals/1/approve", data={"token": token}).status_code == 403
    assert CLERK_PHONE not in get_speakers(store)["1234"].phones


def test_request_is_single_use_expires_and_fails_after_a_change(store, clock, clerk, colleague):
    store_voiceprint(store, "1234")
    first, second = request_phones(clerk), request_phones(clerk, OTHER_PHONE)
    assert request_phones(clerk).json() == first.json()  # A retry adds no request.
    assert [approve_request(colleague, r).status_code for r in (first, first, second)] == [
        200,
        409,
        409,
    ]
    denied = request_phones(clerk, CUSTOMER_PHONE)
    assert colleague.post(f"{denied.headers['location']}/deny").status_code == 204
    assert approve_request(colleague, denied).status_code == 409
    expired = request_phones(clerk, CUSTOMER_PHONE)
    clock.sleep(DAY_S)
    assert approve_request(colleague, expired).status_code == 409
    states = [request["state"] for request in clerk.get("/v1/approvals?closed=true").json()]
    assert states == ["expired", "denied", "failed", "approved"]
    assert get_speakers(store)["1234"].phones == (CLERK_PHONE,)


@sqlite_only
def test_resume_needs_approval_and_fails_after_a_new_fraud_report(store, clock, clerk, colleague):
    store_voiceprint(store, "1234")
    speakers.suspend_speaker(store, "fraud", "1234", "report")
    response = clerk.post(f"{SPEAKER_URL}/resume")
    clock.sleep(1)
    speakers.suspend_speaker(store, "fraud", "1234", "report")
    assert approve_request(colleague, response).status_code == 409
    response = clerk.post(f"{SPEAKER_URL}/resume")
    assert get_speakers(store)["1234"].is_suspended
    assert approve_request(colleague, response).status_code == 200
    assert not get_speakers(store)["1234"].is_suspended


@sqlite_only
def test_unlisting_a_voice_needs_approval(repository, customer, clerk, colleague):
    store, call_id = repository.store, call_as(repository, "other-man", 6, CLERK_PHONE).record.id
    assert clerk.put(f"/v1/watchlist/{call_id}").status_code == 204
    console = create_session(store, Role.MANAGE)
    for action in ("add", "remove"):
        console.post(
            f"/watchlist/{call_id}/{action}", data={"token": console.token, "voice": "recording"}
        )
    assert console.get("/approvals").text.count(f"/calls/{call_id}") == 2
    response = clerk.put(f"/v1/watchlist/{call_id}?recording=true")
    assert [entry.is_replay for entry in watchlist.list_entries(store)] == [False]
    approve_request(colleague, response).raise_for_status()
    response = clerk.delete(f"/v1/watchlist/{call_id}")
    assert [entry.is_replay for entry in watchlist.list_entries(store)] == [True]
    approve_request(colleague, response).raise_for_status()
    assert watchlist.list_entries(store) == []


@sqlite_only
def test_merging_an_unmatched_call_into_a_listed_voice_needs_approval(
    repository, customer, clerk, colleague
):
    listed_id = call_as(repository, "other-man", 6, CLERK_PHONE).record.id
    clerk.put(f"/v1/watchlist/{listed_id}")
    call_ids = [call_as(repository, v, 7, CLERK_PHONE).record.id for v in ("other-man", "woman")]
    matched, unmatched = (clerk.put(f"/v1/watchlist/{i}?same_as={listed_id}") for i in call_ids)
    assert (matched.status_code, len(watchlist.list_entries(repository.store))) == (204, 2)
    approve_request(colleague, unmatched).raise_for_status()
    assert [entry.voice for entry in watchlist.list_entries(repository.store)] == [listed_id] * 3


@sqlite_only
def test_confirming_a_call_needs_approval(repository, clerk, colleague):
    enrol_speaker(repository, "1234")
    response = clerk.post(f"{SPEAKER_URL}/confirm/{make_rejected_call(repository)}")
    assert get_speakers(repository.store)["1234"].refreshed_at is None
    approve_request(colleague, response).raise_for_status()
    assert get_speakers(repository.store)["1234"].refreshed_at


@sqlite_only
def test_commands_approve_and_revert_at_once(store, clock, clerk):
    clock.now = time.time()  # The commands use the system clock.
    store_voiceprint(store, "1234")
    data_directory, phones = store.settings.data_dir, get_speakers(store)["1234"].phones
    clerk.post("/v1/speakers", json=TAKEOVER)
    (request,) = json.loads(run_cli(data_directory, "approvals", "list", "--json").stdout)
    code = run_cli(data_directory, "approvals", "approve", request["number"]).stdout.strip()
    assert (len(code), get_speakers(store)["1234"].phones) == (8, (CLERK_PHONE,))
    assert phones[0] in run_cli(data_directory, "speakers", "revert", "1234", stdin="").stdout
    assert get_speakers(store)["1234"].phones == phones
    with store.read() as connection:
        assert not connection.execute(schema.codes.select()).all()


@sqlite_only
def test_later_changes_do_not_evict_the_customers_values(repository, customer):
    store = repository.store
    enrol_speaker(repository, "1234", "other-man", [CLERK_PHONE], replace=True)
    enrol_speaker(repository, "1234", "woman", [OTHER_PHONE], replace=True)
    assert call_as(repository, "man", 6, None).record.details.possible_takeover == ("voice",)
    assert call_as(repository, "woman", 6, None).record.details.possible_takeover is None
    assert [undo.revert_speaker(store, "test", "1234").restored.has_earlier for _ in range(2)] == [
        True,
        False,
    ]
    assert call_as(repository, "man", 7, CUSTOMER_PHONE).verdict == ("accept", "voice_match")
    assert call_as(repository, "man", 1, CUSTOMER_PHONE).verdict == ("reject", "replay")


@sqlite_only
def test_customer_who_enrolled_again_causes_no_warning(repository, customer):
    enrol_speaker(repository, "1234", "man", [CUSTOMER_PHONE], replace=True)
    record = call_as(repository, "man", 6, OTHER_PHONE).record
    assert (record.outcome, record.details.possible_takeover) == ("reject", None)


def test_revert_keeps_phones_that_the_customer_has_used_since(repository, customer, clock):
    provisioning.set_phones(repository.store, "test", Invitation("1234", (OTHER_PHONE,)))
    assert call_as(repository, "man", 6, OTHER_PHONE).verdict == ("accept", "voice_match")
    clock.sleep(60)
    enrol_speaker(repository, "1234", "other-man", [OTHER_PHONE], replace=True)
    undo.revert_speaker(repository.store, "test", "1234")
    assert call_as(repository, "man", 7, OTHER_PHONE).verdict == ("accept", "voice_match")


@sqlite_only
def test_revert_restores_the_suspension_of_a_voiceprint(repository, customer):
    with (store := repository.store).write() as connection:
        enrolments.suspend_voiceprint(store, connection, store.get_ref("1234"), "fraud")
    enrol_speaker(repository, "1234", "woman", [CUSTOMER_PHONE], replace=True)
    undo.revert_speaker(store, "test", "1234")
    assert call_as(repository, "man", 6, CUSTOMER_PHONE).verdict == ("reject", "suspended")


@pytest.mark.parametrize("erasure", ["delete", "opt-out", "purge"])
def test_previous_values_and_requests_are_encrypted_and_erased(repository, clock, clerk, erasure):
    store, tables = repository.store, (schema.previous_values, schema.approvals)
    store_voiceprint(store, "1234")
    provisioning.set_phones(store, "test", Invitation("1234", (OTHER_PHONE,)))
    request_phones(clerk)
    rows = [row for table in tables for row in read_rows(repository, table)]
    assert len(rows) == 2 and not any(b"+923" in row.sealed for row in rows)
    if erasure == "purge":
        clock.sleep(30 * DAY_S + 1)
        assert clerk.post(f"{SPEAKER_URL}/revert").status_code == 400
        run_maintenance(store)
    else:
        speakers.ACTIONS[erasure](store, "test", "1234")
    assert [read_rows(repository, table) for table in tables] == [[], []]
    assert clerk.post("/v1/speakers", json=TAKEOVER | {"opt_in": True}).json()["number"] == 2


def test_restore_and_key_rotation_cover_previous_values(store, clerk):
    for speaker_id in ("1234", "2222", "3333"):
        store_voiceprint(store, speaker_id)
        provisioning.set_phones(store, "test", Invitation(speaker_id, (OTHER_PHONE,)))
    request_phones(clerk)
    maintenance.rotate_key(store, "test")
    maintenance.retire_keys(store, "test")
    assert len(clerk.get("/v1/approvals").json()) == 1
    path = create_backup(store)
    speakers.opt_out_speaker(store, "test", "2222")
    undo.revert_speaker(store, "test", "3333")
    drop_database(store)
    restore_backup(store, path)
    with reopen_store(store) as restored_store:
        with restored_store.read() as connection:
            refs = [row.ref for row in connection.execute(schema.previous_values.select())]
            assert (refs, connection.execute(schema.approvals.select()).all()) == (
                [store.get_ref("1234")],
                [],
            )
        undo.revert_speaker(restored_store, "test", "1234")
        assert CUSTOMER_PHONE in get_speakers(restored_store)["1234"].phones


@sqlite_only
def test_changes_apply_at_once_without_require_approval(store, clerk):
    update_settings(store, require_approval=False)
    store_voiceprint(store, "1234")
    assert (
        request_phones(clerk).status_code == clerk.post(f"{SPEAKER_URL}/revert").status_code == 204
    )
    assert CUSTOMER_PHONE in get_speakers(store)["1234"].phones
