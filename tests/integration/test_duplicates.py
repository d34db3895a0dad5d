"""One voice on several IDs is listed for review, and blocks nobody."""

import numpy as np

from agent.policy.roles import Role
from agent.recognition.duplicates import find_shortlists
from agent.service import duplicates, speakers
from agent.service.enrolment import enrol_recordings
from agent.service.model_repository import ModelRepository
from agent.service.provisioning import Invitation
from agent.settings import Settings
from agent.store import schema
from agent.store.store import Store
from tests.integration.test_api import create_client, create_session
from tests.scripted import run_call
from tests.support import enrol_speaker, load_audio, run_cli


def enrol_duplicate(repository):
    """Enrol 1001 and 1004 from different utterances of one voice, in separate screenings."""
    for speaker_id, voice in (("1001", "man"), ("1002", "woman"), ("1003", "other-man")):
        enrol_speaker(repository, speaker_id, voice)
    duplicates.screen_enrolments(repository)
    assert duplicates.list_pairs(repository.store, "test") == []
    invitation = Invitation("1004", any_phone=True)
    enrol_recordings(repository, "test", invitation, load_audio("man", 6, 8))


def test_duplicate_is_listed_reviewed_and_erased(repository):
    store = repository.store
    enrol_duplicate(repository)
    duplicates.screen_enrolments(repository)
    assert run_call(repository, ["1004#"], load_audio("man", 9)).verdict[0] == "accept"

    assert create_client(store, Role.WATCH).get("/v1/duplicates").status_code == 403
    client, session = create_client(store, Role.MANAGE), create_session(store, Role.ADMIN)
    (pair,) = client.get("/v1/duplicates").json()
    assert ({pair["id"], pair["other_id"]}, pair["reviewed_by"]) == ({"1001", "1004"}, None)
    assert f"/speakers/{store.get_ref('1004')}" in session.get("/duplicates").text
    assert client.post("/v1/duplicates/1001/1002/review").status_code == 404
    assert client.post("/v1/duplicates/1004/1001/review").status_code == 204
    assert "manage-key" in session.get("/duplicates").text
    path = f"/duplicates/{store.get_ref('1001')}/{store.get_ref('1004')}/review"
    assert session.post(path, data={"token": session.token}).status_code == 303
    assert client.get("/v1/duplicates").json()[0]["reviewed_by"] == "admin"

    speakers.opt_out_speaker(store, "test", "1001")
    with store.read() as connection:
        assert not connection.execute(schema.duplicates.select()).all()
        assert len(connection.execute(schema.sketches.select()).all()) == 3


def test_list_command_screens_new_enrolments(tmp_path):
    enrol_duplicate(ModelRepository(Store(Settings(data_dir=tmp_path))))
    assert "1004" in run_cli(tmp_path, "duplicates", "list").stdout
    assert run_cli(tmp_path, "duplicates", "review", "1001", "1004").returncode == 0


def test_shortlist_finds_the_nearest_sketch_in_any_page():
    rng = np.random.default_rng(0)
    sketches = {str(n): rng.standard_normal(32).astype(np.float32) for n in range(300)}
    queries = {f"copy of {name}": sketches[name] + 0.1 for name in ("3", "150", "299")}
    pages = [dict([*sketches.items()][start : start + 100]) for start in (0, 100, 200)]
    shortlists = find_shortlists(queries, [*pages, queries])
    assert [shortlist[0] for shortlist in shortlists.values()] == ["3", "150", "299"]
