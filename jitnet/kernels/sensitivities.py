"""Real-time recurrent learning: the derivatives of the state by the parameters, carried from step to step.

Multiplying them by the state's Jacobian at every step would cost most of the time, so they are held in two factors:

    S = A × settled + the sum over the recent steps t of G[t] ⊗ factors[t]

A is the derivative by the state before those steps, and G[t] that by the layers' sums at step t. Side by side they make
the narrow matrix `recent`, which alone is multiplied at each step. After `RECENT_STEPS` steps, S becomes `settled`.
Both matrices have a row for each value of the state, and are stored as the tile's packed panels. No panel depends on
another, so they are the items that shards share out.
"""

from typing import NamedTuple

from numpy import ndarray

from jitnet.core.compile import helper, kernel
from jitnet.core.entry import Here
from jitnet.kernels.copies import copy_cells
from jitnet.kernels.portable import clear_from
from jitnet.kernels.routine import call_routine
from jitnet.kernels.tiles.base import ACCUMULATE
from jitnet.kernels.vector import lanes, load, load_first, splat, store, store_first

RECENT_STEPS = 8  # a multiple of four


class Panels(NamedTuple):
    clock: ndarray  # the steps taken before this replay
    tile: int
    row_starts: ndarray  # in a panel, and where one more row would start
    width: int  # of a panel
    first: int  # the column of `recent` where G[0] begins
    slot: int  # the columns of each G[t]; like `first`, whole panels


class Matrix(NamedTuple):
    """One for each sample, with the tile's tables for it."""

    values: ndarray
    rows: ndarray
    depth: ndarray


@helper
def _phase(here: Here, layout: Panels) -> int:
    return (layout.clock[0] + here.step) % RECENT_STEPS


