"""Trial scoring from `<speaker>/enrol` and `<speaker>/<call>` directories, and speaker labels."""

import csv
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from agent.audio.features import FloatArray
from agent.audio.files import NoUtteranceError, find_utterance_files, read_utterance
from agent.errors import InputError
from agent.formatting import escape_cell
from agent.identifiers import describe_ambiguous_id, normalise_digits, pad_id
from agent.policy.decision import Outcome
from agent.policy.scoring import SECOND_ROUND_MARGIN
from agent.progress import ProgressCallback, ignore_progress
from agent.recognition.engines.base import Engine
from agent.recognition.enrolment import build_voiceprint, validate_enrolment
from agent.recognition.replay_detection import ReplayDetector
from agent.recognition.site_adaptation import CrossValidatedScorer
from agent.recognition.synthetic_detection import has_suspect_round
from agent.recognition.utterance_set import RecordedCaller
from agent.recognition.verifier import Candidate, Verifier
from agent.spreadsheets import ID_HEADINGS, read_spreadsheet


def _read_samples(path: Path) -> FloatArray:
    try:
        return read_utterance(path)
    except NoUtteranceError:
        return np.zeros(0, np.float32)  # Counted as a failure to acquire.


def _read_directory(directory: Path) -> dict[str, list[FloatArray]]:
    return {
        word: [*map(_read_samples, paths)]
        for word, paths in find_utterance_files(directory).items()
    }


Reader = Callable[[Path], Mapping[str, Sequence[FloatArray]]]


@dataclass(frozen=True)
class Trials:
    """Paths of the form `<speaker>/<name>`. They need not exist on disk if `read` resolves them."""

    enrolments: Sequence[Path]
    calls: Sequence[Path]
    read: Reader = _read_directory


@dataclass(frozen=True, eq=False)
class Scores:
    """A score matrix with one row per call and one column per speaker."""

    speakers: list[str]
    calls: list[tuple[str, str]]  # (actual speaker, call name)
    first_round: NDArray[np.float64]  # -inf if a word had to be repeated
    outcomes: NDArray[np.str_]  # Final outcomes, including the second round.
    not_enrolled: list[str]
    not_acquired: NDArray[np.bool_]  # Per call: a first-round utterance was unusable.
    cpu_ms_per_call: float | None

    @property
    def genuine(self) -> NDArray[np.bool_]:
        return np.array([speaker for speaker, _ in self.calls], str)[:, None] == np.array(
            self.speakers, str
        )

    def select_speakers(self, names: Collection[str] | None) -> Scores:
        """Return the trials whose caller and claim are both in `names`, or all if it is None."""
        if names is None:
            return self
        return self._select_trials(
            [speaker in names for speaker, _ in self.calls], [s in names for s in self.speakers]
        )

    def select_calls(self, names: Collection[str]) -> Scores:
        """Return the trials of the calls in `names`, against every speaker."""
        return self._select_trials(
            [name in names for _, name in self.calls], [True] * len(self.speakers)
        )

    def _select_trials(self, call_mask: list[bool], speaker_mask: list[bool]) -> Scores:
        rows, columns = np.flatnonzero(call_mask), np.flatnonzero(speaker_mask)
        return replace(
            self,
            speakers=[self.speakers[n] for n in columns],
            calls=[self.calls[n] for n in rows],
            first_round=self.first_round[np.ix_(rows, columns)],
            outcomes=self.outcomes[np.ix_(rows, columns)],
            not_acquired=self.not_acquired[rows],
        )

    def write_csv(self, path: Path) -> None:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["speaker", "call", "claimed", "score", "outcome"])
            for call, scores, outcomes in zip(
                self.calls, self.first_round, self.outcomes, strict=True
            ):
                writer.writerows(
                    [
                        *map(escape_cell, (*call, claimed)),
                        f"{score:.5f}" if score > -np.inf else "",
                        outcome,
                    ]
                    for claimed, score, outcome in zip(self.speakers, scores, outcomes, strict=True)
                )


def find_trials(root: Path) -> Trials:
    if not root.is_dir():
        raise InputError(f"{root} is not a directory")
    directories = [
        path
        for path in sorted(root.glob("*/*"))
        if path.is_dir() and not any(name.startswith((".", "__")) for name in path.parts[-2:])
    ]
    enrolments = [path for path in directories if path.name.lower() in ("enrol", "enroll")]
    calls = sorted(set(directories) - set(enrolments))
    speakers = {path.parent for path in enrolments}
    if len(speakers) < 2 or not any(call.parent in speakers for call in calls):
        raise InputError(
            f"{root} needs <speaker>/enrol for two or more speakers, and <speaker>/call01"
        )
    return Trials(enrolments, calls)


def load_caller(
    engine: Engine,
    directory: Path,
    words: Sequence[str] | None = None,
    read: Reader = _read_directory,
) -> RecordedCaller:
    recordings = read(directory)
    if words and list(recordings) != list(words):
        raise InputError(
            f"{directory} has other words than the rest, which have {', '.join(words)}"
        )
    return RecordedCaller(engine, recordings)


def enrol_caller(caller: RecordedCaller, synthetic_check: bool = False) -> Candidate | None:
    """Return None if the enrolment is refused. `caller.utterances` keeps only the usable ones."""
    utterances = caller.capture_all()
    if validate_enrolment(utterances, synthetic_check, min_count=1):
        return None
    return Candidate(
        build_voiceprint(utterances.engine, utterances.embeddings),
        ReplayDetector(utterances.fingerprints),
    )


