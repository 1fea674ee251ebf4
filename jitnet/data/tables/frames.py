"""Tables from Python's objects."""

import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jitnet.core.errors import DataError
from jitnet.data.tables.cells import LARGEST_EXACT
from jitnet.data.tables.durations import duration_text
from jitnet.data.tables.table import Column, Table


def from_python(given: Any) -> Table:
    """From a data frame, a mapping of columns, or one or more mappings that are each a row."""
    if hasattr(given, "columns"):
        given = {name: given[name] for name in given.columns}
    elif hasattr(given, "to_dict"):
        given = given.to_dict()
    if not isinstance(given, Iterable):
        raise DataError(f"Expected a data frame, dicts or a path, got {type(given).__name__}.")
    given = list(given) if isinstance(given, Iterator) else given
    if isinstance(given, Mapping):
        given = {name: list(each.values()) if isinstance(each, Mapping) else each for name, each in given.items()}
        is_one_row = all(np.ndim(each) == 0 for each in given.values())
        columns = {name: [each] if is_one_row else each for name, each in given.items()}
    elif all(isinstance(row, Mapping) for row in given):
        columns = {name: [row.get(name) for row in given] for name in dict.fromkeys(itertools.chain(*given))}
    else:
        rows = given if isinstance(given, np.ndarray) else np.array(given, object)
        if rows.ndim != 2:
            raise DataError(f"Expected a data frame, dicts, a path or rows of equal length, got shape {rows.shape}.")
        return replace(from_python({f"column{index}": each for index, each in enumerate(rows.T)}), has_header=False)
    counts = {len(each) if np.ndim(each) == 1 else -1 for each in columns.values()}
    if len(counts) != 1 or min(counts) < 1:
        raise DataError("The data must have at least one row, and columns that are all equally long.")
    made = [_python_column(str(name).strip(), values) for name, values in columns.items()]
    return Table("The data", made, np.arange(counts.pop()), "row {}".format)


def _duration(seconds: float) -> str:
    """As pandas writes it. Without the days it would be a time of day."""
    return "" if math.isnan(seconds) else f"{seconds // 86_400:.0f} days {duration_text(seconds % 86_400)}"


def _python_column(name: str, given: Any) -> Column:
    array = np.asarray(given) if hasattr(given, "dtype") else np.array(given, object)
    if array.dtype == "m8[ns]":  # NumPy counts these as integers, and models were trained on them so
        array = np.where(np.isnat(array), math.nan, array.astype(np.float64))
        return Column.of(name, array, np.zeros(0, int), [])
    if array.dtype.kind == "m":
        array = np.array([*map(_duration, array / np.timedelta64(1, "s"))], object)
    if array.dtype.kind in "fiu":
        values = array.astype(np.float64)
        if not (np.abs(values) >= LARGEST_EXACT).any():
            return Column.of(name, values, np.zeros(0, int), [])
        array = np.array(list(given), object)  # NumPy would round a frame's integers that have gaps among them
    is_number = np.array(
        [isinstance(cell, numbers.Real) and not isinstance(cell, bool) and math.isfinite(cell) for cell in array]
    )
    values = np.full(len(array), math.nan)
    values[is_number] = array[is_number] if is_number.any() else 0
    has_text = ~is_number
    for row in np.flatnonzero(np.abs(values) >= LARGEST_EXACT):
        has_text[row] = isinstance(array[row], numbers.Integral)
    rows = np.flatnonzero(has_text)
    return Column.of(name, values, rows, ("" if cell is None else str(cell) for cell in array[rows]))
