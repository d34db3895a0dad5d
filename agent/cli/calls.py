"""The `pehchan watch` and `pehchan calls` commands."""

import json
import sys
import time
from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer

from agent.cli.common import JsonFlag, format_time, get_actor, open_store, print_table
from agent.errors import DatabaseError
from agent.formatting import escape_text

if TYPE_CHECKING:
    from agent.records import CallRecord

SpeakerOption = Annotated[
    str | None, typer.Option(metavar="ID", help="An ID, or a log's speaker_ref.")
]
OutcomeOption = Annotated[str | None, typer.Option("--outcome", help="Such as accept or reject.")]
ReasonOption = Annotated[str | None, typer.Option("--reason", help="Such as voice_mismatch.")]
FlaggedOption = Annotated[
    bool, typer.Option("--flagged", help="Only calls flagged for the fraud team.")
]
PhoneOption = Annotated[
    str | None, typer.Option(metavar="NUMBER", help="Only calls from this number.")
]
TimeOption = Annotated[
    str | None, typer.Option(help="Like 2027-01-31, 2027-01-31T14:00, or 2h for ago.")
]

POLL_INTERVAL_S = 0.25
OVERLAP_S = 10  # rows are timestamped before commit, and host clocks may be skewed
_COLOURS = {"accept": "green", "enrolled": "blue", "reject": "red", "unsure": "yellow"}


def _format_score(call: CallRecord) -> str:
    if call.score is None or call.threshold is None:
        return ""
    return f"{call.score:.2f} {'>=' if call.score >= call.threshold else '<'} {call.threshold:.2f}"


def _print_call_update(call: CallRecord, stage: str) -> None:
    name = escape_text(call.caller_name)
    parts = [
        call.reason,
        call.speaker,
        _format_score(call),
        f"from {call.source}",
        name and f'"{name}"',
    ]
    flag = typer.style(" FLAGGED", "red", bold=True) if call.flagged else ""
    if call.details.possible_takeover:
        flag += typer.style(" POSSIBLE TAKEOVER", "red", bold=True)
    status = typer.style(f"{stage:12}", _COLOURS.get(stage), bold=bool(call.outcome))
    summary = "  ".join(filter(None, parts))
    typer.echo(f"{format_time(call.changed_at)[11:]} {call.id} {status} {summary}{flag}")


def watch_calls(
    speaker: SpeakerOption = None,
    outcome: OutcomeOption = None,
    reason: ReasonOption = None,
    flagged: FlaggedOption = False,
    phone: PhoneOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Follow calls and decisions on every host, until Ctrl-C."""
    from agent import exports
    from agent.service import call_history

    store = open_store()
    query = call_history.build_call_query(
        store,
        get_actor(),
        call_history.Filters(speaker, outcome, reason, flagged=flagged, phone=phone),
    )
    print("Watching. Ctrl-C stops.", file=sys.stderr, flush=True)
    since = store.clock()
    last_printed: dict[str, tuple[str, float]] = {}
    while True:
        time.sleep(POLL_INTERVAL_S)
        try:
            now, changed_calls = (
                store.clock(),
                call_history.list_changed_calls(store, since - OVERLAP_S, query),
            )
        except DatabaseError:
            print("The database does not answer; trying again.", file=sys.stderr)
            time.sleep(5)
            continue
        for call in changed_calls:
            stage = call.outcome or ("hung up" if call.ended_at else "on the line")
            if last_printed.get(call.id, ("", 0))[0] != stage:
                if as_json:
                    print(json.dumps(exports.to_json(call)), flush=True)
                else:
                    _print_call_update(call, stage)
            last_printed[call.id] = stage, now
        since, last_printed = (
            now,
            {call_id: entry for call_id, entry in last_printed.items() if entry[1] > now - 900},
        )


def _print_call_details(call: CallRecord, speaker_id: str | None) -> None:
    from agent.web.i18n import explain_call, explain_reason, get_phrase

    details = call.details
    state = get_phrase(call.outcome or ("none" if call.ended_at else "open"), "outcome")
    print(f"{state}, {format_time(call.started_at)}, from {call.source}.")
    if call.reason:
        print(explain_reason(call.reason).meaning)
    if call.outcome == "reject" and details.was_noisy:
        print(get_phrase("noisy_note"))
    if details.watchlist:
        strength = f" {get_phrase(details.watchlist_strength)}." if details.watchlist_score else ""
        print(f"{get_phrase('flagged_note')}{strength} See call {details.watchlist}.")
    if details.maybe_synthetic:
        print(get_phrase("maybe_synthetic"))
    if call.reason:
        print(f"Next: {explain_call(call).next_step}")
    fields = {
        "speaker": speaker_id or call.speaker,
        "name shown": call.caller_name,
        "score": _format_score(call),
        "words": "  ".join(f"{word} {s:.1f}" for word, s in (details.word_scores or {}).items()),
        "above noise": "  ".join(
            f"{w} {q.snr_db:.0f} dB" for w, q in (details.quality or {}).items()
        ),
        "factors": " ".join(details.factors or ()),
        "attempts left": "" if details.attempts_left is None else str(details.attempts_left),
        "PBX call": call.pbx_call,
        "SIP Call-ID": call.sip_call_id,
    }
    print(
        "".join(f"\n  {name:14} {escape_text(value)}" for name, value in fields.items() if value),
        "\n",
    )
    for step in call.timeline:
        extra_fields = filter(None, [step.word, step.fault, step.language])
        print(f"  {step.at:6.1f} s ", get_phrase(step.event, "event"), *extra_fields)


def show_calls(
    call: Annotated[
        str | None, typer.Argument(help="Explain this call: its id, the PBX's, or its SIP Call-ID.")
    ] = None,
    speaker: SpeakerOption = None,
    outcome: OutcomeOption = None,
    reason: ReasonOption = None,
    since: TimeOption = None,
    until: TimeOption = None,
    flagged: FlaggedOption = False,
    phone: PhoneOption = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Default: 50, or all in an export.")
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Search past calls, or explain one."""
    from agent import exports
    from agent.service import call_history

    store = open_store()
    if call:
        view = call_history.view_call(store, get_actor(), call)
        if as_json:
            print(json.dumps(exports.to_json(view.call)))
        else:
            _print_call_details(view.call, view.speaker_id)
        return
    query = call_history.build_call_query(
        store,
        get_actor(),
        call_history.Filters(speaker, outcome, reason, since, until, flagged, phone),
    )
    if as_csv:
        pages = call_history.export_rows(store, get_actor(), query, limit)
        sys.stdout.writelines(exports.to_csv(pages, store.settings.timezone))
        return
    if as_json:
        sys.stdout.writelines(
            exports.to_json_list(
                islice(call_history.export_calls(store, get_actor(), query), limit)
            )
        )
        return
    rows = [
        (
            c.id,
            format_time(c.started_at),
            c.outcome,
            c.reason,
            c.speaker,
            _format_score(c),
            c.source,
            "FLAGGED" if c.flagged else "",
        )
        for c in call_history.search_calls(store, query, limit or 50)
    ]
    print_table(("CALL", "TIME", "OUTCOME", "REASON", "SPEAKER", "SCORE", "FROM", ""), rows)


COMMANDS = {"watch": watch_calls, "calls": show_calls}
