"""The matrix product of two operands, each a per-sample tensor or a parameter."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jitnet.core.checks import Shape
from jitnet.core.errors import ShapeError
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.kernels import few_rows, product
from jitnet.kernels.tiles.base import ACCUMULATE
from jitnet.products.few_rows import MOST_ROWS, FewRows
from jitnet.products.tiled import Rows

Operand = Tensor | Parameter


def by_weight(plan: Plan, weight: Parameter, shape: Shape) -> Rows:
    """The method for a tensor (..., depth) times a weight (depth, filters), which can also add a bias and rectify."""
    has_few_rows = plan.capacity * math.prod(shape[:-1]) <= MOST_ROWS and plan.can_run(few_rows.multiply)
    return (FewRows if has_few_rows else Rows)(plan, weight, shape)


class _Matrices(NamedTuple):
    values: Any  # a row for each sample, or one for all
    stored: Shape
    is_transposed: bool = False

    @property
    def transposed(self) -> "_Matrices":
        return self._replace(is_transposed=not self.is_transposed)

    def axes(self) -> tuple[Shape, Shape]:
        """The sizes and the strides of one matrix."""
        way = -1 if self.is_transposed else 1
        return self.stored[-2:][::way], (self.stored[-1], 1)[::way]

    def starts(self) -> np.ndarray:
        return np.arange(0, math.prod(self.stored), math.prod(self.stored[-2:])).reshape(self.stored[:-2])


def _multiply(plan: Plan, a: _Matrices, b: _Matrices, c: _Matrices, flags: int) -> None:
    if c.is_transposed:  # a tile writes rows
        a, b, c = b.transposed, a.transposed, c.transposed
    (sizes, strides), ((depth, columns), b_strides) = a.axes(), b.axes()
    a_rows, a_depth = (np.arange(size) * stride for size, stride in zip(sizes, strides, strict=True))
    starts = np.stack(np.broadcast_arrays(a.starts(), b.starts(), c.starts()), -1).reshape(-1, 3)
    stack = product.Stack(starts, a_rows, a_depth, np.arange(len(a_rows)) * columns, b_strides, columns)
    tile = plan.best_tile(a_rows, depth) if a.is_transposed else plan.best_tile(a_depth, len(a_rows))
    packed = plan.scratch(*tile.packed_shape(1, depth), dtype=tile.packed_dtype)
    given = (tile.address(a.is_transposed), a.values, b.values, c.values, stack, packed, flags)
    work = plan.capacity * len(starts) * len(a_rows) * depth * columns
    plan.each(product.multiply_matrices(tile.pack), *given, multiply_adds=work)


def _matrices(operand: Operand, is_transposed: bool) -> _Matrices:
    if isinstance(operand, Tensor):
        return _Matrices(operand, operand.shape, is_transposed)
    return _Matrices(operand.value.reshape(1, -1), operand.value.shape, is_transposed)


def matmul(
    plan: Plan, a: Operand, b: Operand, *, transpose_a: bool = False, transpose_b: bool = False
) -> tuple[Tensor, Callable[[Tensor], list[Tensor | None]]]:
    """(..., m, k) times (..., k, n) for each sample, where the leading axes broadcast as in NumPy.

    Also returns the backward pass. That gives the gradient of each tensor that needs one, and sums a parameter's.
    """
    left, right = _matrices(a, transpose_a), _matrices(b, transpose_b)
    (rows, depth), (other_depth, columns) = left.axes()[0], right.axes()[0]
    if depth != other_depth:
        raise ShapeError(f"A matrix with {depth} columns cannot multiply one with {other_depth} rows.")
    if isinstance(a, Tensor) and isinstance(b, Parameter) and b.value.ndim == 2 and not (transpose_a or transpose_b):
        method, x = by_weight(plan, b, a.shape), a
        return method.forward(x), lambda dy: [method.backward(x, dy), None]
    y = plan.tensor((*np.broadcast_shapes(left.stored[:-2], right.stored[:-2]), rows, columns))
    _multiply(plan, left, right, _matrices(y, False), 0)

    def gradient(operand: Operand, like: _Matrices, *factors: _Matrices) -> Tensor | None:
        if isinstance(operand, Parameter):
            if operand.trainable:
                sums = plan.gradient_sums(operand, (1, operand.size))
                _multiply(plan, factors[0], factors[1], like._replace(values=sums), ACCUMULATE)
            return None
        if not operand.needs_gradient:
            return None
        is_broadcast = operand.shape[:-2] != y.shape[:-2]
        result = (plan.zeros if is_broadcast else plan.tensor)(operand.shape)
        _multiply(plan, factors[0], factors[1], like._replace(values=result), ACCUMULATE * is_broadcast)
        return result

    def backward(dy: Tensor) -> list[Tensor | None]:
        by_output = _Matrices(dy, y.shape)
        return [gradient(a, left, by_output, right.transposed), gradient(b, right, left.transposed, by_output)]

    return y, backward
