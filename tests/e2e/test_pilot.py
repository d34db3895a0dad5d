"""A pilot, from invitation to report, with the commands in docs/pilot.md."""

import csv
import io
import json
import time
from functools import partial

import pytest

from agent.dialogue.config import Destinations
from agent.policy.pilot import list_unmet_criteria
from agent.service import pilot, speakers, verdicts
from agent.service.model_repository import ModelRepository
from agent.settings import Settings
from agent.store import schema
from agent.store.store import DAY_S, Store
from testbed.server_process import ServerProcess
from tests.scripted import run_call
from tests.support import (
    FakeClock,
    enrol_speaker,
    load_audio,
    read_rows,
    run_cli,
    run_maintenance,
    write_audio,
)

VOICES = {"1001": "vowels/v03", "1002": "vowels/v05", "1003": "vowels/v10", "1004": "vowels/v13"}


@pytest.fixture
def repository(store):
    pilot_store = Store(store.settings.model_copy(update={"pilot": True}), store.clock)
    yield ModelRepository(pilot_store)
    pilot_store.close()


def test_pilot_never_accepts_or_locks_and_stores_audio_only_with_consent(repository, clock):
    enrol_speaker(repository, "1234")
    enrol_speaker(repository, "5678", "other-man")
    targets = Destinations(accept="sip:yes@x", unsure="sip:usual@x")
    impostors = [
        run_call(repository, ["1234#", "1"], load_audio("other-man", 6), to=targets)
        for _ in range(6)
    ]
    target = run_call(repository, ["1234#", "1"], load_audio("man", 6), to=targets)
    assert target.prompts == impostors[0].prompts and target.prompts[-1] == "thanks"
    assert target.verdict == impostors[0].verdict == ("unsure", "pilot")
    assert [c.record.details.pilot_reason for c in (target, impostors[-1])] == [
        "voice_match",
        "voice_mismatch",
    ]
    assert target.transferred_to.startswith("sip:usual")
    assert (
        verdicts.redeem_verdict(repository.store, "test", target.transferred_to[-32:])[0].outcome
        == "unsure"
    )
    assert speakers.get_profile(repository.store, "test", "1234").lockout.attempts_left == 5
    assert run_call(repository, ["1234#", "2"], load_audio("man", 8)).verdict == (
        "unsure",
        "no_consent",
    )

    clock.sleep(60 * DAY_S)
    run_maintenance(repository.store)
    assert len(read_rows(repository, schema.suspects)) == 7
    pilot.label_call(repository.store, "test", impostors[0].record.id, "5678")
    speakers.delete_speaker(repository.store, "test", "5678")
    assert len(read_rows(repository, schema.suspects)) == 6
    speakers.delete_speaker(repository.store, "test", "1234")
    assert (
        read_rows(repository, schema.suspects) == read_rows(repository, schema.pilot_labels) == []
    )


def test_pilot_report_matches_evaluate(tmp_path):
    run_command, clock = partial(run_cli, tmp_path / "data", pilot=True), FakeClock(time.time())
    phones = {i: f"+92300123{i}" for i in VOICES}
    (tmp_path / "in.csv").write_text(
        "id,phone\n" + "".join(f"{i},{n}\n" for i, n in phones.items())
    )
    invited = csv.DictReader(
        io.StringIO(run_command("speakers", "import", tmp_path / "in.csv", "--days", 14).stdout)
    )
    repository, label_rows = (
        ModelRepository(Store(Settings(data_dir=tmp_path / "data", pilot=True), clock)),
        ["call,caller"],
    )
    for row in invited:
        keys = ["*", f"{row['id']}#", f"{row['code']}#", "1"]
        assert (
            run_call(
                repository, keys, load_audio(VOICES[row["id"]], 1, 5), number=row["phone"]
            ).verdict[0]
            == "enrolled"
        )
    for index, is_own_phone in ((6, True), (8, False)):
        for i, voice in VOICES.items():
            keys, number = (
                (["", "1"], phones[i]) if is_own_phone else ([f"{i}#", "1"], "+923119876543")
            )
            label_rows.append(
                run_call(repository, keys, load_audio(voice, index), number=number).record.id
                + f",{i}"
            )
        clock.sleep(8 * DAY_S)
    impostor_call = run_call(repository, ["1001#", "1"], load_audio("vowels/v20")).record.id
    (tmp_path / "crm.csv").write_text("\n".join(label_rows))
    assert run_command("pilot", "import", tmp_path / "crm.csv").returncode == 0
    assert run_command("pilot", "unlabelled").stdout == f"call,caller\n{impostor_call},\n"
    assert run_command("pilot", "label", impostor_call, "other").returncode == 0

    (labels := tmp_path / "labels.csv").write_text(
        "ID,Region\n1001,Sindh\n1002,sindh\n1003,KP\n1004,KP\n"
    )
    report = json.loads(run_command("pilot", "report", "--labels", labels, "--json").stdout)
    assert (report["speakers"], report["calls"], report["ready"]) == (4, 9, False)
    expected_counts = {"same day": 4, "7 to 29 days": 4, "same phone": 4, "other phone": 4}
    assert {name: g["calls"] for name, g in report["groups"].items()} == expected_counts | {
        "region sindh": 4,
        "region kp": 4,
    }
    assert "4 speakers have labelled calls" in run_command("pilot", "report").stdout
    assert run_command("pilot", "export", tmp_path / "takes").returncode == 0
    evaluated = json.loads(
        run_command("evaluate", tmp_path / "takes", "--labels", labels, "--json").stdout
    )
    assert all(report["groups"][name] == group for name, group in evaluated.pop("groups").items())
    del evaluated["cpu_ms_per_call"]
    assert evaluated.items() <= report.items()
    assert "9 calls" in run_command("pilot", "erase").stdout


def test_scripted_caller_completes_a_pilot_call(tmp_path):
    with ServerProcess(tmp_path / "data", pilot=True) as server:
        enrol_speaker(server.repository, "1234")
        voice = write_audio(tmp_path / "voice", load_audio("man", 6))
        result = run_cli(server.directory, "call", server.uri, "--id", "1234", "--voice", voice)
        assert (result.returncode, result.stdout) == (0, "thanks\n")
        assert server.wait_for_event("decision")["outcome"] == "unsure"


def test_go_live_criteria():
    assert list_unmet_criteria(100, 50, 0.2, 10, 0.001) == []
    for failing_values in (
        (99, 50, 0.2, 10),
        (100, 49, 0.2, 10),
        (100, 50, 0.21, 10),
        (100, 50, 0.2, 10.1),
    ):
        assert len(list_unmet_criteria(*failing_values, 0.001)) == 1
