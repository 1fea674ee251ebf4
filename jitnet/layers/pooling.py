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
from jitnet.ops.primitives.arrangement import reshaped, with_ones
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
        if None in shapes[0] and np.ravel(self.size)[0] > 1:
            raise ShapeError("it needs a fixed length, not None.")

    def _windows(self, x: Node) -> tuple[Node, Any]:
        """With the cells of each window on an axis after its own, and for each cell 1, or 0 if it is a repeat."""
        counted = np.ones(1)
        for axis, size in reversed(list(enumerate(np.broadcast_to(self.size, len(x.shape) - 1).tolist(), 1))):
            length = x._dims[axis]
            if size == 1 or length % size == 0:
                x = (
                    with_ones(x, axis)
                    if size == 1
                    else reshaped(x, (*x._dims[:axis], size, length // size, *x._dims[axis + 1 :]))
                )
                counted = counted[None, None]
                continue
            first, last = np.arange(size) * length // size, -(-np.arange(1, size + 1) * length // size) - 1
            cells = first[:, None] + np.arange((last - first).max() + 1)
            x, counted = (
                ops.take(x, np.minimum(cells, last[:, None]), axis),
                np.multiply.outer(cells <= last[:, None], counted),
            )
        return x, counted


@LAYERS.register("adaptive_avg_pool")
class AdaptiveAvgPool(_AdaptivePool):
    """Means over as many windows along each axis as `size` says. Window i of m spans ⌊i n / m⌋ to ⌈(i + 1) n / m⌉."""

    def _equivalent(self, x: Node) -> Node:
        windows, counted = self._windows(x)
        axes = tuple(range(2, len(windows._dims) - 1, 2))
        shares = counted / counted.mean(tuple(axis - 1 for axis in axes), keepdims=True)
        return ops.mean(windows if counted.all() else windows * shares, axes)


@LAYERS.register("adaptive_max_pool")
class AdaptiveMaxPool(_AdaptivePool):
    """The largest value in each of the windows that `AdaptiveAvgPool` has. Equal values share the gradient."""

    def _equivalent(self, x: Node) -> Node:
        windows, counted = self._windows(x)
        axes = tuple(range(2, len(windows._dims) - 1, 2))
        return ops.max(windows if counted.all() else ops.where(counted, windows, -math.inf), axes)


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
