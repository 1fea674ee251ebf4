"""Primitives that move values without changing them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from jitnet.core.checks import Shape
from jitnet.core.errors import ShapeError
from jitnet.engine.operands import Tensor
from jitnet.ir.nodes import DType, Node
from jitnet.ir.primitive import (
    Axis,
    KeepsType,
    Padding,
    Primitive,
    Source,
    TimeUse,
    along,
    batch_axis,
    broadcast,
    kept,
    promoted,
)
from jitnet.ir.sizes import Dims, Size, describe, is_known, strides_of
from jitnet.kernels import steps, strided
from jitnet.primitives.indices import Scatter, Take
from jitnet.primitives.site import Site, walks
from jitnet.primitives.sources import Constant

_SHORTEST_SIDE = 16  # of a matrix that is transposed in squares of vectors


@dataclass(frozen=True)
class Reshape(KeepsType):
    """A size of -1 - k is that of the operand's axis k, which stays as it is."""

    sizes: Dims
    only_rearranges = True

    def axes(self, *dims: Dims) -> list[Axis]:
        axes = [Axis(size) if size > 0 else kept(dims[0])[-1 - size] for size in self.sizes]
        if math.prod(axis.size for axis in axes) != math.prod(dims[0]):
            raise ShapeError(f"{describe(dims[0])} does not fill {describe(tuple(axis.size for axis in axes))}.")
        return axes

    def lower(self, at: Site) -> Any:
        (x,) = at.operands
        return Tensor(x.buffer, at.shape[1:]) if isinstance(x, Tensor) else x

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        followed = {-1 - size: -1 - axis for axis, size in enumerate(self.sizes) if size < 0}
        return [Reshape(tuple(followed.get(axis, size) for axis, size in enumerate(inputs[0].dims)))(dy)]


def reshaped(x: Node, dims: Sequence[Size], kind: type[Reshape] = Reshape) -> Node:
    """An axis is kept if it has the same size, and as many values before it."""
    if math.prod(dims) != math.prod(x.dims):
        raise ShapeError(f"its values do not fill {describe(tuple(dims))}.")
    places = {(math.prod(x.dims[:axis]), size): -1 - axis for axis, size in enumerate(x.dims) if size > 1}
    sizes = tuple(places.get((math.prod(dims[:axis]), size), size) for axis, size in enumerate(dims))
    if not all(map(is_known, sizes)):
        raise ShapeError(
            "the batch, and a length of None, must each stay an axis of their own, as in (-1, 4, 8). Layers and "
            "losses take any number of axes, and ops.transpose moves them."
        )
    return kind(sizes)(x)


def with_ones(x: Node, *places: int) -> Node:
    """With axes of one at these places of the result."""
    own = iter(range(len(x.dims)))
    sizes = (1 if axis in places else -1 - next(own) for axis in range(len(x.dims) + len(places)))
    return Reshape(tuple(sizes))(x) if places else x


def without(x: Node, *places: int) -> Node:
    """Without these axes of one."""
    return Reshape(tuple(-1 - axis for axis in range(len(x.dims)) if axis not in places))(x) if places else x


def summed_to(dy: Node, dims: Dims) -> Node:
    """The adjoint of broadcasting."""
    added = len(dy.dims) - len(dims)
    axes = [axis for axis in range(len(dy.dims)) if axis < added or dims[axis - added] == 1]
    return without(dy.sum(axes, keepdims=True) if any(dy.dims[axis] > 1 for axis in axes) else dy, *range(added))


class _View(KeepsType):
    reads, differentiable = 1, slice(1)

    def layout(self, *shapes: Shape) -> tuple[int, Sequence[int]]:
        """The offset of the result in its first operand, and its strides there."""
        raise NotImplementedError

    def lower(self, at: Site) -> Any:
        offset, strides = self.layout(*at.shapes)
        return at.result_of(strided.gather, at.operands[0], *walks(at.shape, strides, offset=offset))


