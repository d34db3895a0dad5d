"""Runs the shell examples of docs/api.md against a console.

To cover another section, add its heading to SETTINGS_BY_HEADING. Its `sh` blocks run in order in
one shell, and must print exactly its `text` blocks.
"""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from testbed.identity_provider import run_identity_provider
from testbed.server_process import PEHCHAN_COMMAND, build_environment
from tests.support import find_program, make_console

ROOT = Path(__file__).parents[2]
SETTINGS_BY_HEADING = {"Enrolling and verifying with audio": {}, "Accounts, keys and IDs": {}}


def read_blocks(heading, language):
    section = (ROOT / "docs/api.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return "".join(re.findall(rf"(?ms)^```{language}\n(.*?)^```$", section))


@pytest.mark.parametrize("heading", SETTINGS_BY_HEADING)
def test_examples_print_the_documented_output(tmp_path, heading):
    for program in ("curl", "jq"):
        find_program(program)
    script, expected_output = read_blocks(heading, "sh"), read_blocks(heading, "text")
    assert script and expected_output
    with (
        run_identity_provider() as provider,
        make_console(tmp_path, **provider.settings, **SETTINGS_BY_HEADING[heading]) as console,
    ):
        script = script.replace("127.0.0.1:8080", console.settings["console_listen"])
        script = f'pehchan() {{ {shlex.join(PEHCHAN_COMMAND)} "$@"; }}\n{script}'
        result = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", script],
            cwd=ROOT,
            env=build_environment(**console.settings) | {"no_proxy": "127.0.0.1"},
            capture_output=True,
            text=True,
            timeout=120,
        )
    assert (result.returncode, result.stdout) == (0, expected_output), result.stderr
