"""Max and average pooling."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from jitnet import ops
from jitnet.core import checks
from jitnet.core.checks import PerAxis
from jitnet.core.errors import ShapeError
from jitnet.ir.nodes import Node
from jitnet.layers.base import LAYERS, Layer, position_axes, require_positions
from jitnet.ops.functions.convolution import pooled, pooling_window
from jitnet.primitives import pooling
from jitnet.primitives.resampling import Resample, Taps
from jitnet.products.geometry import AdaptiveWindow


class Pool(Layer):
    _axes: ClassVar[int]

    def __init__(
        self, size: PerAxis, *, stride: PerAxis | None = None, padding: PerAxis = 0, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        window = self._window = pooling_window(size, stride, padding, self._axes)
        self.size, self.stride, self.padding = window.kernel, None if stride is None else window.stride, window.before


class MaxPool(Pool):
    """The largest value in each window, for each channel. The stride defaults to the size; leftovers are dropped.

    NaN counts as the largest. Of equal values, the first gets the gradient.
    """

    def _forward(self, x: Node) -> Node:
        return pooled(x, pooling.MaxPool(self._window, self))


class AvgPool(Pool):
    """The mean of each window, for each channel. Padding counts as zeros; leftovers are dropped."""

    def _forward(self, x: Node) -> Node:
        return pooled(x, pooling.AvgPool(self._window))


class _OverPositions(Layer):
    def _check(self, *inputs: Node) -> None:
        require_positions(inputs[0].shape)


@LAYERS.register("global_avg_pool")
class GlobalAvgPool(_OverPositions):
    """The mean over all positions: (*size, channels) to (channels,)."""

    def _forward(self, x: Node) -> Node:
        return ops.mean(x, position_axes(x))


@LAYERS.register("global_max_pool")
class GlobalMaxPool(_OverPositions):
    """The largest value of each channel: (*size, channels) to (channels,). Equal values share the gradient."""

    def _forward(self, x: Node) -> Node:
        return ops.max(x, position_axes(x))


class _AdaptivePool(_OverPositions):
    def __init__(self, size: PerAxis, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.size = checks.sizes("size", size) if isinstance(size, Sequence) else checks.integer("size", size)

    def _check(self, *inputs: Node) -> None:
        super()._check(*inputs)
        if isinstance(self.size, tuple) and len(self.size) != len(inputs[0].shape) - 1:
            raise ShapeError(f"it needs {len(self.size)} axes before the channels.")
        if None in inputs[0].shape:
            raise ShapeError("it needs a fixed length, not None. Use GlobalAvgPool or GlobalMaxPool.")

    def _window_over(self, x: Node) -> AdaptiveWindow:
        return AdaptiveWindow(tuple(np.broadcast_to(self.size, len(x.shape) - 1).tolist()))


@LAYERS.register("adaptive_avg_pool")
class AdaptiveAvgPool(_AdaptivePool):
    """Means over as many windows along each axis as `size` says. Window i of m spans ⌊i n / m⌋ to ⌈(i + 1) n / m⌉."""

    def _forward(self, x: Node) -> Node:
        size = x.shape[:-1]
        return Resample(list(map(Taps.of_means, size, self._window_over(x).spans(size))))(x)


@LAYERS.register("adaptive_max_pool")
class AdaptiveMaxPool(_AdaptivePool):
    """The largest value in each of the windows that `AdaptiveAvgPool` has, as in `MaxPool2D`."""

    def _forward(self, x: Node) -> Node:
        return pooling.MaxPool(self._window_over(x))(x)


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
