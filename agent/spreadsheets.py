"""Streaming reader for spreadsheets: Excel workbooks and delimited text."""

import csv
import re
import zipfile
from collections.abc import Generator, Iterator, Mapping
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from agent.errors import InputError

MAX_FILE_BYTES = 4_000_000_000  # of text, or of a workbook once unzipped
ID_HEADINGS = r"(speaker|customer|account)?id|(account|cnic)(no|number)?"
MAX_ROW_CHARACTERS = 1_000_000  # in a text file
MAX_WORKSHEET_ROWS = 1_048_576  # Excel's limit
MAX_COMPRESSION_RATIO = 100  # a workbook's is about 10
_RATIO_EXEMPT_BYTES = 50_000_000  # unzipped
_MAX_HEADER_LINE = 20  # a title may precede the header
_SAMPLE_BYTES = 4_000_000
_MAX_EXACT_DIGITS = 15  # Excel rounds a longer number
_UNCLOSED_QUOTE_ERROR = 'a quote (") opens a cell and is not closed, which hides the rows after it'

type Row = tuple[int, dict[str, list[str]]]
type _RawRows = Iterator[tuple[int, list[str]]]  # line number and cells


def build_heading_pattern(heading: str) -> str:
    """Return the regular expression that matches a user-supplied column heading."""
    return re.escape(_normalise_heading(heading))


def read_spreadsheet(
    path: Path, columns: Mapping[str, str], has_extra_columns: bool = False
) -> Iterator[Row]:
    """Yield each row's line number and its non-empty cells, by column.

    `columns` maps each column to a heading pattern, in lower case and without punctuation. The
    first row that matches all patterns is the header, which also determines the separator. Every
    worksheet with such a header is read, and line numbers continue across worksheets.
    """
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES // 10**9} GB: split it")
    is_workbook, has_header = zipfile.is_zipfile(path), False
    for rows in _read_worksheets(path) if is_workbook else _parse_with_each_separator(path):
        has_header |= yield from _read_data_rows(rows, columns, has_extra_columns)
        if has_header and not is_workbook:
            return
    if not has_header:
        raise InputError(
            f"{path} needs a header row with the columns {' and '.join(columns)}, "
            "and must be .xlsx, CSV or text"
        )


def _normalise_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()


def _read_data_rows(
    rows: _RawRows, columns: Mapping[str, str], has_extra_columns: bool
) -> Generator[Row, None, bool]:
    """Yield the rows after the header, and return whether a header was found."""
    for _, header in islice(rows, _MAX_HEADER_LINE):
        headings = [*map(_normalise_heading, header)]
        column_indexes = {
            name: [n for n, heading in enumerate(headings) if re.fullmatch(pattern, heading)]
            for name, pattern in columns.items()
        }
        if all(column_indexes.values()):
            break
    else:
        return False
    if has_extra_columns:
        used_indexes = {*chain(*column_indexes.values())}
        column_indexes = {
            h: [n] for n, h in enumerate(headings) if h and n not in used_indexes
        } | column_indexes
    for line_number, row in rows:
        if row != header and "".join(row).strip():
            cells = {
                name: [cell for n in indexes if n < len(row) and (cell := row[n].strip())]
                for name, indexes in column_indexes.items()
            }
            yield line_number, cells
    return True


