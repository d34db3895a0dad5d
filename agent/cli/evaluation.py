"""Commands that measure error rates, and result output shared with `pehchan pilot`."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from agent.cli.common import (
    EngineName,
    JsonFlag,
    get_actor,
    open_repository,
    print_table,
    show_progress,
)
from agent.errors import InputError
from agent.identifiers import parse_id

if TYPE_CHECKING:
    from agent.evaluation.trials import Trials
    from agent.service.model_repository import ModelRepository

ScoresFile = Annotated[Path | None, typer.Option(help="Write every score to this CSV file.")]
ReportFile = Annotated[Path | None, typer.Option(help="Write an HTML page with plots.")]
LabelsFile = Annotated[
    Path | None, typer.Option(help="A spreadsheet of speakers and grouping columns.")
]
_COLUMNS_PER_TABLE = 4


def check_output_paths(scores: Path | None, report: Path | None) -> None:
    if report and not find_spec("matplotlib"):
        raise InputError("--report needs matplotlib: install it, or Pehchan's extra named report")
    for path in (scores, report):
        if path and not path.parent.is_dir():
            raise InputError(f"cannot write {path}: {path.parent} is not a directory")


class EvaluationResults:
    def __init__(
        self,
        repository: ModelRepository,
        title: str,
        trials: Trials,
        labels: Path | None,
        call_groups: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        """Score `trials`, grouped by the speaker `labels` file and by `call_groups`."""
        from agent.evaluation.metrics import compute_rates
        from agent.evaluation.trials import read_labels, score_trials

        directories, has_spoof_check = (
            (*trials.enrolments, *trials.calls),
            repository.store.settings.synthetic_check,
        )
        speaker_groups = (
            read_labels(labels, {path.parent.name for path in directories}) if labels else {}
        )
        self._repository, self._threshold = (
            repository,
            repository.get_operating_point().compute_threshold(),
        )
        with show_progress("Scoring", len(directories)) as advance:
            self._scores = score_trials(
                repository.engine, trials, self._threshold, has_spoof_check, advance
            )
        self._groups = groups = {"all": self._scores}
        groups |= {
            name: self._scores.select_calls(ids)
            for name, ids in sorted((call_groups or {}).items())
        }
        groups |= {
            name: self._scores.select_speakers(speakers)
            for name, speakers in speaker_groups.items()
        }
        self.rates = {
            name: rate for name, scores in groups.items() if (rate := compute_rates(scores))
        }
        self._heading = (
            f"{title}: engine {repository.engine.version}, threshold {self._threshold:.2f}"
        )
        if self._scores.not_enrolled:
            self._heading += f"; could not enrol {', '.join(self._scores.not_enrolled)}"

    def write(self, scores: Path | None, report: Path | None) -> None:
        if scores:
            self._scores.write_csv(scores)
        if report:
            # By default, matplotlib writes its font cache to the user's home directory.
            os.environ["MPLCONFIGDIR"] = str(
                self._repository.store.settings.data_dir / "matplotlib"
            )
            from agent.evaluation.report import render_report

            report.write_text(
                render_report(self._heading, self._groups, self.rates, self._threshold), "utf-8"
            )

    def to_json(self) -> dict[str, Any]:
        return self.rates["all"].to_json() | {
            "engine": self._repository.engine.version,
            "threshold": self._threshold,
            "groups": {name: rate.to_json() for name, rate in self.rates.items() if name != "all"},
            "cpu_ms_per_call": self._scores.cpu_ms_per_call,
            "not_enrolled": self._scores.not_enrolled,
        }

    def print_tables(self) -> None:
        from agent.evaluation.metrics import LABELS

        print_table([self._heading], [])
        for start in range(0, len(self.rates), _COLUMNS_PER_TABLE):
            names = [*self.rates][start : start + _COLUMNS_PER_TABLE]
            rows = [
                [label, *(getattr(self.rates[n], field) for n in names)]
                for field, label in LABELS.items()
            ]
            print_table(["", *names], rows)
            print()
        print(
            f"Brackets hold 95% intervals. CPU: {self._scores.cpu_ms_per_call or 0:.1f} ms a call."
        )


if TYPE_CHECKING:
    from agent.service.calibration import Calibration


def evaluate_trials(
    trials: Annotated[Path, typer.Argument(help="Holds <speaker>/enrol and <speaker>/<call>.")],
    engine: EngineName = None,
    scores: ScoresFile = None,
    report: ReportFile = None,
    labels: LabelsFile = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure error rates on a directory of recordings."""
    from agent.evaluation.trials import find_trials

    check_output_paths(scores, report)
    trial_set = find_trials(trials)
    results = EvaluationResults(open_repository(engine), str(trials), trial_set, labels)
    results.write(scores, report)
    if as_json:
        print(json.dumps(results.to_json()))
    else:
        results.print_tables()


def calibrate_threshold(
    apply: Annotated[bool, typer.Option("--set", help="Use the suggested threshold.")] = False,
    reset: Annotated[
        bool, typer.Option("--reset", help="Return to the shipped threshold.")
    ] = False,
    same: Annotated[
        list[str] | None, typer.Option(metavar="ID,ID", help="IDs of one person. Repeatable.")
    ] = None,
    engine: EngineName = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure this site's false-accept rate on its enrolled speakers."""
    from agent.service import calibration

    repository = open_repository(engine)
    if reset:
        calibration.set_threshold(repository, get_actor(), None)
        print("The shipped threshold is in use.")
        return
    duplicate_ids = [[parse_id(i) for i in group.split(",")] for group in same or ()]
    with show_progress("Scoring", None) as advance:
        result = calibration.calibrate_threshold(repository, duplicate_ids, advance)
    if not as_json:
        _print_calibration(result, repository.store.settings.false_accept_rate)
    if apply:
        calibration.apply_calibration(repository, get_actor(), result)
    if as_json:
        print(json.dumps(asdict(result) | {"set": apply}))
    else:
        print("It is now in use." if apply else "Add --set to use it.")


def _print_calibration(result: Calibration, target_rate: float) -> None:
    from agent.service.calibration import MIN_EXPECTED_ERRORS

    for first_id, second_id in result.set_aside:
        print(f"{first_id} and {second_id} are set aside as one person.")
    print(f"{result.speakers} speakers make {result.pairs} impostor calls.")
    print(
        f"At threshold {result.threshold:.2f}, {result.accepted} pass "
        f"({result.false_accept_rate:.3%})"
        f", and about {result.owners_turned_away:.0%} of target speakers are rejected."
    )
    for caller_id, claimed_id in result.alike:
        print(
            f"  {caller_id} passes as {claimed_id}: if that is one person, add "
            f"--same {caller_id},{claimed_id}"
        )
    if result.pairs * target_rate < MIN_EXPECTED_ERRORS:
        print(
            f"That is too few calls to confirm {target_rate:.3%}, so the threshold can only rise."
        )
    print(
        f"For {target_rate:.3%} the threshold is "
        f"{result.suggested_threshold:.2f}, which turns away "
        f"about {result.owners_turned_away_if_set:.0%} of target speakers.",
        flush=True,
    )


COMMANDS = {"evaluate": evaluate_trials, "calibrate": calibrate_threshold}
