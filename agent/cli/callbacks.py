"""`pehchan speakers call-back`."""

import json
import sys
import time
from typing import Annotated

import typer

from agent.cli.common import JsonFlag, SpeakerId, get_actor, open_store
from agent.identifiers import parse_id

POLL_INTERVAL_S = 0.5


def call_back_speaker(
    speaker_id: SpeakerId,
    phone: Annotated[
        str | None, typer.Option(metavar="NUMBER", help="Which registered phone, if several.")
    ] = None,
    language: Annotated[str | None, typer.Option(help="The prompts' language, like en.")] = None,
    wait: Annotated[bool, typer.Option(help="Wait for the verdict, or print the ID.")] = True,
    as_json: JsonFlag = False,
) -> None:
    """Dial a registered phone, and verify the speaker there. Exit 0 on accept, else 1."""
    from agent import exports
    from agent.service import callbacks

    store, actor = open_store(), get_actor()
    status = callbacks.request_callback(store, actor, parse_id(speaker_id), phone, language)
    if wait and sys.stderr.isatty():
        print("Waiting for the verdict. Ctrl-C does not cancel the call.", file=sys.stderr)
    while wait and not status.outcome:
        time.sleep(POLL_INTERVAL_S)
        status = callbacks.get_status(store, actor, status.request.id)
    if as_json:
        print(json.dumps(status.to_json() | {"call": status.call and exports.to_json(status.call)}))
    else:
        print(f"{status.outcome} ({status.reason})" if wait else status.request.id)
    raise typer.Exit(1 if wait and not status.verified_id else 0)


COMMANDS = {"call-back": call_back_speaker}