def _parse_with_each_separator(path: Path) -> Iterator[_RawRows]:
    """Yield one row iterator for each candidate separator."""
    from charset_normalizer import from_bytes

    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
    if len(sample) == _SAMPLE_BYTES:
        sample = sample[: sample.rfind(b"\n") // 2 * 2]  # truncate at a character boundary
    charset = from_bytes(
        sample, cp_isolation=["utf_8", "utf_16", "cp1252", "cp1256"], threshold=9
    ).best()
    for separator in ",;\t|":
        with path.open(encoding=charset.encoding if charset else "utf_8", errors="replace") as text:
            yield _read_csv_rows(path, text, separator)


def _read_csv_rows(path: Path, text: TextIO, separator: str) -> _RawRows:
    lines: list[str] = []  # the physical lines of the current row

    def read_lines() -> Iterator[str]:
        row_length = 0
        while line := text.readline(MAX_ROW_CHARACTERS + 1):
            row_length = len(line) + (row_length if lines else 0)
            if row_length > MAX_ROW_CHARACTERS:
                raise InputError(
                    f"{path}, line {start_line}: the row has over {MAX_ROW_CHARACTERS:,} characters"
                )
            lines.append(line.lstrip("\N{ZERO WIDTH NO-BREAK SPACE}"))
            yield lines[-1]

    reader, start_line = csv.reader(read_lines(), delimiter=separator, skipinitialspace=True), 1
    try:
        for row in reader:
            if len(lines) > 1 and _has_unclosed_quote(lines, separator):
                raise InputError(f"{path}, line {start_line}: {_UNCLOSED_QUOTE_ERROR}")
            lines.clear()
            yield reader.line_num, row
            start_line = reader.line_num + 1
    except csv.Error as error:
        message = _UNCLOSED_QUOTE_ERROR if "field limit" in str(error) and len(lines) > 1 else error
        raise InputError(f"{path}, line {start_line}: {message}") from None


def _has_unclosed_quote(lines: list[str], separator: str) -> bool:
    """Return whether a multi-line cell comes from a stray quote, which would consume whole rows."""
    try:
        list(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    # If a second stray quote closed it, a later line shares a numeric column with the first.
    first_columns, *later_columns = (
        {
            n
            for n, cell in enumerate(line.split(separator)[:-1])
            if re.fullmatch(r"[\d\s-]{4,}", cell)
        }
        for line in lines
    )
    return any(first_columns & columns for columns in later_columns)


def _check_unzipped_size(path: Path) -> None:
    """Raise InputError for a zip bomb. zipfile reads no more than a member's declared size."""
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    if size > MAX_FILE_BYTES:
        raise InputError(f"{path} unzips to over {MAX_FILE_BYTES // 10**9} GB: split it")
    if size > max(_RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size):
        raise InputError(
            f"{path} unzips to over {MAX_COMPRESSION_RATIO} times its size: save it as CSV"
        )


def _read_worksheets(path: Path) -> Iterator[_RawRows]:
    import openpyxl

    line_number = 0

    def read_rows(worksheet: Any) -> _RawRows:
        nonlocal line_number
        worksheet.reset_dimensions()  # some programs write wrong dimensions, which would drop rows
        worksheet_rows = worksheet.iter_rows()  # yields an empty row for each skipped row number
        try:
            for cells in islice(worksheet_rows, MAX_WORKSHEET_ROWS):
                line_number += 1
                yield line_number, [*map(_format_cell, cells)]
            has_more_rows = next(worksheet_rows, None) is not None
        except Exception as error:  # openpyxl has no exception type for malformed input
            raise InputError(
                f"{path} is damaged after line {line_number}: {error!s:.200}"
            ) from None
        if has_more_rows:
            raise InputError(
                f"{path} has a row numbered above Excel's limit of {MAX_WORKSHEET_ROWS:,}: "
                "save it as CSV"
            )

    with path.open("rb") as file:
        try:
            _check_unzipped_size(path)
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        except InputError:
            raise
        except Exception:
            raise InputError(f"{path} is not an Excel workbook: save it as .xlsx or CSV") from None
        yield from (
            read_rows(worksheet)
            for worksheet in workbook.worksheets
            if worksheet.sheet_state == "visible"
        )


def _format_cell(cell: Any) -> str:
    """Return the cell as text. An integer keeps the leading zeros of its number format."""
    if type(value := cell.value) not in (int, float) or value % 1:
        return "" if value is None else str(value)
    if value >= 10**_MAX_EXACT_DIGITS:
        # The ID and phone parsers reject this notation. A float would overflow at 309 digits.
        return f"{Decimal(value):.{_MAX_EXACT_DIGITS - 1}E}"
    is_padded = re.fullmatch(r'[0\\" -]+', cell.number_format)
    return str(int(value)).zfill(cell.number_format.count("0") if is_padded else 0)
