"""A product with a weight that is packed once for the whole batch: its three passes as calls of a tile."""

import itertools
import math

import numpy as np

from jitnet.core.checks import Shape
from jitnet.engine.memory import equal_parts, round_up
from jitnet.engine.operands import HERE, Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.kernels import product
from jitnet.kernels.product import PACKED_AT_ONCE, WEIGHT_OFFSET, Tables
from jitnet.kernels.skipping import FEWEST_ROWS, skipping_for
from jitnet.kernels.tiles.base import ACCUMULATE, Tile
from jitnet.kernels.tiles.sparse import FEWEST_VECTORS
from jitnet.products.base import NO_EPILOGUE, Epilogue, Product

_ROWS = 192  # of one strip: a multiple of every tile's height
_PACKED_BYTES = 128 * 1024
_GRADIENT_ROWS = 48  # of dW in one block
_LARGER_BLOCKS = 4  # than other shards, since each block of dW packs dY again
_SMALL_WEIGHT_BYTES = 96 * 1024
_LARGE_BORROWED_BYTES = 512 * 1024
_FEW_ROWS = 24
_STREAMED_VALUES, _LONG_ROW, _STREAMS = 1 << 20, 256, 32


def panels_in_cache(tile: Tile, depth: int) -> int:
    return max(1, _PACKED_BYTES // (math.prod(tile.packed_shape(1, depth)) * tile.packed_dtype.itemsize))


class Tiled(Product):
    """Within a sample of x, X[i, k] is at `origins[i] + x_depth[k]`. Each group has its own channels and filters."""

    def __init__(
        self, plan: Plan, weight: Parameter, shape: Shape, origins: np.ndarray, x_depth: np.ndarray, groups: int = 1
    ) -> None:
        """`origins` has the shape of the output without its filters."""
        super().__init__(plan, weight)
        self.shape, self.channels, self.groups = shape, shape[-1], groups
        self.output_shape = (*origins.shape, self.filters)
        self.origins, self.x_depth, self.rows = origins.reshape(-1), x_depth, origins.size  # for each sample
        self.samples = min(max(1, _ROWS // self.rows), plan.capacity)
        self.x_rows = np.add.outer(np.arange(self.samples) * math.prod(shape), self.origins)
        self.y_rows = np.arange(self.samples * self.rows).reshape(self.samples, -1) * self.filters
        self.panel_width = plan.float_tile.panel_width
        # Large weights come from a far cache, so each visit should serve many rows.
        rows_wanted = _FEW_ROWS if self.matrix.nbytes <= _SMALL_WEIGHT_BYTES else _ROWS
        self.fewest_samples = -(-rows_wanted // self.rows)
        self.work = plan.capacity * self.rows * self.matrix.size
        # Packed copies of large borrowed weights, and sums of their gradients, would take several times their memory.
        self.avoids_copies = plan.borrows_weights and self.matrix.nbytes > _LARGE_BORROWED_BYTES

    def forward(self, x: Tensor, epilogue: Epilogue = NO_EPILOGUE) -> Tensor:
        y = self.plan.tensor(self.output_shape)
        self._multiply(x, y, epilogue, transposed=False)
        return y

    def input_gradient(self, dy: Tensor) -> Tensor:
        return self.by_transpose(dy)

    def by_transpose(self, dy: Tensor, epilogue: Epilogue = NO_EPILOGUE) -> Tensor:
        """dY Wᵀ, with an epilogue as in `forward`. No two rows of X may overlap."""
        dx = self.plan.tensor(self.shape)
        self._multiply(dy, dx, epilogue, transposed=True)
        return dx

    def weight_gradient(self, x: Tensor, dy: Tensor, into: Parameter) -> None:
        """Small gradients are summed by each shard while its samples are in cache; large ones are cut into blocks."""
        plan, depth, tile = self.plan, len(self.matrix), self.tile()
        # With one panel, each cell of X is used once, so fetching it is all the cost. The processor foresees the
        # reads along a few long rows, but not down many.
        streams_x = self.filters <= self.panel_width and x.size > _STREAMED_VALUES and depth > _LONG_ROW
        pack_rows = equal_parts(self.samples * self.rows, _STREAMS if streams_x else 256)
        tables = self.tables(tile)
        tables = tables._replace(row_block=round_up(_GRADIENT_ROWS, tile.row_multiple), depth_block=pack_rows)
        # Blocks read the whole batch again from a far cache, so with many rows even a large copy is cheaper.
        leeway = 2 if plan.share * self.rows >= 2 * _ROWS else 0.5
        shard_copies_cost_more = self.matrix.size > plan.share * (x.size + dy.size) * leeway
        has_blocks_for_all = self.matrix.size >= plan.threads * tables.row_block * self.panel_width
        wants_blocks = shard_copies_cost_more or (has_blocks_for_all and plan.lacks_samples_for(self.work))
        can_have_blocks = into not in plan.shared and plan.can_divide(product.weight_gradient_blocks)
        by_blocks = can_have_blocks and (wants_blocks or self.avoids_copies)
        # A block reads some columns of X and some of dY, so a grid of blocks that is nearly square reads least.
        wanted = plan.shards_for(self.work // _LARGER_BLOCKS) if by_blocks else 1
        panels = len(tables.panels)
        at_once = equal_parts(panels, min(panels_in_cache(tile, pack_rows), -(-panels // math.isqrt(wanted))))
        spans = [(first, min(first + at_once, panels)) for first in range(0, panels, at_once)]
        height = round_up(-(-depth // -(-wanted // len(spans))), tile.row_multiple)
        blocks = np.array([(top, min(top + height, depth), *span) for top in range(0, depth, height) for span in spans])
        stride = self.channels if len(self.adjacent_rows()) == 1 else 0
        routines = tile.routines(plan.scratch, tables.row_block, pack_rows, True, stride)
        if self._may_skip_zeros(tile):
            routines = routines._replace(skipping=skipping_for(tile, plan.scratch, pack_rows))
        given = (routines, x, tables, dy)
        packed = plan.scratch(*tile.packed_shape(at_once, pack_rows), dtype=tile.packed_dtype)
        layout = (np.arange(depth) * self.filters, packed, blocks)
        if by_blocks:
            kernel, dw = product.weight_gradient_blocks(tile.pack), into.gradient.reshape(self.matrix.shape)
            add_call = plan.across if self.avoids_copies else plan.defer  # a deferred call keeps dY until the end
            add_call(kernel, len(blocks), HERE, *given, dw, *layout, multiply_adds=self.work)
        else:
            kernel, sums = product.add_weight_gradient(tile.pack), plan.gradient_sums(into, self.matrix.shape)
            plan.each(kernel, *given, sums, *layout, fewest_samples=self.fewest_samples, multiply_adds=self.work)

    def _multiply(self, x: Tensor, y: Tensor, epilogue: Epilogue, transposed: bool, overlaps: bool = False) -> None:
        """Threads share out the samples; or panels and bands of rows, if they would have too few samples each.

        If rows of the result overlap, they are added to it.
        """
        plan, tile, (bias, flags) = self.plan, self.tile(transposed), epilogue.for_tile(self.plan.dtype)
        tables = self.tables(tile, transposed)
        depth, result = tables.depth_block, (bias, y, ACCUMULATE if overlaps else flags, epilogue.finishing(plan))
        is_large = self.matrix.nbytes > _SMALL_WEIGHT_BYTES
        packs_each_time = plan.training or plan.borrows_weights
        enough = self.fewest_samples if packs_each_time else self.fewest_samples / 2  # with no packing to repay
        wants_parts = self.has_few_samples(enough) or self.avoids_copies
        by_panels = wants_parts and not overlaps and plan.can_divide(product.multiply_panels)
        routines, fewest_panels = tile.routines(plan.scratch, tables.row_block, tables.depth_block), 1
        if self._may_skip_zeros(tile):
            routines = routines._replace(skipping=skipping_for(tile, plan.scratch))
            fewest_panels = 2 * FEWEST_VECTORS * tile.lanes // tile.panel_width  # two of its narrowest groups
        given = routines, x, tables
        if not by_panels:
            arguments: tuple = (*given, self.packed(tile, tables.panels, transposed), *result)
            plan.each(product.multiply, *arguments, fewest_samples=self.fewest_samples, multiply_adds=self.work)
            return
        items, height = self.bands(len(tables.panels), tile.row_multiple)
        if packs_each_time and is_large:
            room = plan.scratch(*tile.packed_shape(panels_in_cache(tile, depth), depth), dtype=tile.packed_dtype)
            kernel, source = product.pack_and_multiply_panels(tile.pack), (self.matrix, self._strides(transposed))
            arguments = (*given, room, *result, *source)
        else:
            kernel = product.multiply_panels
            arguments = (*given, self.packed(tile, tables.panels, transposed), *result)
        plan.across(kernel, items, HERE, height, *arguments, multiply_adds=self.work, fewest_items=fewest_panels)

    def _may_skip_zeros(self, tile: Tile) -> bool:
        """Only where x and y are plain matrices."""
        return False

    # The rest also serves kernels that call a tile themselves. `transposed` is for the input's gradient, dY Wᵀ.

    def has_few_samples(self, enough: float) -> bool:
        """Whether threads should share out the panels, since a large weight needs `enough` samples for each."""
        is_large = self.matrix.nbytes > _SMALL_WEIGHT_BYTES
        return (is_large and self.plan.share < enough) or self.plan.lacks_samples_for(self.work)

    def bands(self, panels: int, row_multiple: int) -> tuple[int, int]:
        """The items of a kernel that divides the panels, and the height of a band of rows."""
        # Each thread reads all of one operand, or of a band of it, so the larger one is cut first.
        rows, threads = self.plan.capacity * self.rows, self.plan.threads_for(self.work)
        bands = threads if rows > panels * self.panel_width else max(1, threads // panels)
        height = round_up(max(-(-rows // bands), _FEW_ROWS), row_multiple)
        return -(-rows // height) * panels, height

    def tile(self, transposed: bool = False) -> Tile:
        columns = len(self.x_depth) if transposed else self.filters // self.groups
        return self.plan.best_tile(self._depth(transposed), self.plan.capacity * self.rows, columns)

    def packed(self, tile: Tile, panels: np.ndarray, transposed: bool = False) -> np.ndarray:
        depth = len(self._depth(transposed))
        key = (type(tile), transposed, panels[:, WEIGHT_OFFSET].tobytes())
        kernel, items = product.pack(tile.pack, tile.depths_in_row), len(panels) * -(-depth // PACKED_AT_ONCE)
        given = (self.matrix, panels, self._strides(transposed), depth)
        return self.plan.packed(
            self.weight, key, tile.packed_shape(len(panels), depth), kernel, items, *given, dtype=tile.packed_dtype
        )

    def tables(self, tile: Tile, transposed: bool = False) -> Tables:
        channels, filters = self.channels // self.groups, self.filters // self.groups
        if transposed:
            order = self._order_of_writing()
            left, result = self.y_rows[:, order], self.x_rows[:, order]
            panels = [
                (group * filters, group * channels + self.x_depth[row], row * self.filters + group * filters, width)
                for group in range(self.groups)
                for first, last in self.adjacent_rows()
                for row, width in self.cut_into_panels(first, last)
            ]
        else:
            left, result = self.x_rows, self.y_rows
            panels = [
                (group * channels, column, column, width)
                for group in range(self.groups)
                for column, width in self.cut_into_panels(group * filters, (group + 1) * filters)
            ]
        depth = self._depth(transposed)
        blocks = (_ROWS + _FEW_ROWS, round_up(equal_parts(len(depth), tile.most_depth), tile.depth_multiple))
        offsets = (left.reshape(-1), depth, result.reshape(-1), np.array(panels))
        return Tables(*offsets, self.samples, *blocks, tile.depths_in_row)

    def adjacent_rows(self) -> list[tuple[int, int]]:
        """The stretches of W's rows whose cells lie side by side in x: for a convolution, a row of the window each."""
        gaps = (np.flatnonzero(np.diff(self.x_depth) != 1) + 1).tolist()
        return list(itertools.pairwise([0, *gaps, len(self.x_depth)]))

    def cut_into_panels(self, first: int, last: int) -> list[tuple[int, int]]:
        return [(start, min(self.panel_width, last - start)) for start in range(first, last, self.panel_width)]

    def _order_of_writing(self) -> np.ndarray:
        return np.arange(self.rows)

    def _depth(self, transposed: bool) -> np.ndarray:
        return np.arange(self.filters // self.groups) if transposed else self.x_depth

    def _strides(self, transposed: bool) -> tuple[int, int]:
        return (1, self.filters) if transposed else (self.filters, 1)


class Rows(Tiled):
    """The rows of X lie along the last axis of x."""

    def __init__(self, plan: Plan, weight: Parameter, shape: Shape) -> None:
        origins = np.arange(0, math.prod(shape), shape[-1]).reshape(shape[:-1])
        super().__init__(plan, weight, shape, origins, np.arange(shape[-1]))

    def _may_skip_zeros(self, tile: Tile) -> bool:
        return tile.allows_skipping and self.plan.capacity * self.rows >= FEWEST_ROWS
