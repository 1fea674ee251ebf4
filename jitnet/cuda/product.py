"""Products of a table-addressed matrix with weights: dense layers, and convolutions as implicit matrix products.

A block works out a square tile of the result. Its threads bring a slice of each operand into shared memory, and each
keeps CELLS × CELLS sums in registers.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from jitnet.cuda.formulas import on_gpu
from jitnet.cuda.runtime import (
    CELLS,
    SIDE,
    TILE,
    add_at,
    add_flat,
    all_blocks,
    all_threads,
    barrier,
    block,
    first_item,
    helper,
    thread,
    twin_of,
)
from jitnet.kernels import product as cpu
from jitnet.kernels.product import WEIGHT_OFFSET, WIDTH, X_OFFSET, Y_OFFSET, Stack, Tables
from jitnet.kernels.tiles.base import ACCUMULATE, ADD_BIAS, RECTIFY

_ROWS_IN_A_SUM = 32 * SIDE  # of a weight gradient, for one block, so that a long batch keeps many blocks busy


@twin_of(cpu.pack)
def pack(dtype: np.dtype, *_: Any) -> Callable[..., None]:
    def pack(here: ndarray, weight: ndarray, panels: ndarray, strides: tuple, depth: int, packed: ndarray) -> None:
        for i in range(first_item(), packed.size, all_threads()):
            (panel, k), j = divmod(i // TILE, depth), i % TILE
            at = panels[panel, WEIGHT_OFFSET] + k * strides[0] + j * strides[1]
            packed.flat[i] = weight.flat[at] if j < panels[panel, WIDTH] else weight.dtype.type(0)

    return pack


@helper
def _row_start(row: int, starts: ndarray, samples: int, array: ndarray) -> int:
    return row // len(starts) * samples * array.shape[1] + starts[row % len(starts)]


@helper
def _clear(sums: ndarray) -> None:
    for p in range(CELLS):
        for q in range(CELLS):
            sums[p, q] = 0


@helper
def _add_slice(left: ndarray, right: ndarray, sums: ndarray) -> None:
    """A thread's cells are SIDE apart, so that neighbouring threads read neighbouring cells."""
    down, across = divmod(thread(), SIDE)
    barrier()
    for k in range(SIDE):
        for p in range(CELLS):
            for q in range(CELLS):
                sums[p, q] += left[k, down + p * SIDE] * right[k, across + q * SIDE]
    barrier()


@twin_of(cpu.multiply)
def multiply(
    room: tuple, tile: int, x: ndarray, tables: Tables, packed: ndarray, bias: ndarray, y: ndarray, flags: int,
    finishing: tuple,
) -> None:  # fmt: skip
    (left, right, sums, starts), (x_rows, x_depth, y_rows, panels, samples, _, _, _) = room, tables
    rows = len(x) * (len(x_rows) // samples)
    depth = len(x_depth)
    zero = x.dtype.type(0)
    down, across = divmod(thread(), SIDE)
    for item in range(block(), -(-rows // TILE) * len(panels), all_blocks()):
        top, panel = item // len(panels) * TILE + down, item % len(panels)
        _clear(sums)
        for p in range(CELLS):
            starts[p] = _row_start(min(top + p * SIDE, rows - 1), x_rows, samples, x) + panels[panel, X_OFFSET]
        for k in range(0, depth, SIDE):
            for p in range(CELLS):
                left[across, down + p * SIDE] = x.flat[starts[p] + x_depth[k + across]] if k + across < depth else zero
                right[down, across + p * SIDE] = (
                    packed[panel, k + down, across + p * SIDE] if k + down < depth else zero
                )
            _add_slice(left, right, sums)
        for p in range(CELLS):
            start = _row_start(min(top + p * SIDE, rows - 1), y_rows, samples, y)
            for q in range(CELLS):
                if top + p * SIDE < rows and across + q * SIDE < panels[panel, WIDTH]:
                    column = panels[panel, Y_OFFSET] + across + q * SIDE
                    value = sums[p, q] + (bias[column] if flags & ADD_BIAS else zero)
                    if flags & ACCUMULATE:  # where windows overlap
                        add_flat(y, start + column, value)
                    else:
                        y.flat[start + column] = zero if flags & RECTIFY and value < zero else value


@twin_of(cpu.add_weight_gradient)
def add_weight_gradient(dtype: np.dtype, *_: Any) -> Callable[..., None]:
    def add_weight_gradient(
        room: tuple, tile: int, x: ndarray, tables: Tables, dy: ndarray, dw: ndarray, dw_rows: ndarray,
        packed: ndarray, blocks: ndarray,
    ) -> None:  # fmt: skip
        (left, right, sums, starts), (x_rows, x_depth, _, panels, samples, _, _, _) = room, tables
        rows = len(x) * (len(x_rows) // samples)
        depth = len(x_depth)
        zero = x.dtype.type(0)
        tiles, columns = -(-depth // TILE) * len(panels), dy.size // rows
        down, across = divmod(thread(), SIDE)
        for item in range(block(), -(-rows // _ROWS_IN_A_SUM) * tiles, all_blocks()):
            first = item // tiles * _ROWS_IN_A_SUM
            top = item % tiles // len(panels) * TILE
            panel = item % len(panels)
            _clear(sums)
            for p in range(CELLS):
                starts[p] = x_depth[min(top + across + p * SIDE, depth - 1)] + panels[panel, X_OFFSET]
            for slice_start in range(first, min(first + _ROWS_IN_A_SUM, rows), SIDE):
                row = slice_start + down
                start = _row_start(min(row, rows - 1), x_rows, samples, x)
                for p in range(CELLS):
                    j = across + p * SIDE
                    left[down, j] = x.flat[start + starts[p]] if row < rows else zero
                    right[down, j] = (
                        dy.flat[row * columns + panels[panel, Y_OFFSET] + j]
                        if row < rows and j < panels[panel, WIDTH]
                        else zero
                    )
                _add_slice(left, right, sums)
            for p in range(CELLS):
                for q in range(CELLS):
                    if top + down + p * SIDE < depth and across + q * SIDE < panels[panel, WIDTH]:
                        add_at(
                            dw, (top + down + p * SIDE, panels[panel, WEIGHT_OFFSET] + across + q * SIDE), sums[p, q]
                        )

    return add_weight_gradient


@twin_of(cpu.multiply_matrices)
def multiply_matrices(dtype: np.dtype, *_: Any) -> Callable[..., None]:
    stack_sizes = on_gpu(cpu.stack_sizes, dtype)

    def multiply_matrices(
        tile: int, a: ndarray, b: ndarray, stack: Stack, packed: ndarray, flags: int, c: ndarray
    ) -> None:
        """A thread takes a cell of the result."""
        starts, periods, a_strides, b_strides = stack.starts, stack.periods, stack.a_strides, stack.b_strides
        samples, rows, depth, columns = stack_sizes(b, c, stack)
        for i in range(first_item(), samples * len(starts) * rows * columns, all_threads()):
            sample, index = divmod(i // (rows * columns), len(starts))
            row, column = divmod(i % (rows * columns), columns)
            left = sample * periods[0] + starts[index, 0] + row * a_strides[0]
            right = sample * periods[1] + starts[index, 1] + column * b_strides[1]
            at = sample * periods[2] + starts[index, 2] + row * columns + column
            total = c.flat[at] if flags & ACCUMULATE else c.dtype.type(0)
            for k in range(depth):
                total += a.flat[left + k * a_strides[1]] * b.flat[right + k * b_strides[0]]
            c.flat[at] = total

    return multiply_matrices
