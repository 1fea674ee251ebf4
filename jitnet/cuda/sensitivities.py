"""RTRL in the CPU's two factors, where a vector is one value. A block takes a panel, or a thread a cell."""

from numpy import ndarray

from jitnet.cuda.runtime import (
    STEP,
    THREADS,
    add_at,
    all_blocks,
    all_threads,
    barrier,
    block,
    first_item,
    helper,
    thread,
    twin_of,
)
from jitnet.kernels import sensitivities as cpu
from jitnet.kernels.sensitivities import RECENT_STEPS, Matrix, Panels

_place = helper(cpu.place)


@helper
def _phase(here: ndarray, layout: Panels) -> int:
    return (layout.clock[0] + here[STEP]) % RECENT_STEPS


@helper
def _cell_of_product(a: Matrix, sample: int, row: int, b: ndarray, at: int, width: int) -> float:
    """A row of `a` times the column of a panel that begins at `at`."""
    total = b.dtype.type(0)
    for k in range(len(a.depth)):
        total += a.values[sample, a.rows[row] + a.depth[k]] * b[sample, at + k * width]
    return total


@twin_of(cpu.begin_step)
def begin_step(here: ndarray, layout: Panels, recent: ndarray) -> None:
    rows = len(layout.row_starts) - 1
    for i in range(first_item(), recent.size if _phase(here, layout) == 0 else 0, all_threads()):
        panel, row = divmod(i % recent.shape[1] // layout.width, rows)
        recent.flat[i] = panel * layout.width + i % layout.width == row


@twin_of(cpu.put_jacobian)
def put_jacobian(
    here: ndarray, lengths: ndarray, layout: Panels, jacobian: ndarray, corner: tuple, recent: ndarray
) -> None:
    top, left, columns = corner
    for i in range(first_item(), jacobian.size, all_threads()):
        sample = i // jacobian.shape[1]
        row, column = divmod(i % jacobian.shape[1], columns)
        if lengths[sample, 0]:
            recent[
                sample, _place(layout, top + row, layout.first + _phase(here, layout) * layout.slot + left + column)
            ] = jacobian.flat[i]


@twin_of(cpu.put_factor)
def put_factor(here: ndarray, layout: Panels, factor: ndarray, start: int, factors: ndarray) -> None:
    for i in range(first_item(), factor.size, all_threads()):
        factors[i // factor.shape[1], (start + i % factor.shape[1]) * RECENT_STEPS + _phase(here, layout)] = (
            factor.flat[i]
        )


@twin_of(cpu.join_by_state)
def join_by_state(through_weights: ndarray, within_unit: ndarray, dh: ndarray, by_state: ndarray) -> None:
    n, zero = dh.shape[1], dh.dtype.type(0)
    rows = by_state.shape[1] // n - 1
    for i in range(first_item(), by_state.size, all_threads()):
        sample = i // by_state.shape[1]
        row, j = divmod(i % by_state.shape[1], n)
        if row == rows:
            by_state.flat[i] = dh[sample, j]
        else:
            own = within_unit[sample, row // n * rows + j] if row % n == j else zero
            by_state.flat[i] = own + (through_weights[sample, row * n + j] if through_weights.shape[1] else zero)


@twin_of(cpu.advance, scratch_for_each_block=True)
def advance(
    here: ndarray,
    lengths: ndarray,
    layout: Panels,
    top: int,
    by_state: Matrix,
    within_unit: ndarray,
    dc: ndarray,
    mixed: ndarray,
    recent: ndarray,
    passed: ndarray,
) -> None:
    width, rows, n = layout.width, mixed.shape[1] - 1, len(by_state.depth)
    panels = (layout.first + _phase(here, layout) * layout.slot) // width
    for item in range(block(), len(recent) * panels, all_blocks()):
        sample, panel = divmod(item, panels)
        start = _place(layout, top, panel * width)
        cells = width * (lengths[sample, 0] > 0)
        for i in range(thread(), (rows + 1) * cells, THREADS):
            row, column = divmod(i, width)
            total = _cell_of_product(by_state, sample, row, recent, start + column, width)
            if rows > n and row < rows:
                derivative = within_unit[sample, (2 * (row // n) + 1) * n + row % n]
                total += derivative * recent[sample, start + (n + row % n) * width + column]
            for j in range(rows - n if row == rows else 0):
                total += dc[sample, j] * recent[sample, start + (n + j) * width + column]
            mixed[block(), row, column] = total
        barrier()
        for i in range(thread(), (rows + 1) * cells, THREADS):
            if i < rows * width:
                recent[sample, start + i] = mixed[block(), i // width, i % width]
            else:
                passed[sample, panel * width + i % width] += mixed[block(), rows, i % width]


@twin_of(cpu.add_from_below)
def add_from_below(
    here: ndarray, lengths: ndarray, layout: Panels, top: int, by_below: Matrix, below: int, recent: ndarray
) -> None:
    columns = layout.first + (_phase(here, layout) + 1) * layout.slot
    for i in range(first_item(), len(recent) * len(by_below.rows) * columns, all_threads()):
        sample, row = divmod(i // columns, len(by_below.rows))
        column = i % columns
        if lengths[sample, 0]:
            gain = _cell_of_product(by_below, sample, row, recent, _place(layout, below, column), layout.width)
            recent[sample, _place(layout, top + row, column)] += gain


@twin_of(cpu.settle, scratch_for_each_block=True)
def settle(
    here: ndarray,
    has_error: ndarray,
    layout: Panels,
    vectors: ndarray,
    uses: ndarray,
    passed: ndarray,
    recent: Matrix,
    factors: ndarray,
    mixed: ndarray,
    settled: ndarray,
    gradients: ndarray,
) -> None:
    width, rows, phase = layout.width, mixed.shape[1], _phase(here, layout)
    for item in range(block(), len(settled) * len(vectors), all_blocks()):
        sample, panel = divmod(item, len(vectors))
        start = panel * rows * width
        for column in range(thread(), width * has_error[0], THREADS):
            total = settled.dtype.type(0)
            for row in range(rows):
                total += passed[sample, row] * settled[sample, start + row * width + column]
            for use in range(vectors[panel, column, 2], vectors[panel, column, 3]):
                for t in range(phase):
                    total += (
                        factors[sample, uses[use, 0] * RECENT_STEPS + t]
                        * passed[sample, uses[use, 1] + t * layout.slot]
                    )
            if vectors[panel, column, 1]:
                add_at(gradients, vectors[panel, column, 0], total)
        cells = rows * width * (phase == RECENT_STEPS - 1)
        for i in range(thread(), cells, THREADS):
            row, column = divmod(i, width)
            total = _cell_of_product(recent, sample, row, settled, start + column, width)
            for use in range(vectors[panel, column, 2], vectors[panel, column, 3]):
                for t in range(RECENT_STEPS):
                    derivative = recent.values[sample, _place(layout, row, uses[use, 1] + t * layout.slot)]
                    total += factors[sample, uses[use, 0] * RECENT_STEPS + t] * derivative
            mixed[block(), row, column] = total
        barrier()
        for i in range(thread(), cells, THREADS):
            settled[sample, start + i] = mixed[block(), i // width, i % width]


@twin_of(cpu.advance_diagonal)
def advance_diagonal(
    here: ndarray,
    lengths: ndarray,
    has_error: ndarray,
    first_gradient: tuple,
    within_unit: ndarray,
    jacobian: ndarray,
    factor: ndarray,
    s: ndarray,
    gradient: ndarray,
) -> None:
    dh, dc = first_gradient
    n, columns = dh.shape[1], jacobian.shape[1] // 2
    for i in range(first_item(), len(s) * len(gradient), all_threads()):
        sample, cell = divmod(i, len(gradient))
        if lengths[sample, 0]:
            (index, column), j = divmod(cell, columns), cell % n
            at = 2 * index * columns + column
            scale = factor[sample, index] if factor.shape[1] else s.dtype.type(1)
            h, c = s[sample, at], s[sample, at + columns]
            if has_error[0]:
                add_at(gradient, cell, dh[sample, j] * h + dc[sample, j] * c)
            for part in range(2):
                kept = within_unit[sample, 2 * part * n + j] * h + within_unit[sample, (2 * part + 1) * n + j] * c
                s[sample, at + part * columns] = kept + scale * jacobian[sample, part * columns + column]


@twin_of(cpu.spread_over_units)
def spread_over_units(jacobian: ndarray, parts: int, units: int, spread: ndarray) -> None:
    columns = jacobian.shape[1] // parts
    for i in range(first_item(), spread.size, all_threads()):
        (row, j), column = divmod(i // columns, units), i % columns
        spread.flat[i] = jacobian.flat[row * columns + column] if column % units == j else jacobian.dtype.type(0)


@twin_of(cpu.one_hot)
def one_hot(indices: ndarray, rows: ndarray) -> None:
    for i in range(first_item(), rows.size, all_threads()):
        rows.flat[i] = i % rows.shape[1] == int(indices[i // rows.shape[1], 0])
