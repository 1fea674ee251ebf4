"""Which of a network's values are sequences, and how long they are."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitnet.core.errors import ArgumentError, ShapeError
from jitnet.engine.plan_cache import steps_for
from jitnet.formulas import arithmetic
from jitnet.ir.nodes import Node, in_order
from jitnet.ir.primitive import TimeUse, by_rows, looks_across_batch, read_inputs
from jitnet.ir.rewriting import rebuilt
from jitnet.ir.sizes import BATCH, known_size
from jitnet.primitives.attention import Attention, Remembered
from jitnet.primitives.loops.body import LoopResult, StandIn, results_among
from jitnet.primitives.loops.building import require_no_variables
from jitnet.primitives.loops.loop import Loop
from jitnet.primitives.maps import IfTraining, Map
from jitnet.primitives.preparing import Dropout
from jitnet.primitives.sources import Uniform

TIME = frozenset({1})  # the axes of a plain sequence that are time
_REASONS = {
    TimeUse.PAST: "looks at past steps but carries no state",
    TimeUse.NEIGHBOURS: "looks at neighbouring steps",
    TimeUse.ALL_STEPS: "looks ahead in time",
    TimeUse.FIXED_LENGTH: "takes the whole sequence at one fixed length",
}
LONG = 1 << 16  # a length with which to probe how a primitive changes lengths


def state_shapes(nodes: Iterable[Node]) -> dict[Node, tuple[int, int]]:
    return {node: shape for node in nodes if node.op and (shape := node.op.state_shape)}


def _along_time(node: Node) -> Sequence[Node]:
    """The inputs from which a sequence may get its steps. A loop's first state and its constants are none."""
    if isinstance(node.op, Loop):
        return node.op.stepped_inputs(node.inputs)
    return node.inputs[:1] if isinstance(node.op, LoopResult) else node.inputs


class StepWithSequences(NamedTuple):
    """A copy of a loop's body on these variables. Its outputs begin with the body's roots."""

    timeline: "Timeline"
    variables: list[Node]
    places: list[int]  # of the variables that are sequences, which are the timeline's inputs


