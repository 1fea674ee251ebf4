"""A product with so few rows that packing the weight would cost more than the tile saves."""

import math

from jitnet.engine.operands import HERE, Tensor
from jitnet.engine.parameters import Parameter
from jitnet.kernels import few_rows
from jitnet.products.tiled import Rows

MOST_ROWS = 4


class FewRows(Rows):
    def forward(self, x: Tensor, bias: Parameter | None = None, rectify: bool = False) -> Tensor:
        y, blocks = self.plan.tensor(self.output_shape), -(-self.filters // few_rows.COLUMNS)
        given = (x, self.matrix, self.ending(bias, rectify)[0], 0.0 if rectify else -math.inf, y)
        self.plan.across(few_rows.multiply, blocks, HERE, *given, multiply_adds=self.work)
        return y

    def by_transpose(self, dy: Tensor, bias: Parameter | None = None, rectify: bool = False) -> Tensor:
        dx, rows = self.plan.tensor(self.shape), len(self.matrix)
        given = (dy, self.matrix, self.ending(bias, rectify)[0], 0.0 if rectify else -math.inf, dx)
        self.plan.across(few_rows.multiply_transposed, rows, HERE, *given, multiply_adds=self.work)
        return dx
