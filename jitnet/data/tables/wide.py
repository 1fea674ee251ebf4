"""Columns from text without DuckDB: for a sheet, and for very many columns, since its time grows with their square."""

import io
import math
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from jitnet.data.tables.cells import is_whole_code, plain_number
from jitnet.data.tables.layout import Layout, has_more_cells, records
from jitnet.data.tables.table import Column


def text_column(name: str, texts: Sequence[str], decimal: str, keeps_spelling: bool) -> Column:
    """The column that DuckDB would make of these cells."""
    # Beside decimal commas a point may group thousands, which is left to `cells.parse_number`.
    plain = texts if decimal == "." else ["" if "." in text else text.replace(",", ".") for text in texts]
    values = np.fromiter(map(plain_number, plain), np.float64, len(texts))
    spellings = {
        row: text
        for row in np.flatnonzero(np.isnan(values) | keeps_spelling).tolist()
        if (text := (texts if math.isnan(values[row]) else plain)[row].strip())
    }
    whole = np.flatnonzero(values % 1 == 0).tolist()
    if codes := {text for text in set(map(plain.__getitem__, whole)) if is_whole_code(text.strip())}:
        spellings |= {row: plain[row].strip() for row in whole if plain[row] in codes}
    rows = sorted(spellings)
    return Column.of(name, values, np.array(rows, int), map(spellings.__getitem__, rows))


def parse_wide(piece: str, layout: Layout, as_text: Container[int]) -> tuple[list[Column], dict[str, Any]]:
    """The columns, and which rows are short or long."""
    rows, width = [row for _, row in records(io.StringIO(piece), layout.separator) if row], len(layout.names)
    flags = {
        "is_short": np.array([len(row) < width for row in rows], bool),
        "is_long": np.array([has_more_cells(row, width) for row in rows], bool),
    }
    by_column = list(zip(*((row + [""] * width)[:width] for row in rows), strict=True)) or [()] * width
    named = enumerate(zip(layout.names, by_column, strict=True))
    return [text_column(name, texts, layout.decimal, index in as_text) for index, (name, texts) in named], flags
