"""What every primitive is."""

import math
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from jitnet.core import checks
from jitnet.core.errors import ShapeError
from jitnet.ops.dims import BATCH, Dims, describe, follows_batch, is_known
from jitnet.ops.nodes import Node, Operation, TimeUse
from jitnet.ops.site import Site

Source = tuple[int, int]  # an operand's position, and one of its axes


class Axis(NamedTuple):
    """An axis of a result, and those of the operands that run along it. That tells where batch and time end up."""

    size: int
    sources: tuple[Source, ...] = ()
    mixes: bool = False  # whether a position depends on others along it


class Padding(Protocol):
    """The padded steps in a primitive's operands."""

    def time_axes(self, operand: int) -> Collection[int]: ...

    def lengths(self, operand: int) -> Node:
        """(batch, 1, ...), with the operand's number of axes."""

    def masked(self, operand: int, fill: float = 0.0) -> Node: ...


class Primitive(Operation):
    """Subclasses are frozen dataclasses, so that equal work can be found and done once.

    One holds no size that it can read from an operand, so the same graph serves every batch and length.
    """

    # How many of the operands are read, and how many have a derivative. The rest are there for their shapes.
    reads: ClassVar[int | None] = None
    differentiable: ClassVar[slice] = slice(None)

    def axes(self, *dims: Dims) -> list[Axis]:
        """Raises `ShapeError` if the operands do not suit."""
        return kept(dims[0])

    def lower(self, at: Site) -> Any:
        """Add the kernel calls, and return the value."""
        raise NotImplementedError

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> Sequence[Node | None]:
        """The gradient of each of the `differentiable` inputs, in primitives. Those not needed cost nothing."""
        raise NotImplementedError

    def backward(self, inputs: Sequence[Node], y: Node, dy: Node, needed: Sequence[bool]) -> Sequence[Node | None]:
        """The same for a plan's backward pass, which will not be differentiated again."""
        return self.derivative(inputs, y, dy)

    def sums_batch(self, *dims: Dims) -> bool:
        """Whether the result is a sum of one part for each sample."""
        return False

    def mixed(self, *dims: Dims) -> set[Source]:
        """The operands' axes along which it combines or moves values."""
        axes = self.axes(*dims)
        every = {(operand, axis) for operand, own in enumerate(dims[: self.reads]) for axis in range(len(own))}
        followed = {source for axis in axes for source in axis.sources}
        return (every - followed) | {source for axis in axes if axis.mixes for source in axis.sources}

    def over_time(self, mixed: Collection[Source]) -> TimeUse:
        """If those of its `mixed` axes are time."""
        return TimeUse.FIXED_LENGTH

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        """The same result as each sequence would give alone."""
        return self(*inputs)

    def __call__(self, *inputs: Node) -> Node:
        dims = [axis.size for axis in self.axes(*(node._dims for node in inputs))]
        if len(dims) > 32 or math.prod(filter(is_known, dims)) > checks.MOST_VALUES:
            raise ShapeError(f"the result, {describe(tuple(dims))}, would be too large.")
        if min(dims, default=1) < 1:
            raise ShapeError("the result would be empty.")
        return Node._of(self, inputs, dims)

    def _expanded(self, node: Node, inputs: tuple[Node, ...]) -> Node:
        return self(*inputs)


def kept(dims: Dims, operand: int = 0) -> list[Axis]:
    return [Axis(size, ((operand, axis),)) for axis, size in enumerate(dims)]


def along(axes: list[Axis], axis: int, size: int | None = None) -> list[Axis]:
    """For an operation that works along one of the axes, and may change its size."""
    return [*axes[:axis], Axis(axes[axis].size if size is None else size, axes[axis].sources, True), *axes[axis + 1 :]]


def broadcast(*operands: Sequence[Axis]) -> list[Axis]:
    result = []
    for place in range(-max(map(len, operands)), 0):
        met = [axes[place] for axes in operands if len(axes) >= -place]
        if len(sizes := {axis.size for axis in met} - {1}) > 1:
            raise ShapeError(f"the sizes {describe(tuple(sorted(sizes)))} meet on axis {place}, and do not broadcast.")
        result.append(Axis(max(sizes, default=1), tuple(source for axis in met for source in axis.sources)))
    return result


def by_rows(node: Node) -> set[int] | None:
    """The operands that go sample by sample with a primitive's result, if that can be worked out so."""
    dims = [source._dims for source in node.inputs]
    if node._dims[:1] != (BATCH,) or (first := node.layer.axes(*dims)[0]).mixes:
        return None
    sources = [(operand, axis) for operand, axis in first.sources if dims[operand][axis] == BATCH]
    return None if any(axis for _, axis in sources) or not sources else {operand for operand, _ in sources}


def looks_across_batch(node: Node) -> bool:
    """Whether a sample's result depends on the others in its batch, or on their number."""
    if not isinstance(node.layer, Primitive):
        return False
    dims = [source._dims for source in node.inputs]
    if any(follows_batch(dims[operand][axis]) for operand, axis in node.layer.mixed(*dims)):
        return True
    return any(map(follows_batch, node._dims[node._dims[:1] == (BATCH,) :]))
