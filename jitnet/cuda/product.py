"""Products as calls of the tile: dense layers, convolutions as implicit matrix products, and stacks of matrices."""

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
    block,
    first_item,
    inlined,
    twin_of,
)
from jitnet.cuda.tiles import LEFT, RIGHT, loading_place, own_corner, strided_tile, tile_product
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


@inlined
def _row_start(row: int, starts: ndarray, period: int) -> int:
    return row // len(starts) * period + starts[row % len(starts)]


_by_packed = tile_product(inlined(lambda given, k: given[0][k]), inlined(lambda given, k: k * TILE))
_over_rows = tile_product(
    inlined(lambda given, row: _row_start(row, given[0], given[1])), inlined(lambda given, row: row * given[2])
)


@twin_of(cpu.multiply)
def multiply(
    shared: tuple, tile: int, x: ndarray, tables: Tables, packed: ndarray, bias: ndarray, y: ndarray, flags: int,
    finishing: tuple,
) -> None:  # fmt: skip
    (_, sums, starts, _), (x_rows, x_depth, y_rows, panels, samples, _, _, _) = shared, tables
    rows, zero, (i, j) = len(x) * (len(x_rows) // samples), x.dtype.type(0), own_corner()
    places = loading_place(True), loading_place(False)
    for item in range(block(), -(-rows // TILE) * len(panels), all_blocks()):
        top, panel = item // len(panels) * TILE, item % len(panels)
        for p in range(CELLS):
            row = min(top + places[LEFT][1] + p * SIDE, rows - 1)
            starts[LEFT, p] = _row_start(row, x_rows, samples * x.shape[1]) + panels[panel, X_OFFSET]
            starts[RIGHT, p] = panel * packed.shape[1] * TILE + places[RIGHT][1] + p * SIDE
        _by_packed(shared, x, packed, (x_depth,), places, (0, len(x_depth)))
        for p in range(CELLS):
            start = _row_start(min(top + i + p, rows - 1), y_rows, samples * y.shape[1])
            for q in range(CELLS):
                if top + i + p < rows and j + q < panels[panel, WIDTH]:
                    column = panels[panel, Y_OFFSET] + j + q
                    value = sums[p, q] + (bias[column] if flags & ADD_BIAS else zero)
                    if flags & ACCUMULATE:  # where windows overlap
                        add_flat(y, start + column, value)
                    else:
                        y.flat[start + column] = zero if flags & RECTIFY and value < zero else value


@twin_of(cpu.add_weight_gradient)
def add_weight_gradient(dtype: np.dtype, *_: Any) -> Callable[..., None]:
    def add_weight_gradient(
        shared: tuple, tile: int, x: ndarray, tables: Tables, dy: ndarray, dw: ndarray, dw_rows: ndarray,
        packed: ndarray, blocks: ndarray,
    ) -> None:  # fmt: skip
        (_, sums, starts, _), (x_rows, x_depth, _, panels, samples, _, _, _) = shared, tables
        rows, depth, (i, j) = len(x) * (len(x_rows) // samples), len(x_depth), own_corner()
        tiles, place = -(-depth // TILE) * len(panels), loading_place(False)
        given = x_rows, samples * x.shape[1], dy.size // rows
        for item in range(block(), -(-rows // _ROWS_IN_A_SUM) * tiles, all_blocks()):
            first, top, panel = item // tiles * _ROWS_IN_A_SUM, item % tiles // len(panels) * TILE, item % len(panels)
            for p in range(CELLS):
                starts[LEFT, p] = x_depth[min(top + place[1] + p * SIDE, depth - 1)] + panels[panel, X_OFFSET]
                starts[RIGHT, p] = panels[panel, Y_OFFSET] + min(place[1] + p * SIDE, panels[panel, WIDTH] - 1)
            _over_rows(shared, x, dy, given, (place, place), (first, min(first + _ROWS_IN_A_SUM, rows)))
            for p in range(CELLS):
                for q in range(CELLS):
                    if top + i + p < depth and j + q < panels[panel, WIDTH]:
                        add_at(dw, (top + i + p, panels[panel, WEIGHT_OFFSET] + j + q), sums[p, q])

    return add_weight_gradient


@twin_of(cpu.multiply_matrices)
def multiply_matrices(dtype: np.dtype, *_: Any) -> Callable[..., None]:
    stack_sizes = on_gpu(cpu.stack_sizes, dtype)

    def multiply_matrices(
        shared: tuple, tile: int, a: ndarray, b: ndarray, stack: Stack, packed: ndarray, flags: int, c: ndarray
    ) -> None:
        starts, periods, a_strides, b_strides = stack.starts, stack.periods, stack.a_strides, stack.b_strides
        (samples, rows, depth, columns), sums, (i, j) = stack_sizes(b, c, stack), shared[1], own_corner()
        down, across = -(-rows // TILE), -(-columns // TILE)
        for item in range(block(), samples * len(starts) * down * across, all_blocks()):
            sample, index = divmod(item // (down * across), len(starts))
            top, first = item // across % down * TILE, item % across * TILE
            left = sample * periods[0] + starts[index, 0] + top * a_strides[0], rows - top, a_strides[0], a_strides[1]
            right = sample * periods[1] + starts[index, 1] + first * b_strides[1]
            strided_tile(shared, a, left, b, (right, columns - first, b_strides[1], b_strides[0]), depth)
            for p in range(CELLS):
                for q in range(CELLS):
                    if top + i + p < rows and first + j + q < columns:
                        at = sample * periods[2] + starts[index, 2] + (top + i + p) * columns + first + j + q
                        c.flat[at] = c.flat[at] + sums[p, q] if flags & ACCUMULATE else sums[p, q]

    return multiply_matrices
