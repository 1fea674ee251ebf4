"""Matrix products: by a weight, which is packed once, and of any two operands."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitnet.core.checks import Shape
from jitnet.core.compile import Kernel
from jitnet.engine.memory import round_up
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.kernels import few_rows, product
from jitnet.kernels.tiles.base import ACCUMULATE
from jitnet.products.few_rows import MOST_ROWS, FewRows
from jitnet.products.tiled import Rows, panels_in_cache

Multiplication = tuple[
    Kernel, Callable[[Any, Any, Any], tuple]
]  # with its arguments, given the two factors and the result
_CACHED_BYTES = 4 << 20  # of a weight, up to which a packed copy costs little and each core keeps its own part
_BLOCK = 192, 128  # rows and depth at a time


def by_weight(plan: Plan, weight: Parameter, shape: Shape) -> Rows:
    """The method for a tensor (..., depth) times a weight (depth, filters), which can also add a bias and rectify."""
    has_few_rows = plan.capacity * math.prod(shape[:-1]) <= MOST_ROWS and plan.can_divide(few_rows.multiply)
    # A stream predicts with the same bits as the step that learns.
    is_steady = not (plan.with_backward or plan.carry or plan.borrows_weights)
    stays_packed = plan.ignores_batch_size or (is_steady and weight.value.nbytes <= _CACHED_BYTES)
    return (FewRows if has_few_rows and not stays_packed else Rows)(plan, weight, shape)


def stacked(
    plan: Plan, left: Shape, right: Shape, result: Shape, swaps_left: bool, swaps_right: bool
) -> Multiplication:
    """(..., m, k) times (..., k, n), where the leading axes broadcast. The first may hold any number of samples."""
    rows, columns = result[-2:]
    depth = left[-1 - swaps_left]
    strides = _strides(left, swaps_left), _strides(right, swaps_right)
    if len(right) == 2 and not swaps_left:  # one tall matrix
        return _product(plan, np.zeros((1, 3), int), (0, 0, 0), strides, (0, depth, columns), False)
    stack = result[:-2] or (1,)
    offsets = [
        np.broadcast_to(np.arange(0, math.prod(shape), math.prod(shape[-2:])).reshape(shape[:-2]), stack)
        for shape in (left, right, result)
    ]
    periods = [int(each[1].flat[0]) if stack[0] > 1 else 0 for each in offsets]
    starts = np.stack([each[0].reshape(-1) for each in offsets], -1)
    return _product(plan, starts, tuple(periods), strides, (rows, depth, columns), swaps_left)


def in_bands(plan: Plan, left: Shape, right: Shape, swaps: tuple[bool, bool], count: int) -> list[Multiplication]:
    """A product of two matrices as up to `count` calls, each for some rows of the result."""
    (rows, depth), columns = left[:: -1 if swaps[0] else 1], right[not swaps[1]]
    strides = _strides(left, swaps[0]), _strides(right, swaps[1])
    height = round_up(-(-rows // count), plan.float_tile.row_multiple)
    return [
        _product(
            plan, np.array([[top * strides[0][0], 0, top * columns]]), (0, 0, 0), strides,
            (min(height, rows - top), depth, columns), swaps[0],
        )
        for top in range(0, rows, height)
    ]  # fmt: skip


def _strides(shape: Shape, swaps: bool) -> tuple[int, ...]:
    return (shape[-1], 1)[:: -1 if swaps else 1]


def outer_sums(plan: Plan, rows: int, columns: int) -> Multiplication:
    """Adds Aᵀ B to the result, for any number of rows of A and B."""
    strides = [(1, rows), (columns, 1)]
    return _product(plan, np.zeros((1, 3), int), (0, 0, 0), strides, (rows, 0, columns), True, ACCUMULATE)


def _product(
    plan: Plan, starts: np.ndarray, periods: tuple, strides: Sequence[tuple], sizes: Shape, is_transposed: bool,
    flags: int = 0,
) -> Multiplication:  # fmt: skip
    rows, depth = (np.arange(min(size or most, most)) for size, most in zip(sizes, _BLOCK, strict=False))
    tables = rows * strides[0][0], depth * strides[0][1], rows * sizes[2]
    stack = product.Stack(starts, periods, strides[0], strides[1], sizes, *tables)
    neighbours, count = (tables[0], len(depth)) if is_transposed else (tables[1], len(rows))
    tile = plan.best_tile(neighbours, count, sizes[2])
    panels = min(-(-sizes[2] // tile.panel_width), panels_in_cache(tile, len(depth)))
    packed = plan.scratch(*tile.packed_shape(panels, len(depth)), dtype=tile.packed_dtype)
    routines = tile.routines(plan.scratch, len(rows), len(depth), is_transposed, max(strides[0]))
    return product.multiply_matrices(tile.pack), lambda a, b, c: (routines, a, b, stack, packed, flags, c)
