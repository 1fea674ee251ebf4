"""A dense layer or a convolution in int8, for prediction (see `kernels.int8`)."""

import functools
import math
import warnings

import numpy as np

from jitnet.core import cpu
from jitnet.engine.linker import call_once
from jitnet.engine.memory import equal_parts, round_up
from jitnet.engine.operands import HERE, Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Preparation
from jitnet.kernels import int8
from jitnet.kernels.finishing import Finishing
from jitnet.kernels.product import Tables
from jitnet.kernels.tiles.int8 import GROUP, TILES, Int8Tile
from jitnet.products.base import NO_EPILOGUE, Epilogue
from jitnet.products.direct import Direct
from jitnet.products.tiled import Tiled

_FLOAT32 = np.dtype(np.float32)
_CODE_BYTES = 160 * 1024  # of the rows that meet all the panels in turn


@functools.cache
def int8_tile() -> type[Int8Tile] | None:
    """The best one for this processor that gives an exact product. With None, every product stays in float32."""
    for tile in (each for each in TILES if each.runs_here()):
        if _is_right(tile):
            return tile
        message = f"jitnet's {tile.__name__} gave a wrong product on {cpu.name()} and is not used. Please report it."
        warnings.warn(message, stacklevel=2)
    return None


def _is_right(tile: type[Int8Tile]) -> bool:
    rng, rows, depth, width = np.random.default_rng(0), 11, 24, cpu.vector_unit().panel_width(4)
    a, b = rng.integers(0, 256, (rows, depth)), rng.integers(-64, 65, (depth, width))
    packed = b.reshape(-1, GROUP, width).swapaxes(1, 2).astype(np.int8, order="C").reshape(1, -1, width * 4)
    columns = np.stack([np.ones(width, _FLOAT32), b.sum(0).astype(np.int32).view(_FLOAT32)])[None]
    ranges, c = np.tile(np.array([1, 7 - tile.offset], _FLOAT32), (rows, 1)), np.zeros((rows, width), _FLOAT32)
    starts, panels = np.arange(rows), np.array([[0, 0, 0, width]])
    tables = Tables(starts * depth, np.arange(0, depth, GROUP), starts * width, panels, rows, rows, 0, 0)
    left = (a - tile.offset).astype(np.int8), ranges, starts * 2, tables
    call_once(
        int8.multiply, tile.address(_FLOAT32), *left, int8.Weights(c[0], packed, columns), c[0], c, 0, Finishing(0, c)
    )
    return np.array_equal(c, (a - 7) @ b)


class Int8Product:
    """The forward pass of a tiled product. A dense layer has a scale for each row, and a convolution for each sample.

    Args:
        layout: The same product in floats, which says where the cells lie.
        transposed: A weight of (columns, depth) to use in the place of the layout's.
    """

    def __init__(self, tile: type[Int8Tile], layout: Tiled, transposed: Parameter | None = None) -> None:
        self._layout, self._tile = layout, tile
        self._strides = (1, layout.channels) if transposed else (layout.filters, 1)
        self.plan, self.weight = layout.plan, transposed or layout.weight

    def forward(self, x: Tensor, epilogue: Epilogue = NO_EPILOGUE) -> Tensor:
        plan, layout, tile = self.plan, self._layout, self._tile
        if isinstance(layout, Direct):
            geometry, parts, size = layout.geometry, 1, math.prod(layout.shape)
            sources, targets, length = geometry.row_offsets()
            lines = int8.Lines(sources, targets, geometry.padded_shape != geometry.shape)
            origins, range_rows = layout.origins, np.zeros(layout.rows, np.int64)
        else:
            parts, size, length = layout.rows, layout.channels, layout.channels
            lines = int8.Lines(np.zeros(1, np.int64), np.zeros(1, np.int64), False)
            origins, range_rows = np.arange(parts) * (size + GROUP), np.arange(parts) * 2
        rows, panels = self._grouped_rows(), layout.tables(plan.float_tile).panels
        weights = self._packed(panels, rows, length)
        # The last group of a row may reach beyond it, where the weights are zeros.
        codes, ranges = plan.tensor((parts * (size + GROUP),), np.int8), plan.tensor((parts, 2))
        plan.each(int8.quantize, x, lines, weights.factors, tile.offset, ranges, codes)

        def for_all_samples(offsets: np.ndarray, tensor: Tensor) -> np.ndarray:
            return np.add.outer(np.arange(layout.samples) * tensor.size, offsets).reshape(-1)

        most_rows = max(24, _CODE_BYTES // rows.size)
        row_block = round_up(equal_parts(layout.samples * layout.rows, most_rows), tile.height())
        offsets = for_all_samples(origins, codes), layout.x_depth[rows[:, 0]], layout.y_rows.reshape(-1)
        tables, y = Tables(*offsets, panels, layout.samples, row_block, 0, 0), plan.tensor(layout.output_shape)
        bias, flags = epilogue.for_tile(plan.dtype)
        left = tile.address(plan.dtype), codes, ranges, for_all_samples(range_rows, ranges), tables
        given, work = (*left, weights, bias, y, flags, epilogue.finishing(plan)), layout.work
        if layout.has_few_samples(layout.fewest_samples / 2):
            items, height = layout.bands(len(panels), tile.height())
            plan.across(int8.multiply_panels, items, HERE, height, *given, multiply_adds=work)
        else:
            plan.each(int8.multiply, *given, fewest_samples=layout.fewest_samples, multiply_adds=work)
        return y

    def _grouped_rows(self) -> np.ndarray:
        """The weight's rows in groups whose cells lie side by side in x, filled up with −1."""
        stretches = [
            np.r_[np.arange(first, last), np.full((first - last) % GROUP, -1)]
            for first, last in self._layout.adjacent_rows()
        ]
        return np.concatenate(stretches).reshape(-1, GROUP)

    def _packed(self, panels: np.ndarray, rows: np.ndarray, line_length: int) -> int8.Weights:
        plan, tiled, width = self.plan, self._layout, self._layout.panel_width
        groups, key = tiled.groups, ("int8", self._strides, panels.tobytes(), rows.tobytes())
        weights = int8.Weights(
            plan.room_for(self.weight, (key, line_length), (line_length,)),
            plan.room_for(self.weight, key, (len(panels), len(rows), width * GROUP), np.int8),
            plan.room_for(self.weight, (key, "columns"), (len(panels), 2, width)),
        )
        if plan.is_first((self.weight, key, line_length)):
            sizes = len(tiled.matrix), tiled.filters // groups, tiled.channels // groups, groups
            given = HERE, self.weight.value.reshape(-1), int8.Layout(*sizes, *self._strides)
            plan.prepare(int8.choose_factors, tiled.channels, *given, weights.factors)
            arguments = *given, panels, rows, plan.scratch(width, rows.size), weights
            plan.prepare(int8.pack, len(panels), *arguments, stage=Preparation.REPACK)
        return weights
