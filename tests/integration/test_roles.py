"""The role `desk`, and the permission to listen to audio."""

import pytest

from agent.errors import InputError
from agent.policy.roles import Role
from agent.service import accounts
from tests.integration.test_api import create_client, create_session
from tests.integration.test_restore import (
    create_backup,
    drop_database,
    reopen_store,
    restore_backup,
)
from tests.scripted import run_call
from tests.support import enrol_speaker, load_audio, read_audit, run_cli


def test_desk_agent_sees_only_recent_calls(repository, clock):
    old_id = run_call(repository, ["1234#"]).record.id
    clock.sleep(30 * 60 + 1)
    recent_id = run_call(repository, ["1234#"]).record.id
    client, console = (
        create(repository.store, Role.DESK) for create in (create_client, create_session)
    )
    for query in ("", "?since=9d", "?speaker=1234"):
        assert [call["id"] for call in client.get(f"/v1/calls{query}").json()] == [recent_id]
    for path in ("/", "/calls?since=9d", "/calls?newer_than=1", "/calls?older_than=9999999999"):
        html = console.get(path).text
        assert (recent_id in html, old_id in html) == (True, False), path
    for call_id, status in ((recent_id, 200), (old_id, 404)):
        assert client.get(f"/v1/calls/{call_id}").status_code == status
        assert console.get(f"/calls/{call_id}").status_code == status


@pytest.mark.parametrize("database_url", [None])
@pytest.mark.parametrize(("role", "can_listen"), [(Role.WATCH, True), (Role.MANAGE, False)])
def test_permission_to_listen_overrides_the_role(repository, role, can_listen):
    store = repository.store
    enrol_speaker(repository, "1234")
    call = run_call(repository, ["1234#"], load_audio("man", 6)).record
    client, console = create_client(store, role), create_session(store, role)
    admin_client, admin_console = (
        create_client(store, Role.ADMIN),
        create_session(store, Role.ADMIN),
    )

    def assert_access(is_allowed):
        responses = [
            client.get(f"/v1/calls/{call.id}/audio.wav"),
            client.get("/v1/speakers/1234/audio.wav"),
            console.get(f"/calls/{call.id}/audio.wav"),
            console.get(f"/speakers/{call.ref}/audio.wav"),
        ]
        assert {response.status_code for response in responses} == {200 if is_allowed else 403}
        assert ("<audio" in console.get(f"/calls/{call.id}").text) == is_allowed

    assert_access(not can_listen)
    admin_client.patch(f"/v1/accounts/{role}-key", json={"can_listen": can_listen})
    admin_client.patch(f"/v1/accounts/{role}-key", json={"unlock": True})  # It must not reset it.
    form = {
        "token": admin_console.token,
        "name": role,
        "listening": "allow" if can_listen else "deny",
    }
    html = admin_console.post("/staff/listening", data=form, follow_redirects=True).text
    assert f'value="{form["listening"]}" selected' in html
    assert_access(can_listen)
    assert [entry.action for entry in read_audit(store)].count("set_listening") == 2


@pytest.mark.parametrize("database_url", [None])
def test_listening_cannot_be_granted_to_oneself_or_to_a_desk_agent(store):
    run_cli(store.settings.data_dir, "staff", "add-key", "boss", "--role", "admin", "--no-listen")
    with pytest.raises(InputError, match="your own"):
        accounts.set_listening(store, "boss", "boss", True)
    with pytest.raises(InputError, match="role watch"):
        accounts.add_api_key(store, "boss", "agent", Role.DESK, can_listen=True)
    assert [account.has_audio_access for account in accounts.list_accounts(store)] == [False]


def test_restore_applies_a_changed_permission_to_listen(store):
    for name, can_listen in (("a", None), ("b", True), ("c", False)):
        accounts.add_api_key(store, "test", name, Role.MANAGE, can_listen)
    path = create_backup(store)
    accounts.set_listening(store, "test", "a", False)
    accounts.set_listening(store, "test", "b", None)
    accounts.set_role(store, "test", "c", Role.ADMIN)
    drop_database(store)
    restore_backup(store, path)
    with reopen_store(store) as restored_store:
        assert [a.can_listen for a in accounts.list_accounts(restored_store)] == [
            False,
            None,
            False,
        ]
