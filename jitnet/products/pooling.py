"""The calls that pool over windows, and their adjoints."""

import math
from collections.abc import Sequence

import numpy as np

from jitnet.core.checks import Shape
from jitnet.engine.operands import Tensor
from jitnet.engine.plan import Plan
from jitnet.kernels import pooling
from jitnet.products.geometry import AdaptiveWindow, Window, grid_offsets


def _tables(spans: Sequence[np.ndarray], size: Shape, channels: int) -> tuple[np.ndarray, np.ndarray]:
    """(windows, taps). Window w holds the cells `windows[w, 0] + taps[windows[w, 1]:windows[w, 2]]`."""
    origins, kinds, extents = np.zeros(1, np.int64), np.zeros(1, np.int64), []
    for (first, last), length in zip((each.T for each in spans), size, strict=True):
        distinct, kind = np.unique(last - first, return_inverse=True)
        origins = (origins[:, None] * length + first).reshape(-1)
        kinds = (kinds[:, None] * len(distinct) + kind).reshape(-1)
        extents.append(distinct)
    boxes = np.stack(np.meshgrid(*extents, indexing="ij"), -1).reshape(-1, len(size))
    taps = [grid_offsets(box, (1,) * len(size), size, channels) for box in boxes]
    limits = np.cumsum([0, *map(len, taps)])
    return np.stack([origins * channels, limits[kinds], limits[kinds + 1]], 1), np.concatenate(taps)


class Windows:
    """The windows over one shape, and what can be done with them."""

    def __init__(self, plan: Plan, window: Window | AdaptiveWindow, shape: Shape) -> None:
        spans = window.spans(shape[:-1])
        self.plan, self.shape, self.pooled_shape = plan, shape, (*map(len, spans), shape[-1])
        self.windows, self.taps = _tables(spans, shape[:-1], shape[-1])
        cells = len(self.windows) * len(self.taps)
        self._hold_each_cell_once = window.lies_edge_to_edge and cells == math.prod(shape[:-1])

    def maxima(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y = self.plan.tensor(self.pooled_shape)
        winners = self.plan.tensor(self.pooled_shape, np.int32)
        self.plan.each(pooling.max_pool, x, self.windows, self.taps, y, winners)
        return y, winners

    def to_winners(self, y: Tensor, winners: Tensor) -> Tensor:
        if self._hold_each_cell_once and self.plan.can_run(pooling.fill_from_winners):
            x = self.plan.tensor(self.shape)
            self.plan.cheaply(pooling.fill_from_winners, y, self.windows, self.taps, winners, x)
            return x
        x = self.plan.zeros(self.shape)
        self.plan.each(pooling.scatter_to_winners, y, self.windows, self.taps, winners, x)
        return x

    def from_winners(self, x: Tensor, winners: Tensor) -> Tensor:
        y = self.plan.tensor(self.pooled_shape)
        self.plan.each(pooling.gather_from_winners, x, self.windows, self.taps, winners, y)
        return y

    def sums(self, x: Tensor, scale: float) -> Tensor:
        y = self.plan.tensor(self.pooled_shape)
        self.plan.each(pooling.sum_windows, x, self.windows, self.taps, scale, y)
        return y

    def spread(self, y: Tensor, scale: float) -> Tensor:
        x = self.plan.zeros(self.shape)
        self.plan.each(pooling.spread_windows, y, self.windows, self.taps, scale, x)
        return x
