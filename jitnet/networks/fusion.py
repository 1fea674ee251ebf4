"""Rewrites of a graph that give the same numbers in fewer passes."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from jitnet.core.checks import Shape
from jitnet.engine.operands import Tensor
from jitnet.engine.plan import Plan
from jitnet.formulas import activations as formulas
from jitnet.layers.activations import ReLU
from jitnet.layers.base import Backward, Layer
from jitnet.layers.convolution import Conv
from jitnet.layers.pooling import MaxPool
from jitnet.layers.unpooling import MaxUnpool
from jitnet.ops.nodes import Node, TimeUse, in_order
from jitnet.ops.primitives.maps import Activate

# Given a node and the input that it alone uses, returns what replaces the two, or None
Rule = Callable[[Node, Node], Node | None]


class Rectified(Layer):
    """A layer that applies the ReLU after it as it writes its output."""

    def __init__(self, layer: Any) -> None:
        super().__init__(name=layer.name)
        self.layer, self._parameters = layer, layer._parameters

    def _operations(self, *shapes: Shape) -> int:
        return self.layer._operations(*shapes)

    def _time_use(self, *shapes: Shape) -> TimeUse:
        return self.layer._time_use(*shapes)

    def _output_steps(self, steps: Any) -> Any:
        return self.layer._output_steps(steps)

    def _trace(self, plan: Plan, *inputs: Tensor) -> tuple[Tensor, Backward]:
        return self.layer._trace(plan, *inputs, rectify=True)


class PooledConv(Layer):
    """A convolution and the max pooling after it, whose backward pass visits only the cells that won."""

    _can_rectify = True

    def __init__(self, conv: Conv, pool: MaxPool) -> None:
        super().__init__(name=conv.name)
        self.conv, self.pool, self._parameters = conv, pool, conv._parameters

    def _operations(self, *shapes: Shape) -> int:
        return self.conv._operations(*shapes)

    def _time_use(self, *shapes: Shape) -> TimeUse:
        return TimeUse.NEIGHBOURS

    def _output_steps(self, steps: Any) -> Any:
        return self.pool._output_steps(self.conv._output_steps(steps))

    def _trace(self, plan: Plan, x: Tensor, *, rectify: bool = False) -> tuple[Tensor, Backward]:
        return self.conv._trace(plan, x, rectify=rectify, pooling=self.pool._window)


def _is_relu(node: Node) -> bool:
    return isinstance(node.layer, ReLU) or node.layer == Activate(formulas.relu)


def fuse(outputs: Sequence[Node]) -> list[Node]:
    unpooled = [node.layer._partner for node in in_order(outputs) if isinstance(node.layer, MaxUnpool)]

    def pool_before_relu(node: Node, source: Node) -> Node | None:
        """They commute, and ReLU then has a fraction of the values. Only the winner among zeros would differ."""
        if isinstance(node.layer, MaxPool) and _is_relu(source) and node.layer not in unpooled:
            return Node(source.layer, (Node(node.layer, source.inputs, node.shape),), node.shape)
        return None

    def relu_into_producer(node: Node, source: Node) -> Node | None:
        if _is_relu(node) and source.layer and source.layer._can_rectify:
            return Node(Rectified(source.layer), source.inputs, node.shape)
        return None

    def pool_into_convolution(node: Node, source: Node) -> Node | None:
        if isinstance(node.layer, MaxPool) and isinstance(source.layer, Conv) and node.layer not in unpooled:
            return Node(PooledConv(source.layer, node.layer), source.inputs, node.shape)
        return None

    return functools.reduce(_rewrite, (pool_before_relu, pool_into_convolution, relu_into_producer), list(outputs))


def _rewrite(outputs: Sequence[Node], rule: Rule) -> list[Node]:
    nodes = in_order(outputs)
    uses = Counter([*outputs, *(source for node in nodes for source in node.inputs)])
    new: dict[Node, Node] = {}
    for node in nodes:
        new[node] = node._with([new[source] for source in node.inputs]) if node.layer else node
        if len(node.inputs) == 1 and uses[node.inputs[0]] == 1:
            fused = rule(new[node], new[node.inputs[0]])
            new[node] = new[node] if fused is None else fused
    return [new[node] for node in outputs]
