"""Tables and calls for a convolution's backward pass behind max pooling (see `kernels.behind_pooling`)."""

import itertools
import math

import numpy as np

from jitnet.core import cpu
from jitnet.engine.memory import equal_parts, round_up
from jitnet.engine.operands import HERE, Tensor
from jitnet.engine.products import Convolution
from jitnet.engine.windows import Window
from jitnet.kernels import behind_pooling, copies

_FEWEST_CELLS = 4  # in a pooling window; with fewer, the dense product is as fast
_FEWEST_WINDOWS = 32  # for each lane, to pay for reading and writing its sums
_LIST_ENTRIES = 4096  # made at a time, to stay in cache


class SparseBackward:
    @staticmethod
    def pays(product: Convolution, pool: Window) -> bool:
        cells, plan = math.prod(pool.kernel), product.plan
        lie_edge_to_edge = pool.kernel == pool.stride and not any(pool.before)
        is_simple = lie_edge_to_edge and product.groups == 1 and product.weight not in plan.shared
        return is_simple and cells >= _FEWEST_CELLS and plan.share * product.rows >= _FEWEST_WINDOWS * cells

    def __init__(self, product: Convolution, windows: np.ndarray, taps: np.ndarray) -> None:
        """`windows` and `taps` are the pooling's tables."""
        self.product, self.plan, self.filters = product, product.plan, product.filters
        self.lanes = cpu.vector_unit().lanes(self.plan.dtype.itemsize)
        self.row_sums = behind_pooling.RowSums.address(self.plan.dtype)
        # For each cell of each pooling window, the offset in x of the convolution's window
        self.origins = product.origins[(windows[:, :1] + taps) // self.filters]

        pieces, places, self.row_length = [], [], 0
        for first, last in product.adjacent_rows():
            vectors = -(-(last - first) // self.lanes)
            step = equal_parts(vectors, behind_pooling.MOST_VECTORS) * self.lanes
            for start, stop in itertools.pairwise([*range(first, last, step), last]):
                pieces.append((product.x_depth[start], self.row_length, stop - start))
                places.append(self.row_length + np.arange(stop - start))
                self.row_length += round_up(stop - start, self.lanes)
        self.pieces, self.places = np.array(pieces), np.concatenate(places)
        # A piece's last vector may reach beyond the sample.
        self.slack = self.lanes if self.row_length > len(self.places) else 0

    def _lists(self, count: int, length: int) -> behind_pooling.Lists:
        plan, stride = self.plan, length | 1  # an odd stride spreads the lists over the cache's sets
        scratch = (
            plan.scratch(count, stride),
            plan.scratch(count, stride, dtype=np.int64),
            plan.scratch(count, dtype=np.int64),
        )
        return behind_pooling.Lists(*scratch)  # type: ignore[arg-type]

    def weight_gradient(self, x: Tensor, dy: Tensor, winners: Tensor) -> None:
        plan, product, windows = self.plan, self.product, len(self.origins)
        sums = plan.lane_sums((self.filters, self.row_length))
        lists = self._lists(self.filters, min(256, max(64, _LIST_ENTRIES // self.filters)))
        tables = (self.origins[:, 0].copy(), self.origins[0] - self.origins[0, 0], self.pieces)
        arguments = (
            product.pad(x, self.slack),
            dy,
            winners,
            *tables,
            lists,
            sums,
            np.arange(self.filters) * self.row_length,
        )
        plan.each(
            behind_pooling.add_weight_gradient, self.row_sums, *arguments, fewest_samples=-(-_FEWEST_WINDOWS // windows)
        )
        dw = product.weight.gradient.reshape(product.matrix.shape)
        plan.defer(
            behind_pooling.unpack_sums,
            self.filters,
            HERE,
            sums.rows,
            self.places,
            self.row_length,
            dw,
            work=8 * sums.rows.size,
        )

    def input_gradient(self, dy: Tensor, winners: Tensor) -> Tensor:
        plan, product, (windows, cells) = self.plan, self.product, self.origins.shape
        key, shape = (product.weight, "sparse", self.pieces[:, 1:].tobytes()), (self.filters, self.row_length)
        packed = plan.packed(key, shape, behind_pooling.pack, len(self.places), product.matrix, self.places)
        lists = self._lists(min(windows, max(8, _LIST_ENTRIES // self.filters)) * cells, self.filters)
        dx = plan.tensor((math.prod(product.padded_shape) + self.slack,))
        plan.each(copies.clear, dx)
        plan.each(
            behind_pooling.add_input_gradient, self.row_sums, dy, winners, self.origins, self.pieces, lists, packed, dx
        )
        return product.crop(dx)
