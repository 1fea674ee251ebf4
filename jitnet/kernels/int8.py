"""Products in 8 bits: rounding the activations and the weights to codes, and the loops around `tiles.int8`.

Trained networks tend to have small weights for an input whose values are large. So each input channel is multiplied by
the square root of its weights' size, and the weights are divided by that. This evens out both, as SmoothQuant does
(Xiao et al., 2023), but needs no data. It halves the error of all-MiniLM-L6-v2.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from jitnet.core.compile import helper, kernel
from jitnet.core.entry import Here
from jitnet.kernels.finishing import Finishing, finish_block
from jitnet.kernels.product import WEIGHT_OFFSET, WIDTH, X_OFFSET, Y_OFFSET, Tables, own_panels, rows_in
from jitnet.kernels.routine import call_routine
from jitnet.kernels.sums import range_of_products
from jitnet.kernels.tiles.int8 import GROUP

LARGEST_CODE = 127  # of a weight
_STEPS = 254  # over an activation's range. The one code to spare lets zero be exact, with no code out of bounds.
_ROUNDER = 1.5 * 2**23  # adding this rounds a float32 to a whole number, and leaves that in its low bits
_SMALLEST_SCALE = 1e-37  # whose inverse is finite


class Lines(NamedTuple):
    """Where the values that share a scale lie among their codes, which may have padding around them."""

    sources: ndarray
    targets: ndarray
    is_padded: int


class Weights(NamedTuple):
    factors: ndarray  # for each channel of the input, repeated over one line
    packed: ndarray  # (panels, groups, columns × 4) in int8
    columns: ndarray  # (panels, 2, columns): the scales, and the bits of the int32 sums


@kernel
def quantize(x: ndarray, lines: Lines, factors: ndarray, offset: int, ranges: ndarray, codes: ndarray) -> None:
    """A sample falls into as many equal parts as it has ranges. A part that is not finite gets NaN as its scale."""
    parts, real = ranges.shape[1] // 2, np.float32
    size, room = x.shape[1] // parts, codes.shape[1] // parts
    for part in range(len(x) * parts):
        low = high = real(0)
        for source in lines.sources:
            least, most = range_of_products(x, part * size + source, factors)
            low, high = least if least < low or least != least else low, most if most > high or most != most else high
        scale = high / real(_STEPS) - low / real(_STEPS)
        factor = real(1) / scale if scale > real(_SMALLEST_SCALE) else real(0)
        zero = real(min(math.ceil(-low * factor), _STEPS + 1) - offset if factor else -offset)
        ranges.flat[2 * part], ranges.flat[2 * part + 1] = scale, zero
        if lines.is_padded:
            for i in range(part * room, (part + 1) * room):
                codes.flat[i] = np.int32(zero)
        shift = zero + real(_ROUNDER)
        for line in range(len(lines.sources)):
            source, target = part * size + lines.sources[line], part * room + lines.targets[line]
            for i in range(len(factors)):
                codes.flat[target + i] = real(x.flat[source + i] * factors[i] * factor + shift).view(np.int32)


class Layout(NamedTuple):
    """Of a weight, whose rows go through the channels of one group again and again."""

    depth: int
    columns: int  # of one group
    channels: int  # of one group
    groups: int
    down: int  # from a row to the next
    across: int


@kernel
def choose_factors(here: Here, weight: ndarray, layout: Layout, factors: ndarray) -> None:
    """An item is a channel of the input."""
    for channel in range(here.start, here.stop):
        (group, first), squares = divmod(channel, layout.channels), 0.0
        for k in range(first, layout.depth, layout.channels):
            for j in range(group * layout.columns, (group + 1) * layout.columns):
                squares += np.float64(weight[k * layout.down + j * layout.across]) ** 2
        for i in range(channel, len(factors), layout.channels * layout.groups):
            factors[i] = math.sqrt(math.sqrt(squares))


@kernel
def pack(
    here: Here, weight: ndarray, layout: Layout, panels: ndarray, rows: ndarray, values: ndarray, weights: Weights
) -> None:
    """An item is a panel. `rows` (groups, 4) has the weight's row for each depth of the tile, or −1 for zeros.

    A column's scale keeps each code, and the sum of each pair, within ±127. `values` is scratch for one panel, since
    another thread may be predicting with the packed one.
    """
    real = np.float32
    for panel in range(here.start, here.stop):
        width = panels[panel, WIDTH]
        for depth in range(rows.size):
            k = max(rows.flat[depth], 0)
            factor = weights.factors[panels[panel, X_OFFSET] + k % layout.channels]
            inverse = real(1) / factor if factor and rows.flat[depth] >= 0 else real(0)
            for j in range(width):
                values[j, depth] = (
                    weight[k * layout.down + (panels[panel, WEIGHT_OFFSET] + j) * layout.across] * inverse
                )
        for j in range(width):
            largest, total = real(0), 0
            for depth in range(0, rows.size, 2):
                first, second = values[j, depth], values[j, depth + 1]
                size = max(abs(first + second), abs(first), abs(second))
                largest = size if size > largest or size != size else largest
            scale = largest / real(LARGEST_CODE)
            inverse = real(1) / scale if scale > real(_SMALLEST_SCALE) else real(0)
            for g in range(len(rows)):
                for k in range(GROUP):
                    code = np.int32(np.rint(values[j, g * GROUP + k] * inverse)) if inverse else np.int32(0)
                    weights.packed[panel, g, j * GROUP + k] = code
                    total += int(code)
            weights.columns[panel, 0, j], weights.columns[panel, 1, j] = scale, np.int32(total).view(np.float32)


@helper
def _multiply(
    tile: int, codes: ndarray, ranges: ndarray, range_rows: ndarray, tables: Tables, rows: tuple, first: int, last: int,
    weights: Weights, bias: ndarray, y: ndarray, flags: int, finishing: Finishing,
) -> None:  # fmt: skip
    """`rows` are the first and the end, counted through all the samples. `first` and `last` are panels."""
    (x_rows, x_depth, y_rows, panels, samples, row_block, _, _), (top, bottom), (_, packed, columns) = (
        tables,
        rows,
        weights,
    )
    while top < bottom:
        sample, i = top // len(x_rows) * samples, top % len(x_rows)
        height = min(row_block, len(x_rows) - i, bottom - top)
        for panel in range(first, last):
            corner, width = sample * y.shape[1] + panels[panel, Y_OFFSET], panels[panel, WIDTH]
            places = (
                (codes, sample * codes.shape[1] + panels[panel, X_OFFSET]), (x_rows, i), (x_depth, 0),
                (packed, panel * packed[0].size), (ranges, sample * ranges.shape[1]), (range_rows, i),
                (columns, panel * columns[0].size), (bias, panels[panel, Y_OFFSET]), (y, corner), (y_rows, i),
            )  # fmt: skip
            call_routine(tile, places, (height, len(x_depth), width, flags))
            finish_block(finishing, y, corner, y_rows, i, height, width)
        top += height


@kernel
def multiply(
    tile: int, codes: ndarray, ranges: ndarray, range_rows: ndarray, tables: Tables, weights: Weights, bias: ndarray,
    y: ndarray, flags: int, finishing: Finishing,
) -> None:  # fmt: skip
    rows, count = (0, rows_in(codes, tables)), len(tables.panels)
    _multiply(tile, codes, ranges, range_rows, tables, rows, 0, count, weights, bias, y, flags, finishing)


@kernel
def multiply_panels(
    here: Here, height: int, tile: int, codes: ndarray, ranges: ndarray, range_rows: ndarray, tables: Tables,
    weights: Weights, bias: ndarray, y: ndarray, flags: int, finishing: Finishing,
) -> None:  # fmt: skip
    """Items are as for `product.multiply_panels`."""
    for band in range(here.start // len(tables.panels), -(-here.stop // len(tables.panels))):
        rows, first, last = own_panels(here, codes, tables, band, height)
        _multiply(tile, codes, ranges, range_rows, tables, rows, first, last, weights, bias, y, flags, finishing)
