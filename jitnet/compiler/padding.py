"""The pass that makes a graph right for padded sequences. Each primitive asks for the masks that it needs.

Padding may hold any value, but its gradient is always zero.
"""

import functools
import math
import operator
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from jitnet import ops
from jitnet.compiler.timeline import LONG, TIME, Timeline
from jitnet.ir.nodes import DType, Node, in_order, placeholder
from jitnet.ir.operators import expanding
from jitnet.ir.primitive import Cast, read_inputs
from jitnet.ir.rewriting import rebuilt
from jitnet.primitives.arrangement import ZeroPadding, with_ones
from jitnet.primitives.loops.body import LoopResult, cut_out, result_of

Steps = int | tuple[int, ...] | None  # what the inputs are padded to: all alike, or each to its own length


class SizedGraph(NamedTuple):
    """A graph whose sizes are all known but for the batch."""

    inputs: list[Node]
    lengths: list[Node | None]  # a further input for each input that is a padded sequence
    outputs: list[Node]
    is_padded: list[bool]  # for each output


def padded_to(timeline: Timeline, steps: Steps) -> SizedGraph:
    """The graph for sequences that are padded to this many steps. With None, nothing is padded."""
    inputs, outputs = list(timeline.inputs), list(timeline.outputs)
    if steps is None:
        return SizedGraph(inputs, [None] * len(inputs), outputs, [False] * len(outputs))
    graph = PaddedGraph(timeline, steps)
    with expanding():
        finite = list(map(graph.finite_value, graph.timeline.outputs))
    is_padded = [y in timeline.sequences for y in outputs]
    return SizedGraph([graph.new[x] for x in inputs], list(map(graph.lengths_of.get, inputs)), finite, is_padded)


