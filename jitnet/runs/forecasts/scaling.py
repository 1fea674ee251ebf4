"""What `--forecast` and `--window` share: a window scaled by itself, and a ridge regression around its level."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jitnet import ops
from jitnet.data.tables import reading, stand_ins
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.roles import Role
from jitnet.data.tables.table import Table
from jitnet.ir.nodes import Node
from jitnet.runs.tables import linear

_UNLIKE = 10  # the ratio of two series' sizes from which they cannot share a scale


def around_level(window: Node, season: int, least_variance: Any) -> tuple[Node, Node, Node]:
    """Along axis 1: the mean of the last season, the window less that level, and the spread of the differences."""
    level = ops.mean(window[:, -season:], 1, keepdims=True)
    window = window - level
    return level, window, ops.sqrt(ops.mean(window * window, 1, keepdims=True) + least_variance)


def ridge_around_level(
    x: np.ndarray, y: np.ndarray, length: int, season: int, progress: np.ndarray
) -> tuple[np.ndarray, float]:
    """Weights for x, which begins with a window of this length, such that the result moves with the window's level.

    `progress` is how late each row lies in its series. The late ones choose the penalty, and give the error.
    """
    to_level, moves = np.zeros((2, x.shape[1], 1))
    to_level[length - season : length], moves[:length] = 1 / season, 1
    level = x @ to_level
    weights, error = linear.ridge(x - level * moves.T, y - level, is_late(progress))
    return weights + to_level * (1 - weights[:length].sum(0)), error


def is_late(progress: np.ndarray) -> np.ndarray:
    return progress > np.quantile(progress, 0.7)


def _sizes(values: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """Each series' root mean square, or zero if it has no value. Series −1 comes last."""
    is_there = ~np.isnan(values)
    counts, sums = (np.bincount(groups[is_there] % count, each, count) for each in (None, values[is_there] ** 2))
    return np.sqrt(sums / np.maximum(counts, 1))


def relative_columns(table: Table, roles: Mapping[str, Role], groups: np.ndarray, style: TextStyle) -> dict[str, float]:
    """The columns of numbers whose size differs much between the series, each with a size in between."""
    found = {}
    for name, role in roles.items() if groups.any() else ():
        if role.kind == "number":
            values = reading.as_numbers(table[name], table.decimal, style.missing, role.unit).values
            values = stand_ins.without(values, role.stand_ins)
            sizes = _sizes(values, groups, groups.max() + 2)
            varies = ((np.abs(np.diff(values)) > 0) & (np.diff(groups) == 0)).any()
            if varies and sizes.max() > _UNLIKE * (least := sizes[sizes > 0].min()):
                found[name] = float(np.sqrt(sizes.max() * least))
    return found


def series_weights(values: np.ndarray, changes: np.ndarray, groups: np.ndarray, training: np.ndarray) -> np.ndarray:
    """For each row, so that every series counts alike in a squared error, and a constant one no more than that."""
    sizes = _sizes(np.hypot(changes, 0.02 * values)[training], groups[training], groups.max() + 2)
    largest = sizes.max() or 1
    sizes = np.where(sizes > 0, sizes, largest)
    return (np.sqrt(largest * sizes.min()) / sizes[groups]) ** 2
