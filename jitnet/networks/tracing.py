"""Walks a graph forward and back, and lets each layer add its calls to a plan."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from jitnet.engine.carry import Carry
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import ParameterStore
from jitnet.engine.plan import Plan
from jitnet.kernels import elementwise
from jitnet.layers.base import Backward, TimeUse
from jitnet.layers.nodes import Node, in_order
from jitnet.layers.padding import masked, output_lengths
from jitnet.layers.shapes import combine
from jitnet.networks.fusion import fuse
from jitnet.networks.timeline import Timeline

_WORK_PER_VALUE = 8  # reading and writing a value takes about as long as this many multiply-adds


class Trace:
    """One plan's walk through a graph whose nested networks and shorthands have been expanded.

    Args:
        steps: What sequences are padded to, if they have lengths of their own.
        carries: Whether recurrent layers go on from the state that the last replay left.
        rtrl_work: For each sample, if the plan goes on to RTRL. That follows each layer, so none is fused.
    """

    def __init__(
        self,
        store: ParameterStore,
        timeline: Timeline,
        capacity: int,
        *,
        training: bool,
        with_backward: bool,
        steps: int | None = None,
        carries: bool = False,
        rtrl_work: int = 0,
        precision: str = "full",
    ) -> None:
        self.inputs, outputs = timeline.padded_to(steps) if steps else (timeline.inputs, timeline.outputs)
        self.outputs = list(outputs) if rtrl_work else fuse(outputs)
        self.is_padded = [bool(steps) and x in timeline.sequences for x in timeline.inputs]
        self._nodes = [node for node in in_order(self.outputs) if node.layer]
        uses = Counter(each for node in self._nodes if node.layer for each in node.layer._parameters.values())
        operations = sum(node.layer._operations(*(x.shape for x in node.inputs)) for node in self._nodes if node.layer)
        values = capacity * sum(math.prod(node.shape) for node in self._nodes) + sum(each.size for each in uses)
        self.work = (capacity * operations + _WORK_PER_VALUE * values) * (3 if with_backward else 1)
        shared = {parameter for parameter, count in uses.items() if count > 1}
        fewest = max((node.layer._fewest_samples for node in self._nodes if node.layer), default=1)
        self.plan = Plan(
            store,
            capacity,
            self.work,
            training=training,
            with_backward=with_backward,
            precision=precision,
            fewest_samples=fewest,
            shared=shared,
            side_work=capacity * rtrl_work,
        )
        if carries:
            self.plan.carry = Carry(timeline.state_size, capacity, store.dtype, store.device)
        self.tensors: dict[Node, Tensor] = {}
        self.backwards: dict[Node, Backward] = {}

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self.forward_in_time(inputs)
        return self.finish_forward()

    def forward_in_time(self, inputs: Sequence[Tensor]) -> None:
        """Trace only the layers that take padded sequences. They never depend on the others."""
        self.tensors.update(zip(self.inputs, inputs, strict=True))
        for node in self._nodes:
            if all(source in self.tensors and self.tensors[source].lengths for source in node.inputs):
                self._trace_node(node)

    def finish_forward(self) -> list[Tensor]:
        for node in self._nodes:
            if node not in self.tensors:
                self._trace_node(node)
        return [self.tensors[node] for node in self.outputs]

    def _trace_node(self, node: Node) -> None:
        assert node.layer
        plan, given = self.plan, [self.tensors[source] for source in node.inputs]
        x, plan.layer = given[0], node.layer.name or ""
        if x.lengths and node.layer._time_use(*(each.shape for each in given)) is TimeUse.NEIGHBOURS:
            y, backward = node.layer._trace(plan, replace(x, buffer=masked(plan, x, x.lengths).buffer))
            self.backwards[node] = lambda dy: [
                dx and masked(plan, dx.reshaped(x.shape), x.lengths) for dx in backward(dy)
            ]
        else:
            y, self.backwards[node] = node.layer._trace(plan, *given)
        learns = any(parameter.trainable for parameter in node.layer._parameters.values())
        needs_gradient = learns or any(each.needs_gradient for each in given)
        self.tensors[node] = replace(y, needs_gradient=needs_gradient, lengths=output_lengths(plan, node.layer, x))
        plan.layer = ""

    def backward(self, output_gradients: Sequence[Tensor]) -> list[Tensor | None]:
        """The inputs' gradients. The parameters' are complete after `plan.run_deferred`."""
        parts: dict[Node, list[Tensor]] = defaultdict(list)
        for node, gradient in zip(self.outputs, output_gradients, strict=True):
            parts[node].append(gradient)

        def total(node: Node) -> Tensor | None:
            if node in parts and self.tensors[node].needs_gradient:
                return combine(self.plan, elementwise.add, parts[node]).reshaped(self.tensors[node].shape)
            return None

        for node in reversed(self._nodes):
            self.plan.layer = node.layer.name or "" if node.layer else ""
            if dy := total(node):
                for source, dx in zip(node.inputs, self.backwards[node](dy), strict=True):
                    if dx:
                        parts[source].append(dx)
        self.plan.layer = ""
        return [total(node) for node in self.inputs]
