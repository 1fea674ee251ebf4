"""A sheet of an Excel or OpenDocument workbook as CSV, so that titles, totals and gaps mean what they mean there."""

import csv
import datetime
from pathlib import Path
from typing import Any

from jitnet.core.errors import FileFormatError, UnknownNameError
from jitnet.core.registry import suggest
from jitnet.data.tables import cells
from jitnet.storage.files import PathLike, explained

MAGIC = (b"PK\3\4", b"\xd0\xcf\x11\xe0")


def _text(cell: Any) -> str:
    if isinstance(cell, datetime.timedelta):
        cell = cell.total_seconds()
    return cells.number_text(cell) if isinstance(cell, float) else str(cell)


def sheet_as_csv(path: PathLike, wanted: str | None, out: Path) -> tuple[str, list[str]]:
    """Write the sheet of this name, or the first that is shown and has cells. Returns its name, and all the sheets'."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        with explained("read", path), open(path, "rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        names = [each.name for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
        if wanted is None:
            shown = (each.name for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible)
            filled = (name for name in shown if name in names and book.get_sheet_by_name(name).height > 1)
            name = next(filled, None)
        else:
            name = next((name for name in names if cells.name_key(name) == cells.name_key(wanted)), None)
            if name is None:
                raise UnknownNameError(f"{path} has no sheet {wanted!r}. {suggest(wanted, names)}")
        if name is None:
            raise FileFormatError(f"{path} has no sheet with rows of data.")
        sheet = book.get_sheet_by_name(name)
        (above, _), rows = sheet.start or (0, 0), sheet.to_python()
    except CalamineError as error:
        raise FileFormatError(
            f"{path} cannot be read as a workbook ({error}). If it is a zip archive, unpack it."
        ) from None
    with explained("write", out), open(out, "w", encoding="utf-8", newline="") as file:
        # Empty rows stay, so that a line's number is its row's
        csv.writer(file, lineterminator="\n").writerows([*[[]] * above, *([*map(_text, row)] for row in rows)])
    return name, names
