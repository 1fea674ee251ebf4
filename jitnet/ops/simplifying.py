"""Rewrites of primitives that give the same numbers with less work."""

from typing import Any

from jitnet.formulas import arithmetic
from jitnet.ops.dims import BATCH
from jitnet.ops.nodes import Node, in_order
from jitnet.ops.primitives.arrangement import Broadcast, Transpose
from jitnet.ops.primitives.base import Primitive
from jitnet.ops.primitives.maps import IfTraining, Map
from jitnet.ops.primitives.products import MatMul, Outer
from jitnet.ops.primitives.sources import number_in


class Simplifier:
    """It remembers what it has given, so that a backward pass reuses the values of the forward pass."""

    def __init__(self, training: bool) -> None:
        self._training = training
        self._simplest: dict[Node, Node] = {}
        self._made: dict[Any, Node] = {}

    def __call__(self, root: Node) -> Node:
        for node in in_order([root], self._simplest):
            inputs = tuple(self._simplest[source] for source in node.inputs)
            result = node if inputs == node.inputs else node._with(inputs)
            if isinstance(node.layer, Primitive):
                result = self._rewritten(result)
            if isinstance(result.layer, Primitive):
                result = self._made.setdefault((result.layer, result.inputs), result)
            self._simplest[node] = self._simplest[result] = result
        return self._simplest[root]

    def _rewritten(self, node: Node) -> Node:
        match node.layer:
            case IfTraining():
                return node.inputs[not self._training]
            case Map():
                return _without_factor_of_one(_without_broadcasts(node))
            case MatMul():
                return _without_transposes(node)
        return node


def _without_broadcasts(node: Node) -> Node:
    for position, source in enumerate(node.inputs):
        if isinstance(source.layer, Broadcast):
            inputs = [*node.inputs[:position], source.inputs[0], *node.inputs[position + 1 :]]
            if node.layer(*inputs)._dims == node._dims:
                node = node._with(inputs)
    return node


def _without_factor_of_one(node: Node) -> Node:
    if node.layer.function in (arithmetic.multiply, arithmetic.chain):
        for factor, other in (node.inputs, node.inputs[::-1]):
            if number_in(factor) == 1:
                return other
    return node


def _without_transposes(node: Node) -> Node:
    inputs, swaps = list(node.inputs), [node.layer.swaps_left, node.layer.swaps_right]
    for side, source in enumerate(inputs):
        rank = len(source._dims)
        if source.layer == Transpose((*range(rank - 2), rank - 1, rank - 2)):
            inputs[side], swaps[side] = source.inputs[0], not swaps[side]
    sums_batch = swaps == [True, False] and all(len(each._dims) == 2 and each._dims[0] == BATCH for each in inputs)
    result = Outer()(*inputs) if sums_batch else MatMul(*swaps)(*inputs)
    result._origin = node._origin
    return result
