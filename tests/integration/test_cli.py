"""Tests of the command-line interface, run as a subprocess."""

import csv
import json
import re
import subprocess
import sys

import pytest

from benchmarks import metrics
from testbed.server_process import build_environment, find_free_port
from tests.support import find_corpus, find_program, load_audio, run_cli, write_audio

VOICES = ("man", "woman", "other-man")


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    root = tmp_path_factory.mktemp("trials")
    for voice in VOICES:
        write_audio(root / voice / "enrol", load_audio(voice, 1, 5))
        if voice != "woman":
            write_audio(root / voice / "call01", load_audio(voice, 6, 7))
            write_audio(root / voice / "call02", load_audio(voice, 8, 9))
    return root


@pytest.fixture
def cli(tmp_path):
    return lambda *arguments, **kwargs: run_cli(tmp_path / "data", *arguments, **kwargs)


def test_enrol_verify_identify_calibrate_and_backup_commands(cli, trials, tmp_path):
    assert cli("enrol", "0012", trials / "man/enrol", "--any-phone").returncode == 0
    assert cli("enrol", "0013", trials / "woman/enrol", "--phone", "03001234567").returncode == 0
    assert "--replace" in cli("enrol", "0012", trials / "woman/enrol", "--any-phone").stderr
    expected_verdicts = {
        ("0012", "man/call01"): (0, "voice_match"),
        ("0012", "man/enrol"): (1, "replay"),
        ("0012", "other-man/call01"): (1, "voice_mismatch"),
        ("9999", "man/call01"): (1, "unknown_id"),
    }
    for (speaker_id, directory), expected in expected_verdicts.items():
        result = cli("verify", speaker_id, trials / directory, "--json")
        assert (result.returncode, json.loads(result.stdout)["reason"]) == expected
    assert cli("verify", "0012", trials / "man/call01").returncode == 0  # no model adaptation
    assert json.loads(cli("speakers", "show", "0012", "--json").stdout)["attempts_left"] == 5
    assert "+923001234567" in cli("speakers", "list").stdout

    assert cli("identify", trials / "man/call02").stdout.startswith("0012\n")
    assert cli("identify", trials / "other-man/call01").stdout.startswith("nobody\n")
    assert json.loads(
        cli("identify", trials / "other-man/call01", "--closed-set", "--json").stdout
    )["speaker"]

    assert json.loads(cli("calibrate", "--set", "--json").stdout)["accepted"] == 0
    cli("calibrate", "--reset")

    for command in (
        ["backup", tmp_path / "b"],
        ["key", "rotate"],
        ["restore", tmp_path / "b"],
        ["key", "retire"],
    ):
        assert cli(*command).returncode == 0
    assert cli("verify", "0012", trials / "man/call01").returncode == 0


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["speakers", "invite", "1234"], "--any-phone"),
        (["speakers", "invite", "12", "--any-phone"], "4 to 20 digits"),
        (["speakers", "invite", "1234", "--phone", "alice"], "not a phone number"),
        (["speakers", "unlock", "1234"], "no speaker 1234"),
        (["speakers", "import", "nowhere.csv"], "nowhere.csv"),
        (["verify", "1234", "nowhere"], "nowhere is not a directory"),
        (["serve", "--listen", "5060"], "127.0.0.1:5060"),
        (["serve", "--engine", "magic"], "'neural' or 'paper'"),
        (["verfy"], "verfy"),
        (["verify"], "Missing argument"),
    ],
)
def test_input_error_prints_one_line_and_exits_2(cli, arguments, expected_error):
    result = cli(*arguments)
    assert (result.returncode, result.stderr.count("\n"), result.stdout) == (2, 1, "")
    assert expected_error in result.stderr


@pytest.mark.parametrize(
    ("setup_code", "expected_error"),
    [
        ("sys.platform = 'darwin'", "only Linux is supported, and this is darwin"),
        (
            "import agent.runtime.installation as i; i.RUNTIME_DIRECTORY /= 'absent'",
            "run `pehchan setup`",
        ),
    ],
    ids=["another system", "before setup"],
)
def test_unsupported_platform_prints_one_line(tmp_path, setup_code, expected_error):
    imports = "import sys, agent.cli.app, agent.audio.prompts, agent.settings"
    script = f"{imports}, agent.logs, structlog; {setup_code}; agent.cli.main()"
    command = [sys.executable, "-c", script, "serve"]
    env = build_environment(data_dir=tmp_path / "data", listen=f"127.0.0.1:{find_free_port()}")
    result = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60
    )
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert expected_error in result.stderr


def test_evaluate_output_matches_benchmark_metrics(cli, trials, tmp_path):
    (tmp_path / "sex.csv").write_text("Speaker;Sex\nman;M\nother-man;male\nwoman;F\n")
    options = [
        "--scores",
        tmp_path / "s.csv",
        "--report",
        tmp_path / "r.html",
        "--labels",
        tmp_path / "sex.csv",
    ]
    report = json.loads(cli("evaluate", trials, *options, "--json").stdout)
    with (tmp_path / "s.csv").open() as file:
        assert len(list(csv.DictReader(file))) == 4 * 3
    expected_metrics = metrics.compute_metrics(tmp_path / "s.csv")
    assert {
        name: report[name] for name in ("eer", "impostor_trials", "owners_not_accepted")
    }.items() <= expected_metrics.items()
    assert (report["groups"]["men"]["impostor_trials"], report["cpu_ms_per_call"] > 0) == (4, True)
    # Zero errors in eight trials of three speakers must give wide confidence intervals.
    assert report["impostors_accepted_interval"][1] > 30 < report["owners_not_accepted_interval"][1]
    assert "<svg" in (tmp_path / "r.html").read_text()


def test_cross_channel_error_rates_are_within_bounds(cli, tmp_path):
    """A regression test on a small sample. benchmarks.accuracy measures the reported figures."""
    find_program("sox")
    command = [
        sys.executable,
        "-m",
        "benchmarks.make_trials",
        find_corpus("vowels"),
        tmp_path / "t",
    ]
    subprocess.run([*command, "--calls", "4", "--seed", "7"], check=True)
    report = json.loads(cli("evaluate", tmp_path / "t", "--json").stdout)
    assert (
        report["eer"] < 2.5,
        report["impostors_accepted"] < 0.3,
        report["owners_not_accepted"] < 12,
    ) == (True,) * 3


def test_import_prints_codes_and_invalid_rows(cli, tmp_path):
    (tmp_path / "in.csv").write_text("id,phone\n0012,any\n3.52E+12,any\n")
    result = cli("speakers", "import", tmp_path / "in.csv")
    assert result.returncode == 2
    assert re.fullmatch(r"id,code,phone,expires_at\n0012,\d{8},[+\d]*,\S+\+00:00\n", result.stdout)
    assert result.stderr.startswith("line 3: ID '3.52E+12'")


def test_doctor_reports_failed_checks(cli, tmp_path):
    listen = f"127.0.0.1:{find_free_port()}"
    assert cli("doctor", listen=listen).returncode == 0
    (tmp_path / "data/pehchan.key").chmod(0o644)
    redis_url = f"redis://127.0.0.1:{find_free_port()}"
    result = cli("doctor", listen=listen, redis_url=redis_url, prompts_dir=tmp_path)
    failed_checks = [
        line.split()[1] for line in result.stdout.splitlines() if line.startswith("FIX")
    ]
    assert (result.returncode, failed_checks) == (1, ["files", "redis", "prompts"])
