"""Tables and calls for a convolution on Winograd's terms (see `kernels.winograd`)."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.engine.memory import equal_parts, round_up
from jitnet.engine.operands import HERE, Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.engine.products import Convolution, finish
from jitnet.engine.windows import Window
from jitnet.kernels import product, tile, winograd
from jitnet.kernels.terms import FILTER, INPUT, OUTPUT, OUTSIDE, Change
from jitnet.kernels.winograd import Patches, Terms

PATCH_SIDES = {(3, 3): (2, 4), (5, 5): (2,)}  # of the output, for each size of kernel
_BLOCK = 48  # patches at a time
_FEWEST_PATCHES = 48  # for each lane; with fewer, threads share out the terms instead
_PATCHES_FOR_GRADIENT = 128  # to repay changing its terms back
# Costs, in multiply-adds: of changing one value, of a tile's start and end, and of bringing in one weight
_CHANGE, _TILE, _WEIGHT = 8, 8, 24


_is_allowed = True


def set_winograd(allowed: bool) -> None:
    """Whether 3 × 3 and 5 × 5 convolutions may use Winograd's method from now on.

    It is faster, but the rounding error of a huge value, and a NaN, reach a few cells outside that value's windows.
    """
    global _is_allowed
    _is_allowed = checks.flag("allowed", allowed)


def is_allowed() -> bool:
    return _is_allowed


def best_side(plan: Plan, weight: Parameter, shape: Shape, window: Window, groups: int) -> int | None:
    """The side of the output patches that cost least, or None if a plain convolution does."""
    if window.kernel not in PATCH_SIDES or window.span != window.kernel or window.stride != (1, 1) or groups > 1:
        return None
    if not _is_allowed:
        return None
    positions = window.positions(shape[:-1])
    kernel, _, channels, filters = weight.value.shape
    filters = round_up(filters, plan.device.lanes(plan.dtype))

    def cost(side: int | None) -> float:
        if side is None:
            return filters * (kernel**2 * channels + _TILE) * (plan.capacity * math.prod(positions) + _WEIGHT)
        rows = plan.capacity * math.prod(-(-count // side) for count in positions)
        changes = _CHANGE * rows * (round_up(channels, plan.device.lanes(plan.dtype)) + filters)
        return 1.15 * (side + kernel - 1) ** 2 * (filters * (channels + _TILE) * (rows + _WEIGHT) + changes)

    return min((None, *PATCH_SIDES[window.kernel]), key=cost)


class Winograd(Convolution):
    def __init__(self, plan: Plan, weight: Parameter, shape: Shape, window: Window, side: int) -> None:
        super().__init__(plan, weight, shape, window)
        self._side, self._kernel = side, window.kernel[0]
        reach = side + self._kernel - 1
        self._count = reach**2
        self._in_x = self._patches(INPUT, self._cells(shape, reach, window.before))
        self._in_y = self._patches(OUTPUT, self._cells(self.output_shape, side, (0, 0)))
        taps = np.arange(self._kernel**2) * self.channels
        self._in_weight = self._patches(FILTER, np.add.outer(np.arange(self.channels), taps) * self.filters)
        self._patch_count = len(self._in_x.cells)
        # A shared weight's gradient needs the lanes' sums.
        self._is_fused = plan.share * self._patch_count >= _FEWEST_PATCHES or weight in plan.shared
        self._block = round_up(equal_parts(plan.share * self._patch_count, _BLOCK + _BLOCK // 2), self.tile_rows)
        self.work = plan.capacity * self._patch_count * self._count * self.channels * self.filters
        self._nothing = np.zeros(0, plan.dtype)

    def gather(self, x: Tensor, bias: Parameter | None = None, rectify: bool = False) -> Tensor:
        plan, y = self.plan, self.plan.tensor(self.output_shape)
        ending = finish(plan, bias, rectify)
        filters = self._filter_terms()
        x_terms = self._room(self.channels)
        y_terms = self._room(self.filters)
        if self._is_fused:
            given = (self.tile, self._block, x, self._in_x, x_terms, filters, y_terms, self._in_y, *ending, y)
            plan.each(winograd.convolve, *given, fewest_samples=self._samples_for(_BLOCK), multiply_adds=self.work)
            return y
        self._x_terms = x_terms
        self._change(self._in_x.to_terms, x, self._in_x, x_terms)
        self._multiply_terms(x_terms, filters, y_terms)
        self._change(self._in_y.from_terms, y, self._in_y, y_terms, *ending)
        return y

    def backward(self, x: Tensor, dy: Tensor) -> Tensor | None:
        plan, dy_terms = self.plan, self._room(self.filters)
        if self._is_fused:
            return self._fused_backward(x, dy, dy_terms)
        self._change(self._in_y.to_terms, dy, self._in_y, dy_terms)
        if self.weight.trainable:
            dw_terms = self._terms(self.channels, self.filters, lambda size: plan.array((1, size)))
            self._multiply_terms(self._x_terms, dy_terms, dw_terms, transposed=True)
            given = (self._in_weight.from_terms, self.weight.gradient.reshape(1, -1), self._in_weight, 1, dw_terms)
            plan.across(
                winograd.change, self.channels, HERE, *given, self._nothing, 0, work=_CHANGE * dw_terms.values.size
            )
        if not x.needs_gradient:
            return None
        dx_terms = self._room(self.channels)
        self._multiply_terms(dy_terms, self._transposed_filter_terms(), dx_terms)
        dx = plan.zeros(self.shape)
        self._change(self._in_x.from_terms, dx, self._in_x, dx_terms, flags=tile.ACCUMULATE)
        return dx

    def _fused_backward(self, x: Tensor, dy: Tensor, dy_terms: Terms) -> Tensor | None:
        plan, learns, x_terms = self.plan, self.weight.trainable, self._room(self.channels)
        dw = plan.gradient_sums(self.weight, (1, self.weight.size)) if learns else plan.tensor((0,))
        dw_terms = self._terms(self.channels * learns, self.filters, lambda size: plan.scratch(1, size))
        dx = plan.zeros(self.shape if x.needs_gradient else (0,))
        transposed = self._transposed_filter_terms() if x.needs_gradient else dw_terms
        given = (self.tile, self._block, x, self._in_x, x_terms, transposed, dy_terms, self._in_y, dy)
        plan.each(
            winograd.convolve_backward,
            *(*given, dw_terms, self._in_weight, dw, dx),
            fewest_samples=self._samples_for(_PATCHES_FOR_GRADIENT),
            multiply_adds=self.work * (learns + x.needs_gradient),
        )
        return dx if x.needs_gradient else None

    def _samples_for(self, patches: int) -> int:
        return -(-patches // self._patch_count)

    def _change(
        self, routine: int, x: Tensor, patches: Patches, terms: Terms, bias: Any = None, flags: int = 0
    ) -> None:
        grain = self._patch_count if flags & tile.ACCUMULATE else 1  # patches that overlap stay with one thread
        rows = self.plan.capacity * self._patch_count
        bias = self._nothing if bias is None else bias
        work = _CHANGE * rows * self._count * len(terms.columns)
        self.plan.across(
            winograd.change, rows // grain, HERE, routine, x, patches, grain, terms, bias, flags, work=work
        )

    def _multiply_terms(self, *terms: Terms, transposed: bool = False) -> None:
        given = (self.tile, self._patch_count, transposed, *terms)
        self.plan.across(winograd.multiply_terms, self._count, HERE, *given, multiply_adds=self.work)

    def _cells(self, shape: Shape, reach: int, before: Shape) -> np.ndarray:
        """For each patch, the offsets of its cells in a sample of `shape`."""
        down, across = (
            np.add.outer(np.arange(0, count, self._side), np.arange(reach) - skip)
            for count, skip in zip(self.positions, before, strict=True)
        )
        down, across = down[:, None, :, None], across[:, None, :]
        is_inside = (down >= 0) & (down < shape[0]) & (across >= 0) & (across < shape[1])
        return np.where(is_inside, (down * shape[1] + across) * shape[2], OUTSIDE).reshape(-1, reach**2)

    def _patches(self, role: int, cells: np.ndarray, panel_stride: int = 0) -> Patches:
        """Prediction needs one routine of each pair, and compiles no other."""
        to_terms, from_terms = (
            Change.address(self.plan.dtype, self._side, self._kernel, role, way)
            if self.plan.with_backward or way == (role != OUTPUT)
            else 0
            for way in (True, False)
        )
        return Patches(to_terms, from_terms, cells, panel_stride or self.panel_width)

    def _terms(self, rows: int, columns: int, allocate: Callable[[int], Any]) -> Terms:
        """Strides are odd numbers of panel rows, which spreads the terms over the cache's sets."""
        width, rows = self.panel_width, max(rows, 2) | 1
        term_stride = (-(-columns // width) * rows | 1) * width
        offsets = np.arange(columns) // width * rows * width + np.arange(columns) % width
        values = allocate(self._count * term_stride)
        return Terms(values, np.arange(rows) * width, offsets, rows * width, term_stride, self._count)

    def _room(self, columns: int) -> Terms:
        """For the terms of a thread's block of patches, or of the whole batch."""
        plan = self.plan
        if self._is_fused:
            return self._terms(self._block, columns, lambda size: plan.scratch(1, size))
        rows = plan.capacity * self._patch_count
        return self._terms(rows, columns, lambda size: plan.tensor((-(-size // plan.capacity),)))

    def _filter_terms(self) -> Terms:
        return self._prepared_terms("terms", self.weight.value, self._in_weight, self.filters)

    def _transposed_filter_terms(self) -> Terms:
        taps, spans = self._kernel**2, self._cut_into_panels(0, self.channels)
        panels = np.array(
            [(0, 0, (tap * self.channels + c) * self.filters, n) for c, n in spans for tap in range(taps)]
        )
        packed = self.plan.store.packed((self.weight, "taps"), (len(panels), self.filters, self.panel_width))
        self.plan.prepare(product.pack_transposed, len(panels), HERE, self.matrix, panels, packed, before_others=True)
        cells = np.add.outer(np.arange(self.filters), np.arange(taps) * self.filters) * self.panel_width
        patches = self._patches(FILTER, cells, taps * self.filters * self.panel_width)
        return self._prepared_terms("transposed terms", packed, patches, self.channels)

    def _prepared_terms(self, name: str, source: np.ndarray, patches: Patches, columns: int) -> Terms:
        key, rows = (self.weight, name, self._side), len(patches.cells)
        terms = self._terms(rows, columns, lambda size: self.plan.store.packed(key, (1, size)))
        given = (patches.to_terms, source.reshape(1, -1), patches, 1, terms, self._nothing, 0)
        self.plan.prepare(winograd.change, rows, HERE, *given)
        return terms
