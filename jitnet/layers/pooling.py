"""Max and average pooling."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from jitnet import ops
from jitnet.core import checks
from jitnet.core.checks import PerAxis, Shape
from jitnet.core.errors import ArgumentError, ShapeError
from jitnet.engine.operands import Tensor
from jitnet.engine.plan import Plan
from jitnet.layers.base import LAYERS, Backward, Expression, Layer, position_axes, require_positions, require_spatial
from jitnet.ops.nodes import Node, TimeUse
from jitnet.ops.primitives.resampling import Resample, Taps
from jitnet.products.geometry import Window
from jitnet.products.pooling import Windows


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


class _OverPositions(Expression):
    def _check(self, *shapes: Shape) -> None:
        require_positions(shapes[0])


@LAYERS.register("global_avg_pool")
class GlobalAvgPool(_OverPositions):
    """The mean over all positions: (*size, channels) to (channels,)."""

    def _equivalent(self, x: Node) -> Node:
        return ops.mean(x, position_axes(x))


@LAYERS.register("global_max_pool")
class GlobalMaxPool(_OverPositions):
    """The largest value of each channel: (*size, channels) to (channels,). Equal values share the gradient."""

    def _equivalent(self, x: Node) -> Node:
        return ops.max(x, position_axes(x))


class _AdaptivePool(_OverPositions):
    def __init__(self, size: PerAxis, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.size = checks.sizes("size", size) if isinstance(size, Sequence) else checks.integer("size", size)

    def _check(self, *shapes: Shape) -> None:
        super()._check(*shapes)
        if isinstance(self.size, tuple) and len(self.size) != len(shapes[0]) - 1:
            raise ShapeError(f"it needs {len(self.size)} axes before the channels.")
        if None in shapes[0]:
            raise ShapeError("it needs a fixed length, not None. Use GlobalAvgPool or GlobalMaxPool.")

    def _windows(self, x: Node) -> list[Taps]:
        """For each axis, with the weights of a mean. A window that is shorter than others repeats its last cell."""
        windows = []
        for length, size in zip(x.shape, np.broadcast_to(self.size, len(x.shape) - 1), strict=False):
            first, end = np.arange(size)[:, None] * length // size, -(-np.arange(1, size + 1)[:, None] * length // size)
            cells = first + np.arange((end - first).max())
            windows.append(Taps(length, np.minimum(cells, end - 1), (cells < end) / (end - first)))
        return windows


@LAYERS.register("adaptive_avg_pool")
class AdaptiveAvgPool(_AdaptivePool):
    """Means over as many windows along each axis as `size` says. Window i of m spans ⌊i n / m⌋ to ⌈(i + 1) n / m⌉."""

    def _equivalent(self, x: Node) -> Node:
        return Resample(self._windows(x))(x)


@LAYERS.register("adaptive_max_pool")
class AdaptiveMaxPool(_AdaptivePool):
    """The largest value in each of the windows that `AdaptiveAvgPool` has, as in `MaxPool2D`."""

    def _expand(self, inputs: tuple[Node, ...], shape: Shape) -> Node:
        return Node(self, inputs, shape)

    def _equivalent(self, x: Node) -> Node:
        for axis, windows in enumerate(self._windows(x), 1):
            x = ops.max(ops.take(x, windows.cells, axis), axis + 1)
        return x

    def _trace(self, plan: Plan, x: Tensor) -> tuple[Tensor, Backward]:
        spans = [np.c_[each.cells[:, 0], each.cells[:, -1] + 1] for each in self._windows(Node(None, (), x.shape))]
        windows = Windows(plan, spans, x.shape)
        y, winners = windows.maxima(x)
        return y, lambda dy: [windows.to_winners(dy, winners)]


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
