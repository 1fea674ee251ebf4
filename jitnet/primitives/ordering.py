"""Sorting, and the maxima of segments."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jitnet.ir.nodes import DType, Node
from jitnet.ir.primitive import Axis, Primitive, along, kept
from jitnet.ir.sizes import Dims
from jitnet.kernels import ordering
from jitnet.primitives.indices import Scatter, Take
from jitnet.primitives.maps import equal, where
from jitnet.primitives.site import Site

_SHORT_ROW = 128


@dataclass(frozen=True)
class Order(Primitive):
    """The positions that would sort the last axis, or the first `count` of them. Equal values keep their order."""

    descending: bool
    count: int | None = None
    differentiable, exact = slice(0), slice(None)

    def axes(self, *dims: Dims) -> list[Axis]:
        return along(kept(dims[0]), len(dims[0]) - 1, self.count)

    def dtype(self, *dtypes: DType) -> DType:
        return DType.SMALL_INT

    def lower(self, at: Site) -> Any:
        length, count = at.shapes[0][-1], at.shape[-1]
        kernel = (
            ordering.first_by_counting
            if length <= min(_SHORT_ROW, _SHORT_ROW * count // 8)
            else ordering.first_in_order
        )
        return at.result_of(kernel, at.operands[0], length, count, self.descending)


class ScatterMax(Scatter):
    """Keeps the largest value where `Scatter` adds, and minus infinity where there is none.

    The indices have the shape of the values. Equal winners share the gradient.
    """

    neutral, keeps_finite = -math.inf, False

    def sums_batch(self, *dims: Dims) -> bool:
        return False

    def lower(self, at: Site) -> Any:
        sizes = at.shapes[0][self.axis], at.shape[self.axis], math.prod(at.shape[self.axis + 1 :])
        return at.result_of(ordering.segment_maxima, *at.operands, sizes, -math.inf)

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        (x, indices, like), take = inputs, Take(self.axis)
        wins = equal(x, take(y, indices))
        winners = Scatter(self.axis)(wins, indices, like)
        return [where(wins, take(dy / where(winners, winners, 1.0), indices), 0.0)]
