"""Products of a table-addressed matrix with weights. Dense layers and all convolutions are made of these."""

from typing import NamedTuple

from numpy import ndarray

from jitnet.core.compile import helper, kernel
from jitnet.core.entry import Here
from jitnet.kernels.routine import call_routine
from jitnet.kernels.tile import ACCUMULATE, ADD_BIAS, RECTIFY
from jitnet.kernels.vector import lanes, load, load_first, splat, store, store_first, transpose

# Columns of a table of panels
X_OFFSET, Y_OFFSET, WEIGHT_OFFSET, WIDTH = range(4)


class Tables(NamedTuple):
    """Where the cells of `Y = X W` lie in the arrays x and y.

    X[i, k] is x[x_rows[i] + x_depth[k] + X_OFFSET], and column j of a panel of Y is y[y_rows[i] + Y_OFFSET + j].
    The row tables cover `samples` samples, and a kernel that is given more takes them that many at a time.
    """

    x_rows: ndarray
    x_depth: ndarray
    y_rows: ndarray
    panels: ndarray
    samples: int
    row_block: int  # rows and depth to take at a time, so that the operands stay in cache
    depth_block: int


@helper
def _pack_rows(source: ndarray, start: int, stride: int, rows: int, width: int, packed: ndarray, panel: int) -> None:
    panel_width, step = packed.shape[2], lanes(packed)
    target = panel * packed.shape[1] * panel_width
    if width == panel_width:
        for k in range(rows):
            for j in range(0, panel_width, step):
                store(packed, target + k * panel_width + j, load(source, start + k * stride + j))
    else:
        for j in range(0, width, step):
            for k in range(rows):
                store(packed, target + k * panel_width + j, load_first(source, start + k * stride + j, width - j))


@kernel
def pack(here: Here, weight: ndarray, panels: ndarray, packed: ndarray) -> None:
    """Copy rows `start` to `stop` of weight (depth, columns) into packed (panels, depth, panel width)."""
    depth, panel_width, step = packed.shape[1], packed.shape[2], lanes(packed)
    for k in range(here.start, here.stop):
        for panel in range(len(panels)):
            source = k * weight.shape[1] + panels[panel, WEIGHT_OFFSET]
            width = panels[panel, WIDTH]
            for j in range(0, width, step):
                store(packed, (panel * depth + k) * panel_width + j, load_first(weight, source + j, width - j))


@helper
def _pack_columns(weight: ndarray, start: int, width: int, packed: ndarray, panel: int) -> None:
    depth, panel_width = packed.shape[1], packed.shape[2]
    step = lanes(packed)
    whole_width, whole_depth = width - width % step, depth - depth % step
    for j in range(0, whole_width, step):
        for k in range(0, whole_depth, step):
            transpose(
                weight,
                start + j * weight.shape[1] + k,
                weight.shape[1],
                packed,
                (panel * depth + k) * panel_width + j,
                panel_width,
            )
    for j in range(width):
        for k in range(whole_depth if j < whole_width else 0, depth):
            packed.flat[(panel * depth + k) * panel_width + j] = weight.flat[start + j * weight.shape[1] + k]


@kernel
def pack_transposed(here: Here, weight: ndarray, panels: ndarray, packed: ndarray) -> None:
    """Fill panels `start` to `stop` of packed (panels, depth, panel width), whose columns are rows of the weight."""
    for panel in range(here.start, here.stop):
        _pack_columns(weight, panels[panel, WEIGHT_OFFSET], panels[panel, WIDTH], packed, panel)


