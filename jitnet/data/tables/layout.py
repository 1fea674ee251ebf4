"""Where the table lies in a text file or a sheet, judged by its first lines."""

import csv
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from jitnet.core.errors import FileFormatError
from jitnet.data.tables import cells
from jitnet.data.tables.cells import TextStyle

_SEPARATORS = "\t;,|"  # in order of preference, since a file with semicolons may have a comma in each number
_SPACED_CELL = re.compile(r'"[^"]*"|\S+')
_MOST_ROWS = 500
_MOST_ROWS_ABOVE = 50

Row = list[str]


@dataclass(frozen=True)
class Layout:
    separator: str
    first_line: int  # of the data, from 0
    names: list[str]
    has_header: bool
    decimal: str
    starts_with_values: bool  # whether the first column holds numbers or dates
    rows_above: int  # other than the header and empty ones
    shows_decimal: bool  # otherwise `decimal` is only the usual mark
    is_spaced: bool = False  # if so, the separator is what `with_tabs` makes of the spaces


def records(lines: Iterable[str], separator: str) -> Iterator[tuple[int, Row]]:
    """Each record, with the number of lines before it."""
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
    try:
        for row in reader:
            yield line, row
            line = reader.line_num
    except csv.Error as error:
        raise FileFormatError(
            f"The record at line {line + 1} cannot be read ({error}). Is a quote left open?"
        ) from None


def has_more_cells(row: Row, width: int) -> bool:
    return any(map(str.strip, row[width:]))


def first_filled(rows: Iterable[tuple[int, Row]]) -> list[tuple[int, Row]]:
    """As many of the numbered rows as it takes to find the layout, without the empty ones."""
    trimmed = ((line, [cell.strip() for cell in row]) for line, row in rows)
    return list(itertools.islice(((line, row) for line, row in trimmed if any(row)), _MOST_ROWS))


def _first_rows(text: str, separator: str) -> list[tuple[int, Row]]:
    return first_filled(records(io.StringIO(text), separator))


def _choose_separator(text: str) -> str:
    def agreement(separator: str) -> float:
        widths = Counter(len(row) for _, row in _first_rows(text, separator))
        return max((count for width, count in widths.items() if width > 1), default=0) / max(1, widths.total())

    shares = {separator: agreement(separator) for separator in _SEPARATORS}
    best = next(separator for separator, share in shares.items() if share >= 0.9 * max(shares.values()))
    return best if shares[best] >= 0.3 else "," if "," not in text else ";"


def with_tabs(text: str) -> str:
    """Each run of spaces between cells as one tab."""
    return "\n".join("\t".join(_SPACED_CELL.findall(line)) for line in text.split("\n"))


def _is_spaced(text: str, separator: str) -> bool:
    """Whether the lines are numbers apart by spaces, and not one column of dates, words or grouped digits."""
    rows = [row for _, row in _first_rows(text, separator)][-_MOST_ROWS_ABOVE:]
    if not rows or (separator != "\t" and 2 * sum(len(row) > 1 for row in rows) > len(rows)):
        return False
    parts = [row[0].split() for row in rows if not _is_number_or_date(row[0])]
    numbers = [sum(not math.isnan(cells.plain_number(part)) for part in each) for each in parts]
    is_spaced = [count > 1 and 2 * count >= len(each) for count, each in zip(numbers, parts, strict=True)]
    return sum(is_spaced) >= 0.5 * len(rows)


def _is_number(cell: str) -> bool:
    return not (math.isnan(cells.plain_number(cell)) and all(math.isnan(cells.parse_number(cell, m)) for m in ".,"))


def _is_number_or_date(cell: str) -> bool:
    return _is_number(cell) or not all(math.isnan(cells.parse_date(cell, order)) for order in cells.DATE_ORDERS)


def _filled(row: Row) -> int:
    return sum(map(bool, row))


def _used_width(row: Row) -> int:
    return max(position for position, cell in enumerate(row, 1) if cell)


