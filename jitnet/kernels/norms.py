"""Batch norm. Sums are of differences from a nearby value, so a large mean costs no accuracy."""

import math

from numpy import float64, ndarray

from jitnet.core.compile import helper, kernel, portable_kernel
from jitnet.core.entry import Here
from jitnet.kernels.portable import add_first, own_cells
from jitnet.kernels.vector import fetch_line, lanes, load_first, splat, store_first, where_greater

CHANNELS = 16  # a cache line of them
_ROWS = 64  # in a sum of the network's precision
_CELLS = 1024  # that stay in the first-level cache while each vector of channels takes its turn

# Rows of a batch norm's table, which has a column for each channel:
# y = (x - CENTER) * SCALE + SHIFT, and dx = dy * SCALE + (x - CENTER) * DX_SLOPE + DX_SHIFT.
# The mean is CENTER + CENTER_ERROR. SHARE is one value's share in it, which is 0 for the running mean.
CENTER, SCALE, SHIFT, CENTER_ERROR, INVERSE_STD, SHARE, DX_SLOPE, DX_SHIFT, TABLE_ROWS = range(9)
# Rows of a shard's moments, in float64
COUNT, MEAN, SQUARES, MOMENT_ROWS = range(4)
LONE_VALUE = (1.0, 0.0, 0.0)  # as moments


