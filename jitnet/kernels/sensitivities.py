"""Real-time recurrent learning: the derivatives of a layer's state by one parameter, carried from step to step.

They form a matrix with a row for each value of the state and a column for each cell of the parameter (inputs, columns).
Each row of the parameter is padded to whole vectors, and the matrix is stored as the tile's packed panels, so that the
tile reads and writes it where it lies. No panel depends on another: they are the items that lanes share out.
"""

from typing import NamedTuple

from numpy import ndarray

from jitnet.core.compile import helper, kernel
from jitnet.core.entry import Here
from jitnet.kernels.copies import copy_cells
from jitnet.kernels.routine import call_routine
from jitnet.kernels.steps import clear_from
from jitnet.kernels.tile import ACCUMULATE
from jitnet.kernels.vector import lanes, load, load_first, splat, store, store_first


class Layout(NamedTuple):
    vectors: ndarray  # (panels, vectors in a panel, 2): the input and the first column of each, or −1 past the end
    rows: ndarray  # where each row starts in a panel, and where one more would
    columns: int
    panel_width: int


class Product(NamedTuple):
    """A matrix for each sample, with the tile's tables for it."""

    tile: int
    matrix: ndarray
    rows: ndarray
    depth: ndarray


@helper
def _multiply(product: Product, sample: int, b: tuple, layout: Layout, c: tuple, flags: int) -> None:
    """`b` and `c` are panels, each given as an array and an offset."""
    tile, matrix, rows, depth = product
    places = ((matrix, sample * matrix.shape[1]), (rows, 0), (depth, 0), b, c, c, (layout.rows, 0))
    call_routine(tile, places, (len(rows), len(depth), layout.panel_width, flags))


@helper
def _factor(factor: ndarray, sample: int, index: int) -> object:
    return splat(factor, factor[sample, index] if factor.shape[1] else factor.dtype.type(1))


@helper
def _add_gradient(gradient: ndarray, at: int, passed: object, count: int) -> None:
    store_first(gradient, at, load_first(gradient, at, count) + passed, count)


@kernel
def advance(
    here: Here, lengths: ndarray, has_error: ndarray, dc: ndarray, within_unit: ndarray, by_state: Product,
    slopes: ndarray, factor: ndarray, layout: Layout, mixed: ndarray, s: ndarray, gradient: ndarray,
) -> None:  # fmt: skip
    """Add to the gradient what passes through the old state, and then move the matrices `s` on by a step.

    `by_state` (see `join_by_state`) takes the first part of the state into the scratch panel `mixed`, and what the
    second part `dc` does stays within each unit. `slopes` and `factor` are a term; `slopes` has no columns if the
    parameter acts only through other states.
    """
    vectors, _, columns, width = layout
    rows, n = len(mixed) - 1, len(by_state.depth)
    for sample in range(len(s)):
        for panel in range(here.start, here.stop if lengths[sample, 0] else 0):
            start = sample * s.shape[1] + panel * rows * width
            _multiply(by_state, sample, (s, start), layout, (mixed, 0), 0)
            for vector in range(vectors.shape[1]):
                index, column, offset = vectors[panel, vector, 0], vectors[panel, vector, 1], vector * lanes(s)
                if index < 0:
                    break
                scale, term = _factor(factor, sample, index), sample * slopes.shape[1] + column
                count, passed = columns - column if slopes.shape[1] else 0, load(mixed, rows * width + offset)
                if rows == n:
                    for j in range(n):
                        new = load(mixed, j * width + offset) + scale * load_first(slopes, term + j * columns, count)
                        store(s, start + j * width + offset, new)
                else:
                    for j in range(n):
                        c = load(s, start + (n + j) * width + offset)
                        passed += splat(s, dc.flat[sample * n + j]) * c
                        for part in range(2):
                            row, slope = part * n + j, splat(s, within_unit.flat[(4 * sample + 2 * part + 1) * n + j])
                            new = load(mixed, row * width + offset) + slope * c
                            new += scale * load_first(slopes, term + row * columns, count)
                            store(s, start + row * width + offset, new)
                if has_error[0]:
                    _add_gradient(gradient, index * columns + column, passed, columns - column)


