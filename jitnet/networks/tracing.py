"""Walks a graph forward and back, and lets each layer add its calls to a plan."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import ParameterStore
from jitnet.engine.plan import Plan
from jitnet.kernels import elementwise
from jitnet.layers.base import Backward, Node, in_order
from jitnet.layers.shapes import combine
from jitnet.networks.fusion import fuse

_WORK_PER_VALUE = 8  # reading and writing a value takes about as long as this many multiply-adds


class Trace:
    """One plan's walk through a graph whose nested networks and shorthands have been expanded."""

    def __init__(
        self,
        store: ParameterStore,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        capacity: int,
        *,
        training: bool,
        with_backward: bool,
    ) -> None:
        self._inputs, self._outputs = inputs, fuse(outputs)
        self._nodes = [node for node in in_order(self._outputs) if node.layer]
        uses = Counter(each for node in self._nodes if node.layer for each in node.layer.parameters.values())
        operations = sum(node.layer.operations(*(x.shape for x in node.inputs)) for node in self._nodes if node.layer)
        values = capacity * sum(math.prod(node.shape) for node in self._nodes) + sum(each.size for each in uses)
        self.work = (capacity * operations + _WORK_PER_VALUE * values) * (3 if with_backward else 1)
        shared = {parameter for parameter, count in uses.items() if count > 1}
        self.plan = Plan(store, capacity, self.work, training=training, shared=shared)
        self._tensors: dict[Node, Tensor] = {}
        self._backward: dict[Node, Backward] = {}

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self._tensors.update(zip(self._inputs, inputs, strict=True))
        for node in self._nodes:
            assert node.layer
            given = [self._tensors[source] for source in node.inputs]
            y, self._backward[node] = node.layer.trace(self.plan, *given)
            learns = any(parameter.trainable for parameter in node.layer.parameters.values())
            self._tensors[node] = replace(y, needs_gradient=learns or any(x.needs_gradient for x in given))
        return [self._tensors[node] for node in self._outputs]

    def backward(self, output_gradients: Sequence[Tensor]) -> list[Tensor | None]:
        """The inputs' gradients. The parameters' are complete after `plan.run_deferred`."""
        parts: dict[Node, list[Tensor]] = defaultdict(list)
        for node, gradient in zip(self._outputs, output_gradients, strict=True):
            parts[node].append(gradient)

        def total(node: Node) -> Tensor | None:
            if node in parts and self._tensors[node].needs_gradient:
                return combine(self.plan, elementwise.add, parts[node]).reshaped(self._tensors[node].shape)
            return None

        for node in reversed(self._nodes):
            if dy := total(node):
                for source, dx in zip(node.inputs, self._backward[node](dy), strict=True):
                    if dx:
                        parts[source].append(dx)
        return [total(node) for node in self._inputs]
