"""The `pehchan pilot` commands."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from agent.cli.common import EngineName, JsonFlag, get_actor, open_repository, open_store
from agent.cli.evaluation import (
    EvaluationResults,
    LabelsFile,
    ReportFile,
    ScoresFile,
    check_output_paths,
)
from agent.cli.provisioning import ExactIds
from agent.formatting import escape_text


def label_call(
    call: Annotated[
        str, typer.Argument(metavar="CALL", help="Our id, the PBX's, or its SIP Call-ID.")
    ],
    caller: Annotated[
        str, typer.Argument(metavar="ID", help="Who really called, or the word other.")
    ],
) -> None:
    """Say who really made a call."""
    from agent.service import pilot

    pilot.label_call(open_store(), get_actor(), call, caller)
    print("Labelled.")


def import_labels(
    file: Annotated[Path, typer.Argument(help="A spreadsheet with columns call and caller.")],
    exact_ids: ExactIds = False,
) -> None:
    """Say who really made many calls. Exit 2 if any row is refused."""
    from agent.service import pilot

    results = [*pilot.import_labels(open_store(), get_actor(), file, exact_ids)]
    errors = [escape_text(f"line {line}: {error}") for line, error in results if error]
    print(
        *errors,
        f"Labelled {len(results) - len(errors)}; refused {len(errors)}.",
        sep="\n",
        file=sys.stderr,
    )
    raise typer.Exit(2 if errors else 0)


def list_unlabelled() -> None:
    """Print the calls that have no label yet, as CSV to fill in."""
    from agent.service import pilot

    print(
        "call,caller", *(f"{call_id}," for call_id in pilot.list_unlabelled(open_store())), sep="\n"
    )


def report_results(
    engine: EngineName = None,
    scores: ScoresFile = None,
    report: ReportFile = None,
    labels: LabelsFile = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure error rates on the labelled calls, and say whether they are enough to go live."""
    from agent.policy.pilot import list_unmet_criteria
    from agent.service.pilot import PilotTrials

    check_output_paths(scores, report)
    repository = open_repository(engine)
    dataset, settings = PilotTrials(repository.store), repository.store.settings
    results = EvaluationResults(repository, "The pilot", dataset.trials, labels, dataset.groups)
    results.write(scores, report)
    overall = results.rates["all"]
    unmet = list_unmet_criteria(
        len(dataset.targets),
        len(dataset.later_targets),
        overall.impostors_accepted.high,
        overall.owners_not_accepted.high,
        settings.false_accept_rate,
    )
    if as_json:
        fields = {"ready": not unmet, "shortfalls": unmet, "unlabelled": dataset.unlabelled_count}
        print(json.dumps(results.to_json() | fields))
        return
    results.print_tables()
    print(f"{dataset.unlabelled_count} calls have no label, and are left out.")
    print(
        "This is not enough to go live:" if unmet else "This is enough to go live.",
        *unmet,
        sep="\n  ",
    )


def export_trials(folder: Annotated[Path, typer.Argument(help="A new directory.")]) -> None:
    """Write the labelled calls and their enrolments, unencrypted, for `evaluate`."""
    from agent.service.pilot import PilotTrials

    PilotTrials(open_store()).export_trials(get_actor(), folder)
    print(f"Wrote {folder}. It holds customers' voices: erase it when you have finished.")


def erase_audio() -> None:
    """Erase every take that was kept for the pilot. Enrolments stay."""
    from agent.service import pilot

    print(f"Erased the utterances of {pilot.erase_pilot_audio(open_store(), get_actor())} calls.")


COMMANDS = {
    "label": label_call,
    "import": import_labels,
    "unlabelled": list_unlabelled,
    "report": report_results,
    "export": export_trials,
    "erase": erase_audio,
}
