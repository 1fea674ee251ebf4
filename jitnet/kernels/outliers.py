"""Finds the samples that Winograd's method would spoil, and convolves them directly.

That method's rounding error follows the largest value in a patch, and reaches every output of the patch, also those
whose own window does not hold that value. So does a NaN. Rasters mark missing data with just such values.
"""

from typing import NamedTuple

from numpy import inf, ndarray

from jitnet.core.compile import helper, kernel
from jitnet.core.entry import Here
from jitnet.kernels.routine import call_routine
from jitnet.kernels.sums import largest_magnitude
from jitnet.kernels.tiles.base import ACCUMULATE, RECTIFY
from jitnet.kernels.tiles.float import pack_floats

# A value above _LARGE is an outlier if it is _RATIO times the largest channel of some cell. Below that, such ratios
# are ordinary: a black background or a confident prediction's gradient is tiny, and its error does not matter.
_LARGE, _RATIO = 64, 64
# An input in small units can have outliers below _LARGE. They show in a few of its cells, which vary and are all tiny.
_PROBES, _TINY_PROBES, _TINY_RATIO = 16, 4, 1024


class Lines(NamedTuple):
    """A convolution as small products, each of one tap's weights with one line of the input's cells."""

    tile: int
    table: ndarray  # (tap, offset in a sample of x, offset in a sample of y, cells)
    ones: ndarray  # 0, 1, 2, ...
    channels: ndarray  # the same, times the channels
    filters: ndarray
    panel: ndarray  # room for the packed right operand


@helper
def _has_outliers(x: ndarray, sample: int, channels: int, probes: int) -> bool:
    start, cells = sample * x.shape[1], x.shape[1] // channels
    peak = largest_magnitude(x, start, x.shape[1])
    if not peak < inf:
        return True
    for cell in range(cells if peak > _LARGE else 0):
        if largest_magnitude(x, start + cell * channels, channels) < peak / _RATIO:
            return True
    tiny, last = 0, 0.0
    for probe in range(probes):
        # Steps of 0.618 of the sample leave no large part of it unvisited, whatever its width.
        size = largest_magnitude(x, start + int(probe * 0.618 % 1 * cells) * channels, channels)
        if 0 < size < peak / _TINY_RATIO and abs(size - last) > size / 100:
            tiny, last = tiny + 1, size
    return tiny >= _TINY_PROBES


@kernel
def mark_inputs(x: ndarray, channels: int, marks: ndarray) -> None:
    for sample in range(len(x)):
        marks[sample, 0] = _has_outliers(x, sample, channels, _PROBES)


@kernel
def mark_gradients(dy: ndarray, filters: int, of_inputs: ndarray, marks: ndarray) -> None:
    for sample in range(len(dy)):
        marks[sample, 0] = of_inputs[sample, 0] or _has_outliers(dy, sample, filters, 0)


@helper
def _add_product(lines: Lines, left: tuple, right: tuple, result: tuple, rows: int, depth: int, columns: int) -> None:
    """Each is an array and an offset, followed by the left's two tables, the right's strides or the result's table."""
    (a, a_start, a_rows, a_depth), (b, b_start, strides), (c, c_start, c_rows) = left, right, result
    panel = lines.panel
    for first in range(0, columns, panel.shape[2]):
        width = min(panel.shape[2], columns - first)
        pack_floats(b, b_start + first * strides[1], strides, depth, width, panel, 0)
        places = ((a, a_start), (a_rows, 0), (a_depth, 0), (panel, 0), (panel, 0), (c, c_start + first), (c_rows, 0))
        call_routine(lines.tile, places, (rows, depth, width, ACCUMULATE))


@kernel
def convolve(marks: ndarray, lines: Lines, x: ndarray, weight: ndarray, bias: ndarray, flags: int, y: ndarray) -> None:
    """Writes y for the marked samples."""
    channels, filters = lines.channels[1], lines.filters[1]
    for sample in range(len(x)):
        if not marks[sample, 0]:
            continue
        for start in range(0, y.shape[1], filters):
            for j in range(filters):
                y[sample, start + j] = bias[j] if len(bias) else 0
        for line in range(len(lines.table)):
            left = x, sample * x.shape[1] + lines.table[line, 1], lines.channels, lines.ones
            right = weight, lines.table[line, 0] * channels * filters, (filters, lines.ones[1])
            result = y, sample * y.shape[1] + lines.table[line, 2], lines.filters
            _add_product(lines, left, right, result, lines.table[line, 3], channels, filters)
        for i in range(y.shape[1] if flags & RECTIFY else 0):
            y[sample, i] = 0 if y[sample, i] < 0 else y[sample, i]


@kernel
def add_input_gradient(marks: ndarray, lines: Lines, dy: ndarray, weight: ndarray, dx: ndarray) -> None:
    channels, filters = lines.channels[1], lines.filters[1]
    for sample in range(len(dy)):
        for line in range(len(lines.table) if marks[sample, 0] else 0):
            left = dy, sample * dy.shape[1] + lines.table[line, 2], lines.filters, lines.ones
            right = weight, lines.table[line, 0] * channels * filters, (lines.ones[1], filters)
            result = dx, sample * dx.shape[1] + lines.table[line, 1], lines.channels
            _add_product(lines, left, right, result, lines.table[line, 3], filters, channels)


@helper
def _add_taps(marks: ndarray, lines: Lines, x: ndarray, dy: ndarray, dw: ndarray, first: int, last: int) -> None:
    channels, filters = lines.channels[1], lines.filters[1]
    for sample in range(len(dy)):
        for line in range(len(lines.table) if marks[sample, 0] else 0):
            if first <= lines.table[line, 0] < last:
                left = x, sample * x.shape[1] + lines.table[line, 1], lines.ones, lines.channels
                right = dy, sample * dy.shape[1] + lines.table[line, 2], (filters, lines.ones[1])
                result = dw, lines.table[line, 0] * channels * filters, lines.filters
                _add_product(lines, left, right, result, channels, lines.table[line, 3], filters)


@kernel
def add_weight_gradient(marks: ndarray, lines: Lines, x: ndarray, dy: ndarray, dw: ndarray) -> None:
    _add_taps(marks, lines, x, dy, dw, 0, dw.size)


@kernel
def add_weight_gradient_by_taps(here: Here, marks: ndarray, lines: Lines, x: ndarray, dy: ndarray, dw: ndarray) -> None:
    """Taps `start` to `stop`, for the whole batch."""
    _add_taps(marks, lines, x, dy, dw, here.start, here.stop)
