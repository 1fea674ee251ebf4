"""A convolution's three passes as calls of the table-driven product. A dense layer is one with a window of one cell."""

import itertools
import math
from typing import Any

import numpy as np

from jitnet.core import cpu
from jitnet.core.checks import Shape
from jitnet.engine.memory import equal_parts, round_up
from jitnet.engine.operands import HERE, Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.engine.windows import Window, grid_offsets
from jitnet.kernels import bfloat16, copies, depthwise, few_rows, product, tile
from jitnet.kernels.product import Tables

_ROWS = 192  # of one strip: a multiple of every tile's height
_PANEL_BYTES = 20 * 1024  # of packed weights at a time, to stay in the first-level cache
_PACKED_BYTES = 128 * 1024
_GRADIENT_ROWS = 48  # of dW in one block
_SMALL_WEIGHT_BYTES = 96 * 1024
_FEW_ROWS = 24
_FEWEST_PAIRED = 24  # rows and columns of X, to repay rounding the factors to bfloat16
_UNPACKED_ROWS = 4  # up to here, packing the weights costs more than the tile saves


class Convolution:
    """`Y = X W`, where a row of X is one window of x (*size, channels) and W is (taps × channels / groups, filters).

    `gather` is that product, `scatter` its adjoint. A transposed convolution uses them the other way round.
    """

    def __init__(
        self,
        plan: Plan,
        weight: Parameter,
        shape: Shape,
        window: Window,
        groups: int = 1,
        positions: Shape | None = None,
    ) -> None:
        self.plan, self.weight, self.shape, self.window, self.groups = plan, weight, shape, window, groups
        size, self.channels = shape[:-1], shape[-1]
        self.positions = positions or window.positions(size)
        self.padded_shape = (*window.padded(size), shape[-1])
        self.filters = weight.value.shape[-1]
        self.output_shape = (*self.positions, self.filters)
        self.matrix = weight.value.reshape(-1, self.filters)
        unit = cpu.vector_unit()
        self.panel_width = plan.device.panel_width(plan.dtype)
        self.tile_rows = unit.tile_rows(unit.tile_vectors)
        self.tile = plan.device.tile(plan.dtype)

        self.rows = math.prod(self.positions)  # for each sample
        self.samples = min(max(1, _ROWS // self.rows), plan.capacity)
        origins = grid_offsets(self.positions, window.stride, self.padded_shape[:-1], shape[-1])
        self.x_rows = np.add.outer(np.arange(self.samples) * math.prod(self.padded_shape), origins)
        self.y_rows = np.arange(self.samples * self.rows).reshape(self.samples, -1) * self.output_shape[-1]
        self.taps = grid_offsets(window.kernel, window.dilation, self.padded_shape[:-1], shape[-1])
        self.x_depth = np.add.outer(self.taps, np.arange(self.channels // groups)).reshape(-1)
        # Large weights come from a far cache, so each visit should serve many rows.
        rows_wanted = _FEW_ROWS if self.matrix.nbytes <= _SMALL_WEIGHT_BYTES else _ROWS // 2
        self.fewest_samples = -(-rows_wanted // self.rows)
        self.origins, self.work = origins, plan.capacity * self.rows * self.matrix.size
        self.is_depthwise = 1 < groups == self.channels == self.filters
        is_dense = groups == 1 and window == Window.pointwise(len(size))
        self.stays_unpacked = is_dense and plan.on_cpu and plan.capacity * self.rows <= _UNPACKED_ROWS

    def tile_for(self, offsets: np.ndarray, transposed: bool = False) -> int:
        """The bfloat16 tile, if the plan asks for it, it pays, and X's `offsets` let it read whole vectors."""
        plan, lanes = self.plan, self.plan.device.lanes(self.plan.dtype)
        if not plan.in_bfloat16 or min(len(offsets), plan.capacity * self.rows) < _FEWEST_PAIRED:
            return self.tile
        has_gaps = ((np.flatnonzero(np.diff(offsets) != 1) + 1) % lanes).any()
        return self.tile if has_gaps else bfloat16.Bfloat16Tile.address(plan.dtype, transposed)

    def gather(self, x: Tensor, bias: Parameter | None = None, rectify: bool = False) -> Tensor:
        plan, x = self.plan, self.pad(x)
        y = plan.tensor(self.output_shape)
        offsets, flags = finish(plan, bias, rectify)
        floor = 0.0 if rectify else -math.inf
        if self.is_depthwise:
            plan.each(
                depthwise.gather, x, self.origins, self.taps, self.matrix, offsets, floor, y, multiply_adds=self.work
            )
        elif self.stays_unpacked:
            blocks = -(-self.filters // few_rows.COLUMNS)
            plan.across(few_rows.multiply, blocks, HERE, x, self.matrix, offsets, floor, y, multiply_adds=self.work)
        else:
            self._multiply(x, self.gather_tables(), offsets, y, flags, transposed=False)
        return y

    def scatter(self, y: Tensor) -> Tensor:
        x = self.plan.tensor(self.padded_shape)
        if self.is_depthwise:
            self.plan.each(copies.clear, x)
            self.plan.each(depthwise.scatter, y, self.origins, self.taps, self.matrix, x, multiply_adds=self.work)
        elif self.stays_unpacked:
            self.plan.across(
                few_rows.multiply_transposed, len(self.matrix), HERE, y, self.matrix, x, multiply_adds=self.work
            )
        else:
            self._scatter_with_tile(y, x)
        return self.crop(x)

    def backward(self, x: Tensor, dy: Tensor) -> Tensor | None:
        """The gradients of `gather`, as far as they are needed."""
        if self.weight.trainable:
            self.weight_gradient(x, dy)
        return self.scatter(dy) if x.needs_gradient else None

    def _scatter_with_tile(self, y: Tensor, x: Tensor) -> None:
        window = self.window
        covered = tuple(count * stride for count, stride in zip(self.positions, window.stride, strict=True))
        writes_each_cell_once = window.kernel == window.span == window.stride and covered == self.padded_shape[:-1]
        if not writes_each_cell_once:
            self.plan.each(copies.clear, x)
        flags = 0 if writes_each_cell_once else tile.ACCUMULATE
        self._multiply(y, self._scatter_tables(), np.zeros(0, self.plan.dtype), x, flags, transposed=True)

    def weight_gradient(self, x: Tensor, dy: Tensor) -> None:
        """Small gradients are summed by each shard while its samples are in cache; large ones are cut into blocks."""
        plan, depth = self.plan, len(self.matrix)
        if self.is_depthwise:
            sums = plan.gradient_sums(self.weight, self.matrix.shape)
            plan.each(
                depthwise.add_weight_gradient, self.pad(x), self.origins, self.taps, dy, sums, multiply_adds=self.work
            )
            return
        tables = self.gather_tables()._replace(row_block=_GRADIENT_ROWS)
        pack_rows = equal_parts(self.samples * self.rows, 256)
        panel_bytes = pack_rows * self.panel_width * plan.dtype.itemsize
        at_once = max(1, _PACKED_BYTES // panel_bytes)
        shard_copies_cost_more = self.matrix.size > plan.share * (x.size + dy.size) // 2
        by_blocks = plan.on_cpu and shard_copies_cost_more and self.weight not in plan.shared
        # A block reads some columns of X and some of dY, so a grid of blocks that is nearly square reads least.
        wanted = plan.shards_for(self.work) if by_blocks else 1
        panels = len(tables.panels)
        at_once = equal_parts(panels, min(at_once, -(-panels // math.isqrt(wanted))))
        spans = [(first, min(first + at_once, panels)) for first in range(0, panels, at_once)]
        height = round_up(-(-depth // -(-wanted // len(spans))), bfloat16.ROWS if plan.in_bfloat16 else self.tile_rows)
        blocks = np.array([(top, min(top + height, depth), *span) for top in range(0, depth, height) for span in spans])
        given = (self.tile_for(self.x_depth, transposed=True), self.pad(x), tables, dy)
        layout = (np.arange(depth) * self.filters, plan.scratch(at_once, pack_rows, self.panel_width), blocks)
        if by_blocks:
            dw = self.weight.gradient.reshape(self.matrix.shape)
            plan.defer(product.weight_gradient_blocks, len(blocks), HERE, *given, dw, *layout, multiply_adds=self.work)
        else:
            sums = plan.gradient_sums(self.weight, self.matrix.shape)
            plan.each(
                product.add_weight_gradient,
                *given,
                sums,
                *layout,
                fewest_samples=self.fewest_samples,
                multiply_adds=self.work,
            )

    def _multiply(self, x: Tensor, tables: Tables, bias: np.ndarray, y: Tensor, flags: int, transposed: bool) -> None:
        """Threads share out the samples; or the panels, if large weights would otherwise meet few rows at a time."""
        plan, panels, depth = self.plan, len(tables.panels), len(tables.x_depth)
        has_few_rows = plan.capacity < plan.threads or (plan.share < self.fewest_samples and panels >= plan.threads)
        by_panels = (
            plan.on_cpu and has_few_rows and self.matrix.nbytes > _SMALL_WEIGHT_BYTES and not flags & tile.ACCUMULATE
        )
        if by_panels and plan.training:
            at_once = max(1, _PACKED_BYTES // (depth * self.panel_width * plan.dtype.itemsize))
            arguments: tuple[Any, ...] = (
                self.tile_for(tables.x_depth),
                x,
                tables,
                plan.scratch(at_once, depth, self.panel_width),
                bias,
                y,
                flags,
            )
            plan.across(
                product.pack_and_multiply_panels,
                panels,
                HERE,
                *arguments,
                self.matrix,
                transposed,
                multiply_adds=self.work,
            )
            return
        arguments = (self.tile_for(tables.x_depth), x, tables, self.packed(tables, transposed), bias, y, flags)
        if by_panels:
            plan.across(product.multiply_panels, panels, HERE, *arguments, multiply_adds=self.work)
        else:
            plan.each(product.multiply, *arguments, fewest_samples=self.fewest_samples, multiply_adds=self.work)

    def packed(self, tables: Tables, transposed: bool) -> np.ndarray:
        panels, depth = len(tables.panels), len(tables.x_depth)
        key = (self.weight, transposed, tables.panels[:, product.WEIGHT_OFFSET].tobytes())
        packing = (product.pack_transposed, panels) if transposed else (product.pack, depth)
        return self.plan.packed(key, (panels, depth, self.panel_width), *packing, self.matrix, tables.panels)

    def packed_for_rows(self, transposed: bool) -> tuple[np.ndarray, Tables]:
        """For a kernel that calls the tile itself, on rows of its own choice."""
        tables = self._scatter_tables() if transposed else self.gather_tables()
        return self.packed(tables, transposed), tables

    def _tables(self, x_rows: np.ndarray, x_depth: np.ndarray, y_rows: np.ndarray, panels: list[Shape]) -> Tables:
        most_depth = max(128, _PANEL_BYTES // (self.panel_width * self.plan.dtype.itemsize))
        blocks = (
            _ROWS + _FEW_ROWS,
            round_up(equal_parts(len(x_depth), most_depth), 32 if self.plan.in_bfloat16 else 1),
        )
        return Tables(x_rows.reshape(-1), x_depth, y_rows.reshape(-1), np.array(panels), self.samples, *blocks)

    def _cut_into_panels(self, first: int, last: int) -> list[tuple[int, int]]:
        return [(start, min(self.panel_width, last - start)) for start in range(first, last, self.panel_width)]

    def gather_tables(self) -> Tables:
        channels = self.channels // self.groups
        filters = self.filters // self.groups
        panels: list[Shape] = [
            (group * channels, column, column, width)
            for group in range(self.groups)
            for column, width in self._cut_into_panels(group * filters, (group + 1) * filters)
        ]
        return self._tables(self.x_rows, self.x_depth, self.y_rows, panels)

    def adjacent_rows(self) -> list[tuple[int, int]]:
        """The stretches of W's rows whose cells lie side by side in x: usually one row of the window each."""
        return list(
            itertools.pairwise([0, *(np.flatnonzero(np.diff(self.x_depth) != 1) + 1).tolist(), len(self.x_depth)])
        )

    def _scatter_tables(self) -> Tables:
        channels = self.channels // self.groups
        filters = self.filters // self.groups
        panels: list[Shape] = [
            (group * filters, group * channels + self.x_depth[row], row * self.filters + group * filters, width)
            for group in range(self.groups)
            for first, last in self.adjacent_rows()
            for row, width in self._cut_into_panels(first, last)
        ]
        order = np.arange(self.rows)
        if self.positions and self.channels % self.panel_width and self.window.span[-1] > self.window.stride[-1]:
            # Adding into cells that straddle the previous row's store stalls the core, so keep neighbours apart.
            order = order.reshape(-1, self.positions[-1]).T.reshape(-1)
        return self._tables(self.y_rows[:, order], np.arange(filters), self.x_rows[:, order], panels)

    def _row_offsets(self) -> tuple[np.ndarray, np.ndarray, int]:
        """Where each row of x starts without padding and with it, and its length."""
        *outer, width, channels = self.shape
        counts = (*outer, 1)
        steps = (1,) * (len(outer) + 1)
        padded_size = self.padded_shape[:-1]
        corner = np.ravel_multi_index(self.window.before, padded_size) * channels
        plain = grid_offsets(counts, steps, self.shape[:-1], channels)
        return plain, grid_offsets(counts, steps, padded_size, channels) + corner, width * channels

    def pad(self, x: Tensor, slack: int = 0) -> Tensor:
        """x with its padding, and with `slack` more zeros after each sample."""
        if self.padded_shape == self.shape and not slack:
            return x
        padded = self.plan.tensor((math.prod(self.padded_shape) + slack,))
        plain_rows, padded_rows, length = self._row_offsets()
        self.plan.each(copies.clear, padded)
        self.plan.each(copies.copy_rows, x, plain_rows, padded, padded_rows, length)
        return padded

    def crop(self, padded: Tensor) -> Tensor:
        """The adjoint of `pad`."""
        if padded.size == math.prod(self.shape):
            return padded
        x = self.plan.tensor(self.shape)
        plain_rows, padded_rows, length = self._row_offsets()
        self.plan.each(copies.copy_rows, padded, padded_rows, x, plain_rows, length)
        return x


def finish(plan: Plan, bias: Parameter | None, rectify: bool) -> tuple[np.ndarray, int]:
    """The bias, which may be empty, and the tile's flags."""
    return bias.value if bias else np.zeros(0, plan.dtype), tile.ADD_BIAS * (bias is not None) + tile.RECTIFY * rectify


def bias_gradient(plan: Plan, bias: Parameter | None, dy: Tensor) -> None:
    if bias is not None and bias.trainable:
        plan.each(product.add_column_sums, dy, plan.gradient_sums(bias))


def same_bias_gradient(plan: Plan, biases: list[Parameter], dy: Tensor) -> None:
    """For biases that are always added together, and so can share their sums."""
    if trainable := [bias for bias in biases if bias.trainable]:
        plan.each(product.add_column_sums, dy, plan.gradient_sums(trainable[0], twins=trainable[1:]))
