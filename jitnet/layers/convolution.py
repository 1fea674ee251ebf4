"""Convolutions and transposed convolutions, in one to three dimensions."""

import math
from typing import Any, ClassVar

from jitnet.core import checks
from jitnet.core.checks import PerAxis, Shape
from jitnet.core.errors import ArgumentError, ShapeError
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.kernels import copies
from jitnet.layers.activations import ActivationLike
from jitnet.layers.base import LAYERS, Backward, positions_in, require_spatial
from jitnet.layers.linear import Linear
from jitnet.layers.norms import BatchNorm
from jitnet.ops.nodes import TimeUse
from jitnet.products.base import bias_gradient
from jitnet.products.convolution import choose_method
from jitnet.products.geometry import Geometry, Window


class _Sliding(Linear):
    _axes: ClassVar[int]
    _named_paddings: ClassVar[tuple[str, ...]] = ("same", "valid")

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
        self.stride = checks.per_axis("stride", stride, self._axes)
        self.dilation = checks.per_axis("dilation", dilation, self._axes)
        self.groups = checks.integer("groups", groups)
        self.padding: Shape | str
        if isinstance(padding, str) and checks.choice("padding", padding, self._named_paddings) != "valid":
            self.padding = padding
        else:
            self.padding = checks.per_axis("padding", 0 if padding == "valid" else padding, self._axes, minimum=0)
        if self.filters % self.groups:
            raise ArgumentError(f"filters ({filters}) must be a multiple of groups ({groups}).")

    def _check(self, shape: Shape) -> None:
        require_spatial(shape, self._axes)
        if shape[-1] % self.groups:
            raise ShapeError(f"its {shape[-1]} channels are not a multiple of groups ({self.groups}).")

    def _open_output_shape(self, *shapes: Shape) -> Shape:
        """Padding counts towards the size of a sample. A sequence of any length counts as one step."""
        output = super()._open_output_shape(*shapes)
        side, (first, *others, channels) = ("input", shapes[0]) if isinstance(self, Conv) else ("output", output)
        size = (first or 1, *others)
        checks.shape(f"its padded {side}", (*self._window_for(size).padded(size), channels))
        return output

    def _window_for(self, size: Shape) -> Window:
        """On the side with the larger `size`. For "same", an odd cell of padding goes at the end."""
        if not isinstance(self.padding, str):
            return Window(self.kernel_size, self.stride, self.dilation, self.padding, self.padding)
        if self.padding == "causal":
            return Window(
                self.kernel_size, self.stride, self.dilation, ((self.kernel_size[0] - 1) * self.dilation[0],), (0,)
            )
        axes = zip(size, self.kernel_size, self.stride, self.dilation, strict=True)
        missing = [max(0, (n - 1) // s * s + (k - 1) * d + 1 - n) for n, k, s, d in axes]
        before = tuple(m // 2 for m in missing)
        after = tuple(m - m // 2 for m in missing)
        return Window(self.kernel_size, self.stride, self.dilation, before, after)


class Conv(_Sliding):
    """Cross-correlation with zero padding: (*size, channels) to (*smaller size, filters).

    Each axis has floor((n + 2 padding − dilation (kernel_size − 1) − 1) / stride) + 1 outputs, or ceil(n / stride)
    with `padding="same"`. Each of the `groups` sees its own share of the channels.
    """

    _can_rectify = True

    def _output_shape(self, *shapes: Shape) -> Shape:
        self._check(shapes[0])
        window = self._window_for(shapes[0][:-1])
        positions = window.positions(shapes[0][:-1])
        if min(positions) < 1:
            raise ShapeError(f"its window spans {window.span}, which is more than the padded input.")
        return (*positions, self.filters)

    def _time_use(self, *shapes: Shape) -> TimeUse:
        pads_by_length = self.padding == "same" and self.stride[0] > 1
        return TimeUse.FIXED_LENGTH if pads_by_length else TimeUse.NEIGHBOURS

    def _output_steps(self, steps: Any) -> Any:
        return self._window_for((1,) * self._axes).positions((steps,) * self._axes)[0]

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        channels = shapes[0][-1] // self.groups
        taps = math.prod(self.kernel_size)
        shape = (self.filters, channels, *self.kernel_size)
        return self._weight_and_bias(shape, channels * taps, self.filters // self.groups * taps, self.filters)

    def _operations(self, *shapes: Shape) -> int:
        return positions_in(self._output_shape(*shapes)) * self._parameters["weight"].size

    def _trace(
        self,
        plan: Plan,
        x: Tensor,
        *,
        rectify: bool = False,
        pooling: Window | None = None,
        norm: BatchNorm | None = None,
    ) -> tuple[Tensor, Backward]:
        geometry = Geometry(x.shape, self._window_for(x.shape[:-1]), self.groups)
        return self._trace_product(
            plan, lambda weight: choose_method(plan, weight, geometry, pooling), x, rectify, norm
        )


class ConvTranspose(_Sliding):
    """The adjoint of a convolution: (*size, channels) to (*larger size, filters).

    Each axis has (n − 1) stride − 2 padding + dilation (kernel_size − 1) + output_padding + 1 outputs, or
    n × stride with `padding="same"`.
    """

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
        self.output_padding = checks.per_axis("output_padding", output_padding, self._axes, minimum=0)
        if self.padding == "same" and any(self.output_padding):
            raise ArgumentError('output_padding cannot go with padding="same", which fixes the output size.')
        if any(extra >= max(s, d) for extra, s, d in zip(self.output_padding, self.stride, self.dilation, strict=True)):
            raise ArgumentError(f"output_padding must be less than the stride or the dilation, got {output_padding}.")

    def _output_shape(self, *shapes: Shape) -> Shape:
        self._check(shapes[0])
        size = shapes[0][:-1]
        if isinstance(self.padding, str):
            return (*(n * s for n, s in zip(size, self.stride, strict=True)), self.filters)
        axes = zip(size, self.stride, self.padding, self._window_for(size).span, self.output_padding, strict=True)
        larger = [(n - 1) * s - 2 * p + span + extra for n, s, p, span, extra in axes]
        if min(larger) < 1:
            raise ShapeError("its padding leaves no output.")
        return (*larger, self.filters)

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        channels = shapes[0][-1]
        filters = self.filters // self.groups
        taps = math.prod(self.kernel_size)
        fan_in = channels // self.groups * max(1, taps / math.prod(self.stride))
        return self._weight_and_bias((channels, filters, *self.kernel_size), fan_in, filters * taps, self.filters)

    def _operations(self, *shapes: Shape) -> int:
        return positions_in(shapes[0]) * self._parameters["weight"].size

    def _trace(self, plan: Plan, x: Tensor) -> tuple[Tensor, Backward]:
        shape, bias = self._output_shape(x.shape), self._parameters.get("bias")
        geometry = Geometry(shape, self._window_for(shape[:-1]), self.groups, x.shape[:-1])
        adjoint = choose_method(plan, self._parameters["weight"], geometry)
        y = adjoint.input_gradient(x)
        if bias is not None:
            unbiased, y = y, plan.tensor(shape)
            repeated = plan.packed(bias, (math.lcm(bias.size, 256),), copies.repeat, 1, bias.value)
            plan.each(copies.add_to_channels, unbiased, repeated, y)

        def backward(dy: Tensor) -> list[Tensor | None]:
            bias_gradient(plan, dy, bias)
            if adjoint.weight.trainable:
                adjoint.weight_gradient(dy, x)
            return [adjoint.forward(dy) if x.needs_gradient else None]

        return y, backward


@LAYERS.register("conv1d")
class Conv1D(Conv):
    __doc__ = f'{Conv.__doc__}\n    With `padding="causal"` the zeros all come first, so no output sees a later step.'
    _named_paddings = ("same", "valid", "causal")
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
