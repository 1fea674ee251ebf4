"""A 3-D convolution as 2-D ones: the planes that one plane of the output reads lie side by side, as channels."""

import numpy as np

from jitnet.engine.operands import Tensor
from jitnet.engine.plan import Plan
from jitnet.kernels import winograd
from jitnet.kernels.winograd_transforms import OUTSIDE
from jitnet.products.geometry import Geometry


class Planes:
    """A stacked sample has the `shape` (planes, height, width, taps × channels). An image is one plane with one tap."""

    def __init__(self, geometry: Geometry) -> None:
        self._plain_shape, window = geometry.shape, geometry.window
        *outer, height, width, self._channels = geometry.shape
        self._sources = np.zeros((1, 1), np.int64)
        if outer:
            first = np.arange(geometry.positions[0]) * window.stride[0] - window.before[0]
            read = np.add.outer(first, np.arange(window.kernel[0]) * window.dilation[0])
            self._sources = np.where((read >= 0) & (read < outer[0]), read, OUTSIDE)
        planes, self.taps = self._sources.shape
        self.shape = (planes, height, width, self.taps * self._channels)
        self._is_as_it_lies = self.taps == 1 and np.array_equal(self._sources[:, 0], np.arange(*outer or [1]))

    def stack(self, plan: Plan, x: Tensor) -> Tensor:
        if self._is_as_it_lies:
            return x
        stacked = plan.tensor(self.shape)
        plan.each(winograd.stack_planes, x, self._sources, self._channels, stacked)
        return stacked

    def zeros(self, plan: Plan) -> Tensor:
        return plan.zeros(self._plain_shape if self._is_as_it_lies else self.shape)

    def unstack(self, plan: Plan, stacked: Tensor) -> Tensor:
        """The adjoint of `stack`."""
        if self._is_as_it_lies:
            return stacked
        x = plan.zeros(self._plain_shape)
        plan.each(winograd.add_to_planes, stacked, self._sources, self._channels, x)
        return x
