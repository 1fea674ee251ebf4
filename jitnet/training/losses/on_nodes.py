"""A loss object that is called inside a loss function."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jitnet import ops
from jitnet.core.errors import ArgumentError, ShapeError
from jitnet.ir.nodes import Node
from jitnet.ir.operators import expanding
from jitnet.ir.primitive import Primitive, before_reshaping
from jitnet.ir.sizes import describe
from jitnet.networks.assembly import without_final
from jitnet.ops.calls import OpCall, as_node, users_line

if TYPE_CHECKING:
    from jitnet.training.losses.base import Loss


def ends_in_link(output: Node, loss: "Loss") -> bool:
    """Whether an expanded output has been through the activation that the loss would apply, and so can do without."""
    final, wanted = before_reshaping(output), loss._link_for(classes := output.dims[1:][-1] if output.shape else 1)
    link = final.op.link if isinstance(final.op, Primitive) else None
    if link == wanted == "softmax" and final.dims[-1] != classes:
        raise ArgumentError(f"The final softmax is over {final.dims[-1]} values, but the output has {classes} classes.")
    if link and wanted and link != wanted:
        raise ArgumentError(
            f"The network ends in a {link}, but {loss!r} applies a {wanted} to logits. Remove that layer, "
            f"or use {'cross_entropy' if link == 'softmax' else 'binary_cross_entropy'}."
        )
    return bool(link and wanted)


class Terms(OpCall):
    """What the loss is the mean of. Its inputs are the output, the target, and any weights, with a last axis of 1."""

    def __init__(self, loss: "Loss") -> None:
        super().__init__("", {}, users_line())
        self.loss = loss

    def apply(self, inputs: Sequence[Node]) -> Node:
        output, target, *weights = inputs
        with expanding(), self.explaining(inputs):
            logits = without_final(output) if ends_in_link(output, self.loss) else output
            return self.loss._terms(logits, target, weights[0] if weights else None)

    def __repr__(self) -> str:
        return type(self.loss).__name__


def mean_on_nodes(loss: "Loss", output: Node, y: Any, sample_weight: Any) -> Node:
    """The same number as for arrays."""
    call, target, weights = Terms(loss), as_node(y), None if sample_weight is None else as_node(sample_weight)
    if len(output.dims) == 1:
        output, target = output[:, None], target[:, None] if len(target.dims) == 1 else target
    positions, has_classes = output.dims[:-1], loss._link_for(output.dims[-1]) == "softmax"
    with call.explaining([output, target]):
        loss._check_output(output.shape)
        if target.dims == (*positions, 1) and has_classes:
            target = target[..., 0]
        elif target.dims == positions and not has_classes and (output.dims[-1] == 1 or not loss._classifies):
            target = target[..., None]
        if target.dims not in (output.dims, (), positions if has_classes else (*positions, 1)):
            raise ShapeError("the targets must have the output's shape, or be class indices without its last axis.")
        if weights is not None and weights.dims not in (positions[:1], positions):
            raise ShapeError(f"sample_weight must have shape (batch,) or {describe(positions)}.")
    if weights is not None:
        weights = weights[(..., *[None] * (len(output.dims) - len(weights.dims)))]
    if loss._ignored is not None and target.dims != output.dims[: None if output.dims[-1] > 1 else 0]:
        counts = ops.not_equal(target, loss._ignored)
        target = ops.where(counts, target, 0.0)
        weights = (counts[..., None] if has_classes else counts) * (1.0 if weights is None else weights)
    inputs = [output, target] + ([] if weights is None else [weights])
    terms = Node(call, inputs, call.apply(inputs).dims)
    if weights is None:
        return ops.mean(terms)
    each = (weights if len(terms.dims) == len(output.dims) else weights[..., 0]) + ops.zeros_like(terms)
    return ops.sum(ops.where(each, each * terms, 0.0)) / ops.maximum(ops.sum(each), 1e-30)
