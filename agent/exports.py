"""Calls and the audit trail as JSON and as CSV, for the command line, the console and the API."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import islice, repeat
from typing import Any
from zoneinfo import ZoneInfo

from agent.formatting import escape_cell, format_iso
from agent.records import CSV_FIELDS, AuditEntry, CallRecord

# Excel reads a CSV file as UTF-8 only if it starts with a byte order mark.
_UTF_8_BOM = "\N{ZERO WIDTH NO-BREAK SPACE}"
_EXCEL_COLUMNS = ("local_time", "timezone")
_UNTRUSTED_FIELDS = ("caller_name", "sip_call_id", "pbx_call")
_FORMULA_PATTERN = re.compile(r"¦\s*[=+@-]")


def to_json(call: CallRecord) -> dict[str, Any]:
    """Return the fields of a `decision` log line, and the timeline."""
    fields = vars(call).copy()
    del fields["changed_at"], fields["details"], fields["timeline"], fields["phone_ref"]
    for name in ("started_at", "ended_at", "decided_at"):
        fields[name] = format_iso(fields[name])
    fields["speaker_ref"] = fields.pop("ref")
    return fields | call.dump_details()


def to_json_list(calls: Iterator[CallRecord]) -> Iterator[str]:
    yield "["
    separator = ""
    while batch := list(islice(calls, 500)):
        yield separator + ",\n".join(json.dumps(to_json(call)) for call in batch)
        separator = ",\n"
    yield "]\n"


def to_csv(pages: Iterator[Sequence[Sequence[Any]]], zone: ZoneInfo) -> Iterator[str]:
    """Yield CSV text for rows of CSV_FIELDS. Encoding by column is much faster than by row."""
    yield _UTF_8_BOM + _format_rows(
        [[*("speaker_ref" if n == "ref" else n for n in CSV_FIELDS), *_EXCEL_COLUMNS]]
    )
    for page in pages:
        columns: dict[str, Any] = dict(zip(CSV_FIELDS, zip(*page, strict=True), strict=True))
        columns["started_at"], local_times = _format_times(columns["started_at"], zone)
        columns["flagged"] = [*map(bool, columns["flagged"])]
        fields = [
            _encode_column(values, name in _UNTRUSTED_FIELDS) for name, values in columns.items()
        ]
        rows = zip(*fields, local_times, repeat(zone.key + "\r\n"), strict=False)
        yield "".join(map(",".join, rows))


def _encode_column(values: Sequence[Any], is_untrusted: bool) -> Iterable[str]:
    """Encode a column. `csv` is slow, so plain text skips it and other values are deduplicated."""
    if isinstance(next((value for value in values if value is not None), ""), str):
        texts = [value or "" for value in values]
        joined = "¦" + "¦".join(texts)
        is_safe = not is_untrusted or (joined.isprintable() and not _FORMULA_PATTERN.search(joined))
        if is_safe and not any(char in joined for char in ',"\r\n'):
            return texts
    sanitise = escape_cell if is_untrusted else lambda value: value
    encoded = {
        value: _format_rows([[sanitise(value), ""]]).removesuffix(",\r\n") for value in {*values}
    }
    return map(encoded.__getitem__, values)


def audit_to_csv(entries: Iterator[AuditEntry], zone: ZoneInfo) -> Iterator[str]:
    yield _UTF_8_BOM + _format_rows(
        [["at", "actor", "action", "speaker_id", "detail", *_EXCEL_COLUMNS]]
    )
    while batch := list(islice(entries, 500)):
        times = zip(batch, *_format_times([entry.at for entry in batch], zone), strict=True)
        yield _format_rows(
            [
                at,
                *map(escape_cell, (e.actor, e.action, e.speaker_id, e.detail)),
                local_time,
                zone.key,
            ]
            for e, at, local_time in times
        )


def _format_times(timestamps: Sequence[float], zone: ZoneInfo) -> tuple[list[str], list[str]]:
    """Return `timestamps` as UTC ISO 8601, and as local times that Excel parses as dates."""
    import numpy as np  # Lazy: the import is slow, and most commands do not need it.

    instants = (np.array(timestamps) * 1e6).astype(np.int64).view("datetime64[us]")
    # UTC offsets change only on 15-minute boundaries.
    quarters, indices = np.unique(np.array(timestamps) // 900, return_inverse=True)
    offsets = [datetime.fromtimestamp(900 * n, zone).utcoffset() for n in quarters.tolist()]
    local_times = np.datetime_as_string(
        instants + np.array(offsets, "timedelta64[us]")[indices], "s"
    )
    utc_times = [f"{text}+00:00" for text in np.datetime_as_string(instants).tolist()]
    return utc_times, [text.replace("T", " ") for text in local_times.tolist()]


def _format_rows(rows: Iterable[Iterable[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    return buffer.getvalue()