@helper
def _multiply(
    tile: int, x: ndarray, tables: Tables, panels: ndarray, packed: ndarray, bias: ndarray, y: ndarray, flags: int
) -> None:
    x_rows, x_depth, y_rows, _, samples, row_block, depth_block = tables
    depth, panel_width = packed.shape[1], packed.shape[2]
    for sample in range(0, len(x), samples):
        rows = min(samples, len(x) - sample) * (len(x_rows) // samples)
        for i in range(0, rows, row_block):
            for k in range(0, depth, depth_block):
                # The bias goes in with the first block of the sum, and ReLU follows the last.
                now = (flags & (ADD_BIAS | ACCUMULATE)) if k == 0 else ACCUMULATE
                if k + depth_block >= depth:
                    now |= flags & RECTIFY
                for panel in range(len(panels)):
                    places = (
                        (x, sample * x.shape[1] + panels[panel, X_OFFSET]),
                        (x_rows, i),
                        (x_depth, k),
                        (packed, (panel * depth + k) * panel_width),
                        (bias, panels[panel, Y_OFFSET]),
                        (y, sample * y.shape[1] + panels[panel, Y_OFFSET]),
                        (y_rows, i),
                    )
                    height, length = min(row_block, rows - i), min(depth_block, depth - k)
                    call_routine(tile, places, (height, length, panels[panel, WIDTH], now))


@kernel
def multiply(tile: int, x: ndarray, tables: Tables, packed: ndarray, bias: ndarray, y: ndarray, flags: int) -> None:
    """Y = X W, with the tile's flags."""
    _multiply(tile, x, tables, tables.panels, packed, bias, y, flags)


@kernel
def multiply_panels(
    here: Here, tile: int, x: ndarray, tables: Tables, packed: ndarray, bias: ndarray, y: ndarray, flags: int
) -> None:
    """Panels `start` to `stop` of Y = X W: for batches with too few rows to go round."""
    _multiply(tile, x, tables, tables.panels[here.start : here.stop], packed[here.start :], bias, y, flags)


@kernel
def pack_and_multiply_panels(
    here: Here, tile: int, x: ndarray, tables: Tables, packed: ndarray, bias: ndarray, y: ndarray, flags: int,
    weight: ndarray, transposed: int,
) -> None:  # fmt: skip
    """The same for weights that change at every step: a few panels at a time are packed into scratch, and used."""
    for first in range(here.start, here.stop, len(packed)):
        panels = tables.panels[first : min(first + len(packed), here.stop)]
        for panel in range(len(panels)):
            start, width = panels[panel, WEIGHT_OFFSET], panels[panel, WIDTH]
            if transposed:
                _pack_columns(weight, start, width, packed, panel)
            else:
                _pack_rows(weight, start, weight.shape[1], packed.shape[1], width, packed, panel)
        _multiply(tile, x, tables, panels, packed, bias, y, flags)


@helper
def _weight_gradient(
    tile: int, x: ndarray, tables: Tables, dy: ndarray, dw: ndarray, dw_rows: ndarray, packed: ndarray,
    block: ndarray, flags: int,
) -> None:  # fmt: skip
    x_rows, x_depth, _, panels, samples, row_block, _ = tables
    top, bottom, first, last = block[0], block[1], block[2], block[3]
    columns, pack_rows = dy.shape[1] // (len(x_rows) // samples), packed.shape[1]
    for sample in range(0, len(x), samples):
        rows = min(samples, len(x) - sample) * (len(x_rows) // samples)
        for i in range(0, rows, pack_rows):
            length = min(pack_rows, rows - i)
            for panel in range(first, last):
                start = sample * dy.shape[1] + i * columns + panels[panel, Y_OFFSET]
                _pack_rows(dy, start, columns, length, panels[panel, WIDTH], packed, panel - first)
            for k in range(top, bottom, row_block):
                for panel in range(first, last):
                    # The transpose of X is X with its two tables swapped.
                    places = (
                        (x, sample * x.shape[1] + panels[panel, X_OFFSET]),
                        (x_depth, k),
                        (x_rows, i),
                        (packed, (panel - first) * pack_rows * packed.shape[2]),
                        (dw, 0),
                        (dw, panels[panel, WEIGHT_OFFSET]),
                        (dw_rows, k),
                    )
                    call_routine(tile, places, (min(row_block, bottom - k), length, panels[panel, WIDTH], flags))
            flags = ACCUMULATE


@kernel
def add_weight_gradient(
    tile: int, x: ndarray, tables: Tables, dy: ndarray, dw: ndarray, dw_rows: ndarray, packed: ndarray, blocks: ndarray
) -> None:
    """dW += Xᵀ dY over the samples given. A block of dW is (first row, last row, first panel, last panel)."""
    for block in range(len(blocks)):
        _weight_gradient(tile, x, tables, dy, dw, dw_rows, packed, blocks[block], ACCUMULATE)


@kernel
def weight_gradient_blocks(
    here: Here, tile: int, x: ndarray, tables: Tables, dy: ndarray, dw: ndarray, dw_rows: ndarray, packed: ndarray,
    blocks: ndarray,
) -> None:  # fmt: skip
    """Blocks `start` to `stop` of dW = Xᵀ dY over the whole batch."""
    for block in range(here.start, here.stop):
        _weight_gradient(tile, x, tables, dy, dw, dw_rows, packed, blocks[block], 0)


@kernel
def add_column_sums(x: ndarray, sums: ndarray) -> None:
    """sums (channels,) += the sum of x (samples, positions × channels) over samples and positions."""
    channels, step = len(sums), lanes(x)
    block = 64 * channels  # rows that stay in cache while each vector of channels takes its turn
    for start in range(0, x.size, block):
        stop = min(start + block, x.size)
        for c in range(0, channels, step):
            even = odd = splat(x, 0)
            for row in range(start + c, stop, channels):
                even, odd = odd, even + load_first(x, row, channels - c)
            store_first(sums, c, load_first(sums, c, channels - c) + (even + odd), channels - c)
