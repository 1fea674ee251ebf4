"""Functions that change shapes, and join and split."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitnet.core import checks
from jitnet.core.errors import ArgumentError, ShapeError
from jitnet.ir.nodes import DType, Node
from jitnet.ir.sizes import BATCH, OPEN, Dims, axes_of, axis_of, describe, is_known, shown
from jitnet.ops.calls import Operand, Operands, as_node, operation, shorthand
from jitnet.ops.functions.elementwise import where
from jitnet.ops.functions.indexing import along_diagonal, index
from jitnet.primitives.arrangement import (
    Broadcast,
    Concatenate,
    Pad,
    Reshape,
    Slice,
    Transpose,
    filled_like,
    reshaped,
    with_ones,
    without,
)
from jitnet.primitives.resampling import Resample, Taps
from jitnet.primitives.sources import Positions, Spanning

Sizes = int | Sequence[int | None]


def _sizes(shape: Sizes, x: Node) -> list[int]:
    """None stands for the length of x's sequences."""
    steps = OPEN if OPEN in x.dims or len(x.dims) < 2 else x.dims[1]
    given = shape if isinstance(shape, list | tuple) else [shape]
    sizes = [steps if size is None else checks.integer("each size", size, -1) for size in given]
    if 0 in sizes:
        raise ShapeError(f"no value has the shape {shape}.")
    return sizes


@operation()
def reshape(x: Operand, shape: Sizes) -> Node:
    """The first size is the batch, written -1. One other may be -1 too, for whatever is left."""
    sizes = _sizes(shape, x)
    if x.dims[:1] == (BATCH,) and sizes[:1] == [-1]:
        sizes[0] = BATCH
    if sizes.count(-1) > 1:
        raise ShapeError("only the batch and one other size can be -1.")
    dims = [math.prod(x.dims) // -math.prod(sizes) if size == -1 else size for size in sizes]
    if math.prod(dims) != math.prod(x.dims):
        raise ShapeError(
            f"its values do not fill {tuple(shape) if np.iterable(shape) else shape}."
            + (" The first size is the batch, written -1, and stays an axis of its own." if x.has_batch else "")
        )
    return reshaped(x, dims)


@operation()
def expand_dims(x: Operand, axis: int | Sequence[int]) -> Node:
    return with_ones(x, *axes_of(axis, len(x.dims) + np.size(axis)))


@operation()
def squeeze(x: Operand, axis: int | Sequence[int] | None = None) -> Node:
    axes = [each for each in axes_of(axis, len(x.dims)) if axis is not None or x.dims[each] == 1]
    if any(x.dims[each] != 1 for each in axes):
        raise ShapeError("only an axis of one can be squeezed out.")
    return without(x, *axes)


@operation("permute_dims")
def transpose(x: Operand, axes: Sequence[int] | None = None) -> Node:
    order = axes_of(axes, len(x.dims))[:: -1 if axes is None else 1]
    if len(order) != len(x.dims):
        raise ShapeError(f"axes must list all {len(x.dims)}, with 0 for the batch, got {axes}.")
    moved = [axis for axis in order if x.dims[axis] > 1]
    if moved == sorted(moved):  # no value changes its place
        return x if order == sorted(order) else Reshape(tuple(-1 - axis for axis in order))(x)
    return Transpose(tuple(order))(x)


@operation()
def swapaxes(x: Operand, axis1: int, axis2: int) -> Node:
    first, second = (axis_of(each, len(x.dims)) for each in (axis1, axis2))
    return transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(len(x.dims))])


@operation()
def moveaxis(x: Operand, source: int, destination: int) -> Node:
    order = list(range(len(x.dims)))
    order.insert(axis_of(destination, len(x.dims)), order.pop(axis_of(source, len(order))))
    return transpose(x, order)


@operation()
def flip(x: Operand, axis: int | Sequence[int]) -> Node:
    for each in axes_of(axis, len(x.dims)):
        x = Slice(each, None, None, -1)(x)
    return x


@operation()
def broadcast_to(x: Operand, shape: Sizes) -> Node:
    """A size of -1 keeps that of x, as the batch's must. To give a value a batch, add `ops.zeros_like` of a node."""
    sizes = _sizes(shape, x)
    own: Dims = (1,) * (len(sizes) - len(x.dims)) + x.dims
    wanted = tuple(mine if size == -1 else size for size, mine in zip(sizes, own, strict=False))
    grown = Broadcast(tuple(1 if size == mine else size for size, mine in zip(wanted, own, strict=False)))(x)
    if grown.dims != wanted or not all(map(is_known, grown.op.sizes)) or -1 in sizes[: -len(x.dims) or None]:
        raise ShapeError(f"it does not broadcast to {describe(tuple(sizes))}.")
    return grown