@helper
def _block_of(channels: int) -> int:
    """The cells in some whole rows."""
    return min(max(_CELLS // channels, 4), _ROWS) * channels


@helper
def _merge(moments: ndarray, channels: int, c: int, count: float, mean: float, squares: float) -> None:
    """Chan's formula for the mean and the summed squared deviations of two groups together."""
    before = moments.flat[COUNT * channels + c]
    gap = mean - moments.flat[MEAN * channels + c]
    share = count / (before + count)
    moments.flat[COUNT * channels + c] = before + count
    moments.flat[MEAN * channels + c] += gap * share
    moments.flat[SQUARES * channels + c] += squares + gap * gap * before * share


@helper
def add_moments_between(x: ndarray, begin: int, end: int, sums: ndarray, moments: ndarray) -> None:
    channels, block = sums.shape[1], _block_of(sums.shape[1])
    for start in range(begin, end, _ROWS * channels):
        stop = min(start + _ROWS * channels, end)
        for i in range(sums.size):
            sums.flat[i] = 0
        for top in range(start, stop, block):
            ahead = top + 2 * block
            for c in range(0, channels, lanes(x)):
                count = channels - c
                origin = load_first(x, start + c, count)
                first = second = splat(x, 0)
                for row in range(top + c, min(top + block, stop), channels):
                    fetch_line(x, ahead)
                    ahead += lanes(x)
                    deviation = load_first(x, row, count) - origin
                    first += deviation
                    second += deviation * deviation
                add_first(sums, c, first, count)
                add_first(sums, channels + c, second, count)
        rows = float((stop - start) // channels)
        for c in range(channels):
            offset = float64(sums[0, c]) / rows
            _merge(moments, channels, c, rows, x.flat[start + c] + offset, sums[1, c] - offset * sums[0, c])


@kernel
def add_moments(x: ndarray, lengths: ndarray, width: int, sums: ndarray, moments: ndarray) -> None:
    """Merge each channel's values, other than padding, into `moments`. `sums` (2, channels) is scratch.

    With `lengths`, a step has `width` values.
    """
    is_padded = lengths.shape[1] > 0
    for sample in range(len(x) if is_padded else 1):
        begin = sample * x.shape[1]
        add_moments_between(x, begin, begin + lengths[sample, 0] * width if is_padded else x.size, sums, moments)


@helper
def fill_column(table: ndarray, c: int, moments: tuple, parameters: tuple, eps: float, momentum: float) -> None:
    """From a channel's count, mean and squared deviations, which also update its running statistics.

    A lone value has no variance: it gets the running statistics.
    """
    (count, mean, squares), (weight, bias, running_mean, running_var) = moments, parameters
    if count == 1:
        mean = float64(running_mean[c])
        variance = float64(running_var[c])
        share = 0.0
    else:
        variance, share = squares / count, 1 / count
        if math.isfinite(mean + squares):
            running_mean[c] += momentum * (mean - running_mean[c])
            running_var[c] += momentum * (squares / (count - 1) - running_var[c])
    inverse_std = 1 / math.sqrt(variance + eps)
    table[CENTER, c], table[INVERSE_STD, c], table[SHARE, c] = mean, inverse_std, share
    table[CENTER_ERROR, c], table[DX_SLOPE, c], table[DX_SHIFT, c] = mean - table[CENTER, c], 0, 0
    table[SCALE, c] = weight[c] * inverse_std
    table[SHIFT, c] = bias[c] - table[CENTER_ERROR, c] * table[SCALE, c]


@portable_kernel
def use_running_statistics(parameters: tuple, eps: float, table: ndarray) -> None:
    for c in own_cells(table.shape[1]):
        fill_column(table, c, LONE_VALUE, parameters, eps, 0.0)


@portable_kernel
def fold(weight: ndarray, bias: ndarray, parameters: tuple, eps: float, folded: ndarray, folded_bias: ndarray) -> None:
    """The weight (depth, channels) and the bias, which may be empty, of a product with a batch norm after it."""
    scale, shift, mean, variance = parameters
    for i in own_cells(weight.size):
        c = i % len(scale)
        factor = scale[c] / math.sqrt(variance[c] + eps)
        folded.flat[i] = weight.flat[i] * factor
        if i == c:
            folded_bias[c] = (bias[c] - mean[c] if len(bias) else -mean[c]) * factor + shift[c]


@kernel
def use_batch_statistics(
    here: Here, shard_moments: ndarray, parameters: tuple, eps: float, momentum: float, table: ndarray
) -> None:
    """Fill the table and update the running statistics. An item is CHANNELS channels."""
    channels, moments = table.shape[1], shard_moments[0]
    for c in range(here.start * CHANNELS, min(here.stop * CHANNELS, channels)):
        for shard in range(1, len(shard_moments)):
            other = shard_moments[shard]
            if other[COUNT * channels + c]:
                count, mean = other[COUNT * channels + c], other[MEAN * channels + c]
                _merge(moments, channels, c, count, mean, other[SQUARES * channels + c])
        count = moments[COUNT * channels + c]
        mean = moments[MEAN * channels + c]
        squares = max(moments[SQUARES * channels + c], 0.0)
        fill_column(table, c, (count, mean, squares), parameters, eps, momentum)


@helper
def _forward_columns(table: ndarray, c: int, count: int) -> tuple:
    channels = table.shape[1]
    center, scale = load_first(table, CENTER * channels + c, count), load_first(table, SCALE * channels + c, count)
    return center, scale, load_first(table, SHIFT * channels + c, count)


@kernel
def scale_channels(x: ndarray, table: ndarray, floor: float, y: ndarray) -> None:
    channels, block, lowest = table.shape[1], _block_of(table.shape[1]), splat(x, floor)
    for start in range(0, x.size, block):
        ahead = start + 2 * block
        for c in range(0, channels, lanes(x)):
            count = channels - c
            center, scale, shift = _forward_columns(table, c, count)
            for row in range(start + c, min(start + block, x.size), channels):
                fetch_line(x, ahead)
                ahead += lanes(x)
                value = (load_first(x, row, count) - center) * scale + shift
                store_first(y, row, where_greater(value, lowest, value, lowest), count)


@kernel
def add_gradient_moments(x: ndarray, dy: ndarray, table: ndarray, floor: float, sums: ndarray) -> None:
    """sums (2, channels) += the sums of dy and of dy × (x − CENTER), where y is above the floor."""
    channels, block, lowest, zero = table.shape[1], _block_of(table.shape[1]), splat(x, floor), splat(x, 0)
    for start in range(0, x.size, block):
        ahead = start + 2 * block
        for c in range(0, channels, lanes(x)):
            count = channels - c
            center, scale, shift = _forward_columns(table, c, count)
            first = second = zero
            for row in range(start + c, min(start + block, x.size), channels):
                fetch_line(x, ahead)
                fetch_line(dy, ahead)
                ahead += lanes(x)
                centered = load_first(x, row, count) - center
                gradient = where_greater(centered * scale + shift, lowest, load_first(dy, row, count), zero)
                first += gradient
                second += gradient * centered
            add_first(sums, c, first, count)
            add_first(sums, channels + c, second, count)


@kernel
def finish_gradient_moments(here: Here, shard_sums: ndarray, table: ndarray, dweight: ndarray, dbias: ndarray) -> None:
    """Add to the parameters' gradients, and fill the table's rows for dx. Items are as for the statistics."""
    channels = table.shape[1]
    for c in range(here.start * CHANNELS, min(here.stop * CHANNELS, channels)):
        first = second = 0.0
        for shard in range(len(shard_sums)):
            first += shard_sums[shard, c]
            second += shard_sums[shard, channels + c]
        second = (second - first * table[CENTER_ERROR, c]) * table[INVERSE_STD, c]
        dbias[c] += first
        dweight[c] += second
        share = table[SHARE, c] * float64(table[SCALE, c])
        if table[SHARE, c]:  # or one sample's NaN would reach the others, through a product with zero
            table[DX_SLOPE, c] = -share * second * table[INVERSE_STD, c]
            table[DX_SHIFT, c] = -share * first - table[DX_SLOPE, c] * table[CENTER_ERROR, c]


@kernel
def batch_norm_gradient(x: ndarray, dy: ndarray, table: ndarray, floor: float, dx: ndarray) -> None:
    channels, block, lowest, zero = table.shape[1], _block_of(table.shape[1]), splat(x, floor), splat(x, 0)
    for start in range(0, x.size, block):
        ahead = start + 2 * block
        for c in range(0, channels, lanes(x)):
            count = channels - c
            center, scale, shift = _forward_columns(table, c, count)
            slope = load_first(table, DX_SLOPE * channels + c, count)
            offset = load_first(table, DX_SHIFT * channels + c, count)
            for row in range(start + c, min(start + block, x.size), channels):
                fetch_line(x, ahead)
                fetch_line(dy, ahead)
                ahead += lanes(x)
                centered = load_first(x, row, count) - center
                gradient = where_greater(centered * scale + shift, lowest, load_first(dy, row, count), zero)
                store_first(dx, row, gradient * scale + centered * slope + offset, count)
