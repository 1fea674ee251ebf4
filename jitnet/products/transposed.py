"""A product with a weight that is stored transposed, as PyTorch stores a dense layer's."""

import numpy as np

from jitnet.core.checks import Shape
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.kernels.product import Tables
from jitnet.kernels.tiles.base import Tile
from jitnet.products.base import NO_EPILOGUE, Epilogue, Product
from jitnet.products.matmul import by_weight


class Transposed(Product):
    """Y = X Wᵀ for a weight (filters, depth). Each pass is the opposite pass of the product with W itself."""

    def __init__(self, plan: Plan, weight: Parameter, shape: Shape) -> None:
        super().__init__(plan, weight)
        self._adjoint = by_weight(plan, weight, (*shape[:-1], len(self.matrix)))
        self.work = self._adjoint.work

    def forward(self, x: Tensor, epilogue: Epilogue = NO_EPILOGUE) -> Tensor:
        return self._adjoint.by_transpose(x, epilogue)

    def input_gradient(self, dy: Tensor) -> Tensor:
        return self._adjoint.forward(dy)

    def weight_gradient(self, x: Tensor, dy: Tensor, into: Parameter) -> None:
        self._adjoint.weight_gradient(dy, x, into)

    # For kernels that call a tile themselves, as in `Tiled`

    def tile(self) -> Tile:
        return self._adjoint.tile(transposed=True)

    def tables(self, tile: Tile, transposed: bool) -> Tables:
        return self._adjoint.tables(tile, not transposed)

    def packed(self, tile: Tile, panels: np.ndarray, transposed: bool) -> np.ndarray:
        return self._adjoint.packed(tile, panels, not transposed)
