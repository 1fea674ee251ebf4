"""The derivatives of a recurrent layer's state within one step."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from jitnet.engine.carry import Recurrence, Term
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.products import Convolution
from jitnet.engine.windows import Window
from jitnet.kernels import copies, elementwise, sensitivities
from jitnet.layers.base import Layer
from jitnet.layers.dropout import Dropout
from jitnet.layers.nodes import Node, in_order
from jitnet.layers.recurrent import Recurrent
from jitnet.layers.shapes import combine, repeated
from jitnet.networks.tracing import Trace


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

    def __init__(self, trace: Trace, node: Node, layer: Recurrent, recurrence: Recurrence) -> None:
        self._trace, self._plan, self._layer = trace, trace.plan, layer
        self.first_gradient, self.lengths = recurrence.first_gradient, trace.tensors[node.inputs[0]].lengths
        self.rows = layer._parts * layer.units
        slopes = recurrence.trace_slopes()
        self.within_unit, self._spread = slopes.within_unit, dict[Tensor, Tensor]()
        self.own = [term for term in (slopes.from_input, slopes.from_state, *slopes.others) if term]
        self.through_weights = slopes.from_state and self._through_weights(slopes.from_state)
        self.earlier: dict[Node, list[Term]] = {}
        self.below: dict[Node, Tensor] = {}
        if trace.tensors[node.inputs[0]].needs_gradient:
            self._pull_back(node.inputs[0], self._through_weights(slopes.from_input))

    def by_state(self) -> Tensor:
        """After the backward pass."""
        plan, joined = self._plan, self._plan.tensor((self.rows + 1, self._layer.units))
        given = (self.through_weights or plan.tensor((0,)), self.within_unit, self.first_gradient[0])
        plan.each(sensitivities.join_by_state, *given, joined)
        return joined

    def spread(self, slopes: Tensor) -> Tensor:
        if slopes not in self._spread:
            self._spread[slopes] = self._plan.tensor((self.rows, slopes.shape[-1]))
            self._plan.each(
                sensitivities.spread_over_units, slopes, self._layer._parts, self._layer.units, self._spread[slopes]
            )
        return self._spread[slopes]

    def _through_weights(self, term: Term) -> Tensor:
        product = Convolution(self._plan, term.parameter, (self.rows, len(term.parameter.value)), Window.pointwise(1))
        return product.scatter(self.spread(term.slopes))

    def _pull_back(self, start: Node, by_start: Tensor) -> None:
        """A backward pass through the per-step layers, with a row for each value of the state."""
        parts, tensors = defaultdict(list, {start: [by_start]}), self._trace.tensors
        for node in reversed(in_order([start])):
            if node.layer and node in parts and tensors[node].needs_gradient:
                slopes = combine(self._plan, elementwise.add, parts[node]).reshaped((self.rows, node.shape[-1]))
                if isinstance(node.layer, Recurrent):
                    self.below[node] = slopes
                    continue
                given = [tensors[source] for source in node.inputs]
                if trainable_in([node]):
                    self.earlier[node] = node.layer._trace_terms(self._plan, given[0], slopes)
                if any(x.needs_gradient for x in given):
                    for source, by_source in zip(
                        node.inputs, self._through(node, node.layer, given, slopes), strict=True
                    ):
                        parts[source] += [by_source] if by_source else []

    def _through(self, node: Node, layer: Layer, given: list[Tensor], slopes: Tensor) -> list[Tensor | None]:
        plan = self._plan
        if isinstance(layer, Dropout):  # whose mask would differ from row to row
            ones = plan.tensor(node.shape)
            plan.each(copies.fill, 1.0, ones)
            (mask,) = self._trace.backwards[node](ones)
            assert mask
            return [combine(plan, elementwise.multiply, [slopes, repeated(plan, mask, self.rows)])]
        rows = [replace(repeated(plan, x, self.rows), needs_gradient=x.needs_gradient) for x in given]
        with _frozen(layer):
            return list(layer._trace(plan, *rows)[1](slopes))
