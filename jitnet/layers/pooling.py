"""Max and average pooling."""

import math
from typing import Any, ClassVar

from jitnet.core import checks
from jitnet.core.checks import PerAxis, Shape
from jitnet.core.errors import ArgumentError, ShapeError
from jitnet.engine.operands import Tensor
from jitnet.engine.plan import Plan
from jitnet.layers.base import LAYERS, Backward, Layer, positions_in, require_spatial
from jitnet.layers.padding import masked
from jitnet.ops.nodes import TimeUse
from jitnet.products.geometry import Window
from jitnet.products.pooling import Windows


def whole_window(size: Shape) -> Window:
    """Windows of `size` that lie edge to edge."""
    return Window(size, size, (1,) * len(size), (0,) * len(size), (0,) * len(size))


class Pool(Layer):
    _axes: ClassVar[int]

    def __init__(
        self, size: PerAxis, *, stride: PerAxis | None = None, padding: PerAxis = 0, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.size = checks.per_axis("size", size, self._axes)
        self.stride = None if stride is None else checks.per_axis("stride", stride, self._axes)
        self.padding = checks.per_axis("padding", padding, self._axes, minimum=0)
        if any(2 * pad > length for pad, length in zip(self.padding, self.size, strict=True)):
            raise ArgumentError(f"padding can be at most half the window's size ({size}), got {padding}.")

    @property
    def _window(self) -> Window:
        return Window(self.size, self.stride or self.size, (1,) * self._axes, self.padding, self.padding)

    def _output_shape(self, *shapes: Shape) -> Shape:
        require_spatial(shapes[0], self._axes)
        positions = self._window.positions(shapes[0][:-1])
        if min(positions) < 1:
            raise ShapeError("its window is larger than the padded input.")
        return (*positions, shapes[0][-1])

    def _time_use(self, *shapes: Shape) -> TimeUse:
        return TimeUse.FIXED_LENGTH if self.padding[0] else TimeUse.NEIGHBOURS

    def _output_steps(self, steps: Any) -> Any:
        return self._window.positions((steps,) * self._axes)[0]

    def _operations(self, *shapes: Shape) -> int:
        return math.prod(self._output_shape(*shapes)) * math.prod(self.size)


class MaxPool(Pool):
    """The largest value in each window, for each channel. The stride defaults to the size; leftovers are dropped.

    NaN counts as the largest. Of equal values, the first gets the gradient.
    """

    def _trace(self, plan: Plan, x: Tensor) -> tuple[Tensor, Backward]:
        windows = Windows(plan, self._window, x.shape)
        y, winners = windows.maxima(x)
        plan.notes[self] = windows, winners
        return y, lambda dy: [windows.to_winners(dy, winners)]


class AvgPool(Pool):
    """The mean of each window, for each channel. Padding counts as zeros; leftovers are dropped."""

    def _trace(self, plan: Plan, x: Tensor) -> tuple[Tensor, Backward]:
        windows = Windows(plan, self._window, x.shape)
        scale = 1 / math.prod(self.size)
        return windows.sums(x, scale), lambda dy: [windows.spread(dy, scale)]


@LAYERS.register("global_avg_pool")
class GlobalAvgPool(Layer):
    """The mean over all positions: (*size, channels) to (channels,)."""

    def _output_shape(self, *shapes: Shape) -> Shape:
        if len(shapes[0]) < 2:
            raise ShapeError("it needs at least one axis before the channels.")
        return shapes[0][-1:]

    def _time_use(self, *shapes: Shape) -> TimeUse:
        return TimeUse.ALL_STEPS

    def _output_steps(self, steps: Any) -> None:
        return None

    def _trace(self, plan: Plan, x: Tensor) -> tuple[Tensor, Backward]:
        windows = Windows(plan, whole_window(x.shape[:-1]), x.shape)
        scale = 1 / positions_in(x.shape[1:] if x.lengths else x.shape)
        y = windows.sums(masked(plan, x, x.lengths, divides=True), scale).reshaped(x.shape[-1:])
        return y, lambda dy: [masked(plan, windows.spread(dy, scale), x.lengths, divides=True)]


@LAYERS.register("max_pool1d")
class MaxPool1D(MaxPool):
    __doc__ = MaxPool.__doc__
    _axes = 1


@LAYERS.register("max_pool2d")
class MaxPool2D(MaxPool):
    __doc__ = MaxPool.__doc__
    _axes = 2


@LAYERS.register("max_pool3d")
class MaxPool3D(MaxPool):
    __doc__ = MaxPool.__doc__
    _axes = 3


@LAYERS.register("avg_pool1d")
class AvgPool1D(AvgPool):
    __doc__ = AvgPool.__doc__
    _axes = 1


@LAYERS.register("avg_pool2d")
class AvgPool2D(AvgPool):
    __doc__ = AvgPool.__doc__
    _axes = 2


@LAYERS.register("avg_pool3d")
class AvgPool3D(AvgPool):
    __doc__ = AvgPool.__doc__
    _axes = 3
