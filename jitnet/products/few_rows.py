"""A product with so few rows that packing the weight would cost more than the tile saves."""

import numpy as np

from jitnet.engine.operands import HERE, Tensor
from jitnet.kernels import few_rows
from jitnet.kernels.finishing import finish
from jitnet.products.base import NO_EPILOGUE, Epilogue
from jitnet.products.tiled import Rows

MOST_ROWS = 4


class FewRows(Rows):
    def forward(self, x: Tensor, epilogue: Epilogue = NO_EPILOGUE) -> Tensor:
        y, blocks = self.plan.tensor(self.output_shape), -(-self.filters // few_rows.COLUMNS)
        given = (x, self.matrix, epilogue.for_tile(self.plan.dtype)[0], epilogue.floor, y)
        self.plan.across(few_rows.multiply, blocks, HERE, *given, multiply_adds=self.work)
        return self._finished(y, epilogue)

    def by_transpose(self, dy: Tensor, epilogue: Epilogue = NO_EPILOGUE) -> Tensor:
        dx, rows = self.plan.tensor(self.shape), len(self.matrix)
        given = (dy, self.matrix, epilogue.for_tile(self.plan.dtype)[0], epilogue.floor, dx)
        self.plan.across(few_rows.multiply_transposed, rows, HERE, *given, multiply_adds=self.work)
        return self._finished(dx, epilogue)

    def _finished(self, y: Tensor, epilogue: Epilogue) -> Tensor:
        if (finishing := epilogue.finishing(self.plan)).routine:
            self.plan.each(finish, finishing, np.zeros(1, np.int64), y)
        return y
