"""A table as series, each with a row for every step."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from jitnet.core.errors import DataError
from jitnet.data.tables import reading
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.clock import differences, require_order
from jitnet.data.tables.table import Table
from jitnet.runs.recipe import SeriesInputs

_LONGEST_GAP = 2000  # in steps. A longer one is held as this, which no window spans either.


@dataclass(frozen=True)
class Series:
    """`values` has the target and then the covariates, with NaN where they are missing.

    It begins with the first target, and `end` is one past the last. Later rows can hold what is known ahead.
    """

    name: str
    values: np.ndarray
    end: int
    times: np.ndarray  # for each row, and at least the forecast's steps after the end


def groups_of(table: Table, group: str | int | None) -> tuple[np.ndarray, list[str]]:
    """Each row's series, numbered in the order of their first rows; and their names."""
    if group is None:
        return np.zeros(len(table), np.int64), [""]
    codes, names = table[group].groups()
    used, firsts, groups = np.unique(codes, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    return np.argsort(order)[groups], [[*names, ""][code] for code in used[order]]


def _columns(table: Table, inputs: SeriesInputs, style: TextStyle, odd: Counter[tuple[str, str]]) -> np.ndarray:
    columns = list(inputs.table.values(table, style))
    for category in inputs.table.categories:
        read = reading.as_indices(table[category.column], category.values, inputs.table.missing + style.missing)
        odd["unseen or rare in training", category.column] += int(np.count_nonzero(read.is_odd))
        is_missing = (read.values < 0) & ~read.is_odd
        columns += [np.where(is_missing, np.nan, read.values == code) for code in range(len(category.values))]
    return np.array(columns).T


def _on_steps(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Rows of one step give their mean."""
    sums, counts = np.zeros((2, places[-1] + 1, values.shape[1]))
    np.add.at(sums, places, np.nan_to_num(values))
    np.add.at(counts, places, ~np.isnan(values))
    return sums / np.where(counts, counts, np.nan)


def read_series(
    table: Table, inputs: SeriesInputs, style: TextStyle, odd: Counter[tuple[str, str]] | None = None
) -> list[Series]:
    """Those without any target are left out. `odd` counts unusual cells, by their kind and their column."""
    odd, clock, target = Counter() if odd is None else odd, inputs.table.clock, inputs.table.numbers[0].column
    (groups, names), values = groups_of(table, inputs.table.group), _columns(table, inputs, style, odd)
    times = steps = np.zeros(len(table))
    if clock:
        if np.isnan(times := inputs.table.times(table, style)).any():
            place = table.place(int(table.records[np.isnan(times).argmax()]))
            raise DataError(f"In {table.source}, {place} has no {clock.column!r}. Give it its time, or delete it.")
        require_order(table, clock.column, times, groups)
        steps = clock.in_steps(times)
        apart = differences(steps, groups)
        if inputs.is_regular and len(apart := apart[~np.isnan(apart)]) > 5 and np.mean(np.rint(apart) == 1) < 0.1:
            raise DataError(
                f"The model takes {clock.describe()}, but the rows of {table.source} are not one step apart."
            )
    order, found = np.argsort(groups, kind="stable"), []
    for name, rows in zip(names, np.split(order, np.cumsum(np.bincount(groups))[:-1]), strict=True):
        if not (present := np.flatnonzero(~np.isnan(values[rows, 0]))).size:
            odd["in a series without any value", target] += len(rows)
            continue
        rows, last = rows[present[0] :], present[-1] - present[0]
        for number, count in zip(inputs.table.numbers, np.isnan(values[rows[: last + 1]]).sum(0), strict=False):
            odd["missing", number.column] += count
        places = np.arange(len(rows))
        if clock and inputs.is_regular:
            places = np.r_[
                0, np.cumsum(np.minimum(np.diff(np.rint(steps[rows] - steps[rows[0]])), _LONGEST_GAP))
            ].astype(int)
        own, end = _on_steps(values[rows], places), int(places[last]) + 1
        moments = np.zeros(max(len(own), end + inputs.steps))
        if clock:
            moments[:] = np.interp(np.arange(len(moments)), places, times[rows])
            given = last if inputs.is_regular else len(rows) - 1  # uneven times ahead are best known from the rows
            moments[places[given] + 1 :] = clock.moved(times[rows[given]], np.arange(1, len(moments) - places[given]))
        found.append(Series(name, own, end, moments))
    if not found:
        raise DataError(f"No row of {table.source} has a value for {target!r}.")
    return found
