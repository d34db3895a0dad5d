"""The CSV export agrees with the csv module."""

import csv
import io
import random
from zoneinfo import ZoneInfo

import pytest

from agent.exports import to_csv
from agent.formatting import escape_cell
from agent.records import CSV_FIELDS

TEXTS = [
    None,
    "",
    "plain",
    "علی",
    "a,b",
    'say "a"',
    "two\nlines",
    "\r",
    "=1+1",
    " -2",
    "¦=x",
    "\x1b[",
]
NUMBERS = [None, 0.0, -1.25, 3.29]


@pytest.mark.parametrize("seed", range(40))
def test_csv_page_round_trips(seed):
    rng = random.Random(seed)
    choices = {name: rng.sample(TEXTS, 2) for name in CSV_FIELDS}
    choices |= {"score": rng.sample(NUMBERS, 2), "threshold": rng.sample(NUMBERS, 2)}
    choices |= {"started_at": [1_800_000_000.5], "flagged": [None, True]}
    page = [[rng.choice(choices[name]) for name in CSV_FIELDS] for _ in range(4)]
    text = "".join(to_csv(iter([page]), ZoneInfo("Asia/Karachi")))
    for actual, row in zip([*csv.reader(io.StringIO(text, newline=""))][1:], page, strict=True):
        fields = dict(zip(CSV_FIELDS, row, strict=True))
        fields |= {
            name: escape_cell(fields[name]) for name in ("caller_name", "sip_call_id", "pbx_call")
        }
        fields |= {
            "started_at": "2027-01-15T08:00:00.500000+00:00",
            "flagged": bool(fields["flagged"]),
        }
        expected = ["" if value is None else str(value) for value in fields.values()]
        assert actual == [*expected, "2027-01-15 13:00:00", "Asia/Karachi"]
