"""A convolution with one filter for each channel, whose vectors run along the channels."""

import math

from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.kernels import depthwise
from jitnet.products.base import Product
from jitnet.products.geometry import Geometry


class Depthwise(Product):
    def __init__(self, plan: Plan, weight: Parameter, geometry: Geometry) -> None:
        super().__init__(plan, weight)
        self._geometry, self._windows = geometry, (geometry.origins, geometry.taps)
        self._work = plan.capacity * len(geometry.origins) * weight.size

    def forward(self, x: Tensor, bias: Parameter | None = None, rectify: bool = False) -> Tensor:
        x, y = self._geometry.pad(self.plan, x), self.plan.tensor((*self._geometry.positions, self.filters))
        ending = self.ending(bias, rectify)[0], 0.0 if rectify else -math.inf
        self.plan.each(depthwise.gather, x, *self._windows, self.matrix, *ending, y, multiply_adds=self._work)
        return y

    def input_gradient(self, dy: Tensor) -> Tensor:
        dx = self.plan.zeros(self._geometry.padded_shape)
        self.plan.each(depthwise.scatter, dy, *self._windows, self.matrix, dx, multiply_adds=self._work)
        return self._geometry.crop(self.plan, dx)

    def weight_gradient(self, x: Tensor, dy: Tensor) -> None:
        x, sums = self._geometry.pad(self.plan, x), self.plan.gradient_sums(self.weight, self.matrix.shape)
        self.plan.each(depthwise.add_weight_gradient, x, *self._windows, dy, sums, multiply_adds=self._work)
