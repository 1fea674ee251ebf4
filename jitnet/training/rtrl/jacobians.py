"""The derivatives of a recurrent layer's state within one step.

For s' = f(s, x, θ), with s of R = parts × units values, and the layer's sums u = x W_in + s[0] W_state + b:

    ∂s'/∂s = within_unit + (∂s'/∂u) W_stateᵀ      (R, R); within_unit joins only the parts of one unit
    ∂s'/∂x = (∂s'/∂u) W_inᵀ                       (R, features), pulled back through the layers before
    ∂s'/∂W[i, q] = factor[i] (∂s'/∂u)[:, q]       where factor is what W multiplies
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from jitnet.engine.carry import ParameterJacobian, Recurrence
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter
from jitnet.kernels import copies, elementwise, sensitivities
from jitnet.layers.base import Layer
from jitnet.layers.nodes import Node, in_order
from jitnet.layers.shapes import combine, repeated
from jitnet.networks.tracing import Trace
from jitnet.products.matmul import by_weight


def trainable_in(nodes: list[Node]) -> list[Parameter]:
    found = (each for node in nodes if node.layer for each in node.layer._parameters.values() if each.trainable)
    return list(dict.fromkeys(found))


@contextlib.contextmanager
def _frozen(layer: Layer) -> Iterator[None]:
    thawed = [parameter for parameter in layer._parameters.values() if not parameter.frozen]
    try:
        for parameter in thawed:
            parameter.frozen = True
        yield
    finally:
        for parameter in thawed:
            parameter.frozen = False


class LayerStep:
    """By its old state, by the outputs of recurrent layers `below` it, and by its `own` and `earlier` parameters."""

    def __init__(self, trace: Trace, node: Node, state_shape: tuple[int, int], recurrence: Recurrence) -> None:
        self._trace, self._plan, (self._parts, self._units) = trace, trace.plan, state_shape
        self.first_gradient, self.lengths = recurrence.first_gradient, trace.tensors[node.inputs[0]].lengths
        self.rows = self._parts * self._units
        jacobians = recurrence.trace_jacobians()
        self.within_unit, self._spread = jacobians.within_unit, dict[Tensor, Tensor]()
        self.own = [use for use in (jacobians.from_input, jacobians.from_state, *jacobians.others) if use]
        self.through_weights = jacobians.from_state and self._through_weights(jacobians.from_state)
        self.earlier: dict[Node, list[ParameterJacobian]] = {}
        self.below: dict[Node, Tensor] = {}
        if trace.tensors[node.inputs[0]].needs_gradient:
            self._pull_back(node.inputs[0], self._through_weights(jacobians.from_input))

    def by_state(self) -> Tensor:
        """After the backward pass."""
        plan, joined = self._plan, self._plan.tensor((self.rows + 1, self._units))
        given = (self.through_weights or plan.tensor((0,)), self.within_unit, self.first_gradient[0])
        plan.each(sensitivities.join_by_state, *given, joined)
        return joined

    def spread(self, jacobian: Tensor) -> Tensor:
        if jacobian not in self._spread:
            self._spread[jacobian] = self._plan.tensor((self.rows, jacobian.shape[-1]))
            self._plan.each(sensitivities.spread_over_units, jacobian, self._parts, self._units, self._spread[jacobian])
        return self._spread[jacobian]

    def _through_weights(self, use: ParameterJacobian) -> Tensor:
        product = by_weight(self._plan, use.parameter, (self.rows, len(use.parameter.value)))
        return product.input_gradient(self.spread(use.jacobian))

    def _pull_back(self, start: Node, by_start: Tensor) -> None:
        """A backward pass through the per-step layers, with a row for each value of the state."""
        parts, tensors = defaultdict(list, {start: [by_start]}), self._trace.tensors
        for node in reversed(in_order([start])):
            if node.layer and node in parts and tensors[node].needs_gradient:
                jacobian = combine(self._plan, elementwise.add, parts[node]).reshaped((self.rows, node.shape[-1]))
                if node.layer._state_shape:
                    self.below[node] = jacobian
                    continue
                given = [tensors[source] for source in node.inputs]
                if trainable_in([node]):
                    self.earlier[node] = node.layer._trace_jacobians(self._plan, given[0], jacobian)
                if any(x.needs_gradient for x in given):
                    for source, by_source in zip(
                        node.inputs, self._through(node, node.layer, given, jacobian), strict=True
                    ):
                        parts[source] += [by_source] if by_source else []

    def _through(self, node: Node, layer: Layer, given: list[Tensor], jacobian: Tensor) -> list[Tensor | None]:
        plan = self._plan
        if layer._is_random_mask:  # which would differ from row to row
            ones = plan.tensor(node.shape)
            plan.each(copies.fill, 1.0, ones)
            (mask,) = self._trace.backwards[node](ones)
            assert mask
            return [combine(plan, elementwise.multiply, [jacobian, repeated(plan, mask, self.rows)])]
        rows = [replace(repeated(plan, x, self.rows), needs_gradient=x.needs_gradient) for x in given]
        with _frozen(layer):
            return list(layer._trace(plan, *rows)[1](jacobian))
