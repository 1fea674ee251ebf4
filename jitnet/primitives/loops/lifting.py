"""Doing an operation for many steps or many samples at once, as JAX's `vmap` does."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from jitnet.ir.nodes import Node
from jitnet.ir.primitive import Alias, Cast, label
from jitnet.primitives import arrangement, maps, reductions
from jitnet.primitives.arrangement import Broadcast, Reshape, Transpose, Unslice, with_ones
from jitnet.primitives.indices import CheckedIndices
from jitnet.primitives.lookup import Lookup
from jitnet.primitives.loops.body import Span
from jitnet.primitives.norms import LayerNorm
from jitnet.primitives.products import MatMul

_BROADCASTING = (maps.Map, Broadcast, MatMul)
_ON_LAST_AXES = (
    *(Alias, Cast, maps.Activate, maps.ActivationGradient, maps.StopGradient, maps.IfTraining),
    *(reductions.Softmax, reductions.SoftmaxGradient, *_BROADCASTING),
)
_ALONG_AN_AXIS = (arrangement.Slice, arrangement.Piece, arrangement.Concatenate, arrangement.Pad)


def _with_further_axis(node: Node, axis: int) -> Any:
    """The node's primitive for operands that have a new axis at this place. None if there is no rule for it."""
    op = node.op

    def moved(own: int) -> int:
        return own + (own >= axis)

    if isinstance(op, _ON_LAST_AXES):
        return op
    if isinstance(op, Lookup | LayerNorm | CheckedIndices):
        return op if axis == 1 and not any(x.has_batch for x in node.inputs[1:]) else None
    if isinstance(op, _ALONG_AN_AXIS):
        return replace(op, axis=op.axis + 1)
    if isinstance(op, Unslice):
        return Unslice(replace(op.part, axis=op.part.axis + 1))
    if isinstance(op, reductions.Sum):
        return reductions.Sum(op.first + 1, op.last + 1)
    if isinstance(op, Transpose):
        return Transpose((*map(moved, op.order[:axis]), axis, *map(moved, op.order[axis:])))
    if isinstance(op, Reshape):
        sizes = [size if size > 0 else -1 - moved(-1 - size) for size in op.sizes]
        return Reshape((*sizes[:axis], -1 - axis, *sizes[axis:]))
    return None


def lift(nodes: Sequence[Node], lifted: Mapping[Node, Node], like: Node, axis: int) -> dict[Node, Node]:
    """A version with a further axis of each of the nodes that depends on `lifted` ones, as far as the rules reach.

    Args:
        nodes: In order.
        lifted: Some nodes with their new versions.
        like: A node that has the new axis, and those before it.
        axis: 1 to give each sample's values steps, or 0 to give values without a batch one.
    """
    new, stuck = dict(lifted), set[Node]()

    def operand(x: Node, node: Node) -> Node:
        if axis == 1 and not x.has_batch:
            return x
        full = new[x] if x in new else Broadcast()(with_ones(x, axis), Span(x.dims[axis:], axis + 1)(like))
        missing = len(node.dims) - len(x.dims) if isinstance(node.op, _BROADCASTING) else 0
        return with_ones(full, *range(1, missing + 1))

    for node in nodes:
        if node in new or (stuck.isdisjoint(node.inputs) and not any(x in new for x in node.inputs)):
            continue
        op = _with_further_axis(node, axis) if stuck.isdisjoint(node.inputs) else None
        if op is None or node.has_batch != bool(axis):
            stuck.add(node)
        else:
            inputs = [operand(x, node) for x in node.inputs]
            new[node] = label(op(*inputs), [new.get(x, x) for x in node.inputs], node.origin)
    return new