class _Sample:
    def __init__(self, rows: list[Row], known_names: Sequence[str]) -> None:
        self.rows, self._known = rows, set(map(cells.name_key, known_names))
        usual = max(Counter(map(len, rows)).items(), key=lambda pair: (pair[1], pair[0]))[0]
        self.width = max(_used_width(row) for row in rows if len(row) == usual)
        later = rows[min(len(rows) // 2, _MOST_ROWS_ABOVE) :][:40]
        columns = [[row[c] for row in later if c < len(row) and not cells.is_gap(row[c])] for c in range(self.width)]
        self.value_columns = [
            c for c, column in enumerate(columns) if 2 * sum(map(_is_number_or_date, column)) > len(column)
        ]
        self._numeric = {c for c in self.value_columns if 2 * sum(map(_is_number, columns[c])) > len(columns[c])}
        # The last columns may hold only a stray remark, and then have no name either.
        uses = Counter(c for row in rows for c, cell in enumerate(row[: self.width], 1) if cell)
        core = max((c for c, count in uses.items() if 5 * count > len(rows)), default=0)
        self._core = core if core > 1 else self.width

    def is_sparse(self, row: Row) -> bool:
        return _filled(row) < self._core and (2 * _filled(row) <= self._core or _filled(row) <= 2)

    def _may_be_data(self, row: Row) -> bool:
        return _filled(row) > 1 or (len(row) >= self.width and _is_number_or_date("".join(row)))

    def holds_known_names(self, row: Row) -> bool:
        return (
            2 * len(self._known.intersection(map(cells.name_key, row))) >= max(1, min(len(self._known), _filled(row)))
            and _filled(row) >= min(2, len(self._known), self.width)
            and (len(self._known) > 1 or not self.is_sparse(row))
        )

    def holds_names(self, index: int) -> bool:
        row = self.rows[index] + [""] * self.width
        if self.holds_known_names(row):
            return True
        if self.is_sparse(row) and not (self._core == 2 and row[1]):
            return False
        if not self.value_columns:
            recurring = [
                c for c in range(self._core) if any(other[c : c + 1] == [row[c]] for other in self.rows[index + 1 :])
            ]
            return 2 * len(recurring) < self._core
        filled = [c for c in self.value_columns if not cells.is_gap(row[c])]
        # A date above a column of numbers is its name.
        alike = [row[c] for c in filled if (_is_number if c in self._numeric else _is_number_or_date)(row[c])]
        numbers = [*map(cells.plain_number, alike)]
        is_first = all(map(self.is_sparse, self.rows[:index]))
        return 2 * len(numbers) < len(filled) or (is_first and self._counts_up(numbers, index))

    def _holds_units(self, index: int) -> bool:
        """Whether the row has text, other than a missing value's, where the data has numbers or dates."""
        above = [cell for c in self.value_columns for cell in self.rows[index][c : c + 1] if not cells.is_missing(cell)]
        above = [cell for cell in above if cell != "1"]  # the unit of what has none
        is_unit = [not cells.is_gap(cell) or cell.strip("[]()") in ("%", "°", "$", "€", "£", "‰") for cell in above]
        return any(is_unit) and not any(map(_is_number_or_date, above))

    def _counts_up(self, numbers: list[float], index: int) -> bool:
        """Whether the first full row's numbers are names, as 0, 1, 2 or every fifth year would be."""
        steps = {b - a for a, b in itertools.pairwise(numbers)}
        if len(steps) != 1 or not steps.pop() > 0 or any(number % 1 for number in numbers):
            return False
        below = [row[c] for row in self.rows[index + 1 : index + 20] for c in self.value_columns if c < len(row)]
        return (
            len(numbers) > 5
            or (len(numbers) > 2 and numbers[0] > 1000)
            or 2 * sum(not cell.isdigit() for cell in below) > len(below) > 0
        )

    def find_header(self, wanted: bool | None) -> tuple[int | None, int]:
        """The index of the header, if there is one, and that of the first row of data."""
        above = range(min(len(self.rows), _MOST_ROWS_ABOVE))
        first_full = next((index for index in above if not self.is_sparse(self.rows[index])), 0)
        first = next(
            (index for index in range(first_full + 1) if wanted is not False and self.holds_names(index)), None
        )
        if first is None:
            start = next((index for index in range(first_full) if self._may_be_data(self.rows[index])), first_full)
            return (first_full, first_full + 1) if wanted else (None, start)
        # A row of groups may come before the names, or one of units after them.
        block, following = [first], first + 1
        if self.value_columns and following < len(self.rows) - 1 and self.holds_names(following):
            block.append(following)
        best = max(block, key=lambda i: (self.holds_known_names(self.rows[i]), len(set(self.rows[i]) - {""}), -i))
        start = block[-1] + 1
        return best, start + (start == best + 1 < len(self.rows) - 1 and self._holds_units(start))


def _decimal_mark(source: str, data: list[tuple[int, Row]], separator: str, usual: str | None) -> str | None:
    marks, doubtful = Counter[str | None](), None
    marked = ((line, cell) for line, row in data for cell in row if "," in cell or "." in cell)
    for line, cell in itertools.islice(marked, 5000):
        marks[mark := cells.decimal_mark_in(cell)] += 1
        doubtful = doubtful or ((line, cell) if mark == "?" and ("," in cell or separator == ";") else None)
    if marks[","] or marks["."]:
        return "," if marks[","] > marks["."] else "."
    if doubtful and not usual and separator != ",":
        raise FileFormatError(
            f"In {source}, line {doubtful[0] + 1} has {doubtful[1]!r}, and no number shows whether that marks "
            'decimals or thousands. Say which marks decimals, with --decimal "," or --decimal ".".'
        )
    return usual or ("." if doubtful else None)


def find_layout(
    source: str, text: str, style: TextStyle, known_names: Sequence[str], usual_decimal: str | None
) -> Layout:
    """`known_names` and `usual_decimal` are those of the file that a model was trained on, or the target's name."""
    declared = re.match(r'"?sep=(.)"?\n', text)
    if re.search(r"(?im)^@relation\s", text) and re.search(r"(?im)^@attribute\s", text):
        raise FileFormatError(f"{source} is an ARFF file. Save the lines after @data as CSV, below a row of names.")
    separator = declared[1] if declared else _choose_separator(text)
    if is_spaced := not declared and _is_spaced(text, separator):
        text, separator = with_tabs(text), "\t"
    numbered = [
        (line, row) for line, row in _first_rows(text, separator)[bool(declared) :] if not row[0].startswith("```")
    ]
    if not numbered:
        raise FileFormatError(f"{source} is empty.")
    return replace(layout_of(source, numbered, separator, style, known_names, usual_decimal), is_spaced=is_spaced)


def layout_of(
    source: str, numbered: list[tuple[int, Row]], separator: str, style: TextStyle, known_names: Sequence[str],
    usual_decimal: str | None, typed: list[tuple[int, Row]] | None = None,
) -> Layout:  # fmt: skip
    """From the first rows, split into cells. If not all of the cells were `typed`, only those show the decimal mark."""
    sample = _Sample([row for _, row in numbered], known_names)
    header, start = sample.find_header(style.header)
    if start == len(numbered):
        raise FileFormatError(f"{source} has names for its columns, but no rows of data.")
    given = [] if header is None else sample.rows[header]
    if given and len(given) < sample.width:
        raise FileFormatError(
            f"In {source}, line {numbered[start - 1][0] + 1} has {len(given)} names, but the rows have {sample.width} "
            f"cells. Name every column, and put quotes around cells that hold {separator!r}."
        )
    width = max(sample.width, _used_width(given) if given else 0)
    names = [" ".join(name.split()) or f"column{index}" for index, name in enumerate((given + [""] * width)[:width])]
    first_line, above = numbered[start][0], start - bool(given)
    data = [(line, row) for line, row in (numbered if typed is None else typed) if line >= first_line]
    decimal = style.decimal or _decimal_mark(source, data, separator, usual_decimal)
    return Layout(
        separator, first_line, names, bool(given), decimal or ".", 0 in sample.value_columns, above, bool(decimal)
    )