class Timeline:
    """The axes of an expanded graph that are time, and what each node does along them.

    Time is the first axis of the inputs that have None there.

    If there are none, it is that of the inputs that a recurrent layer or causal attention depends on, or else of all.
    """

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node], timed: Sequence[Node] = ()) -> None:
        self.nodes = in_order([*inputs, *outputs])
        require_no_variables(self.nodes)
        self.inputs = inputs
        self.outputs = outputs
        open_inputs = [x for x in inputs if x.shape[0] is None]
        causal = [node for node in self.nodes if isinstance(node.op, Attention) and node.op.is_causal]
        stepped = [x for node in state_shapes(self.nodes) for x in node.op.stepped_inputs(node.inputs)]
        behind_recurrence = in_order([*stepped, *causal], (), _along_time)
        self.is_open = bool(open_inputs)
        self.has_sequences = bool(timed or open_inputs or behind_recurrence)
        # Operations may move time to another axis, or have it on several.
        timed = timed or open_inputs or [x for x in inputs if x in behind_recurrence] or inputs
        self.time_axes = dict.fromkeys(timed, TIME)
        self.uses: dict[Node, TimeUse] = {}  # of the nodes that take sequences
        self._resizing: set[Node] = set()
        self.steps_of: dict[Node, StepWithSequences] = {}  # for the loops whose state or constants are sequences
        for node in self.nodes:
            if any(source in self.time_axes for source in node.inputs):
                self.uses[node], axes = self._follow(node)
                if axes and self.uses[node] is not TimeUse.FIXED_LENGTH and self.steps_after(node, LONG) is not None:
                    self.time_axes[node] = axes
        self._refine_uses()
        self.sequences = {node for node, axes in self.time_axes.items() if axes == TIME}
        self.uses |= {y: TimeUse.FIXED_LENGTH for y in outputs if self.time_axes.get(y, TIME) != TIME}
        self.recurrent = state_shapes(self.uses)
        self.state_size = sum(map(math.prod, self.recurrent.values()))
        self.differs_in_training = any(node.op.differs_in_training for node in self.nodes if node.op)
        # The first operation by which a sample's result depends on the others. Plans are then for one batch size.
        self.across_batch = next((node.described() for node in self.nodes if looks_across_batch(node)), None)
        self.widest_step = max(known_size(node.dims[2:]) for node in self.sequences)
        self.widest_sample = max(known_size(node.dims) for node in self.nodes if BATCH in node.dims)

    def _refine_uses(self) -> None:
        """For what the axes do not tell, since it depends on whose values are read."""
        read = in_order(self.outputs, (), read_inputs)
        summaries: set[Node] = set()  # the values without time that depend on a sequence, such as a last state
        for node in (node for node in read if not isinstance(node.op, Remembered)):  # which holds only past steps
            if node not in self.time_axes and any(x in self.time_axes or x in summaries for x in read_inputs(node)):
                summaries.add(node)
            elif node in self.uses and not summaries.isdisjoint(read_inputs(node)):
                self.uses[node] = max(self.uses[node], TimeUse.ALL_STEPS)
        for node in self.uses.keys() - read - self.time_axes.keys():  # as in zeros_like(x[:, 0])
            if self.uses[node] is TimeUse.ALL_STEPS:
                self.uses[node] = TimeUse.OWN_STEP

    @functools.cached_property
    def for_padding(self) -> "Timeline":
        """The same graph, with the decomposition of each primitive that cannot take padding."""
        if all(node.op.takes_padding for node in self.uses if node.op):
            return self

        def decomposed(node: Node, inputs: Sequence[Node]) -> Node:
            return node.with_inputs(inputs) if node.op.takes_padding else node.op.decompose(inputs)

        timed = [x for x in self.inputs if x in self.time_axes]
        return Timeline(self.inputs, rebuilt(self.outputs, decomposed), timed)

    def _follow(self, node: Node) -> tuple[TimeUse, frozenset[int]]:
        """Which steps a node looks at, and which of its axes are time."""
        dims = [source.dims for source in node.inputs]
        timed = {(operand, axis) for operand, x in enumerate(node.inputs) for axis in self.time_axes.get(x, ())}
        following = {place: axis for place, axis in enumerate(node.op.axes(*dims)) if timed.intersection(axis.sources)}
        meeting = {source for axis in following.values() for source in axis.sources} - timed
        mixed = timed & node.op.mixed(*dims)
        use = node.op.over_time(mixed) if mixed else TimeUse.OWN_STEP
        if isinstance(node.op, Loop) and use is TimeUse.FIXED_LENGTH:
            use = self._follow_step(node)
        if mixed and node.op.output_steps(LONG) != LONG:
            self._resizing.add(node)
        is_lost = following and (by_rows(node) is None or (node in self._resizing and timed != {(0, 1)}))
        is_fixed = is_lost or any(dims[operand][axis] > 1 for operand, axis in meeting)
        return TimeUse.FIXED_LENGTH if is_fixed else use, frozenset(following)

    def _follow_step(self, loop: Node) -> TimeUse:
        """For a loop whose step works on whole sequences, as a decoder does that attends to its input."""
        op, body = loop.op, loop.op.body
        timed = {place: self.time_axes[x] for place, x in enumerate(loop.inputs) if x in self.time_axes}
        if not body.is_closed or set(timed.values()) != {TIME}:
            return TimeUse.FIXED_LENGTH
        variables = body.new_variables()
        places = [place for place in timed if place < len(variables) and place not in op.sequence_places]
        roots = body.applied(body.roots, variables, StandIn(loop))
        # The sum of a state and its update makes them meet, so that they must be equally long.
        sums = [Map(arithmetic.add)(variables[place], roots[place]) for place in places if place < len(body.states)]
        step = Timeline([variables[place] for place in places], [*roots, *sums], [variables[place] for place in places])
        self.steps_of[loop] = StepWithSequences(step, variables, places)
        named = {each.op.name.value for each in results_among(self.nodes, loop)}
        has_time = {root for root, copy in zip(body.roots, roots, strict=True) if copy in step.time_axes}
        is_plain = named <= {*body.states, *(y for y in body.outputs if y not in has_time)}
        if not is_plain or not step._resizing.isdisjoint(step.time_axes):
            return TimeUse.FIXED_LENGTH
        return max(TimeUse.ALL_STEPS, *step.uses.values())

    def steps_after(self, node: Node, steps: Any) -> Any:
        """A node's length, or an array of them, for that of its inputs. None if it is no sequence."""
        return node.op.output_steps(steps) if node in self._resizing else steps

    def in_step(self, node: Node) -> list[list[Node]]:
        """Groups of its inputs whose sequences must be equally long. Its own length follows from the first group's."""
        timed = {place: self.time_axes[x] for place, x in enumerate(node.inputs) if x in self.time_axes}
        groups = node.op.in_step(timed) if timed else []
        if node in self.steps_of:
            step, _, places = self.steps_of[node]
            within = [[places[index] for index in group] for group in step._companions]
            groups = list(filter(None, [[place for place in timed if place not in places], *within]))
        return [[node.inputs[place] for place in group] for group in groups]

    @functools.cached_property
    def _companions(self) -> list[list[int]]:
        """For each input, the positions of the inputs that must be padded to the same length as it."""
        companions = {x: {place} for place, x in enumerate(self.inputs)}
        leader = {x: x for x in self.inputs}  # for each sequence, an input that its length follows from
        for node in self.nodes:
            for group in reversed(self.in_step(node) if node.op else ()):
                leader[node], joined = leader[group[0]], set().union(*(companions[leader[x]] for x in group))
                companions |= {self.inputs[place]: joined for place in joined}
        return [sorted(companions[x]) for x in self.inputs]

    def padded_lengths(self, longest: Sequence[Any]) -> list[Any]:
        """What each input is padded to, given its longest sequence, an array of those, or 0 if it has no time.

        Inputs that never meet step by step, such as a graph's nodes and its edges, each get their own.
        """
        groups = self._companions if self.is_open else [range(len(longest))] * len(longest)
        return [steps_for(np.max([longest[place] for place in group], 0)) for group in groups]

    def require(self, most: TimeUse, what: str, hint: str) -> None:
        """Refuse `what` if a layer depends on more steps than `most`. At PAST, those must all be in its state."""
        for node, use in self.uses.items():
            if use > most or (use is most is TimeUse.PAST and node not in self.recurrent):
                raise ArgumentError(f"{what} cannot go with {node.described()}, which {_REASONS[use]}. {hint}")

    def require_noise_for_each_step(self, what: str, *, training: bool) -> None:
        """Refuse noise that a sequence's steps share, since each replay would draw it again.

        Dropout may have a new mask in each window, except where a loop has been given one for all its steps.
        """

        def sources(node: Node) -> Sequence[Node]:
            return node.inputs[1:] if isinstance(node.op, IfTraining) and not training else read_inputs(node)

        for node in (node for node in in_order(self.outputs, (), sources) if node in self.time_axes and node.op):
            is_loop = isinstance(node.op, Loop)
            shared = [x for x in sources(node)[len(node.op.body.states) if is_loop else 0 :] if x not in self.time_axes]
            for noise in in_order(shared, self.time_axes, sources):
                if isinstance(noise.op, Uniform) or (is_loop and isinstance(noise.op, Dropout)):
                    raise ArgumentError(
                        f"{what} cannot go with {noise.described()}, whose one draw serves all the steps. Draw it for "
                        "each step, or pass it in as an input."
                    )

    def require_separate_samples(self, what: str) -> None:
        if self.across_batch:
            raise ArgumentError(f"{what} cannot go with {self.across_batch}, which looks across the batch.")

    def step_shape(self, node: Node) -> tuple[int, ...]:
        """The shape of one step, or of the whole value if it is not a sequence."""
        return node.shape[1:] if node in self.sequences else node.shape

    def output_lengths(self, input_lengths: Sequence[Any], *, with_padding: bool = False) -> list[Any]:
        """From an array of lengths for each input that is a sequence, those of the outputs. None for the others.

        Sequences that meet must be equally long, unless that is `with_padding`.
        """
        lengths = dict(zip(self.inputs, input_lengths, strict=True))
        for node in self.uses:
            where = node.described()
            for group in reversed(self.in_step(node)):
                first, *others = map(lengths.__getitem__, group)
                for other in others:
                    if with_padding:
                        first = np.maximum(first, other)
                    elif other is not first and (first != other).any():
                        index = np.argmax(first != other)
                        raise ShapeError(f"Sample {index} brings {first[index]} and {other[index]} steps to {where}.")
            lengths[node] = self.steps_after(node, first)
            if self.uses[node] is TimeUse.NEIGHBOURS and lengths[node].min() < 1:
                index = np.argmin(lengths[node])
                raise ShapeError(f"Sequence {index} is too short: it brings {first[index]} steps to {where}.")
        return [lengths[node] if node in self.sequences else None for node in self.outputs]
