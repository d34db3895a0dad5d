"""A snapshot of the names that users' programs and stored data depend on.

After a deliberate change, run with UPDATE_SNAPSHOT=1 and give the upgrade step in the changelog.
"""

import json
import os
import re
from dataclasses import fields
from pathlib import Path

import pytest
import typer
from sqlalchemy.schema import CreateIndex, CreateTable

import agent
from agent import records
from agent.audio.utterance import SignalQuality
from agent.cli.app import app
from agent.ipc.shared_state import HealthStatus
from agent.runtime.monitoring import Monitor
from agent.settings import Settings
from agent.store import schema
from agent.store.store import Store
from agent.web.app import create_app
from testbed.server_process import ServerProcess, find_free_port
from tests.support import probe_monitor, run_cli

SNAPSHOT_PATH = Path(agent.__file__).parents[1] / "tests/data/public_interface.json"
LOG_CALL_PATTERN = re.compile(r'(?:log\.(?:debug|info|warning|error)|log_event)\(\s*"(\w+)"')


def describe_command(command):
    if hasattr(command, "commands"):
        return {name: describe_command(child) for name, child in command.commands.items()}
    return [
        " ".join([*option.opts, *option.secondary_opts, f"default={option.default}"])
        if option.param_type_name == "option"
        else f"argument required={option.required}"
        for option in command.params
    ]


def strip_descriptions(value):
    if not isinstance(value, dict):
        return [*map(strip_descriptions, value)] if isinstance(value, list) else value
    return {key: strip_descriptions(v) for key, v in value.items() if key != "description"}


@pytest.fixture(scope="module")
def interface(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("interface")
    server = ServerProcess(data_directory, monitor=f"127.0.0.1:{find_free_port()}")
    Monitor(server.store, lambda: 4, HealthStatus())
    openapi = create_app(Store(Settings(data_dir=data_directory))).openapi()
    source = "".join(path.read_text() for path in Path(agent.__file__).parent.rglob("*.py"))
    tables = schema.metadata.sorted_tables
    statements = [*map(CreateTable, tables), *(CreateIndex(i) for t in tables for i in t.indexes)]
    current = {
        "commands": describe_command(typer.main.get_command(app)),
        "settings": {name: str(field.default) for name, field in Settings.model_fields.items()},
        "log_events": sorted({*LOG_CALL_PATTERN.findall(source)}),
        "record_fields": [
            [field.name for field in fields(record)]
            for record in (
                records.CallRecord,
                records.CallDetails,
                records.TimelineEvent,
                SignalQuality,
            )
        ],
        "metrics": re.findall(r"# TYPE (.*)", probe_monitor(server, "/metrics")[1]),
        "openapi": strip_descriptions(openapi | {"info": None}),
        "csv_columns": run_cli(data_directory, "calls", "--csv").stdout.strip("\ufeff\r\n"),
        "doctor_checks": re.findall(r"(?m)^\w+ +(\w+)", run_cli(data_directory, "doctor").stdout),
        "schema": sorted(" ".join(str(statement).split()) for statement in statements),
    }
    if os.environ.get("UPDATE_SNAPSHOT"):
        SNAPSHOT_PATH.write_text(json.dumps(current, indent=1) + "\n")
    return current


@pytest.mark.parametrize("section", json.loads(SNAPSHOT_PATH.read_text()))
def test_public_interface_matches_the_snapshot(interface, section):
    assert interface[section] == json.loads(SNAPSHOT_PATH.read_text())[section]
