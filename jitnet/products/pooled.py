"""A convolution and the max pooling after it, as one product (see `kernels.pooled_product`)."""

import numpy as np

from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter
from jitnet.kernels import pooled_product
from jitnet.kernels.pooled_product import CELLS, PoolingRoutine
from jitnet.kernels.product import Tables
from jitnet.products.base import Product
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
        self._product, self._windows = product, windows

    def forward(self, x: Tensor, bias: Parameter | None = None, rectify: bool = False) -> Tensor:
        y, self._winners = self._windows.maxima(self._product.forward(x, bias, rectify))
        return y

    def input_gradient(self, dy: Tensor) -> Tensor:
        return self._product.input_gradient(self._windows.to_winners(dy, self._winners))

    def weight_gradient(self, x: Tensor, dy: Tensor) -> None:
        self._product.weight_gradient(x, self._windows.to_winners(dy, self._winners))

    def backward(self, x: Tensor, dy: Tensor) -> Tensor | None:
        return self._product.backward(x, self._windows.to_winners(dy, self._winners))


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

    def forward(self, x: Tensor, bias: Parameter | None = None, rectify: bool = False) -> Tensor:
        if not self._in_registers:
            return super().forward(x, bias, rectify)
        plan, shape, x = self.plan, self._windows.pooled_shape, self._direct.geometry.pad(self.plan, x)
        y, self._winners, tables = plan.tensor(shape), plan.tensor(shape, np.int32), self._tables(x)
        packed = self._direct.packed(plan.float_tile, tables.panels)
        given = (PoolingRoutine.address(plan.dtype), x, tables, packed, *self.ending(bias, rectify))
        plan.each(pooled_product.multiply_and_pool, *given, y, self._winners, multiply_adds=self._work)
        return y

    def backward(self, x: Tensor, dy: Tensor) -> Tensor | None:
        if not self._is_sparse:
            return super().backward(x, dy)
        plan, tile, sparse = self.plan, self.plan.float_tile, SparseBackward(self._direct, self._positions)
        if self.weight.trainable and self._is_thin:
            padded, block = self._direct.geometry.pad(plan, x), plan.scratch(_WINDOWS * CELLS, tile.panel_width)
            given = (tile.address(), padded, self._tables(padded), block, dy, self._winners)
            sums, rows = plan.gradient_sums(self.weight, self.matrix.shape), np.arange(len(self.matrix)) * self.filters
            plan.each(pooled_product.add_weight_gradient, *given, sums, rows, multiply_adds=self._work)
        elif self.weight.trainable:
            sparse.weight_gradient(x, dy, self._winners)
        return sparse.input_gradient(dy, self._winners) if x.needs_gradient else None
