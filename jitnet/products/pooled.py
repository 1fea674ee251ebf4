"""A convolution and the max pooling after it, as one product (see `kernels.pooled_product`)."""

import numpy as np

from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter
from jitnet.kernels import pooled_product
from jitnet.kernels.pooled_product import CELLS, PoolingRoutine
from jitnet.kernels.product import Tables
from jitnet.products.base import NO_EPILOGUE, Epilogue, Product
from jitnet.products.direct import Direct
from jitnet.products.pooling import Windows
from jitnet.products.sparse import SparseBackward

_WINDOWS = 48  # at a time
MOST_DEPTH = 64  # beyond this, pooling is little of the work, and the ordinary tile has the better shape
THIN_VECTORS = 8  # of dense multiply-adds, which take as long as listing one value and adding its window


class ThenPooled(Product):
    """Any method, and then the pooling by itself."""

    def __init__(self, product: Product, windows: Windows) -> None:
        super().__init__(product.plan, product.weight)
        self.convolution, self._windows = product, windows

    def forward(self, x: Tensor, epilogue: Epilogue = NO_EPILOGUE) -> Tensor:
        y, self.winners = self._windows.maxima(self.convolution.forward(x, epilogue))
        return y

    def input_gradient(self, dy: Tensor) -> Tensor:
        return self.convolution.input_gradient(self._windows.to_winners(dy, self.winners))

    def weight_gradient(self, x: Tensor, dy: Tensor, into: Parameter) -> None:
        self.convolution.weight_gradient(x, self._windows.to_winners(dy, self.winners), into)

    def backward(self, x: Tensor, dy: Tensor, into: Parameter | None, needs_dx: bool) -> Tensor | None:
        return self.convolution.backward(x, self._windows.to_winners(dy, self.winners), into, needs_dx)


class Pooled(ThenPooled):
    """For windows that lie edge to edge.

    Args:
        in_registers: Whether the forward pass pools before it stores.
        is_sparse: Whether the backward pass visits only the cells that won.
        is_thin: Whether, even so, the weight's gradient is a dense product, with zeros for those that lost.
    """

    def __init__(self, direct: Direct, windows: Windows, *, in_registers: bool, is_sparse: bool, is_thin: bool) -> None:
        super().__init__(direct, windows)
        self._direct, self._in_registers, self._is_sparse, self._is_thin = direct, in_registers, is_sparse, is_thin
        self._positions = (windows.windows[:, :1] + windows.taps) // self.filters
        self._work = self.plan.capacity * self._positions.size * self.matrix.size

    def _tables(self, padded: Tensor) -> Tables:
        direct, samples = self._direct, self.plan.share
        x_rows = np.add.outer(np.arange(samples) * padded.size, direct.origins[self._positions]).reshape(-1)
        y_rows = np.arange(len(x_rows) // CELLS) * self.filters
        tables = direct.tables(self.plan.float_tile)
        return tables._replace(x_rows=x_rows, y_rows=y_rows, samples=samples, row_block=_WINDOWS)

    def forward(self, x: Tensor, epilogue: Epilogue = NO_EPILOGUE) -> Tensor:
        if not self._in_registers:
            return super().forward(x, epilogue)
        plan, shape, x = self.plan, self._windows.pooled_shape, self._direct.geometry.pad(self.plan, x)
        y, self.winners, tables = plan.tensor(shape), plan.tensor(shape, np.int32), self._tables(x)
        packed = self._direct.packed(plan.float_tile, tables.panels)
        given = (PoolingRoutine.address(plan.dtype), x, tables, packed, *epilogue.for_tile(self.plan.dtype))
        plan.each(pooled_product.multiply_and_pool, *given, y, self.winners, multiply_adds=self._work)
        return y

    def backward(self, x: Tensor, dy: Tensor, into: Parameter | None, needs_dx: bool) -> Tensor | None:
        if not self._is_sparse:
            return super().backward(x, dy, into, needs_dx)
        plan, tile, sparse = self.plan, self.plan.float_tile, SparseBackward(self._direct, self._positions)
        if into and self._is_thin:
            padded, block = self._direct.geometry.pad(plan, x), plan.scratch(_WINDOWS * CELLS, tile.panel_width)
            given = (tile.address(), padded, self._tables(padded), block, dy, self.winners)
            sums, rows = plan.gradient_sums(into, self.matrix.shape), np.arange(len(self.matrix)) * self.filters
            plan.each(pooled_product.add_weight_gradient, *given, sums, rows, multiply_adds=self._work)
        elif into:
            sparse.weight_gradient(x, dy, self.winners, into)
        return sparse.input_gradient(dy, self.winners) if needs_dx else None
