"""The direct convolution of the samples that Winograd's method leaves out (see `kernels.outliers`)."""

import math

import numpy as np

from jitnet.engine.operands import HERE, PerShard, Tensor
from jitnet.engine.plan import Plan
from jitnet.kernels import outliers
from jitnet.products.geometry import Geometry


def _line_table(geometry: Geometry, filters: int) -> np.ndarray:
    """See `Lines.table`. Padding is left out. Along the last axis, the stride and the dilation are 1."""
    window, size, positions = geometry.window, geometry.shape[:-1], geometry.positions
    outer = len(size) - 1
    indices = np.indices((*positions[:-1], *window.kernel)).reshape(2 * outer + 1, -1)
    written, taps = indices[:outer], indices[outer:]
    stride, dilation, before = (np.c_[list(each[:-1])] for each in (window.stride, window.dilation, window.before))
    read = written * stride + taps[:-1] * dilation - before
    shift = taps[-1] - window.before[-1]
    first, last = np.maximum(0, -shift), np.minimum(positions[-1], size[-1] - shift)
    is_inside = ((read >= 0) & (read < np.c_[list(size[:-1])])).all(axis=0) & (first < last)
    columns = (
        np.ravel_multi_index(tuple(taps), window.kernel),
        np.ravel_multi_index((*read, first + shift), size, mode="clip") * geometry.channels,
        np.ravel_multi_index((*written, first), positions, mode="clip") * filters,
        last - first,
    )
    return np.stack(columns, axis=1)[is_inside]


class OutlierSamples:
    """Methods add calls to the plan, which cost next to nothing for a sample that is not marked."""

    def __init__(self, plan: Plan, geometry: Geometry, matrix: np.ndarray) -> None:
        self._plan, self._geometry, self._matrix, self._filters = plan, geometry, matrix, matrix.shape[1]
        self._table = _line_table(geometry, self._filters)

    def _lines(self) -> outliers.Lines:
        tile, channels, filters = self._plan.float_tile, self._geometry.channels, self._filters
        ones = np.arange(max(2, channels, filters, self._geometry.positions[-1]))
        panel = self._plan.scratch(1, len(ones), tile.panel_width)
        return outliers.Lines(tile.address(), self._table, ones, ones * channels, ones * filters, panel)  # type: ignore[arg-type]

    def mark_inputs(self, x: Tensor) -> Tensor:
        self._marks = self._plan.tensor((1,), np.int64)
        self._plan.each(outliers.mark_inputs, x, self._geometry.channels, self._marks)
        return self._marks

    def mark_gradients(self, dy: Tensor) -> Tensor:
        """The samples whose input was marked stay so."""
        of_inputs, self._marks = self._marks, self._plan.tensor((1,), np.int64)
        self._plan.each(outliers.mark_gradients, dy, self._filters, of_inputs, self._marks)
        return self._marks

    def convolve(self, x: Tensor, bias: np.ndarray, flags: int, y: Tensor) -> None:
        self._plan.each(outliers.convolve, self._marks, self._lines(), x, self._matrix, bias, flags, y)

    def add_input_gradient(self, dy: Tensor, dx: Tensor) -> None:
        self._plan.each(outliers.add_input_gradient, self._marks, self._lines(), dy, self._matrix, dx)

    def add_weight_gradient(self, x: Tensor, dy: Tensor, dw: PerShard | np.ndarray) -> None:
        """To the shards' sums, or to the gradient itself."""
        given = (self._marks, self._lines(), x, dy, dw)
        if isinstance(dw, PerShard):
            self._plan.each(outliers.add_weight_gradient, *given)
        else:
            taps = math.prod(self._geometry.window.kernel)
            self._plan.across(outliers.add_weight_gradient_by_taps, taps, HERE, *given)
