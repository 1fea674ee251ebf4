"""A convolution before max pooling whose windows lie edge to edge (see `kernels.pooled_product`)."""

import numpy as np

from jitnet.core.checks import Shape
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.products import Convolution, finish
from jitnet.engine.sparse import SparseBackward
from jitnet.kernels import pooled_product
from jitnet.kernels.pooled_product import CELLS, PoolingTile
from jitnet.kernels.product import Tables

_WINDOWS = 48  # at a time
_MOST_DEPTH = 64  # beyond this, pooling is little of the work, and the ordinary tile has the better shape
_THIN_VECTORS = 8  # of dense multiply-adds, which take as long as listing one value and adding its window


class PooledProduct:
    def __init__(self, product: Convolution, windows: np.ndarray, taps: np.ndarray) -> None:
        """`windows` and `taps` are the pooling's tables."""
        self.product = product
        self.plan = product.plan
        self.cells = len(taps)
        depth = len(product.matrix)
        self.positions = (windows[:, :1] + taps) // product.filters
        self.work = self.plan.capacity * self.positions.size * product.matrix.size
        is_plain = type(product) is Convolution and not product.is_depthwise and self.cells == CELLS
        self.suits_forward = is_plain and depth <= _MOST_DEPTH
        self.suits_backward = SparseBackward.pays(product, self.cells)
        lanes = min(self.plan.device.lanes(self.plan.dtype), product.filters)
        self._is_thin = is_plain and depth * CELLS <= _THIN_VECTORS * lanes

    def _tables(self, padded: Tensor) -> Tables:
        product, samples = self.product, self.plan.share
        x_rows = np.add.outer(np.arange(samples) * padded.size, product.origins[self.positions]).reshape(-1)
        y_rows = np.arange(len(x_rows) // CELLS) * product.filters
        return product.gather_tables()._replace(x_rows=x_rows, y_rows=y_rows, samples=samples, row_block=_WINDOWS)

    def maxima(self, x: Tensor, bias: Parameter | None, rectify: bool, shape: Shape) -> tuple[Tensor, Tensor]:
        plan, product, x = self.plan, self.product, self.product.pad(x)
        y = plan.tensor(shape)
        winners = plan.tensor(shape, np.int32)
        tables = self._tables(x)
        given = (
            PoolingTile.address(plan.dtype),
            x,
            tables,
            product.packed(tables, False),
            *finish(plan, bias, rectify),
        )
        plan.each(pooled_product.multiply_and_pool, *given, y, winners, multiply_adds=self.work)
        return y, winners

    def backward(self, x: Tensor, dy: Tensor, winners: Tensor) -> Tensor | None:
        plan = self.plan
        product = self.product
        sparse = SparseBackward(self.product, self.positions)
        if product.weight.trainable and self._is_thin:
            padded = product.pad(x)
            sums = plan.gradient_sums(product.weight, product.matrix.shape)
            given = (
                product.tile,
                padded,
                self._tables(padded),
                plan.scratch(_WINDOWS * CELLS, product.panel_width),
                dy,
                winners,
            )
            rows = np.arange(len(product.matrix)) * product.filters
            plan.each(pooled_product.add_weight_gradient, *given, sums, rows, multiply_adds=self.work)
        elif product.weight.trainable:
            sparse.weight_gradient(x, dy, winners)
        return sparse.input_gradient(dy, winners) if x.needs_gradient else None
