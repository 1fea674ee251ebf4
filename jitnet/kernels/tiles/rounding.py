"""What the bfloat16 tiles share: operands that are rounded into *pairs*, and the products that repay that.

A pair is 32 bits, so it moves like a float32. Depth k goes with k + 16, so that making a pair takes no shuffle.
"""

from abc import abstractmethod
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray

from jitnet.core import cpu
from jitnet.core.compile import helper
from jitnet.kernels import emit
from jitnet.kernels.emit import I32, I64
from jitnet.kernels.routine import Routine
from jitnet.kernels.tiles.base import Tile
from jitnet.kernels.vector import Vector, checked_pointer, lanes, load_first, store

# What repays the rounding: along each axis of a product, and in all of it
_FEWEST_CELLS, _FEWEST_MULTIPLY_ADDS = 24, 1_000_000
# How A lies, and how its pairs are to
ROWS, COLUMNS, COLUMNS_TO_ROWS = range(3)


def _pairs_of(builder: ir.IRBuilder, low: Any, high: Any) -> ir.Value:
    """Of two float32 vectors, each rounded to the nearest bfloat16."""
    count = low.type.count
    bits = ir.VectorType(I32, count)

    def rounded(value: Any) -> ir.Value:  # a carry out of a NaN's digits would make a number of it
        carried = builder.add(builder.bitcast(value, bits), bits([0x8000] * count))
        return builder.select(builder.fcmp_unordered("uno", value, value), bits([0x7FC00000] * count), carried)

    low, high = rounded(low), rounded(high)
    return builder.or_(builder.lshr(low, bits([16] * count)), builder.and_(high, bits([-0x10000] * count)))


@intrinsic
def _paired(_: Any, low: Any, high: Any) -> Any:
    return Vector(types.uint32, low.lanes)(low, high), lambda _, builder, __, values: _pairs_of(builder, *values)


@intrinsic
def _pack_columns(_: Any, source: Any, start: Any, stride: Any, left: Any, packed: Any, to: Any) -> Any:
    """A square of pairs from columns that lie `stride` apart, turned in registers. `left` is (depth, columns)."""
    count = cpu.vector_unit().lanes(4)

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> None:
        depth, columns = cgutils.unpack_tuple(builder, values[3])
        pitch = cgutils.unpack_tuple(builder, context.make_array(packed)(context, builder, values[4]).shape)[2]

        def part(column: int, k: int) -> ir.Value:
            used = emit.smaller(builder, builder.sub(depth, I64(k)), I64(count))
            used = builder.select(builder.icmp_signed("<", I64(column), columns), used, I64(0))
            offset = builder.add(values[1], builder.add(builder.mul(values[2], I64(column)), I64(k)))
            pointer = checked_pointer(context, builder, source, values[0], offset, used)
            return emit.load(builder, pointer, ir.VectorType(ir.FloatType(), count), used)

        pairs = [_pairs_of(builder, part(column, 0), part(column, count)) for column in range(count)]
        for i, row in enumerate(emit.transposed(builder, pairs)):
            offset = builder.add(values[5], builder.mul(pitch, I64(i)))
            emit.store(builder, checked_pointer(context, builder, packed, values[4], offset, I64(count)), row)

    return types.void(source, types.int64, types.int64, types.UniTuple(types.int64, 2), packed, types.int64), generate


@helper
def pack_pairs(
    source: ndarray, start: int, strides: tuple, depth: int, width: int, packed: ndarray, target: int
) -> None:
    """A square of pairs at a time."""
    (down, across), panel_width, step = strides, packed.shape[2], lanes(packed)
    for k in range(0, depth, 2 * step):
        for j in range(0, width, step):
            corner, square = start + k * down + j * across, target + k // 2 * panel_width + j
            if across != 1:
                _pack_columns(source, corner, across, (depth - k, width - j), packed, square)
                continue
            for i in range(step):
                low = load_first(source, corner + i * down, (width - j) * (k + i < depth))
                high = load_first(source, corner + (step + i) * down, (width - j) * (k + step + i < depth))
                store(packed, square + i * panel_width, _paired(low, high))


class RoundingTile(Tile):
    pack, depths_in_row, depth_multiple = staticmethod(pack_pairs), 2, 32

    def __init__(self, dtype: np.dtype) -> None:
        super().__init__(dtype)
        self.packed_dtype = np.dtype(np.uint32)

    @staticmethod
    @abstractmethod
    def pays_here() -> bool:
        """Whether this processor can run it, and faster than the float tile."""

    def suits(self, neighbours: np.ndarray, count: int, columns: int) -> bool:
        """A is read a vector at a time, so no gap may fall within one."""
        has_gaps = ((np.flatnonzero(np.diff(neighbours) != 1) + 1) % self.lanes).any()
        is_large = len(neighbours) * count * columns >= _FEWEST_MULTIPLY_ADDS
        return is_large and min(len(neighbours), count, columns) >= _FEWEST_CELLS and not has_gaps

    def pairs_in(self, depth: int) -> int:
        return self.packed_shape(1, depth)[1]


class Rounding(Routine):
    """Makes pairs of a block of A, in whole vectors. Zeros fill up the depth."""

    pointers, integers = "dttd", 3

    def write(self, way: int) -> None:  # type: ignore[override]
        builder = self.builder
        self.a, self.a_rows, self.a_depth, self.room, self.rows, self.depth, self.pitch = builder.function.args
        if way == ROWS:
            self.loop(I64(0), self.rows, 1, [], lambda row, _: self.along_depth(self.part_of_row, row))
        else:
            square = self.square if way == COLUMNS else self.turned_square
            self.loop(I64(0), self.rows, self.lanes, [], lambda top, _: self.along_depth(square, top))

    def along_depth(self, body: Any, row: Any) -> None:
        start = self.at(self.a, self.look_up(self.a_rows, row))
        self.loop(I64(0), self.depth, 2 * self.lanes, [], lambda k, _: body(start, row, k))

    def pairs(self, start: Any, first: Any, count: Any = None) -> ir.Value:
        """Of `count` neighbouring rows; or else along one row, as far as it goes."""
        builder, halves = self.builder, []
        for k in (first, builder.add(first, I64(self.lanes))):
            left = builder.sub(self.depth, k)
            used = left if count is None else builder.select(builder.icmp_signed(">", left, I64(0)), count, I64(0))
            offset = self.look_up(self.a_depth, emit.smaller(builder, k, builder.sub(self.depth, I64(1))))
            halves.append(emit.load(builder, self.at(start, offset), self.vector, used))
        return _pairs_of(builder, *halves)

    def put(self, line: Any, place: Any, pairs: Any) -> None:
        emit.store(self.builder, self.at(self.at(self.room, self.builder.mul(line, self.pitch)), place), pairs)

    def part_of_row(self, start: Any, row: Any, k: Any) -> None:
        self.put(row, self.builder.lshr(k, I64(1)), self.pairs(start, k))

    def columns(self, start: Any, top: Any, k: Any) -> list[ir.Value]:
        count = self.builder.sub(self.rows, top)
        return [self.pairs(start, self.builder.add(k, I64(i)), count) for i in range(self.lanes)]

    def square(self, start: Any, top: Any, k: Any) -> None:
        for i, pairs in enumerate(self.columns(start, top, k)):
            self.put(self.builder.add(self.builder.lshr(k, I64(1)), I64(i)), top, pairs)

    def turned_square(self, start: Any, top: Any, k: Any) -> None:
        for i, pairs in enumerate(emit.transposed(self.builder, self.columns(start, top, k))):
            self.put(self.builder.add(top, I64(i)), self.builder.lshr(k, I64(1)), pairs)
