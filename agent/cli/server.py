"""Commands that run, call and diagnose the SIP server."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from agent.cli.common import EngineName, ListenOption
from agent.errors import InputError

_BANNER = """
  Dial   {uri}   from a softphone such as Linphone.
  Enrol  {command} speakers invite 1234 --any-phone
         Then call, press *, key 1234#, the code and #, press 1, and repeat each word.
  Verify Call again, key 1234#, and repeat five words.
"""


def run_server(
    listen: ListenOption = None,
    lines: Annotated[int | None, typer.Option(help="Calls at once (default 4).")] = None,
    engine: EngineName = None,
) -> None:
    """Answer calls."""
    from agent import logs
    from agent.runtime import server
    from agent.settings import load_settings

    def print_banner(uri: str) -> None:
        if sys.stdout.isatty():
            logs.drain_writers()
            command = sys.argv[0] if sys.argv[0].endswith("pehchan") else "pehchan"
            print(_BANNER.format(uri=uri, command=command), flush=True)

    settings = load_settings(listen=listen, lines=lines, engine=engine)
    logs.configure_server_logging()
    server.run_server(settings, print_banner)


def run_front_proxy(
    hosts: Annotated[list[str], typer.Argument(metavar="HOST:PORT...", help="Each runs `serve`.")],
    listen: ListenOption = None,
) -> None:
    """Share calls among several hosts."""
    from agent import logs
    from agent.runtime import server
    from agent.settings import Address, load_settings

    settings = load_settings(listen=listen)
    try:
        addresses = [Address.parse(host) for host in hosts]
    except ValueError as error:
        raise InputError(str(error)) from None
    logs.configure_server_logging()
    server.run_front_proxy(settings, addresses)


def place_call(
    uri: Annotated[str, typer.Argument(help="Like sip:pehchan@127.0.0.1:5060.")],
    voice: Annotated[Path, typer.Option(help="Utterances, in files named like a_1.wav.")],
    speaker_id: Annotated[str | None, typer.Option("--id", help="The ID to key.")] = None,
    code: Annotated[str | None, typer.Option(help="Enrol with this code.")] = None,
    number: Annotated[str | None, typer.Option(help="The number to call from.")] = None,
) -> None:
    """Place a scripted call. Exit 0 if it is accepted, enrolled or thanked by a pilot."""
    from agent.audio.files import read_utterances
    from agent.audio.prompts import PromptCatalogue
    from agent.identifiers import CODE_LENGTH, parse_id, parse_phone_number
    from agent.policy.decision import Outcome
    from agent.runtime.installation import find_sip_python
    from agent.settings import load_settings
    from agent.sip_client.dialler import Dialler
    from agent.sip_client.script import CallerScript, build_templates

    if not speaker_id and (code or not number):
        raise InputError("--id is required, unless --number is given without --code")
    if code and not (code.isascii() and code.isdecimal() and len(code) == CODE_LENGTH):
        raise InputError(f"--code must be {CODE_LENGTH} digits")
    keyed_id = speaker_id and parse_id(speaker_id)
    if keyed_id and not keyed_id.isdecimal():
        if not number:
            raise InputError("an ID with letters cannot be keyed: give its phone with --number")
        keyed_id = None
    settings, utterances = load_settings(), read_utterances(voice)
    if tuple(utterances) != settings.words:
        raise InputError(f"{voice} must contain the configured words: {', '.join(settings.words)}")
    fingerprints = build_templates(
        PromptCatalogue.from_settings(settings).prompt_sets[settings.languages[0]]
    )
    script = CallerScript(fingerprints, keyed_id, utterances, code)
    with Dialler(find_sip_python(settings), uri, number and parse_phone_number(number)) as dialler:
        dialler.place_call(script, lambda prompt: print("heard", prompt, file=sys.stderr))
    result = "thanks" if "thanks" in script.prompts else script.outcome
    print(result or "no result")
    raise typer.Exit(0 if result in (Outcome.ACCEPT, Outcome.ENROLLED, "thanks") else 1)


def start_demo() -> None:
    """Enrol, accept and reject synthetic voices over real SIP calls."""
    from agent.cli.demo import run_demo
    from agent.runtime.installation import find_sip_python
    from agent.settings import load_settings

    raise typer.Exit(0 if run_demo(find_sip_python(load_settings())) else 1)


def run_diagnostics() -> None:
    """Check the set-up, and say what to fix. Exit 1 if there is anything."""
    from agent.cli.doctor import Diagnostics
    from agent.settings import load_settings

    is_healthy = True
    for name, has_passed, message in Diagnostics(load_settings()).run():
        is_healthy &= has_passed
        print(f"{'ok ' if has_passed else 'FIX'}  {name:9} {message}")
    raise typer.Exit(0 if is_healthy else 1)


COMMANDS = {
    "serve": run_server,
    "demo": start_demo,
    "call": place_call,
    "front": run_front_proxy,
    "doctor": run_diagnostics,
}
