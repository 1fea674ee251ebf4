"""Tables and calls for a convolution's backward pass behind max pooling (see `kernels.behind_pooling`)."""

import math
from typing import Any

import numpy as np

from jitnet.engine.memory import equal_parts
from jitnet.engine.operands import HERE, Tensor
from jitnet.engine.parameters import Parameter
from jitnet.kernels import behind_pooling
from jitnet.kernels.behind_pooling import MOST_PIECES, MOST_VECTORS, WORD_BITS, InputSums, Lists, Pieces, WeightSums
from jitnet.kernels.routine import Routine
from jitnet.products.direct import Direct

_FEWEST_CELLS = 4  # in a pooling window; with fewer, the dense product is as fast
_FEWEST_WINDOWS = 32  # at a time, to pay for reading and writing the sums
_LISTED_WINDOWS = 48


class SparseBackward:
    @staticmethod
    def pays(product: Direct, cells: int) -> bool:
        plan = product.plan
        is_simple = product.groups == 1 and product.weight not in plan.shared
        return is_simple and cells >= _FEWEST_CELLS and plan.share * product.rows >= _FEWEST_WINDOWS * cells

    def __init__(self, product: Direct, positions: np.ndarray) -> None:
        """`positions` (windows, cells) says which of the product's rows each pooling window holds."""
        self.product, self.plan, self.filters = product, product.plan, product.filters
        self.positions = positions
        self.origins = product.origins[self.positions]
        self.work = self.plan.capacity * len(positions) * product.matrix.size

        lanes = self.plan.float_tile.lanes
        stretches = product.adjacent_rows()
        self.vectors = equal_parts(-(-max(last - first for first, last in stretches) // lanes), MOST_VECTORS)
        self.width = self.vectors * lanes
        spans = [
            range(at, min(at + self.width, last)) for first, last in stretches for at in range(first, last, self.width)
        ]
        self.offsets = product.x_depth[[span.start for span in spans]]
        self.places = np.concatenate([piece * self.width + np.arange(len(span)) for piece, span in enumerate(spans)])
        self.row_length = len(spans) * self.width
        self.slack = self.width - min(map(len, spans))  # a piece may reach this far beyond the sample

    def _pieces(self, routine: type[Routine]) -> Pieces:
        count = len(self.offsets)
        step = equal_parts(count, min(MOST_PIECES, MOST_VECTORS // self.vectors))
        passes = [
            (routine.address(self.plan.dtype, min(step, count - first), self.vectors), first, first * self.width)
            for first in range(0, count, step)
        ]
        return Pieces(self.offsets, np.array(passes))

    def weight_gradient(self, x: Tensor, dy: Tensor, winners: Tensor, into: Parameter) -> None:
        plan, product, windows = self.plan, self.product, len(self.origins)
        x = product.geometry.pad(plan, x, self.slack)
        sums = plan.shard_sums((self.filters, self.row_length))
        origins = np.add.outer(np.arange(plan.share) * x.size, self.origins[:, 0]).reshape(-1)
        stride = equal_parts(max(windows, _LISTED_WINDOWS), _LISTED_WINDOWS) | 1  # odd, to spread over the cache's sets
        lists: Any = [plan.scratch(self.filters, stride, dtype=dtype) for dtype in (plan.dtype, np.int64)]
        lists = Lists(*lists, plan.scratch(self.filters, dtype=np.int64))  # type: ignore[call-arg]
        tables = (origins, self.origins[0] - self.origins[0, 0], self._pieces(WeightSums), lists)
        plan.each(
            behind_pooling.add_weight_gradient,
            *(x, dy, winners, *tables, sums),
            fewest_samples=-(-_FEWEST_WINDOWS // windows),
            multiply_adds=self.work,
        )
        layout = (self.places, self.row_length, into.gradient.reshape(product.matrix.shape))
        plan.defer(behind_pooling.unpack_sums, self.filters, HERE, sums.rows, *layout, work=8 * sums.rows.size)

    def input_gradient(self, dy: Tensor, winners: Tensor) -> Tensor:
        plan, product, (windows, cells) = self.plan, self.product, self.origins.shape
        key = ("sparse", self.places.tobytes())
        shape = (self.filters, self.row_length)
        packed = plan.packed(
            product.weight, key, shape, behind_pooling.pack, len(self.places), product.matrix, self.places
        )
        words, index = -(-self.filters // WORD_BITS), np.arange(windows * cells)
        places = np.stack([self.origins.reshape(-1), index // cells * self.filters, index * words], 1)
        if self.width % product.channels or self.slack:
            # Adding into cells that straddle the previous store stalls the core, so go down each column in turn.
            places = places[np.argsort(self.positions.reshape(-1) % product.geometry.positions[-1], kind="stable")]
        bits = plan.scratch(windows, cells, words, dtype=np.int64)
        dx = plan.zeros((math.prod(product.shape) + self.slack,))
        given = (dy, winners, bits, places, self._pieces(InputSums), packed, dx)
        plan.each(behind_pooling.add_input_gradient, *given, multiply_adds=self.work)
        return product.geometry.crop(plan, dx)