@dataclass(frozen=True)
class Transpose(_View):
    order: tuple[int, ...]

    def axes(self, *dims: Dims) -> list[Axis]:
        return [kept(dims[0])[axis] for axis in self.order]

    def layout(self, *shapes: Shape) -> tuple[int, Sequence[int]]:
        return 0, [strides_of(shapes[0])[axis] for axis in self.order]

    def lower(self, at: Site) -> Any:
        """Moving the channels to the other end, as between PyTorch's layout and jitnet's, has a faster kernel."""
        (shape,), every = at.shapes, tuple(range(len(self.order)))
        first = next((axis for axis in every if self.order[axis] != axis), 0)
        middle = self.order[first]
        if self.order == every[:first] + every[middle:] + every[first:middle]:
            sides = math.prod(shape[first:middle]), math.prod(shape[middle:])
            if min(sides) >= _SHORTEST_SIDE and at.plan.can_run(strided.transpose_matrices):
                return at.result_of(strided.transpose_matrices, at.operands[0], *sides)
        return super().lower(at)

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        return [Transpose(tuple(map(self.order.index, range(len(self.order)))))(dy)]


@dataclass(frozen=True)
class Broadcast(_View):
    """Its first operand, against the others and against `sizes`."""

    sizes: Dims = ()

    def axes(self, *dims: Dims) -> list[Axis]:
        return broadcast(list(map(Axis, self.sizes)), *(kept(own, operand) for operand, own in enumerate(dims)))

    def layout(self, *shapes: Shape) -> tuple[int, Sequence[int]]:
        return 0, strides_of((1,) * (len(self.axes(*shapes)) - len(shapes[0])) + shapes[0])

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        return [summed_to(dy, inputs[0].dims)]


def filled_like(x: Node, value: float) -> Node:
    return Broadcast()(Constant(value)(), x)


