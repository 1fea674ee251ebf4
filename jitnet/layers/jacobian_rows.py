"""For RTRL's Jacobians, which have a row for each value of the state."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jitnet.engine.operands import Tensor
from jitnet.engine.plan import Plan
from jitnet.kernels import sensitivities
from jitnet.ops.primitives.maps import Map
from jitnet.ops.site import Place, Site


def combine(plan: Plan, function: Callable[..., Any], tensors: Sequence[Tensor]) -> Tensor:
    """The sum or the product of tensors of one size."""

    def pair(left: Tensor, right: Tensor) -> Tensor:
        shape = (plan.capacity, left.size)
        return Map(function).lower(Site(plan, Place.ROWS, [left, right], [shape] * 2, shape, ())).reshaped(left.shape)

    return functools.reduce(pair, tensors)


def repeated(plan: Plan, row: Tensor, rows: int) -> Tensor:
    result = plan.tensor((rows, row.size))
    plan.each(sensitivities.repeat_row, row, result)
    return result
