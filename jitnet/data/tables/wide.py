"""Text with very many columns, for which DuckDB's time grows with their square."""

import io
from collections.abc import Container
from typing import Any

import numpy as np

from jitnet.data.tables.cells import plain_number
from jitnet.data.tables.layout import Layout, has_more_cells, records
from jitnet.data.tables.table import Column


def _numbers(texts: tuple[str, ...], decimal: str) -> np.ndarray:
    if decimal == ",":  # where a point may group thousands, which is left to `cells.parse_number`
        texts = tuple("" if "." in text else text.replace(",", ".") for text in texts)
    return np.fromiter(map(plain_number, texts), np.float64, len(texts))


def parse_wide(piece: str, layout: Layout, as_text: Container[int]) -> tuple[list[Column], dict[str, Any]]:
    """The columns, and which rows are short or long."""
    rows, width = [row for _, row in records(io.StringIO(piece), layout.separator) if row], len(layout.names)
    flags = {
        "is_short": np.array([len(row) < width for row in rows], bool),
        "is_long": np.array([has_more_cells(row, width) for row in rows], bool),
    }
    by_column = list(zip(*((row + [""] * width)[:width] for row in rows), strict=True)) or [()] * width
    columns = []
    for position, (name, texts) in enumerate(zip(layout.names, by_column, strict=True)):
        values = _numbers(texts, layout.decimal)
        kept = [row for row in np.flatnonzero(np.isnan(values) | (position in as_text)) if texts[row].strip()]
        columns.append(Column.of(name, values, np.array(kept, int), (texts[row].strip() for row in kept)))
    return columns, flags
