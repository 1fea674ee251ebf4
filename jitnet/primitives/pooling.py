"""Max and average pooling over (batch, *size, channels), and their adjoints."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from jitnet.core.checks import Shape
from jitnet.core.errors import ShapeError
from jitnet.ir.nodes import DType, Node
from jitnet.ir.primitive import Axis, Gradients, Output, Primitive, Source, TimeUse, batch_axis, kept
from jitnet.ir.sizes import Dims, is_known, known_size
from jitnet.primitives.site import Site
from jitnet.products.geometry import Window
from jitnet.products.pooling import Windows

WINNERS = "winners"  # the further output of max pooling: the place of each maximum within its window


def windowed_axes(dims: Dims, counts: Dims) -> list[Axis]:
    """The batch, and for each spatial axis this many windows that slide along it."""
    return [kept(dims)[0], *(Axis(count, ((0, axis),), True) for axis, count in enumerate(counts, 1))]


def fixed_size(x: Node) -> Shape:
    """The sizes between the batch and the channels, for an adjoint, which holds them."""
    if not all(map(is_known, x.dims[1:-1])):
        raise ShapeError("the gradient of a convolution or a pooling needs a fixed length, not None.")
    return x.dims[1:-1]


def winners_of(pooled: Node) -> Node:
    return Output(WINNERS, DType.SMALL_INT)(pooled)


@dataclass(frozen=True)
class _Pool(Primitive):
    window: Any  # a `Window`; or, for max pooling, an `AdaptiveWindow`

    def axes(self, *dims: Dims) -> list[Axis]:
        channels = Axis(dims[0][-1], ((0, len(dims[0]) - 1),), True)
        return [*windowed_axes(dims[0], self.window.positions(dims[0][1:-1])), channels]

    def multiply_adds(self, node: Node) -> int:
        return known_size(node.dims) * math.prod(getattr(self.window, "kernel", ()))

    def over_time(self, mixed: Collection[Source]) -> TimeUse:
        takes_any_length = set(mixed) == {(0, 1)} and isinstance(self.window, Window) and not self.window.before[0]
        return TimeUse.NEIGHBOURS if takes_any_length else TimeUse.FIXED_LENGTH

    def output_steps(self, steps: Any) -> Any:
        return self.window.count_along(0, steps) if isinstance(self.window, Window) else None

    def windows(self, at: Site) -> Windows:
        return Windows(at.plan, self.window, at.shapes[0][1:])


@dataclass(frozen=True)
class MaxPool(_Pool):
    """`layer` lets an unpooling layer find the pooling that it undoes."""

    layer: Any = field(default=None, compare=False)

    def lower(self, at: Site) -> Any:
        y, at.outputs[WINNERS] = self.windows(at).maxima(at.operands[0])
        return y

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients:
        return [ToWinners(self.window, fixed_size(inputs[0]))(dy, winners_of(y))]


@dataclass(frozen=True)
class AvgPool(_Pool):
    def lower(self, at: Site) -> Any:
        return self.windows(at).sums(at.operands[0], 1 / math.prod(self.window.kernel))

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients:
        return [AvgUnpool(self.window, fixed_size(inputs[0]))(dy)]


@dataclass(frozen=True)
class _Unpool(Primitive):
    """The adjoint of pooling an input of this `size`."""

    window: Any
    size: Shape

    def axes(self, *dims: Dims) -> list[Axis]:
        return [batch_axis(*dims), *map(Axis, self.size), Axis(dims[0][-1])]

    def windows(self, at: Site) -> Windows:
        return Windows(at.plan, self.window, at.shape[1:])


class ToWinners(_Unpool):
    """Adds each value at the place that its second operand, the winners, names. The other cells are zero."""

    differentiable = slice(1)

    def lower(self, at: Site) -> Any:
        return self.windows(at).to_winners(*at.operands)

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients:
        return [FromWinners(self.window)(dy, inputs[1])]


@dataclass(frozen=True)
class FromWinners(Primitive):
    """Each window's value at the place that its second operand, the winners, names."""

    window: Any
    differentiable = slice(1)

    def axes(self, *dims: Dims) -> list[Axis]:
        return [batch_axis(*dims), *map(Axis, dims[1][1:])]

    def lower(self, at: Site) -> Any:
        return Windows(at.plan, self.window, at.shapes[0][1:]).from_winners(*at.operands)

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients:
        return [ToWinners(self.window, fixed_size(inputs[0]))(dy, inputs[1])]


class AvgUnpool(_Unpool):
    def lower(self, at: Site) -> Any:
        return self.windows(at).spread(at.operands[0], 1 / math.prod(self.window.kernel))

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients:
        return [AvgPool(self.window)(dy)]
