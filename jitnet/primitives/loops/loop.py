"""The loop, and its derivative, which is a loop in the other direction."""

from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jitnet.engine.device import Device
from jitnet.ir.gradients import backpropagate, total
from jitnet.ir.nodes import DType, Node, in_order, placeholder
from jitnet.ir.primitive import Axis, Gradients, Output, Padding, Primitive, Source, TimeUse, read_inputs
from jitnet.ir.rewriting import rebuilt
from jitnet.ir.sizes import Dims, known_size
from jitnet.primitives.arrangement import Broadcast, Concatenate, Piece, Reshape, Slice, filled_like
from jitnet.primitives.loops.body import (
    Body,
    Kind,
    LoopResult,
    ResultName,
    StandIn,
    cut_out,
    is_total,
    result_of,
)
from jitnet.primitives.maps import Activate, Map, StopGradient
from jitnet.primitives.products import Outer

_FEW_ROWS = 4
FLOATS_PER_INTEGER = 3  # that hold an int64 exactly, in the state that passes from one replay to the next


def is_cheap(node: Node) -> bool:
    """Whether computing it again in the backward loop is quicker than storing it for every step and fetching it."""
    return isinstance(node.op, Map | Activate | StopGradient | Slice | Piece | Concatenate | Reshape | Broadcast)


@dataclass(frozen=True, eq=False)
class Loop(Primitive):
    """Its operands are a value for each of the body's variables, perhaps the lengths, and a shape (batch, steps, ...).

    Its own value is only that shape; `LoopResult` nodes give the results. A sample takes no steps beyond its length.

    Attributes:
        follows_input: Whether its steps are those of the user's sequences, so that a stream can carry its state.
        has_gaps: Whether its stacked results are undefined beyond each sample's length, and not zero. Only other loops
            with the same lengths may then read them, and the time taken does not depend on the most steps allowed.
    """

    body: Body
    reverse: bool = False
    has_lengths: bool = False
    follows_input: bool = False
    has_gaps: bool = False
    exact, keeps_finite = slice(None), False
    jacobian = "dense"  # for RTRL, as in `Recurrence`
    fewest_samples = 16  # which share each step's visit to the weights

    @property
    def reads(self) -> int:  # type: ignore[override]
        return len(self.body.variables) + self.has_lengths

    @property
    def differentiable(self) -> slice:  # type: ignore[override]
        return slice(len(self.body.variables))

    @property
    def sequence_places(self) -> range:
        """The positions of the operands that it steps through."""
        return range(len(self.body.states), len(self.body.states) + len(self.body.slices))

    @property
    def carried_size(self) -> int:
        """Of the state as floats. The last one says whether the sequence has begun, and so whether to use the rest."""
        sizes = (known_size(x.dims) * (FLOATS_PER_INTEGER if x.dtype is DType.INT64 else 1) for x in self.body.states)
        return sum(sizes) + 1

    @property
    def state_shape(self) -> tuple[int, int] | None:
        return (1, self.carried_size) if self.follows_input else None

    def stepped_inputs(self, inputs: Sequence[Node]) -> Sequence[Node]:
        return [*(inputs[place] for place in self.sequence_places), inputs[-1]]

    def axes(self, *dims: Dims) -> list[Axis]:
        batched = [place for place, x in enumerate(self.body.variables) if x.has_batch]
        batch = tuple((place, 0) for place in (*batched, *range(len(self.body.variables), len(dims))))
        steps = tuple((place, 1) for place in (*self.sequence_places, len(dims) - 1))
        return [Axis(dims[-1][0], batch), Axis(dims[-1][1], steps, mixes=True)]

    def can_lower(self, device: Device) -> bool:
        return True  # by `compiler.loops`, since the body goes through the compiler's passes

    def multiply_adds(self, node: Node) -> int:
        values = [each for each in self.body.nodes() if each.op and each.has_batch]
        return known_size(node.dims) * sum(each.op.multiply_adds(each) or known_size(each.dims) for each in values)

    def over_time(self, mixed: Collection[Source]) -> TimeUse:
        if any(axis != 1 or (place < self.reads and place not in self.sequence_places) for place, axis in mixed):
            return TimeUse.FIXED_LENGTH
        return TimeUse.ALL_STEPS if self.reverse else TimeUse.PAST

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        operands = [padding.finite(place) if place in self.sequence_places else x for place, x in enumerate(inputs)]
        return replace(self, has_lengths=True)(*operands[:-1], padding.lengths(len(inputs) - 1), inputs[-1])

    def derivative_of_results(self, node: Node, seeds: Mapping[Any, Node], wanted: Container[Node]) -> Gradients:
        return _BackwardLoop(node, seeds, wanted).gradients


def step_count(loop: Node) -> Node:
    return LoopResult(ResultName(Kind.COUNT, loop.op.body.condition), DType.INT64)(loop)


