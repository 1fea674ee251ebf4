"""Derivatives as nodes."""

from jitnet.core.errors import ArgumentError
from jitnet.ops.calls import Operand, operation
from jitnet.ops.functions.elementwise import ones_like, zeros_like
from jitnet.ops.gradients import pulled_back
from jitnet.ops.nodes import Node, in_order


def _like_x(y: Node, x: Node) -> Node:
    if x not in in_order([y]):
        raise ArgumentError("y is not computed from x. For one column, take it afterwards: ops.grad(y, x)[:, 0].")
    return x


@operation(until_built=_like_x)
def grad(y: Operand, x: Operand) -> Node:
    """The derivative of y's sum by the node x. It can be differentiated again, and trained on."""
    (gradient,) = pulled_back(y, ones_like(y), [x])
    return zeros_like(x) if gradient is None else gradient
