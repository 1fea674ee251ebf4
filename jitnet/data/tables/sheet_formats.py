"""The cell formats that change what a sheet's cells mean, which calamine does not report."""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.etree import ElementTree

from jitnet.storage.files import PathLike

Place = tuple[int, int]  # a row and a column, from 0
_PERCENT_IDS = ("9", "10")  # of Excel's built-in formats
_LITERALS = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*]')


@dataclass
class Formats:
    """`numbers` has "%" for a percentage, and zeros such as "00000" for a number that is padded to their width."""

    numbers: dict[Place, str] = field(default_factory=dict)
    merged: list[tuple[Place, Place]] = field(default_factory=list)  # first and last cells, in OpenDocument only
    is_open_document: bool = False


def read_formats(path: PathLike, sheet: str) -> Formats | None:
    """None for Excel's binary workbooks, .xls and .xlsb."""
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        return None
    with archive:
        if "xl/workbook.xml" in archive.namelist():
            return Formats(dict(_excel_formats(archive, sheet)))
        return _open_document_formats(archive, sheet) if "content.xml" in archive.namelist() else None


def _local(name: str) -> str:
    return name.rpartition("}")[2]


def _attributes(element: ElementTree.Element) -> dict[str, str]:
    return {_local(key): value for key, value in element.items()}


def _meaning(code: str) -> str:
    shown = _LITERALS.sub("", code).partition(";")[0]
    return "%" if "%" in shown else shown if re.fullmatch("00+", code) else ""


def _excel_styles(archive: zipfile.ZipFile) -> dict[str, str]:
    """The meaning of each cell style that has one, by its index."""
    if "xl/styles.xml" not in archive.namelist():
        return {}
    root = ElementTree.fromstring(archive.read("xl/styles.xml"))
    meanings: dict[str | None, str] = dict.fromkeys(_PERCENT_IDS, "%")
    for each in root.iterfind("{*}numFmts/{*}numFmt"):
        meanings[each.get("numFmtId")] = _meaning(each.get("formatCode", ""))
    styles = enumerate(root.iterfind("{*}cellXfs/{*}xf"))
    return {str(index): meaning for index, each in styles if (meaning := meanings.get(each.get("numFmtId")))}


def _excel_part(archive: zipfile.ZipFile, sheet: str) -> str:
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet")
    ids = {each.get("name"): _attributes(each)["id"] for each in sheets}
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {each.get("Id"): each.get("Target", "") for each in links}
    return posixpath.normpath(posixpath.join("/xl", targets[ids[sheet]])).lstrip("/")


def _column_index(reference: str) -> int:
    letters = reference.upper().rstrip("0123456789")
    return sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters))) - 1


def _excel_formats(archive: zipfile.ZipFile, sheet: str) -> Iterator[tuple[Place, str]]:
    if not (styles := _excel_styles(archive)):
        return
    row = -1
    with archive.open(_excel_part(archive, sheet)) as part:
        for _, element in ElementTree.iterparse(part):
            if _local(element.tag) != "row":
                continue
            # A row or a cell without a reference follows the one before it.
            row, column = int(element.get("r", row + 2)) - 1, -1
            for cell in element:
                column = _column_index(reference) if (reference := cell.get("r")) else column + 1
                if meaning := styles.get(cell.get("s", "0")):
                    yield (row, column), meaning
            element.clear()


def _open_document_formats(archive: zipfile.ZipFile, sheet: str) -> Formats:
    found, row, is_wanted = Formats(is_open_document=True), 0, False
    with archive.open("content.xml") as part:
        for event, element in ElementTree.iterparse(part, ("start", "end")):
            if (event, _local(element.tag)) == ("start", "table"):
                row, is_wanted = 0, _attributes(element).get("name") == sheet
            elif (event, _local(element.tag)) == ("end", "table-row"):
                rows = range(row, row := row + int(_attributes(element).get("number-rows-repeated", 1)))
                if is_wanted:
                    _add_row(found, element, rows)
                element.clear()
    return found


def _add_row(found: Formats, element: ElementTree.Element, rows: range) -> None:
    column = 0
    for cell in element:
        own, shown = _attributes(cell), "".join(cell.itertext()).strip()
        columns = range(column, column := column + int(own.get("number-columns-repeated", 1)))
        meaning = "%" if own.get("value-type") == "percentage" else ""
        if own.get("value-type") == "float" and re.fullmatch(r"0\d+", shown):
            meaning = "0" * len(shown)
        if meaning:
            found.numbers |= {(down, across): meaning for down in rows for across in columns}
        height, width = (int(own.get(f"number-{axis}-spanned", 1)) for axis in ("rows", "columns"))
        if height * width > 1:
            found.merged += [((down, columns[0]), (down + height - 1, columns[0] + width - 1)) for down in rows]
