"""Reductions over the segments that indices name, as a graph network needs them; and sorting."""

from typing import Any

from jitnet.core import checks
from jitnet.core.errors import ArgumentTypeError, ShapeError
from jitnet.ir.nodes import Node
from jitnet.ir.sizes import axis_of, is_known, shown
from jitnet.ops.calls import Operand, operation, shorthand, users_line
from jitnet.ops.functions.arrangement import swapaxes
from jitnet.ops.functions.elementwise import where
from jitnet.ops.functions.indexing import take_along_axis
from jitnet.primitives.arrangement import Broadcast, filled_like, with_ones
from jitnet.primitives.indices import CheckedIndices, Resized, Scatter, indices_message
from jitnet.primitives.ordering import Order, ScatterMax
from jitnet.primitives.sources import number_in


@shorthand()
def segment_sum(x: Any, indices: Any, count: Any, *, axis: int) -> Node:
    """Adds the slices of x along the axis into `count` places, each into the one that its index names.

    Args:
        indices: A vector along that axis; or with x's axes up to that one, for each sample's own; or with all of them.
        count: A number; or a node whose size along the axis it is, such as a graph's nodes if their number varies.
    """
    return _segments(x, indices, _checked_count(count), axis, "sum")


@shorthand()
def segment_max(x: Any, indices: Any, count: Any, *, axis: int) -> Node:
    """Like `segment_sum`, with the largest values. An empty segment gives zero. Equal winners share the gradient."""
    return _segments(x, indices, _checked_count(count), axis, "max")


def _checked_count(count: Any) -> Any:
    if count is None:
        raise ArgumentTypeError(f"The count of segments{users_line()} is None. Pass the node that has that length.")
    return count if isinstance(count, Node) else checks.integer("count", count)


@operation()
def _segments(x: Operand, indices: Operand, count: Operand, axis: int, reduction: str) -> Node:
    rank, axis, size = len(x.dims), axis_of(axis, len(x.dims)), number_in(count)
    if len(indices.dims) in (1, axis + 1):
        indices = with_ones(indices, *range(axis + 1 - len(indices.dims)), *range(axis + 1, rank))
    fits = len(indices.dims) == rank and all(own in (1, full) for own, full in zip(indices.dims, x.dims, strict=True))
    if not fits or indices.dims[axis] != x.dims[axis]:
        raise ShapeError(f"it needs an index for each of the {shown(x.dims[axis]) or 'many'} slices along axis {axis}.")
    if size is None and len(count.dims) <= axis:
        raise ShapeError(f"the count must be a number, or a node that has an axis {axis}.")
    like = Resized(axis, None)(x, count) if size is None else Resized(axis, int(size))(x)
    indices = CheckedIndices(axis, False, indices_message(f"ops.segment_{reduction}"))(indices, like)
    if checks.choice("reduction", reduction, ("sum", "max")) == "sum":
        return Scatter(axis)(x, indices, like)
    indices = Broadcast()(indices, x)
    return where(Scatter(axis)(filled_like(x, 1.0), indices, like), ScatterMax(axis)(x, indices, like), 0.0)


@operation()
def argsort(x: Operand, axis: int = -1, *, descending: bool = False) -> Node:
    """The positions that sort the axis. Equal values keep their order, and NaN counts as the largest."""
    return swapaxes(Order(checks.flag("descending", descending))(swapaxes(x, axis, -1)), axis, -1)


@operation()
def sort(x: Operand, axis: int = -1, *, descending: bool = False) -> Node:
    return take_along_axis(x, argsort(x, axis, descending=descending), axis)


@shorthand()
def top_k(x: Any, k: int) -> tuple[Node, Node]:
    """The k largest values along the last axis, largest first, and their positions."""
    indices = _top_k_indices(x, k)
    return take_along_axis(x, indices), indices


@operation()
def _top_k_indices(x: Operand, k: int) -> Node:
    size = x.dims[axis_of(-1, len(x.dims))]
    if is_known(size) and checks.integer("k", k) > size:
        raise ShapeError(f"k is {k}, but the last axis has only {size} values.")
    return Order(True, checks.integer("k", k))(x)
