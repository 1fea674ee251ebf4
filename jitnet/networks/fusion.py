"""Rewrites of a graph that give the same numbers in fewer passes. This is the one place that looks at neighbours."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from jitnet.core.checks import Shape
from jitnet.engine.operands import Tensor
from jitnet.engine.plan import Plan
from jitnet.layers.activations import ReLU
from jitnet.layers.base import Backward, Layer, Node, in_order
from jitnet.layers.pooling import MaxPool
from jitnet.layers.unpooling import MaxUnpool

# Given a node and the input that it alone uses, returns what replaces the two, or None
Rule = Callable[[Node, Node], Node | None]


class Rectified(Layer):
    """A layer that applies the ReLU after it as it writes its output."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer, self.parameters = layer, layer.parameters

    def operations(self, *shapes: Shape) -> int:
        return self.layer.operations(*shapes)

    def trace(self, plan: Plan, *inputs: Tensor) -> tuple[Tensor, Backward]:
        y, backward = self.layer.trace(plan, *inputs, rectify=True)
        return y, lambda dy: backward(ReLU().chain(plan, None, y, dy))


def fuse(outputs: Sequence[Node]) -> list[Node]:
    unpooled = [node.layer.partner for node in in_order(outputs) if isinstance(node.layer, MaxUnpool)]

    def pool_before_relu(node: Node, source: Node) -> Node | None:
        """They commute, and ReLU then has a fraction of the values. Only the winner among zeros would differ."""
        if isinstance(node.layer, MaxPool) and isinstance(source.layer, ReLU) and node.layer not in unpooled:
            return Node(source.layer, (Node(node.layer, source.inputs, node.shape),), node.shape)
        return None

    def relu_into_producer(node: Node, source: Node) -> Node | None:
        if isinstance(node.layer, ReLU) and source.layer and source.layer.can_rectify:
            return Node(Rectified(source.layer), source.inputs, node.shape)
        return None

    return _rewrite(_rewrite(outputs, pool_before_relu), relu_into_producer)


def _rewrite(outputs: Sequence[Node], rule: Rule) -> list[Node]:
    nodes = in_order(outputs)
    uses = Counter([*outputs, *(source for node in nodes for source in node.inputs)])
    new: dict[Node, Node] = {}
    for node in nodes:
        new[node] = Node(node.layer, tuple(new[source] for source in node.inputs), node.shape) if node.layer else node
        if len(node.inputs) == 1 and uses[node.inputs[0]] == 1:
            new[node] = rule(new[node], new[node.inputs[0]]) or new[node]
    return [new[node] for node in outputs]
