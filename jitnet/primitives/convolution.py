"""Convolution and its two adjoints, which are each other's derivatives.

Inputs are (batch, *size, channels). A weight is (*kernel, channels / groups, filters).
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from jitnet.core.checks import Shape
from jitnet.engine.parameters import Computed
from jitnet.ir.nodes import Node
from jitnet.ir.primitive import SAVED, Axis, FusedGradient, Gradients, Padding, Primitive, Source, TimeUse, kept
from jitnet.ir.sizes import Dims, known_size
from jitnet.kernels import copies
from jitnet.primitives.pooling import WINNERS, fixed_size, windowed_axes
from jitnet.primitives.site import MAIN, Site
from jitnet.products.convolution import choose_method
from jitnet.products.geometry import Geometry, Window
from jitnet.products.pooled import ThenPooled


@dataclass(frozen=True)
class Conv(Primitive):
    """Cross-correlation of x with a weight.

    Attributes:
        positions: How many windows there are along each axis, if that may be fewer than fit.
        pads_by_length: Whether the window's padding holds only for this length, as "same" does with a stride.
    """

    window: Window
    groups: int = 1
    positions: Shape | None = None
    pads_by_length: bool = False

    def axes(self, *dims: Dims) -> list[Axis]:
        return [*windowed_axes(dims[0], self.positions or self.window.positions(dims[0][1:-1])), Axis(dims[1][-1])]

    def multiply_adds(self, node: Node) -> int:
        return known_size(node.dims[:-1]) * math.prod(node.inputs[1].dims)

    def over_time(self, mixed: Collection[Source]) -> TimeUse:
        takes_any_length = set(mixed) == {(0, 1)} and not (self.pads_by_length or self.positions)
        return TimeUse.NEIGHBOURS if takes_any_length else TimeUse.FIXED_LENGTH

    def output_steps(self, steps: Any) -> Any:
        return self.window.count_along(0, steps)

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        return self(padding.masked(0), inputs[1])

    def takes_bias(self, node: Node) -> bool:
        return True

    takes_relu = takes_bias

    def lower(self, at: Site, pooling: Window | None = None) -> Any:
        geometry = Geometry(at.shapes[0][1:], self.window, self.groups, self.positions)
        product = at.outputs[SAVED] = choose_method(at.plan, at.weight(1), geometry, pooling)
        y = product.forward(at.operands[0], at.epilogue)
        if isinstance(product, ThenPooled):
            at.outputs[WINNERS] = product.winners
        return y

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients:
        x, weight = inputs
        return [
            ConvTranspose(self.window, self.groups, fixed_size(x))(dy, weight),
            ConvWeightGradient(self.window, self.groups)(x, dy),
        ]

    def backward(self, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients:
        return ConvGradient().of(inputs, y, dy, 2)


@dataclass(frozen=True)
class ConvThenMaxPool(Primitive):
    """A convolution that can take each pooling window's maximum before it stores. Only the fusion pass makes it."""

    conv: Conv
    pooling: Window

    def axes(self, *dims: Dims) -> list[Axis]:
        convolved = tuple(axis.size for axis in self.conv.axes(*dims))
        return [*windowed_axes(dims[0], self.pooling.positions(convolved[1:-1])), Axis(convolved[-1])]

    def multiply_adds(self, node: Node) -> int:
        return self.conv.multiply_adds(self.conv(*node.inputs[:2]))

    def takes_relu(self, node: Node) -> bool:
        return True

    def lower(self, at: Site) -> Any:
        return self.conv.lower(at, self.pooling)


@dataclass(frozen=True)
class ConvGradient(FusedGradient):
    """With `is_pooled`, it is given the gradient of a `ConvThenMaxPool`, and so can visit only the cells that won."""

    is_pooled: bool = False

    def lower(self, at: Site) -> Any:
        x, _, dy, product = at.operands
        if isinstance(product, ThenPooled) and not self.is_pooled:
            product = product.convolution
        return product.backward(x, dy, at.gradient(1), MAIN in at.used)


@dataclass(frozen=True)
class ConvTranspose(Primitive):
    """The adjoint of the convolution with the same weight whose input has this `size`."""

    window: Window
    groups: int
    size: Shape

    def axes(self, *dims: Dims) -> list[Axis]:
        return [kept(dims[0])[0], *map(Axis, self.size), Axis(dims[1][-2] * self.groups)]

    def multiply_adds(self, node: Node) -> int:
        return known_size(node.inputs[0].dims[:-1]) * math.prod(node.inputs[1].dims)

    def takes_bias(self, node: Node) -> bool:
        return True

    def lower(self, at: Site) -> Any:
        geometry = Geometry(at.shape[1:], self.window, self.groups, at.shapes[0][1:-1])
        y = choose_method(at.plan, at.weight(1), geometry).input_gradient(at.operands[0])
        if (bias := at.epilogue.bias) is None:
            return y
        length = math.lcm(bias.size, 256)
        repeated = at.plan.packed(bias, "repeated", (length,), copies.repeat, 1, bias.value.reshape(-1))
        return at.result_of(copies.add_to_channels, y, repeated)

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients:
        x, weight = inputs
        return [
            Conv(self.window, self.groups, fixed_size(x))(dy, weight),
            ConvWeightGradient(self.window, self.groups)(dy, x),
        ]


@dataclass(frozen=True)
class ConvWeightGradient(Primitive):
    """The gradient of a convolution's weight, from its input and its result's gradient."""

    window: Window
    groups: int

    def axes(self, *dims: Dims) -> list[Axis]:
        return list(map(Axis, (*self.window.kernel, dims[0][-1] // self.groups, dims[1][-1])))

    def sums_batch(self, *dims: Dims) -> bool:
        return True

    def lower(self, at: Site) -> Any:
        (x, dy), into = at.operands, at.total(MAIN, at.shape)
        geometry = Geometry(at.shapes[0][1:], self.window, self.groups, at.shapes[1][1:-1])
        choose_method(at.plan, Computed(into.gradient.reshape(at.shape)), geometry).weight_gradient(x, dy, into)

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients:
        x, gradient = inputs
        return [
            ConvTranspose(self.window, self.groups, fixed_size(x))(gradient, dy),
            Conv(self.window, self.groups, fixed_size(gradient))(x, dy),
        ]
