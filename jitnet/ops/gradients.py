"""Reverse-mode differentiation of a graph into more graph."""

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence

from jitnet.core.errors import ArgumentError
from jitnet.ops.calls import shorthand
from jitnet.ops.nodes import Node, in_order
from jitnet.ops.operators import FUNCTIONS
from jitnet.ops.primitives.base import Primitive


def differentiable_inputs(node: Node) -> Sequence[Node]:
    return node.inputs[node.layer.differentiable] if isinstance(node.layer, Primitive) else node.inputs


def total(parts: Sequence[Node]) -> Node:
    return functools.reduce(operator.add, parts)


@shorthand()
def pulled_back(y: Node, dy: Node, inputs: Sequence[Node], same_as_y: Node | None = None) -> list[Node | None]:
    """The gradient of each input, given that of y. None if y does not depend on it, or if it has come before.

    The walk ends at the inputs, so each gradient is a partial one. `same_as_y` is read in place of y.
    """
    nodes = in_order([y], set(inputs), differentiable_inputs)
    depending = set(inputs)
    for node in nodes:
        depending.update([node] * any(source in depending for source in differentiable_inputs(node)))
    parts = defaultdict(list, {y: [dy]})
    for node in reversed(nodes):
        if node in depending and node in parts:
            gradients = _through(node, node if same_as_y is None or node is not y else same_as_y, total(parts[node]))
            for source, gradient in zip(differentiable_inputs(node), gradients, strict=True):
                parts[source] += [] if gradient is None else [gradient]
    found = [parts.pop(node, None) for node in inputs]
    return [total(each) if each else None for each in found]


def _through(node: Node, value: Node, dy: Node) -> Sequence[Node | None]:
    if isinstance(node.layer, Primitive):
        return node.layer.derivative(node.inputs, value, dy)
    if (equivalent := node.layer._in_ops(node.inputs)) is None:
        raise ArgumentError(
            f"it cannot go through {node._described()}. It goes through the functions of jn.ops, Dense, the "
            "activations and LayerNorm."
        )
    return pulled_back(equivalent, dy, node.inputs, value)


class Fused(Primitive):
    """One kernel for what `_in_ops` says in several primitives, from which its derivative follows."""

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> Sequence[Node | None]:
        apart = [FUNCTIONS["alias"](x) for x in inputs]  # one operand may be another, or be made from it
        equivalent = self._in_ops(apart)
        assert equivalent is not None
        return pulled_back(equivalent, dy, apart)[self.differentiable]
