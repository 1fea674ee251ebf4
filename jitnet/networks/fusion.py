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
from jitnet.layers.linear import Dense
from jitnet.layers.norms import BatchNorm
from jitnet.layers.pooling import MaxPool
from jitnet.layers.unpooling import MaxUnpool
from jitnet.ops.nodes import Node, TimeUse, in_order
from jitnet.ops.primitives.maps import Activate, Shortcut

# Given a node and the input that it alone uses, returns what replaces the two, or None
Rule = Callable[[Node, Node], Node | None]


class Joined(Layer):
    """A layer that does the work of some after it as it writes its output. `after` names them as its `_trace` does."""

    def __init__(self, layer: Any, pool: MaxPool | None = None, **after: Any) -> None:
        super().__init__(name=layer.name)
        self.layer, self.pool, self.after, self._parameters = layer, pool, after, layer._parameters

    def _operations(self, *shapes: Shape) -> int:
        return self.layer._operations(*shapes)

    def _time_use(self, *shapes: Shape) -> TimeUse:
        return TimeUse.NEIGHBOURS if self.pool else self.layer._time_use(*shapes)

    def _output_steps(self, steps: Any) -> Any:
        steps = self.layer._output_steps(steps)
        return self.pool._output_steps(steps) if self.pool else steps

    def _trace(self, plan: Plan, *inputs: Tensor) -> tuple[Tensor, Backward]:
        return self.layer._trace(plan, *inputs, **self.after, **({"pooling": self.pool._window} if self.pool else {}))


def _inner(node: Node) -> Any:
    return node.layer.layer if isinstance(node.layer, Joined) else node.layer


def _join(source: Node, node: Node, **more: Any) -> Node:
    own = source.layer if isinstance(source.layer, Joined) else Joined(source.layer)
    return Node(Joined(own.layer, **{"pool": own.pool, **own.after, **more}), source.inputs, node.shape)


def _is_relu(node: Node) -> bool:
    return isinstance(node.layer, ReLU) or node.layer == Activate(formulas.relu)


def with_shortcuts(outputs: Sequence[Node], can_run: Callable[[Any], bool]) -> list[Node]:
    """For a graph without padding."""
    new: dict[Node, Node] = {}
    for node in in_order(outputs):
        if isinstance(node.layer, Shortcut) and can_run(node.layer.layer._kernel):
            new[node] = Node(node.layer.layer, (new[node.inputs[1]],), node.shape)
        else:
            new[node] = node._with([new[source] for source in node.inputs]) if node.layer else node
    return [new[node] for node in outputs]


def fuse(outputs: Sequence[Node], *, predicts: bool) -> list[Node]:
    """If it `predicts`, nothing trains and no backward pass follows."""
    unpooled = [node.layer._partner for node in in_order(outputs) if isinstance(node.layer, MaxUnpool)]

    def pool_before_relu(node: Node, source: Node) -> Node | None:
        """They commute, and ReLU then has a fraction of the values. Only the winner among zeros would differ."""
        if isinstance(node.layer, MaxPool) and _is_relu(source) and node.layer not in unpooled:
            return Node(source.layer, (Node(node.layer, source.inputs, node.shape),), node.shape)
        return None

    def norm_into_product(node: Node, source: Node) -> Node | None:
        folds = predicts and isinstance(node.layer, BatchNorm) and isinstance(source.layer, Dense | Conv)
        return _join(source, node, norm=node.layer) if folds else None

    def pool_into_convolution(node: Node, source: Node) -> Node | None:
        """The backward pass then visits only the cells that won."""
        is_free = isinstance(node.layer, MaxPool) and node.layer not in unpooled
        if is_free and isinstance(_inner(source), Conv) and not getattr(source.layer, "pool", None):
            return _join(source, node, pool=node.layer)
        return None

    def relu_into_producer(node: Node, source: Node) -> Node | None:
        if _is_relu(node) and source.layer and _inner(source)._can_rectify:
            return _join(source, node, rectify=True)
        return None

    rules = pool_before_relu, norm_into_product, pool_into_convolution, relu_into_producer
    return functools.reduce(_rewrite, rules, list(outputs))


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
