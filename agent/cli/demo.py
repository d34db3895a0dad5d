"""`pehchan demo`: starts a server in a temporary directory, and places three calls to it."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agent.audio.files import read_utterances
from agent.audio.prompts import BUILTIN_DIRECTORY, PromptSet
from agent.errors import InputError
from agent.ipc.processes import set_parent_death_signal
from agent.policy.decision import Outcome
from agent.runtime.server import find_free_addresses
from agent.sip_client.dialler import Dialler
from agent.sip_client.script import CallerScript, build_templates

SPEAKER_ID = "1234567"
_SCENARIOS = (
    ("The customer calls to enrol with that code (about a minute)", "man", 0, Outcome.ENROLLED),
    ("The customer calls again, and says the words afresh", "man", 5, Outcome.ACCEPT),
    ("Somebody else calls, and claims the same ID", "other-man", 0, Outcome.REJECT),
)


def _wait_for_event(events: Iterator[dict[str, Any]], *names: str) -> dict[str, Any]:
    for event in events:
        if event["event"] in names:
            return event
    raise InputError("the demo's server stopped early")


def _print_prompt(prompt: str) -> None:
    print(f" {prompt.removeprefix('word_')}", end="", flush=True)


def run_demo(sip_python: Path) -> bool:
    print("These voices are synthetic: they show how a call goes, and say nothing of accuracy.")
    print("The demo has its own data and settings, with synthetic_check off.\n", flush=True)
    command, parent_pid = [sys.executable, "-m", "agent"], os.getpid()
    with tempfile.TemporaryDirectory(prefix="pehchan-demo-") as directory:
        env = {k: v for k, v in os.environ.items() if not k.upper().startswith("PEHCHAN_")}
        env["PEHCHAN_SIP_PYTHON"] = str(sip_python)
        options: dict[str, Any] = {
            "env": env | {"PEHCHAN_DATA_DIR": directory, "PEHCHAN_SYNTHETIC_CHECK": "false"},
            "cwd": directory,
            "text": True,
        }
        with subprocess.Popen(
            [*command, "serve", "--listen", str(find_free_addresses(1)[0])],
            stdout=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=lambda: set_parent_death_signal(parent_pid, signal.SIGINT),
            **options,
        ) as server:
            try:
                events = map(json.loads, server.stdout or ())
                uri = _wait_for_event(events, "ready")["uri"]
                invite_command = [*command, "speakers", "invite", SPEAKER_ID, "--any-phone"]
                code = subprocess.check_output(
                    invite_command, stderr=subprocess.DEVNULL, **options
                ).strip()
                print(
                    f"The line answers at {uri}. Staff invite ID {SPEAKER_ID}, "
                    f"and get the code {code}."
                )
                return _place_calls(sip_python, uri, code, events)
            finally:
                server.send_signal(signal.SIGINT)


def _place_calls(sip_python: Path, uri: str, code: str, events: Iterator[dict[str, Any]]) -> bool:
    fingerprints = build_templates(PromptSet("aeiou"))
    with Dialler(sip_python, uri) as dialler:
        for description, voice, start_index, expected in _SCENARIOS:
            print(f"\n{description}.\n  heard:", end="", flush=True)
            utterances = {
                w: t[start_index:]
                for w, t in read_utterances(BUILTIN_DIRECTORY / "voices" / voice).items()
            }
            script = CallerScript(
                fingerprints, SPEAKER_ID, utterances, code if expected is Outcome.ENROLLED else None
            )
            dialler.place_call(script, _print_prompt)
            if script.outcome is not expected:
                print(f"\nThe demo expected {expected}, and heard {script.outcome or 'no result'}.")
                return False
            event = _wait_for_event(events, "enrolled", "decision")
            fields = (
                f"{k}={event[k]}" for k in ("outcome", "reason", "score", "threshold") if event[k]
            )
            print("\n  log:  ", *fields, flush=True)
    return True
