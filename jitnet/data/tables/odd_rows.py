"""The rows of a text file or a sheet that are not rows of data."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from jitnet.core.errors import FileFormatError
from jitnet.data.tables import cells
from jitnet.data.tables.layout import Layout
from jitnet.data.tables.table import Column, Table

_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)


def refuse_swallowed_rows(table: Table, separator: str) -> None:
    def holds_rows(text: str) -> bool:
        are_rows = [line.count(separator) == len(table.columns) - 1 > 0 for line in text.split("\n")]
        return sum(are_rows) >= 3 and all(are_rows[1:-1])

    for column in table.columns:
        if (found := column.each_text(holds_rows, False)).any():
            place = table.place(int(table.records[np.argmax(found)]))
            raise FileFormatError(
                f"In {table.source}, a quote in {place} swallows the rows after it. Remove it, or put quotes around "
                "the cell and double it."
            )


def without_other_rows(
    table: Table, layout: Layout, is_short: np.ndarray, is_long: np.ndarray, rows_above: int
) -> Table:
    """Leave out empty rows, titles, totals and repeats of the header, and refuse rows of another width."""
    first, width = table.columns[0], len(table.columns)

    def in_every(test: Callable[[Column], np.ndarray], columns: Sequence[Column]) -> np.ndarray:
        result = np.ones(len(table), bool)
        for column in columns:
            result &= test(column)
            if not result.any():
                break
        return result

    def is_empty(column: Column) -> np.ndarray:
        return np.isnan(column.numbers) & column.each_text(lambda text: not text, True)

    def repeats_name(column: Column) -> np.ndarray:
        return column.each_text(lambda text: cells.name_key(text) == cells.name_key(column.name), False)

    is_lone = in_every(is_empty, table.columns[1:]) & ~is_long
    is_words = np.isnan(first.numbers) & (first.codes >= 0)
    if is_lone.any() and width > 1:
        is_words &= is_short | (layout.starts_with_values & first.each_text(lambda text: not text[:1].isdigit(), False))
    is_total = first.each_text(lambda text: bool(_TOTAL.fullmatch(text)), False)
    is_last = np.arange(len(table)) == len(table) - 1
    kinds = {
        "empty": is_lone & is_empty(first),
        "a title or a note": is_lone & is_words & ~is_empty(first) & (width > 1),
        "the header again": in_every(repeats_name, table.columns) & layout.has_header,
        "a total": is_last & is_total & (is_total.sum() == 1),
    }
    is_other = np.any(list(kinds.values()), 0)
    if (is_wrong := (is_short | is_long) & ~is_other).any():
        row = int(np.argmax(is_wrong))
        hint = (
            f"Put quotes around cells that hold {layout.separator!r}."
            if is_long[row]
            else "Complete the row or delete it, and see that no quote is left open."
        )
        raise FileFormatError(
            f"In {table.source}, {table.place(int(table.records[row]))} has {'more' if is_long[row] else 'fewer'} "
            f"cells than the table's {width} columns. {hint}"
        )
    skipped = {kind: int(rows.sum()) + rows_above * kind.startswith("a title") for kind, rows in kinds.items()}
    return replace(
        table.take(~is_other) if is_other.any() else table, skipped={kind: n for kind, n in skipped.items() if n}
    )
