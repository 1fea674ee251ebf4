"""Derivatives as nodes."""

from jitnet.core.errors import ArgumentError
from jitnet.ir.gradients import gradients_of
from jitnet.ir.nodes import Node, in_order
from jitnet.ops.calls import Operand, operation
from jitnet.primitives.arrangement import filled_like


def _like_x(y: Node, x: Node) -> Node:
    if x not in in_order([y]):
        raise ArgumentError("y is not computed from x. For one column, take it afterwards: ops.grad(y, x)[:, 0].")
    return filled_like(x, 0.0)


@operation(until_built=_like_x)
def grad(y: Operand, x: Operand) -> Node:
    """The derivative of y's sum by the node x. It can be differentiated again, and trained on."""
    (gradient,) = gradients_of(y, filled_like(y, 1.0), [x])
    return filled_like(x, 0.0) if gradient is None else gradient
