"""Square brackets, and picking values by their positions."""

import numbers
from typing import Any

import numpy as np

from jitnet.core import checks
from jitnet.core.errors import ArgumentError, ArgumentTypeError, ShapeError
from jitnet.ir.nodes import DType, Node
from jitnet.ir.sizes import axis_of, shown
from jitnet.ops.calls import Operand, operation, shorthand, users_line
from jitnet.ops.functions.elementwise import equal
from jitnet.primitives.arrangement import Broadcast, Slice, with_ones, without
from jitnet.primitives.indices import CheckedIndices, Take, indices_message
from jitnet.primitives.sources import Constant, Positions


def _as_text(member: Any) -> str | None:
    """None for an array of indices."""
    if isinstance(member, slice):
        parts = (member.start, member.stop, member.step)[: 2 + (member.step is not None)]
        if not all(isinstance(each, numbers.Integral | None) for each in parts):
            raise ArgumentTypeError(f"A slice of a node{users_line()} must be of whole numbers, got {member}.")
        return ":".join("" if each is None else str(int(each)) for each in parts)
    if isinstance(member, numbers.Integral) and not isinstance(member, bool):
        return str(int(member))
    return "..." if member is ... else "None" if member is None else None


@shorthand()
def _subscript(x: Any, key: Any) -> Node:
    members = key if isinstance(key, tuple) else (key,)
    texts = list(map(_as_text, members))
    if None not in texts:
        return index(x, ", ".join(texts))  # type: ignore[arg-type]
    place = texts.index(None)
    indices = members[place]
    is_mask = np.asarray(indices).dtype == bool if not isinstance(indices, Node) else indices.dtype is DType.BOOL
    if is_mask or texts.count(None) > 1 or any(isinstance(each, numbers.Integral) for each in members):
        raise ArgumentTypeError(
            f"Square brackets{users_line()} take numbers, slices, None and ..., or one array of indices among slices. "
            "For a mask use ops.where, and for an index for each sample ops.take_along_axis."
        )
    rest = [text or ":" for text in texts]
    picked = x if set(rest) <= {":", "..."} else index(x, ", ".join(rest))
    return take(picked, indices, place - len(rest) if "..." in rest[:place] else place)


@operation()
def index(x: Operand, key: str) -> Node:
    """`key` is what stands between square brackets, such as ":, 1:3"."""
    members = [each.strip() for each in str(key).split(",") if each.strip()]
    left_over = len(x.dims) - sum(each not in ("None", "...") for each in members)
    if left_over < 0 or members.count("...") > 1:
        raise ShapeError("there are too many indices. The first is the batch's.")
    at = members.index("...") if "..." in members else len(members)
    members[at : at + 1] = [":"] * left_over
    dropped = []
    for axis, member in enumerate(each for each in members if each != "None"):
        try:
            bounds = [int(each) if each else None for each in member.split(":", 2)]
        except ValueError:
            raise ArgumentError(f"{member!r} is no number and no slice.") from None
        start, stop, step = (*bounds, None, None)[:3]
        if len(bounds) == 1 and start is not None:
            if not -x.dims[axis] <= start < x.dims[axis]:
                raise ShapeError(f"axis {axis} has {shown(x.dims[axis])} positions, and no {start}.")
            stop = start + 1 or None
            dropped.append(axis)
        if step == 0:
            raise ArgumentError("the step of a slice cannot be zero.")
        x = Slice(axis, start, stop, step or 1)(x) if start or stop is not None or (step or 1) != 1 else x
    staying = [each for each in members if each == "None" or ":" in each]
    return with_ones(without(x, *dropped), *(place for place, each in enumerate(staying) if each == "None"))


def checked_indices(indices: Node, size: int, message: str) -> Node:
    """For positions from 0 to below `size`."""
    return CheckedIndices(0, False, message)(indices, Broadcast((size,))(Constant(0.0)()))


def _taken(x: Node, indices: Node, axis: int) -> Node:
    message = indices_message("ops.take, ops.take_along_axis or square brackets")
    return Take(axis)(x, CheckedIndices(axis, True, message)(indices, x))


@operation()
def take_along_axis(x: Operand, indices: Operand, axis: int = -1) -> Node:
    if len(indices.dims) != len(x.dims):
        raise ShapeError("the indices need as many axes as the values. Add one with indices[:, None].")
    return _taken(x, indices, axis_of(axis, len(x.dims)))


@operation()
def take(x: Operand, indices: Operand, axis: int) -> Node:
    """The axis is replaced by those of the indices."""
    axis, count = axis_of(axis, len(x.dims)), len(indices.dims)
    spread = with_ones(indices, *range(axis), *range(axis + count, len(x.dims) + count))
    return without(_taken(with_ones(x, *range(axis, axis + count)), spread, axis + count), axis + count)


@operation()
def one_hot(indices: Operand, classes: int) -> Node:
    """With a last axis of that size. An index outside it gives zeros."""
    return equal(indices[..., None], np.arange(checks.integer("classes", classes)))


def along_diagonal(x: Node, first: int, second: int) -> Node:
    """Without the second axis."""
    if first == second or x.dims[first] != x.dims[second]:
        raise ShapeError("a diagonal needs two axes of one size.")
    return without(Take(second)(x, Positions(first)(x)), second)