@operation()
def positions(x: Operand, axis: int) -> Node:
    """0, 1, 2, ... along that axis, in a shape that broadcasts against x."""
    return Positions(axis_of(axis, len(x.dims)))(x)


@operation()
def zeros_along(x: Operand, axis: int) -> Node:
    """In the shape of `positions`. It lets a conversion broadcast to a size that is not known yet."""
    return Broadcast()(as_node(0.0), Spanning(axis_of(axis, len(x.dims)))(x))


@operation()
def diagonal(x: Operand, *, axis1: int = 0, axis2: int = 1) -> Node:
    """Of two axes of one size. As in NumPy, it becomes the last axis."""
    first, second = sorted(axis_of(each, len(x.dims)) for each in (axis1, axis2))
    return moveaxis(along_diagonal(x, first, second), first, -1)


@operation("concat")
def concatenate(arrays: Operands, axis: int = 0) -> Node:
    return Concatenate(axis_of(axis, len(arrays[0].dims)))(*arrays)


@operation()
def stack(arrays: Operands, axis: int = 0) -> Node:
    return concatenate([expand_dims(each, axis) for each in arrays], axis)


@shorthand()
def split(x: Any, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Node]:
    """Into that many equal parts, or before each of the positions."""
    x = as_node(x)
    axis, cuts = axis_of(axis, len(x.dims)), indices_or_sections
    if not isinstance(cuts, list | tuple | np.ndarray):
        size, count = x.dims[axis], checks.integer("The number of parts", cuts)
        if size % count or not is_known(size):
            raise ShapeError(f"ops.split cannot cut axis {axis} of {describe(x.dims)} into {count} equal parts.")
        cuts = range(size // count, size, size // count)
    return [index(x, ":, " * axis + f"{start}:{stop}") for start, stop in itertools.pairwise(["", *cuts, ""])]


@operation()
def pad(x: Operand, pad_width: Any, mode: str = "constant", constant_values: float = 0.0) -> Node:
    """`pad_width` has (before, after) for each axis, the batch too. `mode` is "constant", "reflect" or "edge"."""
    checks.choice("mode", mode, ("constant", "reflect", "edge"))
    try:
        widths = np.broadcast_to(pad_width, (len(x.dims), 2)).tolist()
    except ValueError:
        raise ArgumentError(f"pad_width needs (before, after) for each axis, the batch too, got {pad_width}.") from None
    if constant_values != 0 and mode == "constant":
        return where(pad(filled_like(x, 1.0), widths), pad(x, widths), constant_values)
    widths = [[checks.integer("each width", each, 0) for each in pair] for pair in widths]
    if mode == "reflect" and x.dtype is DType.FLOAT and _pads_an_image(x, widths):  # in one pass
        return Resample(list(map(_reflected, x.shape, widths[1:-1])))(x)
    for axis, (before, after) in enumerate(widths):
        if before or after:
            x = Pad(axis, before, after)(x) if mode == "constant" else _continued(x, axis, before, after, mode)
    return x


def _pads_an_image(x: Node, widths: list[list[int]]) -> bool:
    """On every axis between the batch and the channels, and by less than their sizes, which are known."""
    is_image = len(widths) > 3 and x.dims[0] == BATCH and all(map(is_known, x.dims[1:]))
    fits = (0 < max(pair) < size for pair, size in zip(widths[1:-1], x.dims[1:], strict=False))
    return is_image and not any(widths[0] + widths[-1]) and all(fits)


def _reflected(size: int, widths: list[int]) -> Taps:
    cells = np.pad(np.arange(size), widths, "reflect")[:, None]
    return Taps(size, cells, np.ones(cells.shape))


def _continued(x: Node, axis: int, before: int, after: int, mode: str) -> Node:
    if mode == "edge":
        ends = ((before, Slice(axis, 0, 1)), (after, Slice(axis, -1, None)))
        sides = [Broadcast((width, *[1] * (len(x.dims) - axis - 1)))(end(x)) if width else x for width, end in ends]
    elif max(before, after) < x.dims[axis]:
        ends = ((before, Slice(axis, before, 0, -1)), (after, Slice(axis, -2, -2 - after, -1)))
        sides = [end(x) if width else x for width, end in ends]
    else:
        raise ShapeError(f"reflecting needs widths below the size, {shown(x.dims[axis])}.")
    return concatenate([part for part, width in ((sides[0], before), (x, 1), (sides[1], after)) if width], axis)
