"""Group norm, as batch norm's kernels on one sample at a time. Each sample keeps a table like a batch norm's."""

import math

from numpy import float64, ndarray

from jitnet.core.compile import helper, kernel
from jitnet.kernels import norms
from jitnet.kernels.copies import copy_cells
from jitnet.kernels.norms import (
    CENTER,
    CENTER_ERROR,
    DX_SHIFT,
    DX_SLOPE,
    INVERSE_STD,
    MEAN,
    SCALE,
    SHIFT,
    SQUARES,
    add_moments_between,
)

_scale, _add_sums, _gradient = (
    helper(each.body) for each in (norms.scale_channels, norms.add_gradient_moments, norms.batch_norm_gradient)
)


@kernel
def group_norm(
    x: ndarray, size: int, parameters: tuple, eps: float, floor: float, room: tuple, tables: ndarray, y: ndarray
) -> None:
    """A group has `size` channels. `room` is scratch: a table, two rows of sums, and moments in float64."""
    (weight, bias), (table, sums, moments) = parameters, room
    channels = len(weight)
    for sample in range(len(x)):
        for i in range(len(moments)):
            moments[i] = 0
        add_moments_between(x, sample * x.shape[1], (sample + 1) * x.shape[1], sums, moments)
        for first in range(0, channels, size):
            mean = variance = 0.0
            for c in range(first, first + size):
                mean += moments[MEAN * channels + c] / size
            for c in range(first, first + size):
                own = max(moments[SQUARES * channels + c], 0.0) / (x.shape[1] // channels)
                variance += (own + (moments[MEAN * channels + c] - mean) ** 2) / size
            for c in range(first, first + size):
                table[CENTER, c], table[INVERSE_STD, c] = mean, 1 / math.sqrt(variance + eps)
                table[CENTER_ERROR, c], table[SCALE, c] = mean - table[CENTER, c], weight[c] * table[INVERSE_STD, c]
                table[SHIFT, c] = bias[c] - table[CENTER_ERROR, c] * table[SCALE, c]
        _scale(x[sample : sample + 1], table, floor, y[sample : sample + 1])
        copy_cells(table, 0, tables, sample * table.size, table.size)


@kernel
def group_norm_gradient(
    x: ndarray, size: int, tables: ndarray, floor: float, room: tuple, dy: ndarray, dx: ndarray, dweight: ndarray,
    dbias: ndarray,
) -> None:  # fmt: skip
    (table, sums), channels = room, len(dweight)
    count = x.shape[1] // channels * size
    for sample in range(len(x)):
        copy_cells(tables, sample * table.size, table, 0, table.size)
        for i in range(sums.size):
            sums.flat[i] = 0
        _add_sums(x[sample : sample + 1], dy[sample : sample + 1], table, floor, sums)
        for first in range(0, channels, size):
            shift = slope = 0.0
            for c in range(first, first + size):
                by_normal = (sums[1, c] - float64(sums[0, c]) * table[CENTER_ERROR, c]) * table[INVERSE_STD, c]
                dbias[c] += sums[0, c]
                dweight[c] += by_normal
                shift -= float64(sums[0, c]) * table[SCALE, c] / count
                slope -= by_normal * table[SCALE, c] * table[INVERSE_STD, c] / count
            for c in range(first, first + size):
                table[DX_SLOPE, c], table[DX_SHIFT, c] = slope, shift - slope * table[CENTER_ERROR, c]
        _gradient(x[sample : sample + 1], dy[sample : sample + 1], table, floor, dx[sample : sample + 1])
