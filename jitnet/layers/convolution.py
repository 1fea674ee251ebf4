"""Convolutions and transposed convolutions, in one to three dimensions."""

import math
from typing import Any, ClassVar

from jitnet.core import checks
from jitnet.core.checks import PerAxis, Shape
from jitnet.core.errors import ArgumentError
from jitnet.engine.parameters import Parameter
from jitnet.ir.nodes import Node
from jitnet.layers.activations import ActivationLike
from jitnet.layers.base import LAYERS
from jitnet.layers.linear import Linear
from jitnet.ops.functions.convolution import Sliding


class _Convolution(Linear):
    _axes: ClassVar[int]
    _is_transposed: ClassVar[bool] = False

    def __init__(
        self,
        filters: int,
        kernel_size: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        activation: ActivationLike = None,
        init: str = "he",
        name: str | None = None,
    ) -> None:
        super().__init__(bias, activation, init, name)
        self.filters = checks.integer("filters", filters)
        self.kernel_size = checks.per_axis("kernel_size", kernel_size, self._axes)
        sliding = self._sliding = Sliding.of(
            self.kernel_size, stride, padding, dilation, groups, is_transposed=self._is_transposed
        )
        self.stride, self.padding, self.dilation, self.groups = (
            sliding.stride,
            sliding.padding,
            sliding.dilation,
            sliding.groups,
        )
        if self.filters % self.groups:
            raise ArgumentError(f"filters ({filters}) must be a multiple of groups ({groups}).")

    def _check(self, *inputs: Node) -> None:
        self._sliding.check_input(inputs[0], is_transposed=self._is_transposed)


class Conv(_Convolution):
    """Cross-correlation with zero padding: (*size, channels) to (*smaller size, filters).

    Each axis has floor((n + 2 padding − dilation (kernel_size − 1) − 1) / stride) + 1 outputs, or ceil(n / stride)
    with `padding="same"`. Each of the `groups` sees its own share of the channels.
    """

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        channels = shapes[0][-1] // self.groups
        taps = math.prod(self.kernel_size)
        shape = (self.filters, channels, *self.kernel_size)
        return self._weight_and_bias(shape, channels * taps, self.filters // self.groups * taps, self.filters)

    def _forward(self, x: Node, weight: Node, bias: Node | None = None) -> Node:
        return self._finished(self._sliding.convolved(x, weight), bias)


class ConvTranspose(_Convolution):
    """The adjoint of a convolution: (*size, channels) to (*larger size, filters).

    Each axis has (n − 1) stride − 2 padding + dilation (kernel_size − 1) + output_padding + 1 outputs, or
    n × stride with `padding="same"`.
    """

    _is_transposed = True

    def __init__(
        self,
        filters: int,
        kernel_size: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        output_padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        activation: ActivationLike = None,
        init: str = "he",
        name: str | None = None,
    ) -> None:
        geometry: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        super().__init__(filters, kernel_size, **geometry, bias=bias, activation=activation, init=init, name=name)
        self.output_padding = self._sliding.checked_output_padding(output_padding)

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        channels = shapes[0][-1]
        filters = self.filters // self.groups
        taps = math.prod(self.kernel_size)
        fan_in = channels // self.groups * max(1, taps / math.prod(self.stride))
        return self._weight_and_bias((channels, filters, *self.kernel_size), fan_in, filters * taps, self.filters)

    def _forward(self, x: Node, weight: Node, bias: Node | None = None) -> Node:
        return self._finished(self._sliding.transposed(x, weight, self.output_padding), bias)


@LAYERS.register("conv1d")
class Conv1D(Conv):
    __doc__ = f'{Conv.__doc__}\n    With `padding="causal"` the zeros all come first, so no output sees a later step.'
    _axes = 1


@LAYERS.register("conv2d")
class Conv2D(Conv):
    __doc__ = Conv.__doc__
    _axes = 2


@LAYERS.register("conv3d")
class Conv3D(Conv):
    __doc__ = Conv.__doc__
    _axes = 3


@LAYERS.register("conv_transpose1d")
class ConvTranspose1D(ConvTranspose):
    __doc__ = ConvTranspose.__doc__
    _axes = 1


@LAYERS.register("conv_transpose2d")
class ConvTranspose2D(ConvTranspose):
    __doc__ = ConvTranspose.__doc__
    _axes = 2


@LAYERS.register("conv_transpose3d")
class ConvTranspose3D(ConvTranspose):
    __doc__ = ConvTranspose.__doc__
    _axes = 3
