"""A graph for sequences that are padded to one length.

Layers get the lengths with their tensors, and need padding that is finite. Primitives know nothing of either: those
that padding could spoil are given masks.
"""

import functools
import operator
from collections.abc import Collection

from jitnet import ops
from jitnet.networks.timeline import TIME, Timeline
from jitnet.ops.calls import expanding, label
from jitnet.ops.nodes import Node
from jitnet.ops.primitives.arrangement import with_ones
from jitnet.ops.primitives.base import Primitive
from jitnet.ops.primitives.lengths import Lengths, WithLengths


def padded_to(timeline: Timeline, steps: int) -> tuple[list[Node], list[Node]]:
    """The inputs and outputs of the same graph for sequences of this many steps."""
    graph = PaddedGraph(timeline)
    with expanding():
        for node in timeline.nodes:
            graph.add(node, steps)
        return [graph.new[x] for x in timeline.inputs], list(map(graph.for_layers, timeline.outputs))


class PaddedGraph:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._times = timeline, timeline.time_axes
        self.new: dict[Node, Node] = {}
        # For each node with time: a new one whose tensor carries lengths, and how much longer its own are
        self._clocks: dict[Node, tuple[Node, int]] = {}

    def add(self, node: Node, steps: int) -> None:
        timed = [source for source in node.inputs if source in self._times]
        if node.layer is None:
            new = Node(None, (), (steps, *node.shape[1:])) if node in self._times else node
        elif isinstance(node.layer, Primitive):
            new = self._masking_primitive(node)
        else:
            sources = tuple(map(self.for_layers, node.inputs))
            new = Node(
                node.layer, sources, node.layer._output_shape(*(x.shape for x in sources)) if timed else node.shape
            )
        self.new[node] = new
        if self._times.get(node) == TIME and not isinstance(node.layer, Primitive):
            self._clocks[node] = new, 0
        elif node in self._times:
            clock, extra = self._clocks[timed[0]]
            self._clocks[node] = clock, self._timeline.steps_after(node, extra)

    def _masking_primitive(self, node: Node) -> Node:
        self._operands, inputs = node.inputs, [self.new[source] for source in node.inputs]
        is_timed = any(source in self._times for source in node.inputs)
        new = node.layer.without_padding(inputs, self) if is_timed else node.layer(*inputs)
        return label(new, inputs, node._origin or "")

    def for_layers(self, node: Node) -> Node:
        if node not in self._times or not isinstance(node.layer, Primitive):
            return self.new[node]
        clock, extra = self._clocks[node]
        return WithLengths(extra)(self._masked(node), clock) if self._times[node] == TIME else self._masked(node)

    def _lengths(self, node: Node) -> Node:
        clock, extra = self._clocks[node]
        return with_ones(Lengths()(clock) + extra if extra else Lengths()(clock), *range(1, len(node._dims)))

    def _masked(self, node: Node, fill: float = 0.0) -> Node:
        x = self.new[node]
        is_data = [ops.positions(x, axis) < self._lengths(node) for axis in self._times.get(node, ())]
        return ops.where(functools.reduce(operator.mul, is_data), x, fill) if is_data else x

    # What the primitive that is being added may ask

    def time_axes(self, operand: int) -> Collection[int]:
        return self._times.get(self._operands[operand], ())

    def lengths(self, operand: int) -> Node:
        return self._lengths(self._operands[operand])

    def masked(self, operand: int, fill: float = 0.0) -> Node:
        return self._masked(self._operands[operand], fill)
