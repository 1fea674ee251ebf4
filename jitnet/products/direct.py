"""A convolution as one matrix product, in which a row of X is a window of x, read where it lies."""

import numpy as np

from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.products.base import NO_EPILOGUE, Epilogue
from jitnet.products.geometry import Geometry
from jitnet.products.tiled import Tiled


class Direct(Tiled):
    def __init__(self, plan: Plan, weight: Parameter, geometry: Geometry) -> None:
        x_depth = np.add.outer(geometry.taps, np.arange(geometry.channels // geometry.groups)).reshape(-1)
        origins = geometry.origins.reshape(geometry.positions)
        super().__init__(plan, weight, geometry.padded_shape, origins, x_depth, geometry.groups)
        self.geometry = geometry

    def forward(self, x: Tensor, epilogue: Epilogue = NO_EPILOGUE) -> Tensor:
        return super().forward(self.geometry.pad(self.plan, x), epilogue)

    def weight_gradient(self, x: Tensor, dy: Tensor, into: Parameter) -> None:
        super().weight_gradient(self.geometry.pad(self.plan, x), dy, into)

    def input_gradient(self, dy: Tensor) -> Tensor:
        plan, window = self.plan, self.geometry.window
        covered = tuple(count * stride for count, stride in zip(self.geometry.positions, window.stride, strict=True))
        if window.kernel == window.span == window.stride and covered == self.shape[:-1]:  # each cell is written once
            return self.geometry.crop(plan, super().input_gradient(dy))
        dx = plan.zeros(self.shape)
        self._multiply(dy, dx, NO_EPILOGUE, transposed=True, overlaps=True)
        return self.geometry.crop(plan, dx)

    def _order_of_writing(self) -> np.ndarray:
        order, window = np.arange(self.rows), self.geometry.window
        if self.channels % self.panel_width and window.span[-1] > window.stride[-1]:
            # Adding into cells that straddle the previous row's store stalls the core, so keep neighbours apart.
            return order.reshape(-1, self.geometry.positions[-1]).T.reshape(-1)
        return order
