"""Tables as people save them, and what their columns are taken for."""

import csv
import gzip

import duckdb
import numpy as np
import pytest

import jitnet as jn
from jitnet.data.tables import cells, files
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.features import TableInputs
from jitnet.data.tables.frames import from_python
from jitnet.data.tables.roles import role_of
from jitnet.data.tables.table import joined
from tests.cli.support import NAMES, as_text, sales

ROWS = sales(60)
CLEAN = as_text([NAMES, *ROWS])
LINES = CLEAN.splitlines(keepends=True)


def changed(column, change):
    return [NAMES, *([*row[:column], change(row[column]), *row[column + 1 :]] for row in ROWS)]


def read(tmp_path, contents, name="sales [1].csv", **style):
    (tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return joined(files.TableFile(tmp_path / name, TextStyle(**style)).pieces())


def matrix(table, **style):
    roles = {column.name: role_of(table, column, TextStyle(**style)) for column in table.columns}
    return TableInputs.fit(table, roles, np.arange(len(table)), TextStyle(**style)).matrix(
        table, TextStyle(**style), "float64"
    )


SAVED = {
    "BOM": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "tabs": as_text([NAMES, *ROWS], "\t"),
    "quotes": as_text([NAMES, *ROWS], quoting=csv.QUOTE_ALL),
    "semicolons and decimal commas": as_text([NAMES, *ROWS], ";").replace(".", ","),
    "quoted decimal commas": as_text([[cell.replace(".", ",") for cell in row] for row in (NAMES, *ROWS)]),
    "declared separator": "sep=|\n" + as_text([NAMES, *ROWS], "|"),
    "titles": "Sales, by order\n\nExported,2024-05-01,,,,,,\n" + CLEAN,
    "groups above the names": "Order,,,Item,,,Result,\n" + CLEAN,
    "empty rows": "".join([*LINES[:5], "\n", "   \n", ",,,,,,,\n", *LINES[5:], ",,,,,,,\n\n"]),
    "two tables": "".join([*LINES[:30], "\nSecond half,,,,,,,\n", LINES[0], *LINES[30:]]),
    "a total and no last line end": CLEAN + "Total,,,300,,,12345,",
    "trailing columns": CLEAN.replace("\n", ",,\n"),
    "spaces": as_text([[f" {cell}  " for cell in row] for row in (NAMES, *ROWS)]),
    "spaces after commas": "\n".join(", ".join(f'"{cell}"' for cell in row) for row in (NAMES, *ROWS)),
    **{f"{mark!r} for missing": CLEAN.replace("NA", mark) for mark in ("", "?", "***", "null", "-")},
    "one column with decimal commas": as_text(changed(3, lambda cell: cell.replace(".", ",")), ";"),
    "units": as_text(changed(3, lambda cell: f"{cell} m²")),
    "currency": as_text(changed(6, lambda cell: f"${float(cell):,.2f}")),
    "day-first dates": as_text(changed(1, lambda cell: ".".join(cell.split("-")[::-1]))),
    "month-first dates": as_text(changed(1, lambda cell: f"{int(cell[5:7])}/{int(cell[8:])}/{cell[2:4]}")),
    "other spellings": CLEAN.replace("north", "North", 1).replace("süd", "su\u0308d", 2).replace("high", "high.", 1),
}


@pytest.mark.parametrize("piece_size", [300, 1 << 20])
@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it_reads_as_the_clean_one(how, piece_size, tmp_path, monkeypatch):
    expected = matrix(read(tmp_path, CLEAN))
    monkeypatch.setattr(files, "_PIECE_CHARACTERS", piece_size)
    table = read(tmp_path, SAVED[how])
    assert table.names == NAMES
    np.testing.assert_array_equal(matrix(table), expected)


def test_parquet_python_and_other_encodings_read_alike(tmp_path, monkeypatch):
    expected = matrix(read(tmp_path, CLEAN, "clean.csv"))
    duckdb.connect().read_csv(str(tmp_path / "clean.csv"), na_values="NA").write_parquet(str(tmp_path / "t.parquet"))
    monkeypatch.setattr(files, "_PIECE_CELLS", 100)
    tables = [
        read(tmp_path, (tmp_path / "t.parquet").read_bytes()),
        from_python([dict(zip(NAMES, row, strict=True)) for row in ROWS]),
        *(read(tmp_path, CLEAN.encode(encoding), encoding=encoding) for encoding in ("cp1252", "utf-16")),
    ]
    for table in tables:
        np.testing.assert_array_equal(matrix(table), expected)


def test_a_table_without_a_header_keeps_its_first_row(tmp_path):
    table = read(tmp_path, as_text(ROWS))
    assert (table.has_header, len(table), table[-1].name) == (False, len(ROWS), "column7")
    assert not read(tmp_path, "a,x\nb,y\na,y\n").has_header
    assert read(tmp_path, "kind,colour\nb,y\na,y\n").names == ["kind", "colour"]
    assert read(tmp_path, "400,402,kind\n0.5,0.7,u\n0.1,0.2,v\n").names[0] == "400"
    assert read(tmp_path, "sky,wind,play\nsun,wind,no\nsun,calm,no\n").names[0] == "sky"
    assert len(read(tmp_path, "1,\n2,3\n4,5\n")) == len(read(tmp_path, "k,n\nTotal,1\nPartial,2\nTotal,3\n")) == 3
    assert read(tmp_path, "name,2019,2020,2021\nx,1.5,2,3\ny,2,1,5\n").names[1] == "2019"


def test_the_features_are_what_the_docs_say(tmp_path):
    table, style = read(tmp_path, "n,c\n1,a\n3,b\n,b\n100,z\n"), TextStyle()
    roles = {column.name: role_of(table, column, style) for column in table.columns}
    fitted_on_three = TableInputs.fit(table, roles, np.arange(3), style)
    assert fitted_on_three.matrix(table, style, "float64").tolist() == [[-1, 0, 1], [1, 0, 0], [0, 1, 0], [98, 0, -1]]


def test_na_is_a_region_among_regions():
    assert from_python({"a": ["EU", "NA", "AS", ""]})[0].categories(())[0].tolist() == [0, 1, 2, -1]


def test_roles():
    count = 40
    table = from_python(
        {
            "Unnamed: 0": np.arange(count) * 2,
            "row": np.arange(count),
            "key": [f"k{index}" for index in range(count)],
            "review": [f"it was the best of {index}" for index in range(count)],
            "same": [7] * count,
            "nothing": [None] * count,
            "year": np.arange(count) + 1980,
            "store_id": np.arange(count) % 4,
            "doors": ["2", "4", "5more", "3"] * 10,
            "when": [f"{1 + index % 28} Feb 2021 3:{index:02} PM" for index in range(count)],
            "clock": [f"{index // 2}:{index:02}" for index in range(count)],
            "month": [f"Jan-{index:02}" for index in range(count)],
        }
    )
    roles = [role_of(table, column, TextStyle()) for column in table.columns]
    assert [role.remark.split(",")[0] for role in roles[:6]] == ["an ID"] * 3 + ["", "constant", "empty"]
    assert roles[3].kind == "text"
    assert [role.kind for role in roles[6:]] == ["number", "category", "category", *["date"] * 3]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (
            "Title\n\n" + "".join(LINES[:9]) + '\n1,2024-01-01,"a\nb",5,1,NZ,1,low\n1,2024-01-01,a,5 kg,1,NZ,1,low\n',
            "'size' holds numbers, but line 15 has '5 kg'",
        ),
        (CLEAN.replace("2024-01-04", "2024-13-04"), "holds dates, but line 3 has '2024-13-04'"),
        (CLEAN.replace('"', "", 2), "has more cells than the table's 8 columns. Put quotes"),
        (CLEAN[:-12], "line 61 has fewer cells"),
        (CLEAN.encode("latin-1"), "not UTF-8 text.*--encoding"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-30], "damaged or incomplete gzip"),
        ("a;b\n1,234;1\n987;2\n", "line 2 has '1,234'.*--decimal"),
        ("a,b\n01/02/2024,1\n03/04/2024,2\n", "line 2 has '01/02/2024'.*--date-order"),
        ("a;b\n987;1\n1.234;2\n", "line 3 has '1.234'.*--decimal"),
        ('a,b\n1,x\n2,"\n3,x\n4,x\n5,"\n6,x\n', "quote in line 3 swallows"),
        (LINES[0], "no rows of data"),
        ("", "is empty"),
        (b"PK\3\4", "cannot be read as a workbook"),
        (b"PAR1 and no more", "cannot be read as a table"),
    ],
)
def test_what_is_unclear_is_refused_with_its_place_and_the_mend(contents, message, tmp_path):
    with pytest.raises(jn.JitnetError, match=message):
        matrix(read(tmp_path, contents))


def test_options_settle_what_is_unclear(tmp_path):
    assert read(tmp_path, "a;b\n1,234;1\n987;2\n", decimal=",")["a"].numbers.tolist() == [1.234, 987]
    assert matrix(read(tmp_path, "a\n-999\n1\n3\nunk\n"), missing=("-999", "unk"))[:, 0].tolist() == [0, -1, 1, 0]


@pytest.mark.parametrize(
    ("text", "decimal", "number"),
    [
        ("1,234.5", ".", 1234.5),
        ("1.234,5", ",", 1234.5),
        ("1 234,5 €", ",", 1234.5),
        ("(12)", ".", -12),
        ("−7%", ".", -7),
    ],
)
def test_numbers_as_spreadsheets_show_them(text, decimal, number):
    assert cells.parse_number(text, decimal) == number
