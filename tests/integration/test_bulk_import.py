"""Bulk import of customers from CSV files and Excel workbooks."""

import csv
import io
import tracemalloc
import zipfile
from datetime import datetime
from functools import partial
from pathlib import Path

import openpyxl
import pytest

from agent.errors import InputError
from agent.evaluation.trials import read_labels
from agent.identifiers import parse_id, parse_phone_number
from agent.service import bulk_import, pilot, provisioning, speakers
from agent.spreadsheets import read_spreadsheet
from agent.store.speakers import list_speakers
from tests.support import read_audit, run_cli

EXPECTED_SPEAKERS = [("0012345", ("+923001234567",)), ("3520212345671", ("+923119876543",))]


def import_spreadsheet(store, path, *columns):
    with bulk_import.open_import(store, path, *columns) as spreadsheet:
        batches = [
            *spreadsheet.process_batches(
                partial(provisioning.invite_speakers, store, "test", store.clock() + 60)
            )
        ]
    return [[item for batch in batches for item in batch[index]] for index in (0, 1)]


def list_stored_speakers(store):
    return [(speaker.id, speaker.phones) for speaker in list_speakers(store)]


@pytest.mark.parametrize(
    "text",
    [
        "id,phone\n0012345,03001234567\n3520212345671,any\n",
        "\ufeffID;Phone Number\r\n0012345;3001234567\r\n;\r\n35202-1234567-1;ANY\r\n",
        "Customers, March\n\nName\tMobile\tCNIC\n"
        'A\t+92 300 1234567\t="0012345"\nB\tany\t۳۵۲۰۲۱۲۳۴۵۶۷۱\n',
        'sep=,\n"id", "phone"\n"0012345", "0300-1234567"\n3520212345671,any',
    ],
    ids=["clean", "semicolons", "title and tabs", "quoted"],
)
def test_import_reads_excel_csv_dialects(store, tmp_path, text):
    (tmp_path / "in.csv").write_text(text, "utf-8")
    results, _ = import_spreadsheet(store, tmp_path / "in.csv")
    assert [len(result.code) for result in results] == [8, 8]
    assert [(s.id, s.phones, s.any_phone) for s in list_speakers(store)] == [
        ("0012345", ("+923001234567",), False),
        ("3520212345671", (), True),
    ]


def test_import_reports_invalid_rows_and_stores_valid_rows(store, tmp_path):
    rows = [
        "3.52E+12,any",
        "1111,9.23E+11",
        "2222,",
        "3333,any",
        "3333,any",
        "12,any",
        "4444,alice",
    ]
    (tmp_path / "in.csv").write_text("\n".join(["id,phone", *rows]))
    errors = dict(import_spreadsheet(store, tmp_path / "in.csv")[1])
    expected = {
        2: "'3.52E+12' has been rounded",
        3: "'9.23E+11' has been rounded",
        4: "no phone",
        6: "line 5",
        7: "4 to 20",
        8: "'alice'",
    }
    assert errors.keys() == expected.keys()
    assert all(expected[line] in message for line, message in errors.items())
    assert [speaker.id for speaker in list_speakers(store)] == ["3333"]


@pytest.mark.parametrize("row_count", [20, 501, 9000])
@pytest.mark.parametrize("later_row", ["", '1400,any,pipe 5"', '1400,any,"Garden East'])
def test_unclosed_quote_aborts_import(tmp_path, row_count, later_row):
    lines = [f"{2000 + n},any,Street {n}" for n in range(row_count)]
    lines[0], lines[9] = '1000,any,"Gulshan House', later_row
    (tmp_path / "in.csv").write_text("\n".join(["id,phone,address", *lines]))
    with pytest.raises(InputError, match=r"line 2: a quote .* is not closed"):
        list(read_spreadsheet(tmp_path / "in.csv", {"id": "id", "phone": "phone"}))


def test_multiline_address_is_one_cell(tmp_path):
    text = 'id,phone,address\n1000,any,"House 5,\nF-7, Islamabad, Pakistan"\n1001,any,"The" Mall\n'
    (tmp_path / "in.csv").write_text(text)
    assert [
        cells["id"]
        for _, cells in list(read_spreadsheet(tmp_path / "in.csv", {"id": "id", "phone": "phone"}))
    ] == [
        ["1000"],
        ["1001"],
    ]


@pytest.mark.parametrize("database_url", [None])
@pytest.mark.parametrize(
    ("encoding", "separator"), [("cp1252", ","), ("cp1256", ";"), ("utf-16", "\t"), ("utf-8", ",")]
)
def test_import_detects_encoding_and_separator(store, tmp_path, encoding, separator):
    name = "Zoë" if encoding == "cp1252" else "احمد"
    rows = [
        ["Name", "ID", "Phone"],
        [name, "0012345", "0300\xa01234567"],
        [name, "35202–1234567–1", "0311–9876543"],
    ]
    (tmp_path / "in.txt").write_bytes("\r\n".join(map(separator.join, rows)).encode(encoding))
    assert import_spreadsheet(store, tmp_path / "in.txt")[1] == []
    assert list_stored_speakers(store) == EXPECTED_SPEAKERS


