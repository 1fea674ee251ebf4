"""A loop as ONNX's Loop, whose body takes one step of every sample."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jitnet.interop.onnx.graph import OnnxGraph
from jitnet.ir.nodes import DType, Node, placeholder
from jitnet.primitives.loops.body import Kind, ResultName, StandIn
from jitnet.primitives.loops.masking import masked_step, only_if
from jitnet.primitives.sources import Read

GraphWriter = Callable[[OnnxGraph, Sequence[Node], Mapping[Node, str]], list[str]]


def write_loop(
    g: OnnxGraph, node: Node, inputs: Sequence[str], names: Sequence[ResultName], add_graph: GraphWriter
) -> list[str]:
    """The value of each of the named results."""
    op, body, step = node.op, node.op.body, OnnxGraph(g)
    steps, batch = g("Squeeze", g.size(inputs[-1], 1)), g.size(inputs[-1], 0)
    stacked, totals = ([name for name in names if name.kind is kind] for kind in (Kind.STEPS, Kind.TOTAL))
    turn, goes_on = step.loop_input("INT64", ()), step.loop_input("BOOL", ())
    count = step.loop_input("INT64")
    states = [step.loop_input("INT64" if x.dtype is DType.INT64 else "FLOAT") for x in body.states]
    sums = [step.loop_input("FLOAT") for _ in totals]
    position = step("Sub", step("Sub", steps, 1), turn) if op.reverse else turn
    slices = [step("Gather", inputs[place], position, axis=1) for place in op.sequence_places]
    # A weight stays a `Read`, since some layers rearrange theirs as they are written.
    variables = [
        given if isinstance(given.op, Read) else Node(None, (), x.dims, x.dtype)
        for x, given in zip(body.variables, node.inputs, strict=False)
    ]
    values = dict(zip(variables, [*states, *slices, *inputs[len(states) + len(slices) :]], strict=False))
    values = {x: name for x, name in values.items() if not x.op}

    active, is_active = (
        placeholder((), DType.BOOL),
        step("Less", position, inputs[-2] if op.has_lengths else g("Expand", steps, batch)),
    )
    values[active] = step.truth(is_active)
    if body.condition is not None:
        (condition,) = add_graph(step, body.applied([body.condition], variables, StandIn(active)), values)
        is_true = step.cast(step("Reshape", condition, [-1]), "BOOL")
        is_active = step("And", step("And", is_active, is_true), step("Equal", count, turn))
        values[active] = step.truth(is_active)
        if not stacked:  # whose length is the most steps
            goes_on = step.cast(step("ReduceMax", values[active], keepdims=0), "BOOL")
    roots = masked_step(op, [name.value for name in (*totals, *stacked)], variables, active)
    first_stacked = len(states) + len(totals)
    roots[first_stacked:] = (only_if(active, y) if op.has_lengths else y for y in roots[first_stacked:])
    results = add_graph(step, roots, values)
    results[len(states) : first_stacked] = map(step, ["Add"] * len(sums), sums, results[len(states) :])
    counted = step("Add", count, step.cast(is_active, "INT64"))
    firsts = [g("Expand", 0, batch), *inputs[: len(states)], *(np.zeros(name.value.dims) for name in totals)]
    counts, *ends = g.several(
        1 + len(results),
        "Loop",
        steps,
        g.cast(g.constant(1), "BOOL"),
        *firsts,
        body=step.giving([goes_on, counted, *results]),
    )
    found = {ResultName(Kind.LAST, x): end for x, end in zip(body.states, ends, strict=False)}
    found |= dict(zip(totals, ends[len(states) :], strict=False))
    for name, stack in zip(stacked, ends[first_stacked:], strict=True):
        in_order = g("Slice", stack, [-1], [-(2**62)], [0], [-1]) if op.reverse else stack
        found[name] = g("Transpose", in_order, perm=[1, 0, *range(2, len(name.value.dims) + 1)])
    return [counts if name.kind is Kind.COUNT else found[name] for name in names]
