"""Kernels that reach an operand along a walk: broadcasting, slices and transposes, gathers and scatters.

They count cells from the start of their arrays, so one call serves a few samples or a value of the whole batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jitnet.core.compile import helper, kernel, kernel_family, portable_kernel
from jitnet.kernels.copies import copy_cells, copy_transposed
from jitnet.kernels.driver import FIRST_FAULT, HALT
from jitnet.kernels.portable import own_cells
from jitnet.kernels.vector import claim_line, fetch_line, lanes, load, load_first, splat, store, store_first

BLOCK = 1024  # cells of an operand that are broadcast at a time, into the first-level cache
_SHORT_ROW = 256


class Walk(NamedTuple):
    """Where the cells of a plain array lie in another. Its rows have `length` cells, which lie `step` apart there.

    Row r starts at `rows[r]`. After the last of those they begin again, `period` further on.
    """

    rows: ndarray
    period: int
    length: int
    step: int


@helper
def offset_at(walk: Walk, cell: int) -> int:
    row = cell // walk.length
    return row // len(walk.rows) * walk.period + walk.rows[row % len(walk.rows)] + cell % walk.length * walk.step


@helper
def _next_row(walk: Walk, row: int, base: int) -> tuple[int, int]:
    return (row + 1, base) if row + 1 < len(walk.rows) else (0, base + walk.period)


@helper
def _fetch_ahead(x: ndarray, start: int, y: ndarray, to: int, cells: int) -> None:
    """For short rows with gaps between them, which the processor is slow to foresee."""
    for i in range(0, cells if cells <= _SHORT_ROW else 0, 16):
        fetch_line(x, start + i + BLOCK)
        claim_line(y, to + i + BLOCK)


@helper
def _gather(x: ndarray, walk: Walk, first: int, count: int, y: ndarray, to: int) -> None:
    rows, period, length, step = walk
    row, column, stop = first // length % len(rows), first % length, to + count
    base = first // length // len(rows) * period
    while to < stop:
        cells, start = min(length - column, stop - to), base + rows[row] + column * step
        if step == 1:
            _fetch_ahead(x, start, y, to, cells)
            copy_cells(x, start, y, to, cells)
        elif step == 0:
            same = splat(x, x.flat[start])
            for i in range(0, cells, lanes(x)):
                store_first(y, to + i, same, cells - i)
        else:
            for i in range(cells):
                y.flat[to + i] = x.flat[start + i * step]
        to, column = to + cells, 0
        row, base = _next_row(walk, row, base)


@kernel
def gather(x: ndarray, walk: Walk, y: ndarray) -> None:
    _gather(x, walk, 0, y.size, y, 0)


@kernel
def transpose_matrices(x: ndarray, rows: int, columns: int, y: ndarray) -> None:
    """x holds matrices of (rows, columns)."""
    for start in range(0, x.size, rows * columns):
        copy_transposed(x, start, columns, rows, columns, y, start, rows)


@kernel
def put(x: ndarray, walk: Walk, y: ndarray) -> None:
    """The cells of y along the walk become x."""
    row = base = 0
    for first in range(0, x.size, walk.length):
        cells, to = min(walk.length, x.size - first), base + walk.rows[row]
        if walk.step == 1:
            _fetch_ahead(x, first, y, to, cells)
            copy_cells(x, first, y, to, cells)
        else:
            for i in range(cells):
                y.flat[to + i * walk.step] = x.flat[first + i]
        row, base = _next_row(walk, row, base)


@helper
def _block_of(x: ndarray, walk: Walk, first: int, y: ndarray, room: ndarray, slot: int) -> tuple[ndarray, int]:
    """An array and an offset, from which on lie the values of x that go with a block of y."""
    if walk.step == 1 and walk.length >= y.size:
        return x, first + walk.rows[0]
    repeats = walk.period == 0 and len(walk.rows) == 1 and (walk.step == 0 or BLOCK % walk.length == 0)
    if not (first and repeats):
        _gather(x, walk, first, min(BLOCK, y.size - first), room, slot * BLOCK)
    return room, slot * BLOCK


@kernel_family
def map_two(function: Callable[..., Any]) -> Callable[..., None]:
    def map_two(operands: tuple, walks: tuple, room: ndarray, y: ndarray) -> None:
        for first in range(0, y.size, BLOCK):
            a, i = _block_of(operands[0], walks[0], first, y, room, 0)
            b, j = _block_of(operands[1], walks[1], first, y, room, 1)
            for cell in range(min(BLOCK, y.size - first)):
                y.flat[first + cell] = function(a.flat[i + cell], b.flat[j + cell])

    return map_two


@kernel_family
def map_three(function: Callable[..., Any]) -> Callable[..., None]:
    def map_three(operands: tuple, walks: tuple, room: ndarray, y: ndarray) -> None:
        for first in range(0, y.size, BLOCK):
            a, i = _block_of(operands[0], walks[0], first, y, room, 0)
            b, j = _block_of(operands[1], walks[1], first, y, room, 1)
            c, k = _block_of(operands[2], walks[2], first, y, room, 2)
            for cell in range(min(BLOCK, y.size - first)):
                y.flat[first + cell] = function(a.flat[i + cell], b.flat[j + cell], c.flat[k + cell])

    return map_three


@portable_kernel
def check_indices(indices: ndarray, low: float, limit: float, fault: int, counters: ndarray, found: ndarray) -> None:
    """Halt the replay with the given fault, unless all are whole numbers from `low` to below `limit`."""
    for i in own_cells(indices.size):
        if not (low <= indices.flat[i] < limit and indices.flat[i] == indices.dtype.type(int(indices.flat[i]))):
            counters[HALT], found[0] = FIRST_FAULT + fault, indices.flat[i]


@kernel
def check_finite(x: ndarray, fault: int, counters: ndarray) -> None:
    """Halt the replay with the given fault, unless all are finite."""
    is_bad = False
    for i in range(x.size):
        is_bad |= not abs(x.flat[i]) < x.dtype.type(np.inf)
    if is_bad:
        counters[HALT] = FIRST_FAULT + fault


_HUGE = np.float32(2**31)


@helper
def position_of(index: float, count: int) -> int:
    """A negative index counts from the end. A bad one must stay harmless until its check has halted the replay."""
    whole = int(index) if abs(index) < _HUGE else 0  # compared with `count` itself, it would become a float64
    whole += count * (whole < 0)
    return whole if 0 <= whole < count else 0


@kernel
def take(x: ndarray, walk: Walk, indices: ndarray, index_walk: Walk, count: int, stride: int, y: ndarray) -> None:
    """Like `gather`, but each cell lies its index times `stride` further on. The walks have rows of one length."""
    row = base = index_base = 0
    for first in range(0, y.size, walk.length):
        cells, start, at = min(walk.length, y.size - first), base + walk.rows[row], index_base + index_walk.rows[row]
        if index_walk.step == 0 and walk.step == 1:
            copy_cells(x, start + stride * position_of(indices.flat[at], count), y, first, cells)
        else:
            for i in range(cells):
                position = position_of(indices.flat[at + i * index_walk.step], count)
                y.flat[first + i] = x.flat[start + i * walk.step + stride * position]
        index_base = _next_row(index_walk, row, index_base)[1]
        row, base = _next_row(walk, row, base)


@kernel
def scatter(y: ndarray, walk: Walk, indices: ndarray, index_walk: Walk, count: int, stride: int, x: ndarray) -> None:
    """The adjoint of `take`, which adds to x."""
    row = base = index_base = 0
    for first in range(0, y.size, walk.length):
        cells, start, at = min(walk.length, y.size - first), base + walk.rows[row], index_base + index_walk.rows[row]
        if index_walk.step == 0 and walk.step == 1:
            to = start + stride * position_of(indices.flat[at], count)
            for i in range(0, cells, lanes(x)):
                store_first(
                    x, to + i, load_first(x, to + i, cells - i) + load_first(y, first + i, cells - i), cells - i
                )
        else:
            for i in range(cells):
                position = position_of(indices.flat[at + i * index_walk.step], count)
                x.flat[start + i * walk.step + stride * position] += y.flat[first + i]
        index_base = _next_row(index_walk, row, index_base)[1]
        row, base = _next_row(walk, row, base)


@kernel
def resample(
    x: ndarray, sample_size: int, starts: ndarray, offsets: ndarray, weights: ndarray, channels: int, y: ndarray
) -> None:
    """Each position of y is a weighted sum of x's. Its terms are those from its entry in `starts` to the next."""
    step, to = lanes(x), 0
    whole = channels - channels % (4 * step)
    for first in range(0, y.size // ((len(starts) - 1) * channels) * sample_size, sample_size):
        for position in range(len(starts) - 1):
            terms = range(starts.flat[position], starts.flat[position + 1])
            for c in range(0, whole, 4 * step):
                one = two = three = four = splat(x, 0)
                for term in terms:
                    weight, cell = splat(x, weights.flat[term]), first + offsets.flat[term] + c
                    one, two = one + weight * load(x, cell), two + weight * load(x, cell + step)
                    three, four = three + weight * load(x, cell + 2 * step), four + weight * load(x, cell + 3 * step)
                store(y, to + c, one)
                store(y, to + c + step, two)
                store(y, to + c + 2 * step, three)
                store(y, to + c + 3 * step, four)
            for c in range(whole, channels, step):
                total = splat(x, 0)
                for term in terms:
                    total += weights.flat[term] * load_first(x, first + offsets.flat[term] + c, channels - c)
                store_first(y, to + c, total, channels - c)
            to += channels