class PaddedGraph:
    """Rebuilds a timeline's graph with masks. It is the `Padding` that each primitive is given.

    Args:
        steps: The length of the new inputs, whose padding is zeros. With None, the inputs stay as they are, and their
            padding may hold anything.

    Attributes:
        new: The new node for each of the timeline's.
        lengths_of: The lengths of each of the timeline's nodes that has time. Those of its inputs are new inputs.
    """

    def __init__(self, timeline: Timeline, steps: Steps) -> None:
        sequences = [x for x in timeline.inputs if x in timeline.time_axes]
        each_steps = steps if isinstance(steps, tuple) else [steps] * len(timeline.inputs)
        inputs = {
            x: placeholder((own, *x.shape[1:]), x.dtype) if own and x in sequences else x
            for x, own in zip(timeline.inputs, each_steps, strict=True)
        }
        self._rebuild(timeline, inputs, {x: placeholder((), DType.INT64) for x in sequences}, has_zeros=bool(steps))

    def _rebuild(
        self, timeline: Timeline, inputs: dict[Node, Node], lengths: dict[Node, Node], *, has_zeros: bool
    ) -> None:
        self.timeline, self.new, self.lengths_of = timeline.for_padding, inputs, lengths
        self._times = self.timeline.time_axes
        self._is_finite = {new: has_zeros or x not in lengths for x, new in inputs.items()}
        # For each new loop, the node of its body that stands for each node of the old body
        self._step_values: dict[Node, dict[Node, Node]] = {}
        rebuilt(self.timeline.outputs, self._without_padding, self.new)

    def _without_padding(self, node: Node, inputs: Sequence[Node]) -> Node:
        self._operands = node.inputs
        timed = any(source in self._times for source in node.inputs)
        if node in self._times:
            lengths = self.lengths_of[self.timeline.in_step(node)[0][0]]
            keeps_length = all(self.timeline.steps_after(node, steps) == steps for steps in (1, LONG))
            self.lengths_of[node] = lengths if keeps_length else self.timeline.steps_after(node, lengths)
        if node in self.timeline.steps_of:
            return self._with_masks_in_step(node, inputs)
        if isinstance(node.op, LoopResult) and inputs[0] in self._step_values:
            return result_of(inputs[0], node.op.name.kind, self._step_values[inputs[0]][node.op.name.value])
        return node.op.without_padding(inputs, self) if timed else node.op(*inputs)

    def _with_masks_in_step(self, loop: Node, inputs: Sequence[Node]) -> Node:
        """A new loop, whose body has been through this pass too."""
        op, (timeline, variables, places) = loop.op, self.timeline.steps_of[loop]
        states = {Node(None, (), x.dims, x.dtype): x for x in inputs[: len(op.body.states)]}
        slices = {variables[place]: self.finite(place) for place in op.sequence_places}
        given = dict(zip(variables, [*states, *slices, *inputs[len(states) + len(slices) :]], strict=False))
        lengths = {variables[place]: self.lengths(place) for place in places}
        step = _PaddedStep(timeline, given, lengths)
        roots = [step.new[root] for root in step.timeline.outputs[: len(op.body.roots)]]
        outputs, condition = (
            roots[len(states) :][: len(op.body.outputs)],
            None if op.body.condition is None else roots[-1],
        )
        body, operands = cut_out(states, roots[: len(states)], slices, outputs, {}, condition, is_closed=True)
        own_lengths = [self.lengths_of[loop]] if loop in self._times else []
        new = replace(op, body=body, has_lengths=bool(own_lengths))(*operands, *own_lengths, inputs[-1])
        self._step_values[new] = dict(zip((*op.body.outputs, *op.body.states), (*outputs, *states), strict=True))
        return new

    def masked_value(self, node: Node, fill: float = 0.0) -> Node:
        """The new node for one of the timeline's, with `fill` in its padding."""
        x, axes = self.new[node], self._times.get(node, ())
        if not axes:
            return x
        if axes == TIME and fill == 0 and x.dtype is DType.FLOAT:
            masked = ZeroPadding()(x, self.lengths_of[node])
        else:
            is_data = functools.reduce(operator.mul, (ops.positions(x, axis) < self._spread(node) for axis in axes))
            masked = ops.where(is_data, x, _as_type(fill, x.dtype))
        self._is_finite[masked] = math.isfinite(fill)
        return masked

    def finite_value(self, node: Node) -> Node:
        for each in in_order([self.new[node]], self._is_finite, read_inputs):
            self._is_finite[each] = not each.op or (
                each.op.keeps_finite and all(map(self._is_finite.get, read_inputs(each)))
            )
        return self.new[node] if self._is_finite[self.new[node]] else self.masked_value(node)

    def _spread(self, node: Node) -> Node:
        return with_ones(Cast(DType.SMALL_INT)(self.lengths_of[node]), *range(1, len(node.dims)))

    # What the primitive that is being rebuilt may ask

    def time_axes(self, operand: int) -> Collection[int]:
        return self._times.get(self._operands[operand], ())

    def lengths(self, operand: int) -> Node:
        return self.lengths_of[self._operands[operand]]

    def broadcast_lengths(self, operand: int) -> Node:
        return self._spread(self._operands[operand])

    def masked(self, operand: int, fill: float = 0.0) -> Node:
        return self.masked_value(self._operands[operand], fill)

    def finite(self, operand: int) -> Node:
        return self.finite_value(self._operands[operand])


class _PaddedStep(PaddedGraph):
    """A loop's body, whose inputs and their lengths are nodes of the graph around it."""

    def __init__(self, timeline: Timeline, inputs: dict[Node, Node], lengths: dict[Node, Node]) -> None:
        self._rebuild(timeline, inputs, lengths, has_zeros=False)


def _as_type(fill: float, dtype: DType) -> float:
    """Zero or minus infinity, as a constant that leaves the type of what it masks as it is."""
    if dtype is DType.FLOAT:
        return fill
    if dtype is DType.BOOL:
        return False
    return 0 if fill == 0 else -(2**63) + 1 if dtype is DType.INT64 else -(2**16)
