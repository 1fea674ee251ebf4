"""A loop's step for a batch in which some samples have finished. They are still computed, but change nothing."""

from collections.abc import Sequence
from dataclasses import replace

from jitnet.ir.nodes import DType, Node
from jitnet.ir.primitive import read_inputs, stored_as
from jitnet.ir.rewriting import rebuilt
from jitnet.primitives.arrangement import with_ones
from jitnet.primitives.indices import CheckedIndices
from jitnet.primitives.loops.body import LoopResult, StandIn, is_total
from jitnet.primitives.loops.loop import Loop
from jitnet.primitives.maps import where


def only_if(condition: Node, x: Node, otherwise: Node | int = 0) -> Node:
    """x for the samples whose condition, of shape (batch,), is true."""
    return where(with_ones(condition, *range(1, len(x.dims))), x, otherwise)


def masked_step(op: Loop, values: Sequence[Node], variables: Sequence[Node], active: Node) -> list[Node]:
    """Copies of the body's updates, followed by these of its values, on other variables."""
    body, given = op.body, list(variables)
    if op.has_gaps:  # so that a finished sample never computes with undefined values
        given = [only_if(active, x) if place in op.sequence_places else x for place, x in enumerate(given)]
    roots = body.applied([*body.updates, *values], given, StandIn(active))
    if not op.has_lengths and body.condition is None:
        return roots

    def masked(node: Node, inputs: Sequence[Node]) -> Node:
        """A finished sample adds nothing to a sum, raises no error for an index, and skips inner loops."""
        if isinstance(node.op, CheckedIndices) or (is_total(node) and not isinstance(node.op, LoopResult)):
            count = len(read_inputs(node))
            return node.op(*(only_if(active, x) if x.has_batch else x for x in inputs[:count]), *inputs[count:])
        if isinstance(node.op, Loop):
            lengths = stored_as(where(active, inputs[-2] if node.op.has_lengths else node.dims[1], 0), DType.INT64)
            return replace(node.op, has_lengths=True)(*inputs[: len(node.op.body.variables)], lengths, inputs[-1])
        return node.with_inputs(inputs)

    roots = rebuilt(roots, masked)
    updates = [only_if(active, new, old) for new, old in zip(roots[: len(body.states)], variables, strict=False)]
    return [*updates, *roots[len(updates) :]]