class _BackwardLoop:
    """Its state is the gradient of the forward loop's state, and the running gradient of each sample's constants.

    Args:
        seeds: The gradients of the forward loop's results.
        wanted: The operands that need a gradient.
    """

    def __init__(self, forward: Node, seeds: Mapping[ResultName, Node], wanted: Container[Node]) -> None:
        self._forward, body = forward, forward.op.body
        self._own = {*body.nodes(), *body.variables}
        operands = dict(zip(body.variables, forward.inputs, strict=False))
        self._slices = {x: operands[x] for x in body.slices}
        self._outside = {x: operands[x] for x in body.constants}
        carried = {x: placeholder(x.shape) for x in body.states if x.dtype is DType.FLOAT}
        terms = self._step_backward(carried, seeds)
        targets = [x for x in body.variables if operands[x] in wanted and (x in carried or terms[x])]

        firsts = {dx: seeds.get(ResultName(Kind.LAST, x), filled_like(operands[x], 0.0)) for x, dx in carried.items()}
        updates = [total(terms[x]) if terms[x] else filled_like(dx, 0.0) for x, dx in carried.items()]
        for x in targets:
            if x in self._outside and x.has_batch:
                carried[x] = placeholder(x.shape)
                firsts[carried[x]] = filled_like(operands[x], 0.0)
                updates.append(total([carried[x], *terms[x]]))
        stacked = {x: total(terms[x]) for x in targets if x in body.slices}
        shared = {x: terms[x] for x in targets if not x.has_batch}
        tails = in_order([term for own in shared.values() for term in own], self._outside, _until_totals)
        totals = list(filter(is_total, tails))
        products = [] if forward.op.has_gaps else list(filter(_is_thin_product, totals))
        factors = [x for node in products for x in node.inputs if x not in self._slices]

        outputs = [*stacked.values(), *(x for x in factors if x not in self._own)]
        outputs += [node for node in totals if node not in products]
        self._keep([*updates, *outputs], [x for x in factors if x in self._own])
        self._backward = self._loop(*cut_out(firsts, updates, self._slices, outputs, self._outside))

        new = self._outside | {node: result_of(self._backward, Kind.TOTAL, node) for node in totals}
        new |= {node: node.op(*map(self._every_step, node.inputs)) for node in products}
        new |= {node: StandIn(forward)(node) for node in tails if node.has_batch}
        found = {x: total(rebuilt(own, Node.with_inputs, new)) for x, own in shared.items()}
        found |= {x: self._every_step(dx) for x, dx in stacked.items()}
        found |= {x: result_of(self._backward, Kind.LAST, dx) for x, dx in carried.items()}
        self.gradients = [found[x] if x in targets else None for x in body.variables]

    def _step_backward(self, carried: Mapping[Node, Node], seeds: Mapping[ResultName, Node]) -> dict[Node, list[Node]]:
        """The terms of the gradients within one step."""
        body = self._forward.op.body
        given = [(update, carried[x]) for x, update in zip(body.states, body.updates, strict=True) if x in carried]
        for (kind, value), dy in seeds.items():
            if kind is not Kind.LAST:
                given.append((value, Node(None, (), value.dims)))
                (self._slices if kind is Kind.STEPS else self._outside)[given[-1][1]] = dy
        terms: dict[Node, list[Node]] = defaultdict(list)
        for node, term in backpropagate(given, set(body.variables)):
            terms[node].append(term)
        return terms

    def _keep(self, roots: Sequence[Node], stored: Sequence[Node]) -> None:
        """Choose the forward values that are stored for every step. The backward loop computes the others again."""
        known = {*self._slices, *self._outside, *stored}
        repeated: set[Node] = set()  # a further output cannot be had without its producer

        def sources(node: Node) -> Sequence[Node]:
            is_stored = node in self._own and (isinstance(node.op, LoopResult) or not isinstance(node.op, Output))
            if node in known or (is_stored and node.has_batch):
                return ()
            if isinstance(node.op, Output):
                repeated.add(node.inputs[0])
                return read_inputs(node.inputs[0])
            return read_inputs(node)

        needed = {node for node in in_order(roots, (), sources) if node in self._own and not sources(node)}
        body, kept = self._forward.op.body, [*self._forward.op.body.states, *stored]
        known |= needed.intersection(body.states)
        for node in body.nodes():
            if not node.has_batch or (is_cheap(node) and known.issuperset(read_inputs(node))):
                known.add(node)
            elif node in needed and node not in repeated:
                known.add(node)
                kept.append(node)
        self._slices |= {x: result_of(self._forward, Kind.STEPS, x) for x in kept if x not in repeated}

    def _loop(self, body: Body, operands: Sequence[Node]) -> Node:
        forward, op = self._forward, self._forward.op
        lengths = forward.inputs[len(op.body.variables) : -1] if op.body.condition is None else [step_count(forward)]
        backward = Loop(body, not op.reverse, has_lengths=bool(lengths), has_gaps=op.has_gaps)
        return backward(*operands, *lengths, forward)

    def _every_step(self, node: Node) -> Node:
        if node in self._slices:
            return self._slices[node]
        return result_of(self._forward if node in self._own else self._backward, Kind.STEPS, node)


def _is_thin_product(node: Node) -> bool:
    """Whether a weight's gradient has so few rows in a step that it pays to store them all for one product."""
    return isinstance(node.op, Outer) and known_size(node.inputs[0].dims[:-1]) <= _FEW_ROWS


def _until_totals(node: Node) -> Sequence[Node]:
    """The walk through the part of a weight's gradient that follows its sums over the batch. That part is linear."""
    return () if node.has_batch or is_total(node) else node.inputs
