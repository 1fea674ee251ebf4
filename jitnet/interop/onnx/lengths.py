"""A network over padded sequences, whose lengths are optional inputs."""

import functools
from collections.abc import Mapping, Sequence

from jitnet.interop.onnx.graph import OnnxGraph
from jitnet.interop.onnx.layers import Writer, add_network
from jitnet.layers.recurrent import Recurrent
from jitnet.networks.internals import internals_of
from jitnet.networks.masking import PaddedGraph
from jitnet.networks.network import Network
from jitnet.networks.timeline import Timeline
from jitnet.ops.calls import expanding
from jitnet.ops.nodes import Node, TimeUse
from jitnet.ops.primitives.arrangement import with_ones
from jitnet.ops.primitives.base import Primitive
from jitnet.ops.primitives.maps import equal


def takes_lengths(timeline: Timeline) -> bool:
    """Whether the network is one over sequences that can tell padding from data. The rows of an image are no steps."""
    has_steps = timeline.has_sequences or any(len(node.shape) == 2 for node in timeline.sequences)
    return has_steps and TimeUse.FIXED_LENGTH not in timeline.uses.values()


def add_network_with_lengths(g: OnnxGraph, net: Network, inputs: Sequence[str], names: Sequence[str]) -> list[str]:
    """Returns the outputs. `names` has, for each input, what its lengths are called if it is a sequence.

    The network is written with masks and without, on the same weights, so that a run without lengths pays for none.
    """
    timeline = internals_of(net).timeline
    values = dict(zip(timeline.inputs, inputs, strict=True))
    optional = {x: g.optional_input(name) for x, name in zip(values, names, strict=True) if x in timeline.sequences}
    any_given = functools.reduce(functools.partial(g, "Or"), (g("OptionalHasElement", x) for x in optional.values()))
    return g.either(
        any_given,
        lambda branch: _add_masked(branch, net, values, optional),
        lambda branch: add_network(branch, net, inputs),
    )


def _add_masked(g: OnnxGraph, net: Network, values: Mapping[Node, str], optional: Mapping[Node, str]) -> list[str]:
    with expanding():
        graph = _MaskedGraph(internals_of(net).timeline)
    lengths = {graph.lengths_of[x]: _given_or_full(g, name, values[x]) for x, name in optional.items()}
    unchecked = Writer(g, net, lengths)
    for condition, message in graph.conditions:
        is_right = g.as_booleans(unchecked.value_of(condition))
        lengths = {node: g.checked(value, is_right, message) for node, value in lengths.items()}
    return list(map(Writer(g, net, {**values, **lengths}).value_of, graph.outputs))


def _given_or_full(g: OnnxGraph, name: str, x: str) -> str:
    """The lengths of the sequences x, as floats."""
    batch, steps = g.size(x, 0), g.size(x, 1)
    (lengths,) = g.either(
        g("OptionalHasElement", name),
        lambda branch: [branch("OptionalGetElement", name)],
        lambda branch: [branch("Expand", steps, batch)],
    )
    is_inside = g("And", g("Greater", lengths, 0), g("LessOrEqual", lengths, steps))
    is_right = g("And", is_inside, g("Equal", g("Size", lengths), batch))
    message = f"{name} must have one entry for each sample, from 1 to the number of steps."
    return g.checked(g.as_floats(lengths), is_right, message)


class _MaskedGraph(PaddedGraph):
    """Lengths are nodes here, of (batch,), since ONNX's tensors cannot carry them.

    Attributes:
        lengths_of: For each node of the timeline that has time. Those of its inputs are inputs too.
        conditions: What `Timeline.output_lengths` requires of the lengths, each with the message for when it is false.
    """

    def __init__(self, timeline: Timeline) -> None:
        super().__init__(timeline)
        self.lengths_of = {x: Node(None, (), ()) for x in timeline.inputs if x in timeline.sequences}
        self.conditions: list[tuple[Node, str]] = []
        for node in timeline.nodes:
            if node in timeline.uses:
                self._follow_lengths(node)
            if isinstance(node.layer, Primitive):
                self.new[node] = self._masking_primitive(node)
            else:
                self.new[node] = node._with(self._layer_inputs(node)) if node.layer else node
        self.outputs = list(map(self._masked, timeline.outputs))

    def _follow_lengths(self, node: Node) -> None:
        timed = [place for place, source in enumerate(node.inputs) if source in self._times]
        for group in reversed(node.layer._in_step(timed)):
            first, *others = dict.fromkeys(self.lengths_of[node.inputs[place]] for place in group)
            message = f"The sequences that meet in {node._described()} must have the same lengths."
            self.conditions += [(equal(first, other), message) for other in others]
        if node not in self._times:
            return
        # Many convolutions keep the length. Their results then share its node, and need no check where they meet.
        keeps_length = all(self._timeline.steps_after(node, steps) == steps for steps in (1, 1 << 16))
        self.lengths_of[node] = first if keeps_length else self._timeline.steps_after(node, first)
        if self._timeline.steps_after(node, 1) < 1:
            self.conditions.append((self.lengths_of[node] > 0, f"A sequence is too short for {node._described()}."))

    def _layer_inputs(self, node: Node) -> list[Node]:
        """Padding may hold anything. It becomes zeros for a layer that reads other steps, or looks its values up."""
        use = self._timeline.uses.get(node)
        if use is None or (use is TimeUse.OWN_STEP and not node.layer._index_limit):
            return [self.new[source] for source in node.inputs]
        masked = list(map(self._masked, node.inputs))
        return [*masked, self.lengths_of[node.inputs[0]]] if isinstance(node.layer, Recurrent) else masked

    def _lengths(self, node: Node) -> Node:
        return with_ones(self.lengths_of[node], *range(1, len(node._dims)))