@pytest.mark.parametrize("database_url", [None])
def test_import_reads_formatted_values_from_every_worksheet(store, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    for rows in ([[12345, 3001234567]], [[3520212345671, 923119876543.0], [10**17 + 1, "any"]]):
        worksheet = workbook.create_sheet()
        for row in [["Customers"], ["CNIC", "Mobile"], *rows]:
            worksheet.append(row)
    workbook.worksheets[1]["A3"].number_format = "0000000"
    workbook.save(tmp_path / "in.XLSX")
    (row_error,) = import_spreadsheet(store, tmp_path / "in.XLSX")[1]
    assert "rounded" in row_error.message
    assert list_stored_speakers(store) == EXPECTED_SPEAKERS


@pytest.mark.parametrize("separator", ["\u2011", "\u2013", "\u200f-\u200e", "\u2212", "\xa0"])
def test_unicode_ids_and_phone_numbers_are_normalised(separator):
    assert parse_id(f"\u202a35202{separator}1234567{separator}1\u202c") == "3520212345671"
    for template in ("+92 300{}1234567", "۰۳۰۰{}۱۲۳۴۵۶۷", "(0300){}1234567"):
        assert parse_phone_number(f"\u2066{template.format(separator)}\u2069") == "+923001234567"


def test_batched_import_matches_codes_and_detects_duplicates(store, tmp_path):
    rows = [f"{10000 + n},0300{1000000 + n}" for n in [*range(2500), *range(0, 2500, 50)]]
    (tmp_path / "in.csv").write_text("\n".join(["id,phone", *rows]))
    results, row_errors = import_spreadsheet(store, tmp_path / "in.csv")
    assert (len(results), sorted(line for line, _ in row_errors)) == (2500, [*range(2502, 2552)])
    assert all(
        provisioning.is_code_valid(store, store.get_ref(invitation.speaker_id), code)
        for invitation, code in results[::100]
    )
    assert list_stored_speakers(store)[7] == ("10007", ("+923001000007",))


@pytest.mark.parametrize("database_url", [None])
def test_import_column_expiry_and_dry_run_options(store, tmp_path):
    run_command = partial(run_cli, store.settings.data_dir, "speakers")
    (path := tmp_path / "in.csv").write_text(
        "Account,CNIC,Cell #\n1234,3520212345671,03001234567\n"
    )
    assert "--id-column" in run_command("import", path, "--phone-column", "cell").stderr
    column_options = ("--id-column", "account", "--phone-column", "Cell #")
    (row,) = csv.DictReader(
        io.StringIO(run_command("import", path, *column_options, "--days", 14).stdout)
    )
    assert (row["id"], row["phone"]) == ("1234", "+923001234567")
    assert (datetime.fromisoformat(row["expires_at"]) - datetime.now().astimezone()).days == 13

    path.write_text("id,phone\n1234,03119876543\n9999,03119876543\n")
    for flags, phone in ((["--dry-run"], "+923001234567"), ([], "+923119876543")):
        result = run_command("import-phones", path, *flags)
        assert (result.returncode, result.stdout) == (
            2,
            "id,old,new\n1234,+923001234567,+923119876543\n",
        )
        assert "line 3: there is no speaker 9999" in result.stderr
        assert list_stored_speakers(store) == [("1234", (phone,))]
    assert [e.detail for e in read_audit(store, "1234") if e.action == "phones"] == [
        "*********6543; was *********4567"
    ]


def test_import_refuses_an_id_that_may_have_lost_its_leading_zeros(store, tmp_path):
    provisioning.invite_speaker(store, "test", provisioning.Invitation("0054321", any_phone=True))
    speakers.opt_out_speaker(store, "test", "0054321")
    rows = ["54321,any", "7777,any", "00007777,any", "8888,any", "08888,alice", "54322,any"]
    (tmp_path / "in.csv").write_text("\n".join(["id,phone", *rows]))
    errors = dict(import_spreadsheet(store, tmp_path / "in.csv")[1])
    assert errors.keys() == {2, 3, 5, 6}
    assert errors[2].startswith("ID 54321 may be 0054321, which is stored,")
    assert errors[3].startswith("ID 7777 may be 00007777, which is on line 4,")
    assert errors[5].startswith("ID 8888 may be 08888, which is on line 6,")
    assert {speaker.id for speaker in list_speakers(store)} == {"0054321", "00007777", "54322"}


@pytest.mark.parametrize("database_url", [None])
def test_import_phones_needs_exact_ids_for_an_ambiguous_id(store, tmp_path):
    for speaker_id in ("12345", "0012345"):
        provisioning.invite_speaker(
            store, "test", provisioning.Invitation(speaker_id, any_phone=True)
        )
    (path := tmp_path / "in.csv").write_text("id,phone\n12345,03001234567\n")
    run_command = partial(run_cli, store.settings.data_dir, "speakers", "import-phones", path)
    result = run_command()
    assert (result.returncode, result.stdout) == (2, "id,old,new\n")
    assert "--exact-ids" in result.stderr
    assert run_command("--exact-ids").returncode == 0
    assert list_stored_speakers(store) == [("0012345", ()), ("12345", ("+923001234567",))]


@pytest.mark.parametrize("database_url", [None])
def test_pilot_import_needs_exact_ids_for_an_ambiguous_id(store, tmp_path, monkeypatch):
    provisioning.invite_speaker(store, "test", provisioning.Invitation("0012345", any_phone=True))
    callers = []
    monkeypatch.setattr(pilot, "label_call", lambda *arguments: callers.append(arguments[-1]))
    (path := tmp_path / "in.csv").write_text("call,caller\na,12345\nb,0012345\nc,other\n")
    assert "12345 may be 0012345" in dict(pilot.import_labels(store, "test", path))[2]
    assert callers == ["0012345", "other"]
    assert not any(dict(pilot.import_labels(store, "test", path, exact_ids=True)).values())


def test_group_labels_need_a_row_for_the_zero_padded_id(tmp_path):
    (path := tmp_path / "labels.csv").write_text("id,sex\n12345,f\n")
    with pytest.raises(InputError, match=r"line 2: ID 12345 may be 0012345.* add a row for"):
        read_labels(path, {"12345", "0012345"})
    path.write_text("id,sex\n12345,f\n0012345,\n")
    assert read_labels(path, {"12345", "0012345"}) == {"women": {"12345"}}


def write_workbook(path: Path, row_xml: str) -> Path:
    """Write a workbook with a header row, followed by `row_xml`."""
    workbook, buffer = openpyxl.Workbook(), io.BytesIO()
    workbook.active.append(["id", "phone"])
    workbook.save(buffer)
    with (
        zipfile.ZipFile(buffer) as source,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as output,
    ):
        for name in source.namelist():
            xml = source.read(name).decode()
            output.writestr(name, xml.replace("</sheetData>", f"{row_xml}</sheetData>"))
    return path


@pytest.mark.parametrize(
    ("row_xml", "message"),
    [
        ('<row r="2"><c t="s"><v>99</v></c></row>', "is damaged after line 1"),
        ('<row r="2"><c s="99"><v>1234</v></c></row>', "is damaged after line"),
        ('<row r="2000000000"><c><v>1234</v></c></row>', "above Excel's limit"),
    ],
    ids=["string index", "style index", "row number"],
)
def test_malformed_workbook_raises_input_error(tmp_path, monkeypatch, row_xml, message):
    monkeypatch.setattr("agent.spreadsheets.MAX_WORKSHEET_ROWS", 1000)
    with pytest.raises(InputError, match=message):
        list(read_spreadsheet(write_workbook(tmp_path / "in.xlsx", row_xml), {"id": "id"}))


def test_400_digit_cell_is_rejected_as_rounded(tmp_path):
    path = write_workbook(tmp_path / "in.xlsx", f'<row r="2"><c><v>{"1" * 400}</v></c></row>')
    ((_, cells),) = read_spreadsheet(path, {"id": "id"})
    with pytest.raises(InputError, match=r"E\+399' has been rounded"):
        parse_id(cells["id"][0])


@pytest.mark.parametrize(
    ("limit_name", "message"),
    [("MAX_FILE_BYTES", r"unzips to over \d+ GB"), ("_RATIO_EXEMPT_BYTES", "100 times its size")],
)
def test_zip_bomb_is_rejected(tmp_path, monkeypatch, limit_name, message):
    path = write_workbook(tmp_path / "in.xlsx", " " * 2_000_000)
    assert list(read_spreadsheet(path, {"id": "id"})) == []
    monkeypatch.setattr(f"agent.spreadsheets.{limit_name}", 1_000_000)
    with pytest.raises(InputError, match=message):
        list(read_spreadsheet(path, {"id": "id"}))


@pytest.mark.parametrize("cell", ["1,", '"1\n",'], ids=["one line", "many lines"])
def test_overlong_row_is_rejected_without_loading(tmp_path, monkeypatch, cell):
    monkeypatch.setattr("agent.spreadsheets._SAMPLE_BYTES", 1000)
    monkeypatch.setattr("agent.spreadsheets.MAX_ROW_CHARACTERS", 1000)
    (path := tmp_path / "in.csv").write_text("id,phone\n1234,any\n" + cell * 1_000_000)
    rows = read_spreadsheet(path, {"id": "id"})
    next(rows)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="line 3: the row has over 1,000 characters"):
            next(rows)
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()
