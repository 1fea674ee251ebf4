"""A table as one or more time series."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def windows_of(steps: np.ndarray, window: int, lag: int) -> np.ndarray:
    """A view (rows, window, features) of the window that ends `lag` rows before each. Zeros come before the first."""
    padded = np.concatenate([np.zeros((window + lag - 1, steps.shape[1]), steps.dtype), steps])
    return sliding_window_view(padded, window, axis=0)[: len(steps)].transpose(0, 2, 1)


def positions_in_groups(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For rows that are sorted by group: how many of its group come before each, and how many after."""
    index = np.arange(len(groups))
    return index - np.searchsorted(groups, groups), np.searchsorted(groups, groups, "right") - index - 1


def filled(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For rows that are sorted by group: each NaN becomes the last value before it in its group, or else the first."""
    index, is_missing = np.arange(len(groups)), np.isnan(values)
    before, after = positions_in_groups(groups)
    earlier = np.maximum.accumulate(np.where(is_missing, -1, index))
    later = np.minimum.accumulate(np.where(is_missing, len(index), index)[::-1])[::-1]
    return values[np.where(earlier >= index - before, earlier, np.where(later <= index + after, later, index))]


def fill_rows(rows: np.ndarray, groups: np.ndarray, leading: int | None) -> np.ndarray:
    """Fill a matrix in place. Returns which rows come before the first value of their group in the column `leading`."""
    is_early = np.zeros(len(rows), bool)
    for column in np.flatnonzero(np.isnan(rows).any(0)):
        if column == leading:
            seen, first = np.cumsum(is_there := ~np.isnan(rows[:, column])), np.searchsorted(groups, groups)
            is_early = seen == seen[first] - is_there[first]
        rows[:, column] = np.nan_to_num(filled(rows[:, column], groups))
    return is_early


def stretches(groups: np.ndarray, follows_a_break: np.ndarray) -> np.ndarray:
    """Numbers the unbroken stretches of rows that are sorted by group."""
    return np.cumsum(np.r_[False, np.diff(groups) != 0] | follows_a_break)