def score_trials(
    engine: Engine,
    trials: Trials,
    threshold: float,
    synthetic_check: bool,
    report_progress: ProgressCallback = ignore_progress,
) -> Scores:
    words, candidates, enrolments = list(trials.read(trials.enrolments[0])), {}, {}
    speakers = [directory.parent.name for directory in trials.enrolments]
    for column, directory in enumerate(trials.enrolments):
        caller = load_caller(engine, directory, words, trials.read)
        if candidate := enrol_caller(caller, synthetic_check):
            candidates[column] = candidate
            enrolments[speakers[column]] = caller.utterances.embeddings
        report_progress(1)
    if not candidates:
        raise InputError("no speaker could be enrolled: utterances are unusable or all one word")
    columns = np.array(list(candidates))
    scorer = CrossValidatedScorer(engine, enrolments)
    timed_verifier = Verifier(
        [Candidate(candidates[int(columns[0])].voiceprint, ReplayDetector({}))], threshold, False
    )

    shape = len(trials.calls), len(trials.enrolments)
    first_round, outcomes = np.full(shape, -np.inf), np.full(shape, Outcome.REJECT.value)
    not_acquired, cpu_times_s = np.ones(shape[0], bool), []
    for row, directory in enumerate(trials.calls):
        caller, started_at = load_caller(engine, directory, words, trials.read), time.process_time()
        report_progress(1)
        if not caller.capture_round():
            outcomes[row] = Outcome.UNSURE.value
            continue
        timed_verifier.verify_rounds(caller.utterances)
        cpu_times_s.append(time.process_time() - started_at)
        scores = scorer.score_probe(directory.parent.name, caller.utterances.probe)
        if not caller.capture_errors:
            first_round[row, columns], not_acquired[row] = scores, False
        # A first round with a lower score is rejected, unless it is discarded as suspect.
        shortlist = columns[scores >= threshold - SECOND_ROUND_MARGIN - 0.01]
        if synthetic_check and has_suspect_round(caller.utterances):
            shortlist = columns
        for column in shortlist:
            caller.utterances.engine = scorer.get_engine(directory.parent.name, speakers[column])
            verifier = Verifier([candidates[column]], threshold, synthetic_check)
            outcomes[row, column] = verifier.verify_recording(caller).outcome.value

    return Scores(
        speakers,
        [(directory.parent.name, directory.name) for directory in trials.calls],
        first_round,
        outcomes,
        [name for column, name in enumerate(speakers) if column not in candidates],
        not_acquired,
        1000 * float(np.median(cpu_times_s)) if cpu_times_s else None,
    )


_SEX_GROUPS = {
    **dict.fromkeys(("f", "female", "w", "woman", "women"), "women"),
    **dict.fromkeys(("m", "male", "man", "men"), "men"),
}
MAX_GROUP_COUNT = 20  # Columns with more distinct values, such as names, are ignored.


def read_labels(path: Path, speakers: Collection[str]) -> dict[str, set[str]]:
    """Return the speakers in each group. An empty cell puts a speaker in no group.

    Raises InputError if an ID may have lost its leading zeros: zero-padded, it names one of
    `speakers` who has no row.
    """
    names_by_id = {name.casefold(): name for name in speakers}
    padded_lengths = {len(name) for name in names_by_id if name.startswith("0")}
    labelled: set[str] = set()
    unpadded_ids: dict[str, tuple[int, str]] = {}  # Zero-padded ID -> (line number, ID)
    columns: dict[str, dict[str, str]] = defaultdict(dict)
    for line, row in read_spreadsheet(
        path, {"speaker": f"speaker|{ID_HEADINGS}|name"}, has_extra_columns=True
    ):
        raw_ids = [value.casefold() for value in row.pop("speaker")]
        spellings = [*raw_ids, *(normalise_digits(value) for value in raw_ids)]
        for speaker_id in filter(str.isdecimal, spellings):
            for padded_id in names_by_id.keys() & pad_id(speaker_id, padded_lengths):
                unpadded_ids.setdefault(padded_id, (line, speaker_id))
        if not (
            name := next(
                (names_by_id[spelling] for spelling in spellings if spelling in names_by_id), None
            )
        ):
            continue
        labelled.add(name)
        for heading, (value,) in ((h, values) for h, values in row.items() if values):
            group = f"{heading} {value.casefold()}"
            if heading in ("sex", "gender") and not (group := _SEX_GROUPS.get(value.lower(), "")):
                raise InputError(
                    f"{path}, line {line}: sex is {value!r}; give f or m, or leave it empty"
                )
            if (previous := columns[heading].setdefault(name, group)) != group:
                raise InputError(
                    f"{path}, line {line}: {name} is labelled both {previous} and {group}"
                )
    for padded_id, (line, speaker_id) in unpadded_ids.items():
        if padded_id not in labelled:
            confirmation = f"add a row for {padded_id}"
            message = describe_ambiguous_id(speaker_id, padded_id, "in the trials", confirmation)
            raise InputError(f"{path}, line {line}: {message}")
    groups: dict[str, set[str]] = {}
    for labels in (c for c in columns.values() if len({*c.values()}) <= MAX_GROUP_COUNT):
        for name, group in sorted(labels.items(), key=lambda item: (item[1] != "women", item[1])):
            groups.setdefault(group, set()).add(name)
    if not groups:
        raise InputError(f"{path} labels none of the speakers in the trials")
    return groups
