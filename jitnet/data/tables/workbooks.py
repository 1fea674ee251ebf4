"""A sheet of an Excel or OpenDocument workbook as a table."""

import datetime
import math
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError

import numpy as np

from jitnet.core.errors import FileFormatError, UnknownNameError
from jitnet.core.registry import suggest
from jitnet.data.tables import cells
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.durations import duration_text
from jitnet.data.tables.layout import first_filled, layout_of
from jitnet.data.tables.odd_rows import without_other_rows
from jitnet.data.tables.sheet_formats import Formats, Place, read_formats
from jitnet.data.tables.table import Column, Table
from jitnet.data.tables.wide import text_column
from jitnet.storage.files import PathLike, explained

MAGIC = (b"PK\3\4", b"\xd0\xcf\x11\xe0")


class _Shown(NamedTuple):
    """A number whose format adds to its meaning."""

    number: float
    text: str


_Cell = str | float | _Shown


def _cell(value: Any, number_format: str | None) -> _Cell:
    if isinstance(value, datetime.timedelta):
        return _Shown(value.total_seconds(), duration_text(value.total_seconds()))
    if type(value) not in (int, float):
        return str(value).strip()
    if number_format == "%":
        percent = float(f"{100 * value:.15g}")  # 0.07 × 100 is not 7 in floating point
        return _Shown(percent, f"{cells.number_text(percent)}%")
    if number_format and value >= 0 and value % 1 == 0:
        return _Shown(value, f"{value:.0f}".zfill(len(number_format)))
    return float(value)


def _text(cell: _Cell) -> str:
    return cells.number_text(cell) if isinstance(cell, float) else cell if isinstance(cell, str) else cell.text


def _column(name: str, given: Sequence[_Cell], decimal: str) -> Column:
    """The decimal mark applies only to the numbers that were typed as text."""
    stored = np.array([math.nan if isinstance(c, str) else c if isinstance(c, float) else c.number for c in given])
    column = text_column(name, ["" if isinstance(c, float) else _text(c) for c in given], decimal, keeps_spelling=True)
    return replace(column, numbers=np.where(np.isnan(stored), column.numbers, stored))


@dataclass(frozen=True)
class _Sheet:
    """Its rows begin at the sheet's first, so that a line's number is its row's, and at its first column in use."""

    source: str
    remark: str
    rows: list[list[_Cell]]
    merged: list[tuple[Place, Place]]
    has_formats: bool


def _sheet_name(path: PathLike, book: Any, wanted: str | None) -> tuple[str, str]:
    """The sheet of this name, or the first that is shown and has cells; and a remark if there was a choice."""
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    sheets = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
    names = [each.name for each in sheets]
    if wanted is not None:
        if not (found := [name for name in names if cells.name_key(name) == cells.name_key(wanted)]):
            raise UnknownNameError(f"{path} has no sheet {wanted!r}. {suggest(wanted, names)}")
        return found[0], ""
    for name in (each.name for each in sheets if each.visible == SheetVisibleEnum.Visible):
        if book.get_sheet_by_name(name, load_merged_cells=False).height > 1:
            remark = f"the sheet {name!r} of {len(names)}, unless you name another with --sheet"
            return name, remark if len(names) > 1 else ""
    raise FileFormatError(f"{path} has no sheet with rows of data.")


def _open_sheet(path: PathLike, wanted: str | None) -> _Sheet:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with explained("read", path), open(path, "rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        name, remark = _sheet_name(path, book, wanted)
        formats = (found := read_formats(path, name)) or Formats()
        sheet = book.get_sheet_by_name(name, load_merged_cells=not formats.is_open_document)
    except (CalamineError, zipfile.BadZipFile, ParseError) as error:
        raise FileFormatError(
            f"{path} cannot be read as a workbook ({error}). If it is a zip archive, unpack it."
        ) from None
    top, left = sheet.start or (0, 0)
    rows: list[list[_Cell]] = [[""] * sheet.width for _ in range(top)]
    for down, row in enumerate(sheet.to_python(), top):
        rows.append([_cell(value, formats.numbers.get((down, across))) for across, value in enumerate(row, left)])
    merged = [
        ((first[0], first[1] - left), (last[0], last[1] - left))
        for first, last in (formats.merged if formats.is_open_document else sheet.merged_cell_ranges or ())
        if first[0] < len(rows) and 0 <= first[1] - left < sheet.width
    ]
    return _Sheet(f"{path}, sheet {name!r}", remark, rows, merged, found is not None)


def _count_filled(row: list[_Cell]) -> int:
    return len(row) - row.count("")


def _fill_down(sheet: _Sheet) -> None:
    """A row with no cell of its own stays empty, since it only makes the row above it taller."""
    is_used = [_count_filled(row) > 0 for row in sheet.rows]
    for (top, left), (bottom, _) in sheet.merged:
        for down in range(top + 1, min(bottom + 1, len(is_used))):
            if is_used[down]:
                sheet.rows[down][left] = sheet.rows[top][left]


def _fill_across(sheet: _Sheet, first_row: int) -> None:
    """Only in the rows of data, so that titles and headings stay what they are."""
    for (top, left), (bottom, right) in sheet.merged:
        for row in sheet.rows[max(top, first_row) : bottom + 1] if right > left else ():
            if _count_filled(row) > 1:
                row[left : right + 1] = [row[left]] * len(row[left : right + 1])


def _refuse_mixed_percentages(table: Table) -> None:
    """Without its format, a stored 0.12 may be 12% or 0.12%."""
    for column in table.columns:
        is_typed = column.each_text(
            lambda text: not math.isnan(cells.plain_number(text[:-1])) and text[-1] == "%", False
        )
        if is_typed.any() and (np.abs(column.numbers) > 0).any():
            raise FileFormatError(
                f"In {table.source}, the column {column.name!r} has stored numbers, and percentages as text: "
                f"{table.name_cells(column, is_typed)}. Save the workbook as .xlsx, whose number formats can be read."
            )


def read_sheet(path: PathLike, style: TextStyle, known_names: Sequence[str], usual_decimal: str | None) -> Table:
    """For the last two, see `find_layout`."""
    _fill_down(sheet := _open_sheet(path, style.sheet))
    if not (numbered := first_filled((line, [*map(_text, row)]) for line, row in enumerate(sheet.rows))):
        raise FileFormatError(f"{sheet.source} is empty.")
    typed = [(line, [cell for cell in sheet.rows[line] if isinstance(cell, str)]) for line, _ in numbered]
    layout = layout_of(sheet.source, numbered, "", style, known_names, usual_decimal, typed)
    _fill_across(sheet, layout.first_line)
    by_column = list(zip(*sheet.rows[layout.first_line :], strict=True))
    while len(by_column) > len(layout.names) and not _count_filled(list(by_column[-1])):
        by_column.pop()
    names = layout.names + [f"column{index}" for index in range(len(layout.names), len(by_column))]
    table = Table(
        sheet.source,
        [_column(name, given, layout.decimal) for name, given in zip(names, by_column, strict=True)],
        np.arange(len(by_column[0])),
        lambda record: f"line {layout.first_line + 1 + record}",
        layout.has_header,
        layout.decimal,
        remark=sheet.remark,
        shows_decimal=layout.shows_decimal,
    )
    if not sheet.has_formats:
        _refuse_mixed_percentages(table)
    none = np.zeros(len(table), bool)
    return without_other_rows(table, layout, none, none, layout.rows_above)
