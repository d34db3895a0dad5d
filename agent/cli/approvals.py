"""The `pehchan approvals` commands."""

import json
from functools import partial
from typing import Annotated

import typer

from agent.cli.common import JsonFlag, format_time, format_value, get_actor, open_store, print_table

RequestNumber = Annotated[int, typer.Argument(metavar="N", help="As `approvals list` shows it.")]


def list_requests(
    is_closed: Annotated[
        bool, typer.Option("--closed", help="Decided and expired ones instead.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """List the changes that wait for a second approver."""
    from agent.service import approvals

    requests = approvals.list_requests(open_store(), get_actor(), not is_closed)
    if as_json:
        print(json.dumps([*map(approvals.dump_request, requests)]))
        return
    rows = [
        (
            r.number,
            r.state,
            r.proposal.action,
            r.proposal.speaker_id,
            r.requested_by,
            format_time(r.expires_at),
            format_value(r.proposal.old),
            format_value(r.proposal.new),
        )
        for r in requests
    ]
    print_table(("N", "STATE", "ACTION", "SPEAKER", "BY", "EXPIRES", "OLD", "NEW"), rows)


def approve_request(number: RequestNumber) -> None:
    """Make a requested change. It prints the enrolment code, if the change issues one."""
    from agent.service import approvals
    from agent.service.model_repository import ModelRepository

    store = open_store()
    _, code = approvals.approve_request(store, get_actor(), number, partial(ModelRepository, store))
    print(code or "Approved.")


def deny_request(number: RequestNumber) -> None:
    """Refuse a requested change."""
    from agent.service import approvals

    approvals.deny_request(open_store(), get_actor(), number)
    print("Denied.")


COMMANDS = {"list": list_requests, "approve": approve_request, "deny": deny_request}