@helper
def place(layout: Panels, row: int, column: int) -> int:
    return (column // layout.width * (len(layout.row_starts) - 1) + row) * layout.width + column % layout.width


@helper
def _multiply(layout: Panels, a: Matrix, sample: int, b: tuple, c: tuple, flags: int) -> None:
    """`b` and `c` are panels, each given as an array and an offset."""
    places = ((a.values, sample * a.values.shape[1]), (a.rows, 0), (a.depth, 0), b, c, c, (layout.row_starts, 0))
    call_routine(layout.tile, places, (len(a.rows), len(a.depth), layout.width, flags))


@helper
def _own_panels(here: Here, layout: Panels) -> tuple[int, int]:
    """The shard's share of the panels of `recent` that are in use after this step."""
    panels = (layout.first + RECENT_STEPS * layout.slot) // layout.width
    used = (layout.first + (_phase(here, layout) + 1) * layout.slot) // layout.width
    return used * here.start // panels, used * here.stop // panels


@kernel
def begin_step(here: Here, layout: Panels, recent: ndarray) -> None:
    for sample in range(len(recent) if _phase(here, layout) == 0 else 0):
        clear_from(recent, sample, 0)
        for row in range(len(layout.row_starts) - 1):
            recent[sample, place(layout, row, row)] = 1


@kernel
def put_jacobian(
    here: Here, lengths: ndarray, layout: Panels, jacobian: ndarray, corner: tuple, recent: ndarray
) -> None:
    """Put a block into this step's G. `corner` is its first row, its first column and its width."""
    top, left, columns = corner
    for sample in range(len(recent)):
        for column in range(0, columns if lengths[sample, 0] else 0, lanes(recent)):
            at = sample * recent.shape[1] + place(
                layout, top, layout.first + _phase(here, layout) * layout.slot + left + column
            )
            for row in range(jacobian.shape[1] // columns):
                derivative = load_first(jacobian, sample * jacobian.shape[1] + row * columns + column, columns - column)
                store(recent, at + row * layout.width, derivative)


@kernel
def put_factor(here: Here, layout: Panels, factor: ndarray, start: int, factors: ndarray) -> None:
    """`factors` is (values, recent steps)."""
    for sample in range(len(factors)):
        for i in range(factor.shape[1]):
            factors[sample, (start + i) * RECENT_STEPS + _phase(here, layout)] = factor[sample, i]


@kernel
def join_by_state(through_weights: ndarray, within_unit: ndarray, dh: ndarray, by_state: ndarray) -> None:
    """The derivatives (rows + 1, units) by the first part of a layer's old state: its new state's, and the loss's.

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
def advance(
    here: Here, lengths: ndarray, layout: Panels, top: int, by_state: Matrix, within_unit: ndarray, dc: ndarray,
    mixed: ndarray, recent: ndarray, passed: ndarray,
) -> None:  # fmt: skip
    """Multiply one layer's rows of `recent`, from `top` on, by its Jacobian. `mixed` is a panel of scratch.

    `passed` gains the loss's derivatives through the old rows. What the second part of the state does, whose gradient
    is `dc`, stays within each unit.
    """
    width, rows, n = layout.width, len(mixed) - 1, len(by_state.depth)
    first, last = _own_panels(here, layout)
    last = min(last, (layout.first + _phase(here, layout) * layout.slot) // width)
    for sample in range(len(recent)):
        for panel in range(first, last if lengths[sample, 0] else 0):
            start = sample * recent.shape[1] + place(layout, top, panel * width)
            _multiply(layout, by_state, sample, (recent, start), (mixed, 0), 0)
            for offset in range(0, width, lanes(recent)):
                through = load(mixed, rows * width + offset)
                for j in range(n):
                    at = j * width + offset
                    if rows == n:
                        store(recent, start + at, load(mixed, at))
                        continue
                    c = load(recent, start + at + n * width)
                    through += splat(dc, dc.flat[sample * n + j]) * c
                    for part in range(2):
                        derivative = splat(dc, within_unit.flat[(4 * sample + 2 * part + 1) * n + j])
                        store(
                            recent, start + at + part * n * width, load(mixed, at + part * n * width) + derivative * c
                        )
                at = sample * passed.shape[1] + panel * width + offset
                store(passed, at, load(passed, at) + through)


@kernel
def add_from_below(
    here: Here, lengths: ndarray, layout: Panels, top: int, by_below: Matrix, below: int, recent: ndarray
) -> None:
    """Add to one layer's rows what comes through the new output of an earlier one, whose rows begin at `below`."""
    first, last = _own_panels(here, layout)
    for sample in range(len(recent)):
        for panel in range(first, last if lengths[sample, 0] else 0):
            start = sample * recent.shape[1] + place(layout, 0, panel * layout.width)
            b = (recent, start + below * layout.width)
            c = (recent, start + top * layout.width)
            _multiply(layout, by_below, sample, b, c, ACCUMULATE)


@helper
def _weigh_rows(weights: ndarray, first: int, panel: ndarray, at: int, rows: int, width: int) -> object:
    """The weighted sum of a vector from each row. Four running sums hide the adder's latency."""
    a = b = c = d = splat(panel, 0)
    for row in range(0, rows - 3, 4):
        a += splat(panel, weights.flat[first + row]) * load(panel, at + row * width)
        b += splat(panel, weights.flat[first + row + 1]) * load(panel, at + (row + 1) * width)
        c += splat(panel, weights.flat[first + row + 2]) * load(panel, at + (row + 2) * width)
        d += splat(panel, weights.flat[first + row + 3]) * load(panel, at + (row + 3) * width)
    for row in range(rows - rows % 4, rows):
        a += splat(panel, weights.flat[first + row]) * load(panel, at + row * width)
    return (a + b) + (c + d)


@helper
def _add_four(weights: ndarray, first: int, source: tuple, panel: ndarray, offset: int) -> None:
    """Add to a vector of each row those of four panels. `source` is their array, the first's place and their gap."""
    values, at, gap = source
    a = splat(panel, weights.flat[first])
    b = splat(panel, weights.flat[first + 1])
    c = splat(panel, weights.flat[first + 2])
    d = splat(panel, weights.flat[first + 3])
    for row in range(0, panel.size, panel.shape[1]):
        total = load(panel, offset + row) + a * load(values, at + row) + b * load(values, at + gap + row)
        store(panel, offset + row, total + c * load(values, at + 2 * gap + row) + d * load(values, at + 3 * gap + row))


@kernel
def settle(
    here: Here, has_error: ndarray, layout: Panels, vectors: ndarray, uses: ndarray, passed: ndarray,
    recent: Matrix, factors: ndarray, mixed: ndarray, settled: ndarray, gradients: ndarray,
) -> None:  # fmt: skip
    """Add to the gradients what passes through the old state, and after the last recent step fold those steps in.

    For each vector of each panel, `vectors` has its offset in the gradients, its count of values, and its first and
    last use. A use is the index of a factor and a column of G[0]. The tables of `recent` are those of A.
    """
    width, rows, phase = layout.width, len(mixed), _phase(here, layout)
    for sample in range(len(settled)):
        for panel in range(here.start, here.stop):
            start = sample * settled.shape[1] + panel * rows * width
            own = sample * factors.shape[1]
            if has_error[0]:
                for vector in range(vectors.shape[1]):
                    at, count = vectors[panel, vector, 0], vectors[panel, vector, 1]
                    total = _weigh_rows(
                        passed, sample * passed.shape[1], settled, start + vector * lanes(mixed), rows, width
                    )
                    for use in range(vectors[panel, vector, 2], vectors[panel, vector, 3]):
                        factor = own + uses[use, 0] * RECENT_STEPS
                        column = sample * passed.shape[1] + uses[use, 1]
                        for t in range(phase):
                            total += splat(mixed, factors.flat[factor + t]) * load(passed, column + t * layout.slot)
                    store_first(gradients, at, load_first(gradients, at, count) + total, count)
            if phase == RECENT_STEPS - 1:
                _multiply(layout, recent, sample, (settled, start), (mixed, 0), 0)
                for vector in range(vectors.shape[1]):
                    for use in range(vectors[panel, vector, 2], vectors[panel, vector, 3]):
                        factor = own + uses[use, 0] * RECENT_STEPS
                        jacobian = sample * recent.values.shape[1] + place(layout, 0, uses[use, 1])
                        for t in range(0, RECENT_STEPS, 4):
                            source = (recent.values, jacobian + t * layout.slot * rows, layout.slot * rows)
                            _add_four(factors, factor + t, source, mixed, vector * lanes(mixed))
                copy_cells(mixed, 0, settled, start, rows * width)


@kernel
def advance_diagonal(
    here: Here, lengths: ndarray, has_error: ndarray, first_gradient: tuple, within_unit: ndarray, jacobian: ndarray,
    factor: ndarray, s: ndarray, gradient: ndarray,
) -> None:  # fmt: skip
    """All of RTRL for a parameter of units that have two parts and never meet: `s` is only (inputs, parts, columns).

    The items are the parameter's inputs. `factor` has no columns if there is just one.
    """
    dh, dc = first_gradient
    n, columns = dh.shape[1], jacobian.shape[1] // 2
    for sample in range(len(s)):
        for index in range(here.start, here.stop if lengths[sample, 0] else 0):
            scale = splat(s, factor[sample, index] if factor.shape[1] else s.dtype.type(1))
            for block in range(0, columns, n):
                for j in range(0, n, lanes(s)):
                    count, at = n - j, sample * s.shape[1] + 2 * index * columns + block + j
                    h, c = load_first(s, at, count), load_first(s, at + columns, count)
                    if has_error[0]:
                        cell, own = index * columns + block + j, sample * n + j
                        passed = load_first(dh, own, count) * h + load_first(dc, own, count) * c
                        store_first(gradient, cell, load_first(gradient, cell, count) + passed, count)
                    for part in range(2):
                        unit = (2 * sample + part) * 2 * n + j
                        new = load_first(within_unit, unit, count) * h + load_first(within_unit, unit + n, count) * c
                        new += scale * load_first(jacobian, (2 * sample + part) * columns + block + j, count)
                        store_first(s, at + part * columns, new, count)


@kernel
def spread_over_units(jacobian: ndarray, parts: int, units: int, spread: ndarray) -> None:
    """From a Jacobian (parts, columns) to (parts × units, columns), with zeros where a column is not the unit's."""
    columns = jacobian.shape[1] // parts
    for i in range(spread.size):
        spread.flat[i] = 0
    for row in range(len(jacobian) * parts):
        for block in range(0, columns, units):
            for j in range(units):
                spread.flat[(row * units + j) * columns + block + j] = jacobian.flat[row * columns + block + j]


@kernel
def one_hot(indices: ndarray, rows: ndarray) -> None:
    for sample in range(len(rows)):
        for j in range(rows.shape[1]):
            rows[sample, j] = j == indices[sample, 0]
