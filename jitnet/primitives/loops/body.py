"""A loop's body: the graph of one step, cut out of the graph around it."""

import enum
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jitnet.ir.gradients import differentiable_inputs
from jitnet.ir.nodes import Node, in_order
from jitnet.ir.primitive import Axis, Output, Primitive, Source, TimeUse, batch_axis, kept, read_inputs
from jitnet.ir.rewriting import rebuilt
from jitnet.ir.sizes import Dims, Size
from jitnet.primitives.sources import Constant


@dataclass(frozen=True, eq=False)
class Body:
    """Its variables are ordinary nodes, at which every walk through it stops.

    Attributes:
        states: The variables that hold the state before a step. `updates` has the state after it.
        slices: The variables that hold one step of a sequence.
        constants: The variables that are the same in every step, such as weights.
        outputs: Further values that results may name.
        condition: If the loop has one, a sample stops as soon as this is false.
        is_closed: Whether the values that it asks only for their shapes are among its nodes and variables too.
    """

    states: tuple[Node, ...]
    updates: tuple[Node, ...]
    slices: tuple[Node, ...]
    constants: tuple[Node, ...]
    outputs: tuple[Node, ...]
    condition: Node | None = None
    is_closed: bool = False

    @property
    def variables(self) -> tuple[Node, ...]:
        """In the order of the loop's operands."""
        return (*self.states, *self.slices, *self.constants)

    @property
    def roots(self) -> list[Node]:
        return [*self.updates, *self.outputs, *([] if self.condition is None else [self.condition])]

    def nodes(self) -> list[Node]:
        """In order, without the variables."""
        return in_order(self.roots, set(self.variables), value_inputs)

    def new_variables(self) -> list[Node]:
        """A new input in the shape of each variable, on which `applied` can make a copy of the body."""
        return [Node(None, (), x.dims, x.dtype) for x in self.variables]

    def applied(self, roots: Sequence[Node], operands: Iterable[Node], like: "StandIn") -> list[Node]:
        """Copies of some of its nodes, with other nodes in the place of its variables."""
        new = dict(zip(self.variables, operands, strict=True))
        nodes = [] if self.is_closed else in_order(roots, new, value_inputs)
        new |= {x: like(x) for x in {x for node in nodes for x in node.inputs}.difference(nodes, new)}
        return rebuilt(roots, Node.with_inputs, new)


class StandIn:
    """Gives a node with the sizes of another, for operations that only ask for an operand's shape."""

    def __init__(self, batched: Node) -> None:
        self._batched = batched

    def __call__(self, node: Node) -> Node:
        return Span(node.dims[node.has_batch :], int(node.has_batch))(self._batched)


@dataclass(frozen=True)
class Span(Primitive):
    """Only a shape: the first `shared` axes of its operand, followed by these sizes."""

    sizes: Dims
    shared: int = 1
    reads, differentiable = 0, slice(0)

    def axes(self, *dims: Dims) -> list[Axis]:
        return [*kept(dims[0])[: self.shared], *map(Axis, self.sizes)]


def value_inputs(node: Node) -> Sequence[Node]:
    """The inputs whose values the node or its derivative may read."""
    return (*read_inputs(node), *differentiable_inputs(node))


def descendants(nodes: Iterable[Node], sources: Collection[Node]) -> set[Node]:
    """The sources, and those of the nodes, which are in order, that depend on their values or their shapes."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def cut_out(
    states: Mapping[Node, Node],
    updates: Sequence[Node],
    slices: Mapping[Node, Node],
    outputs: Sequence[Node],
    outside: Mapping[Node, Node],
    condition: Node | None = None,
    *,
    is_closed: bool = False,
) -> tuple[Body, list[Node]]:
    """The body and the loop's operands. Whatever is the same in every step is computed before the loop.

    Args:
        states: Each variable with its first value.
        slices: Each variable with its sequence. Those that nothing reads are left out.
        outside: Nodes to replace in what is computed before the loop.
    """
    roots, variables = [*updates, *outputs, *([] if condition is None else [condition])], {*states, *slices}
    varying = descendants(in_order(roots, variables.union(outside)), variables)
    inner = varying - variables
    read = in_order(
        roots, (), lambda node: () if node not in inner else node.inputs if is_closed else value_inputs(node)
    )
    constants = [node for node in read if node not in varying and not isinstance(node.op, Constant)]
    used = [node for node in read if node in slices]
    body = Body(tuple(states), tuple(updates), tuple(used), tuple(constants), tuple(outputs), condition, is_closed)
    return body, [*states.values(), *(slices[x] for x in used), *rebuilt(constants, Node.with_inputs, dict(outside))]


class Kind(enum.Enum):
    LAST = enum.auto()  # a state after each sample's last step
    STEPS = enum.auto()  # a value in every step, stacked along axis 1
    TOTAL = enum.auto()  # a sum over the batch, summed over the steps too
    COUNT = enum.auto()  # how many steps each sample took before the condition stopped it


class ResultName(NamedTuple):
    kind: Kind
    value: Node


@dataclass(frozen=True)
class LoopResult(Output):
    """Any value of a body can be a result, and a loop computes only those that are read.

    So the backward pass asks the forward loop itself for the values that it needs. A last state has the first
    as a further operand, for its shape.
    """

    name: ResultName

    def axes(self, *dims: Dims) -> list[Axis]:
        (kind, value), (batch, steps) = self.name, kept(dims[0])
        if kind is Kind.LAST:
            return [batch_axis(*dims), *kept(dims[1], 1)[1:]]
        sizes: Sequence[Size] = () if kind is Kind.COUNT else value.dims[value.has_batch :]
        return [*{Kind.STEPS: [batch, steps], Kind.TOTAL: []}.get(kind, [batch]), *map(Axis, sizes)]

    def mixed(self, *dims: Dims) -> set[Source]:
        return {(0, 0), (0, 1)} if self.name.kind is Kind.TOTAL else set()

    def over_time(self, mixed: Collection[Source]) -> TimeUse:
        return TimeUse.ALL_STEPS

    def in_step(self, operands: Mapping[int, Collection[int]]) -> list[list[int]]:
        return [[each] for each in sorted(operands, reverse=True)]


def result_of(loop: Node, kind: Kind, value: Node) -> Node:
    first = [loop.inputs[loop.op.body.states.index(value)]] if kind is Kind.LAST else []
    return LoopResult(ResultName(kind, value), value.dtype)(loop, *first)


def results_among(nodes: Iterable[Node], loop: Node) -> list[Node]:
    """Those of the nodes that are results of this loop."""
    return [node for node in nodes if isinstance(node.op, LoopResult) and node.inputs[0] is loop]


def is_total(node: Node) -> bool:
    """Whether it is a sum over the batch, to which every step of a loop can add."""
    if isinstance(node.op, LoopResult):
        return node.op.name.kind is Kind.TOTAL
    return node.op is not None and node.op.sums_batch(*(x.dims for x in node.inputs))
