"""A convolution by Winograd's method (see `kernels.winograd`)."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import numpy as np

from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.scopes import setting
from jitnet.engine.memory import equal_parts, round_up
from jitnet.engine.operands import HERE, Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan, Preparation
from jitnet.kernels import winograd
from jitnet.kernels.tiles.base import ACCUMULATE
from jitnet.kernels.winograd import Patches, Transformed
from jitnet.kernels.winograd_transforms import FILTER, INPUT, OUTPUT, OUTSIDE, Transform
from jitnet.products.base import NO_EPILOGUE, Epilogue
from jitnet.products.direct import Direct
from jitnet.products.geometry import Geometry
from jitnet.products.outliers import OutlierSamples
from jitnet.products.planes import Planes

PATCH_SIDES = {(3, 3): (2, 4), (5, 5): (2,)}  # of the output, for each size of kernel
_BLOCK = 48  # patches at a time
_USUAL_BATCH = 2  # to choose by, where the real one must not matter
_FEWEST_PATCHES = 48  # for each shard; with fewer, threads share out the points instead
# So they do with transformed filters that each block would fetch again, unless the batch's transforms are too large.
_CACHED_FILTER_BYTES, _MOST_BATCH_BYTES = 4 << 20, 64 << 20
_PATCHES_FOR_GRADIENT = 128  # to repay the inverse transform
# Costs, in multiply-adds: of transforming one value, of a tile's start and end, and of bringing in one weight
_TRANSFORM, _TILE, _WEIGHT = 8, 8, 24

_is_allowed = True
_is_suspended = ContextVar("is_suspended", default=False)


def set_winograd(allowed: bool) -> None:
    """Whether 3 × 3 and 5 × 5 convolutions may use Winograd's method from now on.

    It is faster and rounds differently. Samples with NaNs or huge outliers are convolved directly either way.
    """
    global _is_allowed
    _is_allowed = checks.flag("allowed", allowed)


def is_allowed() -> bool:
    return _is_allowed and not _is_suspended.get()


def suspended() -> AbstractContextManager[None]:
    """Within the block, and only in this thread, convolutions are direct."""
    return setting(_is_suspended, True)


def best_side(plan: Plan, filters: int, geometry: Geometry, speed_up: float | None = None) -> int | None:
    """The side of the output patches that cost least, or None if a plain convolution does.

    `speed_up` is that of the plain convolution, if it would not use one of the plan's tiles.
    """
    window, positions, face = geometry.window, geometry.positions, geometry.window.kernel[-2:]
    if face not in PATCH_SIDES or window.span[-2:] != face or window.stride[-2:] != (1, 1):
        return None
    if not is_allowed() or geometry.groups > 1 or geometry.is_transposed:
        return None
    kernel, filters = face[0], round_up(filters, plan.float_tile.lanes)
    planes, *_, channels = Planes(geometry).shape
    cells = np.add.outer(geometry.taps, np.arange(geometry.channels)).reshape(-1)
    samples = _USUAL_BATCH if plan.ignores_batch_size else plan.capacity
    direct_speed = speed_up or plan.best_tile(cells, samples * math.prod(positions), filters).speed_up

    def cost(side: int | None) -> float:
        if side is None:
            return filters * (kernel**2 * channels + _TILE) * (samples * math.prod(positions) + _WEIGHT) / direct_speed
        rows = samples * planes * math.prod(-(-count // side) for count in positions[-2:])
        changes = _TRANSFORM * rows * (round_up(channels, plan.float_tile.lanes) + filters)
        return 1.15 * (side + kernel - 1) ** 2 * (filters * (channels + _TILE) * (rows + _WEIGHT) + changes)

    return min((None, *PATCH_SIDES[face]), key=cost)


class Winograd(Direct):
    def __init__(self, plan: Plan, weight: Parameter, geometry: Geometry, side: int) -> None:
        super().__init__(plan, weight, geometry)
        window, self._routine, self._planes = geometry.window, plan.float_tile.address(), Planes(geometry)
        self._side, self._kernel, self._stacked_channels = side, window.kernel[-1], self._planes.shape[-1]
        reach = side + self._kernel - 1
        self._count = reach**2
        self._in_x = self._patches(INPUT, self._cells(self._planes.shape, reach, window.before[-2:]))
        self._in_y = self._patches(OUTPUT, self._cells(self.output_shape, side, (0, 0)))
        rows = np.arange(len(self.matrix)).reshape(self._planes.taps, self._kernel**2, self.channels)
        self._in_weight = self._patches(FILTER, rows.swapaxes(1, 2).copy().reshape(-1, self._kernel**2) * self.filters)
        self._patch_count = len(self._in_x.cells)
        self.work = plan.capacity * self._patch_count * self._count * self._stacked_channels * self.filters
        has_enough = plan.share * self._patch_count >= _FEWEST_PATCHES and not plan.lacks_samples_for(self.work)
        point_bytes, channels = self._count * plan.dtype.itemsize, self._stacked_channels
        has_large_filters = point_bytes * channels * self.filters > _CACHED_FILTER_BYTES
        batch_bytes = point_bytes * plan.capacity * self._patch_count * (channels + self.filters)
        by_points = not has_enough or (has_large_filters and batch_bytes <= _MOST_BATCH_BYTES)
        self._is_fused = not by_points or weight in plan.shared  # whose gradient needs the shards' sums
        self._block = round_up(
            equal_parts(plan.share * self._patch_count, _BLOCK + _BLOCK // 2), plan.float_tile.row_multiple
        )
        self._nothing = np.zeros(0, plan.dtype)
        self._outliers = OutlierSamples(plan, geometry, self.matrix)

    def forward(self, x: Tensor, epilogue: Epilogue = NO_EPILOGUE) -> Tensor:
        self._skip(self._outliers.mark_inputs(x))
        plan, stacked, y = self.plan, self._planes.stack(self.plan, x), self.plan.tensor(self.output_shape)
        ending = epilogue.for_tile(self.plan.dtype)
        filters = self._filters_hat = self._transform_filters()
        x_hat = self._room(self._stacked_channels)
        y_hat = self._room(self.filters)
        if self._is_fused:
            given = (self._routine, self._block, stacked, self._in_x, x_hat, filters, y_hat, self._in_y, *ending, y)
            plan.each(winograd.convolve, *given, fewest_samples=self._samples_for(_BLOCK), multiply_adds=self.work)
        else:
            self._x_hat = x_hat
            self._transform(self._in_x.forward, stacked, self._in_x, x_hat)
            self._multiply_points(x_hat, filters, y_hat)
            self._transform(self._in_y.inverse, y, self._in_y, y_hat, *ending)
        self._outliers.convolve(x, *ending, y)
        return y

    def backward(self, x: Tensor, dy: Tensor, into: Parameter | None, needs_dx: bool) -> Tensor | None:
        self._skip(self._outliers.mark_gradients(dy))
        add_gradients = self._fused_backward if self._is_fused else self._backward_by_points
        stacked = add_gradients(x, dy, self._room(self.filters), into, needs_dx)
        if stacked is None:
            return None
        dx = self._planes.unstack(self.plan, stacked)
        self._outliers.add_input_gradient(dy, dx)
        return dx

    def _skip(self, marks: Any) -> None:
        self._in_x, self._in_y = (each._replace(skipped=marks) for each in (self._in_x, self._in_y))

    def _backward_by_points(
        self, x: Tensor, dy: Tensor, dy_hat: Transformed, into: Parameter | None, needs_dx: bool
    ) -> Tensor | None:
        plan = self.plan
        self._transform(self._in_y.forward, dy, self._in_y, dy_hat)
        if into:
            dw = into.gradient.reshape(1, -1)
            dw_hat = self._transformed(self._stacked_channels, self.filters, lambda size: plan.array((1, size)))
            self._multiply_points(self._x_hat, dy_hat, dw_hat, transposed=True)
            given = (self._in_weight.inverse, dw, self._in_weight, 1, dw_hat, self._nothing, 0)
            plan.across(winograd.transform, self._stacked_channels, HERE, *given, work=_TRANSFORM * dw_hat.values.size)
            self._outliers.add_weight_gradient(x, dy, dw)
        if not needs_dx:
            return None
        dx_hat = self._room(self._stacked_channels)
        self._multiply_points(dy_hat, self._transposed_filters_hat(), dx_hat)
        dx = self._planes.zeros(plan)
        self._transform(self._in_x.inverse, dx, self._in_x, dx_hat, flags=ACCUMULATE)
        return dx

    def _fused_backward(
        self, x: Tensor, dy: Tensor, dy_hat: Transformed, into: Parameter | None, needs_dx: bool
    ) -> Tensor | None:
        plan, learns, x_hat = self.plan, into is not None, self._room(self._stacked_channels)
        sums = plan.gradient_sums(into, (1, self.weight.size)) if into else None
        dw_hat = self._transformed(self._stacked_channels * learns, self.filters, lambda size: plan.scratch(1, size))
        dx = self._planes.zeros(plan) if needs_dx else plan.tensor((0,))
        transposed = self._transposed_filters_hat() if needs_dx else dw_hat
        stacked = self._planes.stack(plan, x) if learns else x  # which is read only for the weight's gradient
        given = (self._routine, self._block, stacked, self._in_x, x_hat, transposed, dy_hat, self._in_y, dy)
        plan.each(
            winograd.convolve_backward,
            *(*given, dw_hat, self._in_weight, sums or plan.tensor((0,)), dx),
            fewest_samples=self._samples_for(_PATCHES_FOR_GRADIENT),
            multiply_adds=self.work * (learns + needs_dx),
        )
        if sums:
            self._outliers.add_weight_gradient(x, dy, sums)
        return dx if needs_dx else None

    def _samples_for(self, patches: int) -> int:
        return -(-patches // self._patch_count)

    def _transform(
        self, routine: int, x: Tensor, patches: Patches, transformed: Transformed, bias: Any = None, flags: int = 0
    ) -> None:
        # The patches of a plane overlap, so they are added by one thread.
        grain = self._patch_count // self._planes.shape[0] if flags & ACCUMULATE else 1
        rows = self.plan.capacity * self._patch_count
        bias = self._nothing if bias is None else bias
        work = _TRANSFORM * rows * self._count * len(transformed.columns)
        self.plan.across(
            winograd.transform, rows // grain, HERE, routine, x, patches, grain, transformed, bias, flags, work=work
        )

    def _multiply_points(self, *transformed: Transformed, transposed: bool = False) -> None:
        given = (self._routine, self._patch_count, transposed, *transformed)
        self.plan.across(winograd.multiply_points, self._count, HERE, *given, multiply_adds=self.work)

    def _cells(self, shape: Shape, reach: int, before: Shape) -> np.ndarray:
        """For each patch, the offsets of its cells in a sample of `shape`."""
        down, across = (
            np.add.outer(np.arange(0, count, self._side), np.arange(reach) - skip)
            for count, skip in zip(self.geometry.positions[-2:], before, strict=True)
        )
        down, across = down[:, None, :, None], across[:, None, :]
        height, width, channels = shape[-3:]
        is_inside = (down >= 0) & (down < height) & (across >= 0) & (across < width)
        cells = np.add.outer(np.arange(self._planes.shape[0]) * height * width, down * width + across)
        return np.where(is_inside, cells * channels, OUTSIDE).reshape(-1, reach**2)

    def _patches(self, role: int, cells: np.ndarray) -> Patches:
        """Prediction needs one routine of each pair, and compiles no other."""
        forward, inverse = (
            Transform.address(self.plan.dtype, self._side, self._kernel, role, way)
            if self.plan.with_backward or way == (role != OUTPUT)
            else 0
            for way in (True, False)
        )
        nowhere = np.full((1, cells.shape[1]), OUTSIDE)
        return Patches(forward, inverse, cells, self.panel_width, np.zeros((0, 1), np.int64), nowhere)

    def _transformed(self, rows: int, columns: int, allocate: Callable[[int], Any]) -> Transformed:
        """Strides are odd numbers of panel rows, which spreads the points over the cache's sets."""
        width, rows = self.panel_width, max(rows, 2) | 1
        point_stride = (-(-columns // width) * rows | 1) * width
        offsets = np.arange(columns) // width * rows * width + np.arange(columns) % width
        values = allocate(self._count * point_stride)
        return Transformed(values, np.arange(rows) * width, offsets, rows * width, point_stride, self._count)

    def _room(self, columns: int) -> Transformed:
        """For the transforms of a thread's block of patches, or of the whole batch."""
        plan = self.plan
        if self._is_fused:
            return self._transformed(self._block, columns, lambda size: plan.scratch(1, size))
        rows = plan.capacity * self._patch_count
        return self._transformed(rows, columns, lambda size: plan.tensor((-(-size // plan.capacity),)))

    def _kept(self, name: str, rows: int, columns: int) -> Transformed:
        key = name, self._side
        return self._transformed(rows, columns, lambda size: self.plan.room_for(self.weight, key, (1, size)))

    def _transform_filters(self) -> Transformed:
        plan, patches, rows = self.plan, self._in_weight, self._stacked_channels
        transformed = self._kept("transformed", rows, self.filters)
        given = (patches.forward, self.matrix.reshape(1, -1), patches, 1, transformed, self._nothing, 0)
        plan.prepare(winograd.transform, rows, HERE, *given, weight=self.weight)
        return transformed

    def _transposed_filters_hat(self) -> Transformed:
        transposed = self._kept("transposed transformed", self.filters, self._stacked_channels)
        panels = transposed.values.reshape(1, -1, self.panel_width)
        # With borrowed weights, another call's forward pass may since have transformed its own into the same memory.
        filters = self._transform_filters() if self.plan.borrows_weights else self._filters_hat
        given = (HERE, filters, transposed, panels)
        self.plan.prepare(winograd.transpose_points, self._count, *given, stage=Preparation.REPACK, weight=self.weight)
        return transposed
