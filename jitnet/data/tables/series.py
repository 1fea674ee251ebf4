"""A table as one or more time series."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jitnet.core.errors import DataError
from jitnet.data.tables.table import Table


def windows_of(steps: np.ndarray, window: int, lag: int) -> np.ndarray:
    """A view (rows, window, features) of the window that ends `lag` rows before each. Zeros come before the first."""
    padded = np.concatenate([np.zeros((window + lag - 1, steps.shape[1]), steps.dtype), steps])
    return sliding_window_view(padded, window, axis=0)[: len(steps)].transpose(0, 2, 1)


def positions_in_groups(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For rows that are sorted by group: how many of its group come before each, and how many after."""
    index = np.arange(len(groups))
    return index - np.searchsorted(groups, groups), np.searchsorted(groups, groups, "right") - index - 1


def require_time_order(table: Table, name: str, days: np.ndarray, groups: np.ndarray) -> None:
    order = np.argsort(groups, kind="stable")
    goes_back = (np.diff(days[order]) < 0) & (np.diff(groups[order]) == 0)
    if goes_back.any():
        cell = table.name_cells(table[name], np.arange(len(table)) == order[1:][goes_back].min())
        raise DataError(
            f"A time series must run from old to new, but in {table.source}, {name!r} goes back in time where {cell}. "
            "Sort the rows; name the column that tells several series apart with --group; or --drop this one if it is "
            "not the time."
        )
