"""Matrix products."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from jitnet.core.errors import ShapeError
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Computed
from jitnet.ir.nodes import Node
from jitnet.ir.primitive import Axis, Padding, Primitive, Source, TimeUse, broadcast, by_rows, kept
from jitnet.ir.sizes import BATCH, Dims, known_size, shown
from jitnet.primitives.arrangement import summed_to
from jitnet.primitives.site import MAIN, Place, Site
from jitnet.products import matmul
from jitnet.products.transposed import Transposed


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

    def multiply_adds(self, node: Node) -> int:
        return known_size((*node.dims, node.inputs[0].dims[-1 - self.swaps_left]))

    def over_time(self, mixed: Collection[Source]) -> TimeUse:
        return TimeUse.ALL_STEPS if len(mixed) == 2 else TimeUse.FIXED_LENGTH

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        # Where time is kept, the other operand's gradient still sums over it, and zero times NaN would spoil that.
        depths = (len(inputs[0].dims) - 1 - self.swaps_left, len(inputs[1].dims) - 2 + self.swaps_right)
        sums_time = any(depth in padding.time_axes(operand) for operand, depth in enumerate(depths))
        return self(*map(padding.masked if sums_time else padding.finite, (0, 1)))

    def takes_bias(self, node: Node) -> bool:
        """Whether it multiplies each sample's rows by one matrix, which can be packed once."""
        return len(node.inputs[1].dims) == 2 and not self.swaps_left and by_rows(node) == {0}

    takes_relu = takes_bias

    def lower(self, at: Site) -> Any:
        (a, b), (left, right) = at.operands, at.shapes
        if isinstance(a, Tensor) and len(right) == 2 and not self.swaps_left:
            method: Any = Transposed if self.swaps_right else matmul.by_weight
            return method(at.plan, at.weight(1), left[1:]).forward(a, at.epilogue)
        y, depth = at.empty(), left[-1 - self.swaps_left]
        kernel, given = matmul.stacked(at.plan, left, right, at.shape, self.swaps_left, self.swaps_right)
        at.call(kernel, *given(a, b, y), multiply_adds=math.prod(at.shape) * depth)
        return y

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        (a, b), left, right = inputs, self.swaps_left, self.swaps_right
        da = MatMul(right, True)(b, dy) if left else MatMul(False, not right)(dy, b)
        if len(b.dims) == 2 and not left:
            return [da, Outer()(dy, a) if right else Outer()(a, dy)]
        db = MatMul(True, left)(dy, a) if right else MatMul(not left, False)(a, dy)
        return [summed_to(da, a.dims), summed_to(db, b.dims)]


@dataclass(frozen=True)
class Outer(Primitive):
    """(..., m) and (..., n) to (m, n): the sum of the outer products of their rows."""

    def axes(self, *dims: Dims) -> list[Axis]:
        return [kept(dims[0])[-1], kept(dims[1], 1)[-1]]

    def sums_batch(self, *dims: Dims) -> bool:
        return dims[0][0] == BATCH

    def lower(self, at: Site) -> Any:
        a, b = at.operands
        if at.place is Place.SUMS:
            into = at.total(MAIN, at.shape)
            like = Computed(into.gradient.reshape(at.shape))
            return matmul.by_weight(at.plan, like, at.shapes[0][1:]).weight_gradient(a, b, into)
        y, (kernel, given) = at.zeros(), matmul.outer_sums(at.plan, *at.shape)
        at.call(kernel, *given(a, b, y))
        return y

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        return [MatMul(False, True)(inputs[1], dy), MatMul()(inputs[0], dy)]
