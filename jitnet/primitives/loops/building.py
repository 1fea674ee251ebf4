"""From the primitives of a user's step function to a loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jitnet.core.errors import ArgumentError
from jitnet.formulas import arithmetic
from jitnet.ir.nodes import Node, in_order, placeholder
from jitnet.ir.primitive import KeepsType, Output, label, looks_across_batch
from jitnet.ir.rewriting import rebuilt
from jitnet.ir.sizes import OPEN, is_per_sample
from jitnet.primitives.arrangement import filled_like
from jitnet.primitives.loops.body import Body, Span, cut_out, descendants
from jitnet.primitives.loops.lifting import lift
from jitnet.primitives.loops.loop import Loop
from jitnet.primitives.maps import IfTraining, Map, chain
from jitnet.primitives.preparing import Dropout
from jitnet.primitives.sources import Uniform


@dataclass(frozen=True, eq=False)
class Variable(KeepsType):
    """A loop's state, or one step of its sequence, until the loop is built. Its operand is the first or the whole."""

    is_slice: bool = False
    differentiable = slice(0)

    def axes(self, *dims: Any) -> list[Any]:
        axes = super().axes(*dims)
        return [axes[0], *axes[2:]] if self.is_slice else axes


class EachStep(Variable):
    """Its operand, marked as used within a step, so that noise in its shape is drawn anew in each."""

    differentiable = slice(1)

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        return [dy]

    def decompose(self, inputs: Sequence[Node]) -> Node:
        """For a value that is also used after the loop."""
        return inputs[0]


def require_no_variables(nodes: Sequence[Node]) -> None:
    for node in nodes:
        if type(node.op) is Variable:
            raise ArgumentError(
                f"A value from inside {node.described()} is used outside it. Return it from the step, as a part of "
                "the state or of y."
            )


def build_loop(
    variables: Sequence[Node], updates: Sequence[Node], outputs: Sequence[Node], *, length: int | None,
    reverse: bool = False, condition: Node | None = None,
) -> Node:  # fmt: skip
    markers = {x: x.inputs[0] for x in variables if isinstance(x.op, EachStep)}
    slices = {x: x.inputs[0] for x in variables if x.op.is_slice}
    states = {x: x.inputs[0] for x in variables if x not in markers and x not in slices}
    follows_input = bool(slices)
    like = Span((), 2)(next(iter(slices.values()))) if slices else Span((length,))(next(iter(states.values())))
    roots = [*updates, *outputs, *([] if condition is None else [condition])]
    roots = _with_noise_as_slices(roots, variables, slices, like)
    roots = rebuilt(roots, Node.with_inputs, {x: x for x in (*states, *slices)} | markers)
    slices |= _products_of_slices(roots, states, slices, like)
    updates, outputs = roots[: len(updates)], roots[len(updates) : len(updates) + len(outputs)]
    body, operands = cut_out(
        states, updates, slices, outputs, {}, None if condition is None else roots[-1], is_closed=True
    )
    _require_supported(body)
    loop = Loop(body, reverse, follows_input=follows_input, has_gaps=condition is not None)
    return loop(*operands, like)


def _with_noise_as_slices(
    roots: Sequence[Node], variables: Sequence[Node], slices: dict[Node, Node], like: Node
) -> list[Node]:
    """The noise of all steps is drawn before the loop and added to `slices`, so the backward loop finds the same."""
    inside, drawn = descendants(in_order(roots, set(variables)), variables), dict[Any, Node]()

    def replaced(node: Node, inputs: Sequence[Node]) -> Node:
        if node not in inside or not isinstance(node.op, Uniform | Dropout):
            return node.with_inputs(inputs)
        if not is_per_sample(node.dims) or OPEN in node.dims:
            raise ArgumentError(f"the noise of {node.described()} needs the batch and fixed sizes within a step.")
        if node.op not in drawn:
            shape = Span(node.shape, 2)(like)
            drawn[node.op] = placeholder(node.shape)
            noise = node.op(filled_like(shape, 1.0) if isinstance(node.op, Dropout) else shape)
            slices[drawn[node.op]] = label(noise, [like], node.origin)
        return chain(inputs[0], drawn[node.op]) if isinstance(node.op, Dropout) else drawn[node.op]

    return rebuilt(roots, replaced, {x: x for x in variables})


def _products_of_slices(
    roots: Sequence[Node], states: Mapping[Node, Node], slices: Mapping[Node, Node], like: Node
) -> dict[Node, Node]:
    """Products of the slices and the weights, with their biases, each computed for all the steps at once."""
    nodes = in_order(roots, {*states, *slices})
    of_slices = set(slices)
    for node in (node for node in nodes if node.has_batch and node.inputs):
        if all(x in of_slices or not x.has_batch for x in node.inputs):
            of_slices.add(node)
    of_state = descendants(nodes, states)
    candidates = [node for node in nodes if (node in of_slices or not node.has_batch) and node not in of_state]
    lifted = lift(candidates, slices, like, axis=1)
    products = {node: new for node, new in lifted.items() if node not in slices and node.op.multiply_adds(node)}
    sums = (node for node in lifted if node.op == Map(arithmetic.add) and node.inputs[0] in products)
    return products | {node: lifted[node] for node in sums if not node.inputs[1].has_batch}


def _require_supported(body: Body) -> None:
    """A thread takes its samples through all the steps without meeting the other threads or Python."""
    for node in body.nodes():
        if looks_across_batch(node) and not isinstance(node.op, Output):
            raise ArgumentError(f"a step must treat each sample by itself, but {node.described()} does not.")
        if node.op.differs_in_training and not isinstance(node.op, IfTraining):
            raise ArgumentError(
                f"{node.described()} cannot be in a step. Apply it before or after the loop; to normalize within a "
                "step, use LayerNorm."
            )
