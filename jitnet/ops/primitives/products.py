"""Matrix products."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from jitnet.core.errors import ShapeError
from jitnet.engine.operands import Tensor
from jitnet.ops.dims import BATCH, Dims, known_size, shown
from jitnet.ops.nodes import Node, TimeUse
from jitnet.ops.primitives.arrangement import summed_to
from jitnet.ops.primitives.base import Axis, Padding, Primitive, Source, broadcast, kept
from jitnet.ops.site import Site
from jitnet.products import matmul

_ROWS_FOR_EACH_PACKING = 48


@dataclass(frozen=True)
class MatMul(Primitive):
    """Of operands with two axes or more, each perhaps with its last two swapped. The others broadcast."""

    swaps_left: bool = False
    swaps_right: bool = False

    def axes(self, *dims: Dims) -> list[Axis]:
        left, right = kept(dims[0]), kept(dims[1], 1)
        rows, depth = left[-2:][:: -1 if self.swaps_left else 1]
        other_depth, columns = right[-2:][:: -1 if self.swaps_right else 1]
        if depth.size != other_depth.size:
            raise ShapeError(
                f"the first has {shown(depth.size)} columns and the second {shown(other_depth.size)} rows."
            )
        return [*broadcast(left[:-2], right[:-2]), rows, columns]

    def _multiply_adds(self, node: Node) -> int:
        return known_size((*node._dims, node.inputs[0]._dims[-1 - self.swaps_left]))

    def over_time(self, mixed: Collection[Source]) -> TimeUse:
        return TimeUse.ALL_STEPS if len(mixed) == 2 else TimeUse.FIXED_LENGTH

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        return self(padding.masked(0), padding.masked(1))  # also where time is kept: the gradients sum over it

    def lower(self, at: Site) -> Any:
        (a, b), (left, right), weight = at.operands, at.shapes, at.parameters[1]
        if weight and isinstance(a, Tensor) and len(right) == 2 and not self.swaps_left:
            method = matmul.by_weight(at.plan, weight, (*left[1:-1], right[0]))
            return method.input_gradient(a) if self.swaps_right else method.forward(a)
        y, depth = at.empty(), left[-1 - self.swaps_left]
        rows = math.prod(at.shape[1:-1])
        kernel, given = matmul.stacked(at.plan, left, right, at.shape, self.swaps_left, self.swaps_right)
        fewest = -(-_ROWS_FOR_EACH_PACKING // rows) if len(right) == 2 else 1
        at.call(kernel, *given(a, b, y), fewest_samples=fewest, multiply_adds=math.prod(at.shape) * depth)
        return y

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        (a, b), left, right = inputs, self.swaps_left, self.swaps_right
        da = MatMul(right, True)(b, dy) if left else MatMul(False, not right)(dy, b)
        if len(b._dims) == 2 and not left:
            return [da, Outer()(dy, a) if right else Outer()(a, dy)]
        db = MatMul(True, left)(dy, a) if right else MatMul(not left, False)(a, dy)
        return [summed_to(da, a._dims), summed_to(db, b._dims)]


@dataclass(frozen=True)
class Outer(Primitive):
    """(..., m) and (..., n) to (m, n): the sum of the outer products of their rows."""

    def axes(self, *dims: Dims) -> list[Axis]:
        return [kept(dims[0])[-1], kept(dims[1], 1)[-1]]

    def sums_batch(self, *dims: Dims) -> bool:
        return dims[0][0] == BATCH

    def lower(self, at: Site) -> Any:
        y, rows = at.zeros(), math.prod(at.shapes[0][:-1])
        kernel, given = matmul.outer_sums(at.plan, *at.shape)
        fewest = -(-_ROWS_FOR_EACH_PACKING * at.shapes[0][0] // rows)
        at.call(
            kernel,
            *given(at.operands[0], at.operands[1], y),
            fewest_samples=fewest,
            multiply_adds=rows * math.prod(at.shape),
        )
        return y

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        return [MatMul(False, True)(inputs[1], dy), MatMul()(inputs[0], dy)]
