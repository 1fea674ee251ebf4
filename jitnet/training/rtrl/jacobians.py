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
from jitnet.formulas import arithmetic
from jitnet.kernels import copies, sensitivities
from jitnet.layers.base import Layer
from jitnet.layers.jacobian_rows import combine, repeated
from jitnet.networks.tracing import Trace
from jitnet.ops.calls import expanding
from jitnet.ops.dims import BATCH
from jitnet.ops.gradients import differentiable_inputs
from jitnet.ops.nodes import Node, in_order
from jitnet.ops.primitives.arrangement import Broadcast, Reshape
from jitnet.ops.primitives.base import Primitive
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


def _is_one_step(source: Node, node: Node) -> bool:
    return source._dims[:2] == (BATCH, 1) and (len(source._dims) == len(node._dims) or isinstance(node.layer, Reshape))


class LayerStep:
    """By its old state, by the outputs of recurrent layers `below` it, and by its `own` and `earlier` parameters."""

    def __init__(self, trace: Trace, node: Node, state_shape: tuple[int, int], recurrence: Recurrence) -> None:
        self._trace, self._plan, (self._parts, self._units) = trace, trace.plan, state_shape
        self.first_gradient, self.lengths = recurrence.first_gradient, trace.tensor(node.inputs[0]).lengths
        self.rows = self._parts * self._units
        jacobians = recurrence.trace_jacobians()
        self.within_unit, self._spread = jacobians.within_unit, dict[Tensor, Tensor]()
        self.own = [use for use in (jacobians.from_input, jacobians.from_state, *jacobians.others) if use]
        self.through_weights = jacobians.from_state and self._through_weights(jacobians.from_state)
        self.earlier: dict[Node, list[ParameterJacobian]] = {}
        self.below: dict[Node, Tensor] = {}
        if trace.needs_gradient(node.inputs[0]):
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
        parts, trace = defaultdict(list, {start: [by_start]}), self._trace
        for node in reversed(in_order([start])):
            if node.layer and node in parts and trace.needs_gradient(node):
                jacobian = combine(self._plan, arithmetic.add, parts[node]).reshaped((self.rows, *node.shape[1:]))
                if node.layer._state_shape:
                    self.below[node] = jacobian
                    continue
                if isinstance(node.layer, Primitive):
                    by_sources = self._through_primitive(node, jacobian)
                else:
                    given = list(map(trace.tensor, node.inputs))
                    if trainable_in([node]):
                        self.earlier[node] = node.layer._trace_jacobians(self._plan, given[0], jacobian)
                    is_needed = any(x.needs_gradient for x in given)
                    by_sources = self._through(node, node.layer, given, jacobian) if is_needed else []
                for source, by_source in zip(differentiable_inputs(node), by_sources, strict=False):
                    parts[source] += [by_source] if by_source else []

    def _through_primitive(self, node: Node, jacobian: Tensor) -> list[Tensor | None]:
        """The rows take the place of time, along which the window of one step is broadcast."""
        trace = self._trace
        with expanding():
            dy = trace.given(jacobian)
            inputs = [
                Broadcast((self.rows, *[1] * (len(x._dims) - 2)))(x) if _is_one_step(x, node) else x
                for x in node.inputs
            ]
            gradients = node.layer.derivative(inputs, node.layer(*inputs), dy)
        pairs = zip(differentiable_inputs(node), gradients, strict=True)
        return [trace.tensor(dx) if dx is not None and trace.needs_gradient(x) else None for x, dx in pairs]

    def _through(self, node: Node, layer: Layer, given: list[Tensor], jacobian: Tensor) -> list[Tensor | None]:
        plan = self._plan
        if layer._is_random_mask:  # which would differ from row to row
            ones = plan.tensor(node.shape)
            plan.each(copies.fill, 1.0, ones)
            (mask,) = self._trace.backwards[node](ones)
            assert mask
            return [combine(plan, arithmetic.multiply, [jacobian, repeated(plan, mask, self.rows)])]
        rows = [replace(repeated(plan, x, self.rows), needs_gradient=x.needs_gradient) for x in given]
        with _frozen(layer):
            return list(layer._trace(plan, *rows)[1](jacobian))
