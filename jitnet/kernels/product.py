"""Products of a table-addressed matrix with another, as calls of a tile. A family takes the tile's `pack`."""

from collections.abc import Callable
from typing import NamedTuple

from numpy import ndarray

from jitnet.core.compile import helper, kernel, kernel_family
from jitnet.core.entry import Here
from jitnet.kernels.finishing import Finishing, finish_block
from jitnet.kernels.routine import call_routine
from jitnet.kernels.skipping import Block, density, gradient_skips_zeros, is_large_enough, share
from jitnet.kernels.tiles.base import ACCUMULATE, ADD_BIAS, RECTIFY, Routines, left_operand
from jitnet.kernels.tiles.sparse import MOST_ROWS
from jitnet.kernels.vector import fetch_line

# Columns of a table of panels
X_OFFSET, Y_OFFSET, WEIGHT_OFFSET, WIDTH = range(4)
PACKED_AT_ONCE = 32  # depths of one panel
# The processor does not foresee a walk down long rows. So panels take turns, to read along them, and fetch ahead.
_LONG_ROW, _ROWS_IN_TURN, _ROWS_AHEAD = 512, 8, 16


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
    depths_in_row: int  # the tile's


@kernel_family
def pack(pack_panel: Callable[..., None], depths_in_row: int) -> Callable[..., None]:
    def pack(here: Here, weight: ndarray, panels: ndarray, strides: tuple, depth: int, packed: ndarray) -> None:
        """An item is PACKED_AT_ONCE depths of one panel. Items follow the order of the weight in memory."""
        blocks = -(-depth // PACKED_AT_ONCE)
        for item in range(here.start, here.stop):
            block, panel = divmod(item, len(panels)) if strides[1] == 1 else (item % blocks, item // blocks)
            k = block * PACKED_AT_ONCE
            start, width = panels[panel, WEIGHT_OFFSET] + k * strides[0], panels[panel, WIDTH]
            target = (panel * packed.shape[1] + k // depths_in_row) * packed.shape[2]
            pack_panel(weight, start, strides, min(PACKED_AT_ONCE, depth - k), width, packed, target)

    return pack


@helper
def _begins_group(panels: ndarray, first: int, panel: int) -> bool:
    """Whether the panel meets other columns of X than the one before."""
    return panel == first or panels[panel, X_OFFSET] != panels[panel - 1, X_OFFSET]


@helper
def _columns_of(panels: ndarray) -> tuple[int, int]:
    """The first column and the width of panels that lie side by side in Y."""
    return panels[0, Y_OFFSET], panels[-1, Y_OFFSET] + panels[-1, WIDTH] - panels[0, Y_OFFSET]


@helper
def _multiply(
    tile: Routines, x: ndarray, tables: Tables, rows: tuple, depths: tuple, panels: ndarray, packed: ndarray,
    bias: ndarray, y: ndarray, flags: int, finishing: Finishing,
) -> None:  # fmt: skip
    """`rows` are the first and the end, counted through all the samples. `depths` are those that `packed` holds."""
    (x_rows, x_depth, y_rows, _, samples, row_block, depth_block, depths_in_row), (top, bottom) = tables, rows
    depth, (column, width) = len(x_depth), _columns_of(panels)
    while top < bottom:
        sample, i = top // len(x_rows) * samples, top % len(x_rows)
        height = min(row_block, len(x_rows) - i, bottom - top)
        for k in range(depths[0], depths[1], depth_block):
            # The bias goes in with the first block of the sum, and ReLU follows the last.
            now = (flags & (ADD_BIAS | ACCUMULATE)) if k == 0 else ACCUMULATE
            if k + depth_block >= depth:
                now |= flags & RECTIFY
            row, length = (k - depths[0]) // depths_in_row, min(depth_block, depth - k)
            if tile.skipping.routine and height <= MOST_ROWS and is_large_enough(x, height, length, width):
                start, corner = sample * x.shape[1] + x_rows[i] + k, sample * y.shape[1] + column
                if density(Block(x, start, depth, height, length)) <= tile.skipping.most_density:
                    operands = (x, start), (packed, row * packed.shape[2]), (bias, column), (y, corner + y_rows[i])
                    strides = depth, packed[0].size, y_rows[1] - y_rows[0]
                    call_routine(tile.skipping.routine, operands, (height, length, width, *strides, now))
                    if k + depth_block >= depth:
                        finish_block(finishing, y, corner, y_rows, i, height, width)
                    continue
            for panel in range(len(panels)):
                block = (x, sample * x.shape[1] + panels[panel, X_OFFSET]), (x_rows, i), (x_depth, k)
                corner = sample * y.shape[1] + panels[panel, Y_OFFSET]
                places = (
                    *left_operand(tile, block, height, length, _begins_group(panels, 0, panel)),
                    (packed, (panel * packed.shape[1] + row) * packed.shape[2]),
                    (bias, panels[panel, Y_OFFSET]),
                    (y, corner),
                    (y_rows, i),
                )
                call_routine(tile.multiply, places, (height, length, panels[panel, WIDTH], now))
                if k + depth_block >= depth:
                    finish_block(finishing, y, corner, y_rows, i, height, panels[panel, WIDTH])
        top += height


@helper
def rows_in(x: ndarray, tables: Tables) -> int:
    return len(x) * (len(tables.x_rows) // tables.samples)


@kernel
def multiply(
    tile: Routines, x: ndarray, tables: Tables, packed: ndarray, bias: ndarray, y: ndarray, flags: int,
    finishing: Finishing,
) -> None:  # fmt: skip
    """Y = X W, with the tile's flags."""
    rows, depths = (0, rows_in(x, tables)), (0, len(tables.x_depth))
    _multiply(tile, x, tables, rows, depths, tables.panels, packed, bias, y, flags, finishing)


@helper
def own_panels(here: Here, x: ndarray, tables: Tables, band: int, height: int) -> tuple[tuple[int, int], int, int]:
    """The rows of a band, and the first and the end of its panels that are among the items."""
    rows, count = (band * height, min((band + 1) * height, rows_in(x, tables))), len(tables.panels)
    return rows, max(here.start - band * count, 0), min(here.stop - band * count, count)


@kernel
def multiply_panels(
    here: Here, height: int, tile: Routines, x: ndarray, tables: Tables, packed: ndarray, bias: ndarray, y: ndarray,
    flags: int, finishing: Finishing,
) -> None:  # fmt: skip
    """For batches with too few samples to go round. An item is one panel of a band of Y, which has `height` rows."""
    for band in range(here.start // len(tables.panels), -(-here.stop // len(tables.panels))):
        rows, first, last = own_panels(here, x, tables, band, height)
        depths, panels = (0, len(tables.x_depth)), tables.panels[first:last]
        _multiply(tile, x, tables, rows, depths, panels, packed[first:], bias, y, flags, finishing)


def _pack_block(pack_panel: Callable[..., None]) -> Callable[..., None]:
    @helper
    def pack_block(
        source: ndarray, corner: int, strides: tuple, depth: int, panels: ndarray, offset: int, depths_in_row: int,
        packed: ndarray,
    ) -> None:  # fmt: skip
        """`offset` is the column of the table that says how far after `corner` each panel begins."""
        in_turns = strides[0] > _LONG_ROW and strides[1] == 1
        step = depth if not in_turns else _ROWS_IN_TURN if depths_in_row == 1 else PACKED_AT_ONCE
        for k in range(0, depth, step):
            for panel in range(len(panels)):
                start, width = corner + panels[panel, offset] + k * strides[0], panels[panel, WIDTH]
                for row in range(_ROWS_AHEAD, min(_ROWS_AHEAD + step, depth - k) if in_turns else 0):
                    for j in range(0, width, 16):
                        fetch_line(source, start + row * strides[0] + j)
                target = (panel * packed.shape[1] + k // depths_in_row) * packed.shape[2]
                pack_panel(source, start, strides, min(step, depth - k), width, packed, target)

    return pack_block


@kernel_family
def pack_and_multiply_panels(pack_panel: Callable[..., None]) -> Callable[..., None]:
    pack_block = _pack_block(pack_panel)

    def pack_and_multiply_panels(
        here: Here, height: int, tile: Routines, x: ndarray, tables: Tables, packed: ndarray, bias: ndarray, y: ndarray,
        flags: int, finishing: Finishing, weight: ndarray, strides: tuple,
    ) -> None:  # fmt: skip
        """The same for weights that change at every step: a block of a few panels is packed into scratch, and used."""
        depth, in_row = len(tables.x_depth), tables.depths_in_row
        for band in range(here.start // len(tables.panels), -(-here.stop // len(tables.panels))):
            rows, begin, end = own_panels(here, x, tables, band, height)
            parts = -(-(end - begin) // len(packed))
            for part in range(parts):
                first, last = share(end - begin, part, parts)
                panels = tables.panels[begin + first : begin + last]
                for k in range(0, depth, tables.depth_block):
                    length = min(tables.depth_block, depth - k)
                    pack_block(weight, k * strides[0], strides, length, panels, WEIGHT_OFFSET, in_row, packed)
                    _multiply(tile, x, tables, rows, (k, k + length), panels, packed, bias, y, flags, finishing)

    return pack_and_multiply_panels


def _block_of_gradient(pack_panel: Callable[..., None]) -> Callable[..., None]:
    """A block of dW is (first row, last row, first panel, last panel). `depth_block` rows of dY are packed at once."""
    pack_block = _pack_block(pack_panel)

    @helper
    def block_of_gradient(
        tile: Routines, x: ndarray, tables: Tables, dy: ndarray, dw: ndarray, dw_rows: ndarray, packed: ndarray,
        block: ndarray, flags: int,
    ) -> None:  # fmt: skip
        x_rows, x_depth, _, panels, samples, row_block, depth_block, in_row = tables
        top, bottom, first, last = block[0], block[1], block[2], block[3]
        columns, panel_size = dy.shape[1] // (len(x_rows) // samples), packed[0].size
        for sample in range(0, len(x), samples):
            rows = min(samples, len(x) - sample) * (len(x_rows) // samples)
            for i in range(0, rows, depth_block):
                length = min(depth_block, rows - i)
                corner = sample * dy.shape[1] + i * columns
                if tile.skipping.routine:
                    column, width = _columns_of(panels[first:last])
                    x_block = Block(x, sample * x.shape[1] + x_rows[i] + top, len(x_depth), length, bottom - top)
                    dy_block = Block(dy, corner + column, columns, length, width)
                    if gradient_skips_zeros(tile.skipping, x_block, dy_block, dw, dw_rows[top] + column, flags):
                        flags = ACCUMULATE
                        continue
                pack_block(dy, corner, (columns, 1), length, panels[first:last], Y_OFFSET, in_row, packed)
                for k in range(top, bottom, row_block):
                    height = min(row_block, bottom - k)
                    for panel in range(first, last):
                        # The transpose of X is X with its two tables swapped.
                        left = (x, sample * x.shape[1] + panels[panel, X_OFFSET]), (x_depth, k), (x_rows, i)
                        places = (
                            *left_operand(tile, left, height, length, _begins_group(panels, first, panel)),
                            (packed, (panel - first) * panel_size),
                            (dw, 0),
                            (dw, panels[panel, WEIGHT_OFFSET]),
                            (dw_rows, k),
                        )
                        call_routine(tile.multiply, places, (height, length, panels[panel, WIDTH], flags))
                flags = ACCUMULATE

    return block_of_gradient


@kernel_family
def add_weight_gradient(pack_panel: Callable[..., None]) -> Callable[..., None]:
    block_of_gradient = _block_of_gradient(pack_panel)

    def add_weight_gradient(
        tile: Routines, x: ndarray, tables: Tables, dy: ndarray, dw: ndarray, dw_rows: ndarray, packed: ndarray,
        blocks: ndarray,
    ) -> None:  # fmt: skip
        """dW += Xᵀ dY over the samples given."""
        for block in range(len(blocks)):
            block_of_gradient(tile, x, tables, dy, dw, dw_rows, packed, blocks[block], ACCUMULATE)

    return add_weight_gradient


@kernel_family
def weight_gradient_blocks(pack_panel: Callable[..., None]) -> Callable[..., None]:
    block_of_gradient = _block_of_gradient(pack_panel)

    def weight_gradient_blocks(
        here: Here, tile: Routines, x: ndarray, tables: Tables, dy: ndarray, dw: ndarray, dw_rows: ndarray,
        packed: ndarray, blocks: ndarray,
    ) -> None:  # fmt: skip
        """Blocks `start` to `stop` of dW = Xᵀ dY over the whole batch."""
        for block in range(here.start, here.stop):
            block_of_gradient(tile, x, tables, dy, dw, dw_rows, packed, blocks[block], 0)

    return weight_gradient_blocks


class Stack(NamedTuple):
    """Where the matrices of several products C = A B lie in the arrays a, b and c. C's rows are contiguous."""

    starts: ndarray  # (products, 3), which come again with each sample
    periods: tuple  # from one sample to the next in each array; zero in one that all share
    a_strides: tuple
    b_strides: tuple
    sizes: tuple  # rows, depth and columns. Rows or depth may be 0, for as many as the samples at hand make.
    a_rows: ndarray  # the offsets within one block
    a_depth: ndarray
    c_rows: ndarray


@helper
def stack_sizes(b: ndarray, c: ndarray, stack: Stack) -> tuple[int, int, int, int]:
    """The samples, rows, depth and columns."""
    rows, depth, columns = stack.sizes
    samples = c.size // stack.periods[2] if stack.periods[2] else 1
    return samples, rows if rows else c.size // columns, depth if depth else b.size // columns, columns


@kernel_family
def multiply_matrices(pack_panel: Callable[..., None]) -> Callable[..., None]:
    def multiply_matrices(
        tile: Routines, a: ndarray, b: ndarray, stack: Stack, packed: ndarray, flags: int, c: ndarray
    ) -> None:
        """Each block of a few panels of B is packed into scratch, and used."""
        starts, periods, a_strides, b_strides, _, a_rows, a_depth, c_rows = stack
        (samples, rows, depth, columns), step = stack_sizes(b, c, stack), packed.shape[2]
        for product in range(samples * len(starts)):
            sample, index = divmod(product, len(starts))
            left, right = sample * periods[0] + starts[index, 0], sample * periods[1] + starts[index, 1]
            result = sample * periods[2] + starts[index, 2]
            for first in range(0, columns, len(packed) * step):
                panels = range(first, min(first + len(packed) * step, columns), step)
                for k in range(0, depth, len(a_depth)):
                    length, now = min(len(a_depth), depth - k), ACCUMULATE if k else flags
                    for j in panels:
                        start, width = right + k * b_strides[0] + j * b_strides[1], min(step, columns - j)
                        pack_panel(b, start, b_strides, length, width, packed, (j - first) * packed.shape[1])
                    for i in range(0, rows, len(a_rows)):
                        block = (a, left + i * a_strides[0] + k * a_strides[1]), (a_rows, 0), (a_depth, 0)
                        height, to = min(len(a_rows), rows - i), result + i * columns
                        for j in panels:
                            others = (packed, (j - first) * packed.shape[1]), (c, 0), (c, to + j), (c_rows, 0)
                            places = *left_operand(tile, block, height, length, j == first), *others
                            call_routine(tile.multiply, places, (height, length, min(step, columns - j), now))

    return multiply_matrices
