"""A network over padded sequences, whose lengths are optional inputs."""

import functools
from collections.abc import Iterator, Mapping, Sequence

from jitnet.compiler.padding import PaddedGraph
from jitnet.compiler.timeline import Timeline
from jitnet.interop.onnx.graph import OnnxGraph
from jitnet.interop.onnx.writer import add_graph, add_network
from jitnet.ir.nodes import Node
from jitnet.ir.operators import expanding
from jitnet.ir.primitive import TimeUse
from jitnet.ir.rewriting import Rewriter
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network
from jitnet.primitives.arrangement import ZeroPadding
from jitnet.primitives.maps import equal
from jitnet.primitives.recurrence import LinearRecurrence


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
    graph = PaddedGraph(internals_of(net).timeline, None)
    with expanding():
        outputs, conditions = list(map(graph.masked_value, graph.timeline.outputs)), list(_conditions(graph))
    lengths = {graph.lengths_of[x]: _given_or_full(g, name, values[x]) for x, name in optional.items()}
    truths = add_graph(g, [condition for condition, _ in conditions], lengths)
    for truth, (_, message) in zip(truths, conditions, strict=True):
        lengths = {node: g.checked(value, g.as_booleans(truth), message, zero=0) for node, value in lengths.items()}
    return add_graph(g, list(map(Rewriter([_with_zeros_for_recurrence]), outputs)), {**values, **lengths})


def _with_zeros_for_recurrence(node: Node, graph: Rewriter) -> Node | None:
    """ONNX's Scan has no lengths, so in reverse it starts in the padding."""
    if (
        isinstance(node.op, LinearRecurrence)
        and node.op.reverse
        and node.inputs[5:]
        and node.inputs[0].op != ZeroPadding()
    ):
        return node.with_inputs([ZeroPadding()(node.inputs[0], node.inputs[5]), *node.inputs[1:]])
    return None


def _conditions(graph: PaddedGraph) -> Iterator[tuple[Node, str]]:
    """What `Timeline.output_lengths` requires of the lengths, each with the message for when it is false."""
    timeline, lengths_of = graph.timeline, graph.lengths_of
    for node in timeline.uses:
        if node.op is None:
            continue
        for group in timeline.in_step(node):
            first, *others = dict.fromkeys(map(lengths_of.__getitem__, group))
            message = f"The sequences that meet in {node.described()} must have the same lengths."
            yield from ((equal(first, other), message) for other in others)
        if node in lengths_of and timeline.steps_after(node, 1) < 1:
            yield lengths_of[node] > 0, f"A sequence is too short for {node.described()}."


def _given_or_full(g: OnnxGraph, name: str, x: str) -> str:
    """The lengths of the sequences x."""
    batch, steps = g.size(x, 0), g.size(x, 1)
    (lengths,) = g.either(
        g("OptionalHasElement", name),
        lambda branch: [branch("OptionalGetElement", name)],
        lambda branch: [branch("Expand", steps, batch)],
    )
    is_inside = g("And", g("Greater", lengths, 0), g("LessOrEqual", lengths, steps))
    is_right = g("And", is_inside, g("Equal", g("Size", lengths), batch))
    message = f"{name} must have one entry for each sample, from 1 to the number of steps."
    return g.checked(lengths, is_right, message, zero=0)
