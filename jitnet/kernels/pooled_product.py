"""A shallow convolution and the max pooling after it, whose cells never leave the registers or the first cache.

Rows of X come in the order of the pooling windows, each with its `CELLS` cells.
"""

from typing import Any

from numpy import ndarray

from jitnet.core.compile import kernel
from jitnet.kernels import emit
from jitnet.kernels.emit import I32, I64
from jitnet.kernels.product import WEIGHT_OFFSET, WIDTH, X_OFFSET, Y_OFFSET, Tables
from jitnet.kernels.routine import call_routine
from jitnet.kernels.tiles.base import ACCUMULATE, RECTIFY, Arguments
from jitnet.kernels.tiles.float import FloatRoutine
from jitnet.kernels.vector import lanes, load_first, load_indices, splat, splat_index, store, where_equal

CELLS = 4


class PoolingRoutine(FloatRoutine):
    """A row of C is the maximum over a window's rows of the product, and `winners`, laid out like C, says which."""

    pointers, integers = "dttdddti", 4

    def write(self) -> None:
        *places, self.winners = self.builder.function.args[: len(self.pointers)]
        self.given = Arguments(*places, *self.builder.function.args[len(self.pointers) :])
        self.for_each_width(self.given.width, self.unit.tile_vectors, self.strip)

    def strip(self, vectors: int) -> None:
        builder, given, firsts = self.builder, self.given, self.firsts(vectors)
        bias, at_once = self.bias(firsts), self.unit.tile_rows(vectors) // CELLS
        last = builder.sub(given.rows, I64(1))

        def one_tile(first: Any, _: Any) -> None:
            windows = [emit.smaller(builder, builder.add(first, I64(i)), last) for i in range(at_once)]
            rows = [
                builder.add(builder.mul(window, I64(CELLS)), I64(cell)) for window in windows for cell in range(CELLS)
            ]
            sums = self.sums(rows, firsts, bias, 1)
            for i, window in enumerate(windows):
                self.finish_window(self.look_up(given.c_rows, window), sums[i * CELLS : (i + 1) * CELLS])

        self.loop(I64(0), given.rows, at_once, [], one_tile)

    def finish_window(self, offset: Any, cells: list[list[Any]]) -> None:
        builder, given = self.builder, self.given
        for j, (best, *others) in enumerate(zip(*cells, strict=True)):
            winner = emit.splat(builder, I32(0), self.lanes)
            for cell, value in enumerate(others, 1):
                wins = emit.beats(builder, value, best)
                best = builder.select(wins, value, best)
                winner = builder.select(wins, winner.type([cell] * self.lanes), winner)
            count = builder.sub(given.width, I64(j * self.lanes)) if j == len(cells[0]) - 1 else None
            for array, value in (
                (given.c, self.rectified(best, self.has(given.flags, RECTIFY))),
                (self.winners, winner),
            ):
                emit.store(builder, self.at(self.at(array, offset), j * self.lanes), value, count)


@kernel
def multiply_and_pool(
    tile: int, x: ndarray, tables: Tables, packed: ndarray, bias: ndarray, flags: int, y: ndarray, winners: ndarray
) -> None:
    x_rows, x_depth, y_rows, panels, samples, row_block, _, _ = tables
    total = len(x) * (len(y_rows) // samples)
    for first in range(0, total, row_block):
        for panel in range(len(panels)):
            column = panels[panel, Y_OFFSET]
            weights = (packed, panel * packed.shape[1] * packed.shape[2])
            a, rows = (x, panels[panel, X_OFFSET]), (x_rows, first * CELLS)
            places = (a, rows, (x_depth, 0), weights, (bias, column), (y, column), (y_rows, first), (winners, column))
            call_routine(tile, places, (min(row_block, total - first), len(x_depth), panels[panel, WIDTH], flags))


@kernel
def add_weight_gradient(
    tile: int, x: ndarray, tables: Tables, block: ndarray, dy: ndarray, winners: ndarray, dw: ndarray,
    dw_rows: ndarray,
) -> None:  # fmt: skip
    """With the zeros, which for a first layer's short windows is quicker than finding the values between them.

    `block` (rows, panel width) is scratch.
    """
    x_rows, x_depth, panels = tables.x_rows, tables.x_depth, tables.panels
    total = dy.size // dw.shape[1]
    at_once = len(block) // CELLS
    width = block.shape[1]
    zero = splat(x, 0)
    for first in range(0, total, at_once):
        count = min(at_once, total - first)
        for panel in range(len(panels)):
            used = panels[panel, WIDTH]
            for j in range(0, used, lanes(x)):
                for w in range(count):
                    at = (first + w) * dw.shape[1] + panels[panel, Y_OFFSET] + j
                    value = load_first(dy, at, used - j)
                    winner = load_indices(x, winners, at, used - j)
                    for cell in range(CELLS):
                        chosen = where_equal(winner, splat_index(x, cell), value, zero)
                        store(block, (w * CELLS + cell) * width + j, chosen)
            sums, rows = (dw, panels[panel, WEIGHT_OFFSET]), (x_rows, first * CELLS)
            places = ((x, panels[panel, X_OFFSET]), (x_depth, 0), rows, (block, 0), sums, sums, (dw_rows, 0))
            call_routine(tile, places, (len(x_depth), count * CELLS, used, ACCUMULATE))