@dataclass(frozen=True)
class Slice(_View):
    axis: int
    start: int | None
    stop: int | None
    step: int = 1

    def span(self, size: Size) -> tuple[Size, Size]:
        """The first position and the count. Unlike `slice.indices`, it takes a symbol."""
        low, high = (0, size) if self.step > 0 else (-1, size - 1)
        ends = (low, high) if self.step > 0 else (high, low)
        first, last = (
            end if bound is None else max(bound + size, low) if bound < 0 else min(bound, high)
            for bound, end in zip((self.start, self.stop), ends, strict=True)
        )
        return first, max(0, -((first - last) // self.step))

    def axes(self, *dims: Dims) -> list[Axis]:
        return along(kept(dims[0]), self.axis, self.span(dims[0][self.axis])[1])

    def layout(self, *shapes: Shape) -> tuple[int, Sequence[int]]:
        strides = strides_of(shapes[0])
        offset = self.span(shapes[0][self.axis])[0] * strides[self.axis]
        strides[self.axis] *= self.step
        return offset, strides

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        return [Unslice(self)(dy, inputs[0])]

    @property
    def _takes_an_end(self) -> bool:
        return self.step == 1 and (self.start or 0, self.stop) in ((0, 1), (-1, None))

    def over_time(self, mixed: Collection[Source]) -> TimeUse:
        trims = self.step == 1 and (self.start or 0) >= 0 >= (self.stop or 0)
        return TimeUse.ALL_STEPS if self._takes_an_end else TimeUse.NEIGHBOURS if trims else TimeUse.FIXED_LENGTH

    def output_steps(self, steps: Any) -> Any:
        return None if self._takes_an_end else steps - (self.start or 0) + (self.stop or 0)

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        if self.axis in padding.time_axes(0) and self.start == -1:
            return Take(self.axis)(inputs[0], padding.broadcast_lengths(0) - 1)
        return self(*inputs)


@dataclass(frozen=True)
class Unslice(KeepsType):
    """Zeros in the shape of its second operand, but for the first in a slice of them."""

    part: "Slice | Piece"
    reads, differentiable = 1, slice(1)

    def axes(self, *dims: Dims) -> list[Axis]:
        axes, axis = kept(dims[0]), self.part.axis
        axes[axis] = Axis(dims[1][axis], ((0, axis), (1, axis)), mixes=True)
        return axes

    def lower(self, at: Site) -> Any:
        (offset, strides), y = self.part.layout(*at.shapes[1:]), at.zeros()
        at.call(strided.put, at.operands[0], *walks(at.shapes[0], strides, offset=offset), y)
        return y

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        return [self.part(dy, *inputs[2:])]

    def over_time(self, mixed: Collection[Source]) -> TimeUse:
        return TimeUse.ALL_STEPS if isinstance(self.part, Slice) and self.part._takes_an_end else TimeUse.FIXED_LENGTH

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        if isinstance(self.part, Slice) and self.part.axis in padding.time_axes(1) and self.part.start == -1:
            return Scatter(self.part.axis)(inputs[0], padding.broadcast_lengths(1) - 1, inputs[1])
        return self(*inputs)


@dataclass(frozen=True)
class Pad(KeepsType):
    """With zeros."""

    axis: int
    before: int
    after: int

    @property
    def _inner(self) -> Slice:
        return Slice(self.axis, self.before, -self.after or None)

    def axes(self, *dims: Dims) -> list[Axis]:
        return along(kept(dims[0]), self.axis, self.output_steps(dims[0][self.axis]))

    def lower(self, at: Site) -> Any:
        (offset, strides), y = self._inner.layout(at.shape), at.zeros()
        at.call(strided.put, at.operands[0], *walks(at.shapes[0], strides, offset=offset), y)
        return y

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        return [self._inner(dy)]

    def over_time(self, mixed: Collection[Source]) -> TimeUse:
        return TimeUse.NEIGHBOURS

    def output_steps(self, steps: Any) -> Any:
        return steps + self.before + self.after

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        return self(padding.masked(0) if self.after and self.axis in padding.time_axes(0) else inputs[0])


@dataclass(frozen=True)
class Concatenate(KeepsType):
    axis: int

    def __call__(self, *inputs: Node) -> Node:
        return super().__call__(*promoted(inputs))

    def dtype(self, *dtypes: DType) -> DType:
        return max(dtypes)

    def axes(self, *dims: Dims) -> list[Axis]:
        if len({(len(own), own[: self.axis], own[self.axis + 1 :]) for own in dims}) > 1:
            raise ShapeError("they must agree on all the other axes.")
        operands = range(len(dims))
        axes = [Axis(size, tuple((operand, axis) for operand in operands)) for axis, size in enumerate(dims[0])]
        return along(axes, self.axis, sum(own[self.axis] for own in dims))

    def lower(self, at: Site) -> Any:
        y = at.empty()
        for index, (x, shape) in enumerate(zip(at.operands, at.shapes, strict=True)):
            offset, strides = Piece(self.axis).layout(at.shape, *at.shapes[: index + 1])
            at.call(strided.put, x, *walks(shape, strides, offset=offset), y)
        return y

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        return [Piece(self.axis)(dy, *inputs[: index + 1]) for index in range(len(inputs))]


@dataclass(frozen=True)
class Piece(_View):
    """Where its last operand lies in the first, if that begins with the others side by side."""

    axis: int

    def axes(self, *dims: Dims) -> list[Axis]:
        return along(kept(dims[0]), self.axis, dims[-1][self.axis])

    def layout(self, *shapes: Shape) -> tuple[int, Sequence[int]]:
        strides = strides_of(shapes[0])
        return sum(shape[self.axis] for shape in shapes[1:-1]) * strides[self.axis], strides

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        return [Unslice(self)(dy, *inputs)]


@dataclass(frozen=True)
class ZeroPadding(Primitive):
    """Sequences along axis 1, with zeros after each one's length. The second operand has the lengths."""

    differentiable, exact = slice(1), slice(1, None)

    def axes(self, *dims: Dims) -> list[Axis]:
        return [batch_axis(*dims), *kept(dims[0])[1:]]

    def lower(self, at: Site) -> Any:
        return at.result_of(steps.mask_steps, *at.operands, math.prod(at.shape[2:]))

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        return [self(dy, inputs[1])]
