"""Validating a spreadsheet of speakers and phones, and processing its rows in batches."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from agent.errors import InputError
from agent.identifiers import (
    MAX_ID_LENGTH,
    describe_ambiguous_id,
    normalise_digits,
    normalise_id,
    pad_id,
)
from agent.service.provisioning import Invitation
from agent.spreadsheets import ID_HEADINGS, build_heading_pattern, read_spreadsheet
from agent.store import speakers
from agent.store.staging import StagedRow, StagingTable, stage_rows
from agent.store.store import Store

_PHONE_HEADINGS = r"(phone|mobile|msisdn)s?(no|numbers?)?\d*"
# A comma between digits and an E is a decimal comma, in a number that has been rounded.
_PHONE_SEPARATOR = re.compile(r"[;/\n]|,(?!\d+[eE])")
_BATCH_SIZE = 600  # Rows per transaction. A call blocks on at most one batch.
_ANY_PHONE = "any"


class RowError(NamedTuple):
    line: int
    message: str


def find_ambiguous_ids(
    store: Store,
    speaker_ids: Iterable[str],
    lengths: Collection[int],
    stage: StagingTable | None = None,
) -> dict[str, str]:
    """Return an error message for each ID that may have lost its leading zeros.

    That is an ID which, zero-padded to one of `lengths`, is in `stage` or in the database.
    """
    candidates = {
        store.get_ref(padded_id): (speaker_id, padded_id)
        for speaker_id in speaker_ids
        for padded_id in pad_id(speaker_id, lengths)
    }
    if not candidates:
        return {}
    with store.read() as connection:
        stored = speakers.fetch_speakers(connection, [*candidates])
    errors = {}
    for ref, (speaker_id, padded_id) in candidates.items():
        if stage and (line := stage.find_line(ref)):
            errors[speaker_id] = describe_ambiguous_id(speaker_id, padded_id, f"on line {line}")
        elif ref in stored:
            errors[speaker_id] = describe_ambiguous_id(speaker_id, padded_id)
    return errors


class BulkImport:
    def __init__(self, store: Store, stage: StagingTable, padded_lengths: Collection[int]) -> None:
        self._store, self._stage, self.row_count = store, stage, stage.row_count
        self._padded_lengths = padded_lengths

    def process_batches[Result](
        self, handler: Callable[[Sequence[Invitation]], Sequence[Result | InputError]]
    ) -> Iterator[tuple[list[Result], list[RowError]]]:
        """Pass each batch to `handler`, then yield its results and errors in line order."""
        last_ref, first_line = "", 0
        for batch in self._stage.iterate_batches(_BATCH_SIZE):
            valid, failures = {}, []
            speaker_ids = (speaker_id for _, _, speaker_id, _ in batch if speaker_id)
            errors = find_ambiguous_ids(self._store, speaker_ids, self._padded_lengths, self._stage)
            for ref, line, speaker_id, text in batch:
                if not speaker_id:
                    failures.append(RowError(line, text))
                elif speaker_id in errors:
                    failures.append(RowError(line, errors[speaker_id]))
                elif ref == last_ref:
                    failures.append(RowError(line, f"ID {speaker_id} is also on line {first_line}"))
                else:
                    last_ref, first_line, any_phone = ref, line, text == _ANY_PHONE
                    valid[line] = Invitation(
                        speaker_id, () if any_phone else (*text.split(),), any_phone
                    )
            lines, results = sorted(valid), []
            for line, result in zip(lines, handler([valid[n] for n in lines]), strict=True):
                if isinstance(result, InputError):
                    failures.append(RowError(line, str(result)))
                else:
                    results.append(result)
            yield results, sorted(failures)


@contextmanager
def open_import(
    store: Store,
    path: Path,
    id_column: str | None = None,
    phone_columns: Sequence[str] = (),
    exact_ids: bool = False,
) -> Iterator[BulkImport]:
    """Stage the whole file first, so that a malformed file changes nothing.

    Unless `exact_ids` is set, a row whose ID may have lost its leading zeros is refused.
    """
    with store.read() as connection:
        padded_lengths = speakers.get_zero_padded_id_lengths(connection)
    columns = {
        id_column or "id": build_heading_pattern(id_column) if id_column else ID_HEADINGS,
        **({c: build_heading_pattern(c) for c in phone_columns} or {"phone": _PHONE_HEADINGS}),
    }

    def iter_rows() -> Iterator[StagedRow]:
        for line, cells in read_spreadsheet(path, columns):
            ids, *phones = cells.values()
            speaker_id = normalise_id(ids[0]) if ids else ""
            if speaker_id.startswith("0") and len(speaker_id) <= MAX_ID_LENGTH:
                padded_lengths.add(len(speaker_id))
            ref = store.get_ref(speaker_id)  # an invalid row can also make another's ID ambiguous
            try:
                invitation = _parse_row(ids, [value for column in phones for value in column])
            except InputError as error:
                yield ref, line, "", str(error)
            else:
                yield ref, line, invitation.speaker_id, " ".join(invitation.phones) or _ANY_PHONE

    with stage_rows(store, iter_rows()) as stage:
        yield BulkImport(store, stage, () if exact_ids else padded_lengths)


def _parse_row(ids: list[str], phones: list[str]) -> Invitation:
    if len(ids) != 1 and len({*map(normalise_id, ids)}) != 1:
        raise InputError(
            "more than one column holds an ID: name one with --id-column"
            if ids
            else "there is no ID"
        )
    any_phone = len(phones) == 1 and normalise_digits(phones[0]).lower() == _ANY_PHONE
    phone_numbers = [n for value in phones for n in _PHONE_SEPARATOR.split(value) if n.strip()]
    invitation = Invitation.from_input(ids[0], [] if any_phone else phone_numbers, any_phone)
    if not phone_numbers:
        raise InputError("there is no phone: give a number, or the word any for voice alone")
    return invitation
