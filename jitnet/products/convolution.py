"""The one place that chooses a convolution's method."""

from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.kernels import pooled_product
from jitnet.kernels.pooled_product import CELLS
from jitnet.kernels.winograd import convolve
from jitnet.products import pooled, winograd
from jitnet.products.base import Product
from jitnet.products.depthwise import Depthwise
from jitnet.products.direct import Direct
from jitnet.products.geometry import Geometry, Window
from jitnet.products.matmul import by_weight
from jitnet.products.pooling import Windows
from jitnet.products.sparse import SparseBackward


def choose_method(plan: Plan, weight: Parameter, geometry: Geometry, pooling: Window | None = None) -> Product:
    """With `pooling`, the product ends in max pooling over those windows."""
    filters = weight.value.shape[-1]
    method: Product
    if 1 < geometry.groups == geometry.channels == filters:
        method = Depthwise(plan, weight, geometry)
    elif geometry.groups == 1 and geometry.window == Window.pointwise(len(geometry.positions)) and not pooling:
        method = by_weight(plan, weight, geometry.shape)
    elif plan.can_divide(convolve) and (side := winograd.best_side(plan, filters, geometry)):
        method = winograd.Winograd(plan, weight, geometry, side)
    else:
        method = Direct(plan, weight, geometry)
    if not pooling:
        return method
    windows = Windows(plan, pooling, (*geometry.positions, filters))
    if not (
        isinstance(method, Direct) and pooling.lies_edge_to_edge and plan.can_run(pooled_product.multiply_and_pool)
    ):
        return pooled.ThenPooled(method, windows)
    fits_the_routine, depth = type(method) is Direct and len(windows.taps) == CELLS, len(method.matrix)
    return pooled.Pooled(
        method,
        windows,
        in_registers=fits_the_routine and depth <= pooled.MOST_DEPTH,
        is_sparse=SparseBackward.pays(method, len(windows.taps)),
        is_thin=fits_the_routine and depth * CELLS <= pooled.THIN_VECTORS * min(plan.float_tile.lanes, filters),
    )