@kernel
def join_by_state(through_weights: ndarray, within_unit: ndarray, dh: ndarray, by_state: ndarray) -> None:
    """The derivatives (rows + 1, units) by the first part of the old state: the new state's, and then the loss's.

    `through_weights` may have no columns.
    """
    n = dh.shape[1]
    rows = by_state.shape[1] // n - 1
    for sample in range(len(dh)):
        start = sample * by_state.shape[1]
        clear_from(by_state, sample, through_weights.shape[1])
        copy_cells(through_weights, sample * through_weights.shape[1], by_state, start, through_weights.shape[1])
        for part in range(rows // n):
            for j in range(n):
                by_state.flat[start + (part * n + j) * n + j] += within_unit[sample, part * rows + j]
        copy_cells(dh, sample * n, by_state, start + rows * n, n)


@kernel
def add_term(here: Here, lengths: ndarray, slopes: ndarray, factor: ndarray, layout: Layout, s: ndarray) -> None:
    """For the further uses of a shared parameter."""
    (vectors, _, columns, width), rows = layout, len(layout.rows) - 1
    for sample in range(len(s)):
        for panel in range(here.start, here.stop if lengths[sample, 0] else 0):
            for vector in range(vectors.shape[1]):
                index, column = vectors[panel, vector, 0], vectors[panel, vector, 1]
                for row in range(rows if index >= 0 else 0):
                    at = sample * s.shape[1] + (panel * rows + row) * width + vector * lanes(s)
                    slope = load_first(slopes, sample * slopes.shape[1] + row * columns + column, columns - column)
                    store(s, at, load(s, at) + _factor(factor, sample, index) * slope)


@kernel
def add_from_below(here: Here, lengths: ndarray, by_below: Product, below: ndarray, layout: Layout, s: ndarray) -> None:
    """Add what the parameter does through the new state of an earlier layer, whose matrices are `below`."""
    panels = len(layout.vectors)
    for sample in range(len(s)):
        for panel in range(here.start, here.stop if lengths[sample, 0] else 0):
            place = sample * panels + panel
            b, c = (below, place * (below.shape[1] // panels)), (s, place * (s.shape[1] // panels))
            _multiply(by_below, sample, b, layout, c, ACCUMULATE)


@kernel
def advance_apart(
    here: Here, lengths: ndarray, has_error: ndarray, first_gradient: tuple, within_unit: ndarray, slopes: ndarray,
    factor: ndarray, s: ndarray, gradient: ndarray,
) -> None:  # fmt: skip
    """`advance` for units of two parts that never meet, so that `s` is only (inputs, parts, columns).

    The items are the parameter's inputs.
    """
    dh, dc = first_gradient
    n, columns = dh.shape[1], slopes.shape[1] // 2
    for sample in range(len(s)):
        for index in range(here.start, here.stop if lengths[sample, 0] else 0):
            scale = _factor(factor, sample, index)
            for block in range(0, columns, n):
                for j in range(0, n, lanes(s)):
                    count, at = n - j, sample * s.shape[1] + 2 * index * columns + block + j
                    h, c = load_first(s, at, count), load_first(s, at + columns, count)
                    if has_error[0]:
                        cell, own = index * columns + block + j, sample * n + j
                        passed = load_first(dh, own, count) * h + load_first(dc, own, count) * c
                        _add_gradient(gradient, cell, passed, count)
                    for part in range(2):
                        unit = (2 * sample + part) * 2 * n + j
                        new = load_first(within_unit, unit, count) * h + load_first(within_unit, unit + n, count) * c
                        new += scale * load_first(slopes, (2 * sample + part) * columns + block + j, count)
                        store_first(s, at + part * columns, new, count)


@kernel
def spread_over_units(slopes: ndarray, parts: int, units: int, spread: ndarray) -> None:
    """From slopes (parts, columns) to (parts × units, columns), with zeros where a column is not the unit's."""
    columns = slopes.shape[1] // parts
    for i in range(spread.size):
        spread.flat[i] = 0
    for row in range(len(slopes) * parts):
        for block in range(0, columns, units):
            for j in range(units):
                spread.flat[(row * units + j) * columns + block + j] = slopes.flat[row * columns + block + j]


@kernel
def repeat_row(row: ndarray, rows: ndarray) -> None:
    width = row.shape[1]
    for sample in range(len(row)):
        for start in range(sample * rows.shape[1], (sample + 1) * rows.shape[1], width):
            for j in range(width):
                rows.flat[start + j] = row.flat[sample * width + j]


@kernel
def one_hot(indices: ndarray, rows: ndarray) -> None:
    for sample in range(len(rows)):
        for j in range(rows.shape[1]):
            rows[sample, j] = j == indices[sample, 0]
