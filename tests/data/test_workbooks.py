"""A sheet means what it shows."""

import datetime
import zipfile

import numpy as np
import openpyxl
import pytest

import jitnet as jn
from jitnet.data.tables import workbooks
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.conventions import Conventions
from jitnet.data.tables.files import TableFile
from jitnet.data.tables.reading import as_numbers
from tests.data.support import as_read, fitted


@pytest.fixture
def workbook(tmp_path):
    def save(rows, merged=(), formats=None):
        book = openpyxl.Workbook()
        sheet = book.create_sheet("Data")
        for row in rows:
            sheet.append([None, *row])
        for cells in merged:
            sheet.merge_cells(cells)
        for cell, code in (formats or {}).items():
            sheet[cell].number_format = code
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return save


def read(path, **style):
    (table,) = TableFile(path, TextStyle(**style)).pieces()
    return table


def texts(table):
    return {column.name: [*map(column.text_at, range(len(table)))] for column in table.columns}


def numbers(table, name):
    return as_numbers(table[name], table.decimal, ()).values.tolist()


def test_a_merged_cell_fills_its_range_but_a_title_stays_a_title(workbook):
    rows = [["Harvest"], ["farm", "spring", "autumn"], ["north", 1, 2], [None, 3], ["south", 5, 6], [], [None, 7, 8]]
    table = read(workbook([*rows, ["Checked in May"]], ["B1:D1", "B3:B4", "C4:D4", "B5:B7", "B8:D8"]))
    assert texts(table) == {
        "farm": ["north", "north", "south", "south", "Checked in May"],
        "spring": ["1", "3", "5", "7", ""],
        "autumn": ["2", "3", "6", "8", ""],
    }


def test_names_that_are_merged_over_two_rows(workbook):
    rows = [["farm", "yield"], [None, "spring", "autumn"], *(["north", index, 2.5] for index in range(6))]
    assert read(workbook(rows, ["B1:B2", "C1:D1"])).names == ["farm", "spring", "autumn"]


def test_the_decimal_mark_applies_to_text_and_not_to_stored_numbers(workbook):
    path = workbook([["a", "b"], ["1,250", 1.125], ["2,500", 2.375], [3.125, 4]])
    table = read(path, decimal=",")
    assert (numbers(table, "a"), numbers(table, "b")) == ([1.25, 2.5, 3.125], [1.125, 2.375, 4])
    assert numbers(read(path, decimal="."), "a") == [1250, 2500, 3.125]
    with pytest.raises(jn.FileFormatError, match=r"line 2 has '1,250'.*--decimal"):
        read(path)


def test_a_number_is_what_its_format_shows(workbook):
    rows = [["rate", "zip", "y"], *([rate, 2134, 1.5] for rate in (0.07, "7%", 7, 0.125, 7))]
    path = workbook(rows, formats={"B2": "0%", "B4": '0"%"', "B5": "[Red]0.0%", "C2": "00000"})
    table, inputs = fitted(path)
    assert (numbers(table, "rate"), table["zip"].text_at(0)) == ([7, 7, 7, 12.5, 7], "02134")
    assert as_read(inputs, path)[0] == [[7, 7, 7, 12.5, 7]]
    earlier = inputs.model_copy(update={"conventions": Conventions()})
    assert as_read(earlier, path)[0] == [[0.07, 7, 7, 0.125, 7]]


def test_mixed_percentages_are_refused_where_the_formats_cannot_be_read(workbook, monkeypatch):
    monkeypatch.setattr(workbooks, "read_formats", lambda path, sheet: None)
    with pytest.raises(jn.FileFormatError, match=r"line 3 has '7%'. Save the workbook as \.xlsx"):
        read(workbook([["rate", "y"], [0.07, 1], ["7%", 2]]))


@pytest.mark.parametrize("cell", ["a;b", "a|b", "a\tb", 'a,"b', "1 2 3", "a\n1,2\n3,4\n5,6"])
def test_no_text_splits_a_cell(cell, workbook):
    assert texts(read(workbook([["x;y", "n"], *[[cell, 1]] * 9]))) == {"x;y": [cell] * 9, "n": ["1"] * 9}


def test_durations_and_error_values(workbook):
    table = read(workbook([["span", "n"], [datetime.timedelta(hours=26.5), "#DIV/0!"], [datetime.timedelta(0), 2]]))
    np.testing.assert_equal((numbers(table, "span"), numbers(table, "n")), ([95_400, 0], [np.nan, 2]))


def test_open_document(tmp_path):
    def cell(text, kind="string", value=None, more=""):
        value = "" if value is None else f'office:value="{value}"'
        return f'<table:table-cell office:value-type="{kind}" {value} {more}><text:p>{text}</text:p></table:table-cell>'

    rows = [
        cell("farm") + cell("a") + cell("b"),
        cell("north", more='table:number-rows-spanned="2"')
        + cell("7%", "percentage", 0.07, 'table:number-columns-repeated="2"'),
        "<table:covered-table-cell/>" + cell("9%") + cell("008", "float", 8),
    ]
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    with zipfile.ZipFile(path := tmp_path / "book.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {spaces}><office:body><office:spreadsheet><table:table table:name="Data">'
            + "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
            + "</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    assert texts(read(path)) == {"farm": ["north", "north"], "a": ["7%", "9%"], "b": ["7%", "008"]}
